"""Getting a shard for every part of the input, and from them the manifest."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import islice

import msgspec
from msgspec.structs import replace

from batchwright._engine.core.counters import Count, Counters, SkippedRecord, Summary
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import BatchwrightError, InputError, brief, counted, warn
from batchwright._engine.core.kernels import warn_if_not_compiled
from batchwright._engine.prepare.build import STATES_FILE, Build, Job, ShardResult, files_of, with_checksums
from batchwright._engine.prepare.config import Config
from batchwright._engine.prepare.fields import FieldTypes
from batchwright._engine.prepare.inputs import FileInputs, Grouping, Part
from batchwright._engine.prepare.media import MEDIA_FILES, gather_packs
from batchwright._engine.prepare.pool import Advance, Results
from batchwright._engine.prepare.reporting import Reporter
from batchwright._engine.prepare.reuse import PARTS_FILE, Comparison, Reusable, encode_parts, with_times_added
from batchwright._engine.prepare.shard_task import Recipe, Task
from batchwright._engine.store.manifest import SKIPPED, TOKENIZER_FILE, Manifest, ShardEntry, fingerprint_of
from batchwright._engine.tokenizer.verify import BackendMismatchError, Verifier

Executor = Callable[[Task, Iterator[Part], Advance], Results]

_LISTED_SKIPS = 20


@dataclass
class Shards:
    """A job's parts and their results, by key. `resumed` and `reused` count those that needed no work."""

    started: datetime
    grouping: Grouping
    types: FieldTypes
    parts: dict[str, tuple[int, Part]] = field(default_factory=dict)  # With their positions in the input.
    results: dict[str, ShardResult] = field(default_factory=dict)
    resumed: int = 0
    reused: int = 0

    def in_order(self) -> list[tuple[Part, ShardResult]]:
        return [(part, self.results[key]) for key, (_, part) in self.parts.items()]

    def describe(self, seconds: float) -> str:
        words = f"{'updated' if self.reused else 'made'} in {seconds:.1f} s"
        if self.reused:
            words += f", keeping {self.reused:,} of {counted(len(self.parts), 'part')}"
        return words + (f", with {self.resumed:,} parts from an earlier run" if self.resumed else "")


def write_shards(
    config: Config, build: Build, job: Job, reusable: Reusable | None, run: Executor, reporter: Reporter
) -> Shards:
    """Fill `build` with a shard for every part: from an earlier run, from the store that is updated, or by `run`."""
    if unseen := config.recipe.metadata.unseen:
        reporter.say(f"The first records have no {brief(list(unseen))}. The job fails unless later ones do.")

    def attempt() -> Shards:
        task = Task(build, config.recipe, job.started, config.reference_only or build.is_reference_only())
        with reporter.progress(config.inputs.total_bytes) as advance:
            return _run_parts(config, task, _finished_earlier(config, build, job), reusable, run, advance)

    try:
        return attempt()
    except BackendMismatchError as mismatch:
        build.distrust_fast_backend()
        if not config.inputs.can_repeat:
            raise BatchwrightError(
                f"{mismatch}, and a generator cannot be read twice. Run again with engine='tokenizers'."
            ) from None
        warn(f"{mismatch}. The job is redone with tokenizers, the slower reference.")
        return attempt()


def _finished_earlier(config: Config, build: Build, job: Job) -> dict[str, ShardResult]:
    """The results of earlier runs, but for files that were rewritten with the same stamp: no part's key shows that."""
    rewritten = {
        path
        for path, now in config.states.items()
        if (then := job.states.get(path)) and then.stamp == now.stamp and not now.is_untouched(then)
    }
    results = build.results() if config.is_repeatable else {}
    return {key: done for key, done in results.items() if rewritten.isdisjoint(run.file for run in done.shard.runs)}


def _run_parts(
    config: Config,
    task: Task,
    earlier: dict[str, ShardResult],
    reusable: Reusable | None,
    run: Executor,
    advance: Advance,
) -> Shards:
    shards = Shards(task.started, reusable.grouping if reusable else Grouping(), FieldTypes(task.recipe.features))
    verify = Verifier(config.tokenizer)
    reused_files: list[str] = []
    if config.tokenizer and config.tokenizer.pipeline and not task.reference_only:
        warn_if_not_compiled()

    def unfinished_parts() -> Iterator[Part]:
        for part in config.inputs.parts(task.recipe.wanted(), shards.grouping):
            shards.parts[part.key] = len(shards.parts), part.emptied()
            if (result := earlier.pop(part.key, None)) and task.would_give(result):
                shards.resumed += 1
                accept(part, result)
            elif reusable and (result := reusable.results.get(part.key)) and task.would_give(result):
                shards.reused += 1
                reused_files.extend(files_of(result.shard))
                accept(part, result)
            else:
                yield part

    def accept(part: Part, result: ShardResult) -> None:
        verify(result.samples, result.engine)
        position, emptied = shards.parts[part.key]
        shards.types.add(result.fields, position, partial(emptied.place, options=task.recipe.read_options))
        shards.results[part.key] = replace(result, samples=[])
        advance(part, part.size)

    with closing(run(task, unfinished_parts(), advance)) as results:
        for part, result in results:
            accept(part, result)
    if reusable:
        task.build.link(reusable.build, reused_files)
    return shards


def make_manifest(config: Config, build: Build, written: Shards, existing: Comparison | None) -> Manifest:
    """Check the input as a whole, and add the files that belong to no shard."""
    recipe, inputs, done = config.recipe, config.inputs, written.in_order()
    labels = recipe.schema.labels
    # The classes of a store that is updated keep their numbers.
    earlier = existing.manifest.features.values if existing and config.update else ()
    known = [name for value in earlier for name in value.names or ()]
    features = written.types.features([*known, *labels.declared] if labels else [])
    shards, spec = _with_bases(done), recipe.tokenizer
    if existing and config.update:
        shards = with_times_added(shards, build, existing)
    summary = _summarise(recipe, build, shards, [result for _, result in done])
    if not summary.documents:
        reasons = ", ".join(f"{name}: {count:,}" for name, count in summary.counts.items() if count)
        example = "".join(f" The first, at {bad.file}:{bad.record}: {bad.reason}." for bad in summary.skipped[:1])
        raise InputError(f"The input is empty: no record gave a document ({reasons}).{example} Check the columns.")
    recipe.schema.check_counts(summary.counts, summary.documents)
    recipe.metadata.check_found(features)
    if labels:
        labels.check(features.values[0], written.types.label_numbers, summary.counts)
    files, tokenizer = {}, None
    if isinstance(inputs, FileInputs):
        parts = encode_parts(done, written.started, inputs.cuts(written.grouping))
        files[PARTS_FILE] = build.add(PARTS_FILE, parts)
    if spec is not None:
        control_ids = {text: number for number, text in spec.control_tokens.items()}
        named_ids = spec.eos_id, spec.bos_id, control_ids.get(spec.named_tokens.get("mask_token", ""))
        tokenizer = TokenizerEntry(spec.name, spec.vocabulary_size, spec.vocabulary_hash, *named_ids)
        if spec.pipeline is not None:
            files[TOKENIZER_FILE] = build.add(TOKENIZER_FILE, spec.pipeline)
    if inputs.sources:
        known_states = existing.unchanged if existing else {}
        states = with_checksums(inputs.sources, config.states, known_states) if config.sums_inputs else config.states
        files[STATES_FILE] = build.add(STATES_FILE, msgspec.json.encode(states))
    packs = []
    if features.processor:
        offered = [(build, pack) for _, result in done for pack in result.packs]
        if existing and written.reused:
            old = Build(existing.manifest.folder, existing.root / existing.manifest.folder)
            offered[:0] = [(old, pack) for pack in existing.manifest.packs]
        packs = gather_packs(build, features, shards, offered)
        named = {path: state for _, result in done for path, state in result.media_files.items()}
        files[MEDIA_FILES] = build.add(MEDIA_FILES, msgspec.json.encode(named))
    return Manifest(
        fingerprint=fingerprint_of(shards, features),
        folder=build.name,
        features=features,
        pad_id=spec.pad_id if spec else 0,
        tokenizer=tokenizer,
        files=files,
        shards=shards,
        packs=packs,
        stats=summary.as_stats(),
        job=config.describe(),
    )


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
