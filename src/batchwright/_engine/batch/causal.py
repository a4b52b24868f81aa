"""The causal objective: each token is predicted from those before it in its segment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Segments
from batchwright._engine.batch.objective import NUM_TARGETS, Lane, Objective
from batchwright._engine.collate.shifting import shift
from batchwright._engine.core.contents import ANSWERS, IDS, IGNORE, LOSS_MASK, MAIN
from batchwright._engine.core.ragged import Array, ranges
from batchwright._engine.core.rows import RowShape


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
class Causal(Objective):
    """`labels` are the ids in place, and `targets` each token's successor, which may lie in another row."""

    labels: bool
    targets: bool

    counted_columns = (LOSS_MASK,)

    @property
    def counting_rule(self) -> str:
        return "causal-targets" if self.targets else "causal-labels"

    @property
    def count_keys(self) -> dict[str, str]:
        return {track.name: track.key(NUM_TARGETS) for track in self.tracks}

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._lane(segments, segments.track.name) for segments in tracks]

    def count_targets(self, segments: Segments) -> Array:
        counts = count_targets(segments.borders.offsets, self._loss_mask(segments))
        if self.targets:
            counts[segments.continued] += segments.following(LOSS_MASK) if LOSS_MASK in segments.columns else 1
        return segments.borders.sum_by_row(counts)

    def _loss_mask(self, segments: Segments) -> Array | None:
        """The stored one, less the tokens that a window has only as context."""
        stored, offsets = segments.columns.get(LOSS_MASK), segments.borders.offsets
        if not self.shape.context:
            return stored
        mask = np.ones(offsets[-1], bool) if stored is None else stored.copy()
        later_windows = offsets[:-1][segments.pieces.starts > 0]
        mask[later_windows[:, None] + np.arange(self.shape.context)] = False
        return mask

    def _lane(self, segments: Segments, name: str) -> Lane:
        ids = segments.columns[IDS]
        labels = keep_only_targets(ids.astype(self.dtype), segments.borders.offsets, self._loss_mask(segments), IGNORE)
        arrays = {IDS: (ids.astype(self.dtype), self.pad_id)}
        if self.labels:
            arrays["labels"] = labels, IGNORE
        if self.targets:
            arrays["targets"] = _successors(labels, segments), IGNORE
        return Lane.of(segments, name, arrays)


@dataclass(frozen=True)
class PackedPairs(Causal):
    """Both sides of each preference pair in one lane. A row's odd segments are chosen, and its even ones rejected."""

    @property
    def shapes(self) -> dict[str, RowShape]:
        return {MAIN: self.shape}

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        by_name = {segments.track.name: segments for segments in tracks}
        chosen, rejected = (self._lane(by_name[name], MAIN) for name in ANSWERS)
        first, second = chosen.borders, rejected.borders
        starts = np.stack([first.offsets[:-1], first.offsets[-1] + second.offsets[:-1]], axis=1).ravel()
        lengths = np.stack([first.lengths, second.lengths], axis=1).ravel()
        order = ranges(starts, lengths)
        arrays = {
            key: (np.concatenate([values, rejected.arrays[key][0]])[order], fill)
            for key, (values, fill) in chosen.arrays.items()
        }
        return [Lane(MAIN, Borders.of(2 * first.counts, lengths), chosen.documents.repeat(2), arrays)]


def _successors(labels: Array, segments: Segments) -> Array:
    targets = shift(labels, "left", IGNORE)
    if len(continued := segments.continued):
        following = segments.following(IDS).astype(labels.dtype)
        if LOSS_MASK in segments.columns:
            following[~segments.following(LOSS_MASK)] = IGNORE
        targets[segments.borders.offsets[continued + 1] - 1] = following
    return targets
