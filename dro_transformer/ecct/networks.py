"""The decoders as a torch module, on torch's own operations or on the compiled ones."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from dro_transformer._support import Array, InputError, one_of, require_memory
from dro_transformer._support.compiler import WIDTH
from dro_transformer.ecct import kernels
from dro_transformer.ecct.architecture import Architecture
from dro_transformer.ecct.codes import Code

_CPU_PASS_BYTES = 2**27  # larger passes lose more to the cache and the allocator than they gain
_CPU_PASS_WORDS = 64
_DEVICE_PASS_BYTES = 2**31
_SPARSE_BREAK_EVEN = 10  # measured: features of a head times the share of allowed pairs
_DROPOUT_LEVELS = 2**16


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
            attention = _fastest_attention(code, architecture, dropout) if on_cpu else "fused"
        if attention == "sparse" and not architecture.masked:
            raise InputError("attention='sparse' needs a masked decoder. Choose 'auto'.")
        self.words_per_pass = _words_per_pass(code, architecture, attention, on_cpu)
        self.plain = TorchOperations(code.mask if architecture.masked else None, attention)
        self.compiled = CompiledOperations(code.mask) if attention == "sparse" else None
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(torch.tensor(weight)) for name, weight in weights.items()}
        )
        self.to(self.device)

    def forward(self, inputs: Tensor) -> Tensor:
        embedding = self.weights["W_emb"]
        suits_kernels = embedding.is_cpu and inputs.dtype == embedding.dtype == torch.float32
        ops = self.compiled if self.compiled and suits_kernels else self.plain
        practical = self.architecture.kind == "practical"
        x = ops.embed(inputs, embedding)
        for t in range(1, self.architecture.layers + 1):
            x = self._practical_layer(ops, x, t) if practical else self._analysed_layer(ops, x, t)
        scores = ops.first_feature(ops.linear(x, *self._affine("o1")))[: len(inputs)]
        return self.plain.linear(scores, *self._affine("o2"))

    def logits(self, inputs: Array) -> Array:
        """Evaluate any number of words, without dropout or gradients."""
        self.eval()
        with torch.no_grad():
            passes = torch.split(torch.tensor(inputs, device=self.device), self.words_per_pass)
            return torch.cat([self(words) for words in passes]).cpu().numpy()

    def _analysed_layer(self, ops: "Operations", x: Tensor, t: int) -> Tensor:
        """Apply layer t of the theorems' decoder: σ(softmax(X W_QK Xᵀ) X W_V W_F1) W_F2."""
        qkv = torch.cat([ops.linear(x, *self._affine(f"QK/{t}")), x, x], 2)
        mixed = ops.attend(qkv, 1, self.dropout * self.training)
        first, zero = self._affine(f"F1/{t}")
        maps = self.weights[f"W_V/{t}"] @ first, zero, *self._affine(f"F2/{t}")
        return ops.feed_forward(self.architecture.activation, mixed, *maps)

    def _practical_layer(self, ops: "Operations", x: Tensor, t: int) -> Tensor:
        """Apply layer t of Choukroun and Wolf's decoder, and any normalization that follows it."""
        shape, weights = self.architecture, self.weights

        def norm(x: Tensor, name: str) -> Tensor:
            return ops.layer_norm(x, weights[f"gain_{name}"], weights[f"shift_{name}"])

        scale = math.sqrt(shape.heads / shape.width)
        parts = zip(*(self._affine(f"{name}/{t}") for name in "QKV"), strict=True)
        to_qkv = [torch.cat([scale * query, key, value], -1) for query, key, value in parts]
        qkv = ops.linear(norm(x, f"attention/{t}"), *to_qkv)
        mixed = ops.attend(qkv, shape.heads, self.dropout * self.training)
        x = x + ops.linear(mixed, *self._affine(f"O/{t}"))
        maps = *self._affine(f"F1/{t}"), *self._affine(f"F2/{t}")
        x = x + ops.feed_forward(shape.activation, norm(x, f"feedforward/{t}"), *maps)
        if t == shape.layers // 2:
            x = norm(x, "middle")
        return norm(x, "last") if t == shape.layers else x

    def _affine(self, name: str) -> tuple[Tensor, Tensor]:
        """Return a map's matrix and its bias, which is 0 in a decoder without biases."""
        matrix, bias = self.weights[f"W_{name}"], self.weights.get(f"bias_{name}")
        return matrix, matrix.new_zeros(matrix.shape[1]) if bias is None else bias


class TorchOperations(nn.Module):
    """A decoder's operations on any device and type, for states (words, tokens, features).

    Each computes what its namesake in `kernels` does.
    """

    offset: Tensor | None
    pairs: Tensor | None

    def __init__(self, mask: sparse.csr_array | None, attention: str) -> None:
        super().__init__()
        self.attention, offset, pairs = attention, None, None
        if mask is not None and attention == "sparse":
            pairs = torch.tensor(np.array(mask.nonzero()), dtype=torch.int64)
        elif mask is not None:
            offset = torch.tensor(mask.toarray(), dtype=torch.float32).log()
        self.register_buffer("offset", offset, persistent=False)
        self.register_buffer("pairs", pairs, persistent=False)

    def embed(self, inputs: Tensor, embedding: Tensor) -> Tensor:
        return inputs[:, :, None] * embedding

    def first_feature(self, x: Tensor) -> Tensor:
        return x[:, :, 0]

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(x, matrix.T, bias)

    def layer_norm(self, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(x, gain.shape, gain, shift, kernels.NORM_EPSILON)

    def feed_forward(self, activation: str, x: Tensor, *maps: Tensor) -> Tensor:
        return self.linear(getattr(functional, activation)(self.linear(x, *maps[:2])), *maps[2:])

    def attend(self, qkv: Tensor, heads: int, dropout: float) -> Tensor:
        split = torch.unflatten(qkv, 2, (3, heads, -1))
        query, key, value = split.permute(2, 0, 3, 1, 4).contiguous()
        if self.pairs is not None:
            mixed = _attend_to_pairs(query, key, value, self.pairs, dropout)
        elif self.attention == "fused":
            mixed = functional.scaled_dot_product_attention(
                query, key, value, self.offset, dropout, scale=1.0
            )
        else:
            scores = query @ key.mT
            if self.offset is not None:
                scores += self.offset
            mixed = functional.dropout(scores.softmax(-1), dropout) @ value
        return mixed.transpose(1, 2).flatten(2)


class CompiledOperations:
    """The same operations by `kernels`, for states (blocks, tokens, features, WIDTH)."""

    def __init__(self, mask: sparse.csr_array) -> None:
        self.starts, self.columns = mask.indptr.astype(np.int64), mask.indices.astype(np.int64)

    def embed(self, inputs: Tensor, embedding: Tensor) -> Tensor:
        padded = functional.pad(inputs, (0, 0, 0, -len(inputs) % WIDTH))
        blocks = torch.unflatten(padded, 0, (-1, WIDTH))
        return blocks.mT.contiguous()[:, :, None] * embedding[:, :, None]

    def first_feature(self, x: Tensor) -> Tensor:
        return x[:, :, 0].mT.flatten(0, 1)

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        return _call(kernels.linear, kernels.linear_gradient, (), x, matrix, bias)

    def layer_norm(self, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return _call(kernels.layer_norm, kernels.layer_norm_gradient, (), x, gain, shift)

    def feed_forward(self, activation: str, x: Tensor, *maps: Tensor) -> Tensor:
        settings = (kernels.ACTIVATIONS.index(activation),)
        return _call(kernels.feed_forward, kernels.feed_forward_gradient, settings, x, *maps)

    def attend(self, qkv: Tensor, heads: int, dropout: float) -> Tensor:
        keep = _dropout_mask((len(qkv) if dropout else 0, heads, len(self.columns), WIDTH), dropout)
        settings = self.starts, self.columns, heads, keep
        mixed = _call(kernels.attention, kernels.attention_gradient, settings, qkv)
        return mixed / (1 - dropout) if dropout else mixed


Operations = TorchOperations | CompiledOperations


class _KernelCall(torch.autograd.Function):
    """Makes a kernel and its gradient one differentiable operation on tensors."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, gradient: Any, settings: Any, *tensors: Tensor) -> Tensor:
        ctx.gradient, ctx.settings = gradient, settings
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(kernel(*settings, *map(_contiguous_array, tensors)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        arrays = map(_contiguous_array, (*ctx.saved_tensors, d_out))
        return None, None, None, *map(torch.from_numpy, ctx.gradient(*ctx.settings, *arrays))


_call: Callable[..., Tensor] = _KernelCall.apply


def _contiguous_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _attend_to_pairs(
    query: Tensor, key: Tensor, value: Tensor, pairs: Tensor, dropout: float
) -> Tensor:
    """Attend over the allowed `pairs` only. Queries, keys, values: (words, heads, tokens, size)."""
    rows, columns = pairs
    scores = (query[:, :, rows] * key[:, :, columns]).sum(3)
    per_token = torch.zeros_like(query[..., 0])
    top = per_token.scatter_reduce(
        2, rows.expand_as(scores), scores.detach(), "amax", include_self=False
    )
    weights = (scores - top[:, :, rows]).exp()
    weights = weights / per_token.index_add(2, rows, weights)[:, :, rows]
    terms = functional.dropout(weights, dropout)[..., None] * value[:, :, columns]
    return torch.zeros_like(value).index_add(2, rows, terms)


def _dropout_mask(shape: tuple[int, ...], dropout: float) -> Array:
    """Draw a dropout mask from 16 random bits an entry, which is far faster than torch's draw."""
    if not (count := math.prod(shape)):
        return np.ones(shape, np.uint8)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count // 4 + 1)
    threshold = min(round(dropout * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
    return (bits.view(np.uint16)[:count] >= threshold).view(np.uint8).reshape(shape)


def _fastest_attention(code: Code, architecture: Architecture, dropout: float) -> str:
    """Choose the CPU's attention by a rule, not by a timing, so that runs stay repeatable."""
    if not architecture.masked:
        return "fused"
    # Wide heads on a full mask favour matrix products. With dropout, torch does not fuse on a CPU.
    head_width, density = architecture.width / architecture.heads, code.mask.nnz / code.tokens**2
    return "fused" if head_width * density > _SPARSE_BREAK_EVEN and not dropout else "sparse"


def _words_per_pass(code: Code, architecture: Architecture, attention: str, on_cpu: bool) -> int:
    """Return how many words to backpropagate at once, or refuse if even the fewest do not fit."""
    heads, d, fewest = architecture.heads, architecture.width, 1
    states = code.tokens * d * (12 + 3 * architecture.expansion)
    if attention != "sparse":
        numbers = states + 4 * heads * code.tokens**2
    elif not on_cpu:
        numbers = states + 6 * d * code.mask.nnz
    else:  # the kernels store no units and no scores, only a byte of dropout for each
        numbers, fewest = code.tokens * d * 12 + heads * code.mask.nnz // 4, WIDTH
    word_bytes = 4 * architecture.layers * numbers
    remedy = "Choose a smaller decoder, or a masked one with sparse attention."
    require_memory(fewest * word_bytes, "The activations of the smallest batch", remedy)
    fitting = max(fewest, (_CPU_PASS_BYTES if on_cpu else _DEVICE_PASS_BYTES) // word_bytes)
    words: int = 2 ** int(math.log2(fitting))
    return min(words, _CPU_PASS_WORDS) if on_cpu else words


def _usable(device: str) -> torch.device:
    """Return the torch device of this name, if it can hold a tensor."""
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"device={device!r} cannot be used ({reason}). Choose 'cpu'.") from None
    return torch.device(device)
