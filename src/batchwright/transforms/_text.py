"""Grain transforms that parse and tokenise records."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np

from batchwright._engine.core.collate import Truncated, cut, pad_flat, pad_sequences, real_mask
from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.documents import Side
from batchwright._engine.core.errors import ArgumentError, brief, check_integer, counted
from batchwright._engine.core.features import IDS, LOSS_MASK
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.readers.array_record import (
    BYTES_LIST,
    INT64_LIST,
    TOKEN_TYPE,
    decode_tokens,
    feature_values,
    parse_features,
)
from batchwright._engine.tokenizer.truncate import fit
from batchwright.transforms._rows import Data, Transform, check_fits, get

# Grain calls `map` from many threads. One lock for all, since a lock in a transform would not pickle.
_CREATING = threading.RLock()


@dataclass(unsafe_hash=True)
class ParseArrayRecords(Transform):
    """Decode a record of UTF-8 bytes into `{column_name: text}`."""

    column_name: str

    def map(self, data: bytes) -> dict[str, str]:
        return {self.column_name: str(data, "utf-8")}


@dataclass(unsafe_hash=True)
class ParseTokenizedArrayRecords(Transform):
    """Decode a record of raw little-endian int32 into `{column_name: list of ids}`."""

    column_name: str

    def map(self, data: bytes) -> dict[str, list[int]]:
        return {self.column_name: self.bytestring_to_sequence(data)}

    @staticmethod
    def sequence_to_bytestring(sequence: Sequence[int] | Array) -> bytes:
        """Encode a list or 1-D array of ids as a record."""
        ids = np.asarray(sequence)
        if ids.ndim != 1:
            raise AssertionError(f"sequence has the shape {ids.shape}; give one flat sequence of ids for each record.")
        try:
            return _as_int32("sequence", ids).astype(TOKEN_TYPE, copy=False).tobytes()
        except OverflowError as error:
            if int(ids.max()) > np.iinfo(np.int32).max:
                raise AssertionError(str(error)) from None
            raise

    @staticmethod
    def bytestring_to_sequence(bytestring: bytes) -> list[int]:
        """Decode a record into its ids."""
        ids: list[int] = decode_tokens(bytestring).tolist()
        return ids


@dataclass(unsafe_hash=True)
class ParseFeatures(Transform):
    """Parse a serialized `tf.train.Example` into `{data_column: array}`: byte strings if `tokenize`, else int64.

    An absent column has length 0. A list of records gives a 2-D array, padded with 0 or `b""`.
    """

    data_column: str
    tokenize: InitVar[bool]
    dtype: np.dtype[Any] = field(init=False)

    def __post_init__(self, tokenize: bool) -> None:
        # Objects, since NumPy's own byte strings lose their trailing NULs.
        self.dtype = np.dtype(object if tokenize else np.int64)

    def map(self, features: bytes | Sequence[bytes]) -> dict[str, Array]:
        if isinstance(features, bytes | bytearray | memoryview):
            return {self.data_column: self._parse(bytes(features))}
        if len(features) == 0:
            return {self.data_column: np.empty((0, 0), self.dtype)}
        fill: Any = b"" if self.dtype.kind == "O" else 0
        return {self.data_column: pad_sequences([self._parse(record) for record in features], fill)}

    def _parse(self, record: bytes) -> Array:
        feature = parse_features(record).get(self.data_column)
        kind, values = (None, []) if feature is None else feature_values(feature)
        expected = BYTES_LIST if self.dtype.kind == "O" else INT64_LIST
        if kind not in (None, expected):
            raise ArgumentError(
                f"The feature {self.data_column!r} is a {kind}, not a {expected}. "
                "Use tokenize=True for byte strings and tokenize=False for integers."
            )
        return np.array(values, self.dtype)


@dataclass(unsafe_hash=True)
class NormalizeFeatures(Transform):
    """Give a parsed column as both `inputs` and `targets`: its first string if `tokenize`, else the array."""

    column_name: str
    tokenize: bool

    def map(self, features: Mapping[str, Any]) -> Data:
        column = get(features, self.column_name)
        value = column.numpy() if hasattr(column, "numpy") else column
        if self.tokenize:
            if len(value) == 0:
                raise IndexError(f"The feature {self.column_name!r} is empty or absent; check its name, or filter.")
            if not isinstance(value[0], bytes):
                raise ArgumentError(
                    f"The feature {self.column_name!r} starts with {brief(value[0])}, not with a byte string. "
                    "Give one record at a time, and use tokenize=False for ids."
                )
            value = value[0].decode()
        return {"inputs": value, "targets": value}


@dataclass(unsafe_hash=True)
class HFNormalizeFeatures(Transform):
    """Give a column of ids as both `inputs` and `targets`, which are one int32 array."""

    column_name: str

    def map(self, features: Mapping[str, Any]) -> dict[str, Array]:
        if LOSS_MASK in features and self.column_name == IDS and not np.all(features[LOSS_MASK]):
            raise ArgumentError(
                "The document has a loss_mask, which HFNormalizeFeatures would drop, so that prompts became targets. "
                "Use LLMLoader, or remove that key to train on every token."
            )
        if self.column_name == IDS and np.any(np.not_equal(features.get(LOSS_WEIGHTS, 1), 1)):
            raise ArgumentError(
                "The document has loss_weights, which HFNormalizeFeatures would drop. Use Loader, whose batches hold "
                "them, or remove that key to weigh all tokens alike."
            )
        ids = _as_int32(f"column {self.column_name!r}", get(features, self.column_name))
        return {"inputs": ids, "targets": ids}


@dataclass(unsafe_hash=True)
class HFTokenize(Transform):
    """Tokenise a text, or a list of texts, into `{"input_ids": ids}`. EOD follows where `max_length` leaves room.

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
            _prime(tokenizer)
            self.eod_token_id = eod if self.add_eod else None
            self.tokenizer = tokenizer  # Last: other threads go ahead once they see it.

    def _tokenize(self, example: Any) -> Mapping[str, Any]:
        from transformers import BatchEncoding

        ids = _encode_counting_cuts(self.tokenizer, _as_texts(self.column_name, example), self.max_length, self)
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


@dataclass(unsafe_hash=True)
class HFPrefixTokenize(Transform):
    """Tokenise a prefix and a text into shifted `inputs`, `targets` and segmentations. Only the text has a loss.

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
        _prime(tokenizer)
        _prime(self.prefix_tokenizer)

    def map(self, features: Mapping[str, Any]) -> Data:
        columns = (self.prefix_column_name, self.text_column_name)
        prefixes, texts = (_as_texts(column, get(features, column)) for column in columns)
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
        """Tokenise and cut the two halves of each row: BOS with the prefix, and the text with EOS."""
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
        head = _encode_counting_cuts(self.prefix_tokenizer, prefixes, prefix_limit, self)
        tail = _encode_counting_cuts(self.tokenizer, texts, text_limit, self)
        if self.add_bos_token and self.bos_token_id is not None:
            head = head.prepend(self.bos_token_id)
        if self.add_eos_token and self.eos_token_id is not None:
            tail = tail.append(self.eos_token_id)
        return head, tail


def _as_texts(column: str, value: Any) -> list[str]:
    texts = value.tolist() if isinstance(value, np.ndarray) else value
    texts = list(texts) if isinstance(texts, list | tuple) else [texts]
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentError(f"The column {column!r} holds {brief(text)}; give a string or a list of strings.")
    return texts


def _encode_counting_cuts(tokenizer: Any, texts: list[str], limit: int | None, owner: Any) -> Ragged:
    """Tokenise, with the tokenizer's special tokens. What is cut is counted in `owner.truncated`."""
    fitted = fit(tokenizer, [texts], limit)
    ids = fitted.columns[IDS]
    if limit is not None and ids.lengths.max(initial=0) > limit:
        added = tokenizer.num_special_tokens_to_add()
        raise ArgumentError(f"There is room for {limit} tokens, but the tokenizer adds {added}; raise max_length.")
    if fitted.cut_rows:
        owner.truncated.add(owner, fitted.cut_rows, fitted.cut_tokens, limit)
    return ids


def _prime(tokenizer: Any) -> None:
    """Make the first call, which clears saved truncation and padding, before other threads can be encoding."""
    tokenizer([""])


def _first(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)


def _padded(rows: Ragged, fill: int, side: Side) -> tuple[Array, Array]:
    lengths = rows.lengths.tolist()
    width = max(lengths, default=0)
    return pad_flat(rows.values, lengths, width, fill, side), real_mask(lengths, width, side)


def _as_int32(name: str, values: Any) -> Array:
    """Convert token ids, refusing any that would change."""
    array = np.asarray(values)
    if array.size and not np.can_cast(array.dtype, np.int32):
        # Python ints beyond 64 bits make an array of objects.
        huge = array.dtype.kind == "O" and all(isinstance(value, int) for value in array.flat)
        whole = array.dtype.kind == "f" and np.isfinite(array).all() and (array == np.trunc(array)).all()
        if not (array.dtype.kind in "iu" or huge or whole):
            raise ArgumentError(f"{name} is {brief(values)}; token ids are whole numbers.")
        for extreme in (array.min(), array.max()):
            check_fits(f"A value of {name}", extreme, np.dtype(np.int32))
    return array.astype(np.int32, copy=False)
