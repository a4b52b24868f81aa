"""WebDataset tars: members in a row whose names agree up to the first dot are one record."""

import io
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Self

import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.readers.base import BATCH_BYTES, KEY, Bad, FileError, Item, Reading, ReadOptions, column_key
from batchwright._engine.readers.files import FETCH_AGAIN, decompress, open_file, unpacked
from batchwright._engine.readers.formats import describes_data, extensions, is_litter, named_format
from batchwright._engine.readers.json import as_record, decode_record
from batchwright._engine.readers.picture_folders import CLIPS, PICTURES
from batchwright._engine.readers.text import undecodable

# The column that a member fills, unless its name has more to say, as "0001.prompt.txt" has.
_COLUMNS = {"txt": "text", "text": "text", "md": "text", "cls": "cls", "json": "json", "npy": "npy"}
_PATIENCE = 100


class _BadMemberError(Exception):
    """A member that makes its record bad. The text is the reason."""


def read(reading: Reading) -> Iterator[Item]:
    with open_file(reading.span.source, reading.options, in_order=True) as file:
        content = io.BufferedReader(_Chunks(unpacked(file, reading.span.source)), BATCH_BYTES)
        try:
            # Tars that were joined with `cat` have blocks of zeros between them.
            with _Archive.open(fileobj=content, mode="r|", ignore_zeros=True) as archive:
                samples = groupby(_files(archive, reading.counters), lambda member: _key_and_suffix(member.name)[0])
                for number, (key, members) in enumerate(samples, 1):
                    reading.consumed = archive.offset
                    yield number, *_sample(key, members, archive, reading)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise FileError(f"it is damaged, or is no tar archive ({brief(str(error), 120)}). {FETCH_AGAIN}") from None


def _sample(key: str, members: Iterator[tarfile.TarInfo], archive: Any, reading: Reading) -> tuple[Any, int]:
    """The record of one key's members, or a `Bad`, and its size."""
    record: dict[str, Any] = {KEY: key}
    size = 0
    for member in members:
        try:
            size += _add(record, member, archive, reading.options.max_record_bytes - size, reading)
        except _BadMemberError as error:
            return Bad(f"in {brief(member.name)}, {error}"), 0
    if len(record) == 2 and member.name in record.values() and named_format(member.name, in_folder=True):
        raise FileError(
            f"it holds data files such as {brief(member.name)}, and not a member for each field. Unpack it, or give "
            f"'tar://**/*.{_key_and_suffix(member.name)[1]}::' followed by its path"
        )
    return _with_json_fields(record, reading.options), size


def _files(archive: Any, counters: Counters) -> Iterator[tarfile.TarInfo]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # It would keep them all.
        name = member.name.rpartition("/")[2]
        if member.isdir() or is_litter(name):
            continue
        if not name.startswith(".") and not describes_data(name):
            yield member
        else:
            counters.ignore("member", member.name)


def _key_and_suffix(name: str) -> tuple[str, str]:
    folder, slash, last = name.rpartition("/")
    stem, _, suffix = last.partition(".")
    return folder + slash + stem, suffix


def _add(record: dict[str, Any], member: tarfile.TarInfo, archive: Any, room: int, reading: Reading) -> int:
    """Put a member of at most `room` bytes into the record, and return its size."""
    options, suffix = reading.options, _key_and_suffix(member.name)[1]
    extension, compression = extensions(f"name.{suffix}")
    kind = extension.removeprefix(".")
    medium = options.takes_media and ("image" if extension in PICTURES else extension in CLIPS and "audio")
    if kind not in _COLUMNS and not medium:
        # Whether a picture or the like may be left out is judged as for any other column.
        record[suffix or "file"] = member.name
        return 0
    if not member.isreg():
        raise _BadMemberError(
            "a link stands in place of the content; pack it with tar --dereference --hard-dereference"
        )
    stem = ".".join(suffix.split(".")[: -2 if compression else -1])
    is_named = column_key(suffix) in options.named_columns
    column = suffix if is_named else medium or stem or _COLUMNS[kind]
    if column in record and not (medium and type(record[column]) is list):
        raise _BadMemberError(f"the sample has a second {column!r}")
    if member.size > room:
        raise _BadMemberError(options.too_large())
    data = archive.extractfile(member).read()
    if compression:
        data = _expanded(data, compression, room, options)
    record[column] = [*record.get(column, ()), data] if medium else _decoded(data, kind, options, reading.counters)
    return len(data)


def _expanded(data: bytes, compression: str, room: int, options: ReadOptions) -> bytes:
    content = bytearray()
    try:
        for chunk in decompress(iter([data]), compression):
            content += chunk
            if len(content) > room:
                raise _BadMemberError(options.too_large())
    except FileError as error:
        raise _BadMemberError(str(error)) from None
    return bytes(content)


def _decoded(data: bytes, kind: str, options: ReadOptions, counters: Counters) -> Any:
    try:
        if kind == "npy":
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        if kind == "json":
            value = decode_record(data.decode(options.encoding).encode() if options.encoding else data, counters)
        else:
            value = data.decode(options.encoding or "utf-8").removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _BadMemberError(undecodable(error, options.encoding or "UTF-8")) from None
    except Exception as error:  # NumPy's header is Python source, whose parser has errors of every kind.
        raise _BadMemberError(f"the array cannot be read ({brief(str(error), 120)})") from None
    if isinstance(value, Bad):
        raise _BadMemberError(value.reason)
    return value.strip() if kind == "cls" else value


def _with_json_fields(record: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """The record with the fields of its JSON member as columns. One whose name is taken is called "json.name"."""
    fields = as_record(record.get("json"))
    if not isinstance(fields, dict) or "json" in options.named_columns:
        return record
    del record["json"]
    return record | {f"json.{name}" if name in record else name: value for name, value in fields.items()}


class _Chunks(io.RawIOBase):
    """Chunks of bytes as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")
        self._reads_past_the_end = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        # `tarfile` passes over a member by reading for as long as its header says, whether anything comes or not.
        self._reads_past_the_end += not rest
        if self._reads_past_the_end > _PATIENCE:
            raise tarfile.ReadError("it is cut short")
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


class _Header(tarfile.TarInfo):
    """A header that raises if it is damaged or missing. `tarfile` would take that for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            archive.has_ended |= kind == "EOFHeaderError"
            if kind == "EOFHeaderError" or (kind == "EmptyHeaderError" and archive.has_ended):
                raise
            raise tarfile.ReadError("it is cut short" if kind == "EmptyHeaderError" else str(error)) from None
        if header.size < 0:
            raise tarfile.ReadError("a member's size is negative")
        archive.has_ended = False
        return header


class _Archive(tarfile.TarFile):
    tarinfo = _Header
    has_ended = False
