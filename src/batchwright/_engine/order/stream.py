"""The endless sequence of rows that data, seed and shuffle define, also through changes and growth of its sources.

Batch size and ranks only slice it. This decides data order, so it may never change.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Annotated, Any, NamedTuple, Self, cast

import msgspec
import numpy as np

from batchwright._engine.core.documents import Pieces, RowPieces, Rows, Traffic
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.hashing import hash_json, make_key
from batchwright._engine.core.ragged import Array, group_indices, offsets_of, ranges
from batchwright._engine.order.mixture import Mixture, datasets_of, plan_of
from batchwright._engine.order.schedule import MAX_ROWS, Schedule, Shares
from batchwright._engine.order.shuffle import Shuffle, by_length, positions_of, rows_at
from batchwright._engine.rows.dataset import Dataset, replanned, rows_of
from batchwright._engine.store.dedup import documents_as_of
from batchwright._engine.store.store import Store, documents_of

Whole = Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]

FILLER = -1  # In place of a position: a row without pieces.
_SAMPLE_ROWS = 8


@dataclass(frozen=True, slots=True)
class Draw:
    """What one source gives to some positions of the stream: its `rows`, for the positions at `slots`.

    `epochs` counts, for each row, the passes through the source that came before it.
    """

    source: int
    slots: Array
    rows: Array
    epochs: Array


class RowStream:
    """Turns a position of the run into a source, and the count of rows that this source has given into a row.

    Sources are numbered as in `names`. A single dataset is a source with an empty name. `group_by_length=False`
    overrides that setting of `pad`.
    """

    def __init__(self, data: Dataset | Mixture, seed: int, shuffle: Shuffle, *, group_by_length: bool = True) -> None:
        self.data, self.seed, self.shuffle = data, seed, shuffle
        self.names, self.datasets = list(datasets_of(data)), list(datasets_of(data).values())
        self._sizes = np.array([len(dataset) for dataset in self.datasets], np.int64)
        self._follow(History.of(data))
        self.shape, self.tracks = self.sources[0].shape, self.sources[0].documents.features.tracks
        self.is_grouped = group_by_length and self.shape.group_rows > 0
        self._is_ordered_by_source = self.is_grouped or any(rows.blocks is not None for rows in self.sources)

    @property
    def traffic(self) -> list[Traffic]:
        """The counts of each streamed store behind the sources."""
        return list(dict.fromkeys(store.traffic for rows in self.sources for store in rows.documents.remote_stores()))

    def with_history(self, history: "History") -> "RowStream":
        stream = copy.copy(self)
        if history.sources is self.history.sources:
            stream.history = history  # Only the weights differ, so all that was planned holds.
        else:
            stream._follow(history)
        return stream

    def draw(self, positions: Array) -> list[Draw]:
        """The rows at these positions, source by source."""
        real = np.flatnonzero(positions != FILLER)
        sources, taken = self.sources_at(positions[real])
        rows, epochs = self.rows_at(sources, taken)
        return [Draw(source, real[slots], rows[slots], epochs[slots]) for source, slots in group_indices(sources)]

    def locate(self, draws: list[Draw], count: int, track: str) -> tuple[RowPieces, Array]:
        """The pieces of the `count` positions that gave `draws`, and the source of each piece."""
        found = [(draw.slots, self.sources[draw.source].locate(draw.rows, track)) for draw in draws]
        located = _interleaved(found, count)
        sources = np.zeros(count, np.int64)
        for draw in draws:
            sources[draw.slots] = draw.source
        return located, sources.repeat(located.counts)

    def sources_at(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source and the number of rows which that source gave before it."""
        numbers, taken = self.history.schedule.locate(positions)
        sources = self._present_numbers[numbers]
        if (sources < 0).any():
            raise ArgumentError(
                f"This batch holds rows of {self.history.sources[numbers[sources.argmin()]].name!r}, a source that "
                "has since left the run; ask a loader whose mixture has it."
            )
        return sources, taken

    def rows_at(self, sources: Array, taken: Array) -> tuple[Array, Array]:
        """The row that each of `sources` gives once `taken` of its rows have been, and the number of that pass."""
        if not self._has_grown:
            return self._planned_rows_at(sources, taken), taken // self._sizes[sources]
        starts, lengths, shifts, knows_past = self._growth_table[:, sources]
        if (is_lost := (taken < starts) & (knows_past == 0)).any():
            raise ArgumentError(
                f"This batch holds rows from a pass before the source {self.names[sources[is_lost.argmax()]]!r} grew; "
                "ask a loader with the data and the state of that time."
            )
        plain = np.where(taken >= starts + lengths, taken + shifts, taken)
        rows, epochs = self._planned_rows_at(sources, plain), plain // self._sizes[sources]
        in_parts = np.flatnonzero((starts <= taken) & (taken < starts + lengths))
        for source, slots in group_indices(sources[in_parts]):
            growth, slots = self.growths[source], in_parts[slots]
            numbers, given = growth.parts_at(taken[slots] - growth.start)
            epochs[slots] = growth.epoch
            for number, chosen in group_indices(numbers):
                part, first_row = self._part(source, number)
                counted = growth.epoch * growth.parts[number].rows + given[chosen]
                rows[slots[chosen]] = first_row + part._planned_rows_at(np.zeros_like(chosen), counted)
        return rows, epochs

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        counts = self.history.schedule.counts(positions)
        return [counts[number] for number in self._history_numbers]

    def pass_at(self, source: int, taken: int) -> tuple[int, int, int]:
        """After `taken` rows of a source: the number of its pass, the rows that this has given, and its length."""
        return self.growths[source].pass_at(taken, len(self.datasets[source]))

    def positions_of(self, source: int, document: int, start: int, end: int) -> Array:
        """The positions from `start` up to `end` that hold any of a document, in no order.

        Passes from before the one in which the source last grew are left out.
        """
        first, stop, growth = self.counts(start)[source], self.counts(end)[source], self.growths[source]
        size, rows = len(self.datasets[source]), rows_of(self.datasets[source]).rows_holding(document)
        shift = growth.shift(size)
        epochs = np.arange((max(first, growth.start + growth.length) + shift) // size, -(-(stop + shift) // size))
        taken = self._taken_before(source, np.tile(rows, len(epochs)), epochs.repeat(len(rows))) - shift
        if growth.parts:
            number, rows = cast(GrownRows, self.sources[source]).part_rows_holding(document)
            given = self._part(source, number)[0]._taken_before(0, rows, np.full_like(rows, growth.epoch))
            taken = np.append(taken, growth.start + growth.places_of(number, given % growth.parts[number].rows))
        wanted = taken[(first <= taken) & (taken < stop)]
        return self.history.schedule.positions_of(self._history_numbers[source], wanted, end)

    def described(self, position: int) -> list["Source"]:
        """All sources of the history, as a state that is saved at this position holds them."""
        sources = list(self.history.sources)
        for source, (number, taken) in enumerate(zip(self._history_numbers, self.counts(position), strict=True)):
            dataset, sample = self.datasets[source], self._sample(source, taken)
            sources[number] = sources[number]._replace(
                fingerprint=dataset.fingerprint, sample=sample, extent=Extent.of(dataset)
            )
        return sources

    def _follow(self, history: "History") -> None:
        self.history, self._history_numbers = history, history.numbers(self.names)
        self._present_numbers = np.full(len(history.sources), -1)
        self._present_numbers[self._history_numbers] = np.arange(len(self.names))
        present = [history.sources[number] for number in self._history_numbers]
        self.keys = np.array([make_key(self.seed, source.first_name) for source in present], np.uint64)
        self.growths = [source.growth for source in present]
        self.sources: list[Rows] = [
            cast(Rows, GrownRows(dataset, growth.parts)) if growth.parts else rows_of(dataset)
            for dataset, growth in zip(self.datasets, self.growths, strict=True)
        ]
        self._has_grown = any(growth.start or growth.parts for growth in self.growths)
        # A run in epochs counts its earlier ones at the present size, so it can go back to them.
        self._growth_table = np.array(
            [
                (growth.start, growth.length, growth.shift(size), growth.start == growth.epoch * size)
                for growth, size in zip(self.growths, self._sizes.tolist(), strict=True)
            ]
        ).T
        self._parts: dict[tuple[int, int], RowStream] = {}
        self._samples: dict[int, tuple[range, str]] = {}

    def _part(self, source: int, number: int) -> tuple["RowStream", int]:
        """The order of one part of a grown source, and the number of its first row."""
        rows = cast(GrownRows, self.sources[source])
        if (source, number) not in self._parts:
            part = RowStream(rows.part(number)[0], self.seed, self.shuffle, group_by_length=self.is_grouped)
            part.keys = self.keys[[source]]
            self._parts[source, number] = part
        return self._parts[source, number], int(rows.first_rows[number])

    def _planned_rows_at(self, sources: Array, taken: Array) -> Array:
        """The rows of `rows_at` if no source had ever grown."""
        if not self._is_ordered_by_source:
            return rows_at(taken, self._sizes[sources], self.keys[sources], self.shuffle)
        rows = np.zeros_like(taken)
        for source, slots in group_indices(sources):
            places, shuffled = taken[slots], partial(self._shuffled, source)
            if self.is_grouped:
                places = by_length(rows_of(self.datasets[source]), places, shuffled)
            rows[slots] = shuffled(places)
        return rows

    def _taken_before(self, source: int, rows: Array, epochs: Array) -> Array:
        """The inverse of `_planned_rows_at`, for rows in these passes."""
        sources, blocks = np.full_like(rows, source), rows_of(self.datasets[source]).blocks
        taken = positions_of(rows, epochs, self._sizes[sources], self.keys[sources], self.shuffle, blocks)
        if self.is_grouped and len(taken):
            return by_length(rows_of(self.datasets[source]), taken, partial(self._shuffled, source), inverse=True)
        return taken

    def _shuffled(self, source: int, taken: Array) -> Array:
        sources, blocks = np.full_like(taken, source), rows_of(self.datasets[source]).blocks
        return rows_at(taken, self._sizes[sources], self.keys[sources], self.shuffle, blocks)

    def _sample(self, source: int, taken: int) -> str:
        """The hashes of the first documents of the pass that gave the last of `taken` rows."""
        if taken <= self.growths[source].start:
            return self.history.sources[self._history_numbers[source]].sample if taken else ""
        first = taken - 1 - self.pass_at(source, taken - 1)[1]
        places = range(first, min(first + _SAMPLE_ROWS, taken))
        if source not in self._samples or self._samples[source][0] != places:
            rows, _ = self.rows_at(np.full(len(places), source), np.array(places))
            located = self.sources[source].locate(rows, self.tracks[0].name)
            documents = located.pieces.documents[offsets_of(located.counts)[:-1]]
            hashes = documents_of(self.datasets[source].store).hashes(documents)
            self._samples[source] = places, " ".join(f"{value:016x}" for value in hashes[:, 0].tolist())
        return self._samples[source][1]


class Extent(NamedTuple):
    """How large a source was, and the time of the last update of its store. That finds its documents again later."""

    rows: Whole
    documents: Whole
    last_added: Whole

    @classmethod
    def of(cls, dataset: Dataset) -> "Extent":
        return cls(len(dataset), len(dataset.store), documents_of(dataset.store).last_added)


class Part(NamedTuple):
    """`rows` rows, which joined a pass after its first `joined_at`. With them the source had `extent`."""

    rows: Whole
    joined_at: Whole
    extent: Extent


class Growth(NamedTuple):
    """The pass in which a source last grew: it has the number `epoch`, and began after `start` of the source's rows.

    Its `parts` are the documents with which it began, and those of each growth. Every part is planned and shuffled by
    itself, so the first keeps the rows and the order that it had. A new part is spread evenly over the rest of the
    pass. Later passes take all documents together.

    A source that grew between two passes has no parts, and one that never grew has the defaults.
    """

    start: Whole = 0
    epoch: Whole = 0
    parts: Sequence[Part] = ()

    @property
    def length(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def is_possible(self) -> bool:
        """False for parts that no run can have had, as in a damaged state."""
        first_has_rows = not self.parts or self.parts[0].rows > 0
        return first_has_rows and self.length <= MAX_ROWS and all(rest > 0 for *_, rest in self._joinings())

    def shift(self, size: int) -> int:
        """What to add to a count of rows after the parts, to get that of a source that always had `size` rows."""
        return (self.epoch + bool(self.parts)) * size - self.start - self.length

    def pass_at(self, taken: int, size: int) -> tuple[int, int, int]:
        """After `taken` rows: the number of the pass, the rows that it has given, and its length."""
        if 0 <= taken - self.start < self.length:
            return self.epoch, taken - self.start, self.length
        return *divmod(taken + self.shift(size) if taken >= self.start else taken, size), size

    def parts_at(self, places: Array) -> tuple[Array, Array]:
        """The part at each place of the grown pass, and the rows that this part gave before."""
        numbers, places = np.zeros_like(places), places.copy()
        for number, part, rest in reversed(self._joinings()):
            slots = np.flatnonzero((numbers == 0) & (places >= part.joined_at))
            after = places[slots] - part.joined_at
            new = _scaled(after, part.rows, rest + part.rows)
            is_new = _scaled(after + 1, part.rows, rest + part.rows) > new
            numbers[slots], places[slots] = number * is_new, np.where(is_new, new, places[slots] - new)
        return numbers, places

    def places_of(self, part_number: int, taken: Array) -> Array:
        """The inverse of `parts_at`."""
        for number, part, rest in self._joinings():
            if number == part_number:
                taken = part.joined_at - _scaled(-taken - 1, rest + part.rows, part.rows) - 1
            elif number > part_number:
                moved = part.joined_at + _scaled(taken - part.joined_at, rest + part.rows, rest)
                taken = np.where(taken < part.joined_at, taken, moved)
        return taken

    def _joinings(self) -> list[tuple[int, Part, int]]:
        """Each part but the first, with its number and the rows that were left of the pass when it joined."""
        lengths = list(accumulate((part.rows for part in self.parts), initial=0))
        return [(number, part, lengths[number] - part.joined_at) for number, part in enumerate(self.parts) if number]


class Source(NamedTuple):
    """What a run remembers of a source. `first_name` keys its shuffle.

    `fingerprint`, `sample` and `extent` may be costly, and are filled in when a state is saved. The sample holds the
    hashes of a few documents that the source has delivered.
    """

    name: str
    first_name: str
    fingerprint: str = ""
    sample: str = ""
    extent: Extent | None = None
    growth: Growth = Growth()


@dataclass(frozen=True)
class History:
    """Every source that a run has had, and their shares from its first row on.

    `schedule` numbers the sources as `sources` does, and one that leaves the run keeps its number. From the row
    `planned_from` on, the run follows the stages of its data. It is None once weights were set by hand.
    """

    sources: Sequence[Source]
    schedule: Schedule
    planned_from: int | None

    @classmethod
    def of(cls, data: Dataset | Mixture) -> Self:
        return cls([Source(name, name) for name in datasets_of(data)], plan_of(data), 0)

    def numbers(self, names: Iterable[str]) -> list[int]:
        known = {source.name: number for number, source in enumerate(self.sources)}
        return [known[name] for name in names]

    def with_quotas(self, quotas: Mapping[str, int], row: int) -> "History":
        """Change the shares from `row` to the end. `quotas` are sorted by name."""
        shares = Shares(tuple(self.numbers(quotas)), tuple(quotas.values()))
        return History(self.sources, self.schedule.then([(row, shares)]), None)

    def following(self, data: Dataset | Mixture, row: int) -> "History":
        """Change, from `row` on, to the sources and shares that `data` has at the same rows."""
        if row == 0:
            return History.of(data)
        known, names = {source.name for source in self.sources}, list(datasets_of(data))
        sources = [*self.sources, *(Source(name, name) for name in names if name not in known)]
        changes = plan_of(data).changes_from(row, History(sources, self.schedule, None).numbers(names))
        return History(sources, self.schedule.then(changes, len(sources)), row)


class GrownRows:
    """A dataset's rows, and numbered after them those of each part. Parts are planned when they are first needed."""

    def __init__(self, dataset: Dataset, parts: Sequence[Part]) -> None:
        self._dataset, self._parts = dataset, parts
        self._planned: dict[int, tuple[Dataset, Array]] = {}
        self.first_rows = len(dataset) + offsets_of([part.rows for part in parts])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is a dataset.
            raise AttributeError(name)
        return getattr(rows_of(self._dataset), name)

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([self._dataset.fingerprint, self._parts])

    def part(self, number: int) -> tuple[Dataset, Array]:
        """A part's rows, and the number that each of its documents has in the whole store."""
        if number not in self._planned:
            store = self._dataset.store
            documents = documents_within(store, self._parts[number].extent)
            if number:
                documents = documents[~np.isin(documents, documents_within(store, self._parts[number - 1].extent))]
            rows = replanned(self._dataset, documents)
            first, last = self._parts[0].extent.last_added, self._parts[-1].extent.last_added
            if len(rows) != self._parts[number].rows or (first < last and documents_of(store).last_added < last):
                raise ArgumentError(
                    "The loader's state lies in a pass during which a store grew, but this store does not record "
                    "which documents were added then. Use the store that was updated, or a copy of it."
                )
            self._planned[number] = rows, documents
        return self._planned[number]

    def locate(self, rows: Array, track: str) -> RowPieces:
        found = []
        for number, slots in group_indices(self.first_rows.searchsorted(rows, side="right")):
            if number == 0:
                found.append((slots, rows_of(self._dataset).locate(rows[slots], track)))
                continue
            dataset, documents = self.part(number - 1)
            located = rows_of(dataset).locate(rows[slots] - self.first_rows[number - 1], track)
            pieces = Pieces(documents[located.pieces.documents], located.pieces.starts, located.pieces.lengths)
            found.append((slots, RowPieces(located.counts, pieces, located.continued)))
        return _interleaved(found, len(rows))

    def part_rows_holding(self, document: int) -> tuple[int, Array]:
        """The part that has a document, and its rows that hold any of it."""
        for number, part in enumerate(self._parts):
            if part.rows and len(places := np.flatnonzero(self.part(number)[1] == document)):
                return number, rows_of(self.part(number)[0]).rows_holding(int(places[0]))
        return 0, np.zeros(0, np.int64)


def documents_within(store: Store, extent: Extent) -> Array:
    """The documents that a store or view held when it had this extent, in the order of that time.

    Updates record when they added each document. Beyond those, a store can only have grown at its end, as by `concat`.
    """
    documents = documents_of(store)
    if extent.last_added >= documents.last_added:
        return np.arange(min(extent.documents, len(store)))
    return documents_as_of(documents, extent.last_added)[: extent.documents]


def _interleaved(found: Sequence[tuple[Array, RowPieces]], count: int) -> RowPieces:
    """Merge groups of rows, each with its rising places among `count` rows. Places that none has get no pieces."""
    counts, firsts = np.zeros((2, count), np.int64)
    if len(found) == 1:
        [(slots, located)] = found
        counts[slots] = located.counts
        return RowPieces(counts, located.pieces, located.continued)
    pieces_before = 0
    for slots, located in found:
        counts[slots], firsts[slots] = located.counts, pieces_before + offsets_of(located.counts)[:-1]
        pieces_before += len(located.pieces)
    order = ranges(firsts, counts)

    def joined(arrays: list[Array], kind: type = np.int64) -> Array:
        return np.concatenate([np.zeros(0, kind), *arrays])[order]

    pieces = Pieces(
        joined([located.pieces.documents for _, located in found]),
        joined([located.pieces.starts for _, located in found]),
        joined([located.pieces.lengths for _, located in found]),
    )
    return RowPieces(counts, pieces, joined([located.continued for _, located in found], bool))


def _scaled(values: Array, numerator: int, denominator: int) -> Array:
    """Rounded down, and exact where the product would not fit int64."""
    kind = np.int64 if max(numerator, denominator) < 2**31 else object
    scaled: Array = (values.astype(kind) * numerator // denominator).astype(np.int64)
    return scaled
