"""`Loader`: where a run stands, and the batches from there on."""

import copy
import operator
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Self, SupportsIndex, TypeVar

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief
from batchwright._engine.core.permutation import make_key
from batchwright._engine.loading.batches import Batch, BatchBuilder, Counting
from batchwright._engine.loading.cursor import Cursor
from batchwright._engine.loading.formats import Format, FormatName
from batchwright._engine.loading.passes import Pass, Steps
from batchwright._engine.loading.prefetch import prefetched
from batchwright._engine.loading.ranks import Ranks
from batchwright._engine.loading.recipe import Recipe
from batchwright._engine.loading.state import MAX_ROWS, Position, load_state, save_state
from batchwright._engine.loading.usage import explain_rows, report_usage
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.order.shuffle import Shuffle, describe_shuffle
from batchwright._engine.order.stream import RowStream
from batchwright._engine.rows.dataset import Dataset

T = TypeVar("T")


class Loader:
    """Batches whose order depends on the data, the seed and the step alone. Rank r holds the r-th slice of each.

    Without `steps` a pass is one epoch, and its last batch is filled with rows that have no targets. With `steps`
    it is the whole run, across epoch ends.

    Args:
        data: What `pack`, `pad` or `mix` returned.
        global_batch_size: Rows in a batch, over all ranks.
        shuffle: True, False, a `BlockShuffle` or a `WindowedShuffle`.
        drop_last: Leave out an epoch's last batch if it is short. `dropped_rows` counts its rows.
        rank, world_size: Default to those of the torch or JAX job that runs when a batch is asked for, else to
            `RANK` and `WORLD_SIZE`.
        shift: Give next-token `targets` in place of unshifted `labels`.
        format: `"numpy"`, `"torch"`, `"jax"`, or `"transformers"` for `model(**batch)`.
        device: A torch device, or a JAX device or sharding.
        prefetch: Batches to build ahead on a thread. The default is 2 with a `device`, else 0.
        first_position: The position of a segment's first token; RoBERTa needs 2.
        with_num_targets: Add `num_targets`, the global batch's count of targets, to each batch.
        global_count: False makes a batch's count of targets this rank's own, which costs the same on any world size.
        shuffle_within_batch: Shuffle the rows of each global batch, so that every rank sees every source of a mixture.
    """

    def __init__(
        self,
        data: Dataset | Mixture,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        steps: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        shift: bool = False,
        format: FormatName = "numpy",
        device: Any = None,
        prefetch: int | None = None,
        first_position: int = 0,
        with_num_targets: bool = False,
        global_count: bool = True,
        shuffle_within_batch: bool = False,
        with_ids: bool = False,
        objective: Any = None,
        max_segments: int | None = None,
    ) -> None:
        self.data, self.shuffle, self.drop_last, self.shift, self.format = data, shuffle, drop_last, shift, format
        self.global_batch_size = size = check_integer("global_batch_size", global_batch_size)
        self.seed = check_integer("seed", seed, minimum=None)
        self.steps = None if steps is None else check_integer("steps", steps, maximum=MAX_ROWS // size)
        self.prefetch = (0 if device is None else 2) if prefetch is None else check_integer("prefetch", prefetch, 0)
        flags = {"drop_last": drop_last, "with_num_targets": with_num_targets}
        for name, flag in (
            flags | {"global_count": global_count, "shuffle_within_batch": shuffle_within_batch}
        ).items():
            check_choice(name, flag, (False, True))
        if not isinstance(shuffle, Shuffle):
            raise ArgumentError(f"shuffle is {brief(shuffle)}; use True, False, a BlockShuffle or a WindowedShuffle.")
        self._cursor = Cursor(Pass(size, self._check_data(), self.steps, drop_last), 0)
        self._stream = stream = RowStream(data, self.seed, shuffle)
        self._recipe = Recipe.choose(
            stream.sources,
            stream.tracks,
            stream.pad_id,
            seed=self.seed,
            format=format,
            device=device,
            shift=shift,
            first_position=first_position,
            with_ids=with_ids,
            objective=objective,
            max_segments=max_segments,
        )
        self.first_position = int(first_position)
        self._ranks = Ranks(rank, world_size)
        self._slot_key = make_key(self.seed, "within a batch", 1) if shuffle_within_batch else None
        self._count_scope: Counting = "global" if global_count else "own"
        self._counting: Counting = self._count_scope if with_num_targets or self._recipe.counts_by_default else "none"
        if with_num_targets:
            self._recipe.check_count_has_a_key()
        if not self._ranks.are_pending:
            slots = self._slots()
            if format == "jax":
                self._format(slots)

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, and moves on its own."""
        return vars(self) | {"_cursor": copy.copy(self._cursor), "_ranks": copy.copy(self._ranks)}

    def __len__(self) -> int:
        """Batches in the whole pass, the same on all ranks."""
        return len(self._cursor.current)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Start at the anchor, which only `seek`, `load_state_dict`, `set_epoch` and the end of an epoch move."""
        self._cursor.turn_over()
        return self._loop(None, self._counting)

    def __getitem__(self, step: SupportsIndex) -> dict[str, Any]:
        """Build batch `step` of the pass, and move nothing."""
        steps, slots = self._steps(step, 1), self._slots()
        form = self._format(slots)
        return form.deliver(form.convert(next(self._builder(slots).batches(steps, self._counting))))

    def __repr__(self) -> str:
        ranks = "" if self._ranks.are_pending else f", rank {self.rank} of {self.world_size}"
        return f"<Loader of {len(self):,} batches{ranks}, over {self.data!r}>"

    @property
    def rank(self) -> int:
        return self._ranks.resolve()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.resolve()[1]

    @property
    def step(self) -> int:
        """The number of the next batch, as the state has it."""
        return self._cursor.position.step

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to. It stays 0 with `steps`."""
        return self._cursor.epoch

    @property
    def source_names(self) -> list[str]:
        """The sources, sorted, as `source_ids` numbers them. A single dataset has an empty name."""
        return list(self._stream.names)

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning and many training scripts call `loader.sampler.set_epoch`."""
        return self

    @property
    def dropped_rows(self) -> int:
        """Rows that `drop_last` leaves out of this epoch."""
        return self._cursor.current.dropped_rows

    def seek(self, step: int) -> None:
        """Make `step` the next batch of this pass, for the state and for the next loop."""
        self._cursor.turn_over()
        current = self._cursor.current
        step = check_integer("step", step, 0, len(current))
        current.position(step)  # It raises for a batch from before a change of size.
        self._cursor = Cursor(current, step)

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of another epoch. With `steps` the run is a single pass, and this moves nothing."""
        epoch = check_integer("epoch", epoch, 0, self._last_epoch)
        self._cursor.turn_over()
        if self.steps is None and epoch != self.epoch:
            self._move(Position(epoch))

    def accumulate(self, batches: int) -> Iterator[list[dict[str, Any]]]:
        """Loop over lists of `batches` batches, each of which carries the count of targets of its whole list.

        The state moves on list by list. The last list of a pass may be shorter.
        """
        self._recipe.check_count_has_a_key()
        self._cursor.turn_over()
        return self._loop(check_integer("batches", batches), self._count_scope)

    def state_dict(self) -> dict[str, Any]:
        """Where the consumer stands, as small JSON. It is the same on all ranks."""
        return save_state(self._identity(), self._cursor.position, self.global_batch_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state: on any world size, with more steps or with another global batch size."""
        position = load_state(state, self._identity())
        if self.steps is not None and position.step > self.steps:
            raise ArgumentError(f"The loader state is at step {position.step}, past steps={self.steps}; raise steps.")
        last_row, last_epoch = (MAX_ROWS, 0) if self.steps else (self._cursor.current.epoch_rows, self._last_epoch)
        if not position.step <= position.row <= last_row or position.epoch > last_epoch:
            raise ArgumentError(f"The loader state is damaged: {asdict(position)} lies outside the data.")
        self._move(position)

    def num_targets(self, step: int, count: int = 1) -> int:
        """Targets on all ranks in batch `step`, or in up to `count` batches from it on. At least 1."""
        counts = self._builder(self._slots()).count_targets(self._steps(step, check_integer("count", count)))
        return max(sum(sum(by_track.values()) for by_track in counts), 1)

    def explain(self, step: int) -> list[dict[str, Any]]:
        """Name the file and record of every segment in this rank's rows of batch `step`."""
        return explain_rows(self._stream, self._steps(step, 1).positions(self._slots(), self._slot_key))

    def report(self, steps: int | None = None) -> dict[str, dict[str, Any]]:
        """Each source's rows, tokens, shares and passes once `steps` batches of the pass are done; by default all."""
        done = len(self) if steps is None else check_integer("steps", steps, 0, len(self))
        current = self._cursor.current
        rest = current.batches(done, done)
        dropped_each_epoch = current.starting_at(Position()).dropped_rows
        return report_usage(self._stream, min(rest.start, rest.end), current.base.epoch, dropped_each_epoch)

    @property
    def _last_epoch(self) -> int:
        return MAX_ROWS // self._cursor.current.epoch_rows - 1

    def _check_data(self) -> int:
        """Return the rows in an epoch; a mixture has no epochs of its own."""
        if isinstance(self.data, Mixture):
            if self.steps is None:
                raise ArgumentError("A mixture has no end; give steps, the number of batches in the run.")
            return 1
        if not isinstance(self.data, Dataset):
            raise ArgumentError(f"data is {brief(self.data)}; give pack(store, length), pad(store) or a mix of them.")
        rows = len(self.data)
        if rows == 0:
            raise ArgumentError(f"The data has no rows: {self.data.stats}. Raise the row length, or change overflow.")
        if self.steps is None and self.drop_last and rows < self.global_batch_size:
            raise ArgumentError(
                f"drop_last=True would drop all {rows} rows, since global_batch_size is {self.global_batch_size}; "
                "lower it, or keep the last batch."
            )
        return rows

    def _identity(self) -> dict[str, Any]:
        shuffle = describe_shuffle(self.shuffle)
        return {"data": self.data.fingerprint, "seed": self.seed, "shuffle": shuffle, "has_steps": bool(self.steps)}

    def _move(self, position: Position) -> None:
        self._cursor = Cursor(self._cursor.current.starting_at(position), position.step)

    def _steps(self, first: SupportsIndex, count: int) -> Steps:
        number, length = operator.index(first), len(self)
        if not -length <= number < length:
            raise BatchIndexError(f"There is no batch {number}: the pass has {length:,}, numbered from 0.")
        return self._cursor.current.batches(number % length, min(number % length + count, length))

    def _slots(self) -> range:
        """This rank's rows of a global batch."""
        (rank, world_size), size = self._ranks.resolve(), self.global_batch_size
        if size % world_size:
            raise ArgumentError(f"global_batch_size is {size}; use a multiple of the world size, {world_size}.")
        return range(rank * size // world_size, (rank + 1) * size // world_size)

    def _format(self, slots: range) -> Format:
        return self._recipe.format_for(slots, self.global_batch_size)

    def _builder(self, slots: range) -> BatchBuilder:
        self._ranks.warn_of_unjoined_tasks()
        size = self.global_batch_size
        return self._recipe.builder(self._stream, slots, self._slot_key, size // len(slots), len(self) * size)

    def _loop(self, together: int | None, counting: Counting) -> Iterator[Any]:
        """Batches or, with `together`, lists of so many."""
        # The anchor is read with the first batch, since Lightning sets the epoch after it has made an iterator.
        cursor, slots = self._cursor, self._slots()
        cursor.turn_over()
        form, steps = self._format(slots), cursor.current.batches(cursor.anchor, len(self))
        # The thread must not refer to the loader, or an abandoned iterator that the loader's owner holds would live on.
        built = self._builder(slots).batches(steps, counting)
        converted = (form.convert(batch) for batch in (_with_joint_counts(built, together) if together else built))
        with closing(prefetched(converted, self.prefetch) if self.prefetch else converted) as ready:
            delivered = map(form.deliver, ready)
            yield from cursor.follow(_in_lists(delivered, together) if together else delivered, together or 1)


def _in_lists(items: Iterator[T], count: int) -> Iterator[list[T]]:
    return iter(lambda: list(islice(items, count)), [])


def _with_joint_counts(batches: Iterator[Batch], together: int) -> Iterator[Batch]:
    for joined in _in_lists(batches, together):
        totals = {track: sum(batch.targets[track] for batch in joined) for track in joined[0].targets}
        yield from (replace(batch, targets=totals) for batch in joined)


def anchor_of(loader: Loader) -> Position:
    """Where the next loop begins. Unlike `step`, no peek moves it."""
    cursor = loader._cursor
    return cursor.current.position(cursor.anchor) if cursor.epoch == cursor.current.base.epoch else cursor.position


def without_counts(loader: Loader) -> Loader:
    """A copy at the start of the run, for a consumer that counts targets itself."""
    copied = copy.copy(loader)
    copied._counting = "none"
    copied._move(Position())
    return copied
