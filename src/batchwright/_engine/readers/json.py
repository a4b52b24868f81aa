"""JSON Lines, arrays of any size, and indented records that follow one another. The content decides which it is.

Records that are not on a line each are cut out at their borders, and then decoded one by one. A wrapper, as in
`{"version": 1, "data": [...]}` or `{"q1": {...}, "q2": {...}}`, is first taken off the stream. Its line ends stay, and
with them all line numbers.
"""

import codecs
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.kernels import HAS_KERNELS, kernels
from batchwright._engine.core.ragged import Ragged, Texts
from batchwright._engine.core.unused import RECORD_NAMES
from batchwright._engine.readers.base import (
    BATCH_BYTES,
    KEY,
    Bad,
    Bulk,
    FileError,
    InputFile,
    Item,
    ReadOptions,
    Span,
    Splitter,
    TextRecords,
    column_key,
)
from batchwright._engine.readers.formats import find_held_out
from batchwright._engine.readers.text import BlankRun, MarkSplitter, TextStream, line_runs, open_text, undecodable

_decode_strictly = msgspec.json.Decoder().decode
_decode_leniently = json.JSONDecoder(strict=False).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_STRICT_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)

# What may stand between top-level values: files that were joined with `cat` keep their byte-order marks.
_BETWEEN = b" \t\r\n,\xef\xbb\xbf"
_CLOSING = (b"]", b"}")
_REMARK = re.compile(rb"(?:\s*(?://|#|```)[^\n]*)+")
_ARRAY_OF_RECORDS = re.compile(rb"\[\s*[{\]]")
_SPEAKER_KEYS = frozenset({"role", "from", "speaker", "author", "type"})
_FIRST_MESSAGE = re.compile(
    rb'\s*\[\s*\{(?:\s*"\w+"\s*:\s*(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\w.]++)\s*,)*?'
    rb'\s*"(?:role|from|speaker|type)"\s*:\s*"(?:system|developer|user|human|prompter|assistant|gpt|model|ai|bot)"',
    re.I,
)
_OR_WHOLE = "or field='' if the whole object is one record"


def read(stream: TextStream) -> Iterator[Item]:
    return _read_lines(stream) if has_a_record_a_line(stream) else _read_values(stream)


def identify(source: InputFile, options: ReadOptions) -> InputFile:
    """The source with the format and the wrapper that its content shows."""
    if options.field:
        return replace(source, format="json", wrapper=tuple(options.field.split(".")))
    if source.format != "json":
        return source
    with open_text(Span(source, source.size), options, Counters()) as stream:
        if (remark := _REMARK.match(stream.head)) and _find_wrapper(iter([stream.head[remark.end() :]]), ()):
            start = brief(remark[0].decode(errors="replace"))
            raise FileError(f"it begins with {start}, which is not JSON. Remove that")
        may_guess = options.field is None and stream.head.lstrip().startswith(b"{")
        if may_guess and (wrapper := _find_wrapper(stream.chunks, options.named_columns)):
            return replace(source, wrapper=wrapper)
        return replace(source, format="jsonl") if _holds_lines(stream.head, in_doubt=False) else source


def has_a_record_a_line(stream: TextStream) -> bool:
    span = stream.span
    if span.block is not None:
        return stream.state is None
    return span.source.format == "jsonl" and (span.stop is not None or _holds_lines(stream.head, in_doubt=True))


def splitter(stream: TextStream, counters: Counters) -> Splitter:
    return MarkSplitter() if has_a_record_a_line(stream) else _ValueSplitter()


def records_before(span: Span, options: ReadOptions) -> int:
    with open_text(Span(span.source, span.source.size), options, Counters()) as stream:
        return sum(1 for _ in _pieces(stream, _first_bytes(stream.chunks, span.start), is_last=False))


def _first_bytes(chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    while size > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[:size]
        size -= len(chunk)


def _holds_lines(head: bytes, in_doubt: bool) -> bool:
    """Whether a file that begins like this has a record on each line, rather than an array or indented records."""
    first, _, rest = head.lstrip().partition(b"\n")
    first, second = first.rstrip(), rest.lstrip().partition(b"\n")[0].rstrip()
    record_follows = second.startswith(b"{") and second.endswith(b"}")
    if first.startswith(b"["):
        is_open = first.endswith((b",", b"{")) or (second and not first.endswith(b"]"))
        if (in_doubt or second) and not is_open and _FIRST_MESSAGE.match(first):
            return True
        if first == b"[" or first.endswith((b",", b"{")) or (not second and _ARRAY_OF_RECORDS.match(first)):
            return False
        return record_follows or (in_doubt and (not second or first.endswith(b"]")))
    if first.startswith(b"{"):
        if first.endswith(b"}") or not second:
            return True
        if first.endswith((b"{", b"[")):
            return record_follows and first.endswith(b"{")
    return record_follows or in_doubt


def _read_lines(stream: TextStream) -> Iterator[Item]:
    number = stream.lines_before
    for run in line_runs(stream):
        if run is None:
            number += 1
            yield number, Bad(stream.options.too_large()), 0
        elif isinstance(run, BlankRun):
            stream.counters.count(Count.BLANK_LINES, lines := run.count(b"\n"))
            number += lines
        elif values := from_json_lines(run, stream.options.text_column) or _decode_lines(run):
            number += len(values)
            yield number, Bulk(values), len(run)
        else:
            for line in io.BytesIO(run):
                number += 1
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, as_record(decode_record(line, stream.counters)), len(line)
                else:
                    stream.counters.count(Count.BLANK_LINES)
    yield number, Bulk(), 0


def from_json_lines(lines: bytes, column: str | None) -> TextRecords | None:
    """The records with their texts in one buffer. None unless each line is strict JSON with a string in `column`."""
    found = column and HAS_KERNELS and kernels.take_json_column(lines, column.encode(errors="surrogatepass"))
    if not (column and found):
        return None
    content, offsets, rest = found
    texts = Texts(Ragged(np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64)))
    first = rest[: len(rest) // len(texts)]
    repeats = len(texts) if first * len(texts) == rest else 1
    try:
        outlines = msgspec.json.decode(b"[" + (first if repeats > 1 else rest)[:-1] + b"]")
    except _STRICT_ERRORS:
        return None
    return TextRecords(column, texts, outlines * repeats)


def _decode_lines(run: bytes) -> list[object] | None:
    """The records. None unless each line is strict JSON."""
    try:
        values = list(map(_decode_strictly, io.BytesIO(run)))
    except _STRICT_ERRORS:
        return None
    return list(map(as_record, values)) if list in map(type, values) else values


def decode_record(data: bytes, counters: Counters) -> Any:
    """The value, or a `Bad`. Only the slower standard decoder takes NaN, lone surrogates and raw tabs."""
    try:
        return _decode_strictly(data)
    except _STRICT_ERRORS:
        pass
    try:
        # Files that were joined with `cat` keep their byte-order marks.
        text = data.decode(errors="surrogatepass").removeprefix("\ufeff").strip()
    except UnicodeDecodeError as error:
        return Bad(undecodable(error))
    try:
        value = _decode_leniently(text)
    except json.JSONDecodeError as error:
        near = brief(text[max(error.pos - 20, 0) : error.pos + 20])
        return Bad(f"this is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1:,}, near {near})")
    except ValueError:
        return Bad("a number has too many digits")
    except RecursionError:
        return Bad("the record is nested deeper than Python's recursion limit")
    counters.count(Count.LENIENT_JSON_RECORDS)
    return value


def as_record(value: Any) -> Any:
    """A list of messages gets a column. Any other value stays as it is."""
    is_chat = type(value) is list and value and isinstance(value[0], dict) and _SPEAKER_KEYS & value[0].keys()
    return {"messages": value} if is_chat else value


def _read_values(stream: TextStream) -> Iterator[Item]:
    """The items of top-level arrays, and top-level objects. A file named as JSON Lines is still numbered by line."""
    by_line, block = stream.span.source.format == "jsonl", stream.span.block
    is_last = block is None or block.counters is not None
    for index, (line, data) in enumerate(_well_formed_pieces(stream) or _pieces(stream, stream.chunks, is_last), 1):
        value = data if isinstance(data, Bad) else as_record(decode_record(data, stream.counters))
        if type(value) is Bad and not by_line:
            value = Bad(f"{value.reason}; it begins on line {line:,}")
        yield line if by_line else index, value, 0 if isinstance(data, Bad) else len(data)


def _well_formed_pieces(stream: TextStream) -> Iterator[tuple[int, bytes | Bad]] | None:
    """`_pieces` of a block from the middle of an array, which msgspec takes apart faster. None if it is faulty."""
    content = stream.span.block and stream.state == b"[" and stream.span.block.content
    if not content or not content.endswith(b",") or len(content) > stream.options.max_record_bytes:
        return None
    try:
        items = _split_array(b"".join([b"[", memoryview(content)[:-1], b"]"]))
    except _STRICT_ERRORS:
        return None

    def with_lines() -> Iterator[tuple[int, bytes]]:
        line, start, end = stream.lines_before + 1, 0, 0
        for data in map(bytes, items):
            begins = content.index(data[:1], end)
            line += content.count(b"\n", start, begins)
            start, end = begins, begins + len(data)
            yield line, data

    return with_lines()


def _pieces(stream: TextStream, chunks: Iterator[bytes], is_last: bool) -> Iterator[tuple[int, bytes | Bad]]:
    """Each record's bytes, with the line on which they begin."""
    within: bytes = stream.state or b""  # The bracket that opened the current top-level value.
    borders, piece = _Borders(len(within)), _Piece(stream.options, stream.lines_before + 1)
    for chunk in filter(None, chunks):
        start = 0
        for place, mark in borders.find(chunk):
            if mark == b"," and within == b"{":
                continue
            # An object's braces belong to it, and an array's brackets to none of its items.
            yield from piece.add(chunk[start : place + (within == b"{")])
            start = place + (mark != b"{")
            following = _open_bracket(within, mark, piece.line)
            yield from piece.end(is_record=bool(within))
            within = following
        yield from piece.add(chunk[start:])
    if within and is_last:
        raise FileError(
            f"this is not JSON: it ends inside the record that begins on line {piece.line:,}, or before its closing "
            "bracket. The file is cut short, or a bracket or quotation mark there has no partner"
        )
    yield from piece.end(is_record=False)


def _open_bracket(within: bytes, mark: bytes, line: int) -> bytes:
    """The top-level bracket that is open after `mark`, if `within` was before it."""
    if mark in _CLOSING and within + mark not in (b"[]", b"{}"):
        raise FileError(f"this is not JSON: a bracket or quotation mark on or after line {line:,} has no partner")
    if mark == b",":
        return within
    return b"" if mark in _CLOSING else mark


class _Piece:
    """The bytes since the last border, and the `line` on which they begin. Past the limit they are only counted."""

    def __init__(self, options: ReadOptions, line: int) -> None:
        self._options, self._parts = options, list[bytes]()
        self._size, self.line, self._next_line = 0, line, line

    def add(self, data: bytes) -> list[tuple[int, Bad]]:
        """Returns the bad record, at the moment when the piece grows past the limit."""
        self._next_line += data.count(b"\n")
        if not self._size:
            data = data.lstrip()
            self.line = self._next_line - data.count(b"\n")
        was_within, self._size = self._size <= self._options.max_record_bytes, self._size + len(data)
        if self._size <= self._options.max_record_bytes:
            self._parts.append(data)
            return []
        self._parts.clear()
        return [(self.line, Bad(self._options.too_large()))] if was_within else []

    def end(self, is_record: bool) -> list[tuple[int, bytes | Bad]]:
        """Returns the piece unless it is empty. One that lies between top-level values is a bad record."""
        data, self._parts, self._size = b"".join(self._parts), [], 0
        if is_record:
            return [(self.line, data)] if data else []
        if not data.strip(_BETWEEN):
            return []
        return [(self.line, Bad(f"{brief(data[:100].decode(errors='replace').strip())} is not a JSON array or object"))]


class _ValueSplitter:
    """Cuts after a comma of a top-level array, or after a top-level value. `state` is the bracket that is open."""

    state = b""

    def cut(self, data: bytes) -> tuple[int, object]:
        before = within = after = self.state
        borders, last = _Borders(len(before)), 0
        for start in range(0, len(data), BATCH_BYTES):
            for place, mark in borders.find(data[start : start + BATCH_BYTES]):
                within = _open_bracket(within, mark, line=0)  # The worker will meet a fault again, and report it.
                if mark in _CLOSING or (mark == b"," and within == b"["):
                    last, after = start + place + 1, within
        self.state = after
        return last, before


_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_KINDS = bytes(
    {'"': _QUOTE, ",": _COMMA, "[": _OPEN, "{": _OPEN, "]": _CLOSE, "}": _CLOSE}.get(chr(byte), 0)
    for byte in range(256)
)


class _Borders:
    """Finds the brackets of top-level values and the commas directly inside them, by chunks, without decoding."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def find(self, chunk: bytes) -> list[tuple[int, bytes]]:
        """Each border's position and character."""
        if self._escaped:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = chunk.endswith(b"\\")
        everywhere = np.frombuffer(chunk.translate(_KINDS), np.uint8)
        places = np.flatnonzero(everywhere != 0)
        kinds = everywhere[places]
        is_quote = kinds == _QUOTE
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        if len(places):
            self._in_string = bool(in_string[-1])
        outside = ~(in_string | is_quote)
        places, kinds = places[outside], kinds[outside]
        closes = kinds == _CLOSE
        depths = self._depth + np.cumsum((kinds == _OPEN).astype(np.int8) - closes, dtype=np.int64)
        if len(places):
            self._depth = int(depths[-1])
        chosen = np.where(closes, depths <= 0, depths == 1)
        return [(place, chunk[place : place + 1]) for place in places[chosen].tolist()]


# The last step of a path to records that are the values of an object.
_EACH = "*"
# How much of a file decides whether it is wrapped.
_WINDOW_BYTES = 1 << 22
_FEW_SPLITS = 5
_KEY = re.compile(rb'\s*("[^"\\]*+(?:\\.[^"\\]*+)*+")\s*:', re.S)
_LONGEST_KEY, _MOST_NAMES, _SHORT_VALUE, _LONG_VALUE, _DEEPEST = 1 << 16, 50, 80, 1 << 12, 3
_LIST_OF_RECORDS = re.compile(rb"\s*\[\s*(?:\[\s*)?\{")
_MAY_HOLD_RECORDS = re.compile(rb":[\s\[]*\{")
_WORDS = re.compile(rb'[\s\[]*"[^"]*\S [^"\s]')
_BY_ROW_NUMBER = re.compile(rb'\s*\{\s*"\d+"\s*:(?!\s*\{)')
_OBJECT = re.compile(rb"\s*\{\s*")
# Keys that tell of a whole file, and of no record in it.
_DESCRIBES = re.compile(
    r"(?!.*(?:system|prompt|instruct))(?:.*[^a-z])?(?:about|author|canary|cit|class|column|comment|config|copyright|"
    r"creat|date|descr|export|feature|generat|info|keyword|label|licen|message$|meta|name|note|schema|source|stat[siu]|"
    r"summary|tag|time|title|updat|version)"
)
_SEVERAL_LINES = re.compile(rb"[^\n]*\}\s*\n\{")


@dataclass(eq=False, slots=True)
class _Member:
    """A key of the `owner`th top-level object. `size` and `start` tell of its value, as far as that has been read."""

    key: str
    owner: int
    size: int = 0
    start: bytes = b""


def _find_wrapper(chunks: Iterator[bytes], named_columns: Collection[str]) -> tuple[str, ...]:
    """The keys that lead to the records of a file; none if its top-level values are the records."""
    window = next(chunks, b"")
    if _SEVERAL_LINES.match(window):
        return ()
    while len(window) < _WINDOW_BYTES and (chunk := next(chunks, None)) is not None:
        window += chunk
    found = list(_paths_to_records(window, RECORD_NAMES.union(named_columns), _DEEPEST))
    if len(found) > 1:
        names = [".".join(path) for path in found]
        raise FileError(f"it has records under {brief(names, 200)}. Give one of them as field, {_OR_WHOLE}")
    return found[0] if found else ()


def _paths_to_records(window: bytes, record_keys: frozenset[str], depth: int) -> Iterator[tuple[str, ...]]:
    values = _first_object(window) if _MAY_HOLD_RECORDS.search(window) else {}
    is_top = depth == _DEEPEST
    if is_top and values and all(map(_BY_ROW_NUMBER.match, values.values())):
        raise FileError(
            "it holds an object for each column, as pandas saves by default. Save it with orient='records', or give "
            "field='' if the whole object is one record"
        )
    if any(column_key(key) in record_keys for key in values):
        return  # It is a record itself, whatever lists it holds.
    if _are_records(values, record_keys, is_top):
        yield (_EACH,)
        return
    for key, value in values.items():
        if _LIST_OF_RECORDS.match(value) and not _FIRST_MESSAGE.match(value):
            yield (key,)
        elif depth > 1 and _MAY_HOLD_RECORDS.search(value):
            yield from ((key, *rest) for rest in _paths_to_records(value, record_keys, depth - 1))


def _first_object(window: bytes) -> dict[str, bytes]:
    """The members of the object that begins the window, as far as it shows them. Empty if another object follows."""
    values: dict[str, bytes] = {}
    with suppress(FileError):  # The window may end anywhere, and real faults are the reader's to report.
        for member, data in _members([window]) if _OBJECT.match(window) else ():
            if member is not None:
                if member.owner > 1:
                    return {}
                values[member.key] = data
    return values


def _are_records(values: dict[str, bytes], record_keys: frozenset[str], is_top: bool) -> bool:
    """Whether an object's values are objects of one kind, whose keys are their ids."""
    if len(values) < 2 or not all(_OBJECT.match(value) for value in values.values() if value.strip()):
        return False
    first, second = (_first_object(value) for value in islice(values.values(), 2))
    if len(values) <= _FEW_SPLITS and find_held_out([f"/{key}" for key in values], are_texts=True):
        return False
    shared = first.keys() & second.keys()
    is_usual = any(column_key(key) in record_keys for key in shared)
    return is_usual or (is_top and 2 * len(shared) > max(len(first), len(second)))


def unwrap(chunks: Iterable[bytes], stream: TextStream) -> Iterator[bytes]:
    """Only the values that the file's `wrapper` leads to. The other keys are counted at the end."""
    unread, is_guess = Counters(), stream.options.field is None
    for key in stream.span.source.wrapper:
        chunks = _each_value(chunks) if key == _EACH else _values_of(chunks, key, unread, is_guess)
    yield from chunks
    stream.counters.add(unread.counts, unread.ignored)


def _each_value(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The values, one after another, each with its key as a further field."""
    opened: _Member | None = None
    begun = b""  # A value, until what follows its brace is seen.
    for member, data in _members(chunks):
        if member is None:
            yield b"\n" * data.count(b"\n")
        elif member is opened:
            yield data
        elif (begun := begun + data).strip() not in (b"", b"{"):
            if not (brace := _OBJECT.match(begun)):
                raise FileError(
                    f"the value of {brief(member.key)} is no object, so it is no record. Give the key with the records "
                    f"as field, {_OR_WHOLE}"
                )
            comma = b"" if begun.startswith(b"}", brace.end()) else b","
            key = json.dumps({KEY: member.key})[1:-1].encode()
            yield begun[: brace.end()] + key + comma + begun[brace.end() :]
            opened, begun = member, b""
        elif len(begun) > _LONGEST_KEY:
            raise FileError(f"this is not JSON: {brief(member.key)} has no value")


def _values_of(chunks: Iterable[bytes], key: str, counters: Counters, is_guess: bool) -> Iterator[bytes]:
    """The value of `key` in each top-level object."""
    others: list[str] = []
    last: _Member | None = None
    owner = found_in = 0
    for member, data in _members(chunks):
        if last is not None and member is not last:
            _note_unread(last, key, counters, is_guess)
            last = None
        if member is not None:
            if (owner := member.owner) > found_in + 1:
                break
            if member.key == key:
                found_in = owner
                yield data
                continue
            if last is None and len(others) < _MOST_NAMES:
                others.append(member.key)
            last = member
        if line_ends := data.count(b"\n"):
            yield b"\n" * line_ends
    if found_in < max(owner, 1):
        present = brief(list(dict.fromkeys(others)), 200)
        raise FileError(f"an object has no key {key!r}; the keys are {present}. Give the one with the records as field")


def _note_unread(member: _Member, chosen: str, counters: Counters, is_guess: bool) -> None:
    """Count a key beside the records. Unless the user chose the field, refuse one with records, words or much else."""
    is_much = _WORDS.match(member.start) or member.size > _LONG_VALUE
    if is_guess and (_LIST_OF_RECORDS.match(member.start) or (is_much and not _DESCRIBES.match(member.key.lower()))):
        raise FileError(
            f"beside the records under {brief(chosen)}, {brief(member.key)} holds data that would be lost: "
            f"{brief(member.start.decode(errors='replace').strip(), 60)}. Give the path of the records as field to "
            f"read only those, {_OR_WHOLE}"
        )
    counters.ignore("wrapper", member.key)


def _members(chunks: Iterable[bytes]) -> Iterator[tuple[_Member | None, bytes]]:
    """The stream in pieces, each with the member to whose value it belongs. A piece without one ends a member."""
    borders = _Borders()
    member: _Member | None = None
    owner, is_inside = 0, False
    begun = b""  # A member, up to the end of its key.
    for chunk in filter(None, chunks):
        start = 0
        for place, mark in (*borders.find(chunk), (len(chunk), b"")):
            data, start = chunk[start:place], place + 1
            if not is_inside:
                if data.strip(_BETWEEN) or mark not in (b"{", b""):
                    found = brief((data[:100].strip(_BETWEEN) or mark).decode(errors="replace"))
                    raise FileError(f"{found} stands where an object with the records should begin. Check field")
                yield None, data
                owner, is_inside = owner + (mark == b"{"), mark == b"{"
                continue
            if member is None:
                begun += data
                if key := _KEY.match(begun):
                    yield None, begun[: key.end()]
                    member, data, begun = _Member(_decode_key(key[1]), owner), begun[key.end() :], b""
                elif len(begun) > _LONGEST_KEY or (mark and begun.strip()):
                    raise FileError(f"this is not JSON: {brief(begun.strip().decode(errors='replace'))} is no key")
            if member is not None:
                member.size += len(data)
                member.start += data[: _SHORT_VALUE - len(member.start)]
                yield member, data
            if mark:
                if mark == b"]":
                    raise FileError("this is not JSON: the object around its records is closed by ]")
                yield None, begun
                member, begun, is_inside = None, b"", mark != b"}"
    if is_inside:
        raise FileError(
            "this is not JSON: it ends inside the object around its records. The file is cut short, or a bracket or "
            "quotation mark has no partner"
        )


def _decode_key(key: bytes) -> str:
    try:
        return str(json.loads(key.decode(errors="replace"), strict=False))
    except ValueError:
        raise FileError(f"this is not JSON: {brief(key.decode(errors='replace'))} is no key") from None
