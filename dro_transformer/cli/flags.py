"""How a function's parameters become flags: in --help, and in the library's messages.

A group is a dataclass whose fields are options. A command takes a group as one parameter, and Typer
sees its fields.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args

from typer import Option, Typer
from typer.models import OptionInfo

# The library's arguments whose flags have other names.
_RENAMED = {"ball": "radius", "client": "scheduler", "parity_check": "code", "rng": "seed"}
# What is quoted is the user's text. An argument is a whole word: name=value, name= or two_words.
_ARGUMENT = re.compile(
    r"""(?<![^\s(\[])(?:'[^']*'|"[^"]*"|(?P<name>[a-z]\w*)"""
    r"""(?:(?P<is>=)(?P<value>'[^']*'|\[[^]]*]|[-+]?\w+(?:\.\d[-+\de]*)?)?)?(?=[.,;:)]*(?:\s|$)))"""
)

_running: set[str] = set()  # the parameters of the command that was called last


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
        _running.clear()
        _running.update(values)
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


def in_flags(message: str) -> str:
    """Write the Python arguments that a message names as the running command's flags."""

    def flag(match: re.Match[str]) -> str:
        word, value = match["name"], match["value"]
        name = word if word in _running else _RENAMED.get(word)
        if name not in _running or not (match["is"] or "_" in word):
            return match[0]
        shown = "" if value in (None, "True") else " " + value.strip("[]").replace(", ", ",")
        return f"--{name.replace('_', '-')}{shown}"

    return _ARGUMENT.sub(flag, message)
