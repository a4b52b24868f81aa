"""Looking inside cells."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from batchwright._engine.text.python_text import parse_python

_DEEPEST = 32


def parse_cell(text: str) -> Any:
    """The list or object that a table's cell spells, in JSON or as Python prints it; or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return parse_python(text)
    except ValueError:
        return text


def repeats(cell: Any, others: Iterable[Any]) -> bool:
    """Whether `others` hold all the text of `cell`. Many files repeat a prompt or a reply in a column of its own."""
    whole = "\n".join(text for other in others for text in _texts(other))
    own = [text.strip() for text in _texts(cell)] if isinstance(cell, str | Mapping | list | tuple) else [str(cell)]
    return all(text in whole for text in own) and (bool(own) or not _has_numbers(cell))


def _texts(value: Any, depth: int = _DEEPEST) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, depth - 1)


def _has_numbers(cell: Any) -> bool:
    return any(isinstance(item, int | float) for item in (cell.values() if isinstance(cell, Mapping) else cell))
