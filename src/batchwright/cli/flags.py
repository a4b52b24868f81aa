"""Advice that names Python's arguments, spelled as the flags of the command line."""

import ast
import inspect
import re
import shlex
from typing import Any

import batchwright

_TEXT = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_TEXT}|\{{(?:{_TEXT}|[^{{}}'\"])*\}}|\[(?:{_TEXT}|[^\[\]'\"])*\]|True|\d+"
# What a message quotes is the user's own, and is passed over.
_QUOTED_OR_ARGUMENT = re.compile(rf"(?<!\w)(?:{_TEXT})|(?<![\w-])(?P<name>[a-z_]+)=(?P<value>{_VALUE})")
_NEXT_ARGUMENT = re.compile(r",(?= [a-z_]+=)")


def with_flags(message: str) -> str:
    """`schema='chat', columns={'messages': 'turns'}` becomes `--schema chat --columns messages=turns`."""
    known = inspect.signature(batchwright.prepare).parameters
    spelled, done = "", 0
    for found in _QUOTED_OR_ARGUMENT.finditer(message):
        if found["name"] in known and (flag := _as_flag(found["name"], found["value"])):
            spelled += message[done : found.start()] + flag
            done = found.end() + bool(_NEXT_ARGUMENT.match(message, found.end()))
    return spelled + message[done:]


def _as_flag(name: str, literal: str) -> str | None:
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):
        return None
    flag = "--" + name.replace("_", "-")
    return flag if value is True else " ".join(f"{flag} {shlex.quote(entry)}" for entry in _entries(value))


def _entries(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={'' if own is None else '...' if own is ... else own}" for key, own in value.items()]
    return [str(own) for own in value] if isinstance(value, list) else [str(value)]
