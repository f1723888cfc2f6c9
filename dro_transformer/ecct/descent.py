"""Gradient descent on a decoder's weights, one batch at a time."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dro_transformer._support import Array, InputError
from dro_transformer.ecct.architecture import TiedClass, tied_means, ties_by_degree
from dro_transformer.ecct.codes import decoder_input
from dro_transformer.ecct.decoder import Decoder
from dro_transformer.ecct.networks import Network
from dro_transformer.ecct.recipe import Purpose, batches, learning_rate, stream

MOMENTS = ("exp_avg", "exp_avg_sq")
_MOMENTUM = 0.9
_MUON_RATE = 2.5  # the spectral norm of a step, in units of the learning rate
_MUON_FLOOR = 1e-3  # directions with less than this share of a gradient are rounding noise
_READOUT_TOKENS = 16  # a logit sums Adam's steps over all tokens, so longer codes take shorter ones
_ROUNDING = 0.5, 0.9  # the part of a run in which a tied decoder's numbers go onto the grid


class Descent:
    """The optimizer's state in a run that goes on from `start`, with Adam's saved `moments`."""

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
        code, shape, weights = start.code, start.architecture, self.network.weights
        self.tied = TiedClass(code, shape) if shape.kind == "tied" else None
        self.ties = self.tied.labels if self.tied else {}
        self.matrices: list[str] = []  # these take Muon's steps, and the others Adam's
        guided, self.readout_rate = start.training.recipe.method == "guided", 1.0
        if guided and shape.kind == "practical":
            self.ties = ties_by_degree(code, shape.width)
            self.matrices = [name for name in weights if name.startswith("W_") and "/" in name]
        if guided and shape.kind == "analysed":
            self.readout_rate = min(1, _READOUT_TOKENS / code.tokens)
        rest = [w for name, w in weights.items() if name not in (*self.matrices, "W_o2")]
        groups = [{"params": rest}, {"params": [weights["W_o2"]]}]
        self.adam = torch.optim.Adam(groups, fused=True)
        for name, weight in weights.items():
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
        weights = self.network.weights
        for name, labels in self.ties.items():
            gradient = weights[name].grad
            gradient.copy_(torch.from_numpy(tied_means(gradient.cpu().numpy(), labels)))
        length = torch.nn.utils.clip_grad_norm_(
            self.network.parameters(), training.recipe.clip_norm
        )
        if not math.isfinite(loss + float(length)):
            raise InputError(
                f"Training diverged at step {training.steps + 1}. Choose a learning_rate below "
                f"{training.recipe.learning_rate:g}, or fewer layers."
            )
        self.adam.param_groups[0]["lr"] = rate = learning_rate(training)
        self.adam.param_groups[1]["lr"] = rate * self.readout_rate
        self.adam.step()
        for name in self.matrices:
            _muon_step(weights[name], self.adam.state[weights[name]]["exp_avg"], rate)
        spent = training.cpu_seconds + time.process_time() - started
        self.training = replace(training, steps=training.steps + 1, cpu_seconds=spent)
        if self.tied:
            # One number after another is rounded, so that the rest can make up for it.
            rounded = float(np.interp(self.training.fraction, _ROUNDING, (0, 1)))
            for name, weight in self.tied.nearest(self._weights(), rounded).items():
                weights[name].detach().copy_(torch.from_numpy(weight))
        return loss

    def snapshot(self) -> tuple[Decoder, dict[str, Array]]:
        """Return the decoder as it stands, and the optimizer's moments."""
        live = self.network.weights
        moments = {
            f"{moment}:{name}": self.adam.state[weight][moment].cpu().numpy()
            for name, weight in live.items()
            for moment in MOMENTS
        }
        decoder = replace(
            self.start,
            training=self.training,
            weights=self._weights(),
            largest_input=self.largest_input,
        )
        return decoder, moments

    def _weights(self) -> dict[str, Array]:
        """Return the current weights as NumPy arrays."""
        return {
            name: weight.detach().cpu().numpy() for name, weight in self.network.weights.items()
        }

    def _backpropagate(self, inputs: Array, flips: Array) -> float:
        """Find the gradient of the batch's mean loss, in passes that keep memory small."""
        network, device, loss = self.network, self.network.device, 0.0
        x, e = (torch.tensor(a, dtype=torch.float32, device=device) for a in (inputs, flips))
        network.zero_grad()
        seed = stream(self.training.seed, Purpose.DROPOUT, self.training.steps).integers(2**62)
        with _seeded(device, int(seed)):
            size = network.words_per_pass
            for words, targets in zip(torch.split(x, size), torch.split(e, size), strict=True):
                mean = functional.binary_cross_entropy_with_logits(-network(words), targets)
                share = mean * (len(words) / len(x))
                torch.autograd.backward(share)
                loss += share.item()
        return loss


def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Take a Muon step: along the Nesterov momentum, with its singular values set to 1."""
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 1 - _MOMENTUM)
    left, sizes, right = torch.linalg.svd(
        weight.grad.lerp(momentum, _MOMENTUM), full_matrices=False
    )
    sizes = sizes / (sizes + _MUON_FLOOR * sizes[0] + torch.finfo(sizes.dtype).tiny)
    weight.detach().addmm_(left * sizes, right, alpha=-_MUON_RATE * rate)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device` during the block, and then restore them."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            getattr(torch, other.type).set_rng_state(state, other)
        yield
