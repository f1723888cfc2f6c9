"""Figures of comparisons and worst cases, and the style that all figures share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer._support import Bools, Floats, Ints, PathLike, atomic_write
from dro_transformer.data import Dataset, arrangement_of, names_or_numbers
from dro_transformer.model import Transformer, network_of, setting_of
from dro_transformer.report.text import scored_targets
from dro_transformer.robust import WorstCase, is_linear, kind_of, shift_sizes, worst_case_path
from dro_transformer.studies import Comparison, Repeats, Result, worst_rmse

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
_STEPS_DRAWN = 100
_MULTIPLES = (0.0, 0.5, 1.0, 2.0)  # of the shift
_PAGE_PANEL = (5.4, 3.0)  # inches, which a phone can still show
_LEGEND_BELOW: dict[str, Any] = {
    "loc": "outside lower center",
    "ncols": 2,
    "frameon": False,
    "fontsize": "small",
}


def literal(text: str) -> str:
    """Return the user's text as Matplotlib should draw it: short, and never as mathematics."""
    short = text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"
    return " ".join(short.split()).replace("$", r"\$")


def plot_forecasts(comparison: Comparison) -> "Figure":
    """Draw the truth over a stretch of the test data, with the predictions of the leading rows."""
    data, problem = comparison.test_sets.get("test", comparison.problem.data), comparison.problem
    tokens = np.flatnonzero(problem.scored_tokens)
    rows, steps = _stretch(data, tokens)
    targets = np.flatnonzero(problem.scored)[:_COORDINATES_DRAWN]
    figure, axes = new_figure(len(targets), panel=_PAGE_PANEL)
    curves = {"truth": data.y[rows]}
    for row in reversed(_leading_rows(comparison)):  # the recommended one is drawn on top
        if row.model is not None:
            curves[_label(row)] = network_of(row.model).predict(data.x[rows], quiet=True)
    # A window is labelled with the time of its first input, which names that step of its series.
    times = {} if data.starts is None else dict(zip(data.starts, data.labels or (), strict=False))
    for ax, target, name in zip(axes, targets, scored_targets(problem), strict=False):
        for (label, values), colour in zip(curves.items(), ("black", *COLOURS), strict=False):
            points = _with_breaks(steps, values[:, tokens, target])
            ax.plot(*points, color=colour, marker=".", markersize=3, linewidth=1, label=label)
        ax.set(ylabel=literal(name), xlabel="step" if data.windows else "tokens, sample by sample")
        if not data.series and (named := [step for step in steps.flat if step in times]):
            ticks = named[:: -(-len(named) // 3)]
            ax.set_xticks(ticks, [literal(times[step]) for step in ticks])
            ax.set_xlabel("")
    figure.legend(*axes[0].get_legend_handles_labels(), **_LEGEND_BELOW)
    return figure


def _label(row: Result) -> str:
    """Return a row's name, and say if its training returned a linear model."""
    return row.name + " (linear)" * bool(row.solution and is_linear(row.solution.model))


def _stretch(data: Dataset, tokens: Ints) -> tuple[Ints, Ints]:
    """Choose the latest samples whose scored `tokens` do not overlap, from the last series.

    Return their rows, and the step of each scored target, with the shape (rows, tokens).
    """
    length, span = data.x.shape[1], tokens[-1] - tokens[0] + 1
    most = max(_STEPS_DRAWN // span, 1)
    if data.starts is None:
        rows = np.arange(len(data))[-most:]
        return rows, np.arange(len(rows))[:, None] * (span + (span > 1)) + tokens
    series = np.array(data.series or [""] * len(data))
    chosen: list[int] = []
    own = np.flatnonzero(series == series[-1])
    for row in own[np.argsort(-data.starts[own])]:
        if len(chosen) < most and (not chosen or data.starts[row] + span <= data.starts[chosen[0]]):
            chosen.insert(0, int(row))
    horizon = arrangement_of(data).horizon
    first = data.starts[chosen] + (length if horizon is None else horizon)
    return np.array(chosen), first[:, None] + tokens


def _with_breaks(steps: Ints, values: Floats) -> tuple[Floats, Floats]:
    """Flatten a curve, with NaN where a step is skipped, so that no line is drawn across."""
    gaps = np.flatnonzero(np.diff(steps.ravel()) > 1) + 1
    return np.insert(steps.astype(float), gaps, np.nan), np.insert(values, gaps, np.nan)


def _leading_rows(comparison: Comparison) -> list[Result]:
    """Return the best Transformer and the best baseline, with the recommended row first."""
    baselines = [row for row in comparison.rows if not row.solution]
    rows = [
        min(group, key=comparison.validation_error) for group in (comparison.results, baselines)
    ]
    best = comparison.recommended or rows[0]
    return [best, rows[1] if best.solution else rows[0]]


def plot_shift(comparison: Comparison) -> "Figure":
    """Draw each model's proved worst RMSE against the size of the shift, up to twice the ball's."""
    shift, problem = comparison.shift, comparison.problem
    assert shift is not None
    data, names = comparison.test_sets.get("test", problem.data), scored_targets(problem)
    balls = [replace(shift, radius=multiple * shift.radius) for multiple in _MULTIPLES]
    sizes = shift.radius * shift_sizes(shift, problem)
    moved = np.flatnonzero(sizes)
    figure, axes = new_figure(min(len(names), _COORDINATES_DRAWN), panel=(5.4, 3.8))
    rows = [(row, row.model) for row in comparison.rows if row.model and row.name != "mean"]
    for row, model in rows:
        bounds = np.array([worst_rmse(w, model)[1] for w in worst_case_path(model, data, balls)])
        style = {"linestyle": "-" if row.solution else "--", "markersize": 4, "label": _label(row)}
        for ax, curve in zip(axes, bounds.T, strict=False):
            ax.plot(np.multiply(_MULTIPLES, sizes[moved[0]]), curve, **style)
    first = literal(names_or_numbers(problem.input_names, "x", len(sizes))[moved[0]])
    others = ", the others in proportion" * (len(moved) > 1)
    for ax, name in zip(axes, names, strict=False):
        ax.set(xlabel=f"shift in {first}{others}", ylabel=f"worst RMSE of {literal(name)}")
        ax.set_ylim(bottom=0)
    figure.legend(*axes[0].get_legend_handles_labels(), **_LEGEND_BELOW)
    return figure


def plot_risks(comparison: Comparison) -> "Figure":
    """Draw the risks and the worst cases of the models against the radius of their training."""
    figure, (on_data, worst) = new_figure(1, 2)
    results, places = comparison.results, range(len(comparison.results))
    names = [*comparison.test_sets, "train"]
    for name, colour in zip(names, COLOURS * len(names), strict=False):
        colour = COLOURS[-1] if name == "train" else colour
        risks = [result.scores.risk[name] for result in results]
        on_data.plot(places, risks, color=colour, label=literal(name))
        if name != "train" and "least squares" in comparison.baselines:
            level = comparison.baselines["least squares"].risk[name]
            label = f"{literal(name)}, least squares"
            on_data.axhline(level, color=colour, linestyle=":", label=label)
    attacks = [(w.lower, w.upper) for row in results if (w := row.empirical_worst)]
    trained = [(s.own_lower_bound, s.value) for row in results if (s := row.solution)]
    models = ("empirical model", COLOURS[3], attacks), ("robust model", COLOURS[2], trained)
    for label, colour, brackets in models:
        lower, upper = zip(*brackets, strict=True)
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
    """Draw the mean of robust minus empirical risk against the radius, with its intervals."""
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
    targets = setting.to_box(data[samples], quiet=True).y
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
    grid_data = data
    if worst.ball.shift is None:  # the moves start from the data as the ball's support holds it
        centre = kind_of(worst.ball).centred(setting.to_box(data, quiet=True), setting)
        grid_data = Dataset(*setting.from_box(centre))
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
    """Draw the lower and the upper bound on the worst case against the radius."""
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
