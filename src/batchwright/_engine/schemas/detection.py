"""Telling the schema and its columns from the user's options and the first records."""

from typing import Any

from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.readers.model import column_key
from batchwright._engine.schemas.base import (
    DOUBTFUL,
    Columns,
    Detected,
    SchemaOptions,
    find_column,
    is_filled,
    optional_field,
)
from batchwright._engine.schemas.catalogue import ROLE_SETS, RoleSet
from batchwright._engine.text.spec import TokenizerSpec


def detect(options: SchemaOptions, tokenizer: TokenizerSpec | None, sample: list[Any], place: str) -> Detected:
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
    if unknown := sorted(options.absent - {role for role_set in ROLE_SETS for role in role_set.optional}):
        raise ArgumentError(f"columns gives no column for {unknown[0]!r}, which is no optional role; name one.")
    role_sets = _candidates(options)
    matches = [
        (role_set, columns) for role_set in role_sets if (columns := _match(role_set, options, present)) is not None
    ]
    while len(matches) > 1 and _is_namesake(matches[0][1], records):
        del matches[0]
    if matches:
        role_set, columns = matches[0]
        found = Columns(columns, _late_roles(role_set, columns, options))
        return Detected(_label(role_set, options), found, options, tokenizer, records)
    raise InputError(f"{place}: {_what_is_missing(role_sets, options, list(present))}")


def _is_namesake(columns: dict[str, str], records: list[dict[Any, Any]]) -> bool:
    """A column named "conversation" may only say which one a text is from, and "tokens" may be a count, or words."""
    if (column := columns.get("messages") or columns.get("input_ids")) is None:
        return False
    cells = [cell for record in records if is_filled(cell := optional_field(record, column))]
    if "input_ids" in columns:
        cells = [cell[0] if isinstance(cell, list) and isinstance(cell[0], str) else cell for cell in cells]
    is_scalar = (isinstance(cell, int | float | str) and not str(cell).lstrip().startswith("[") for cell in cells)
    return bool(cells) and all(is_scalar)


def _late_roles(role_set: RoleSet, columns: dict[str, str], options: SchemaOptions) -> dict[str, str]:
    open_roles = {role: names for role, names in role_set.optional.items() if role not in {*columns, *options.absent}}
    if not role_set.required.keys() <= options.columns.keys():
        open_roles[DOUBTFUL] = role_set.doubtful
    used = set(map(column_key, columns.values()))
    return {key: role for role, names in open_roles.items() for key in map(column_key, names) if key not in used}


def _candidates(options: SchemaOptions) -> list[RoleSet]:
    """The role sets of the chosen schema that have every role that the user named."""
    named = options.columns.keys()
    allowed = [role_set for role_set in ROLE_SETS if options.schema in ("auto", *role_set.schemas)]
    # Beside ids, any other role is a column to store.
    if options.schema == "tokens" or (options.schema == "auto" and "input_ids" in named):
        return allowed[:1]
    fitting = [role_set for role_set in allowed if named <= set(role_set.roles)]
    if not fitting:
        related = [role_set for role_set in allowed if named & role_set.required.keys()] or allowed
        choices = "; ".join(f"{_label(role_set, options)} has {role_set.roles}" for role_set in related)
        raise ArgumentError(f"columns names the roles {list(named)}, which no schema has together: {choices}.")
    return fitting


def _label(role_set: RoleSet, options: SchemaOptions) -> str:
    return role_set.schemas[0] if options.schema == "auto" else options.schema


def _match(role_set: RoleSet, options: SchemaOptions, present: dict[str, None]) -> dict[str, str] | None:
    taken = {find_column(present, column) for column in options.columns.values()}
    guided = options.schema != "auto" or bool(options.columns.keys() & role_set.required.keys())
    columns = {}
    for role, names in (role_set.required | role_set.optional).items():
        names += role_set.vague.get(role, ()) if guided else ()
        found = (name for name in names if find_column(present, name) not in {None, *taken})
        if role not in options.absent and (column := options.columns.get(role) or next(found, None)):
            columns[role] = column
    return columns | options.columns if role_set.required.keys() <= columns.keys() else None


def _what_is_missing(role_sets: list[RoleSet], options: SchemaOptions, present: list[str]) -> str:
    listed = f"The columns are {brief(present, 400)}"
    if len(role_sets) == len(ROLE_SETS):
        fix = f"name one in columns, as in {{'text': {brief(present[0])}}}"
        if len(present) > 1:
            fix += f", or two, as in {brief({'prompt': present[0], 'completion': present[1]}, 200)}"
        others = "Conversations have the role 'messages', and pairs 'chosen' and 'rejected'"
        return f"cannot tell which column holds the text. {listed}; {fix}. {others}."
    role_set = role_sets[0] if options.schema == "chat" and not options.columns else role_sets[-1]
    missing = [
        role
        for role, names in role_set.required.items()
        if role not in options.columns and not any(find_column(dict.fromkeys(present), name) for name in names)
    ] or [role for role in role_set.required if role not in options.columns]
    unused = [name for name in present if name not in options.columns.values()] or present
    example = options.columns | {role: unused[index % len(unused)] for index, role in enumerate(missing)}
    return (
        f"cannot tell which column holds the {' and the '.join(missing)}. {listed}; "
        f"name it in columns, as in {brief(example, 200)}."
    )
