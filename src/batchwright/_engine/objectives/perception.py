"""Objectives whose input is one picture or one clip for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.documents import RowPieces, Rows, RowShape
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS, IGNORE, MAIN, Features, Track
from batchwright._engine.core.ragged import Array
from batchwright._engine.media.processors import PIXEL_VALUES, task_of_spec
from batchwright._engine.objectives.base import LABELS, ROW_MASK, Shown, Tensors
from batchwright._engine.objectives.layout import ATTENTION_MASK, POSITION_IDS, SEGMENT_IDS, Lane
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Segments
from batchwright._engine.objectives.supervised import DECODER, Classification, EncoderDecoder


class ImageClassification(Classification):
    """A document is one token, which stands for its picture and reaches no batch."""

    name = "image_classification"
    model_tables = ("IMAGE_CLASSIFICATION",)
    head = "ForImageClassification"
    hidden_keys = (IDS, ATTENTION_MASK, POSITION_IDS, SEGMENT_IDS)

    @classmethod
    def suits(cls, features: Features) -> bool:
        return task_of_spec(features.processor) == cls.name

    def check_model(self, model: Model) -> None:
        if not model.has_head(self.head):
            raise ArgumentError(
                f"{model.name} does not classify pictures. Use a model from AutoModelForImageClassification."
            )

    def real_rows(self, batch: Tensors) -> Any:
        """Filler has no label, and zeros as its pixels."""
        if ROW_MASK in batch:
            return batch[ROW_MASK]
        has_pixels = batch[PIXEL_VALUES].flatten(1).any(1)
        return has_pixels | batch[LABELS].ne(IGNORE).view(len(has_pixels), -1).any(1) if LABELS in batch else has_pixels


class Transcription(EncoderDecoder):
    """The encoder hears a clip, and the decoder writes its text."""

    name = "transcription"
    model_tables = ("SPEECH_SEQ_2_SEQ",)
    has_row_mask = True

    @classmethod
    def suits(cls, features: Features) -> bool:
        return task_of_spec(features.processor) == cls.name

    def setup(self, sources: Sequence[Rows]) -> None:
        if self.shape.packed or any(
            rows.stats["split_documents"] + rows.stats["truncated_documents"] for rows in sources
        ):
            raise ArgumentError(
                "A clip needs its whole text, in a row of its own. Use pad, with overflow='drop' for long texts."
            )
        assert self.media is not None
        self._start_id = self.media.processor.facts["start_id"]

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        [segments] = tracks
        decoder = self._decoder_lane(segments.columns[IDS], segments.borders, segments.documents)
        for key, filled in self.lane(segments, MAIN, {}).arrays.items():
            decoder.arrays[key if key == LOSS_WEIGHTS else f"{DECODER}_{key}"] = filled
        return [decoder]

    @property
    def shapes(self) -> dict[str, RowShape]:
        return {DECODER: replace(self.shape, side="right")}

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        return {DECODER: located[MAIN].row_lengths}

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.row_lengths

    @property
    def extra_keys(self) -> list[str]:
        return [*(f"{DECODER}_{name}" for name in self.extra_columns(MAIN)), *super().extra_keys]

    def check_model(self, model: Model) -> None:
        assert self.media is not None
        bins = self.media.processor.extractor.feature_size
        if not model.generates or getattr(model.config, "num_mel_bins", None) != bins:
            raise ArgumentError(
                f"{model.name} does not transcribe the {bins} mel bins of the store's processor. Use that processor's "
                "model, from AutoModelForSpeechSeq2Seq."
            )

    def real_rows(self, batch: Tensors) -> Any:
        return batch[LABELS].ne(IGNORE).any(1)

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        return Shown(LABELS, document[IDS], np.ones(len(document[IDS]), bool))
