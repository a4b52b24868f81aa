"""From spans of files to parts. An update keeps the parts that the store has, wherever their files are unchanged."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from batchwright._engine.core.hashing import hash_json
from batchwright._engine.readers.model import ReadOptions, Records, Span
from batchwright._engine.readers.spans import records_before


@dataclass(frozen=True, slots=True)
class Part:
    """The work of one task: spans of files, or records from memory. `key` names it for resuming."""

    key: str
    size: int
    spans: tuple[Span, ...] = ()
    records: tuple[Records, ...] = ()

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Part":
        key = hash_json([span.describe() for span in spans])[:32]
        return cls(key, sum(span.size for span in spans), tuple(spans))

    def emptied(self) -> "Part":
        """Without its data, for a job to remember."""
        return Part(self.key, self.size, tuple(span.emptied() for span in self.spans))

    def place(self, span: int, record: int, options: ReadOptions) -> str:
        """Where a record of one of the spans lies. That may read the file up to there, so it is for errors only."""
        if not self.spans:
            return f"record {record} of the input"
        source = self.spans[span].source
        return f"{source.path}, {source.unit} {records_before(self.spans[span], options) + record}"


class Cut(NamedTuple):
    """How a file is cut into spans: their size, and whether the job's own process reads it and deals out its text."""

    span_bytes: int
    is_dealt: bool


class KnownPart(NamedTuple):
    key: str
    files: list[str]  # One for each span.


@dataclass(frozen=True)
class Grouping:
    """How an earlier job cut each file, by path, and which parts it made of the spans."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    by_first_file: dict[str, list[KnownPart]] = field(default_factory=dict)

    def parts(self, spans: Iterable[Span], part_bytes: int) -> Iterator[Part]:
        """The known parts that are still whole, and between them new ones of up to `part_bytes`."""
        coming = _Lookahead(iter(spans))
        loose: list[Span] = []
        size = 0
        while (span := coming.peek(0)) is not None:
            # A span that brings its text along is large enough by itself.
            whole = Part.of([span]) if span.block else self._known_part(span, coming)
            if loose and (whole or size + span.size > part_bytes):
                yield Part.of(loose)
                loose, size = [], 0
            if whole:
                coming.drop(len(whole.spans))
                yield whole
            else:
                coming.drop(1)
                loose.append(span)
                size += span.size
        if loose:
            yield Part.of(loose)

    def _known_part(self, first: Span, coming: "_Lookahead") -> Part | None:
        tried: dict[int, Part] = {}
        for key, files in self.by_first_file.get(first.source.path, ()):
            if len(files) not in tried and coming.are_of(files):
                tried[len(files)] = Part.of(coming.first(len(files)))
            if (part := tried.get(len(files))) and part.key == key:
                return part
        return None


class _Lookahead:
    """Spans are drawn only when they are needed, since making one may read a file."""

    def __init__(self, spans: Iterator[Span]) -> None:
        self._spans, self._drawn = spans, deque[Span]()

    def peek(self, index: int) -> Span | None:
        self._drawn.extend(islice(self._spans, max(index + 1 - len(self._drawn), 0)))
        return self._drawn[index] if index < len(self._drawn) else None

    def are_of(self, files: list[str]) -> bool:
        return all((span := self.peek(index)) and span.source.path == file for index, file in enumerate(files))

    def first(self, count: int) -> list[Span]:
        return list(islice(self._drawn, count))

    def drop(self, count: int) -> None:
        for _ in range(count):
            self._drawn.popleft()
