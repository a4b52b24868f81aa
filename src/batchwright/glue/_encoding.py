"""From a split's texts to token ids, with the user's own tokenizer."""

import copy
import os
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import pad_flat, real_mask
from batchwright._engine.core.errors import ArgumentError, brief, counted, warn
from batchwright._engine.core.ragged import Array, Ragged

_CHUNK_ROWS = 4096


def own_tokenizer(tokenizer: Any) -> Any:
    """A tokenizer that nobody else holds, because a call leaves its truncation settings behind in it."""
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(os.fspath(tokenizer), trust_remote_code=False)
        except Exception as error:
            error.add_note(f"Cannot load the tokenizer {brief(str(tokenizer), 200)}; give a hub name or a folder.")
            raise
    if not callable(tokenizer):
        raise ArgumentError(f"tokenizer is {brief(tokenizer)}; give a transformers tokenizer, its name or its folder.")
    return copy.deepcopy(tokenizer)


def pad_id_of(tokenizer: Any) -> int | None:
    pad_id: int | None = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return pad_id


def read_column(dataset: Any, name: str) -> list[Any]:
    values: list[Any] = dataset.with_format(None).select_columns(name)[:][name]
    return values


def read_texts(dataset: Any, columns: list[str]) -> list[list[str]]:
    texts = [read_column(dataset, name) for name in columns]
    for name, values in zip(columns, texts, strict=True):
        for row, value in enumerate(values):
            if not isinstance(value, str):
                raise ArgumentError(f"Row {row} has {brief(value)} in the column {name!r}; give text.")
    return texts


def encode(tokenizer: Any, texts: list[list[str]], limit: int | None, *, literal: bool) -> dict[str, Ragged]:
    """`input_ids`, and `token_type_ids` if the tokenizer makes them, for one column of texts or for pairs.

    With `literal`, text that spells a control token stays text.
    """
    parts: dict[str, list[Array]] = {"input_ids": []}
    cut_rows = cut_tokens = 0
    options = {"return_attention_mask": False, "verbose": False} | ({"split_special_tokens": True} if literal else {})
    for start in range(0, len(texts[0]), _CHUNK_ROWS):
        chunk = [column[start : start + _CHUNK_ROWS] for column in texts]
        # Whole at first, so that what is cut can be counted. Few rows need the second call.
        whole = tokenizer(*chunk, **options)
        rows = {key: list(whole[key]) for key in ("input_ids", "token_type_ids") if key in whole}
        if long := [row for row, ids in enumerate(rows["input_ids"]) if limit is not None and len(ids) > limit]:
            longs = [[column[row] for row in long] for column in chunk]
            cut = tokenizer(*longs, truncation=True, max_length=limit, **options)
            for number, row in enumerate(long):
                lost = len(rows["input_ids"][row]) - len(cut["input_ids"][number])
                cut_rows, cut_tokens = cut_rows + (lost > 0), cut_tokens + lost
                for key, values in rows.items():
                    values[row] = cut[key][number]
        for key, values in rows.items():
            parts.setdefault(key, []).extend(np.array(ids, np.int32) for ids in values)
    if cut_rows:
        warn(f"Cut {cut_rows:,} of {len(texts[0]):,} rows to {limit} tokens, losing {counted(cut_tokens, 'token')}.")
    encoded = {key: Ragged.from_arrays(arrays, np.int32) for key, arrays in parts.items()}
    _check_control_tokens(tokenizer, encoded["input_ids"], len(texts) == 2, literal)
    return encoded


def _check_control_tokens(tokenizer: Any, ids: Ragged, is_pair: bool, literal: bool) -> None:
    ordinary = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
    control = list(set(tokenizer.all_special_ids) - ordinary)
    found = np.bincount(ids.owners(np.flatnonzero(np.isin(ids.values, control))), minlength=len(ids))
    rows = np.flatnonzero(found > tokenizer.num_special_tokens_to_add(pair=is_pair))
    if len(rows) and literal:
        raise ArgumentError(
            f"Row {rows[0]} spells a control token, and this tokenizer cannot keep it as text. "
            "Change the row, or give special_tokens='parse'."
        )
    if len(rows):
        warn(f"Text became a control token in {counted(len(rows), 'row')}, first in row {rows[0]}.")


def encode_padded(tokenizer: Any, texts: list[list[str]], length: int) -> dict[str, Array]:
    """What the tokenizer gives with `truncation=True, padding="max_length"`, as int64 arrays."""
    pad_id = pad_id_of(tokenizer)
    if pad_id is None:
        raise ArgumentError("The tokenizer has neither a pad token nor an end token; set its pad_token.")
    encoded = encode(tokenizer, texts, length, literal=False)
    lengths = encoded["input_ids"].lengths.tolist()
    width, side = max([length, *lengths]), tokenizer.padding_side
    if width > length:
        warn(f"Rows are {width} tokens wide, because the tokenizer cannot cut them to {length}; raise the length.")
    fills = {"input_ids": pad_id, "token_type_ids": tokenizer.pad_token_type_id}
    padded = {key: pad_flat(rows.values, lengths, width, fills[key], side, np.int64) for key, rows in encoded.items()}
    return padded | {"attention_mask": real_mask(lengths, width, side).astype(np.int64)}
