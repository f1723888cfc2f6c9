import math
from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

import dro_transformer as dt
from dro_transformer.robust import linear_model
from dro_transformer.studies.baselines import BASELINES

SMALL = partial(dt.make_task, "fragile-feature", layers=1, actions=1, test_samples=200)


@pytest.fixture(scope="module")
def task():
    return SMALL(0)


@pytest.fixture(scope="module")
def comparison(task):
    return dt.compare(task.problem, task.balls[::-1], [task.test, task.shifted])


def test_each_row_is_what_the_separate_functions_give(task, comparison):
    assert [result.ball.radius for result in comparison.results] == [0, 0.01, 0.03, 0.1]
    empirical = dt.solve(task.problem).model
    for result in comparison.results:
        solution = dt.solve(task.problem, result.ball)
        assert (result.solution.policy, result.solution.status) == (solution.policy, "optimal")
        for name, data in {"train": task.problem.data, **task.test_sets}.items():
            assert result.scores.risk[name] == pytest.approx(dt.risk(solution.model, data))
        worst = dt.worst_case(empirical, task.problem.data, result.ball)
        assert result.empirical_worst.upper == pytest.approx(worst.upper)
        assert result.solution.value <= worst.upper + 1e-12
        assert result.scores.risk["test"] < result.certificate.risk_bound < 1


def test_each_radius_has_its_floor(task, comparison):
    rows = comparison.to_dict()["results"]
    assert (rows[0]["floor"], rows[0]["floor_ratio"]) == (None, None)
    floor = dt.robust_floor(task.problem, task.balls[-1], functions="transformers")
    assert (rows[-1]["floor"], rows[-1]["floor_functions"]) == (floor.value, floor.description)
    assert all(1 < row["floor_ratio"] == row["value"] / row["floor"] < 2 for row in rows[1:])


def test_baselines_and_unclipped_errors_in_the_users_units():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, (40, 2, 2))
    x[..., 1] = 7  # a constant column
    y = 3 * x[:, ::-1, :1] + rng.normal(size=(40, 2, 1))
    weights = rng.random(30)
    train, test = dt.Dataset(x[:30], y[:30], weights), dt.Dataset(x[30:], y[30:] + 1000)
    actions = dt.ActionSet.sample(3, dim=2, rng=0)
    problem = dt.Problem(train, actions, 1, scaling=dt.Scaling.fit(train))
    with pytest.warns(dt.DROWarning, match="In the test data.* 20 of 20 values of y"):
        table = dt.compare(problem, [dt.WassersteinBall(0)], test)
    fitted = LinearRegression().fit(x[:30].reshape(30, 4), y[:30, :, 0], weights)
    low, high = train.x.min(axis=(0, 1)), train.x.max(axis=(0, 1))
    predicted = table.results[0].solution.model.predict(np.clip(test.x, low, high))
    outputs = [
        (table.baselines["mean"], np.average(y[:30], axis=0, weights=weights)),
        (table.baselines["least squares"], fitted.predict(x[30:].reshape(10, 4))[..., None]),
        (table.results[0].scores, predicted),
    ]
    for scores, output in outputs:
        assert scores.rmse["test"] == pytest.approx([np.sqrt(np.mean((output - test.y) ** 2))])
        assert scores.rmse["test"][0] > 700 > 4 >= scores.risk["test"]


def test_validation_chooses_without_the_test_sets(task):
    validation = SMALL(5).shifted
    table = dt.compare(task.problem, task.balls, task.test, validation=validation)
    best = min(table.results, key=lambda result: dt.risk(result.solution.model, validation))
    assert table.chosen_radius == best.ball.radius > 0
    origins = [result.solution.model.provenance.radius for result in table.results]
    assert origins == ["chosen" if result is best else "fixed" for result in table.results]
    with pytest.raises(dt.InputError):
        dt.certify(best.solution, holdout=validation)


def test_refined_rows_share_one_set_of_policies():
    task = dt.make_task("denoise", samples=12, levels=7, layers=1, actions=2, test_samples=5)
    plain, refined = (dt.compare(task.problem, task.balls[2:], effort=e) for e in (0, 0.05))
    for before, after in zip(plain.results, refined.results, strict=True):
        assert after.solution.problem is refined.problem
        assert after.solution.model.provenance.actions == "chosen"
        assert after.solution.value <= before.solution.value + 1e-12


def test_a_new_baseline_is_a_function_and_one_line(monkeypatch):
    def copy(problem, *_):
        return linear_model(problem, np.eye(4), np.zeros(4))

    monkeypatch.setitem(BASELINES, "copy", copy)
    task = dt.make_task("denoise", samples=12, test_samples=20)
    table = dt.compare(task.problem, [dt.WassersteinBall.from_shift(0.1)], task.test, effort=0.01)
    (row,) = (row for row in table.rows if row.name == "copy")
    clean = np.sqrt(np.mean((task.test.x - task.test.y) ** 2))
    # The worst move is along the error, so it adds its whole size.
    assert (*row.worst.rmse_lower, *row.worst.rmse_upper) == pytest.approx([clean + 0.1] * 2)
    assert table.validation_error(table.recommended) <= table.validation_error(row)


def test_training_data_is_no_hold_out(task):
    with pytest.warns(dt.DROWarning, match="no hold-out"):
        table = dt.compare(task.problem, task.balls[:1], task.problem.data)
    assert table.results[0].certificate.routes["holdout"].bound is None


def test_bad_comparisons(task):
    with pytest.raises(dt.InputError, match="one kind at a time"):
        dt.compare(task.problem, [dt.WassersteinBall(0.1), dt.WassersteinBall(0.2, order=2)])
    with pytest.raises(dt.InputError, match="'train'"):
        dt.compare(task.problem, task.balls, {"train": task.test})
    with pytest.raises(dt.InputError, match="shape"):
        dt.compare(task.problem, task.balls, dt.make_task("denoise").test)
    with pytest.raises(dt.InputError, match="two or more"):
        dt.compare_repeats(SMALL, [1, 1])


@pytest.fixture(scope="module")
def repeats():
    return dt.compare_repeats(SMALL, range(5))


def test_intervals_are_those_of_the_paired_t_test(repeats):
    for name, row in product(("test", "shifted"), (1, 3)):
        risks = np.array([[r.scores.risk[name] for r in c.results] for c in repeats.comparisons])
        expected = stats.ttest_rel(risks[:, row], risks[:, 0]).confidence_interval(0.95)
        interval = repeats.differences(name)[row]
        assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_robust_training_wins_under_the_shift_and_pays_on_clean_data(repeats):
    assert repeats.differences("shifted")[2].high < 0 < repeats.differences("test")[2].low


def test_resplits_widen_the_intervals(repeats):
    wider = dt.Repeats(**vars(repeats) | {"overlap": 1 / 3})
    before, after = (each.differences("test")[3] for each in (repeats, wider))
    assert after.high - after.low == pytest.approx((before.high - before.low) * math.sqrt(8 / 3))


def test_repeats_on_a_cluster_give_the_same_numbers_and_end_if_its_workers_do(repeats, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("dro_transformer._support.budget._LOST_SECONDS", 0.2)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            processes=False, protocol="tcp", host="127.0.0.1", **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        remote = dt.compare_repeats(SMALL, range(2), client=client)

        def lose_workers(seed):
            for worker in cluster.workers.values():
                client.sync(worker.close)
            return SMALL(seed)

        with pytest.raises(dt.InputError, match="workers"):
            dt.compare_repeats(lose_workers, range(2), client=client)
    assert remote.risks("shifted").tolist() == repeats.risks("shifted")[:2].tolist()


def test_a_stopped_robust_search_is_never_proved_to_more_than_the_empirical_model():
    task = dt.make_task("attention", actions=30, levels=5)
    for result in dt.compare(task.problem, task.balls, gap=0.2).results:
        solution, ball = result.solution, result.ball
        assert solution.value <= result.empirical_worst.upper + 1e-12
        truth = dt.worst_case(solution.model, task.problem.data, ball).lower
        assert solution.lower_bound <= solution.own_lower_bound <= truth + 1e-12
        assert truth <= solution.value + 1e-12


@pytest.mark.filterwarnings("ignore::dro_transformer.DROWarning")
def test_models_with_a_linear_path_get_their_own_bounds_and_no_floor_of_the_grid():
    problem = dt.make_task("denoise", 0, samples=20, levels=3).problem
    ball = dt.WassersteinBall(0.1, math.inf, 2, "continuous")
    for row in dt.compare(problem, [ball], effort=0.05).results:
        assert row.floor is None
        attack = dt.worst_case(row.solution.model, problem.data, row.ball)
        assert attack.lower <= row.solution.value + 1e-12
