"""From text to ids that end in EOD."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import pad_flat
from batchwright._engine.collate.truncation import Truncated, cut
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.text.fitting import fit
from batchwright.transforms._base import Data, Transform, check_fits, get

# Grain calls `map` from many threads. One lock for all, since a lock in a transform would not pickle.
_CREATING = threading.RLock()


def as_texts(column: str, value: Any) -> list[str]:
    texts = value.tolist() if isinstance(value, np.ndarray) else value
    texts = list(texts) if isinstance(texts, list | tuple) else [texts]
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentError(f"The column {column!r} holds {brief(text)}; give a string or a list of strings.")
    return texts


def encode(tokenizer: Any, texts: list[str], limit: int | None, owner: Any) -> Ragged:
    """Ids with the tokenizer's special tokens. What is cut is counted in `owner.truncated`."""
    fitted = fit(tokenizer, [texts], limit)
    ids = fitted.columns[IDS]
    if limit is None:
        return ids
    if ids.lengths.max(initial=0) > limit:
        added = tokenizer.num_special_tokens_to_add()
        raise ArgumentError(f"There is room for {limit} tokens, but the tokenizer adds {added}; raise max_length.")
    if fitted.cut_rows:
        owner.truncated.add(owner, fitted.cut_rows, fitted.cut_tokens, limit)
    return ids


def prime(tokenizer: Any) -> None:
    """A first call clears saved truncation and padding, which must not happen while another thread encodes."""
    tokenizer([""])


@dataclass(unsafe_hash=True)
class HFTokenize(Transform):
    """A column of text, or of lists of texts, to `{"input_ids": ids}`. EOD follows where `max_length` leaves room.

    The tokenizer is created on first use, once in each process. `eod_token_id` defaults to its EOS.
    """

    create_tokenizer_fn: Callable[[], Any]
    column_name: str = "text"
    max_length: int | None = None
    add_eod: bool = True
    eod_token_id: int | None = field(default=None, hash=False)
    tokenizer: Any = field(default=None, init=False, repr=False, compare=False)
    truncated: Truncated = field(default_factory=Truncated, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.create_tokenizer_fn) or hasattr(self.create_tokenizer_fn, "eos_token_id"):
            raise ArgumentError(
                f"create_tokenizer_fn is a {type(self.create_tokenizer_fn).__name__}; give a function that returns "
                "the tokenizer, such as functools.partial(AutoTokenizer.from_pretrained, name)."
            )
        if self.max_length is not None:
            check_integer("max_length", self.max_length)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tokenizer": None}

    def map(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.tokenizer is None:
            self._lazy_init()
        text = get(data, self.column_name)
        encoded = self._tokenize(text)
        if not self.add_eod:
            return encoded
        ids = encoded["input_ids"]
        for row in [ids] if isinstance(text, str) else ids:
            if self.max_length is None or len(row) < self.max_length:
                row.append(self.eod_token_id)
        return {"input_ids": ids}

    def _lazy_init(self) -> None:
        with _CREATING:
            if self.tokenizer is not None:
                return
            tokenizer = self.create_tokenizer_fn()
            eod = tokenizer.eos_token_id if self.eod_token_id is None else self.eod_token_id
            if self.add_eod and eod is None:
                raise ArgumentError("The tokenizer has no EOS token; give eod_token_id, or add_eod=False.")
            prime(tokenizer)
            self.eod_token_id = eod if self.add_eod else None
            self.tokenizer = tokenizer  # Last: other threads go ahead once they see it.

    def _tokenize(self, example: Any) -> Mapping[str, Any]:
        from transformers import BatchEncoding

        ids = encode(self.tokenizer, as_texts(self.column_name, example), self.max_length, self)
        rows = [ids[row].tolist() for row in range(len(ids))]
        return BatchEncoding({"input_ids": rows[0] if isinstance(example, str) else rows})


@dataclass(unsafe_hash=True)
class AddEODToken(Transform):
    """Append EOD to every value that is shorter than `max_length`, and cut those that are longer."""

    eod_token_id: int
    add_eod: bool = True
    max_length: int | None = None
    truncated: Truncated = field(default_factory=Truncated, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.max_length is not None:
            check_integer("max_length", self.max_length)

    def map(self, data: Data) -> Data:
        if not self.add_eod:
            return data
        check_integer("eod_token_id", self.eod_token_id, minimum=None)
        return {key: self._end(key, value) for key, value in data.items()}

    def _end(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            if value and np.ndim(value[0]):
                return [self._end(key, row) for row in value]
            value = list(value)
        elif getattr(value, "ndim", 0) == 0:
            raise TypeError(f"{key!r} is {brief(value)}, which cannot take an EOD; keep only sequences of ids.")
        elif value.ndim > 1:
            return np.array([self._end(key, row) for row in value], value.dtype)
        if self.max_length is None or len(value) < self.max_length:
            return [*value, self.eod_token_id] if isinstance(value, list) else self._append(np.asarray(value))
        if len(value) > self.max_length:
            self.truncated.add(self, 1, len(value) - self.max_length, self.max_length)
        return cut(value, self.max_length)

    def _append(self, values: Array) -> Any:
        check_fits("eod_token_id", self.eod_token_id, values.dtype)
        return pad_flat(values, [len(values)], len(values) + 1, self.eod_token_id)[0]
