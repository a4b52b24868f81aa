"""Other tools' token files, mapped in place as a store: Megatron's pair, and the flat files of llm.c, OLMo and others.

Nothing is written beside them: what is derived goes to the cache.
"""

import gzip
import os
import re
import struct
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from batchwright._engine.core.columns import ID_LIMIT, check_ids
from batchwright._engine.core.counters import Count, Summary
from batchwright._engine.core.documents import Documents, Fetched, Origin, PieceReader, Pieces, Selection, numbers_of
from batchwright._engine.core.errors import ArgumentError, StoreError, brief, check_choice, check_integer
from batchwright._engine.core.features import IDS, LOSS_MASK, MAIN, Features, Track
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.io.arrays import Arrays, LocalArrays, SavedArrays
from batchwright._engine.io.cache import cache_folder
from batchwright._engine.io.files import map_file
from batchwright._engine.store.manifest import PLANS, stored_dtype
from batchwright._engine.store.shards import ShardedDocuments
from batchwright._engine.store.views import groups_of

# Smaller files are quick to read again, and could be rewritten within one tick of the file system's clock.
_CACHE_ABOVE_BYTES = 1 << 22
_CACHE = "megatron"
_AT_ONCE, _SAMPLE = 1 << 20, 1 << 12

# Megatron's index begins with its magic bytes, version, type code, and counts of sequences and boundaries.
_MAGIC, _HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_TYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}

_TYPES = ("uint16", "uint32", "int32")
_LLMC_HEADER_BYTES = 1024
_LARGEST_VOCABULARY = 1 << 20
# A file of a value for each id has the ids' name, with one of these words in place of theirs, or at its end.
_IDS_WORD = re.compile(r"(?<![a-z])(?:input_ids|token_ids|tokens|ids)(?![a-z])")
_MASK_WORDS = ("label_mask", "labels_mask", "label_masks", "loss_mask", "loss_masks", "mask")
_OTHER_WORDS = ("labels", "attention_mask", "loss_weights")
# By magic number and version: the type of the ids, and the token that begins each document (GPT-2's, Llama 3's).
_LLMC_FORMATS = {(20240520, 1): ("uint16", 50256), (20240801, 7): ("uint32", 128000)}


@dataclass(frozen=True)
class _MappedColumn:
    """Values that fill a file from byte `start` on."""

    path: Path
    dtype: np.dtype[Any]
    start: int = 0

    def map(self, *, scattered: bool = False) -> Array:
        return _map_bytes(self.path, scattered=scattered)[self.start :].view(self.dtype)


def _map_bytes(path: Path, *, scattered: bool = False) -> Array:
    try:
        return map_file(path, np.uint8, scattered=scattered)
    except OSError as error:
        raise StoreError(f"Cannot map {path}: {error.strerror}.") from None


class MappedDocuments(ShardedDocuments):
    """One shard in other tools' `files`. A subclass finds its columns and offsets, and then calls `_mount`.

    `arguments` open the same files again, and `reading` is whatever decides the documents beside the files' content.
    """

    path: Path

    def __init__(self, files: Sequence[Path], arguments: tuple[Any, ...], reading: object = None) -> None:
        self._files, self._arguments, self._reading = files, arguments, reading
        self._stamp = self._current_stamp()

    @abstractmethod
    def _find_offsets(self) -> Iterable[Array]:
        """Yield the first token of each document and then their end, a stretch at a time, or raise."""

    @abstractmethod
    def _broken(self, problem: str) -> StoreError: ...

    def _mount(self, columns: Mapping[str, _MappedColumn], offsets: Array, counts: Mapping[Count, int]) -> None:
        track = Track(MAIN, {name: column.dtype.name for name, column in columns.items()})
        super().__init__(Features((track,)), [len(offsets) - 1])
        series = self._series["track", MAIN]
        self._mapped = {series.offsets: LocalArrays([offsets])}
        for name, (suffix, _) in series.columns.items():
            self._mapped[suffix] = LocalArrays([columns[name].map()], [columns[name].map(scattered=True)])
        self._token_offsets, self._size = offsets, int(offsets[-1]) * columns[IDS].dtype.itemsize
        counts = {Count.SKIPPED_RECORDS: 0, **counts}
        self.summary = Summary(documents=len(self), tokens=int(offsets[-1]), counts=counts)

    def _open(self, suffix: str, dtype: np.dtype[Any]) -> Arrays:
        return self._mapped[suffix]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self._arguments, self.pad_id, self._stamp, vars(self).get("fingerprint"))

    @cached_property
    def fingerprint(self) -> str:
        """The first process to ask reads all documents, and the others wait for it."""

        def as_words() -> list[Array]:
            return [np.frombuffer(bytes.fromhex(self.compute_fingerprint()), "<i8")]

        return self._cached("fingerprint", self._size, as_words).tobytes().hex()

    def origins(self, documents: Selection) -> Iterator[Origin]:
        return (Origin(str(self._files[0]), number + 1) for number in numbers_of(documents).tolist())

    def plan_folders(self) -> list[Path]:
        return [cache_folder() / PLANS]

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        fetched, kind = super().fetch(pieces, track, columns, scattered=scattered), self.features.column_types[IDS]
        # Taking the fingerprint checks all ids.
        if IDS in columns and not np.can_cast(kind, "uint16") and "fingerprint" not in vars(self):
            self._check_ids(PieceReader(fetched, IDS, pieces.lengths, kind).read())
        return fetched

    def read_track(self, documents: Selection, track: str, columns: Collection[str]) -> dict[str, Ragged]:
        found = super().read_track(documents, track, columns)
        if IDS in found:
            self._check_ids(found[IDS].values)
        return found

    def document(self, number: int) -> dict[str, Array]:
        columns = super().document(number)
        self._check_ids(columns[IDS])
        return columns

    def verify(self) -> None:
        """These files hold no checksums, so this checks the documents' borders and the range of the ids."""
        self._check_unchanged()
        first, sound = 0, True
        for offsets in self._find_offsets():
            sound &= np.array_equal(offsets, self._token_offsets[first : first + len(offsets)])
            first += len(offsets)
        if not sound or self.fingerprint != self.compute_fingerprint():
            raise self._broken(f"it differs from what is cached of it in {cache_folder() / _CACHE}")

    def _check_ids(self, ids: Array) -> None:
        try:
            check_ids(ids)
        except ValueError as error:
            raise self._broken(f"it {error}") from None

    def _cached(self, name: str, from_bytes: int, make: Callable[[], Iterable[Array]]) -> Array:
        """The array that `make` yields in stretches. It is saved in the cache if that spares reading many bytes."""

        def stretches() -> Iterator[dict[str, Array]]:
            yield from ({name: values} for values in make())
            self._check_unchanged()

        cached = cache_folder() / _CACHE / f"{self._stamp[:32]}-{name}"
        return SavedArrays([cached] if from_bytes > _CACHE_ABOVE_BYTES else [], [name], stretches).whole(name)

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise _changed(self.path)

    def _current_stamp(self) -> str:
        """Hash the files' places, sizes and times. Unlike a modification time, a change time cannot be set back."""
        stamps: list[object] = [] if self._reading is None else [self._reading]
        for path in self._files:
            if not path.is_file():
                raise _changed(path)
            status = path.stat()
            stamps.append([os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        return hash_json(stamps)


def _changed(path: Path) -> StoreError:
    return StoreError(f"The token files at {path} changed while in use. Open them again.")


def _reopen(
    kind: Callable[..., MappedDocuments], arguments: tuple[Any, ...], pad_id: int, stamp: str, fingerprint: str | None
) -> MappedDocuments:
    store = kind(*arguments, pad_id)
    # Another machine's copy has other times, and only the content can vouch for it.
    if store._stamp != stamp and (fingerprint is None or store.fingerprint != fingerprint):
        raise _changed(store.path)
    return store


class MegatronDocuments(MappedDocuments):
    """Megatron's `.bin` and `.idx`, whose layout `docs/store-format.md` gives. A document is all of its sequences."""

    def __init__(self, path: Path, pad_id: int) -> None:
        tokens, self.path = files = pair_paths(path.absolute())
        self.pad_id = pad_id
        for file in files:
            if not file.is_file():
                raise StoreError(
                    f"There is no file {file}. A Megatron pair needs its .bin and its .idx side by side. "
                    "For a file of bare ids, give dtype and separator."
                )
        super().__init__(files, (self.path,))
        self._dtype, self._lengths, self._starts, self._boundaries = _parse_index(self.path)
        offsets = self._cached("offsets", self._starts.nbytes, self._find_offsets)
        listed = int(self._starts[-1]) + int(self._lengths[-1]) * self._dtype.itemsize
        if (size := tokens.stat().st_size) != listed:
            raise self._broken(f"it has {size:,} bytes where its index lists {listed:,}")
        self._mount({IDS: _MappedColumn(tokens, self._dtype)}, offsets, {Count.SEQUENCES: len(self._lengths)})

    def _find_offsets(self) -> Iterator[Array]:
        sequences, width, tokens = len(self._lengths), self._dtype.itemsize, 0
        for first in range(0, sequences, _AT_ONCE):
            lengths = self._lengths[first : first + _AT_ONCE]
            offsets = offsets_of(lengths) + tokens
            wrong = (lengths < 0) | (self._starts[first : first + _AT_ONCE] != offsets[:-1] * width)
            if wrong.any():
                problem = f"sequence {first + wrong.argmax()} does not follow on from the one before it"
                raise _broken_pair(self.path, problem)
            tokens = int(offsets[-1])
        spans_all = self._boundaries[0] == 0 and self._boundaries[-1] == sequences
        for first in range(0, len(self._boundaries), _AT_ONCE):
            with_next = np.array(self._boundaries[first : first + _AT_ONCE + 1])
            if not spans_all or with_next[-1] > sequences or (with_next[1:] < with_next[:-1]).any():
                raise _broken_pair(self.path, f"its document boundaries do not ascend from 0 to {sequences:,}")
            boundaries = with_next[:_AT_ONCE]
            yield np.where(boundaries < sequences, self._starts[np.minimum(boundaries, sequences - 1)] // width, tokens)

    def _broken(self, problem: str) -> StoreError:
        return _broken_pair(self._files[0], problem)


def pair_paths(path: Path) -> tuple[Path, Path]:
    """The `.bin` and the `.idx`, from either of them or from their prefix, which may itself hold dots."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def _parse_index(path: Path) -> tuple[np.dtype[Any], Array, Array, Array]:
    """Map an index. Returns the type of the ids, the sequences' lengths and starts, and the documents' boundaries."""
    content = _map_bytes(path)
    if len(content) < _HEADER.size or content[: len(_MAGIC)].tobytes() != _MAGIC:
        raise _broken_pair(path, "it does not begin with the header of a memory-mapped index")
    _, version, code, sequences, boundaries = _HEADER.unpack(content[: _HEADER.size].tobytes())
    if version != 1:
        raise _broken_pair(path, f"it has version {version}, and only 1 is known")
    if code not in _TYPE_CODES:
        raise _broken_pair(path, f"its dtype code is {code}, which is no type of token ids")
    size = _HEADER.size + 12 * sequences + 8 * boundaries
    if len(content) != size:
        hint = " (a multimodal index, perhaps)" if len(content) == size + sequences else ""
        raise _broken_pair(path, f"it has {len(content):,} bytes where its header implies {size:,}{hint}")
    if sequences == 0 or boundaries < 2:
        raise _broken_pair(path, "it lists no document")
    lengths, starts, borders = np.split(content[_HEADER.size :], [4 * sequences, 12 * sequences])
    return stored_dtype(_TYPE_CODES[code]), lengths.view("<i4"), starts.view("<i8"), borders.view("<i8")


def write_index(file: IO[bytes], dtype: np.dtype[Any], documents: Documents) -> None:
    """Write Megatron's index, with one sequence for each document."""
    count, codes = len(documents), {name: code for code, name in _TYPE_CODES.items()}
    file.write(_HEADER.pack(_MAGIC, 1, codes[dtype.name], count, count + 1))
    for group in groups_of(count):
        file.write(documents.lengths(group, MAIN).astype("<i4").data)
    tokens = 0
    for group in groups_of(count):
        offsets = offsets_of(documents.lengths(group, MAIN)) + tokens
        file.write((offsets[:-1] * dtype.itemsize).astype("<i8").data)
        tokens = int(offsets[-1])
    for group in groups_of(count + 1):
        file.write(numbers_of(group).astype("<i8").data)


def _broken_pair(path: Path, problem: str) -> StoreError:
    return StoreError(f"The Megatron file {path} cannot be used: {problem}. Restore the pair, or write it again.")


@dataclass(frozen=True)
class Reading:
    """The arguments of `open` that say how to read a flat token file. What is None, the file itself must tell."""

    dtype: str | None = None
    separator: int | None = None
    separator_begins: bool | None = None

    @classmethod
    def of(cls, dtype: Any, separator: int | None, separator_begins: bool | None) -> "Reading":
        check_choice("separator_begins", separator_begins, (None, False, True))
        separator = None if separator is None else check_integer("separator", separator, 0, ID_LIMIT - 1)
        return cls(None if dtype is None else _checked_type(dtype), separator, separator_begins)


def describes_itself(path: Path) -> bool:
    """Whether a file's name or header shows that it is a flat token file."""
    return os.path.isfile(path) and (path.suffix in (".ds", ".npy") or _llmc_format(path) is not None)  # noqa: PTH113


def _checked_type(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _TYPES:
        raise ArgumentError(f"dtype is {brief(dtype)}; use one of {', '.join(map(repr, _TYPES))}.")
    return str(name)


class TokenFileDocuments(MappedDocuments):
    """A flat file of ids, cut into documents by an index or a separator. What is left at either end is one too."""

    def __init__(self, path: Path, given: Reading, pad_id: int) -> None:
        self.path, self.pad_id = path.absolute(), pad_id
        if not self.path.is_file():
            raise StoreError(f"There is no file {self.path}. With dtype or separator, give one token file.")
        self._index = _index_beside(self.path) if given.separator is None else None
        mask = _mask_beside(self.path)
        files = [file for file in (self.path, self._index, mask) if file]
        super().__init__(files, (self.path, given), repr(given))
        columns = {IDS: self._find_ids(given)}
        self._ids = columns[IDS].map()
        self._check_width(columns[IDS])
        if mask:
            columns[LOSS_MASK] = self._checked_mask(mask)
        self._mount(columns, self._cached("offsets", self._ids.nbytes, self._find_offsets), {})
        if mask:
            targets = columns[LOSS_MASK].map()
            counted = self._cached("targets", len(targets), lambda: [np.array([np.count_nonzero(targets)])])
            self.summary = replace(self.summary, supervised_tokens=int(counted[0]))
        if given.separator is not None and len(self) == 1 and given.separator not in (self._ids[0], self._ids[-1]):
            raise ArgumentError(
                f"{self.path} never holds the separator {given.separator} as {self._ids.dtype.name}. Give its own "
                "dtype and separator. If it is one document, use from_tokens([numpy.fromfile(path, dtype)])."
            )

    def _find_ids(self, given: Reading) -> _MappedColumn:
        """Settle the type and the start of the ids, and the separator, from the file and the user's arguments."""
        dtype, separator, start, tokens = None, None, 0, None
        if (llmc := _llmc_format(self.path)) is not None:
            (dtype, separator), start, tokens = llmc, _LLMC_HEADER_BYTES, int(np.fromfile(self.path, "<i4", 3)[2])
        elif (header := self._numpy_header()) is not None:
            dtype, start, tokens = header
        elif self._index is not None:
            tokens = self._last_end()
            dtype = {2 * tokens: "uint16", 4 * tokens: "uint32"}.get(self.path.stat().st_size, given.dtype or "uint16")
        if dtype and given.dtype not in (None, dtype):
            raise ArgumentError(f"dtype is {given.dtype!r}, but {self.path} holds {dtype}; leave dtype out.")
        self._separator = separator if given.separator is None else given.separator
        self._begins = llmc is not None if given.separator_begins is None else given.separator_begins
        if not (dtype := dtype or given.dtype) or (self._separator is None and self._index is None):
            raise ArgumentError(
                f"{self.path} does not say how wide its ids are or where its documents end. Give dtype and separator: "
                "for nanoGPT's GPT-2 files, dtype='uint16' and separator=50256."
            )
        kind, size = stored_dtype(dtype), self.path.stat().st_size - start
        if size <= 0 or size % kind.itemsize or tokens not in (None, size // kind.itemsize):
            expected = f"{tokens:,} ids of {dtype}" if tokens else f"one or more ids of {dtype}"
            raise self._broken(f"it has {max(size, 0):,} bytes for {expected}")
        return _MappedColumn(self.path, kind, start)

    def _check_width(self, column: _MappedColumn) -> None:
        """Refuse a type that the ids belie, unless a header or an index proves it. No vocabulary has 2^20 tokens."""
        if column.start or self._index:
            return
        ids, name = self._ids[:_SAMPLE].astype(np.int64), column.dtype.name
        low, high = (int(half.max(initial=0)) for half in (ids[::2], ids[1::2]))
        if len(ids) >= 8 and (high == 0 < low or (name == "uint16" and high < 16 <= low)):
            step = "Give dtype='uint32'" if name == "uint16" else "Save it again as uint32"
            raise ArgumentError(
                f"dtype is {name!r}, but every second id of {self.path} is nearly 0, as the upper half "
                f"of a wider id is. {step}."
            )
        if 2 * np.count_nonzero(np.abs(ids) >= _LARGEST_VOCABULARY) > len(ids):
            raise ArgumentError(
                f"dtype is {name!r}, but most ids of {self.path} then exceed any vocabulary, up to {ids.max():,}. "
                "Give dtype='uint16'."
            )

    def _numpy_header(self) -> tuple[str, int, int] | None:
        """The type, start and number of the ids. OLMo's `.npy` files have no header."""
        if (array := self._numpy_array(self.path)) is None:
            return None
        if array.dtype not in map(stored_dtype, _TYPES) or not array.flags.c_contiguous:
            raise self._broken(f"it holds {array.dtype.str}, where ids are {' or '.join(_TYPES)}, in C order")
        if array.ndim != 1:
            raise StoreError(
                f"{self.path} holds an array of shape {array.shape}, and a token file is flat. If each row is a "
                "document, use from_tokens(numpy.load(path))."
            )
        return array.dtype.name, array.offset, array.size

    def _numpy_array(self, path: Path) -> Any:
        """Map a file that has NumPy's header, and return None for any other."""
        if _map_bytes(path)[:6].tobytes() != np.lib.format.MAGIC_PREFIX:
            return None
        try:
            return np.load(path, mmap_mode="r")
        except ValueError as error:
            raise self._broken(str(error)) from None

    def _checked_mask(self, path: Path) -> _MappedColumn:
        array = self._numpy_array(path)
        start = 0 if array is None else array.offset
        if (size := path.stat().st_size - start) != len(self._ids) or _map_bytes(path)[start:][:_SAMPLE].max() > 1:
            raise StoreError(
                f"{self.path} has {len(self._ids):,} ids, and its loss mask {path.name} has {size:,} bytes. Save the "
                "mask as one boolean for each id. If it is that, the ids have another dtype: give theirs."
            )
        return _MappedColumn(path, np.dtype(bool), start)

    def _find_offsets(self) -> Iterator[Array]:
        last = 0
        yield np.zeros(1, np.int64)
        for ends in self._indexed_ends() if self._index else self._separated_ends():
            if len(ends) and ((np.diff(ends, prepend=last) < 0).any() or ends[-1] > len(self._ids)):
                raise self._broken("its index is not in order, or leads outside it")
            last = int(ends[-1]) if len(ends) else last
            yield ends
        if last < len(self._ids):
            yield np.array([len(self._ids)])

    def _separated_ends(self) -> Iterator[Array]:
        for first in range(0, len(self._ids), _AT_ONCE):
            ends = np.flatnonzero(self._ids[first : first + _AT_ONCE] == self._separator) + first + (not self._begins)
            yield ends[ends > 0]

    def _indexed_ends(self) -> Iterator[Array]:
        assert self._index is not None
        try:
            if self._index.suffix == ".index":
                ends = _map_bytes(self._index).view("<i8")
                yield from (np.array(ends[first : first + _AT_ONCE]) for first in range(0, len(ends), _AT_ONCE))
                return
            with gzip.open(self._index, "rb") as lines:
                while some := [int(line.split(b",", 2)[1]) for line in islice(lines, _AT_ONCE)]:
                    yield np.array(some, np.int64)
        except (ValueError, IndexError, OverflowError, OSError, EOFError, zlib.error) as error:
            raise self._broken(f"its index {self._index.name} cannot be read ({error})") from None

    def _last_end(self) -> int:
        def last() -> list[Array]:
            return [np.array([max((int(ends[-1]) for ends in self._indexed_ends()), default=0)])]

        return int(self._cached("tokens", self.path.stat().st_size, last)[0])

    def _broken(self, problem: str) -> StoreError:
        return StoreError(f"The token file {self.path} cannot be used: {problem}. Restore it, or check dtype.")


def _llmc_format(path: Path) -> tuple[str, int] | None:
    header = _map_bytes(path)[:12]
    return _LLMC_FORMATS.get(tuple(header.view("<i4")[:2].tolist())) if len(header) == 12 else None


def _mask_beside(path: Path) -> Path | None:
    """Find datatrove's `.loss`, or OLMo's `label_mask.npy` and its like. Raises for other files of the same kind."""

    def named(words: tuple[str, ...]) -> list[Path]:
        stems = [stem for word in words for stem in (_IDS_WORD.sub(word, path.stem), f"{path.stem}_{word}")]
        return [file for stem in stems if stem != path.stem and (file := path.with_stem(stem)).is_file()]

    masks = [file for file in [Path(f"{path}.loss")] if file.is_file()] + named(_MASK_WORDS)
    if unread := masks[1:] + named(_OTHER_WORDS):
        raise StoreError(
            f"{unread[0].name} lies beside {path}, and may say which tokens to train on, but only one file of booleans "
            "is read as the loss mask. Give the arrays to from_tokens, or move that file away to do without it."
        )
    return masks[0] if masks else None


def _index_beside(path: Path) -> Path | None:
    """Find the index that datatrove or OLMo writes beside a token file."""
    index = {".ds": Path(f"{path}.index"), ".npy": path.with_suffix(".csv.gz")}.get(path.suffix)
    return index if index and index.is_file() else None
