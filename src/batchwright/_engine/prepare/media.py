"""A job's pictures and clips: a task loads those that its records name, and the store then keeps each one once."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import StoreError, brief, is_url
from batchwright._engine.core.features import MEDIA, Features
from batchwright._engine.media.sources import Medium, Sources, content_or_place, folder_of
from batchwright._engine.prepare.output import Build, MediaFiles, files_of
from batchwright._engine.readers.base import Records, Span
from batchwright._engine.readers.picture_folders import FORMAT, LEVELS
from batchwright._engine.readers.spans import span_and_number
from batchwright._engine.schemas.base import Schema
from batchwright._engine.store.manifest import (
    INDEX_ENTRY,
    LINES,
    PACK_BYTES,
    PACK_INDEX,
    PackEntry,
    ShardEntry,
    series_of,
)
from batchwright._engine.store.media import PackWriter, key_of

MEDIA_FILES = "media.json"


class MediaLoader:
    """Puts a `Medium` in the place of each picture or clip of one part. `files` are the local ones that it read."""

    def __init__(self, schema: Schema, spans: Sequence[Span], sources: Sources, packs: PackWriter) -> None:
        self._schema, self._spans, self._sources, self._packs = schema, spans, sources, packs
        self._by_key: dict[str, Medium] = {}
        self._by_location: dict[str, Medium] = {}
        self.files: MediaFiles = {}

    def apply(self, records: Records, counters: Counters) -> Records:
        if not self._schema.features.processor:
            return records
        values, numbers = [], []
        for record, number in zip(records.values, records.numbers, strict=True):
            source = self._spans[span_and_number(number)[0]].source if self._spans else None
            folder = folder_of(source.location, LEVELS if source.format == FORMAT else 1) if source else None
            try:
                load = partial(self._load, folder)
                values.append(self._schema.with_media(record, load) if isinstance(record, dict) else record)
                numbers.append(number)
            except (ValueError, RecursionError) as error:
                counters.reject(number, str(error) if isinstance(error, ValueError) else "it is nested too deeply")
        return replace(records, values=values, numbers=numbers)

    def _load(self, folder: str | None, cell: Any) -> Medium:
        found = None
        try:
            if isinstance(found := content_or_place(cell), bytes):
                return self._keep(found)
            if (location := self._sources.locate(found, folder)) not in self._by_location:
                self._by_location[location] = self._keep(self._read(location))
            return self._by_location[location]
        except ValueError as error:
            raise ValueError(f"{brief(found, 200) if isinstance(found, str) else _named(cell)} {error}") from None

    def _read(self, location: str) -> bytes:
        if is_url(location):
            return self._sources.read(location)
        self.files[location] = stamp, _ = _stamp(location), ""  # A bad file may be mended later.
        content = self._sources.read(location)
        self.files[location] = stamp, key_of(content)
        return content

    def _keep(self, content: bytes) -> Medium:
        if (key := key_of(content)) not in self._by_key:
            self._by_key[key] = Medium(key, self._schema.measure(content))
            self._packs.add(key, content)
        return self._by_key[key]


def _named(cell: Any) -> str:
    path = cell.get("path") if isinstance(cell, Mapping) else None
    return brief(path, 200) if path else f"the picture or clip {brief(cell, 40)}"


def _stamp(path: str) -> str:
    """A file's size and times, or an empty text if it is not there."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than this)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def have_changed(files: MediaFiles) -> bool:
    """Whether a file now holds other bytes. One that is gone does not count, since the store needs it no longer."""

    def has_changed(path: str, stamp: str, key: str) -> bool:
        if _stamp(path) in ("", stamp):
            return False
        return not (key and os.access(path, os.R_OK) and Path(path).is_file()) or key_of(Path(path).read_bytes()) != key

    return any(has_changed(path, *then) for path, then in files.items())


def gather_packs(
    build: Build, features: Features, shards: Sequence[ShardEntry], offered: Sequence[tuple[Build, PackEntry]]
) -> list[PackEntry]:
    """Fill `build` with packs that hold all that the shards name, once, and nothing else.

    Tasks know nothing of each other, and load media for records that then turn out bad. So some of the `offered`
    packs are written again, without what is not needed of them.
    """
    suffix, _ = series_of(features)["value", MEDIA].columns[LINES]
    lacking: set[str] = set()
    for shard in shards:
        lacking.update(*msgspec.json.Decoder().decode_lines(build.directory.read(f"{shard.name}.{suffix}") or b""))
    kept = []
    with build.directory.staging() as folder, PackWriter(folder) as writer:
        for source, pack in offered:
            index = np.frombuffer(_read(source, pack, PACK_INDEX), INDEX_ENTRY).tolist()
            needed = {key.decode(): (start, stop) for key, start, stop in index if key.decode() in lacking}
            lacking -= needed.keys()
            if len(needed) == len(index):
                build.link(source, files_of(pack) if source.name != build.name else ())
                kept.append(pack)
            elif needed:
                content = _read(source, pack, PACK_BYTES)
                for key, (start, stop) in needed.items():
                    writer.add(key, content[start:stop])
        rewritten = writer.finish()
    if lacking:
        raise StoreError(f"{build.directory} lacks media that its documents name. Prepare it again with overwrite.")
    return kept + rewritten


def _read(build: Build, pack: PackEntry, suffix: str) -> bytes:
    content = build.verified(name := f"{pack.name}.{suffix}", pack.files[suffix])
    if content is None:
        raise StoreError(f"{build.directory}/{name} is missing or damaged. Prepare the store again with overwrite.")
    return content
