"""Objectives that point at tokens: a tag for each word, and the span that answers a question."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from batchwright._engine.core.columns import ANSWER_SPAN, OFFSETS, WORD_IDS, WORD_STARTS
from batchwright._engine.core.documents import Documents, Rows
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import (
    IDS,
    IGNORE,
    LABEL,
    LOSS_MASK,
    MAIN,
    Features,
    Track,
    decode_values,
    spelled_out,
)
from batchwright._engine.core.jobs import collecting_rarely
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.objectives.base import LABEL_MASK, LABELS, Objective, Shown, Tensors
from batchwright._engine.objectives.layout import ATTENTION_MASK
from batchwright._engine.objectives.model import Model, check_head
from batchwright._engine.objectives.segments import Segments, ValueReader
from batchwright._engine.objectives.supervised import WholeRows
from batchwright._engine.objectives.values import LabelReader, field_named, has_value, read_values

START_POSITIONS, END_POSITIONS = "start_positions", "end_positions"
_OUTSIDE = "O"  # The usual tag of a word outside all entities, which `show` leaves unmarked.
_NO_ANSWER, _UNLABELLED = -1, -2


class TokenClassification(Objective):
    """A word's first token has its tag as its label."""

    name = "token_classification"
    stored_for_itself = (WORD_IDS, WORD_STARTS)
    counted_columns = (IDS, LOSS_MASK, WORD_IDS, WORD_STARTS)
    model_tables = ("TOKEN_CLASSIFICATION",)

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single and WORD_STARTS in features.track(MAIN).columns

    def setup(self, sources: Sequence[Rows]) -> None:
        field = field_named(sources[0].documents.features, LABEL)
        # As single classes, which is what a model's head must match.
        self._tags = None if field is None else _TagReader(LabelReader(replace(field, is_list=False), 0))

    def check_has_targets(self) -> None:
        if self._tags is None or self._tags.classes.field.kind == "missing":
            raise ArgumentError("No document of train_dataset has tags. Give prepare columns={'tags': ...}.")

    @property
    def readers(self) -> list[ValueReader]:
        return super().readers + ([self._tags] if self._tags else [])

    def transform(self, segments: Segments) -> dict[str, Array]:
        labels, firsts = np.full(len(segments.columns[IDS]), IGNORE), np.flatnonzero(segments.columns[WORD_STARTS])
        if self._tags is not None:
            tags = segments.values(self._tags).tolist()
            lengths = np.fromiter(map(len, tags), np.int64, len(tags))
            owners = segments.borders.offsets.searchsorted(firsts, side="right") - 1
            is_tagged = lengths[owners] > 0
            places = (offsets_of(lengths)[owners] + segments.columns[WORD_IDS][firsts])[is_tagged]
            labels[firsts[is_tagged]] = np.frombuffer(b"".join(tags), np.int64)[places]
        return {LABELS: labels}

    def check_model(self, model: Model) -> None:
        check_head(model, "ForTokenClassification", "predicts no tags, but these batches have one for each word")

    def fit(self, model: Model, *, own_loss: bool) -> None:
        super().fit(model, own_loss=own_loss)
        self.is_bidirectional = model.is_encoder
        if self._tags and model.has_head("ForTokenClassification"):
            self._tags = _TagReader(self._tags.classes.numbered_as(model))
            if not own_loss:
                self._tags.classes.check_head(model)

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        classes = self._tags.classes if self._tags else None
        names = (classes and classes.field.names) or ()
        by_number = dict(zip((classes and classes.numbers) or range(len(names)), names, strict=True))
        return [_tagged(segment[IDS], [by_number.get(label, label) for label in segment[LABELS].tolist()])]

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        field, tags = field_named(features, LABEL), document.get(LABEL)
        tags = None if field is None or tags is None else spelled_out(field, list(tags))
        words = zip(document[WORD_IDS].tolist(), document[WORD_STARTS].tolist(), strict=True)
        return _tagged(document[IDS], [tags[word] if is_first and tags else IGNORE for word, is_first in words])


def _tagged(ids: Array, tags: list[Any]) -> Shown:
    """Mark each tagged token with its tag's name."""
    names = np.array(list(map(str, tags)))
    marks = {name: names == name for name in dict.fromkeys(names.tolist()) if name not in (str(IGNORE), _OUTSIDE)}
    return Shown(MAIN, ids, names != str(IGNORE), marks)


@dataclass(frozen=True)
class _TagReader:
    """Reads each document's tags as an array of their numbers, which is empty if it has none."""

    classes: LabelReader

    @collecting_rarely()
    def __call__(self, store: Documents, documents: Array) -> Array:
        # A long document may lie in many rows.
        distinct, places = np.unique(documents, return_inverse=True)
        names = self.classes.field.names or ()
        lists = decode_values(store.values(distinct, LABEL), self.classes.field) if len(distinct) else []
        model_numbers = self.classes.numbers or range(len(names))
        numbers: dict[Any, int] = dict(enumerate(model_numbers)) | dict(zip(names, model_numbers, strict=True))
        tags = list(chain.from_iterable(filter(None, lists)))
        flat = np.fromiter(map(numbers.get, tags, tags), np.int64, len(tags))
        bounds = offsets_of([len(found or ()) for found in lists]).tolist()
        arrays = (flat[start:stop] for start, stop in pairwise(bounds))
        by_document: Array = np.fromiter(arrays, object, len(lists))[places]
        return by_document


class QuestionAnswering(WholeRows):
    """A row has the places of its answer's first and last token, or 0 for both if it does not hold all of it."""

    name = "question_answering"
    stored_for_itself = (OFFSETS,)
    takes_windows = True
    counted_columns = (IDS,)
    label_keys = (START_POSITIONS, END_POSITIONS)
    model_tables = ("QUESTION_ANSWERING",)
    can_ignore_labels = False

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single and has_value(features, ANSWER_SPAN)

    def setup(self, sources: Sequence[Rows]) -> None:
        is_cut = not self.shape.context and any(rows.stats["split_documents"] for rows in sources)
        if self.shape.packed or is_cut or self.shape.side == "left":
            raise ArgumentError(
                "An answer is chosen among the tokens of a row, which must begin with its question. Use "
                "windows(store, 384, stride=256), or pad with side='right' and without overflow='split'."
            )
        fields = [field_named(rows.documents.features, ANSWER_SPAN) for rows in sources]
        self._has_answers = any(field and field.is_list for field in fields)

    def check_has_targets(self) -> None:
        if not self._has_answers:
            raise ArgumentError("No question of train_dataset has answers. Give prepare columns={'answers': ...}.")

    @property
    def readers(self) -> list[ValueReader]:
        return [*super().readers, _read_spans]

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        if not self._has_answers:
            return {}
        [segments] = tracks
        borders, spans, places = segments.borders, segments.values(_read_spans), segments.places
        positions = np.zeros_like(spans)
        for end in (0, 1):
            tokens = np.flatnonzero(places == spans[:, end].repeat(borders.lengths))
            owners = borders.offsets.searchsorted(tokens, side="right") - 1
            positions[owners, end] = tokens - borders.offsets[owners]
        positions[~positions.all(axis=1)] = 0
        starts, ends = np.ascontiguousarray(borders.of_rows(positions, 0).T, self.dtype)
        return {START_POSITIONS: starts, END_POSITIONS: ends, LABEL_MASK: self.count_targets(segments) > 0}

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.sum_by_row(segments.values(_read_spans)[:, 0] != _UNLABELLED)

    def check_model(self, model: Model) -> None:
        problem = "predicts no spans, but these batches have the start and the end of an answer"
        check_head(model, "ForQuestionAnswering", problem)

    def computes_loss(self, batch: Tensors) -> bool:
        return START_POSITIONS in batch

    def loss(self, outputs: Any, batch: Tensors) -> Any:
        """Leave padding out of the softmax. The model's own loss does not, and so depends on the batch's width."""
        import torch
        from torch.nn.functional import cross_entropy, pad

        # PEFT's prompt tuning puts tokens before each row.
        is_padding = pad(batch[ATTENTION_MASK] == 0, (outputs.start_logits.shape[1] - batch[IDS].shape[1], 0))
        starts, ends = (
            cross_entropy(logits.float().masked_fill(is_padding, -torch.inf), batch[key], reduction="none")
            for logits, key in ((outputs.start_logits, START_POSITIONS), (outputs.end_logits, END_POSITIONS))
        )
        return self._weighted_mean((starts + ends) / 2, batch)

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        start = segment.get(START_POSITIONS, 0)
        return [_answered(segment[IDS], [start, segment[END_POSITIONS]] if start else None)]

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        return _answered(document[IDS], document[ANSWER_SPAN])


def _answered(ids: Array, span: Any) -> Shown:
    """Mark the tokens of an answer as targets."""
    targets = np.zeros(len(ids), bool)
    if span is not None and len(span):
        targets[span[0] : span[1] + 1] = True
    return Shown(MAIN, ids, targets)


def _read_spans(store: Documents, documents: Array) -> Array:
    """Read the first and the last token of each document's answer."""
    stored = read_values(store, documents, ANSWER_SPAN)
    spans = [span or [_UNLABELLED if span is None else _NO_ANSWER] * 2 for span in stored]
    return np.array(spans, np.int64).reshape(-1, 2)
