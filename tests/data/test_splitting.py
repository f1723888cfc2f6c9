"""In these series each value is its own step, so a shared value is a leak."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.data import copy_groups, fold_rows, shown_targets, split

RNG = np.random.default_rng(0)


def as_arrays(data, folder):
    return dt.Dataset(data.x, data.y, windows=True, series=data.series)


def through_a_file(data, folder):
    dt.write_dataset(folder / "windows.npz", data)
    return dt.read_dataset(folder / "windows.npz")


FORMS = [lambda data, folder: data, as_arrays, through_a_file]


def two_series(stride):
    parts = [dt.cut_windows(steps, 4, stride=stride) for steps in (range(60), range(100, 140))]
    return dt.Dataset(
        *(np.concatenate([getattr(part, name) for part in parts]) for name in "xy"),
        series=["a"] * len(parts[0]) + ["b"] * len(parts[1]),
        starts=np.concatenate([part.starts for part in parts]),
    )


def clear_of(data, held):
    return [row for row, y in enumerate(data.y) if not np.isin(y, held).any()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stride", [1, 3, 4, 6])
def test_the_latest_windows_of_each_series_are_set_aside_with_the_least_gap(form, stride, tmp_path):
    data = form(two_series(stride), tmp_path)
    kept, aside = split(data, 0.25, RNG)
    assert {59, 139} <= set(aside.y.ravel())
    assert len(aside) == sum(round(data.series.count(name) / 4) for name in "ab")
    assert kept.y.tolist() == data.y[clear_of(data, aside.y)].tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stride", [1, 3, 4])
def test_no_fold_trains_on_its_targets(form, stride, tmp_path):
    whole = two_series(stride)
    data = form(whole[np.random.default_rng(1).random(len(whole)) < 0.8], tmp_path)
    folds = list(fold_rows(data, 3, RNG))
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(len(data)))
    for kept, held in folds:
        assert kept.tolist() == clear_of(data, data.y[held])


def test_shuffled_windows_are_still_split_by_time():
    data = dt.cut_windows(range(40), 4, stride=1)
    kept, aside = split(data[RNG.permutation(len(data))], 0.25, RNG)
    assert (kept.y.max() + 1, aside.y.max()) == (aside.y.min(), 39)


def test_other_samples_are_split_at_random():
    x = np.arange(20).reshape(20, 1, 1)
    parts = [split(dt.Dataset(x, x), 0.25, np.random.default_rng(seed)) for seed in (0, 1)]
    for kept, aside in parts:
        assert (len(aside), sorted([*kept.x.ravel(), *aside.x.ravel()])) == (5, list(range(20)))
    assert set(parts[0][1].x.ravel()) != set(parts[1][1].x.ravel())


def test_a_split_that_leaves_nothing_is_refused():
    data = dt.cut_windows(range(10), 4, stride=1)
    with pytest.raises(dt.InputError, match="none to train on"):
        split(data, 0.25, RNG)
    with pytest.raises(dt.InputError, match="none to train on"):
        list(fold_rows(data, 2, RNG))


@pytest.mark.parametrize("horizon", range(1, 6))
def test_the_targets_that_the_inputs_show_are_counted(horizon, tmp_path):
    series = np.column_stack([np.ones(30), RNG.normal(size=(30, 2))])
    data = dt.cut_windows(series[:, :2], 4, targets=series[:, ::-1], horizon=horizon)
    assert shown_targets(as_arrays(data, tmp_path)) == max(0, 4 - horizon)
    unseen = dt.cut_windows(series[:, :2], 4, targets=series[:, ::2], horizon=horizon)
    assert shown_targets(unseen) == 0


def test_a_target_that_follows_an_input_with_a_delay_is_no_leak():
    u = RNG.normal(size=30)
    assert shown_targets(dt.cut_windows(u[1:], 1, targets=u[:-1])) == 0
    assert shown_targets(dt.cut_windows(u[1:], 4, targets=u[:-1], horizon=1)) == 0


@pytest.mark.parametrize("draw", ["all 200 times", "some twice", "coarse, all 3 times"])
def test_copies_stay_on_one_side_and_count_once(draw):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 1, 1))
    x = np.array([*np.ndindex(4, 5)], float)[..., None] if "coarse" in draw else x
    counts = {"all 200 times": 200, "some twice": rng.integers(1, 3, 20)}.get(draw, 3)
    x = rng.permutation(x.repeat(counts, axis=0))
    data = dt.Dataset(x, x)
    assert len(set(copy_groups(data))) == 20
    folds = [(data[kept], data[held]) for kept, held in fold_rows(data, 3, rng)]
    for kept, aside in [split(data, 0.25, rng), *folds]:
        assert len(kept) + len(aside) == len(data)
        assert not {row.tobytes() for row in kept.x} & {row.tobytes() for row in aside.x}


def test_independent_draws_of_a_few_bits_are_no_copies():
    bits = np.random.default_rng(0).integers(2, size=(200, 3, 1))
    assert len(set(copy_groups(dt.Dataset(bits, bits[:, ::-1])))) == 200
    levels = np.random.default_rng(0).integers(16, size=(1000, 1, 1)) / 15
    assert len(set(copy_groups(dt.Dataset(levels, -levels)))) == 1000
