"""A job's input, cut into parts that do not depend on the number of workers."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import astuple, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.readers import iterables
from batchwright._engine.readers.model import BATCH_BYTES, ReadOptions, Records, Source, Span, column_key
from batchwright._engine.readers.sources import change_times, find_sources
from batchwright._engine.readers.spans import read_span, split_source

MEMORY = "<records>"
_SAMPLE_RECORDS = 100
_SMALLEST_PART, _LARGEST_PART, _PARTS = 1 << 22, 1 << 28, 1024


@dataclass(frozen=True, slots=True)
class Part:
    """The work of one task: spans of files, or records from memory. `key` names it for resuming."""

    key: str
    size: int
    spans: tuple[Span, ...] = ()
    records: tuple[Records, ...] = ()


def open_inputs(inputs: Any, options: ReadOptions, out: Path, part_bytes: int | None) -> "Inputs":
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(inputs, Mapping):
        raise ArgumentError(f"inputs is a mapping with the keys {brief(list(inputs))}; give one split, or records.")
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise ArgumentError(f"inputs is {brief(inputs)}; give a path, a glob, a folder, a list of them, or records.")
    records = iterables.iterate(inputs)
    head = list(islice(records, _SAMPLE_RECORDS))
    if not head:
        raise InputError("The input is empty: it holds no path and no record.")
    if all(isinstance(item, str | os.PathLike) for item in head):
        sources = find_sources([os.fspath(path) for path in chain(head, records)], options, out)
        return FileInputs(sources, options, part_bytes)
    return RecordInputs(inputs, head, records, part_bytes)


class FileInputs:
    """`identity` changes with the files' names, sizes and stamps."""

    can_repeat = True

    def __init__(self, sources: list[Source], options: ReadOptions, part_bytes: int | None) -> None:
        if not sources:
            raise InputError("The input is empty: it holds no file of a known format. Check it, or give input_format.")
        self.sources, self._options = sources, options
        self.identity: str | None = hash_json([astuple(source) for source in sources])
        total = sum(source.size for source in sources)
        self.total_bytes: int | None = total
        # A power of two, so that a small change to one input leaves the other inputs' parts as they were.
        scaled = 1 << (total // _PARTS).bit_length()
        self._part_bytes = part_bytes or min(max(scaled, _SMALLEST_PART), _LARGEST_PART)

    def changes(self) -> str:
        """A stricter identity, which even a changed permission alters."""
        return hash_json(change_times(self.sources))

    def sample(self) -> tuple[list[Any], str]:
        """The first records, and the place that they come from."""
        first_bad = None
        for source in self.sources:
            # Bad records are the job's business, which reports them with their line.
            bad: list[tuple[int, str]] = []
            ledger = Ledger(on_skip=lambda *problem, bad=bad: bad.append(problem) if not bad else None)
            with closing(read_span(Span(source, source.size), self._options, None, ledger)) as batches:
                for batch in batches:
                    if batch.values:
                        return batch.values[:_SAMPLE_RECORDS], source.path
            if bad and first_bad is None:
                first_bad = f"{source.path}, {place_word(source)} {bad[0][0]}: {bad[0][1]}. No record is readable."
        where = self.sources[0].path + (f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else "")
        raise InputError(first_bad or f"The input is empty: there are no records in {where}.")

    def parts(self, wanted: Collection[str] | None) -> Iterator[Part]:
        spans: list[Span] = []
        size = 0
        for source in self.sources:
            for span in split_source(source, self._part_bytes, self._options):
                if spans and size + span.size > self._part_bytes:
                    yield Part(hash_json([astuple(span) for span in spans]), size, tuple(spans))
                    spans, size = [], 0
                spans.append(span)
                size += span.size
        yield Part(hash_json([astuple(span) for span in spans]), size, tuple(spans))


class RecordInputs:
    """`identity` is None where a later run cannot tell whether its records are the same."""

    def __init__(self, given: Iterable[Any], head: list[Any], rest: Iterator[Any], part_bytes: int | None) -> None:
        self.identity = iterables.identify(given)
        self.total_bytes: int | None = None
        self.sources: list[Source] = []
        self._given, self._head, self._part_bytes = given, head, part_bytes or _SMALLEST_PART
        self._unread: Iterator[Any] | None = chain(head, rest)

    @property
    def can_repeat(self) -> bool:
        return not isinstance(self._given, Iterator)

    def changes(self) -> str:
        return ""

    def sample(self) -> tuple[list[Any], str]:
        return self._head, MEMORY

    def parts(self, wanted: Collection[str] | None) -> Iterator[Part]:
        records, self._unread = self._unread or iterables.iterate(self._given), None
        if wanted is not None:
            records = _projected(records, wanted)
        batch_bytes = min(BATCH_BYTES, self._part_bytes)
        batches = iterables.chunks(records, batch_bytes)
        while chosen := tuple(islice(batches, self._part_bytes // batch_bytes)):
            key = hash_json([self.identity, chosen[0].numbers[0], chosen[-1].reached])
            yield Part(key, sum(batch.consumed for batch in chosen), records=chosen)


Inputs = FileInputs | RecordInputs


def place_word(source: Source) -> str:
    return "record" if source.format in ("parquet", "arrayrecord") else "line"


def _projected(records: Iterator[Any], wanted: Collection[str]) -> Iterator[Any]:
    """Blank the columns that are not needed, which may be large or impossible to send to a worker."""
    needed: dict[Any, bool] = {}
    for record in records:
        if isinstance(record, dict):
            for name in record:
                if name not in needed:
                    needed[name] = column_key(name) in wanted
                if not needed[name]:
                    record[name] = None
        yield record
