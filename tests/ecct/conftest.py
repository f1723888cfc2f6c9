import numpy as np
import pytest

from dro_transformer import ecct


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="session")
def hamming():
    return ecct.load_code("Hamming(7,4)")


@pytest.fixture(scope="session")
def decoder_with():
    """Make an analysed decoder from given weights."""

    def make(code, weights, **shape):
        return ecct.Decoder(
            code=code,
            architecture=ecct.Architecture(kind="analysed", **shape),
            training=ecct.Training(recipe=ecct.Recipe(), seed=0, steps=1),
            weights=weights,
            largest_input=np.ones(code.tokens),
        )

    return make
