"""A table's delimiter, quoting and first row, and its lines as rows of cells as in RFC 4180.

The `csv` module will not do: it has one cell limit for the whole process, and cannot go on after an unclosed quote.
"""

import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.unused import HEADER_NAMES
from batchwright._engine.readers.base import Bad, FileError, ReadOptions, column_key
from batchwright._engine.readers.text import BadLine, BlankRun

BOM = "\ufeff"
MOST_LINES = 1_000_000  # In one row.
MOST_COLUMNS = 100_000
JUDGED_ROWS = 200
NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/-]*\s*")

_DELIMITERS = ",\t;|"
_WINDOW_LINES, _WINDOW_CHARACTERS = 1000, 1 << 20
_MOST_TITLE_ROWS, _LONGEST_NAME, _LONGEST_LINE = 30, 64, 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?\s*', re.I)
_AS_TEXT = "if quotation marks are part of the text, give quoting='none'"
# Up to a cell's closing mark or the line's end. It always matches.
_match_inside: Any = re.compile(r'[^"]*+(?:""[^"]*+)*+').match

Row = tuple[int, list[str]]


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a table's cells are written, and where they begin."""

    delimiter: str
    quoted: bool
    spaced: bool = False  # A space follows each delimiter, and is no part of the cell.
    first_line: int = 1  # That of the header or, without one, of the first row.
    titles: int = 0  # The rows above it.


def find_dialect(window: list[str], default: str, options: ReadOptions, counters: Counters) -> Dialect:
    """The dialect that fits a table's first lines best. With `header_line`, they begin at that line."""
    hint = _EXCEL_HINT.fullmatch(window[0]) if window and not options.header_line else None
    if hint:
        window = ["\n", *window[1:]]
    # Each candidate parses the window, which a huge line would make slow.
    window = [*(line[:_LONGEST_LINE] for line in window[:1]), *takewhile(lambda s: len(s) < _LONGEST_LINE, window[1:])]
    text = "".join(window)
    given = options.delimiter or (hint and hint[1])
    candidates = [
        _try(window, Dialect(delimiter, quoted, spaced), options)
        for delimiter in given or dict.fromkeys([default, *(mark for mark in _DELIMITERS if mark in text)])
        for quoted in _quotings(delimiter, options)
        for spaced in ((False, True) if delimiter not in " \t" and f"{delimiter} " in text else (False,))
    ]
    _, best = max(candidates, key=lambda candidate: candidate[0])  # The first wins a tie.
    if options.header_line == 0:
        best = replace(best, spaced=False)  # Only a header shows that the spaces are layout.
    elif not given:
        best = _for_one_column(window[best.first_line - 1 :], best)
    counters.count(Count.TITLE_ROWS, best.titles)
    counters.count(Count.GUESSED_DELIMITERS, not given and best.delimiter != default)
    counters.count(Count.SPACED_TABLES, best.spaced)
    return best


def _quotings(delimiter: str, options: ReadOptions) -> tuple[bool, ...]:
    if options.quoting == "auto":
        return (True, False) if delimiter == "\t" else (True,)
    return (options.quoting == "csv",)


def _try(window: list[str], dialect: Dialect, options: ReadOptions) -> tuple[tuple[float, ...], Dialect]:
    """A score for how well the dialect fits, and the dialect with the place of its header."""
    parsed = RowReader(Lines(window), dialect)
    filled = ((number, row) for number, row in parsed if isinstance(row, Bad) or not is_blank(row))
    rows = [(number, [] if isinstance(row, Bad) else row) for number, row in islice(filled, JUDGED_ROWS)]
    if not rows:
        return (0,), replace(dialect, first_line=len(window) + 1)
    index = header_index(rows, options.named_columns) if options.header_line is None else 0
    (number, header), body = rows[index], [cells for _, cells in rows[index + 1 :]]
    fit = 1 - _misfits(body, len(header)) / max(len(body), 1)
    is_table = len(header) > 1 and fit >= 0.5
    line = window[number - 1]
    all_spaced = len(header) > 1 and line.count(f"{dialect.delimiter} ") >= len(header) - 1
    if dialect.spaced and not all_spaced:
        return (-1,), dialect
    # A single column says nothing for a delimiter, so the usual one stays.
    score = (has_usual_name(header), is_table, -index, len(header) > 1, fit * is_table, dialect.spaced)
    return score, replace(dialect, first_line=number, titles=index)


def _for_one_column(lines: list[str], dialect: Dialect) -> Dialect:
    """Another delimiter for a lone column whose commas have no quotation marks, as Excel saves it in much of Europe."""
    if dialect.delimiter != "," or not lines or "," in lines[0] or not any(", " in line for line in lines):
        return dialect

    def widths(delimiter: str) -> set[int]:
        rows = (row for _, row in RowReader(Lines(lines[1:]), replace(dialect, delimiter=delimiter)))
        return {len(row) for row in rows if not isinstance(row, Bad) and not is_blank(row)}

    if len(widths(",")) <= 1:  # If all rows have as many commas, it may be the header that lacks some.
        return dialect
    return replace(
        dialect, delimiter=next((mark for mark in ";\t" if mark not in lines[0] and widths(mark) == {1}), ",")
    )


def header_index(rows: list[Row], named: Collection[str] = ()) -> int:
    """Which row is the header. Titles and group names above it have fewer cells than the table, or stand apart."""
    width = max(Counter(len(cells) for _, cells in rows).items(), key=lambda item: item[::-1])[0]
    later = [cells for _, cells in rows[len(rows) // 2 :] if len(cells) == width]
    # The first column may be an unnamed index.
    used = [column for column in range(width > 1, width) if any(cells[column].strip() for cells in later)]
    top = rows[:_MOST_TITLE_ROWS]
    if len(top[0][1]) == width and any(column_key(cell) in named for cell in top[0][1]):
        return 0  # The user has named one of its columns.
    least = max(used, default=min(width - 1, 1)) + 1
    full = [len(cells) >= least and all(cells[column].strip() for column in used) for _, cells in top]
    remarks = [cells[:1] and cells[0].startswith("# ") for _, cells in top]
    usual = [index for index, (_, cells) in enumerate(top) if has_usual_name(cells)]
    for index in usual:
        number, cells = top[index]
        is_set_off = index and (number > top[index - 1][0] + 1 or all(remarks[:index]))
        apart = is_set_off and not any(full[above] for above in usual if above < index)
        if full[index] and (not index or (_are_names(cells) and (apart or not any(full[:index])))):
            return index
    if usual[:1] == [0]:
        return 0
    first = full.index(True) if any(full) else 0
    return first if _are_names(top[first][1]) else 0


def has_usual_name(cells: list[str]) -> bool:
    return any(len(cell) <= _LONGEST_NAME and column_key(cell) in HEADER_NAMES for cell in cells)


def _are_names(cells: list[str]) -> bool:
    return all(len(cell) <= _LONGEST_NAME and not NUMBER.fullmatch(cell) for cell in cells)


def is_quoted(window: list[str], is_whole: bool, width: int) -> bool:
    """Whether a tab-separated table's quotation marks enclose cells. The window begins at its first such mark."""
    literal = [cells for line in window if not is_blank(cells := _without_end(line).split("\t"))]
    lines = Lines(window)
    faults = doubled = spanning = 0
    for number, row in RowReader(lines, Dialect("\t", quoted=True)):
        if isinstance(row, Bad):
            if not is_whole and "never closed" in row.reason:
                break  # The window may end inside a cell.
            faults += 1
        elif not is_blank(row):
            text = "".join(window[number - 1 : lines.number])
            inner = [cell for cell in row if '"' in cell]
            # A program that quotes cells leaves no mark outside them.
            escaped = all('"' + cell.replace('"', '""') + '"' in text for cell in inner)
            faults += _misfits([row], width) or not escaped
            doubled += bool(inner) and escaped
            spanning += lines.number > number
    misfits = _misfits(literal, width)
    if faults != misfits or faults:
        return faults < misfits or doubled > faults
    if doubled:
        return True
    if spanning and width == 1:
        raise FileError(
            "a quotation runs over several lines, which may be one cell or several rows. "
            "Give quoting='csv' or quoting='none'"
        )
    return not spanning and _quotes_are_a_habit(literal)


def _quotes_are_a_habit(rows: list[list[str]]) -> bool:
    """Whether all text is quoted, or else, as by Excel, just the empty cells and those that hold a comma."""
    cells = [cell for row in rows for cell in row if cell and not NUMBER.fullmatch(cell)]
    quoted = [len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells]
    excel = all(has_marks == ("," in cell) or cell == '""' for cell, has_marks in zip(cells, quoted, strict=True))
    return (all(quoted) and len(rows) > 1) or excel


def _misfits(rows: list[list[str]], width: int) -> int:
    return sum(len(cells) < width or not is_blank(cells[width:]) for cells in rows)


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


class Lines:
    """Lines that can be put back. `number` is that of the last one taken."""

    def __init__(self, lines: Iterable[str | BlankRun], number: int = 0) -> None:
        self._rest = iter(lines)
        self._waiting: deque[str] = deque()
        self._blanks: io.BytesIO | None = None  # The rest of a `BlankRun`.
        self.number = number

    @property
    def has_looked_ahead(self) -> bool:
        return bool(self._waiting)

    def take(self) -> str | None:
        line = self._waiting.popleft() if self._waiting else self._blanks and self._blanks.readline().decode()
        if not line:
            self._blanks = None
            if isinstance(following := next(self._rest, None), BlankRun):
                self._blanks = io.BytesIO(following)
                following = self._blanks.readline().decode()
            line = following
        self.number += line is not None
        return line

    def skip_blanks(self) -> int:
        """Pass over the rest of a long run of blank lines, if one has begun, and return their number."""
        count = 0 if self._blanks is None or self._waiting else self._blanks.read().count(b"\n")
        self.number += count
        return count

    def put_back(self, lines: list[str]) -> None:
        self._waiting.extendleft(reversed(lines))
        self.number -= len(lines)

    def window(self) -> tuple[list[str], bool]:
        """The next lines, which stay to be taken, and whether they are the last."""
        lines: list[str] = []
        size, line = 0, None
        while (len(lines) < 3 or size < _WINDOW_CHARACTERS) and len(lines) < _WINDOW_LINES and (line := self.take()):
            lines.append(line)
            size += len(line)
        self.put_back(lines)
        return lines, line is None


class RowReader:
    """Takes lines until a row is whole. `limit` is the most bytes that a row may have."""

    def __init__(self, lines: Lines, dialect: Dialect, limit: int = 1 << 62) -> None:
        self._lines, self._dialect, self._limit = lines, dialect, limit
        # A quotation that is open at the end of a line before this one is known to fail.
        self._doomed_before = 0

    def __iter__(self) -> Iterator[tuple[int, list[str] | Bad]]:
        """Each row with the number of its first line."""
        while (line := self._lines.take()) is not None:
            yield self._lines.number, self.row(line)
            self._lines.skip_blanks()

    def row(self, line: str) -> list[str] | Bad:
        """The row that begins with `line`, which was just taken."""
        if line[:1] == BOM and type(line) is str:  # A file that was joined on keeps its byte-order mark.
            line = line[1:]
        if not self._dialect.quoted or '"' not in line:
            if type(line) is BadLine:
                return Bad(line.reason)
            cells = line.removesuffix("\n").removesuffix("\r").split(self._dialect.delimiter, MOST_COLUMNS)
            return [cells[0], *(cell.removeprefix(" ") for cell in cells[1:])] if self._dialect.spaced else cells
        further: list[str] = []
        row = self._quoted_row(line, further)
        for taken in (line, *further):
            if type(taken) is BadLine:
                return Bad(taken.reason)
        return row

    def _quoted_row(self, line: str, further: list[str]) -> list[str] | Bad:
        delimiter, spaced = self._dialect.delimiter, self._dialect.spaced
        cells: list[str] = []
        first, at, size = line, 0, 0
        while len(cells) <= MOST_COLUMNS:
            if not line.startswith('"', at):
                end = line.find(delimiter, at)
                if end < 0:
                    cells.append(_without_end(line[at:]))
                    return cells
                cells.append(line[at:end])
            else:
                inside = _match_inside(line, at + 1)
                pieces = [inside[0]]
                while inside.end() == len(line):
                    if len(further) == MOST_LINES:
                        return self._retreat(further, f"a quotation is still open after {MOST_LINES:,} lines")
                    following = None if self._lines.number < self._doomed_before else self._lines.take()
                    if following is None:
                        return self._retreat(further, f"the quotation mark in {brief(first, 40)} is never closed")
                    further.append(line := following)
                    size = (size or _utf8_size(first)) + _utf8_size(line)
                    if size > self._limit:
                        return self._pass_over(further)
                    inside = _match_inside(line, 0)
                    pieces.append(inside[0])
                cells.append("".join(pieces).replace('""', '"'))
                end = inside.end() + 1
                while delimiter != " " and line.startswith(" ", end):
                    end += 1
                if not line.startswith(delimiter, end):
                    if _without_end(line[end : end + 3]):
                        after = brief(_without_end(line[end : end + 20]))
                        return self._retreat(further, f"a quoted cell's closing mark is followed by {after}")
                    return cells
            at = end + 1 + (spaced and line.startswith(" ", end + 1))
        return Bad(f"the row has more than {MOST_COLUMNS:,} cells, which is the limit; check delimiter")

    def _retreat(self, further: list[str], reason: str) -> Bad:
        """Give up the row's first line, and put the others back to be read as rows."""
        self._doomed_before = max(self._doomed_before, self._lines.number)
        self._lines.put_back(further)
        further.clear()
        return Bad(f"{reason}; {_AS_TEXT}")

    def _pass_over(self, further: list[str]) -> Bad:
        """Skip to the end of a huge row, whose pieces must not become rows. Raises if that would skip all the rest."""
        first, marks = self._lines.number - len(further), 1 + sum(line.count('"') for line in further)
        further.clear()
        too_large = f"is larger than max_record_bytes ({self._limit:,})"
        while marks % 2:
            if self._lines.number - first >= MOST_LINES or (line := self._lines.take()) is None:
                raise FileError(f"the row on line {first:,} {too_large}, and its quotation has no end; {_AS_TEXT}")
            marks += line.count('"')
        return Bad(f"the row, which runs to line {self._lines.number:,}, {too_large}; {_AS_TEXT}")


def _without_end(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
