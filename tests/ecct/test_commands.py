import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dro_transformer import ecct
from dro_transformer.cli.ecct import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if status:
            return result.stderr
        if "--json" not in line:
            return result.stdout
        printed = json.loads(result.stdout)
        assert (printed["kind"], printed["format_version"]) == (f"ecct {line.split()[0]}", 1)
        return printed

    return invoke


def test_bound(run):
    result = run("bound --code ccsds-128-64 --layers 6 --json")
    assert [round(each["value"], 2) for each in result["bounds"]] == [48.33, 47.39, 150.79, 128.04]
    assert round(result["bounds"][3]["restricted"]["value"], 2) == 176.55
    text = run("bound --set L=192 --set P=41 --set w=0 --constants")
    assert all(part in text for part in ("undefined", "W_QK/1", "only the analysed decoder"))
    assert run("bound --set n=7 --set r=3 --dense --json")["settings"]["P"] == 10


def test_bound_from_a_base_matrix_with_figures(run):
    Path("base.txt").write_text("0 -1 2 1\n1 2 -1 0\n")
    assert "L=30" in run("bound --code base.txt --block-size 5 --out figures")
    assert {path.stem for path in Path("figures").iterdir()} == {"bounds", "mask"}
    assert "--overwrite" in run("bound --code base.txt --block-size 5 --out figures", 2)


def test_an_alist_is_transposed_on_request_and_never_written_over(run):
    Path("h.alist").write_text(text := "1 2\n2 1\n2\n1 1\n1 2\n1\n1\n")
    assert "--transpose" in run("bound --code h.alist", 2)
    assert run("bound --code h.alist --transpose --json")["code"]["bits"] == 2
    assert "an input" in run("train --code h.alist --transpose --out h.alist --overwrite", 2)
    assert Path("h.alist").read_text() == text


def test_train_then_evaluate_and_bound(torch, run):
    train = "train --code hamming-7-4 --kind analysed --width 4 --samples 40 --steps 3"
    assert run(f"{train} --json")["training"]["steps"] == 3
    assert "--resume or --overwrite" in run(train, 2)
    assert "40 fixed words" in run(f"{train} --resume")
    result = run("evaluate --decoder decoder.npz --words 200 --ebn0 3 --ebn0 30 --out plot --json")
    assert [each["words"] for each in result["results"]] == 10 * [200]
    certificate = ecct.certify(ecct.Decoder.load("decoder.npz"), words=200, rng=0)
    assert result["certificate"]["gap_interval"] == list(certificate.gap_interval)
    assert Path("plot/error_rates.png").exists()
    assert "true gap: in [" in run("evaluate --decoder decoder.npz --words 20")
    assert "m=40" in run("bound --decoder decoder.npz")


def test_each_command_takes_the_matrix_and_shows_the_training_bound(torch, run):
    result = run("bound --code bch-31-16 --matrix systematic --json")
    assert (result["settings"]["P"], result["given_matrix"]["P"]) == (38, 34)
    assert "given matrix has L=10" in run("bound --code hamming-7-4 --matrix low-weight")
    table = run("evaluate --code hamming-7-4 --matrix low-weight --words 9 --order 1")
    assert all(part in table for part in ("same 7 checks", "WER", "BP, up to 50", "order 1"))
    run("train --code hamming-7-4 --matrix low-weight --kind tied --steps 2 --samples 99")
    decoder = ecct.Decoder.load("decoder.npz")
    bound = ecct.certify(decoder, words=1).training_bound
    theorem = ecct.generalization_bound(3, **decoder.bound_settings()).value
    assert decoder.code.checks == 7
    for line in ("bound --decoder decoder.npz", "evaluate --decoder decoder.npz --words 9"):
        channel, shown = re.search(
            r"\((.*) dB\), true BER at most (.*)\.", text := run(line)
        ).groups()
        assert tuple(map(float, channel.split(","))) == decoder.training.recipe.ebn0
        assert bound <= float(shown) <= 1.01 * bound
        assert "with delta 0.05" in text
        assert f"its gap, by {theorem:.4g}." in text


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("bound", "Give --code"),
        ("evaluate", "Give --decoder"),
        ("bound --code bch-31-16 --matrix best", "low-weight"),
        ("bound --set L=9 --set P=3 --matrix systematic", "A code is needed"),
        ("evaluate --decoder decoder.npz --matrix systematic", "its own code"),
        ("bound --code golay", "Known codes"),
        ("bound --code bch-31-16 --set B_V=-1", "B_V=-1"),
        ("bound --code bch-31-16 --set B_V", "no number"),
        ("bound --code bch-31-16 --delta 1.5", "delta=1.5"),
        ("bound --code bch-31-16 --ebn0 2 --set rho=1", "one way"),
        ("bound --set L=10 --set P=11", "above L=10"),
        ("evaluate --code bch-31-16 --decoder decoder.npz", "its own code"),
    ],
)
def test_bad_input(run, line, fault):
    assert fault in run(line, 2)


def test_codes_bounds_and_baselines_load_nothing_heavy():
    checkpoint = Path(__file__).parents[1] / "release" / "files" / "decoder.npz"
    script = f"""
import sys
from dro_transformer import ecct
from dro_transformer.cli.ecct import app
for line in ("--help", "bound --code bch-31-16", "evaluate --code bch-511-502 --words 9"):
    app(line.split(), standalone_mode=False)
ecct.Decoder.load({str(checkpoint)!r})
heavy = {{"torch", "numba", "pandas", "matplotlib", "ot", "cvxpy", "sklearn"}}
assert not heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
