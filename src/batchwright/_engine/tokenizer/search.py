"""Text as it is searched for in a store: by the ids that it may have, or normalised."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import StoreError, brief, warn
from batchwright._engine.core.hashing import derive_keys
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.tokenizer.backends import Backend, BytesBackend
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.reference import Reference, literal_reference, make_aliases
from batchwright._engine.tokenizer.spec import BYTE_SPELLINGS, BYTES, unknown_id

# Some tokenizers put a space before every text. Only after one of these do they spell a word without it.
_OPENINGS = ("\n", "(")

# Texts are handled as one, with this byte between them. No UTF-8 holds it.
_BORDER = b"\xff"
_BORDER_TEXT = _BORDER.decode(errors="surrogateescape")
_IGNORED_ASCII = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_IGNORED_OTHERS = re.compile(rf"[^\x00-\x7f\w{_BORDER_TEXT}]+")
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


@lru_cache(maxsize=2)
def speller_of(tokenizer_file: Path | None) -> Speller:
    """Loading takes longer than most searches. A store's files never change, so the path is key enough."""
    return Speller(None if tokenizer_file is None else tokenizer_file.read_bytes())


class Speller:
    """Finds the ids that a text may have inside a document. `pipeline` is a store's tokenizer, or None for bytes."""

    def __init__(self, pipeline: bytes | None) -> None:
        self._backend: Backend = BytesBackend() if pipeline is None else Reference(pipeline)
        tree = self._backend.tree if isinstance(self._backend, Reference) else None
        self._unknown_id = tree and unknown_id(tree)
        added = tree["added_tokens"] if tree else ()
        self._control_tokens = {token["id"]: token["content"] for token in added if token["special"]}

    def spellings(self, text: str) -> list[list[int]]:
        """With and without a leading space, and with control tokens both parsed and as text.

        None of them ends with another, which would find the same place twice.
        """
        text = repair_surrogates(text.removeprefix(" ") or text, Counters())
        found = _spellings(self._backend, text)
        spells_control_token = any(token in text for token in self._control_tokens.values())
        if isinstance(self._backend, Reference) and spells_control_token:
            found += _spellings(literal_reference(self._backend, make_aliases(self._control_tokens)), text)
        elif any(self._unknown_id in ids for ids in found):
            warn(f"The tokenizer cannot spell all of {brief(text)}, so hits may hold other unknown text in its place.")
        distinct: list[list[int]] = []
        for ids in sorted(filter(None, found), key=len):
            if not any(ids[-len(shorter) :] == shorter for shorter in distinct):
                distinct.append(ids)
        return distinct


def _spellings(backend: Backend, text: str) -> list[list[int]]:
    def encode(whole: str) -> list[int]:
        ids: list[int] = backend.encode([whole], Counters()).values.tolist()
        return ids

    found = [encode(text), encode(f" {text}")]
    for opening in _OPENINGS:
        before, ids = encode(opening), encode(opening + text)
        if ids[: len(before)] == before:
            found.append(ids[len(before) :])
    return found


def normaliser_of(tokenizer: TokenizerEntry | None, file: Path | None) -> Normaliser | None:
    """None for a store that does not know its tokens' texts."""
    if file is None and not (tokenizer and tokenizer.vocabulary_hash == BYTES.vocabulary_hash):
        return None
    try:
        return _load(file)
    except OSError as error:
        raise StoreError(f"Cannot read {file}: {error.strerror}. If the store was replaced, open it again.") from None


class Normaliser:
    """Turns ids into text with only letters and digits, in lower case and without accents.

    `tokens` holds the bytes of each id, and `texts` its normalised text in UTF-8.
    Control tokens have no bytes. Neither has the last token, which stands for all ids beyond the vocabulary.
    """

    def __init__(self, tokens: Ragged) -> None:
        self.tokens, self.texts = tokens, _normalised(tokens)
        first_bytes = tokens.values.take(tokens.offsets[:-1], mode="clip")
        self._continues = (tokens.lengths > 0) & (first_bytes & 0xC0 == 0x80)
        self.has_letters = (self.texts.lengths > 0) | self._continues

    def whole_characters(self, ids: Array) -> tuple[Array, Ragged]:
        """The ids, with a new one for each run of tokens that cut a character up, and the texts of the new ids.

        A run's first token becomes the new one, and its others become empty, so all tokens keep their places.
        """
        empty = len(self.tokens) - 1
        ids = ids.astype(np.intp) if ids.max(initial=0) < empty else np.minimum(ids, np.intp(empty))
        continuing = np.flatnonzero(self._continues.take(ids[1:], mode="wrap")) + 1
        if len(continuing) == 0:
            return ids, self.texts.take(continuing)
        begins = np.flatnonzero(np.diff(continuing, prepend=-1) > 1)
        firsts, counts = continuing[begins] - 1, np.diff(begins, append=len(continuing)) + 1
        # Runs are told apart by a hash of their ids, so that each kind is normalised once.
        steps = (continuing - firsts.repeat(counts - 1)).view(np.uint64)
        keys = np.add.reduceat(derive_keys(steps, ids[continuing]), begins) + ids[firsts].astype(np.uint64)
        examples, numbers = _distinct(keys)
        pieces = self.tokens.take(ids[ranges(firsts[examples], counts[examples])])
        ids[firsts], ids[continuing] = len(self.tokens) + numbers, empty
        return ids, _normalised(Ragged(pieces.values, pieces.offsets[offsets_of(counts[examples])]))


@lru_cache(maxsize=2)
def _load(file: Path | None) -> Normaliser:
    """A store's files never change, so the path is key enough."""
    if file is None:
        return Normaliser(Ragged(np.arange(256, dtype=np.uint8), np.minimum(np.arange(258), 256)))
    pipeline = msgspec.json.decode(file.read_bytes(), type=_Pipeline)
    model, added = pipeline.model, pipeline.added_tokens
    ids = list(model.vocab.values() if isinstance(model.vocab, dict) else range(len(model.vocab)))
    text = _BORDER_TEXT.join(model.vocab if isinstance(model.vocab, dict) else (piece for piece, _ in model.vocab))
    for mark in filter(None, (model.continuing_subword_prefix, model.end_of_word_suffix)):
        text = text.replace(mark, "")
    if b"ByteLevel" in msgspec.json.encode(pipeline.pre_tokenizer):
        letters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        # The last entry is for letters that spell no byte.
        bytes_of = np.array(
            [*range(256), *(byte for byte in range(256) if BYTE_SPELLINGS[byte] > "\xff"), ord(" ")], np.uint8
        )
        tokens = _cut(bytes_of.take(letters, mode="clip"), letters == ord(_BORDER_TEXT))
    else:
        tokens = _split(text.replace("▁", " ").encode(errors="surrogateescape"))
        for index in np.flatnonzero(tokens.lengths == len("<0x00>")).tolist():
            if byte := _BYTE_TOKEN.fullmatch(tokens[index].tobytes()):
                added.append({"id": ids[index], "special": False, "bytes": bytes.fromhex(byte[1].decode())})
    others = [b"" if token["special"] else token.get("bytes") or token["content"].encode() for token in added]
    ids += [token["id"] for token in added]
    tokens = Ragged.joined([tokens, Ragged.from_lists([*others, b""], np.uint8)])
    by_id = np.full(max(ids) + 2, len(tokens) - 1)
    by_id[ids] = np.arange(len(ids))
    return Normaliser(tokens.take(by_id))


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Pipeline(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]]
    pre_tokenizer: Any = None


def _normalised(texts: Ragged) -> Ragged:
    """Bytes that make no whole character are left out."""
    values = np.where(texts.values == _BORDER[0], np.uint8(ord(" ")), texts.values)
    text = np.insert(values, texts.offsets[1:-1], _BORDER[0]).tobytes().decode(errors="surrogateescape")
    text = _IGNORED_OTHERS.sub("", unicodedata.normalize("NFKD", text).casefold())
    # Hangul has just been taken apart, and would count thrice in a length.
    return _split(unicodedata.normalize("NFC", text).encode(errors="surrogateescape").translate(None, _IGNORED_ASCII))


def _distinct(keys: Array) -> tuple[Array, Array]:
    """One index for each distinct key, and each key's number among those. A table spares most of them the sorting."""
    slots = (keys * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(48)).view(np.int64)
    table = np.full(1 << 16, -1)
    table[slots] = np.arange(len(keys))
    examples, numbers = table[table >= 0], (np.cumsum(table >= 0) - 1).take(slots)
    others = np.flatnonzero(keys[examples].take(numbers) != keys)
    _, firsts, inverse = np.unique(keys[others], return_index=True, return_inverse=True)
    numbers[others] = len(examples) + inverse
    return np.append(examples, others[firsts]), numbers


def _split(content: bytes) -> Ragged:
    values = np.frombuffer(content, np.uint8)
    return _cut(values, values == _BORDER[0])


def _cut(values: Array, is_border: Array) -> Ragged:
    borders = np.flatnonzero(is_border)
    ends = np.append(borders, len(values)) - np.arange(len(borders) + 1)
    return Ragged(values[~is_border], np.concatenate([[0], ends]))
