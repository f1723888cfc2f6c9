"""Programs and command lines written for release 0.1.0 keep working."""

import json
import subprocess
import sys

import released
import typer

from dro_transformer.cli.app import app

NAMES = json.loads((released.FILES / "names.json").read_text(encoding="utf-8"))
FLAGS = json.loads((released.FILES / "flags.json").read_text(encoding="utf-8"))
# These defaults follow the kind of decoder. For the kinds of 0.1.0, only the rate has changed.
for _name in ("layers", "width", "expansion", "learning_rate"):
    FLAGS[f"ecct train --{_name.replace('_', '-')}"] = None
    for _listed in (NAMES["ecct.Architecture"], NAMES["ecct.Recipe"]):
        _listed[:] = [f"*{_name}=None" if p.startswith(f"*{_name}=") else p for p in _listed]
NAMES["ecct.train"][2] = NAMES["ecct.train"][2].replace(
    "learning_rate=0.005", "method=None, learning_rate=None"
)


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


def test_every_name_member_and_parameter_is_kept():
    now = released.surface()
    assert not NAMES.keys() - now.keys()
    broken = {name: list(faults(old, now[name])) for name, old in NAMES.items() if old is not None}
    # The estimator adds the position where it helps, unless its arguments fix the coordinates.
    assert [fault for found in broken.values() for fault in found] == [
        "*position=False became *position=None"
    ]


def test_every_flag_is_kept_with_its_default():
    now = released.flags(typer.main.get_command(app))
    assert {flag: now.get(flag, "gone") for flag in FLAGS} == FLAGS
    assert not [flag for flag in now.keys() - FLAGS if now[flag] == "required"]


def test_the_installed_script_starts_and_old_paths_load_nothing_heavy():
    script = (
        "import sys, dro_transformer.layers._grid\n"
        "from dro_transformer.cli._app import main\n"
        "assert not {'sklearn', 'numba', 'pandas', 'torch'} & set(sys.modules)\n"
        "main(['--version'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).startswith(b"dro-transformer ")
