"""A saved model reads later files as it read its training file."""

import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("always::dro_transformer.DROWarning")

QUICK = "--layers 1 --actions 20 --effort 0"


def test_the_order_horizon_and_stride_of_a_series_are_remembered(run):
    rows = (f"{t},{np.sin(t / 3):.3f}" for t in np.random.default_rng(0).permutation(60))
    Path("shuffled.csv").write_text("\n".join(["index,load", *rows]))
    options = "--window 3 --position-column index --horizon 1 --stride 2"
    trained = run(f"train --data shuffled.csv {options} {QUICK} --json")
    assert run("evaluate model.npz --data shuffled.csv --json")["risk"] == trained["train_risk"]
    command = "predict model.npz --data shuffled.csv"
    assert run(command) == run(f"{command} {options}")


def test_the_coordinates_of_an_archive_are_matched_by_name(run):
    x = np.random.default_rng(0).uniform(-1, 1, (20, 2, 2))
    dt.write_dataset("ab.npz", dt.Dataset(x, x, input_names="ab", target_names="cd"))
    swapped = dt.Dataset(x[..., ::-1], x[..., ::-1], input_names="ba", target_names="dc")
    dt.write_dataset("ba.npz", swapped)
    dt.write_dataset("other.npz", dt.Dataset(x, x, input_names="uv"))
    trained = run(f"train --data ab.npz {QUICK} --json")
    assert run("evaluate model.npz --data ba.npz --json")["risk"] == trained["train_risk"]
    assert run("predict model.npz --data ba.npz") == run("predict model.npz --data ab.npz")
    run("predict model.npz --data other.npz", 2)
    assert "but the model's are ['a', 'b']" in run.err


def test_a_task_is_drawn_as_for_training(run):
    trained = run(f"train --task denoise --seed 3 --samples 9 {QUICK} --json")
    again = run("evaluate model.npz --task denoise --seed 3 --json")
    assert (again["train_risk"], "warning" in run.err) == (trained["train_risk"], False)
    run("evaluate model.npz --task denoise")
    assert "not what the model was trained on" in run.err


def test_labels_stay_text_in_a_workbook(run):
    labels = ["007", "7", "1e5", "=A1", "2024-01-01"]
    rows = (f"{label},1,{x},{x}" for x, label in enumerate(labels))
    Path("odd.csv").write_text("\n".join(["site,position,x1,y1", *rows]))
    run(f"train --data odd.csv --sequence-column site {QUICK}")
    run("predict model.npz --data odd.csv --out out.xlsx")
    with zipfile.ZipFile("out.xlsx") as book:
        strings = ElementTree.fromstring(book.read("xl/sharedStrings.xml"))
        sheet = ElementTree.fromstring(book.read("xl/worksheets/sheet1.xml"))
    cells = [row[0] for row in sheet.findall(".//{*}row")]
    assert {cell.get("t") for cell in cells} == {"s"}
    assert [strings[int(cell[0].text)][0].text for cell in cells] == ["site", *labels]
