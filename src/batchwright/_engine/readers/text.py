"""A span as a stream of UTF-8 and as lines, for all formats of text; and the reader of plain text.

No encoding is guessed: a file is what its byte-order mark or `encoding` says, or else UTF-8. No more of a line is held
than `max_record_bytes` allows.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.readers.base import BATCH_BYTES, Bad, Block, Bulk, FileError, Item, Reading, ReadOptions, Span
from batchwright._engine.readers.files import HEAD_BYTES, decompress, detect_compression, named, open_file, peek
from batchwright._engine.readers.formats import FORMATS

COLUMN = "text"
BLANK_LINES = (b"\n\n", b"\n\r\n")

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. End its name in .zip, or give input_format='excel'",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as text, or give input_format='excel'",
    **{row.magic[0]: f"{row.magic[1]}. Give input_format={name!r}" for name, row in FORMATS.items() if row.magic},
    b"%PDF-1.": "a PDF. Extract its text first",
    b"\x1f\x8b\x08": "compressed twice. Decompress it once",
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Most UTF-16 is valid UTF-8 too, with a control character in every other byte.
_WIDE = re.compile(rb".{0,5}?(?:.[\0-\x09\x0e]){4}", re.S)
_FIRST_END_IS_CR = re.compile(rb"[^\r\n]*\r+[^\r\n]")
_FIRST_END_IS_DOUBLED = re.compile(rb"[^\r\n]*\r\r\n")
# How far past the limit a line is followed in search of its end.
_HOPELESS_BYTES = 1 << 30
_SPLIT_IT = "to cut the file into documents, give split or separator"
_MUCH_SPACE = re.compile(rb"\S\s{256,}+|\A\s{256,}+")


class TextStream(Reading):
    """The text of a span, whatever the file's compression, encoding and line ends.

    `chunks` hold UTF-8 unless the file is faulty, and `head` is how they begin. A range of bytes holds the lines that
    begin in it. `lines_before` and `state` tell where a block begins.
    """

    def __init__(self, file: IO[bytes], span: Span, options: ReadOptions, counters: Counters) -> None:
        super().__init__(span, options, counters)
        self._file = file
        self.is_verbatim = True  # Whether `chunks` are the stored bytes, so that the file can be read by ranges.
        self.lines_before = span.block.lines_before if span.block else 0
        self.state: Any = span.block.state if span.block else None
        if span.block is not None:
            chunks = self._block(span.block)
        else:
            chunks = self._whole() if span.stop is None else self._range(span.start, span.stop)
        self.head, self.chunks = peek(chunks)

    def over(self, content: bytes) -> "TextStream":
        """A stream over some of this one's text, for a look that counts nothing."""
        span = Span(self.span.source, 0, block=Block(content, 0, None))
        return TextStream(io.BytesIO(), span, self.options, Counters())

    def _stored(self) -> Iterator[bytes]:
        size = HEAD_BYTES
        while chunk := self._file.read(size):
            self.consumed += len(chunk)
            yield chunk
            if len(chunk) < size:
                return
            size = BATCH_BYTES

    def _block(self, block: Block) -> Iterator[bytes]:
        if block.counters is not None:
            self.counters.add(block.counters.counts, block.counters.ignored)
        if block.content is None:
            ahead = self.span.start
            for chunk in self._whole():
                yield chunk[ahead:]
                ahead = max(ahead - len(chunk), 0)
            return
        for start in range(0, len(block.content), BATCH_BYTES):
            self.consumed = self.span.size * start // len(block.content)
            yield block.content[start : start + BATCH_BYTES]

    def _whole(self) -> Iterator[bytes]:
        file_format = FORMATS[self.span.source.format]
        head, chunks = peek(self._stored())
        if compression := detect_compression(head, self.span.source):
            self.is_verbatim = False
            head, chunks = peek(decompress(chunks, compression))
        _refuse_other_kinds(head)
        encoding, mark_length = _find_encoding(head, self.options.encoding)
        if mark_length:
            head, chunks = peek(chain([next(chunks)[mark_length:]], chunks))
        if encoding != "utf-8":
            self.is_verbatim = False
            head, chunks = peek(_to_utf8(chunks, encoding))
        # A table's quoted cells may hold LF although its rows end in CR.
        is_table = file_format.is_table
        if (b"\r" in head[:-1] and b"\n" not in head) or (is_table and _FIRST_END_IS_CR.match(head)):
            self.is_verbatim = False
            self.counters.count(Count.CR_FILES)
            chunks = (chunk.replace(b"\r", b"\n") for chunk in _crlf_to_lf(chunks))
        elif is_table and _FIRST_END_IS_DOUBLED.match(head):
            # Python's csv module on Windows, without newline="", puts a further CR before each LF.
            self.is_verbatim = False
            chunks = _crlf_to_lf(chunks)
        if self.span.source.wrapper:
            self.is_verbatim = False
            chunks = file_format.reader.unwrap(chunks, self)
        return chunks

    def _range(self, start: int, stop: int) -> Iterator[bytes]:
        file = self._file
        if start:  # The line that has begun belongs to the range before.
            position, ended = file.seek(start - 1), False
            while not ended and position < stop and (passed := file.read(min(HEAD_BYTES, stop - position))):
                ended = b"\n" in passed
                position += passed.index(b"\n") + 1 if ended else len(passed)
            if not ended or position >= stop:
                return
        else:
            position = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(position)
        chunk = b""
        while position < stop and (chunk := file.read(min(BATCH_BYTES, stop - position))):
            position += len(chunk)
            self.consumed = position - start
            yield chunk
        while not chunk.endswith(b"\n") and (chunk := file.read(HEAD_BYTES)):
            chunk = chunk[: chunk.find(b"\n") + 1 or None]
            yield chunk


@contextmanager
def open_text(span: Span, options: ReadOptions, counters: Counters) -> Iterator[TextStream]:
    has_content = span.block is not None and span.block.content is not None
    opened = io.BytesIO() if has_content else open_file(span.source, options, in_order=span.stop is None)
    with named(span.source.path), opened as file:
        yield TextStream(file, span, options, counters)


def _refuse_other_kinds(head: bytes) -> None:
    if head.startswith(tuple(_NOT_TEXT)):
        raise FileError(next(f"this is {kind}" for magic, kind in _NOT_TEXT.items() if head.startswith(magic)))
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise FileError("this is a tar archive. Unpack it first, or give input_format='webdataset'")


def _find_encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """The codec for a file that begins with `head`, and the length of its byte-order mark."""
    if head.startswith(tuple(_MARKS)):
        return next((name, len(mark)) for mark, name in _MARKS.items() if head.startswith(mark))
    if given is None and b"\0" in head[:64] and _WIDE.match(head):
        raise FileError(
            f"line 1 begins with {brief(head[:12])}, and the byte 0x00 is no text in UTF-8. Give the file's encoding, "
            "such as encoding='utf-16-le' for UTF-16 from Windows"
        )
    name = codecs.lookup(given).name if given else "utf-8"
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name), 0


def _to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for chunk in chain(filter(None, chunks), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise FileError(f"on line {line:,}, {undecodable(error, encoding)}") from None
        line += text.count("\n")
        yield text.encode(errors="surrogatepass")


def undecodable(error: UnicodeDecodeError, encoding: str = "UTF-8") -> str:
    """The reason to reject a record or a file."""
    data, at = error.object, error.start
    example = ", such as encoding='cp1252' for Excel on Western Windows" if encoding == "UTF-8" else ""
    near = brief(data[max(at - 12, 0) : at + 8])
    return f"the byte 0x{data[at]:02x} in {near} is not {encoding}; give the file's encoding{example}"


def _crlf_to_lf(chunks: Iterator[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held).replace(b"\r\n", b"\n")
    yield held


class BadLine(str):
    """As much of a faulty line as could be read, so that a table still sees its quotation marks."""

    reason: str

    def because(self, reason: str) -> "BadLine":
        self.reason = reason
        return self


class BlankRun(bytes):
    """Many blank lines in one piece. They compress so well that a small file can hold a billion."""


def text_lines(stream: TextStream) -> Iterator[str | BlankRun]:
    """Each line with its end. One that cannot be read is a `BadLine`."""
    for run in line_runs(stream):
        if run is None:
            yield BadLine("\ufffd\n").because(stream.options.too_large("the line"))
        elif isinstance(run, BlankRun):
            yield run
        else:
            try:
                lines = list(map(bytes.decode, io.BytesIO(run)))
            except UnicodeDecodeError:
                lines = list(map(_decode_line, io.BytesIO(run)))
            yield from lines


def _decode_line(line: bytes) -> str:
    try:
        return line.decode(errors="surrogatepass")  # Half a UTF-16 pair is repaired and counted later.
    except UnicodeDecodeError as error:
        return BadLine(line.decode(errors="replace")).because(undecodable(error))


def line_runs(stream: TextStream) -> Iterator[bytes | None]:
    """Runs of whole lines, or `BlankRun`s. None stands for one line that is too long, and comes before it is passed."""
    limit = stream.options.max_record_bytes
    begun: list[bytes] = []
    length = 0  # Of the line that has not ended yet.
    for chunk in _with_blank_runs(stream.chunks):
        if isinstance(chunk, BlankRun):
            yield chunk
            continue
        end = chunk.rfind(b"\n") + 1
        rest = chunk[end:]
        if end:
            is_too_long = length > limit + 1
            run = chunk[chunk.find(b"\n") + 1 : end] if is_too_long else b"".join([*begun, memoryview(chunk)[:end]])
            if len(run) > limit:
                yield from _within(run, limit)
            elif run:
                yield run
            begun, length = [], 0
        was_within, length = length <= limit + 1, length + len(rest)
        if length <= limit + 1:  # The CR of a line end does not count.
            begun += [rest] if rest else []
        elif was_within:
            begun = []
            yield None
        elif length > limit + _HOPELESS_BYTES:
            raise FileError(f"{stream.options.too_large('a line')}, by over 1 GiB. Check the file's format")
    if begun:
        yield from _within(b"".join(begun), limit)


def _within(run: bytes, limit: int) -> Iterator[bytes | None]:
    """The run in pieces, with None for each line that is longer than `limit`."""
    lines, start = io.BytesIO(run).readlines(), 0
    for index, line in enumerate(lines):
        if len(line) > limit and len(line) - line.endswith(b"\n") - line.endswith((b"\r\n", b"\r")) > limit:
            if index > start:
                yield b"".join(lines[start:index])
            yield None
            start = index + 1
    if start < len(lines):
        yield b"".join(lines[start:])


def _with_blank_runs(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        start, sample = 0, chunk[::251]
        # The search is worth its time only where line ends are dense.
        for space in _MUCH_SPACE.finditer(chunk) if sample.count(b"\n") * 16 > len(sample) else ():
            first, end = chunk.find(b"\n", *space.span()) + 1, chunk.rfind(b"\n", *space.span()) + 1
            if first < end:
                yield chunk[start:first]
                yield BlankRun(chunk[first:end])
                start = end
        yield chunk[start:]


@dataclass(frozen=True)
class MarkSplitter:
    """A `Splitter` that cuts after any of `marks`."""

    marks: tuple[bytes, ...] = (b"\n",)
    state: object = None

    def cut(self, data: bytes) -> tuple[int, object]:
        return max((at + len(mark) for mark in self.marks if (at := data.rfind(mark)) >= 0), default=0), self.state


def read(stream: TextStream) -> Iterator[Item]:
    """A document for each line, paragraph, stretch between separators or file, numbered by its first line."""
    if separator := stream.options.separator:
        return _stretches(stream, separator.replace("\r\n", "\n").encode(errors="surrogatepass"))
    return {"line": _lines, "blank_line": paragraphs, "file": _whole_file}[stream.options.split](stream)


def has_a_record_a_line(stream: TextStream) -> bool:
    return stream.options.split == "line"


def splitter(stream: TextStream, counters: Counters) -> MarkSplitter | None:
    return {"line": MarkSplitter(), "blank_line": MarkSplitter(BLANK_LINES)}.get(stream.options.split)


def _lines(stream: TextStream) -> Iterator[Item]:
    number = stream.lines_before
    for line in text_lines(stream):
        number += 1
        if isinstance(line, BlankRun):
            stream.counters.count(Count.BLANK_LINES, lines := line.count(b"\n"))
            number += lines - 1
        elif type(line) is BadLine:
            yield number, Bad(line.reason), 0
        elif line.isspace():
            stream.counters.count(Count.BLANK_LINES)
        else:
            yield number, {COLUMN: line.removesuffix("\n").removesuffix("\r")}, len(line)
    yield number, Bulk(), 0


def paragraphs(stream: TextStream) -> Iterator[Item]:
    """Each run of lines that are not blank, as a record with the column `text`."""
    text = bytearray()
    number, first, is_too_large = stream.lines_before, 0, False
    lines = chain.from_iterable(io.BytesIO(run) if type(run) is bytes else [run] for run in line_runs(stream))
    for line in chain(lines, [b"\n"]):
        number += line.count(b"\n") if isinstance(line, BlankRun) else 1
        if line is not None and line.isspace():
            if text:
                yield first, _document(text[:-1], first), len(text)
            text, is_too_large = bytearray(), False
        elif not is_too_large:
            first = first if text else number
            text += (line or b"").removesuffix(b"\n").removesuffix(b"\r") + b"\n"
            if is_too_large := line is None or len(text) - 1 > stream.options.max_record_bytes:
                text.clear()
                yield first, Bad(stream.options.too_large("the paragraph")), 0


def _whole_file(stream: TextStream) -> Iterator[Item]:
    content = bytearray()
    for chunk in _crlf_to_lf(stream.chunks):
        content += chunk
        if len(content) > stream.options.max_record_bytes:
            yield 1, Bad(f"{stream.options.too_large('the text')}; {_SPLIT_IT}"), 0
            return
    yield 1, _document(content, 1), len(content)


def _stretches(stream: TextStream, separator: bytes) -> Iterator[Item]:
    """The texts between separators."""
    limit, content = stream.options.max_record_bytes, bytearray()
    line, first, size = 1, 1, 0
    for piece, ends in _cut(_crlf_to_lf(stream.chunks), separator):
        if size <= limit < size + len(piece):
            yield first, Bad(f"{stream.options.too_large('the text')}; {_SPLIT_IT}"), 0
        size += len(piece)
        content += piece if size <= limit else b""
        line += piece.count(b"\n") + ends * separator.count(b"\n")
        if not ends:
            continue
        if size <= limit and (stripped := len(content.lstrip())):
            yield first + content.count(b"\n", 0, size - stripped), _document(content, first), size
        elif size <= limit:
            stream.counters.count(Count.BLANK_STRETCHES)
        content, first, size = bytearray(), line, 0


def _cut(chunks: Iterator[bytes], separator: bytes) -> Iterator[tuple[bytes, bool]]:
    """Pieces of the stream, each with whether a separator or the end follows it."""
    held = b""
    for chunk in chunks:
        *ended, rest = (held + chunk).split(separator)
        yield from ((piece, True) for piece in ended)
        safe = max(len(rest) - len(separator) + 1, 0)  # The next separator may have begun already.
        held = rest[safe:]
        yield rest[:safe], False
    yield held, True


def _document(data: bytearray, first_line: int) -> dict[str, str] | Bad:
    try:
        return {COLUMN: data.decode(errors="surrogatepass")}
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        return Bad(("" if line == first_line else f"on line {line:,} of the file, ") + undecodable(error))
