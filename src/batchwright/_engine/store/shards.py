"""Documents that lie in shards, one after another: in memory, in a folder or at a URL."""

import os
import stat
import threading
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from batchwright._engine.core.counters import SkippedRecord, Summary
from batchwright._engine.core.documents import Documents, Fetched, Origin, PieceReader, Pieces, Selection, numbers_of
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.features import MEDIA, Chunk, Features, decode_values
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.io.arrays import Arrays, LocalArrays, MappedArrays, Stretch, verify_arrays
from batchwright._engine.io.cache import cache_folder, renew_used
from batchwright._engine.io.files import map_file
from batchwright._engine.io.layouts import BUILD_PREFIX, MANIFEST, FileEntry
from batchwright._engine.store.manifest import (
    HASHES,
    LINES,
    PLANS,
    RECORDS,
    REPLACED_FILE,
    SKIPPED,
    TOKENIZER_FILE,
    Manifest,
    PackEntry,
    Series,
    ShardEntry,
    columns_in,
    damaged,
    decode_manifest,
    series_of,
    stored_dtype,
)
from batchwright._engine.store.media import PackReader

_Extents = tuple[Array, Array, Array]  # Each document's shard, and where it starts and stops in there.


class _LastExtents(threading.local):
    """Rows are located and then fetched, which asks twice about the same documents. So each thread keeps its answer."""

    def __init__(self) -> None:
        self.by_offsets: WeakKeyDictionary[Arrays, tuple[Array, _Extents]] = WeakKeyDictionary()


_last_extents = _LastExtents()


class ShardedDocuments(Documents):
    """Reads documents from shards that hold `counts` of them. A subclass only says where the shards' arrays lie."""

    def __init__(self, features: Features, counts: Sequence[int]) -> None:
        self.features, self._series = features, series_of(features)
        self._first_documents = offsets_of(counts)
        self._first_numbers: list[int] = self._first_documents.tolist()
        self._opened: dict[str, Arrays] = {}

    @abstractmethod
    def _open(self, suffix: str, dtype: np.dtype[Any]) -> Arrays:
        """Open the file with this suffix of every shard."""

    def __len__(self) -> int:
        return self._first_numbers[-1]

    @property
    def place(self) -> str:
        """The store's name in messages."""
        return str(self.path)

    def lengths(self, documents: Selection, track: str) -> Array:
        series = self._series["track", track]
        if isinstance(documents, range):
            found = [np.diff(offsets) for offsets in self._offsets(self._by_shard(documents), series)]
            return found[0] if len(found) == 1 else np.concatenate([np.zeros(0, np.int64), *found])
        _, starts, stops = self._extents(documents, series)
        lengths: Array = stops - starts
        return lengths

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        renew_used()  # Every run's batches pass here.
        series = self._series["track", track]
        shards, starts, stops = self._extents(pieces.documents, series)
        starts = starts + pieces.starts
        if (starts + pieces.lengths > stops).any():
            raise damaged(self.place, "a row lies outside its document")
        return self._fetch(series, columns, shards, starts, pieces.lengths, scattered)

    def read_track(self, documents: Selection, track: str, columns: Collection[str]) -> dict[str, Ragged]:
        return self._read(documents, self._series["track", track], columns)

    def values(self, documents: Selection, name: str) -> Ragged:
        return self._read(documents, self._series["value", name], [LINES])[LINES]

    def metadata(self, documents: Selection, name: str) -> Ragged:
        return self._read(documents, self._series["metadata", name], [LINES])[LINES]

    def document(self, number: int) -> dict[str, Array]:
        shard, columns = bisect_right(self._first_numbers, number) - 1, {}
        index = number - self._first_numbers[shard]
        for track in self.features.tracks:
            series = self._series["track", track.name]
            [offsets] = self._offsets([Stretch(shard, index, index + 1)], series)
            for column, file in series.columns.items():
                [columns[track.key(column)]] = self._arrays(*file).stretches([Stretch(shard, *offsets.tolist())])
        return columns

    def chunk_ranges(self, documents: range) -> Iterator[range]:
        for shard, start, stop in self._by_shard(documents):
            first = self._first_numbers[shard]
            yield from self.in_chunks(range(first + start, first + stop))

    def tokens_before(self, documents: Array, track: str) -> Array:
        series, last = self._series["track", track], len(self) - 1
        shards, starts, stops = self._extents(np.minimum(documents, last), series)
        before: Array = offsets_of(self._item_counts(series))[shards] + np.where(documents > last, stops, starts)
        return before

    def documents_at(self, tokens: Array, track: str) -> Array:
        series = self._series["track", track]
        first_tokens = offsets_of(self._item_counts(series))
        shards = first_tokens.searchsorted(tokens, side="right") - 1
        indices = self._arrays(series.offsets, "int64").last_at_most(shards, tokens - first_tokens[shards])
        documents: Array = self._first_documents[shards] + indices
        if ((documents < 0) | (documents >= len(self))).any():
            raise damaged(self.place, "its offsets do not span their shard")
        return documents

    def _arrays(self, suffix: str, kind: str) -> Arrays:
        if suffix not in self._opened:
            self._opened[suffix] = self._open(suffix, stored_dtype(kind))
        return self._opened[suffix]

    def _item_counts(self, series: Series) -> Array:
        """The tokens, or bytes, that each shard has in a series."""
        return self._arrays(*series.columns[series.leading]).counts

    def _by_shard(self, documents: range) -> list[Stretch]:
        """Each shard that holds some of `documents`, with their indices in it."""
        firsts, found = self._first_numbers, []
        for shard in range(bisect_right(firsts, documents.start) - 1, len(firsts) - 1):
            if firsts[shard] >= documents.stop:
                break
            start, stop = max(documents.start, firsts[shard]), min(documents.stop, firsts[shard + 1])
            if start < stop:
                found.append(Stretch(shard, start - firsts[shard], stop - firsts[shard]))
        return found

    def _in_shards(self, documents: Array) -> tuple[Array, Array]:
        """Each document's shard, and its index in it."""
        shards = self._first_documents.searchsorted(documents, side="right") - 1
        return shards, documents - self._first_documents[shards]

    def _offsets(self, stretches: Sequence[Stretch], series: Series) -> list[Array]:
        """Read and check the offsets of each stretch of a shard's documents, with that of their end."""
        wanted = [Stretch(shard, start, stop + 1) for shard, start, stop in stretches]
        found, items = self._arrays(series.offsets, "int64").stretches(wanted), self._item_counts(series)
        for (shard, start, stop), offsets in zip(stretches, found, strict=True):
            first, last, count = offsets.item(0), offsets.item(-1), items.item(shard)
            ends_shard = self._first_numbers[shard] + stop == self._first_numbers[shard + 1]
            if not 0 <= first <= last <= count or (start == 0 and first) or (ends_shard and last != count):
                raise self._disordered()
            if len(offsets) > 2 and (offsets[1:] < offsets[:-1]).any():
                raise self._disordered()
        return found

    def _extents(self, documents: Array, series: Series) -> _Extents:
        offsets = self._arrays(series.offsets, "int64")
        if (last := _last_extents.by_offsets.get(offsets)) and np.array_equal(last[0], documents):
            return last[1]
        shards, indices = self._in_shards(documents)
        starts, stops = offsets.take_with_next(shards, indices)
        if ((starts < 0) | (stops < starts) | (stops > self._item_counts(series)[shards])).any():
            raise self._disordered()
        _last_extents.by_offsets[offsets] = documents.copy(), (shards, starts, stops)
        return shards, starts, stops

    def _disordered(self) -> StoreError:
        return damaged(self.place, "its offsets do not ascend through their shard")

    def _fetch(
        self, series: Series, columns: Collection[str], shards: Array, starts: Array, lengths: Array, scattered: bool
    ) -> Fetched:
        buffers, places = {}, [shards, starts]
        for column in columns:  # They all come to lie in the same places of their buffers.
            buffers[column], *places = self._arrays(*series.columns[column]).fetch(shards, starts, lengths, scattered)
        return Fetched(buffers, *places)

    def _read(self, documents: Selection, series: Series, columns: Collection[str]) -> dict[str, Ragged]:
        """Read whole documents. Consecutive ones of one local shard are not copied."""
        if not isinstance(documents, range) or not documents:
            shards, starts, stops = self._extents(numbers_of(documents), series)
            lengths = stops - starts
            fetched = self._fetch(series, columns, shards, starts, lengths, scattered=False)
            readers = {name: PieceReader(fetched, name, lengths, series.columns[name][1]) for name in columns}
            return {name: Ragged(reader.read(), offsets_of(lengths)) for name, reader in readers.items()}
        stretches = self._by_shard(documents)
        by_shard = self._offsets(stretches, series)
        wanted = [Stretch(part.number, at.item(0), at.item(-1)) for part, at in zip(stretches, by_shard, strict=True)]
        from_zero = [offsets - offsets[0] for offsets in by_shard]
        found = {name: self._arrays(*series.columns[name]).stretches(wanted) for name in columns}
        return {name: Ragged.joined(list(map(Ragged, values, from_zero))) for name, values in found.items()}


class MemoryDocuments(ShardedDocuments):
    """One shard, whose arrays are a chunk's."""

    def __init__(self, chunk: Chunk, features: Features, pad_id: int) -> None:
        super().__init__(features, [len(chunk)])
        self._by_suffix: dict[str, Array] = {}
        for key, series in self._series.items():
            columns = columns_in(chunk, *key)
            self._by_suffix[series.offsets] = columns[series.leading].offsets
            self._by_suffix |= {suffix: columns[column].values for column, (suffix, _) in series.columns.items()}
        supervised = chunk.supervised_tokens if features.has_loss_mask else None
        self.pad_id = pad_id
        self.summary = Summary(documents=len(chunk), tokens=chunk.tokens, supervised_tokens=supervised)

    def origins(self, documents: Selection) -> Iterator[Origin]:
        return (Origin("<memory>", number + 1) for number in numbers_of(documents).tolist())

    def _open(self, suffix: str, dtype: np.dtype[Any]) -> Arrays:
        return LocalArrays([self._by_suffix[suffix]])


class PreparedDocuments(ShardedDocuments):
    """A store as `prepare` writes it, in a folder or at a URL."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest.features, [shard.documents for shard in manifest.shards])
        self.manifest, self.fingerprint, self.summary = manifest, manifest.fingerprint, manifest.summary
        self.pad_id, self.tokenizer = manifest.pad_id, manifest.tokenizer
        self._has_hashes = manifest.has(HASHES)

    @abstractmethod
    def _lines(self, name: str, entry: FileEntry) -> Iterable[bytes]:
        """Read the lines of a file of the build."""

    @abstractmethod
    def _open_in(self, parts: Sequence[ShardEntry | PackEntry], suffix: str, dtype: np.dtype[Any]) -> Arrays:
        """Open the file with this suffix of each shard or pack."""

    def _open(self, suffix: str, dtype: np.dtype[Any]) -> Arrays:
        return self._open_in(self.manifest.shards, suffix, dtype)

    def media(self, documents: Selection) -> list[list[bytes]]:
        if not self.features.processor:
            return super().media(documents)
        named = decode_values(self.values(documents, MEDIA))
        distinct = sorted({key for keys in named for key in keys})
        found = self._packs.read(distinct) if distinct else {}
        return [[found[key] for key in keys] for keys in named]

    @cached_property
    def _packs(self) -> PackReader:
        return PackReader(partial(self._open_in, self.manifest.packs), self.place)

    def origins(self, documents: Selection) -> Iterator[Origin]:
        shards, indices = self._in_shards(numbers_of(documents))
        records = self._arrays(RECORDS, "int64").take(shards, indices)
        for shard, index, record in zip(shards.tolist(), indices.tolist(), records.tolist(), strict=True):
            yield self.manifest.shards[shard].origin(index, record)

    def skipped(self) -> Iterator[SkippedRecord]:
        for shard in (shard for shard in self.manifest.shards if SKIPPED in shard.files):
            name = f"{shard.name}.{SKIPPED}"
            try:
                for line in self._lines(name, shard.files[SKIPPED]):
                    run, record, reason = msgspec.json.decode(line, type=tuple[int, int, str])
                    yield SkippedRecord(shard.runs[run].file, shard.runs[run].base + record, reason)
            except (OSError, IndexError, UnicodeError, msgspec.MsgspecError):
                raise damaged(self.place, f"{name} cannot be read") from None

    def hashes(self, documents: Selection) -> Array:
        if not self._has_hashes:
            return self.compute_hashes(documents)
        stored = self._arrays(HASHES, "(2,)uint64")
        if isinstance(documents, range):
            return np.concatenate([np.zeros((0, 2), np.uint64), *stored.stretches(self._by_shard(documents))])
        return stored.take(*self._in_shards(documents))

    def added_at(self, documents: Selection) -> Array:
        counts, times = self._additions
        added: Array = times[counts.cumsum().searchsorted(numbers_of(documents), side="right")]
        return added

    @property
    def last_added(self) -> int:
        return int(self._additions[1].max())

    @cached_property
    def _additions(self) -> Array:
        """Two rows: counts of consecutive documents, and when they were added."""
        return np.array([run for shard in self.manifest.shards for run in shard.additions]).T

    def replaced(self) -> Array:
        """Read the table that `replaced_documents` made of the view of which this store is a copy."""
        entry = self.manifest.files.get(REPLACED_FILE)
        with suppress(OSError, OverflowError, msgspec.MsgspecError):
            lines = self._lines(REPLACED_FILE, entry) if entry else ()
            rows = [msgspec.json.decode(line, type=tuple[int, int, int]) for line in lines]
            if all(0 <= copy < len(self) for _, copy, _ in rows):
                return np.array(rows, np.int64).reshape(-1, 3)
        raise damaged(self.place, f"{REPLACED_FILE} cannot be read")


class FolderDocuments(PreparedDocuments):
    """A store in a local folder. Opening checks every file's size, and `verify` their checksums."""

    path: Path

    def __init__(self, path: Path, expected_fingerprint: str | None = None) -> None:
        self.path = path.absolute()
        super().__init__(manifest := _checked_manifest(self.path))
        if expected_fingerprint not in (None, manifest.fingerprint):
            raise StoreError(f"The store at {path} was replaced by other data while in use. Open it again.")
        self._build = self.path / manifest.folder
        self.tokenizer_file = self._build / TOKENIZER_FILE if TOKENIZER_FILE in manifest.files else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.fingerprint), {"pad_id": self.pad_id}

    def plan_folders(self) -> list[Path]:
        """The store's own folder of plans and, for a read-only store, the user's cache."""
        beside = self._build / PLANS
        return [cache_folder() / PLANS] if beside.is_symlink() else [beside, cache_folder() / PLANS]

    def verify(self) -> None:
        check_files(self.path, self.manifest)
        for name, entry in self.manifest.all_files().items():
            try:
                checksum = checksum_file(self.path / name)
            except OSError as error:
                raise damaged(self.path, f"{name} cannot be read ({error.strerror})") from None
            if checksum != entry.checksum:
                raise damaged(self.path, f"{name} does not match its checksum")
        super().verify()
        plans = self._build / PLANS
        for plan in () if plans.is_symlink() else plans.glob("[!.]*"):
            verify_arrays(plan)

    def _open_in(self, parts: Sequence[ShardEntry | PackEntry], suffix: str, dtype: np.dtype[Any]) -> Arrays:
        build = self._build  # If the closure held `self`, that cycle would keep the maps after the store is gone.
        sizes = [part.files[suffix].size for part in parts]

        def map_one(number: int, scattered: bool) -> Array:
            path = build / f"{parts[number].name}.{suffix}"
            try:
                if path.stat().st_size != sizes[number]:
                    raise damaged(build.parent, f"{path.name} changed its size while the store was open")
                return map_file(path, dtype, scattered=scattered)
            except OSError as error:
                raise StoreError(
                    f"Cannot map {path}: {error.strerror}. If the store was replaced, open it again."
                ) from None

        return MappedArrays(sizes, dtype, map_one)

    def _lines(self, name: str, entry: FileEntry) -> Iterator[bytes]:
        with (self._build / name).open("rb") as lines:
            yield from lines


def _checked_manifest(path: Path) -> Manifest:
    manifest = read_manifest(path)
    while True:
        try:
            check_files(path, manifest)
            return manifest
        except StoreError:
            # Another job may have replaced the store since its manifest was read.
            checked, manifest = manifest, read_manifest(path)
            if manifest.folder == checked.folder:
                raise


def read_manifest(folder: Path) -> Manifest:
    try:
        if not stat.S_ISREG((folder / MANIFEST).stat().st_mode):
            raise damaged(folder, f"{MANIFEST} is not a file")
        return decode_manifest((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        if any(folder.glob(f"{BUILD_PREFIX}*")):
            raise StoreError(f"The store at {folder} is unfinished. Run the same command again to resume.") from None
        reason = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise StoreError(f"No store at {folder}: {reason}. Give the folder that prepare wrote.") from None
    except OSError as error:
        raise StoreError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from None


def check_files(path: Path, manifest: Manifest) -> None:
    """Raise unless every file lies within `path`, and has the size that was written."""
    _check_within(path, manifest.folder)
    for name, entry in manifest.all_files().items():
        try:
            status = os.lstat(f"{path}/{name}")  # A Path for each of 20,000 files is slow.
            if stat.S_ISLNK(status.st_mode):
                _check_within(path, name)
                status = (path / name).stat()
        except OSError as error:
            raise damaged(path, f"{name} cannot be read ({error.strerror})") from None
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, f"{name} is not a file")
        if status.st_size != entry.size:
            raise damaged(path, f"{name} has {status.st_size:,} bytes where {entry.size:,} were written")


def _check_within(path: Path, name: str) -> None:
    if not Path(os.path.realpath(path / name)).is_relative_to(os.path.realpath(path)):
        raise StoreError(
            f"In the store at {path}, {name} is a link that leads outside its folder. "
            "If you trust the link, replace it with its target, as `cp -RL` does."
        )
