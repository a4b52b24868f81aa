"""From located pieces to arrays. Rows are located many steps at a time, and tokens read one batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import pad_flat, padded_width, real_mask
from batchwright._engine.collate.segmenting import number_segments, segment_tokens
from batchwright._engine.collate.shifting import shift
from batchwright._engine.core.dataset import IGNORE, Documents, RowShape
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.loading.stream import Located


@dataclass(frozen=True, slots=True)
class BatchSpec:
    shape: RowShape
    pad_id: int
    labels: bool
    targets: bool
    first_position: int
    dtype: type[np.signedinteger[Any]]


class _Column:
    """One column's values for every piece of a block."""

    def __init__(self, views: list[memoryview], view_numbers: Array, starts: Array, lengths: Array) -> None:
        stops, sizes = starts + lengths, np.array([len(view) for view in views])
        if starts.min() < 0 or lengths.min() < 1 or (stops > sizes[view_numbers]).any():
            raise StoreError("A store or its saved plan is damaged: a row lies outside its shard. Run verify on it.")
        self._views = np.fromiter(views, object)[view_numbers]
        # Walking a memoryview is cheaper than making a list of its numbers.
        self._starts, self._stops = starts.data, stops.data
        self._dtype = np.dtype(views[0].format) if len({view.format for view in views}) == 1 else None

    def read(self, first: int, last: int) -> Array:
        places = zip(self._views[first:last].tolist(), self._starts[first:last], self._stops[first:last], strict=True)
        runs = [view[start:stop] for view, start, stop in places]
        if self._dtype is None:
            return np.concatenate([np.zeros(0, np.int32), *runs])
        return np.frombuffer(b"".join(runs), self._dtype)

    def following(self, pieces: Array) -> Array:
        """The value just after each of `pieces`."""
        return np.array([self._views[piece][self._stops[piece]] for piece in pieces.tolist()], np.int64)


class Block:
    """Consecutive rows of the stream, or one side of them for preference data."""

    def __init__(self, located: Located, stores: Sequence[Documents], prefix: str, spec: BatchSpec) -> None:
        pieces, self._spec = located.pieces, spec
        self._lengths, self._continued = pieces.extents.lengths, pieces.continued
        self._first_pieces = offsets_of(pieces.counts)
        self._first_tokens = offsets_of(self._lengths)
        self._row_lengths = np.diff(self._first_tokens[self._first_pieces])
        self._segment_numbers = number_segments(pieces.counts).astype(spec.dtype)
        self._columns = _open_columns(located, stores, prefix)

    @property
    def piece_count(self) -> int:
        return len(self._lengths)

    def width(self, start: int, stop: int) -> int:
        shape = self._spec.shape
        if shape.length is not None and (shape.packed or shape.fixed):
            return shape.length
        return padded_width(int(self._row_lengths[start:stop].max()), shape.multiple_of)

    def count_targets(self, start: int, stop: int) -> int:
        first, last = self._first_pieces[start], self._first_pieces[stop]
        borders = self._first_tokens[first : last + 1] - self._first_tokens[first]
        continued = first + np.flatnonzero(self._continued[first:last] & self._spec.targets)
        if (masks := self._columns.get("loss_mask")) is None:
            return int(borders[-1] - (last - first)) + len(continued)
        mask = masks.read(first, last)
        return int(np.count_nonzero(mask) - np.count_nonzero(mask[borders[:-1]]) + masks.following(continued).sum())

    def build(self, start: int, stop: int, width: int) -> dict[str, Array]:
        """The arrays for rows `start` to `stop`."""
        spec, side = self._spec, self._spec.shape.side
        first, last = self._first_pieces.item(start), self._first_pieces.item(stop)
        row_lengths = self._row_lengths[start:stop].tolist()
        borders = self._first_tokens[first : last + 1] - self._first_tokens[first]
        values = {name: column.read(first, last) for name, column in self._columns.items()}
        shape = (stop - start, width)
        is_full = borders[-1] == shape[0] * width

        def padded(fresh: Array, fill: int) -> Array:
            # Most batches of a large packed store need no padding, and so no second copy.
            rows: Array = fresh.reshape(shape) if is_full else pad_flat(fresh, row_lengths, width, fill, side)
            return rows

        ids, mask = values.pop("input_ids").astype(spec.dtype), values.pop("loss_mask", None)
        batch = {"input_ids": padded(ids, spec.pad_id)}
        labels = ids.copy()
        if mask is not None:
            labels[~mask] = IGNORE
        labels[borders[:-1]] = IGNORE
        if spec.labels:
            batch["labels"] = padded(labels, IGNORE)
        if spec.targets:
            batch["targets"] = padded(self._targets(labels, first, last, borders), IGNORE)
        segments, positions = segment_tokens(borders, self._lengths[first:last], self._segment_numbers[first:last])
        batch["position_ids"] = padded(positions + spec.first_position if spec.first_position else positions, 0)
        batch["segment_ids"] = padded(segments, 0)
        if not spec.shape.packed:
            # A filler row attends to one token, which keeps its softmax finite.
            batch["attention_mask"] = real_mask(np.maximum(row_lengths, 1), width, side).astype(spec.dtype)
        return batch | {name: pad_flat(flat, row_lengths, width, 0, side) for name, flat in values.items()}

    def _targets(self, labels: Array, first: int, last: int, borders: Array) -> Array:
        targets = shift(labels, "left", IGNORE)
        continued = np.flatnonzero(self._continued[first:last])
        if len(continued):
            following = self._columns["input_ids"].following(first + continued)
            if "loss_mask" in self._columns:
                following[self._columns["loss_mask"].following(first + continued) == 0] = IGNORE
            targets[borders[continued + 1] - 1] = following
        return targets


def _open_columns(located: Located, stores: Sequence[Documents], prefix: str) -> dict[str, _Column]:
    extents = located.pieces.extents
    stride = int(extents.shards.max()) + 1
    keys = located.sources * stride + extents.shards
    used = np.bincount(keys) > 0
    view_numbers = (used.cumsum() - 1)[keys]
    shards = [(stores[key // stride], key % stride) for key in np.flatnonzero(used).tolist()]
    columns = {}
    for name in dict.fromkeys(name for store in stores for name in store.dtypes if name.startswith(prefix)):
        stored = np.array([name in store.dtypes for store in stores])
        # Only a loss mask can be missing from a source, and then every token is a target.
        all_true = np.ones(0 if stored.all() else extents.lengths.max() + 1, bool).data
        views = [store.view(name, shard) if name in store.dtypes else all_true for store, shard in shards]
        starts = extents.starts if stored.all() else extents.starts * stored[located.sources]
        columns[name.removeprefix(prefix)] = _Column(views, view_numbers, starts, extents.lengths)
    return columns
