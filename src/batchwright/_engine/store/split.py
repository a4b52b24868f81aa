"""`split`: each document draws a lot from its input and the seed, and the lowest lots are held out.

The input is the text without its label, or the prompt without its answers. Hashes and lots decide what a model is
trained on, so they may never change.
"""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import xxhash

from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import Documents, hash_documents
from batchwright._engine.core.errors import ArgumentError, brief, check_integer, counted, warn
from batchwright._engine.core.features import (
    IDS,
    LOSS_MASK,
    MAIN,
    MEDIA,
    TARGET,
    Chunk,
    Features,
    Field,
    Track,
    decode_values,
)
from batchwright._engine.core.hashing import derive_keys, make_key
from batchwright._engine.core.jobs import progress
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.store.metadata import distinct_values, find_field
from batchwright._engine.store.views import ViewDocuments, as_view, groups_of, view_of
from batchwright._engine.tokenizer.vocabulary import Normaliser, normaliser_of

_PLAIN = Features((Track(MAIN, {IDS: "int32"}),))

SplitBy = str | tuple[str, str] | None

_DOCUMENT = "document"
_LOTS = 2**64
_NO_CHANCE = 1e-9
_FEW_VALUES = 10


def split(documents: Documents, held_out: float, seed: int, by: SplitBy) -> tuple[ViewDocuments, ViewDocuments]:
    is_count = _is_count(held_out, len(documents))
    seed = check_integer("seed", seed, None)
    field, by_document = _read_by(documents, by)
    inputs = _hash_contents(documents) if by_document else _by_media(documents, _hash_inputs(documents))
    groups = inputs if field is None else _hash_values(documents, field, inputs)

    # An earlier split with this seed has taken the lots at one end. A count does not mind, but a share draws anew.
    draw = {"seed": seed, "by": field and field.name}
    repeats, lots = as_view(documents).splits.count(draw), _draw_lots(groups, seed, 0)
    is_spent = not is_count and (repeats > 0 or _were_split_before(lots))
    repeat = max(repeats, 1) if is_spent and not by_document else 0
    if repeat:
        lots = _draw_lots(groups, seed, repeat)
    is_held = _lowest(lots, held_out, is_count)

    if field is not None and not by_document and _share_any(inputs[is_held], inputs[~is_held]):
        joined = _joined_groups(groups, inputs)
        _refuse_a_giant(groups, joined, field.name)
        lots = _draw_lots(joined, seed, repeat)
        is_held = _lowest(lots, held_out, is_count)

    advice = None
    if is_spent and by_document:
        advice = f"These documents are one side of an earlier split with seed={seed}; give this one another seed."
    if is_held.all() or not is_held.any():
        side = "for training" if is_held.all() else "held out"
        advice = advice or _why_one_sided(documents, lots, field)
        raise ArgumentError(f"held_out={held_out} leaves none of the {len(documents):,} documents {side}. {advice}")
    if advice:
        warn(f"This split holds out {is_held.mean():.1%} of the documents, not {float(held_out):.1%}. {advice}")
    del inputs, groups, lots  # Each takes as much memory as the views will.
    train, held = (
        view_of(documents, np.flatnonzero(side), Count.OTHER_SIDE_DOCUMENTS, split=draw) for side in (~is_held, is_held)
    )
    return train, held


def _why_one_sided(documents: Documents, lots: Array, field: Field | None) -> str:
    if lots.min() < lots.max():
        return "Give another share or seed, or a count such as held_out=1."
    if field is not None:
        return f"All of them have the same {brief(field.name)}."
    if np.ptp(_hash_contents(documents)) == 0:
        return "All of them are equal."
    return "All of them have the same input. To part its labels or answers, give by='document'."


def _read_by(documents: Documents, by: object) -> tuple[Field | None, bool]:
    """The field that groups the documents, and whether their whole content counts in place of their input."""
    if isinstance(by, tuple | list) and len(by) == 2 and by[1] == _DOCUMENT:
        return find_field(documents, by[0]), True
    if by == _DOCUMENT and all(field.name != by for field in documents.features.metadata):
        return None, True
    return None if by is None else find_field(documents, by), False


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


def _hash_all(documents: Documents, groups: Iterable[range], hash_group: Callable[[range], Array]) -> Array:
    hashes = np.empty(len(documents), np.uint64)
    with progress("Splitting", len(documents)) as reach:
        for group in groups:
            hashes[group.start : group.stop] = hash_group(group)
            reach(group.stop)
    return hashes


def _hash_contents(documents: Documents) -> Array:
    """Hash all of each document's columns and values."""
    return _hash_all(documents, groups_of(len(documents)), lambda group: documents.hashes(group)[:, 0])


def _hash_inputs(documents: Documents) -> Array:
    """Hash each document's first track, up to its first target."""
    features = documents.features
    if features.column_types.keys() == {IDS} and not features.values:
        return _hash_contents(documents)
    normaliser = normaliser_of(documents.tokenizer, documents.tokenizer_file) if features.has_loss_mask else None
    chunks, track = list(documents.chunk_ranges(range(len(documents)))), features.tracks[0].name
    prompts = _hash_all(documents, chunks, lambda group: _hash_prompts(documents.read(group), track, normaliser))
    common = _majority(prompts)
    if common is None:
        return prompts
    # What most documents begin with is a greeting or an instruction, and their inputs follow it.
    contexts = _hash_all(documents, chunks, lambda group: _hash_context(documents.read(group), features))
    return np.where(prompts == common, contexts, prompts)


def _by_media(documents: Documents, inputs: Array) -> Array:
    """Where a document has pictures or a clip, they are its input. Documents that share any get one hash."""
    pairs = [
        (number, int(key[:16], 16))
        for group in (groups_of(len(documents)) if documents.features.processor else ())
        for number, keys in zip(group, decode_values(documents.values(group, MEDIA)), strict=True)
        for key in keys
    ]
    if pairs:
        owners, keys = np.array(pairs, np.uint64).T
        inputs[owners] = _joined_groups(keys, owners)
    return inputs


def _majority(hashes: Array) -> np.uint64 | None:
    """The hash that over half of the documents have, if there is one."""
    median: np.uint64 = np.partition(hashes, len(hashes) // 2)[len(hashes) // 2]
    return median if 2 * np.count_nonzero(hashes == median) > len(hashes) else None


def _hash_prompts(chunk: Chunk, track: str, normaliser: Normaliser | None) -> Array:
    """Hash the ids before each document's first target. One that has no prompt, or no target, counts whole."""
    ids, mask = chunk.tracks[track][IDS], chunk.tracks[track].get(LOSS_MASK)
    if mask is None:
        return _hash(ids)
    starts, ends = ids.offsets[:-1], ids.offsets[1:]
    targets = np.append(np.flatnonzero(mask.values), len(mask.values))
    stops = targets[targets.searchsorted(starts)]
    has_prompt = (starts < stops) & (stops < ends)
    if normaliser:
        # A prompt's last spaces and punctuation merge with the first token of some answers, and not of others.
        word_ends = np.append(0, np.flatnonzero(normaliser.has_letters.take(ids.values, mode="clip")) + 1)
        trimmed = word_ends[word_ends.searchsorted(stops, side="right") - 1]
        stops = np.where(trimmed > starts, trimmed, stops)
    lengths = np.where(has_prompt, stops, ends) - starts
    return _hash(Ragged(ids.values[ranges(starts, lengths)], offsets_of(lengths)))


def _hash_context(chunk: Chunk, features: Features) -> Array:
    """Hash all tokens that are no targets. Where that is only the first, which no model predicts, hash all."""
    hashes = np.zeros(len(chunk), np.uint64)
    # The sides of a preference pair have one context.
    tracks = features.tracks[:1] if features.has_loss_mask else features.tracks
    for columns in (chunk.tracks[track.name] for track in tracks if track.name != TARGET):
        ids = columns[IDS]
        if LOSS_MASK in columns:
            is_context = ~columns[LOSS_MASK].values
            is_context |= (np.diff(offsets_of(is_context)[ids.offsets]) <= 1).repeat(ids.lengths)
            ids = Ragged(ids.values[is_context], offsets_of(is_context)[ids.offsets])
        hashes = hashes * np.uint64(3) + _hash(ids)
    return hashes


def _hash(ids: Ragged) -> Array:
    return hash_documents(Chunk({MAIN: {IDS: ids}}), _PLAIN)[:, 0]


def _draw_lots(hashes: Array, seed: int, repeat: int) -> Array:
    key, lots = make_key("split", seed, repeat) if repeat else make_key("split", seed), np.empty_like(hashes)
    for group in groups_of(len(hashes)):
        lots[group.start : group.stop] = derive_keys(key, hashes[group.start : group.stop])
    return lots


def _hash_values(documents: Documents, field: Field, otherwise: Array) -> Array:
    """Hash each document's value in a field. One that has none keeps its hash in `otherwise`."""

    def hash_group(group: range) -> Array:
        values, indices = distinct_values(documents, field, group)
        is_present = np.array([value is not None for value in values])
        encoded = (msgspec.json.encode(_canonical(value)) for value in values)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(values))
        return np.where(is_present[indices], hashes[indices], otherwise[group.start : group.stop])

    return _hash_all(documents, groups_of(len(documents)), hash_group)


def _canonical(value: Any) -> Any:
    """Turn whole floats into ints, so that 1.0 is hashed as 1 is."""
    if type(value) is list:
        return list(map(_canonical, value))
    return int(value) if type(value) is float and value.is_integer() else value


def _share_any(first: Array, second: Array) -> bool:
    first, second = np.sort(first), np.sort(second)
    return len(first) > 0 and bool(np.any(first.take(first.searchsorted(second), mode="clip") == second))


def _joined_groups(groups: Array, inputs: Array) -> Array:
    """Groups that share an input become one, under the lowest of their hashes."""
    order = inputs.argsort()
    links = np.flatnonzero(inputs[order[1:]] == inputs[order[:-1]])
    leaders = _leaders(set(zip(groups[order[links]].tolist(), groups[order[links + 1]].tolist(), strict=True)))
    if not leaders:
        return groups
    old, new = np.array(sorted(leaders.items()), np.uint64).T
    places = old.searchsorted(groups).clip(max=len(old) - 1)
    return np.where(old[places] == groups, new[places], groups)


def _refuse_a_giant(groups: Array, joined: Array, name: str) -> None:
    """Refuse a group that joining has made of most documents. A page such as "Not found" may stand on every site."""
    if (largest := _majority(joined)) is not None and len(np.unique(groups[joined == largest])) > _FEW_VALUES:
        raise ArgumentError(
            f"Equal inputs stand under several values of {brief(name)}, and tie {np.sum(joined == largest):,} of the "
            f"{len(groups):,} documents to one side. Call deduplicate() first, or let equal inputs fall on both "
            f"sides with by=({brief(name)}, 'document')."
        )


def _leaders(links: set[tuple[int, int]]) -> dict[int, int]:
    """Union-find: each member of a connected set but the lowest, with the lowest."""
    parents: dict[int, int] = {}

    def root(member: int) -> int:
        while (parent := parents.get(member, member)) != member:
            parents[member] = parents.get(parent, parent)
            member = parents[member]
        return member

    for link in links:
        low, high = sorted(map(root, link))
        if low != high:
            parents[high] = low
    return {member: root(member) for member in list(parents)}


def _lowest(lots: Array, held_out: float, is_count: bool) -> Array:
    """Which lots are held out. Equal ones that straddle a count all are, unless that would leave nothing else."""
    if not is_count:
        return lots < np.uint64(int(float(held_out) * _LOTS))
    count = int(held_out)
    highest = np.partition(lots, count - 1)[count - 1]
    is_held: Array = lots < highest if highest == lots.max() else lots <= highest
    return is_held


def _were_split_before(lots: Array) -> bool:
    """Whether the lots lie closer together than chance allows. That shows a split which the store does not list."""
    spread = (int(lots.max()) - int(lots.min())) / _LOTS

    def is_unlikely(distinct: int) -> bool:
        return distinct * spread ** (distinct - 1) < _NO_CHANCE

    return is_unlikely(len(lots)) and is_unlikely(len(np.unique(lots)))
