import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from dro_transformer.cli.app import main
from dro_transformer.robust.floor import floor


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds a table of sequences and a series.

    Return what it printed, or its message if it refused the input.
    """
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = [
        f"={site};{2001 + year};{heat:.2f};5;{40 * heat + 500:.1f}".replace(".", ",")
        for site in range(24, 0, -1)
        for year, heat in enumerate(rng.uniform(10, 30, 2))
    ]
    Path("farm.csv").write_text("\n".join(["Site;Year;heat;rain;crop", *rows]))
    series = (f"{t},{100 + 50 * np.sin(t):.3f}" for t in range(60))
    Path("load.csv").write_text("\n".join(["time,load", *series]))

    def invoke(line, status=0, quiet=True):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        out, _ = invoke.out, invoke.err = capsys.readouterr()
        assert stop.value.code == status, invoke.err
        if status == 2:
            assert (out == "") == quiet
            return invoke.err
        if "--json" in line:
            return json.loads(out, parse_constant=pytest.fail)
        return out

    return invoke


@pytest.fixture
def floors(monkeypatch):
    """Leave out the floors, which take seconds. Return the time limits that they were given."""
    limits = []
    monkeypatch.setattr(
        floor, "robust_floor", lambda *_, **given: limits.append(given["time_limit"])
    )
    return limits
