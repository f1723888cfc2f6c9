"""Programs and command lines written for the releases keep working."""

import json

import pytest
import released
import typer

from dro_transformer.cli.app import app


def pinned(release):
    """Return a release's names and flags, with the defaults that a later one changed on purpose."""
    names, flags = (
        json.loads((released.FOLDERS[release] / name).read_text(encoding="utf-8"))
        for name in ("names.json", "flags.json")
    )
    if release == "0.1.0":  # these defaults now follow the kind of decoder
        for name in ("layers", "width", "expansion", "learning_rate"):
            flags[f"ecct train --{name.replace('_', '-')}"] = None
            for listed in (names["ecct.Architecture"], names["ecct.Recipe"]):
                listed[:] = [f"*{name}=None" if p.startswith(f"*{name}=") else p for p in listed]
        names["ecct.train"][2] = names["ecct.train"][2].replace(
            "learning_rate=0.005", "method=None, learning_rate=None"
        )
    for name in ("Transformer", "WorstCase", "Comparison", "Result"):
        names[name] = None  # programs get these, and the manual never builds one
    for name in ("width", "heads", "residual", "causal", "scored_tokens"):
        names.pop(f"DPTransformerRegressor.{name}", None)  # still parameters, but not the class's
    return names, flags


# The changed defaults that CHANGELOG.md announces.
CHANGED = {
    "DPTransformerRegressor: *causal=False became *causal=None",
    "DPTransformerRegressor: *label_weight=1.0 became *label_weight=inf",
    "DPTransformerRegressor: *order=1 became *order=2",
    "DPTransformerRegressor: *position=False became *position=None",
}
CHANGED_FLAGS = {"ecct train --code": None}


def faults(old, new):
    """Yield the ways in which a call that fitted the parameters `old` breaks on `new`."""
    now = {p.lstrip("*").split("=")[0]: p for p in new}
    for place, parameter in enumerate(old):
        name, _, default = parameter.lstrip("*").partition("=")
        found = now.pop(name, None)
        if found is None:
            if parameter[0] != "*" or not new[-1].startswith("**"):
                yield f"{name} is gone"
        elif parameter[0] != "*" and (new.index(found) != place or found[0] == "*"):
            yield f"{name} is not argument {place}"
        elif default and found.partition("=")[2] != default:
            yield f"{parameter} became {found}"
    yield from (f"{p} is new and required" for p in now.values() if "=" not in p and p[:2] != "**")


def test_the_check_of_parameters_sees_each_kind_of_break():
    old = ["a", "b=1", "*c=2"]
    assert not list(faults(old, ["a", "b=1", "c=2", "*d=3"]))
    for new in ("b=1 a *c=2", "a *b=1 *c=2", "a b=2 *c=2", "a b *c=2", "a b=1", "a b=1 *c=2 *d"):
        assert list(faults(old, new.split())), new


@pytest.mark.parametrize("release", released.FOLDERS)
def test_every_name_member_and_parameter_is_kept(release):
    (names, _), now = pinned(release), released.surface()
    assert not names.keys() - now.keys()
    broken = {
        f"{name}: {f}"
        for name, old in names.items()
        if old is not None
        for f in faults(old, now[name])
    }
    assert not broken - CHANGED


@pytest.mark.parametrize("release", released.FOLDERS)
def test_every_flag_is_kept_with_its_default(release):
    (_, flags), now = pinned(release), released.flags(typer.main.get_command(app))
    expected = {flag: CHANGED_FLAGS.get(flag, default) for flag, default in flags.items()}
    assert {flag: now.get(flag, "gone") for flag in flags} == expected
    assert not [flag for flag in now.keys() - flags if now[flag] == "required"]
