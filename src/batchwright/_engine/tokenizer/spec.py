"""`TokenizerSpec`, with which workers need not import transformers, and reading the parts of a `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, cast

import msgspec
import numpy as np

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import Frame
from batchwright._engine.core.hashing import hash_chunks
from batchwright._engine.core.ragged import Ragged, offsets_of, ranges

Use = Literal["text", "pair", "target"]

Tree = dict[str, Any]

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_SPELLINGS = [chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]
_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}
_ENCODING_METHODS = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "_convert_encoding"}


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer as plain data. `pipeline` is its `tokenizer.json` without post-processor, truncation and padding.

    The ids that the post-processor would add are `prefix` and `suffix`. `python_tokenizer` is set in place of
    `pipeline` for the few transformers tokenizers that have no Rust backend; `"bytes"` has neither.
    `loaded` is the object that `pipeline` was taken from. It stays in the process that loaded it, and a cached
    tokenizer has none. `published_steps` are the first steps of its `tokenizer.json`, if `pipeline` has others.
    """

    name: str
    vocabulary_size: int
    vocabulary_hash: str
    pad_id: int
    eos_id: int | None = None
    eos_is_given: bool = False  # The user named it, as eos_token.
    bos_id: int | None = None
    unknown_id: int | None = None
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    framings: dict[Use, Framing] = field(default_factory=dict)
    missing_bytes: bytes = b""  # Those that a byte-level vocabulary lacks.
    control_tokens: dict[int, str] = field(default_factory=dict)
    model: str | None = None  # "BPE", "Unigram" and so on.
    pipeline: bytes | None = field(default=None, repr=False)
    python_tokenizer: Any = field(default=None, repr=False)
    loaded: Any = field(default=None, repr=False, compare=False)
    published_steps: str | None = field(default=None, repr=False)
    chat_template: str | dict[str, str] | None = field(default=None, repr=False)
    named_tokens: dict[str, Any] = field(default_factory=dict, repr=False)  # bos_token and the like, for templates.

    @property
    def loaded_model(self) -> Any:
        """The `tokenizers` model of `loaded`, if that is here. Parsing it again would be most of a small job."""
        return getattr(getattr(self.loaded, "backend_tokenizer", self.loaded), "model", None)

    @property
    def pipeline_is_enough(self) -> bool:
        """Whether later jobs can do without `loaded`, because its class adds nothing to its pipeline."""
        owners = [cls for cls in type(self.loaded).__mro__ if vars(cls).keys() & _ENCODING_METHODS]
        is_plain = all(cls.__module__.startswith("transformers.tokenization_utils") for cls in owners)
        return self.loaded is not None and is_plain

    @property
    def is_for_seq2seq(self) -> bool:
        """Whether it is an encoder's: it ends each text with its EOS, pads with another token, and has no template."""
        return self.eos_id in self.suffix and self.pad_id != self.eos_id and not self.chat_template

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded": None}

    def check_parses_control_tokens(self, purpose: str) -> None:
        """Refuse a tokenizer in Python that has control tokens which no text can give."""
        for number, text in self.control_tokens.items() if self.python_tokenizer is not None else ():
            if number not in (ids := self.python_tokenizer.encode(text, add_special_tokens=False)):
                raise ArgumentError(
                    f"The tokenizer {self.name} encodes its control token {brief(text)} as the text {brief(ids)}, "
                    f"and {purpose} needs the id {number}. Give its name or folder in place of the object, or load "
                    "it with mistral_format=False."
                )

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the ids of a text. The name does not."""
        rules = self.pipeline or b""
        if (python := self.python_tokenizer) is not None:
            options = sorted((key, value) for key, value in python.init_kwargs.items() if isinstance(value, bool | int))
            rules = f"{type(python).__qualname__}{options}".encode()
        return {
            "rules": hash_chunks([rules]),
            "vocabulary": self.vocabulary_hash,
            "added": [list(self.prefix), list(self.suffix), self.eos_id, self.pad_id],
            "control": sorted(self.control_tokens),
        }


BYTES = TokenizerSpec("bytes", 258, hash_chunks([b"bytes"]), pad_id=257, eos_id=256)


@dataclass(frozen=True)
class Framing:
    """The special tokens around a text or a pair. `added` holds the ids before each text, and those after the last.

    `added_types` are their token types, and `text_types` those of the texts. Both are None if the tokenizer makes none.
    """

    added: tuple[tuple[int, ...], ...]
    added_types: tuple[tuple[int, ...], ...] | None = None
    text_types: tuple[int, ...] | None = None

    @property
    def frame(self) -> Frame:
        return Frame(len(self.added[0]), len(self.added[-1]), sum(map(len, self.added[1:-1])))

    def ids(self, texts: Sequence[Ragged]) -> Ragged:
        """Join the special tokens and `texts`: the ids of every document's first text and, for pairs, of its second."""
        return _interleave(self.added, texts)

    def token_types(self, texts: Sequence[Ragged]) -> Ragged:
        assert self.added_types is not None and self.text_types is not None
        typed = zip(texts, self.text_types, strict=True)
        return _interleave(
            self.added_types, [Ragged(np.full(len(ids.values), kind, np.uint16), ids.offsets) for ids, kind in typed]
        )

    def without_types(self) -> Framing:
        return Framing(self.added)


def _interleave(added: Sequence[Sequence[int]], texts: Sequence[Ragged]) -> Ragged:
    offsets = offsets_of(np.sum([text.lengths for text in texts], axis=0) + sum(map(len, added)))
    values, places = np.empty(offsets[-1], texts[0].values.dtype), offsets[:-1].copy()
    for tokens, text in zip(added, [*texts, None], strict=True):
        for token in tokens:
            values[places] = token
            places += 1
        if text is not None:
            values[ranges(places, text.lengths)] = text.values
            places += text.lengths
    return Ragged(values, offsets)


def tree_of(pipeline: bytes) -> Tree:
    """Parse a `tokenizer.json`. Its merges stay JSON, since as lists they would set off full garbage collections."""
    stages = msgspec.json.decode(pipeline, type=dict[str, msgspec.Raw])
    fields = msgspec.json.decode(stages.pop("model"), type=dict[str, msgspec.Raw])
    model = {name: raw if name == "merges" else msgspec.json.decode(raw) for name, raw in fields.items()}
    return {name: msgspec.json.decode(raw) for name, raw in stages.items()} | {"model": model}


def steps_of(stage: Tree | None) -> list[Tree]:
    """A normalizer's or pre-tokenizer's steps, out of any sequences."""
    if stage is None or stage["type"] != "Sequence":
        return [] if stage is None else [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers") or () for step in steps_of(inner)]


def kinds_of(stage: Tree | None) -> list[str]:
    return [step["type"] for step in steps_of(stage)]


def ids_by_piece(model: Tree) -> dict[str, int]:
    """A model's vocabulary, which Unigram spells as a list of pieces and scores."""
    pieces = model["vocab"]
    return pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}


def control_tokens_of(pipeline: Tree) -> dict[int, str]:
    return {token["id"]: token["content"] for token in pipeline["added_tokens"] if token["special"]}


def is_byte_level(pipeline: Tree) -> bool:
    return "ByteLevel" in kinds_of(pipeline["pre_tokenizer"])


def missing_bytes(pipeline: Tree) -> bytes:
    """The bytes that a byte-level vocabulary lacks. The tokenizer drops them, and leaves no unknown token."""
    model = pipeline["model"]
    if model["type"] != "BPE" or not is_byte_level(pipeline) or unknown_id(pipeline) is not None:
        return b""
    absent = {byte for byte, spelling in enumerate(BYTE_SPELLINGS) if spelling not in model["vocab"]}
    return bytes(sorted(absent - _NEVER_IN_UTF8))


def unknown_id(pipeline: Tree) -> int | None:
    """The model's unknown token, not `unk_token`: GPT-2 and SmolLM2 give that name to a real control token."""
    model = pipeline["model"]
    added = {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    if "unk_id" in model:
        return cast(int | None, model["unk_id"])
    return cast(int | None, added.get(model.get("unk_token"), model["vocab"].get(model.get("unk_token"))))
