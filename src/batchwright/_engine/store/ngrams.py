"""Runs of `n` consecutive ids, and an index that finds those of one store among any ids."""

import numpy as np

from batchwright._engine.core.ragged import Array, Ragged

_BASE = 0x9E3779B97F4A7C15
_BLOCK_TOKENS = 1 << 15  # So that the passes over a block stay in the processor's cache.
_SLOTS_PER_NGRAM = 32
_MAX_SLOT_BITS = 28


def hash_ngrams(ids: Array, n: int) -> Array:
    """A polynomial of the `n` ids from each place on. Each pass doubles the width, so there are about log n."""
    singles = ids.astype(np.uint64)
    singles *= np.uint64(_BASE)
    hashes, width = singles, 1
    for bit in f"{n:b}"[1:]:
        hashes, width = _joined(hashes, width, hashes, width), 2 * width
        if bit == "1":
            hashes, width = _joined(hashes, width, singles, 1), width + 1
    return hashes


def _joined(left: Array, left_width: int, right: Array, right_width: int) -> Array:
    right = right[left_width:]
    hashes: Array = left[: len(right)] * np.uint64(pow(_BASE, right_width, 2**64))
    hashes += right
    return hashes


class NgramIndex:
    """The n-grams that lie within one of some sequences. A hash only proposes a match, and the ids decide."""

    def __init__(self, sequences: Ragged, n: int) -> None:
        self._ids, self._n = sequences.values, n
        hashes = hash_ngrams(self._ids, n)
        places = np.flatnonzero(np.arange(n, len(self._ids) + n) <= sequences.offsets[1:].repeat(sequences.lengths))
        places = places[hashes[places].argsort(kind="stable")]
        hashes = hashes[places]
        repeats = np.flatnonzero(hashes[1:] == hashes[:-1]) + 1
        repeats = repeats[self._are_equal(self._ids, places[repeats], places[repeats - 1])]
        self._hashes, self._places = np.delete(hashes, repeats), np.delete(places, repeats)
        # A table of the hashes' first bits spares nearly all ids the search.
        bits = min((len(self._hashes) * _SLOTS_PER_NGRAM + 1).bit_length(), _MAX_SLOT_BITS)
        self._shift, self._is_taken = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._is_taken[self._slots(self._hashes)] = True

    def first_matches(self, sequences: Ragged) -> tuple[Array, Array]:
        """For each sequence that holds one of the n-grams: where in its values the first begins, and where in ours."""
        ids, n, found = sequences.values, self._n, [np.zeros((2, 0), np.int64)]
        for start in range(0, len(ids) - n + 1, _BLOCK_TOKENS):
            hashes = hash_ngrams(ids[start : start + _BLOCK_TOKENS + n - 1], n)
            likely = np.flatnonzero(self._is_taken.take(self._slots(hashes)))
            matches = self._confirmed(ids, start + likely, hashes[likely])
            found.append(_first_within_each(sequences, matches, n))
        theirs, ours = _first_within_each(sequences, np.concatenate(found, axis=1), n)
        return theirs, ours

    def _slots(self, hashes: Array) -> Array:
        slots: Array = (hashes >> self._shift).view(np.int64)
        return slots

    def _confirmed(self, ids: Array, places: Array, hashes: Array) -> Array:
        """Two rows: those of `places` that match, and what they match. Unequal n-grams may share a hash."""
        order = hashes.argsort()  # A search for sorted values is several times faster.
        places, hashes = places[order], hashes[order]
        entries, found = self._hashes.searchsorted(hashes), [np.zeros((2, 0), np.int64)]
        while len(places):
            is_proposed = (entries < len(self._hashes)) & (self._hashes.take(entries, mode="clip") == hashes)
            places, hashes, entries = places[is_proposed], hashes[is_proposed], entries[is_proposed]
            is_equal = self._are_equal(ids, places, self._places[entries])
            found.append(np.stack([places, self._places[entries]])[:, is_equal])
            places, hashes, entries = places[~is_equal], hashes[~is_equal], entries[~is_equal] + 1
        return np.concatenate(found, axis=1)

    def _are_equal(self, ids: Array, theirs: Array, ours: Array) -> Array:
        is_equal = np.ones(len(theirs), bool)
        for step in range(self._n if len(theirs) else 0):
            is_equal &= ids[step:][theirs] == self._ids[step:][ours]
        return is_equal


def _first_within_each(sequences: Ragged, matches: Array, n: int) -> Array:
    """Of each sequence, the first match that does not run on into the next."""
    matches = matches[:, matches[0].argsort()]
    owners = sequences.owners(matches[0])
    within = np.flatnonzero(matches[0] + n <= sequences.offsets[owners + 1])
    return matches[:, within[np.diff(owners[within], prepend=-1) > 0]]
