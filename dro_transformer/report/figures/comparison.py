"""The figures of a comparison: risk against radius, and the flow of tokens through the layers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, setting_of
from dro_transformer.report.figures.style import COLOURS, new_figure
from dro_transformer.studies import Comparison, Repeats, worst_case_brackets
from dro_transformer.tables import names_or_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
