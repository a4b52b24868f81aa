"""What readers take and give."""

import codecs
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, brief

InputFormat = Literal["jsonl", "json", "parquet", "csv", "tsv", "text", "arrayrecord"]
Quoting = Literal["auto", "csv", "none"]
TextSplit = Literal["file", "line", "blank_line"]
RecordType = Literal["auto", "text", "tokens", "example"]

# Readers hand on about this much at a time, which bounds the tokenizer's memory.
BATCH_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 28


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    input_format: InputFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: Quoting = "auto"
    header_line: int | None = None
    split: TextSplit = "file"
    separator: str | None = None
    record_type: RecordType = "auto"
    max_record_bytes: int = MAX_RECORD_BYTES
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, (None, *get_args(InputFormat)))
        check_choice("quoting", self.quoting, get_args(Quoting))
        check_choice("split", self.split, get_args(TextSplit))
        check_choice("record_type", self.record_type, get_args(RecordType))
        check_integer("max_record_bytes", self.max_record_bytes)
        if self.header_line is not None:
            check_integer("header_line", self.header_line, 0)
        if self.delimiter is not None and (not isinstance(self.delimiter, str) or len(self.delimiter) != 1):
            raise ArgumentError(f"delimiter is {brief(self.delimiter)}; give one character.")
        if self.separator is not None and (not self.separator or self.split != "file"):
            raise ArgumentError(f"separator is {brief(self.separator)}; give some text, and leave out split.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise ArgumentError(f"encoding is {brief(self.encoding)}; give a codec such as 'cp1252'.") from None

    def describe(self) -> dict[str, Any]:
        """The options that decide the records. Credentials stay out, since this is saved."""
        return {name: value for name, value in asdict(self).items() if name != "storage_options"}


@dataclass(frozen=True, slots=True)
class Source:
    """One input file. `stamp` is its modification time or ETag."""

    path: str
    size: int
    stamp: str
    format: InputFormat
    compression: str | None


@dataclass(frozen=True, slots=True)
class Span:
    """A whole file, or a range of its bytes or row groups. `size` is about the bytes that it covers."""

    source: Source
    size: int
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True, slots=True)
class Records:
    """Some records with their numbers, counted from 1 at the start of the span: lines, or else rows.

    `reached` is the last line or row that was passed, and `consumed` the bytes of the span that were read.
    """

    values: list[Any]
    numbers: list[int]
    reached: int
    consumed: int = 0


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return "".join(str(name).casefold().replace("_", " ").replace("-", " ").split())
