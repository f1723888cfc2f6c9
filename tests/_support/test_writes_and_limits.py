import os
import sys

import pytest

import dro_transformer as dt
from dro_transformer._support import files, require_memory, write_text


def test_a_write_waits_for_a_reader_on_windows_but_not_for_ever(tmp_path, monkeypatch):
    path, replace, readers = tmp_path / "a.txt", os.replace, [1, 2]

    def held(source, target):
        if readers and readers.pop():
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "replace", held)
    write_text(path, "first")
    readers += [1] * 1000
    monkeypatch.setattr(files, "_REPLACE_SECONDS", 0.1)
    with pytest.raises(dt.InputError, match="Access is denied"):
        write_text(path, "second")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "first")


def test_a_size_just_past_a_limit_does_not_read_as_the_limit():
    with pytest.raises(
        dt.LimitError, match="1,073,741,825 bytes, above the limit of 1,073,741,824"
    ):
        require_memory(2**30 + 1, "It", "", limit=2**30)
