"""Stores of any size whose token files are holes. They open and load as zeros, but do not verify.

They are written from the description of format 1, so that any release opens them.
"""

import hashlib
import json

import numpy as np

BUILD = "build-" + "0" * 16
_PRIME, _BASE = 2**127 - 1, 0x5851F42D4C957F2D14057B7EF767814F


def _hash_json(tree):
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_sparse_store(path, shard_lengths, dtype="uint16"):
    """`shard_lengths` yields the documents' lengths, shard by shard."""
    folder, shards, tokens, digest = path / BUILD, [], 0, 0
    folder.mkdir(parents=True)
    for number, lengths in enumerate(shard_lengths):
        offsets, count = np.concatenate([[0], np.cumsum(lengths)]), len(lengths)
        offsets.tofile(folder / f"s{number}.offsets")
        holes = {"input_ids.bin": int(offsets[-1]) * np.dtype(dtype).itemsize, "records": 8 * count}
        for suffix, size in holes.items():
            with (folder / f"s{number}.{suffix}").open("wb") as file:
                file.truncate(size)
        files = {
            suffix: {"size": size, "checksum": ""} for suffix, size in (holes | {"offsets": offsets.nbytes}).items()
        }
        own, runs = hashlib.sha256(offsets.data).hexdigest()[:32], [{"file": "<sparse>", "documents": count}]
        shards.append({"name": f"s{number}", "documents": count, "digest": own, "runs": runs, "files": files})
        tokens, digest = tokens + int(offsets[-1]), (digest * pow(_BASE, count, _PRIME) + int(own, 16)) % _PRIME
    documents = sum(shard["documents"] for shard in shards)
    manifest = {
        "format": "batchwright-store",
        "version": 1,
        "fingerprint": _hash_json({"columns": ["input_ids"], "documents": documents, "digest": f"{digest:032x}"}),
        "folder": BUILD,
        "columns": {"input_ids": dtype},
        "pad_id": 0,
        "tokenizer": None,
        "shards": shards,
        "stats": {"documents": documents, "tokens": tokens},
    }
    (path / "manifest.json").write_text(json.dumps(manifest | {"checksum": _hash_json(manifest)}))
    return path
