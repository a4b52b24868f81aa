"""Arrays in files: their one interface, the checksums of their blocks, and saving those that are derived."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from batchwright._engine.core.documents import PlanFolder
from batchwright._engine.core.errors import StoreError, warn
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.core.ragged import Array, group_indices
from batchwright._engine.io.cache import evict_beside, mark_used
from batchwright._engine.io.files import atomic_path, file_lock, map_file, remove_leftovers, remove_path
from batchwright._engine.io.layouts import FileEntry, Name

# Each block of a file has a checksum. It is about one document: a larger one would multiply what a range must fetch.
BLOCK_BYTES = 1 << 10
SUM_TYPE = np.dtype("<u4")

INDEX = "index.json"
SUMS_SUFFIX = ".sums"
SAVED_TYPE = np.dtype("<i8")

# Linux allows a process 65,530 maps by default. The oldest are dropped, and mapped again on demand.
# A deque needs no lock, which a forked loader worker could inherit in its locked state.
MAX_MAPS = 40_000
_mapped: deque[tuple[weakref.ref["MappedArrays"], tuple[int, bool]]] = deque()

Maker = Callable[[], Iterable[Mapping[str, Array]]]


class Stretch(NamedTuple):
    """The items `start` to `stop` of the array `number`."""

    number: int
    start: int
    stop: int


class Arrays(ABC):
    """Several arrays of one type, such as the offsets of each shard: in memory, mapped, or at a URL.

    One call reads from any of them, so that it waits for a network only once. `numbers` say which array is meant.
    """

    dtype: np.dtype[Any]
    counts: Array  # Of each array's items.

    @abstractmethod
    def take(self, numbers: Array, indices: Array) -> Array: ...

    def take_with_next(self, numbers: Array, indices: Array) -> tuple[Array, Array]:
        """Take the offsets at `indices`, and those right after them."""
        both = self.take(np.tile(numbers, 2), np.concatenate([indices, indices + 1])).astype(np.int64)
        return both[: len(indices)], both[len(indices) :]

    @abstractmethod
    def stretches(self, wanted: Sequence[Stretch]) -> list[Array]: ...

    @abstractmethod
    def fetch(self, numbers: Array, starts: Array, lengths: Array, scattered: bool) -> tuple[list[Array], Array, Array]:
        """Bring many short stretches into memory. Returns buffers, and each stretch's buffer and start in it."""

    @abstractmethod
    def last_at_most(self, numbers: Array, bounds: Array) -> Array:
        """In ascending arrays, the index of the last item that is at most each bound."""


class LocalArrays(Arrays):
    """Arrays that are at hand. `scattered` holds other maps of the same files, for reading at random."""

    def __init__(self, arrays: Sequence[Array], scattered: Sequence[Array] | None = None) -> None:
        self._arrays = {False: arrays, True: scattered or arrays}
        self.dtype = np.dtype((arrays[0].dtype, arrays[0].shape[1:]))
        self.counts = np.array([len(array) for array in arrays], np.int64)

    def array(self, number: int, scattered: bool) -> Array:
        return self._arrays[scattered][number]

    def take(self, numbers: Array, indices: Array) -> Array:
        taken = np.empty(len(indices), self.dtype)
        for number, chosen in self._by_array(numbers):
            taken[chosen] = self.array(number, True)[indices[chosen]]
        return taken

    def take_with_next(self, numbers: Array, indices: Array) -> tuple[Array, Array]:
        taken, following = np.empty((2, len(indices)), np.int64)
        for number, chosen in self._by_array(numbers):
            array, here = self.array(number, True), indices[chosen]
            taken[chosen], following[chosen] = array[here], array[1:][here]
        return taken, following

    def stretches(self, wanted: Sequence[Stretch]) -> list[Array]:
        return [self.array(number, False)[start:stop] for number, start, stop in wanted]

    def fetch(self, numbers: Array, starts: Array, lengths: Array, scattered: bool) -> tuple[list[Array], Array, Array]:
        is_needed = np.bincount(numbers) > 0
        buffers = [self.array(number, scattered) for number in np.flatnonzero(is_needed).tolist()]
        return buffers, (is_needed.cumsum() - 1)[numbers], starts

    def last_at_most(self, numbers: Array, bounds: Array) -> Array:
        found = np.empty_like(bounds)
        for number, chosen in self._by_array(numbers):
            found[chosen] = self.array(number, True).searchsorted(bounds[chosen], side="right") - 1
        return found

    def _by_array(self, numbers: Array) -> Sequence[tuple[int, Array | slice]]:
        return [(0, slice(None))] if len(self.counts) == 1 else group_indices(numbers)


class MappedArrays(LocalArrays):
    """Files of `sizes` bytes. `map_one(number, scattered)` maps one, when it is first needed."""

    def __init__(self, sizes: Sequence[int], dtype: np.dtype[Any], map_one: Callable[[int, bool], Array]) -> None:
        self.dtype, self.counts, self._map_one = dtype, np.array(sizes, np.int64) // dtype.itemsize, map_one
        self._maps: dict[tuple[int, bool], Array] = {}

    def array(self, number: int, scattered: bool) -> Array:
        # The system's advice on reading ahead holds for a whole map, so each way of reading has a map.
        if (array := self._maps.get((number, scattered))) is None:
            array = self._maps[number, scattered] = self._map_one(number, scattered)
            _mapped.append((weakref.ref(self), (number, scattered)))
            if len(_mapped) > MAX_MAPS:
                owner, oldest = _mapped.popleft()
                if (arrays := owner()) is not None:
                    arrays._maps.pop(oldest, None)
        return array


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def sum_blocks(content: bytes | memoryview, blocks: Iterable[int], first_block: int = 0) -> Array:
    """The checksums of some blocks of a file. `content` is the file from the start of `first_block` on.

    A block's number is its seed, so a block that is sound but misplaced fails too.
    """
    view, skipped = memoryview(content).cast("B"), first_block * BLOCK_BYTES
    sums = [
        xxhash.xxh3_64_intdigest(view[block * BLOCK_BYTES - skipped : (block + 1) * BLOCK_BYTES - skipped], block)
        for block in blocks
    ]
    return np.array(sums, np.uint64).astype(SUM_TYPE)


class BlockSummer:
    """Sums a file as it is written."""

    def __init__(self) -> None:
        self._sums = bytearray()
        self._rest = b""

    def update(self, content: bytes | memoryview) -> None:
        pending = self._rest + content
        whole = len(pending) // BLOCK_BYTES
        self._add(pending, whole)
        self._rest = pending[whole * BLOCK_BYTES :]

    def finish(self) -> bytes:
        self._add(self._rest, count_blocks(len(self._rest)))
        return bytes(self._sums)

    def _add(self, content: bytes, count: int) -> None:
        first = len(self._sums) // SUM_TYPE.itemsize
        self._sums += sum_blocks(content, range(first, first + count), first).tobytes()


class SavedArrays:
    """Derived int64 arrays, such as a packing plan, from the first of `folders` that has them.

    Where none has them, one process saves what `make` yields, a stretch of each array at a time, in the first folder
    that can be written, and the others wait for it. Where none can be written they stay in memory. Arrays that prove
    damaged are made again. A folder at a URL is tried before all others, and is only read.
    """

    def __init__(self, folders: Sequence[PlanFolder], names: Collection[str], make: Maker) -> None:
        self._folders = [folder for folder in folders if isinstance(folder, Path)]
        self._names, self._make = names, make
        remote = (folder.arrays(names) for folder in folders if not isinstance(folder, Path))
        found = next((arrays for arrays in remote if arrays), None)
        self._arrays: Mapping[str, Arrays] = found or self._find_or_make(thorough=False)

    def take(self, name: str, indices: Array) -> Array:
        return self._read(name, lambda array: array.take(np.zeros_like(indices), indices))

    def whole(self, name: str) -> Array:
        return self._read(name, lambda array: array.stretches([Stretch(0, 0, array.counts.item())])[0])

    def last_at_most(self, name: str, bounds: Array) -> Array:
        return self._read(name, lambda array: array.last_at_most(np.zeros_like(bounds), bounds))

    def _read(self, name: str, read: Callable[[Arrays], Array]) -> Array:
        try:
            return read(self._arrays[name])
        except _DamagedError:
            warn(f"What was saved as {self._folders[0]} is damaged, and is made again.")
        self._arrays = self._find_or_make(thorough=True)
        return read(self._arrays[name])

    def _find_or_make(self, thorough: bool) -> Mapping[str, Arrays]:
        for folder in self._folders:
            if arrays := _load(folder, self._names, thorough):
                mark_used(folder)
                return arrays
        for folder in self._folders:
            with suppress(OSError), file_lock(folder.with_name(f".{folder.name}.lock")):
                if not (arrays := _load(folder, self._names, thorough)):
                    remove_path(folder)
                    remove_leftovers(folder)
                    _save(folder, self._names, self._make())
                    evict_beside(folder)
                    arrays = _load(folder, self._names, thorough)
                if arrays:
                    mark_used(folder)
                    return arrays
        stretches = list(self._make())
        return {
            name: LocalArrays([np.concatenate([stretch[name] for stretch in stretches if name in stretch])])
            for name in self._names
        }


class _DamagedError(ValueError):
    pass


class _SavedArray(LocalArrays):
    """A saved array. It may be too large to verify at once, so each block is verified when it is first read."""

    def __init__(self, path: Path, entry: FileEntry, thorough: bool) -> None:
        self._values, self._path, self._entry = map_file(path, SAVED_TYPE, scattered=True), path, entry
        super().__init__([self._values])
        sums = Path(f"{path}{SUMS_SUFFIX}")
        self._sums = map_file(sums, SUM_TYPE) if sums.exists() else np.zeros(0, SUM_TYPE)
        self._unverified = np.ones(count_blocks(self._values.nbytes), bool)
        if self._values.nbytes != entry.size:
            raise _DamagedError
        if thorough or len(self._sums) != len(self._unverified):
            self._verify_all()

    def take(self, numbers: Array, indices: Array) -> Array:
        self._verify_at(indices)
        return super().take(numbers, indices)

    def stretches(self, wanted: Sequence[Stretch]) -> list[Array]:
        self._verify_all()
        return super().stretches(wanted)

    def last_at_most(self, numbers: Array, bounds: Array) -> Array:
        found = super().last_at_most(numbers, bounds)
        # A search that damage misled ends beside a damaged value.
        self._verify_at(np.concatenate([found, found + 1]).clip(0, len(self._values) - 1))
        return found

    def _verify_at(self, indices: Array) -> None:
        blocks = indices // (BLOCK_BYTES // SAVED_TYPE.itemsize)
        blocks = np.unique(blocks[self._unverified[blocks]])
        if len(blocks) and not np.array_equal(sum_blocks(self._values.data, blocks.tolist()), self._sums[blocks]):
            raise _DamagedError
        self._unverified[blocks] = False

    def _verify_all(self) -> None:
        """Use the whole file's checksum, which is many times faster than those of its blocks."""
        if self._unverified.any() and not _matches(self._path, self._entry):
            raise _DamagedError
        self._unverified[:] = False


def verify_arrays(folder: Path) -> None:
    with suppress(OSError, ValueError, msgspec.MsgspecError):
        if all(_matches(folder / name, entry) for name, entry in decode_index((folder / INDEX).read_bytes()).items()):
            return
    raise StoreError(f"The saved plan {folder} is damaged. Delete that folder; the next pack makes it again.")


def _save(folder: Path, names: Collection[str], stretches: Iterable[Mapping[str, Array]]) -> None:
    """Write the arrays, their sums and an index. Where locks do not span machines, the first process wins."""
    try:
        with atomic_path(folder) as temporary:
            temporary.mkdir()
            summers = {name: BlockSummer() for name in names}
            with ExitStack() as stack:
                files = {name: stack.enter_context((temporary / name).open("wb")) for name in names}
                for stretch in stretches:
                    for name, values in stretch.items():
                        content = np.ascontiguousarray(values, SAVED_TYPE).data
                        files[name].write(content)
                        summers[name].update(content)
            index = {path.name: FileEntry.of_file(path) for path in temporary.iterdir()}
            for name, summer in summers.items():
                (temporary / f"{name}{SUMS_SUFFIX}").write_bytes(summer.finish())
            (temporary / INDEX).write_bytes(msgspec.json.encode(index))
    except OSError:
        if _load(folder, names, thorough=False) is None:
            raise


def _load(folder: Path, names: Collection[str], thorough: bool) -> dict[str, _SavedArray] | None:
    """Map the arrays, unless they are absent or known to be damaged. `thorough` verifies all of them at once."""
    try:
        if folder.is_symlink() or any(path.is_symlink() or not path.is_file() for path in folder.iterdir()):
            return None
        index = decode_index((folder / INDEX).read_bytes())
        return {name: _SavedArray(folder / name, index[name], thorough) for name in names}
    except (OSError, ValueError, KeyError, msgspec.MsgspecError):
        return None


def _matches(path: Path, entry: FileEntry) -> bool:
    try:
        return checksum_file(path) == entry.checksum
    except OSError:
        return False


def decode_index(content: bytes) -> dict[str, FileEntry]:
    return msgspec.json.decode(content, type=dict[Name, FileEntry])
