"""Figures of comparisons and worst cases, and the style that all figures share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer._support import Bools, Floats, PathLike, atomic_write
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, network_of, setting_of
from dro_transformer.robust import WorstCase, kind_of
from dro_transformer.studies import Comparison, Repeats, worst_case_brackets
from dro_transformer.tables import names_or_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")


def new_figure(
    rows: int = 1, columns: int = 1, *, panel: tuple[float, float] = (4.6, 3.5)
) -> tuple["Figure", list[Any]]:
    """Return a figure and its axes, row by row, without touching pyplot's global state."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.set_prop_cycle(color=COLOURS, marker=MARKERS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(alpha=0.25)
    return figure, axes


def save_figure(figure: "Figure", stem: PathLike) -> list[Path]:
    """Write ``stem.png`` and ``stem.pdf``, and return their paths."""
    paths = []
    for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
        paths.append(Path(f"{stem}.{kind}"))
        with atomic_write(paths[-1]) as stream:
            figure.savefig(stream, format=kind, dpi=130, metadata=metadata)
    return paths


_SAMPLES_DRAWN, _COORDINATES_DRAWN, _LABEL_LENGTH = 4, 3, 24


def literal(text: str) -> str:
    """Return the user's text as Matplotlib should draw it: short, and never as mathematics."""
    short = text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"
    return " ".join(short.split()).replace("$", r"\$")


def plot_risks(comparison: Comparison) -> "Figure":
    figure, (on_data, worst) = new_figure(1, 2)
    results, places = comparison.results, range(len(comparison.results))
    names = [*comparison.test_sets, "train"]
    for name, colour in zip(names, COLOURS * len(names), strict=False):
        colour = COLOURS[-1] if name == "train" else colour
        risks = [result.scores.risk[name] for result in results]
        on_data.plot(places, risks, color=colour, label=literal(name))
        if name != "train":
            level = comparison.baselines["least squares"].risk[name]
            label = f"{literal(name)}, least squares"
            on_data.axhline(level, color=colour, linestyle=":", label=label)
    models = ("empirical model", COLOURS[3]), ("robust model", COLOURS[2])
    brackets = np.transpose(worst_case_brackets(comparison), (1, 2, 0))
    for (label, colour), (lower, upper, _) in zip(models, brackets, strict=True):
        worst.plot(places, upper, color=colour, label=label)
        worst.fill_between(places, lower, upper, color=colour, alpha=0.2, linewidth=0)
    floors = {place: r.floor.value for place, r in enumerate(results) if r.floor is not None}
    if floors:
        label = "floor under all weights"
        worst.plot(*zip(*floors.items(), strict=True), "--^", color=COLOURS[6], label=label)
    on_data.set(title="Risk of the model trained at each radius", ylabel="risk")
    worst.set(title="Worst case within the radius", ylabel="worst-case risk")
    for ax in (on_data, worst):
        _radius_axis(ax, [result.ball.radius for result in results])
        ax.set_ylim(bottom=0)
    on_data.set_ylim(top=1.3 * on_data.get_ylim()[1])  # room for the legend
    on_data.legend(fontsize="small", ncols=3, loc="upper center", columnspacing=1, frameon=False)
    worst.legend(fontsize="small", frameon=False)
    return figure


def plot_differences(repeats: Repeats) -> "Figure":
    figure, (ax,) = new_figure(panel=(6.0, 3.6))
    for index, name in enumerate(repeats.comparisons[0].test_sets or ["train"]):
        intervals = repeats.differences(name)
        ax.errorbar(
            np.arange(len(intervals)) + 0.04 * index,
            [interval.mean for interval in intervals],
            [interval.high - interval.mean for interval in intervals],
            capsize=3,
            label=literal(name),
        )
    ax.axhline(0, color="black", linewidth=0.8)
    _radius_axis(ax, repeats.radii)
    title = f"Means of {len(repeats.seeds)} repeats, with {repeats.confidence:.0%} intervals"
    ax.set(title=title, ylabel="robust minus empirical risk")
    ax.legend(frameon=False)
    return figure


def plot_flow(models: Mapping[str, Transformer], data: Dataset) -> "Figure":
    """Draw each scored token of a few samples from the input to the last layer, and its target."""
    first = next(iter(models.values()))
    setting, depth = setting_of(first), len(first.weights)
    shown = min(setting.dim, _COORDINATES_DRAWN)
    figure, axes = new_figure(len(models), shown, panel=(9.2 / max(shown, 2), 2.7))
    # Samples from all over the targets' range are easier to tell apart than the first few.
    ranked = np.argsort(data.y[..., 0].mean(axis=1), kind="stable")
    samples = np.unique(ranked[np.linspace(0, len(data) - 1, _SAMPLES_DRAWN).astype(int)])
    targets = setting.targets.to_box(data.y[samples])
    labels = names_or_numbers(data.labels, "sample ", len(data))
    ticks = ["input", *(f"layer {t + 1}" if depth < 5 else str(t + 1) for t in range(depth))]
    for row, (title, model) in enumerate(models.items()):
        flow = model.flow(data.x[samples])[:, :, first.scored_tokens]
        for coordinate, ax in enumerate(axes[row * shown : (row + 1) * shown]):
            for index, (sample, colour) in enumerate(zip(samples, COLOURS, strict=False)):
                style = {"color": colour, "marker": "osD^"[index], "markersize": 4}
                lines = ax.plot(flow[:, index, :, coordinate], linewidth=1, alpha=0.8, **style)
                if row == coordinate == 0:
                    lines[0].set_label(f" {literal(labels[sample])}")
                if setting.scored[coordinate]:
                    ends = targets[index, first.scored_tokens, coordinate]
                    ax.plot(np.full(len(ends), depth + 0.6), ends, linestyle="", **style)
            ax.set_xticks([*range(depth + 1), depth + 0.6], [*ticks, "target"])
            low, high = setting.grid.low[coordinate], setting.grid.high[coordinate]
            margin = 0.05 * (high - low)
            ax.set(title=title, ylabel=f"coordinate {coordinate + 1} in the box")
            ax.set(xlim=(-0.2, depth + 0.9), ylim=(low - margin, high + margin))
    figure.legend(loc="outside lower center", ncols=2 if shown == 1 else 4, frameon=False)
    return figure


def _radius_axis(ax: Any, radii: list[float]) -> None:
    """Space radii evenly, since they may run from 0 to infinity."""
    ax.set_xticks(range(len(radii)), [f"{radius:g}" for radius in radii])
    ax.set_xlabel("radius (0 is empirical training)")
    if len(radii) > 8:
        ax.tick_params(axis="x", labelrotation=60)


_MOVES_DRAWN, _MOVES_LISTED, _POINTS_DRAWN = 40, 10, 2000


def plot_worst_case(model: Transformer, data: Dataset, worst: WorstCase) -> "Figure":
    """Draw the moves that raise the risk most: of the inputs, of the targets, and of the loss.

    The last panel has the bounds on the worst case against the radius.
    """
    law, setting = worst.law, setting_of(model, worst.quantized)
    assert isinstance(law, Dataset)
    centre = kind_of(worst.ball).centred(setting.to_box(data, quiet=True), setting)
    grid_data = Dataset(setting.inputs.from_box(centre.x), setting.targets.from_box(centre.y))
    losses = network_of(model, worst.quantized).losses
    before, after = losses(data, quiet=True)[worst.origins], losses(law, quiet=True)
    moved = np.flatnonzero(worst.distances > 0)
    gains = (law.weights * (after - before))[moved]
    atoms = moved[np.argsort(-gains, kind="stable")][:_MOVES_DRAWN]
    origins = worst.origins[atoms]
    sides = [("Inputs", "x", data.input_names, setting.movable)]
    if (law.y[atoms] != grid_data.y[origins]).any():
        sides.append(("Targets", "y", data.target_names, setting.scored))
    figure, axes = new_figure(len(sides), 4 - len(sides), panel=(3.2 + 0.7 * len(sides), 3.6))
    for ax, (title, letter, names, mask) in zip(axes, sides, strict=False):
        start, end = getattr(grid_data, letter), getattr(law, letter)[atoms]
        names = names_or_numbers(names, letter, start.shape[2])
        _draw_moves(ax, start, start[origins], end, names, mask[: len(names)])
        ax.set_title(f"{title}: where tokens moved")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )

    listed, ax = atoms[:_MOVES_LISTED], axes[-2]
    labels = names_or_numbers(data.labels, "sample ", len(data))
    shares = law.weights[listed] / data.weights[worst.origins[listed]]
    ticks = [
        f"{literal(labels[o])} ({s:.0%})"
        for o, s in zip(worst.origins[listed], shares, strict=True)
    ]
    rows = np.arange(len(listed))
    ax.hlines(rows, before[listed], after[listed], color=COLOURS[1], linewidth=1)
    ax.plot(before[listed], rows, "o", color=COLOURS[0])
    ax.plot(after[listed], rows, "X", color=COLOURS[1])
    ax.set_yticks(rows, ticks, fontsize="small")
    ax.set(xlabel="loss", ylabel="sample (share of it moved)", ylim=(max(len(rows), 1) - 0.5, -0.5))
    ax.set_title(f"Mass left {len(np.unique(worst.origins[moved]))} of {len(data):,} samples")
    _draw_bracket(axes[-1], worst)
    return figure


def _draw_bracket(ax: Any, worst: WorstCase) -> None:
    radii, lower, upper = worst.curve
    ax.fill_between(radii, lower, upper, color=COLOURS[-1], alpha=0.25, linewidth=0)
    ax.plot(radii, upper, "--", color=COLOURS[-2], marker="", label="proved bound")
    ax.plot(radii, lower, "-", color=COLOURS[1], marker="", label="worst law found")
    ax.set(xlabel="radius", ylabel="risk", ylim=(0, None), title="The worst case lies between")
    ax.legend(frameon=False)


def _draw_moves(
    ax: Any, cloud: Floats, start: Floats, end: Floats, names: tuple[str, ...], mask: Bools
) -> None:
    """Draw tokens in the plane of the two coordinates that move most, or against their position."""
    spread = np.ptp(np.concatenate([cloud, end]), axis=(0, 1))
    movement = abs(end - start).sum(axis=(0, 1)) / np.where(spread > 0, spread, 1) + mask
    shown = np.sort(np.argsort(-movement, kind="stable")[:2])

    def plane(tokens: Floats) -> Floats:
        points = tokens[..., shown]
        if len(shown) == 1:
            # A small offset for each sample keeps arrows at one position apart.
            offsets = np.linspace(-0.2, 0.2, len(tokens) + 2)[1:-1, None]
            points = np.dstack([np.arange(1, tokens.shape[1] + 1) + offsets, points])
        return points.reshape(-1, 2)

    tails, heads = plane(start), plane(end)
    differ = (tails != heads).any(axis=1)
    ax.plot(*plane(cloud)[:_POINTS_DRAWN].T, ".", color=COLOURS[-1], label="the data")
    ax.plot(*tails[differ].T, "o", color=COLOURS[0], markersize=5, label="before")
    ax.plot(*heads[differ].T, "X", color=COLOURS[1], label="after")
    arrow = {"arrowstyle": "->", "color": COLOURS[1], "alpha": 0.6}
    for tail, head in zip(tails[differ][:_POINTS_DRAWN], heads[differ], strict=False):
        ax.annotate("", head, tail, arrowprops=arrow)
    ax.set_xlabel(literal(names[shown[0]]) if len(shown) == 2 else "position")
    ax.set_ylabel(literal(names[shown[-1]]))
    if len(shown) == 1:
        ax.locator_params(axis="x", integer=True)
