"""CSV and TSV: the header, then a record for each row. Every cell stays text."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief, counted
from batchwright._engine.readers.base import Bad, FileError, Item, ReadOptions, Span, Splitter, column_key
from batchwright._engine.readers.dialect import (
    BOM,
    MOST_COLUMNS,
    MOST_LINES,
    NUMBER,
    Dialect,
    Lines,
    RowReader,
    find_dialect,
    has_usual_name,
    is_blank,
    is_quoted,
)
from batchwright._engine.readers.text import BlankRun, TextStream, open_text, text_lines

_TOTAL = re.compile(r"(?:Grand |Sub-?)?(?:Totals?|TOTALS?|Sum|SUM):?|(?:Grand |Sub-?)total:?")
_TOTAL_WORDS = {
    "".join(parts) for parts in product(("", "grand", "sub", "sub-"), ("total", "totals", "sum"), ("", ":"))
}
_ESCAPED_MARK = re.compile(r'\w""|""\w')
_MANY_ROWS, _LONGEST_LABEL = 4, 32


@dataclass(frozen=True, slots=True)
class _Layout:
    """All that the top of a table says about its rows."""

    dialect: Dialect
    is_undecided: bool  # Tab-separated files come with and without quoting. Up to the first mark, both read alike.
    lines_above: int
    header: list[str]
    names: list[str]
    needed: int  # A row may lack the cells after these, whose columns have no name.
    strays: "_StrayMarks"


def read(stream: TextStream) -> Iterator[Item]:
    options, counters, lines = stream.options, stream.counters, Lines(text_lines(stream), stream.lines_before)
    layout: _Layout = stream.state or _read_layout(lines, stream, counters)
    while lines.number < layout.lines_above and lines.take() is not None:
        pass
    header, names, needed, width = layout.header, layout.names, layout.needed, len(layout.header)
    reader = RowReader(lines, layout.dialect, options.max_record_bytes)
    check = HeaderCheck(header, options)
    while (line := lines.take()) is not None:
        if layout.is_undecided and '"' in line:
            lines.put_back([line])
            layout = _decide_quoting(layout, lines, counters)
            reader = RowReader(lines, layout.dialect, options.max_record_bytes)
            continue
        number, cells, has_mark = lines.number, reader.row(line), line[0] == BOM
        if isinstance(cells, Bad):
            yield number, cells, 0
            continue
        is_suspect = has_mark or (len(line) <= check.longest and not check.words.isdisjoint(_folded(cells)))
        if not cells[0].strip() and is_blank(cells) and (width > 1 or '"' not in line):
            counters.count(Count.BLANK_LINES, 1 + lines.skip_blanks())
        elif is_suspect and check.repeats_header("line", number, cells, has_mark):
            counters.count(Count.REPEATED_HEADERS)
        elif len(cells) != width and (len(cells) < needed or not is_blank(cells[width:])):
            yield number, _misfit(cells, width, options.header_line == 0), 0
        elif is_suspect and "" in cells and (totals := check.as_totals(cells)):
            yield number, totals, 0
        elif lines.number > number and options.quoting == "auto" and layout.strays.merged_rows(cells):
            raise FileError(
                f"lines {number:,} to {lines.number:,} look like rows, but quotation marks make one of them, from "
                f"{brief(line.strip(), 60)} on. If the marks are text, give quoting='none'; if they enclose cells, "
                "quoting='csv'"
            )
        else:
            size = len(line) if lines.number == number else sum(map(len, cells))
            yield number, dict(zip(names, cells)), size + 64 * width  # noqa: B905 (a keyword makes zip slower)


def splitter(stream: TextStream, counters: Counters) -> Splitter:
    return _RowSplitter(stream, counters)


def _read_layout(lines: Lines, stream: TextStream, counters: Counters) -> _Layout:
    """Take the lines above the first row, and return what they show."""
    options = stream.options
    dialect = _go_to_header(stream, lines, counters)
    is_undecided = options.quoting == "auto" and dialect.delimiter == "\t"
    if (line := lines.take()) is None:
        return _Layout(dialect, is_undecided, lines.number, [], [], 0, _StrayMarks([], dialect))
    if options.header_line == 0:
        lines.put_back([line])
        header = RowReader(ahead := Lines(lines.window()[0]), dialect).row(ahead.take() or "")
        header = [""] * (line.count(dialect.delimiter) + 1 if isinstance(header, Bad) else len(header))
        needed = len(header)
    else:
        number, header = lines.number, RowReader(lines, dialect, options.max_record_bytes).row(line)
        if isinstance(header, Bad):
            raise FileError(f"the header on line {number} cannot be read: {header.reason}")
        if line.startswith("```"):
            raise FileError(f"line {number} is a Markdown code fence, {brief(line.strip())}. Remove both fences")
        is_undecided &= not (dialect.quoted and (line.startswith('"') or '\t"' in line))
        needed = max((column for column, name in enumerate(header, 1) if name.strip()), default=0)
    if len(header) > MOST_COLUMNS:
        raise FileError(
            f"line {max(lines.number, 1):,} has more than {MOST_COLUMNS:,} columns, which is the limit. Keep only the "
            "columns that are needed"
        )
    names = column_names(header, options, counters)
    return _Layout(dialect, is_undecided, lines.number, header, names, needed, _StrayMarks(lines.window()[0], dialect))


def _go_to_header(stream: TextStream, lines: Lines, counters: Counters) -> Dialect:
    """Take the lines above the header or, without one, above the first row."""
    options = stream.options
    if options.header_line:
        while lines.number < options.header_line - 1 and lines.take() is not None:
            pass
        window = lines.window()[0]
        if (lines.number or window) and not (window and window[0].strip()):
            found = "that line is blank" if window else f"the file has {counted(lines.number, 'line')}"
            raise FileError(f"header_line is {options.header_line}, but {found}. Lines count from 1")
    else:
        while (line := lines.take()) is not None and line.isspace():
            lines.skip_blanks()
        lines.put_back([] if line is None else [line])
        window = lines.window()[0]
    dialect = find_dialect(window, "\t" if stream.span.source.format == "tsv" else ",", options, counters)
    for _ in range(0 if options.header_line else dialect.first_line - 1):
        lines.take()
    return dialect


def column_names(header: list[str], options: ReadOptions, counters: Counters) -> list[str]:
    """The header's names. A column without one, or with one that is taken, is named by its position."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = cell.strip() or str(position)
        if name in names and has_usual_name([name]) and column_key(name) not in options.named_columns:
            raise FileError(
                f"two columns are named {brief(name)}. Name the one to use in columns: {brief(name)} is the first, "
                f"and {brief(f'{name}.{position}')} the second"
            )
        counters.count(Count.RENAMED_COLUMNS, name in names)
        while name in names:
            name += f".{position}"
        names[name] = None
    return list(names)


def _decide_quoting(layout: _Layout, lines: Lines, counters: Counters) -> _Layout:
    """The layout with its quoting settled. The next of `lines` is the first with a quotation mark."""
    dialect = replace(layout.dialect, quoted=is_quoted(*lines.window(), len(layout.header)))
    counters.count(Count.QUOTED_TABLES if dialect.quoted else Count.UNQUOTED_TABLES)
    return replace(layout, dialect=dialect, is_undecided=False)


def _misfit(cells: list[str], width: int, headless: bool) -> Bad:
    above = "the first row" if headless else "the header"
    fix = "check delimiter, quoting and header_line"
    if width == 1:
        fix = "if each line is one text, give a delimiter that the file does not hold, such as a tab"
    return Bad(f"the row {brief(cells)} has {counted(len(cells), 'cell')} and {above} has {width}; {fix}")


class _StrayMarks:
    """Tells a cell of several lines from rows that two stray quotation marks have merged, by a table's first rows."""

    def __init__(self, window: list[str], dialect: Dialect) -> None:
        self._delimiter, self._is_spaced = dialect.delimiter, dialect.spaced
        text = "".join(window)
        parsed = RowReader(Lines(window), dialect) if '"' in text else ()
        rows: dict[int, list[str]] = {}
        for number, row in parsed:
            if not isinstance(row, Bad):
                rows[number] = row
            elif "never closed" in row.reason:
                break  # The window may end inside a cell, whose lines are no rows.
        cells = Counter((column, cell) for row in rows.values() for column, cell in enumerate(row) if cell.strip())
        # Whether the writer encloses cells on purpose: for marks, for delimiters, or a lone column's for line ends.
        self._encloses_cells = (
            _ESCAPED_MARK.search(text) is not None
            or any(self._delimiter in cell and "\n" not in cell for _, cell in cells)
            or sum(len(row) == 1 and "\n" in row[0] for row in rows.values()) > 1
        )
        # Whether it encloses line ends: some cells have lines that are too short for rows.
        joined = ((self._delimiter.join(row), len(row)) for row in rows.values())
        self._encloses_lines = sum(self._as_rows(lines, width) is None for lines, width in joined if "\n" in lines) > 1
        # A program would have enclosed a first cell that holds a mark.
        self._has_bare_marks = any('"' in row[0] and window[number - 1][0] != '"' for number, row in rows.items())
        self._labels = {
            (column, cell)
            for (column, cell), count in cells.items()
            if len(cell) <= _LONGEST_LABEL and (count > 1 or not NUMBER.fullmatch(cell))
        }

    def merged_rows(self, row: list[str]) -> bool:
        """Whether a row of several lines may be several rows."""
        column, *others = (column for column, cell in enumerate(row) if "\n" in cell)
        cell = row[column]
        if len(row) == 1:
            is_plain = self._delimiter not in cell and '"' not in cell and all(map(str.strip, cell.split("\n")))
            return is_plain and (self._has_bare_marks or (cell.count("\n") > 1 and not self._encloses_cells))
        if others or column + cell.count(self._delimiter, 0, cell.find("\n")) < len(row) - 1:
            return False
        if (rows := self._as_rows(self._delimiter.join(row), len(row))) is None:
            return False
        return self._have_labels_or_ids(rows, row, column) or self._have_the_shape(rows, row, column)

    def _as_rows(self, lines: str, width: int) -> list[list[str]] | None:
        """The cells of each line. None unless there are several lines, each with at least `width` cells."""
        rows = [line.removesuffix("\r").split(self._delimiter) for line in lines.split("\n") if line.strip()]
        return rows if len(rows) > 1 and all(len(cells) >= width for cells in rows) else None

    def _have_labels_or_ids(self, rows: list[list[str]], row: list[str], column: int) -> bool:
        """Whether the lines have, in some other column, the table's labels or numbers that count up."""
        if '"' in row[column]:
            return False
        # Next to the cell, a number of its text such as 4,5 or 1,000 would look the same.
        has_number = re.search(rf"\d{re.escape(self._delimiter)}\d", row[column])
        for other in (other for other in range(len(row)) if abs(other - column) > bool(has_number)):
            if other < column and not self._is_spaced and all(cells[column].startswith(" ") for cells in rows[1:]):
                continue  # A line of prose may begin like a label, as in "No, thanks".
            values = [cells[other if other < column else other - len(row)] for cells in rows]
            are_ids = all(value.isdecimal() and len(value) <= _LONGEST_LABEL for value in values)
            if are_ids and all(int(second) - int(first) == 1 for first, second in pairwise(values)):
                return True
            if self._labels.issuperset((other, value) for value in values):
                return True
        return False

    def _have_the_shape(self, rows: list[list[str]], row: list[str], column: int) -> bool:
        """Whether each line has just a row's cells, with numbers in the same columns."""
        if self._encloses_lines or (len(rows) == 2 and self._encloses_cells):
            return False
        if any(len(cells) != len(row) for cells in rows):
            return False
        if row[0][:1].strip() and not any(cells[0][:1].strip() for cells in rows[1:]):
            return False  # Lines of code are indented.
        if column < len(row) - 1 and row[-1].strip() and not any(cells[-1].strip() for cells in rows[:-1]):
            return False  # Lines of verse, or of a letter, end in commas.
        # In prose a space follows each comma, and words stand where the rows have their numbers.
        numeric = [
            {bool(NUMBER.fullmatch(text)) for text in texts if text.strip()} for texts in zip(*rows, strict=True)
        ]
        del numeric[column]
        is_prose = not self._is_spaced and f"{self._delimiter} " in row[column]
        if any(len(kinds) > 1 for kinds in numeric):
            return len(rows) > _MANY_ROWS and not is_prose
        return {True} in numeric or not is_prose


class HeaderCheck:
    """Finds rows that are no data: a joined table's header, or totals.

    Only a row of up to `longest` characters can be one, and only if a cell of it, once `_folded`, is among `words`.
    """

    def __init__(self, header: list[str], options: ReadOptions) -> None:
        self._header, self._keys = header, _keys(header)
        # Numbers, which pandas gives to columns without names, say nothing about a row.
        self._names = {key for key in self._keys if key and not NUMBER.fullmatch(key)}
        spellings = _folded([cell for cell in header if column_key(cell) in self._names])
        self.words = {*self._names, *spellings, *_TOTAL_WORDS} - {""}
        self._seeks_totals = options.header_line is None
        self.longest = 2 * sum(map(len, header)) + 24 * len(header) + 64

    def repeats_header(self, place: str, number: int, cells: list[str], has_mark: bool = False) -> bool:
        """Whether the row is the header again. Raises at another table's. `has_mark` tells of a byte-order mark."""
        keys = _keys(cells)
        if keys == self._keys:
            return bool(self._names)
        known = self._names.intersection(keys)
        in_place = sum(key == expected and key in known for key, expected in zip(keys, self._keys, strict=False))
        others = [key for key in keys if key and key not in known]
        are_names = len(set(keys)) > 1 and known and all(has_usual_name([key]) for key in others)
        is_marked_header = has_mark and self._names and (known or has_usual_name(cells))
        if in_place > 1 or is_marked_header or (are_names and len(known) + len(others) >= len(self._names)):
            raise FileError(
                f"{place} {number:,} is the header of another table, {brief(cells)}, below {brief(self._header)}. "
                "Save each table as a file of its own, and give them all"
            )
        return False

    def as_totals(self, cells: list[str]) -> Bad | None:
        """A `Bad` if this row, which has gaps, holds only a word such as "Total" and numbers."""
        if self._seeks_totals:
            word, *sums = list(filter(None, map(str.strip, cells))) or [""]
            if sums and _TOTAL.fullmatch(word) and all(map(NUMBER.fullmatch, sums)):
                return Bad(f"the row {brief(cells)} holds totals; if it is data, give header_line")
        return None


def _folded(cells: list[str]) -> list[str]:
    """The cells in lower case and without white space. Every short row needs that, so all are done at once."""
    return "".join("\0".join(cells).lower().split()).split("\0")


def _keys(cells: list[str]) -> list[str]:
    keys = list(map(column_key, cells))
    while keys and not keys[-1]:
        keys.pop()
    return keys


class _RowSplitter:
    """Cuts between rows. A pattern passes over well-formed ones; where it stops early, the real reader decides."""

    def __init__(self, stream: TextStream, counters: Counters) -> None:
        self._stream, self._counters = stream, counters
        source = stream.span.source
        with open_text(Span(source, source.size), stream.options, Counters()) as start:
            self.state = _read_layout(Lines(text_lines(start)), start, counters)
        self._lines_above = self.state.lines_above

    def cut(self, data: bytes) -> tuple[int, object]:
        start = _after_lines(data, self._lines_above)
        if start is None or (self.state.is_undecided and not self._decide(data, start)):
            return 0, None
        dialect, end = self.state.dialect, data.rfind(b"\n") + 1
        if dialect.quoted and data.find(b'"', start) >= 0:
            quick = self._after_plain_rows(data, start)
            end = quick if 2 * quick > len(data) and quick > start else start + self._after_any_rows(data[start:end])
        if end <= start:
            return 0, None
        self._lines_above = 0
        return end, self.state

    def _decide(self, data: bytes, start: int) -> bool:
        """Settle what quotation marks mean, if there are any. Return whether `data` was enough for that."""
        if (mark := data.find(b'"', start)) < 0:
            return True
        lines = Lines(text_lines(self._stream.over(data[data.rfind(b"\n", 0, mark) + 1 : data.rfind(b"\n") + 1])))
        while (line := lines.take()) is not None and '"' not in line:
            pass  # A line that is too long shows no marks.
        lines.put_back([] if line is None else [line])
        if lines.window()[1]:
            return False
        self.state = _decide_quoting(self.state, lines, self._counters)
        return True

    def _after_plain_rows(self, data: bytes, start: int) -> int:
        dialect = self.state.dialect
        is_plain = dialect.delimiter.isascii() and dialect.delimiter != " " and not dialect.spaced
        if not is_plain or len(data) > self._stream.options.max_record_bytes or data.count(b"\n") > MOST_LINES:
            return 0
        between = re.escape(dialect.delimiter.encode())
        quoted_cell = rb'(?<![^%b\n])"[^"]*+(?:""[^"]*+)*+" *+(?=%b|\r?\n)' % (between, between)
        marks = rb'(?:%b|(?<=[^%b\n])(?<!\xef\xbb\xbf)")' % (quoted_cell, between)
        rows = re.compile(rb'(?:[^"]*\n|[^"]*+%b(?:[^"\n]*+%b)*+[^"\n]*+\n)*+' % (marks, marks)).match(data, start)
        return rows.end() if rows else 0

    def _after_any_rows(self, data: bytes) -> int:
        """The end of the last row past which the reader did not look ahead, as it does at a stray mark."""
        has_ended, safe = False, 0

        def until_the_end() -> Iterator[str | BlankRun]:
            nonlocal has_ended
            yield from text_lines(self._stream.over(data))
            has_ended = True

        lines = Lines(until_the_end())
        with suppress(FileError):
            for _ in RowReader(lines, self.state.dialect, self._stream.options.max_record_bytes):
                if has_ended:
                    break
                safe = safe if lines.has_looked_ahead else lines.number
        return _after_lines(data, safe) or 0


def _after_lines(data: bytes, count: int) -> int | None:
    if not count:
        return 0
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return int(ends[count - 1]) + 1 if count <= len(ends) else None
