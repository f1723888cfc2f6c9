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

pytestmark = pytest.mark.filterwarnings("ignore:.*were clipped:dro_transformer.DROWarning")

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
    search = GridSearchCV(quick(), {"levels": [3, 21]}, cv=2, error_score="raise")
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


def test_a_radius_trains_the_robust_model():
    fitted = quick(radius=0.05, levels=4).fit(X, Y)
    worst = dt.worst_case(fitted.model_, dt.Dataset(X, Y), dt.WassersteinBall(0.05))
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


def test_bad_use_is_explained():
    with pytest.raises(NotFittedError):
        quick().predict(X)
    with pytest.raises(ValueError, match="6 columns, which do not make 4 tokens"):
        quick(tokens=4).fit(X.reshape(len(X), -1), Y[..., 0])
    with pytest.raises(ValueError, match="radius=-1"):
        quick(radius=-1).fit(X, Y)
    with pytest.raises(ValueError, match="takes sequences of shape"):
        quick(effort=0).fit(X, Y).predict(X[..., :1])


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks():
    unfitted = {"check_regressors_train": "structured actions alone do not fit its data"}
    check_estimator(quick(effort=0), expected_failed_checks=unfitted, on_skip=None)
