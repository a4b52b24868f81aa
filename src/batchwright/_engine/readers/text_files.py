"""Plain text: a document for each file, line, paragraph or stretch between separators."""

from collections.abc import Iterator
from itertools import chain

from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.batching import Bad, Item, batched, too_large
from batchwright._engine.readers.lines import BadLine, byte_lines, text_lines, without_end
from batchwright._engine.readers.model import Records
from batchwright._engine.readers.streams import TextStream, UndecodableError, crlf_to_lf

COLUMN = "text"
_SPLIT_IT = "to cut the file into documents, give split or separator"


def read(stream: TextStream) -> Iterator[Records]:
    """A document's number is that of its first line."""
    if stream.options.split == "line":
        return _lines(stream)
    documents = _paragraphs(stream) if stream.options.split == "blank_line" else _stretches(stream)
    return batched(documents, stream.ledger, stream.consumed)


def _lines(stream: TextStream) -> Iterator[Records]:
    number = 0

    def documents() -> Iterator[Item]:
        nonlocal number
        for number, line in enumerate(text_lines(stream), stream.lines_before + 1):
            if type(line) is BadLine:
                yield number, Bad(line.reason), 0
            elif line.isspace():
                stream.ledger.count(Notice.BLANK_LINES)
            else:
                yield number, {COLUMN: without_end(line)}, len(line)

    yield from batched(documents(), stream.ledger, stream.consumed)
    yield Records([], [], number, stream.consumed())


def _paragraphs(stream: TextStream) -> Iterator[Item]:
    text = bytearray()
    first, is_too_large = 0, False
    lines = chain.from_iterable([None] if run is None else run for run in byte_lines(stream))
    for number, line in enumerate(chain(lines, [b"\n"]), stream.lines_before + 1):
        if line is not None and line.isspace():
            if text:
                yield first, _document(bytes(text[:-1]), first, stream), len(text)
            text, is_too_large = bytearray(), False
        elif not is_too_large:
            first = first if text else number
            text += (line or b"").removesuffix(b"\n").removesuffix(b"\r") + b"\n"
            if is_too_large := line is None or len(text) - 1 > stream.options.max_record_bytes:
                text.clear()
                yield first, Bad(too_large(stream.options, "the paragraph")), 0


def _stretches(stream: TextStream) -> Iterator[Item]:
    options, separator = stream.options, _separator(stream)
    parts: list[bytes] = []
    line = first = 1
    size = 0
    for data, ends in _cut(crlf_to_lf(stream.chunks), separator):
        was_within, size = size <= options.max_record_bytes, size + len(data)
        parts.append(data)
        if size > options.max_record_bytes:
            parts = []
            if was_within:
                yield first, Bad(f"{too_large(options, 'the text')}; {_SPLIT_IT}"), 0
            if not separator:
                return
        if separator:
            line += data.count(b"\n") + ends * separator.count(b"\n")
        if ends:
            whole, parts = b"".join(parts), []
            if not separator:
                yield 1, _document(whole, 1, stream), size
            elif whole and not whole.isspace():
                blank_lines = whole.count(b"\n", 0, len(whole) - len(whole.lstrip()))
                yield first + blank_lines, _document(whole, first, stream), size
            elif size <= options.max_record_bytes:
                stream.ledger.count(Notice.BLANK_STRETCHES)
            first, size = line, 0


def _separator(stream: TextStream) -> bytes:
    text = (stream.options.separator or "").replace("\r\n", "\n")
    if not text.isascii() and stream.is_windows_1252 and len(legacy := text.encode("cp1252", "ignore")) == len(text):
        return legacy
    return text.encode(errors="surrogatepass")


def _cut(chunks: Iterator[bytes], separator: bytes) -> Iterator[tuple[bytes, bool]]:
    """Pieces of the stream, each with whether a separator or the end follows it."""
    held = b""
    for chunk in chunks:
        if not separator:
            yield chunk, False
            continue
        *ended, rest = (held + chunk).split(separator)
        yield from ((piece, True) for piece in ended)
        # The next separator may have begun already.
        safe = max(len(rest) - len(separator) + 1, 0)
        held = rest[safe:]
        yield rest[:safe], False
    yield held, True


def _document(data: bytes, first_line: int, stream: TextStream) -> dict[str, str] | Bad:
    try:
        return {COLUMN: stream.decode(data)}
    except UndecodableError as error:
        line = first_line + data.count(b"\n", 0, error.position)
        return Bad(str(error) if line == first_line else f"on line {line:,} of the file, {error}")
