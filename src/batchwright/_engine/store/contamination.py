"""`decontaminate`: the documents that share text with a benchmark."""

from typing import NamedTuple

import numpy as np

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import counted, warn
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.progress import progress
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.store.agreement import check_same_tokenizer
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.ngrams import NgramIndex
from batchwright._engine.store.view import ViewDocuments, view_without

_MANY_DOCUMENTS = 100


class Overlap(NamedTuple):
    """Each document that shares `n` ids with another store, in order, and its first such place.

    `tracks` indexes its tracks. `others` holds a document of the other store that has those ids, and `too_short`
    counts the documents there that have no `n` ids in any track.
    """

    documents: Array
    tracks: Array
    offsets: Array
    others: Array
    too_short: int


def decontaminate(documents: StoredDocuments, other: StoredDocuments, n: int) -> ViewDocuments:
    overlap = find_overlap(documents, other, n)
    if len(overlap.documents) > max(len(documents) / 2, _MANY_DOCUMENTS):
        warn(
            f"{len(overlap.documents):,} of the {len(documents):,} documents share {counted(n, 'token')} with the "
            "other store. If a chat template or a prompt is common to both, prepare the other store as plain text, "
            "or raise n. `batchwright overlap` shows what they share."
        )
    counts = [(Notice.TOO_SHORT_TO_MATCH, overlap.too_short)]
    return view_without(documents, overlap.documents, Notice.CONTAMINATED_DOCUMENTS, counts)


def find_overlap(documents: StoredDocuments, other: StoredDocuments, n: int) -> Overlap:
    """Any track may match any track. `other` is held in memory."""
    n = check_integer("n", n, maximum=2**31 - 1)
    check_same_tokenizer({"the store": documents, "the other": other})
    sequences, owners = _all_sequences(other)
    too_short = len(other) - len(np.unique(owners[sequences.lengths >= n]))
    if too_short:
        warn(
            f"Of the other store's {counted(len(other), 'document')}, {too_short:,} cannot be matched, having fewer "
            f"than {counted(n, 'token')}. A smaller n would match more of them."
        )
    index, found = NgramIndex(sequences, n), [np.zeros((4, 0), np.int64)]
    with progress("Comparing", len(documents)) as reach:
        for group in documents.chunk_ranges(range(len(documents))):
            for track, ids in enumerate(documents.read_ids(group).values()):
                starts, in_other = index.first_matches(ids)
                local, others = ids.owners(starts), owners[sequences.owners(in_other)]
                offsets = starts - ids.offsets[local]
                found.append(np.stack([group.start + local, np.full_like(local, track), offsets, others]))
            reach(group.stop)
    matches = np.concatenate(found, axis=1)
    numbers, tracks, offsets, others = matches[:, np.unique(matches[0], return_index=True)[1]]
    return Overlap(numbers, tracks, offsets, others, too_short)


def _all_sequences(documents: StoredDocuments) -> tuple[Ragged, Array]:
    """The ids of every track of every document, and the document that each sequence belongs to."""
    values, lengths, owners = ([np.zeros(0, kind)] for kind in (np.uint16, np.int64, np.int64))
    for group in documents.chunk_ranges(range(len(documents))):
        for ids in documents.read_ids(group).values():
            values.append(ids.values)
            lengths.append(ids.lengths)
            owners.append(np.arange(group.start, group.stop))
    return Ragged(np.concatenate(values), offsets_of(np.concatenate(lengths))), np.concatenate(owners)
