"""Small tools for values in JSON's types."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from batchwright._engine.core.errors import brief
from batchwright._engine.text.chat.template import ChatError
from batchwright._engine.text.python_text import parse_python


def parse_structure(text: str, subject: str) -> Any:
    """`text` is JSON, or a list or dict as Python prints it."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ChatError(f"{subject} is nested too deeply") from None
    except ValueError as error:
        reason = f"{subject} is {brief(text)}, which is not JSON ({error})"
    try:
        if text.lstrip().startswith(("[", "{")):
            return parse_python(text)
    except ValueError:
        pass
    raise ChatError(reason)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def plain(value: Any) -> Any:
    """`value` in JSON's types. A template must not be handed objects, whose methods it could call."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ChatError(f"holds the bytes {brief(value)}, which are not UTF-8") from None
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    return str.__str__(value) if isinstance(value, str) else str(value)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def present(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy without the nulls, which count as absent."""
    return {key: value for key, value in fields.items() if value is not None}


def take(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    """Remove and return the first of `keys` that is filled, or else the first that is there."""
    found = [key for key in keys if key in fields]
    return fields.pop(next((key for key in found if not is_empty(fields[key])), found[0])) if found else None


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def strings_in(value: Any) -> Iterator[str]:
    """Keys too."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if isinstance(item, str):
                yield item
            else:
                yield from strings_in(item)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
