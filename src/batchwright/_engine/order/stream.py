"""The endless sequence of rows that data, seed and shuffle define. Batch size and ranks only slice it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, cast

import numpy as np

from batchwright._engine.core.documents import RowPieces, Rows
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import Track
from batchwright._engine.core.hashing import make_key
from batchwright._engine.core.ragged import Array, group_indices, offsets_of
from batchwright._engine.order.growth import Extent, GrownRows, Growth, interleaved
from batchwright._engine.order.mixture import Mixture, datasets_of, plan_of
from batchwright._engine.order.schedule import Schedule, Shares
from batchwright._engine.order.shuffle import Shuffle, positions_of, rows_at
from batchwright._engine.rows.dataset import Dataset, by_length, rows_of
from batchwright._engine.store.store import documents_of

FILLER = -1  # In place of a position: a row without pieces.
_SAMPLE_ROWS = 8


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
        """`quotas` are sorted by name, and hold from `row` to the end."""
        shares = Shares(tuple(self.numbers(quotas)), tuple(quotas.values()))
        return History(self.sources, self.schedule.then([(row, shares)]), None)

    def following(self, data: Dataset | Mixture, row: int) -> "History":
        """From `row` on, the sources and shares that `data` has at the same rows."""
        if row == 0:
            return History.of(data)
        known, names = {source.name for source in self.sources}, list(datasets_of(data))
        sources = [*self.sources, *(Source(name, name) for name in names if name not in known)]
        changes = plan_of(data).changes_from(row, History(sources, self.schedule, None).numbers(names))
        return History(sources, self.schedule.then(changes, len(sources)), row)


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
    """A single dataset is a source with an empty name. Sources are numbered as in `names`."""

    def __init__(self, data: Dataset | Mixture, seed: int, shuffle: Shuffle) -> None:
        self.data, self.seed, self.shuffle = data, seed, shuffle
        self.names, self.datasets = list(datasets_of(data)), list(datasets_of(data).values())
        self._sizes = np.array([len(dataset) for dataset in self.datasets], np.int64)
        self._take(History.of(data))
        self.shape = self.sources[0].shape
        self._is_ordered_by_source = self.shape.group_rows or any(rows.blocks is not None for rows in self.sources)
        # A store that knows its tokenizer knows the pad id best.
        self.pad_id = min((rows.documents for rows in self.sources), key=lambda store: store.tokenizer is None).pad_id
        self.tracks = self._joined_tracks()

    def with_history(self, history: History) -> "RowStream":
        stream = copy.copy(self)
        if history.sources is self.history.sources:
            stream.history = history  # Only the weights differ, so all that was planned holds.
        else:
            stream._take(history)
        return stream

    def draw(self, positions: Array) -> list[Draw]:
        real = np.flatnonzero(positions != FILLER)
        sources, taken = self.sources_at(positions[real])
        rows, epochs = self.rows_at(sources, taken)
        return [Draw(source, real[slots], rows[slots], epochs[slots]) for source, slots in group_indices(sources)]

    def locate(self, draws: list[Draw], count: int, track: str) -> tuple[RowPieces, Array]:
        """The pieces of the `count` positions that gave `draws`, and the source of each piece."""
        located = interleaved(
            [(draw.slots, self.sources[draw.source].locate(draw.rows, track)) for draw in draws], count
        )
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

    def described(self, position: int) -> list[Source]:
        """All sources of the history, as a state that is saved at this position holds them."""
        sources = list(self.history.sources)
        for source, (number, taken) in enumerate(zip(self._history_numbers, self.counts(position), strict=True)):
            dataset, sample = self.datasets[source], self._sample(source, taken)
            sources[number] = sources[number]._replace(
                fingerprint=dataset.fingerprint, sample=sample, extent=Extent.of(dataset)
            )
        return sources

    def _take(self, history: History) -> None:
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
            part = RowStream(rows.part(number)[0], self.seed, self.shuffle)
            part.keys = self.keys[[source]]
            self._parts[source, number] = part
        return self._parts[source, number], int(rows.first_rows[number])

    def _planned_rows_at(self, sources: Array, taken: Array) -> Array:
        """As if no source had ever grown."""
        if not self._is_ordered_by_source:
            return rows_at(taken, self._sizes[sources], self.keys[sources], self.shuffle)
        rows = np.zeros_like(taken)
        for source, slots in group_indices(sources):
            places, shuffled = taken[slots], partial(self._shuffled, source)
            if self.shape.group_rows:
                places = by_length(rows_of(self.datasets[source]), places, shuffled)
            rows[slots] = shuffled(places)
        return rows

    def _taken_before(self, source: int, rows: Array, epochs: Array) -> Array:
        """The inverse of `_planned_rows_at`, for rows in these passes."""
        sources, blocks = np.full_like(rows, source), rows_of(self.datasets[source]).blocks
        taken = positions_of(rows, epochs, self._sizes[sources], self.keys[sources], self.shuffle, blocks)
        if self.shape.group_rows and len(taken):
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

    def _joined_tracks(self) -> list[Track]:
        """With every column that some source has."""
        columns: dict[str, dict[str, str]] = {}
        for rows in self.sources:
            for track in rows.documents.features.tracks:
                columns.setdefault(track.name, {}).update(track.columns)
        return [Track(name, joined) for name, joined in columns.items()]
