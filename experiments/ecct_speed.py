"""How much CPU time does a training step take, beside dense attention in plain torch?

If the environment variable RELEASE names a checkout of another version, that is timed too.
"""

import inspect
import json
import os
import subprocess
import sys

import numpy as np

from experiments._harness import peak_gigabytes, start

# The code, the kind, the layers and the dropout. The first is the decoder of Figure 3.
CASES = [
    ("CCSDS(128,64)", "practical", 2, 0.0),
    ("CCSDS(128,64)", "practical", 2, 0.1),
    ("CCSDS(128,64)", "analysed", 2, 0.0),
    ("BCH(63,45)", "practical", 2, 0.0),
]


def milliseconds(cases: list, attention: str, steps: int, batch_size: int) -> list[float]:
    """Return each case's median step on one thread. This also runs alone, in another version."""
    import time

    import numpy as np
    import torch

    from dro_transformer import ecct

    torch.set_num_threads(1)
    ends = []  # of the steps, so that the first, which loads the kernels, is left out
    for code, kind, layers, dropout in cases:
        ecct.train(
            ecct.load_code(code),
            ecct.Architecture(kind=kind, layers=layers),
            ecct.Recipe(steps=steps, batch_size=batch_size, method="plain", dropout=dropout),
            attention=attention,
            progress=lambda _: ends.append(time.process_time()),
        )
    return (1000 * np.median(np.diff(np.reshape(ends, (-1, steps))), axis=1)).tolist()


def in_checkout(folder: str, *arguments) -> list[float]:
    """Call `milliseconds` in a new process that imports the package from `folder`."""
    script = f"{inspect.getsource(milliseconds)}\nprint(milliseconds(*{arguments!r}))"
    command, environment = [sys.executable, "-P", "-c", script], os.environ | {"PYTHONPATH": folder}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    run = start(__file__, __doc__)
    rounds, steps, batch_size = (1, 2, 2) if run.options.tiny else (3, 4, 64)

    # Memory comes first, because a process knows only its peak so far.
    wimax = "WiMAX(1056,528)"
    (step,) = milliseconds([(wimax, "practical", 1, 0.1)], "auto", steps, batch_size)
    memory = [{"code": wimax, "milliseconds": step, "peak_gigabytes": peak_gigabytes()}]

    times = {}
    for _ in range(rounds):  # in turns, so that a change of load meets all alike
        for attention in "dense", "fused", "auto":
            found = milliseconds(CASES, attention, steps, batch_size)
            times.setdefault(attention, []).append(found)
        if release := os.environ.get("RELEASE"):
            found = in_checkout(release, CASES, "auto", steps, batch_size)
            times.setdefault("release", []).append(found)
    medians = {name: np.median(found, axis=0) for name, found in times.items()}
    rows = [
        dict(zip(("code", "kind", "layers", "dropout"), case, strict=True))
        | {f"{name}_ms": each[i] for name, each in medians.items()}
        | {f"{name}_over_auto": each[i] / medians["auto"][i] for name, each in medians.items()}
        for i, case in enumerate(CASES)
    ]
    run.finish(speed=rows, memory=memory)


if __name__ == "__main__":
    main()
