"""How a function becomes a command: its flags, and how its errors and warnings are shown.

A group is a dataclass whose fields are options. A command takes a group as one parameter, and Typer
sees its fields.
"""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args

from typer import Exit, Option, Typer
from typer.models import OptionInfo

from dro_transformer._support import InputError, MissingExtraError
from dro_transformer.cli.console import note

# The library's arguments whose flags have other names.
_RENAMED = {"ball": "radius", "client": "scheduler", "parity_check": "code", "rng": "seed"}


def panel(title: str) -> Callable[..., Any]:
    """Return a maker of options that --help lists under `title`."""
    return lambda text, *flags, **options: Option(
        *flags, help=text, rich_help_panel=title, **options
    )


def add_command(app: Typer, command: Callable[..., None], common: str) -> None:
    """Add a command. Its --help opens with the options named in `common`."""
    own, first = inspect.signature(command).parameters, common.split()
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = {n: p for name in own for n, p in members.get(name, {name: own[name]}).items()}

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        with _reporting(flat):
            for name, group in groups.items():
                values[name] = group(**{field: values.pop(field) for field in members[name]})
            command(**values)

    listed = [_listed(flat[name], name in first) for name in dict.fromkeys([*first, *flat])]
    gather.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
    app.command()(gather)


def _listed(parameter: inspect.Parameter, common: bool) -> inspect.Parameter:
    """Put a common option in the first panel of --help, and every other in a later one."""
    kind, info = get_args(parameter.annotation) or (None, None)
    if isinstance(info := copy.copy(info), OptionInfo):
        info.rich_help_panel = None if common else info.rich_help_panel or "More"
        parameter = parameter.replace(annotation=Annotated[kind, info])
    return parameter.replace(kind=parameter.KEYWORD_ONLY)


@contextmanager
def _reporting(parameters: Collection[str]) -> Iterator[None]:
    """Print each warning once, and end on bad input with one message and status 2."""
    shown: set[str] = set()

    def show_once(message: Warning | str, *_: object) -> None:
        text = str(message)
        if text.startswith("Glyph "):  # Matplotlib warns of each character in turn
            text = "The figures' font lacks some characters of your labels, and shows boxes."
        if text not in shown:
            shown.add(text)
            note(f"warning: {with_flags(text, parameters)}")

    with warnings.catch_warnings():
        warnings.showwarning = show_once  # type: ignore[assignment]
        try:
            yield
        except (InputError, MissingExtraError) as error:
            note(f"error: {with_flags(str(error), parameters)}")
            raise Exit(2) from None


def with_flags(message: str, parameters: Collection[str]) -> str:
    """Follow a message with the flags of the `parameters` that it has as ``a=`` or ``a_b``."""
    named = [
        word.partition("=")[0].strip("(),.") for word in message.split() if {"=", "_"} & {*word}
    ]
    own = dict.fromkeys(n if n in parameters else _RENAMED.get(n, n) for n in named)
    flags = [f"--{name.replace('_', '-')}" for name in own if name in parameters]
    return f"{message} (See {', '.join(flags)}.)" if flags else message
