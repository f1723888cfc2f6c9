"""How fast is a training step with each kind of attention, and how much memory does WiMAX take?"""

import time

import numpy as np
import torch

from dro_transformer import ecct
from experiments._harness import peak_gigabytes, start

KINDS = ("dense", "fused", "sparse", "auto")


def words_per_second(code, architecture, recipe, attention: str, seed: int) -> float:
    """Time whole steps in CPU time. The first is left out, since it loads the kernels."""
    times = []
    ecct.train(
        code,
        architecture,
        recipe,
        rng=seed,
        attention=attention,
        progress=lambda _: times.append(time.process_time()),
    )
    return recipe.batch_size / float(np.median(np.diff(times)))


def logit_differences(code, batch_size: int, seed: int) -> dict[str, float]:
    """Return how far each attention's logits are from the dense one's, for one decoder."""
    decoder = ecct.train(code, recipe=ecct.Recipe(steps=5, batch_size=batch_size), rng=seed)
    received, _ = ecct.transmit(code, np.zeros((8, code.bits)), 4.0, rng=seed)
    syndromes = (received < 0).astype(int) @ code.parity_check.T % 2
    inputs = torch.tensor(np.hstack([np.abs(received), 1 - 2 * syndromes]), dtype=torch.float32)
    with torch.no_grad():
        logits = {kind: decoder.to_torch(kind)(inputs) for kind in KINDS}
    return {kind: float((logits[kind] - logits["dense"]).abs().max()) for kind in KINDS}


def main() -> None:
    run = start(__file__, __doc__)
    torch.set_num_threads(1)
    seed = run.options.seed
    size = {"steps": 2, "batch_size": 2} if run.options.tiny else {"steps": 6, "batch_size": 128}
    size["method"] = "plain"  # the published optimizer

    # Memory comes first, because a process knows only its peak so far.
    wimax, one_layer = ecct.load_code("WiMAX(1056,528)"), ecct.Architecture(layers=1)
    speed = words_per_second(wimax, one_layer, ecct.Recipe(dropout=0.1, **size), "auto", seed)
    memory = [{"code": wimax.name, "words_per_second": speed, "peak_gigabytes": peak_gigabytes()}]

    rows = []
    for code in map(ecct.load_code, ("BCH(63,45)", "CCSDS(128,64)")):
        differences = logit_differences(code, size["batch_size"], seed)
        for dropout in (0.1, 0.0):
            recipe = ecct.Recipe(dropout=dropout, **size)
            speeds = {
                kind: words_per_second(code, ecct.Architecture(), recipe, kind, seed)
                for kind in KINDS
            }
            rows += [
                {
                    "code": code.name,
                    "dropout": dropout,
                    "attention": kind,
                    "words_per_second": speeds[kind],
                    "times_dense": speeds[kind] / speeds["dense"],
                    "logit_difference": differences[kind],
                }
                for kind in KINDS
            ]
    run.finish(speed=rows, memory=memory)


if __name__ == "__main__":
    main()
