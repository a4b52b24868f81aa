"""Arguments that several commands share."""

import json
from typing import Annotated, Any

from typer import Argument, Option

import batchwright
from batchwright._engine.core.errors import ArgumentError, brief

StoreArgument = Annotated[str, Argument(metavar="STORE", help="The folder or URL of a store, or a Megatron pair.")]
StorageOptions = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For fsspec; repeatable.")]
_STORAGE_FLAG = "--storage-options"


def open_store(path: str, storage_options: list[str] | None) -> batchwright.Store:
    return batchwright.open(path, storage_options=parse_storage_options(storage_options))


def parse_storage_options(given: list[str] | None) -> dict[str, Any]:
    try:
        return parse_pairs(_STORAGE_FLAG, given)
    except ArgumentError:
        # The entry may be a key or a password, and messages end up in logs.
        raise ArgumentError(f"A value of {_STORAGE_FLAG} has no name; write it as name=value.") from None


def parse_pairs(flag: str, given: list[str] | None, *, json_values: bool = True) -> dict[str, Any]:
    """Each entry is `name=value` or a JSON object. Text values may be listed as `a=b,c=d`."""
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
            pairs[name.strip()] = _json_or_text(value) if json_values else value
    return pairs


def parse_names(given: list[str] | None) -> list[str] | None:
    """One entry is `a,b` or a JSON list. Of several entries each is one name, which may then hold a comma."""
    if not given or len(given) > 1:
        return given or None
    parsed = _json_or_text(given[0])
    return parsed if isinstance(parsed, list) else [name.strip() for name in given[0].split(",")]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
