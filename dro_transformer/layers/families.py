"""The ways a set of actions is stored. Only a listed one holds every action in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dro_transformer._support import Array, Floats, Ints, read_only
from dro_transformer.layers.weights import Weights, weight_shapes

Widths = tuple[int, int, int]  # dim, hidden, key_dim


def entry_count(widths: Widths) -> int:
    """Return how many numbers one action has."""
    return sum(math.prod(shape) for shape in weight_shapes(*widths).values())


def from_entries(entries: Floats, widths: Widths) -> Weights:
    """Cut rows of numbers into the six weights."""
    shapes = list(weight_shapes(*widths).values())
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
        return self.weights.V.shape[1], self.weights.b.shape[1], self.weights.Q.shape[1]

    def take(self, indices: Ints) -> Weights:
        return Weights(*(weight[indices] for weight in self.weights))


@dataclass(frozen=True, eq=False)
class Lattice:
    """Every action whose entries are among `levels` evenly spaced values in ±`scale`."""

    widths: Widths
    levels: int
    scale: float

    @property
    def size(self) -> int:
        return int(self.levels ** entry_count(self.widths))

    @property
    def covering_radius(self) -> float:
        return math.sqrt(entry_count(self.widths)) * self.scale / (self.levels - 1)

    def take(self, indices: Ints) -> Weights:
        places = self.levels ** np.arange(entry_count(self.widths), dtype=np.int64)[::-1]
        digits = indices[:, None] // places % self.levels
        return from_entries(self.scale * (2 * digits / (self.levels - 1) - 1), self.widths)


@dataclass(frozen=True, eq=False)
class Product:
    """Every combination of a feed-forward part, a query-key pair and a value matrix."""

    members: tuple["Family", ...]

    @cached_property
    def size(self) -> int:
        return math.prod(member.size for member in self.members)

    @property
    def widths(self) -> Widths:
        feed_forward, scores, values = self.members
        return values.widths[0], feed_forward.widths[1], scores.widths[2]

    def take(self, indices: Ints) -> Weights:
        feed_forward, scores, values = self.members
        f, s, v = np.unravel_index(indices, [member.size for member in self.members])
        return Weights(*feed_forward.take(f)[:3], *scores.take(s)[3:5], values.take(v).V)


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

    def take(self, indices: Ints) -> Weights:
        joined = from_entries(np.zeros((len(indices), entry_count(self.widths))), self.widths)
        start = 0
        for member in self.members:
            rows = np.flatnonzero((start <= indices) & (indices < start + member.size))
            if len(rows):
                for whole, part in zip(joined, member.take(indices[rows] - start), strict=True):
                    corner: Any = (rows, *map(slice, part.shape[1:]))
                    whole[corner] = part
            start += member.size
        return joined


Family = Listed | Lattice | Product | Joined


def join(families: Sequence[Family]) -> Joined:
    """Join sets without nesting, so that a long chain of ``+`` stays one level deep."""
    return Joined(tuple(m for f in families for m in (f.members if isinstance(f, Joined) else [f])))


def describe(family: Family, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return a family as JSON, adding to `arrays` those that it names."""
    if isinstance(family, Listed):
        key = f"actions{len(arrays)}"
        arrays.update({f"{key}_{name}": w for name, w in family.weights._asdict().items()})
        return {"family": "listed", "arrays": key}
    if isinstance(family, Lattice):
        sizes = {"widths": family.widths, "levels": family.levels, "scale": family.scale}
        return {"family": "lattice", **sizes}
    members = [describe(member, arrays) for member in family.members]
    return {"family": "product" if isinstance(family, Product) else "joined", "members": members}


def restore(record: dict[str, Any], arrays: dict[str, Array]) -> Family:
    """Invert `describe`."""
    if record["family"] == "listed":
        return Listed(
            Weights(*(read_only(arrays[f"{record['arrays']}_{n}"]) for n in Weights._fields))
        )
    if record["family"] == "lattice":
        dim, hidden, key_dim = record["widths"]
        return Lattice((dim, hidden, key_dim), record["levels"], record["scale"])
    members = tuple(restore(member, arrays) for member in record["members"])
    return Product(members) if record["family"] == "product" else Joined(members)


def stacked(layers: Sequence[Weights]) -> Weights:
    """Put single actions, which may differ in their widths, along a leading axis."""
    singles = [Listed(Weights(*(weight[None] for weight in weights))) for weights in layers]
    return join(singles).take(np.arange(len(layers)))
