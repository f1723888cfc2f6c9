"""Run every experiment that has no result yet, each in a process of its own."""

import subprocess
import sys

from experiments._harness import experiment_names, is_finished, start

if __name__ == "__main__":
    options = start(__file__, __doc__).options
    flags = ["--seed", str(options.seed), "--out", str(options.out), *["--tiny"] * options.tiny]
    failed = []
    for name in experiment_names():
        if is_finished(name, options):
            print(f"{name}: finished already", flush=True)
        elif subprocess.run([sys.executable, "-m", f"experiments.{name}", *flags]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
