"""What readers take and give."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, InputError, brief

InputFormat = Literal["jsonl", "json", "parquet", "csv", "tsv", "text", "arrayrecord"]
Quoting = Literal["auto", "csv", "none"]
TextSplit = Literal["file", "line", "blank_line"]
RecordType = Literal["auto", "text", "tokens", "example"]

# Readers hand on about this much at a time, which bounds the tokenizer's memory.
BATCH_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 28


class FileError(InputError):
    """A whole file that cannot be read, even with `on_error="skip"`. Whoever opened it adds its name."""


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
        delimiter, separator = self.delimiter, self.separator
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ArgumentError(f"delimiter is {brief(delimiter)}; give one character, not a quote or a line end.")
        if separator is not None and (not isinstance(separator, str) or not separator or self.split != "file"):
            raise ArgumentError(f"separator is {brief(separator)}; give some text, and leave out split.")
        try:
            # Unlike a look-up, this refuses codecs such as "hex", which are not for text.
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise ArgumentError(f"encoding is {brief(self.encoding)}; give a codec such as 'cp1252'.") from None

    def describe(self) -> dict[str, Any]:
        """The options that decide the records. Credentials stay out, since this is saved."""
        return {own.name: getattr(self, own.name) for own in fields(self) if own.name != "storage_options"}


@dataclass(frozen=True, slots=True)
class InputFile:
    """One input file. `stamp` is its modification time or ETag, and `compression` what its name says.

    `path` is safe to save and print. Where that cannot open the file, as for a URL with a password, `private` can.
    """

    path: str
    size: int
    stamp: str
    format: InputFormat
    compression: str | None
    private: str | None = field(default=None, repr=False, compare=False)

    @property
    def location(self) -> str:
        return self.private or self.path

    def describe(self) -> list[Any]:
        return [self.path, self.size, self.stamp, self.format, self.compression]


@dataclass(frozen=True, slots=True)
class Span:
    """A whole file, or a range of its bytes or row groups. `size` is about the bytes that it covers."""

    source: InputFile
    size: int
    start: int = 0
    stop: int | None = None

    def describe(self) -> list[Any]:
        return [self.source.describe(), self.size, self.start, self.stop]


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
