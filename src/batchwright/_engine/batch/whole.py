"""Objectives that take each document as a whole: to classify it, to embed its texts, or to continue it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchwright._engine.batch.gather import Block, Segments
from batchwright._engine.batch.labels import LabelReader
from batchwright._engine.batch.objective import Lane, Objective
from batchwright._engine.core.contents import IGNORE, MAIN
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces, RowShape

LABEL_MASK = "label_mask"


@dataclass(frozen=True)
class Texts(Objective):
    """Each row is a target. With `labels`, only the rows that have one are."""

    labels: LabelReader | None

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._inputs(segments, segments.track.name) for segments in tracks]

    def count_targets(self, segments: Segments) -> Array:
        if self.labels is None:
            return segments.borders.counts
        return _is_labelled(segments.borders.of_rows(segments.values(self.labels), np.nan)).astype(np.int64)

    def fetch_values(self, blocks: Sequence[Block]) -> None:
        if self.labels is not None:
            blocks[0].values(self.labels)

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        if self.labels is None:
            return {}
        labels = tracks[0].borders.of_rows(tracks[0].values(self.labels), np.nan)
        is_labelled = _is_labelled(labels)
        # Not NaN for scores, since a mask multiplied into the loss would not remove it.
        labels[~is_labelled] = IGNORE if self.labels.has_classes else 0
        return {"labels": labels.astype(self.dtype if self.labels.has_classes else np.float32), LABEL_MASK: is_labelled}


@dataclass(frozen=True)
class Prompts(Objective):
    """Inputs for generation, without targets."""

    @property
    def shapes(self) -> dict[str, RowShape]:
        return {MAIN: self.shape}

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._inputs(tracks[0], MAIN)]

    def count_targets(self, segments: Segments) -> Array:
        return np.zeros_like(segments.borders.counts)

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        return {MAIN: located[self.tracks[0].name].row_lengths}


def _is_labelled(labels: Array) -> Array:
    is_labelled: Array = ~np.isnan(labels if labels.ndim == 1 else labels[:, 0])
    return is_labelled
