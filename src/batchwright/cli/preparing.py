"""`batchwright prepare`."""

import json
from typing import Annotated, Any, Literal

import typer
from typer import Option

import batchwright
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.preparation.schemas.base import SchemaName, Supervise
from batchwright._engine.preparation.task import OnError
from batchwright._engine.readers.model import MAX_RECORD_BYTES, InputFormat, Quoting, RecordType, TextSplit
from batchwright._engine.text.encoder import SpecialTokens

_PAIRS = "NAME=VALUE"


def prepare(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, globs, folders or URLs.")],
    tokenizer: Annotated[str, Option(help="A hub name, a folder, a tokenizer.json, 'bytes', or 'none' for ids.")],
    out: Annotated[str, Option(help="The folder of the store.")],
    schema: Annotated[SchemaName, Option(help="What the columns mean.")] = "auto",
    columns: Annotated[list[str] | None, Option(metavar="ROLE=COLUMN", help="Such as text=body; repeatable.")] = None,
    special_tokens: Annotated[SpecialTokens, Option(help="For text that spells a control token.")] = "text",
    on_error: Annotated[OnError, Option(help="For a bad record; skipped ones are listed.")] = "raise",
    workers: Annotated[int | None, Option(help="Tasks at once; by default one for each core.")] = None,
    executor: Annotated[Literal["local", "ray"], Option(help="Where tasks run.")] = "local",
    address: Annotated[str | None, Option(help="The address of the Ray cluster.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a store from other inputs or settings.")] = False,
    eos_token: Annotated[str | None, Option(help="Ends each document, in place of the tokenizer's EOS.")] = None,
    engine: Annotated[Literal["auto", "tokenizers"], Option(help="'tokenizers' never uses fastokens.")] = "auto",
    supervise: Annotated[Supervise, Option(help="The targets of a chat.")] = "assistant",
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None,
    template_args: Annotated[list[str] | None, Option(metavar=_PAIRS, help="For the template; repeatable.")] = None,
    input_format: Annotated[InputFormat | None, Option(help="Where the extension does not say.")] = None,
    encoding: Annotated[str | None, Option(help="Where it is not UTF-8 and there is no BOM.")] = None,
    delimiter: Annotated[str | None, Option(help=r"A table's delimiter; \t is a tab.")] = None,
    quoting: Annotated[Quoting, Option(help="Whether quotation marks enclose a table's cells.")] = "auto",
    header_line: Annotated[int | None, Option(help="The line of a table's header; 0 if it has none.")] = None,
    split: Annotated[TextSplit, Option(help="Where a text file's documents end.")] = "file",
    separator: Annotated[str | None, Option(help=r"The text between a file's documents; \n is a newline.")] = None,
    record_type: Annotated[RecordType, Option(help="What ArrayRecord records hold.")] = "auto",
    max_record_bytes: Annotated[int, Option(help="Larger records are bad records.")] = MAX_RECORD_BYTES,
    storage_options: Annotated[list[str] | None, Option(metavar=_PAIRS, help="For fsspec; repeatable.")] = None,
    part_bytes: Annotated[int | None, Option(help="The input that one task takes.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="No progress and no summary.")] = False,
) -> None:
    """Read and tokenise files into a store. The same command resumes a job that was cut short."""
    arguments: dict[str, Any] = dict(locals())
    arguments |= {
        "tokenizer": None if tokenizer == "none" else tokenizer,
        "columns": parse_pairs("--columns", columns, json_values=False),
        "template_args": parse_pairs("--template-args", template_args),
        "storage_options": parse_pairs("--storage-options", storage_options),
        "delimiter": _unescape(delimiter),
        "separator": _unescape(separator),
    }
    batchwright.prepare(**arguments)


def parse_pairs(flag: str, given: list[str] | None, *, json_values: bool = True) -> dict[str, Any]:
    """Each entry is `name=value` or a JSON object. Text values may be listed as `a=b,c=d`."""
    pairs: dict[str, Any] = {}
    for entry in given or ():
        if isinstance(parsed := _json_or_text(entry), dict):
            pairs |= parsed
            continue
        listed = not json_values and all("=" in item for item in entry.split(","))
        for item in entry.split(",") if listed else [entry]:
            name, equals, value = item.partition("=")
            if not equals or not name.strip():
                raise ArgumentError(f"{flag} is {brief(entry)}; write it as name=value.")
            pairs[name.strip()] = _json_or_text(value) if json_values else value
    return pairs


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _unescape(text: str | None) -> str | None:
    return text and text.replace(r"\t", "\t").replace(r"\n", "\n")
