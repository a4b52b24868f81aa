"""Which documents a view holds: a list of their numbers, or runs of consecutive ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from batchwright._engine.core.documents import Selection, numbers_of
from batchwright._engine.core.ragged import Array, offsets_of, ranges

_GROUP = 1 << 16
# Runs must be searched, and a list is only indexed. So they are worth having only where they are long.
_MIN_MEAN_RUN = 64


@dataclass(frozen=True, eq=False)
class Numbering:
    """A sequence of documents' numbers. Without `firsts`, it is `starts`.

    With them it is runs, so that a slice of any size costs nothing. Run `i` fills the places from `firsts[i]` up to
    `firsts[i + 1]`, with the numbers from `starts[i]` on.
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

    def __iter__(self) -> Iterator[int]:
        for group in groups_of(len(self)):
            yield from numbers_of(self.at(group)).tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, tuple(_packed(array) for array in (self.starts, self.firsts) if array is not None)

    def at(self, places: Selection) -> Selection:
        """The numbers at `places`. A range within one run gives a range, which a store reads in one go."""
        if self.firsts is None:
            return self.starts[places.start : places.stop] if isinstance(places, range) else self.starts[places]
        if isinstance(places, range):
            part = self.take(Numbering.of(places))
            return (
                range(int(part.starts[0]), int(part.starts[0]) + len(part)) if len(part.starts) == 1 else part.listed()
            )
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
    """The numbers below `count`, in ranges that keep arrays with an item for each small."""
    return (range(first, min(first + _GROUP, count)) for first in range(0, count, _GROUP))


def _packed(numbers: Array) -> bytes:
    """Most numbers ascend in small steps, whose higher bytes are all zero."""
    steps = np.diff(numbers, prepend=0).astype("<i8", copy=False)
    return zstandard.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)


def _unpacked(*packed: bytes) -> Numbering:
    planes = (np.frombuffer(zstandard.decompress(content), np.uint8).reshape(8, -1) for content in packed)
    return Numbering(*(np.ascontiguousarray(own.T).view("<i8").ravel().cumsum() for own in planes))
