"""The commands speak of flags where the library speaks of arguments."""

import re

import pytest
import typer

import dro_transformer as dt
from dro_transformer.cli.app import app
from dro_transformer.cli.flags import in_flags


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "time_limit=-1.5e-07 is wrong. Give gap=2.",
            "--time-limit -1.5e-07 is wrong. Give --gap 2.",
        ),
        ("Name it with sequence_column=.", "Name it with --sequence-column."),
        ("Give window=, or (stride=).", "Give --window, or (--stride)."),
        ("Lower label_weight, or the gap.", "Lower --label-weight, or the gap."),
        ("client='tcp://a' and low=[0.0, 1.0]", "--scheduler 'tcp://a' and --low 0.0,1.0"),
        ("The model's range needs position=True", "The model's range needs --position"),
        ("solver='lp' has no flag, nor has max_words.", None),
        ("The column 'time_limit' holds 'a seed=3 b', of ['gap=1'].", None),
        ("seed=3/a.csv, runs/seed=3, seed=3.csv and time_limit.csv are files.", None),
    ],
)
def test_arguments_become_flags_and_the_users_text_stays(run, message, shown):
    run("train", 2)
    assert in_flags(message) == (shown or message)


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
