"""Adam on a decoder's weights, one batch at a time."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from dro_transformer._support import Array, InputError
from dro_transformer.ecct.codes.channel import decoder_input
from dro_transformer.ecct.decoders.decoder import Decoder
from dro_transformer.ecct.decoders.networks import Network
from dro_transformer.ecct.decoders.recipe import learning_rate
from dro_transformer.ecct.decoders.words import Purpose, batches, stream

MOMENTS = ("exp_avg", "exp_avg_sq")


class Descent:
    """A training run that goes on from `start`, with Adam's `moments` if it has made steps."""

    def __init__(self, start: Decoder, moments: Mapping[str, Array], attention: str) -> None:
        self.start, self.training = start, start.training
        self.largest_input = start.largest_input
        self.batches = batches(start.code, start.training)
        self.network = Network(
            start.code,
            start.architecture,
            start.weights,
            attention=attention,
            dropout=start.training.recipe.dropout,
            device=start.device,
        )
        self.adam = torch.optim.Adam(self.network.parameters(), fused=True)
        for name, weight in self.network.weights.items():
            state = self.adam.state[weight]
            state["step"] = weight.new_tensor(start.training.steps)
            for moment in MOMENTS:
                saved = moments[f"{moment}:{name}"] if moments else np.zeros(weight.shape)
                state[moment] = weight.new_tensor(saved)

    def step(self) -> float:
        """Make one update, and return the loss of its batch."""
        started, training = time.process_time(), self.training
        received = next(self.batches)
        signed = self.start.architecture.kind == "practical"
        inputs = decoder_input(self.start.code, received, signed=signed)
        self.largest_input = np.maximum(self.largest_input, np.abs(inputs).max(axis=0))
        loss = self._backpropagate(inputs, received < 0)
        length = torch.nn.utils.clip_grad_norm_(
            self.network.parameters(), training.recipe.clip_norm
        )
        if not math.isfinite(loss + float(length)):
            raise InputError(
                f"Training diverged at step {training.steps + 1}. Choose a learning_rate below "
                f"{training.recipe.learning_rate:g}, or fewer layers."
            )
        self.adam.param_groups[0]["lr"] = learning_rate(training)
        self.adam.step()
        spent = training.cpu_seconds + time.process_time() - started
        self.training = replace(training, steps=training.steps + 1, cpu_seconds=spent)
        return loss

    def snapshot(self) -> tuple[Decoder, dict[str, Array]]:
        """Return the decoder as it stands, and Adam's moments."""
        live = self.network.weights
        weights = {name: weight.detach().cpu().numpy() for name, weight in live.items()}
        moments = {
            f"{moment}:{name}": self.adam.state[weight][moment].cpu().numpy()
            for name, weight in live.items()
            for moment in MOMENTS
        }
        decoder = replace(
            self.start, training=self.training, weights=weights, largest_input=self.largest_input
        )
        return decoder, moments

    def _backpropagate(self, inputs: Array, flips: Array) -> float:
        """Find the gradient of the batch's mean loss, in passes that keep memory small."""
        network, device, loss = self.network, self.network.device, 0.0
        x, e = (torch.tensor(a, dtype=torch.float32, device=device) for a in (inputs, flips))
        self.adam.zero_grad()
        seed = stream(self.training.seed, Purpose.DROPOUT, self.training.steps).integers(2**62)
        # Dropout can draw only from torch's global generators, so they are put back afterwards.
        on_cpu = device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else None, device_type=device.type):
            (torch.default_generator if on_cpu else torch).manual_seed(int(seed))
            size = network.words_per_pass
            for words, targets in zip(torch.split(x, size), torch.split(e, size), strict=True):
                mean = functional.binary_cross_entropy_with_logits(-network(words), targets)
                share = mean * (len(words) / len(x))
                torch.autograd.backward(share)
                loss += share.item()
        return loss
