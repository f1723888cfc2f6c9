"""Figure 3 of the ECCT paper: does the generalization gap grow with the depth T and the length L?

The paper gives 2 dB, d = 32, 12,800 training words, 10 trials, and CCSDS(128,64) for T. The rest
was fixed before any result was seen. The whole run takes about four CPU hours, and goes on where
it was stopped.
"""

import time
from dataclasses import dataclass

import numpy as np

from dro_transformer import ecct
from dro_transformer.ecct.recipe import draw_words
from experiments._harness import kept, start

EBN0, WORDS, STEPS, SEEDS = 2.0, 12_800, 2000, 10
SIZES = {"T": (1, 2, 4), "L": (72, 144, 288)}
# A deep analysed decoder does not learn from a Xavier start, so it keeps its default method.
METHODS = {"practical": {"method": "plain", "learning_rate": 0.005}, "analysed": {}}
# How many seeds each series lags behind the first, so that the main question is answered first.
LAGS = {("practical", "T"): 0, ("analysed", "T"): 2, ("practical", "L"): 4, ("analysed", "L"): 4}
AXES = {"T": "layers T", "L": "tokens L"}
MEASURES = "gap", "divided_gap"


@dataclass(frozen=True)
class Job:
    kind: str
    panel: str
    size: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.panel}{self.size}-seed{self.seed}"


def short_wimax(tokens: int) -> ecct.Code:
    """Lift WiMAX's base matrix of rate 1/2 by z = L / 36, scaling shifts as the standard does."""
    z, longest = tokens // 36, ecct.load_code("WiMAX(2304,1152)").parity_check
    matrix = np.zeros((12, z, 24, z), np.uint8)
    for row, column in zip(*longest[::96].nonzero(), strict=True):
        matrix[row, :, column // 96] = np.roll(np.eye(z), column % 96 * z // 96, axis=1)
    return ecct.Code(matrix.reshape(12 * z, 24 * z), f"WiMAX base, z = {z}")


def measure(job: Job, steps: int, words: int, checkpoint) -> dict:
    """Train one decoder. A seed fixes the training and test words, whatever the depth and kind."""
    started = time.process_time()
    code = ecct.load_code("CCSDS(128,64)") if job.panel == "T" else short_wimax(job.size)
    layers = job.size if job.panel == "T" else 1
    shape = ecct.Architecture(kind=job.kind, layers=layers, width=32, expansion=4)
    recipe = ecct.Recipe(steps=steps, batch_size=64, ebn0=EBN0, samples=words, **METHODS[job.kind])
    decoder = ecct.train(code, shape, recipe, rng=job.seed, checkpoint=checkpoint, resume=True)
    test, _ = ecct.transmit(code, np.zeros((words, code.bits)), EBN0, rng=job.seed)
    row = vars(job) | {
        "training_ber": decoder.training.bit_errors / test.size,
        "test_ber": decoder.decode(test).mean(),
        "hard_training_ber": (draw_words(code, decoder.training) < 0).mean(),
        "hard_test_ber": (test < 0).mean(),
    }
    if job.kind == "analysed":
        row["theorem_3"] = ecct.generalization_bound(3, **decoder.bound_settings()).value
    return row | {"cpu_seconds": time.process_time() - started}


def main() -> None:
    run = start(__file__, __doc__, finished="report the jobs that have finished, and run no more")
    seeds, steps, words = (2, 1, 16) if run.options.tiny else (SEEDS, STEPS, WORDS)
    jobs = [
        Job(kind, panel, size, SEEDS * run.options.seed + seed)
        for kind, panel in LAGS
        for seed in range(seeds)
        for size in SIZES[panel]
    ]
    for job in sorted(jobs, key=lambda job: job.seed + LAGS[job.kind, job.panel]):
        file = run.folder / f"{job.name}.json"
        print(kept(file, measure, job, steps, words, file.with_suffix(".npz")), flush=True)


if __name__ == "__main__":
    main()
