"""How well does a practical ECCT decode BCH(63,45) after minutes of training, and against what?"""

import math
import time

import numpy as np

from dro_transformer import ecct
from dro_transformer.report import plot_error_rates
from experiments._harness import start

RECIPE = ecct.Recipe(cpu_seconds=180, ebn0=(3, 4, 5))
WORDS = {4: 30_000, 5: 60_000, 6: 200_000}  # to test on, at each Eb/N0


def rows_of(decoder, words: dict[int, int], seed: int, rates: dict) -> list[dict]:
    """Measure a decoder at each level, and add its curve to `rates`."""
    decoder.decode(-np.eye(1, decoder.code.bits), 1.0)  # compiles, before the clock starts
    label, rows = f"{decoder.name}, {decoder.code.checks} checks", []
    for ebn0, count in words.items():
        started = time.process_time()
        rate = ecct.error_rate(decoder, ebn0, words=count, rng=seed)
        speed = count / (time.process_time() - started)
        rates.setdefault(label, []).append(rate)
        score = -math.log(rate.ber) if rate.ber else math.inf
        rows.append(
            {"decoder": label, **rate.summary(), "minus_ln_ber": score, "words_per_second": speed}
        )
    return rows


def main() -> None:
    run = start(__file__, __doc__)
    tiny, seed = run.options.tiny, run.options.seed
    given = ecct.load_code("BCH(63,45)")
    code = given.low_weight()
    shape = ecct.Architecture(layers=4, width=16, heads=2, expansion=2)
    if tiny:
        decoder = ecct.train(code, shape, ecct.Recipe(steps=2), rng=seed)
    else:
        file = run.options.out / f"{run.name}.seed{seed}.npz"
        decoder = ecct.train(code, shape, RECIPE, rng=seed, checkpoint=file, resume=True)
    others = ecct.BeliefPropagation(code), ecct.BeliefPropagation(given)
    words, rates = dict.fromkeys(WORDS, 50) if tiny else WORDS, {}
    rows = [
        row
        for each in (decoder, *others, ecct.OrderedStatistics(code), ecct.HardDecision(code))
        for row in rows_of(each, words, seed, rates)
    ]
    run.save_figure(plot_error_rates(rates, given.name))
    effort = {name: getattr(decoder.training, name) for name in ("steps", "words", "cpu_seconds")}
    run.finish(rates=rows, training=[effort])


if __name__ == "__main__":
    main()
