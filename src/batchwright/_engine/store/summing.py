"""The sums of a shard's blocks. Stores of format 1 have none, and `copy` adds them."""

from pathlib import Path

from msgspec.structs import replace

from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.io.block_sums import BlockSummer
from batchwright._engine.io.store_names import FileEntry
from batchwright._engine.store.manifest import Manifest, ShardEntry
from batchwright._engine.store.places import Folder, Url, checked_blocks
from batchwright._engine.store.suffixes import SKIPPED, SUMS


def summed_suffixes(shard: ShardEntry) -> list[str]:
    """The files whose sums the shard's `sums` file holds, in its order."""
    return sorted(shard.files.keys() - {SKIPPED, SUMS})


def with_sums(manifest: Manifest, source: Folder | Url, staging: Path) -> Manifest:
    """The sums that are missing are written below `staging`, from files that match their checksums."""

    def summed(shard: ShardEntry) -> ShardEntry:
        stem = f"{manifest.folder}/{shard.name}"
        path = staging / f"{stem}.{SUMS}"
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            for suffix in summed_suffixes(shard):
                summer = BlockSummer()
                for block in checked_blocks(source, f"{stem}.{suffix}", shard.files[suffix]):
                    summer.update(block)
                file.write(summer.finish())
        return replace(shard, files=shard.files | {SUMS: FileEntry(path.stat().st_size, checksum_file(path))})

    return replace(manifest, shards=[shard if SUMS in shard.files else summed(shard) for shard in manifest.shards])


def lacks_sums(manifest: Manifest) -> bool:
    return any(SUMS not in shard.files for shard in manifest.shards)


def without_sums(manifest: Manifest) -> Manifest:
    def bare(shard: ShardEntry) -> ShardEntry:
        return replace(shard, files={suffix: entry for suffix, entry in shard.files.items() if suffix != SUMS})

    return replace(manifest, shards=[bare(shard) for shard in manifest.shards])
