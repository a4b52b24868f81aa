"""Records that are bare lists of messages."""

import re
from dataclasses import replace
from typing import Any

from batchwright._engine.readers.model import Records

COLUMN = "messages"

_SPEAKER_KEYS = frozenset({"role", "from", "speaker", "author", "type"})
_FIRST_MESSAGE = re.compile(
    rb'\s*\[\s*\{(?:\s*"\w+"\s*:\s*(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\w.]++)\s*,)*?'
    rb'\s*"(?:role|from|speaker|type)"\s*:\s*"(?:system|developer|user|human|prompter|assistant|gpt|model|ai|bot)"',
    re.I,
)


def begins_with_messages(data: bytes) -> bool:
    """Whether this JSON text opens a list whose first item names a speaker."""
    return _FIRST_MESSAGE.match(data) is not None


def as_record(value: Any) -> Any:
    """A list of messages gets a column. Any other value stays as it is."""
    is_chat = type(value) is list and value and isinstance(value[0], dict) and _SPEAKER_KEYS & value[0].keys()
    return {COLUMN: value} if is_chat else value


def with_columns(records: Records) -> Records:
    has_lists = list in map(type, records.values)
    return replace(records, values=list(map(as_record, records.values))) if has_lists else records
