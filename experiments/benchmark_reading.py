"""The time and memory of reading a table, against its size."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import dro_transformer as dt
from experiments._harness import start

TOKENS = 4


def write_tables(folder: Path, rows: int, rng: np.random.Generator) -> dict[str, tuple[Path, dict]]:
    """Return each kind of file, with the options that read it."""
    values = pd.DataFrame(rng.normal(size=(rows, 4)).round(6), columns=["x1", "x2", "y1", "y2"])
    index = np.arange(rows)
    tokens = values.assign(sequence=[f"s{i}" for i in index // TOKENS], position=index % TOKENS)
    series = values.assign(date=pd.date_range("2000-01-01", periods=rows, freq="min"))
    files = [folder / f"{number}.csv" for number in range(3)]
    tokens.to_csv(files[0], index=False)
    shuffled = tokens.iloc[rng.permutation(rows)]
    shuffled.to_csv(files[1], index=False, sep=";", decimal=",", encoding="utf-16")
    series.to_csv(files[2], index=False)
    return {
        "clean": (files[0], {}),
        "shuffled, UTF-16, decimal commas": (files[1], {}),
        "series with dates": (files[2], {"window": TOKENS}),
    }


def measure(file: Path, options: dict) -> tuple[float, float]:
    """Return the least CPU seconds of two readings, and the peak megabytes of a third."""
    seconds = []
    for _ in range(2):
        started = time.process_time()
        dt.read_dataset(file, **options)
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    dt.read_dataset(file, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main() -> None:
    run = start(__file__, __doc__, small="read a tenth of the rows")
    rng = np.random.default_rng(run.options.seed)
    rows, previous = [], {}
    least = 400 if run.options.tiny else 10**4 if run.options.small else 10**5
    for size in (least, 10 * least):
        with tempfile.TemporaryDirectory() as folder:
            for kind, (file, options) in write_tables(Path(folder), size, rng).items():
                seconds, megabytes = measure(file, options)
                row = {"file": kind, "rows": size, "cpu_seconds": seconds, "peak_mb": megabytes}
                row["times_the_file"] = 1e6 * megabytes / file.stat().st_size
                if kind in previous:
                    row["time_ratio"] = seconds / max(previous[kind]["cpu_seconds"], 1e-9)
                    row["memory_ratio"] = megabytes / previous[kind]["peak_mb"]
                previous[kind] = row
                rows.append(row)
    run.finish(reading=rows)


if __name__ == "__main__":
    main()
