"""`prepare`: from files to a store, step by step.

A new option is a line in the signature and an entry in the docstring. Its check and its flag follow from those, and a
field of the same name in `ReadOptions` or `SchemaOptions` receives it.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Protocol

from batchwright._engine.core.columns import Column, parse_extra_columns
from batchwright._engine.core.errors import (
    ArgumentError,
    StoreError,
    as_url,
    brief,
    check_integer,
    require,
)
from batchwright._engine.core.features import Field
from batchwright._engine.io.layouts import MANIFEST
from batchwright._engine.media.processors import load_processor
from batchwright._engine.prepare.arguments import check_arguments, fields_of
from batchwright._engine.prepare.config import Config
from batchwright._engine.prepare.fields import Metadata, UnknownFieldError
from batchwright._engine.prepare.inputs import FileInputs, Inputs, Sample, open_inputs
from batchwright._engine.prepare.output import FolderOutput, Output, open_output
from batchwright._engine.prepare.pool import Pool
from batchwright._engine.prepare.reporting import Reporter
from batchwright._engine.prepare.reuse import Comparison, check_existing, check_replacement, reusable_shards
from batchwright._engine.prepare.shard_task import OnError, Recipe
from batchwright._engine.prepare.shards import Executor, make_manifest, write_shards
from batchwright._engine.prepare.transform import RecordFunction, Transform
from batchwright._engine.readers.base import (
    MAX_RECORD_BYTES,
    InputFormat,
    Quoting,
    ReadOptions,
    RecordType,
    TextSplit,
    column_key,
)
from batchwright._engine.readers.paths import NestedFields, root_of
from batchwright._engine.schemas.base import SchemaOptions, Supervise
from batchwright._engine.schemas.detect import choose_schema
from batchwright._engine.schemas.mask_rules import Masks, parse_masks
from batchwright._engine.schemas.table import SchemaName
from batchwright._engine.store.manifest import Manifest
from batchwright._engine.store.store import Store
from batchwright._engine.tokenizer.backends import is_compiled
from batchwright._engine.tokenizer.encoder import SpecialTokens
from batchwright._engine.tokenizer.load import load_tokenizer

_REUSED = "reused as it was"
_BULK_FORMATS = ("jsonl", "parquet", "arrow")
_LONG_TEXT = 1000  # Characters.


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
    args = _checked(dict(locals()))
    reporter = Reporter(quiet)
    output = open_output(out, args.storage_options)
    output.root.check_is_ours("output folder")
    folder = output.root.path if isinstance(output, FolderOutput) else None
    opened = open_inputs(
        inputs, args.read_options, folder, args.part_bytes, undecoded=bool(args.processor) and not args.transform
    )
    if any("memory://" in place for place in (str(output), *(source.path for source in opened.sources))):
        args.executor, args.workers = "local", 1  # No other process sees these files.
    with closing(Pool(args.workers)) as pool:
        sample = opened.sample(args.transform)
        may_use_threads = pool.suits_threads and _holds_long_texts(args, opened, sample)
        needs_processes = args.executor == "local" and not may_use_threads
        if needs_processes and isinstance(opened, FileInputs) and (update or not output.root.read(MANIFEST)):
            pool.start_early(opened.total_bytes, opened.part_bytes)
        config = _configure(args, opened, sample)
        if may_use_threads and config.recipe.schema.name == "text" and is_compiled(config.tokenizer):
            pool.use_threads()
        run = pool.run if args.executor == "local" else _on_ray(args.workers, address, opened)
        with _advising_a_rerun(output, config, reporter):
            manifest, outcome = _reuse_or_make(output, config, run, reporter)
            store = output.open()
    if store.fingerprint != manifest.fingerprint:
        raise StoreError(f"Another job has just replaced the store at {output}. Give each job a place of its own.")
    reporter.summarise(str(output), store, outcome)
    return Store(store)


def _checked(given: dict[str, Any]) -> SimpleNamespace:
    """Check `prepare`'s arguments, and add the `read_options` and `schema_options` that they make up."""
    if isinstance(roots := given["media_roots"], list | tuple):
        given["media_roots"] = [as_url(root) or str(root) for root in roots]
    parsed = {
        "masks": parse_masks(given.pop("masks")),
        "extra_columns": parse_extra_columns(given.pop("extra_columns")),
    }
    args = SimpleNamespace(**check_arguments(prepare, given | {"quiet": bool(given["quiet"])}), **parsed)
    if args.address is not None and (args.executor != "ray" or not isinstance(args.address, str)):
        raise ArgumentError(f"address is {brief(args.address)}; give 'host:port' with executor='ray', or leave it out.")
    if args.processor is not None:
        _take_processor(args)
    if args.eos_token is not None and args.tokenizer is None:
        raise ArgumentError(
            f"eos_token is {brief(args.eos_token)}, but tokenizer is None. Give the tokenizer that the ids came from."
        )
    if args.executor == "ray":
        require("executor='ray'", "ray", "ray")
    args.workers = None if args.workers is None else check_integer("workers", args.workers)
    args.part_bytes = None if args.part_bytes is None else check_integer("part_bytes", args.part_bytes)
    args.chat_template = None if args.chat_template is None else os.fspath(args.chat_template)
    args.metadata = args.metadata or ()
    args.absent = frozenset(role for role, column in args.columns.items() if not column)
    args.columns = {role: column for role, column in args.columns.items() if column}
    args.schema_options = SchemaOptions(**fields_of(SchemaOptions, vars(args)), kept=frozenset(args.metadata))
    named_columns = frozenset(column_key(root_of(column)) for column in args.columns.values())
    args.read_options = ReadOptions(
        **fields_of(ReadOptions, vars(args)), named_columns=named_columns, takes_media=bool(args.processor)
    )
    args.transform = Transform.of(args.transform, args.transform_version)
    return args


def _take_processor(args: SimpleNamespace) -> None:
    """Load it. It brings the tokenizer, and may decide the schema."""
    for name in ("tokenizer", "masks"):
        if getattr(args, name):
            raise ArgumentError(f"{name} cannot be given with a processor, which makes the tokens. Leave it out.")
    args.processor = processor = load_processor(args.processor, args.revision)
    args.tokenizer, args.revision = processor.tokenizer, None
    if processor.task != "transcription":
        require("processor", "vision", "PIL")
    if processor.task != "chat":
        if args.schema not in ("auto", processor.task):
            raise ArgumentError(f"schema is {args.schema!r}, but the processor is for {processor.task!r}. Use that.")
        args.schema = processor.task


def _holds_long_texts(args: SimpleNamespace, inputs: Inputs, sample: Sample) -> bool:
    """Whether texts can go from the files to the tokenizer in bulk, with little Python for each byte."""
    if args.transform or args.masks or args.metadata or args.extra_columns or args.engine != "auto":
        return False
    cells = (cell for record in sample.records if isinstance(record, dict) for cell in record.values())
    is_long = sum(len(cell) for cell in cells if isinstance(cell, str)) >= _LONG_TEXT * len(sample.records)
    return is_long and bool(inputs.sources) and all(source.format in _BULK_FORMATS for source in inputs.sources)


def _configure(args: SimpleNamespace, inputs: Inputs, sample: Sample) -> Config:
    """Load the tokenizer, and tell the schema from the first records."""
    nested = NestedFields(args.columns.values(), args.metadata)
    first_records = nested.apply_to_sample(sample.records)
    spec = None if args.tokenizer is None else load_tokenizer(args.tokenizer, args.eos_token, args.revision)
    if spec is not None and args.processor:
        spec = replace(spec, chat_template=args.processor.chat_template)
    if spec is not None and args.special_tokens == "parse":
        spec.check_parses_control_tokens("special_tokens='parse'")
    schema = choose_schema(args.schema_options, spec, first_records, sample.place, sample.is_table)
    # A schema may keep some metadata itself.
    metadata = [name for name in args.metadata if Field(name) not in schema.features.metadata]
    recipe = Recipe(
        read_options=args.read_options,
        transform=args.transform,
        nested=nested,
        schema=schema,
        metadata=Metadata.of(metadata, first_records, sample.is_table),
        tokenizer=spec,
        special_tokens=args.special_tokens,
        on_error=args.on_error,
        media_roots=args.media_roots or (),
    )
    return Config(
        inputs=inputs,
        recipe=recipe,
        options=args.schema_options,
        reference_only=args.engine == "tokenizers",
        overwrite=args.overwrite,
        update=args.update,
        sums_inputs=args.executor == "local",
    )


def _reuse_or_make(output: Output, config: Config, run: Executor, reporter: Reporter) -> tuple[Manifest, str]:
    """Returns the store's manifest, and words for what was done."""
    existing = check_existing(output, config)
    if existing and existing.is_current and not output.needs_tidying(existing.manifest):
        return existing.manifest, _REUSED
    with output.root.lock(lambda: reporter.say(f"Waiting for another job on {output}")):
        # The job that held the lock may have made this very store.
        found, existing = output.root.read(MANIFEST), check_existing(output, config)
        if existing and existing.is_current:
            if output.needs_tidying(existing.manifest):
                output.tidy(existing.manifest)
            return existing.manifest, _REUSED
        began, reusable = time.monotonic(), reusable_shards(output, config, existing)
        build, job = output.begin(config, reusable.started if reusable else None)
        try:
            shards = write_shards(config, build, job, reusable, run, reporter)
            manifest = make_manifest(config, build, shards, existing)
            if kept := _publish(output, config, manifest, found, existing):
                output.discard(build)
                return kept, "kept, as this job gave the same"
        except BaseException as error:
            if isinstance(error, StoreError) and (same := _made_by_another_job(output, config, found)):
                output.discard(build)
                return same, "reused, as another job has just made it"
            # No later run could trust these parts, or would have these settings.
            if not config.is_repeatable or isinstance(error, UnknownFieldError):
                with suppress(OSError, StoreError):
                    output.discard(build)
            raise
    return manifest, shards.describe(time.monotonic() - began)


def _publish(
    output: Output, config: Config, manifest: Manifest, found: bytes | None, existing: Comparison | None
) -> Manifest | None:
    """Publish `manifest`, or return that of the existing store if it is to stay.

    `existing` was told from the manifest `found`. At a URL, another job may replace that at any time.
    """
    while True:
        if (now := output.root.read(MANIFEST)) != found:
            found, existing = now, check_existing(output, config)
        if existing and not check_replacement(output, config, existing, manifest):
            return existing.manifest
        if output.publish(manifest, found):
            return None


def _made_by_another_job(output: Output, config: Config, found: bytes | None) -> Manifest | None:
    """The store that this job wants, if one that ran beside it has published that, and taken its files away."""
    with suppress(OSError, StoreError):
        existing = check_existing(output, config) if output.root.read(MANIFEST) != found else None
        return existing.manifest if existing and existing.is_current else None
    return None


@contextmanager
def _advising_a_rerun(output: Output, config: Config, reporter: Reporter) -> Iterator[None]:
    kept = "; finished parts are kept" if config.is_repeatable else ""
    try:
        yield
    except KeyboardInterrupt:
        reporter.say(f"Interrupted. Run the same command again{kept}.")
        raise
    except OSError as error:
        elsewhere = isinstance(error.filename, str) and not Path(error.filename).is_relative_to(str(output))
        failed = f"use {error.filename}" if elsewhere else f"write to {output}"
        raise StoreError(
            f"Cannot {failed}: {error.strerror or error}. Put that right and run the same command again{kept}."
        ) from error


def _on_ray(workers: int | None, address: str | None, inputs: Inputs) -> Executor:
    from batchwright._engine.prepare.ray import run_on_ray

    return partial(run_on_ray, workers=workers, address=address, sources=inputs.sources)
