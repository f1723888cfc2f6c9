"""--help, and the flags that go with the library's messages."""

import re

import pytest
import typer

import dro_transformer as dt
from dro_transformer.cli.app import app
from dro_transformer.studies import TASKS


def test_a_message_stays_as_it_is_and_is_followed_by_its_flags(run):
    message = run("train --data farm.csv --window 2 --sequence-column 'gap=1'", 2)
    assert "'gap=1'" in message
    assert "--gap" not in message
    assert run("compare --time-limit -1", 2).endswith("(See --time-limit.)\n")


def test_help_lists_every_task(run):
    assert all(task in run("compare --help") for task in TASKS)


def test_withheld_reasons_name_flags(run):
    arrays = dt.ActionSet(V=[[[1.0]]])
    dt.solve(dt.Problem(dt.Dataset([[[0.5]]], [[[0.5]]]), arrays)).model.save("model.npz")
    assert "--assume-fixed" in run("certify model.npz --json")["routes"]["finite_class"]["withheld"]
    assert "--assume-fixed" in run("certify model.npz")


def commands(group=None, path=""):
    group = group or typer.main.get_command(app)
    for name, command in group.commands.items():
        line = f"{path}{name} "
        yield from commands(command, line) if hasattr(command, "commands") else [line]


@pytest.mark.parametrize("command", list(commands()))
def test_help_opens_with_a_few_flags(run, command):
    panels = re.findall(r"[╭┌]─ (\w+)(.*?)[╰└]", run(f"{command} --help"), re.DOTALL)
    (title, first), *others = (panel for panel in panels if panel[0] != "Arguments")
    assert (title, bool(others)) == ("Options", True)
    assert 3 <= len(re.findall(r"^│[ *]{1,5}--", first, re.MULTILINE)) <= 9
