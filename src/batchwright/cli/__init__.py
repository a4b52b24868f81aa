"""The `batchwright` command. It prints errors and warnings with their advice spelt as flags."""

import ast
import inspect
import json
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer.models import OptionInfo

import batchwright
from batchwright._engine.core.errors import printable
from batchwright.cli import commands, options

__all__ = ["main"]

_COMMANDS: tuple[Callable[..., None], ...] = (
    options.prepare,
    commands.plan,
    commands.explain,
    commands.stats,
    commands.show,
    commands.report,
    commands.verify,
    commands.split,
    commands.find,
    commands.overlap,
    commands.export,
    commands.copy,
)

_QUOTED = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)"""
_COLLECTION = rf"\{{(?:{_QUOTED}|[^{{}}'\"])*\}}|\[(?:{_QUOTED}|[^\[\]'\"])*\]"
_LITERAL = rf"{_QUOTED}|{_COLLECTION}|True|False|None|\d+(?:\.\d+)?"
# What is in quotation marks is the user's text, and a name within a path is none of ours.
_PIECE = re.compile(
    rf"{_QUOTED}|(?<=as in )(?P<example>{_COLLECTION})"
    rf"|(?<![\w/.\-])(?P<name>[a-z][a-z_]*)(?:=(?P<value>{_LITERAL})(?:,(?= [a-z_]+=))?|(?![\w/\-=(]|\.\w))"
)
# Many options are also plain words, such as "split". Those are taken for options only where they read as advice.
_BEFORE_ADVICE = re.compile(r"\b(?:use|give|set|leave out|with|without|in|even) \Z", re.I)
_AFTER_ADVICE = re.compile(r"[.,;:]|\Z| (?:to|for|as|and|or|replaces)\b")
_AFTER_SUBJECT = re.compile(r" (?:is|names|holds|gives) ")


def main() -> None:
    # Typer takes a while over each command that it is given.
    chosen = [command for command in _COMMANDS if sys.argv[1:2] == [command.__name__]]
    flags = flags_of(chosen[0]) if chosen else {}

    def tell(kind: str, message: object) -> None:
        print(f"{kind}: {printable(spelt_as_flags(str(message), flags))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *details, **more: tell("Warning", message)
        try:
            (_app_of(chosen) if chosen else _app)(prog_name="batchwright")
        except (batchwright.BatchwrightError, OSError) as error:
            tell("Error", error)
            sys.exit(1)


def _app_of(chosen: Iterable[Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in chosen:
        app.command()(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(batchwright.__version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Raw files in, model-ready batches out."""


def flags_of(command: Callable[..., Any]) -> dict[str, str]:
    """The flag of each of a command's options, by its name in Python."""
    flags = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if any(isinstance(note, OptionInfo) for note in getattr(parameter.annotation, "__metadata__", ())):
            flags[name] = options.flag_of(name)
    return flags


def spelt_as_flags(message: str, flags: dict[str, str]) -> str:
    """Respell a message's advice for the command line: `on_error='skip'` becomes `--on-error skip`."""
    latest: str | None = None

    def respelt(piece: re.Match[str]) -> str:
        nonlocal latest
        if piece["example"] and latest:
            return _with_value(latest, piece["example"]) or piece[0]
        flag = flags.get(piece["name"])
        if flag is None or not (piece["value"] or _is_option(piece)):
            return piece[0]
        latest = flag
        return (_with_value(flag, piece["value"]) or piece[0]) if piece["value"] else flag

    return _PIECE.sub(respelt, message)


def _is_option(word: re.Match[str]) -> bool:
    message = word.string
    if "_" in word[0] or (word.start() == 0 and _AFTER_SUBJECT.match(message, word.end())):
        return True
    return bool(_BEFORE_ADVICE.search(message, 0, word.start()) and _AFTER_ADVICE.match(message, word.end()))


def _with_value(flag: str, literal: str) -> str | None:
    """Spell a flag with a value. None for a value that was cut short, or that no flag can say."""
    try:
        value = ast.literal_eval(literal)
    except (SyntaxError, ValueError, TypeError):
        return None
    if value is None or isinstance(value, bool | set):
        return flag if value is True else None
    if isinstance(value, dict):
        entries = [f"{name}={'' if item is None else _as_text(item)}" for name, item in value.items()]
    else:
        entries = [",".join(map(_as_text, value)) if isinstance(value, list) else _as_text(value)]
    return " ".join(f"{flag}{'=' if entry.startswith('-') else ' '}{shlex.quote(entry)}" for entry in entries)


def _as_text(value: object) -> str:
    if value is ...:
        return "..."
    return value if isinstance(value, str) else json.dumps(value, default=str)


_app = _app_of(_COMMANDS)
