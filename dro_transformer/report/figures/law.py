"""The figure of a worst-case law: which samples moved where, and the bracket by radius."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer._support import Bools, Floats
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, network_of, setting_of
from dro_transformer.report.figures.comparison import literal
from dro_transformer.report.figures.style import COLOURS, new_figure
from dro_transformer.robust import WorstCase, kind_of
from dro_transformer.tables import names_or_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
