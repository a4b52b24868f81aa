"""`deduplicate` and `decontaminate`."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.progress import progress
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.store.find import count_holding
from batchwright._engine.store.joined import check_same_tokenizer
from batchwright._engine.store.ngrams import Alphabet, NgramIndex
from batchwright._engine.store.shards import PreparedDocuments
from batchwright._engine.store.views import Numbering, ViewDocuments, as_view, groups_of, view_without
from batchwright._engine.tokenizer.search import Normaliser, normaliser_of

Comparison = Literal["text", "ids"]

# The shortest item that is matched as a whole: in bytes of normalised text, or in ids where the text is unknown.
LEAST_BYTES, LEAST_IDS = 16, 8
_MANY_DOCUMENTS = 10
_CONTAMINATION_BLOCK_TOKENS = 1 << 19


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
    tables, copy_of = [np.zeros((0, 3), np.int64)], np.arange(len(view.source))
    for omission in reversed(view.omissions):  # A later step may have left out the copy that an earlier one kept.
        if omission.kept:
            duplicates = omission.numbers.listed()
            copy_of[duplicates] = copy_of[omission.kept.listed()]
            tables.append(np.column_stack([duplicates, duplicates, view.source.added_at(duplicates)]))
    for first, parent in zip(view.first_of_parents, view.parents, strict=True):
        if isinstance(parent, PreparedDocuments):
            tables.append(parent.replaced() + np.array([first, first, 0]))
    table, numbers = np.concatenate(tables), view.numbering.listed()
    before, copies, added = table[table[:, 0].argsort(kind="stable")].T
    copies = copy_of[copies]
    table = np.column_stack([numbers.searchsorted(before, side="right") - 1, numbers.searchsorted(copies), added])
    is_in_view = numbers.take(table[:, 1], mode="clip") == copies
    return table[is_in_view & (added < view.source.added_at(copies))]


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
    """Any track may match any track. `other` is held in memory."""
    n = check_integer("n", n, maximum=2**31 - 1)
    check_choice("by", by, ("text", "ids"))
    check_same_tokenizer({"the store": documents, "the other": other})
    known = (normaliser_of(store.tokenizer, store.tokenizer_file) for store in (other, documents))
    normaliser = next(filter(None, known), None) if by == "text" else None
    items, owners = _all_sequences(other)
    least_ids = min(n, LEAST_IDS) if by == "text" else n
    searches = list(_text_searches(items, n, normaliser) if normaliser else _id_searches(items, n, least_ids))
    is_matchable = np.zeros(len(other), bool)
    for search in searches:
        is_matchable[owners[search.items]] = True
    if too_short := int(np.count_nonzero(~is_matchable)):
        least = f"{LEAST_BYTES} letters and digits" if normaliser else counted(least_ids, "token")
        warn(
            f"Of the other store's {counted(len(other), 'document')}, {too_short:,} cannot be matched, having fewer "
            f"than {least}. A smaller n would match more of them."
        )
    found = [np.zeros((5, 0), np.int64)]
    with progress("Comparing", len(documents)) as reach:
        for group in documents.chunk_ranges(range(len(documents))):
            for track, ids in enumerate(documents.read_ids(group).values()):
                for search in searches:
                    for local, offsets, lengths, item in search.first_matches(ids):
                        numbers = group.start + local
                        found.append(np.stack([numbers, np.full_like(local, track), offsets, lengths, owners[item]]))
            reach(group.stop)
    matches = np.concatenate(found, axis=1)
    numbers, tracks, offsets, lengths, others = matches[:, np.unique(matches[0], return_index=True)[1]]
    return Overlap(numbers, tracks, offsets, lengths, others, too_short)


def _text_searches(items: Ragged, n: int, normaliser: Normaliser) -> Iterator["_Search"]:
    """A run of `n` tokens is looked for unless so little of its text is left that it would match anywhere."""
    ids, more = normaliser.whole_characters(items.values)
    letters = offsets_of(np.append(normaliser.texts.lengths, more.lengths)[ids])
    sizes = normaliser.tokens.lengths.take(items.values, mode="clip")
    spelled, controls, starts = offsets_of(sizes), offsets_of(sizes == 0), _run_starts(items, n)
    # Whoever asks for short runs, as with a small n, expects short matches.
    usual = np.mean(spelled[starts + n] - spelled[starts]) if len(starts) else np.inf
    least = int(np.clip(np.ceil(2 * usual / 3), 1, LEAST_BYTES))
    is_text = (letters[starts + n] - letters[starts] >= least) & (controls[starts + n] == controls[starts])
    has_runs = np.zeros(len(items), bool)
    has_runs[items.owners(starts[is_text])] = True
    is_whole = ~has_runs & (np.diff(letters[items.offsets]) >= LEAST_BYTES)
    if (has_runs | is_whole).any():
        yield _Search(items, *_stretches(items, starts[is_text], n, is_whole), least, normaliser)
    as_ids = starts[~is_text if least < LEAST_BYTES else ~(has_runs | is_whole)[items.owners(starts)]]
    if len(as_ids):
        yield _Search(items, as_ids, as_ids + n, n, None)


def _id_searches(items: Ragged, n: int, least: int) -> Iterator["_Search"]:
    starts, stops = _stretches(items, _run_starts(items, n), n, (least <= items.lengths) & (items.lengths < n))
    if len(starts):
        yield _Search(items, starts, stops, least, None)


def _run_starts(items: Ragged, n: int) -> Array:
    """Where `n` tokens of one item begin."""
    return np.flatnonzero(np.arange(n, len(items.values) + n) <= items.offsets[1:].repeat(items.lengths))


def _stretches(items: Ragged, starts: Array, n: int, is_whole: Array) -> tuple[Array, Array]:
    """The starts and stops of some runs, and of some whole items."""
    return np.append(starts, items.offsets[:-1][is_whole]), np.append(starts + n, items.offsets[1:][is_whole])


def _refuse_common_text(documents: Documents, other: Documents, overlap: Overlap) -> None:
    """Text that most documents of both stores hold is a template, and no item of the benchmark."""
    if len(overlap.documents) <= max(len(documents) / 2, _MANY_DOCUMENTS):
        return
    # The commonest match is the template's, since equal runs are all credited to one document of the benchmark.
    index = int((overlap.others == np.bincount(overlap.others).argmax()).argmax())
    number, offset, length = (int(column[index]) for column in (overlap.documents, overlap.offsets, overlap.lengths))
    track = documents.features.tracks[overlap.tracks[index]].name
    shared = documents.read_ids(range(number, number + 1))[track].values[offset : offset + length].tolist()
    if all(count_holding(store, shared) > max(len(store) / 2, 1) for store in (other, documents)):
        origin = documents.origin(number)
        raise ArgumentError(
            f"Most documents of both stores hold the tokens {brief(shared)}, as {origin.file}, record {origin.record} "
            f"does from its token {offset} on, so {len(overlap.documents):,} of {len(documents):,} would be left out. "
            "Prepare the benchmark as plain text, without the chat template or prompt that they share."
        )


def _all_sequences(documents: Documents) -> tuple[Ragged, Array]:
    """The ids of every track of every document, and the document that each sequence belongs to."""
    values, lengths, owners = ([np.zeros(0, kind)] for kind in (np.uint16, np.int64, np.int64))
    for group in documents.chunk_ranges(range(len(documents))):
        for ids in documents.read_ids(group).values():
            values.append(ids.values)
            lengths.append(ids.lengths)
            owners.append(np.arange(group.start, group.stop))
    return Ragged(np.concatenate(values), offsets_of(np.concatenate(lengths))), np.concatenate(owners)


class _Search:
    """Stretches of a benchmark's tokens, which are looked for as normalised text or else as ids.

    `items` holds the sequence that each lies in.
    """

    def __init__(self, items: Ragged, starts: Array, stops: Array, least: int, normaliser: Normaliser | None) -> None:
        self._normaliser, self.items = normaliser, items.owners(starts)
        self._alphabet = _alphabet_of(least, normaliser)
        alphabet, spelled = self._spelled(items)
        self._index = NgramIndex(alphabet, spelled.values, starts, stops)

    def first_matches(self, sequences: Ragged) -> Iterator[tuple[Array, Array, Array, Array]]:
        """The sequences that match, and for each the offset and length in tokens, and the benchmark's sequence."""
        firsts = sorted(
            set(sequences.owners(np.arange(0, len(sequences.values), _CONTAMINATION_BLOCK_TOKENS)).tolist())
        )
        for first, stop in pairwise([*firsts, len(sequences)]):
            offsets = sequences.offsets[first : stop + 1]
            alphabet, block = self._spelled(Ragged(sequences.values[offsets[0] : offsets[-1]], offsets - offsets[0]))
            found, starts, stops, numbers = self._index.first_matches(alphabet, block)
            yield first + found, starts - block.offsets[found], stops - starts, self.items[numbers]

    def _spelled(self, sequences: Ragged) -> tuple[Alphabet, Ragged]:
        if self._normaliser is None:
            return self._alphabet, sequences
        ids, texts = self._normaliser.whole_characters(sequences.values)
        return self._alphabet.extended(texts), Ragged(ids, sequences.offsets)


@lru_cache(maxsize=4)
def _alphabet_of(least: int, normaliser: Normaliser | None) -> Alphabet:
    return Alphabet.of(least, None if normaliser is None else normaliser.texts)
