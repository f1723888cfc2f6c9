"""Does our belief propagation give the error rates of an independent simulation?"""

import math
import warnings

from dro_transformer import ecct
from experiments._harness import start

# -ln(BER) at 4, 5 and 6 dB: after 5 iterations, and after up to 50 that stop at zero syndrome.
REFERENCE = {
    "BCH(31,16)": {5: (4.60, 5.89, 7.59), 50: (5.12, 6.87, 9.14)},
    "BCH(63,45)": {5: (4.08, 4.87, 5.99), 50: (4.32, 5.56, 7.39)},
    "BCH(63,51)": {5: (4.30, 5.22, 6.27), 50: (4.57, 5.76, 7.43)},
    "LDPC(49,24)": {5: (5.30, 7.11, 9.74), 50: (6.11, 8.56, 11.74)},
    "CCSDS(128,64)": {5: (6.47, 9.61, 13.7), 50: (8.02, 12.08)},
}


def main() -> None:
    run = start(__file__, __doc__)
    size = {"words": 50} if run.options.tiny else {"word_errors": 1000, "max_words": 500_000}
    warnings.filterwarnings("ignore", "Only .* word errors")  # the table shows the counts
    rows = []
    for name, columns in REFERENCE.items():
        for iterations, references in columns.items():
            decoder = ecct.BeliefPropagation(ecct.load_code(name), iterations, iterations == 50)
            for ebn0, reference in enumerate(references, start=4):
                rate = ecct.error_rate(decoder, ebn0, rng=run.options.seed, **size)
                low, high = rate.ber_interval
                rows.append(
                    {
                        "code": name,
                        "iterations": iterations,
                        **rate.summary(),
                        "minus_ln_ber": -math.log(rate.ber) if rate.ber else math.inf,
                        "reference": reference,
                        "in_interval": low <= math.exp(-reference) <= high,
                    }
                )
    run.finish(rates=rows)


if __name__ == "__main__":
    main()
