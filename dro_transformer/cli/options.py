"""The groups of options that several commands share."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from dro_transformer._support import (
    LEAST_MEMORY,
    Budget,
    Floats,
    InputError,
    LimitError,
    ProgressCallback,
    format_bytes,
    format_count,
    generator,
    whole_number,
)
from dro_transformer.cli.console import note, print_json, print_text, seconds_taken
from dro_transformer.cli.flags import panel
from dro_transformer.control import Problem
from dro_transformer.data import (
    Dataset,
    Scaling,
    arrangement_of,
    input_columns,
    name_key,
    names_or_numbers,
)
from dro_transformer.layers import ACTIVATIONS, MAX_ACTIONS, ActionSet, Grid
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import SUPPORTS, WassersteinBall, shift_sizes
from dro_transformer.search import estimate as estimate_search
from dro_transformer.studies import TASKS, stamp, unit_shift
from dro_transformer.tables import Inputs, Layout, Reading, Trained, read_source
from dro_transformer.training import default_problem, needs_mask

TASK_HELP = f"{', '.join(TASKS[:-1])} or {TASKS[-1]}."


data_option, _table = panel("Data"), panel("Tables")

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from train or compare.")]
TaskName = Annotated[str | None, data_option(TASK_HELP, metavar="NAME")]
DataFile = Annotated[Path | None, data_option("An .npz file or a table.", metavar="FILE")]
Seed = Annotated[int, data_option("Fixes everything random.")]


@dataclass(frozen=True)
class TableOptions:
    """How a table is read."""

    columns: Annotated[
        list[str] | None, _table("The input columns: a,b.", metavar="NAMES", show_default="x1,x2,…")
    ] = None
    targets: Annotated[
        list[str] | None,
        _table(
            "The target columns. In a series, the inputs.", metavar="NAMES", show_default="y1,…"
        ),
    ] = None
    known: Annotated[
        list[str] | None,
        _table("Inputs of a series whose future values are known.", metavar="NAMES"),
    ] = None
    sequence_column: Annotated[
        str | None,
        _table("Tells sequences, or series, apart.", metavar="NAME", show_default="sequence"),
    ] = None
    position_column: Annotated[
        str | None,
        _table("Orders the rows; '' for none.", metavar="NAME", show_default="position, or a date"),
    ] = None
    decimal: Annotated[
        str | None, _table("The decimal mark, if the file leaves it open.", metavar=".|,")
    ] = None
    window: Annotated[int | None, _table("Cut each series into windows of so many steps.")] = None
    horizon: Annotated[
        int | None, _table("Steps from a window to its target.", show_default="--window")
    ] = None
    stride: Annotated[
        int | None, _table("Steps from a window to the next.", show_default="small, or --window")
    ] = None
    missing: Annotated[
        list[str] | None,
        _table("Leave out samples with this code or an empty cell: -999, or ''.", metavar="CODES"),
    ] = None
    date_order: Annotated[
        str | None, _table("How dates run, if the file leaves it open.", metavar="dmy|mdy|ymd")
    ] = None
    sheet: Annotated[str | None, _table("A workbook's sheet.", metavar="NAME")] = None

    def read(self, path: Path, model: Transformer | None = None, *, dense: bool = False) -> Dataset:
        """Read a dataset. With a model, the options of its training file are the defaults.

        If `dense`, the windows of a series overlap by default, so that there are more of them.
        """
        data = self._read(path, model, targeted=True, dense=dense).data
        if model is not None:
            require_shape(data, path, model)
        return data

    def read_inputs(self, path: Path, model: Transformer) -> Inputs:
        """Read sequences in the file's order, ignoring any targets."""
        return self._read(path, model, targeted=False).inputs

    def _read(self, path: Path, model: Transformer | None, **how: bool) -> Reading:
        """Read a file, and tell the user how its columns were taken."""
        trained = Trained() if model is None else _training_layout(model)
        reading = read_source(path, Layout(**vars(self)), trained, **how)
        if reading.line:
            note(reading.line)
        return reading


def _training_layout(model: Transformer) -> Trained:
    """Return the columns and the windows of the file that a model was trained on."""
    window = setting_of(model).tokens if model.provenance.windows else None
    names = model.input_names or (), model.target_names or ()
    return Trained(*names, window, arrangement_of(model.provenance))


def require_shape(data: Dataset, source: object, model: Transformer) -> None:
    """Refuse data that the model does not take, naming where it came from."""
    setting = setting_of(model)
    wanted = setting.tokens, setting.input_dim, setting.target_dim
    if (found := (*data.x.shape[1:], data.y.shape[2])) != wanted:
        shape = "{} tokens with {} input and {} target coordinates".format
        raise InputError(
            f"{source} has {shape(*found)}, but the model takes {shape(*wanted)}. Give data shaped "
            "like the training data."
        )


def require_one_source(task: str | None, data: Path | None) -> None:
    """Refuse anything but exactly one of --task and --data."""
    if (task is None) == (data is None):
        raise InputError(f"Give either --data FILE or --task NAME. The tasks are {TASK_HELP}")


SAMPLED_ACTIONS = 100
_RANGES = ("low", "high", "target_low", "target_high")
_OF_EVERY_MODEL = (*_RANGES, "causal", "scored_tokens", "scored", "movable")
_LATTICE_BITS = 47  # about the most that one layer is proved for in minutes

_NAMED = ", ".join(SUPPORTS)

_model, _ball = panel("Model"), panel("Ball")


_bound = partial(_model, metavar="NUMBERS")


@dataclass(frozen=True)
class ModelOptions:
    """The class of models. What is left out comes from the task, or from the data."""

    layers: Annotated[int | None, _model("The depth.", show_default="2, or 1 with --lattice")] = (
        None
    )
    levels: Annotated[
        str | None,
        _model("Of the grid.", metavar="NUMBERS", show_default="21, or by the noise if refined"),
    ] = None
    actions: Annotated[
        int | None, _model("Sampled actions per layer.", show_default="100, or the task's")
    ] = None
    lattice: Annotated[
        int | None, _model("Search all weights of this many levels in ±1.", metavar="LEVELS")
    ] = None
    low: Annotated[str | None, _bound("The data's bounds in its units: one, or a,b,…")] = None
    high: Annotated[str | None, _bound("Without them, the training data's range.")] = None
    target_low: Annotated[str | None, _bound("If the targets' bounds differ.")] = None
    target_high: Annotated[str | None, _bound("If the targets' bounds differ.")] = None
    position: Annotated[
        bool | None,
        _model(
            "Let tokens see their position.",
            "--position/--no-position",
            show_default="where order matters",
        ),
    ] = None
    residual: Annotated[
        bool | None, _model("Add each layer's input to its output.", "--residual/--no-residual")
    ] = None
    causal: Annotated[
        bool | None, _model("Hide later tokens from earlier ones.", "--causal/--no-causal")
    ] = None
    heads: Annotated[int | None, _model("Of attention.", show_default="1")] = None
    width: Annotated[int | None, _model("A token's coordinates.", show_default="the data's")] = None
    hidden: Annotated[int | None, _model("Units a layer.", show_default="twice the width")] = None
    scored_tokens: Annotated[
        str | None,
        _model(
            "The positions in the loss: from 1, or last.", metavar="NUMBERS", show_default="all"
        ),
    ] = None
    scored: Annotated[
        str | None, _model("The targets in the loss.", metavar="NAMES", show_default="all")
    ] = None
    movable: Annotated[
        str | None, _model("The inputs an adversary moves.", metavar="NAMES", show_default="all")
    ] = None
    beta: Annotated[float | None, _model("The factor on scores.", show_default="0.5")] = None
    activation: Annotated[
        str | None, _model(" or ".join(ACTIVATIONS) + ".", show_default="relu")
    ] = None
    position_weight: Annotated[
        float | None, _model("λ; 0 compares sets.", show_default="tokens match by position")
    ] = None
    resolution: Annotated[int | None, _model("ℓ, of masses.", show_default="tokens")] = None

    def __post_init__(self) -> None:
        if self.lattice is not None:
            whole_number(self.lattice, "--lattice", least=2)
            if self.actions is not None:
                raise InputError("--lattice and --actions both give the actions. Leave out one.")

    @property
    def of_search(self) -> list[str]:
        """The options that were given and describe a class of policies to search."""
        return [name for name in given_options(self) if name not in _OF_EVERY_MODEL]

    def for_data(self, data: Dataset, seed: int, refined: bool, margin: float = 0.0) -> Problem:
        """Return the problem for a user's training data. A fitted range is widened by `margin`."""
        count = SAMPLED_ACTIONS if self.actions is None else self.actions
        sample = partial(
            ActionSet.sample, count, rng=generator(seed), hidden=self.hidden, heads=self._heads
        )
        actions = sample if self.lattice is None else partial(self._lattice, self.lattice)
        given = self._changes(data) | {"layers": self._depth, "width": self.width}
        if margin and "scaling" not in given:
            given["scaling"] = Scaling.fit(data, margin=margin)
        if self.scored_tokens is None and needs_mask(data):
            given.setdefault("causal", True)
        return default_problem(data, actions, self._levels, self.position, given, refined)

    def for_task(self, problem: Problem) -> Problem:
        """Return a task's problem with the options that were given."""
        if self.position not in (None, setting_of(problem).position):
            raise InputError("A task has its own coordinates. Leave out --position/--no-position.")
        if self.lattice is not None:
            actions = self._lattice(self.lattice, setting_of(problem).dim)
            problem = problem.replace(actions=actions, layers=self._depth)
        grid = problem.grid if self._levels is None else Grid(levels=self._levels)
        return problem.replace(grid=grid, **self._changes(problem.data))

    def _changes(self, data: Dataset) -> dict[str, Any]:
        """Return the arguments of `Problem` that the given options stand for."""
        changes = {
            "beta": self.beta,
            "activation": self.activation,
            "position_weight": self.position_weight,
            "resolution": self.resolution,
            "scored": _mask(self.scored, "--scored", data.target_names, "y", data.y),
            "movable": _mask(self.movable, "--movable", data.input_names, "x", data.x),
            "scaling": self._scaling(data),
            "residual": self.residual,
            "causal": self.causal,
            "scored_tokens": _positions(self.scored_tokens, data.x.shape[1]),
        }
        return {name: value for name, value in changes.items() if value is not None}

    def _scaling(self, data: Dataset) -> Scaling | None:
        """Return the range that --low, --high and their forms for the targets give, if any."""
        inputs = _bounds(self.low, self.high, "")
        targets = _bounds(self.target_low, self.target_high, "target-")
        if inputs is None and targets is None:
            return None
        if inputs is None:
            raise InputError("--target-low and --target-high need --low and --high. Give all four.")
        low, high = targets or inputs
        if targets is None and {len(low), len(high)} - {1, data.y.shape[2]}:
            raise InputError(
                f"--low and --high do not fit the {data.y.shape[2]} target coordinates. Give "
                "--target-low and --target-high as well."
            )
        columns, sources = input_columns(names_or_numbers(data.input_names, "x", data.x.shape[2]))
        ends = (end[sources] if len(end) == len(columns) else end for end in inputs)
        return Scaling(*ends, target_low=low, target_high=high)

    def _lattice(self, levels: int, dim: int) -> ActionSet:
        """Return a lattice with one key coordinate, and by default hidden units within reach."""
        fixed, each, digits = self._heads * dim * (dim + 2), 2 * dim + 1, math.log2(levels)
        if (fixed + each) * digits > math.log2(MAX_ACTIONS):
            raise LimitError(
                f"--lattice {levels} on {dim} coordinates has at least {levels}^{fixed + each} "
                f"actions, above the limit of {format_count(MAX_ACTIONS)}. Use fewer levels or "
                "columns."
            )
        hidden = min(max(int((_LATTICE_BITS / digits - fixed) / each), 1), 2 * dim)
        hidden = hidden if self.hidden is None else self.hidden
        return ActionSet.lattice(levels, dim, hidden=hidden, key_dim=1, heads=self._heads)

    @property
    def _heads(self) -> int:
        """The heads of attention, by default 1."""
        return 1 if self.heads is None else self.heads

    @property
    def _depth(self) -> int | None:
        """The layers that were given or, for a lattice, by default 1."""
        return 1 if self.layers is None and self.lattice is not None else self.layers

    @property
    def _levels(self) -> list[float] | None:
        """The numbers of --levels, if it was given."""
        return None if self.levels is None else _numbers(self.levels, "--levels").tolist()


@dataclass(frozen=True)
class BallOptions:
    """The adversary, but for its radius."""

    shift: Annotated[
        str | None,
        _ball(
            "How far inputs may be off, in their own units: 0.5, or valve=0.5,flow=2.",
            metavar="SIZES",
        ),
    ] = None
    label_weight: Annotated[
        float | None,
        _ball("κ, the cost of moving targets; inf fixes them.", show_default="inf on a file"),
    ] = None
    order: Annotated[
        int | None, _ball("Of the Wasserstein distance.", show_default="2 on a file")
    ] = None
    support: Annotated[
        str | None,
        _ball(f"{_NAMED}, or a data file of scenarios.", show_default="continuous on a file"),
    ] = None

    @property
    def scenario_file(self) -> Path | None:
        """The data file that --support names, if it names one."""
        if self.support is None or self.support in SUPPORTS:
            return None
        if not (file := Path(str(self.support))).exists():
            raise InputError(f"--support {self.support} is unknown. Give {_NAMED}, or a data file.")
        return file

    @property
    def of_search(self) -> list[str]:
        """The options that were given and ask for another ball than that of a shift."""
        usual = {"label_weight": math.inf, "order": 2, "support": "continuous"}
        return [name for name, value in usual.items() if getattr(self, name) not in (None, value)]

    def balls(
        self,
        usual: WassersteinBall,
        radii: Sequence[float],
        subject: Problem | Transformer,
        scenarios: Dataset | None = None,
    ) -> list[WassersteinBall]:
        """Return the ball of --shift, or else `usual` with the given options at each radius.

        A radius is in the units of the box of `subject`, also where `usual` is a shift.
        """
        if self.shift is not None:
            if radii or self.of_search:
                other = flag(self.of_search[0]) if self.of_search else "--radius"
                raise InputError(f"--shift and {other} both give the ball. Leave out one.")
            ball = WassersteinBall.from_shift(_parse_shift(self.shift))
            shift_sizes(ball, subject)  # checks its names before any work
            return [ball]
        if usual.shift is not None and not self.of_search:
            usual = unit_shift(subject)
        else:
            given: dict[str, Any] = {name: getattr(self, name) for name in given_options(self)}
            if scenarios is not None:
                given["support"] = scenarios
            usual = replace(usual, shift=None, **given)
        return [replace(usual, radius=radius) for radius in dict.fromkeys(radii)]


def given_options(group: object) -> list[str]:
    """Return the names of the options of a group that the user gave."""
    return [name for name, value in vars(group).items() if value is not None]


def flag(name: str) -> str:
    """Return the flag of an option, as ``--time-limit`` for ``time_limit``."""
    return f"--{name.replace('_', '-')}"


def _parse_shift(text: str) -> float | list[float] | dict[str, float]:
    """Read one size for all inputs, one for each, or pairs ``name=size``."""
    if "=" not in text:
        sizes: list[float] = _numbers(text, "--shift").tolist()
        return sizes[0] if len(sizes) == 1 else sizes
    pairs = [part.rpartition("=") for part in text.split(",")]
    given = {name.strip(): float(_numbers(size, "--shift")[0]) for name, _, size in pairs}
    if len(given) < len(pairs) or "" in given:
        raise InputError(f"--shift {text} is not allowed. Give name=size, once for each name.")
    return given


def radius_option(text: str, default: str) -> Any:
    """Return the option --radius, with a help text and the default to show."""
    return _ball(text, "--radius", metavar="RADIUS", show_default=default)


def parse_radii(texts: list[str] | None) -> tuple[list[float], bool]:
    """Return the numbers among the values of --radius, and whether "auto" is one of them."""
    others = [text for text in texts or () if text.lower() != "auto"]
    try:
        return [float(text) for text in others], len(others) < len(texts or ())
    except ValueError:
        raise InputError(
            f"--radius {' '.join(others)} is not allowed. Give a number such as 0.03, or auto, and "
            "repeat the option for more."
        ) from None


def _numbers(text: str, option: str) -> Floats:
    """Read the numbers, with commas between them, that were given for an option."""
    try:
        return np.array([float(part) for part in text.split(",")])
    except ValueError:
        raise InputError(
            f"{option} {text} is not allowed. Give one number, or one per coordinate with commas "
            "between them."
        ) from None


def _bounds(low: str | None, high: str | None, prefix: str) -> tuple[Floats, Floats] | None:
    """Read the two ends of a range, whose flags start with `prefix`."""
    if low is None and high is None:
        return None
    if low is None or high is None:
        raise InputError(f"--{prefix}low and --{prefix}high make a range. Give both or neither.")
    return _numbers(low, f"--{prefix}low"), _numbers(high, f"--{prefix}high")


def _positions(text: str | None, tokens: int) -> list[bool] | None:
    """Read --scored-tokens as a mask over the positions."""
    if text is None:
        return None
    names = [str(position) for position in range(1, tokens + 1)]
    chosen = {part.strip() for part in text.lower().replace("last", names[-1]).split(",")}
    if not chosen <= set(names):
        raise InputError(
            f"--scored-tokens {text} is not allowed. Give last, or positions from 1 to {tokens} "
            "with commas between them."
        )
    return [name in chosen for name in names]


def _mask(
    text: str | None, option: str, names: tuple[str, ...] | None, letter: str, values: Floats
) -> list[bool] | None:
    """Read a list of column names as a mask over the coordinates of `values`."""
    if text is None:
        return None
    names = names_or_numbers(names, letter, values.shape[2])
    chosen = {name_key(name) for name in text.split(",")} - {""}
    if not chosen <= set(map(name_key, names)):
        raise InputError(f"{option} {text} is not allowed. Choose from {', '.join(names)}.")
    columns, sources = input_columns(names)
    pairs = zip(names, sources, strict=True)
    return [name_key(name) in chosen or name_key(columns[c]) in chosen for name, c in pairs]


_search = panel("Search")

TimeLimit = Annotated[
    float | None,
    _search(
        "Seconds for the whole command; inf runs to the end.", show_default="a few minutes of work"
    ),
]
AssumeIndependent = Annotated[
    bool, Option("--assume-independent", help="Certify windows of a series as if independent.")
]
Threads = Annotated[int | None, _search("Threads.", show_default="one per core")]


@dataclass(frozen=True)
class SearchOptions:
    """The options of `solve`, and the effort of `refine`."""

    effort: Annotated[
        float | None,
        _search(
            "Work spent on proposing actions from the data; 0 keeps the sampled ones.",
            show_default="1; 0 on most tasks, or with --lattice or --checkpoint",
        ),
    ] = None
    time_limit: TimeLimit = None
    gap: Annotated[float, _search("Stop once the bounds are this close.")] = 0.0
    threads: Threads = None
    memory_limit: Annotated[str, _search("For states and caches.", metavar="SIZE")] = "1GiB"
    checkpoint: Annotated[
        Path | None, _search("Save to this file, and resume from it.", metavar="FILE")
    ] = None
    scheduler: Annotated[str | None, _search("Of a Dask cluster.", metavar="ADDRESS")] = None
    device: Annotated[str | None, _search("Search with torch, such as on cuda.")] = None
    dry_run: Annotated[bool, _search("Print the size and an estimated time.", "--dry-run")] = False

    @property
    def of_search(self) -> list[str]:
        """The options that were given and only an exact search over policies has."""
        names = [name for name in ("gap", "checkpoint", "device", "dry_run") if getattr(self, name)]
        return names + ["effort"] * (self.effort == 0)

    def budget(self, progress: ProgressCallback | None = None) -> Budget:
        """Return the command's budget with these options."""
        names = ("gap", "checkpoint", "device")
        return command_budget(
            self.time_limit,
            self.threads,
            progress,
            client=self.scheduler,
            memory_limit=_parse_size(self.memory_limit),
            **{name: getattr(self, name) for name in names},
        )

    def print_estimate(self, problem: Problem, description: str, json: bool) -> None:
        """Print the size of the search and its estimated time, for --dry-run."""
        estimate = estimate_search(problem, threads=self.threads)
        if json:
            print_json(stamp("estimate") | asdict(estimate))
            return
        print_text(description, *str(estimate).splitlines())
        print("That is one search at radius 0. A robust radius and --effort each take several.")


def command_budget(
    time_limit: float | None, threads: int | None, progress: ProgressCallback | None, **more: Any
) -> Budget:
    """Return a budget whose clock started with the command."""
    started = time.monotonic() - seconds_taken()
    return Budget(
        time_limit=time_limit, threads=threads, progress=progress, started=started, **more
    )


def _parse_size(text: str) -> int:
    """Read a number of bytes, such as 500MB or 2GiB."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower()):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
        if (size := int(float(number) * unit)) >= LEAST_MEMORY:
            return size
    raise InputError(
        f"--memory-limit {text} is not allowed. Give a size such as 500MB or 2GiB, of at least "
        f"{format_bytes(LEAST_MEMORY)}."
    )
