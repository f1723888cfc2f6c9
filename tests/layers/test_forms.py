"""A new option of the layer is computed right or refused by name. Nothing ignores it."""

import itertools
from dataclasses import dataclass, fields, make_dataclass

import numpy as np
import pytest
import robust_oracles

import dro_transformer as dt
from dro_transformer import layers
from dro_transformer.layers import ACTIVATIONS, Form, Layer, compiled
from dro_transformer.layers.layer import Activation
from dro_transformer.model import setting_of


def normalized(x):
    """Steep, and neither symmetric nor causal: each token is measured against the last."""
    return (x - x[..., -1:, :] / 2) / (abs(x).sum(axis=-2, keepdims=True) + 0.013)


@dataclass(frozen=True, eq=False)
class Normalized(Layer):
    normalize: bool = True

    def unclipped(self, tokens, weights, xp=np):
        return super().unclipped(normalized(tokens), weights, xp)


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr("dro_transformer.model.setting.Layer", Normalized)
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 30, 2, 1)).round(1)
    return dt.Problem(dt.Dataset(x, y), dt.ActionSet.lattice(2, 1, hidden=1), 1, beta=0.5)


def outputs(weights, x):
    W, A, b, Q, K, V = weights
    x = normalized(x)
    shares = np.exp(0.5 * x @ Q.T @ K @ x.mT)
    mean = shares @ x / shares.sum(axis=-1, keepdims=True)
    return np.clip(np.maximum(x @ A.T + b, 0) @ W.T + mean @ V.T, -1, 1).round(1)


def risk(weights, data):
    return np.mean((outputs(weights, data.x) - data.y) ** 2)


def test_a_new_field_is_refused_unless_it_is_off(monkeypatch):
    declared = [(field.name, field.type) for field in fields(Layer)]
    methods = {"options": property(Layer.options.func)}
    edited = make_dataclass("Layer", [*declared, ("dropout", float)], namespace=methods)
    monkeypatch.setattr("dro_transformer.layers.layer.Layer", edited)
    form, old = Form("a form", {"residual"}), (dt.Grid(), [1], 1, "relu", True, True, False, False)
    assert form.covers(edited(*old, None))
    with pytest.raises(dt.InputError, match=r"dropout=0\.0 is not covered by a form"):
        form.require(edited(*old, 0.0))


def test_no_property_is_claimed_for_an_unknown_option():
    for causal in False, True:
        layer = Normalized(dt.Grid(), np.full(2, 0.5), 1.0, "relu", causal=causal)
        names = "permutable", "reads_only_past", "separable", "monotone", "has_kernels"
        assert not any(getattr(layer, name) for name in names)


FORMS = {
    "kernels": lambda layer, family, one: compiled.pack(layer, layers.stacked([one])),
    "screening": lambda layer, family, one: compiled.tabulate(layer, layers.stacked([one])),
    "propagation": lambda layer, family, one: compiled.pack_model(layer, [one]),
    "range": lambda layer, family, one: layers.image(layer, one, -np.ones(1), np.ones(1)),
    "lipschitz": lambda layer, family, one: layers.layer_constant(layer, family, 2),
    "in the weights": lambda layer, family, one: layers.weight_constant(layer, family),
    "pullback": lambda layer, family, one: layers.linearize(layer, [one], np.zeros((1, 2, 1))),
    "jacobian": lambda layer, family, one: layers.forward(layer, one[:5], np.zeros((2, 1, 1))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_refuses_it(form, problem):
    (actions,) = problem.actions
    with pytest.raises(dt.InputError, match="normalize=True"):
        form(setting_of(problem).layer, layers.family_of(actions), actions[63])


BALL, RAW = dt.WassersteinBall(0.1), dt.WassersteinBall(0.1, np.inf, 2, support="continuous")
REFUSED = {
    "worst case": lambda p, m: dt.worst_case(m, p.data, BALL),
    "raw worst case": lambda p, m: dt.worst_case(m, p.data, RAW),
    "base worst case": lambda p, m: dt.worst_case(m, p.data, RAW, quantized=False),
    "shift": lambda p, m: dt.worst_case(m, p.data, dt.WassersteinBall.from_shift(0.1)),
    "robust solve": lambda p, m: dt.solve(p, BALL),
    "constants": lambda p, m: dt.lipschitz_constants(p),
    "paper bound": lambda p, m: dt.paper_bound(p),
    "certificate": lambda p, m: dt.certify(dt.solve(p)),
    "stable radius": lambda p, m: dt.stable_radius(p),
    "quantization": lambda p, m: dt.quantization_errors(m, p.data),
    "refine": lambda p, m: dt.refine(p, effort=0.05, rng=0),
    "export": lambda p, m: m.to_torch()(pytest.importorskip("torch").zeros(1, 2, 1)),
    "adam": lambda p, m: dt.train_by_gradient(p, steps=2, rng=0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_rests_on_a_form_refuses_it(name, problem):
    if name == "adam":
        pytest.importorskip("torch")
    problem = problem.replace(grid=dt.Grid(levels=2001))  # too many inputs to enumerate
    with pytest.raises(dt.InputError, match="normalize=True"):
        REFUSED[name](problem, problem.model([63]))


def test_what_needs_only_the_definition_computes_it(problem):
    risks = [risk(weights, problem.data) for weights in problem.actions[0]]
    assert dt.risk(problem.model([63]), problem.data) == pytest.approx(risks[63])
    for solution in dt.solve(problem), dt.bellman(problem):
        assert (solution.status, solution.value) == ("optimal", pytest.approx(min(risks)))


def test_a_worst_case_by_enumeration_computes_it(problem):
    levels, data = np.linspace(-1, 1, 21), problem.data
    every = np.array(list(itertools.product(levels, levels)))[..., None]
    gaps = np.maximum(abs(data.x[:, None] - every) - 0.05, 0)  # to the nearest point of each cell
    losses = ((outputs(problem.actions[0][63], every) - data.y[:, None]) ** 2).mean(axis=(2, 3))
    truth = robust_oracles.value((gaps**2).mean(axis=(2, 3)), losses, data.weights, RAW)
    worst = dt.worst_case(problem.model([63]), data, RAW)
    assert (worst.lower, worst.upper) == pytest.approx((truth, truth), abs=1e-5)


def test_the_floor_uses_no_symmetry(problem):
    x = np.array([[0.1, 0.7], [0.7, 0.1]])[..., None]
    fitted = problem.replace(data=dt.Dataset(x, outputs(problem.actions[0][62], x)))
    assert not np.array_equal(fitted.data.y[0], fitted.data.y[1, ::-1])
    floor = dt.robust_floor(fitted, dt.WassersteinBall(1e-9, np.inf), functions="transformers")
    assert floor.value < 1e-6


@pytest.fixture
def softsign(monkeypatch):
    """One row in the table of activations is enough for all that needs no kernel."""
    row = Activation(lambda xp, x: x / (1 + abs(x)), lambda y: (1 - abs(y)) ** 2, 2.0, False)
    monkeypatch.setitem(ACTIVATIONS, "softsign", row)
    x = np.random.default_rng(0).uniform(-1, 1, (8, 1, 1)).round(1)
    actions = dt.ActionSet.sample(6, 1, rng=0, scale=2)
    return dt.Problem(dt.Dataset(x, x**3), actions, activation="softsign")


def test_the_search_finds_the_optimum_under_a_new_activation(softsign):
    problem = softsign

    def risk(policy):
        x = problem.data.x[:, 0]
        for W, A, b, _, _, V in (problem.actions[0][index] for index in policy):
            units = x @ A.T + b
            x = np.clip(units / (1 + abs(units)) @ W.T + x @ V.T, -1, 1).round(1)
        return np.mean((x - problem.data.y[:, 0].round(1)) ** 2)

    least = min(map(risk, itertools.product(range(6), repeat=2)))
    solution = dt.solve(problem)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(least))
    assert dt.refine(problem, effort=0.1).value < least


def test_what_needs_a_kernel_is_refused_by_name(softsign):
    with pytest.raises(dt.InputError, match="activation='softsign'"):
        dt.solve(softsign, dt.WassersteinBall(0.1))
