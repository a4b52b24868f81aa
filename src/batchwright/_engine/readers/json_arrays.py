"""JSON arrays of any size, and records that follow one another over several lines.

NumPy finds where records end, a chunk at a time; each record is then decoded on its own.
"""

from collections.abc import Iterator

import numpy as np

from batchwright._engine.core.errors import brief
from batchwright._engine.readers.batching import Bad, Item, batched, too_large
from batchwright._engine.readers.json_values import decode_record
from batchwright._engine.readers.model import FileError, Records
from batchwright._engine.readers.streams import TextStream

_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_KINDS = bytes(
    {'"': _QUOTE, ",": _COMMA, "[": _OPEN, "{": _OPEN, "]": _CLOSE, "}": _CLOSE}.get(chr(byte), 0)
    for byte in range(256)
)
_BETWEEN = b" \t\r\n,\xef\xbb\xbf"


def read(stream: TextStream) -> Iterator[Records]:
    return batched(_records(stream), stream.ledger, stream.consumed)


class _Borders:
    """Finds the brackets of top-level values, and the commas directly inside them."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 0, False, False

    def find(self, chunk: bytes) -> list[tuple[int, int]]:
        """Each border's position and kind."""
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
        depths = self.depth + np.cumsum((kinds == _OPEN).astype(np.int8) - closes, dtype=np.int64)
        if len(places):
            self.depth = int(depths[-1])
        chosen = np.where(closes, depths <= 0, depths == 1)
        return list(zip(places[chosen].tolist(), kinds[chosen].tolist(), strict=True))


class _Piece:
    """The bytes since the last border. Past the limit they are only counted."""

    def __init__(self, limit: int) -> None:
        self._limit, self._parts = limit, list[bytes]()
        self.size, self.line, self._next_line = 0, 1, 1

    def add(self, data: bytes) -> bool:
        """Whether this takes it past the limit."""
        self._next_line += data.count(b"\n")
        if not self.size:
            data = data.lstrip()
            self.line = self._next_line - data.count(b"\n")
        was_within, self.size = self.size <= self._limit, self.size + len(data)
        if self.size <= self._limit:
            self._parts.append(data)
            return False
        self._parts.clear()
        return was_within

    def take(self) -> bytes:
        data, self._parts, self.size = b"".join(self._parts), [], 0
        return data


def _records(stream: TextStream) -> Iterator[Item]:
    # A file that is named as JSON Lines is numbered by line, whatever it holds.
    by_line = stream.span.source.format == "jsonl"
    for index, (line, data) in enumerate(_pieces(stream), 1):
        value = data if isinstance(data, Bad) else decode_record(data, stream)
        if type(value) is Bad and not by_line:
            value = Bad(f"{value.reason}; it begins on line {line:,}")
        yield line if by_line else index, value, 0 if isinstance(data, Bad) else len(data)


def _pieces(stream: TextStream) -> Iterator[tuple[int, bytes | Bad]]:
    """Each record's bytes, with the line on which they begin."""
    borders, piece = _Borders(), _Piece(stream.options.max_record_bytes)
    within = b""  # The bracket that opened the current top-level value.
    for chunk in filter(None, stream.chunks):
        start = 0
        for place, kind in borders.find(chunk):
            if kind == _COMMA and within == b"{":
                continue
            mark = chunk[place : place + 1]
            # An object's braces belong to it.
            if piece.add(chunk[start : place + (kind == _CLOSE and within == b"{")]):
                yield piece.line, Bad(too_large(stream.options))
            data, start = piece.take(), place + (kind != _OPEN or mark == b"[")
            if kind == _CLOSE and within + mark not in (b"[]", b"{}"):
                raise FileError(
                    f"this is not JSON: a bracket or quotation mark on or after line {piece.line:,} has no partner"
                )
            if not within:
                yield from _stray(data, piece.line)
            elif data:
                yield piece.line, data
            within = mark if kind == _OPEN else b"" if kind == _CLOSE else within
        if piece.add(chunk[start:]):
            yield piece.line, Bad(too_large(stream.options))
    if within:
        raise FileError(
            f"this is not JSON: it ends inside the record that begins on line {piece.line:,}, or before its closing "
            "bracket. The file is cut short, or a bracket or quotation mark there has no partner"
        )
    yield from _stray(piece.take(), piece.line)


def _stray(data: bytes, line: int) -> Iterator[tuple[int, Bad]]:
    if data.strip(_BETWEEN):
        yield line, Bad(f"{brief(data[:100].decode(errors='replace').strip())} is not a JSON array or object")
