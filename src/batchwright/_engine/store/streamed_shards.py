"""A shard at a URL: its files, and where their sums lie."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from batchwright._engine.core.documents import Origin
from batchwright._engine.core.hashing import new_checksum
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.summary import SkippedRecord
from batchwright._engine.io.block_sums import count_blocks
from batchwright._engine.io.ranged.arrays import FarArrays, joined_pieces
from batchwright._engine.io.ranged.client import RangeClient
from batchwright._engine.io.ranged.reader import BlockReader, FarFile
from batchwright._engine.io.store_names import FileEntry
from batchwright._engine.store.manifest import ShardEntry, damaged, stored_dtype
from batchwright._engine.store.shards import decode_skipped
from batchwright._engine.store.suffixes import RECORDS, SKIPPED, SUMS
from batchwright._engine.store.summing import summed_suffixes


class StreamedShard:
    def __init__(self, reader: BlockReader, build: str, entry: ShardEntry) -> None:
        self._reader, self._stem, self.entry = reader, f"{build}/{entry.name}", entry

    def __len__(self) -> int:
        return self.entry.documents

    @cached_property
    def files(self) -> dict[str, FarFile]:
        """By suffix. Content that no sum vouches for is known to the cache by its place and version."""
        entries, client, files = self.entry.files, self._reader.client, {}
        sums, first_sum = None, 0
        if SUMS in entries:
            sums = FarFile(f"{self._stem}.{SUMS}", entries[SUMS].size, entries[SUMS].checksum.encode())
        for suffix in summed_suffixes(self.entry):
            name, entry = f"{self._stem}.{suffix}", entries[suffix]
            identity = entry.checksum if sums else f"{client}/{name} {entry.checksum} {client.versions.get(name)}"
            files[suffix] = FarFile(name, entry.size, identity.encode(), sums, first_sum)
            first_sum += count_blocks(entry.size)
        return files

    def sizes_to_pin(self) -> dict[str, int]:
        """The files that have no sums, by name."""
        suffixes = () if SUMS in self.entry.files else summed_suffixes(self.entry)
        return {f"{self._stem}.{suffix}": self.entry.files[suffix].size for suffix in suffixes}

    def stretch(self, suffix: str, kind: str, start: int, stop: int) -> Array:
        return joined_pieces([self._alone(suffix, kind)], np.array([0]), np.array([start]), np.array([stop - start]))[0]

    def array(self, suffix: str, kind: str, *, scattered: bool = False) -> Array:
        return self.stretch(suffix, kind, 0, self.count(suffix, kind) or 0)

    def count(self, suffix: str, kind: str) -> int | None:
        entry = self.entry.files.get(suffix)
        return None if entry is None else entry.size // stored_dtype(kind).itemsize

    def origin(self, index: int) -> Origin:
        return self.entry.origin(index, self._alone(RECORDS, "int64").take(np.array([0]), np.array([index])).item())

    def skipped(self) -> Iterator[SkippedRecord]:
        if SKIPPED not in self.entry.files:
            return
        client, name = self._reader.client, f"{self._stem}.{SKIPPED}"
        lines = read_checked(client, name, self.entry.files[SKIPPED]).splitlines()
        try:
            yield from decode_skipped(lines, self.entry)
        except ValueError:
            raise damaged(client, f"{name} cannot be read") from None

    def _alone(self, suffix: str, kind: str) -> FarArrays:
        return FarArrays(self._reader, [self.files[suffix]], stored_dtype(kind))


def read_checked(client: RangeClient, name: str, entry: FileEntry) -> bytes:
    """A small file that is read whole, and so needs no sums."""
    content = client.whole(name)
    if content is None:
        raise client.replaced(f"{name} is gone")
    checksum = new_checksum()
    checksum.update(content)
    if checksum.hexdigest() != entry.checksum:
        raise damaged(client, f"{name} does not match its checksum")
    return content
