"""Choosing the schema and its columns, from the user's options and the first records."""

from dataclasses import dataclass, field
from typing import Any

from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.preparation.schemas.base import (
    DOUBTFUL,
    Schema,
    SchemaOptions,
    find_column,
    is_filled,
    optional_field,
)
from batchwright._engine.preparation.schemas.text import TextSchema
from batchwright._engine.preparation.schemas.tokens import MASK_ROLES, TokensSchema
from batchwright._engine.readers.model import column_key
from batchwright._engine.store.columns import token_type
from batchwright._engine.text.spec import TokenizerSpec

Roles = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class _Layout:
    """One way to fill `schemas`: roles, with the column names that each is recognised by."""

    schemas: tuple[str, ...]
    required: Roles
    optional: Roles = field(default_factory=dict)
    # Names that are too vague to decide a schema, but serve once the user has chosen it or named the other roles.
    vague: Roles = field(default_factory=dict)
    # Names that have no role here, though their text may be a missing half of the record.
    doubtful: tuple[str, ...] = ()

    @property
    def roles(self) -> list[str]:
        return [*self.required, *self.optional]


_MESSAGES = ("messages", "conversations", "conversation")
_SIDES: Roles = {"chosen": ("chosen",), "rejected": ("rejected",)}
_CONTEXT: Roles = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "template_args": ("chat_template_kwargs",),
}
_ALPACA: Roles = {"input": ("input", "context"), "history": ("history",), **_CONTEXT}
_ANSWERS = ("completion", "chat")
_LAYOUTS = (
    _Layout(
        ("tokens",),
        {"input_ids": ("input_ids", "tokens", "token_ids")},
        {role: (role,) for role in (*MASK_ROLES, "attention_mask")},
    ),
    _Layout(("preference",), {"instruction": ("instruction",), **_SIDES}, _ALPACA),
    _Layout(("preference",), _SIDES, {"prompt": ("prompt", *_MESSAGES, "question", "input"), **_CONTEXT}),
    _Layout(("chat",), {"messages": _MESSAGES}, _CONTEXT, doubtful=("completion", "response")),
    _Layout(_ANSWERS, {"instruction": ("instruction",), "completion": ("output", "response", "completion")}, _ALPACA),
    _Layout(
        _ANSWERS,
        {"prompt": ("prompt",), "completion": ("completion", "response")},
        _CONTEXT,
        {"prompt": ("question", "input"), "completion": ("answer", "output")},
        doubtful=("input", "context"),
    ),
    _Layout(("text",), {"text": ("text", "content")}),
)


def choose_schema(options: SchemaOptions, tokenizer: TokenizerSpec | None, sample: list[Any], place: str) -> Schema:
    """`sample` holds the first records of the input, which come from `place`."""
    records = [record for record in sample if isinstance(record, dict)]
    present = {name: None for record in records for name in record}
    if not present:
        raise InputError(f"{place}: the first record is {brief(sample[0])}. Give objects such as {{'text': ...}}.")
    for role, column in options.columns.items():
        if find_column(present, column) is None:
            raise InputError(
                f"{place}: there is no column {column!r} for {role}. The columns are {brief(list(present), 400)}; "
                "name one of them in columns."
            )
    if unknown := sorted(options.absent - {role for layout in _LAYOUTS for role in layout.optional}):
        raise ArgumentError(f"columns gives no column for {unknown[0]!r}, which is no optional role; name one.")
    layouts = _candidates(options)
    matches = [(layout, columns) for layout in layouts if (columns := _match(layout, options, present)) is not None]
    while len(matches) > 1 and _is_namesake(matches[0][1], records):
        del matches[0]
    if matches:
        layout, columns = matches[0]
        schema = _build(layout, columns, options, tokenizer, records)
        schema.late_roles = _late_roles(layout, columns, options)
        return schema
    raise InputError(f"{place}: {_what_is_missing(layouts, options, list(present))}")


def _is_namesake(columns: dict[str, str], records: list[dict[Any, Any]]) -> bool:
    """A column named "conversation" may only say which one a text is from, and "tokens" may be a count, or words."""
    if (column := columns.get("messages") or columns.get("input_ids")) is None:
        return False
    cells = [cell for record in records if is_filled(cell := optional_field(record, column))]
    if "input_ids" in columns:
        cells = [cell[0] if isinstance(cell, list) and isinstance(cell[0], str) else cell for cell in cells]
    is_scalar = (isinstance(cell, int | float | str) and not str(cell).lstrip().startswith("[") for cell in cells)
    return bool(cells) and all(is_scalar)


def _late_roles(layout: _Layout, columns: dict[str, str], options: SchemaOptions) -> dict[str, str]:
    open_roles = {role: names for role, names in layout.optional.items() if role not in {*columns, *options.absent}}
    if not layout.required.keys() <= options.columns.keys():
        open_roles[DOUBTFUL] = layout.doubtful
    used = set(map(column_key, columns.values()))
    return {key: role for role, names in open_roles.items() for key in map(column_key, names) if key not in used}


def _candidates(options: SchemaOptions) -> list[_Layout]:
    """The layouts of the chosen schema that have every role that the user named."""
    named = options.columns.keys()
    allowed = [layout for layout in _LAYOUTS if options.schema in ("auto", *layout.schemas)]
    # Beside ids, any other role is a column to store.
    if options.schema == "tokens" or (options.schema == "auto" and "input_ids" in named):
        return allowed[:1]
    fitting = [layout for layout in allowed if named <= set(layout.roles)]
    if not fitting:
        related = [layout for layout in allowed if named & layout.required.keys()] or allowed
        choices = "; ".join(f"{_label(layout, options)} has {layout.roles}" for layout in related)
        raise ArgumentError(f"columns names the roles {list(named)}, which no schema has together: {choices}.")
    return fitting


def _label(layout: _Layout, options: SchemaOptions) -> str:
    return layout.schemas[0] if options.schema == "auto" else options.schema


def _match(layout: _Layout, options: SchemaOptions, present: dict[str, None]) -> dict[str, str] | None:
    taken = {find_column(present, column) for column in options.columns.values()}
    guided = options.schema != "auto" or bool(options.columns.keys() & layout.required.keys())
    columns = {}
    for role, names in (layout.required | layout.optional).items():
        names += layout.vague.get(role, ()) if guided else ()
        found = (name for name in names if find_column(present, name) not in {None, *taken})
        if role not in options.absent and (column := options.columns.get(role) or next(found, None)):
            columns[role] = column
    return columns | options.columns if layout.required.keys() <= columns.keys() else None


def _what_is_missing(layouts: list[_Layout], options: SchemaOptions, present: list[str]) -> str:
    listed = f"The columns are {brief(present, 400)}"
    if len(layouts) == len(_LAYOUTS):
        fix = f"name one in columns, as in {{'text': {brief(present[0])}}}"
        if len(present) > 1:
            fix += f", or two, as in {brief({'prompt': present[0], 'completion': present[1]}, 200)}"
        others = "Conversations have the role 'messages', and pairs 'chosen' and 'rejected'"
        return f"cannot tell which column holds the text. {listed}; {fix}. {others}."
    layout = layouts[0] if options.schema == "chat" and not options.columns else layouts[-1]
    missing = [
        role
        for role, names in layout.required.items()
        if role not in options.columns and not any(find_column(dict.fromkeys(present), name) for name in names)
    ] or [role for role in layout.required if role not in options.columns]
    unused = [name for name in present if name not in options.columns.values()] or present
    example = options.columns | {role: unused[index % len(unused)] for index, role in enumerate(missing)}
    return (
        f"cannot tell which column holds the {' and the '.join(missing)}. {listed}; "
        f"name it in columns, as in {brief(example, 200)}."
    )


def _build(
    layout: _Layout,
    columns: dict[str, str],
    options: SchemaOptions,
    tokenizer: TokenizerSpec | None,
    records: list[dict[Any, Any]],
) -> Schema:
    name = _label(layout, options)
    if name in ("tokens", "text"):
        options.refuse_chat_options(name, ("assistant",))
    if name == "tokens":
        return TokensSchema(columns, tokenizer, records)
    if tokenizer is None:
        raise ArgumentError(f"tokenizer is None, but the {name} schema needs one.")
    if name == "text":
        return TextSchema(columns, {"input_ids": token_type(tokenizer.vocabulary_size - 1)})
    # Imported here, so that a job on plain text does not load Jinja.
    from batchwright._engine.preparation.schemas.choose_supervised import choose_supervised

    return choose_supervised(name, columns, options, tokenizer, records)
