"""What do analysed decoders reach on BCH(31,16) at 4 dB, and what can their training set prove?"""

from dro_transformer import ecct
from experiments._harness import start

EBN0 = 4.0


def measure(code, architecture, recipe, words: int, seed: int) -> dict:
    decoder = ecct.train(code, architecture, recipe, rng=seed)
    certificate = ecct.certify(decoder, words=words, rng=seed)
    return {
        "decoder": decoder.name,
        "code": code.name,
        "m": decoder.training.words,
        "cpu_seconds": decoder.training.cpu_seconds,
        "bits": certificate.description_bits,
        "training_ber": certificate.training_ber,
        "holdout_ber": certificate.holdout.ber,
        "holdout_interval": certificate.holdout.ber_interval,
        "training_bound": certificate.training_bound,
        "theorem_3": ecct.generalization_bound(3, **decoder.bound_settings()).value,
    }


def main() -> None:
    run = start(__file__, __doc__)
    given, tied = ecct.load_code("BCH(31,16)"), ecct.Architecture(kind="tied")
    light, deeper = given.low_weight(), ecct.Architecture(kind="tied", layers=2, width=4)
    cases = [
        (given, ecct.Architecture(kind="analysed"), {"cpu_seconds": 15}),
        (given, tied, {"samples": 10_000}),
        *((light, shape, {"samples": m}) for shape in (tied, deeper) for m in (10_000, 100_000)),
    ]
    words, size = (50, {"steps": 2, "samples": 50}) if run.options.tiny else (50_000, {})
    rows = [
        measure(code, shape, ecct.Recipe(ebn0=EBN0, **recipe | size), words, run.options.seed)
        for code, shape, recipe in cases
    ]
    run.finish(decoders=rows)


if __name__ == "__main__":
    main()
