"""The account of what no document took up.

Each filled column, and each key of a message, tool call or content part, is used, known to carry nothing, or entered
here. The summary names every entry, and one that looks like training content is also a warning.
"""

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from batchwright._engine.core.column_names import EXCLUDES, Kind, kind_of, stem
from batchwright._engine.core.ledger import Ledger, Place
from batchwright._engine.core.notices import Notice

# In place of a filled cell that was not worth reading, or sending to a worker.
UNREAD = ...

COLUMN_NOTICES: dict[Kind | None, Notice] = {
    "text": Notice.UNUSED_TEXTS,
    "answer": Notice.UNUSED_TEXTS,
    "chat": Notice.UNUSED_CHAT_COLUMNS,
    "rejected": Notice.UNUSED_REJECTED,
    "label": Notice.UNUSED_LABELS,
    "mark": Notice.UNUSED_MARKS,
    "speaker": Notice.UNUSED_SPEAKERS,
    "border": Notice.UNUSED_BORDERS,
    "media": Notice.UNUSED_MEDIA,
}
_PROSE_WORDS, _UNSPACED_PROSE_CHARACTERS, _LOOKED_AT = 8, 24, 256
_MEDIA_BYTES = 256
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}


def note_key(ledger: Ledger, place: Place, name: str, value: Any) -> None:
    """Enter a key of a message, tool call or content part that was not used."""
    if is_filled(value) and (kind := kind_of(name) or kind_of_cells([value])) != "nothing":
        matters = kind in COLUMN_NOTICES and not (kind == "mark" and permits_training(name, value))
        ledger.ignore(place, name, Notice.UNUSED_KEYS if matters else None)


def note_unread_column(ledger: Ledger, name: str, filled: int) -> None:
    """Enter a column that a reader left on disk, with the number of its filled cells."""
    if filled and (kind := kind_of(name)) != "nothing":
        ledger.ignore("column", name, Notice.UNUSED_MEDIA if kind == "media" else None, filled)


def is_filled(cell: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    if isinstance(cell, float):
        return not math.isnan(cell)
    return cell is not None and (not isinstance(cell, Sized) or getattr(cell, "ndim", 1) == 0 or len(cell) > 0)


def as_truth(value: Any) -> bool | None:
    """A boolean, 0 or 1, also as a table spells them. None for anything else."""
    if isinstance(value, str):
        return _TRUTHS.get(value.strip().lower()) if len(value) < _LOOKED_AT else None
    value = value.item() if getattr(value, "shape", None) == () else value
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def permits_training(name: str, value: Any) -> bool:
    """Whether a mark only says what happens anyway."""
    return as_truth(value) is (stem(name) not in EXCLUDES)


def kind_of_cells(cells: Sequence[Any]) -> Kind | None:
    """What most of these filled cells look like, for a column whose name does not say."""
    if 2 * sum(map(_is_media, cells)) > len(cells):
        return "media"
    return "text" if 2 * sum(map(is_prose, cells)) > len(cells) else None


def is_prose(cell: Any, depth: int = 2) -> bool:
    """Whether it holds a sentence or more, and not just a name, a tag or an address."""
    if isinstance(cell, str):
        start = cell[:_LOOKED_AT]
        if len(start.split()) >= _PROSE_WORDS:
            return True
        return not start.isascii() and sum(letter >= "\u0e00" for letter in start) >= _UNSPACED_PROSE_CHARACTERS
    if depth and isinstance(cell, Mapping):
        return any(
            kind_of(str(key)) in ("text", "answer") or key == "value" for key in cell if is_prose(cell[key], depth - 1)
        )
    return depth > 0 and isinstance(cell, list | tuple) and any(is_prose(item, depth - 1) for item in cell[:4])


def _is_media(cell: Any) -> bool:
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, Mapping):
        return cell.keys() == {"bytes", "path"} or "sampling_rate" in cell
    if isinstance(cell, str):
        return cell.startswith(("data:image/", "data:audio/", "data:video/"))
    return (isinstance(cell, bytes) and len(cell) >= _MEDIA_BYTES) or type(cell).__module__.startswith("PIL.")
