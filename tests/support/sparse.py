"""Stores of any size whose token files are holes. They open and load as zeros, but do not verify."""

import numpy as np

from batchwright._engine.core.hashing import hash_chunks
from batchwright._engine.core.ragged import offsets_of
from batchwright._engine.store.manifest import FileEntry, Manifest, Run, ShardEntry, fingerprint_of

BUILD = "build-" + "0" * 16


def write_sparse_store(path, shard_lengths, dtype="uint16"):
    """`shard_lengths` yields the documents' lengths, shard by shard."""
    folder, shards, tokens = path / BUILD, [], 0
    folder.mkdir(parents=True)
    for number, lengths in enumerate(shard_lengths):
        offsets = offsets_of(lengths)
        offsets.tofile(folder / f"s{number}.offsets")
        holes = {"input_ids.bin": int(offsets[-1]) * np.dtype(dtype).itemsize, "records": 8 * len(lengths)}
        for suffix, size in holes.items():
            with (folder / f"s{number}.{suffix}").open("wb") as file:
                file.truncate(size)
        files = {suffix: FileEntry(size, "") for suffix, size in (holes | {"offsets": offsets.nbytes}).items()}
        digest = hash_chunks([offsets.data])[:32]
        shards.append(ShardEntry(f"s{number}", len(lengths), digest, [Run("<sparse>", len(lengths))], files))
        tokens += int(offsets[-1])
    columns = {"input_ids": dtype}
    manifest = Manifest(
        fingerprint=fingerprint_of(shards, columns),
        folder=BUILD,
        columns=columns,
        pad_id=0,
        tokenizer=None,
        shards=shards,
        stats={"documents": sum(shard.documents for shard in shards), "tokens": tokens},
    )
    (path / "manifest.json").write_bytes(manifest.encode())
    return path
