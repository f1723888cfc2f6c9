import base64
import csv
import json
from html.parser import HTMLParser

import pytest

import dro_transformer as dt
from dro_transformer.report.page import write_report
from dro_transformer.report.tables import TextTable
from dro_transformer.report.text import bracket

HOSTILE = '<script>"$\\x$&'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A report whose every name is hostile."""
    folder = tmp_path_factory.mktemp("report")

    def make(seed):
        task = dt.make_task("denoise", seed, samples=8, test_samples=9, levels=5, layers=1)
        data, names = task.problem.data, [HOSTILE]
        named = dt.Dataset(data.x, data.y, labels=8 * names, input_names=names, target_names=names)
        balls = (dt.WassersteinBall(0.2), dt.WassersteinBall(float("inf")))
        return dt.Task(
            name="", problem=task.problem.replace(data=named), test=task.test, balls=balls
        )

    repeats = dt.compare_repeats(make, [0, 1])
    write_report(folder, HOSTILE, f"compare {HOSTILE}", repeats.comparisons[0], repeats)
    return folder


def test_the_page_stands_alone_and_escapes_the_users_text(folder):
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert "script" not in dict(page.tags)
    assert page.text.count(HOSTILE) >= 5
    links = [v for _, values in page.tags for k, v in values.items() if k in ("src", "href")]
    pictures = {base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in links}
    assert pictures == {path.read_bytes() for path in folder.glob("*.png")}
    assert len(pictures) == len(list(folder.glob("*.pdf"))) == 4
    assert all(part in page.text for part in ("The certificate", "numpy", "minus empirical"))


def test_the_files_agree_with_each_other(folder):
    results = json.loads((folder / "results.json").read_text())["results"]
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == [*3 * ["exact"], "mean", "least squares"]
    for result, row, name in zip(results, rows, ("0", "0.2", "inf"), strict=False):
        model = dt.Transformer.load(folder / f"model-radius-{name}.npz")
        assert float(row["value"]) == result["value"] == model.provenance.training.value
        assert f"{result['test_risk']:.4f}" in (folder / "risks.tex").read_text()
    law = dt.read_dataset(folder / "floor-radius-inf.npz")
    assert 0 < results[-1]["floor"] <= dt.risk(model, law) + 1e-12 <= results[-1]["value"] + 2e-12
    empirical = dt.Transformer.load(folder / "model-radius-0.npz")
    attained = dt.risk(empirical, dt.read_dataset(folder / "worst-case.npz"))
    assert attained == pytest.approx(results[1]["empirical_worst_case"]["lower"])


def test_the_report_lists_its_own_files_and_no_others(folder):
    listed = json.loads((folder / "results.json").read_text())["files"]
    assert {path.name for path in folder.iterdir()} == {*listed}


def test_latex_is_escaped():
    latex = TextTable("name", "title", ["a_b", "95%"], [["[1, 2]", r"x & \y <="]]).to_latex()
    assert r"a\_b & 95\% \\" in latex
    assert r"{[}1, 2] & x \& \textbackslash{}y $<$= \\" in latex


def test_a_printed_bracket_still_holds_the_truth():
    assert bracket(0.123489, 0.123411 + 0.1, exact=False) == "[0.1234, 0.2235]"
