"""The first records of an input, from which its schema is told."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from batchwright._engine.core.errors import InputError, counted
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.core.notices import Notice
from batchwright._engine.preparation.transform import Transform
from batchwright._engine.readers import iterables, text_files
from batchwright._engine.readers.model import BATCH_BYTES, InputFile, ReadOptions, Span
from batchwright._engine.readers.spans import read_span

MEMORY = "<records>"
SAMPLE_RECORDS = 100
TABLES = ("csv", "tsv", "excel")
_HOPELESS_RECORDS = 10_000


@dataclass(frozen=True)
class Sample:
    """`records` have been through the transform. `is_table` says that they are a table's, with text in every cell."""

    records: list[Any]
    place: str
    is_table: bool = False


def sample_files(sources: Sequence[InputFile], options: ReadOptions, transform: Transform | None) -> Sample:
    first_bad, filtered = None, 0
    for source in sources:
        is_one_text = source.format == "text" and options.split == "file" and not options.separator
        if is_one_text and source.size > BATCH_BYTES and transform is None:
            return Sample([{text_files.COLUMN: ""}], source.path)  # Its one column is known without reading it.
        sampler = _Sampler(transform)
        with closing(read_span(Span(source, source.size), options, None, sampler.ledger)) as batches:
            sampler.take(zip(batch.numbers, batch.values, strict=True) for batch in batches)
        if sampler.records:
            is_table = source.format in TABLES
            hint = " (header_line and delimiter set its layout)" if is_table else ""
            return Sample(sampler.records, source.path + hint, is_table and transform is None)
        filtered += sampler.ledger.counts[Notice.FILTERED_RECORDS]
        if sampler.bad and first_bad is None:
            first_bad = f"{source.path}, {source.unit} {sampler.bad[0].number}: {sampler.bad[0].reason}"
    where = sources[0].path + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    raise _nothing_in(where, first_bad, filtered)


def sample_records(records: Iterator[Any], transform: Transform) -> Sample:
    """Draws until the transform has kept some."""
    sampler, numbered = _Sampler(transform), enumerate(records, 1)
    sampler.take(iter(lambda: list(islice(numbered, SAMPLE_RECORDS)), []))
    if sampler.records:
        return Sample(sampler.records, MEMORY)
    first_bad = f"Record {sampler.bad[0].number} of the input: {sampler.bad[0].reason}" if sampler.bad else None
    raise _nothing_in("the input", first_bad, sampler.ledger.counts[Notice.FILTERED_RECORDS])


class _Sampler:
    """Bad records are the job's business, unless there is nothing else."""

    def __init__(self, transform: Transform | None) -> None:
        self._transform = copy(transform)  # The job's own function must not remember these records.
        self.records: list[Any] = []
        self.bad: list[RecordError] = []
        self.ledger = Ledger(self._note)

    def take(self, batches: Iterable[Iterable[tuple[int, Any]]]) -> None:
        size, transform = 0, self._transform
        with suppress(RecordError):
            for batch in batches:
                values = transform.rehearse(batch, self.ledger) if transform else (value for _, value in batch)
                for value in islice(values, SAMPLE_RECORDS - len(self.records)):
                    self.records.append(value)
                    size += iterables.weight(value)
                # A transform may keep so few that a full sample would take the whole input.
                if len(self.records) == SAMPLE_RECORDS or size >= BATCH_BYTES // 2 or (transform and self.records):
                    return

    def _note(self, number: int, reason: str) -> None:
        self.bad.append(RecordError(number, reason))
        if len(self.bad) >= (SAMPLE_RECORDS if self.records else _HOPELESS_RECORDS):
            raise self.bad[0]


def _nothing_in(where: str, first_bad: str | None, filtered: int) -> InputError:
    if first_bad:
        return InputError(f"{first_bad}. No record is readable.")
    if filtered:
        return InputError(
            f"The transform returned None for every record of {where} ({counted(filtered, 'record')}). "
            "It must return each record that is to be kept."
        )
    return InputError(f"The input is empty: there are no records in {where}.")
