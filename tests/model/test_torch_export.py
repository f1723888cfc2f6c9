import io

import numpy as np
import oracles
import pytest

import dro_transformer as dt

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("quantized", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_the_module_has_the_models_outputs(whole, quantized):
    for seed in range(25):
        problem = oracles.random_problem(seed, whole=whole)
        model, x = problem.model([0] * problem.layers), problem.data.x
        outputs = model.to_torch(quantized=quantized)(torch.tensor(x)).detach().numpy()
        np.testing.assert_allclose(outputs, model.predict(x, quantized=quantized), atol=1e-10)


@pytest.fixture
def scaled():
    rng = np.random.default_rng(0)
    data = dt.Dataset(rng.uniform(100, 300, (20, 3, 2)), rng.uniform(-5, 0, (20, 3, 1)))
    actions = dt.ActionSet.sample(3, dim=3, rng=0, scale=0.5)
    return dt.Problem(data, actions, scaling=dt.Scaling.fit(data), position=True).model(
        (0, 2)
    ), data


def test_units_widths_position_and_clipping_carry_over(scaled):
    model, data = scaled
    with pytest.warns(dt.DROWarning, match="clipped"):
        expected = model.predict(1.2 * data.x)
    module = model.to_torch()
    np.testing.assert_allclose(module(torch.tensor(1.2 * data.x)).detach(), expected, atol=1e-10)
    assert module(torch.tensor(data.x[0], dtype=torch.float32)).dtype == torch.float32


def test_the_module_trains_and_saves_without_touching_the_model(scaled):
    model, data = scaled
    before = model.predict(data.x, quantized=False)
    module, x, y = model.to_torch(quantized=False), torch.tensor(data.x), torch.tensor(data.y)
    optimizer, losses = torch.optim.Adam(module.parameters(), lr=0.02), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := (module(x) - y).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(model.predict(data.x, quantized=False), before)

    torch.save(module.state_dict(), stream := io.BytesIO())
    stream.seek(0)
    copy = model.to_torch(quantized=False)
    copy.load_state_dict(torch.load(stream))
    assert torch.equal(copy(x), module(x))
