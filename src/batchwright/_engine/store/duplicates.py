"""`deduplicate`: the documents that equal an earlier one. Hashes only propose them, and their contents decide."""

import numpy as np

from batchwright._engine.core.notices import Notice
from batchwright._engine.core.progress import progress
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.numbering import groups_of
from batchwright._engine.store.view import ViewDocuments, view_without


def deduplicate(documents: StoredDocuments) -> ViewDocuments:
    return view_without(documents, find_duplicates(documents), Notice.DUPLICATE_DOCUMENTS)


def count_duplicates(documents: StoredDocuments) -> int:
    return len(find_duplicates(documents))


def find_duplicates(documents: StoredDocuments) -> Array:
    """The numbers of the documents whose columns and values all equal an earlier one's, in no order."""
    numbers, keys = _sharing_keys(documents)
    found = [np.zeros(0, np.int64)]
    # Each is compared with the first of its key. Those that differ from it are then compared among themselves.
    while len(numbers):
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = numbers[is_first][is_first.cumsum() - 1][~is_first]
        numbers, keys = numbers[~is_first], keys[~is_first]
        is_equal = _are_equal(documents, numbers, firsts)
        found.append(numbers[is_equal])
        numbers, keys = numbers[~is_equal], keys[~is_equal]
    return np.concatenate(found)


def _sharing_keys(documents: StoredDocuments) -> tuple[Array, Array]:
    """The documents whose hashes begin as another's does, and those beginnings, sorted by key and then by number.

    Each one's number takes the place of its hash's last bits. That needs 8 bytes for a document, and no `argsort`.
    """
    bits = np.uint64(len(documents).bit_length())
    entries = np.empty(len(documents), np.uint64)
    with progress("Hashing", len(documents)) as reach:
        for group in groups_of(len(documents)):
            numbers = np.arange(group.start, group.stop, dtype=np.uint64)
            entries[group.start : group.stop] = documents.hashes(group)[:, 0] << bits | numbers
            reach(group.stop)
    entries.sort()
    is_shared = np.zeros(len(entries), bool)
    for group in groups_of(len(entries)):
        keys = entries[group.start : group.stop + 1] >> bits
        pairs = group.start + np.flatnonzero(keys[1:] == keys[:-1])
        is_shared[pairs] = is_shared[pairs + 1] = True
    shared = entries[is_shared]
    keys = shared >> bits
    return (shared - (keys << bits)).astype(np.int64), keys


def _are_equal(documents: StoredDocuments, left: Array, right: Array) -> Array:
    is_equal, contents = np.ones(len(left), bool), documents.contents
    for track in contents.tracks:
        is_equal &= documents.lengths(left, track.name) == documents.lengths(right, track.name)
    pairs, done = np.flatnonzero(is_equal), 0
    pairs = pairs[left[pairs].argsort()]  # One side, at least, is then read in stored order.
    with progress("Comparing", len(pairs)) as reach:
        for numbers in documents.in_chunks(left[pairs]):
            own = pairs[done : done + len(numbers)]
            ours, theirs = (documents.read(side[own]) for side in (left, right))
            for (_, column), (_, other) in zip(ours.columns(contents), theirs.columns(contents), strict=True):
                is_equal[own] &= _same_sequences(column, other)
            for name, lines in ours.values.items():
                is_equal[own] &= _same_sequences(lines, theirs.values[name])
            reach(done := done + len(own))
    return is_equal


def _same_sequences(left: Ragged, right: Ragged) -> Array:
    is_same: Array = left.lengths == right.lengths
    comparable = np.flatnonzero(is_same)
    if len(comparable) < len(left):
        left, right = left.take(comparable), right.take(comparable)
    # Floats are compared by their bits, as they are hashed, so that NaN equals itself.
    ours, theirs = (own.view("u4") if own.dtype.kind == "f" else own for own in (left.values, right.values))
    is_same[comparable[left.owners(np.flatnonzero(ours != theirs))]] = False
    return is_same
