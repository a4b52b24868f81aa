"""Packs: the files in which a store keeps each distinct picture or clip once. Documents name them by their keys."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from batchwright._engine.core.documents import Documents
from batchwright._engine.core.features import MEDIA, decode_values
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.io.arrays import Arrays, Stretch
from batchwright._engine.store.manifest import INDEX_ENTRY, PACK_BYTES, PACK_INDEX, SUMS, PackEntry, damaged
from batchwright._engine.store.writer import ShardFile

_FULL_BYTES = 1 << 27  # A pack may have to be read whole.
_COPIED_AT_ONCE = 16


def key_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


class PackWriter:
    """Appends media to packs in `folder`, each one once. After an error, it removes them on exit."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self._folder, self._name = folder, f"media-{name or secrets.token_hex(8)}"
        self._packs: list[PackEntry] = []
        self._files: dict[str, ShardFile] = {}
        self._closing = ExitStack()
        self.keys: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with suppress(OSError):  # On a full disk, closing fails as the write did.
            self._closing.close()
        for path in self._folder.glob(f"{self._name}-*") if kind else ():
            path.unlink()

    def add(self, key: str, content: bytes) -> None:
        if key in self.keys:
            return
        for suffix in () if self._files else (PACK_BYTES, PACK_INDEX, SUMS):
            self._files[suffix] = ShardFile(self._folder / f"{self._name}-{len(self._packs)}.{suffix}")
            self._closing.enter_context(self._files[suffix].file)
        start = self._files[PACK_BYTES].file.tell()
        self._files[PACK_BYTES].write(content)
        self._files[PACK_INDEX].write(np.array((key, start, start + len(content)), INDEX_ENTRY).tobytes())
        self.keys.add(key)
        if start + len(content) >= _FULL_BYTES:
            self.finish()

    def finish(self) -> list[PackEntry]:
        """Sync the open pack, and describe all that were written."""
        if files := self._files:
            files[SUMS].write(b"".join(files[suffix].summer.finish() for suffix in sorted(files.keys() - {SUMS})))
            entries = {suffix: file.finish() for suffix, file in files.items()}
            self._packs.append(PackEntry(f"{self._name}-{len(self._packs)}", entries))
            self._files = {}
            self._closing.close()
        return self._packs


class PackReader:
    """Finds media by their keys. `open_arrays` opens one file of every pack, wherever they lie."""

    def __init__(self, open_arrays: Callable[[str, np.dtype[Any]], Arrays], place: str) -> None:
        self._bytes, index = (open_arrays(suffix, np.dtype(np.uint8)) for suffix in (PACK_BYTES, PACK_INDEX))
        tables = index.stretches([Stretch(pack, 0, size) for pack, size in enumerate(index.counts.tolist())])
        entries = np.concatenate([np.zeros(0, np.uint8), *tables]).view(INDEX_ENTRY)
        self._order = entries["key"].argsort()
        self._keys, self._starts, self._stops = (entries[name][self._order] for name in ("key", "start", "stop"))
        self._first_entries, self._place = offsets_of(index.counts // INDEX_ENTRY.itemsize), place

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        wanted = np.array(keys, self._keys.dtype)
        at: Array = self._keys.searchsorted(wanted)
        if (at == len(self._keys)).any() or (self._keys[at] != wanted).any():
            raise damaged(self._place, "a document names a picture or clip that its packs lack")
        packs = self._first_entries.searchsorted(self._order[at], side="right") - 1
        starts, stops = self._starts[at], self._stops[at]
        if ((starts < 0) | (stops <= starts) | (stops > self._bytes.counts[packs])).any():
            raise damaged(self._place, "a picture or clip lies outside its pack")
        stretches = list(map(Stretch, packs.tolist(), starts.tolist(), stops.tolist()))
        found = {key: part.tobytes() for key, part in zip(keys, self._bytes.stretches(stretches), strict=True)}
        if any(key_of(content) != key for key, content in found.items()):
            raise damaged(self._place, "a picture or clip does not match its checksum")
        return found


def write_packs(documents: Documents, folder: Path) -> list[PackEntry]:
    """Write the media of a view's documents, under the same names each time."""
    with PackWriter(folder, "copy") as writer:
        for first in range(0, len(documents) if documents.features.processor else 0, _COPIED_AT_ONCE):
            group = range(first, min(first + _COPIED_AT_ONCE, len(documents)))
            for keys, media in zip(decode_values(documents.values(group, MEDIA)), documents.media(group), strict=True):
                for key, content in zip(keys, media, strict=True):
                    writer.add(key, content)
        return writer.finish()
