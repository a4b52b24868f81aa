"""`prepare`: from files to a store, step by step.

A new option is a line in the signature and an entry in the docstring. Its check and its flag follow from those, and a
field of the same name in `ReadOptions` or `SchemaOptions` receives it.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from batchwright._engine.core.columns import Column
from batchwright._engine.core.counters import AS_ASKED, Count
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import StoreError, brief, counted, warn
from batchwright._engine.core.features import LABEL
from batchwright._engine.prepare.fields import UnknownFieldError
from batchwright._engine.prepare.inputs import FileInputs, Inputs, open_inputs
from batchwright._engine.prepare.job import Arguments, Job, check_arguments, plan_job, read_options_of
from batchwright._engine.prepare.output import Output, open_output
from batchwright._engine.prepare.pool import Executor, Pool
from batchwright._engine.prepare.reuse import Existing, check_existing, reusable_shards, store_to_keep
from batchwright._engine.prepare.shard_task import OnError
from batchwright._engine.prepare.shards import make_manifest, write_shards
from batchwright._engine.prepare.transform import RecordFunction
from batchwright._engine.readers.base import MAX_RECORD_BYTES, InputFormat, Quoting, RecordType, TextSplit
from batchwright._engine.schemas.base import Supervise
from batchwright._engine.schemas.detect import SchemaName
from batchwright._engine.schemas.masks import Masks
from batchwright._engine.store.manifest import Manifest
from batchwright._engine.store.store import Store
from batchwright._engine.tokenizer.encoder import SpecialTokens

_REUSED = "reused as it was"


class LoadedTokenizer(Protocol):
    """A tokenizer of transformers, or of tokenizers."""

    def get_vocab(self) -> Any: ...


def prepare(
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | LoadedTokenizer | None = None,
    schema: SchemaName = "auto",
    columns: Mapping[str, str | None] | None = None,
    special_tokens: SpecialTokens = "text",
    on_error: OnError = "raise",
    workers: int | None = None,
    executor: Literal["local", "ray"] = "local",
    overwrite: bool = False,
    address: str | None = None,
    eos_token: str | None = None,
    engine: Literal["auto", "tokenizers"] = "auto",
    supervise: Supervise = "assistant",
    chat_template: str | os.PathLike[str] | None = None,
    template_args: Mapping[str, Any] | None = None,
    input_format: InputFormat | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: Quoting = "auto",
    header_line: int | None = None,
    split: TextSplit = "file",
    separator: str | None = None,
    record_type: RecordType = "auto",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Mapping[str, Any] | None = None,
    part_bytes: int | None = None,
    quiet: bool = False,
    label_names: Sequence[str] | None = None,
    masks: Masks | None = None,
    metadata: Sequence[str] | None = None,
    transform: RecordFunction | None = None,
    transform_version: str | None = None,
    update: bool = False,
    revision: str | None = None,
    field: str | None = None,
    sheet: str | None = None,
    extra_columns: Sequence[str] | Mapping[str, Column | None] | None = None,
    processor: Any = None,
    media_roots: Sequence[str] | None = None,
) -> Store:
    """Read and tokenise `inputs` into a store at `out`.

    A job that was cut short resumes, and finished output from the same files and settings is reused.

    Args:
        inputs: A path, glob, folder or fsspec URL, or a list of them; or a `datasets.Dataset` or other records.
        out: A folder, or an fsspec URL such as `s3://bucket/web`.
        tokenizer: A hub name or folder, a transformers tokenizer, a `tokenizer.json`, or `"bytes"`. Records that
            hold ids already may do with None.
        processor: For images and audio, in place of `tokenizer`: a hub name or folder, or a transformers processor.
        media_roots: Folders, and starts of URLs, in which records may name images and audio, beside their file's own
            folder. Relative paths are looked for in those folders too.
        schema: What the columns mean. `"auto"` decides from their names, and the summary says what it chose.
        columns: Our roles to their columns, such as `{"text": "body"}`. None leaves out an optional role, or
            accepts the loss of a column that is not used.
        special_tokens: Whether text that spells a control token stays `"text"`, or is to `"parse"` into it.
        on_error: `"skip"` counts and lists bad records, where `"raise"` stops at one.
        workers: How many tasks run at once. The default is one for each core.
        executor: `"ray"` runs the tasks on a running Ray cluster, whose nodes all reach the inputs and `out`.
        address: The Ray cluster's address. The default is the one that this process has joined, or that Ray finds.
        overwrite: Replace a store that came from other inputs or settings.
        update: Bring a store up to date with added and changed files. Only their parts are tokenised. To remove
            the documents of files that are gone, give `overwrite` as well.
        metadata: Columns to keep for each document, for `Store.metadata`. They never reach a model.
        transform: A function that is given each record, and returns a record, or None to leave it out.
        transform_version: Change it with the transform's code. Without it, every call runs the whole job.
        revision: The branch, tag or commit of a tokenizer on the hub.
        eos_token: The token that ends a document, in place of the tokenizer's own.
        engine: `"tokenizers"` takes no fast route, and runs that library on every text.
        supervise: The targets of a chat: every `"assistant"` turn, the `"last_turn"`, or `"all"` tokens.
        chat_template: A Jinja template, or its file, in place of the tokenizer's own.
        template_args: Further variables for the chat template.
        label_names: The classes, in the order of their numbers. The default is those of the input's features, else
            its names, sorted. `[]` says that labels such as 2.0 are scores.
        masks: Token-aligned masks to store, by name: a `Mask`, or the column that holds character spans or substrings.
        extra_columns: Columns that reach the batches under their own names: a number or a text for each document,
            or a list with a value for each token. A dict of `Column` says more about each.
        input_format: The files' format, where their extension does not say.
        encoding: The files' encoding, where it is not UTF-8 and there is no BOM.
        delimiter: A table's delimiter, where it cannot be told.
        quoting: Whether quotation marks enclose a table's cells.
        header_line: The line of a table's header, or 0 if it has none.
        split: Where a text file's documents end. By default each file is one document.
        separator: The text between a file's documents.
        field: The key of a JSON object that holds the records, such as `data` or `result.rows`.
        sheet: The sheet of a workbook. The default is the first with a usual column name, else with any cells.
        record_type: What an ArrayRecord file's records hold.
        max_record_bytes: Larger records are bad records.
        storage_options: For the fsspec file system of a URL, in `inputs` and in `out`.
        part_bytes: The input that one task takes. It changes the shards, never the documents.
        quiet: No progress and no summary. Warnings are still issued.

    Examples:
        >>> store = bw.prepare("web/*.jsonl.gz", "data/web", tokenizer="gpt2", metadata=["lang"], update=True)
    """
    given = check_arguments(prepare, dict(locals()))
    output = open_output(out, given["storage_options"])
    opened = open_inputs(inputs, read_options_of(given), given["transform"], given["part_bytes"], output.folder)
    with _start_executor(given, opened, output) as run:
        job = plan_job(given, opened)
        with _advising_a_rerun(job, output):
            manifest, outcome = _make_store(job, output, run)
            store = output.open()
    if store.fingerprint != manifest.fingerprint:
        raise StoreError(f"Another job has just replaced the store at {output}. Give each job a place of its own.")
    _summarise(job, output, store, outcome)
    return Store(store)


@contextmanager
def _start_executor(given: Arguments, inputs: Inputs, output: Output) -> Iterator[Executor]:
    """Choose where the tasks run. If there is surely work, workers start now, while the tokenizer is loaded."""
    # No other process sees files in fsspec's memory.
    is_private = any("memory://" in place for place in (str(output), *(source.path for source in inputs.sources)))
    if given["executor"] == "ray" and not is_private:
        from batchwright._engine.prepare.ray import run_on_ray

        yield partial(run_on_ray, workers=given["workers"], address=given["address"], sources=inputs.sources)
        return
    is_plain = given["engine"] == "auto" and not (given["masks"] or given["metadata"] or given["extra_columns"])
    with closing(Pool(1 if is_private else given["workers"], is_plain and inputs.holds_long_texts())) as pool:
        if isinstance(inputs, FileInputs):
            stored = output.root.published()
            if stored is None or (given["update"] and stored.job.get("inputs") != inputs.identity):
                pool.start_early(inputs.total_bytes, inputs.part_bytes)
        yield pool.run


def _make_store(job: Job, output: Output, run: Executor) -> tuple[Manifest, str]:
    """Reuse, update or make the store. Returns its manifest, and words for what was done."""
    existing = check_existing(job, output)
    if existing.current and not output.needs_tidying(existing.current):
        return existing.current, _REUSED
    with output.root.lock(lambda: job.say(f"Waiting for another job on {output}")):
        existing = check_existing(job, output, existing)  # The job that held the lock may have made this very store.
        output.finish_tidying()
        if existing.current:
            return existing.current, _REUSED
        reusable = reusable_shards(job, output, existing)
        build, started = output.begin(job, reusable.started)
        try:
            shards = write_shards(job, build, started, reusable, run)
            manifest = make_manifest(job, output, shards, existing)
            kept = _publish(job, output, manifest, existing)
        except BaseException as error:
            # At a URL, an equal job may have published this store, and taken our files away.
            if isinstance(error, StoreError):
                with suppress(OSError, StoreError):
                    existing = check_existing(job, output, existing)
            if existing.current:
                output.discard(build)
                return existing.current, "reused, as another job has just made it"
            # No later run could trust these parts, or would have these settings.
            if not job.is_repeatable or isinstance(error, UnknownFieldError):
                with suppress(OSError, StoreError):
                    output.discard(build)
            raise
        if kept:
            output.discard(build)
            return kept, "kept, as this job gave the same"
        return manifest, shards.describe()


def _publish(job: Job, output: Output, manifest: Manifest, existing: Existing) -> Manifest | None:
    """Publish `manifest`, or return that of the existing store if it is to stay."""
    while True:
        existing = check_existing(job, output, existing)  # At a URL, another job may replace it at any time.
        if kept := store_to_keep(job, output, existing, manifest):
            return kept
        if output.publish(manifest, existing.content):
            return None


@contextmanager
def _advising_a_rerun(job: Job, output: Output) -> Iterator[None]:
    kept = "; finished parts are kept" if job.is_repeatable else ""
    try:
        yield
    except KeyboardInterrupt:
        job.say(f"Interrupted. Run the same command again{kept}.")
        raise
    except OSError as error:
        elsewhere = isinstance(error.filename, str) and not Path(error.filename).is_relative_to(str(output))
        failed = f"use {error.filename}" if elsewhere else f"write to {output}"
        raise StoreError(
            f"Cannot {failed}: {error.strerror or error}. Put that right and run the same command again{kept}."
        ) from error


def _summarise(job: Job, output: Output, store: Documents, outcome: str) -> None:
    """Say what the store holds, and warn of what was skipped or repaired."""
    summary = store.summary
    columns = ", ".join(f"{role}={column}" for role, column in summary.columns.items())
    tokenizer = f"; tokenizer {store.tokenizer.name}" if store.tokenizer and summary.engine else ""
    if tokenizer and summary.engine != "bytes":
        tokenizer += f" on {summary.engine}"
    if batches := summary.counts.get(Count.FALLBACK_BATCHES):
        tokenizer += f", and on tokenizers for {batches:,} of the batches"
    targets = "" if summary.supervised_tokens is None else f", {summary.supervised_tokens:,} supervised"
    job.say(f"{output}: {counted(len(store), 'document')}, {counted(summary.tokens, 'token')}{targets}")
    job.say(f"  {outcome}; schema {summary.schema} ({columns}){tokenizer}")
    for field in (field for field in store.features.values if field.name == LABEL):
        kind = {"int": "class numbers", "float": "scores", "missing": "none"}.get(str(field.kind), "classes")
        listed = f"{len(field.names):,} classes, {brief(list(field.names), 400)}" if field.names else kind
        unlabelled = summary.counts.get(Count.UNLABELLED_RECORDS)
        job.say(f"  labels: {listed}" + (f"; {counted(unlabelled, 'record')} without one" if unlabelled else ""))
    if filtered := summary.counts.get(Count.FILTERED_RECORDS):
        job.say(f"  the transform left out {counted(filtered, 'record')}")
    if ignored := summary.ignored_in_words():
        job.say(f"  not used: {ignored}")
    for first in summary.skipped[:1]:
        warn(
            f"Skipped {counted(summary.counts[Count.SKIPPED_RECORDS], 'bad record')}, the first at {first.file}:"
            f"{first.record}: {first.reason}. `batchwright stats --skipped` and store.skipped() list all."
        )
    for counter, meaning in summary.warnings().items():
        if counter in AS_ASKED:
            job.say(f"  {summary.counts[counter]:,} {meaning}")
        elif counter is not Count.SKIPPED_RECORDS:
            warn(f"{summary.counts[counter]:,} {meaning}")
