"""Giving back the records that went into an Arrow column.

Arrow gives every object of a column all the keys that any of them has, as nulls. A chat template would print those.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice

Restore = Callable[[Any], Any]


def restorer(kind: Any, ledger: Ledger, *, decode_json: bool) -> Restore | None:
    """What restores one value of this Arrow type, or None if it is right as it is."""
    import pyarrow

    def inner(own: Any) -> Restore | None:
        return restorer(own, ledger, decode_json=decode_json)

    if pyarrow.types.is_struct(kind):
        fields = {field.name: restore for field in kind if (restore := inner(field.type))}

        def restore_object(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            kept = {
                key: fields[key](item) if key in fields else item for key, item in value.items() if item is not None
            }
            ledger.count(Notice.NULL_FIELDS, len(value) - len(kept))
            return kept

        return restore_object
    if pyarrow.types.is_map(kind):
        item = inner(kind.item_type) or (lambda value: value)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type") and (each := inner(kind.value_type)):
        return lambda values: list(map(each, values)) if isinstance(values, list) else values
    if decode_json and getattr(kind, "extension_name", None) == "arrow.json":
        return _decoded
    return None


def _decoded(text: str | None) -> Any:
    try:
        return text and msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
