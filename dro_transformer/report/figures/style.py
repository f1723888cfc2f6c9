"""The look that all figures share, and how they are saved."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dro_transformer._support import PathLike, atomic_write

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
