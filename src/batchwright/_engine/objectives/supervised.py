"""Objectives that take each document as a whole: to embed, classify, continue, translate or transcribe it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from batchwright._engine.core.collate import shift
from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.documents import RowPieces, Rows, RowShape, Side
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import (
    IDS,
    IGNORE,
    LABEL,
    MAIN,
    PROMPT,
    SOURCE,
    TARGET,
    TOKEN_TYPES,
    Features,
    Track,
)
from batchwright._engine.core.ragged import Array
from batchwright._engine.media.processors import PIXEL_VALUES, task_of_spec
from batchwright._engine.objectives.base import LABEL_MASK, LABELS, NUM_TARGETS, ROW_MASK, Objective, Shown, Tensors
from batchwright._engine.objectives.layout import ATTENTION_MASK, DOCUMENT_IDS, POSITION_IDS, SEGMENT_IDS, Filled, Lane
from batchwright._engine.objectives.model import Model, check_head, check_predicts_tokens
from batchwright._engine.objectives.segments import Borders, Segments, ValueReader
from batchwright._engine.objectives.values import LabelReader, has_value

DECODER = "decoder"


class WholeRows(Objective):
    """A task that leaves the tokens as they are. A target is a row, or with `label_mask` a labelled one."""

    takes_windows = False
    counted_columns: tuple[str, ...] = ()
    has_row_mask = True
    weights_rows = True
    is_checkable = False

    def setup(self, sources: Sequence[Rows]) -> None:
        """Any tracks will do."""

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        named = zip(tracks, self.lane_tracks, strict=True)
        return [self.input_lane(segments, lane) for segments, lane in named]

    def check_model(self, model: Model) -> None:
        """Any model will do, where the user's code decides what to make of its outputs."""

    def padding_side(self, model: Model) -> Side | None:
        # An encoder reads a whole row's meaning from its first place.
        return "right" if model.has_decoder or model.is_encoder else None

    def targets_in(self, batch: Tensors) -> Any:
        if LABEL_MASK in batch:
            return batch[LABEL_MASK].sum()
        # Where labels cannot say so themselves, rows without one were left out, or else the labels were.
        return self.real_rows(batch).sum() * (self.label_keys[0] in batch)

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        return [Shown(lane, segment[IDS], np.zeros(len(segment[IDS]), bool))]

    def _weighted_mean(self, losses: Any, batch: Tensors) -> Any:
        """The mean of the rows' losses, each times its weight."""
        return (losses * batch.get(LOSS_WEIGHTS, 1)).sum() / self.targets_in(batch).clamp(min=1)


class Texts(WholeRows):
    """Several texts in a document, as for embeddings. A role with a list of texts has an axis more."""

    name = "texts"
    head: ClassVar[str] = "ForSequenceClassification"  # How the name of a model with classes ends.
    model_has_loss = False

    @classmethod
    def suits(cls, features: Features) -> bool:
        return True

    def setup(self, sources: Sequence[Rows]) -> None:
        self.labels = LabelReader.of([rows.documents for rows in sources])
        self.can_ignore_labels = self.labels is None or self.labels.has_classes
        self._depths = {
            track.name: max(1, *(rows.stats["most_texts"][track.name] for rows in sources))
            for track in self.tracks
            if sources[0].documents.features.lengths_field(track.name)
        }

    def depth(self, lane: str) -> int:
        return self._depths.get(lane, 0)

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        lengths = super().row_lengths(located)
        for lane in self._depths:
            rows = np.arange(len(lengths[lane])).repeat(located[lane].counts)
            lengths[lane] = np.zeros_like(lengths[lane])
            np.maximum.at(lengths[lane], rows, located[lane].pieces.lengths)
        return lengths

    @property
    def readers(self) -> list[ValueReader]:
        return super().readers + ([self.labels] if self.labels else [])

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        values = {
            segments.track.key("mask"): np.arange(depth) < segments.borders.counts[:, None]
            for segments in tracks
            if (depth := self.depth(segments.track.name))
        }
        if self.labels is None:
            return values
        labels, is_labelled = self._row_labels(tracks[0], self.labels)
        # Not NaN for scores, since a mask multiplied into the loss would not remove it.
        labels[~is_labelled] = IGNORE if self.labels.has_classes else 0
        labels = labels.astype(self.dtype if self.labels.has_classes else np.float32)
        return values | {LABELS: labels, LABEL_MASK: is_labelled}

    def count_targets(self, segments: Segments) -> Array:
        if self.labels is None:
            return segments.borders.counts
        return self._row_labels(segments, self.labels)[1].astype(np.int64)

    @staticmethod
    def _row_labels(segments: Segments, reader: LabelReader) -> tuple[Array, Array]:
        """The rows' labels, and which rows have one."""
        labels = segments.borders.of_rows(segments.values(reader), np.nan)
        return labels, ~np.isnan(labels if labels.ndim == 1 else labels[:, 0])

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        if self.labels and model.has_head(self.head):
            self.labels = self.labels.numbered_as(model)

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        unwanted = {f"{lane}_{key}" for lane in self.shapes for key in (POSITION_IDS, SEGMENT_IDS, TOKEN_TYPES)}
        return super().model_inputs({key: array for key, array in arrays.items() if key not in unwanted})

    def targets_in(self, batch: Tensors) -> Any:
        if self.labels is None:
            return self.real_rows(batch).sum()
        return batch[LABELS].ne(IGNORE).sum() if self.labels.has_classes else super().targets_in(batch)

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        if in_trainer and IDS in inspect.signature(model.forward).parameters:
            raise ArgumentError(
                f"{type(model).__name__} takes {IDS}, but these batches have "
                f"{[track.key(IDS) for track in self.tracks]}. Override compute_loss, and run the model on each text "
                "in it."
            )
        if not in_trainer and type(model).__module__.startswith("transformers."):
            raise self.no_loss(model, "the mean loss of its rows")


class Classification(Texts):
    """One text or pair, with a class, a score or a vector as its label."""

    name = "classification"
    model_tables = ("SEQUENCE_CLASSIFICATION",)
    model_has_loss = True
    _problem_type: str | None = None

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single and has_value(features, LABEL)

    def setup(self, sources: Sequence[Rows]) -> None:
        if self.shape.packed or any(rows.stats["split_documents"] for rows in sources):
            raise ArgumentError(
                "A label belongs to a whole document, so each needs one row of its own. "
                "Use pad, with overflow='truncate' for long documents and group_by_length=True to save padding."
            )
        super().setup(sources)

    def check_has_targets(self) -> None:
        if self.labels is None:
            raise ArgumentError("No document of train_dataset has a label. Give prepare columns={'label': ...}.")

    def check_model(self, model: Model) -> None:
        check_head(model, self.head, "predicts tokens, but these batches have one label for each row")

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        self._problem_type = getattr(model.config, "problem_type", None)
        if self.labels and model.has_head(self.head) and not own_loss:
            self.labels.check_head(model)

    def targets_in(self, batch: Tensors) -> Any:
        return super().targets_in(batch) * (self.labels is not None)

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        """A classifier has one."""

    def loss(self, outputs: Any, batch: Tensors) -> Any:
        """The loss that transformers would choose, with each row's weight."""
        from torch.nn import functional

        logits, labels = outputs.logits.float(), batch[LABELS]
        if not labels.is_floating_point():
            return self._weighted_mean(functional.cross_entropy(logits, labels, reduction="none"), batch)
        is_regression = self._problem_type == "regression" if self._problem_type else logits.shape[1] == 1
        loss = functional.mse_loss if is_regression else functional.binary_cross_entropy_with_logits
        return self._weighted_mean(loss(logits, labels.view_as(logits), reduction="none").mean(1), batch)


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
        """A filler row has no label, and zeros as its pixels."""
        if ROW_MASK in batch:
            return batch[ROW_MASK]
        has_pixels = batch[PIXEL_VALUES].flatten(1).any(1)
        return has_pixels | batch[LABELS].ne(IGNORE).view(len(has_pixels), -1).any(1) if LABELS in batch else has_pixels


class Prompts(WholeRows):
    """Inputs for generation, without targets."""

    name = "prompt"
    lane_tracks = MappingProxyType({MAIN: PROMPT})
    default_side = "left"
    model_tables = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
    model_has_loss = False
    generates = True

    @classmethod
    def suits(cls, features: Features) -> bool:
        return [track.name for track in features.tracks] == [PROMPT] and not has_value(features, LABEL)

    def check_has_targets(self) -> None:
        raise ArgumentError("Prompts have no targets to train on. Prepare them with their answers, as a completion.")

    def count_targets(self, segments: Segments) -> Array:
        return np.zeros_like(segments.borders.counts)

    def padding_side(self, model: Model) -> Side | None:
        return "right" if model.has_decoder else "left"

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return super().model_inputs({key: array for key, array in arrays.items() if key != POSITION_IDS})


class EncoderDecoder(Objective):
    """A task whose labels have a lane of their own, for a decoder. With `shift`, its inputs are in the batch too.

    Each segment's inputs begin with the model's start token, or without a model with the pad id, as for T5. For mBART
    they begin with the last of the segment's labels.
    """

    takes_windows = False
    counted_columns = ()
    model_tables = ("SEQ_TO_SEQ_CAUSAL_LM",)
    is_checkable = False
    model_reads_labels = True
    _start_id: int | None = None
    _starts_with_last = False

    def _decoder_lane(self, targets: Array, borders: Borders, documents: Array) -> Lane:
        labels = targets.astype(self.dtype)
        arrays: Filled = {LABELS: (labels, IGNORE)}
        if self.shift:
            inputs = shift(labels, "right", self.pad_id)
            filled, start_id = borders.lengths > 0, self.pad_id if self._start_id is None else self._start_id
            firsts = labels[borders.offsets[1:][filled] - 1] if self._starts_with_last else start_id
            inputs[borders.offsets[:-1][filled]] = firsts
            arrays[f"{DECODER}_{IDS}"] = inputs, self.pad_id
        return Lane(DECODER, borders, documents, arrays)

    def key_of(self, lane: str, column: str) -> str:
        return column if column in (LABELS, LOSS_WEIGHTS) else super().key_of(lane, column)

    def lane_of(self, key: str) -> str:
        return DECODER if key in (LABELS, LOSS_WEIGHTS) else super().lane_of(key)

    def check_model(self, model: Model) -> None:
        if not model.has_decoder and (model.generates or model.has_head("ForMaskedLM")):
            raise ArgumentError(
                f"{model.name} has no decoder of its own for these batches' labels. Use a model from "
                "AutoModelForSeq2SeqLM, or prepare the data with schema='completion' for a causal model."
            )
        check_predicts_tokens(model)

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        if self.shift:
            self._start_id = model.decoder_start()
            self._starts_with_last = self._start_id is None

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        of_decoder = (POSITION_IDS, SEGMENT_IDS, ATTENTION_MASK, DOCUMENT_IDS, TOKEN_TYPES)
        unwanted = {POSITION_IDS, *(f"{DECODER}_{key}" for key in of_decoder)}
        return super().model_inputs({key: array for key, array in arrays.items() if key not in unwanted})

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        ids = segment[LABELS if lane == DECODER else IDS]
        return [Shown(lane and LABELS, ids, np.full(len(ids), lane == DECODER))]


class Seq2Seq(EncoderDecoder):
    """The encoder reads the source, and the decoder writes the target."""

    name = "seq2seq"
    lane_tracks = MappingProxyType({MAIN: SOURCE, DECODER: TARGET})
    has_row_mask = True

    @classmethod
    def suits(cls, features: Features) -> bool:
        return {track.name for track in features.tracks} == {SOURCE, TARGET} and not has_value(features, LABEL)

    def setup(self, sources: Sequence[Rows]) -> None:
        self.count_keys = {TARGET: NUM_TARGETS}

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        by_name = {segments.track.name: segments for segments in tracks}
        target = by_name[self.lane_tracks[DECODER]]
        decoder = self._decoder_lane(target.columns[IDS], target.borders, target.documents)
        for column, filled in self.lane(target, MAIN, {}).arrays.items():
            decoder.arrays[self.key_of(DECODER, column)] = filled
        return [self.input_lane(by_name[SOURCE], MAIN), decoder] if SOURCE in by_name else [decoder]

    @property
    def shapes(self) -> dict[str, RowShape]:
        # A model shifts the labels to make its decoder's inputs, so they must begin at the left edge.
        return super().shapes | {DECODER: replace(self.shape, side="right")}

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.row_lengths

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        ids = document[track.key(IDS)]
        return Shown(track.name or LABELS, ids, np.full(len(ids), track.name != SOURCE))


class Transcription(Seq2Seq):
    """The encoder hears a clip, and the decoder writes its text."""

    name = "transcription"
    model_tables = ("SPEECH_SEQ_2_SEQ",)
    lane_tracks = MappingProxyType({DECODER: MAIN})

    @classmethod
    def suits(cls, features: Features) -> bool:
        return task_of_spec(features.processor) == cls.name

    def setup(self, sources: Sequence[Rows]) -> None:
        is_cut = any(rows.stats["split_documents"] or rows.stats["truncated_documents"] for rows in sources)
        if self.shape.packed or is_cut:
            raise ArgumentError(
                "A clip needs its whole text, in a row of its own. Use pad, with overflow='drop' for long texts."
            )
        assert self.media is not None
        self._start_id = self.media.processor.facts["start_id"]

    def check_model(self, model: Model) -> None:
        assert self.media is not None
        bins = self.media.processor.settings["feature_size"]
        if not model.generates or getattr(model.config, "num_mel_bins", None) != bins:
            raise ArgumentError(
                f"{model.name} does not transcribe the {bins} mel bins of the store's processor. Use that processor's "
                "model, from AutoModelForSpeechSeq2Seq."
            )

    def real_rows(self, batch: Tensors) -> Any:
        return batch[LABELS].ne(IGNORE).any(1)
