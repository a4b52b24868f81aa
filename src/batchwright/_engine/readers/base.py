"""What readers take and give: options, files, spans of files, and records."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Protocol

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError, InputError, brief, check_integer
from batchwright._engine.core.ragged import Texts
from batchwright._engine.readers.formats import FORMATS

if TYPE_CHECKING:
    InputFormat = str
else:
    InputFormat = Literal[tuple(FORMATS)]  # The command line takes its choices from this.
Quoting = Literal["auto", "csv", "none"]
TextSplit = Literal["file", "line", "blank_line"]
RecordType = Literal["auto", "text", "tokens", "example"]

# Readers hand on about this much at a time, which bounds the tokenizer's memory.
BATCH_BYTES = 1 << 20
MAX_RECORD_BYTES = 1 << 28
# The column for the name that a record has in a tar, or in a JSON object.
KEY = "__key__"


class FileError(InputError):
    """A fault of a whole file, which `on_error="skip"` does not pass. `files.named` adds the file's name."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read the files.

    `named_columns` holds the `column_key`s that the user named, which tell a record from a wrapper around records.
    """

    input_format: InputFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: Quoting = "auto"
    header_line: int | None = None
    split: TextSplit = "file"
    separator: str | None = None
    record_type: RecordType = "auto"
    max_record_bytes: int = MAX_RECORD_BYTES
    field: str | None = None
    sheet: str | None = None
    named_columns: frozenset[str] = frozenset()
    text_column: str | None = None  # A reader may hand on this column as one buffer, in `TextRecords`.
    takes_media: bool = False  # Whether pictures and clips are data.
    storage_options: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """Check what the signature of `prepare`, which has the choices, cannot say."""
        check_integer("max_record_bytes", self.max_record_bytes)
        if self.header_line is not None:
            check_integer("header_line", self.header_line, 0)
        for name, value in (("field", self.field), ("sheet", self.sheet)):
            if not isinstance(value, str | None):
                raise ArgumentError(f"{name} is {brief(value)}; give its name.")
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
        unsaved = ("storage_options", "named_columns", "text_column", "takes_media")
        return {option.name: getattr(self, option.name) for option in fields(self) if option.name not in unsaved}

    def too_large(self, what: str = "the record") -> str:
        return f"{what} is larger than max_record_bytes ({self.max_record_bytes:,})"


@dataclass(frozen=True)
class InputFile:
    """One input file. `stamp` is its modification time or ETag, and `compression` what its name says."""

    path: str  # Safe to save and print.
    size: int
    stamp: str
    format: InputFormat
    compression: str | None
    private: str | None = dataclasses.field(default=None, repr=False, compare=False)  # The URL with its credentials.
    wrapper: tuple[str, ...] = ()  # The keys that lead to the records of a JSON file.
    classes: tuple[str, ...] = ()  # Of a folder of pictures. Only its first picture has them.

    @property
    def location(self) -> str:
        """The path or URL by which to open the file."""
        return self.private or self.path

    @property
    def unit(self) -> str:
        return FORMATS[self.format].unit

    def describe(self) -> list[Any]:
        return [self.path, self.size, self.stamp, self.format, self.compression, *self.wrapper, *self.classes]


@dataclass(frozen=True)
class Block:
    """A stretch of a file's text that the main process has read and cut for a worker."""

    content: bytes | None = dataclasses.field(repr=False)  # None leaves all the rest of the file to the worker.
    lines_before: int
    state: Any  # What the reader needs to begin here, from its `Splitter`.
    counters: Counters | None = None  # Only the last block has these: all that is counted once for a file.


@dataclass(frozen=True)
class Span:
    """A whole file, or a range of its bytes, row groups or text. `size` is about the stored bytes that it covers."""

    source: InputFile
    size: int
    start: int = 0
    stop: int | None = None
    block: Block | None = None

    @property
    def is_whole(self) -> bool:
        return self.stop is None and self.block is None

    def describe(self) -> list[Any]:
        return [self.source.describe(), "text" if self.block else self.size, self.start, self.stop]

    def emptied(self) -> "Span":
        """The span without its block's text, so that keeping it costs no memory."""
        return replace(self, block=replace(self.block, content=b"")) if self.block else self


def even_spans(source: InputFile, units: int, target_bytes: int) -> list[Span]:
    """Ranges of a file's records or batches, of about `target_bytes` each if these `units` are alike."""
    count = min(units, -(-source.size // target_bytes))
    borders = [units * part // count for part in range(count + 1)] if count > 1 else []
    return [
        Span(source, source.size * stop // units - source.size * start // units, start, stop)
        for start, stop in pairwise(borders)
    ]


class Splitter(Protocol):
    """Finds places in a file's text at which its reader can begin and still give the same records."""

    @property
    def state(self) -> object:
        """What the reader must know to begin at the latest cut. It finds that in `TextStream.state`."""

    def cut(self, data: bytes) -> tuple[int, object]:
        """The last cut in `data`, which begins at the latest one, and the state for reading up to it.

        The cut is 0 if there is none. A `FileError` says that there will be none.
        """


@dataclass
class Reading:
    """A reader's pass over one span. For the progress bar, it keeps `consumed` at the stored bytes that are done."""

    span: Span
    options: ReadOptions
    counters: Counters
    wanted: Collection[str] | None = None  # The `column_key`s that are needed, if not all are.
    consumed: int = 0

    def wants(self, column: str) -> bool:
        return self.wanted is None or column_key(column) in self.wanted


@dataclass(frozen=True, slots=True)
class Bad:
    """Stands in for a record that cannot be read."""

    reason: str


@dataclass(frozen=True, slots=True)
class Bulk:
    """Records that were decoded at once, and have consecutive numbers. Without any, it marks lines as passed."""

    values: Sequence[Any] = ()


# What a reader yields: a line or row; the record there, a `Bad`, or a `Bulk` that ends there; and about its bytes.
Item = tuple[int, Any, int]


@dataclass(frozen=True, slots=True)
class Records:
    """A batch of records with their numbers, counted from 1 at the start of the span: lines, or else rows.

    `reached` is the last line or row that was passed, and `consumed` the bytes of the span that were read.
    In a block, lines count from the start of the file, and `reached` is 0.
    """

    values: Sequence[Any]
    numbers: list[int]
    reached: int
    consumed: int = 0


class TextRecords(Sequence[dict[str, Any]]):
    """Records whose texts go from the file to the tokenizer as one buffer of valid UTF-8, and never become strings.

    `outlines` are the records with a placeholder in `column`. Where all are alike, they are one object.
    """

    def __init__(self, column: str, texts: Texts, outlines: list[dict[str, Any]]) -> None:
        self.column, self.texts, self.outlines = column, texts, outlines

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        return self.outlines[index] | {self.column: self.texts[index]}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (outline | {self.column: text} for outline, text in zip(self.outlines, self.texts, strict=True))


def without_texts(values: Sequence[Any]) -> Sequence[Any]:
    """The records, for a look at their keys and at all columns but the text."""
    return values.outlines if isinstance(values, TextRecords) else values


def column_key(name: object) -> str:
    """The form in which column names are compared: without case, spaces, hyphens and underscores."""
    return "".join(str(name).casefold().replace("_", " ").replace("-", " ").split())
