"""One sheet of an Excel or OpenDocument workbook, read as a table. Every cell becomes text, as in CSV."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from typing import Any

from batchwright._engine.core.errors import brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.batching import Bad, Item, batched, too_large
from batchwright._engine.readers.model import FileError, ReadOptions, Records, Span, column_key
from batchwright._engine.readers.streams import named, unpacked_copy
from batchwright._engine.readers.table_form import JUDGED_ROWS, Row, has_usual_name, header_index
from batchwright._engine.readers.table_rows import is_blank
from batchwright._engine.readers.tables import column_names

# Up to here, a float holds every whole number.
_EXACT = 2**53


def read(span: Span, options: ReadOptions, ledger: Ledger) -> Iterator[Records]:
    with named(span.source), unpacked_copy(span.source, options) as path, path.open("rb") as file, _explained():
        from python_calamine import CalamineWorkbook

        sheet = _choose(CalamineWorkbook.from_filelike(file), options, ledger)
    if sheet is not None:
        with named(span.source):
            yield from batched(_records(_rows(sheet, ledger), options, ledger), ledger, lambda: span.size)


@contextmanager
def _explained() -> Iterator[None]:
    from python_calamine import CalamineError

    try:
        yield
    except BaseException as error:
        # A panic in the library is no `Exception`, and its class cannot be imported.
        if not isinstance(error, CalamineError) and type(error).__name__ != "PanicException":
            raise
        reason = brief(str(error), 200)
        if "Cell limit" in reason:
            raise FileError(f"a sheet spans too many cells ({reason}). Delete stray cells far from its table") from None
        raise FileError(f"it is damaged, has a password, or is no workbook ({reason}). Save it again") from None


def _choose(book: Any, options: ReadOptions, ledger: Ledger) -> Any:
    """The sheet that was asked for, or else the first that looks like data, or has cells. The others are named."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    listed = [own for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
    names = [own.name for own in sorted(listed, key=lambda own: own.visible != SheetVisibleEnum.Visible)]
    if options.sheet is not None:
        alike = (name for name in names if column_key(name) == column_key(options.sheet))
        if (name := options.sheet if options.sheet in names else next(alike, None)) is None:
            raise FileError(f"it has no sheet {brief(options.sheet)}. Give one of {brief(names, 300)} as sheet")
        for unread in names:
            if unread != name:
                ledger.ignore("sheet", unread, None)
        return book.get_sheet_by_name(name)
    hidden = {own.name for own in listed if own.visible != SheetVisibleEnum.Visible}
    chosen, is_settled, filled = None, False, []
    for sheet in map(book.get_sheet_by_name, names):
        if sheet.start is not None:
            filled.append(sheet.name)
            if not is_settled:
                is_settled = sheet.name not in hidden and _looks_like_data(sheet)
                chosen = sheet if is_settled or chosen is None else chosen
    for unread in filled:
        if chosen is not None and unread != chosen.name:
            ledger.ignore("sheet", unread, Notice.UNREAD_SHEETS)
    return chosen


def _looks_like_data(sheet: Any) -> bool:
    """Unlike a cover sheet, it has a header that names a usual column."""
    top = list(islice(_rows(sheet, Ledger()), JUDGED_ROWS))
    return bool(top) and has_usual_name(top[header_index(top)][1])


def _rows(sheet: Any, ledger: Ledger) -> Iterator[Row]:
    """Those that are not blank, numbered as the spreadsheet shows them."""
    for number, values in enumerate(sheet.iter_rows() if sheet.start is not None else (), 1):
        if is_blank(cells := list(map(_as_text, values))):
            ledger.count(Notice.BLANK_LINES)
        else:
            yield number, cells


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    # A workbook stores all numbers as floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT else value)


def _records(rows: Iterator[Row], options: ReadOptions, ledger: Ledger) -> Iterator[Item]:
    top = list(islice(dropwhile(lambda row: row[0] < (options.header_line or 0), rows), JUDGED_ROWS))
    if options.header_line and (not top or top[0][0] != options.header_line):
        raise FileError(f"header_line is {options.header_line}, but that row is blank. Rows count from 1")
    if not top:
        return
    if options.header_line == 0:
        header = [""] * len(top[0][1])
    else:
        titles = 0 if options.header_line else header_index(top, options.named_columns)
        ledger.count(Notice.TITLE_ROWS, titles)
        header, top = top[titles][1], top[titles + 1 :]
    names = column_names(header, ledger)
    for number, cells in chain(top, rows):
        size = sum(map(len, cells))
        if size > options.max_record_bytes:
            yield number, Bad(too_large(options, "the row")), 0
        elif len(cells) > 1 and cells == header:
            ledger.count(Notice.REPEATED_HEADERS)
        else:
            yield number, dict(zip(names, cells, strict=True)), size + 64 * len(cells)
