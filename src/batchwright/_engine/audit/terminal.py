"""`show`: documents or rows in the terminal."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from batchwright._engine.audit.decoding import Decoder, Phrase, RowView
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief, counted, printable
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.store.store import Store

_LEGEND = "⟦targets⟧  ⟪control tokens⟫  ↵ ends a line of the text"
# Text that holds one of our marks must not pass for one.
_ESCAPED_MARKS = {ord(mark): mark.encode("unicode_escape").decode() for mark in "⟦⟧⟪⟫↵"}
_GREEN, _BOLD, _DIM, _PLAIN = "\x1b[32m", "\x1b[1m", "\x1b[2m", "\x1b[0m"


def show(
    data: Store | Dataset,
    indices: int | Iterable[int] | None = None,
    *,
    max_tokens: int | None = 400,
    color: bool | None = None,
    file: TextIO | None = None,
) -> None:
    """Print a store's documents, or the rows of `pack` or `pad`, with targets, borders and padding marked.

    The default is the first three. A document longer than `max_tokens` is shown by its two ends. The marks need no
    colour, which is on by default in a terminal.
    """
    if not isinstance(data, Store | Dataset):
        raise ArgumentError(f"data is {brief(data)}; give a store, or what pack or pad returned.")
    file = file or sys.stdout
    if color is None:
        color = file.isatty() and not os.environ.get("NO_COLOR")
    limit = None if max_tokens is None else check_integer("max_tokens", max_tokens)
    decoder = Decoder(data if isinstance(data, Store) else data.store, limit)
    chosen = range(min(3, len(data))) if indices is None else indices if isinstance(indices, Iterable) else [indices]
    lines = [_styled(_LEGEND, _DIM, color)]
    for given in chosen:
        index = check_integer("index", given, minimum=None)
        if isinstance(data, Store):
            lines += ["", *_lines(decoder.document(index), color)]
        else:
            lines += ["", _styled(f"═══ row {index} ═══", _BOLD, color), *_lines(decoder.row(data, index), color)]
    encoding = file.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=file)


def in_one_line(phrases: Iterable[Phrase]) -> str:
    return "".join(_marked(phrase, color=False) for phrase in phrases).replace("⟧⟦", "").replace("\n", "↵")


def _lines(view: RowView, color: bool) -> Iterator[str]:
    if view.padding_before:
        yield _styled(f"── padding: {counted(view.padding_before, 'token')}", _DIM, color)
    for segment in view.segments:
        place = f"{printable(segment.origin.file, keep='')}:{segment.origin.record}"
        sizes = f"{counted(segment.tokens, 'token')}, {counted(segment.targets, 'target')}"
        yield _styled(f"── {segment.title}: {sizes} ({place})", _BOLD, color)
        text = "".join(_marked(phrase, color) for phrase in segment.phrases).replace("⟧⟦", "")
        # The bar keeps a line of text from passing for a border.
        yield "│ " + text.replace("\n", "↵\n│ ")
    if view.padding_after:
        yield _styled(f"── padding: {counted(view.padding_after, 'token')}", _DIM, color)


def _marked(phrase: Phrase, color: bool) -> str:
    if phrase.omitted:
        return f"⟪… {counted(phrase.omitted, 'token')} not shown …⟫"
    text = printable(phrase.text).translate(_ESCAPED_MARKS)
    if phrase.control:
        text = f"⟪{text}⟫"
    return f"⟦{_styled(text, _GREEN, color)}⟧" if phrase.target else _styled(text, _DIM, color)


def _styled(text: str, style: str, color: bool) -> str:
    return f"{style}{text}{_PLAIN}" if color else text
