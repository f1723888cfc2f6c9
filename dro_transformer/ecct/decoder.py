"""A trained Transformer decoder: its decisions, its norms and its file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Array,
    InputError,
    PathLike,
    Singles,
    finite_array,
    open_archive,
    read_only,
    require_extra,
    save_archive,
)
from dro_transformer.ecct.architecture import ACTIVATION_SLOPES, Architecture, weight_shapes
from dro_transformer.ecct.codes import (
    Code,
    decibels,
    decoder_input,
    from_ones,
    noise_level,
    require_size,
    word_array,
)
from dro_transformer.ecct.recipe import Recipe, Training

if TYPE_CHECKING:
    from torch import nn

    from dro_transformer.ecct.networks import Network

_KIND, _FORMAT = "decoder", 2
_OPTIMIZER = "adam:"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decoder:
    """A trained Transformer decoder, from `train` or `Decoder.load`. Only decoding needs torch.

    Attributes
    ----------
    code : Code
    architecture : Architecture
    training : Training
        The recipe and seed, and how far the training got.
    weights : mapping of str to ndarray
        Under the paper's names, with the layer after a slash: ``"W_emb"``, ``"W_V/1"``, ...
    largest_input : ndarray, shape (tokens,)
        The largest size of each input over the training words.
    device : str
        The torch device that decodes.
    """

    code: Code
    architecture: Architecture
    training: Training
    weights: Mapping[str, Singles]
    largest_input: Singles
    device: str = "cpu"

    def __post_init__(self) -> None:
        shapes = weight_shapes(self.code, self.architecture)
        weights = {
            name: _checked_float32(self.weights[name], name, s) for name, s in shapes.items()
        }
        largest = _checked_float32(self.largest_input, "largest_input", (self.code.tokens,))
        vars(self).update(weights=weights, largest_input=largest)

    def __repr__(self) -> str:
        return f"<Decoder for {self.code.name}: {self.name}, {self.training.steps:,} steps>"

    @property
    def name(self) -> str:
        """What tables and figures call the decoder."""
        shape = self.architecture
        dense = "" if shape.masked else ", dense"
        return f"{shape.kind} ECCT (T={shape.layers}, d={shape.width}{dense})"

    def logits(self, received: ArrayLike) -> Singles:
        """Score the hard decisions on channel outputs (words, bits).

        Returns
        -------
        ndarray, shape (words, bits)
            Negative where the bit is to be flipped.

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> decoder.logits([[0.9, -0.1, 1.2]]).shape
        (1, 3)
        """
        words = word_array(self.code, received, "received")
        if not len(words):
            return np.zeros(words.shape, np.float32)
        signed = self.architecture.kind == "practical"
        return self._network.logits(decoder_input(self.code, words, signed=signed))

    def decode(self, received: ArrayLike, noise: ArrayLike | None = None) -> Array:
        """Decode channel outputs (words, bits). This decoder does not use the noise level.

        Returns
        -------
        ndarray of uint8, shape (words, bits)

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> decoder.decode([[-2.0, -2.0, 2.0]]).tolist()
        [[1, 1, 0]]
        """
        flips = self.logits(received) < 0
        return ((np.asarray(received) < 0) ^ flips).astype(np.uint8)

    def to_torch(self, attention: str = "auto") -> "nn.Module":
        """Return a copy as a torch module in evaluation mode, with `attention` as in `train`.

        It maps inputs (words, tokens) to logits (words, bits). An input is |y| followed by the
        syndrome s: as 1 - 2s for the practical decoder, and as bits for the others.

        Returns
        -------
        torch.nn.Module

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> import torch
        >>> decoder.to_torch()(torch.ones(5, 4)).shape
        torch.Size([5, 3])
        """
        return self._new_network(attention)

    def bound_settings(self) -> dict[str, Any]:
        """Measure the sizes and norms that `generalization_bound` takes, all but `delta`.

        They describe the smallest class that holds this decoder and its training words. The
        theorems are about a class fixed before training, so a bound from these norms shows what
        they would give at best, and is no certificate. `rho` is that of the noisiest training word.

        Returns
        -------
        dict

        Raises
        ------
        ValueError
            For the practical decoder, which the theorems do not cover.

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> [decoder.bound_settings()[name] for name in ("L", "d", "m")]
        [4, 2, 8]
        """
        code, shape = self.code, self.architecture
        if shape.kind == "practical":
            raise InputError(
                "The theorems cover only the analysed decoder, and this one is practical. Train "
                "one of kind 'analysed' or 'tied', or use the hold-out certificate, which covers "
                "any decoder."
            )
        weights = {name: weight.astype(np.float64) for name, weight in self.weights.items()}
        norms: dict[str, float] = {}
        for name, weight in weights.items():
            role = name.removeprefix("W_").partition("/")[0]
            if role in ("o1", "o2"):
                norms[f"b_{role}"] = float(np.linalg.norm(weight, axis=0).max())
            else:
                size = float(np.linalg.norm(weight, 2))
                norms[f"B_{role}"] = max(norms.get(f"B_{role}", 0.0), size)
        return {
            "n": code.bits,
            "r": code.checks,
            "L": code.tokens,
            "P": code.sparsity if shape.masked else code.tokens,
            "d": shape.width,
            "u": shape.expansion,
            "T": shape.layers,
            "m": self.training.words,
            "L_sigma": ACTIVATION_SLOPES[shape.activation],
            "sigma_0": 0.5 if shape.activation == "sigmoid" else 0.0,
            **norms,
            "w": max(float(np.abs(weight).max()) for weight in weights.values()),
            "b_x": float((self.largest_input * np.linalg.norm(weights["W_emb"], axis=1)).max()),
            "rho": noise_level(code, min(decibels(self.training.recipe.ebn0))),
        }

    def save(self, path: PathLike) -> None:
        """Write the decoder, with its code and its training record, as one ``.npz`` file.

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     decoder.save(f"{folder}/decoder.npz")
        """
        write_checkpoint(path, self, {})

    @staticmethod
    def load(path: PathLike, *, device: str = "cpu") -> "Decoder":
        """Read a file written by `save`, or a checkpoint of `train`.

        Returns
        -------
        Decoder

        Examples
        --------
        >>> from dro_transformer.ecct import train
        >>> decoder = train([[1, 1, 1]], Architecture(kind="tied"), Recipe(steps=1, samples=8))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     decoder.save(f"{folder}/decoder.npz")
        ...     Decoder.load(f"{folder}/decoder.npz").name
        'tied ECCT (T=1, d=2)'
        """
        return read_checkpoint(path, device)[0]

    @cached_property
    def _network(self) -> "Network":
        """The torch module that decodes, built on first use."""
        return self._new_network("auto")

    def _new_network(self, attention: str) -> "Network":
        """Build a torch module with a copy of the weights, in evaluation mode."""
        require_extra("torch", "Decoding with a Transformer")
        from dro_transformer.ecct.networks import Network

        return Network(
            self.code, self.architecture, self.weights, attention=attention, device=self.device
        ).eval()


def write_checkpoint(path: PathLike, decoder: Decoder, optimizer: Mapping[str, Array]) -> None:
    """Write a decoder file that also holds the optimizer's state."""
    code = decoder.code
    header = {
        "code": {"name": code.name, "checks": code.checks, "bits": code.bits},
        "architecture": asdict(decoder.architecture),
        "training": asdict(decoder.training),
    }
    arrays = {"ones": np.array(code.parity_check.nonzero()), "largest_input": decoder.largest_input}
    state = {_OPTIMIZER + name: array for name, array in optimizer.items()}
    save_archive(path, _KIND, _FORMAT, header, {**arrays, **decoder.weights, **state})


def read_checkpoint(path: PathLike, device: str) -> tuple[Decoder, dict[str, Array]]:
    """Return the decoder in a file, and whatever it holds of the optimizer's state."""
    with open_archive(path, _KIND, _FORMAT) as (header, arrays):
        shape = header["code"]["checks"], header["code"]["bits"]
        rows, columns = arrays["ones"].astype(np.int64, casting="safe")
        require_size(*shape, len(rows), "The code")
        recipe = header["training"]["recipe"]
        recipe |= {name: float(recipe[name]) for name in ("cpu_seconds", "clip_norm")}
        decoder = Decoder(
            code=Code(from_ones(rows, columns, shape), str(header["code"]["name"])),
            architecture=Architecture(**header["architecture"]),
            training=Training(**header["training"] | {"recipe": Recipe(**recipe)}),
            weights=arrays,
            largest_input=arrays["largest_input"],
            device=device,
        )
    return decoder, {
        name.removeprefix(_OPTIMIZER): array
        for name, array in arrays.items()
        if name.startswith(_OPTIMIZER)
    }


def _checked_float32(value: ArrayLike, name: str, shape: tuple[int, ...]) -> Singles:
    """Return a read-only float32 copy of a finite array that must have this shape."""
    array = finite_array(value, name)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but this decoder needs {shape}.")
    return read_only(array.astype(np.float32))
