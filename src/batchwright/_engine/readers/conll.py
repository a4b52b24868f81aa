"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import brief, counted
from batchwright._engine.readers.base import Bad, FileError, Item, Splitter
from batchwright._engine.readers.text import BLANK_LINES, COLUMN, MarkSplitter, TextStream, paragraphs

# Only ASCII white space separates cells, since a no-break space may be a word. Before a tab, so may a space.
_BETWEEN_TABS = re.compile(r"\A +(?=\t)|[^\t\r ](?:[^\t]*[^\t\r ])?")
_BETWEEN_SPACES = re.compile(r"[^\t\r ]+")
# A file that was joined on keeps its byte-order mark.
_BYTE_ORDER_MARK = re.compile(r"^\ufeff(?=\S)", re.M)
_DOCUMENT_START = "-DOCSTART-"
_METADATA = re.compile(r"# (?:[\w.-]+ ?= |id |newdoc\b|newpar\b)")
# A word's number, or in CoNLL-U also that of a contraction ("1-2") or of an implied word ("1.1").
_ID = re.compile(r"\d+(?:[-.]\d+)?")
_CONLLU_COLUMNS = ("words", "lemmas", "tags", "xpos", "feats", "heads", "deprels", "deps", "misc")


@dataclass(frozen=True, slots=True)
class _Layout:
    """`cell` finds the cells of a line. If the file `is_numbered`, the first is the word's number, and has no name."""

    cell: re.Pattern[str]
    names: tuple[str, ...]
    is_numbered: bool

    @property
    def width(self) -> int:
        return len(self.names) + self.is_numbered


def read(stream: TextStream) -> Iterator[Item]:
    """A record for each sentence, numbered by the line of its first word, or the line that makes it bad."""
    layout: _Layout = stream.state or _find_layout(stream.head)
    for first, paragraph, size in paragraphs(stream):
        if isinstance(paragraph, Bad):
            yield first, paragraph, 0
            continue
        text = paragraph[COLUMN]
        lines = (_BYTE_ORDER_MARK.sub("", text) if "\ufeff" in text else text).split("\n")
        # The start of a document ends a sentence even without a blank line.
        ends = [index for index, line in enumerate(lines) if line.startswith(_DOCUMENT_START)]
        start = 0
        for end in (*ends, len(lines)):
            if sentence := _sentence(lines[start:end], first + start, layout):
                yield *sentence, size
            start = end + 1


def splitter(stream: TextStream, counters: Counters) -> Splitter:
    return MarkSplitter((*BLANK_LINES, b"\n\t\n", b"\n \n"), _find_layout(stream.head))


def _find_layout(head: bytes) -> _Layout:
    """The layout of most of the first lines, so that a ragged one is the error wherever it stands."""
    lines = head.decode(errors="replace").split("\n")
    lines = [line.rstrip() for line in lines if line.strip() and not line.startswith(("# ", _DOCUMENT_START))]
    lines = [line for line in lines if not line.startswith("#")] or lines
    cell = _BETWEEN_TABS if 2 * sum("\t" in line for line in lines) >= max(len(lines), 1) else _BETWEEN_SPACES
    rows = [cells for cells in map(cell.findall, lines) if len(cells) > 1]
    if lines and not rows:
        raise FileError(f"lines such as {brief(lines[0])} have no tag. Put a tab or a space between a word and its tag")
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 2
    ids = [cells[0] for cells in rows if _ID.fullmatch(cells[0])]
    is_conllu = width == len(_CONLLU_COLUMNS) + 1
    is_numbered = width > 2 and len(ids) > 0.9 * len(rows) and "1" in ids and (is_conllu or "2" in ids)
    if is_numbered and is_conllu:
        return _Layout(cell, _CONLLU_COLUMNS, is_numbered)
    between = (f"column_{position}" for position in range(2 + is_numbered, width))
    return _Layout(cell, ("words", *between, "tags"), is_numbered)


def _sentence(lines: list[str], first: int, layout: _Layout) -> tuple[int, dict[str, list[str]] | Bad] | None:
    """The record with its number, or None if the lines are all comments."""
    rows: list[list[str]] = []
    width = layout.width
    for number, cells in enumerate(map(layout.cell.findall, lines), first):
        if len(cells) != width or layout.is_numbered or not rows:
            line = lines[number - first]
            # Without numbers, "#" may be a word and "#tag" is one. Comments then stand above the sentence.
            is_remark = not rows and line.startswith("# ") and (len(cells) != width or _METADATA.match(line))
            if is_remark or (layout.is_numbered and line.startswith("#")):
                continue
            if len(cells) != width or (layout.is_numbered and not _ID.fullmatch(cells[0])):
                return number, _misfit(line, len(cells), layout)
            if layout.is_numbered and not cells.pop(0).isdigit():
                continue
            if not rows:
                begins = number
        rows.append(cells)
    return (begins, dict(zip(layout.names, map(list, zip(*rows, strict=True)), strict=True))) if rows else None


def _misfit(line: str, cells: int, layout: _Layout) -> Bad:
    if cells == layout.width:
        return Bad(f"the line {brief(line)} does not begin with its word's number, as the others do; add that")
    between = "tabs" if layout.cell == _BETWEEN_TABS else "spaces"
    return Bad(
        f"the line {brief(line)} has {counted(cells, 'column')} and the file has {layout.width}; give each word "
        f"all its columns, with {between} between them"
    )
