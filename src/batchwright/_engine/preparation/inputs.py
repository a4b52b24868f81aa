"""A job's input, cut into parts that do not depend on the number of workers."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from batchwright._engine.core.errors import ArgumentError, InputError, as_url, brief
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.readers import iterables, text_files
from batchwright._engine.readers.model import BATCH_BYTES, InputFile, ReadOptions, Records, Span, column_key
from batchwright._engine.readers.sources import change_times, find_sources
from batchwright._engine.readers.spans import read_span, records_before, split_source

MEMORY = "<records>"
_SAMPLE_RECORDS, _HOPELESS_RECORDS = 100, 10_000
_SMALLEST_PART, _LARGEST_PART, _PARTS = 1 << 22, 1 << 28, 1024


@dataclass(frozen=True, slots=True)
class Part:
    """The work of one task: spans of files, or records from memory. `key` names it for resuming."""

    key: str
    size: int
    spans: tuple[Span, ...] = ()
    records: tuple[Records, ...] = ()

    def place(self, span: int, record: int, options: ReadOptions) -> str:
        """Where a record of one of the spans lies. That may read the file up to there, so it is for errors only."""
        if not self.spans:
            return f"record {record} of the input"
        source = self.spans[span].source
        return f"{source.path}, {place_word(source)} {records_before(self.spans[span], options) + record}"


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
        sources = find_sources([as_url(path) or os.fspath(path) for path in chain(head, records)], options, out)
        return FileInputs(sources, options, part_bytes)
    return RecordInputs(inputs, head, records, part_bytes)


class FileInputs:
    """`identity` changes with the files' names, sizes and stamps. It is None if a server offers no stamp."""

    can_repeat = True

    def __init__(self, sources: list[InputFile], options: ReadOptions, part_bytes: int | None) -> None:
        if not sources:
            raise InputError("The input is empty: it holds no file of a known format. Check it, or give input_format.")
        self.sources, self._options = sources, options
        is_known = all(source.stamp for source in sources)
        self.identity = hash_json([source.describe() for source in sources]) if is_known else None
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
            records, bad = _first_records(source, self._options)
            if records:
                hint = " (header_line and delimiter set its layout)" if source.format in ("csv", "tsv") else ""
                return records, source.path + hint
            if bad and first_bad is None:
                first_bad = f"{source.path}, {place_word(source)} {bad.number}: {bad.reason}. No record is readable."
        where = self.sources[0].path + (f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else "")
        raise InputError(first_bad or f"The input is empty: there are no records in {where}.")

    def parts(self, wanted: Collection[str] | None) -> Iterator[Part]:
        if any("memory://" in source.path for source in self.sources):
            # No other process sees these files, and a job of one part runs in this one.
            yield _part([Span(source, source.size) for source in self.sources])
            return
        spans: list[Span] = []
        size = 0
        for source in self.sources:
            for span in split_source(source, self._part_bytes, self._options):
                if spans and size + span.size > self._part_bytes:
                    yield _part(spans)
                    spans, size = [], 0
                spans.append(span)
                size += span.size
        yield _part(spans)


class RecordInputs:
    """`identity` is None where a later run cannot tell whether its records are the same."""

    def __init__(self, given: Iterable[Any], head: list[Any], rest: Iterator[Any], part_bytes: int | None) -> None:
        self.identity = iterables.identify(given)
        self.total_bytes: int | None = None
        self.sources: list[InputFile] = []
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


def place_word(source: InputFile) -> str:
    """What the numbers of this file's records count."""
    return "record" if source.format in ("json", "parquet", "arrayrecord") else "line"


def _part(spans: list[Span]) -> Part:
    return Part(hash_json([span.describe() for span in spans]), sum(span.size for span in spans), tuple(spans))


def _first_records(source: InputFile, options: ReadOptions) -> tuple[list[Any], RecordError | None]:
    """And the first bad record. Those are the job's business, unless there is nothing else."""
    if source.format == "text" and options.split == "file" and not options.separator and source.size > BATCH_BYTES:
        return [{text_files.COLUMN: ""}], None  # Its one column is known without reading it.
    records: list[Any] = []
    bad: list[RecordError] = []

    def note(number: int, reason: str) -> None:
        bad.append(RecordError(number, reason))
        if len(bad) >= (_SAMPLE_RECORDS if records else _HOPELESS_RECORDS):
            raise bad[0]

    batches = read_span(Span(source, source.size), options, None, Ledger(note))
    with suppress(RecordError), closing(batches):
        size = 0
        for batch in batches:
            records += batch.values[: _SAMPLE_RECORDS - len(records)]
            size += iterables.weight(batch.values[:_SAMPLE_RECORDS])
            if len(records) == _SAMPLE_RECORDS or size >= BATCH_BYTES // 2:
                break
    return records, bad[0] if bad else None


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
