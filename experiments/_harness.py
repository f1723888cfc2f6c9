"""What the experiments share: their options, and how they save results and figures."""

import argparse
import csv
import io
import json
import os
import platform
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import dro_transformer as dt
from dro_transformer._support.files import to_json, write_text
from dro_transformer.report.figures import COLOURS, new_figure, save_figure

__all__ = ["COLOURS", "clocked", "kept", "new_figure", "peak_gigabytes", "start", "timed"]


@dataclass(frozen=True)
class Experiment:
    """One run of a script. `options.tiny` asks for a size that takes a few seconds."""

    name: str
    options: argparse.Namespace
    started: float

    @property
    def folder(self) -> Path:
        """Where a long run keeps its parts, so that it can go on after a stop."""
        folder = self.options.out / f"{self.name}{'-tiny' * self.options.tiny}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def save_figure(self, figure, suffix: str = "") -> None:
        save_figure(figure, self.options.out / f"{self.name}{suffix}")

    def finish(self, **tables: list[dict]) -> None:
        """Print and save tables of rows. The JSON comes last: it marks the run as finished."""
        for title, rows in tables.items():
            text = io.StringIO()
            columns = list(dict.fromkeys(column for row in rows for column in row))
            writer = csv.DictWriter(text, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows({key: _short(value) for key, value in row.items()} for row in rows)
            write_text(self.options.out / f"{self.name}.{title}.csv", text.getvalue())
            print(f"{self.name}: {title}\n{text.getvalue()}")
        record = {
            "format_version": 1,
            "options": {key: value for key, value in vars(self.options).items() if key != "out"},
            "dro_transformer": dt.__version__,
            "python": platform.python_version(),
            "cores": os.cpu_count(),
            "seconds": round(time.perf_counter() - self.started, 1),
            "tables": tables,
        }
        write_text(self.options.out / f"{self.name}.json", to_json(record) + "\n")


def start(script: str, description: str, **flags: str) -> Experiment:
    """Parse a script's command line. `flags` maps further on/off options to their help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="run at a size that takes seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"))
    for flag, text in flags.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=text)
    return Experiment(Path(script).stem, parser.parse_args(), time.perf_counter())


def experiment_names() -> list[str]:
    return sorted(script.stem for script in Path(__file__).parent.glob("[!_]*.py"))


def is_finished(name: str, options: argparse.Namespace) -> bool:
    """Tell whether the output folder holds a complete run of this size and seed."""
    if not (record := options.out / f"{name}.json").exists():
        return False
    saved = json.loads(record.read_text())["options"]
    return (saved["tiny"], saved["seed"]) == (options.tiny, options.seed)


def kept(path: Path, measure, *arguments):
    """Return what `measure` does, which is called only if `path` does not hold that yet."""
    if not path.exists():
        write_text(path, to_json(measure(*arguments)))
    return json.loads(path.read_text())


def timed(function, *arguments, **options):
    """Return a call's result and its wall time in seconds."""
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def clocked(function, *arguments, **options):
    """Return a call's result, its wall time, and the CPU time of its threads and subprocesses."""
    started = _cpu_seconds()
    return *timed(function, *arguments, **options), _cpu_seconds() - started


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def peak_gigabytes() -> float:
    """Return the most resident memory that this process has held."""
    if sys.platform == "win32":
        import psutil  # comes with the cluster extra

        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _short(value):
    return f"{value:.5g}" if isinstance(value, float) else value
