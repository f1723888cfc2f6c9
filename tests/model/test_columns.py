"""Columns are matched by name or refused, for our models and for other people's."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import dro_transformer as dt
from dro_transformer.model import as_predictor


def named(seed, order="ab", tokens=2):
    x = np.random.default_rng(seed).uniform(-1, 1, (20, tokens, 2))
    columns = ["ab".index(name) for name in order.lower()]
    return dt.Dataset(x[..., columns], x[..., :1] / 2, input_names=order, target_names="y")


@pytest.fixture(scope="module")
def model():
    actions = dt.ActionSet.sample(30, 2, rng=0)
    return dt.solve(dt.Problem(named(0), actions, 1, grid=dt.Grid(levels=5))).model


ANSWERS = {
    "predict": lambda model, data: model.predict(data).tolist(),
    "risk": dt.risk,
    "certify": lambda model, data: dt.certify(model, holdout=data).mse_bound,
    "worst_case": lambda model, data: dt.worst_case(model, data, dt.WassersteinBall(0.0)).upper,
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_the_order_and_case_of_columns_change_nothing(model, answer, tmp_path):
    dt.write_dataset(path := tmp_path / "swapped.npz", named(1, "BA"))
    assert answer(model, dt.read_dataset(path)) == answer(model, named(1))
    other = dt.Dataset(named(1).x, named(1).y, input_names=["a", "flow"])
    with pytest.raises(dt.InputError, match="flow"):
        answer(model, other)


def test_predict_reads_data_frames_by_name(model):
    x = named(1).x
    frames = [pd.DataFrame({"site": "north", "b": one[:, 1], "a": one[:, 0]}) for one in x]
    assert np.array_equal(model.predict(frames), model.predict(x))
    assert np.array_equal(model.predict(frames[0]), model.predict(x[:1]))
    with pytest.raises(dt.InputError, match="site"):
        model.predict(frames[0].drop(columns="a"))


def test_a_pipeline_gets_its_columns_by_name():
    data, swapped = named(0, tokens=1), named(1, "ba", tokens=1)
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["a"])), LinearRegression())
    pipeline.fit(pd.DataFrame(data.x[:, 0], columns=["a", "b"]), data.y.ravel())
    ball = dt.WassersteinBall(0.0, support=swapped)
    assert dt.worst_case(pipeline, swapped, ball).upper < 1e-20


def test_a_linear_model_fitted_on_a_data_frame_gets_its_columns_by_name():
    data, ball = named(0, tokens=1), dt.WassersteinBall.from_shift({"b": 0.1})
    line = LinearRegression().fit(pd.DataFrame(data.x[:, 0], columns=["a", "b"]), data.y.ravel())
    same, swapped = named(1, tokens=1), named(1, "ba", tokens=1)
    assert dt.worst_case(line, swapped, ball).rmse_upper < 1e-5
    bounds = [
        dt.certify(line, holdout=one, target_range=(-1, 1)).mse_bound for one in (same, swapped)
    ]
    assert bounds[0] == bounds[1]


def test_a_torch_module_with_weight_norm_runs_in_evaluation_mode_and_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    with pytest.warns(FutureWarning):
        layer = torch.nn.utils.weight_norm(torch.nn.Linear(2, 1))
    module, x = torch.nn.Sequential(layer, torch.nn.Dropout(0.5)), named(0).x
    layer.eval()
    expected = layer(torch.tensor(x, dtype=torch.float32)).detach().numpy()
    assert as_predictor(module)(x) == pytest.approx(expected)
    assert [part.training for part in module.modules()] == [True, False, True]
