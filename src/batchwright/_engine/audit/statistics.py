"""The numbers of a report. Memory stays bounded: the store is read a chunk or a group at a time."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.order.permutation import make_key, permute
from batchwright._engine.packing.best_fit import best_fit
from batchwright._engine.packing.overflow import groups
from batchwright._engine.store.store import Store

_PERCENTILES = (50, 90, 99)
_BINS_PER_DOUBLING = 4


def length_statistics(store: Store) -> dict[str, Any]:
    """For preference data, a pair is as long as its longer side."""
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


def row_statistics(store: Store, length: int, batch_size: int) -> dict[str, Any]:
    """What a row length costs. Long documents are split where `pack` does so by default, and else dropped."""
    sums: Counter[str] = Counter()
    for first, lengths in groups(store):
        long = lengths > length
        sums["longer_documents"] += int(long.sum())
        for prefix in store.prefixes:
            side = store.lengths(first, first + len(lengths), prefix)
            sums["tokens"] += int(side.sum())
            sums["lost_by_truncating"] += int(np.maximum(side - length, 0).sum())
            sums["lost_by_dropping"] += int(side[long].sum())
            whole_rows, tails = np.divmod(side[~long] if store.has_loss_mask else side, length)
            whole, tails = int(whole_rows.sum()), tails[tails > 0]
            sums["kept"] += whole * length + int(tails.sum())
            sums["padded_rows"] += whole + len(tails)
            sums["packed_rows"] += whole + len(best_fit(tails, length)[1]) - 1
            sums["batch_slots"] += _slots_in_shuffled_batches(tails, whole, length, batch_size)
    pairs, kept = len(store.prefixes) > 1, sums["kept"]
    return {
        "length": length,
        **{name: sums[name] for name in ("longer_documents", "lost_by_truncating", "lost_by_dropping")},
        "packed_rows": None if pairs else sums["packed_rows"],
        "packed_fill": None if pairs else kept / max(sums["packed_rows"] * length, 1),
        "padded_rows": sums["padded_rows"] // len(store.prefixes),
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


def count_faults(store: Store, length: int, control_ids: Collection[int], unknown_id: int | None) -> dict[str, int]:
    """Count the unknown tokens, and the documents with each fault. A pair has a fault if either side has."""
    counts: Counter[str] = Counter()
    for chunk in store.chunks():
        sides = [
            _faults(store, chunk[f"{p}input_ids"], chunk.get(f"{p}loss_mask"), length, control_ids)
            for p in store.prefixes
        ]
        counts.update({name: int(np.any([side[name] for side in sides], axis=0).sum()) for name in sides[0]})
        for prefix in store.prefixes if unknown_id is not None else ():
            counts["unknown_tokens"] += int(np.count_nonzero(chunk[f"{prefix}input_ids"].values == unknown_id))
    return dict(counts)


def _faults(
    store: Store, ids: Ragged, mask: Ragged | None, length: int, control_ids: Collection[int]
) -> dict[str, Array]:
    starts, stops = ids.offsets[:-1], ids.offsets[1:]
    # A document's first token is never a target. A place past the end stands for "none".
    if mask is None:
        first, last = starts + 1, stops - 1
    else:
        places = np.concatenate([[-1], np.flatnonzero(mask.values), [len(mask.values)]])
        first, last = (
            places[places.searchsorted(starts + 1).clip(max=len(places) - 1)],
            places[places.searchsorted(stops) - 1],
        )
    trained = first < stops
    cut_bare = trained & (first - starts >= length)
    faults = {"no_targets": ~trained}
    if mask is not None:
        faults |= {"truncation_leaves_no_targets": cut_bare}
        faults |= {"truncation_cuts_the_end": trained & ~cut_bare & (last - starts >= length)}
    tokenizer, values = store.tokenizer, np.append(ids.values, [0, 0])
    if tokenizer and tokenizer.eos_id is not None:
        # A chat template may close its turns with a control token of its own.
        enders = [tokenizer.eos_id, *(control_ids if mask is not None else ())]
        faults["missing_eos"] = trained & ~np.isin(values[last], enders)
    if tokenizer and tokenizer.bos_id is not None:
        doubled = (values[starts] == tokenizer.bos_id) & (values[starts + 1] == tokenizer.bos_id)
        faults["doubled_bos"] = doubled & (ids.lengths > 1)
    return faults
