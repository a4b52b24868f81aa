"""Texts in memory, tokenised and cut to a length."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.collate import kept_stretches
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS, TOKEN_TYPES, Frame
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.tokenizer.encoder import Encoder
from batchwright._engine.tokenizer.load import load_tokenizer
from batchwright._engine.tokenizer.reference import BackendMismatchError

# One column of texts, or two for pairs.
TextColumns = Sequence[Sequence[str]]
# `input_ids`, and `token_type_ids` if the tokenizer makes them.
Columns = dict[str, Ragged]

_ROWS_AT_ONCE = 4096


def fit(tokenizer: Any, texts: TextColumns, limit: int | None, *, literal: bool = False, fast: bool = False) -> Fitted:
    """Tokenise and cut to `limit`, as a transformers tokenizer does with `truncation=True`, but count what is cut.

    Its truncation is also a setting that each call overwrites, so threads would get each other's limits.
    Nothing is cut if `limit` has no room for the tokens that the tokenizer adds.

    With `literal`, the tokenizer is told to keep the spelling of a control token as text. `fast` allows the backends
    that `prepare` takes. They are slow to start, and no other thread may use the tokenizer meanwhile.
    """
    options = {"split_special_tokens": True} if literal else {}
    columns = _by_fast_backend(tokenizer, texts) if fast and not literal else None
    if columns is None:
        columns = _by_calling(tokenizer, texts, options)
    totals = columns[IDS].lengths
    if limit is None or totals.max(initial=0) <= limit:
        return Fitted(columns)
    long = np.flatnonzero(totals > limit)
    frame = _frame(tokenizer, [column[long[0]] for column in texts])
    if limit < frame.opening + frame.middle + frame.closing:
        return Fitted(columns)
    first_lengths = None
    if len(texts) == 2:
        first_texts = [texts[0][row] for row in long.tolist()]
        first_lengths = _by_calling(tokenizer, [first_texts], options | {"add_special_tokens": False})[IDS].lengths
    side, is_in_python = tokenizer.truncation_side, not hasattr(tokenizer, "backend_tokenizer")
    starts, lengths = kept_stretches(frame, totals[long], first_lengths, limit, side, odd_to_first=is_in_python)
    kept = {name: _keep(rows, long, starts, lengths) for name, rows in columns.items()}
    return Fitted(kept, len(long), int((totals[long] - limit).sum()))


@dataclass(frozen=True, slots=True)
class Fitted:
    """The columns that are left, after `cut_rows` rows lost `cut_tokens` tokens between them."""

    columns: Columns
    cut_rows: int = 0
    cut_tokens: int = 0


def _by_calling(tokenizer: Any, texts: TextColumns, options: dict[str, bool]) -> Columns:
    lists: dict[str, list[list[int]]] = {IDS: []}
    for chunk in _in_chunks(texts):
        encoded = tokenizer(*chunk, return_attention_mask=False, verbose=False, **options)
        for name in (IDS, TOKEN_TYPES):
            if name in encoded:
                lists.setdefault(name, []).extend(encoded[name])
    return {name: Ragged.from_lists(rows, np.int32) for name, rows in lists.items()}


def _by_fast_backend(tokenizer: Any, texts: TextColumns) -> Columns | None:
    """Tokenise as `prepare` does. None for a tokenizer with dropout, or that does more than its pipeline says."""
    with suppress(ArgumentError, BackendMismatchError):
        spec = load_tokenizer(tokenizer)
        framing = spec.framings.get("pair" if len(texts) == 2 else "text")
        if framing is None or not spec.pipeline_is_enough or tokenizer.split_special_tokens:
            return None
        encoder, bodies = Encoder(spec, "parse"), []
        for column in texts:
            ids = Ragged.joined([encoder.bodies(chunk, Counters()) for (chunk,) in _in_chunks([column])])
            bodies.append(Ragged(ids.values.astype(np.int32), ids.offsets))
        types = {} if framing.text_types is None else {TOKEN_TYPES: framing.token_types(bodies)}
        return {IDS: framing.ids(bodies), **types}
    return None


def _in_chunks(texts: TextColumns) -> list[list[Sequence[str]]]:
    starts = range(0, len(texts[0]), _ROWS_AT_ONCE)
    return [[column[start : start + _ROWS_AT_ONCE] for column in texts] for start in starts]


def _frame(tokenizer: Any, row: Sequence[str]) -> Frame:
    """Count the special tokens around a row. The probe has its letters, since a tokenizer may lack the "a"."""
    probe = "a " + " ".join(text[:16] for text in row)
    is_added = tokenizer(*[[probe]] * len(row), return_special_tokens_mask=True)["special_tokens_mask"][0]
    opening, closing = is_added.index(0), is_added[::-1].index(0)
    return Frame(opening, closing, sum(is_added) - opening - closing)


def _keep(rows: Ragged, long: Array, starts: Array, lengths: Array) -> Ragged:
    places = ranges((rows.offsets[long, None] + starts).ravel(), lengths.ravel())
    kept = Ragged(rows.values[places], offsets_of(lengths.sum(axis=1)))
    return kept if len(long) == len(rows) else rows.replace(long, kept)
