import pytest

from dro_transformer.search import tree


@pytest.fixture
def as_if_large(monkeypatch):
    """Give problems that brute force can check the kernels, which large ones get."""
    monkeypatch.setattr(tree, "SMALL", 0)
