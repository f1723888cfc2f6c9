"""The code in the README and the manual runs and prints what they show. Experiments run too."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from dro_transformer.cli.app import main
from experiments._harness import experiment_names

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ dro-transformer (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# A comment on a print shows its output if it starts with a number or a bracket, or ends in dots.
PRINTS = re.compile(r"^ *print\(.*  # ([-\d\[(].*|.*\.\.\.)$", re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]

# Examples meet the warnings that users meet.
pytestmark = pytest.mark.filterwarnings("default::dro_transformer.DROWarning")


def exit_status(arguments):
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code or 0
    return 0


def masked(text):
    """Return the words of an output, without its timings and the lengths of its rules."""
    return " ".join(re.sub(r"\b[\d.,]+ (ms|s|min)\b|─+", "_", text).split())


def check_shown(shown, printed):
    """Check that `printed` holds `shown`, in which ``...`` stands for anything."""
    pattern = ".*".join(re.escape(part.strip()) for part in masked(shown).split("..."))
    assert re.search(pattern, masked(printed)), f"The manual shows:\n{shown}\nPrinted:\n{printed}"


def test_a_wrong_output_is_noticed():
    check_shown("risk 0.07... 0.2 s", "the risk   0.0731\nafter 11.5 s")
    with pytest.raises(AssertionError):
        check_shown("risk 0.08... 0.2 s", "the risk   0.0731\nafter 11.5 s")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            check_shown("...".join(PRINTS.findall(code)), capsys.readouterr().out)
            continue
        for command, shown in COMMAND.findall(code.replace("\\\n", " ")):
            assert exit_status(shlex.split(command, comments=True)) == 0, command
            check_shown(shown, capsys.readouterr().out)


def test_the_demo_prints_the_readmes_tables(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme, recipes = ((ROOT / n).read_text(encoding="utf-8") for n in ("README.md", "Makefile"))
    plant, exact = re.findall(r"```text\n(.*?)```", readme, re.DOTALL)
    first, second = re.findall(r"/dro-transformer (.*)", recipes)
    assert exit_status(shlex.split(first)) == 0
    check_shown(exact, capsys.readouterr().out)
    # The Transformers' digits depend on the processor, so they get little effort here.
    assert exit_status([*shlex.split(second), "--effort", "0.02"]) == 0
    lines = plant.splitlines()
    check_shown("\n".join([*lines[:3], "...", *lines[5:]]), capsys.readouterr().out)


@pytest.mark.parametrize("name", experiment_names())
def test_an_experiment_runs_at_a_tiny_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--tiny", "--out", str(tmp_path)])
    monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)  # or runpy warns
    runpy.run_module(f"experiments.{name}", run_name="__main__", alter_sys=True)
    tables = json.loads((tmp_path / f"{name}.json").read_text())["tables"]
    assert tables
    assert all(tables.values())
