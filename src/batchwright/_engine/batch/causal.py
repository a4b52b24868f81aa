"""The causal objective: each token is predicted from those before it in its segment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.gather import Segments
from batchwright._engine.batch.objective import Lane
from batchwright._engine.collate.shifting import shift
from batchwright._engine.core.contents import IDS, IGNORE, LOSS_MASK
from batchwright._engine.core.ragged import Array


def keep_only_targets(values: Array, offsets: Array, loss_mask: Array | None, blank: int) -> Array:
    """Overwrite with `blank` each of `values` whose token is no target. Segments begin at `offsets`.

    This is the rule: a target is a token that the loss mask marks, if there is one, and that is not the first of its
    segment, which nothing comes before to predict.
    """
    if loss_mask is not None:
        np.putmask(values, ~loss_mask, blank)
    starts = offsets[:-1]
    # Empty segments at the very end have no token to blank.
    values[starts if len(starts) and starts.item(-1) < len(values) else starts[starts < len(values)]] = blank
    return values


def target_mask(offsets: Array, loss_mask: Array | None) -> Array:
    """True for each target."""
    marked = np.ones(offsets[-1], bool) if loss_mask is None else loss_mask.copy()
    return keep_only_targets(marked, offsets, None, False)


def count_targets(offsets: Array, loss_mask: Array | None) -> Array:
    """For each segment."""
    counts = np.diff(offsets)
    filled = counts > 0
    if loss_mask is None:
        counts -= filled  # The same as below, without a pass over the tokens.
    else:
        counts[filled] = np.add.reduceat(target_mask(offsets, loss_mask), offsets[:-1][filled], dtype=np.int32)
    return counts


@dataclass(frozen=True)
class Causal:
    """`labels` are the ids in place, and `targets` each token's successor, which may lie in another row."""

    labels: bool
    targets: bool
    pad_id: int
    dtype: type[np.signedinteger[Any]]

    counted_columns = (LOSS_MASK,)

    @property
    def counting_rule(self) -> str:
        return "causal-targets" if self.targets else "causal-labels"

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._lane(segments) for segments in tracks]

    def count_targets(self, segments: Segments) -> Array:
        counts = count_targets(segments.borders.offsets, segments.columns.get(LOSS_MASK))
        if self.targets:
            counts[segments.continued] += segments.following(LOSS_MASK) if LOSS_MASK in segments.columns else 1
        return segments.borders.sum_by_row(counts)

    def _lane(self, segments: Segments) -> Lane:
        columns = segments.columns
        ids = columns[IDS].astype(self.dtype)
        labels = keep_only_targets(
            columns[IDS].astype(self.dtype), segments.borders.offsets, columns.get(LOSS_MASK), IGNORE
        )
        arrays = {IDS: (ids, self.pad_id)}
        if self.labels:
            arrays["labels"] = labels, IGNORE
        if self.targets:
            arrays["targets"] = _successors(labels, segments), IGNORE
        for name, values in columns.items():
            if name not in (IDS, LOSS_MASK):
                arrays[name] = values.copy(), 0
        return Lane(segments.track, segments.borders, arrays)


def _successors(labels: Array, segments: Segments) -> Array:
    targets = shift(labels, "left", IGNORE)
    if len(continued := segments.continued):
        following = segments.following(IDS).astype(labels.dtype)
        if LOSS_MASK in segments.columns:
            following[~segments.following(LOSS_MASK)] = IGNORE
        targets[segments.borders.offsets[continued + 1] - 1] = following
    return targets
