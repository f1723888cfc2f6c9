"""Figure 3 of the ECCT paper: does the generalization gap grow with the depth T and the length L?

The paper gives 2 dB, d = 32, 12,800 training words, 10 trials, and CCSDS(128,64) for T. The rest
was fixed before any result was seen, except one learning rate. The whole run takes about three CPU
hours, and goes on where it was stopped.
"""

import itertools
import time
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from dro_transformer import ecct
from dro_transformer.ecct.recipe import draw_words
from experiments._harness import COLOURS, kept, new_figure, start

EBN0, WORDS, STEPS = 2.0, 12_800, 2000
SEEDS = {"practical": 10, "analysed": 5}
SIZES = {"T": (1, 2, 4), "L": (72, 144, 288)}
# A deep analysed decoder does not learn from a Xavier start, so it keeps its default method.
METHODS = {"practical": {"method": "plain", "learning_rate": 0.005}, "analysed": {}}
DEEP_RATE = 0.003  # for its T panel: at the default rate, 3 of 5 runs with T = 4 never learn
SERIES = list(itertools.product(METHODS, SIZES))
AXES = {"T": "layers T", "L": "tokens L"}
MEASURES = {"gap": "gap", "divided_gap": "gap / training BER"}


@dataclass(frozen=True)
class Job:
    kind: str
    panel: str
    size: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.panel}{self.size}-seed{self.seed}"


def short_wimax(tokens: int) -> ecct.Code:
    """Lift WiMAX's base matrix of rate 1/2 by z = L / 36, scaling shifts as the standard does."""
    z, longest = tokens // 36, ecct.load_code("WiMAX(2304,1152)").parity_check
    matrix = np.zeros((12, z, 24, z), np.uint8)
    for row, column in zip(*longest[::96].nonzero(), strict=True):
        matrix[row, :, column // 96] = np.roll(np.eye(z), column % 96 * z // 96, axis=1)
    return ecct.Code(matrix.reshape(12 * z, 24 * z), f"WiMAX base, z = {z}")


def measure(job: Job, steps: int, words: int, checkpoint) -> dict:
    """Train one decoder. A seed fixes the training and test words, whatever the depth and kind."""
    started = time.process_time()
    code = ecct.load_code("CCSDS(128,64)") if job.panel == "T" else short_wimax(job.size)
    layers = job.size if job.panel == "T" else 1
    shape = ecct.Architecture(kind=job.kind, layers=layers, width=32, expansion=4)
    recipe = ecct.Recipe(steps=steps, batch_size=64, ebn0=EBN0, samples=words, **METHODS[job.kind])
    if (job.kind, job.panel) == ("analysed", "T"):
        recipe = replace(recipe, learning_rate=DEEP_RATE)
    decoder = ecct.train(code, shape, recipe, rng=job.seed, checkpoint=checkpoint, resume=True)
    test, _ = ecct.transmit(code, np.zeros((words, code.bits)), EBN0, rng=job.seed)
    row = vars(job) | {
        "training_ber": decoder.training.bit_errors / test.size,
        "test_ber": decoder.decode(test).mean(),
        "hard_training_ber": (draw_words(code, decoder.training) < 0).mean(),
        "hard_test_ber": (test < 0).mean(),
    }
    if job.kind == "analysed":
        row["theorem_3"] = ecct.generalization_bound(3, **decoder.bound_settings()).value
    return row | {"cpu_seconds": time.process_time() - started}


def with_gaps(row: dict) -> dict:
    """Add the gaps. Hard decision's own gap on the same words has mean 0, and holds most noise."""
    measured = row["test_ber"] - row["training_ber"]
    gap = measured - (row["hard_test_ber"] - row["hard_training_ber"])
    return row | {"measured_gap": measured, "gap": gap, "divided_gap": gap / row["training_ber"]}


def complete_seeds(rows: list[dict], kind: str, panel: str) -> dict[str, np.ndarray]:
    """Return each quantity of a series as an array (seeds, sizes), for seeds with every size."""
    own = {(r["seed"], r["size"]): r for r in rows if (r["kind"], r["panel"]) == (kind, panel)}
    seeds = sorted({seed for seed, _ in own if all((seed, size) in own for size in SIZES[panel])})
    table = [[own[seed, size] for size in SIZES[panel]] for seed in seeds]
    names = [name for name, value in table[0][0].items() if type(value) is float] if table else []
    return {name: np.array([[row[name] for row in line] for line in table]) for name in names}


def half_width(values: np.ndarray) -> np.ndarray:
    """Return half the width of Student's 95% interval for the mean over seeds, the first axis."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.inf)
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def summarize(series: dict) -> dict[str, list[dict]]:
    """Return the means at each size, and the paired difference of the largest and smallest size."""
    means, differences = [], []
    for (kind, panel), values in series.items():
        head = {"kind": kind, "panel": panel, "seeds": len(values["gap"])}
        beaten = (values["test_ber"] < values["hard_test_ber"]).sum(axis=0)
        for i, size in enumerate(SIZES[panel]):
            means.append(
                head
                | {"size": size, "seeds_that_beat_hard_decision": int(beaten[i])}
                | {name: each[:, i].mean() for name, each in values.items()}
                | {f"{name}_half_width": half_width(values[name])[i] for name in MEASURES}
            )
        for name in MEASURES:
            paired = values[name][:, -1] - values[name][:, 0]
            mean, reach = paired.mean(), float(half_width(paired))
            seen = "reproduced" if mean > 0 else "contradicted"
            verdict = seen if abs(mean) > reach else "too small to see"
            found = {"measure": name, "difference": mean, "half_width": reach, "verdict": verdict}
            differences.append(head | found)
    return {"means": means, "differences": differences}


def draw(series: dict):
    """Draw each panel's gaps, with their seeds and intervals, above its error rates."""
    panels = list(dict.fromkeys(panel for _, panel in series))
    figure, axes = new_figure(3, len(panels), panel=(4.4, 2.6))
    columns = dict(zip(panels, np.reshape(axes, (3, -1)).T, strict=True))
    for (kind, panel), values in series.items():
        *gap_axes, rates = columns[panel]
        index = list(METHODS).index(kind)
        places, colour = np.arange(3) + 0.08 * index - 0.04, COLOURS[index]
        for ax, name in zip(gap_axes, MEASURES, strict=True):
            gaps, label = values[name], f"{kind}, seeds: {len(values[name])}"
            ax.plot(places + 0.1, gaps.T, ".", color=colour, alpha=0.5, markersize=4)
            reach = half_width(gaps) if len(gaps) > 1 else None
            ax.errorbar(places, gaps.mean(0), reach, color=colour, capsize=4, label=label)
        rates.plot(places, values["test_ber"].mean(0), "o-", color=colour, label=f"{kind}, test")
        rates.plot(places, values["training_ber"].mean(0), "--", color=colour, label="training")
        if kind == "practical":
            rates.plot(places, values["hard_test_ber"].mean(0), "k:", label="hard decision")
    titles = {"T": "CCSDS(128,64)", "L": "WiMAX base matrix, rate 1/2, T = 1"}
    for panel, column in columns.items():
        for ax, label in zip(column, [*MEASURES.values(), "bit error rate"], strict=True):
            ax.set_xticks(range(3), map(str, SIZES[panel]))
            ax.set(ylabel=label, xlim=(-0.4, 2.4))
        column[0].set_title(titles[panel])
        column[2].set_xlabel(AXES[panel])
        column[0].legend(fontsize="small")
        for ax in column[:2]:
            ax.axhline(0, color="black", linewidth=0.6)
    columns["T"][2].legend(fontsize="x-small", ncols=2, loc="lower left")
    columns["T"][2].margins(y=0.3)
    return figure


def main() -> None:
    run = start(__file__, __doc__, finished="report the jobs that have finished, and run no more")
    tiny, first = run.options.tiny, max(SEEDS.values()) * run.options.seed
    steps, words = (1, 16) if tiny else (STEPS, WORDS)
    jobs = [
        Job(kind, panel, size, first + seed)
        for kind, panel in SERIES
        for seed in range(1 if tiny else SEEDS[kind])
        for size in SIZES[panel]
    ]
    rows = []
    for job in sorted(jobs, key=lambda job: job.seed):
        file = run.folder / f"{job.name}.json"
        if file.exists() or not run.options.finished:
            rows.append(with_gaps(kept(file, measure, job, steps, words, file.with_suffix(".npz"))))
    series = {key: values for key in SERIES if (values := complete_seeds(rows, *key))}
    if not series:
        raise SystemExit(f"No seed has finished in {run.folder}.")
    run.save_figure(draw(series))
    if len(rows) < len(jobs):  # a record under the experiment's own name marks it as finished
        run = replace(run, name=f"{run.name}_so_far")
    run.finish(jobs=rows, **summarize(series))


if __name__ == "__main__":
    main()
