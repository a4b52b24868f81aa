"""Objectives that take each document as a whole: to embed it, to classify it, to continue it or to translate it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from batchwright._engine.objectives.base import (
    LABEL_MASK,
    LABELS,
    NUM_TARGETS,
    Objective,
    Shown,
    Tensors,
    check_predicts_tokens,
    has_value,
)
from batchwright._engine.objectives.layout import ATTENTION_MASK, DOCUMENT_IDS, POSITION_IDS, SEGMENT_IDS, Filled, Lane
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Borders, Segments, ValueReader
from batchwright._engine.objectives.values import LabelReader

DECODER = "decoder"


class WholeRows(Objective):
    """The tokens as they are, in a lane for each track. A target is a row, or with `label_mask` a labelled one."""

    takes_windows = False
    counted_columns: tuple[str, ...] = ()
    has_row_mask = True
    weights_rows = True
    is_checkable = False

    def setup(self, sources: Sequence[Rows]) -> None:
        """Any tracks will do."""

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._inputs(segments, segments.track.name) for segments in tracks]

    def _inputs(self, segments: Segments, name: str) -> Lane:
        return self.lane(segments, name, {IDS: (segments.columns[IDS].astype(self.dtype), self.pad_id)})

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
        """Of a loss for each row."""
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

    @property
    def can_ignore_labels(self) -> bool:
        return self.labels is None or self.labels.has_classes

    def check_model(self, model: Model) -> None:
        """The user's loss decides what the model must be."""

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        if self.labels and model.has_head(self.head):
            self.labels = replace(self.labels, numbers=()).numbered_as(model)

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

    def computes_loss(self, batch: Tensors) -> bool:
        return False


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
        if model.generates or model.has_head("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering"):
            raise ArgumentError(
                f"{model.name} predicts tokens, but these batches have one label for each row. Use a model from "
                "AutoModelForSequenceClassification."
            )

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        self._problem_type = getattr(model.config, "problem_type", None)
        if self.labels and model.has_head(self.head) and not own_loss:
            self.labels.check_head(model)

    def targets_in(self, batch: Tensors) -> Any:
        return super().targets_in(batch) * (self.labels is not None)

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        """A classifier has one."""

    def computes_loss(self, batch: Tensors) -> bool:
        return LOSS_WEIGHTS in batch and LABELS in batch

    def loss(self, outputs: Any, batch: Tensors) -> Any:
        """The loss that transformers would choose."""
        from torch.nn import functional

        logits, labels = outputs.logits.float(), batch[LABELS]
        if not labels.is_floating_point():
            return self._weighted_mean(functional.cross_entropy(logits, labels, reduction="none"), batch)
        is_regression = logits.shape[1] == 1 or self._problem_type == "regression"
        loss = functional.mse_loss if is_regression else functional.binary_cross_entropy_with_logits
        return self._weighted_mean(loss(logits, labels.view_as(logits), reduction="none").mean(1), batch)


class Prompts(WholeRows):
    """Inputs for generation, without targets."""

    name = "prompt"
    default_side = "left"
    model_tables = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
    model_has_loss = False
    generates = True

    @classmethod
    def suits(cls, features: Features) -> bool:
        return [track.name for track in features.tracks] == [PROMPT] and not has_value(features, LABEL)

    def check_has_targets(self) -> None:
        raise ArgumentError("Prompts have no targets to train on. Prepare them with their answers, as a completion.")

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        return [self._inputs(tracks[0], MAIN)]

    @property
    def shapes(self) -> dict[str, RowShape]:
        return {MAIN: self.shape}

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        return {MAIN: located[PROMPT].row_lengths}

    def count_targets(self, segments: Segments) -> Array:
        return np.zeros_like(segments.borders.counts)

    def check_model(self, model: Model) -> None:
        """Any model may generate."""

    def padding_side(self, model: Model) -> Side | None:
        return "right" if model.has_decoder else "left"

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return super().model_inputs({key: array for key, array in arrays.items() if key != POSITION_IDS})

    @property
    def extra_keys(self) -> list[str]:
        return [*self.extra_columns(PROMPT), *self.extra_values]


class EncoderDecoder(Objective):
    """With `shift`, the decoder's inputs are in the batch too.

    Each segment's begin with the model's start token, or without a model with the pad id, as for T5. For mBART they
    begin with the last of the segment's labels.
    """

    takes_windows = False
    counted_columns = ()
    model_tables = ("SEQ_TO_SEQ_CAUSAL_LM",)
    is_checkable = False
    model_reads_labels = True
    _start_id: int | None = None
    _starts_with_last = False

    @property
    def takes_shift(self) -> bool:
        return True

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
    has_row_mask = True

    @classmethod
    def suits(cls, features: Features) -> bool:
        return {track.name for track in features.tracks} == {SOURCE, TARGET} and not has_value(features, LABEL)

    def setup(self, sources: Sequence[Rows]) -> None:
        """Its two tracks will do."""

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        by_name = {segments.track.name: segments for segments in tracks}
        source, target = by_name[SOURCE], by_name[TARGET]
        decoder = self._decoder_lane(target.columns[IDS], target.borders, target.documents)
        decoder.arrays |= {self._target_key(key): filled for key, filled in self.lane(target, MAIN, {}).arrays.items()}
        return [self.lane(source, MAIN, {IDS: (source.columns[IDS].astype(self.dtype), self.pad_id)}), decoder]

    @staticmethod
    def _target_key(column: str) -> str:
        return column if column == LOSS_WEIGHTS else f"{DECODER}_{column}"

    @property
    def shapes(self) -> dict[str, RowShape]:
        # A model shifts the labels to make its decoder's inputs, so they must begin at the left edge.
        return {MAIN: self.shape, DECODER: replace(self.shape, side="right")}

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        return {MAIN: located[SOURCE].row_lengths, DECODER: located[TARGET].row_lengths}

    @property
    def count_keys(self) -> dict[str, str]:
        return {TARGET: NUM_TARGETS}

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.row_lengths

    @property
    def extra_keys(self) -> list[str]:
        return [*self.extra_columns(SOURCE), *map(self._target_key, self.extra_columns(TARGET)), *self.extra_values]

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        ids = document[track.key(IDS)]
        return Shown(track.name, ids, np.full(len(ids), track.name == TARGET))
