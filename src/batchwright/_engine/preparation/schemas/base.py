"""What every schema provides, and the look-up of a record's columns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Literal, get_args

from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.readers.model import Records, column_key
from batchwright._engine.store.manifest import ColumnType
from batchwright._engine.text.encoder import Encoder

SchemaName = Literal["auto", "text", "tokens", "completion", "chat", "preference"]
Supervise = Literal["assistant", "last_turn", "all"]
# The role of a column that is only checked for text that would be lost.
DOUBTFUL = "doubtful"


@dataclass(frozen=True, kw_only=True)
class SchemaOptions:
    """What the user asked for. `columns` maps our roles to their columns, and `absent` roles are to have none."""

    schema: SchemaName = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    supervise: Supervise = "assistant"
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("schema", self.schema, get_args(SchemaName))
        check_choice("supervise", self.supervise, get_args(Supervise))

    def refuse_chat_options(self, schema: str, supervise: tuple[Supervise, ...]) -> None:
        """For a schema that renders no template, and knows only these values of `supervise`."""
        given = {
            "supervise": self.supervise not in supervise,
            "chat_template": self.chat_template is not None,
            "template_args": bool(self.template_args),
        }
        way = "chat_template='default'" if schema == "preference" else "schema='chat'"
        for option in filter(given.get, given):
            raise ArgumentError(
                f"{option} is {brief(getattr(self, option))}, which is for conversations, but the {schema} schema "
                f"takes these records as they are. Leave it out, or use {way}."
            )


@dataclass(frozen=True)
class Context:
    """`started` is when the job first began, and stays the same on resume."""

    encoder: Encoder
    ledger: Ledger
    started: datetime


@dataclass(frozen=True, slots=True)
class Encoded:
    """Documents as columns, with the number of the record that each came from."""

    columns: dict[str, Ragged]
    numbers: list[int]


class Schema(ABC):
    """Built once for a job and pickled to its workers."""

    name: ClassVar[str]

    def __init__(self, columns: dict[str, str], stored: dict[str, ColumnType]) -> None:
        self.columns, self.stored = columns, stored
        # Roles by `column_key`: of optional columns that the first records lack, and that later ones may have.
        self.late_roles: dict[str, str] = {}

    @abstractmethod
    def encode(self, records: Records, context: Context) -> Encoded:
        """Each record becomes a document, or is counted or rejected in the ledger."""

    def describe(self) -> dict[str, Any]:
        """All that decides the documents, apart from the records and the tokenizer."""
        return {"name": self.name, "columns": self.columns, "stored": self.stored, "late": self.late_roles}

    def wanted(self) -> set[str] | None:
        """The `column_key`s that `encode` reads; None for all."""
        return {column_key(column) for column in self.columns.values()} | self.late_roles.keys()

    def columns_of(self, record: dict[Any, Any]) -> dict[str, str]:
        """The job's columns, and the late ones that this record fills."""
        roles = self.late_roles
        late = {role: name for name in record if (role := roles.get(column_key(name))) and is_filled(record[name])}
        return late | self.columns


def is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, Sized) or len(cell) > 0)


def find_column(record: Mapping[Any, Any], name: str) -> Any | None:
    """The record's own spelling of a column's name."""
    if name in record:
        return name
    key = column_key(name)
    return next((own for own in record if column_key(own) == key), None)


def get_field(record: Any, name: str) -> Any:
    """Raises a ValueError whose text is the reason to reject the record."""
    if not isinstance(record, dict):
        raise ValueError(f"the record is {brief(record)}, not an object with a column {name!r}")
    own = find_column(record, name)
    if own is None:
        raise ValueError(f"there is no column {name!r}; the columns are {brief(list(record), 300)}")
    return record[own]


def as_text(value: Any, name: str, *, numbers: bool = False) -> str:
    """Null is empty. With `numbers`, a whole number is its digits. Raises a ValueError to reject the record."""
    if numbers and type(value) is int:
        return str(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError(f"column {name!r} holds the bytes {brief(value)}, which are not UTF-8") from None
    raise ValueError(f"column {name!r} holds {brief(value)}, which is not text")


def optional_field(record: dict[Any, Any], name: str | None) -> Any:
    """None where the schema or the record has no such column."""
    own = None if name is None else find_column(record, name)
    return None if own is None else record[own]
