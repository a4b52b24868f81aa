"""What a schema is.

A `SchemaType` says by which `Layout`s of columns it is recognised, and builds a `Schema` from what was `Detected`.
The `Schema` then turns records into documents, in each worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from batchwright._engine.core.columns import Column, token_type
from batchwright._engine.core.counters import Count, Counters, RecordError
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.features import IDS, Chunk, Features, Track
from batchwright._engine.core.unused import Beside, is_filled
from batchwright._engine.readers.base import Records, column_key, without_texts
from batchwright._engine.schemas.cells import Record, Sample, keys_of
from batchwright._engine.schemas.extras import Extra, add_extras
from batchwright._engine.schemas.masks import Mask, Masks
from batchwright._engine.schemas.unused import Finding, Usage
from batchwright._engine.tokenizer.encoder import Encoder
from batchwright._engine.tokenizer.spec import TokenizerSpec

if TYPE_CHECKING:
    from batchwright._engine.media.processors import Processor
    from batchwright._engine.media.sources import Load
    from batchwright._engine.schemas.labels import Labels

Supervise = Literal["assistant", "last_turn", "all"]
Names = Mapping[str, Sequence[str]]  # For each role, the names of columns that it is recognised by.
Roles = dict[str, str]  # For each role, its column.
Unnest = Callable[[Any], list[Any]]
Row = TypeVar("Row")

IMAGES = "images"  # The role of the pictures of a chat.
_TRIED_RECORDS = 100
# What each count means if it concerns most documents.
_NOT_IN_MOST = {
    Count.MOSTLY_UNKNOWN_TEXTS: "consist largely of the unknown token, so their text is lost. Give a tokenizer for "
    "their script or language",
    Count.RENDERED_MESSAGES: "have a message that begins or ends with a turn token of the chat template, which adds "
    "its own. Remove those tokens from the messages with transform",
    Count.RENDERED_TEXTS: "begin or end with a control token, which would be stored as pieces of text. Give "
    "special_tokens='parse' to make it that token",
}


@dataclass(frozen=True, kw_only=True)
class SchemaOptions:
    """The arguments of `prepare` that choose and shape the schema."""

    schema: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()  # The roles and columns that the user's `columns` gives as None.
    supervise: Supervise = "assistant"
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    label_names: tuple[str, ...] | None = None
    masks: Masks = field(default_factory=dict)
    kept: frozenset[str] = frozenset()  # The columns that are stored as metadata.
    extra_columns: Mapping[str, Column | None] = field(default_factory=dict)
    processor: "Processor | None" = None


@dataclass(frozen=True)
class Layout:
    """One set of columns that a schema can be made from.

    `"auto"` tries the layouts that are `tried` first, in the order of the table, and then those that are tried last.
    """

    required: Names
    optional: Names = field(default_factory=dict)
    # Names that are too vague to decide a schema, but serve once the user has chosen it or named the other roles.
    vague: Names = field(default_factory=dict)
    # Names that take a role only where the first records show text in them that no other column repeats.
    if_lost: Names = field(default_factory=dict)
    tried: Literal["first", "last", "on request"] = "on request"

    @property
    def roles(self) -> list[str]:
        return list({**self.required, **self.optional, **self.if_lost, **self.vague})

    def fits(self, roles: Roles, sample: Sample) -> bool:
        """Whether columns that have the right names also have the right cells."""
        return True

    def is_doubtful(self, roles: Roles, sample: Sample) -> bool:
        """Whether the cells speak against this layout, so that it serves only if no other does."""
        return False

    def has_place_for(self, role: str, roles: Roles, sample: Sample) -> bool:
        """Whether one of the roles `if_lost` can join the others."""
        return True


@dataclass(frozen=True)
class SchemaType:
    """One line of the table of schemas."""

    name: str
    looks: str  # What advice says that its records look like.
    build: Callable[["Detected"], "Schema"]
    layouts: Sequence[Layout] = ()
    find_layout: Callable[[SchemaOptions, Sample], Layout] = lambda options, sample: Layout({})  # Without `layouts`.
    requested_by: tuple[str, ...] = ()  # If `columns` names one of these roles, "auto" tries the layouts on request.
    takes_any_role: bool = False  # Whether `columns` may name other roles, which are stored as extra columns.
    unnest: Unnest | None = None  # Makes flat records of one that holds several.


@dataclass(frozen=True)
class Columns:
    """What becomes of each column of the input. A key is a `column_key`."""

    roles: Roles
    late: dict[str, str]  # By key, the role of each optional column that only later records may have.
    given: dict[str, str | None]  # The user's `columns`.
    absent: frozenset[str]  # What that gives as None.
    dismissed: frozenset[str]  # The keys whose loss the user has thereby accepted.
    settled: frozenset[str]  # The keys that have no role but are used, as for masks and metadata.
    chosen: bool  # Whether the user named the columns of the targets.
    findings: dict[str, Finding] = field(default_factory=dict)  # What the first records hold in unused columns.
    advice: str = ""  # How to keep those that would be lost.
    watched: frozenset[str] | None = None  # The unused keys that are read; None for all.

    def wanted(self) -> set[str] | None:
        """The keys that are read; None for all."""
        used = {*keys_of(self.roles.values()), *self.late, *self.settled}
        return None if self.watched is None else used | (self.watched - self.dismissed)

    def of(self, record: Record) -> Roles:
        """The roles of one record: `roles`, and the late ones that it fills."""
        if not self.late or record.keys() <= self._known:
            return self.roles
        late = {role: name for name in record if (role := self.late.get(column_key(name))) and is_filled(record[name])}
        return late | self.roles

    @cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(name for name in self.roles.values() if column_key(name) not in self.late)


@dataclass(frozen=True)
class Detected:
    """What a schema is built from: its name, its columns, the user's options and the first records."""

    name: str
    columns: Columns
    options: SchemaOptions
    tokenizer: TokenizerSpec | None
    sample: Sample

    def required_tokenizer(self) -> TokenizerSpec:
        if self.tokenizer is None:
            raise ArgumentError(f"tokenizer is None, but the {self.name} schema needs one.")
        return self.tokenizer

    def id_type(self) -> str:
        return token_type(self.required_tokenizer().vocabulary_size - 1)

    def tracks(self, names: Iterable[str], **others: str) -> tuple[Track, ...]:
        """Tracks of these names, each with ids, the `others` and the user's masks."""
        masks = dict.fromkeys(self.options.masks, "bool")
        return tuple(Track(name, {IDS: self.id_type(), **others, **masks}) for name in names)


@dataclass(frozen=True)
class Context:
    """What a worker brings to a schema."""

    encoder: Encoder
    counters: Counters
    started: datetime  # When the job first began. It stays the same on resume.
    cache: dict[str, Any]  # What a schema builds or learns, for as long as the worker lasts.


@dataclass(frozen=True, slots=True)
class Encoded:
    """Documents, with the number of the record that each came from."""

    chunk: Chunk
    numbers: list[int]

    def keep(self, indices: Sequence[int]) -> "Encoded":
        """Only the documents at these ascending indices."""
        if len(indices) == len(self.numbers):
            return self
        return Encoded(self.chunk.take(np.array(indices, np.int64)), [self.numbers[index] for index in indices])


@dataclass(frozen=True)
class Schema(ABC):
    """How records become documents that have `features`. It is built once for a job, and pickled to its workers."""

    tokenises: ClassVar[bool] = True

    columns: Columns
    features: Features
    name: str = field(default="", kw_only=True)
    beside: Beside = field(default="texts", kw_only=True)  # What the rule for unused columns takes its documents for.
    masks: Mapping[str, Mask] = field(default_factory=dict, kw_only=True)
    extras: tuple[Extra, ...] = field(default=(), kw_only=True)
    unnest: Unnest | None = field(default=None, kw_only=True)
    labels: "Labels | None" = field(default=None, kw_only=True)

    def encode(self, records: Records, context: Context) -> Encoded:
        """Leave out the records that are marked, convert the others, and account for their unused columns."""
        counters = context.counters
        if self.unnest:
            flat = list(map(self.unnest, records.values))
            counters.count(Count.EMPTY_RECORDS, flat.count([]))
            numbers = [number for number, inner in zip(records.numbers, flat, strict=True) for _ in inner]
            records = replace(records, values=list(chain.from_iterable(flat)), numbers=numbers)
        names = set().union(*(record for record in without_texts(records.values) if isinstance(record, dict)))
        records = self.usage.marks.admit(records, names, counters)
        try:
            encoded = self._convert_with_extras(records, context)
        except RecordError as error:
            error.skippable = error.skippable and self._gives_any(records, context)
            raise
        self.usage.check(records, encoded.numbers, names, counters)
        return encoded

    @abstractmethod
    def convert(self, records: Records, context: Context) -> Encoded:
        """Make the documents. A record that gives none is counted or rejected."""

    def describe(self) -> dict[str, Any]:
        """All that decides the documents, apart from the records and the tokenizer. Stores keep it, to be reused."""
        roles, absent = self.columns.roles, sorted(self.columns.absent)
        described = {"name": self.name, "columns": roles, "stored": self.features.column_types, "absent": absent}
        # A plain column that `columns` names is in the roles and the stored types already.
        extras = [
            repr(extra)
            for extra in self.extras
            if roles.get(extra.name) != extra.source or extra.column.aligns_with != "input" or extra.column.pad_value
        ]
        labels = self.labels and self.labels.describe()
        optional = {"labels": labels, "extras": extras, "processor": self.features.processor}
        return described | {name: value for name, value in optional.items() if value}

    def check_counts(self, counts: Mapping[Count, int], documents: int) -> None:
        """Refuse a job in most of whose documents something went wrong that is harmless in a few."""
        for kind, problem in _NOT_IN_MOST.items():
            count = counts.get(kind, 0)
            # One case is no pattern, but one long text may hold many.
            cases = counts.get(Count.UNKNOWN_TOKENS, 0) if kind is Count.MOSTLY_UNKNOWN_TEXTS else count
            if cases > 1 and 2 * count > documents:
                raise InputError(f"Of the input's {documents:,} documents, {min(count, documents):,} {problem}.")

    def with_media(self, record: Record, load: "Load") -> Record:
        """A copy of the record, with what `load` gives for each picture or clip. Raises a ValueError to reject it."""
        return record

    def measure(self, content: bytes) -> tuple[int, ...]:
        """The size of a picture or clip. Raises a ValueError for one that the model cannot be given."""
        raise NotImplementedError

    def has_weights(self, sample: Sample) -> bool:
        """Whether the first records weigh parts of a document. `convert` then gives `loss_weights`."""
        return False

    def late_extras(self) -> Sequence[Extra]:
        """The extra columns that are added after `convert`."""
        return self.extras

    def idle_roles(self) -> frozenset[str]:
        """The roles that this schema has no place for. Their columns count as unused."""
        return frozenset()

    @cached_property
    def usage(self) -> Usage:
        return Usage(self)

    def _convert_with_extras(self, records: Records, context: Context) -> Encoded:
        if not (extras := self.late_extras()):
            return self.convert(records, context)

        def convert(indexed: Records, counters: Counters) -> Encoded:
            encoded = self.convert(indexed, replace(context, counters=counters))
            return add_extras(extras, encoded, records.values, counters)

        encoded = by_index(convert, records, context.counters)
        return Encoded(encoded.chunk, [records.numbers[index] for index in encoded.numbers])

    def _gives_any(self, records: Records, context: Context) -> bool:
        """Whether skipping the bad records would leave a document, judged by the first and the last ones."""
        ends = [*records.values[:_TRIED_RECORDS], *records.values[_TRIED_RECORDS:][-_TRIED_RECORDS:]]
        skipping = replace(context, counters=Counters(lambda number, reason: None))
        return bool(self._convert_with_extras(Records(ends, list(range(len(ends))), 0), skipping).numbers)


class RowSchema(Schema, Generic[Row]):
    """The usual schema, which reads one record at a time, and then tokenises all that it has read together."""

    @abstractmethod
    def read(self, record: Record, context: Context) -> Row | None:
        """What a record's document is made from, or None if it is empty. Raises a ValueError to reject it."""

    @abstractmethod
    def assemble(self, rows: list[Row], numbers: list[int], context: Context) -> Encoded:
        """Make the documents of one or more rows, whose records have these numbers."""

    def convert(self, records: Records, context: Context) -> Encoded:
        rows, numbers = read_each(records, context.counters, lambda record: self.read(record, context))
        return self.assemble(rows, numbers, context) if rows else Encoded(Chunk({}), [])


def read_each(
    records: Records, counters: Counters, read: Callable[[Record], Row | None]
) -> tuple[list[Row], list[int]]:
    """What `read` makes of each record, with those records' numbers.

    `read` returns None for an empty record, which is counted, and raises a ValueError to reject a bad one.
    """
    items, numbers = [], []
    for record, number in zip(records.values, records.numbers, strict=True):
        try:
            if not isinstance(record, dict):
                raise ValueError(f"the record is {brief(record)}, not an object with columns")
            item = read(record)
        except (ValueError, RecursionError) as error:
            counters.reject(number, str(error) if isinstance(error, ValueError) else "it is nested too deeply")
            continue
        if item is None:
            counters.count(Count.EMPTY_RECORDS)
        else:
            items.append(item)
            numbers.append(number)
    return items, numbers


def by_index(encode: Callable[[Records, Counters], Encoded], records: Records, counters: Counters) -> Encoded:
    """What `encode` gives, with each document's index among the records, since several records may have one number."""
    numbers, on_skip = records.numbers, counters.on_skip
    renumbering = replace(counters, on_skip=on_skip and (lambda index, reason: on_skip(numbers[index], reason)))
    try:
        return encode(replace(records, numbers=list(range(len(numbers)))), renumbering)
    except RecordError as error:
        raise RecordError(numbers[error.number], error.reason, error.skippable) from None
