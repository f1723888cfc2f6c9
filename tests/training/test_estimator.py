import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("ignore:.*lie outside the range:dro_transformer.DROWarning")

X = np.random.default_rng(0).uniform(100, 200, (48, 3, 2))
Y = 0.01 * (X[..., :1] + X[..., 1:].mean(axis=1, keepdims=True))


def quick(**options):
    return dt.DPTransformerRegressor(**{"layers": 1, "effort": 0.05} | options)


def test_it_predicts_in_the_users_units_and_survives_pickling():
    fitted = quick().fit(X[:36], Y[:36])
    assert fitted.predict(X).shape == Y.shape
    assert fitted.score(X[36:], Y[36:]) > 0.9
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
    np.testing.assert_array_equal(clone(fitted).fit(X[:36], Y[:36]).predict(X), fitted.predict(X))


def test_model_selection():
    assert cross_val_score(quick(), X, Y, cv=3, error_score="raise").min() > 0.9
    search = GridSearchCV(quick(linear=False), {"levels": [3, 21]}, cv=2, error_score="raise")
    assert search.fit(X, Y, sample_weight=np.ones(len(X))).best_params_ == {"levels": 21}


def test_weights_decide_between_conflicting_samples():
    x, y = np.concatenate([X, X]), np.concatenate([Y, 6 - Y])
    for shares, wanted in (((100, 1), Y), ((1, 100), 6 - Y)):
        assert quick().fit(x, y, np.repeat(shares, len(X))).score(X, wanted) > 0.9


def test_a_sample_without_weight_has_no_effect():
    x, y = np.concatenate([X, 9 * X[:1]]), np.concatenate([Y, -Y[:1]])
    weighted = quick().fit(x, y, np.arange(len(x)) < len(X))
    np.testing.assert_array_equal(weighted.predict(X), quick().fit(X, Y).predict(X))


def test_tables_are_cut_into_tokens():
    table = pd.DataFrame(X.reshape(len(X), -1), columns=list("abcdef"))
    fitted = quick(tokens=3).fit(table, Y[..., 0])
    np.testing.assert_array_equal(fitted.predict(table), quick().fit(X, Y).predict(X)[..., 0])
    pipeline = make_pipeline(StandardScaler(), quick(tokens=3)).fit(table, Y[..., 0])
    assert pipeline.score(table, Y[..., 0]) > 0.9


@pytest.mark.parametrize(
    ("options", "ball"),
    [
        ({"order": 1, "label_weight": 1}, dt.WassersteinBall(0.05)),
        ({}, dt.WassersteinBall(0.05, np.inf, 2, "continuous")),
    ],
)
def test_a_radius_trains_the_robust_model(options, ball):
    fitted = quick(radius=0.05, levels=4, calibration=0, **options).fit(X, Y)
    worst = dt.worst_case(fitted.model_, dt.Dataset(X, Y), ball)
    assert fitted.solution_.value == pytest.approx(worst.upper)


def test_no_effort_keeps_the_class_fixed():
    fitted = quick(effort=0, scaling=dt.Scaling(100, 200, target_low=2, target_high=4)).fit(X, Y)
    assert (fitted.model_.provenance.actions, fitted.model_.provenance.scaling) == (
        "fixed",
        "fixed",
    )


def test_a_constant_column_works():
    x = X * [1, 0]
    assert quick().fit(x, x[..., :1]).score(x, x[..., :1]) > 0.98


def test_one_value_for_each_sequence():
    y = X[..., 0].mean(axis=1)
    fitted = quick(width=3, heads=2, residual=True).fit(X, y)
    assert fitted.model_.scored_tokens.tolist() == [False, False, True]
    assert fitted.model_.weights[0].V.shape == (2, 3, 3)
    assert fitted.predict(X).shape == y.shape
    assert fitted.score(X, y) > 0.98


def test_unscored_tokens_do_not_count_in_the_score():
    y = np.concatenate([Y[:, :2], Y[::-1, 2:]], axis=1)
    assert quick(scored_tokens=[1, 1, 0]).fit(X, y).score(X, y) > 0.9


def default(**options):
    return dt.DPTransformerRegressor(**{"effort": 0.2} | options)


@pytest.mark.parametrize("make", [default, quick])
def test_a_growing_series_is_forecast_as_growing(make):
    series = 2000 + 40.0 * np.arange(200) + np.random.default_rng(0).normal(0, 15, 200)
    data = dt.cut_windows(series, 3, stride=1)
    fitted = make().fit(data.x[:120], data.y[:120])
    assert np.sqrt(np.mean((fitted.predict(data.x[-20:]) - data.y[-20:]) ** 2)) < 100
    assert fitted.model_.calibration.windows
    assert fitted.solution_.problem.data.x.max() < data.x[100].max()  # the latest are set aside


def test_a_search_follows_a_trend_or_refuses_it():
    data = dt.cut_windows(40.0 * np.arange(100), 2, stride=1)
    fitted = quick(effort=0).fit(data.x[:60], data.y[:60])
    np.testing.assert_allclose(fitted.predict(data.x[-5:]), data.y[-5:], atol=1)
    with pytest.raises(dt.InputError, match="drifts"):
        quick(radius=0.05).fit(data.x, data.y)
    assert quick(effort=0, linear=False).fit(data.x, data.y).model_.linear is None


def test_targets_that_the_inputs_show_are_not_copied():
    data = dt.cut_windows(np.random.default_rng(0).normal(size=400), 4, horizon=1, stride=1)
    fitted = default().fit(data.x, data.y)
    assert fitted.model_.causal
    assert fitted.score(data.x, data.y) < 0.1


@pytest.mark.parametrize("value", [0.0, 7.3, -1e6])
def test_a_constant_target_is_predicted_exactly(value):
    predictions = default().fit(X, np.full(len(X), value)).predict(X + 500)
    np.testing.assert_allclose(predictions, value, rtol=1e-14, atol=1e-14)


def test_a_wide_table_with_a_shift_by_name():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 30)), columns=[f"s{k}" for k in range(30)])
    y = 3 * table.s0 + table.s1 + rng.normal(0, 0.1, 300)
    fitted = default(shift={"s1": 0.2}, threads=1).fit(table, y)
    assert fitted.score(table, y) > 0.99
    for shift, moved in ((None, {"s1": table.s1 + 0.2}), ({"s0": 1}, {"s0": table.s0 - 1})):
        error = np.sqrt(np.mean((fitted.predict(table.assign(**moved)) - y) ** 2))
        assert error <= fitted.worst_case(table, y, shift).rmse_upper[0] < 1.5 * error
    restored = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(restored.predict_interval(table), fitted.predict_interval(table))


def test_a_failed_fit_leaves_it_unfitted():
    fitted = quick(effort=0).fit(X, Y)
    with pytest.raises(ValueError, match="does not cover layers="):
        fitted.set_params(shift=0.1).fit(X, Y)
    with pytest.raises(NotFittedError):
        fitted.predict(X)


def test_bad_use_is_explained():
    with pytest.raises(NotFittedError):
        quick().predict(X)
    with pytest.raises(ValueError, match="6 columns, which do not make 4 tokens"):
        quick(tokens=4).fit(X.reshape(len(X), -1), Y[..., 0])
    with pytest.raises(ValueError, match="radius=-1"):
        quick(radius=-1).fit(X, Y)
    with pytest.raises(ValueError, match="sets the whole ball"):
        default(shift=1, radius=0.1).fit(X, Y)
    with pytest.raises(ValueError, match="larger calibration="):
        quick(effort=0).fit(X[:20], Y[:20]).predict_interval(X)
    with pytest.raises(ValueError, match="without a shift"):
        quick(effort=0).fit(X, Y).worst_case(X, Y)
    with pytest.raises(ValueError, match="takes sequences of shape"):
        quick(effort=0).fit(X, Y).predict(X[..., :1])


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks():
    check_estimator(default(effort=0.01), on_skip=None)
