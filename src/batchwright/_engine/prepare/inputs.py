"""A job's input: its first records, the states of its files, and parts that do not depend on the number of workers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchwright._engine.core.counters import Count, Counters, RecordError
from batchwright._engine.core.errors import ArgumentError, InputError, as_url, brief, counted, is_url
from batchwright._engine.core.hashing import checksum_file, hash_json
from batchwright._engine.core.unused import UNREAD, is_filled
from batchwright._engine.prepare.transform import Transform
from batchwright._engine.readers import memory, text
from batchwright._engine.readers.base import BATCH_BYTES, InputFile, ReadOptions, Records, Span, column_key
from batchwright._engine.readers.discover import find_sources
from batchwright._engine.readers.files import change_times, explained
from batchwright._engine.readers.formats import FORMATS
from batchwright._engine.readers.paths import with_roots
from batchwright._engine.readers.spans import is_large_share, read_span, records_before, split_source

MEMORY = "<records>"
_SAMPLE_RECORDS, _HOPELESS_RECORDS = 100, 10_000
_SMALLEST_PART, _LARGEST_PART, _PARTS = 1 << 22, 1 << 28, 1024
_SMALLEST_PART_OF_PATHS = 1 << 17  # Where a short record names a picture that takes long to check.
_SMALLEST_EMBEDDED = 1 << 11  # Lighter records name their pictures, or hold tiny ones.
_SMALL_CELL, _LONG_TEXT = 256, 1000  # Characters.
_BULK_FORMATS = ("jsonl", "parquet", "arrow")
_CHECKSUM_THREADS, _WORTH_A_THREAD = 8, 1 << 20


def open_inputs(
    inputs: Any, options: ReadOptions, transform: Transform | None, part_bytes: int | None, out: Path | None
) -> "Inputs":
    """Find the files that the user named, outside of `out`, or begin on the records that were given."""
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    # Pictures and clips stay encoded, unless a transform is to see them.
    inputs = memory.as_records(memory.undecoded(inputs) if options.takes_media and not transform else inputs)
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise ArgumentError(f"inputs is {brief(inputs)}; give a path, a glob, a folder, a list of them, or records.")
    rest = memory.iterate(inputs)
    head = list(islice(rest, _SAMPLE_RECORDS))
    if not head:
        raise InputError("The input is empty: it holds no path and no record.")
    if not all(isinstance(item, str | os.PathLike) for item in head):
        return RecordInputs(inputs, head, rest, options, transform, part_bytes)
    sources = find_sources([as_url(path) or os.fspath(path) for path in chain(head, rest)], options, out)
    if not sources:
        raise InputError(
            "The input is empty: it holds no file of a known format. Check it, or give input_format. "
            "For a folder of pictures, give processor."
        )
    return FileInputs(sources, options, transform, part_bytes)


@dataclass(frozen=True, slots=True)
class Part:
    """The work of one task: spans of files, or records from memory. `number` is its position in the input.

    `key` names it for updates. `name` names it for resuming, and also changes with any write to its files.
    """

    number: int
    key: str
    name: str
    size: int
    spans: tuple[Span, ...] = ()
    records: tuple[Records, ...] = ()

    @property
    def first_file(self) -> str:
        return self.spans[0].source.path if self.spans else MEMORY

    def emptied(self) -> "Part":
        """The part without its data, for a job to remember."""
        return replace(self, spans=tuple(span.emptied() for span in self.spans), records=())

    def place(self, span: int, record: int, options: ReadOptions) -> str:
        """Say where a record of one of the spans lies. That may read the file up to there, so it is for errors only."""
        if not self.spans:
            return f"record {record} of the input"
        source = self.spans[span].source
        return f"{source.path}, {source.unit} {records_before(self.spans[span], options) + record}"


class Sample(NamedTuple):
    """The first records, after the transform. `is_table` says that they are a table's, with text in every cell."""

    records: list[Any]
    place: str
    is_table: bool = False


class Inputs(ABC):
    """Files, or records in memory. `identity` is None where a later run cannot tell whether they are the same."""

    options: ReadOptions
    identity: str | None
    sample: Sample
    sources: Sequence[InputFile] = ()
    total_bytes: int | None = None
    can_repeat = True

    @abstractmethod
    def parts(self, wanted: Collection[str] | None, earlier: "Grouping") -> Iterator[Part]:
        """Cut the input into parts, as far as possible the `earlier` ones. `wanted` are the columns to be read."""

    def holds_long_texts(self) -> bool:
        """Whether texts can go from the files to the tokenizer in bulk, with little Python for each byte."""
        return False

    @cached_property
    def states(self) -> "FileStates":
        """The states of the files before any is tokenised, without checksums."""
        timed = zip(self.sources, change_times(self.sources), strict=True)
        return {source.path: FileState(source.size, source.stamp, time) for source, time in timed}

    @property
    def changes(self) -> str:
        """A stricter identity of the files, which even a changed permission alters."""
        return hash_json([state.change_time for state in self.states.values()]) if self.sources else ""

    def with_checksums(self, sources: Sequence[InputFile], known: "FileStates") -> "FileStates":
        """The states of some of the files. Local ones are read, unless they are untouched since they were `known`."""
        states = self.states

        def summed(source: InputFile) -> FileState:
            state, then = states[source.path], known.get(source.path)
            if then and then.checksum and state.is_untouched(then):
                return then
            if is_url(source.path):
                return state
            with explained(source.location):
                checksum = checksum_file(Path(source.location))
            # A file that was written meanwhile has no checksum that is sure to be of what the job read.
            is_stable = change_times([source]) == [state.change_time]
            return msgspec.structs.replace(state, checksum=checksum) if is_stable else state

        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            large = {file.path: pool.submit(summed, file) for file in sources if file.size > _WORTH_A_THREAD}
            return {file.path: large[file.path].result() if file.path in large else summed(file) for file in sources}


class FileInputs(Inputs):
    total_bytes: int

    def __init__(
        self, sources: list[InputFile], options: ReadOptions, transform: Transform | None, part_bytes: int | None
    ) -> None:
        self.sources, self.options, self._transform = sources, options, transform
        has_stamps = all(source.stamp for source in sources)
        self.identity = hash_json([source.describe() for source in sources]) if has_stamps else None
        self.total_bytes = sum(source.size for source in sources)
        # A power of two, so that a small change to one input leaves the other inputs' parts as they were.
        scaled = 1 << (self.total_bytes // _PARTS).bit_length()
        names_media = options.takes_media and all(FORMATS[source.format].is_text for source in sources)
        smallest = _SMALLEST_PART_OF_PATHS if names_media else _SMALLEST_PART
        self.part_bytes = part_bytes or min(max(scaled, smallest), _LARGEST_PART)
        self.sample = _sample_files(sources, options, transform)

    def holds_long_texts(self) -> bool:
        if self._transform or any(source.format not in _BULK_FORMATS for source in self.sources):
            return False
        cells = (cell for record in self.sample.records if isinstance(record, dict) for cell in record.values())
        return sum(len(cell) for cell in cells if isinstance(cell, str)) >= _LONG_TEXT * len(self.sample.records)

    def cuts(self, earlier: "Grouping") -> dict[str, "Cut"]:
        """How each file is cut, by path. A file keeps its cut through updates, however much the input grows."""
        new = [source for source in self.sources if source.path not in earlier.cuts]
        total = sum(source.size for source in new)
        return earlier.cuts | {source.path: Cut(self.part_bytes, is_large_share(source, total)) for source in new}

    def parts(self, wanted: Collection[str] | None, earlier: "Grouping") -> Iterator[Part]:
        cuts, states = self.cuts(earlier), self.states
        spans = chain.from_iterable(
            split_source(source, cuts[source.path].span_bytes, self.options, deal=cuts[source.path].is_dealt)
            for source in self.sources
        )
        for number, group in enumerate(earlier.group(spans, self.part_bytes)):
            key = _key_of(group)
            name = hash_json([key, *(states[span.source.path].change_time for span in group)])[:32]
            yield Part(number, key, name, sum(span.size for span in group), tuple(group))


class RecordInputs(Inputs):
    """Records in memory, of which `head` has been drawn, and `rest` follows."""

    def __init__(
        self,
        given: Iterable[Any],
        head: list[Any],
        rest: Iterator[Any],
        options: ReadOptions,
        transform: Transform | None,
        part_bytes: int | None,
    ) -> None:
        self.options, self.identity, self.can_repeat = options, memory.identify(given), not isinstance(given, Iterator)
        self._given, self._keeps_files = given, options.takes_media and not transform
        names_media = options.takes_media and memory.weight(head) < len(head) * _SMALLEST_EMBEDDED
        self._part_bytes = part_bytes or (_SMALLEST_PART_OF_PATHS if names_media else _SMALLEST_PART)
        self._unread: Iterator[Any] | None = chain(head, rest)
        if transform is None:
            self.sample = Sample(head, MEMORY)
        elif self.can_repeat:
            self.sample = _sample_records(memory.iterate(given), transform)
        else:
            ahead, self._unread = tee(self._unread)
            self.sample = _sample_records(ahead, transform)

    def parts(self, wanted: Collection[str] | None, earlier: "Grouping") -> Iterator[Part]:
        records, self._unread = self._unread or memory.iterate(self._given), None
        if wanted is not None:
            records = _blank_unwanted(records, with_roots(wanted))
        if self._keeps_files:
            records = map(memory.with_files, records)
        batch_bytes = min(BATCH_BYTES, self._part_bytes)
        batches, numbers = memory.chunks(records, batch_bytes), count()
        while chosen := tuple(islice(batches, self._part_bytes // batch_bytes)):
            key = hash_json([self.identity, chosen[0].numbers[0], chosen[-1].reached])[:32]
            yield Part(next(numbers), key, key, sum(batch.consumed for batch in chosen), records=chosen)


def _blank_unwanted(records: Iterator[Any], wanted: Collection[str]) -> Iterator[Any]:
    """Blank the cells that are not needed, which may be large or impossible to send to a worker."""
    needed: dict[Any, bool] = {}
    for record in records:
        for name, cell in record.items() if isinstance(record, dict) else ():
            if name not in needed:
                needed[name] = column_key(name) in wanted
            # A small cell stays, since its value may show that it matters.
            if needed[name] or type(cell) in (int, float, bool) or (type(cell) is str and len(cell) < _SMALL_CELL):
                continue
            record[name] = UNREAD if is_filled(cell) else None
        yield record


def _sample_files(sources: Sequence[InputFile], options: ReadOptions, transform: Transform | None) -> Sample:
    """Sample the first file that gives any record."""
    sampler = _Sampler(transform)
    for source in sources:
        is_one_text = source.format == "text" and options.split == "file" and not options.separator
        if is_one_text and source.size > BATCH_BYTES and transform is None:
            return Sample([{text.COLUMN: ""}], source.path)  # Its one column is known without reading it.
        with closing(read_span(Span(source, source.size), options, None, sampler.counters)) as batches:
            numbered = (zip(batch.numbers, batch.values, strict=True) for batch in batches)
            sampler.take(numbered, source)
        if sampler.records:
            is_table = FORMATS[source.format].is_table
            hint = " (header_line and delimiter set its layout)" if is_table else ""
            return Sample(sampler.records, source.path + hint, is_table and transform is None)
    raise sampler.why_empty(sources[0].path + (f" and {len(sources) - 1} more" if len(sources) > 1 else ""))


def _sample_records(records: Iterator[Any], transform: Transform) -> Sample:
    """Draw records until the transform has kept some."""
    sampler, numbered = _Sampler(transform), enumerate(records, 1)
    sampler.take(iter(lambda: list(islice(numbered, _SAMPLE_RECORDS)), []), None)
    if not sampler.records:
        raise sampler.why_empty("the input")
    return Sample(sampler.records, MEMORY)


class _Sampler:
    """Collects the first records. It passes over bad ones, which the job will report, unless there are no others."""

    def __init__(self, transform: Transform | None) -> None:
        self.records: list[Any] = []
        self.counters = Counters(self._note_bad)
        self._transform = copy(transform)  # The job's copy must not remember these records.
        self._bad: list[RecordError] = []  # Of the current file.
        self._first_bad = ""

    def take(self, batches: Iterable[Iterable[tuple[int, Any]]], source: InputFile | None) -> None:
        """Take from the batches of numbered records of one file, or of memory."""
        self._bad, size, transform = [], 0, self._transform
        with suppress(RecordError):
            for batch in batches:
                values = transform.try_on(batch, self.counters) if transform else (value for _, value in batch)
                for value in islice(values, _SAMPLE_RECORDS - len(self.records)):
                    self.records.append(value)
                    size += memory.weight(value)
                # A transform may keep so few that a full sample would take the whole input.
                if len(self.records) == _SAMPLE_RECORDS or size >= BATCH_BYTES // 2 or (transform and self.records):
                    return
        for bad in self._bad[:1]:
            place = f"{source.path}, {source.unit} {bad.number}" if source else f"Record {bad.number} of the input"
            self._first_bad = self._first_bad or f"{place}: {bad.reason}"

    def why_empty(self, where: str) -> InputError:
        if self._first_bad:
            return InputError(f"{self._first_bad}. No record is readable.")
        if filtered := self.counters.counts[Count.FILTERED_RECORDS]:
            return InputError(
                f"The transform returned None for every record of {where} ({counted(filtered, 'record')}). "
                "It must return each record that is to be kept."
            )
        return InputError(f"The input is empty: there are no records in {where}.")

    def _note_bad(self, number: int, reason: str) -> None:
        self._bad.append(RecordError(number, reason))
        if len(self._bad) >= (_SAMPLE_RECORDS if self.records else _HOPELESS_RECORDS):
            raise self._bad[0]


class FileState(msgspec.Struct, frozen=True, array_like=True):
    """Tells whether an input is the file that a job read, where its size and modification time cannot.

    Any write alters a file's change time, which cannot be set back. But so do a copy and a new permission, so a file
    with another change time is compared by its checksum.
    """

    size: int
    stamp: str
    change_time: int
    checksum: str | None = None

    def is_untouched(self, then: "FileState") -> bool:
        return (self.size, self.stamp, self.change_time) == (then.size, then.stamp, then.change_time)


FileStates = dict[str, FileState]  # By path.


class Cut(NamedTuple):
    """How a file is cut into spans: their size, and whether the main process reads it and deals out its text."""

    span_bytes: int
    is_dealt: bool


@dataclass(frozen=True)
class Grouping:
    """How an earlier job cut each file, by path, and which parts it made of the spans."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    # The parts' keys, by their first file and then by the files of all their spans.
    keys: dict[str, dict[tuple[str, ...], set[str]]] = field(default_factory=dict)

    def add(self, key: str, files: Sequence[str], cuts: Sequence[Cut]) -> None:
        self.cuts.update(zip(files, cuts, strict=False))
        self.keys.setdefault(files[0], {}).setdefault(tuple(files), set()).add(key)

    def group(self, spans: Iterator[Span], part_bytes: int) -> Iterator[list[Span]]:
        """Yield the spans of the earlier parts that are still whole, and between them groups of up to `part_bytes`."""
        drawn: list[Span] = []
        loose: list[Span] = []
        size = 0
        while drawn := drawn or list(islice(spans, 1)):
            # A span that brings its text along is large enough by itself.
            whole = drawn[:1] if drawn[0].block else self._earlier_part(drawn, spans)
            if loose and (whole or size + drawn[0].size > part_bytes):
                yield loose
                loose, size = [], 0
            if whole:
                del drawn[: len(whole)]
                yield whole
            else:
                size += drawn[0].size
                loose.append(drawn.pop(0))
        if loose:
            yield loose

    def _earlier_part(self, drawn: list[Span], later: Iterator[Span]) -> list[Span]:
        """The spans of an earlier part with which `drawn` begins, if any."""

        def is_of(index: int, file: str) -> bool:
            if index == len(drawn):  # Spans are drawn only as they are needed, since making one may read a file.
                drawn.extend(islice(later, 1))
            return index < len(drawn) and drawn[index].source.path == file

        for files, keys in self.keys.get(drawn[0].source.path, {}).items():
            if all(map(is_of, count(), files)) and _key_of(drawn[: len(files)]) in keys:
                return drawn[: len(files)]
        return []


def _key_of(spans: Sequence[Span]) -> str:
    return hash_json([span.describe() for span in spans])[:32]
