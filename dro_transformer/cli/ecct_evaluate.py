"""`ecct evaluate`: error rates beside the baselines, and the hold-out certificate."""

import math
from typing import Annotated, Any

from typer import Option

from dro_transformer import ecct
from dro_transformer._support import InputError
from dro_transformer.cli import ecct_options as shared
from dro_transformer.cli.console import Json, Overwrite, print_table, progress_bar
from dro_transformer.cli.ecct_options import interval, number
from dro_transformer.report import plot_error_rates
from dro_transformer.report.text import format_bound

_DEFAULT_EBN0 = (4.0, 5.0, 6.0)
_DEFAULT_ITERATIONS = (5, 50)
_SHORT_BITS = 256  # on longer codes, ordered statistics are slow and far from optimal


def evaluate(
    decoder: shared.DecoderFile = None,
    code: shared.CodeSource = None,
    block_size: shared.BlockSize = None,
    matrix: shared.MatrixChoice = "given",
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
    delta: shared.Delta = 0.05,
    device: shared.Device = "cpu",
    seed: shared.Seed = 0,
    out: shared.FigureFolder = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Measure and certify a decoder's error rate. With --code, run only the baselines."""
    shared.refuse_to_overwrite_figures(out, ["error_rates"], overwrite)
    subject, trained = shared.load_subject(code, block_size, matrix, decoder, device)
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
        result = _as_json(subject, rates, certificate) | {"theorem_3": theorem_3}
        shared.print_result("evaluate", result)
    else:
        _print_rates(subject, rates, delta)
        if certificate:
            _print_certificate(certificate, theorem_3)
    shared.save_figures(out, {"error_rates": lambda: plot_error_rates(rates, subject.name)})


def _as_json(
    code: ecct.Code, rates: dict[str, list[ecct.ErrorRate]], certificate: ecct.Certificate | None
) -> dict[str, Any]:
    fields = (
        "ber_bound",
        "training_ber",
        "gap",
        "gap_interval",
        "training_bound",
        "description_bits",
    )
    return {
        "code": shared.code_summary(code) | {"dimension": code.dimension},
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
        text = shared.training_bound_text(bound, bits, theorem_3, holdout.ebn0, holdout.delta)
        print(f"\n{text}")
