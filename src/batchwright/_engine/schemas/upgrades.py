"""Comparing a schema with the one that an earlier release described in a store."""

from typing import Any


def as_described_now(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 listed the optional roles that it looked for, where now those that the user left out are listed."""
    if not isinstance(late := old.get("late"), dict):
        return old
    used = {*late.values(), *old.get("columns", ())}
    absent = [role for role in new.get("absent", ()) if role not in used]
    return {name: value for name, value in old.items() if name != "late"} | {"absent": absent}


def reads_more_columns(old: dict[str, Any], new: dict[str, Any], named: dict[str, str]) -> bool:
    """Whether the same options now find columns that were missed. `named` holds the roles that the user gave."""
    then, now = old.get("columns", {}), new["columns"]
    is_same_choice = named.items() <= then.items() and old.get("supervise") == new.get("supervise")
    return is_same_choice and new["name"] in ("chat", "preference") and set(then.values()) < set(now.values())
