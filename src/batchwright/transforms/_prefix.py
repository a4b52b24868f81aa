"""Tokenising a prefix that is only context, and a text that is scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import pad_flat, real_mask
from batchwright._engine.collate.truncation import Truncated
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, counted
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.core.rows import Side
from batchwright.transforms._base import Data, Transform, get
from batchwright.transforms._tokenizing import as_texts, encode, prime


@dataclass(unsafe_hash=True)
class HFPrefixTokenize(Transform):
    """A prefix and a text to shifted `inputs` and `targets` with their segmentations; only the text has a loss.

    Lists of strings give a row each, with prefixes padded on the left and texts on the right.
    `max_length_prefix` defaults to half of `max_length`, and the text gets the rest, less one for EOS.
    """

    tokenizer: Any = field(repr=False)
    prefix_tokenizer: Any = field(repr=False)
    prefix_column_name: str = "prefix"
    text_column_name: str = "text"
    add_bos_token: bool = True
    add_eos_token: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    max_length: int | None = None
    max_length_prefix: int | None = None
    truncated: Truncated = field(default_factory=Truncated, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.eos_token_id = _first(self.eos_token_id, tokenizer.eos_token_id)
        self.bos_token_id = _first(self.bos_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        if self.add_bos_token and self.bos_token_id is None:
            raise ArgumentError("The tokenizer has no BOS or EOS token; give bos_token_id, or add_bos_token=False.")
        if self.add_eos_token and self.eos_token_id is None:
            raise ArgumentError("The tokenizer has no EOS token; give eos_token_id, or add_eos_token=False.")
        if self.max_length is not None:
            self.max_length_prefix = _first(self.max_length_prefix, check_integer("max_length", self.max_length) // 2)
        if self.max_length_prefix is not None:
            check_integer("max_length_prefix", self.max_length_prefix, 0)
        prime(tokenizer)
        prime(self.prefix_tokenizer)

    def map(self, features: Mapping[str, Any]) -> Data:
        columns = (self.prefix_column_name, self.text_column_name)
        prefixes, texts = (as_texts(column, get(features, column)) for column in columns)
        if len(prefixes) != len(texts):
            raise ArgumentError(
                f"{columns[0]!r} holds {counted(len(prefixes), 'string')} and {columns[1]!r} holds {len(texts):,}; "
                "give one prefix for each text."
            )
        head, tail = self._encode(prefixes, texts)
        pad_id = self.tokenizer.pad_token_id or 0
        (left, in_prefix), (right, in_text) = _padded(head, pad_id, "left"), _padded(tail, pad_id, "right")
        tokens, real = np.hstack([left, right]), np.hstack([in_prefix, in_text])
        scored = np.hstack([np.zeros_like(in_prefix), in_text])
        # A column counts where a real token predicts a real one, so a padded row is the row alone plus padding.
        paired = real[:, :-1] & real[:, 1:]
        return {
            "inputs": np.where(paired, tokens[:, :-1], np.int32(pad_id)),
            "targets": np.where(paired, tokens[:, 1:], np.int32(pad_id)),
            "inputs_segmentation": paired.astype(np.int64),
            "targets_segmentation": (paired & scored[:, 1:]).astype(np.int64),
        } | {key: value for key, value in features.items() if key not in columns}

    def _encode(self, prefixes: list[str], texts: list[str]) -> tuple[Ragged, Ragged]:
        """BOS and the prefix; the text and EOS."""
        prefix_limit = _first(self.max_length_prefix, self.prefix_tokenizer.model_max_length)
        text_limit = self.tokenizer.model_max_length
        if self.max_length is not None:
            room = self.max_length - (self.max_length_prefix or 0)
            if room < 1:
                raise ArgumentError(
                    f"max_length_prefix is {self.max_length_prefix}, which leaves no room for the text; "
                    f"use {self.max_length - 1} or less, or raise max_length."
                )
            text_limit = room - bool(self.add_eos_token)
        head = encode(self.prefix_tokenizer, prefixes, prefix_limit, self)
        tail = encode(self.tokenizer, texts, text_limit, self)
        if self.add_bos_token and self.bos_token_id is not None:
            head = head.prepend(self.bos_token_id)
        if self.add_eos_token and self.eos_token_id is not None:
            tail = tail.append(self.eos_token_id)
        return head, tail


def _first(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)


def _padded(rows: Ragged, fill: int, side: Side) -> tuple[Array, Array]:
    lengths = rows.lengths.tolist()
    width = max(lengths, default=0)
    return pad_flat(rows.values, lengths, width, fill, side), real_mask(lengths, width, side)
