"""The cases behind the files in ``files/``, written with the public names of the releases only.

Run with a release on the path, this script saves its files and what it answered.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import typer

import dro_transformer as dt
import dro_transformer.report

FILES = Path(__file__).with_name("files")
FOLDERS = {"0.1.0": FILES, "0.2.0": FILES / "0.2.0"}
BALL = dt.WassersteinBall(0.05)
# Types that the release's functions returned, and that it did not export.
RETURNED = [
    "Estimate",
    "Route",
    "LipschitzConstants",
    "PaperBound",
    "QuantizationError",
    "RadiusUnits",
]
RETURNED += ["Result", "Scores", "Interval", "Training"]


def samples(count, seed, size=1.0):
    x = np.random.default_rng(seed).uniform(-size, size, (count, 2, 1))
    return dt.Dataset(x, 0.6 * x[:, ::-1] + 0.2)


def windows(count, seed):
    series = 50 + 30 * np.sin(np.arange(count)) + np.random.default_rng(seed).normal(size=count)
    return dt.cut_windows(series, 3)


def sets():
    few = dt.ActionSet.sample(3, 1, rng=0)
    return [dt.ActionSet.product(few, few, few) + dt.ActionSet.lattice(2, 1), few[1:] + few]


def models(release):
    """Return each model's problem, ball and fresh data."""
    plain = dt.Problem(samples(20, 0), dt.ActionSet.sample(6, 1, rng=1))
    series = windows(30, 0)
    actions = dt.ActionSet.sample(4, 2, rng=2)
    scaled = dt.Problem(series, actions, scaling=dt.Scaling(0, 100), position=True)
    combined = dt.Problem(samples(8, 2), sets(), grid=dt.Grid(levels=7), activation="tanh")
    cases = {
        "plain": (plain, None, samples(30, 9)),
        "scaled": (scaled, None, windows(40, 9)),
        "sets": (combined, BALL, samples(30, 9)),
    }
    if release != "0.1.0":
        options = {"width": 2, "causal": True, "residual": True, "scored_tokens": [False, True]}
        named, fresh = (
            dt.Dataset(data.x, data.y, input_names=["u"], target_names=["level"])
            for data in (samples(10, 3), samples(30, 9))
        )
        heads = dt.ActionSet.sample(5, 2, rng=5, heads=2, scale=0.5)
        cases["options"] = dt.Problem(named, heads, **options), None, fresh
    return cases


def searches(release):
    """Return each checkpoint's problem and ball."""
    robust = dt.Problem(samples(12, 3), dt.ActionSet.sample(30, 1, rng=4), grid=dt.Grid(levels=9))
    cases = {
        "empirical": (dt.make_task("attention", layers=4, actions=40).problem, None),
        "robust": (robust, dt.WassersteinBall(0.2)),
    }
    if release != "0.1.0":
        cases["lattice"] = dt.Problem(samples(12, 3), dt.ActionSet.lattice(3, 1)), None
    return cases


def estimators(release):
    make = dt.DPTransformerRegressor
    cases = {
        "empirical": make(1, effort=0, position=True),
        "robust": make(1, 0.05, effort=0.02, levels=5),
        "unfitted": make(effort=0, actions=sets(), scaling=dt.Scaling(-1, 1), levels=7),
    }
    if release != "0.1.0":
        actions = dt.ActionSet.sample(9, 2, rng=0, heads=2)
        cases["empirical"] = make(1, effort=0, actions=actions, position=True, causal=True)
    return cases


def decode(decoder):
    return np.ravel(decoder.logits([[1.2, -0.3, 0.8, 0.1, 1.9, -1.1, 0.6]])).tolist()


def train_decoder(path, **options):
    checks = [[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]]
    architecture = dt.ecct.Architecture(kind="practical", layers=1, width=4, heads=2, expansion=1)
    recipe = dt.ecct.Recipe(steps=6, samples=64, batch_size=8)
    return dt.ecct.train(checks, architecture, recipe, checkpoint=path, **options)


def answers(model, fresh, **assumed):
    """Return what a user can ask of a model."""
    provenance = model.provenance
    return {
        "predictions": model.predict(fresh.x[:4]).ravel().tolist(),
        "base": model.predict(fresh.x[:4], quantized=False).ravel().tolist(),
        "risk": dt.risk(model, fresh),
        "risk_bound": dt.certify(model, holdout=fresh, **assumed).risk_bound,
        "policy": list(provenance.policy),
        "sizes": [len(actions) for actions in provenance.action_sets],
        "last_actions": [float(actions.V[-1].sum()) for actions in provenance.action_sets],
        "origins": f"{provenance.actions} {provenance.scaling} {provenance.radius}",
        "samples": provenance.samples,
        "training": provenance.training.status,
    }


def parameters(function):
    """Return each parameter as ``name``, ``*name`` if keyword-only, and with ``=default``."""
    marks = {"KEYWORD_ONLY": "*", "VAR_KEYWORD": "**", "VAR_POSITIONAL": "..."}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_") and p.name != "self"
    ]


def flags(command, path=""):
    """Return each command's flags, and its arguments in order, with their defaults."""
    found = {}
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            name = flag if flag.startswith("-") else f"<{sum('<' in key for key in found)}>"
            found[f"{path} {name}".strip()] = (
                "required" if parameter.required else parameter.default
            )
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return json.loads(json.dumps(found, default=str))


def members(cls):
    """Return a class's public members, with the parameters of its methods."""
    found = {}
    for owner in cls.__mro__:
        if owner.__module__.startswith("dro_transformer"):
            for name in (*vars(owner), *inspect.get_annotations(owner)):
                value = getattr(cls, name, None)
                if not name.startswith("_") and not name.endswith("_request"):  # scikit-learn's
                    method = inspect.isfunction(value) or inspect.ismethod(value)
                    found[name] = parameters(value) if method else None
    return found


def surface():
    """Return each public name and member, with its parameters if a program calls it."""
    found, classes = {}, {}
    for module in (dt, dt.ecct, dro_transformer.report):
        for name in module.__all__:
            value = getattr(module, name)
            name = f"{module.__name__}.{name}".removeprefix("dro_transformer.")
            if inspect.isclass(value):
                classes[name] = value
            opaque = name in classes and issubclass(value, BaseException | dict)
            found[name] = parameters(value) if callable(value) and not opaque else None
    for name, module in list(sys.modules.items()):
        if name.startswith("dro_transformer.") and "ecct" not in name:
            classes = {n: vars(module)[n] for n in RETURNED if n in vars(module)} | classes
    for name, cls in classes.items():
        found |= {f"{name}.{member}": listed for member, listed in members(cls).items()}
    return found


def with_keywords(found):
    """Replace each ``**options`` by the keywords that it accepted."""

    def keywords(name, without=()):
        return [p for p in found[name] if p[0] == "*" and p[1:].split("=")[0] not in without]

    settings = dataclasses.fields(sys.modules["dro_transformer.ecct._settings"].Settings)
    symbols = [f"*{name}" for name in [*(f.name for f in settings), "r", "parity_check", "ebn0"]]
    found["compare"][-1:] = keywords("solve")
    found["compare_repeats"][-1:] = keywords("compare", ("rng", "checkpoint", "client", "progress"))
    found["choose_radius"][-1:] = keywords("radius_path")
    found["Problem.replace"] = ["*" + p.lstrip("*").split("=")[0] for p in found["Problem"]]
    for listed in found.values():
        if listed and listed[-1] == "**settings":
            listed[-1:] = symbols
    return found


def stop_midway(path, problem, ball):
    for module in ("control._search", "search.exact"):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"dro_transformer.{module}")._REPORT_SECONDS = 0.0
    reports, whole = [], []

    def press(progress):
        reports.append(progress)
        if len(reports) == len(whole) // 2:
            raise KeyboardInterrupt

    solution = dt.solve(problem, ball, threads=1, progress=whole.append)
    path.unlink(missing_ok=True)
    with contextlib.suppress(dt.Interrupted):
        dt.solve(problem, ball, threads=1, checkpoint=path, progress=press)
    return {"policy": solution.policy, "value": solution.value}


def stop_decoder(path):
    def press(progress):
        if progress.fraction >= 0.5:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        train_decoder(path, progress=press)
    copy = shutil.copy(path, path.with_name("resumed.npz"))
    said = decode(halfway := dt.ecct.Decoder.load(path)), decode(train_decoder(copy, resume=True))
    path.with_suffix(".pickle").write_bytes(pickle.dumps(halfway))
    copy.unlink()
    return dict(zip(("logits", "resumed"), said, strict=True))


def save(path, record):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main(release):
    folder, first, said = FOLDERS[release], release == "0.1.0", {}
    folder.mkdir(exist_ok=True)
    app = importlib.import_module(f"dro_transformer.cli.{'_app' if first else 'app'}").app
    save(folder / "names.json", with_keywords(surface()) if first else surface())
    save(folder / "flags.json", flags(typer.main.get_command(app)))
    for name, (problem, ball, fresh) in models(release).items():
        solution = dt.solve(problem, ball)
        solution.model.save(folder / f"model_{name}.npz")
        said[f"model_{name}"] = answers(solution.model, fresh)
        if name == "options":
            (folder / "solution.pickle").write_bytes(pickle.dumps((solution, BALL)))
    for name, (problem, ball) in searches(release).items():
        said[f"checkpoint_{name}"] = stop_midway(folder / f"checkpoint_{name}.npz", problem, ball)
    data = samples(12, 5)
    for name, estimator in estimators(release).items():
        if name != "unfitted":
            estimator.fit(data.x, data.y)
        (folder / f"estimator_{name}.pickle").write_bytes(pickle.dumps(estimator))
        model = (estimator.fit(data.x, data.y) if name == "unfitted" else estimator).model_
        said[f"estimator_{name}"] = answers(model, samples(30, 9, 0.8))
    if not first:
        said["decoder"] = stop_decoder(folder / "decoder.npz")
    save(folder / "answers.json", said)


if __name__ == "__main__":
    main(dt.__version__)
