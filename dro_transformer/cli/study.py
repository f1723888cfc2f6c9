"""From the options of `train` and `compare` to a problem, its test data and its balls."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

from dro_transformer._support import InputError, generator
from dro_transformer.cli import options as shared
from dro_transformer.cli.options import BallOptions, ModelOptions, TableOptions, data_option
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, split, without_latest
from dro_transformer.robust import WassersteinBall
from dro_transformer.studies import FITTED_TASKS, RADII, Task, make_task


def _file(text: str) -> object:
    return data_option(text, metavar="FILE")


@dataclass(frozen=True)
class DataOptions:
    """Where the samples come from."""

    task: shared.TaskName = None
    data: shared.DataFile = None
    samples: Annotated[int | None, data_option("A task's number of training samples.")] = None
    test: Annotated[Path | None, _file("Test data from the training law.")] = None
    shifted: Annotated[Path | None, _file("Test data from a shifted law.")] = None
    validation: Annotated[Path | None, _file("The data on which --radius auto chooses.")] = None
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

    No `radii` stands for the task's own. If the weights will be `refined`, the data also chooses
    the defaults of the model.
    """

    source: DataOptions
    table: TableOptions
    model: ModelOptions
    adversary: BallOptions
    radii: list[float]
    auto: bool
    refined: bool = False

    def __post_init__(self) -> None:
        source = self.source
        shared.require_one_source(source.task, source.data)
        if source.task is not None and source.holdout is not None:
            raise InputError("A task has its own test data. Leave out --holdout.")
        given = [name for name, value in vars(self.table).items() if value is not None]
        if given and not (source.data or source.test or source.shifted or source.validation):
            option = given[0].replace("_", "-")
            raise InputError(f"--{option} is for a table. Give one with --data, or leave it out.")
        if source.data is not None and source.samples is not None:
            raise InputError("--samples is for a task. Leave it out, or shorten the file.")
        if source.holdout is not None and source.test is not None:
            raise InputError("--holdout and --test both give the test data. Leave out one.")
        if source.validation is not None and not self.auto:
            raise InputError("--validation chooses a radius. Add --radius auto.")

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
    def has_actions(self) -> bool:
        """Whether the actions are the ones wanted, rather than a start for proposals."""
        return self.source.task not in (None, *FITTED_TASKS) or self.model.lattice is not None

    def task(self, seed: int) -> Task:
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
        return self.table.read(path, problem.model([0] * problem.layers))

    @cached_property
    def _whole(self) -> Dataset:
        assert self.source.data is not None
        return self.table.read(self.source.data)

    def _built_in(self, name: str, seed: int) -> Task:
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
        balls = self._balls(task.balls[0])
        return replace(task, problem=model.for_task(task.problem), balls=tuple(balls))

    def _from_file(self, seed: int) -> Task:
        train, test = self._whole, None
        if self.source.holdout is not None:
            if train.windows:
                # Later repeats of a series end earlier, so that each is tested on another period.
                train = without_latest(train, _dropped(seed - self.source.seed))
            train, test = split(train, self.source.holdout, generator(seed).spawn(1)[0])
        balls = self._balls(WassersteinBall(0.0))
        problem = self.model.for_data(train, seed, self.refined)
        return Task(name=self.name, problem=problem, test=test, shifted=None, balls=tuple(balls))

    def _balls(self, default: WassersteinBall) -> list[WassersteinBall]:
        file = self.adversary.scenario_file
        ball = self.adversary.ball(default, None if file is None else self.table.read(file))
        return [replace(ball, radius=radius) for radius in self.radii or RADII]


def _dropped(repeat: int) -> float:
    """Return the share of a series that a repeat leaves off its end: 0, 1/4, 1/8, 3/8, ..."""
    return sum(int(bit) / 2 ** (place + 2) for place, bit in enumerate(f"{repeat:b}"[::-1]))
