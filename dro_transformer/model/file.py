"""The model file: a JSON header and arrays in one ``.npz``."""

from dataclasses import asdict
from typing import Any

import numpy as np

from dro_transformer._support import (
    NOTHING,
    ORIGINS,
    Array,
    Origin,
    PathLike,
    Seen,
    marked,
    one_of,
    open_archive,
    origin_of,
    save_archive,
    seen_by,
    whole_number,
)
from dro_transformer.data import Arrangement, Scaling, arrangement_of
from dro_transformer.layers import (
    ActionSet,
    Grid,
    action_set,
    describe,
    family_of,
    restore,
    weights_at,
)
from dro_transformer.model.provenance import Provenance, Training, steered_by, trained_on
from dro_transformer.model.setting import Setting, token_dim

# Format 2 holds a sampled set as its seed, the chosen weights beside the sets, hashes of all of the
# samples' digits, and the errors of training in the user's units.
FORMAT_VERSION = 2

# What a model file holds of its setting, and what a checkpoint must match, in format 1. A later
# field is to be written only where it differs from its default, so that older files still match.
_SETTING = (
    "tokens", "input_dim", "target_dim", "position", "grid", "beta", "activation",
    "position_weight", "resolution", "scaling", "scored", "movable",
)  # fmt: skip

Names = tuple[str, ...] | None


def describe_setting(setting: Setting) -> dict[str, Any]:
    """Return a setting as JSON."""
    record = {name: getattr(setting, name) for name in _SETTING}
    record |= {name: True for name in ("residual", "causal") if getattr(setting, name)}
    if setting.scored_tokens is not None:
        record["scored_tokens"] = setting.scored_tokens
    if setting.dim > token_dim(setting.input_dim, setting.target_dim, setting.position):
        record["width"] = setting.dim
    scaling = None
    if setting.scaling is not None:
        bounds = asdict(setting.scaling)
        scaling = bounds | {"origin": origin_of(setting.scaling)}
    return record | {"grid": asdict(setting.grid), "scaling": scaling}


def describe_action_sets(
    sets: tuple[ActionSet, ...], arrays: dict[str, Array], brief: bool = False
) -> dict[str, Any]:
    """Return one set per layer as JSON, adding to `arrays`. A set that layers share stands once."""
    distinct = list(dict.fromkeys(sets))
    return {
        "sets": [
            {"origin": origin_of(s), **describe(family_of(s), arrays, brief)} for s in distinct
        ],
        "set_of_layer": [distinct.index(actions) for actions in sets],
    }


def write_model(
    path: PathLike,
    setting: Setting,
    provenance: Provenance,
    input_names: Names,
    target_names: Names,
) -> None:
    arrays: dict[str, Array] = {
        "trained_on": trained_on(provenance).samples,
        "also_saw": steered_by(provenance).samples,
        "stretches": seen_by(provenance).stretches,
    }
    if (exact := seen_by(provenance).exact) is not None:
        arrays["saw_exactly"] = exact
    header = {
        "setting": describe_setting(setting),
        "input_names": input_names,
        "target_names": target_names,
        **describe_action_sets(provenance.action_sets, arrays, brief=True),
        "policy": provenance.policy,
        "origins": {name: getattr(provenance, name) for name in ("actions", "scaling", "radius")},
        "samples": provenance.samples,
        "equal_weights": provenance.equal_weights,
        "windows": provenance.windows,
        "arrangement": {k: v for k, v in vars(arrangement_of(provenance)).items() if v is not None},
        "training": None if provenance.training is None else asdict(provenance.training),
    }
    arrays |= _chosen_weights(provenance.action_sets, provenance.policy)
    save_archive(path, "model", FORMAT_VERSION, header, arrays)


def read_model(path: PathLike) -> tuple[Setting, Provenance, Names, Names]:
    with open_archive(path, "model", FORMAT_VERSION) as (header, arrays):
        prints = np.append(arrays["trained_on"], arrays["also_saw"])
        seen = Seen(prints, arrays["stretches"], arrays.get("saw_exactly"))
        setting = _restore_setting(header["setting"], seen)
        sets = [
            action_set(restore(record, arrays), *_origin(record["origin"], seen))
            for record in header["sets"]
        ]
        action_sets = tuple(sets[index] for index in header["set_of_layer"])
        policy = tuple(
            whole_number(index, "action", least=0, most=len(actions) - 1)
            for index, actions in zip(header["policy"], action_sets, strict=True)
        )
        for actions, index in zip(action_sets, policy, strict=True):
            if ActionSet(*weights_at(actions, [index])).dim != setting.dim:
                raise ValueError("its weights do not fit its grid")
        for name, weight in _chosen_weights(action_sets, policy).items():
            if header["format_version"] > 1 and not np.array_equal(arrays[name], weight):
                raise ValueError("its weights are not those of its policy")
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
        inputs, targets = header["input_names"], header["target_names"]
        return setting, provenance, inputs and tuple(inputs), targets and tuple(targets)


def _chosen_weights(sets: tuple[ActionSet, ...], policy: tuple[int, ...]) -> dict[str, Array]:
    return {
        f"layer{layer}_{name}": weight
        for layer, (actions, index) in enumerate(zip(sets, policy, strict=True))
        for name, weight in actions[index]._asdict().items()
    }


def _origin(name: Origin, seen: Seen) -> tuple[Origin, Seen]:
    """Whatever the data chose counts as having seen all that the model saw."""
    origin = one_of(name, "origin", ORIGINS)
    return origin, seen if origin == "chosen" else NOTHING


def _restore_training(record: dict[str, Any]) -> Training:
    """JSON holds an infinite number as text. Format 1 has no errors in the user's units."""
    for name in ("radius", "label_weight", "train_mse", "base_train_mse", "mean_mse"):
        if record.get(name) is not None:
            record[name] = float(record[name])
    return Training(**record)


def _restore_setting(record: dict[str, Any], seen: Seen) -> Setting:
    if (scaling := record["scaling"]) is not None:
        origin = _origin(scaling.pop("origin"), seen)
        scaling = marked(Scaling(**scaling), *origin)
    record.update(grid=Grid(**record["grid"]), scaling=scaling)
    return Setting.build(**record)
