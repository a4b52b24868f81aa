"""CSV and TSV. Every cell stays the text that it is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchwright._engine.core.errors import brief, counted
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.batching import Bad, Item, batched
from batchwright._engine.readers.lines import text_lines
from batchwright._engine.readers.model import FileError, Records
from batchwright._engine.readers.streams import TextStream
from batchwright._engine.readers.table_form import find_form, is_quoted
from batchwright._engine.readers.table_rows import Dialect, Lines, RowReader, is_blank


@dataclass(frozen=True, slots=True)
class Layout:
    """All that the top of a table says about its rows. A row must have the first `needed` cells.

    Tab-separated files come with and without quoting. Up to the first mark both read alike, so it `is_undecided`.
    """

    dialect: Dialect
    is_undecided: bool
    lines_above: int
    header: list[str]
    names: list[str]
    needed: int


def read(stream: TextStream) -> Iterator[Records]:
    return batched(_records(stream), stream.ledger, stream.consumed)


def read_layout(lines: Lines, stream: TextStream, ledger: Ledger) -> Layout:
    """Take the lines above the first row."""
    options = stream.options
    dialect = _go_to_first_row(stream, lines, ledger)
    is_undecided = options.quoting == "auto" and dialect.delimiter == "\t"
    if (line := lines.take()) is None:
        return Layout(dialect, is_undecided, lines.number, [], [], 0)
    if options.header_line == 0:
        lines.put_back([line])
        header = RowReader(ahead := Lines(lines.window()[0]), dialect).row(ahead.take() or "")
        header = [""] * (line.count(dialect.delimiter) + 1 if isinstance(header, Bad) else len(header))
        needed = len(header)
    else:
        number, header = lines.number, RowReader(lines, dialect, options.max_record_bytes).row(line)
        if isinstance(header, Bad):
            raise FileError(f"the header on line {number} cannot be read: {header.reason}")
        is_undecided &= not (dialect.quoted and (line.startswith('"') or '\t"' in line))
        needed = max((column for column, name in enumerate(header, 1) if name.strip()), default=0)
    return Layout(dialect, is_undecided, lines.number, header, column_names(header, ledger), needed)


def decide_quoting(layout: Layout, lines: Lines, ledger: Ledger) -> Layout:
    """The next of `lines` is the first with a quotation mark."""
    dialect = replace(layout.dialect, quoted=is_quoted(*lines.window(), len(layout.header)))
    ledger.count(Notice.QUOTED_TABLES if dialect.quoted else Notice.UNQUOTED_TABLES)
    return replace(layout, dialect=dialect, is_undecided=False)


def _records(stream: TextStream) -> Iterator[Item]:
    options, ledger, lines = stream.options, stream.ledger, Lines(text_lines(stream), stream.lines_before)
    layout: Layout = stream.state or read_layout(lines, stream, ledger)
    while lines.number < layout.lines_above and lines.take() is not None:
        pass
    header, names, needed, width = layout.header, layout.names, layout.needed, len(layout.header)
    reader = RowReader(lines, layout.dialect, options.max_record_bytes)
    spanning = _SpanningCells(layout.dialect.delimiter, width)
    while (line := lines.take()) is not None:
        if layout.is_undecided and '"' in line:
            lines.put_back([line])
            layout = decide_quoting(layout, lines, ledger)
            reader = RowReader(lines, layout.dialect, options.max_record_bytes)
            continue
        number, cells = lines.number, reader.row(line)
        if isinstance(cells, Bad):
            yield number, cells, 0
        elif is_blank(cells) and (width > 1 or '"' not in line):
            ledger.count(Notice.BLANK_LINES)
        elif len(cells) != width and (len(cells) < needed or not is_blank(cells[width:])):
            yield number, _misfit(cells, width, options.header_line == 0), 0
        elif width > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0] and any(header):
            ledger.count(Notice.REPEATED_HEADERS)
        else:
            if lines.number > number:
                spanning.note(cells)
            yield number, dict(zip(names, cells, strict=False)), sum(map(len, cells)) + 64 * width
    if options.quoting == "auto":
        ledger.count(Notice.MERGED_ROWS, spanning.merged_rows)


class _SpanningCells:
    """Two stray quotation marks make one cell of all rows between them. Its lines then have a row's delimiters."""

    def __init__(self, delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        self._cells = self._suspects = self._suspect_lines = 0

    def note(self, row: list[str]) -> None:
        for column, cell in enumerate(row):
            if "\n" not in cell:
                continue
            first, *middle, last = (line.count(self._delimiter) for line in cell.split("\n"))
            self._cells += 1
            if column + first == self._width - 1 and last == column and set(middle) <= {self._width - 1}:
                self._suspects += 1
                self._suspect_lines += len(middle) + 1

    @property
    def merged_rows(self) -> int:
        """Among many texts of several lines, a few look like rows by chance."""
        return self._suspect_lines if 2 * self._suspects >= self._cells else 0


def _go_to_first_row(stream: TextStream, lines: Lines, ledger: Ledger) -> Dialect:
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
            pass
        lines.put_back([] if line is None else [line])
        window = lines.window()[0]
    form = find_form(window, "\t" if stream.span.source.format == "tsv" else ",", options)
    for _ in range(0 if options.header_line else form.first_line - 1):
        lines.take()
    ledger.count(Notice.TITLE_ROWS, form.titles)
    ledger.count(Notice.GUESSED_DELIMITERS, form.is_guess)
    ledger.count(Notice.SPACED_TABLES, form.dialect.spaced)
    return form.dialect


def column_names(header: list[str], ledger: Ledger) -> list[str]:
    """A column without a name, or with one that is taken, is named by its position."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = cell.strip() or str(position)
        ledger.count(Notice.RENAMED_COLUMNS, name in names)
        while name in names:
            name += f".{position}"
        names[name] = None
    return list(names)


def _misfit(cells: list[str], width: int, headless: bool) -> Bad:
    above = "the first row" if headless else "the header"
    fix = "check delimiter, quoting and header_line"
    if width == 1:
        fix = "if each line is one text, give a delimiter that the file does not hold, such as a tab"
    return Bad(f"the row {brief(cells)} has {counted(len(cells), 'cell')} and {above} has {width}; {fix}")
