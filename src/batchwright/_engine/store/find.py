"""`find`: the places where a text or a sequence of ids occurs."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from batchwright._engine.core.columns import as_array, check_ids
from batchwright._engine.core.documents import Documents, Origin, numbers_of
from batchwright._engine.core.errors import ArgumentError, StoreError, brief, check_integer
from batchwright._engine.core.progress import progress
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.views import as_view, groups_of
from batchwright._engine.tokenizer.search import speller_of
from batchwright._engine.tokenizer.spec import BYTES

_BLOCK_TOKENS = 1 << 18  # So that the second pass finds them in the processor's cache.


class StoredDocument(NamedTuple):
    """A document beneath all views: its store's fingerprint, its number there, and half of its content's hash."""

    fingerprint: str
    number: int
    content_hash: int


@dataclass(frozen=True, slots=True)
class Hit:
    """`length` tokens from `offset` on, in a document that came from `file` and `record`.

    `document` counts within the store or view that was searched, and `stored` identifies it in any other. `track` names
    the side of a document that has several, such as `"chosen"`, and is otherwise empty.
    """

    document: int
    offset: int
    file: str
    record: int
    length: int
    track: str
    stored: StoredDocument = field(repr=False, compare=False)


def find(documents: Documents, text_or_ids: object, limit: int | None) -> list[Hit]:
    limit = None if limit is None else check_integer("limit", limit)
    patterns = _patterns(documents, text_or_ids)
    hits: list[Hit] = []
    with progress("Searching", len(documents)) as reach:
        for group in documents.chunk_ranges(range(len(documents))):
            matches = _matches(documents.read_ids(group), patterns)
            for number, track, offset, length in islice(matches, limit and limit - len(hits)):
                hits.append(hit_at(documents, group[number], track, offset, length))
            if len(hits) == limit:
                break
            reach(group.stop)
    return hits


def count_holding(documents: Documents, ids: list[int]) -> int:
    """How many documents hold these ids."""
    groups = documents.chunk_ranges(range(len(documents)))
    return sum(len({match[0] for match in _matches(documents.read_ids(group), [ids])}) for group in groups)


def hit_at(documents: Documents, number: int, track: str, offset: int, length: int) -> Hit:
    view, origin = as_view(documents), documents.origin(number)
    in_source = int(view.numbering.at(np.array([number]))[0])
    owner = bisect_right(view.first_of_parents, in_source) - 1
    parent, local = view.parents[owner], in_source - view.first_of_parents[owner]
    stored = StoredDocument(parent.fingerprint, local, int(parent.hashes(range(local, local + 1))[0, 0]))
    return Hit(number, offset, origin.file, origin.record, length, track, stored)


def numbers_of_hit(documents: Documents, hit: Hit) -> Array:
    """The numbers that a hit's document has in `documents`: none if a view left it out, several if it repeats it.

    Raises an `ArgumentError` unless `documents` read from the hit's store, or from a copy that holds the document.
    """
    view = as_view(documents)
    parents = zip(view.first_of_parents, view.parents, strict=True)
    in_source = [first + number for first, parent in parents for number in _copies(parent, hit)]
    if not in_source:
        raise ArgumentError(
            f"The hit at {hit.file}, record {hit.record} is from a store that this data does not read. Call find on "
            "the store or view that was given to pack or pad."
        )
    found = [
        group.start + np.flatnonzero(np.isin(numbers_of(view.numbering.at(group)), in_source))
        for group in groups_of(len(view))
    ]
    return np.concatenate([np.zeros(0, np.int64), *found])


def _copies(store: Documents, hit: Hit) -> list[int]:
    """Find a hit's document in its store, or in a copy, which has other numbers but keeps content and origins."""
    if store.fingerprint == hit.stored.fingerprint:
        return [hit.stored.number]
    return [
        group[index]
        for group in groups_of(len(store))
        for index in np.flatnonzero(store.hashes(group)[:, 0] == np.uint64(hit.stored.content_hash)).tolist()
        if store.origin(group[index]) == Origin(hit.file, hit.record)
    ]


def _patterns(documents: Documents, text_or_ids: object) -> list[list[int]]:
    if isinstance(text_or_ids, str):
        patterns = _spellings(documents, text_or_ids) if text_or_ids else []
    else:
        try:
            check_ids(ids := as_array(text_or_ids, flat=True))
        except ValueError as error:
            raise ArgumentError(f"What to find {error}. Give a text, or a list of token ids.") from None
        patterns = [ids.tolist()] if len(ids) else []
    if not patterns:
        raise ArgumentError(f"What to find is {brief(text_or_ids)}, which has no tokens; give at least one.")
    return patterns


def _spellings(documents: Documents, text: str) -> list[list[int]]:
    tokenizer, file = documents.tokenizer, documents.tokenizer_file
    if file is None and not (tokenizer and tokenizer.vocabulary_hash == BYTES.vocabulary_hash):
        raise ArgumentError(
            f"The store holds no tokenizer.json, so it cannot encode {brief(text)}. Give the text's token ids, as from "
            "tokenizer.encode(text, add_special_tokens=False)."
        )
    try:
        return speller_of(file).spellings(text)
    except OSError as error:
        raise StoreError(f"Cannot read {file}: {error.strerror}. If the store was replaced, open it again.") from None


def _matches(tracks: Mapping[str, Ragged], patterns: Sequence[list[int]]) -> Iterator[tuple[int, str, int, int]]:
    """The document, track, offset and length of each match, in that order."""
    found, names = [], list(tracks)
    for track, ids in enumerate(tracks.values()):
        for pattern in patterns:
            starts = _starts(ids.values, pattern)
            owners = ids.owners(starts)
            matches = np.stack(np.broadcast_arrays(owners, track, starts - ids.offsets[owners], len(pattern)))
            found.append(matches[:, starts + len(pattern) <= ids.offsets[owners + 1]])
    matches = np.concatenate(found, axis=1)
    for place in np.lexsort(matches[::-1]):
        number, track, offset, length = matches[:, place].tolist()
        yield number, names[track], offset, length


def _starts(ids: Array, pattern: list[int]) -> Array:
    """Find where a pattern begins. Two of its ids are looked for everywhere, and the others only where those fit."""
    found, count = [np.zeros(0, np.int64)], len(ids) - len(pattern) + 1
    # Most vocabularies give their rarest tokens the highest ids.
    by_rarity = sorted(range(len(pattern)), key=pattern.__getitem__, reverse=True)
    first, second = by_rarity[0], by_rarity[:2][-1]
    for start in range(0, count, _BLOCK_TOKENS):
        stop = min(start + _BLOCK_TOKENS, count)
        fits = ids[start + first : stop + first] == pattern[first]
        if fits.any():
            fits &= ids[start + second : stop + second] == pattern[second]
            found.append(start + np.flatnonzero(fits))
    starts = np.concatenate(found)
    for place in by_rarity[2:]:
        if len(starts) == 0:
            break
        starts = starts[ids[starts + place] == pattern[place]]
    return starts
