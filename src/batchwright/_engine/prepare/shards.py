"""Getting a shard for every part of the input, and from them the manifest."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from itertools import islice

import msgspec
from msgspec.structs import replace

from batchwright._engine.core.counters import Count, Counters, SkippedRecord, Summary
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import BatchwrightError, InputError, brief, counted, warn
from batchwright._engine.core.features import Features
from batchwright._engine.core.jobs import is_watched
from batchwright._engine.core.kernels import warn_if_not_compiled
from batchwright._engine.io.layouts import FileEntry
from batchwright._engine.prepare.fields import FieldTypes
from batchwright._engine.prepare.inputs import FileInputs, FileStates, Part
from batchwright._engine.prepare.job import Job
from batchwright._engine.prepare.media import MEDIA_FILES, gather_packs
from batchwright._engine.prepare.output import REFERENCE_ONLY, Build, Output, ShardResult, files_of
from batchwright._engine.prepare.pool import Advance, Executor
from batchwright._engine.prepare.reuse import (
    PARTS_FILE,
    STATES_FILE,
    Existing,
    Reusable,
    encode_parts,
    with_times_added,
)
from batchwright._engine.prepare.shard_task import Recipe, Task
from batchwright._engine.store.manifest import SKIPPED, TOKENIZER_FILE, Manifest, ShardEntry, fingerprint_of
from batchwright._engine.tokenizer.reference import BackendMismatchError, Verifier
from batchwright._engine.tokenizer.spec import TokenizerSpec

_LISTED_SKIPS = 20


def write_shards(job: Job, build: Build, started: datetime, reusable: Reusable, run: Executor) -> "Shards":
    """Fill `build` with a shard for every part. If a fast backend proves wrong, start again with the reference."""
    if unseen := job.recipe.metadata.unseen:
        job.say(f"The first records have no {brief(list(unseen))}. The job fails unless later ones do.")
    reference_only = job.engine == "tokenizers" or build.directory.read(REFERENCE_ONLY) is not None
    if job.recipe.tokenizer and job.recipe.tokenizer.pipeline and not reference_only:
        warn_if_not_compiled()
    try:
        return Shards(job, Task(build, job.recipe, started, reference_only), reusable).write(run)
    except BackendMismatchError as mismatch:
        build.directory.write(REFERENCE_ONLY, b"")
        if not job.inputs.can_repeat:
            raise BatchwrightError(
                f"{mismatch}, and a generator cannot be read twice. Run again with engine='tokenizers'."
            ) from None
        warn(f"{mismatch}. The job is redone with tokenizers, the slower reference.")
        return Shards(job, Task(build, job.recipe, started, reference_only=True), reusable).write(run)


class Shards:
    """Collects each part's result: from an earlier run, from the store that is updated, or from a task."""

    def __init__(self, job: Job, task: Task, reusable: Reusable) -> None:
        self._job, self.task, self.reusable = job, task, reusable
        self.done: list[tuple[Part, ShardResult]] = []
        self.reused: list[ShardResult] = []
        self.types = FieldTypes(job.recipe.features)
        self._verify, self._resumed, self._began = Verifier(job.recipe.tokenizer), 0, time.monotonic()

    def write(self, run: Executor) -> "Shards":
        with _progress(self._job) as advance, closing(run(self.task, self._unfinished(advance), advance)) as results:
            for part, result in results:
                self._accept(part, result, advance)
        self.done.sort(key=lambda done: done[0].number)
        if self.reusable.build:
            names = [name for result in self.reused for name in files_of(result.shard)]
            self.task.build.link(self.reusable.build, names)
        return self

    def describe(self) -> str:
        words = f"{'updated' if self.reused else 'made'} in {time.monotonic() - self._began:.1f} s"
        if self.reused:
            words += f", keeping {len(self.reused):,} of {counted(len(self.done), 'part')}"
        return words + (f", with {self._resumed:,} parts from an earlier run" if self._resumed else "")

    def _unfinished(self, advance: Advance) -> Iterator[Part]:
        """Yield the parts that need a task, and accept the results that there are of the others."""
        saved = self.task.build.results() if self._job.is_repeatable else {}
        for part in self._job.inputs.parts(self._job.recipe.wanted(), self.reusable.grouping):
            if (result := saved.pop(part.name, None)) and self.task.would_give(result):
                self._resumed += 1
                self._accept(part, result, advance)
            elif (result := self.reusable.results.get(part.key)) and self.task.would_give(result):
                self.reused.append(result)
                self._accept(part, result, advance)
            else:
                yield part

    def _accept(self, part: Part, result: ShardResult, advance: Advance) -> None:
        self._verify(result.samples, result.engine)
        part = part.emptied()
        self.types.add(result.fields, part.number, partial(part.place, options=self._job.inputs.options))
        self.done.append((part, replace(result, samples=[])))
        advance(part, part.size)


@contextmanager
def _progress(job: Job) -> Iterator[Advance]:
    """Show a bar, and yield a function that is told how many bytes of a part are done."""
    if job.quiet or not is_watched():
        yield lambda part, done: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    display = progress.Progress(
        "Preparing", *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    )
    bar, shown = display.add_task("", total=job.inputs.total_bytes), Counter[int]()

    def advance(part: Part, done: int) -> None:
        display.advance(bar, done - shown[part.number])
        shown[part.number] = done

    with display:
        yield advance


def make_manifest(job: Job, output: Output, written: Shards, existing: Existing) -> Manifest:
    """Check the input as a whole, and add the files that belong to no shard."""
    recipe, build, results = job.recipe, written.task.build, [result for _, result in written.done]
    updated = existing.manifest if job.update else None
    # The classes of a store that is updated keep their numbers.
    classes = [name for value in updated.features.values for name in value.names or ()] if updated else []
    features = written.types.features([*classes, *recipe.schema.labels.declared] if recipe.schema.labels else [])
    shards = _with_bases(written.done)
    summary = _summarise(recipe, build, shards, results)
    _check_whole_input(recipe, summary, features, written.types)
    if updated:
        shards = with_times_added(shards, build, updated, output.build(updated.folder))
    files, packs = _add_files(job, written, existing.unchanged), []
    if features.processor:
        offered = [(output.build(updated.folder), pack) for pack in updated.packs] if updated and written.reused else []
        offered += [(build, pack) for result in results for pack in result.packs]
        packs = gather_packs(build, features, shards, offered)
        named = {path: state for result in results for path, state in result.media_files.items()}
        files[MEDIA_FILES] = build.add(MEDIA_FILES, msgspec.json.encode(named))
    return Manifest(
        fingerprint=fingerprint_of(shards, features),
        folder=build.name,
        features=features,
        pad_id=recipe.tokenizer.pad_id if recipe.tokenizer else 0,
        tokenizer=_tokenizer_entry(recipe.tokenizer) if recipe.tokenizer else None,
        files=files,
        shards=shards,
        packs=packs,
        stats=summary.as_stats(),
        job=job.describe(),
    )


def _with_bases(done: list[tuple[Part, ShardResult]]) -> list[ShardEntry]:
    """A span numbers its records from 1. Only now is it known how many lie before it in its file."""
    passed: Counter[str] = Counter()
    shards = []
    for part, result in done:
        shard = result.shard
        if part.spans:
            runs = []
            for run, reached in zip(shard.runs, result.reached, strict=True):
                runs.append(replace(run, base=passed[run.file]))
                passed[run.file] += reached
            shard = replace(shard, runs=runs)
        shards.append(shard)
    return shards


def _summarise(recipe: Recipe, build: Build, shards: list[ShardEntry], results: list[ShardResult]) -> Summary:
    schema, counters = recipe.schema, Counters()
    for result in results:
        counters.add(result.counts, result.ignored)
    supervised_tokens = sum(result.supervised_tokens for result in results)
    always = [Count.SKIPPED_RECORDS, Count.EMPTY_RECORDS]
    always += [Count.FILTERED_RECORDS] if recipe.transform else []
    skipped = (record for shard in shards for record in _skipped(build, shard))
    return Summary(
        documents=sum(shard.documents for shard in shards),
        tokens=sum(result.tokens for result in results),
        supervised_tokens=supervised_tokens if schema.features.has_loss_mask else None,
        counts=dict.fromkeys(always, 0) | dict(sorted(counters.counts.items())),
        schema=schema.name,
        columns=schema.columns.roles,
        engine=" and ".join(sorted({result.engine for result in results if result.engine})) or None,
        skipped=list(islice(skipped, _LISTED_SKIPS)),
        ignored=sorted(counters.ignored, key=lambda entry: (entry.place, entry.name, str(entry.notice))),
    )


def _skipped(build: Build, shard: ShardEntry) -> Iterator[SkippedRecord]:
    content = build.directory.read(f"{shard.name}.{SKIPPED}") if SKIPPED in shard.files else None
    for line in (content or b"").split(b"\n", _LISTED_SKIPS)[:-1]:
        number, record, reason = msgspec.json.decode(line, type=tuple[int, int, str])
        yield SkippedRecord(shard.runs[number].file, shard.runs[number].base + record, reason)


def _check_whole_input(recipe: Recipe, summary: Summary, features: Features, types: FieldTypes) -> None:
    if not summary.documents:
        reasons = ", ".join(f"{name}: {count:,}" for name, count in summary.counts.items() if count)
        example = "".join(f" The first, at {bad.file}:{bad.record}: {bad.reason}." for bad in summary.skipped[:1])
        raise InputError(f"The input is empty: no record gave a document ({reasons}).{example} Check the columns.")
    recipe.schema.check_counts(summary.counts, summary.documents)
    recipe.metadata.check_found(features)
    if labels := recipe.schema.labels:
        labels.check(features.values[0], types.label_numbers, summary.counts)


def _add_files(job: Job, written: Shards, unchanged: FileStates) -> dict[str, FileEntry]:
    """Write the tokenizer, and what a later job needs to compare the input files and to update the store."""
    inputs, spec, contents = job.inputs, job.recipe.tokenizer, {}
    if spec and spec.pipeline is not None:
        contents[TOKENIZER_FILE] = spec.pipeline
    if isinstance(inputs, FileInputs):
        contents[PARTS_FILE] = encode_parts(written.done, written.task.started, inputs.cuts(written.reusable.grouping))
        # A cluster's input is too large for one machine to read.
        states = inputs.states if job.executor == "ray" else inputs.with_checksums(inputs.sources, unchanged)
        contents[STATES_FILE] = msgspec.json.encode(states)
    return {name: written.task.build.add(name, content) for name, content in contents.items()}


def _tokenizer_entry(spec: TokenizerSpec) -> TokenizerEntry:
    control_ids = {text: number for number, text in spec.control_tokens.items()}
    mask_id = control_ids.get(spec.named_tokens.get("mask_token", ""))
    return TokenizerEntry(spec.name, spec.vocabulary_size, spec.vocabulary_hash, spec.eos_id, spec.bos_id, mask_id)
