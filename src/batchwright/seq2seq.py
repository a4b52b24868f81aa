"""Stained Glass's masked sequence-to-sequence collator, its batch types, and a way to them from text."""
# ruff: noqa: E402 (the extra is checked before torch is imported)

from batchwright._engine.core.errors import require

require("batchwright.seq2seq", "torch", "torch")

import numbers
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, cast

import numpy as np
import torch

from batchwright._engine.core.collate import Truncated, cut, infer_segments, pad_flat, padded_width, real_mask
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.documents import Side
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.features import IGNORE
from batchwright._engine.core.ragged import Array
from batchwright._engine.schemas.masks import read_spans
from batchwright._engine.tokenizer.encoder import CharacterSpan, Encoder, SpecialTokens
from batchwright._engine.tokenizer.load import load_tokenizer

__all__ = [
    "DataCollatorForStainedGlassSeq2Seq",
    "MaskingTokenizer",
    "TestInput",
    "TestInputWithAttentionMask",
    "TrainInput",
    "TrainInputWithAttentionMask",
    "TransformLayerTestInput",
    "TransformLayerTestInputWithAttentionMask",
    "TransformLayerTrainInput",
    "TransformLayerTrainInputWithAttentionMask",
]

if TYPE_CHECKING:
    import typing_extensions

    FeatureT = typing_extensions.TypeVar("FeatureT", bound=Mapping[str, Any], default=Mapping[str, Any])
    BatchT = typing_extensions.TypeVar("BatchT", default=dict[str, Any])
else:
    # Defaults for type variables need Python 3.13.
    FeatureT, BatchT = TypeVar("FeatureT"), TypeVar("BatchT")
ContainerT = TypeVar("ContainerT")  # The type of every value of an example or a batch.
NoiseSpans = Iterable[tuple[int, int] | str] | None
_Flat = Array | torch.Tensor
_SURROGATE = re.compile("[\ud800-\udfff]")
_LABELS = {"labels", "shift_labels", "targets"}
_IDS = _LABELS | {"input_ids", "decoder_input_ids"}
_INT64 = _IDS | {"attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids"}
_SEQUENCES = _INT64 | {"noise_mask", "loss_mask"}
# The key whose lengths a key must have. For all others it is `input_ids`.
_LEADERS = {"labels": "labels", "decoder_input_ids": "decoder_input_ids", "decoder_attention_mask": "decoder_input_ids"}


@dataclass
class DataCollatorForStainedGlassSeq2Seq(Generic[FeatureT, BatchT]):
    """Cut, pad and stack examples, and add an `attention_mask`. Padding is found by length, never by token id.

    Args:
        tokenizer: Supplies `pad_token_id`, `padding_side` and `truncation_side`.
        max_length: Longer sequences are cut to it, and counted in `truncated`.
        pad_to_multiple_of: The width is a multiple of it.
        pad_to_max_length: The width is always `max_length`.
        causal: Suit a decoder-only model: add `position_ids`, take each row's first token out of the loss, and
            refuse `labels` that are not the unshifted `input_ids` or -100. By default that is done for a left-padded
            batch with such labels.
        padding_values: Fills by key, in place of the usual ones.
    """

    tokenizer: Any
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    pad_to_max_length: bool = False
    _: KW_ONLY
    causal: bool | None = None
    padding_values: Mapping[str, float] = field(default_factory=dict)
    truncated: Truncated = field(default_factory=Truncated, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("max_length", "pad_to_multiple_of"):
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name)))
        if self.max_length and self.pad_to_multiple_of and self.max_length % self.pad_to_multiple_of:
            raise ArgumentError(
                f"max_length is {self.max_length}; use a multiple of pad_to_multiple_of, such as "
                f"{padded_width(self.max_length, self.pad_to_multiple_of)}."
            )
        if self.pad_to_max_length and self.max_length is None:
            raise ArgumentError("pad_to_max_length is true, but max_length is None; give max_length.")
        if not hasattr(self.tokenizer, "padding_side"):
            raise ArgumentError(f"tokenizer is {brief(self.tokenizer)}; give a loaded transformers tokenizer.")

    def pad(self, sequences: list[torch.Tensor] | tuple[torch.Tensor, ...], padding_value: float) -> torch.Tensor:
        """Pad 1-D tensors into one of shape `(len(sequences), width)`, with their dtype and device."""
        if len(sequences) == 0:
            raise ArgumentError("sequences is empty; give at least one.")
        lengths = _lengths_of("The sequence", sequences)
        padded = self._pad("the sequences", sequences, lengths, padding_value)
        self._count_cuts(lengths)
        return padded

    def __call__(self, features: Sequence[FeatureT]) -> BatchT:
        """Collate dicts of 1-D tensors, arrays or lists into tensors under the same keys, plus `attention_mask`."""
        columns = _columns(features)
        fills = self._fills()
        lengths = {key: _lengths_of(key, rows) for key, rows in columns.items() if _is_sequence(key, rows)}
        _check_aligned(lengths, {} if self.causal else _LEADERS)
        batch = {
            key: self._pad(key, rows, lengths[key], fills.get(key, 0)) if key in lengths else _stack(rows)
            for key, rows in columns.items()
        }
        if "attention_mask" not in batch:
            ids = batch["input_ids"]
            mask = real_mask(lengths["input_ids"], ids.shape[1], self._side("padding_side"))
            batch["attention_mask"] = torch.from_numpy(mask.astype(np.int64)).to(ids.device)
        self._count_cuts(lengths["input_ids"])
        if "labels" in lengths and lengths["labels"] != lengths["input_ids"]:
            self._count_cuts(lengths["labels"])
        may_be_causal = self._side("padding_side") == "left" and lengths.get("labels") == lengths["input_ids"]
        if self.causal or (self.causal is None and may_be_causal and _needs_causal(batch)):
            _make_causal(batch)
        if self.max_length is not None and max(lengths["input_ids"]) > self.max_length:
            _check_is_scored(batch, self.max_length)
        return cast("BatchT", batch)

    def _pad(self, key: str, rows: Sequence[Any], lengths: list[int], fill: float) -> torch.Tensor:
        longest = max(lengths)
        width = padded_width(longest, self.pad_to_multiple_of or 1, self.max_length)
        if self.pad_to_max_length and self.max_length:
            width = self.max_length
        if longest > width:
            side = self._side("truncation_side")
            rows = [cut(row, width, side) if length > width else row for row, length in zip(rows, lengths, strict=True)]
            lengths = [min(length, width) for length in lengths]
        values = _join(key, rows)
        is_float = values.dtype.kind == "f" if isinstance(values, np.ndarray) else values.is_floating_point()
        if key in _IDS and is_float and len(values):
            raise ArgumentError(f"{key} holds {values.dtype} values; token ids are integers.")
        if key in _INT64:
            values = values.astype(np.int64, copy=False) if isinstance(values, np.ndarray) else values.long()
        _check_fill(key, fill, values)
        return torch.as_tensor(pad_flat(values, lengths, width, fill, self._side("padding_side")))

    def _side(self, name: str) -> Side:
        side: Side = getattr(self.tokenizer, name)
        check_choice(f"The tokenizer's {name}", side, ("right", "left"))
        return side

    def _fills(self) -> dict[str, float]:
        pad_id = self.padding_values.get("input_ids", self.tokenizer.pad_token_id)
        if pad_id is None:
            raise ArgumentError("The tokenizer has no pad token; set one: tokenizer.pad_token = tokenizer.eos_token.")
        fills = dict.fromkeys(("input_ids", "decoder_input_ids"), pad_id) | dict.fromkeys(_LABELS, IGNORE)
        fills |= {"special_tokens_mask": 1, "token_type_ids": getattr(self.tokenizer, "pad_token_type_id", 0)}
        return {**fills, **self.padding_values}

    def _count_cuts(self, lengths: list[int]) -> None:
        limit = self.max_length
        if limit is not None and (excess := [length - limit for length in lengths if length > limit]):
            self.truncated.add(self, len(excess), sum(excess), limit)


def _columns(features: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    if isinstance(features, Mapping):
        raise ArgumentError(f"features is one dict, with the keys {brief(list(features))}; give a list of examples.")
    if len(features) == 0:
        raise ArgumentError("The batch is empty; give at least one example.")
    for index, feature in enumerate(features):
        if not isinstance(feature, Mapping):
            raise ArgumentError(f"Row {index} is {brief(feature)}; give a dict such as {{'input_ids': [...]}}.")
        if feature.keys() != features[0].keys():
            raise ArgumentError(
                f"Row {index} has the keys {brief(list(feature), 200)}, but row 0 has "
                f"{brief(list(features[0]), 200)}; give every example the same keys."
            )
    if "input_ids" not in features[0]:
        raise ArgumentError(f"The examples have no input_ids, only {brief(list(features[0]), 200)}; tokenise them.")
    return {key: [feature[key] for feature in features] for key in features[0]}


def _is_sequence(key: str, rows: list[Any]) -> bool:
    return key in _SEQUENCES or any(isinstance(row, list | tuple | range) or getattr(row, "ndim", 0) for row in rows)


def _lengths_of(name: str, rows: Sequence[Any]) -> list[int]:
    lengths = []
    for index, row in enumerate(rows):
        shape: Sequence[int] = (len(row),) if isinstance(row, list | tuple | range) else getattr(row, "shape", ())
        if len(shape) != 1:
            found = f"has the shape {tuple(shape)}" if shape else f"is {brief(row)}"
            raise ArgumentError(f"{name} of row {index} {found}; give a 1-D tensor, array or list.")
        lengths.append(shape[0])
    return lengths


def _check_aligned(lengths: dict[str, list[int]], leaders: Mapping[str, str]) -> None:
    for key, found in lengths.items():
        leader = leaders.get(key, "input_ids")
        if leader not in lengths:
            leader = "labels" if "labels" in lengths else key
        if found != lengths[leader]:
            row = next(row for row, length in enumerate(found) if length != lengths[leader][row])
            raise ArgumentError(
                f"{key} of row {row} has {counted(found[row], 'value')} for {lengths[leader][row]:,} {leader}; "
                "give one for each token."
            )


def _join(name: str, rows: Sequence[Any]) -> _Flat:
    """Put the rows back to back, in a tensor if any is one. Lists get the dtype that `torch.tensor` would give them."""
    kinds = set(map(type, rows))
    if kinds <= {list, tuple, range}:
        return _join_lists(name, rows)
    # An empty row may have any dtype, which must not decide that of the others.
    if kinds == {np.ndarray} and all(row.dtype.kind in "biuf" for row in rows):
        return np.concatenate([row for row in rows if len(row)] or rows)
    device = next((row.device for row in rows if isinstance(row, torch.Tensor)), None)
    tensors = [
        row if isinstance(row, torch.Tensor) else torch.from_numpy(_as_array(name, index, row)).to(device)
        for index, row in enumerate(rows)
    ]
    try:
        return torch.cat([row for row in tensors if row.numel()] or tensors)
    except RuntimeError as error:
        raise ArgumentError(f"The rows of {name} cannot be joined ({error}); give them one device and dtype.") from None


def _join_lists(name: str, rows: Sequence[Any]) -> Array:
    # `bytes` and `struct` read Python's integers faster than NumPy does, and refuse floats where it would round them.
    kind: type = type(next((row[0] for row in rows if row), None))
    with suppress(struct.error, TypeError, ValueError):
        if kind is bool:
            flags = np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
            return flags.astype(bool if flags.max() <= 1 else np.int64)
        if kind is not np.bool_:  # In older NumPy, these pass for integers.
            return np.frombuffer(b"".join([struct.Struct(f"{len(row)}q").pack(*row) for row in rows]), np.int64)
    values = np.concatenate([_as_array(name, index, row) for index, row in enumerate(rows) if row])
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def _as_array(name: str, index: int, row: Any) -> Array:
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.array(row)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array
    raise ArgumentError(f"{name} of row {index} is {brief(row)}; give a 1-D sequence of numbers.")


def _check_fill(name: str, fill: float, values: _Flat) -> None:
    """Refuse a fill that the dtype cannot hold, which torch would round or wrap."""
    if fill == 0:
        return
    dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype if isinstance(values, np.ndarray) else values.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= fill <= high and fill == int(fill)):
        raise ArgumentError(f"The padding value of {name} is {fill}, which {dtype} cannot hold; give another.")


def _stack(values: list[Any]) -> Any:
    """Stack one number for each example into a tensor. Text and the like stay a list."""
    if all(isinstance(value, torch.Tensor) for value in values):
        return torch.stack(values)
    return torch.tensor(values) if all(isinstance(value, numbers.Real | np.bool_) for value in values) else values


def _needs_causal(batch: dict[str, Any]) -> bool:
    """Whether the labels repeat left-padded inputs. Left as they are, they give a decoder-only model a wrong loss."""
    is_for_decoder = any(key.startswith("decoder_") for key in batch)
    return not (is_for_decoder or batch["attention_mask"][:, :1].all() or _wrong_labels(batch).any())


def _make_causal(batch: dict[str, Any]) -> None:
    """Count positions from the first real token, and take that token, which nothing predicts, out of the loss."""
    ids = batch["input_ids"]
    real = batch["attention_mask"].cpu().numpy() != 0
    positions = infer_segments(np.zeros_like(real), real)[1] * real
    first = torch.from_numpy(real & (positions == 0))
    if "labels" in batch:
        if (wrong := _wrong_labels(batch)).any():
            row, column = wrong.nonzero()[0].tolist()
            raise ArgumentError(
                f"labels of row {row} has {int(batch['labels'][row, column])} for the token {int(ids[row, column])}. "
                "The model shifts labels itself, so each is its token's id or -100; name shifted ones shift_labels."
            )
        unscored = first | torch.from_numpy(~real)
        batch["labels"] = batch["labels"].masked_fill(unscored.to(batch["labels"].device), IGNORE)
    if "loss_mask" in batch:
        batch["loss_mask"] = batch["loss_mask"].masked_fill(first.to(batch["loss_mask"].device), 0)
    batch.setdefault("position_ids", torch.from_numpy(positions).to(ids.device, torch.int64))


def _wrong_labels(batch: dict[str, Any]) -> torch.Tensor:
    labels: torch.Tensor = batch["labels"]
    ids: torch.Tensor = batch["input_ids"]
    return (labels != IGNORE) & (labels != ids.to(labels.device))


def _check_is_scored(batch: dict[str, Any], max_length: int) -> None:
    """Refuse a cut batch without labels, whose loss is NaN. An empty `loss_mask` need not give that, so it warns."""
    problem = (
        f"max_length={max_length} left a batch with no token that counts towards the loss. "
        "Raise it, or set the tokenizer's truncation_side to 'left'."
    )
    if "labels" in batch and (batch["labels"] == IGNORE).all():
        raise ArgumentError(problem)
    if "loss_mask" in batch and not batch["loss_mask"].any():
        warn(problem)


# Examples from text.


class MaskingTokenizer:
    """Builds the collator's examples from text.

    `noise_spans` names the parts of the prompt to obfuscate: `(start, stop)` character offsets, or strings, each for
    all its occurrences. None is the whole prompt. A token that touches a span is in `noise_mask`.

    Args:
        tokenizer: A transformers tokenizer, a hub name, a folder or a `tokenizer.json`.
        special_tokens: `"text"` keeps the spelling of a control token as text; `"parse"` makes it that token, as a
            prompt rendered by a chat template needs.

    Examples:
        >>> MaskingTokenizer("openai-community/gpt2").train_input("Ann owes Bob. Who pays?", " Ann.", ["Bob"])
    """

    def __init__(self, tokenizer: Any, *, special_tokens: SpecialTokens = "text") -> None:
        check_choice("special_tokens", special_tokens, ("text", "parse"))
        spec = load_tokenizer(tokenizer)
        # The fast routes take longer to start than one example takes, and do not pickle into a DataLoader's workers.
        self._encoder = Encoder(spec, special_tokens, reference_only=True)
        literal = special_tokens == "text" and bool(spec.control_tokens)
        self._spellings = re.compile("|".join(map(re.escape, spec.control_tokens.values()))) if literal else None

    def train_input(
        self, prompt: str, response: str, noise_spans: NoiseSpans = None
    ) -> "TransformLayerTrainInput[torch.Tensor]":
        """Tokenise prompt and response as one text that ends in EOS. `loss_mask` covers the response and the EOS."""
        self._check(prompt, response)
        text, spans = prompt + response, _noise_spans(noise_spans, prompt)
        document = self._encoder.completions([text], [len(prompt)], Counters(), others=[[spans]])
        columns = document.ids.values.astype(np.int64), document.others[0].values, document.mask.values
        ids, noise, loss = self._without_second_bos(*columns)
        return {"input_ids": torch.tensor(ids), "noise_mask": torch.tensor(noise), "loss_mask": torch.tensor(loss)}

    def test_input(
        self, prompt: str, response: str, noise_spans: NoiseSpans = None
    ) -> "TransformLayerTestInput[torch.Tensor]":
        """Tokenise the prompt alone, with the response and EOS as `labels`, for generating or an encoder-decoder."""
        self._check(prompt, response)
        spec, spans = self._encoder.spec, _noise_spans(noise_spans, prompt)
        body = self._encoder.masked_bodies([prompt], [[spans]], Counters())
        ids = np.array([*spec.prefix, *body.ids.values.tolist(), *spec.suffix], np.int64)
        ids, noise = self._without_second_bos(ids, np.pad(body.others[0].values, (len(spec.prefix), len(spec.suffix))))
        (labels,) = self._without_second_bos(self._encoder.documents([response], Counters()).values.astype(np.int64))
        # A tokenizer that wraps a text on both sides wraps its labels too. A lone BOS belongs to the prompt.
        labels = labels if spec.suffix else labels[len(spec.prefix) :]
        return {"input_ids": torch.tensor(ids), "noise_mask": torch.tensor(noise), "labels": torch.tensor(labels)}

    def _check(self, prompt: str, response: str) -> None:
        for name, text in (("prompt", prompt), ("response", response)):
            if not isinstance(text, str):
                raise ArgumentError(f"{name} is {brief(text)}; give a string.")
            if not text.isascii() and (found := _SURROGATE.search(text)):
                raise ArgumentError(f"{name} has a lone surrogate at character {found.start()}; replace it.")
            if self._spellings and (found := self._spellings.search(text)):
                warn(f"The {name} spells {found[0]!r}, which was kept as text. Use special_tokens='parse' to parse it.")

    def _without_second_bos(self, ids: Array, *masks: Array) -> list[Array]:
        """Remove a second BOS: a rendered chat may spell the one that the tokenizer adds anyway."""
        prefix = self._encoder.spec.prefix
        second = slice(len(prefix), 2 * len(prefix))
        is_doubled = bool(prefix) and tuple(ids[second].tolist()) == prefix
        return [np.delete(values, second) if is_doubled else values for values in (ids, *masks)]


def _noise_spans(spans: NoiseSpans, prompt: str) -> list[CharacterSpan]:
    if spans is None:
        return [(0, len(prompt))]
    try:
        return read_spans([spans] if isinstance(spans, str) else list(spans), prompt, "noise_spans")
    except ValueError as error:
        raise ArgumentError(f"{error}.") from None


# The keys of examples and batches.


class TrainInput(TypedDict, Generic[ContainerT]):
    """The token ids that a model is trained on."""

    input_ids: ContainerT


class TestInput(TypedDict, Generic[ContainerT]):
    """A prompt's token ids, and the reference answer as `labels`."""

    input_ids: ContainerT
    labels: ContainerT


class TransformLayerTrainInput(TypedDict, Generic[ContainerT]):
    """Token ids, with masks of those to obfuscate and of those that count towards the loss."""

    input_ids: ContainerT
    noise_mask: ContainerT
    loss_mask: ContainerT


class TransformLayerTestInput(TypedDict, Generic[ContainerT]):
    """A prompt's token ids, a mask of those to obfuscate, and the reference answer as `labels`."""

    input_ids: ContainerT
    noise_mask: ContainerT
    labels: ContainerT


class TrainInputWithAttentionMask(TrainInput[ContainerT]):
    """A padded `TrainInput`."""

    attention_mask: ContainerT


class TestInputWithAttentionMask(TestInput[ContainerT]):
    """A padded `TestInput`."""

    attention_mask: ContainerT


class TransformLayerTrainInputWithAttentionMask(TransformLayerTrainInput[ContainerT]):
    """A padded `TransformLayerTrainInput`."""

    attention_mask: ContainerT


class TransformLayerTestInputWithAttentionMask(TransformLayerTestInput[ContainerT]):
    """A padded `TransformLayerTestInput`."""

    attention_mask: ContainerT


# Or else pytest would try to collect them from any test file that imports them.
TestInput.__test__ = TestInputWithAttentionMask.__test__ = False  # type: ignore[attr-defined]
