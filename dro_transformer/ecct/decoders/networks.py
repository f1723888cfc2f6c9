"""The two decoders as torch modules. Hidden states have the shape (tokens, words, width)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from dro_transformer._support import Array, InputError, one_of, require_memory
from dro_transformer.ecct.codes.code import Code
from dro_transformer.ecct.decoders.architecture import Architecture
from dro_transformer.ecct.decoders.attention import DenseAttention, PairAttention

_CPU_PASS_BYTES = 2**27  # larger passes lose more to the cache and the allocator than they gain
_CPU_PASS_WORDS = 64
_DEVICE_PASS_BYTES = 2**31
_SPARSE_BREAK_EVEN = 10  # measured: features of a head times the share of allowed pairs


class Network(nn.Module):
    """Maps inputs (words, tokens) to logits (words, bits). A negative logit flips its bit."""

    def __init__(
        self,
        code: Code,
        architecture: Architecture,
        weights: Mapping[str, Array],
        *,
        attention: str = "auto",
        dropout: float = 0.0,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.architecture, self.dropout, self.device = architecture, dropout, _usable(device)
        on_cpu = self.device.type == "cpu"
        if one_of(attention, "attention", ("auto", "sparse", "fused", "dense")) == "auto":
            attention = _fastest(code, architecture, dropout) if on_cpu else "fused"
        if attention == "sparse" and not architecture.masked:
            raise InputError("attention='sparse' needs a masked decoder. Choose 'auto'.")
        word_bytes = _bytes_per_word(code, architecture, attention, on_cpu)
        remedy = "Choose a smaller decoder, or a masked one with sparse attention."
        require_memory(word_bytes, "The activations of one word", remedy)
        fitting = max(1, (_CPU_PASS_BYTES if on_cpu else _DEVICE_PASS_BYTES) // word_bytes)
        self.words_per_pass = 2 ** int(math.log2(fitting))
        if on_cpu:
            self.words_per_pass = min(self.words_per_pass, _CPU_PASS_WORDS)
        mask = code.mask if architecture.masked else None
        self.attention = (
            PairAttention(mask)
            if attention == "sparse"
            else DenseAttention(mask, fused=attention == "fused")
        )
        self.activation = getattr(functional, architecture.activation)
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(torch.tensor(weight)) for name, weight in weights.items()}
        )
        self.to(self.device)

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.T.contiguous()[:, :, None] * self.weights["W_emb"][:, None]
        practical = self.architecture.kind == "practical"
        for t in range(1, self.architecture.layers + 1):
            x = self._practical_layer(x, t) if practical else self._analysed_layer(x, t)
        return self._map(self._map(x, "o1")[:, :, 0].T, "o2")

    def logits(self, inputs: Array) -> Array:
        """Evaluate any number of words, without dropout or gradients."""
        self.eval()
        with torch.no_grad():
            passes = torch.split(torch.tensor(inputs, device=self.device), self.words_per_pass)
            return torch.cat([self(words) for words in passes]).cpu().numpy()

    def _analysed_layer(self, x: Tensor, t: int) -> Tensor:
        flat = x.flatten(0, 1).T
        qkv = torch.stack([self.weights[f"W_QK/{t}"].T @ flat, flat, flat])
        return self._feed_forward(self._map(self._attend(qkv, x), f"V/{t}"), t)

    def _practical_layer(self, x: Tensor, t: int) -> Tensor:
        d, layers = self.architecture.width, self.architecture.layers
        scales = {"Q": math.sqrt(self.architecture.heads / d), "K": 1.0, "V": 1.0}
        matrix, bias = (
            torch.cat([scale * self.weights[f"{role}_{n}/{t}"] for n, scale in scales.items()], -1)
            for role in ("W", "bias")
        )
        qkv = torch.addmm(bias[:, None], matrix.T, self._norm(x, f"attention/{t}").flatten(0, 1).T)
        x = x + self._map(self._attend(qkv, x), f"O/{t}")
        x = x + self._feed_forward(self._norm(x, f"feedforward/{t}"), t)
        if t == layers // 2:
            x = self._norm(x, "middle")
        return self._norm(x, "last") if t == layers else x

    def _attend(self, qkv: Tensor, x: Tensor) -> Tensor:
        """Take queries, keys and values with the features first. Return the shape of `x`."""
        tokens, words, d = x.shape
        qkv = qkv.view(3, self.architecture.heads, -1, tokens, words)
        mixed: Tensor = self.attention(qkv, self.dropout if self.training else 0.0)
        return mixed.reshape(d, tokens, words).permute(1, 2, 0)

    def _feed_forward(self, x: Tensor, t: int) -> Tensor:
        return self._map(self.activation(self._map(x, f"F1/{t}")), f"F2/{t}")

    def _map(self, x: Tensor, name: str) -> Tensor:
        matrix, bias = self.weights[f"W_{name}"], self.weights.get(f"bias_{name}")
        return functional.linear(x.flatten(0, -2), matrix.T, bias).view(*x.shape[:-1], -1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        gain, shift = self.weights[f"gain_{name}"], self.weights[f"shift_{name}"]
        return functional.layer_norm(x, gain.shape, gain, shift)


def _fastest(code: Code, architecture: Architecture, dropout: float) -> str:
    """Choose the CPU's attention by a rule, not by a timing, so that runs stay repeatable."""
    if not architecture.masked:
        return "fused"
    # Wide heads on a full mask favour matrix products. With dropout, torch does not fuse on a CPU.
    head_width, density = architecture.width / architecture.heads, code.mask.nnz / code.tokens**2
    return "fused" if head_width * density > _SPARSE_BREAK_EVEN and not dropout else "sparse"


def _bytes_per_word(code: Code, architecture: Architecture, attention: str, on_cpu: bool) -> int:
    """Estimate the memory that one word needs for a forward and a backward pass."""
    heads, d = architecture.heads, architecture.width
    if attention == "sparse":
        scores = code.mask.nnz * (2 * heads if on_cpu else 6 * d)
    else:
        scores = 4 * heads * code.tokens**2
    states = code.tokens * d * (12 + 3 * architecture.expansion)
    return int(4 * architecture.layers * (states + scores))


def _usable(device: str) -> torch.device:
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"device={device!r} cannot be used ({reason}). Choose 'cpu'.") from None
    return torch.device(device)
