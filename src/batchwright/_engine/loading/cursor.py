"""The one thing about a loader that changes: where it stands in its pass, and the stream that lies ahead."""

from collections.abc import Generator, Iterable
from typing import TypeVar

from batchwright._engine.core.errors import warn
from batchwright._engine.loading.passes import Pass
from batchwright._engine.loading.state import Position
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")


class Cursor:
    """Loops over `current` start at batch `anchor`, and the consumer has had the batches before `step`.

    A loader that is moved gets a new cursor, so loops from before the move no longer speak for it. New weights
    replace only `stream`, and open loops go on with that.
    """

    def __init__(self, stream: RowStream, current: Pass, anchor: int) -> None:
        self.stream, self.current, self.anchor, self.step = stream, current, anchor, anchor
        # The epoch's last batch is out. Its numbers still hold while the consumer works on it.
        self._has_ended = current.steps is None and anchor == len(current)
        self._leader: object = None  # The open loop that `step` follows.
        self.turn_over()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_leader": None}

    @property
    def position(self) -> Position:
        return self.current.position(self.step)

    @property
    def epoch(self) -> int:
        """That of the next loop."""
        return self.current.base.epoch + self._has_ended

    @property
    def anchor_position(self) -> Position:
        """Where the next loop begins. Unlike `position`, no peek moves it."""
        return self.position if self._has_ended else self.current.position(self.anchor)

    @property
    def may_have_peeked(self) -> bool:
        """One batch was taken by a loop that has closed. Perhaps only this rank took it."""
        return self._leader is None and self.anchor + 1 == self.step < len(self.current)

    def at_epoch(self, epoch: int) -> "Cursor":
        return Cursor(self.stream, self.current.starting_at(Position(epoch)), 0)

    def turn_over(self) -> None:
        """Begin the next epoch, if this one has ended."""
        if self._has_ended:
            self.current = self.current.starting_at(Position(self.epoch))
            self.anchor, self.step, self._has_ended, self._leader = 0, 0, False, None

    def follow(self, items: Iterable[T], batches_in_each: int) -> Generator[T, None, None]:
        """Pass on a loop's items, from the anchor on."""
        current, step, loop = self.current, self.anchor, object()
        length = len(current)
        end = length if current.steps is None else None
        is_first = True
        try:
            for item in items:
                step = min(step + batches_in_each, length)
                if current is self.current and self._follows(loop, step, is_first):
                    self.step, self._leader = step, loop
                    # One batch that was left of an epoch may only have been peeked at. It stays until the loop asks on.
                    self._has_ended = step == end and not (is_first and self.anchor)
                is_first = False
                yield item
            self._has_ended |= current is self.current and step == end
        finally:
            if current is self.current:
                self._leader = None if self._leader is loop else self._leader
                self.turn_over()

    def _follows(self, loop: object, step: int, is_first: bool) -> bool:
        """A loop's first batch may be a peek, and a loop within another is a look: neither sets the state back."""
        if step > self.step or self._leader is loop:
            return True
        if is_first or self._leader is not None:
            return False
        if self.current.steps is not None:
            warn(
                f"This loop began at batch {self.anchor:,}, but the run had reached batch {self.step:,}, so those "
                "between come again. To go on from where a loop ended, call loader.seek(loader.step) after it. "
                f"To replay without this warning, call loader.seek({self.anchor})."
            )
        return True
