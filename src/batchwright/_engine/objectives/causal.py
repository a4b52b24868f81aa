"""Next-token prediction: each token is predicted from those before it in its segment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwright._engine.core.collate import shift
from batchwright._engine.core.documents import Rows
from batchwright._engine.core.features import IDS, IGNORE, LOSS_MASK, Features, Track
from batchwright._engine.core.ragged import Array
from batchwright._engine.objectives.base import LABELS, NUM_TARGETS, TARGETS, Objective, Shown
from batchwright._engine.objectives.layout import Filled, Lane
from batchwright._engine.objectives.segments import Segments


class Causal(Objective):
    """`labels` are the ids in place. `targets`, with `shift`, are each token's successor, even from another row."""

    name = "causal"
    causal = True
    counted_columns: tuple[str, ...] = (LOSS_MASK,)

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single

    def setup(self, sources: Sequence[Rows]) -> None:
        """Any tracks will do."""

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._lane(segments, segments.track.name) for segments in tracks]

    def _lane(self, segments: Segments, name: str) -> Lane:
        ids = segments.columns[IDS].astype(self.dtype)
        labels = keep_only_targets(ids.copy(), segments.borders.offsets, self.scored(segments), IGNORE)
        arrays: Filled = {IDS: (ids, self.pad_id)}
        if self.for_model or not self.shift:
            arrays[LABELS] = labels, IGNORE
        if self.shift:
            arrays[TARGETS] = _successors(labels, segments), IGNORE
        return self.lane(segments, name, arrays)

    @property
    def count_keys(self) -> dict[str, str]:
        return {track.name: track.key(NUM_TARGETS) for track in self.tracks}

    @property
    def counting_rule(self) -> str | None:
        return "causal-targets" if self.shift else "causal-labels"

    def count_targets(self, segments: Segments) -> Array:
        counts = count_targets(segments.borders.offsets, self.scored(segments))
        if self.shift:
            counts[segments.continued] += segments.following(LOSS_MASK) if LOSS_MASK in segments.columns else 1
        return segments.borders.sum_by_row(counts)

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        ids = document[track.key(IDS)]
        return Shown(track.name, ids, target_mask(np.array([0, len(ids)]), document.get(track.key(LOSS_MASK))))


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


def _successors(labels: Array, segments: Segments) -> Array:
    targets = shift(labels, "left", IGNORE)
    if len(continued := segments.continued):
        following = segments.following(IDS).astype(labels.dtype)
        if LOSS_MASK in segments.columns:
            following[~segments.following(LOSS_MASK)] = IGNORE
        targets[segments.borders.offsets[continued + 1] - 1] = following
    return targets
