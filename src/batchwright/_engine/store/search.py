"""Searching documents: `find` for one text, and `decontaminate` for all texts of a benchmark."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import numpy as np

from batchwright._engine.core.columns import as_array, check_ids
from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import Documents, Origin, numbers_of
from batchwright._engine.core.errors import ArgumentError, StoreError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.hashing import derive_keys
from batchwright._engine.core.jobs import progress
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.store.joined import check_same_tokenizer
from batchwright._engine.store.views import ViewDocuments, as_view, groups_of, view_without
from batchwright._engine.tokenizer.spec import BYTES
from batchwright._engine.tokenizer.vocabulary import Normaliser, normaliser_of, speller_of

Comparison = Literal["text", "ids"]

# The shortest item that is matched as a whole: in bytes of normalised text, or in ids where the text is unknown.
_LEAST_BYTES, _LEAST_IDS = 16, 8
_MANY_DOCUMENTS = 10
# Ids are passed over several times, in blocks that stay in the processor's cache. Normalising needs larger ones.
_FIND_BLOCK, _TAIL_BLOCK, _NORMALISE_BLOCK = 1 << 18, 1 << 15, 1 << 19

_BASE = 0x9E3779B97F4A7C15
_TAIL_BITS, _TAIL_SYMBOLS = 32, 16
_SLOTS_PER_TAIL, _MIN_SLOT_BITS, _MAX_SLOT_BITS = 16, 18, 28
_EARLY_PLACES, _FIRST_REACH = 4, 32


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
    for start in range(0, count, _FIND_BLOCK):
        stop = min(start + _FIND_BLOCK, count)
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


class Overlap(NamedTuple):
    """Each document that shares text with another store, in order, and the tokens of one such place.

    `tracks` indexes its tracks. `others` holds a document of the other store that has that text, and `too_short`
    counts the documents there that can match nothing.
    """

    documents: Array
    tracks: Array
    offsets: Array
    lengths: Array
    others: Array
    too_short: int


def decontaminate(documents: Documents, other: Documents, n: int, by: Comparison) -> ViewDocuments:
    overlap = find_overlap(documents, other, n, by)
    if by == "text":
        _refuse_common_text(documents, other, overlap)
    counts = {Count.TOO_SHORT_TO_MATCH: overlap.too_short}
    return view_without(documents, overlap.documents, Count.CONTAMINATED_DOCUMENTS, counts=counts)


def find_overlap(documents: Documents, other: Documents, n: int, by: Comparison = "text") -> Overlap:
    """Find the documents that hold `n` tokens of `other`, which is kept in memory. Any track may match any track."""
    n = check_integer("n", n, maximum=2**31 - 1)
    check_choice("by", by, ("text", "ids"))
    check_same_tokenizer({"the store": documents, "the other": other})
    known = (normaliser_of(store.tokenizer, store.tokenizer_file) for store in (other, documents))
    normaliser = next(filter(None, known), None) if by == "text" else None
    least_ids = min(n, _LEAST_IDS) if by == "text" else n

    tracks = list(other.read_ids(range(len(other))).values())
    items, owners = Ragged.joined(tracks), np.tile(np.arange(len(other)), len(tracks))
    indexes = list(_index_texts(items, n, normaliser) if normaliser else _index_ids(items, n, least_ids))
    is_matchable = np.zeros(len(other), bool)
    for index in indexes:
        is_matchable[owners[index.items]] = True
    if too_short := int(np.count_nonzero(~is_matchable)):
        least = f"{_LEAST_BYTES} letters and digits" if normaliser else counted(least_ids, "token")
        warn(
            f"Of the other store's {counted(len(other), 'document')}, {too_short:,} cannot be matched, having fewer "
            f"than {least}. A smaller n would match more of them."
        )

    found = [np.zeros((5, 0), np.int64)]
    with progress("Comparing", len(documents)) as reach:
        for group in documents.chunk_ranges(range(len(documents))):
            for track, ids in enumerate(documents.read_ids(group).values()):
                for index in indexes:
                    local, offsets, lengths, item = index.first_matches(ids)
                    found.append(
                        np.stack([group.start + local, np.full_like(local, track), offsets, lengths, owners[item]])
                    )
            reach(group.stop)
    matches = np.concatenate(found, axis=1)
    numbers, in_tracks, offsets, lengths, others = matches[:, np.unique(matches[0], return_index=True)[1]]
    return Overlap(numbers, in_tracks, offsets, lengths, others, too_short)


def _refuse_common_text(documents: Documents, other: Documents, overlap: Overlap) -> None:
    """Refuse text that most documents of both stores hold: it is a template, and no item of the benchmark."""
    if len(overlap.documents) <= max(len(documents) / 2, _MANY_DOCUMENTS):
        return
    # The commonest match is the template's, since equal runs are all credited to one document of the benchmark.
    index = int((overlap.others == np.bincount(overlap.others).argmax()).argmax())
    number, offset, length = (int(column[index]) for column in (overlap.documents, overlap.offsets, overlap.lengths))
    track = documents.features.tracks[overlap.tracks[index]].name
    shared = documents.read_ids(range(number, number + 1))[track].values[offset : offset + length].tolist()
    if all(_count_holding(store, shared) > max(len(store) / 2, 1) for store in (other, documents)):
        origin = documents.origin(number)
        raise ArgumentError(
            f"Most documents of both stores hold the tokens {brief(shared)}, as {origin.file}, record {origin.record} "
            f"does from its token {offset} on, so {len(overlap.documents):,} of {len(documents):,} would be left out. "
            "Prepare the benchmark as plain text, without the chat template or prompt that they share."
        )


def _count_holding(documents: Documents, ids: list[int]) -> int:
    groups = documents.chunk_ranges(range(len(documents)))
    return sum(len({match[0] for match in _matches(documents.read_ids(group), [ids])}) for group in groups)


def _index_texts(items: Ragged, n: int, normaliser: Normaliser) -> Iterator["_Index"]:
    """Index the items' runs of `n` tokens as text, and whole items that have no such run.

    A run with so few letters that it would match anywhere is looked for by its ids, or not at all.
    """
    ids, new_texts = normaliser.whole_characters(items.values)
    letters = offsets_of(np.append(normaliser.texts.lengths, new_texts.lengths)[ids])
    sizes = normaliser.tokens.lengths.take(items.values, mode="clip")
    spelled, controls, starts = offsets_of(sizes), offsets_of(sizes == 0), _run_starts(items, n)
    # Whoever asks for short runs, as with a small n, expects short matches.
    usual = np.mean(spelled[starts + n] - spelled[starts]) if len(starts) else np.inf
    least = int(np.clip(np.ceil(2 * usual / 3), 1, _LEAST_BYTES))
    is_text = (letters[starts + n] - letters[starts] >= least) & (controls[starts + n] == controls[starts])
    has_runs = np.zeros(len(items), bool)
    has_runs[items.owners(starts[is_text])] = True
    is_whole = ~has_runs & (np.diff(letters[items.offsets]) >= _LEAST_BYTES)
    if (has_runs | is_whole).any():
        yield _Index(items, *_stretches(items, starts[is_text], n, is_whole), _alphabet_of(least, normaliser))
    as_ids = starts[~is_text if least < _LEAST_BYTES else ~(has_runs | is_whole)[items.owners(starts)]]
    if len(as_ids):
        yield _Index(items, as_ids, as_ids + n, _alphabet_of(n, None))


def _index_ids(items: Ragged, n: int, least: int) -> Iterator["_Index"]:
    """Index the items' runs of `n` ids, and whole items that are shorter but have `least` ids."""
    starts, stops = _stretches(items, _run_starts(items, n), n, (least <= items.lengths) & (items.lengths < n))
    if len(starts):
        yield _Index(items, starts, stops, _alphabet_of(least, None))


def _run_starts(items: Ragged, n: int) -> Array:
    """Where `n` tokens of one item begin."""
    return np.flatnonzero(np.arange(n, len(items.values) + n) <= items.offsets[1:].repeat(items.lengths))


def _stretches(items: Ragged, starts: Array, n: int, is_whole: Array) -> tuple[Array, Array]:
    """The starts and stops of some runs, and of some whole items."""
    return np.append(starts, items.offsets[:-1][is_whole]), np.append(starts + n, items.offsets[1:][is_whole])


class _Index:
    """Finds the texts of the stretches `items.values[starts[i] : stops[i]]` among any tokens, however those cut them.

    A match begins and ends where tokens do. Hashes add up from token to token, so no text is ever spelled out. A place
    is looked at only if its *tail*, a hash of its last few symbols, is some stretch's. A hash of 64 bits then decides.
    """

    def __init__(self, items: Ragged, starts: Array, stops: Array, alphabet: "_Alphabet") -> None:
        self.items, self._alphabet = items.owners(starts), alphabet
        alphabet, ids = alphabet.spell(items.values)
        offsets, tails = offsets_of(alphabet.lengths(ids)), alphabet.running_tails(ids, np.uint32(0))[stops - 1]
        hashes = _hash_stretches(alphabet.hashes(ids), offsets, starts, stops)
        self._hashes, firsts = np.unique(hashes, return_index=True)
        self._items_by_hash = self.items[firsts]
        # A key is a tail, and below it the length of a stretch that ends in it.
        keys = np.sort(tails.astype(np.uint64) << np.uint64(32) | (offsets[stops] - offsets[starts]).astype(np.uint64))
        self._keys = keys[np.append(True, keys[1:] != keys[:-1])]
        # Two tables of a few bits of the tails spare nearly all places the search among the keys.
        bits = min(max((len(self._keys) * _SLOTS_PER_TAIL).bit_length(), _MIN_SLOT_BITS), _MAX_SLOT_BITS)
        self._shift, self._is_taken = np.uint32(_TAIL_BITS - bits), np.zeros((2, 1 << bits), bool)
        self._is_taken[0][tails >> self._shift] = self._is_taken[1][_spread(tails) >> self._shift] = True

    def first_matches(self, sequences: Ragged) -> Array:
        """Four rows: each sequence that holds a stretch, the offset and length of its first, and that one's item."""
        found, is_open = [np.zeros((3, 0), np.int64)], np.ones(len(sequences), bool)
        firsts = sequences.offsets[sequences.owners(np.arange(0, len(sequences.values), _NORMALISE_BLOCK))]
        for first, stop in pairwise([*np.unique(firsts).tolist(), len(sequences.values)]):
            alphabet, ids = self._alphabet.spell(sequences.values[first:stop])
            lasts, tails = self._likely_ends(alphabet, ids)
            owners = sequences.owners(first + lasts)
            # A copy matches at every token, so the first few places of each sequence are tried before its others.
            is_early = np.arange(len(lasts)) - owners.searchsorted(owners) < _EARLY_PLACES
            for is_tried in (is_early, ~is_early):
                tried = np.flatnonzero(is_tried & is_open[owners])
                floors = sequences.offsets[owners[tried]] - first
                for starts, stops, items in self._confirm(alphabet, ids, floors, lasts[tried], tails[tried]):
                    found.append(np.stack([first + starts, first + stops, items]))
                    is_open[sequences.owners(first + starts)] = False
        matches = np.concatenate(found, axis=1)
        starts, stops, items = matches[:, np.lexsort(matches[:2])]
        owners = sequences.owners(starts)
        matches = np.stack([owners, starts - sequences.offsets[owners], stops - starts, items])
        return matches[:, np.diff(owners, prepend=-1) > 0]

    def _likely_ends(self, alphabet: "_Alphabet", ids: Array) -> tuple[Array, Array]:
        """The tokens with which a stretch may end, and their tails."""
        found, before = [], np.uint32(0)
        for first in range(0, len(ids), _TAIL_BLOCK):
            tails = alphabet.running_tails(ids[first : first + _TAIL_BLOCK], before)
            likely = np.flatnonzero(self._is_taken[0].take((tails >> self._shift).astype(np.intp), mode="clip"))
            found.append((first + likely, tails.take(likely)))
            before = tails[-1]
        lasts, tails = map(np.concatenate, zip(*found, strict=True))
        likely = np.flatnonzero(self._is_taken[1].take(_spread(tails) >> self._shift))
        likely = likely[alphabet.lengths(ids[lasts[likely]]) > 0]
        return lasts[likely], tails[likely]

    def _confirm(
        self, alphabet: "_Alphabet", ids: Array, floors: Array, lasts: Array, tails: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the starts, stops and items of the stretches that end with `lasts`, and lie after `floors`."""
        lowest = tails.astype(np.uint64) << np.uint64(32)
        firsts = self._keys.searchsorted(lowest)
        counts = self._keys.searchsorted(lowest | np.uint64(2**32 - 1), side="right") - firsts
        sizes = self._keys[ranges(firsts, counts)].astype(np.uint32)
        floors, stops, reach = floors.repeat(counts), (lasts + 1).repeat(counts), _FIRST_REACH
        # Only the tokens shortly before each stop are measured and hashed, and more where those hold too few symbols.
        while len(stops):
            begins = np.maximum(stops - reach, floors)
            unseen = np.maximum(begins, np.append(0, stops[:-1]))
            places = ranges(unseen, stops - unseen)
            offsets, ends = offsets_of(alphabet.lengths(ids[places])), (stops - unseen).cumsum()
            starts = offsets.searchsorted(offsets[ends] - sizes, side="right") - 1
            is_reached = ends - starts <= stops - begins
            fitting = np.flatnonzero(is_reached & (offsets[starts] == offsets[ends] - sizes))
            hashes = _hash_stretches(alphabet.hashes(ids[places]), offsets, starts[fitting], ends[fitting])
            entries = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
            is_equal = self._hashes[entries] == hashes
            matching = fitting[is_equal]
            yield places[starts[matching]], stops[matching], self._items_by_hash[entries[is_equal]]
            is_left = ~is_reached & (begins > floors)
            floors, stops, sizes, reach = floors[is_left], stops[is_left], sizes[is_left], 4 * reach


@dataclass(frozen=True)
class _Alphabet:
    """Each token's symbols: the bytes of its normalised text or, without a `normaliser`, its id.

    In a tail, each symbol shifts the earlier ones by `step` bits, so that all but the last few are forgotten.
    """

    step: int
    normaliser: Normaliser | None = None
    tables: tuple[Array, ...] = ()  # Of each token's text: its length, its hash, its tail, and its shift as a factor.

    def spell(self, ids: Array) -> tuple["_Alphabet", Array]:
        """Give tokens that cut a character up a new id together. Returns an alphabet that has those, and the ids."""
        if self.normaliser is None:
            return self, ids
        ids, texts = self.normaliser.whole_characters(ids)
        return replace(self, tables=tuple(map(np.append, self.tables, _tables(texts, self.step)))), ids

    def lengths(self, ids: Array) -> Array:
        return self.tables[0].take(ids) if self.tables else np.ones(len(ids), np.int64)

    def hashes(self, ids: Array) -> Array:
        """The sum of each symbol times a power of the base."""
        return self.tables[1].take(ids) if self.tables else derive_keys(np.uint64(0), ids)

    def running_tails(self, ids: Array, before: np.uint32) -> Array:
        """The tail of all text up to each token's end, after the tail `before`. Each pass covers twice the tokens."""
        if self.tables:
            # No id lies outside the tables, and "wrap" takes half the time of checking that.
            tails, factors = (table.take(ids, mode="wrap") for table in self.tables[2:])
        else:
            tails, factors = _spread(ids.astype(np.uint32)), np.full(len(ids), 2**self.step % 2**32, np.uint32)
        tails[:1] += before * factors[:1]
        factors, width = factors[1:], 1
        while factors.max(initial=0):
            tails[width:] += tails[:-width] * factors
            factors, width = factors[width:] * factors[:-width], 2 * width
        return tails


@lru_cache(maxsize=4)
def _alphabet_of(least: int, normaliser: Normaliser | None) -> _Alphabet:
    """An alphabet whose tails hold no more than `least` symbols."""
    step = -(-_TAIL_BITS // min(least, _TAIL_SYMBOLS))
    return _Alphabet(step, normaliser, _tables(normaliser.texts, step) if normaliser else ())


def _tables(texts: Ragged, step: int) -> tuple[Array, ...]:
    lengths = texts.lengths
    symbols, places = derive_keys(np.uint64(0), np.arange(256)).take(texts.values), ranges(0, lengths)
    shifts = ((lengths.repeat(lengths) - 1 - places) * step).view(np.uint64)
    powers = _powers(_BASE, lengths).take(places)
    tails, hashes = (np.diff(_sums(terms)[texts.offsets]) for terms in (symbols << shifts, symbols * powers))
    return lengths, hashes, tails.astype(np.uint32), np.uint32(1) << (lengths * step).astype(np.uint32)


def _hash_stretches(hashes: Array, offsets: Array, starts: Array, stops: Array) -> Array:
    """Hash stretches of tokens, from each token's hash and the offsets of their symbols."""
    lengths = np.diff(offsets)
    powers, inverses = (
        np.append(np.uint64(1), _powers(base, lengths)[lengths].cumprod()) for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = _sums(hashes * powers[:-1])
    found: Array = (sums[stops] - sums[starts]) * inverses[starts]
    return found


def _spread(values: Array) -> Array:
    """Mix the bits of uint32 values."""
    spread: Array = values * np.uint32(_BASE >> 32)
    spread ^= spread >> np.uint32(15)
    return spread


def _powers(base: int, exponents: Array) -> Array:
    """The powers of `base`, from 0 up to the largest of `exponents`."""
    powers: Array = np.uint64(base) ** np.arange(exponents.max(initial=0) + 1, dtype=np.uint64)
    return powers


def _sums(values: Array) -> Array:
    return np.append(np.uint64(0), values.cumsum())
