"""How often does each route of a certificate fail, on populations whose true risks are exact?

Every route may fail in a fraction delta of the draws, and so may all of them together, and so may
the bound on a quantile. Two wrong bounds go through the same check, which must catch them: one
without the union term, and the normal approximation. Last, prediction intervals are checked
under shifts of the readings.
"""

import itertools
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

import dro_transformer as dt
from dro_transformer.certificates.confidence import upper_limit
from dro_transformer.training import calibrate, predict_interval
from experiments._harness import start

DELTAS = (0.05, 0.5)
WRONG = "wrong: no union term"
NORMAL = "wrong: normal approximation"
JOINT = "any route"
QUANTILE = "quantile"
SHARE = 0.9


@dataclass
class Population:
    """A problem whose data is the true law, how many samples to draw from it, and a ball."""

    problem: dt.Problem
    samples: int
    ball: dt.WassersteinBall | None
    robust: bool = False  # whether to train against the ball as well
    overfits: bool = False  # whether a bound without the union term should be caught

    @cached_property
    def risks(self) -> dict[bool, dict[tuple, float]]:
        """The true risk of every policy, in the quantized and in the base model."""
        problem = self.problem
        policies = itertools.product(*(range(len(actions)) for actions in problem.actions))
        models = {policy: problem.model(policy) for policy in policies}
        return {
            quantized: {p: dt.risk(m, problem.data, quantized=quantized) for p, m in models.items()}
            for quantized in (True, False)
        }

    def draw(self, samples: int, rng: np.random.Generator) -> dt.Dataset:
        law = self.problem.data
        rows = rng.choice(len(law), samples, p=law.weights)
        return dt.Dataset(law.x[rows], law.y[rows])

    def truth(self, name: str, route, policy: tuple) -> float:
        """Return the quantity that a route bounds; for a raw shift, the worst of a few shifts."""
        risks = self.risks[route.quantized]
        model, law, grid = self.problem.model(policy), self.problem.data, self.problem.grid

        def measure(law):
            if "mse" in route.quantity:
                return law.weights @ errors(model.predict(law.x, quantized=route.quantized), law)
            return dt.risk(model, law, quantized=route.quantized)

        if route.quantity == "mse":
            return measure(law)
        if not route.quantity.startswith("shifted"):
            risk, best = risks[policy], min(risks.values())
            return {"risk": risk, "best_risk": best, "excess_risk": risk - best}[route.quantity]
        if name == "shift":
            return dt.worst_case(model, law, self.ball).upper
        moves = self.ball.radius * np.eye(law.x.shape[2])
        shifted = (np.clip(law.x + move, grid.low, grid.high) for move in (*moves, *-moves))
        laws = [dt.Dataset(x, law.y, law.weights) for x in shifted]
        if self.ball.support == "continuous":
            laws.append(dt.worst_case(model, law, self.ball).law)
        return max(map(measure, laws))


def errors(outputs: np.ndarray, data: dt.Dataset) -> np.ndarray:
    return ((outputs - data.y) ** 2).mean(axis=(1, 2))


def coin_flips(rng: np.random.Generator) -> Population:
    """Random signs as labels, and many policies: losses are all or nothing, overfitting easy."""
    x = np.array(list(itertools.product((-1.0, 1.0), repeat=7)))[:, None]
    law = dt.Dataset(x, rng.choice([-1.0, 1.0], (len(x), 1, 1)))
    actions = dt.ActionSet.sample(500, dim=7, rng=rng, scale=3.0)
    problem = dt.Problem(law, actions, 1, grid=dt.Grid(levels=2))
    return Population(problem, 50, dt.WassersteinBall(0.02), overfits=True)


def odd_setting(rng: np.random.Generator) -> Population:
    """A box off centre, unequal masses, a small position weight and a ball of order 2."""
    x = rng.uniform(0.0, 1.5, (40, 2, 1))
    law = dt.Dataset(x, np.clip(x[:, ::-1] + rng.normal(0, 0.2, x.shape), 0, 1.5), rng.random(40))
    actions = dt.ActionSet.sample(12, dim=1, rng=rng, scale=1.5)
    problem = dt.Problem(law, actions, grid=dt.Grid(0, 1.5, 4), position_weight=0.5, resolution=3)
    return Population(problem, 200, dt.WassersteinBall(0.05, order=2))


def tiny_grid(rng: np.random.Generator) -> Population:
    """Nine possible samples, so few that the paper's bounds say something."""
    x, y = np.array(list(itertools.product((-1.0, 0.0, 1.0), repeat=2))).T[..., None, None]
    law = dt.Dataset(x, y, rng.random(len(x)))
    actions = dt.ActionSet.sample(20, dim=1, rng=rng, scale=1.5)
    problem = dt.Problem(law, actions, 1, grid=dt.Grid(levels=3))
    return Population(problem, 1000, dt.WassersteinBall(0.05), robust=True)


def coarse_grid(rng: np.random.Generator) -> Population:
    """Three levels, on which every target rounds to 0, and the ball around the raw data."""
    law = dt.Dataset(rng.uniform(-1, 1, (500, 2, 1)), rng.uniform(-0.45, 0.45, (500, 2, 1)))
    problem = dt.Problem(law, dt.ActionSet.sample(10, dim=1, rng=rng), 1, grid=dt.Grid(levels=3))
    return Population(problem, 100, dt.WassersteinBall(0.01, support="continuous"))


def rare_losses(rng: np.random.Generator) -> Population:
    """A model that fits, but for one target in 50 at the far end. Many draws show none of them."""
    x = rng.uniform(-1, 1, (500, 1, 1))
    y = np.where(np.arange(500)[:, None, None] < 10, -np.sign(x), x)
    x[:10] = -y[:10]
    return Population(dt.Problem(dt.Dataset(x, y), dt.ActionSet.structured(1), 1), 180, None)


POPULATIONS = (coin_flips, odd_setting, tiny_grid, coarse_grid, rare_losses)


def without_union(solution: dt.Solution, largest: float, delta: float) -> dt.Route:
    """Apply Chernoff's bound to a trained policy as if it had been the only one in its class."""
    bound = upper_limit(solution.value, largest, -np.log(delta) / len(solution.problem.data))
    return dt.Route(quantity="risk", quantized=True, bound=bound)


def coverage(population: Population, draws: int, rng, deltas=DELTAS, shift_every=1) -> list[dict]:
    """Train on each draw, and count what each route gets wrong."""
    truths, outcomes = {}, defaultdict(list)

    def check(name, route, policy):
        if (name, policy) not in truths:
            truths[name, policy] = population.truth(name, route, policy)
        truth = truths[name, policy]
        failed = truth < route.bound if route.quantity == "best_risk" else truth > route.bound
        return failed, route.vacuous

    for draw in range(draws):
        shifts = draw % shift_every == 0
        problem = population.problem.replace(data=population.draw(population.samples, rng))
        holdout = population.draw(population.samples + 1, rng)
        solutions = {"empirical": (empirical := dt.solve(problem, threads=1))}
        if population.robust and shifts:
            solutions["robust"] = dt.solve(problem, population.ball, threads=1)
        for delta, (kind, solution) in itertools.product(deltas, solutions.items()):
            # Where a robust model is trained, it is the one that is certified under shift.
            ball = None if population.robust or not shifts else population.ball
            certificate = dt.certify(
                solution,
                delta=delta,
                holdout=holdout,
                ball=ball,
                empirical=empirical,
                assume_independent=True,
            )
            found = {
                name: check(name, route, solution.policy)
                for name, route in certificate.routes.items()
                if not route.withheld
            }
            found[JOINT] = any(failed for failed, _ in found.values()), certificate.vacuous
            law, quantile = (
                population.problem.data,
                certificate.quantile_bound(SHARE, shifted=False),
            )
            covered = law.weights @ (errors(solution.model.predict(law.x), law) <= quantile)
            found[QUANTILE] = covered < SHARE - 1e-12, quantile == np.inf
            if population.overfits:
                wrong = without_union(solution, certificate.largest_loss, delta)
                found[WRONG] = check(WRONG, wrong, solution.policy)
            for name, outcome in found.items():
                outcomes[delta, kind, name].append(outcome)
    return [
        {"delta": delta, "model": kind, "route": name, "draws": len(found)}
        | dict(zip(("failed", "vacuous"), np.mean(found, axis=0).tolist(), strict=True))
        for (delta, kind, name), found in outcomes.items()
    ]


def sharp_coverage(samples: int, chance: float, draws: int, rng, delta: float = 0.05) -> dict:
    """Certify a function, which spends all of delta on one route, on a law with known errors.

    Its error is 1 with the given chance, and otherwise uniform on [0, 0.01].
    """
    mean, quantile = chance + (1 - chance) * 0.005, 0.01 * SHARE / (1 - chance)
    quantile, failed = quantile if quantile <= 0.01 else 1.0, []
    for _ in range(draws):
        drawn = np.where(rng.random(samples) < chance, 1.0, rng.uniform(0, 0.01, samples))
        y = np.sqrt(drawn).reshape(-1, 1, 1)
        certificate = dt.certify(
            np.zeros_like, holdout=dt.Dataset(y, y), target_range=(0, 1), delta=delta
        )
        normal = drawn.mean() - ndtri(delta) * drawn.std(ddof=1) / np.sqrt(samples)
        bounds = certificate.mse_bound, certificate.quantile_bound(SHARE), normal
        failed.append(np.less(bounds, [mean, quantile, mean]))
    rates = zip(("mse_bound", QUANTILE, NORMAL), np.mean(failed, axis=0).tolist(), strict=True)
    return {"samples": samples, "chance": chance, "draws": draws, **dict(rates)}


def interval_coverage(draws: int, rng, effort: float, size: float = 0.05) -> list[dict]:
    """Calibrate a model of the `wiener` plant many times, and shift new samples' readings."""
    task = dt.make_task("wiener", rng, test_samples=200 * draws)
    ball, data = dt.WassersteinBall.from_shift(size), task.problem.data
    regressor = dt.DPTransformerRegressor(shift=size, causal=True, effort=effort, calibration=0)
    model, shares = regressor.fit(data.x, data.y).model_, defaultdict(list)
    widening = calibrate(model, task.test[:50], ball).calibration.widening
    for rows in np.arange(len(task.test)).reshape(draws, -1):
        plain, new = (
            calibrate(model, task.test[rows[:50]], dt.WassersteinBall(0)),
            task.test[rows[50:]],
        )
        moves = {"none": 0, "offset": size, "random signs": size * rng.choice([-1, 1], new.x.shape)}
        for name, move in moves.items():
            with warnings.catch_warnings(action="ignore", category=dt.DROWarning):
                low, high = predict_interval(plain, new.x + move, SHARE)
            beyond = np.maximum(low - new.y, new.y - high)
            shares[name].append([np.mean(beyond <= 0), np.mean(beyond <= widening)])
    return [
        {"shift": name, "draws": draws, "half_width": float(np.mean(high - low) / 2)}
        | {"widening": float(widening.mean())}
        | dict(zip(("plain", "widened"), np.mean(found, axis=0).tolist(), strict=True))
        for name, found in shares.items()
    ]


def main() -> None:
    run = start(__file__, __doc__, quick="only delta = 0.05, and a ball in every tenth draw")
    effort = ([0.05], 10) if run.options.quick else (DELTAS, 1)
    rows, draws = [], 2 if run.options.tiny else 1000
    last, *streams = np.random.default_rng(run.options.seed).spawn(1 + len(POPULATIONS))
    for make, rng in zip(POPULATIONS, streams, strict=True):
        found = coverage(make(rng), draws, rng, *effort)
        rows += [{"population": make.__name__, **row} for row in found]
    cases = (29, 0.0), (100, 0.01), (100, 0.035), (1000, 0.001), (1000, 0.0035), (1000, 0.3)
    sharp = [sharp_coverage(*case, draws, last) for case in cases]
    intervals = interval_coverage(min(draws, 200), last, 0.02 if run.options.tiny else 1.0)
    run.finish(coverage=rows, sharp=sharp, intervals=intervals)


if __name__ == "__main__":
    main()
