"""What is recorded about a model beside its weights, and the ``.npz`` file that holds it all."""

import io
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from dro_transformer._support import (
    Array,
    Floats,
    PathLike,
    one_of,
    open_archive,
    read_only,
    save_archive,
    whole_number,
)
from dro_transformer.data import (
    NOTHING,
    ORIGINS,
    Arrangement,
    Origin,
    Scaling,
    Seen,
    arrangement_of,
    marked,
    origin_of,
    seen_by,
)
from dro_transformer.layers import (
    ActionSet,
    Grid,
    Weights,
    action_set,
    describe,
    family_of,
    restore,
    weight_shapes,
    written_out,
)
from dro_transformer.model.setting import Setting, token_dim

# "optimal" is proved. The others say why a run ended first: the clock, the fixed amount of work,
# Ctrl-C, the gap that the user accepts, or an adversary whose bounds did not meet.
Status = Literal["optimal", "time_limit", "work_limit", "interrupted", "gap_reached", "bracketed"]


@dataclass(frozen=True, kw_only=True)
class Training:
    """The outcome of the search that chose a model's policy.

    Attributes
    ----------
    value, lower_bound, status
        As in `Solution`.
    train_risk, base_train_risk : float
        The empirical risk of the quantized and of the base model.
    train_mse, base_train_mse, mean_mse : float or None
        Their mean squared errors in the user's units, and that of predicting the mean target. None
        if the model's file lacks them.
    radius, label_weight, order, support
        The ball. The support is one of those of `WassersteinBall`, or ``"scenarios"``.
    shift : float, list, dict or None
        What `WassersteinBall.from_shift` was given, if that made the ball.
    note : str or None
        A plain remark on the outcome, such as why the linear model was returned.
    """

    value: float
    lower_bound: float
    status: Status
    train_risk: float
    base_train_risk: float
    train_mse: float | None = None
    base_train_mse: float | None = None
    mean_mse: float | None = None
    radius: float = 0.0
    label_weight: float = 1.0
    order: int = 1
    support: str = "sequences"
    shift: float | list[float] | dict[str, float] | None = None
    note: str | None = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """What prediction intervals are made from, all in the user's units.

    Attributes
    ----------
    residuals : ndarray, shape (samples, tokens, target_dim)
        The absolute errors on data that training did not see, sorted along the first axis.
    widening : ndarray, shape (tokens, target_dim)
        How far the shift can move each output.
    shift : ndarray of shape (input_dim,), or None
    windows : bool
        Whether that data was windows of a series, so that coverage is measured and not proved.
    """

    residuals: Floats
    widening: Floats
    shift: Floats | None
    windows: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Provenance:
    """What a model was chosen from, and with which data.

    Attributes
    ----------
    actions, scaling, radius : {"fixed", "chosen", "unknown"}
        Whether each was fixed without the data, was chosen from it, or was passed as arrays. A
        linear path counts with the scaling.
    action_sets : tuple of ActionSet
        The class of policies, as one set per layer.
    policy : tuple of int
        The model's place in that class.
    samples : int
        The number of training samples.
    equal_weights, windows : bool
        Whether they were weighted equally, and whether they were windows of one series.
    training : Training or None
        None if no search chose the policy.
    """

    actions: Origin
    scaling: Origin
    radius: Origin
    action_sets: tuple[ActionSet, ...]
    policy: tuple[int, ...]
    samples: int
    equal_weights: bool
    windows: bool
    training: Training | None
    _arrangement: Arrangement = field(repr=False)
    # The training samples come first, and then all others that steered a choice.
    _seen: Seen = field(repr=False)


def chosen_weights(provenance: Provenance) -> tuple[Weights, ...]:
    """Return the weights of each layer, as the policy picks them from its sets."""
    chosen = zip(provenance.action_sets, provenance.policy, strict=True)
    return tuple(actions[index] for actions, index in chosen)


def trained_on(provenance: Provenance) -> Seen:
    """Return the hashes of the training samples."""
    return provenance._seen[: provenance.samples]


def steered_by(provenance: Provenance) -> Seen:
    """Return the other samples that steered a choice."""
    return provenance._seen[provenance.samples :]


FORMAT_VERSION = 3

# What a model file always holds of its setting. A checkpoint must match the same record, so any
# other field is written only where it differs from its default.
_SETTING = (
    "tokens", "input_dim", "target_dim", "position", "grid", "beta", "activation",
    "position_weight", "resolution", "scaling", "scored", "movable",
)  # fmt: skip


def describe_setting(setting: Setting) -> dict[str, Any]:
    """Return a setting as JSON."""
    record = {name: getattr(setting, name) for name in _SETTING}
    record |= {name: True for name in ("residual", "causal") if getattr(setting, name)}
    if setting.scored_tokens is not None:
        record["scored_tokens"] = setting.scored_tokens
    if setting.dim > token_dim(setting.input_dim, setting.target_dim, setting.position):
        record["width"] = setting.dim
    if setting.linear is not None:
        record["linear"] = setting.linear
    scaling = None
    if setting.scaling is not None:
        bounds = asdict(setting.scaling)
        scaling = bounds | {"origin": origin_of(setting.scaling)}
    return record | {"grid": asdict(setting.grid), "scaling": scaling}


def describe_action_sets(
    sets: tuple[ActionSet, ...], arrays: dict[str, Array], listed: bool = False
) -> dict[str, Any]:
    """Return one set per layer as JSON, adding to `arrays`. A set that layers share stands once.

    If `listed`, a sampled set gives the same record as the list of its actions.
    """
    distinct = list(dict.fromkeys(sets))
    families = {s: written_out(family_of(s)) if listed else family_of(s) for s in distinct}
    return {
        "sets": [{"origin": origin_of(s), **describe(families[s], arrays)} for s in distinct],
        "set_of_layer": [distinct.index(actions) for actions in sets],
    }


def write_model(
    path: PathLike | io.BytesIO,
    setting: Setting,
    provenance: Provenance,
    calibration: Calibration | None,
) -> None:
    """Write everything that a `Transformer` holds."""
    arrays: dict[str, Array] = {
        "trained_on": trained_on(provenance).samples,
        "also_saw": steered_by(provenance).samples,
        "stretches": seen_by(provenance).stretches,
    }
    if (exact := seen_by(provenance).exact) is not None:
        arrays["saw_exactly"] = exact
    header: dict[str, Any] = {
        "setting": describe_setting(setting),
        "input_names": setting.input_names,
        "target_names": setting.target_names,
        **describe_action_sets(provenance.action_sets, arrays),
        "policy": provenance.policy,
        "origins": {name: getattr(provenance, name) for name in ("actions", "scaling", "radius")},
        "samples": provenance.samples,
        "equal_weights": provenance.equal_weights,
        "windows": provenance.windows,
        "arrangement": {k: v for k, v in vars(arrangement_of(provenance)).items() if v is not None},
        "training": None if provenance.training is None else asdict(provenance.training),
    }
    if linear := header["setting"].pop("linear", None):
        arrays["linear_B"], arrays["linear_c"] = linear
    if calibration is not None:
        header["calibration"] = {"shift": calibration.shift, "windows": calibration.windows}
        arrays |= {"residuals": calibration.residuals, "widening": calibration.widening}
    arrays |= _weights_by_name(provenance.action_sets, provenance.policy)
    save_archive(path, "model", FORMAT_VERSION, header, arrays)


def read_model(path: PathLike | io.BytesIO) -> tuple[Setting, Provenance, Calibration | None]:
    """Invert `write_model`, and refuse a file whose parts disagree."""
    with open_archive(path, "model", FORMAT_VERSION) as (header, arrays):
        hashes = np.append(arrays["trained_on"], arrays["also_saw"])
        seen = Seen(hashes, arrays["stretches"], arrays.get("saw_exactly"))
        sets = [
            action_set(restore(record, arrays), *_restore_origin(record["origin"], seen))
            for record in header["sets"]
        ]
        action_sets = tuple(sets[index] for index in header["set_of_layer"])
        policy = tuple(
            whole_number(index, "action", least=0, most=len(actions) - 1)
            for index, actions in zip(header["policy"], action_sets, strict=True)
        )
        setting = _restore_setting(header, arrays, seen, sets)
        for name, weight in _weights_by_name(action_sets, policy).items():
            if not np.isfinite(weight).all() and not name.endswith("position_bias"):
                raise ValueError("its weights are not finite")
            if name in arrays and not np.array_equal(arrays[name], weight):
                raise ValueError("its weights are not those of its policy")
        for actions, index in zip(action_sets, policy, strict=True):
            if not _shapes_agree(actions[index], setting.dim):
                raise ValueError("its weights do not fit its grid")
        provenance = Provenance(
            **{name: one_of(origin, name, ORIGINS) for name, origin in header["origins"].items()},
            action_sets=action_sets,
            policy=policy,
            samples=whole_number(header["samples"], "samples"),
            equal_weights=header["equal_weights"],
            windows=header["windows"],
            training=header["training"] and _restore_training(header["training"]),
            _arrangement=Arrangement(**header["arrangement"]),
            _seen=seen,
        )
        calibration = None
        if record := header.get("calibration"):
            shift = record["shift"] and np.array(record["shift"], float)
            parts = read_only(arrays["residuals"]), read_only(arrays["widening"])
            calibration = Calibration(*parts, shift, record["windows"])
        return setting, provenance, calibration


def _shapes_agree(weights: Weights, dim: int) -> bool:
    """Return whether a layer's matrices have shapes that agree with each other and with `dim`."""
    shapes = weight_shapes(dim, len(weights.b), weights.Q.shape[-2], weights.heads)
    return [weight.shape for weight in weights] == list(shapes.values())


def _weights_by_name(sets: tuple[ActionSet, ...], policy: tuple[int, ...]) -> dict[str, Array]:
    """Return a policy's weights under the names that the file gives them, such as ``layer0_W``."""
    return {
        f"layer{layer}_{name}": weight
        for layer, (actions, index) in enumerate(zip(sets, policy, strict=True))
        for name, weight in actions[index]._asdict().items()
    }


def _restore_origin(name: Origin, seen: Seen) -> tuple[Origin, Seen]:
    """Return a saved origin with the data behind it: all that the model saw, if data chose it."""
    origin = one_of(name, "origin", ORIGINS)
    return origin, seen if origin == "chosen" else NOTHING


def _restore_training(record: dict[str, Any]) -> Training:
    """Build a `Training` from JSON, which holds an infinite number as text."""
    for name in ("radius", "label_weight", "train_mse", "base_train_mse", "mean_mse"):
        if record.get(name) is not None:
            record[name] = float(record[name])
    return Training(**record)


def _restore_setting(
    header: dict[str, Any], arrays: dict[str, Array], seen: Seen, sets: list[ActionSet]
) -> Setting:
    """Build a model's setting from its file, with the checks that a `Problem` makes."""
    record = header["setting"]
    record |= {key: header[key] and tuple(header[key]) for key in ("input_names", "target_names")}
    record["position_bias"] = any(actions.has_position_bias for actions in sets)
    if "linear_B" in arrays:
        record["linear"] = arrays["linear_B"], arrays["linear_c"]
    if (scaling := record["scaling"]) is not None:
        origin = _restore_origin(scaling.pop("origin"), seen)
        scaling = marked(Scaling(**scaling), *origin)
    record.update(grid=Grid(**record["grid"]), scaling=scaling)
    return Setting.build(record)
