"""Which positions of the stream make batch n, which is pure arithmetic; and the cursor that says which n comes next."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Self, TypeVar

import numpy as np

from batchwright._engine.core.errors import ArgumentError, brief, check_integer, warn
from batchwright._engine.core.hashing import derive_keys, permute
from batchwright._engine.core.ragged import Array
from batchwright._engine.order.mixture import Mixture, rows_for
from batchwright._engine.order.schedule import MAX_ROWS
from batchwright._engine.order.stream import FILLER, RowStream
from batchwright._engine.rows.dataset import Dataset

T = TypeVar("T")
_LOOKS_BEFORE_A_WARNING = 5


@dataclass(frozen=True, slots=True)
class Position:
    """`step` batches and `row` rows of the pass lie behind. With `steps`, the pass is the run and `epoch` is 0."""

    epoch: int = 0
    step: int = 0
    row: int = 0


class Span(NamedTuple):
    """Batches of `size` rows from batch `step` on, which begins at row `row` of the pass."""

    step: int
    row: int
    size: int

    def rows_before(self, step: int) -> int:
        return self.row + (step - self.step) * self.size


@dataclass(frozen=True)
class BatchSizes:
    """The size of each step. The last span never ends, and the first is the earliest that is known."""

    spans: Sequence[Span]

    @classmethod
    def parse(cls, given: int | Mapping[int, int], steps: int | None) -> Self:
        if not isinstance(given, Mapping):
            return cls([Span(0, 0, check_integer("global_batch_size", given))])
        sizes = {
            check_integer("A step in global_batch_size", step, 0): check_integer(f"global_batch_size[{step}]", size)
            for step, size in given.items()
        }
        if 0 not in sizes:
            raise ArgumentError(f"global_batch_size is {brief(given)}; give the size at step 0 too.")
        if steps is None:
            raise ArgumentError(f"global_batch_size is {brief(given)}, whose steps count through a run; give steps.")
        spans = [Span(0, 0, sizes[0])]
        for step, size in sorted(sizes.items()):
            if step < steps and size != spans[-1].size:
                spans.append(Span(step, spans[-1].rows_before(step), size))
        return cls(spans)

    def at(self, step: int) -> Span:
        return self.spans[self._index(step)]

    def rows_before(self, step: int) -> int:
        return self.at(step).rows_before(step)

    def between(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The first step, the number of steps and the size of each span from batch `first` up to batch `stop`."""
        index = self._index(first)
        while first < stop:
            end = min(self.spans[index + 1].step, stop) if index + 1 < len(self.spans) else stop
            yield first, end - first, self.spans[index].size
            first, index = end, index + 1

    def steps_at(self, rows: Array) -> Array:
        steps, firsts, sizes = np.array(self.spans).T
        found = firsts.searchsorted(rows, side="right") - 1
        holding: Array = steps[found] + (rows - firsts[found]) // sizes[found]
        return holding

    def resumed(self, step: int, row: int, earlier: Sequence[Span]) -> "BatchSizes":
        """These sizes from batch `step` on, which begins at `row`, after the `earlier` ones."""
        spans = [span for span in earlier if span.step < step]
        if not spans and row == self.rows_before(step):
            return self
        for planned in self.spans[self._index(step) :]:
            if not spans:
                spans.append(Span(step, row, planned.size))
            elif planned.size != spans[-1].size:
                first = max(planned.step, step)
                spans.append(Span(first, spans[-1].rows_before(first), planned.size))
        return BatchSizes(spans)

    def _index(self, step: int) -> int:
        if step < self.spans[0].step:
            raise ArgumentError(
                f"Batch {step} came before the run changed its global batch size or left its epochs, by step "
                f"{self.spans[0].step}; ask a loader with the earlier settings for it."
            )
        return bisect_right(self.spans, step, key=attrgetter("step")) - 1


@dataclass(frozen=True)
class Steps:
    """`count` batches of `size` rows over all ranks, in steps of `step_size` rows from the position `start` on.

    `size` is below `step_size` for micro-batches. Positions from `end` on are filler, and a `key` shuffles each step's
    real rows. The batches are those with the numbers `first`, `first + stride` and so on.
    """

    start: int
    end: int
    count: int
    size: int
    step_size: int
    rank: int
    world_size: int
    key: np.uint64 | None
    first: int = 0
    stride: int = 1

    @property
    def slots(self) -> range:
        """This rank's places in each batch."""
        rows = self.size // self.world_size
        return range(self.rank * rows, (self.rank + 1) * rows)

    @property
    def batches_a_step(self) -> int:
        return -(-self.step_size // self.size)

    def part(self, first: int, count: int) -> Self:
        return replace(self, first=self.first + first * self.stride, count=min(count, self.count - first))

    def share(self, worker: int, workers: int) -> Self:
        """The batches of one of several workers, who take them in turn."""
        return replace(self, first=self.first + worker, count=len(range(worker, self.count, workers)), stride=workers)

    def positions(self, slots: range) -> Array:
        """The positions in these places of each batch, batch after batch."""
        steps = (self.first + np.arange(self.count) * self.stride).repeat(len(slots))
        places = np.tile(np.arange(slots.start, slots.stop), self.count)
        if self.size < self.step_size:
            # Each rank's slice of a step is cut into micro-batches, and filler completes the last.
            slice_rows, micro_rows = self.step_size // self.world_size, self.size // self.world_size
            (steps, parts), (ranks, rows) = np.divmod(steps, self.batches_a_step), np.divmod(places, micro_rows)
            rows += parts * micro_rows
            places = np.where(rows < slice_rows, ranks * slice_rows + rows, self.step_size)
        starts = self.start + steps * self.step_size
        real_rows = np.minimum(self.end - starts, self.step_size)
        is_real = places < real_rows
        if self.key is not None:
            places[is_real] = permute(places[is_real], real_rows[is_real], derive_keys(self.key, starts[is_real]))
        return np.where(is_real, starts + places, FILLER)


@dataclass(frozen=True)
class Pass:
    """One epoch of `epoch_rows` rows or, with `steps`, the whole run.

    Its batches have the `planned` sizes from `base` on. Those before had the `earlier` sizes, as far as is known.
    `last_row` ends a run whose last batch is short, since it was resumed between two batches of its present size.
    A run that `ends_by_rows` was given in tokens. `grown_epoch` is the epoch in which the data grew, with its rows.
    """

    planned: BatchSizes
    epoch_rows: int
    steps: int | None
    drop_last: bool
    base: Position = Position()
    earlier: Sequence[Span] = ()
    last_row: int | None = None
    ends_by_rows: bool = False
    grown_epoch: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.steps is None and self.drop_last and self.epoch_rows < (size := self.planned.at(0).size):
            raise ArgumentError(
                f"drop_last=True would drop all {self.epoch_rows} rows, since global_batch_size is {size}; "
                "lower it, or keep the last batch."
            )

    @classmethod
    def over(
        cls,
        data: Dataset | Mixture,
        size: int | Mapping[int, int],
        steps: float | None,
        drop_last: bool,
        tokens: float | None = None,
    ) -> "Pass":
        """The first pass of a loader with these arguments."""
        if not isinstance(data, Dataset | Mixture):
            raise ArgumentError(f"data is {brief(data)}; give pack(store, length), pad(store) or a mix of them.")
        if tokens is not None:
            if steps is not None:
                raise ArgumentError("The loader got steps and tokens; give one of them.")
            last_row = check_integer("The rows for tokens", rows_for(tokens, data), maximum=MAX_ROWS) - 1
            steps = int(BatchSizes.parse(size, MAX_ROWS).steps_at(np.array(last_row))) + 1
        steps = None if steps is None else check_integer("steps", steps)
        planned = BatchSizes.parse(size, steps)
        check_integer("steps", steps or 1, maximum=MAX_ROWS // max(span.size for span in planned.spans))
        if isinstance(data, Mixture) and steps is None:
            raise ArgumentError("A mixture has no end; give steps, the number of batches in the run, or tokens.")
        epoch_rows = 1 if isinstance(data, Mixture) else len(data)
        if epoch_rows == 0:
            raise ArgumentError(f"The data has no rows: {data.stats}. Raise the row length, or change overflow.")
        return cls(planned, epoch_rows, steps, drop_last, ends_by_rows=tokens is not None)

    def __len__(self) -> int:
        if self.steps is not None:
            return self.steps
        whole, rest = divmod(self.rows_in(self.base.epoch) - self.base.row, self.planned.at(0).size)
        return self.base.step + whole + (rest > 0 and not self.drop_last)

    @cached_property
    def sizes(self) -> BatchSizes:
        """The sizes that the batches really have, which after a resume may not be the planned ones."""
        return self.planned.resumed(self.base.step, self.base.row, self.earlier)

    @property
    def dropped_rows(self) -> int:
        drops = self.drop_last and self.steps is None
        return (self.rows_in(self.base.epoch) - self.base.row) % self.planned.at(0).size if drops else 0

    @property
    def last_epoch(self) -> int:
        return MAX_ROWS // self.epoch_rows - 1

    @property
    def end(self) -> int:
        """The position in the stream after the last batch."""
        return self.start_of(len(self))

    def rows_in(self, epoch: int) -> int:
        return self.grown_epoch[1] if self.grown_epoch and self.grown_epoch[0] == epoch else self.epoch_rows

    def in_steps_of(self, size: int) -> "Pass":
        """The same rows from the start, in steps of another size."""
        steps = self.steps and -(-self.end // size)
        return replace(self, planned=BatchSizes.parse(size, steps), steps=steps, last_row=self.end)

    def position(self, step: int) -> Position:
        """Where batch `step` begins. The end of an epoch is the start of the next."""
        if self.steps is None and step == len(self):
            return Position(self.base.epoch + 1)
        return Position(self.base.epoch, step, self.start_of(step) - self._start)

    def saved_sizes(self, step: int) -> list[Span]:
        """The spans up to that of batch `step`, for a state. A run's end follows, with the size 0."""
        sizes, row = [span for span in self.sizes.spans if span.step <= step], self.position(step).row
        if self.steps is None:
            return sizes
        if sizes[-1].rows_before(step) != row:  # The last batch was short.
            sizes = [Span(step, row, sizes[-1].size)]
        return [*sizes, Span(self.steps, self.end, 0)]

    def start_of(self, step: int) -> int:
        """The position in the stream at which batch `step` begins, or the pass ends."""
        return min(self._start + self.sizes.rows_before(step), self._end)

    def batches(
        self, first: int, stop: int, rank: int, world_size: int, micro_batch_size: int | None, key: np.uint64 | None
    ) -> Iterator[Steps]:
        """A rank's batches from step `first` up to step `stop`, in spans of one size."""
        self.check_can_build(first)
        for step, count, step_size in self.sizes.between(first, stop):
            if step_size % world_size:
                when = f" from step {step:,} on" if step > first else ""
                raise ArgumentError(
                    f"global_batch_size is {step_size}{when}; use a multiple of the world size, {world_size}."
                )
            size = min(micro_batch_size * world_size, step_size) if micro_batch_size else step_size
            batches = count * -(-step_size // size)
            yield Steps(self.start_of(step), self._end, batches, size, step_size, rank, world_size, key)

    def steps_at(self, positions: Array) -> Array:
        return self.sizes.steps_at(positions - self._start)

    def check_can_build(self, step: int) -> None:
        base, planned = self.base, self.planned
        rows_to_base = planned.rows_before(base.step) - planned.rows_before(step)
        if step < base.step and self.sizes.rows_before(step) + rows_to_base != base.row:
            raise ArgumentError(
                f"Batch {step} came before the run changed its global batch size, by step {base.step}; "
                "ask a loader with the earlier size for it."
            )

    @property
    def _start(self) -> int:
        epoch, rows = self.grown_epoch or (0, self.epoch_rows)
        return self.base.epoch * self.epoch_rows + (rows - self.epoch_rows if self.base.epoch > epoch else 0)

    @property
    def _end(self) -> int:
        return (self.last_row or 2 * MAX_ROWS - 1) if self.steps else self._start + self.rows_in(self.base.epoch)


class Place(NamedTuple):
    """Batch `step` of the pass `current` comes next. After the pass's last batch, `step` is its length."""

    stream: RowStream
    current: Pass
    step: int

    @property
    def position(self) -> Position:
        return self.current.position(self.step)

    def at_epoch(self, epoch: int) -> "Place":
        return Place(self.stream, replace(self.current, base=Position(epoch), earlier=()), 0)

    def turned_over(self) -> "Place":
        """The start of the next epoch, if this one has ended."""
        has_ended = self.current.steps is None and self.step == len(self.current)
        return self.at_epoch(self.current.base.epoch + 1) if has_ended else self


class Cursor:
    """A loader's one position, and the loops that move it. Nothing else about a loader changes.

    A loop cannot be told from `next(iter(loader))` until it asks for a second batch. So its first batch moves the
    position on trial, and is given back if the loop ends there.
    """

    def __init__(self, place: Place) -> None:
        self._place = place.turned_over()
        self._trials: dict[object, Place] = {}  # By open loop.
        self._mover: object = None  # The loop that moved the position last. None if a call such as `seek` did.
        self._open_loops = 0
        self._ends_finished_loops = False
        self._looks = 0
        self._epoch_start: tuple[int, Place] | None = None
        self._restart: Place | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy that is made inside a loop goes on with that loop, as a saved state would."""
        return vars(Cursor(self.place)) | {"_mover": True if self.was_looped and not self._open_loops else None}

    @property
    def place(self) -> Place:
        return next(reversed(self._trials.values()), self._place)

    @property
    def stream(self) -> RowStream:
        return self._place.stream

    @property
    def current(self) -> Pass:
        return self.place.current

    @property
    def position(self) -> Position:
        return self.place.position

    @property
    def was_looped(self) -> bool:
        """Whether a loop brought the position here, and not `move`."""
        return self._mover is not None

    @property
    def start(self) -> Place:
        """Where the next loop begins: at the position, unless a loop has left an epoch there."""
        place = self._place
        if self.was_looped and place.current.steps is None and place.step:
            return place.at_epoch(place.current.base.epoch + 1)
        return self._restart or place.turned_over()

    def move(self, place: Place, *, ends_finished_loops: bool = False) -> None:
        """Set the position. Open loops go on from it: even one at its end, unless `ends_finished_loops`."""
        self._settle(place if self._open_loops else place.turned_over(), None)
        self._ends_finished_loops, self._epoch_start = ends_finished_loops, None

    def seek(self, step: int) -> None:
        place = self.place.turned_over()
        step = check_integer("step", step, 0, len(place.current))
        place.current.check_can_build(step)
        self.move(place._replace(step=step), ends_finished_loops=place.current is not self.current)

    def set_epoch(self, epoch: int) -> None:
        place = self._place
        if place.current.steps is None:
            # A loaded state must survive this call, and an open loop must not begin again.
            is_mid_loop = self._open_loops and place.step < len(place.current)
            if epoch != place.position.epoch or (self.was_looped and not is_mid_loop):
                self.move(place.at_epoch(epoch), ends_finished_loops=True)
        elif place.stream.shuffle is False:
            # Lightning announces one epoch to a validation loader twice: for its sanity check, and to validate.
            if self._epoch_start and self._epoch_start[0] == epoch:
                self._restart = self._epoch_start[1]
            else:
                self._epoch_start = epoch, place

    def loop(
        self, items_from: Callable[[Place], Generator[T, None, None]], stride: int = 1, *, goes_on: bool = False
    ) -> Generator[T, None, None]:
        """Yield the items of a pass, each of which is `stride` batches, and keep the position.

        With `goes_on` this is an iterator's `next`: it takes up at the position, and every item counts at once.
        """
        loop = object()
        mover, is_first = (None, False) if goes_on else (loop, True)
        place = self._place.turned_over() if goes_on else self._begin()
        self._open_loops += 1
        try:
            while place.step < (length := len(place.current)):
                stream, current, step = place
                with closing(items_from(place)) as items:
                    for item in items:
                        step = min(step + stride, length)
                        place = Place(stream, current, step)
                        if is_first:
                            self._trials[loop] = place
                        else:
                            self._settle(place, mover)
                        settled = self._place
                        yield item
                        if self._place is not settled:
                            break
                        if is_first:
                            self._settle(place, mover)
                            is_first = False
                    else:
                        return
                # The position was moved, so whatever was built ahead is void.
                if self.was_looped and not goes_on:
                    raise ArgumentError(
                        "Another loop over this loader has moved on while this one was open, and a loader has one "
                        "position. Give that loop a loader of its own, such as copy.copy(loader)."
                    )
                if step == length and self._ends_finished_loops:
                    return
                place, is_first = self._place, False
            if is_first:
                self._settle(place, mover)
        finally:
            self._open_loops -= 1
            if not self._open_loops:
                self._place = self._place.turned_over()
            if self._trials.pop(loop, None):
                self._looks += 1

    def _begin(self) -> Place:
        """Where a new loop starts. A shuffled run that is spent is refused."""
        place = self.start
        if self.was_looped and place.step == len(place.current):
            if place.stream.shuffle is not False:
                raise ArgumentError(
                    f"The run's {place.step:,} steps are spent, so another loop would repeat them. To go on, make the "
                    "loader with more steps: they count batches, not optimizer updates. To repeat the run, call "
                    "loader.seek(0). A loader for evaluation, with shuffle=False, repeats by itself."
                )
            place = place._replace(step=0)
        if self._looks == _LOOKS_BEFORE_A_WARNING - 1 and len(place.current) > 1:
            warn(
                f"This loader has given batch {place.step:,} to {_LOOKS_BEFORE_A_WARNING} loops in a row, since "
                "next(iter(loader)) only looks. To move on, keep the iterator, or loop with `for batch in loader`."
            )
        return place

    def _settle(self, place: Place, mover: object) -> None:
        self._place, self._mover, self._looks, self._restart = place, mover, 0, None
        self._trials.clear()
