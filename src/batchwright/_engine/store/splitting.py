"""`split`: each document draws a lot from its content and the seed, and the lowest lots are held out.

The lots decide what a model is trained on, so they may never change.
"""

import numbers
from typing import Any

import msgspec
import numpy as np
import xxhash

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief, counted, warn
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.permutation import derive_keys, make_key
from batchwright._engine.core.progress import progress
from batchwright._engine.core.ragged import Array
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.joined import JoinedDocuments
from batchwright._engine.store.metadata import distinct_values, find_field
from batchwright._engine.store.numbering import groups_of
from batchwright._engine.store.view import ViewDocuments, as_view, view_of

_LOTS = 2**64
_NO_CHANCE = 1e-9


def split(
    documents: StoredDocuments, held_out: float, seed: int, by: str | None
) -> tuple[ViewDocuments, ViewDocuments]:
    is_count = _is_count(held_out, len(documents))
    seed = check_integer("seed", seed, None)
    if by is None:
        _warn_of_added_masks(as_view(documents).source)
    lots = _draw_lots(documents, seed, by)
    is_held = _lowest(lots, int(held_out)) if is_count else lots < np.uint64(int(float(held_out) * _LOTS))
    if not is_count and _were_split_before(lots):
        advice = f"These documents are one side of an earlier split with seed={seed}; give this one another seed."
        if is_held.any() and not is_held.all():
            warn(f"This split holds out {is_held.mean():.1%} of the documents, not {float(held_out):.1%}. {advice}")
    elif lots.min() == lots.max():
        advice = "All of them are equal." if by is None else f"All of them have the same {brief(by)}."
    else:
        advice = "Give another share or seed, or a count such as held_out=1."
    if is_held.all() or not is_held.any():
        side = "for training" if is_held.all() else "held out"
        raise ArgumentError(f"held_out={held_out} leaves none of the {len(documents):,} documents {side}. {advice}")
    del lots
    train, held = (view_of(documents, np.flatnonzero(own), Notice.OTHER_SIDE_DOCUMENTS) for own in (~is_held, is_held))
    return train, held


def _warn_of_added_masks(source: StoredDocuments) -> None:
    if isinstance(source, JoinedDocuments) and any(map(source.adds_mask_to, source.parents)):
        warn(
            "concat gave some of these documents a loss mask, so they fall on other sides than in a split of their "
            "own store. To keep an earlier validation set, split each store first, and join the sides."
        )


def _is_count(held_out: object, documents: int) -> bool:
    is_count = isinstance(held_out, numbers.Integral)
    if isinstance(held_out, bool) or not isinstance(held_out, numbers.Real):
        raise ArgumentError(f"held_out is {brief(held_out)}; give a share such as 0.01, or a count such as 1000.")
    if documents < 2:
        raise ArgumentError(f"The store has {counted(documents, 'document')}, so a side of any split would be empty.")
    if not 0 < float(held_out) < (documents if is_count else 1):
        raise ArgumentError(
            f"held_out is {held_out}, which would leave a side empty; give a share between 0 and 1, or a whole "
            f"number from 1 to {documents - 1:,}."
        )
    return is_count


def _draw_lots(documents: StoredDocuments, seed: int, by: str | None) -> Array:
    """A document that has no value in the field `by` draws by its content."""
    field = None if by is None else find_field(documents, by)
    key, lots = make_key("split", seed), np.empty(len(documents), np.uint64)
    with progress("Splitting", len(documents)) as reach:
        for group in groups_of(len(documents)):
            if field is None:
                hashes = documents.hashes(group)[:, 0]
            else:
                values, indices = distinct_values(documents, field, group)
                hashes = np.fromiter(map(_hash_value, values), np.uint64, len(values))[indices]
                is_missing = np.array([value is None for value in values])[indices]
                hashes[is_missing] = documents.hashes_at(group.start + np.flatnonzero(is_missing))[:, 0]
            lots[group.start : group.stop] = derive_keys(key, hashes)
            reach(group.stop)
    return lots


def _hash_value(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(_canonical(value)))


def _canonical(value: Any) -> Any:
    """1.0 equals 1."""
    if type(value) is list:
        return list(map(_canonical, value))
    return int(value) if type(value) is float and value.is_integer() else value


def _lowest(lots: Array, count: int) -> Array:
    """Equal lots that straddle the count are all held out, unless that would leave nothing else."""
    highest = np.partition(lots, count - 1)[count - 1]
    is_held: Array = lots < highest if highest == lots.max() else lots <= highest
    return is_held


def _were_split_before(lots: Array) -> bool:
    """Whether the lots lie closer together than chance allows, since those at one end are gone."""
    spread = (int(lots.max()) - int(lots.min())) / _LOTS

    def is_unlikely(distinct: int) -> bool:
        return distinct * spread ** (distinct - 1) < _NO_CHANCE

    return is_unlikely(len(lots)) and is_unlikely(len(np.unique(lots)))
