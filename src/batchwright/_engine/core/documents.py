"""`Documents` and `Rows`: what planners and the loader need of a store and of its rows, wherever the tokens lie.

Stores keep each document's hash, and the fingerprint that follows from them, so neither may ever change.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

import numpy as np
import xxhash
from msgspec import Meta, Struct
from numpy.typing import DTypeLike

from batchwright._engine.core.counters import SkippedRecord, Summary
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.features import IDS, Chunk, Features, Frame
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.kernels import Buffers
from batchwright._engine.core.ragged import Array, Ragged, offsets_of

Natural = Annotated[int, Meta(ge=0, le=2**62)]
Side = Literal["left", "right"]
# Documents by number. A range lets a store read them in one go.
Selection = Array | range
_Selection = TypeVar("_Selection", range, Array)

_CHUNK_TOKENS = 1 << 22
_CHUNK_DOCUMENTS = 1 << 16

HASH_BYTES = 16
_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F
_BLOCK = 2048
# One width for all integers, so that uint16 and int32 stores of the same ids agree.
_CANONICAL_TYPES = {"b": "u1", "i": "<i4", "u": "<i4", "f": "<f4"}


class Documents(ABC):
    """The documents behind a `Store`. A new kind of store implements the abstract methods, and gets the rest."""

    features: Features
    pad_id: int
    summary: Summary
    tokenizer: "TokenizerEntry | None" = None
    tokenizer_file: Path | None = None
    path: Path | None = None  # Where they lie, if on a disk.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def lengths(self, documents: Selection, track: str) -> Array:
        """A new array of token counts."""

    @abstractmethod
    def fetch(self, pieces: "Pieces", track: str, columns: Collection[str], *, scattered: bool) -> "Fetched":
        """Bring pieces into memory. `scattered` says that their neighbours will not be wanted soon."""

    @abstractmethod
    def values(self, documents: Selection, name: str) -> Ragged:
        """Each document's value of one of `features.values`, as `encode_values` gives it."""

    @abstractmethod
    def metadata(self, documents: Selection, name: str) -> Ragged:
        """Each document's value of one of `features.metadata`, in the same form."""

    @abstractmethod
    def origins(self, documents: Selection) -> Iterator["Origin"]: ...

    def origin(self, document: int) -> "Origin":
        return next(self.origins(np.array([document])))

    def media(self, documents: Selection) -> list[list[bytes]]:
        """Each document's pictures or clip, encoded, in the order of their tokens."""
        return [[] for _ in range(len(documents))]

    def skipped(self) -> Iterator[SkippedRecord]:
        return iter(())

    def added_at(self, documents: Selection) -> Array:
        """The time, in microseconds, of the update that added each document. 0 for those of the first `prepare`."""
        return np.zeros(len(documents), np.int64)

    @property
    def last_added(self) -> int:
        """The time of the latest update of any store behind these documents."""
        return 0

    def plan_folders(self) -> Sequence["PlanFolder"]:
        """Where what is derived from these documents may be saved, best first. Without any, it stays in memory."""
        return ()

    def remote_stores(self) -> Sequence["RemoteStore"]:
        """Each streamed store that these documents lie in. If there is any, a loader reads ahead."""
        return ()

    def remote_bytes(self, count: float) -> float:
        """About how many bytes of streamed stores any `count` consecutive documents are spread over."""
        return sum(store.size for store in self.remote_stores()) * min(count / len(self), 1)

    def read(self, documents: Selection) -> Chunk:
        """Read whole documents. The arrays may be read-only."""
        tracks = {track.name: self.read_track(documents, track.name, track.columns) for track in self.features.tracks}
        values = {value.name: self.values(documents, value.name) for value in self.features.values}
        metadata = {value.name: self.metadata(documents, value.name) for value in self.features.metadata}
        return Chunk(tracks, values, metadata)

    def read_ids(self, documents: Selection) -> dict[str, Ragged]:
        """Each track's ids alone, by its name."""
        return {track.name: self.read_track(documents, track.name, [IDS])[IDS] for track in self.features.tracks}

    def read_track(self, documents: Selection, track: str, columns: Collection[str]) -> dict[str, Ragged]:
        numbers = numbers_of(documents)
        return self.read_pieces(Pieces(numbers, np.zeros_like(numbers), self.lengths(documents, track)), track, columns)

    def read_pieces(self, pieces: "Pieces", track: str, columns: Collection[str]) -> dict[str, Ragged]:
        """Fetch pieces, and copy them back to back."""
        fetched, offsets = self.fetch(pieces, track, columns, scattered=False), offsets_of(pieces.lengths)
        kinds = self.features.track(track).columns
        return {
            name: Ragged(PieceReader(fetched, name, pieces.lengths, kinds[name]).read(), offsets) for name in columns
        }

    def document(self, number: int) -> dict[str, Array]:
        """One document's columns, by key. They may be read-only."""
        return {key: column.values for key, column in self.read(range(number, number + 1)).columns(self.features)}

    def chunks(self) -> Iterator[Chunk]:
        """All documents in order, a few million tokens at a time."""
        return map(self.read, self.chunk_ranges(range(len(self))))

    def chunk_ranges(self, documents: range) -> Iterator[range]:
        """Cut a range as `in_chunks` does. A store overrides this to cut where reading is cheapest."""
        return self.in_chunks(documents)

    def in_chunks(self, documents: _Selection) -> Iterator[_Selection]:
        """Parts of `documents` that have a few million tokens each."""
        for first in range(0, len(documents), _CHUNK_DOCUMENTS):
            group = documents[first : first + _CHUNK_DOCUMENTS]
            ends = offsets_of(np.sum([self.lengths(group, track.name) for track in self.features.tracks], axis=0))
            start = 0
            while start < len(group):
                stop = min(max(int(ends.searchsorted(ends[start] + _CHUNK_TOKENS)), start + 1), len(group))
                yield group[start:stop]
                start = stop

    def hashes(self, documents: Selection) -> Array:
        """Each document's hash, as `hash_documents` gives it. A store that keeps them overrides this."""
        return self.compute_hashes(documents)

    def compute_hashes(self, documents: Selection) -> Array:
        """Hash the documents themselves, whatever hashes are stored."""
        parts = self.chunk_ranges(documents) if isinstance(documents, range) else self.in_chunks(documents)
        found = [hash_documents(self.read(part), self.features) for part in parts]
        return np.concatenate([np.zeros((0, 2), np.uint64), *found])

    @cached_property
    def fingerprint(self) -> str:
        return self.compute_fingerprint()

    def compute_fingerprint(self) -> str:
        """Work out the fingerprint from the documents themselves, whatever fingerprint is stored."""
        digests = (Digest.of(hash_documents(chunk, self.features)) for chunk in self.chunks())
        return sum(digests, Digest()).fingerprint(self.features)

    def verify(self) -> None:
        if self.fingerprint != self.compute_fingerprint():
            raise StoreError(
                f"The store at {self.path} is damaged: its documents do not match its fingerprint. "
                "Restore it, or prepare it again with overwrite."
            )

    def tokens_before(self, documents: Array, track: str) -> Array:
        """Where each document begins when all are joined. The number `len(self)` gives their end."""
        starts: Array = self._joined_offsets[track][documents]
        return starts

    def documents_at(self, tokens: Array, track: str) -> Array:
        """The document that holds each of these tokens, when all documents are joined."""
        return self._joined_offsets[track].searchsorted(tokens, side="right") - 1

    @cached_property
    def _joined_offsets(self) -> dict[str, Array]:
        return {track.name: offsets_of(self.lengths(range(len(self)), track.name)) for track in self.features.tracks}


def numbers_of(documents: Selection) -> Array:
    return np.arange(documents.start, documents.stop) if isinstance(documents, range) else documents


def numbers_at(documents: Selection, indices: Array) -> Array:
    numbers: Array = documents.start + indices if isinstance(documents, range) else documents[indices]
    return numbers


def hash_documents(chunk: Chunk, features: Features) -> Array:
    """128 bits for each document, as a `(documents, 2)` array of uint64: the high half, then the low one."""
    columns = {}
    for track in features.tracks:
        for name, kind in track.columns.items():
            column, stored = chunk.tracks[track.name][name], np.dtype(kind).base
            is_wide = name != IDS and stored.itemsize == 8
            canonical = stored.newbyteorder("<") if is_wide else _CANONICAL_TYPES[column.values.dtype.kind]
            columns[track.key(name)] = np.ascontiguousarray(column.values, canonical), column.offsets
    columns |= {name: (np.ascontiguousarray(field.values), field.offsets) for name, field in chunk.values.items()}
    hashes = np.zeros((len(chunk), 2), np.uint64)
    for key in sorted(columns):
        values, offsets = columns[key]
        view, borders, seeds = values.data, offsets.tolist(), hashes[:, 1].tolist()
        places = zip(borders, borders[1:], seeds, strict=False)
        digests = [xxhash.xxh3_128_digest(view[start:stop], seed) for start, stop, seed in places]
        hashes = np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2).astype(np.uint64)
    return hashes


@dataclass(frozen=True, slots=True)
class Digest:
    """A polynomial over documents' hashes. Digests of neighbouring documents add up, wherever the border lies."""

    count: int = 0
    value: int = 0

    @classmethod
    def of(cls, hashes: Array) -> "Digest":
        """The digest of some hashes. They are cut into 16-bit limbs, whose products add up exactly in 64 bits."""
        digest = cls()
        for first in range(0, len(hashes), _BLOCK):
            limbs = np.ascontiguousarray(hashes[first : first + _BLOCK, ::-1], "<u8").view("<u2").astype(np.uint64)
            sums = (limbs.T @ _powers()[-len(limbs) :]).tolist()
            value = sum(
                total << 16 * (row + column) for row, totals in enumerate(sums) for column, total in enumerate(totals)
            )
            digest += cls(len(limbs), value % _PRIME)
        return digest

    def __add__(self, later: "Digest") -> "Digest":
        value = (self.value * pow(_BASE, later.count, _PRIME) + later.value) % _PRIME
        return Digest(self.count + later.count, value)

    def fingerprint(self, features: Features) -> str:
        keys = [*features.column_types, *(field.name for field in features.values)]
        tree = {"columns": sorted(keys), "documents": self.count, "digest": f"{self.value:032x}"}
        names = {field.name: field.names for field in features.values if field.names is not None}
        # They decide the batches too.
        pads = {track.key(name): pad for track in features.tracks for name, pad in track.pad_values.items()}
        pads |= {
            field.name: field.column.pad_value for field in features.values if field.column and field.column.pad_value
        }
        targets = sorted(track.key(name) for track in features.tracks for name in track.target_columns)
        optional = {"names": names, "pad_values": pads, "target_columns": targets, "processor": features.processor}
        return hash_json(tree | {key: entry for key, entry in optional.items() if entry})


@cache
def _powers() -> Array:
    """The limbs of the base's powers, descending to the power 0."""
    powers = accumulate(range(_BLOCK - 1), lambda power, _: power * _BASE % _PRIME, initial=1)
    content = b"".join(power.to_bytes(HASH_BYTES, "little") for power in powers)
    return np.frombuffer(content, "<u2").reshape(_BLOCK, -1)[::-1].astype(np.uint64)


class TokenizerEntry(Struct, frozen=True):
    name: str
    vocabulary_size: Natural
    vocabulary_hash: str
    eos_id: Natural | None
    bos_id: Natural | None
    mask_id: Natural | None = None


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a document came from. `record` counts from 1: the line in line-based files, else the row."""

    file: str
    record: int


@dataclass(frozen=True, slots=True)
class Pieces:
    """Places in one track: piece `i` is `lengths[i]` tokens of document `documents[i]`, from its token `starts[i]`."""

    documents: Array
    starts: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, chosen: Array | slice) -> "Pieces":
        return Pieces(self.documents[chosen], self.starts[chosen], self.lengths[chosen])


@dataclass(frozen=True, slots=True)
class Fetched:
    """Pieces in memory: in each column, piece `i` begins at `buffers[column][numbers[i]][starts[i]]`."""

    buffers: Mapping[str, Sequence[Array]]
    numbers: Array
    starts: Array


class PieceReader:
    """Copies a few at a time out of many fetched pieces of one column, whose NumPy type is `kind`."""

    def __init__(self, fetched: Fetched, column: str, lengths: Array, kind: DTypeLike) -> None:
        self._buffers = Buffers(fetched.buffers[column] or [np.empty(0, kind)], kind)
        places = fetched.numbers, fetched.starts, lengths
        self._numbers, self._starts, self._lengths = (np.ascontiguousarray(array, np.int64) for array in places)

    def read(self, chosen: slice = slice(None)) -> Array:
        """Some of the pieces, joined in a new array."""
        return self._buffers.gather(self._numbers[chosen], self._starts[chosen], self._lengths[chosen])

    def following(self, pieces: Array) -> Array:
        """The value just after each of `pieces`. It must have been fetched too."""
        stops = self._starts[pieces] + self._lengths[pieces]
        return self._buffers.gather(self._numbers[pieces], stops, np.ones_like(stops))


class RemoteFolder(Protocol):
    """A folder of saved plans at a URL, which is only read."""

    def __truediv__(self, name: str) -> Self: ...

    def arrays(self, names: Collection[str]) -> Mapping[str, Any] | None:
        """The `Arrays` of these names, or None unless they were saved here."""


PlanFolder = Path | RemoteFolder


@dataclass(eq=False)
class Traffic:
    """The counts of one open store, in this process. `seconds_waited` is the time that loaders stood still for it."""

    requests: int = 0
    bytes: int = 0
    retries: int = 0
    seconds_waited: float = 0.0


def total_traffic(parts: Iterable[Traffic]) -> dict[str, float]:
    distinct = [asdict(part) for part in dict.fromkeys(parts)]
    return {name: sum((part[name] for part in distinct), zero) for name, zero in asdict(Traffic()).items()}


@dataclass(eq=False)
class RemoteStore:
    """A streamed store, as a loader sees it. `size` counts the bytes that an epoch reads."""

    url: str
    size: int
    cache_bytes: int
    traffic: Traffic = field(default_factory=Traffic)
    has_warned: bool = False


@dataclass(frozen=True, slots=True)
class RowShape:
    """How rows are laid out. Packed rows are `length` wide, and padded ones as wide as their batch needs, up to that.

    `group_rows`, unless it is 0, is the number of consecutive rows of an order that are sorted by length. A piece
    that does not begin its document begins with `context` tokens that were targets in an earlier row. Each segment of a
    packed row is padded to `segment_multiple`.
    """

    packed: bool
    length: int | None
    multiple_of: int = 1
    side: Side = "right"
    fixed: bool = False
    group_rows: int = 0
    context: int = 0
    segment_multiple: int = 1

    @property
    def constant_width(self) -> int | None:
        return self.length if self.packed or self.fixed else None


@dataclass(frozen=True, slots=True)
class RowPieces:
    """One track of some rows: row `i` holds the next `counts[i]` pieces, none of them empty."""

    counts: Array
    pieces: Pieces
    continued: Array  # For each piece, whether its document goes on in another row.

    @property
    def row_lengths(self) -> Array:
        return np.diff(offsets_of(self.pieces.lengths)[offsets_of(self.counts)])


@dataclass(frozen=True, slots=True)
class Parts:
    """Pieces that lost tokens in the middle. Piece `pieces[i]` is read from the places in row `i` of the others."""

    pieces: Array
    starts: Array
    lengths: Array


class Rows(Protocol):
    """The rows behind a `Dataset`. `PlannedRows` implements all of this but `__len__` and `locate`."""

    blocks: Array | None  # With `block_tokens`: the first row of each block, and then their end.
    neighbourhood: float  # Neighbouring rows draw on about so many consecutive documents.

    @property
    def documents(self) -> Documents: ...

    @property
    def shape(self) -> RowShape: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def stats(self) -> dict[str, Any]:
        """Rows, tokens, and all that was split, cut or dropped."""

    def __len__(self) -> int: ...

    def locate(self, rows: Array, track: str) -> RowPieces: ...

    def rows_holding(self, document: int) -> Array:
        """The inverse of `locate`: every row with a piece of this document."""

    @property
    def frames(self) -> dict[str, Frame]:
        """By track, the tokenizer's own tokens that truncation has spared. Only those tracks have `parts`."""

    def parts(self, pieces: Pieces, track: str) -> Parts | None:
        """The located `pieces` that are not one stretch of their document, or None if there are none."""

    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""
