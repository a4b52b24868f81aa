"""What the `tokenizer.json` that a store keeps tells about its ids: for noise, for searches and for comparing texts."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import StoreError, brief, warn
from batchwright._engine.core.hashing import derive_keys
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.reference import Reference, literal_reference, make_aliases, outline_of
from batchwright._engine.tokenizer.spec import (
    BYTE_SPELLINGS,
    BYTES,
    Tree,
    control_tokens_of,
    ids_by_piece,
    is_byte_level,
    tree_of,
    unknown_id,
)

_MASK_TOKENS = ("[MASK]", "<mask>")
_SENTINEL = re.compile(r"<extra_id_(\d+)>")
# A byte-level vocabulary spells the bytes 0 to 32, and so all white space, as the letters from U+0100 on.
_BYTE_LEVEL_SPACES = frozenset(map(chr, range(0x100, 0x121)))

# Some tokenizers put a space before every text. Only after one of these do they spell a word without it.
_OPENINGS = ("\n", "(")

# Texts are handled as one, with this byte between them. No UTF-8 holds it.
_BORDER = b"\xff"
_BORDER_TEXT = _BORDER.decode(errors="surrogateescape")
_IGNORED_ASCII = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_IGNORED_OTHERS = re.compile(rf"[^\x00-\x7f\w{_BORDER_TEXT}]+")
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that noise spares or inserts. All is None or empty for a store without a tokenizer."""

    entry: TokenizerEntry | None = None
    file: Path | None = None
    control_ids: tuple[int, ...] = ()
    sentinel_ids: tuple[int, ...] = ()
    mask_id: int | None = None

    @classmethod
    def read(cls, entry: TokenizerEntry | None, file: Path | None, pad_id: int) -> Vocabulary:
        if entry is None:
            return cls()
        added = outline_of(file.read_bytes())["added_tokens"] if file else []
        ids = {token["content"]: token["id"] for token in added}
        sentinels = {int(match[1]): number for text, number in ids.items() if (match := _SENTINEL.fullmatch(text))}
        # Stores of format 1 do not name their mask token.
        mask_id = next((found for found in (entry.mask_id, *map(ids.get, _MASK_TOKENS)) if found is not None), None)
        control = {token["id"] for token in added if token["special"]} if file else {entry.eos_id, entry.bos_id, pad_id}
        control_ids = tuple(sorted(number for number in control if number is not None))
        return cls(entry, file, control_ids, tuple(sentinels[place] for place in sorted(sentinels)), mask_id)

    def word_joints(self) -> tuple[Array, Array] | None:
        """By id: whether a token may go on with a word, and whether the next may go on with it. None if unknown."""
        if self.entry is None:
            return None
        joints = np.zeros((2, self.entry.vocabulary_size + 1), bool)
        if self.entry.vocabulary_hash == BYTES.vocabulary_hash:
            joints[:, :256] = [byte >= 0x80 or chr(byte).isalnum() for byte in range(256)]
        elif self.file is None:
            return None
        else:
            tree = tree_of(self.file.read_bytes())
            ids = ids_by_piece(tree["model"])
            joints[:, list(ids.values())] = _joints(list(ids), tree)
            joints[:, list(self.control_ids)] = False
        return joints[0], joints[1]


def _joints(tokens: list[str], tree: Tree) -> tuple[list[bool], list[bool]]:
    if prefix := tree["model"].get("continuing_subword_prefix"):
        return [token.startswith(prefix) for token in tokens], [True] * len(tokens)
    if suffix := tree["model"].get("end_of_word_suffix"):
        return [True] * len(tokens), [not token.endswith(suffix) for token in tokens]
    spells_bytes = is_byte_level(tree)

    def is_in_a_word(letter: str) -> bool:
        if letter.isascii():
            return letter.isalnum()
        return letter not in _BYTE_LEVEL_SPACES if spells_bytes else letter != "▁"

    # A bare mark of a space begins the word that follows it.
    may_lead = [token in ("▁", "Ġ") or is_in_a_word(token[-1:]) for token in tokens]
    return [is_in_a_word(token[:1]) for token in tokens], may_lead


@lru_cache(maxsize=2)  # Loading takes longer than most searches. A store's files never change.
def speller_of(tokenizer_file: Path | None) -> Speller:
    return Speller(None if tokenizer_file is None else Reference(tokenizer_file.read_bytes()))


@dataclass(frozen=True)
class Speller:
    """Finds the ids that a text may have inside a document. A store of bytes has no `reference`."""

    reference: Reference | None

    def spellings(self, text: str) -> list[list[int]]:
        """The text's ids with and without a leading space, and with control tokens both parsed and as text.

        None of them ends with another, which would find the same place twice.
        """
        text = repair_surrogates(text.removeprefix(" ") or text, Counters())
        if self.reference is None:
            return [list(text.encode())]
        found, control_tokens = _spellings(self.reference, text), control_tokens_of(self.reference.steps)
        if any(token in text for token in control_tokens.values()):
            found += _spellings(literal_reference(self.reference, make_aliases(control_tokens)), text)
        elif any(unknown_id(self.reference.tree) in ids for ids in found):
            warn(f"The tokenizer cannot spell all of {brief(text)}, so hits may hold other unknown text in its place.")
        distinct: list[list[int]] = []
        for ids in sorted(filter(None, found), key=len):
            if not any(ids[-len(shorter) :] == shorter for shorter in distinct):
                distinct.append(ids)
        return distinct


def _spellings(reference: Reference, text: str) -> list[list[int]]:
    def encode(whole: str) -> list[int]:
        ids: list[int] = reference.encode([whole]).values.tolist()
        return ids

    found = [encode(text), encode(f" {text}")]
    for opening in _OPENINGS:
        before, ids = encode(opening), encode(opening + text)
        if ids[: len(before)] == before:
            found.append(ids[len(before) :])
    return found


def normaliser_of(tokenizer: TokenizerEntry | None, file: Path | None) -> Normaliser | None:
    """The normaliser for a store's ids, or None if the store does not know its tokens' texts."""
    if file is None and not (tokenizer and tokenizer.vocabulary_hash == BYTES.vocabulary_hash):
        return None
    try:
        return _load_normaliser(file)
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
def _load_normaliser(file: Path | None) -> Normaliser:
    if file is None:
        return Normaliser(Ragged(np.arange(256, dtype=np.uint8), np.minimum(np.arange(258), 256)))
    tree = tree_of(file.read_bytes())
    model, added, vocabulary = tree["model"], tree["added_tokens"], tree["model"]["vocab"]
    ids = list(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))
    text = _BORDER_TEXT.join(vocabulary if isinstance(vocabulary, dict) else (piece for piece, _ in vocabulary))
    for mark in filter(None, (model.get("continuing_subword_prefix"), model.get("end_of_word_suffix"))):
        text = text.replace(mark, "")
    if is_byte_level(tree):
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


def _normalised(texts: Ragged) -> Ragged:
    """Keep only letters and digits, in lower case and without accents. Bytes that make no character are left out."""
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
