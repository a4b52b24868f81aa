"""From a `tokenizer.json` to the arrays that the C tokenizer runs on. csrc/tokenizer.h says what each field means.

A pipeline with any step or option that is not named here gets no tables, and goes to another backend.
"""

from __future__ import annotations

import string
from collections.abc import Sequence
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwright._engine.core.kernels import kernels
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.tokenizer.reference import steps_alone
from batchwright._engine.tokenizer.spec import BYTE_SPELLINGS, Tree, ids_by_piece, kinds_of, steps_of

Splitter = IntEnum("Splitter", "BYTE_LEVEL WHITE_SPACE METASPACE", start=0)
Model = IntEnum("Model", "BPE WordPiece Unigram", start=0)
Prepend = IntEnum("Prepend", "never first always even_if_marked", start=0)
Root = IntEnum("Root", "PIECES CONTINUATIONS ADDED NORMALIZED_ADDED", start=0)

_OPTIONS = ("splitter", "model", "prepend", "splits_at_marks", "isolates_punctuation", "normalizes")
RULES = np.dtype(
    [
        *((name, "<u4") for name in (*_OPTIONS, "unknown_id", "longest_word", "added_roots")),
        ("only_beginnings", "<u4", len(Root)),
        ("byte_ids", "<u4", 256),
        ("begins_added", "u1", 256),
        ("joins", "u1", (256, 256)),
    ]
)
TOKEN = np.dtype([("score", "<f8"), ("size", "<u4"), ("traits", "<u4")])
NONE = 2**32 - 1

_MARK = "▁"
_MARKING_NORMALIZER = [
    {"type": "Prepend", "prepend": _MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": _MARK},
]
# Steps that change a character, or a cluster of them, by itself alone.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
_SPACES = " \t\n\r"
_PRINTABLE = string.digits + string.ascii_letters + string.punctuation
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_UNKNOWN_PENALTY = 10.0
_MOST_TOKENS = 1 << 23


class Tables(NamedTuple):
    rules: Array
    tokens: Array
    trie: Array
    merges: Array


def build_tables(tree: Tree) -> Tables | None:
    try:
        return _Builder(tree).build()
    except _NotUnderstoodError:
        return None


def may_have_tables(steps: Tree) -> bool:
    """By a pipeline's steps alone, which spares most others the reading of their vocabulary."""
    try:
        _Builder(steps).read_steps()
    except _NotUnderstoodError:
        return False
    return True


class _Builder:
    def __init__(self, tree: Tree) -> None:
        self._tree, self._model = tree, tree["model"]
        self._normalizer = steps_alone(tree).normalizer
        self._rules: Any = np.zeros((), RULES)
        self._pieces: dict[Root, dict[str, int]] = {root: {} for root in Root}
        self._merges = np.zeros((0, 4), np.uint32)

    def build(self) -> Tables:
        self.read_steps()
        self._read_vocabulary()
        {"BPE": self._read_bpe, "WordPiece": self._read_wordpiece, "Unigram": self._read_unigram}[self._model["type"]]()
        self._read_added_tokens()
        if self._splitter == Splitter.METASPACE:
            self._cut_metaspace()
        elif self._splitter == Splitter.WHITE_SPACE:
            self._cut_words()
        else:
            self._cut_bytes()
        return Tables(self._rules.reshape(1), self._tokens, _hashed(_trie_edges(self._pieces)), _hashed(self._merges))

    def _normalize(self, text: str) -> str:
        return text if self._normalizer is None else str(self._normalizer.normalize_str(text))

    def read_steps(self) -> None:
        _require(self._model["type"] in Model.__members__)
        self._rules["model"] = Model[self._model["type"]]
        normalizers, splitters = steps_of(self._tree["normalizer"]), steps_of(self._tree["pre_tokenizer"])
        match kinds_of(self._tree["pre_tokenizer"]):
            case ["ByteLevel"]:
                _require(not normalizers and splitters[0]["use_regex"] and not splitters[0]["add_prefix_space"])
                self._splitter = Splitter.BYTE_LEVEL
            case ["Metaspace"]:
                _require(not normalizers)
                self._splitter = Splitter.METASPACE
                self._read_metaspace(splitters[0])
            case []:  # How older files spell that step.
                _require(normalizers == _MARKING_NORMALIZER)
                _require(not any(token["normalized"] for token in self._tree["added_tokens"]))
                self._splitter, self._rules["prepend"] = Splitter.METASPACE, Prepend.even_if_marked
            case ["BertPreTokenizer"] | ["WhitespaceSplit"]:
                self._read_word_steps()
            case ["WhitespaceSplit", "Metaspace"]:
                _require(splitters[1]["prepend_scheme"] == "always")
                self._read_word_steps()
                self._read_metaspace(splitters[1])
            case _:
                raise _NotUnderstoodError
        _require(self._splitter == Splitter.WHITE_SPACE or self._model["type"] == "BPE")
        self._rules["splitter"], self._rules["normalizes"] = self._splitter, bool(normalizers)

    def _read_metaspace(self, step: Tree) -> None:
        _require(step["replacement"] == _MARK)
        self._rules["prepend"], self._rules["splits_at_marks"] = Prepend[step["prepend_scheme"]], step["split"]

    def _read_word_steps(self) -> None:
        _require(set(kinds_of(self._tree["normalizer"])) <= _LOCAL_NORMALIZERS)
        _require(all(self._normalize(f"0{space}0").split() == ["0", "0"] for space in [*_SPACES, "\r\n"]))
        printable = self._normalize(_PRINTABLE)
        _require(printable in (_PRINTABLE, _PRINTABLE.lower()))
        self._splitter, self._lowercases = Splitter.WHITE_SPACE, printable != _PRINTABLE

    def _read_vocabulary(self) -> None:
        self._vocabulary = ids_by_piece(self._model)
        ids = list(self._vocabulary.values())
        count = max([*ids, *(token["id"] for token in self._tree["added_tokens"])], default=-1) + 1
        _require(0 < count <= _MOST_TOKENS and len(set(ids)) == len(ids))
        self._tokens = np.zeros(count + 1, TOKEN)
        if self._splitter == Splitter.BYTE_LEVEL:
            self._tokens["size"][ids] = list(map(len, self._vocabulary))
        else:
            self._tokens["size"][ids] = [len(piece.replace(_MARK, " ").encode()) for piece in self._vocabulary]

    def _set_unknown(self, number: int | None) -> None:
        _require(number is not None)
        self._rules["unknown_id"], self._tokens["size"][number] = number, NONE

    def _read_bpe(self) -> None:
        model, vocabulary = self._model, self._vocabulary
        options = ("dropout", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
        _require(not any(map(model.get, options)))
        merges = msgspec.json.decode(model["merges"], type=list[tuple[str, str]])
        rows = [
            (vocabulary[left], vocabulary[right], rank, vocabulary[left + right])
            for rank, (left, right) in enumerate(merges)
        ]
        self._merges = np.array(rows, np.uint32).reshape(-1, 4)
        if self._splitter == Splitter.BYTE_LEVEL:
            byte_ids = [vocabulary.get(spelling, NONE) for spelling in BYTE_SPELLINGS]
            _require(NONE not in byte_ids or not (model.get("unk_token") or model.get("byte_fallback")))
        else:
            # Every character must have a spelling, and the bytes of one must stay as they are.
            byte_ids = [vocabulary.get(spelling, NONE) for spelling in _BYTE_TOKENS]
            _require(model.get("byte_fallback") and NONE not in byte_ids and _MARK in vocabulary)
            _require(not np.isin(self._merges[:, [0, 1, 3]], byte_ids).any())
            self._tokens["size"][byte_ids] = 1
            self._pieces[Root.PIECES] = {piece: number for piece, number in vocabulary.items() if len(piece) == 1}
        self._rules["byte_ids"] = byte_ids

    def _read_wordpiece(self) -> None:
        prefix, vocabulary = self._model["continuing_subword_prefix"], self._vocabulary
        later = {piece.removeprefix(prefix): number for piece, number in vocabulary.items() if piece.startswith(prefix)}
        self._pieces |= {Root.PIECES: vocabulary, Root.CONTINUATIONS: later}
        self._tokens["size"][list(later.values())] -= len(prefix.encode())
        self._rules["longest_word"] = min(self._model["max_input_chars_per_word"], NONE)
        self._set_unknown(vocabulary.get(self._model["unk_token"]))

    def _read_unigram(self) -> None:
        _require(not self._model.get("byte_fallback"))
        scores = [score for _, score in self._model["vocab"]]
        self._tokens["score"][: len(scores)] = scores
        self._tokens["score"][-1] = min(scores) - _UNKNOWN_PENALTY
        self._pieces[Root.PIECES] = self._vocabulary
        self._set_unknown(self._model["unk_id"])

    def _read_added_tokens(self) -> None:
        tokens = self._tree["added_tokens"]
        for token in tokens:
            root = Root.NORMALIZED_ADDED if token["normalized"] else Root.ADDED
            spelling = self._normalize(token["content"]) if token["normalized"] else token["content"]
            _require(spelling and spelling not in self._pieces[root])
            # With a normalizer, such a token is only looked for within a word.
            _require(not (token["normalized"] and self._normalizer and any(map(str.isspace, spelling))))
            self._pieces[root][spelling] = token["id"]
            self._tokens["traits"][token["id"]] = token["lstrip"] | token["rstrip"] << 1 | token["single_word"] << 2
            self._rules["begins_added"][spelling.encode()[0]] |= 1 << root
            self._rules["added_roots"] |= np.uint32(1 << root)
        for root in Root:
            beginnings = np.flatnonzero(self._rules["begins_added"] >> root & 1)
            self._rules["only_beginnings"][root] = beginnings[0] if len(beginnings) == 1 else NONE
        # The library would find such a token within the white space that another has swallowed.
        begins_with_space = any(token["content"][:1].isspace() for token in tokens)
        _require(not (begins_with_space and any(token["rstrip"] for token in tokens)))

    def _cut_bytes(self) -> None:
        """A byte without a token is dropped, which makes neighbours of any two bytes around it."""
        spellings = np.array(list(map(ord, BYTE_SPELLINGS)))
        codes = np.frombuffer("\0".join(self._vocabulary).encode("utf-32-le"), "<u4")
        pairs = codes[:-1].astype(np.int64) << 32 | codes[1:]
        joins = self._rules["joins"]
        joins[:] = np.isin(spellings[:, None] << 32 | spellings, pairs)
        dropped = self._rules["byte_ids"] == NONE
        joins[dropped] = joins[:, dropped] = 1
        joins[:, 0x80:0xC0] = 1  # Within a character.

    def _cut_metaspace(self) -> None:
        """A text may spell a mark as a space or as itself. Pieces of bytes never merge."""
        joins = self._rules["joins"]
        joins[:] = _neighbours([piece.replace(_MARK, " ") for piece in self._vocabulary])
        if self._rules["splits_at_marks"]:
            joins[:, ord(" ")] = 0
        first, _, last = _MARK.encode()
        joins[:, first] |= joins[:, ord(" ")]
        joins[last] |= joins[ord(" ")]
        joins[:, 0x80:0xC0] = 1  # Within a character.

    def _cut_words(self) -> None:
        """White space stays with the word before it, until the kernel drops it."""
        joins = self._rules["joins"]
        joins[:] = 1
        if not self._pieces[Root.NORMALIZED_ADDED]:
            self._cut_within_words(joins)
        spaces = list(_SPACES.encode())
        joins[spaces] = 0
        joins[:, spaces] = 1

    def _cut_within_words(self, joins: Array) -> None:
        """Shorter words repeat more often, so words are also cut wherever that changes no id."""
        splitters, normalizers = kinds_of(self._tree["pre_tokenizer"]), kinds_of(self._tree["normalizer"])
        if splitters == ["BertPreTokenizer"] and normalizers in ([], ["BertNormalizer"]):
            self._rules["isolates_punctuation"] = True
            marks = list(string.punctuation.encode())
            joins[marks] = joins[:, marks] = 0
        elif self._model["type"] == "Unigram" and not self._lowercases and self._sums_are_exact():
            joined = _neighbours(list(self._vocabulary))
            # Unknown tokens in a row are one, and text may spell the unknown token.
            unknown = self._model["vocab"][self._model["unk_id"]][0]
            known = [letter for letter in _PRINTABLE if letter in self._vocabulary and letter != unknown]
            for left, right in product(known, known):
                if (left, right) != (unknown[-1:], unknown[:1]):
                    joins[ord(left), ord(right)] = joined[ord(left), ord(right)]

    def _sums_are_exact(self) -> bool:
        """If no sum is rounded, ties fall the same way in a part of a word as in the whole. Float32 scores do that."""
        scaled = self._tokens["score"] * 2.0**24
        return bool(np.all(scaled == np.round(scaled)) and np.abs(scaled).max() < 2.0**30)


class _NotUnderstoodError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotUnderstoodError


def _neighbours(pieces: Sequence[str]) -> Array:
    """For each two bytes, whether they stand side by side in a piece."""
    content = np.frombuffer(b"\xff".join(map(str.encode, pieces)), np.uint8)
    found = np.zeros((256, 256), np.uint8)
    found[content[:-1], content[1:]] = 1
    return found


def _trie_edges(pieces: dict[Root, dict[str, int]]) -> Array:
    """Rows of node, code point, child and the id that ends there. It is built one depth at a time."""
    spellings = [piece for group in pieces.values() for piece in group]
    ids = np.array([number for group in pieces.values() for number in group.values()], np.int64)
    nodes = np.repeat(list(pieces), [len(group) for group in pieces.values()]).astype(np.int64)
    codes = np.frombuffer("".join(spellings).encode("utf-32-le"), "<u4")
    borders = offsets_of(list(map(len, spellings)))
    lengths, levels, node_count = np.diff(borders), [np.zeros((0, 4), np.int64)], len(Root)
    longer = np.arange(len(spellings))
    for depth in range(lengths.max(initial=0)):
        longer = longer[lengths[longer] > depth]
        keys, edge_of = np.unique(nodes[longer] << 32 | codes[borders[longer] + depth], return_inverse=True)
        edges = np.column_stack([keys >> 32, keys & NONE, node_count + np.arange(len(keys)), np.full(len(keys), NONE)])
        ends_here = lengths[longer] == depth + 1
        edges[edge_of[ends_here], 3] = ids[longer[ends_here]]
        nodes[longer] = node_count + edge_of
        node_count += len(keys)
        levels.append(edges)
    return np.concatenate(levels).astype(np.uint32)


def _hashed(rows: Array) -> Array:
    return np.frombuffer(kernels.hash_pairs(rows.ravel()), np.uint32)
