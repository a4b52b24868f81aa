"""Telling a text's encoding, and turning it into UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
# Undefined or hardly used in Windows-1252, but common in Shift JIS, Mac Roman and the DOS code pages.
_NOT_WESTERN = re.compile(rb"[\x81-\x83\x86-\x89\x8d-\x90\x98\x9d]")
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_ENOUGH_RUNS = 2000
_SPOIL = "batchwright.spoil"

# What cannot be decoded becomes a lone surrogate, so that its record is refused later, with its line.
codecs.register_error(_SPOIL, lambda error: ("\udfff", getattr(error, "end", 0)))


def marked_encoding(head: bytes) -> tuple[str | None, int]:
    """The encoding that a byte-order mark names, and the mark's length."""
    if not head.startswith(tuple(_MARKS)):
        return None, 0
    return next(((name, len(mark)) for mark, name in _MARKS.items() if head.startswith(mark)), (None, 0))


def normal_name(encoding: str) -> str:
    """The codec for a file without a mark."""
    name = codecs.lookup(encoding).name
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)


def unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, spaces, line ends and Latin letters put a NUL in every other byte."""
    if b"\0" not in head:
        return None
    even, odd = head[0:4096:2], head[1:4096:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        zeros = high.count(0)
        # Other scripts have few NULs, but their high bytes are no more printable.
        unprintable = sum(byte < 9 for byte in high) if zeros else 0
        if zeros >= 3 and low.count(0) * 8 < zeros and unprintable * 2 > len(high):
            return name
    return None


def to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(_SPOIL)
    for chunk in chunks:
        yield decoder.decode(chunk).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def looks_like_windows_1252(chunks: Iterable[bytes]) -> bool:
    """Judge by the first runs of non-ASCII bytes: next to none is UTF-8, and they are short, as accents are."""
    utf8 = other = foreign = 0
    for run in _high_runs(chunks):
        if run.decode(errors="ignore") or _SURROGATE.match(run):
            utf8 += 1
        else:
            other += 1
            foreign += len(run) > 3 or _NOT_WESTERN.search(run) is not None
        if utf8 + other == _ENOUGH_RUNS:
            break
    # German's ß before a closing quote is UTF-8 by chance, so a little is allowed.
    return utf8 * 20 < other and foreign * 5 < other


def _high_runs(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if not chunk.isascii():
            yield from (run[0][:64] for run in _HIGH_RUN.finditer(chunk))
