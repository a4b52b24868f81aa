"""One sheet of an Excel or OpenDocument workbook, read as a table. Every cell becomes text, as in CSV."""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.readers.base import Bad, FileError, Item, Reading, ReadOptions, column_key
from batchwright._engine.readers.csv import HeaderCheck, column_names
from batchwright._engine.readers.dialect import JUDGED_ROWS, has_usual_name, header_index
from batchwright._engine.readers.files import unpacked_copy

# A row's number, and its filled cells by their positions.
SparseRow = tuple[int, dict[int, str]]

_FREE_MEMORY, _MEMORY_RATIO = 1 << 30, 100
_NOTES = re.compile(r"about|codebook|cover.*|help|info.*|legend|licen[cs]e|meta(data)?|notes?|readme|sources?|summary")
_FEW_ROWS = 3


def read(reading: Reading) -> Iterator[Item]:
    options, counters = reading.options, reading.counters
    reading.consumed = reading.span.size
    with unpacked_copy(reading.span.source, options) as path, closing(_Workbook(Path(path))) as book:
        if (sheet := _choose(book, options, counters)) is not None:
            yield from _records(book.rows(sheet), options, counters)


class _Workbook:
    """Runs `workbook_process.py`, and asks it for sheets and rows."""

    def __init__(self, path: Path) -> None:
        self._memory = _FREE_MEMORY + _MEMORY_RATIO * path.stat().st_size
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("workbook_process.py"), path, str(self._memory)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"},
        )

    def sheets(self) -> dict[str, bool]:
        """Each sheet's name, and whether it is visible. This must be asked first."""
        return dict(self._answer("it"))

    def rows(self, sheet: str, most: int | None = None) -> Iterator[SparseRow]:
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), pickle.dumps((sheet, most)))
        while batch := self._answer(f"the sheet {brief(sheet)}"):
            yield from batch

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _answer(self, subject: str) -> Any:
        answer = None
        with suppress(EOFError, pickle.UnpicklingError):
            answer = pickle.load(self._process.stdout)
        if answer is None or (isinstance(answer, str) and "Cell limit" in answer):
            raise FileError(
                f"{subject} needs more memory than the limit of {self._memory >> 20:,} MiB, or than there is. Stray "
                "cells far from the table do that, and so does a long text that fills many cells. Delete them, or "
                "save the table as CSV"
            )
        if isinstance(answer, str):
            raise FileError(f"it is damaged, has a password, or is no workbook ({brief(answer, 200)}). Save it again")
        return answer


@dataclass(frozen=True, slots=True)
class _Top:
    """What the first rows of a sheet show. `columns` are the positions that they fill."""

    rows: list[SparseRow]
    columns: list[int]
    titles: int
    header: list[str]

    @classmethod
    def of(cls, rows: list[SparseRow], options: ReadOptions) -> "_Top":
        columns = sorted({position for _, cells in rows for position in cells})
        dense = [(number, [cells.get(position, "") for position in columns]) for number, cells in rows]
        titles = header_index(dense, options.named_columns) if options.header_line is None else 0
        return cls(rows, columns, titles, dense[titles][1])

    def names_data(self, options: ReadOptions) -> bool:
        """Whether its header names a usual column, or one that the user named."""
        return has_usual_name(self.header) or not options.named_columns.isdisjoint(map(column_key, self.header))


def _choose(book: _Workbook, options: ReadOptions, counters: Counters) -> str | None:
    """The sheet that was asked for, or else the only one with records. The others are named."""
    sheets = book.sheets()
    if options.sheet is not None:
        alike = (name for name in sheets if column_key(name) == column_key(options.sheet))
        if (chosen := options.sheet if options.sheet in sheets else next(alike, None)) is None:
            raise FileError(f"it has no sheet {brief(options.sheet)}. Give one of {brief(list(sheets), 300)} as sheet")
        unread = list(sheets)
    else:
        tops: dict[str, _Top] = {}
        for name in sorted(sheets, key=lambda name: not sheets[name]):
            if (sheets[name] or not tops) and (rows := list(book.rows(name, JUDGED_ROWS))):
                tops[name] = _Top.of(rows, options)
        chosen = _only_table(tops, options)
        unread = [name for name in sheets if name in tops or not sheets[name]]
    for name in unread:
        if name != chosen:
            counters.ignore("sheet", name)
    return chosen


def _only_table(tops: dict[str, _Top], options: ReadOptions) -> str | None:
    def holds_records(name: str) -> bool:
        top = tops[name]
        body = top.rows[top.titles + 1 :]
        if body and top.names_data(options):
            return True
        is_table = len(body) > _FEW_ROWS or (body and all(len(cells) > 1 for _, cells in top.rows[top.titles :]))
        return bool(is_table) and not _NOTES.fullmatch(column_key(name))

    tables = list(filter(holds_records, tops))
    if not any(tops[name].names_data(options) for name in tables):
        # With no header to go by, a short list may be the data, or more of it.
        tables = [name for name, top in tops.items() if len(top.rows) > 1 and not _NOTES.fullmatch(column_key(name))]
    if len(tables) > 1:
        raise FileError(f"the sheets {brief(tables, 300)} all hold records. Give one of them as sheet")
    return next(iter(tables or tops), None)


def _records(rows: Iterator[SparseRow], options: ReadOptions, counters: Counters) -> Iterator[Item]:
    first = list(islice(dropwhile(lambda row: row[0] < (options.header_line or 0), rows), JUDGED_ROWS))
    if options.header_line and (not first or first[0][0] != options.header_line):
        raise FileError(f"header_line is {options.header_line}, but that row is blank. Rows count from 1")
    if not first:
        return
    top, has_header = _Top.of(first, options), options.header_line != 0
    counters.count(Count.TITLE_ROWS, top.titles)
    previous, header = first[top.titles] if has_header else (first[0][0] - 1, {})
    names = column_names([header.get(position, "") for position in range(top.columns[-1] + 1)], options, counters)
    check, usual = HeaderCheck(top.header if has_header else [], options), set(top.columns)
    for number, cells in chain(first[top.titles + has_header :], rows):
        counters.count(Count.BLANK_LINES, number - previous - 1)
        previous, size = number, sum(map(len, cells.values()))
        # A cell outside the table widens only its own row.
        columns = top.columns if usual.issuperset(cells) else sorted(usual.union(cells))
        row = [cells.get(position, "") for position in columns]
        if size > options.max_record_bytes:
            yield number, Bad(options.too_large("the row")), 0
        elif size <= check.longest and check.repeats_header("row", number, row):
            counters.count(Count.REPEATED_HEADERS)
        elif size <= check.longest and "" in row and (totals := check.as_totals(row)):
            yield number, totals, 0
        else:
            keys = (names[position] if position < len(names) else str(position + 1) for position in columns)
            yield number, dict(zip(keys, row, strict=True)), size + 64 * len(row)
