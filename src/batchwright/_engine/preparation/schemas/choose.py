"""Choosing the schema and its columns, from the user's options and the first records."""

from typing import Any

from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.preparation.schemas.base import Schema, SchemaOptions, find_column
from batchwright._engine.preparation.schemas.text import TextSchema
from batchwright._engine.preparation.schemas.tokens import TokensSchema
from batchwright._engine.store.columns import token_type
from batchwright._engine.text.spec import TokenizerSpec

# Each schema's required roles, with the column names that each is recognised by.
_ROLES: dict[str, dict[str, tuple[str, ...]]] = {
    "tokens": {"input_ids": ("input_ids", "tokens", "token_ids")},
    "text": {"text": ("text", "content")},
}


def choose_schema(options: SchemaOptions, tokenizer: TokenizerSpec | None, sample: list[Any], place: str) -> Schema:
    """`sample` holds the first records of the input, which come from `place`."""
    present = {name: None for record in sample if isinstance(record, dict) for name in record}
    if not present:
        raise InputError(f"{place}: the first record is {brief(sample[0])}. Give objects such as {{'text': ...}}.")
    for role, column in options.columns.items():
        if find_column(present, column) is None:
            raise InputError(
                f"{place}: there is no column {column!r} for {role}. The columns are {brief(list(present), 400)}; "
                "name one of them in columns."
            )
    for name, roles in _ROLES.items():
        asked = options.schema == name or (options.schema == "auto" and bool(options.columns.keys() & roles))
        if not asked and (options.schema != "auto" or options.columns):
            continue
        columns = {role: _recognise(present, names) for role, names in roles.items()} | options.columns
        if all(columns.values()):
            return _build(name, columns, options, tokenizer, sample, present)
    raise InputError(
        f"{place}: cannot tell which column holds the text. The columns are {brief(list(present), 400)}; "
        f"name one in columns, as in {{'text': {brief(next(iter(present)))}}}."
    )


def _recognise(present: dict[str, None], names: tuple[str, ...]) -> str:
    return next((name for name in names if find_column(present, name) is not None), "")


def _build(
    name: str,
    columns: dict[str, str],
    options: SchemaOptions,
    tokenizer: TokenizerSpec | None,
    sample: list[Any],
    present: dict[str, None],
) -> Schema:
    if name == "tokens":
        if not options.columns:
            optional = ("loss_mask", "labels", "attention_mask")
            columns |= {role: role for role in optional if find_column(present, role) is not None}
        return TokensSchema(columns, tokenizer, sample)
    if tokenizer is None:
        raise ArgumentError(f"tokenizer is None, but the {name} schema needs one.")
    if unknown := columns.keys() - _ROLES[name]:
        raise ArgumentError(f"columns names the role {min(unknown)!r}; the {name} schema has {list(_ROLES[name])}.")
    return TextSchema(columns, {"input_ids": token_type(tokenizer.vocabulary_size - 1)})
