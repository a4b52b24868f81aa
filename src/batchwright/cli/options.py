"""Reading options as they are typed, and `batchwright prepare`, whose flags follow from `batchwright.prepare`."""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from typer import Argument, BadParameter, Option

import batchwright
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.prepare.job import types_in

_SIZE = re.compile(r"(?P<number>\d[\d_]*(\.\d+)?) ?((?P<prefix>[kmgt])(?P<binary>i)?)?b?", re.I | re.A)
_DOCSTRING_ENTRY = re.compile(r"^    (\w+): (.+(?:\n        .+)*)", re.MULTILINE)


def parse_storage_options(given: list[str] | None) -> dict[str, Any]:
    try:
        return parse_pairs("--storage-options", given)
    except ArgumentError:
        # The entry may be a key or a password, and messages end up in logs.
        raise ArgumentError("A value of --storage-options has no name; write it as name=value.") from None


def parse_pairs(flag: str, given: list[str] | None, *, json_values: bool = True) -> dict[str, Any]:
    """Make a dict of entries that are each `name=value` or a JSON object. Text values may be listed as `a=b,c=d`."""
    pairs: dict[str, Any] = {}
    for entry in given or ():
        if isinstance(parsed := _json_or_text(entry), dict):
            pairs |= parsed
            continue
        listed = not json_values and all("=" in item for item in entry.split(","))
        for item in entry.split(",") if listed else [entry]:
            name, equals, value = item.partition("=")
            if not equals or not name.strip():
                raise ArgumentError(f"{flag} is {brief(entry)}; write it as name=value.")
            pairs[name.strip()] = _json_or_text(value) if json_values or value.startswith("{") else value
    return pairs


def _parse_names(given: list[str] | None) -> list[str] | None:
    """One entry is `a,b` or a JSON list. Of several entries each is one name, which may then hold a comma."""
    if not given or len(given) > 1:
        return given or None
    parsed = _json_or_text(given[0])
    return parsed if isinstance(parsed, list) else [name.strip() for name in given[0].split(",") if given[0]]


def parse_size(given: str | int) -> int:
    """Bytes, from `4096`, `64MB` (powers of 1,000) or `64MiB` (powers of 1,024)."""
    if (size := _SIZE.fullmatch(str(given).strip())) is None:
        raise BadParameter(f"{brief(given)} is no size; give one such as 4096, 64MB or 2GiB.")
    power = " kmgt".index((size["prefix"] or " ").lower())
    return int(Decimal(size["number"]) * (1024 if size["binary"] else 1000) ** power)


def _parse_transform(given: str) -> Any:
    """Import `module:function` or `path/file.py:function`. Modules are also looked for in the working folder."""
    module, _, name = given.rpartition(":")
    if not module or not name:
        raise ArgumentError(f"--transform is {brief(given)}; write it as module:function, such as cleaning:clean.")
    folder = Path(module).absolute().parent if module.endswith(".py") else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return attrgetter(name)(importlib.import_module(Path(module).stem if module.endswith(".py") else module))
    except Exception as error:
        raise ArgumentError(
            f"--transform is {brief(given)}, which cannot be imported ({type(error).__name__}: {error}). "
            "Give a function of an installed module, or of a file in the working folder."
        ) from error


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _unescape(text: str) -> str:
    return text.replace(r"\t", "\t").replace(r"\n", "\n")


class _Syntax(NamedTuple):
    """How a value is typed: the `kind` that typer reads, how to `parse` that, and a `hint` for the help."""

    kind: Any = str
    parse: Callable[[Any], Any] = lambda given: given
    metavar: str | None = None
    hint: str = ""


# The arguments whose annotations do not say how they are typed.
_SYNTAX = {
    "tokenizer": _Syntax(str, lambda name: None if name == "none" else name, hint="Write None as 'none'."),
    "transform": _Syntax(str, _parse_transform, "MODULE:FUNCTION"),
    "delimiter": _Syntax(str, _unescape, hint=r"\t is a tab."),
    "separator": _Syntax(str, _unescape, hint=r"\n is a newline."),
    "storage_options": _Syntax(list[str], parse_storage_options, "NAME=VALUE", "Repeatable."),
}


def prepare(**arguments: Any) -> None:
    """Read and tokenise files into a store. The same command resumes a job that was cut short."""
    parsed = {name: _syntax(_PARAMETERS[name]).parse(value) for name, value in arguments.items() if value is not None}
    batchwright.prepare(**parsed)


def _syntax(parameter: inspect.Parameter) -> _Syntax:
    if parameter.name in _SYNTAX:
        return _SYNTAX[parameter.name]
    kind = types_in(parameter.annotation)[0]
    if get_origin(kind) is Sequence:
        return _Syntax(list[str], _parse_names, "A,B")
    if get_origin(kind) is Mapping:
        parse = partial(parse_pairs, flag_of(parameter.name), json_values=get_args(kind)[1] is Any)
        return _Syntax(list[str], parse, "NAME=VALUE", "Repeatable.")
    if parameter.name.endswith("_bytes"):
        return _Syntax(int, metavar="SIZE", hint="Such as 64MB.")
    return _Syntax(kind if kind in (bool, int, float) or get_origin(kind) is Literal else str)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
    """A parameter of `batchwright.prepare` as a flag, with its entry in the docstring as the help."""
    if parameter.name == "inputs":
        inputs = Argument(metavar="INPUT...", help="Files, globs, folders or URLs.")
        return parameter.replace(annotation=Annotated[list[str], inputs])
    syntax = _syntax(parameter)
    flags = [flag_of(parameter.name), "-o"] if parameter.name == "out" else [flag_of(parameter.name)]
    meaning = " ".join(f"{_HELP.get(parameter.name, '')} {syntax.hint}".replace("`", "").split())
    option = Option(
        *flags, metavar=syntax.metavar, help=meaning, parser=parse_size if syntax.metavar == "SIZE" else None
    )
    return parameter.replace(annotation=Annotated[syntax.kind, option])


_PARAMETERS = inspect.signature(batchwright.prepare).parameters
_HELP = dict(_DOCSTRING_ENTRY.findall(inspect.getdoc(batchwright.prepare) or ""))
prepare.__signature__ = inspect.Signature(list(map(_for_typer, _PARAMETERS.values())))  # type: ignore[attr-defined]
