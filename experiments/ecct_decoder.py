"""How well does a practical ECCT decode BCH(63,45) after minutes of training, and against what?"""

import math
import time
from dataclasses import replace

import numpy as np

from dro_transformer import ecct
from dro_transformer.report import plot_error_rates
from experiments._harness import start

# Layers, the recipe, and the words at each Eb/N0.
SHORT = 4, ecct.Recipe(cpu_seconds=180, ebn0=(3, 4, 5)), {4: 30_000, 5: 60_000, 6: 200_000}
LONG = 8, ecct.Recipe(cpu_seconds=1800, learning_rate=0.006, ebn0=(3, 4)), {4: 150_000, 5: 100_000}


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
    run = start(__file__, __doc__, long="train a deeper decoder for longer")
    tiny, seed = run.options.tiny, run.options.seed
    run = replace(run, name=run.name + "_long" * run.options.long)
    given = ecct.load_code("BCH(63,45)")
    code, (layers, recipe, words) = given.low_weight(), LONG if run.options.long else SHORT
    shape = ecct.Architecture(layers=layers, width=16, heads=2, expansion=2)
    if tiny:
        decoder = ecct.train(code, shape, ecct.Recipe(steps=2), rng=seed)
    else:
        file = run.options.out / f"{run.name}.seed{seed}.npz"
        decoder = ecct.train(code, shape, recipe, rng=seed, checkpoint=file, resume=True)
    others = ecct.BeliefPropagation(code), ecct.BeliefPropagation(given)
    words, rates = dict.fromkeys(words, 50) if tiny else words, {}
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
