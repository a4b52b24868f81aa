"""`prepare`: the arguments of a job, checked and put together."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from batchwright._engine.core.checks import check_choice, check_integer, require
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.io.files import local_path
from batchwright._engine.preparation.inputs import Inputs, open_inputs
from batchwright._engine.preparation.job import Executor, Preparation
from batchwright._engine.preparation.output import Output
from batchwright._engine.preparation.pool import run_locally
from batchwright._engine.preparation.reporting import Reporter
from batchwright._engine.preparation.reuse import Request
from batchwright._engine.preparation.task import OnError
from batchwright._engine.readers.model import MAX_RECORD_BYTES, InputFormat, Quoting, ReadOptions, RecordType, TextSplit
from batchwright._engine.schemas.base import SchemaName, SchemaOptions, Supervise
from batchwright._engine.schemas.catalogue import build_schema
from batchwright._engine.schemas.detection import detect
from batchwright._engine.store.store import Store
from batchwright._engine.text.encoder import SpecialTokens
from batchwright._engine.text.load import load_tokenizer


def prepare(
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    tokenizer: Any,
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
    masks: Mapping[str, str] | None = None,
) -> Store:
    """Read and tokenise `inputs` into a store in the folder `out`.

    A job that was cut short resumes, and finished output from the same files and settings is reused.

    Args:
        inputs: A path, glob, folder or fsspec URL, or a list of them; or a `datasets.Dataset` or other records.
        tokenizer: A hub name or folder, a transformers tokenizer, a `tokenizer.json`, or `"bytes"`. Records that
            hold ids already may do with None.
        schema: What the columns mean. `"auto"` decides from their names, and the summary says what it chose.
        columns: Our roles to their columns, such as `{"text": "body"}`. None leaves an optional role out.
        special_tokens: Whether text that spells a control token stays `"text"`, or is to `"parse"` into it.
        on_error: `"skip"` counts and lists bad records, where `"raise"` stops at one.
        workers: How many tasks run at once. The default is one for each core.
        executor: `"ray"` runs the tasks on a running Ray cluster, whose nodes share the inputs and `out`.
        address: That cluster's address. The default is the one that this process has joined, or that Ray finds.
        overwrite: Replace a store that came from other inputs or settings.
        eos_token: The token that ends a document, in place of the tokenizer's own.
        engine: `"tokenizers"` never uses fastokens.
        supervise: The targets of a chat: every `"assistant"` turn, the `"last_turn"`, or `"all"` tokens.
        chat_template: A Jinja template, or its file, in place of the tokenizer's own.
        template_args: Further variables for the chat template.
        label_names: The classes, in the order of their numbers. The default is the input's, sorted.
        masks: Token-aligned masks to store, each with the column that holds its character spans or substrings.
        input_format: The files' format, where their extension does not say.
        encoding: The files' encoding, where it is not UTF-8 and there is no BOM.
        delimiter, quoting, header_line: A table's layout, where it cannot be told. Line 0 means no header.
        split, separator: Where a text file's documents end. By default each file is one document.
        record_type: What an ArrayRecord file's records hold.
        max_record_bytes: Larger records are bad records.
        storage_options: For the fsspec file system of a URL.
        part_bytes: The input that one task takes. It changes the shards, never the documents.
        quiet: No progress and no summary. Warnings are still issued.
    """
    check_choice("special_tokens", special_tokens, ("text", "parse"))
    check_choice("on_error", on_error, ("raise", "skip"))
    check_choice("executor", executor, ("local", "ray"))
    check_choice("engine", engine, ("auto", "tokenizers"))
    check_choice("overwrite", overwrite, (False, True))
    if address is not None and (executor != "ray" or not isinstance(address, str)):
        raise ArgumentError(f"address is {brief(address)}; give 'host:port' with executor='ray', or leave it out.")
    if executor == "ray":
        require("executor='ray'", "ray", "ray")
    workers = None if workers is None else check_integer("workers", workers)
    part_bytes = None if part_bytes is None else check_integer("part_bytes", part_bytes)
    roles = _as_dict("columns", columns, str | None)
    schema_options = SchemaOptions(
        schema=schema,
        columns={role: column for role, column in roles.items() if column},
        absent=frozenset(role for role, column in roles.items() if not column),
        supervise=supervise,
        chat_template=None if chat_template is None else os.fspath(chat_template),
        template_args=_as_dict("template_args", template_args),
        label_names=None if label_names is None else _as_names("label_names", label_names),
        masks=_as_dict("masks", masks, str),
    )
    read_options = ReadOptions(
        input_format=input_format,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_line=header_line,
        split=split,
        separator=separator,
        record_type=record_type,
        max_record_bytes=max_record_bytes,
        storage_options=_as_dict("storage_options", storage_options),
    )
    output = Output(local_path("out", out, "a folder"), overwrite)
    output.check_is_ours()
    opened = open_inputs(inputs, read_options, output.path, part_bytes)
    sample, place = opened.sample()
    spec = None if tokenizer is None else load_tokenizer(tokenizer, eos_token)
    if spec is not None and special_tokens == "parse":
        spec.check_parses_control_tokens("special_tokens='parse'")
    request = Request(
        inputs=opened,
        schema=build_schema(detect(schema_options, spec, sample, place)),
        tokenizer=spec,
        special_tokens=special_tokens,
        read_options=read_options,
        on_error=on_error,
        reference_only=engine == "tokenizers",
        options=schema_options,
    )
    return Store(Preparation(request, output, _executor(executor, workers, address, opened), Reporter(quiet)).run())


def _executor(name: str, workers: int | None, address: str | None, inputs: Inputs) -> Executor:
    if name == "local":
        return partial(run_locally, workers=workers)
    from batchwright._engine.preparation.cluster import run_on_ray

    return partial(run_on_ray, workers=workers, address=address, sources=inputs.sources)


def _as_names(name: str, given: object) -> tuple[str, ...]:
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | set | frozenset)
    names = tuple(given) if is_ordered and isinstance(given, Iterable) else ()
    if not names or not all(isinstance(own, str) for own in names):
        raise ArgumentError(f"{name} is {brief(given)}; give a list of names.")
    if repeated := [own for own, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"{name} holds {brief(repeated[0])} twice; give each name once.")
    return tuple(map(str, names))


def _as_dict(name: str, given: Mapping[str, Any] | None, value_type: Any = object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and isinstance(value, value_type) for key, value in given.items()
    ):
        # Storage options hold keys and passwords, and messages end up in logs.
        shown = f"a {type(given).__name__}" if name == "storage_options" else brief(given)
        raise ArgumentError(f"{name} is {shown}; give a dict from names to values.")
    return dict(given)
