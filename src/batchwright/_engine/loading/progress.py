"""Where a loader's passes start, and how far its consumer has come."""

from collections.abc import Generator, Iterable
from operator import attrgetter
from typing import TypeVar

from batchwright._engine.loading.state import Position

_Batch = TypeVar("_Batch")


class Progress:
    """Iterators start at `anchor`, and a state saves `reached`.

    `current` is the anchor of the pass that batch numbers refer to. It lags behind `anchor` while the consumer works
    on an epoch's last batch.
    """

    def __init__(self, anchor: Position, reached: Position | None = None) -> None:
        self.move(anchor)
        self.reached = reached or anchor

    def move(self, anchor: Position) -> None:
        self.anchor = self.current = self.reached = anchor
        # The iterators that are under way. Those from before a move no longer speak for the loader.
        self._open: dict[object, Position] = {}

    def restart(self) -> None:
        self.current = self.anchor
        self.reached = self._furthest(self.anchor)

    def follow(self, batches: Iterable[_Batch], size: int, epoch_steps: int | None) -> Generator[_Batch, None, None]:
        """Count batches of `size` rows from the anchor on. The epoch ends with batch number `epoch_steps`."""
        anchor, under_way, own = self.anchor, self._open, object()
        try:
            for done, batch in enumerate(batches, 1):
                if under_way is self._open and done == epoch_steps:
                    self.move(Position(anchor.epoch + 1))
                    self.current = anchor
                elif under_way is self._open:
                    under_way[own] = self.reached = Position(anchor.epoch, anchor.step + done, anchor.row + done * size)
                yield batch
        finally:
            if under_way is self._open:
                # A peek in the middle of a run must not set the state back.
                under_way.pop(own, None)
                self.reached = self._furthest(self.reached)
            elif self.current is anchor:
                self.current = self.anchor

    def _furthest(self, position: Position) -> Position:
        return max([position, *self._open.values()], key=attrgetter("step"))
