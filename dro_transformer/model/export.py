"""A model as a torch module. Importing this module loads torch."""

import torch
from torch import Tensor, nn

from dro_transformer._support import InputError
from dro_transformer.layers import TORCH, Weights, torch_level
from dro_transformer.model.network import Network, causal_windows


class TorchTransformer(nn.Module):
    """Maps inputs of shape (..., tokens, dim) to outputs, both in the user's units.

    It computes in its own dtype, and answers in that of a floating-point input.
    """

    low: Tensor
    high: Tensor
    step: Tensor
    masses: Tensor
    filler: Tensor
    input_low: Tensor
    input_scale: Tensor
    target_low: Tensor
    target_scale: Tensor
    B: Tensor | None
    c: Tensor | None

    def __init__(self, network: Network):
        super().__init__()
        setting = network.setting
        TORCH.require(setting.layer)
        self._layer = setting.layer
        self.layers = nn.ModuleList(
            nn.ParameterDict(
                {name: torch.tensor(array) for name, array in weights._asdict().items()}
            )
            for weights in network.weights
        )
        buffers = {
            "low": setting.grid.low,
            "high": setting.grid.high,
            "step": setting.grid.step,
            "masses": setting.layer.masses,
            "filler": setting.inputs.filler[:, setting.input_dim :],
            "input_low": setting.inputs.low,
            "input_scale": setting.inputs.scale,
            "target_low": setting.targets.low,
            "target_scale": setting.targets.scale,
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.tensor(array))
        for name, part in zip("Bc", setting.linear or (None, None), strict=True):
            self.register_parameter(
                name, None if part is None else nn.Parameter(torch.tensor(part))
            )

    def forward(self, x: Tensor) -> Tensor:
        inputs, length, tokens = x.to(self.low.dtype), x.shape[-2], len(self.filler)
        if length == tokens:
            outputs = self._predict(inputs)
        elif self._layer.reads_only_past:
            each = self._predict(inputs[..., torch.tensor(causal_windows(length, tokens)), :])
            outputs = torch.cat([each[..., 0, :length, :], each[..., 1:, -1, :]], dim=-2)
        else:
            raise InputError(f"x has {length} tokens, but the model takes sequences of {tokens}.")
        return outputs.to(x.dtype) if x.is_floating_point() else outputs

    def _predict(self, x: Tensor) -> Tensor:
        """Map sequences of the trained length, in the module's own dtype."""
        own = self.low[: len(self.input_low)] + (x - self.input_low) / self.input_scale
        tokens = self._settle(torch.cat([own, self.filler.expand(*x.shape[:-1], -1)], dim=-1))
        for layer in self.layers:
            weights = Weights(**dict(layer.named_parameters()))
            tokens = self._settle(self._layer.unclipped(tokens, weights, torch))
        width = len(self.target_low)
        if self.B is None:
            return self.target_low + (tokens - self.low)[..., :width] * self.target_scale
        correction: Tensor = (tokens - (self.low + self.high) / 2)[..., :width] * self.target_scale
        line: Tensor = nn.functional.linear(x.flatten(-2), self.B, self.c)
        return line.view_as(correction) + correction

    def _settle(self, tokens: Tensor) -> Tensor:
        """Clip tokens to the box, and round them if the model is quantized."""
        if self._layer.quantized:
            levels: Tensor = torch_level(tokens, self.low, self.high, self.step)
            return self.low + levels * self.step
        return tokens.clamp(self.low, self.high)
