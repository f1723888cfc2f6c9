"""`ecct train` and `ecct evaluate`, and the options and output that all `ecct` commands share."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from dro_transformer import ecct
from dro_transformer._support import InputError, one_of
from dro_transformer.cli.console import (
    INTERRUPTED,
    Json,
    Overwrite,
    note,
    print_json,
    print_table,
    progress_bar,
)
from dro_transformer.cli.flags import panel
from dro_transformer.cli.output import check_files, claimed
from dro_transformer.report import format_bound, plot_error_rates, save_figure
from dro_transformer.studies import stamp

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DecoderFile = Annotated[Path | None, Option("--decoder", help="A file from `ecct train`.")]
Dense = Annotated[bool, Option("--dense", help="Let every token attend to every other.")]
Delta = Annotated[float, Option(help="The probability with which a bound may fail.")]
Device = Annotated[str, Option(help="A torch device. Only cpu has been run.")]
Seed = Annotated[int, Option(help="Fixes everything random.")]
FigureFolder = Annotated[Path | None, Option("--out", help="A folder for figures, PNG and PDF.")]
_RECIPE = ecct.Recipe()
_shape, _recipe = panel("Decoder"), panel("Training")
_DEFAULT_EBN0 = (4.0, 5.0, 6.0)
_DEFAULT_ITERATIONS = (5, 50)
_SHORT_BITS = 256  # on longer codes, ordered statistics are slow and far from optimal


@dataclass(frozen=True, kw_only=True)
class CodeOptions:
    """Which code to use, and which of its parity-check matrices."""

    code: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_FILE",
            help="A name such as bch-63-45, ccsds-128-64 or wimax-1056-528, or a matrix's file.",
        ),
    ] = None
    block_size: Annotated[int | None, Option(help="Of a quasi-cyclic base matrix.")] = None
    transpose: Annotated[
        bool | None,
        Option(help="The file has a row for each bit, or is an alist with the checks first."),
    ] = None
    matrix: Annotated[
        str,
        Option(help="given, systematic, or low-weight: light checks, on which decoders do best."),
    ] = "given"

    @property
    def file(self) -> Path | None:
        """The file that --code names, if it names one."""
        return Path(self.code) if self.code and os.path.isfile(self.code) else None

    def load(self) -> ecct.Code:
        """Return the code, with the parity-check matrix that --matrix names."""
        if self.code is None:
            raise InputError("A code is needed. Give --code NAME_OR_FILE, such as bch-63-45.")
        code = ecct.load_code(self.code, block_size=self.block_size, transpose=self.transpose)
        forms = {"systematic": code.row_reduced, "low-weight": code.low_weight}
        choice = one_of(self.matrix, "matrix", ["given", *forms])
        return code if choice == "given" else forms[choice]()


def load_subject(
    source: CodeOptions, file: Path | None, device: str = "cpu"
) -> tuple[ecct.Code | None, ecct.Decoder | None]:
    """Return the code and the decoder that --code or --decoder names."""
    described = source != CodeOptions()
    if file is None:
        return source.load() if described else None, None
    if described:
        raise InputError(
            f"{file} holds its own code. Leave out --code, --block-size, --transpose and --matrix."
        )
    decoder = ecct.Decoder.load(file, device=device)
    if decoder.training.fraction < 1:
        note(f"{file} is a checkpoint at {decoder.training.fraction:.0%} of its training.")
    return decoder.code, decoder


def refuse_to_overwrite_figures(
    folder: Path | None, names: list[str], overwrite: bool, inputs: list[Path | None]
) -> None:
    """Check, before any work, that the named figures may be written to `folder`."""
    if folder is not None:
        paths = (folder / f"{name}.{kind}" for name in names for kind in ("png", "pdf"))
        check_files(list(paths), overwrite, inputs)


def save_figures(folder: Path | None, figures: Mapping[str, Callable[[], "Figure"]]) -> None:
    """Draw and save each figure, if a folder was given."""
    if folder is not None:
        for name, draw in figures.items():
            note(f"wrote {' and '.join(map(str, save_figure(draw(), folder / name)))}")


def print_result(command: str, result: dict[str, Any]) -> None:
    """Print a command's result as JSON, under the package's version."""
    print_json(stamp(f"ecct {command}") | result)


def code_summary(code: ecct.Code) -> dict[str, Any]:
    """Describe a code by what needs no elimination."""
    return {"name": code.name, "bits": code.bits, "checks": code.checks}


def number(value: float | None) -> str:
    """Format a number to four digits, or a dash for None."""
    return "-" if value is None else f"{value:.4g}"


def interval(ends: tuple[float, float]) -> str:
    """Format an interval, with its ends rounded outwards."""
    return f"[{format_bound(ends[0], upper=False)}, {format_bound(ends[1])}]"


def training_bound_text(
    bound: float, bits: int, theorem_3: float | None, ebn0: Iterable[float], delta: float
) -> str:
    """Describe a tied decoder's bound from its training set, beside Theorem 3."""
    return (
        f"From the training words alone, as {bits} bits name the decoder, with delta {delta:g}:\n"
        f"on the training channel ({', '.join(map(number, ebn0))} dB), true BER at most "
        f"{format_bound(bound)}.\nTheorem 3 on the same decoder bounds only its gap, by "
        f"{number(theorem_3)}."
    )


def train(
    source: CodeOptions,
    out: Annotated[Path, Option(help="The decoder's file and checkpoint.")] = Path("decoder.npz"),
    kind: Annotated[
        str, _shape("practical, analysed (the theorems'), or tied (bounded by its training set).")
    ] = "practical",
    layers: Annotated[int | None, _shape("T: 2, or 1 if tied.")] = None,
    width: Annotated[int | None, _shape("d: 32, or 2 if tied.")] = None,
    expansion: Annotated[
        int | None, _shape("u, hidden units per unit of d: 4, or 1 if tied.")
    ] = None,
    heads: Annotated[int | None, _shape("8 if practical, or else 1.")] = None,
    activation: Annotated[str | None, _shape("gelu, relu, tanh or sigmoid.")] = None,
    dense: Dense = False,
    steps: Annotated[int | None, _recipe("Updates: 2000, unless there is a budget.")] = None,
    cpu_seconds: Annotated[float, _recipe("A budget of process CPU time.")] = math.inf,
    samples: Annotated[
        int | None, _recipe("A fixed set of so many words, not fresh noise.")
    ] = None,
    ebn0: Annotated[list[float] | None, _recipe("dB. Repeatable.", show_default="2 to 7")] = None,
    batch_size: Annotated[int, _recipe("Words per update.")] = _RECIPE.batch_size,
    method: Annotated[str | None, _recipe("guided, or plain: Adam from a Xavier start.")] = None,
    learning_rate: Annotated[float | None, _recipe("The peak: 0.01, or 0.1 if tied.")] = None,
    warmup: Annotated[float, _recipe("The share of the run before the peak.")] = _RECIPE.warmup,
    clip_norm: Annotated[float, _recipe("The longest gradient.")] = _RECIPE.clip_norm,
    dropout: Annotated[float, _recipe("On the attention probabilities.")] = _RECIPE.dropout,
    attention: Annotated[str, _recipe("auto, sparse, fused or dense: speed only.")] = "auto",
    device: Device = "cpu",
    seed: Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint --out.")] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train a Transformer decoder on the AWGN channel. Needs the torch extra."""
    if out.exists() and not (resume or overwrite):
        raise InputError(f"{out} exists. Choose another --out, or add --resume or --overwrite.")
    check_files([out], overwrite=True, inputs=[source.file])
    new = not (resume or out.exists())
    subject = source.load()
    shape: dict[str, Any] = {"kind": kind, "layers": layers, "width": width, "heads": heads}
    shape |= {"expansion": expansion, "activation": activation, "masked": not dense}
    architecture = ecct.Architecture(**shape)
    recipe = ecct.Recipe(
        steps=steps,
        cpu_seconds=cpu_seconds,
        samples=samples,
        ebn0=ebn0 or _RECIPE.ebn0,
        batch_size=batch_size,
        method=method,  # type: ignore[arg-type]
        learning_rate=learning_rate,
        warmup=warmup,
        clip_norm=clip_norm,
        dropout=dropout,
    )
    try:
        with claimed(out) if new else nullcontext(), progress_bar() as progress:
            decoder = ecct.train(
                subject,
                architecture,
                recipe,
                rng=seed,
                attention=attention,
                device=device,
                checkpoint=out,
                resume=resume,
                progress=progress,
            )
    except KeyboardInterrupt as interrupt:
        if hasattr(interrupt, "decoder"):
            note(f"Stopped, and saved {out}. Repeat the command with --resume to go on.")
        raise Exit(INTERRUPTED) from None
    _print_training(decoder, out, json)


def _print_training(decoder: ecct.Decoder, out: Path, json: bool) -> None:
    """Print what was trained and how long it took, as text or as JSON."""
    training = decoder.training
    parameters = sum(weight.size for weight in decoder.weights.values())
    if json:
        result = {"file": str(out), "code": code_summary(decoder.code)}
        record = {"architecture": asdict(decoder.architecture), "training": asdict(training)}
        print_result("train", result | record | {"parameters": parameters})
        return
    source = "fixed" if training.recipe.samples else "fresh"
    print(f"Trained the {decoder.name} for {decoder.code.name}: {parameters:,} parameters.")
    print(
        f"{training.steps:,} steps on {training.words:,} {source} words took "
        f"{training.cpu_seconds:,.0f} CPU seconds."
    )
    print(f"Next: dro-transformer ecct evaluate --decoder {out}")


def evaluate(
    source: CodeOptions,
    decoder: DecoderFile = None,
    ebn0: Annotated[
        list[float] | None, Option(help="Eb/N0 in dB. Repeatable.", show_default="4, 5, 6")
    ] = None,
    words: Annotated[int, Option(help="Words for each rate and for the certificate.")] = 10_000,
    word_errors: Annotated[int, Option(help="For each rate, go on to this many errors.")] = 0,
    max_words: Annotated[int, Option(help="Where --word-errors gives up.")] = 10**7,
    iterations: Annotated[
        list[int] | None, Option(help="Of belief propagation. Repeatable.", show_default="5, 50")
    ] = None,
    early_stop: Annotated[bool, Option(help="End belief propagation at zero syndrome.")] = True,
    order: Annotated[
        list[int] | None,
        Option(help="Of ordered statistics. Repeatable.", show_default="2, up to 256 bits"),
    ] = None,
    codewords: Annotated[str, Option(help="random, or zero for long codes.")] = "random",
    delta: Delta = 0.05,
    device: Device = "cpu",
    seed: Seed = 0,
    out: FigureFolder = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Measure and certify a decoder's error rate. With --code, run only the baselines."""
    refuse_to_overwrite_figures(out, ["error_rates"], overwrite, [source.file, decoder])
    subject, trained = load_subject(source, decoder, device)
    if subject is None:
        raise InputError("Give --decoder FILE, or --code NAME_OR_FILE for the baselines alone.")
    decoders: list[Any] = [
        *([trained] if trained else []),
        ecct.HardDecision(subject),
        *(
            ecct.BeliefPropagation(subject, i, early_stop)
            for i in iterations or _DEFAULT_ITERATIONS
        ),
        *(ecct.OrderedStatistics(subject, i) for i in order or [2] * (subject.bits <= _SHORT_BITS)),
    ]
    with progress_bar() as progress:
        common: dict[str, Any] = {"words": words, "delta": delta, "rng": seed, "progress": progress}
        own: dict[str, Any] = dict(
            common, word_errors=word_errors, max_words=max_words, codewords=codewords
        )
        rates = {
            each.name: [ecct.error_rate(each, level, **own) for level in ebn0 or _DEFAULT_EBN0]
            for each in decoders
        }
        certificate = ecct.certify(trained, **common) if trained else None
    theorem_3 = None
    if trained and certificate and certificate.training_bound is not None:
        theorem_3 = ecct.generalization_bound(3, **trained.bound_settings(), delta=delta).value
    if json:
        result = _evaluation_json(subject, rates, certificate) | {"theorem_3": theorem_3}
        print_result("evaluate", result)
    else:
        _print_rates(subject, rates, delta)
        if certificate:
            _print_certificate(certificate, theorem_3)
    save_figures(out, {"error_rates": lambda: plot_error_rates(rates, subject.name)})


def _evaluation_json(
    code: ecct.Code, rates: dict[str, list[ecct.ErrorRate]], certificate: ecct.Certificate | None
) -> dict[str, Any]:
    """Return the error rates and the certificate as plain values."""
    fields = (
        "ber_bound",
        "training_ber",
        "gap",
        "gap_interval",
        "training_bound",
        "description_bits",
    )
    return {
        "code": code_summary(code) | {"dimension": code.dimension},
        "results": [
            {"decoder": name} | rate.summary() | {"ebn0": rate.ebn0[0]}
            for name, points in rates.items()
            for rate in points
        ],
        "certificate": certificate
        and {"holdout": certificate.holdout.summary()}
        | {name: getattr(certificate, name) for name in fields},
    }


def _print_rates(code: ecct.Code, rates: dict[str, list[ecct.ErrorRate]], delta: float) -> None:
    """Print one row for each decoder and Eb/N0, with its counts and intervals."""
    columns = ["decoder", "dB", "words", "wrong", "wrong bits", "BER", "interval", "-ln BER"]
    columns += ["WER", "interval"]
    rows = [
        [
            name,
            number(rate.ebn0[0]),
            *(f"{count:,}" for count in (rate.words, rate.word_errors, rate.bit_errors)),
            f"{rate.ber:.3g}",
            interval(rate.ber_interval),
            f"{-math.log(rate.ber):.2f}" if rate.ber else "-",
            f"{rate.wer:.3g}",
            interval(rate.wer_interval),
        ]
        for name, points in rates.items()
        for rate in points
    ]
    title = (
        f"{code.name}, rate {code.rate:.3g}. All decoders use the same {code.checks:,} checks. "
        f"Each interval may miss with probability {delta:g}."
    )
    print_table(columns, rows, title)


def _print_certificate(certificate: ecct.Certificate, theorem_3: float | None) -> None:
    """Print the bounds on the true bit error rate and on the gap."""
    holdout = certificate.holdout
    levels = ", ".join(map(number, holdout.ebn0))
    print(f"\nCertificate on the training channel ({levels} dB), delta {holdout.delta:g}")
    print(f"  hold-out: {holdout.bit_errors:,} wrong bits in {holdout.words:,} fresh words")
    most = format_bound(certificate.ber_bound)
    print(f"  true BER: at most {most} (measured {number(holdout.ber)})")
    if certificate.gap_interval is None:
        print("  true gap: none, as there is no finished training on a fixed set (--samples)")
    else:
        measured = f"measured {number(certificate.gap)}"
        training = f"training BER {number(certificate.training_ber)}"
        print(f"  true gap: in {interval(certificate.gap_interval)} ({measured}, {training})")
    if certificate.training_bound is not None and certificate.description_bits:
        bound, bits = certificate.training_bound, certificate.description_bits
        text = training_bound_text(bound, bits, theorem_3, holdout.ebn0, holdout.delta)
        print(f"\n{text}")
