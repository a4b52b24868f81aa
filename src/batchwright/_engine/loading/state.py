"""A loader's saved state. `docs/store-format.md` describes it; every later release must load it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec

from batchwright._engine.core.errors import ArgumentError, brief

VERSION = 2
MAX_ROWS = 2**62

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
_FIXES = {
    "data": "The documents, their pack or pad settings, or the mixture's names or weights differ; restore them",
    "seed": "Use the saved seed",
    "shuffle": "Use the saved shuffle",
    "has_steps": "Give steps to both loaders, or to neither",
}


@dataclass(frozen=True, slots=True)
class Position:
    """`step` batches and `row` rows of the pass lie behind. With `steps`, the pass is the run and `epoch` is 0."""

    epoch: _Count = 0
    step: _Count = 0
    row: _Count = 0


def save_state(identity: Mapping[str, Any], position: Position, global_batch_size: int) -> dict[str, Any]:
    place = {**asdict(position), "row_offset": position.row - position.step * global_batch_size}
    return {"version": VERSION, **identity, "global_batch_size": global_batch_size, **place}


def load_state(state: object, identity: Mapping[str, Any]) -> Position:
    if not isinstance(state, Mapping):
        raise ArgumentError(f"The loader state is {brief(state)}; give what state_dict returned.")
    for field in ("version", *identity, "epoch", "step", "row"):
        if field not in state:
            raise ArgumentError(f"The loader state has no {field!r}; give what state_dict returned.")
    if state["version"] not in (1, VERSION):
        raise ArgumentError(
            f"The loader state has version {brief(state['version'])}, and this release reads up to {VERSION}. "
            "Upgrade Batchwright."
        )
    for field, value in identity.items():
        if state[field] != value:
            raise ArgumentError(
                f"The loader state does not fit: its {field} is {brief(state[field])}, and this loader's is "
                f"{brief(value)}. {_FIXES[field]}, or start afresh without the state."
            )
    try:
        position = msgspec.convert({field: state[field] for field in ("epoch", "step", "row")}, Position)
    except msgspec.ValidationError as error:
        raise ArgumentError(f"The loader state is damaged ({error}); give what state_dict returned.") from None
    if not _can_be_real(position, state):
        raise ArgumentError(
            f"The loader state's step, {position.step}, does not belong to its row, {position.row}. "
            "Load the state as it was saved, and move with loader.seek(step)."
        )
    return position


def _can_be_real(position: Position, state: Mapping[str, Any]) -> bool:
    """`row_offset` is what earlier batch sizes added to the row. Version 1 does not say, so nearly any row may be."""
    if position.step == 0 or state["version"] == 1:
        return position.step > 0 or position.row == 0
    size = state.get("global_batch_size")
    return isinstance(size, int) and position.row - position.step * size in (0, state.get("row_offset"))
