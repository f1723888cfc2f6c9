"""Small invented files with the faults of real ones. `cases.json` has the right result of each."""

import json
import warnings
from pathlib import Path

import pytest

import dro_transformer as dt

FILES = Path(__file__).with_name("user_files")
CASES = json.loads((FILES / "cases.json").read_text(encoding="utf-8"))


def outcome(name, call):
    """Return the dataset or None, and the messages without the file's name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", dt.DROWarning)
        try:
            data, errors = dt.read_dataset(FILES / name, **call), []
        except dt.InputError as error:
            data, errors = None, [error]
    messages = [*errors, *(warning.message for warning in caught)]
    return data, [str(message).replace(str(FILES / name), "").lower() for message in messages]


@pytest.mark.parametrize("case", CASES, ids=[case["file"] for case in CASES])
def test_a_file_reads_like_its_clean_twin_or_its_fault_is_named(case):
    expect = case["expect"]
    data, messages = outcome(case["file"], case["call"])
    if "message_names" in expect:
        assert any(
            all(word.lower() in text for word in expect["message_names"]) for text in messages
        ), messages
        return
    clean = dt.read_dataset(FILES / expect["same_as"], **expect["call"])
    assert data is not None, messages
    assert (data.x.tolist(), data.y.tolist()) == (clean.x.tolist(), clean.y.tolist())
    assert not any("gap" in text for text in messages)
    if expect.get("names", True):
        assert [name.lower() for name in data.input_names] == [n.lower() for n in clean.input_names]
