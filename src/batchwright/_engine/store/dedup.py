"""`deduplicate`, and how its choice changes when an update adds copies of old documents."""

import numpy as np

from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.jobs import progress
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.shards import PreparedDocuments
from batchwright._engine.store.views import Numbering, ViewDocuments, as_view, groups_of, view_without


def deduplicate(documents: Documents) -> ViewDocuments:
    duplicates, firsts = _find_duplicates(documents)
    kept = Numbering(firsts[duplicates.argsort()]) if documents.last_added else None
    return view_without(documents, duplicates, Count.DUPLICATE_DOCUMENTS, kept=kept)


def count_duplicates(documents: Documents) -> int:
    return len(_find_duplicates(documents)[0])


def _find_duplicates(documents: Documents) -> Array:
    """Two rows: the documents whose columns and values all equal an earlier one's, and the first such one of each.

    Hashes only propose them, and their contents decide.
    """
    numbers, keys = _sharing_keys(documents)
    found = [np.zeros((2, 0), np.int64)]
    # Each is compared with the first of its key. Those that differ from it are then compared among themselves.
    while len(numbers):
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = numbers[is_first][is_first.cumsum() - 1][~is_first]
        numbers, keys = numbers[~is_first], keys[~is_first]
        is_equal = _are_equal(documents, numbers, firsts)
        found.append(np.stack([numbers[is_equal], firsts[is_equal]]))
        numbers, keys = numbers[~is_equal], keys[~is_equal]
    return np.concatenate(found, axis=1)


def _sharing_keys(documents: Documents) -> tuple[Array, Array]:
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


def _are_equal(documents: Documents, left: Array, right: Array) -> Array:
    is_equal, features = np.ones(len(left), bool), documents.features
    for track in features.tracks:
        is_equal &= documents.lengths(left, track.name) == documents.lengths(right, track.name)
    pairs, done = np.flatnonzero(is_equal), 0
    pairs = pairs[left[pairs].argsort()]  # One side, at least, is then read in stored order.
    with progress("Comparing", len(pairs)) as reach:
        for numbers in documents.in_chunks(left[pairs]):
            chosen = pairs[done : done + len(numbers)]
            ours, theirs = (documents.read(side[chosen]) for side in (left, right))
            for (_, column), (_, other) in zip(ours.columns(features), theirs.columns(features), strict=True):
                is_equal[chosen] &= _same_sequences(column, other)
            for name, lines in ours.values.items():
                is_equal[chosen] &= _same_sequences(lines, theirs.values[name])
            done += len(chosen)
            reach(done)
    return is_equal


def _same_sequences(left: Ragged, right: Ragged) -> Array:
    is_same: Array = left.lengths == right.lengths
    comparable = np.flatnonzero(is_same)
    if len(comparable) < len(left):
        left, right = left.take(comparable), right.take(comparable)
    # Floats are compared by their bits, as they are hashed, so that NaN equals itself.
    ours, theirs = (
        side.view(f"u{side.itemsize}") if side.dtype.kind == "f" else side for side in (left.values, right.values)
    )
    is_same[comparable[left.owners(np.nonzero(ours != theirs)[0])]] = False
    return is_same


def documents_as_of(documents: Documents, time: int) -> Array:
    """The documents that a store or view held after the update at `time`, in the order of that time.

    Where `deduplicate` has since kept a newer copy in place of one of them, that copy stands in for it.
    """
    is_old = documents.added_at(range(len(documents))) <= time
    old, (before, copies, added) = np.flatnonzero(is_old), replaced_documents(documents).T
    rows = np.flatnonzero((added <= time) & ~is_old[copies])
    rows = np.sort(rows[np.unique(copies[rows], return_index=True)[1]])
    return np.insert(old, old.searchsorted(before[rows], side="right"), copies[rows])


def replaced_documents(documents: Documents) -> Array:
    """List the duplicates that were left out for a copy which a later update added, in stored order.

    Each row holds the document after which the duplicate stood, its copy, and the time at which it was added.
    """
    view = as_view(documents)
    table = np.zeros((0, 3), np.int64)
    for first, parent in zip(view.first_of_parents, view.parents, strict=True):
        if isinstance(parent, PreparedDocuments):
            table = np.concatenate([table, parent.replaced() + np.array([first, first, 0])])
    for omission in view.omissions:
        if omission.kept:
            duplicates, copy_of = omission.numbers.listed(), np.arange(len(view.source))
            copy_of[duplicates] = omission.kept.listed()
            table = np.concatenate([np.column_stack([duplicates, duplicates, view.source.added_at(duplicates)]), table])
            table[:, 1] = copy_of[table[:, 1]]  # This step may also have left out the copy that an earlier one kept.
    before, copies, added = table[table[:, 0].argsort(kind="stable")].T
    numbers = view.numbering.listed()
    table = np.column_stack([numbers.searchsorted(before, side="right") - 1, numbers.searchsorted(copies), added])
    is_in_view = numbers.take(table[:, 1], mode="clip") == copies
    return table.compress(is_in_view & (added < view.source.added_at(copies)), axis=0)
