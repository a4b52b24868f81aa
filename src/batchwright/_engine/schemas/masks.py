"""`masks`: from a cell of character spans or substrings to a mask of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from batchwright._engine.core.account import is_filled
from batchwright._engine.core.contents import FIRST_LENGTH, LABEL, TOKEN_TYPES
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged, ranges
from batchwright._engine.readers.model import column_key
from batchwright._engine.schemas.base import Detected, optional_field
from batchwright._engine.schemas.cells import parse_cell
from batchwright._engine.store.columns import check_column_name
from batchwright._engine.text.encoder import Encoder
from batchwright._engine.text.offsets import CharacterSpan

# The spans of one text, by the name of their mask.
Spans = dict[str, list[CharacterSpan]]


def check_masks(detected: Detected) -> None:
    masks = detected.options.masks
    if masks and detected.name in ("tokens", "texts"):
        raise ArgumentError(
            f"masks is {brief(masks)}, but the {detected.name} schema has no one text for spans to count in. "
            "Leave it out, or use another schema."
        )
    for name, column in masks.items():
        check_column_name(name)
        if name in (LABEL, TOKEN_TYPES, FIRST_LENGTH):
            raise ArgumentError(f"A mask is named {name!r}, which batches use already; give it another name.")
        if not any(_has_key(record, column_key(column)) for record in detected.records):
            raise InputError(
                f"The first records have no column {column!r} for the mask {name!r}, and no message with that key. "
                f"The columns are {brief(list(detected.records[0]), 400)}; name one of them in masks."
            )


def _has_key(value: Any, key: str, depth: int = 4) -> bool:
    value = parse_cell(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if isinstance(value, Mapping) and key in map(column_key, value):
        return True
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(_has_key(item, key, depth - 1) for item in inner)


def spans_of(record: dict[Any, Any], masks: Mapping[str, str], text: str) -> Spans:
    """`masks` gives each mask's column. Raises a ValueError to reject the record."""
    return {
        name: read_spans(optional_field(record, column), text, f"column {column!r}") for name, column in masks.items()
    }


def read_spans(cell: Any, text: str, what: str) -> list[CharacterSpan]:
    """A cell holds `[start, stop]` pairs, objects with a start and an end, or substrings for all their occurrences.

    `what` names the cell. Raises a ValueError to reject the record.
    """
    try:
        return [span for item in _items(cell, text) for span in _spans(item, text)]
    except ValueError as error:
        raise ValueError(f"{what} {error}") from None


def token_masks(
    encoder: Encoder, texts: Sequence[str], spans: Sequence[Spans], ids: Ragged, opening: int
) -> dict[str, Ragged]:
    """Each mask, aligned with `ids`, in which a text's own ids follow `opening` others."""
    masks = {}
    for name in spans[0] if spans else ():
        own = _text_mask(encoder, texts, [of_text[name] for of_text in spans])
        values = np.zeros(len(ids.values), bool)
        values[ranges(ids.offsets[:-1] + opening, own.lengths)] = own.values
        masks[name] = Ragged(values, ids.offsets)
    return masks


def _text_mask(encoder: Encoder, texts: Sequence[str], spans: Sequence[Sequence[CharacterSpan]]) -> Ragged:
    # What there is to count was counted along with the ids.
    masked = encoder.with_spans(texts, spans, Ledger(), literal=np.zeros(0, np.int64))
    if encoder.special_tokens == "text" and len(spelling := encoder.with_control_tokens(masked.ids)):
        masked = encoder.with_spans(texts, spans, Ledger(), literal=spelling)
    return masked.mask


def _items(cell: Any, text: str) -> Sequence[Any]:
    if not is_filled(cell):
        return []
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell not in text:
        cell = parse_cell(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    is_list = isinstance(cell, list | tuple) and not (cell and isinstance(cell[0], Integral))
    return cell if is_list else [cell]


def _spans(item: Any, text: str) -> Iterator[CharacterSpan]:
    if isinstance(item, str):
        start = text.find(item) if item else -1
        if start < 0:
            raise ValueError(f"holds {brief(item)}, which is not in {brief(text)}; give its exact text")
        while start >= 0:
            yield start, start + len(item)
            start = text.find(item, start + 1)
        return
    bounds = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, Mapping):
        bounds = [item.get("start"), item.get("end", item.get("stop"))]
    # Annotation tools put a span's class after its bounds.
    is_span = isinstance(bounds, list | tuple) and (
        len(bounds) == 2 or (len(bounds) == 3 and isinstance(bounds[2], str))
    )
    if not is_span or not all(isinstance(bound, Integral) and not isinstance(bound, bool) for bound in bounds[:2]):
        raise ValueError(f"holds {brief(item)}; give [start, stop] pairs of character offsets, or substrings")
    if not 0 <= bounds[0] <= bounds[1] <= len(text):
        raise ValueError(f"holds the span {brief(item)}, which does not lie within the text's {len(text)} characters")
    yield int(bounds[0]), int(bounds[1])
