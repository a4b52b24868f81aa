"""Step 2, the objective: from gathered tokens to what a model reads and predicts. `causal.py` is one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Segments
from batchwright._engine.core.contents import Track
from batchwright._engine.core.ragged import Array


@dataclass(slots=True)
class Lane:
    """Flat arrays that share their borders, and so one width in the batch: that of `track`, which names them too.

    `arrays` holds each one with the value that pads it. Each must be fresh, since the batch may get it as it is.
    """

    track: Track
    borders: Borders
    arrays: dict[str, tuple[Array, int]]


class Objective(Protocol):
    @property
    def counted_columns(self) -> Collection[str]:
        """What `count_targets` reads."""

    @property
    def counting_rule(self) -> str | None:
        """A name under which each row's count of targets may be saved. None if it changes from epoch to epoch."""

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]: ...

    def count_targets(self, segments: Segments) -> Array:
        """For each row."""
