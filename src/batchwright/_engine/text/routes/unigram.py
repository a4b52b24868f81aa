"""A Unigram model's best segmentation of many plain ASCII words at once.

Source code, paths and numbers bring new words without end, and the library spends over a microsecond on each of their
characters. Scores are added and compared in the library's order, so ties fall the same way.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.text.pipeline import Tree, kinds_of, steps_of
from batchwright._engine.text.reference import ReferenceEngine

# Here a space spells the mark that begins a word. The last letter ends the text, and matches nothing.
_FIRST_LETTER, _LETTERS = ord(" "), 96
_PLAIN = "".join(map(chr, range(ord("!"), ord("~") + 1)))
_END = "\x7f"
_UNKNOWN_PENALTY = 10.0
_LONGEST_WORD, _LONGEST_PIECE = 96, 32
_FEWEST_WORDS, _WORDS_AT_ONCE = 256, 1 << 13


def _letters(text: str) -> Array:
    return np.frombuffer(text.encode("ascii"), np.uint8) - np.uint8(_FIRST_LETTER)


@dataclass(frozen=True)
class Trie:
    """State 0 is a dead end, and 1 the root. A state that ends no piece has the score minus infinity."""

    moves: Array  # By `state * _LETTERS + letter`.
    ids: Array
    scores: Array
    depth: int

    @classmethod
    def of(cls, pieces: dict[str, tuple[int, float]]) -> "Trie":
        letters, borders = _letters("".join(pieces)), offsets_of(list(map(len, pieces)))
        lengths = np.diff(borders)
        states, count, levels = np.ones(len(pieces), np.int64), 2, []
        for depth in range(lengths.max()):
            longer = np.flatnonzero(lengths > depth)
            moves, which = np.unique(states[longer] * _LETTERS + letters[borders[longer] + depth], return_inverse=True)
            states[longer] = count + which
            levels.append(moves)
            count += len(moves)
        trie = cls(
            np.zeros(count * _LETTERS, np.int32), np.zeros(count, np.uint32), np.full(count, -np.inf), len(levels)
        )
        trie.moves[np.concatenate(levels)] = np.arange(2, count)
        trie.ids[states], trie.scores[states] = zip(*pieces.values(), strict=True)
        return trie

    def matches(self, letters: Array) -> Array:
        """For each letter, the states of the stretches that end with it, longest first."""
        found = np.zeros((len(letters), self.depth), np.int32)
        lasts, states = np.arange(len(letters)), np.ones(len(letters), np.int32)
        for column in reversed(range(self.depth)):
            states = self.moves[states * _LETTERS + letters[lasts]]
            alive = np.flatnonzero(states)
            lasts, states = lasts[alive], states[alive]
            found[lasts, column] = states
            lasts += 1
        return found


class PlainUnigram:
    def __init__(self, model: Tree, mark: str, added: re.Pattern[str]) -> None:
        self._vocabulary, self._unknown, self._mark, self._added = model["vocab"], model["unk_id"], mark, added

    @classmethod
    def for_pipeline(cls, tree: Tree, reference: ReferenceEngine, added: re.Pattern[str]) -> "PlainUnigram | None":
        """None unless the model gets a plain word as it is, behind a mark."""
        model = tree["model"]
        if model["type"] != "Unigram" or model["unk_id"] is None or model.get("byte_fallback"):
            return None
        if kinds_of(tree["pre_tokenizer"]) != ["WhitespaceSplit", "Metaspace"] or reference.normalize(_PLAIN) != _PLAIN:
            return None
        spacing = steps_of(tree["pre_tokenizer"])[1]
        if spacing["prepend_scheme"] != "always" or spacing["replacement"].isascii():
            return None
        return cls(model, spacing["replacement"], added)

    @staticmethod
    def pays_for(words: int) -> bool:
        return words >= _FEWEST_WORDS

    def refuses(self, words: Sequence[str]) -> list[bool]:
        longest = _LONGEST_WORD if self._trie.depth <= _LONGEST_PIECE else 0
        return [len(word) > longest or not self._is_plain(word) for word in words]

    def __call__(self, words: Sequence[str]) -> Ragged:
        """An empty word gives ids that mean nothing."""
        parts = [self._segment(words[first : first + _WORDS_AT_ONCE]) for first in range(0, len(words), _WORDS_AT_ONCE)]
        return Ragged.joined(parts)

    def _is_plain(self, word: str) -> bool:
        return word.isascii() and word.isprintable() and " " not in word and self._added.search(word) is None

    @cached_property
    def _trie(self) -> Trie:
        unknown = (self._unknown, min(score for _, score in self._vocabulary) - _UNKNOWN_PENALTY)
        pieces = dict.fromkeys(" " + _PLAIN, unknown)
        for number, (piece, score) in enumerate(self._vocabulary):
            body = piece.removeprefix(self._mark)
            if piece and self._is_plain(body):
                pieces[body if body == piece else " " + body] = (number, score)
        return Trie.of(pieces)

    def _segment(self, words: Sequence[str]) -> Ragged:
        trie = self._trie
        letters = _letters(" " + " ".join(words) + _END)
        borders = offsets_of(np.fromiter(map(len, words), np.int64, len(words)) + 1)
        matches = trie.matches(letters)
        columns = self._best_last_pieces(matches, borders)
        # Walk back from each word's end, piece by piece.
        ends_a_piece = np.zeros(len(letters), bool)
        firsts, lasts = borders[:-1], borders[1:] - 1
        while len(lasts):
            ends_a_piece[lasts] = True
            lasts = lasts - (trie.depth - columns[lasts])
            firsts, lasts = firsts[lasts >= firsts], lasts[lasts >= firsts]
        lasts = np.flatnonzero(ends_a_piece)
        ids = trie.ids[matches[lasts, columns[lasts]]]
        # Unknown letters in a row are one token.
        is_fused = np.zeros(len(ids), bool)
        is_fused[1:] = (ids[1:] == self._unknown) & (ids[:-1] == self._unknown)
        is_fused[lasts.searchsorted(borders[:-1])] = False
        return Ragged(ids[~is_fused], lasts[~is_fused].searchsorted(borders))

    def _best_last_pieces(self, matches: Array, borders: Array) -> Array:
        """For each letter, the column of `matches` that ends the best segmentation of its word up to there."""
        depth, lengths = self._trie.depth, np.diff(borders)
        longest_first = np.argsort(-lengths, kind="stable")
        firsts, lengths = borders[longest_first], lengths[longest_first]
        # Column `depth - 1 + n` is the best score of a word's first n letters.
        best = np.zeros((len(firsts), depth + lengths[0]))
        columns = np.zeros(len(matches), np.int64)
        for place in range(lengths[0]):
            words = np.count_nonzero(lengths > place)
            lasts = firsts[:words] + place
            totals = self._trie.scores.take(matches.take(lasts, axis=0))
            totals += best[:words, place : place + depth]
            columns[lasts] = chosen = totals.argmax(axis=1)
            best[:words, place + depth] = totals[np.arange(words), chosen]
        return columns
