"""The code in the README and the manual runs, and so does every experiment at a tiny size."""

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for command in re.findall(
            r"^\$ dro-transformer (.*)", code.replace("\\\n", " "), re.MULTILINE
        ):
            assert exit_status(shlex.split(command, comments=True)) == 0, command


@pytest.mark.parametrize("name", experiment_names())
def test_an_experiment_runs_at_a_tiny_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--tiny", "--out", str(tmp_path)])
    monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)  # or runpy warns
    runpy.run_module(f"experiments.{name}", run_name="__main__", alter_sys=True)
    tables = json.loads((tmp_path / f"{name}.json").read_text())["tables"]
    assert tables
    assert all(tables.values())
