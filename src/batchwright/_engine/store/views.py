"""A view: some of a store's documents, in any order. No token is copied."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from batchwright._engine.core.counters import Count, SkippedRecord, Summary
from batchwright._engine.core.documents import (
    Digest,
    Documents,
    Fetched,
    Origin,
    Pieces,
    PlanFolder,
    RemoteStore,
    Selection,
    numbers_of,
)
from batchwright._engine.core.features import LOSS_MASK, Chunk
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.store.joined import JoinedDocuments, joined_features

_GROUP = 1 << 16
# Runs must be searched, and a list is only indexed. So they are worth having only where they are long.
_MIN_MEAN_RUN = 64
_SPLITS = "splits"
_SAMPLED_STEPS = 1 << 12
_FAR_STEP = 1 << 10  # Between documents further apart than this, a streamed store skips what lies between.


class ViewDocuments(Documents):
    """The documents `numbering` of `source`, which is never a view itself."""

    def __init__(self, source: Documents, numbering: "Numbering", omissions: Sequence["Omission"] = ()) -> None:
        self.source, self.numbering, self.omissions = source, numbering, tuple(omissions)
        self.features, self.pad_id, self.tokenizer = source.features, source.pad_id, source.tokenizer

    def __len__(self) -> int:
        return len(self.numbering)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def parents(self) -> Sequence[Documents]:
        return self.source.parents if isinstance(self.source, JoinedDocuments) else [self.source]

    @property
    def first_of_parents(self) -> list[int]:
        """The number that each parent's first document has in the source."""
        firsts: list[int] = offsets_of([len(parent) for parent in self.parents])[:-1].tolist()
        return firsts

    @property
    def tokenizer_file(self) -> Path | None:  # type: ignore[override]
        return next(filter(None, (parent.tokenizer_file for parent in self.parents)), None)

    @property
    def splits(self) -> list[dict[str, Any]]:
        """The splits on the way to this view. A copy keeps them in its stats."""
        earlier = [split for parent in self.parents for split in parent.summary.undeclared.get(_SPLITS, ())]
        return earlier + [omission.split for omission in self.omissions if omission.split]

    @cached_property
    def fingerprint(self) -> str:
        digests = (Digest.of(self.hashes(group)) for group in groups_of(len(self)))
        return sum(digests, Digest()).fingerprint(self.features)

    @cached_property
    def summary(self) -> Summary:  # type: ignore[override]
        """The view's counts. Of the parents' only the skipped records remain: others may not concern this view."""
        summaries = [parent.summary for parent in self.parents]
        skipped = sum(parent.counts.get(Count.SKIPPED_RECORDS, 0) for parent in summaries)
        counts = Counter({Count.SKIPPED_RECORDS: skipped})
        for omission in self.omissions:
            counts.update({omission.reason: len(omission.numbers), **omission.counts})
        tracks, first = [track.name for track in self.features.tracks], summaries[0]
        summary = Summary(
            documents=len(self),
            tokens=sum(int(self.lengths(group, name).sum()) for group in groups_of(len(self)) for name in tracks),
            supervised_tokens=self._count_targets() if self.features.has_loss_mask else None,
            counts=dict(counts),
            skipped=next((parent.skipped for parent in summaries if parent.skipped), []),
            undeclared={_SPLITS: self.splits} if self.splits else {},
        )
        if any((parent.schema, parent.columns) != (first.schema, first.columns) for parent in summaries):
            return summary
        return replace(summary, schema=first.schema, columns=first.columns, engine=first.engine)

    def lengths(self, documents: Selection, track: str) -> Array:
        return self.source.lengths(self.numbering.at(documents), track)

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        in_source = Pieces(numbers_of(self.numbering.at(pieces.documents)), pieces.starts, pieces.lengths)
        return self.source.fetch(in_source, track, columns, scattered=scattered)

    def values(self, documents: Selection, name: str) -> Ragged:
        return self.source.values(self.numbering.at(documents), name)

    def metadata(self, documents: Selection, name: str) -> Ragged:
        return self.source.metadata(self.numbering.at(documents), name)

    def media(self, documents: Selection) -> list[list[bytes]]:
        return self.source.media(self.numbering.at(documents))

    def read(self, documents: Selection) -> Chunk:
        return self.source.read(self.numbering.at(documents))

    def read_track(self, documents: Selection, track: str, columns: Collection[str]) -> dict[str, Ragged]:
        return self.source.read_track(self.numbering.at(documents), track, columns)

    def document(self, number: int) -> dict[str, Array]:
        return self.source.document(int(self.numbering.at(np.array([number]))[0]))

    def origins(self, documents: Selection) -> Iterator[Origin]:
        return self.source.origins(self.numbering.at(documents))

    def skipped(self) -> Iterator[SkippedRecord]:
        return self.source.skipped()

    def left_out(self) -> Iterator["LeftOut"]:
        for omission in self.omissions:
            for group in groups_of(len(omission.numbers)):
                for origin in self.source.origins(omission.numbers.at(group)):
                    yield LeftOut(origin.file, origin.record, omission.reason.value)

    def plan_folders(self) -> Sequence[PlanFolder]:
        return self.source.plan_folders()  # Plans are named by their fingerprint, so views can share a folder.

    def remote_stores(self) -> Sequence[RemoteStore]:
        return self.source.remote_stores()

    def remote_bytes(self, count: float) -> float:
        mean_step, span = self._spread
        return self.source.remote_bytes(min(count * mean_step, span))

    def added_at(self, documents: Selection) -> Array:
        return self.source.added_at(self.numbering.at(documents))

    @property
    def last_added(self) -> int:
        return self.source.last_added

    def hashes(self, documents: Selection) -> Array:
        return self.source.hashes(self.numbering.at(documents))

    def verify(self) -> None:
        self.source.verify()

    def tokens_before(self, documents: Array, track: str) -> Array:
        if self.numbering.firsts is None:
            return super().tokens_before(documents, track)
        firsts, (_, shifts) = self.numbering.firsts, self._run_tokens[track]
        runs = firsts[:-1].searchsorted(documents, side="right") - 1
        in_source = self.numbering.starts[runs] + documents - firsts[runs]
        before: Array = self.source.tokens_before(in_source, track) - shifts[runs]
        return before

    def documents_at(self, tokens: Array, track: str) -> Array:
        if self.numbering.firsts is None:
            return super().documents_at(tokens, track)
        first_tokens, shifts = self._run_tokens[track]
        runs = first_tokens.searchsorted(tokens, side="right") - 1
        in_source = self.source.documents_at(tokens + shifts[runs], track)
        documents: Array = in_source - self.numbering.starts[runs] + self.numbering.firsts[runs]
        return documents

    @cached_property
    def _run_tokens(self) -> dict[str, tuple[Array, Array]]:
        """For each track: the token at which each run begins, and how much later it begins in the source."""
        (starts, lengths), found = self.numbering.runs(), {}
        for track in self.features.tracks:
            begins, ends = (self.source.tokens_before(border, track.name) for border in (starts, starts + lengths))
            first_tokens = offsets_of(ends - begins)[:-1]
            found[track.name] = first_tokens, begins - first_tokens
        return found

    @cached_property
    def _spread(self) -> tuple[float, int]:
        """The mean distance between neighbours in the source, and the span of all documents there."""
        places = np.linspace(0, len(self) - 1, _SAMPLED_STEPS, dtype=np.int64)
        numbers, following = (numbers_of(self.numbering.at(at)) for at in (places, (places + 1) % len(self)))
        return float(np.abs(following - numbers).clip(1, _FAR_STEP).mean()), int(np.ptp(numbers)) + 1

    def _count_targets(self) -> int:
        count = 0
        for track in (track.name for track in self.features.tracks if track.has_loss_mask):
            for documents in self.chunk_ranges(range(len(self))):
                masks = self.read_track(documents, track, [LOSS_MASK])
                count += int(np.count_nonzero(masks[LOSS_MASK].values))
        return count


def as_view(documents: Documents) -> ViewDocuments:
    if isinstance(documents, ViewDocuments):
        return documents
    return ViewDocuments(documents, Numbering.of(range(len(documents))))


def view_of(
    documents: Documents, chosen: Selection, reason: Count = Count.UNSELECTED_DOCUMENTS, **details: Any
) -> ViewDocuments:
    """A view of the documents `chosen`, which may keep that array. The others are its latest `Omission`."""
    whole, numbering = as_view(documents), Numbering.of(chosen)
    omission = Omission(reason, numbering.others(len(documents)), **details)
    if whole is documents:
        numbering, omission = whole.numbering.take(numbering), omission.renumbered(whole.numbering)
    view = ViewDocuments(whole.source, numbering, [*whole.omissions, omission])
    view.pad_id = whole.pad_id
    return view


def view_without(documents: Documents, unwanted: Array, reason: Count, **details: Any) -> ViewDocuments:
    is_kept = np.ones(len(documents), bool)
    is_kept[unwanted] = False
    return view_of(documents, np.flatnonzero(is_kept), reason, **details)


def concatenate(stores: Mapping[str, Documents]) -> ViewDocuments:
    """A view of all `stores`, whose keys are their names in messages. Its source holds each of their parents once."""
    features, views = joined_features(stores), [as_view(documents) for documents in stores.values()]
    parents = list(dict.fromkeys(parent for view in views for parent in view.parents))
    firsts = dict(zip(parents, offsets_of([len(parent) for parent in parents]), strict=False))
    parts, omissions = [], []
    for view in views:
        starts, lengths = np.array([(firsts[parent], len(parent)) for parent in view.parents]).T
        new_numbers = Numbering.of_runs(starts, lengths)
        parts.append(new_numbers.take(view.numbering))
        omissions += [omission.renumbered(new_numbers) for omission in view.omissions]
    source = JoinedDocuments(parents, features) if len(parents) > 1 else parents[0]
    joined = ViewDocuments(source, Numbering.joined(parts), omissions)
    joined.pad_id = next((view for view in views if view.tokenizer), views[0]).pad_id
    return joined


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A document that a view left out. `reason` is the key under which `stats` counts it."""

    file: str
    record: int
    reason: str


@dataclass(frozen=True)
class Omission:
    """The documents that one step of choosing left out, by their `numbers` in the view's source."""

    reason: Count
    numbers: "Numbering"
    counts: Mapping[Count, int] = field(default_factory=dict)  # What else the step counted.
    split: dict[str, Any] | None = None  # The `seed` and the field `by` which a split drew its lots.
    kept: "Numbering | None" = None  # In a store that has been updated: the copy that was kept of each duplicate.

    def renumbered(self, new_numbers: "Numbering") -> "Omission":
        return replace(self, numbers=new_numbers.take(self.numbers), kept=self.kept and new_numbers.take(self.kept))


@dataclass(frozen=True, eq=False)
class Numbering:
    """A sequence of documents' numbers: the list `starts` or, with `firsts`, runs that make a slice cost nothing.

    Run `i` fills the places from `firsts[i]` up to `firsts[i + 1]`, with the numbers from `starts[i]` on.
    """

    starts: Array
    firsts: Array | None = None

    @classmethod
    def of(cls, numbers: Selection) -> "Numbering":
        if not isinstance(numbers, range):
            return cls(numbers.astype(np.int64, copy=False))
        if numbers.step != 1:
            return cls(np.arange(numbers.start, numbers.stop, numbers.step))
        return cls.of_runs(np.array([numbers.start]), np.array([len(numbers)]))

    @classmethod
    def of_runs(cls, starts: Array, lengths: Array) -> "Numbering":
        is_filled = lengths > 0
        return cls(starts[is_filled], offsets_of(lengths[is_filled]))

    @classmethod
    def joined(cls, parts: Sequence["Numbering"]) -> "Numbering":
        if sum(len(part.starts) for part in parts) * _MIN_MEAN_RUN > sum(map(len, parts)):
            return cls(np.concatenate([part.listed() for part in parts]))
        starts, lengths = zip(*(part.runs() for part in parts), strict=True)
        return cls.of_runs(np.concatenate(starts), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.starts) if self.firsts is None else int(self.firsts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, tuple(_packed(array) for array in (self.starts, self.firsts) if array is not None)

    def at(self, places: Selection) -> Selection:
        """The numbers at `places`. A range within one run gives a range, which a store reads in one go."""
        if self.firsts is None:
            return self.starts[places.start : places.stop] if isinstance(places, range) else self.starts[places]
        if isinstance(places, range):
            part = self.take(Numbering.of(places))
            return range(part.starts[0], part.starts[0] + len(part)) if len(part.starts) == 1 else part.listed()
        runs = self.firsts.searchsorted(places, side="right") - 1
        numbers: Array = self.starts[runs] + (places - self.firsts[runs])
        return numbers

    def take(self, places: "Numbering") -> "Numbering":
        """The numbers at `places`, as runs if both are."""
        if self.firsts is None or places.firsts is None:
            return Numbering.of(self.at(places.listed()))
        begins, lengths = places.runs()
        first_runs = self.firsts.searchsorted(begins, side="right") - 1
        crossed = self.firsts.searchsorted(begins + lengths) - first_runs
        runs = ranges(first_runs, crossed)
        starts = np.maximum(begins.repeat(crossed), self.firsts[runs])
        stops = np.minimum((begins + lengths).repeat(crossed), self.firsts[runs + 1])
        return Numbering.of_runs(self.starts[runs] + starts - self.firsts[runs], stops - starts)

    def others(self, count: int) -> "Numbering":
        """The numbers below `count` that are not among these, in order."""
        if self.firsts is None and len(self) * _MIN_MEAN_RUN > count:
            is_other = np.ones(count, bool)
            is_other[self.starts] = False
            return Numbering(np.flatnonzero(is_other))
        starts, lengths = self.runs()
        order = starts.argsort()
        gaps = np.concatenate([[0], np.maximum.accumulate((starts + lengths)[order])])
        return Numbering.of_runs(gaps, np.append(starts[order], count) - gaps)

    def listed(self) -> Array:
        return self.starts if self.firsts is None else ranges(*self.runs())

    def runs(self) -> tuple[Array, Array]:
        """Each run's first number, and its length."""
        return self.starts, np.ones_like(self.starts) if self.firsts is None else np.diff(self.firsts)


def groups_of(count: int) -> Iterator[range]:
    """Cut the numbers below `count` into ranges, so that an array with an item for each number stays small."""
    return (range(first, min(first + _GROUP, count)) for first in range(0, count, _GROUP))


def _packed(numbers: Array) -> bytes:
    """Compress numbers for a pickle. Most ascend in small steps, whose higher bytes are all zero."""
    steps = np.diff(numbers, prepend=0).astype("<i8", copy=False)
    return zstandard.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)


def _unpacked(*packed: bytes) -> Numbering:
    planes = (np.frombuffer(zstandard.decompress(content), np.uint8).reshape(8, -1) for content in packed)
    return Numbering(*(np.ascontiguousarray(plane.T).view("<i8").ravel().cumsum() for plane in planes))
