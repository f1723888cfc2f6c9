"""Figure 3 of the ECCT paper: do the measured gap and its bound move together with T and L?"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from dro_transformer import ecct
from experiments._harness import COLOURS, new_figure, start

EBN0 = 2.0
BATCH_SIZE = 32


@dataclass(frozen=True)
class Scale:
    width: int
    samples: int
    trials: int
    holdout: int
    depths: tuple[int, ...]
    block_size: int  # of the WiMAX parent
    deleted_columns: tuple[int, ...]
    epochs: dict[str, int]


TINY = Scale(8, 32, 2, 32, (1, 2), 24, (9, 8), {"a": 1, "b": 1})
DEFAULT = Scale(16, 1024, 6, 2048, (1, 2, 3, 4), 24, (9, 6, 3, 0), {"a": 32, "b": 8})
# The paper gives the width, the samples, the trials and the parent code. The rest is our choice.
PAPER = Scale(32, 12_800, 10, 25_600, (1, 2, 3, 4, 5, 6), 44, (8, 6, 4, 2, 0), {"a": 32, "b": 8})


def measure(panel: str, code, layers: int, kind: str, scale: Scale, seed: int) -> dict:
    """Train on one fixed set, and return its gap and the bounds."""
    architecture = ecct.Architecture(kind=kind, layers=layers, width=scale.width)
    recipe = ecct.Recipe(
        steps=scale.epochs[panel] * scale.samples // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        learning_rate=0.01,
        ebn0=EBN0,
        samples=scale.samples,
    )
    decoder = ecct.train(code, architecture, recipe, rng=seed)
    certificate = ecct.certify(decoder, words=scale.holdout, rng=seed)
    unit = {"parity_check": code, "T": layers, "d": scale.width, "m": scale.samples}
    measured = decoder.bound_settings() if kind == "analysed" else None
    gap, training_ber = certificate.gap, certificate.training_ber
    return {
        "panel": panel,
        "code": code.name,
        "T": layers,
        "L": code.tokens,
        "seed": seed,
        "training_ber": training_ber,
        "holdout_ber": certificate.holdout.ber,
        "hard_decision_ber": stats.norm.sf(1 / ecct.noise_level(code, EBN0)),
        "gap": gap,
        "gap_bound": certificate.gap_interval[1],
        "relative_gap": gap / training_ber if training_ber else np.inf,
        "unit_norm_bound": ecct.generalization_bound(3, **unit).value,
        "measured_norm_bound": measured and ecct.generalization_bound(3, **measured).value,
    }


def group(rows: list[dict], size: str) -> dict[int, dict[str, list]]:
    """Collect each quantity over the trials of each size."""
    quantities = [key for key, value in rows[0].items() if isinstance(value, float)]
    return {
        value: {key: [row[key] for row in rows if row[size] == value] for key in quantities}
        for value in sorted({row[size] for row in rows})
    }


def draw(top, bottom, groups: dict, quantity: str) -> None:
    places = range(len(groups))
    trials = [each[quantity] for each in groups.values()]
    top.boxplot(trials, positions=places, showfliers=False, medianprops={"color": COLOURS[1]})
    for place, values in zip(places, trials, strict=True):
        top.plot([place] * len(values), values, ".", color=COLOURS[0])
    for key, label in (("measured_norm_bound", "measured norms"), ("unit_norm_bound", "norms 1")):
        if medians := [np.median(each[key]) for each in groups.values() if key in each]:
            bottom.plot(places, medians, label=label)
    bottom.set(ylabel="Theorem 3 (vacuous above 1)", ylim=(0, 1.1 * bottom.get_ylim()[1]))
    bottom.legend()
    for ax in (top, bottom):
        ax.set_xticks(places, map(str, groups))
        ax.set_xlim(-0.5, len(groups) - 0.5)


def main() -> None:
    run = start(
        __file__,
        __doc__,
        paper="use the paper's sizes, which take days",
        practical="train the practical decoder, which the theorems do not cover",
    )
    options = run.options
    scale = TINY if options.tiny else PAPER if options.paper else DEFAULT
    kind, z = "practical" if options.practical else "analysed", scale.block_size
    ccsds = ecct.load_code("CCSDS(128,64)")
    names = (f"WiMAX({(24 - j) * z},{(12 - j) * z})" for j in scale.deleted_columns)
    panels = {
        "a": ("T", "gap", [(ccsds, layers) for layers in scale.depths]),
        "b": ("L", "relative_gap", [(ecct.load_code(name), 1) for name in names]),
    }
    seeds = np.random.default_rng(options.seed)
    figure, axes = new_figure(2, 2, panel=(4.6, 3.0))
    trials, medians, trends = [], [], []
    for column, (panel, (size, quantity, cases)) in enumerate(panels.items()):
        rows = [
            measure(panel, code, layers, kind, scale, int(seed))
            for code, layers in cases
            for seed in seeds.integers(2**31, size=scale.trials)
        ]
        groups = group(rows, size)
        draw(axes[column], axes[column + 2], groups, quantity)
        trials += rows
        medians += [
            {"panel": panel, "size": value} | {key: float(np.median(each[key])) for key in each}
            for value, each in groups.items()
        ]
        test = stats.kendalltau([row[size] for row in rows], [row[quantity] for row in rows])
        trends.append({"panel": panel, "kendall_tau": test.statistic, "p_value": test.pvalue})
    axes[0].set(title="(a) CCSDS(128,64)", ylabel="gap")
    axes[1].set(title=f"(b) descendants of WiMAX({24 * z},{12 * z})", ylabel="gap / training BER")
    axes[2].set(xlabel="layers T")
    axes[3].set(xlabel="tokens L")
    figure.suptitle(f"{kind} decoder, d = {scale.width}, m = {scale.samples:,}, {EBN0:g} dB")
    run.save_figure(figure)
    run.finish(trials=trials, medians=medians, trends=trends)


if __name__ == "__main__":
    main()
