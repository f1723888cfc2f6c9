"""The options and the output that the `ecct` commands share."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dro_transformer import ecct
from dro_transformer._support import InputError, one_of
from dro_transformer.cli.console import note, print_json
from dro_transformer.cli.output import check_files
from dro_transformer.report.figures import save_figure
from dro_transformer.report.text import format_bound
from dro_transformer.studies import stamp

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CODE_HELP = "A name such as bch-63-45, ccsds-128-64 or wimax-1056-528, or a parity-check file."

CodeSource = Annotated[str | None, Option("--code", metavar="NAME_OR_FILE", help=CODE_HELP)]
BlockSize = Annotated[int | None, Option(help="The block size of a quasi-cyclic base matrix.")]
MatrixChoice = Annotated[
    str, Option(help="given, systematic, or low-weight: light checks, on which decoders do best.")
]
DecoderFile = Annotated[Path | None, Option("--decoder", help="A file from `ecct train`.")]
Dense = Annotated[bool, Option("--dense", help="Let every token attend to every other.")]
Delta = Annotated[float, Option(help="The probability with which a bound may fail.")]
Device = Annotated[str, Option(help="A torch device. Only cpu has been run.")]
Seed = Annotated[int, Option(help="Fixes everything random.")]
FigureFolder = Annotated[Path | None, Option("--out", help="A folder for figures, PNG and PDF.")]


def with_matrix(code: ecct.Code, matrix: str) -> ecct.Code:
    """Return the same code with the parity-check matrix that --matrix names."""
    forms = {"given": lambda: code, "systematic": code.row_reduced, "low-weight": code.low_weight}
    return forms[one_of(matrix, "matrix", forms)]()


def load_subject(
    source: str | None, block_size: int | None, matrix: str, file: Path | None, device: str = "cpu"
) -> tuple[ecct.Code | None, ecct.Decoder | None]:
    """Return the code and the decoder that --code or --decoder names."""
    if file is None and source is not None:
        return with_matrix(ecct.load_code(source, block_size=block_size), matrix), None
    if file is None:
        if matrix != "given":
            raise InputError("--matrix needs a code. Give --code.")
        return None, None
    if source is not None or block_size is not None or matrix != "given":
        raise InputError(f"{file} holds its own code. Leave out --code, --block-size and --matrix.")
    decoder = ecct.Decoder.load(file, device=device)
    if decoder.training.fraction < 1:
        note(f"{file} is a checkpoint at {decoder.training.fraction:.0%} of its training.")
    return decoder.code, decoder


def refuse_to_overwrite_figures(folder: Path | None, names: list[str], overwrite: bool) -> None:
    if folder is not None:
        paths = (folder / f"{name}.{kind}" for name in names for kind in ("png", "pdf"))
        check_files(list(paths), overwrite)


def save_figures(folder: Path | None, figures: Mapping[str, Callable[[], "Figure"]]) -> None:
    if folder is not None:
        for name, draw in figures.items():
            note(f"wrote {' and '.join(map(str, save_figure(draw(), folder / name)))}")


def print_result(command: str, result: dict[str, Any]) -> None:
    print_json(stamp(f"ecct {command}") | result)


def code_summary(code: ecct.Code) -> dict[str, Any]:
    """Describe a code by what needs no elimination."""
    return {"name": code.name, "bits": code.bits, "checks": code.checks}


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def interval(ends: tuple[float, float]) -> str:
    return f"[{format_bound(ends[0], upper=False)}, {format_bound(ends[1])}]"


def training_bound_text(
    bound: float, bits: int, theorem_3: float | None, ebn0: Iterable[float], delta: float
) -> str:
    return (
        f"From the training words alone, as {bits} bits name the decoder, with delta {delta:g}:\n"
        f"on the training channel ({', '.join(map(number, ebn0))} dB), true BER at most "
        f"{format_bound(bound)}.\nTheorem 3 on the same decoder bounds only its gap, by "
        f"{number(theorem_3)}."
    )
