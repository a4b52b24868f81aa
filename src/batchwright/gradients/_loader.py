"""`GradientLoader`: rows of one label each, in the order of a `Loader`; and computing rows ahead."""

import operator
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchwright._engine.core.errors import (
    ArgumentError,
    BatchIndexError,
    brief,
    check_choice,
    check_integer,
    counted,
    warn,
)
from batchwright._engine.core.hashing import hash_json, make_key, permute
from batchwright._engine.core.ragged import Array, group_indices, offsets_of
from batchwright._engine.loader.loader import Loader, cursor_of
from batchwright._engine.loader.prefetch import prefetched
from batchwright._engine.loader.ranks import Ranks, check_ranks_agree, refuse_a_dataloader
from batchwright._engine.loader.steps import Pass, Place
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.store import from_tokens
from batchwright.gradients._dataset import GradientTrainingDataset
from batchwright.gradients._model import autocasts
from batchwright.gradients._pairs import Pairs, StoredPairs, labels_of


class GradientLoader:
    """Gradient rows whose order depends on the pairs, the seed and the step alone, as a `Loader`'s batches do.

    All pairs of a global batch have one label. Rank r gets the row that is made from the r-th slice of them.

    Args:
        dataset: The dataset that computes the rows. Its batch size plays no part.
        global_batch_size: Pairs in a batch, over all ranks.
        seed, shuffle, steps, rank, world_size: As for a `Loader`.
        drop_last: Leave out the pairs of each label that fill no batch; `dropped_pairs` counts them. With False, other
            pairs of that label fill it; `repeated_pairs` counts those.
        balance: Let the labels take turns, so that each has the same number of batches. The pairs of a rarer label
            then come several times in an epoch; `repeated_pairs` counts that.
        regroup: Put the pairs into new batches in each epoch. False shuffles them once, so that a cache can hit.
        prefetch: Rows to compute ahead on a thread.

    Examples:
        >>> loader = GradientLoader(GradientTrainingDataset(pairs, creator), 32, steps=1000)
        >>> for row in loader:
        ...     train(row["source"], row["target"])
    """

    batch_sampler = None  # Lightning reads it wherever it finds a `sampler`.

    def __init__(
        self,
        dataset: GradientTrainingDataset,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        steps: int | None = None,
        drop_last: bool = True,
        balance: bool = False,
        regroup: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 0,
    ) -> None:
        if not isinstance(dataset, GradientTrainingDataset):
            raise ArgumentError(f"dataset is {brief(dataset)}; give a GradientTrainingDataset.")
        for name, flag in {"shuffle": shuffle, "drop_last": drop_last, "balance": balance, "regroup": regroup}.items():
            check_choice(name, flag, (False, True))
        self.dataset, self.regroup, self.prefetch = dataset, regroup, check_integer("prefetch", prefetch, 0)
        self.global_batch_size = size = check_integer("global_batch_size", global_batch_size)
        self._ranks, self._made_in = Ranks(rank, world_size), os.getpid()
        if not self._ranks.are_pending:
            self._slots()
        classes = _classes(dataset.training_data)
        self._members = [members for _, members in group_indices(classes)]
        counts = np.bincount(classes)
        _check_counts(counts, size, drop_last)
        batches = counts // size if drop_last else -(-counts // size)
        # The labels that take turns, if they do.
        self._turns = np.flatnonzero(batches).tolist() if balance else []
        batches[self._turns] = batches.max()
        self._first_batches = offsets_of(batches)
        self.dropped_pairs = int((counts - batches * size).clip(0).sum())
        self.repeated_pairs = int((batches * size - counts).clip(0).sum())
        # A loader orders the batches, each of which it takes for a row. The first row's ids are a hash of all that
        # decides their pairs, so that it refuses the state of another run.
        settings = [size, drop_last, regroup, *(["balance"] if balance else [])]
        digest = hash_json([_content(dataset.training_data), classes.tolist(), *settings])
        rows = from_tokens([list(bytes.fromhex(digest)), *np.zeros((self._first_batches[-1] - 1, 1), np.int64)])
        self._order = Loader(pad(rows), 1, seed=seed, shuffle=shuffle, steps=steps, rank=0, world_size=1)

    def __len__(self) -> int:
        """Rows in the whole pass, the same on all ranks."""
        return len(self._order)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        refuse_a_dataloader(self._made_in)
        return cursor_of(self._order).loop(self._rows_from)

    def __getitem__(self, step: int) -> dict[str, Any]:
        """Compute row `step` of the pass, and move nothing."""
        refuse_a_dataloader(self._made_in)
        return self.dataset._row_of(self.indices(step), step % len(self))

    @property
    def step(self) -> int:
        """The number of the next row, as the state has it."""
        return self._order.step

    @property
    def epoch(self) -> int:
        """The epoch of the next row, as the state has it. It stays 0 with `steps`."""
        return self._order.epoch

    @property
    def sampler(self) -> Self:
        """The loader itself, for scripts that call `loader.sampler.set_epoch`."""
        return self

    def indices(self, step: int) -> list[int]:
        """The places in the training data of this rank's pairs at `step`. Nothing is computed."""
        if not -len(self) <= operator.index(step) < len(self):
            raise BatchIndexError(f"There is no row {step}: the pass has {len(self):,}, numbered from 0.")
        return self._indices(cursor_of(self._order).current, self._slots(), step % len(self))

    def seek(self, step: int) -> None:
        """Make `step` the next row of this pass."""
        self._order.seek(step)

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of another epoch. With `steps` this moves nothing."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the consumer stands, as small JSON. It is the same on all ranks."""
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any world size. The pairs and `global_batch_size` must be the same."""
        try:
            self._order.load_state_dict(state)
        except ArgumentError as error:
            error.add_note("A GradientLoader's data is its pairs, global_batch_size, drop_last, balance and regroup.")
            raise

    def _slots(self) -> Array:
        """This rank's places in a global batch."""
        return np.array(self._ranks.slots(self.global_batch_size))

    def _rows_from(self, place: Place) -> Generator[dict[str, Any], None, None]:
        slots, steps = self._slots(), range(place.step, len(place.current))

        def compute(step: int) -> dict[str, Any]:
            return self.dataset._row_of(self._indices(place.current, slots, step), step)

        self._ranks.check_tasks_are_joined()
        rows = _computed_ahead(compute, steps, self.prefetch) if self.prefetch else (compute(step) for step in steps)
        with closing(rows):
            yield from islice(rows, 1)
            check_ranks_agree(self._ranks, place)
            yield from rows

    def _indices(self, current: Pass, slots: Array, step: int) -> list[int]:
        position = current.start_of(step)
        [draw] = cursor_of(self._order).stream.draw(np.array([position]))
        if self._turns:
            batch, turn = divmod(position % int(self._first_batches[-1]), len(self._turns))
            label = self._turns[turn]
            if self._order.shuffle:
                key = make_key(self._order.seed, "batches of a label", label, int(draw.epochs[0]))
                batch = permute(np.array([batch]), int(self._first_batches[-1]) // len(self._turns), key)[0]
        else:
            label = int(self._first_batches.searchsorted(draw.rows[0], side="right")) - 1
            batch = draw.rows[0] - self._first_batches[label]
        members = self._members[label]
        places = (batch * self.global_batch_size + slots) % len(members)
        if self._order.shuffle:
            epoch = int(draw.epochs[0]) if self.regroup else 0
            places = permute(places, len(members), make_key(self._order.seed, "pairs of a label", label, epoch))
        indices: list[int] = members[places].tolist()
        return indices


def _classes(data: Sequence[Mapping[str, Any]]) -> Array:
    """Number the items' labels, in the order in which they first come."""
    numbers = dict[object, int]()
    hashable = (
        tuple(label if isinstance(label, int | float) else repr(label) for label in both) for both in labels_of(data)
    )
    return np.array([numbers.setdefault(both, len(numbers)) for both in hashable], np.int64)


def _content(data: object) -> str | None:
    """The fingerprint of the builders' pairs. Other data may be costly to read, or be masked anew on each read."""
    if isinstance(data, Pairs):
        return data.to_store().fingerprint
    return data.store.fingerprint if isinstance(data, StoredPairs) else None


def _check_counts(counts: Array, size: int, drop_last: bool) -> None:
    if not len(counts):
        raise ArgumentError("The dataset has no pairs; give at least one.")
    if drop_last and counts.max() < size:
        raise ArgumentError(
            f"global_batch_size is {size}, but no label has more than {counted(int(counts.max()), 'pair')}; "
            "lower it, or give drop_last=False."
        )
    if drop_last and (rare := counts[counts < size]).size:
        warn(
            f"{counted(int(rare.sum()), 'pair')} will never be used, since fewer than {size} have the same label. "
            "Lower global_batch_size, or give drop_last=False."
        )


class PreComputedTrainingDataset(IterableDataset[Any]):
    """The rows of a dataset in order, computed ahead on one thread.

    An error reaches the consumer in place of its row, and the thread ends with the iterator.

    Args:
        dataset: A `GradientTrainingDataset`, or any other sequence.
        buffer_size: How many rows are computed ahead.

    Examples:
        >>> for row in PreComputedTrainingDataset(GradientTrainingDataset(pairs, creator), buffer_size=2):
        ...     train(row["source"], row["target"])
    """

    def __init__(self, dataset: Any, *, buffer_size: int = 1) -> None:
        if hasattr(type(dataset), "set_epoch") and hasattr(type(dataset), "load_state_dict"):
            raise ArgumentError("dataset is a loader, whose state would not follow its rows; give it prefetch instead.")
        self.dataset, self.buffer_size = dataset, check_integer("buffer_size", buffer_size)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        numbers = range(len(self))
        if (worker := get_worker_info()) is not None:
            numbers = numbers[worker.id :: worker.num_workers]  # Or else every worker would give every row.
        return _computed_ahead(self.dataset.__getitem__, numbers, self.buffer_size)


def _computed_ahead(compute: Callable[[int], Any], numbers: Iterable[int], ahead: int) -> Generator[Any, None, None]:
    """Compute rows on a thread. A row may be as large as a model, so none is begun while `ahead` are waiting."""
    room, stopped = threading.Semaphore(ahead), threading.Event()
    casts = autocasts()  # They are a setting of the consumer's thread.

    def rows() -> Iterator[Any]:
        for number in numbers:
            room.acquire()
            if stopped.is_set():
                return
            with ExitStack() as stack:
                for kind, dtype in casts.items():
                    stack.enter_context(torch.autocast(kind, dtype))
                row = compute(number)
            yield row
            del row

    def stop() -> None:
        stopped.set()
        room.release()

    with closing(prefetched(rows(), ahead, stop)) as ready:
        for row in ready:
            room.release()
            yield row
