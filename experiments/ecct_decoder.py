"""How well does a practical ECCT decode BCH(63,45) after under 30 CPU minutes of training?"""

import math

from dro_transformer import ecct
from dro_transformer.report import plot_error_rates
from experiments._harness import start

# -ln(BER) of the same architecture after 1.28e8 words (Choukroun and Wolf, ICLR 2023, Table 1).
PUBLISHED = {4: 4.47, 5: 5.88, 6: 7.81}


def main() -> None:
    run = start(__file__, __doc__)
    tiny, seed = run.options.tiny, run.options.seed
    code = ecct.load_code("BCH(63,45)")
    # The budget, not the published count of steps, ends the full run. Use one thread.
    recipe = ecct.Recipe(steps=3 if tiny else 10**6, cpu_seconds=1740, ebn0=(2, 3, 4, 5))
    checkpoint = None if tiny else run.options.out / f"{run.name}.seed{seed}.npz"
    decoder = ecct.train(code, recipe=recipe, rng=seed, checkpoint=checkpoint, resume=not tiny)
    baselines = ecct.HardDecision(code), ecct.BeliefPropagation(code, 5, early_stop=False)
    words = 100 if tiny else 100_000
    rates = {
        each.name: [ecct.error_rate(each, ebn0, words=words, rng=seed) for ebn0 in PUBLISHED]
        for each in (decoder, *baselines, ecct.BeliefPropagation(code, 50))
    }
    run.save_figure(plot_error_rates(rates, code.name))
    rows = [
        {
            "decoder": name,
            **rate.summary(),
            "minus_ln_ber": -math.log(rate.ber) if rate.ber else math.inf,
            "published": PUBLISHED[rate.ebn0[0]] if name == decoder.name else None,
        }
        for name, points in rates.items()
        for rate in points
    ]
    effort = {name: getattr(decoder.training, name) for name in ("steps", "words", "cpu_seconds")}
    run.finish(rates=rows, training=[effort])


if __name__ == "__main__":
    main()
