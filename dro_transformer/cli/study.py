"""From the options of `train` and `compare` to a problem, its test data and its balls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

from dro_transformer._support import InputError, generator
from dro_transformer.cli import options as shared
from dro_transformer.cli.options import (
    BallOptions,
    ModelOptions,
    SearchOptions,
    TableOptions,
    data_option,
    flag,
    given_options,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, split, without_latest
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import WassersteinBall
from dro_transformer.studies import FITTED_TASKS, RADII, Task, make_task, unit_shift
from dro_transformer.training import SHIFT_MARGIN, following_drift

HOLDOUT = 0.25  # of a file, where a command needs test data and none is given

_file = partial(data_option, metavar="FILE")


@dataclass(frozen=True)
class DataOptions:
    """Where the samples come from."""

    task: shared.TaskName = None
    data: shared.DataFile = None
    samples: Annotated[int | None, data_option("A task's number of training samples.")] = None
    test: Annotated[Path | None, _file("Test data from the training law.")] = None
    shifted: Annotated[Path | None, _file("Test data from a shifted law.")] = None
    validation: Annotated[
        Path | None, _file("The data on which a model or a radius is chosen.")
    ] = None
    holdout: Annotated[
        float | None,
        data_option(
            "The share of --data to test and certify on: random, or a series' end.",
            show_default="0.25 in compare without --test",
        ),
    ] = None
    seed: shared.Seed = 0


@dataclass(frozen=True)
class Study:
    """The options, which `task` turns into data and a problem for any seed.

    There are two ways to train. On a file, or with --shift, the model has a linear path and is
    trained against a shift of the raw data. On the other tasks, or with an option that only it
    has, the exact search runs in the papers' setting. No `radii` stands for the usual ones. If a
    model was `trained` on --data already, the file is read as it was then.
    """

    source: DataOptions
    table: TableOptions
    model: ModelOptions
    adversary: BallOptions
    search: SearchOptions
    radii: list[float]
    auto: bool = False
    trained: Transformer | None = None

    def __post_init__(self) -> None:
        source = self.source
        shared.require_one_source(source.task, source.data)
        if source.task is not None and source.holdout is not None:
            raise InputError("A task has its own test data. Leave out --holdout.")
        given = given_options(self.table)
        if given and not (source.data or source.test or source.shifted or source.validation):
            raise InputError(f"{flag(given[0])} is for a table. Give --data, or leave it out.")
        if source.data is not None and source.samples is not None:
            raise InputError("--samples is for a task. Leave it out, or shorten the file.")
        if source.holdout is not None and source.test is not None:
            raise InputError("--holdout and --test both give the test data. Leave out one.")
        if source.validation is not None and not (self.auto or self.under_shift):
            raise InputError("--validation chooses a radius. Add --radius auto.")
        if self.adversary.shift is not None and self._of_search:
            raise InputError(
                f"{flag(self._of_search[0])} is for the exact search, which takes no --shift. "
                "Leave it out, or give a --radius in place of the shift."
            )

    @property
    def name(self) -> str:
        return self.source.task or str(self.source.data)

    @property
    def files(self) -> list[Path | None]:
        """Every file that the study reads."""
        source = self.source
        read = source.data, source.test, source.shifted, source.validation
        return [*read, self.adversary.scenario_file]

    @property
    def under_shift(self) -> bool:
        """Whether the balls are shifts of the raw data."""
        usual = self.source.task in (None, "wiener") or self.adversary.shift is not None
        return usual and not self._of_search

    @property
    def effort(self) -> float:
        """That of --effort. By default 0 if the actions are the ones wanted, and else 1."""
        if self.search.effort is not None:
            return self.search.effort
        listed = self.source.task not in (None, *FITTED_TASKS) or self.model.lattice is not None
        return 0.0 if (listed or self.search.checkpoint) and not self.under_shift else 1.0

    @property
    def _of_search(self) -> list[str]:
        """The given options that ask for the exact search."""
        given = [*self.model.of_search, *self.adversary.of_search, *self.search.of_search]
        return given + ["radius"] * (math.inf in self.radii)  # only the box bounds such a ball

    def task(self, seed: int) -> Task:
        """Return the problem, the test sets and the balls of one seed."""
        source = self.source
        task = self._from_file(seed) if source.task is None else self._built_in(source.task, seed)
        test = self.read(source.test, task.problem) or task.test
        return replace(
            task, test=test, shifted=self.read(source.shifted, task.problem) or task.shifted
        )

    def read(self, path: Path | None, problem: Problem) -> Dataset | None:
        """Read a further file, if one is named, that must be shaped like the training data."""
        if path is None:
            return None
        return self.table.read(path, problem.model([0] * problem.layers), dense=self.under_shift)

    @cached_property
    def _whole(self) -> Dataset:
        """The samples of --data, read once for all seeds."""
        assert self.source.data is not None
        return self.table.read(self.source.data, self.trained, dense=self.under_shift)

    def _built_in(self, name: str, seed: int) -> Task:
        """Return a built-in task with the given options."""
        model = self.model
        task = make_task(
            name,
            seed,
            samples=self.source.samples,
            layers=model.layers,
            actions=model.actions,
            width=model.width,
            heads=model.heads,
            hidden=model.hidden,
        )
        problem = model.for_task(task.problem)
        return replace(task, problem=problem, balls=self._balls(task.balls, problem))

    def _from_file(self, seed: int) -> Task:
        """Split --data into training and test samples, and return its problem."""
        train, test = self._whole, None
        if self.source.holdout is not None:
            if train.windows:
                # Later repeats of a series end earlier, so that each is tested on another period.
                train = without_latest(train, _dropped(seed - self.source.seed))
            train, test = split(train, self.source.holdout, generator(seed).spawn(1)[0])
        if self.under_shift:
            problem = self.model.for_data(train, seed, refined=False, margin=SHIFT_MARGIN)
            usual = unit_shift(problem)
        else:
            problem, usual = self.model.for_data(train, seed, self.effort > 0), WassersteinBall(0.0)
            robust = self.radii != [0]
            if train.windows and self.effort and not robust and setting_of(problem).keeps_positions:
                problem = problem.replace(linear=True)  # it follows a trend out of the box
            if self.model.low is None:
                problem = following_drift(problem, robust)
        balls = self._balls([replace(usual, radius=radius) for radius in RADII], problem)
        return Task(name=self.name, problem=problem, test=test, balls=balls)

    def _balls(
        self, usual: Sequence[WassersteinBall], problem: Problem
    ) -> tuple[WassersteinBall, ...]:
        """Return the balls that the options ask for, with the `usual` ones as the defaults."""
        kind = usual[0] if self.under_shift else replace(usual[0], shift=None)
        radii = self.radii or [ball.radius for ball in usual if self.adversary.shift is None]
        file = self.adversary.scenario_file
        scenarios = None if file is None else self.table.read(file)
        return tuple(self.adversary.balls(kind, radii, problem, scenarios))


def _dropped(repeat: int) -> float:
    """Return the share of a series that a repeat leaves off its end: 0, 1/4, 1/8, 3/8, ..."""
    return sum(int(bit) / 2 ** (place + 2) for place, bit in enumerate(f"{repeat:b}"[::-1]))
