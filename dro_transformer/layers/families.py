"""The ways a set of actions is stored. Only a listed one must hold every action in memory.

Each has a `size`, `widths` and `heads`, and `take` writes out the actions at some indices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from dro_transformer._support import Array, Floats, Ints, read_only
from dro_transformer.layers.layer import Weights, weight_shapes

Widths = tuple[int, int, int]  # dim, hidden, key_dim

_HELD_ENTRIES = 2**22  # a sampled set of more numbers is drawn piece by piece


def entry_count(widths: Widths, heads: int = 1) -> int:
    """Return how many numbers one action has."""
    return sum(math.prod(shape) for shape in weight_shapes(*widths, heads).values())


def from_entries(entries: Floats, widths: Widths, heads: int = 1) -> Weights:
    """Cut rows of numbers into the six weights."""
    shapes = list(weight_shapes(*widths, heads).values())
    pieces = np.split(entries, np.cumsum([math.prod(shape) for shape in shapes[:-1]]), axis=1)
    return Weights(*(p.reshape(len(p), *shape) for p, shape in zip(pieces, shapes, strict=True)))


@dataclass(frozen=True, eq=False)
class Listed:
    """Actions written out one by one."""

    weights: Weights

    @property
    def size(self) -> int:
        return len(self.weights.V)

    @property
    def widths(self) -> Widths:
        return self.weights.V.shape[-1], self.weights.b.shape[1], self.weights.Q.shape[-2]

    @property
    def heads(self) -> int:
        return self.weights.heads

    def take(self, indices: Ints) -> Weights:
        return self.weights.map(lambda weight: weight[indices])


@dataclass(frozen=True, eq=False)
class Sampled:
    """Actions whose entries are uniform on ±`scale`, drawn in a row from one stream of PCG64.

    NumPy promises that this stream never changes, so its `state` stands for the whole set.
    """

    widths: Widths
    size: int
    scale: float
    state: tuple[int, int]
    heads: int = 1

    @classmethod
    def draw(
        cls, widths: Widths, size: int, scale: float, rng: np.random.Generator, heads: int
    ) -> "Family":
        """Return what ``rng.uniform`` would draw, and leave `rng` where that would."""
        if type(bits := rng.bit_generator) is not np.random.PCG64:
            entries = rng.uniform(-scale, scale, (size, entry_count(widths, heads)))
            return Listed(from_entries(entries, widths, heads))
        before = bits.state
        after = bits.advance(size * entry_count(widths, heads)).state
        bits.state = {**before, "state": after["state"]}  # keeps a half-used word
        return cls(widths, size, scale, (before["state"]["state"], before["state"]["inc"]), heads)

    @property
    def large(self) -> bool:
        """Whether the set is drawn piece by piece, and never held in memory."""
        return self.size * entry_count(self.widths, self.heads) > _HELD_ENTRIES

    def part(self, start: int, stop: int) -> "Sampled":
        """Return the actions from `start` to `stop`, without drawing them."""
        state = self._stream().advance(start * entry_count(self.widths, self.heads)).state["state"]
        return replace(self, size=stop - start, state=(state["state"], state["inc"]))

    def take(self, indices: Ints) -> Weights:
        return self._drawn(indices) if self.large else self.listed.take(indices)

    @cached_property
    def listed(self) -> Listed:
        return Listed(self._drawn(np.arange(self.size)))

    def _stream(self) -> np.random.PCG64:
        """Return a generator that stands at the set's first number."""
        bits = np.random.PCG64(0)
        bits.state = {**bits.state, "state": {"state": self.state[0], "inc": self.state[1]}}
        return bits

    def _drawn(self, indices: Ints) -> Weights:
        """Draw the actions at these indices, jumping over the others in the stream."""
        count, bits, reached = entry_count(self.widths, self.heads), self._stream(), 0
        rng, entries = np.random.Generator(bits), np.empty((len(indices), count))
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
        for start, stop in pairwise([*starts, len(indices)]):  # runs of consecutive indices
            bits.advance((int(indices[start]) - reached) * count)
            rng.random(out=entries[start:stop])
            reached = int(indices[stop - 1]) + 1
        entries *= 2 * self.scale
        entries -= self.scale
        return from_entries(entries, self.widths, self.heads)


@dataclass(frozen=True, eq=False)
class Lattice:
    """Every action whose entries are among `levels` evenly spaced values in ±`scale`."""

    widths: Widths
    levels: int
    scale: float
    heads: int = 1

    @property
    def size(self) -> int:
        return int(self.levels ** entry_count(self.widths, self.heads))

    @property
    def covering_radius(self) -> float:
        return math.sqrt(entry_count(self.widths, self.heads)) * self.scale / (self.levels - 1)

    def take(self, indices: Ints) -> Weights:
        places = (
            self.levels ** np.arange(entry_count(self.widths, self.heads), dtype=np.int64)[::-1]
        )
        digits = indices[:, None] // places % self.levels
        return from_entries(self.entries(digits), self.widths, self.heads)

    def entries(self, digits: Ints) -> Floats:
        """Return the weights at these levels."""
        return self.scale * (2 * digits / (self.levels - 1) - 1)


@dataclass(frozen=True, eq=False)
class Product:
    """Every combination of a feed-forward part, ``(Q, K)`` with any position bias, and a ``V``."""

    members: tuple["Family", ...]

    @cached_property
    def size(self) -> int:
        return math.prod(member.size for member in self.members)

    @property
    def widths(self) -> Widths:
        feed_forward, scores, values = self.members
        return values.widths[0], feed_forward.widths[1], scores.widths[2]

    @property
    def heads(self) -> int:
        return self.members[2].heads

    def take(self, indices: Ints) -> Weights:
        feed_forward, scores, values = self.members
        f, s, v = np.unravel_index(indices, [member.size for member in self.members])
        (W, A, b, *_), V = feed_forward.take(f), values.take(v).V
        return scores.take(s)._replace(W=W, A=A, b=b, V=V)


@dataclass(frozen=True, eq=False)
class Joined:
    """Several sets in a row. Narrower weights are padded with zeros, which changes no layer."""

    members: tuple["Family", ...]

    @cached_property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    @cached_property
    def widths(self) -> Widths:
        dim, hidden, key_dim = np.max([member.widths for member in self.members], axis=0).tolist()
        return dim, hidden, key_dim

    @cached_property
    def heads(self) -> int:
        return max(member.heads for member in self.members)

    def take(self, indices: Ints) -> Weights:
        zeros = np.zeros((len(indices), entry_count(self.widths, self.heads)))
        joined, start = from_entries(zeros, self.widths, self.heads), 0
        lags = bias_length(self)
        bias = np.full((len(indices), self.heads, lags), np.nan)
        for member in self.members:
            rows = np.flatnonzero((start <= indices) & (indices < start + member.size))
            if len(rows):
                own = member.take(indices[rows] - start)
                parts = zip((*joined[:3], *joined.by_head), (*own[:3], *own.by_head), strict=True)
                for whole, part in parts:
                    corner: Any = (rows, *map(slice, part.shape[1:]))
                    whole[corner] = part
                if own.position_bias is not None:
                    bias[rows, : own.heads] = _widened(own.position_bias, lags)
                    bias[rows, own.heads :] = bias[rows, :1]  # their V is zero
            start += member.size
        return Weights(*joined, bias.reshape(*joined.V.shape[:-2], lags)) if lags else joined


Family = Listed | Sampled | Lattice | Product | Joined


def bias_length(family: Family) -> int:
    """Return the length ``2 R + 1`` of the longest position bias in a set, or 0 if it has none."""
    if isinstance(family, Listed) and family.weights.position_bias is not None:
        return int(family.weights.position_bias.shape[-1])
    if isinstance(family, Product):
        return bias_length(family.members[1])
    return max(map(bias_length, family.members)) if isinstance(family, Joined) else 0


def _widened(bias: Floats, length: int) -> Floats:
    """Pad stacked position biases to the shape (actions, heads, length), as `Weights` describes."""
    bias, side = bias.reshape(len(bias), -1, bias.shape[-1]), (length - bias.shape[-1]) // 2
    padded = np.pad(bias, ((0, 0), (0, 0), (side, side)), constant_values=-np.inf)
    return np.where(np.isnan(bias[..., :1]), np.nan, padded)


def action_at(family: Family, index: int) -> Weights:
    """Return one action's read-only weights, its position bias without the padding of a stack."""
    weights = family.take(np.array([index], np.int64)).map(lambda weight: weight[0])
    if (bias := weights.position_bias) is not None:
        given = np.isfinite(bias).reshape(-1, bias.shape[-1])[0]
        weights = weights._replace(position_bias=bias[..., given] if given.any() else None)
    return weights.map(read_only)


def join(families: Sequence[Family]) -> Joined:
    """Join sets without nesting, so that a long chain of ``+`` stays one level deep."""
    return Joined(tuple(m for f in families for m in (f.members if isinstance(f, Joined) else [f])))


def written_out(family: Family) -> Family:
    """Return the same set with its sampled parts as lists, to compare sets by their numbers."""
    if isinstance(family, Product | Joined):
        return replace(family, members=tuple(map(written_out, family.members)))
    return Listed(family.take(np.arange(family.size))) if isinstance(family, Sampled) else family


def describe(family: Family, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return a family as JSON, adding to `arrays` those that it names."""
    heads = {"heads": family.heads} if family.heads > 1 else {}
    if isinstance(family, Sampled):
        sizes = {"widths": family.widths, "size": family.size, "scale": family.scale}
        return {"family": "sampled", **sizes, **heads, "state": list(map(hex, family.state))}
    if isinstance(family, Listed):
        key = f"actions{len(arrays)}"
        arrays.update({f"{key}_{name}": w for name, w in family.weights._asdict().items()})
        bias = {"position_bias": True} if bias_length(family) else {}
        return {"family": "listed", "arrays": key, **bias}
    if isinstance(family, Lattice):
        sizes = {"widths": family.widths, "levels": family.levels, "scale": family.scale}
        return {"family": "lattice", **sizes, **heads}
    members = [describe(member, arrays) for member in family.members]
    return {"family": "product" if isinstance(family, Product) else "joined", "members": members}


def restore(record: dict[str, Any], arrays: dict[str, Array]) -> Family:
    """Invert `describe`."""
    if record["family"] == "listed":
        names = *Weights._fields, *(["position_bias"] if record.get("position_bias") else [])
        return Listed(Weights(**{n: read_only(arrays[f"{record['arrays']}_{n}"]) for n in names}))
    heads = record.get("heads", 1)
    if record["family"] == "sampled":
        state, step = (int(word, 16) % 2**128 for word in record["state"])
        return Sampled(
            tuple(record["widths"]), record["size"], record["scale"], (state, step), heads
        )
    if record["family"] == "lattice":
        dim, hidden, key_dim = record["widths"]
        return Lattice((dim, hidden, key_dim), record["levels"], record["scale"], heads)
    members = tuple(restore(member, arrays) for member in record["members"])
    return Product(members) if record["family"] == "product" else Joined(members)


def stacked(layers: Sequence[Weights]) -> Weights:
    """Put single actions, which may differ in their widths, along a leading axis."""
    singles = [Listed(weights.map(lambda weight: weight[None])) for weights in layers]
    return join(singles).take(np.arange(len(layers)))
