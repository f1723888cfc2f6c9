"""The ball of a shift."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.robust import ball_record, shift_sizes

DATA = dt.Dataset(*np.zeros((2, 2, 1, 3)), input_names=["valve", "flow", "site"])
PROBLEM = dt.Problem(DATA, dt.ActionSet.sample(1, 3), 1, movable=[True, True, False])
from_shift = dt.WassersteinBall.from_shift


@pytest.mark.parametrize(
    ("shift", "of_data", "of_model"),
    [
        (2, [2, 2, 2], [2, 2, 0]),
        (np.array([0, 1.5, 0]), [0, 1.5, 0], [0, 1.5, 0]),
        ({"valve": 0.5, "flow": 2}, [0.5, 2, 0], [0.5, 2, 0]),
    ],
)
def test_sizes_go_to_inputs_by_name_or_position(shift, of_data, of_model):
    ball = from_shift(shift)
    assert (ball.radius, ball.order, ball.label_weight) == (1, 2, math.inf)
    assert shift_sizes(replace(ball, radius=3), DATA).tolist() == of_data
    assert shift_sizes(ball, PROBLEM.model([0])).tolist() == of_model
    assert {from_shift(json.loads(json.dumps(ball_record(ball)["shift"])))} == {ball}
    assert eval(repr(ball), {"WassersteinBall": dt.WassersteinBall}) == ball


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (-1, "shift=-1"),
        ("0.5", "shift='0.5'"),
        ({"flow": math.inf}, r"shift\['flow'\]=inf"),
        ([[1, 2]], r"shift\[0\]"),
        ({}, "moves no input"),
        ([0, 0, 0], "moves no input"),
        ({0: 1.0}, "not names"),
        ({"flaw": 1}, "'flaw', but the inputs are 'valve', 'flow', 'site'"),
        ([1, 2], "2 sizes, but there are 3 inputs"),
        ({"site": 1}, "'site', which is not movable"),
    ],
)
def test_a_bad_shift_is_refused(shift, message):
    with pytest.raises(dt.InputError, match=message):
        shift_sizes(from_shift(shift), PROBLEM)


@pytest.mark.parametrize("method", [dt.solve, dt.robust_floor, dt.stable_radius])
def test_what_stays_in_the_box_refuses_a_shift(method):
    with pytest.raises(dt.InputError, match=r"shift|raw data"):
        method(PROBLEM, from_shift(0.1))


def test_a_shift_keeps_its_order():
    with pytest.raises(dt.InputError, match="order 2"):
        replace(from_shift(0.1), order=1)


def test_a_shift_finds_its_inputs_whatever_their_case_and_spacing():
    data = dt.Dataset(np.zeros((2, 1, 2)), np.zeros((2, 1, 1)), input_names=["Wind speed", "t"])
    assert shift_sizes(from_shift({"windspeed": 2}), data).tolist() == [2, 0]
    with pytest.raises(dt.InputError, match="twice"):
        shift_sizes(from_shift({"t": 1, "T": 2}), data)
