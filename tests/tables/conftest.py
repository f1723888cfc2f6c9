import pytest

import dro_transformer as dt


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        file = tmp_path / "table.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dt.read_dataset(file, **options)

    return write_and_read
