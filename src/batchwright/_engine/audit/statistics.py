"""The numbers of a report. Memory stays bounded: the store is read a chunk or a group at a time."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from batchwright._engine.audit.decoding import predicts_next_token
from batchwright._engine.batch.causal import target_mask
from batchwright._engine.batch.tasks import task_of
from batchwright._engine.core.contents import IDS, LOSS_MASK
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.permutation import make_key, permute
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.rows.best_fit import best_fit
from batchwright._engine.rows.overflow import groups
from batchwright._engine.store.base import StoredDocuments

_PERCENTILES = (50, 90, 99)
_BINS_PER_DOUBLING = 4


def length_statistics(store: StoredDocuments) -> dict[str, Any]:
    """A document is as long as its longest track."""
    tally: Counter[int] = Counter()
    for _, group in groups(store):
        values, counts = np.unique(group, return_counts=True)
        tally.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    lengths, counts = np.array(sorted(tally.items())).T
    reached = counts.cumsum()
    shortest, longest = int(lengths[0]), int(lengths[-1])
    steps = np.arange(longest.bit_length() * _BINS_PER_DOUBLING + 1) / _BINS_PER_DOUBLING
    # A bin ends on a power of two, so that a usual row length lies between two bins.
    tops = np.unique(np.floor(2**steps).astype(np.int64))
    bottoms = np.concatenate([[0], tops[:-1] + 1])
    documents = np.bincount(tops.searchsorted(lengths), counts, len(tops)).astype(np.int64)
    used = (tops >= shortest) & (bottoms <= longest)
    bins = np.stack([bottoms, tops, documents], axis=1)[used].tolist()
    return {
        "min": shortest,
        "mean": float((lengths * counts).sum() / len(store)),
        **{f"p{p}": int(lengths[reached.searchsorted(len(store) * p / 100)]) for p in _PERCENTILES},
        "max": longest,
        "histogram": [dict(zip(("from", "to", "documents"), entry, strict=True)) for entry in bins],
    }


def splits_by_default(store: StoredDocuments) -> bool:
    return task_of(store.contents) == "causal" and not store.contents.has_loss_mask


def row_statistics(store: StoredDocuments, length: int, batch_size: int) -> dict[str, Any]:
    """What a row length costs. Long documents are split where `pack` does so by default, and else dropped."""
    sums: Counter[str] = Counter()
    tracks = store.contents.tracks
    for group, lengths in groups(store):
        long = lengths > length
        sums["longer_documents"] += int(long.sum())
        for track in tracks:
            side = store.lengths(group, track.name)
            sums["tokens"] += int(side.sum())
            sums["lost_by_truncating"] += int(np.maximum(side - length, 0).sum())
            sums["lost_by_dropping"] += int(side[long].sum())
            whole_rows, tails = np.divmod(side if splits_by_default(store) else side[~long], length)
            whole, tails = int(whole_rows.sum()), tails[tails > 0]
            sums["kept"] += whole * length + int(tails.sum())
            sums["padded_rows"] += whole + len(tails)
            sums["packed_rows"] += whole + len(best_fit(tails, length)[1]) - 1
            sums["batch_slots"] += _slots_in_shuffled_batches(tails, whole, length, batch_size)
    only_pads, kept = task_of(store.contents) != "causal", sums["kept"]
    return {
        "length": length,
        **{name: sums[name] for name in ("longer_documents", "lost_by_truncating", "lost_by_dropping")},
        "packed_rows": None if only_pads else sums["packed_rows"],
        "packed_fill": None if only_pads else kept / max(sums["packed_rows"] * length, 1),
        "padded_rows": sums["padded_rows"] // len(tracks),
        "padded_fill": kept / max(sums["padded_rows"] * length, 1),
        "batch_padded_fill": kept / max(sums["batch_slots"], 1),
    }


def _slots_in_shuffled_batches(tails: Array, whole: int, length: int, batch_size: int) -> int:
    """Tokens and padding when each batch is padded to its longest row, from a sample of the rows."""
    rows = whole + len(tails)
    if rows == 0:
        return 0
    drawn = permute(np.arange(min(rows, 1 << 16)), rows, make_key("report"))
    sample = np.append(tails, length)[np.minimum(drawn, len(tails))]
    starts = np.arange(0, len(sample), batch_size)
    slots = np.maximum.reduceat(sample, starts) * np.diff(starts, append=len(sample))
    return round(int(slots.sum()) * rows / len(sample))


def count_faults(
    store: StoredDocuments, length: int, control_ids: Collection[int], unknown_id: int | None
) -> dict[Notice, int]:
    """Count the unknown tokens, and the documents with each fault. A pair has a fault if either side has."""
    counts: Counter[Notice] = Counter()
    for chunk in store.chunks():
        tracks = chunk.tracks.values()
        if predicts_next_token(store.contents):
            faults = [_faults(store, own[IDS], own.get(LOSS_MASK), length, control_ids) for own in tracks]
            counts.update({name: int(np.any([own[name] for own in faults], axis=0).sum()) for name in faults[0]})
        if unknown_id is not None:
            counts[Notice.UNKNOWN_TOKENS] += sum(int(np.count_nonzero(own[IDS].values == unknown_id)) for own in tracks)
    return dict(counts)


def _faults(
    store: StoredDocuments, ids: Ragged, mask: Ragged | None, length: int, control_ids: Collection[int]
) -> dict[Notice, Array]:
    starts, stops = ids.offsets[:-1], ids.offsets[1:]
    # Each document's first and last target. A place outside the document stands for "none".
    targets = np.flatnonzero(target_mask(ids.offsets, None if mask is None else mask.values))
    places = np.concatenate([[-1], targets, [len(ids.values)]])
    first, last = places[places.searchsorted(starts)], places[places.searchsorted(stops) - 1]
    trained = first < stops
    cut_bare = trained & (first - starts >= length)
    faults = {Notice.NO_TARGETS: ~trained}
    if mask is not None:
        faults |= {Notice.TRUNCATION_LEAVES_NO_TARGETS: cut_bare}
        faults |= {Notice.TRUNCATION_CUTS_THE_END: trained & ~cut_bare & (last - starts >= length)}
    tokenizer, values = store.tokenizer, np.append(ids.values, [0, 0])
    if tokenizer and tokenizer.eos_id is not None:
        # A chat template may close its turns with a control token of its own.
        enders = [tokenizer.eos_id, *(control_ids if mask is not None else ())]
        faults[Notice.MISSING_EOS] = trained & ~np.isin(values[last], enders)
    if tokenizer and tokenizer.bos_id is not None:
        doubled = (values[starts] == tokenizer.bos_id) & (values[starts + 1] == tokenizer.bos_id)
        faults[Notice.DOUBLED_BOS] = doubled & (ids.lengths > 1)
    return faults
