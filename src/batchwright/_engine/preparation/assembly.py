"""From the receipts of all parts to the manifest."""

from collections import Counter
from itertools import islice
from typing import Any

from msgspec.structs import replace

from batchwright._engine.core.contents import Contents
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import InputError
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.summary import Summary
from batchwright._engine.io.files import write_atomically
from batchwright._engine.io.store_names import FileEntry
from batchwright._engine.preparation.inputs import Part
from batchwright._engine.preparation.task import Receipt, Task
from batchwright._engine.store.manifest import TOKENIZER_FILE, Manifest, ShardEntry, fingerprint_of
from batchwright._engine.store.shards import FileShard

_LISTED_SKIPS = 20


def assemble(task: Task, done: list[tuple[Part, Receipt]], contents: Contents, job: dict[str, Any]) -> Manifest:
    """`done` is in the order of the input."""
    shards, spec = _with_bases(done), task.tokenizer
    summary = _summarise(task, shards, [receipt for _, receipt in done])
    if not summary.documents:
        reasons = ", ".join(f"{notice}: {count:,}" for notice, count in summary.counts.items() if count)
        example = "".join(f" The first, at {bad.file}:{bad.record}: {bad.reason}." for bad in summary.skipped[:1])
        raise InputError(f"The input is empty: no record gave a document ({reasons}).{example} Check the columns.")
    files, tokenizer = {}, None
    if spec is not None:
        control_ids = {text: number for number, text in spec.control_tokens.items()}
        named_ids = spec.eos_id, spec.bos_id, control_ids.get(spec.named_tokens.get("mask_token", ""))
        tokenizer = TokenizerEntry(spec.name, spec.vocabulary_size, spec.vocabulary_hash, *named_ids)
        if spec.pipeline is not None:
            path = task.folder / TOKENIZER_FILE
            write_atomically(path, spec.pipeline.encode())
            files[TOKENIZER_FILE] = FileEntry(path.stat().st_size, checksum_file(path))
    return Manifest(
        fingerprint=fingerprint_of(shards, contents),
        folder=task.folder.name,
        contents=contents,
        pad_id=spec.pad_id if spec else 0,
        tokenizer=tokenizer,
        files=files,
        shards=shards,
        stats=summary.as_stats(),
        job=job,
    )


def _summarise(task: Task, shards: list[ShardEntry], receipts: list[Receipt]) -> Summary:
    counts: Counter[Notice] = Counter()
    for receipt in receipts:
        counts.update(receipt.counts)
    supervised_tokens = sum(receipt.supervised_tokens for receipt in receipts)
    skipped = (record for shard in shards for record in FileShard(task.folder, shard).skipped())
    return Summary(
        documents=sum(shard.documents for shard in shards),
        tokens=sum(receipt.tokens for receipt in receipts),
        supervised_tokens=supervised_tokens if task.schema.contents.has_loss_mask else None,
        counts={Notice.SKIPPED_RECORDS: 0, Notice.EMPTY_RECORDS: 0} | dict(sorted(counts.items())),
        schema=task.schema.name,
        columns=task.schema.columns.roles,
        engine=" and ".join(sorted({receipt.engine for receipt in receipts if receipt.engine})) or None,
        skipped=list(islice(skipped, _LISTED_SKIPS)),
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
