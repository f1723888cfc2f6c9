"""Finite sets of layer weights: the action quantizer."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    LimitError,
    Seed,
    finite_array,
    format_count,
    generator,
    instance_of,
    one_of,
    read_only,
    real_number,
    require_memory,
    whole_number,
)
from dro_transformer.data import NOTHING, Choice, Origin, Seen, combined_origin, marked
from dro_transformer.layers import families
from dro_transformer.layers.grid import MAX_MAGNITUDE
from dro_transformer.layers.layer import ACTIVATIONS, Weights, weight_shapes

MAX_ACTIONS = 2**62
MAX_HEADS = 64
MAX_HIDDEN = 4096
MAX_KEY_DIM = 1024

_GAIN = 2.0**-10  # tanh(g x) / g is within g² |x|³ / 3 of x
_AXES = {
    "W": ("dim", "hidden"),
    "A": ("hidden", "dim"),
    "b": ("hidden",),
    "Q": ("key_dim", "dim"),
    "K": ("key_dim", "dim"),
    "V": ("dim", "dim"),
    "position_bias": ("lags",),
}


class ActionSet(Choice):
    """A finite set of actions, each the weights of one layer.

    ``a + b`` joins two sets, ``actions[i]`` gives one action's `Weights`, and ``actions[i:j]`` a
    smaller set. The attributes ``W``, ``A``, ``b``, ``Q``, ``K``, ``V`` and ``position_bias`` write
    the set out. An action has at most 4,096 hidden units, 64 heads and a `key_dim` of 1,024.

    Parameters
    ----------
    W, A, b, Q, K, V : array_like, optional
        The `Weights`, with a leading axis over the actions. One that is left out is zero.
        `Q`, `K` and `V` may have an axis over the heads after it.
    position_bias : array_like, shape (actions, 2 R + 1) or (actions, heads, 2 R + 1), optional
        Entry ``R + i - j`` is added to the score of token ``j`` for token ``i``. Tokens more than
        ``R`` apart do not see each other. Without it, all tokens do.

    Examples
    --------
    >>> averaging = ActionSet(V=[np.eye(2), 0.5 * np.eye(2)])
    >>> len(averaging + ActionSet.sample(100, dim=2, rng=0))
    102
    >>> delay = ActionSet(V=[[[1.0]]], position_bias=[[-800, -800, 0]])  # reads the token before
    >>> delay[0].position_bias
    array([-800., -800.,    0.])
    """

    _family: families.Family

    def __init__(
        self,
        W: ArrayLike | None = None,
        A: ArrayLike | None = None,
        b: ArrayLike | None = None,
        Q: ArrayLike | None = None,
        K: ArrayLike | None = None,
        V: ArrayLike | None = None,
        position_bias: ArrayLike | None = None,
    ):
        given = zip(_AXES, (W, A, b, Q, K, V, position_bias), strict=True)
        arrays = {name: finite_array(value, name) for name, value in given if value is not None}
        self._family, self._origin = families.Listed(_completed_weights(arrays)), "unknown"

    @classmethod
    def sample(
        cls,
        count: int,
        dim: int,
        *,
        rng: Seed = None,
        hidden: int | None = None,
        key_dim: int | None = None,
        scale: float = 1.0,
        heads: int = 1,
    ) -> "ActionSet":
        """Draw actions whose entries are independent and uniform on ±`scale`.

        Sets from one seed are nested: the first 10 of 100 are the set of 10. `hidden` defaults to
        ``2 * dim``, and `key_dim` to `dim`.

        Returns
        -------
        ActionSet

        Examples
        --------
        >>> ActionSet.sample(10, dim=2, rng=0).A.shape
        (10, 4, 2)
        """
        count, widths = whole_number(count, "count"), _checked_widths(dim, hidden, key_dim)
        scale, heads = _checked_scale(scale), whole_number(heads, "heads", most=MAX_HEADS)
        _require_room(count, widths, heads)
        family = families.Sampled.draw(widths, count, scale, generator(rng), heads)
        return action_set(family, "fixed")

    @classmethod
    def lattice(
        cls,
        levels: int,
        dim: int,
        *,
        hidden: int | None = None,
        key_dim: int | None = None,
        scale: float = 1.0,
        heads: int = 1,
    ) -> "ActionSet":
        """Return all actions whose entries are among `levels` evenly spaced values in ±`scale`.

        The set has a `covering_radius`, and is never written out. Its size is `levels` to the
        power of the number of entries: 9 at ``dim=1`` and 32 at ``dim=2``, with the default widths.

        Returns
        -------
        ActionSet

        Examples
        --------
        >>> len(ActionSet.lattice(3, dim=1))
        19683
        """
        levels = whole_number(levels, "levels", least=2)
        widths = _checked_widths(dim, hidden, key_dim)
        entries = families.entry_count(widths, whole_number(heads, "heads", most=MAX_HEADS))
        if entries * math.log2(levels) > math.log2(MAX_ACTIONS):
            raise LimitError(
                f"A lattice of {levels} levels on {entries:,} entries has {levels}^{entries} "
                f"actions, above the limit of {format_count(MAX_ACTIONS)}. Reduce levels, hidden "
                "or key_dim."
            )
        return action_set(
            families.Lattice(widths, levels, _checked_scale(scale), int(heads)), "fixed"
        )

    @classmethod
    def structured(
        cls, dim: int, *, activation: str = "relu", residual: bool = False, heads: int = 1
    ) -> "ActionSet":
        """Return the layers ``M x + v m(x)`` that a person would try first. They need no data.

        ``M`` is 1, 0, ½, 2, -½ or -1 times the identity, shifts the coordinates by one, or keeps
        one coordinate. The share ``v`` is 0, ±½ or ±1, and ``m`` is the plain average, or attention
        with ``QᵀK`` 1, 4 or -1 times the identity. Action 0 is the identity, so more layers never
        fit worse. Give the problem's `activation` and `residual`. With tanh, ``M x`` is off by
        about 4e-7 ``|M| |x|³``. All `heads` but the first are zero: they make room for `refine`.

        Returns
        -------
        ActionSet

        Examples
        --------
        >>> len(ActionSet.structured(1))
        102
        """
        dim = whole_number(dim, "dim", most=64)
        activation = one_of(activation, "activation", ACTIVATIONS)
        layers = _structured_layers(dim, activation, residual)
        spare = (0, 0), (0, whole_number(heads, "heads", most=MAX_HEADS) - 1), (0, 0), (0, 0)
        return marked(cls(*layers[:3], *(np.pad(w, spare) for w in layers.by_head)), "fixed")

    @classmethod
    def product(
        cls, feed_forward: "ActionSet", scores: "ActionSet", values: "ActionSet"
    ) -> "ActionSet":
        """Combine each ``(W, A, b)`` of one set, ``(Q, K)`` of a second and ``V`` of a third.

        A position bias comes from `scores`. The index of `values` runs fastest. The set is never
        written out.

        Returns
        -------
        ActionSet

        Examples
        --------
        >>> parts = (ActionSet.sample(count, dim=2, rng=0) for count in (10, 20, 30))
        >>> len(ActionSet.product(*parts))
        6000
        """
        sets = _of_one_dim(feed_forward=feed_forward, scores=scores, values=values)
        if scores.heads != values.heads:
            raise InputError(
                f"scores has {scores.heads} heads and values has {values.heads}. Give both the "
                "same number of heads."
            )
        family = families.Product(tuple(actions._family for actions in sets))
        origin = combined_origin(actions._origin for actions in sets)
        return action_set(family, origin, feed_forward._seen | scores._seen | values._seen)

    @property
    def dim(self) -> int:
        """The number of coordinates of a token."""
        return self._family.widths[0]

    @property
    def heads(self) -> int:
        """The number of attention heads. In a joined set, missing heads are zero."""
        return self._family.heads

    @property
    def has_position_bias(self) -> bool:
        """Whether the set holds a position bias, so that a layer can tell positions apart."""
        return families.bias_length(self._family) > 0

    @property
    def covering_radius(self) -> float | None:
        """For a lattice, the farthest that weights in its box lie from it, in Frobenius norm."""
        return self._family.covering_radius if isinstance(self._family, families.Lattice) else None

    def __len__(self) -> int:
        return self._family.size

    def __add__(self, other: "ActionSet") -> "ActionSet":
        _of_one_dim(left=self, right=other)
        origin = combined_origin([self._origin, other._origin])
        return action_set(
            families.join([self._family, other._family]), origin, self._seen | other._seen
        )

    @overload
    def __getitem__(self, key: SupportsIndex) -> Weights: ...
    @overload
    def __getitem__(self, key: slice) -> "ActionSet": ...
    def __getitem__(self, key: SupportsIndex | slice) -> "Weights | ActionSet":
        if not isinstance(key, slice):
            if not -len(self) <= (index := operator.index(key)) < len(self):
                raise IndexError(f"There is no action {index} in a set of {len(self):,}.")
            return families.action_at(self._family, index % len(self))
        if not (chosen := range(len(self))[key]):
            raise InputError("The slice leaves an empty action set. Keep at least one action.")
        if isinstance(self._family, families.Sampled) and chosen.step == 1:
            part = self._family.part(chosen.start, chosen.stop)
            return action_set(part, self._origin, self._seen)
        self._require_room(len(chosen))
        weights = weights_at(self, np.arange(chosen.start, chosen.stop, chosen.step))
        if weights.position_bias is not None and np.isnan(weights.position_bias).all():
            weights = weights._replace(position_bias=None)
        return action_set(families.Listed(weights), self._origin, self._seen)

    def __iter__(self) -> Iterator[Weights]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in _AXES:
            raise AttributeError(f"'ActionSet' object has no attribute {name!r}")
        if name == "position_bias" and not self.has_position_bias:
            return None
        self._require_room(len(self))
        return read_only(getattr(weights_at(self, np.arange(len(self))), name))

    def _require_room(self, count: int) -> None:
        """Refuse to write out more of these actions than memory holds."""
        _require_room(count, self._family.widths, self.heads, families.bias_length(self._family))

    def __repr__(self) -> str:
        return f"<ActionSet of {format_count(len(self))} actions, dim={self.dim}>"


def action_set(family: families.Family, origin: Origin, seen: Seen = NOTHING) -> ActionSet:
    """Wrap a family as a public set, with its origin and the data that chose it."""
    if family.size > MAX_ACTIONS:
        raise LimitError(
            f"The set would have {format_count(family.size)} actions, above the limit of "
            f"{format_count(MAX_ACTIONS)}. Combine smaller sets."
        )
    actions = ActionSet.__new__(ActionSet)
    actions._family = family
    return marked(actions, origin, seen)


def family_of(actions: ActionSet) -> families.Family:
    """Return how a set is stored."""
    return actions._family


def weights_at(actions: ActionSet, indices: ArrayLike) -> Weights:
    """Write out the actions at a vector of valid, nonnegative indices."""
    return actions._family.take(np.asarray(indices, dtype=np.int64))


def _completed_weights(arrays: dict[str, Floats]) -> Weights:
    """Check that the given weights fit together, and fill in the others with zeros."""
    if not arrays or any(array.size == 0 for array in arrays.values()):
        raise InputError("The action set is empty. Give the weights of at least one action.")
    sizes: dict[str, int] = {}
    by_head = {"Q", "K", "V", "position_bias"} & arrays.keys()
    each = ("heads",) if any(arrays[n].ndim == len(_AXES[n]) + 2 for n in by_head) else ()
    for name, array in arrays.items():
        axes = ("actions", *(each if name in by_head else ()), *_AXES[name])
        found = zip(axes, array.shape, strict=False)
        if array.ndim != len(axes) or any(sizes.setdefault(axis, n) != n for axis, n in found):
            wanted = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes)
            raise InputError(f"{name} has shape {array.shape}. Give it the shape ({wanted}).")
        if (largest := abs(array).max()) > MAX_MAGNITUDE:
            raise InputError(f"{name} holds {largest:g}. Keep weights below {MAX_MAGNITUDE:g}.")
    if "dim" not in sizes:
        raise InputError(f"{' and '.join(arrays)} alone make no layer. Give W or V as well.")
    if sizes.get("lags", 1) % 2 == 0:
        raise InputError(
            f"position_bias has {sizes['lags']} entries on its last axis. Give an odd number, "
            "2 R + 1, for the lags from -R to R."
        )
    heads = whole_number(sizes.get("heads", 1), "heads", most=MAX_HEADS)
    widths = _checked_widths(sizes["dim"], sizes.get("hidden", 1), sizes.get("key_dim", 1))
    shapes = weight_shapes(*widths, heads)
    if "lags" in sizes:
        shapes["position_bias"] = (*shapes["V"][:-2], sizes["lags"])
    zeros = {name: np.zeros((sizes["actions"], *shape)) for name, shape in shapes.items()}
    return Weights(*(arrays.get(name, zero).reshape(zero.shape) for name, zero in zeros.items()))


def _checked_widths(dim: int, hidden: int | None, key_dim: int | None) -> families.Widths:
    """Check the sizes of an action, and fill in the defaults."""
    dim = whole_number(dim, "dim")
    return (
        dim,
        2 * dim if hidden is None else whole_number(hidden, "hidden", most=MAX_HIDDEN),
        dim if key_dim is None else whole_number(key_dim, "key_dim", most=MAX_KEY_DIM),
    )


def _checked_scale(scale: float) -> float:
    """Check the bound on an action's entries."""
    if real_number(scale, "scale", positive=True) > MAX_MAGNITUDE:
        raise InputError(f"scale={scale!r} is too large. Keep weights below {MAX_MAGNITUDE:g}.")
    return float(scale)


def _require_room(count: int, widths: families.Widths, heads: int, lags: int = 0) -> None:
    """Refuse to write out more actions than memory holds. `lags` is the length of their bias."""
    require_memory(
        8 * count * (families.entry_count(widths, heads) + heads * lags),
        f"Writing out {format_count(count)} actions",
        "Use fewer actions, or ActionSet.product, which is not written out.",
    )


def _of_one_dim(**named: ActionSet) -> list[ActionSet]:
    """Check that the arguments are action sets for tokens of one dimension."""
    sets = [instance_of(actions, name, ActionSet) for name, actions in named.items()]
    if len({actions.dim for actions in sets}) > 1:
        dims = " and ".join(str(actions.dim) for actions in sets)
        raise InputError(f"Action sets of dim {dims} cannot be combined. Use one dim for all.")
    return sets


def linear_layers(maps: Floats, activation: str, gain: float = _GAIN) -> Weights:
    """Return the actions ``x -> M x`` for matrices of shape (actions, dim, dim).

    They rest on ``x = relu(x) - relu(-x)``, which is exact, or on the straight middle of a curve.
    """
    count, dim, _ = maps.shape
    sigma = ACTIVATIONS[activation]
    gain = 1.0 if sigma.homogeneous else gain
    both_signs = np.concatenate([np.eye(dim), -np.eye(dim)])
    A = np.tile(gain * both_signs, (count, 1, 1))
    return Weights(
        maps @ both_signs.T / (sigma.odd_slope * gain),
        A,
        np.zeros((count, 2 * dim)),
        *np.zeros((3, count, dim, dim)),
    )


def _structured_layers(dim: int, activation: str, residual: bool) -> Weights:
    """Return the actions that `ActionSet.structured` describes."""
    eye = np.eye(dim)
    maps = [factor * eye for factor in (1.0, 0.0, 0.5, 2.0, -0.5, -1.0)]
    if dim > 1:
        maps += [np.roll(eye, 1, axis=0), *(np.diag(row) for row in eye)]
    mixes = [(0.0, 0.0), *itertools.product((0.0, 1.0, 4.0, -1.0), (1.0, 0.5, -0.5, -1.0))]
    sharpness, share = np.tile(mixes, (len(maps), 1)).T[..., None, None]
    layers = linear_layers(np.repeat(maps, len(mixes), axis=0) - residual * eye, activation)
    return layers._replace(Q=sharpness * eye, K=np.ones_like(share) * eye, V=share * eye)
