"""Three ways to compute the same masked attention.

Each takes queries, keys and values as one tensor (3, heads, features, tokens, words), with the
queries already scaled, and returns (heads, features, tokens, words).
"""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from dro_transformer._support import Array
from dro_transformer.ecct.decoders import kernels

_DROPOUT_LEVELS = 2**16


class DenseAttention(nn.Module):
    """Attention that scores every pair of tokens: written out plainly, or by torch's fused call."""

    offset: Tensor | None

    def __init__(self, mask: sparse.csr_array | None, *, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        offset = None if mask is None else torch.tensor(mask.toarray(), dtype=torch.float32).log()
        self.register_buffer("offset", offset, persistent=False)

    def forward(self, qkv: Tensor, dropout: float) -> Tensor:
        query, key, value = qkv.permute(0, 4, 1, 3, 2).contiguous()
        if self.fused:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, self.offset, dropout, scale=1.0
            )
        else:
            scores = query @ key.mT
            if self.offset is not None:
                scores += self.offset
            mixed = functional.dropout(scores.softmax(-1), dropout) @ value
        return mixed.permute(1, 3, 2, 0)


class PairAttention(nn.Module):
    """Attention whose time and memory grow with the number of allowed pairs."""

    rows: Tensor
    columns: Tensor

    def __init__(self, mask: sparse.csr_array) -> None:
        super().__init__()
        starts, columns = mask.indptr.astype(np.int64), mask.indices.astype(np.int64)
        rows = np.repeat(np.arange(mask.shape[0]), np.diff(starts))
        # The mask is symmetric, so sorting its pairs by column lists their mirror images in order.
        self.layout = starts, columns, np.lexsort((rows, columns))
        self.register_buffer("rows", torch.tensor(rows), persistent=False)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    def forward(self, qkv: Tensor, dropout: float) -> Tensor:
        if not qkv.is_cpu or qkv.dtype != torch.float32:
            shape = qkv.shape[1], len(self.rows), qkv.shape[-1]
            return self.gathered(qkv, functional.dropout(qkv.new_ones(shape), dropout))
        if not dropout:
            return self.compiled(qkv, None)
        keep = _draw_kept((qkv.shape[1], len(self.rows), qkv.shape[-1]), dropout)
        return self.compiled(qkv, keep) / (1 - dropout)

    def compiled(self, qkv: Tensor, keep: Array | None) -> Tensor:
        """Use the CPU kernels. `keep` (heads, pairs, words) multiplies the probabilities."""
        mixed: Tensor = _Compiled.apply(qkv.contiguous(), self.layout, keep)  # type: ignore[no-untyped-call]
        return mixed

    def gathered(self, qkv: Tensor, keep: Tensor) -> Tensor:
        """Do what `compiled` does with torch's own operations, on any device and in any type."""
        query, key, value = qkv
        scores = (query[:, :, self.rows] * key[:, :, self.columns]).sum(1)
        per_token = torch.zeros_like(query[:, 0])
        top = per_token.scatter_reduce(
            1, self.rows[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        weights = (scores - top[:, self.rows]).exp()
        weights = keep * weights / per_token.index_add(1, self.rows, weights)[:, self.rows]
        terms = weights[:, None] * value[:, :, self.columns]
        return torch.zeros_like(value).index_add(2, self.rows, terms)


def _draw_kept(shape: tuple[int, int, int], dropout: float) -> Array:
    """Draw a dropout mask from 16 random bits an entry, which is far faster than torch's draw."""
    count = int(np.prod(shape))
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count // 4 + 1)
    threshold = min(round(dropout * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
    return (bits.view(np.uint16)[:count] >= threshold).view(np.uint8).reshape(shape)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, layout: tuple[Array, ...], keep: Array | None) -> Tensor:
        starts, columns, _ = layout
        attention = qkv.new_empty(qkv.shape[1], len(columns), qkv.shape[-1])
        mixed = torch.zeros_like(qkv[0])
        kernels.forward(
            starts, columns, qkv.detach().numpy(), keep, attention.numpy(), mixed.numpy()
        )
        ctx.save_for_backward(qkv, attention)
        ctx.layout, ctx.keep = layout, keep
        return mixed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor, None, None]:
        qkv, attention = ctx.saved_tensors
        d_qkv = torch.zeros_like(qkv)
        starts, columns, mirror = ctx.layout
        kernels.backward(
            starts,
            columns,
            mirror,
            qkv.detach().numpy(),
            ctx.keep,
            attention.numpy(),
            d_mixed.contiguous().numpy(),
            d_qkv.numpy(),
        )
        return d_qkv, None, None
