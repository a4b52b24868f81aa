"""An input's bytes, size and stamp, whether it is local, remote, in a zip archive or compressed."""

import bz2
import lzma
import os
import re
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

from batchwright._engine.core.errors import InputError, brief, is_url, public_name
from batchwright._engine.io.remote import Remote, is_in_repository
from batchwright._engine.readers.base import BATCH_BYTES, FileError, InputFile, ReadOptions
from batchwright._engine.readers.formats import FORMATS

HEAD_BYTES = 1 << 16
FREE_EXPANSION, MAX_RATIO = 1 << 30, 1000
FETCH_AGAIN = "Fetch or write it again"

_BUFFER_BYTES = 1 << 13
# What file systems call a file's version, best first.
_STAMP_KEYS = (
    *("etag", "generation", "blob_id", "crc", "mtime", "lastmodified", "last_modified", "last-modified"),
    *("updated", "modify", "modified", "created"),
)

# A member of a local zip archive. fsspec opens these too, but reads the archive's whole list again for each.
_MEMBER = re.compile(r"zip://(?P<name>.*?)::(?P<archive>/.*)", re.S)
_ENCRYPTED = 1
_MEMBER_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, OSError)

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
)
_MAX_WINDOW = 1 << 31  # What `zstd --long=31` needs.
# zstandard cannot cap its output, so its input is capped: this much expands to 32 MiB at most.
_ZSTD_STEP = 1 << 10
_STEP = 1 << 16
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@contextmanager
def open_file(source: InputFile, options: ReadOptions, *, in_order: bool = False) -> Iterator[IO[bytes]]:
    """The file's bytes as they are stored. `in_order` promises to read them from the start, without seeking."""
    if not is_url(source.location):
        try:  # With many small files, a `Path` and `explained` take longer than the reading.
            with open(source.location, "rb", buffering=_BUFFER_BYTES) as file:  # noqa: PTH123
                yield file
        except OSError as error:
            raise _unreadable(source.location, error) from None
    elif member := _MEMBER.fullmatch(source.location):
        archive, entry = _find_member(member)
        with _zip_errors(source.location, _MEMBER_ERRORS), archive.open(entry) as content:
            yield content
    else:
        remote = Remote(source.location, options.storage_options)
        is_checked = bool(source.compression) or FORMATS[source.format].checks_itself
        with remote.open(
            remote.path, source.size, in_order=in_order, version=source.stamp, is_checked=is_checked
        ) as content:
            yield content


def can_seek(source: InputFile, options: ReadOptions) -> bool:
    """Whether a part of the file can be read without all that comes before it."""
    if not is_url(source.location):
        return True
    if _MEMBER.fullmatch(source.location):
        return False
    return source.size > 0 and Remote(source.location, options.storage_options).serves_ranges(source.size)


def is_plain_local(source: InputFile) -> bool:
    return not (source.compression or source.private or is_url(source.path))


def local_path(source: InputFile, options: ReadOptions) -> AbstractContextManager[str]:
    """The file's path, or that of a copy, for a library that reads only plain local files."""
    return nullcontext(source.path) if is_plain_local(source) else unpacked_copy(source, options)


@contextmanager
def unpacked_copy(source: InputFile, options: ReadOptions) -> Iterator[str]:
    """The path of a temporary, uncompressed copy."""
    with tempfile.NamedTemporaryFile(prefix="batchwright-") as copy:
        with open_file(source, options, in_order=True) as file:
            copy.writelines(unpacked(file, source))
            copy.flush()
        yield copy.name


@contextmanager
def named(path: str) -> Iterator[None]:
    """Put the name of a file or folder before each `FileError` that is raised."""
    try:
        yield
    except FileError as error:
        raise InputError(f"{path}: {error}.") from None
    except MemoryError:
        raise InputError(f"{path}: memory ran out while reading it. Lower max_record_bytes.") from None


@contextmanager
def explained(path: str | Path) -> Iterator[None]:
    """Turn the failure of a local file or folder into an error that names it."""
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str | Path, error: OSError) -> InputError:
    name = public_name(str(path))
    return InputError(f"{name} cannot be read ({error.strerror or error}). Check it and its permissions.")


def size_and_stamp(location: str, listed: Mapping[str, Any], options: ReadOptions) -> tuple[int, str]:
    """The stamp is empty where a server offers none. `listed` is what a folder's listing said about the file."""
    if not is_url(location):
        status = _status(location)
        return status.st_size, str(status.st_mtime_ns)
    if member := _MEMBER.fullmatch(location):
        _, entry = _find_member(member)
        return entry.file_size, str(entry.CRC)
    # Only these are sure to be spelt alike in a listing and in a single file's details.
    if not (listed.get("ETag") or listed.get("blob_id")):
        remote = Remote(location, options.storage_options)
        listed = remote.attempt(lambda: remote.info(remote.path))
    details = {str(key).lower(): value for key, value in listed.items()}
    stamp = next((details[key] for key in _STAMP_KEYS if details.get(key)), "")
    return details.get("size") or 0, str(stamp.timestamp() if isinstance(stamp, datetime) else stamp)


def current_stamp(source: InputFile, options: ReadOptions) -> tuple[int, str]:
    """The file's size and stamp as they are now."""
    if is_in_repository(source.location):
        return source.size, source.stamp  # It is pinned to a commit.
    return size_and_stamp(source.location, {}, options)


def change_times(sources: Sequence[InputFile]) -> list[int]:
    """Each local file's change time, which unlike its modification time cannot be set back."""
    return [0 if is_url(source.path) else _status(source.location).st_ctime_ns for source in sources]


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than this)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{public_name(path)} is a pipe or a device, which cannot be read twice. "
                "Save its content to a file, or give the records as an iterable."
            )
        if not os.access(path, os.R_OK):
            Path(path).open("rb").close()  # For the system's error.
    except OSError as error:
        raise _unreadable(path, error) from None
    return status


def list_members(path: str) -> dict[str, int]:
    """The size of each file in a local zip archive, by its name."""
    with _zip_errors(path):
        members = [member for member in _archive(path).infolist() if not member.is_dir()]
        sizes = {member.filename: member.file_size for member in members}
        if len(sizes) < len(members):
            raise FileError("several of its members have one name. Pack it again")
        if any(member.flag_bits & _ENCRYPTED for member in members):
            raise FileError("it has a password. Unpack it first")
    return sizes


def _find_member(member: re.Match[str]) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
    with _zip_errors(member["archive"]):
        archive = _archive(member["archive"])
        if member["name"] not in archive.NameToInfo:
            raise FileError(f"it has no member {brief(member['name'])}. Check the name")
    return archive, archive.getinfo(member["name"])


def _archive(path: str) -> zipfile.ZipFile:
    status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than this)
    # A forked child must not share its parent's place in the file.
    return _open_archive(path, status.st_size, status.st_ctime_ns, os.getpid())


@lru_cache(maxsize=2)
def _open_archive(path: str, size: int, changed: int, process: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path)
    check_expansion(sum(member.file_size for member in archive.infolist()), size)
    return archive


@contextmanager
def _zip_errors(location: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    try:
        yield
    except errors as error:
        damaged = f"it cannot be read as a zip archive ({brief(str(error), 120)}). Fetch it again, or unpack it"
        raise InputError(f"{public_name(location)}: {error if isinstance(error, FileError) else damaged}.") from None


def unpacked(file: IO[bytes], source: InputFile) -> Iterator[bytes]:
    head, chunks = peek(iter(lambda: file.read(BATCH_BYTES), b""))
    compression = detect_compression(head, source)
    return decompress(chunks, compression) if compression else chunks


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first `HEAD_BYTES`, and all the chunks again, with at least those bytes in the first."""
    first = b""
    while len(first) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
        first += chunk
    return first[:HEAD_BYTES], chain([first], chunks)


def detect_compression(head: bytes, source: InputFile) -> str | None:
    """The compression that the first bytes show. A browser may have unpacked a file and kept its name."""
    magic = _MAGIC.match(head)
    found = magic.lastgroup if magic else None
    if found is None and source.compression and not head.startswith(b"PAR1"):
        is_text = len(head) > 10 and not head.startswith(b"BZ") and not _CONTROL.search(head[:1024])
        if not is_text:
            raise FileError(f"it does not begin as {source.compression} data does. {FETCH_AGAIN}")
    return found


def decompress(chunks: Iterator[bytes], compression: str) -> Iterator[bytes]:
    """The content of all members or frames, about `BATCH_BYTES` at a time.

    The standard library's readers of compressed files end silently at some kinds of damage. This one never does.
    """
    errors: tuple[type[Exception], ...] = (zlib.error, lzma.LZMAError, OSError)
    step = _STEP
    if compression == "zstd":
        import zstandard

        errors, step = (zstandard.ZstdError,), _ZSTD_STEP
    member: Any = None
    ready: list[bytes] = []
    stored = expanded = handed = 0
    for data in (chunk[start : start + step] for chunk in chunks for start in range(0, len(chunk), step)):
        stored += len(data)
        while True:
            if member is None:
                if compression in ("gzip", "xz"):
                    data = data.lstrip(b"\0")  # These two allow padding after a member.
                if not data:
                    break
                member = _new_member(compression)
            try:
                output = member.decompress(data) if compression == "zstd" else member.decompress(data, BATCH_BYTES)
            except errors as error:
                raise FileError(f"its {compression} data is damaged ({error}). {FETCH_AGAIN}") from None
            expanded += len(output)
            ready.append(output)
            # The first piece goes at once, for callers that want only the start.
            if expanded - handed >= (BATCH_BYTES if handed else _STEP):
                check_expansion(expanded, stored)
                joined, ready, handed = b"".join(ready), [], expanded
                yield from (joined[at : at + 2 * BATCH_BYTES] for at in range(0, len(joined), 2 * BATCH_BYTES))
            if member.eof:
                data, member = member.unused_data, None
            elif compression == "zstd" or len(output) < BATCH_BYTES:
                break
            else:
                data = member.unconsumed_tail if compression == "gzip" else b""
    if member is not None:
        raise FileError(f"its {compression} data is cut short. {FETCH_AGAIN}")
    if expanded > handed:
        yield b"".join(ready)


def _new_member(compression: str) -> Any:
    if compression == "gzip":
        return zlib.decompressobj(zlib.MAX_WBITS | 16)
    if compression == "bz2":
        return bz2.BZ2Decompressor()
    if compression == "xz":
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_WINDOW)
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW).decompressobj()


def check_expansion(expanded: int, stored: int) -> None:
    if expanded > FREE_EXPANSION + MAX_RATIO * stored:
        raise FileError(
            f"it expands past the limit of 1 GiB plus {MAX_RATIO:,} times its size. "
            "If that is intended, decompress it first"
        )
