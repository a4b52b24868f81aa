"""Messages advise in Python's terms, as in `on_error='skip'`. On the command line they say `--on-error skip`."""

import ast
import inspect
import json
import re
import shlex
from collections.abc import Callable
from typing import Any

from typer.models import OptionInfo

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


def flags_of(command: Callable[..., Any]) -> dict[str, str]:
    """By the name of each of its options."""
    flags = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if any(isinstance(note, OptionInfo) for note in getattr(parameter.annotation, "__metadata__", ())):
            flags[name] = "--" + name.replace("_", "-")
    return flags


def spelt_as_flags(message: str, flags: dict[str, str]) -> str:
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
    """None for a value that was cut short, or that no flag can say."""
    try:
        value = ast.literal_eval(literal)
    except (SyntaxError, ValueError, TypeError):
        return None
    if value is None or isinstance(value, bool | set):
        return flag if value is True else None
    if isinstance(value, dict):
        entries = [f"{name}={'' if own is None else _as_text(own)}" for name, own in value.items()]
    else:
        entries = [",".join(map(_as_text, value)) if isinstance(value, list) else _as_text(value)]
    return " ".join(f"{flag}{'=' if entry.startswith('-') else ' '}{shlex.quote(entry)}" for entry in entries)


def _as_text(value: object) -> str:
    if value is ...:
        return "..."
    return value if isinstance(value, str) else json.dumps(value, default=str)
