"""From the receipts of all parts to the manifest."""

from collections import Counter
from dataclasses import asdict
from itertools import islice
from typing import Any

from msgspec.structs import replace

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.io.files import write_atomically
from batchwright._engine.preparation.inputs import Part
from batchwright._engine.preparation.task import Receipt, Task
from batchwright._engine.store.manifest import (
    TOKENIZER_FILE,
    FileEntry,
    Manifest,
    ShardEntry,
    TokenizerEntry,
    fingerprint_of,
    prefixes_of,
)
from batchwright._engine.store.shards import FileShard

_LISTED_SKIPS = 20


def assemble(task: Task, done: list[tuple[Part, Receipt]], job: dict[str, Any]) -> Manifest:
    """`done` is in the order of the input."""
    shards, spec, stored = _with_bases(done), task.tokenizer, task.schema.stored
    counts: Counter[str] = Counter()
    for _, receipt in done:
        counts.update(receipt.counts)
    skipped = (record for shard in shards for record in FileShard(task.folder, shard, {}).skipped())
    stats: dict[str, Any] = {
        "documents": sum(shard.documents for shard in shards),
        "tokens": 0,
        **({"supervised_tokens": 0} if f"{prefixes_of(stored)[0]}loss_mask" in stored else {}),
        "skipped_records": 0,
        "empty_records": 0,
        **dict(sorted(counts.items())),
        "schema": task.schema.name,
        "columns": task.schema.columns,
        "engine": " and ".join(sorted({receipt.engine for _, receipt in done if receipt.engine})) or None,
        "skipped": [asdict(record) for record in islice(skipped, _LISTED_SKIPS)],
    }
    if not stats["documents"]:
        reasons = ", ".join(f"{name}: {count:,}" for name, count in counts.items())
        example = " The first, at {file}:{record}: {reason}.".format(**stats["skipped"][0]) if stats["skipped"] else ""
        raise InputError(f"The input is empty: no record gave a document ({reasons}).{example} Check the columns.")
    files, tokenizer = {}, None
    if spec is not None:
        tokenizer = TokenizerEntry(spec.name, spec.vocabulary_size, spec.vocabulary_hash, spec.eos_id, spec.bos_id)
        if spec.pipeline is not None:
            path = task.folder / TOKENIZER_FILE
            write_atomically(path, spec.pipeline.encode())
            files[TOKENIZER_FILE] = FileEntry(path.stat().st_size, checksum_file(path))
    return Manifest(
        fingerprint=fingerprint_of(shards, stored),
        folder=task.folder.name,
        columns=stored,
        pad_id=spec.pad_id if spec else 0,
        tokenizer=tokenizer,
        files=files,
        shards=shards,
        stats=stats,
        job=job,
    )


def _with_bases(done: list[tuple[Part, Receipt]]) -> list[ShardEntry]:
    """A span numbers its records from 1. Only now is it known how many lie before it in its file."""
    passed: Counter[str] = Counter()
    shards = []
    for part, receipt in done:
        shard = receipt.shard
        if part.spans:
            runs = []
            for run, reached in zip(shard.runs, receipt.reached, strict=True):
                runs.append(replace(run, base=passed[run.file]))
                passed[run.file] += reached
            shard = replace(shard, runs=runs)
        shards.append(shard)
    return shards
