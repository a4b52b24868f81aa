"""The masked-LM objective. Its noise is part of what a run trains on, so it may never change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwright._engine.batch.gather import Segments
from batchwright._engine.batch.noise import MaskedLM
from batchwright._engine.batch.objective import Lane, Objective
from batchwright._engine.core.contents import IDS, IGNORE, LOSS_MASK, MAIN
from batchwright._engine.core.permutation import derive_keys
from batchwright._engine.core.ragged import Array, ranges


@dataclass(frozen=True)
class Masked(Objective):
    """The tables are indexed by token id, and their last entries stand for all larger ids.

    A token goes on with a word if `joins_left` has it, and `joins_right` has the token before.
    """

    noise: MaskedLM
    mask_id: int
    is_ordinary: Array
    random_ids: Array
    joins_left: Array | None
    joins_right: Array | None

    counted_columns = (IDS, LOSS_MASK)
    is_noisy = True

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        [segments] = tracks
        chosen, keys = self._choose(segments)
        ids = segments.columns[IDS].astype(self.dtype)
        labels = np.full_like(ids, IGNORE)
        labels[chosen] = ids[chosen]
        fates = keys >> np.uint64(32)
        masked_below = _below(self.noise.mask_share, 32)
        is_random = (fates >= masked_below) & (fates < _below(self.noise.mask_share + self.noise.random_share, 32))
        ids[chosen[fates < masked_below]] = self.mask_id
        if is_random.any():
            picks = keys[is_random].astype(np.uint32) % len(self.random_ids)
            ids[chosen[is_random]] = self.random_ids[picks]
        return [Lane.of(segments, MAIN, {IDS: (ids, self.pad_id), "labels": (labels, IGNORE)})]

    def count_targets(self, segments: Segments) -> Array:
        chosen, _ = self._choose(segments)
        return segments.borders.sum_by_row(np.diff(chosen.searchsorted(segments.borders.offsets)))

    def _choose(self, segments: Segments) -> tuple[Array, Array]:
        """The indices of the chosen tokens, and a random number for each."""
        ids, lengths = segments.columns[IDS], segments.borders.lengths
        places = ranges(segments.pieces.starts, lengths)
        deciding = places[self._word_starts(segments)] if self.noise.whole_word else places
        draws = derive_keys(segments.noise_keys.repeat(lengths), deciding)
        chosen = np.flatnonzero(draws >> np.uint64(11) < _below(self.noise.rate, 53))
        chosen = chosen[self.is_ordinary.take(ids[chosen], mode="clip")]
        if LOSS_MASK in segments.columns:
            chosen = chosen[segments.columns[LOSS_MASK][chosen]]
        return chosen, derive_keys(draws[chosen], places[chosen])

    def _word_starts(self, segments: Segments) -> Array:
        """For each token, the index of its word's first."""
        assert self.joins_left is not None and self.joins_right is not None
        ids = segments.columns[IDS]
        goes_on = self.joins_left.take(ids, mode="clip")
        goes_on[1:] &= self.joins_right.take(ids[:-1], mode="clip")
        goes_on[segments.borders.offsets[:-1]] = False
        starts: Array = np.maximum.accumulate(np.arange(len(ids)) * ~goes_on)
        return starts


def _below(chance: float, bits: int) -> np.uint64:
    """A random number of so many bits lies below this with that chance."""
    return np.uint64(round(chance * 2**bits))
