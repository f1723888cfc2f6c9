"""Figure 3 of the ECCT paper: does the measured gap move with m, L and T as its bound does?"""

import itertools
import json
import time
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from dro_transformer import ecct
from dro_transformer._support import to_json, write_text
from experiments._harness import COLOURS, new_figure, start

EBN0 = 2.0
AXES = {"m": "training words m", "L": "tokens L", "T": "layers T"}


@dataclass(frozen=True)
class Case:
    code: str
    m: int
    steps: int
    T: int = 1
    width: int = 16
    holdout: int = 16_384


def sweeps(base: Case, **changes: list) -> dict[str, list[Case]]:
    return {
        "L" if field == "code" else field: [replace(base, **{field: value}) for value in values]
        for field, values in changes.items()
    }


SHORT_CODES = ["Hamming(7,4)", "BCH(15,7)", "BCH(31,16)", "BCH(63,36)"]
DEFAULT = sweeps(
    Case("BCH(15,7)", 1024, 300), m=[256, 1024, 4096, 12_800], code=SHORT_CODES, T=[1, 2, 4]
)
TINY = sweeps(Case("BCH(15,7)", 8, 1, holdout=8), m=[8, 16], code=SHORT_CODES[:2], T=[1, 2])
# The paper gives the codes, the width and m. The sizes and the length of training are our choice.
PAPER = sweeps(Case("CCSDS(128,64)", 12_800, 400, width=32, holdout=8192), T=[1, 2, 3]) | sweeps(
    Case("", 12_800, 200, width=32, holdout=2048),
    code=["WiMAX(704,176)", "WiMAX(880,352)", "WiMAX(1056,528)"],
)
PAPER_CPU_SECONDS = 3600


def measure(kind: str, case: Case, seed: int) -> dict:
    """Train on one fixed set, and return its gap and the bounds."""
    started, code = time.process_time(), ecct.load_code(case.code)
    heads = 2 if kind == "practical" else 1
    shape = ecct.Architecture(kind=kind, layers=case.T, width=case.width, expansion=2, heads=heads)
    recipe = ecct.Recipe(steps=case.steps, ebn0=EBN0, samples=case.m)
    decoder = ecct.train(code, shape, recipe, rng=seed)
    certificate = ecct.certify(decoder, words=case.holdout, rng=seed)
    row = {
        "L": code.tokens,
        "training_ber": certificate.training_ber,
        "holdout_ber": certificate.holdout.ber,
        "hard_decision_ber": stats.norm.sf(1 / ecct.noise_level(code, EBN0)),
        "gap": certificate.gap,
        "relative_gap": certificate.gap / (certificate.training_ber or 1 / case.m / code.bits),
    }
    if kind == "analysed":
        row["theorem_3"] = ecct.generalization_bound(3, **decoder.bound_settings()).value
    return row | {"cpu_seconds": time.process_time() - started}


def run_trials(run, kinds: list[str], panels: dict, trials: int, budget: float) -> list[dict]:
    """Measure whole trials while the budget lasts. A run that is stopped goes on from its file."""
    file = run.options.out / f"{run.name}.seed{run.options.seed}.partial.json"
    rows = json.loads(file.read_text()) if file.exists() and not run.options.tiny else []
    cases = list(dict.fromkeys(itertools.chain(*panels.values())))
    for index, (trial, kind, case) in enumerate(itertools.product(range(trials), kinds, cases)):
        if index < len(rows):
            continue
        spent = sum(row["cpu_seconds"] for row in rows)
        if rows and trial > rows[-1]["trial"] and spent * (trial + 1) / trial > budget:
            break
        seed = int(np.random.default_rng([run.options.seed, index]).integers(2**31))
        rows.append({"trial": trial, "kind": kind, **vars(case), **measure(kind, case, seed)})
        if not run.options.tiny:
            write_text(file, to_json(rows))
    return rows


def report(run, rows: list[dict], kinds: list[str], panels: dict) -> None:
    """Draw each panel's gaps above its error rates, and test its trend."""
    figure, axes = new_figure(2 * len(kinds), len(panels), panel=(3.9, 2.6))
    axes, medians, trends = np.reshape(axes, (len(kinds), 2, -1)), [], []
    for (i, kind), (j, size) in itertools.product(enumerate(kinds), enumerate(panels)):
        wanted = ({"kind": kind, **vars(case)}.items() for case in panels[size])
        groups = [[row for row in rows if case <= row.items()] for case in wanted]
        quantity = "relative_gap" if run.options.paper and size == "L" else "gap"
        points = [(row[size], row[quantity]) for group in groups for row in group]
        test, panel = stats.kendalltau(*zip(*points, strict=True)), {"kind": kind, "against": size}
        trends.append(panel | {"quantity": quantity, "tau": test.statistic, "p": test.pvalue})
        measured = [key for key, value in groups[0][0].items() if isinstance(value, float)]
        middle = [{key: np.median([row[key] for row in g]) for key in measured} for g in groups]
        for group, values in zip(groups, middle, strict=True):
            medians.append(panel | {"size": group[0][size], "trials": len(group)} | values)
        draw(*axes[i, :, j], groups, middle, size, quantity)
        axes[i, 0, j].set_title(f"{kind}: τ = {test.statistic:.2f}, p = {test.pvalue:.1g}")
    axes[0, 1, 0].legend(fontsize="small")
    run.save_figure(figure)
    run.finish(trials=rows, medians=medians, trends=trends)


def draw(top, bottom, groups: list, middle: list[dict], size: str, quantity: str) -> None:
    places, gaps = range(len(groups)), [[row[quantity] for row in group] for group in groups]
    top.boxplot(gaps, positions=places, showfliers=False, medianprops={"color": COLOURS[1]})
    for place, values in zip(places, gaps, strict=True):
        top.plot([place] * len(values), values, ".", color=COLOURS[0])
    labels = {
        "hard_decision": "hard decision",
        "holdout": "fresh words",
        "training": "training set",
    }
    for key, label in labels.items():
        bottom.plot(places, [each[f"{key}_ber"] for each in middle], marker="o", label=label)
    top.set(ylabel=quantity.replace("_", " "))
    bottom.set(xlabel=AXES[size], ylabel="bit error rate")
    for ax in (top, bottom):
        ax.set_xticks(places, [f"{group[0][size]:,}" for group in groups])
        ax.set_xlim(-0.5, len(groups) - 0.5)


def main() -> None:
    run = start(__file__, __doc__, paper="use the paper's codes and sizes, for one CPU hour")
    kinds, panels, trials, budget = ["analysed", "practical"], DEFAULT, 10, np.inf
    if run.options.tiny:
        panels, trials = TINY, 1
    elif run.options.paper:
        run = replace(run, name=f"{run.name}_paper")
        kinds, panels, budget = kinds[:1], PAPER, PAPER_CPU_SECONDS
    report(run, run_trials(run, kinds, panels, trials, budget), kinds, panels)


if __name__ == "__main__":
    main()
