"""`Loader`: where a run stands, and the batches from there on."""

import operator
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any, Self, SupportsIndex

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.dataset import Blend, Dataset
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief
from batchwright._engine.loading.batches import BatchBuilder, Steps
from batchwright._engine.loading.block import BatchSpec
from batchwright._engine.loading.formats import FormatName, make_format
from batchwright._engine.loading.prefetch import prefetched
from batchwright._engine.loading.progress import Progress
from batchwright._engine.loading.ranks import resolve_ranks
from batchwright._engine.loading.state import MAX_ROWS, Position, load_state, save_state
from batchwright._engine.loading.stream import RowStream
from batchwright._engine.order.shuffle import WindowedShuffle

Batch = dict[str, Any]


class Loader:
    """Batches whose order depends on the data, the seed and the step alone. Rank r holds the r-th slice of each.

    Without `steps` a pass is one epoch, and its last batch is filled with rows that have no targets. With `steps`
    it is the whole run, across epoch ends.

    Args:
        data: What `pack`, `pad` or `mix` returned.
        global_batch_size: Rows in a batch, over all ranks.
        shuffle: True, False or a `WindowedShuffle`.
        drop_last: Leave out an epoch's last batch if it is short. `dropped_rows` counts its rows.
        rank, world_size: Default to those of the running torch or JAX job, else `RANK` and `WORLD_SIZE`.
        shift: Give next-token `targets` in place of unshifted `labels`.
        format: `"numpy"`, `"torch"`, `"jax"`, or `"transformers"` for `model(**batch)`.
        device: A torch device, or a JAX device or sharding.
        prefetch: Batches to build ahead on a thread. The default is 2 with a `device`, else 0.
        first_position: The position of a segment's first token; RoBERTa needs 2.
        with_num_targets: Add `num_targets`, the global batch's count of targets, to each batch.
    """

    def __init__(
        self,
        data: Dataset | Blend,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool | WindowedShuffle = True,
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
    ) -> None:
        self.data, self.shuffle, self.drop_last, self.shift, self.format = data, shuffle, drop_last, shift, format
        self.global_batch_size = size = check_integer("global_batch_size", global_batch_size)
        self.seed = check_integer("seed", seed, minimum=None)
        self.steps = None if steps is None else check_integer("steps", steps, maximum=MAX_ROWS // size)
        self.rank, self.world_size = resolve_ranks(rank, world_size)
        self.first_position = check_integer("first_position", first_position, 0, 2**30)
        self.prefetch = (0 if device is None else 2) if prefetch is None else check_integer("prefetch", prefetch, 0)
        for name, flag in (("drop_last", drop_last), ("shift", shift), ("with_num_targets", with_num_targets)):
            check_choice(name, flag, (False, True))
        if not isinstance(shuffle, bool | WindowedShuffle):
            raise ArgumentError(f"shuffle is {brief(shuffle)}; use True, False or a WindowedShuffle.")
        if size % self.world_size:
            raise ArgumentError(f"global_batch_size is {size}; use a multiple of the world size, {self.world_size}.")
        self._epoch_rows = self._check_data()

        stream = RowStream(data, self.seed, shuffle)
        # A store that knows its tokenizer knows the pad id best.
        leading = min(stream.datasets, key=lambda dataset: dataset.store.vocabulary_hash is None)
        for_model = format == "transformers"
        if for_model and leading.store.prefixes != ("",):
            raise ArgumentError("A batch of preference pairs is two model calls, not one; use format='torch'.")
        rows = range(self.rank * size // self.world_size, (self.rank + 1) * size // self.world_size)
        self._format = make_format(format, device, rows, size)
        dtype = np.int32 if format == "jax" else np.int64
        spec = BatchSpec(leading.shape, leading.store.pad_id, for_model or not shift, shift, self.first_position, dtype)
        self._builder = BatchBuilder(stream, spec, size, rows, with_num_targets or for_model)
        self._progress = Progress(Position())

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, and moves on its own."""
        return vars(self) | {"_progress": Progress(self._progress.anchor, self._progress.reached)}

    def __len__(self) -> int:
        """Batches in the whole pass, the same on all ranks."""
        return self._progress.current.step + self._steps_left(self._progress.current)

    def __iter__(self) -> Iterator[Batch]:
        """Start at the anchor, which only `load_state_dict`, `set_epoch` and an epoch's last batch move."""
        self._progress.restart()
        return self._deliver()

    def __getitem__(self, step: SupportsIndex) -> Batch:
        """Build batch `step` of the pass, and move nothing."""
        return self._format.convert(next(self._builder.batches(self._one_step(step))))

    def __repr__(self) -> str:
        return f"<Loader of {len(self):,} batches, rank {self.rank} of {self.world_size}, over {self.data!r}>"

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to. It stays 0 with `steps`."""
        return self._progress.anchor.epoch

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning and many training scripts call `loader.sampler.set_epoch`."""
        return self

    @property
    def dropped_rows(self) -> int:
        """Rows that `drop_last` leaves out of this epoch."""
        if self.steps is not None or not self.drop_last:
            return 0
        return (self._epoch_rows - self._progress.current.row) % self.global_batch_size

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of another epoch. With `steps` the run is a single pass, and this moves nothing."""
        epoch = check_integer("epoch", epoch, 0, MAX_ROWS // self._epoch_rows - 1)
        if self.steps is None and epoch != self.epoch:
            self._progress.move(Position(epoch))
        self._progress.current = self._progress.anchor

    def state_dict(self) -> dict[str, Any]:
        """Where the consumer stands, as small JSON. It is the same on all ranks."""
        return save_state(self._identity(), self._progress.reached, self.global_batch_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state: on any world size, with more steps or with another global batch size."""
        position = load_state(state, self._identity())
        if self.steps is not None and position.step > self.steps:
            raise ArgumentError(f"The loader state is at step {position.step}, past steps={self.steps}; raise steps.")
        last_row, last_epoch = (MAX_ROWS, 0) if self.steps else (self._epoch_rows, MAX_ROWS // self._epoch_rows - 1)
        if not position.step <= position.row <= last_row or position.epoch > last_epoch:
            raise ArgumentError(f"The loader state is damaged: {asdict(position)} lies outside the data.")
        if self.steps is None and self._steps_left(position) == 0:
            position = Position(position.epoch + 1)
        self._progress.move(position)

    def num_targets(self, step: int, count: int = 1) -> int:
        """Targets on all ranks in batch `step`, or in up to `count` batches from it on. At least 1."""
        first = self._one_step(step)
        steps = min(check_integer("count", count), len(self) - step % len(self))
        return max(self._builder.count_targets(Steps(first.start, steps, first.end)), 1)

    def explain(self, step: int) -> list[dict[str, Any]]:
        """Name the file and record of every segment in this rank's rows of batch `step`."""
        stream = self._builder.stream
        everyone = self._builder.positions(self._one_step(step), range(self.global_batch_size))
        located = stream.locate(everyone, stream.datasets[0].store.prefixes[0])
        pieces, own = located.pieces, self._builder.rows
        rows = np.arange(self.global_batch_size).repeat(pieces.counts)
        segments = []
        columns = (rows, located.sources, pieces.documents, pieces.extents.lengths)
        for row, source, document, tokens in np.stack(columns, axis=1).tolist():
            if row in own:
                origin = asdict(stream.datasets[source].store.origin(document))
                place = {"row": row - own.start, "source": stream.names[source], "document": document}
                segments.append({**place, **origin, "tokens": tokens})
        return segments

    def report(self, steps: int | None = None) -> dict[str, dict[str, Any]]:
        """Each source's rows, tokens, shares and passes once `steps` batches of the pass are done; by default all."""
        done = len(self) if steps is None else check_integer("steps", steps, 0, len(self))
        stop = self._steps(done, done)
        return self._builder.stream.report(min(stop.start, stop.end))

    def _check_data(self) -> int:
        """Return the rows in an epoch; a mixture has no epochs of its own."""
        if isinstance(self.data, Blend):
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
        shuffle = self.shuffle if isinstance(self.shuffle, bool) else asdict(self.shuffle)
        return {"data": self.data.fingerprint, "seed": self.seed, "shuffle": shuffle, "has_steps": bool(self.steps)}

    def _steps_left(self, position: Position) -> int:
        if self.steps is not None:
            return self.steps - position.step
        whole, rest = divmod(self._epoch_rows - position.row, self.global_batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def _steps(self, first: int, stop: int) -> Steps:
        anchor, size = self._progress.current, self.global_batch_size
        if first < anchor.step and anchor.row != anchor.step * size:
            raise ArgumentError(
                f"Batch {first} came before the run changed its global batch size, by step {anchor.step}; "
                "ask a loader with the earlier size for it."
            )
        epoch_start = anchor.epoch * self._epoch_rows
        end = 2 * MAX_ROWS - 1 if self.steps else epoch_start + self._epoch_rows
        return Steps(epoch_start + anchor.row + (first - anchor.step) * size, stop - first, end)

    def _one_step(self, step: SupportsIndex) -> Steps:
        number = operator.index(step)
        if not -len(self) <= number < len(self):
            raise BatchIndexError(f"There is no batch {number}: the pass has {len(self):,}, numbered from 0.")
        return self._steps(number % len(self), number % len(self) + 1)

    def _deliver(self) -> Generator[Batch, None, None]:
        # The anchor is read with the first batch, since Lightning sets the epoch after it has made an iterator.
        self._progress.restart()
        steps = self._steps(self._progress.anchor.step, len(self))
        # The thread must not refer to the loader, or an abandoned iterator that the loader's owner holds would live on.
        convert = self._format.convert
        batches = (convert(batch) for batch in self._builder.batches(steps))
        with closing(prefetched(batches, self.prefetch) if self.prefetch else batches) as ready:
            yield from self._progress.follow(ready, self.global_batch_size, None if self.steps else steps.count)
