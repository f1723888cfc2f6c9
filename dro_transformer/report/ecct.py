"""Figures of channel decoders: the mask, error rates and bounds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from dro_transformer import ecct
from dro_transformer.report.figures import COLOURS, MARKERS, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PIXELS = 400  # a side; a longer mask is drawn in blocks
_AXIS_LABELS = {"m": "training words m", "T": "layers T", "L": "tokens L, at fixed P and n/L"}


def plot_mask(code: ecct.Code) -> "Figure":
    """Draw the pairs of tokens that may attend to each other. Lines part the bits and checks.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> plot_mask(ecct.load_code("Hamming(7,4)")).axes[0].get_title().splitlines()[1]
    'L = 10, P = 10, 64% of pairs allowed'
    """
    from matplotlib.colors import ListedColormap

    block = math.ceil(code.tokens / _MAX_PIXELS)
    side = math.ceil(code.tokens / block)
    rows, columns = code.mask.nonzero()
    image = np.zeros((side, side), bool)
    image[rows // block, columns // block] = True
    figure, (ax,) = new_figure(panel=(5.2, 5.2))
    colours, extent = ListedColormap(["white", COLOURS[0]]), (0, side * block, side * block, 0)
    ax.imshow(image, cmap=colours, vmin=0, vmax=1, extent=extent, interpolation="nearest")
    ax.grid(False)
    ax.axhline(code.bits, color=COLOURS[1], linewidth=0.8)
    ax.axvline(code.bits, color=COLOURS[1], linewidth=0.8)
    blocks = f", in blocks of {block}" if block > 1 else ""
    share = 100 * code.mask.nnz / code.tokens**2
    ax.set(xlabel=f"key token: bits, then checks{blocks}", ylabel="query token")
    ax.set_title(
        f"{code.name}\nL = {code.tokens:,}, P = {code.sparsity:,}, {share:.3g}% of pairs allowed",
        parse_math=False,
    )
    return figure


def plot_error_rates(rates: Mapping[str, Sequence[ecct.ErrorRate]], title: str = "") -> "Figure":
    """Draw each named decoder's bit and word error rates against Eb/N0, with their intervals.

    Where no error was seen, an arrow hangs from the upper end of the interval.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> decoder = ecct.HardDecision(ecct.load_code("Hamming(7,4)"))
    >>> rates = [ecct.error_rate(decoder, ebn0, words=100, rng=0) for ebn0 in (2, 4)]
    >>> [ax.get_ylabel() for ax in plot_error_rates({decoder.name: rates}).axes]
    ['bit error rate', 'word error rate']
    """
    figure, axes = new_figure(1, 2, panel=(4.8, 4.6))
    for ax, (quantity, unit) in zip(axes, {"ber": "bit", "wer": "word"}.items(), strict=True):
        styles = itertools.cycle(zip(COLOURS, MARKERS, strict=True))
        for (name, points), (colour, marker) in zip(rates.items(), styles, strict=False):
            ordered = sorted(points, key=lambda rate: float(np.mean(rate.ebn0)))
            ebn0 = np.array([np.mean(rate.ebn0) for rate in ordered])
            y = np.array([getattr(rate, quantity) for rate in ordered])
            low, high = np.transpose([getattr(rate, f"{quantity}_interval") for rate in ordered])
            seen = y > 0
            ax.plot(ebn0[seen], y[seen], label=name, color=colour, marker=marker, markersize=4)
            style = {"fmt": "none", "color": colour, "capsize": 3}
            ax.errorbar(ebn0[seen], y[seen], np.array([y - low, high - y])[:, seen], **style)
            ax.errorbar(ebn0[~seen], high[~seen], high[~seen] / 2, uplims=True, **style)
        ax.set(xlabel="Eb/N0 (dB)", ylabel=f"{unit} error rate", yscale="log")
    figure.suptitle(title, parse_math=False)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def plot_bounds(**settings: Unpack[ecct.BoundSettings]) -> "Figure":
    """Draw each printed bound against m, T and L, around settings of `generalization_bound`.

    Theorem 4 is drawn if the settings give a noise level. A curve breaks where it is undefined.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> len(plot_bounds(L=10, P=10, d=2, m=1000).axes)
    3
    """
    noisy = settings.get("rho") is not None or settings.get("ebn0") is not None
    centre = ecct.generalization_bound(4 if noisy else 3, **settings).settings
    sweeps = {
        "m": np.geomspace(min(centre["m"], 100), float(max(centre["m"], 10**10)), 17),
        "T": np.linspace(1, max(centre["T"], 8), 8),
        "L": np.geomspace(centre["P"], 64 * centre["L"], 13),
    }
    figure, axes = new_figure(1, 3, panel=(3.9, 3.9))
    for ax, (name, sweep) in zip(axes, sweeps.items(), strict=True):
        sizes = sorted({round(size) for size in sweep.tolist()})
        for i, (label, values) in enumerate(_curves(centre, name, sizes).items()):
            style = {"color": COLOURS[i], "marker": MARKERS[i], "fillstyle": "none"}
            ax.plot(np.array(sizes, float), values, label=label, linewidth=1, **style)
        ax.axhline(1, color="black", linestyle=":", label="vacuous above")
        ax.set(xlabel=_AXIS_LABELS[name], xscale="linear" if name == "T" else "log")
    axes[0].set(ylabel="bound on the gap", yscale="log")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(", ".join(f"{name} = {centre[name]:,}" for name in "LPdTm"))
    return figure


def _curves(centre: Mapping[str, Any], name: str, sizes: list[int]) -> dict[str, list[float]]:
    """Return each theorem's bound as the setting `name` runs through `sizes`; NaN if undefined."""
    curves: dict[str, list[float]] = {}
    for size in sizes:
        point = {**centre, name: size}
        if centre["n"]:
            point["n"] = max(1, centre["n"] * point["L"] // centre["L"])
        for theorem in (1, 2, 3, 4) if centre["rho"] else (1, 2, 3):
            bound = ecct.generalization_bound(theorem, **point)
            found = {f"Theorem {theorem}" + " (one layer)" * (theorem < 3): bound}
            if theorem == 4:
                found["Theorem 4, b_x ≥ B_emb"] = bound.restricted or bound
            for label, each in found.items():
                curves.setdefault(label, []).append(each.value or math.nan)
    return curves
