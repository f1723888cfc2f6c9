"""A model as a torch module. Importing this module loads torch."""

import torch
from torch import Tensor, nn

from dro_transformer.layers import Weights
from dro_transformer.layers.torch import torch_level
from dro_transformer.model.network import Network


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

    def __init__(self, network: Network):
        super().__init__()
        setting = network.setting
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

    def forward(self, x: Tensor) -> Tensor:
        own = (
            self.low[: len(self.input_low)]
            + (x.to(self.low.dtype) - self.input_low) / self.input_scale
        )
        tokens = self._settle(torch.cat([own, self.filler.expand(*x.shape[:-1], -1)], dim=-1))
        for layer in self.layers:
            weights = [getattr(layer, name) for name in Weights._fields]
            tokens = self._settle(self._layer.unclipped(tokens, weights, torch))
        outputs = (
            self.target_low + (tokens - self.low)[..., : len(self.target_low)] * self.target_scale
        )
        return outputs.to(x.dtype) if x.is_floating_point() else outputs

    def _settle(self, tokens: Tensor) -> Tensor:
        if self._layer.quantized:
            return self.low + torch_level(tokens, self.low, self.high, self.step) * self.step
        return tokens.clamp(self.low, self.high)
