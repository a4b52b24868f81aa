"""All that reads what earlier releases wrote in another way than this one does."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import warn
from batchwright._engine.core.features import ANSWERS, IDS, MAIN, Features, Track
from batchwright._engine.io.arrays import BlockSummer
from batchwright._engine.io.layouts import FileEntry
from batchwright._engine.store.directory import Directory, LocalDirectory, checked_blocks
from batchwright._engine.store.manifest import HASHES, SUMS, Manifest, stored_dtype

if TYPE_CHECKING:
    from batchwright._engine.io.ranges import RangeClient

# Release 0.2 counted its guesses, and all that it left out. None of these casts doubt on plain text.
_HARMLESS_COUNTS = {
    *("documents", "tokens", "skipped_records", "empty_records", "empty_files", "filtered_records", "blank_lines"),
    *("blank_stretches", "cr_files", "lenient_json_records", "null_fields", "fallback_batches", "unused_labels"),
    *("surrogate_documents", "unspelled_texts"),
}
# These do only where they are a large share of the second count.
_HARMLESS_IF_RARE = {"control_token_documents": "documents", "unknown_tokens": "tokens"}
_TABLES = ("csv", "tsv", "excel")


def from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest of format 1, which listed all columns by key. Without `input_ids`, it held preferences."""
    columns = msgspec.convert(tree.get("columns"), dict[str, str])
    if IDS in columns:
        tracks = [Track(MAIN, columns)]
    else:
        tracks = [Track(answer, {}) for answer in ANSWERS]
        for key, kind in columns.items():
            answer, _, column = key.partition("_")
            tracks[ANSWERS.index(answer)].columns[column] = kind
    return tree | {"version": 2, "contents": msgspec.to_builtins(Features(tuple(tracks)))}


def pin_files_without_sums(client: "RangeClient", manifest: Manifest, known: Mapping[str, str | None]) -> None:
    """Pin the versions of a streamed store's files that have no block checksums. `known` are those from a pickle."""
    sizes = {
        f"{manifest.folder}/{shard.name}.{suffix}": shard.files[suffix].size
        for shard in manifest.shards
        if SUMS not in shard.files
        for suffix in shard.summed_suffixes
    }
    client.versions |= known
    if known or not sizes:
        return
    client.pin(sizes)
    if None in client.versions.values():
        guard = "Its server tells no versions of files, so only a change of their sizes is noticed"
    else:
        guard = "Its files' versions are pinned, so a change is an error, but earlier damage is not noticed"
    warn(
        f"The store at {client} has no block checksums, so streaming cannot verify its bytes. {guard}. "
        "To add them in place, call batchwright.copy(store, url)."
    )


def completed(documents: Documents, manifest: Manifest, source: Directory, staging: Path) -> Manifest:
    """Write the hashes and block checksums that format 1 lacks below `staging`, from files that are sound."""
    (staging / manifest.folder).mkdir()
    shards, first = [], 0
    for shard in manifest.shards:
        stem = f"{manifest.folder}/{shard.name}"
        hashes, sums = staging / f"{stem}.{HASHES}", staging / f"{stem}.{SUMS}"
        with hashes.open("wb") as file:
            for chunk in documents.chunk_ranges(range(first, first + shard.documents)):
                file.write(documents.hashes(chunk).astype(stored_dtype("uint64")).tobytes())
        shard = replace(shard, files=shard.files | {HASHES: FileEntry.of_file(hashes)})
        with sums.open("wb") as file:
            for suffix in shard.summed_suffixes:
                place, summer = LocalDirectory(staging) if suffix == HASHES else source, BlockSummer()
                for block in checked_blocks(place, f"{stem}.{suffix}", shard.files[suffix]):
                    summer.update(block)
                file.write(summer.finish())
        shards.append(replace(shard, files=shard.files | {SUMS: FileEntry.of_file(sums)}))
        first += shard.documents
    return replace(manifest, shards=shards)


def first_revision(job: dict[str, Any], stats: dict[str, Any], features: Features, formats: set[str]) -> int:
    """The revision of a store that records none: 1 where no fix of release 0.3 can concern it, and else 0.

    That is plain text of release 0.2, which it read without a doubt. `formats` are those of the inputs, with "http"
    for any from a web server.
    """
    is_plain_text = job.get("fixes") == 7 and stats.get("schema") == "text" and list(features.column_types) == [IDS]
    # Joined tables, cut downloads and rounded numbers left no trace.
    may_hide_a_fault = formats & {*_TABLES, "http"} or any(field.kind == "float" for field in features.metadata)
    doubts = [
        name
        for name, count in stats.items()
        if isinstance(count, int) and count and name not in _HARMLESS_COUNTS
        if name not in _HARMLESS_IF_RARE or 10 * count > stats[_HARMLESS_IF_RARE[name]]
    ]
    return int(is_plain_text and not may_hide_a_fault and not doubts)
