"""`Objective`: all that is particular to one task, from the checks of its data to its loss."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from batchwright._engine.core.collate import shift
from batchwright._engine.core.columns import LOSS_WEIGHTS, Column
from batchwright._engine.core.documents import Documents, RowPieces, Rows, RowShape, Side
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS, IGNORE, LOSS_MASK, MAIN, TOKEN_TYPES, Features, Track
from batchwright._engine.core.ragged import Array
from batchwright._engine.objectives.layout import (
    ATTENTION_MASK,
    NO_ID,
    SEGMENT_IDS,
    Filled,
    Lane,
    prefix_of,
)
from batchwright._engine.objectives.media import MEDIA_NUMBERS, BatchMedia
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Segments, ValueReader
from batchwright._engine.objectives.values import ExtraValue, field_named

LABELS, TARGETS, SHIFT_LABELS = "labels", "targets", "shift_labels"
NUM_TARGETS, NUM_ITEMS = "num_targets", "num_items_in_batch"
ROW_MASK, LABEL_MASK = "row_mask", "label_mask"

Tensors = Mapping[str, Any]  # A batch in the format "transformers".


@dataclass(frozen=True)
class Shown:
    """Tokens as `show` prints them: `targets` are marked, and each of `marks` puts its name on the tokens it covers.

    `part` follows the document's number in the title. Tokens that make no text together are printed one by one.
    """

    part: str
    ids: Array
    targets: Array
    marks: Mapping[str, Array] = field(default_factory=dict)
    is_text: bool = True


class Objective:
    """What a model reads and predicts. Subclass it for a task of your own, and give that to `Loader(objective=...)`.

    Write `transform`, and set `causal = True` if the model predicts each label from the tokens before it. Padding,
    packing, counts, ranks, resuming and `show` then follow. Write `loss` too, unless the model's own will do.

    A loader works with a copy, which has the attributes `tracks`, `shape`, `pad_id`, `dtype` and `shift`.

    Examples:
        >>> class SecondHalves(Objective):
        ...     causal = True
        ...
        ...     def transform(self, segments):
        ...         middles = (segments.borders.lengths // 2).repeat(segments.borders.lengths)
        ...         return {"labels": np.where(segments.places >= middles, segments.ids, -100)}
    """

    name: ClassVar[str] = "custom"
    causal: ClassVar[bool] = False

    # What the data may be.
    stored_for_itself: ClassVar[tuple[str, ...]] = ()  # Columns that no model gets.
    takes_windows: ClassVar[bool] = True
    default_side: ClassVar[Side] = "right"
    # What batches hold.
    counted_columns: tuple[str, ...] | None = None  # What `count_targets` reads. None is all.
    has_row_mask: ClassVar[bool] = False  # For a task whose labels do not show which rows are filler.
    weights_rows: ClassVar[bool] = False  # Whether a loss weight belongs to a row, and not to a token.
    hidden_keys: ClassVar[tuple[str, ...]] = ()  # Arrays of tokens that only stand for a picture.
    label_keys: ClassVar[tuple[str, ...]] = (LABELS,)
    rows_per_example: ClassVar[int] = 1  # In a model's padded batch.
    total_key: ClassVar[str] = NUM_ITEMS  # The count that a loss is the mean over.
    # What models are like.
    model_tables: ClassVar[tuple[str, ...]] = ()  # Of transformers' auto classes, in which a config is looked up.
    is_checkable: ClassVar[bool] = True  # Whether the model has an output for each token, as `check_packing` needs.
    model_has_loss: ClassVar[bool] = True
    generates: ClassVar[bool] = False  # Whether the batches are inputs for `generate`.
    model_reads_labels: ClassVar[bool] = False  # Even where it need not compute the loss.
    model_shifts_labels = True  # A few causal heads, such as BART's, do not.

    # The data.

    @classmethod
    def suits(cls, features: Features) -> bool:
        """Whether a store with these features is for this task, for the objectives in `table.py`."""
        return False

    def bound(self, sources: Sequence[Rows], pad_id: int, dtype: Any, *, shift: bool, for_model: bool) -> Self:
        """A copy for one loader. `for_model` says that its format is "transformers"."""
        bound = copy.copy(self)
        stores = [rows.documents for rows in sources]
        bound._bind(stores, sources[0].shape, pad_id, dtype, shift, for_model)
        bound.setup(sources)
        if shift and not bound.takes_shift:
            raise ArgumentError(
                f"shift=True is for models that predict the next token; leave it out for {self.name} batches."
            )
        if bound.model_has_loss and bound.has_weights and bound.weights_rows != (LOSS_WEIGHTS in bound.extra_values):
            given, wanted = ("token", "document") if bound.weights_rows else ("document", "token")
            raise ArgumentError(
                f"The store has {LOSS_WEIGHTS} for each {given}, but {self.name} batches need one for each {wanted}. "
                "Prepare them so, or under another name."
            )
        return bound

    def _bind(
        self, stores: Sequence[Documents], shape: RowShape, pad_id: int, dtype: Any, shift: bool, for_model: bool
    ) -> None:
        self.shape, self.pad_id, self.shift, self.for_model = shape, pad_id, shift, for_model
        self.dtype: type[np.signedinteger[Any]] = dtype
        self.is_bidirectional = not self.causal
        # By track, every column that some source has.
        self.columns = {track.name: _joined_columns(stores, track.name) for track in stores[0].features.tracks}
        self.tracks = [
            Track(track, {name: column.numpy_type for name, column in columns.items()})
            for track, columns in self.columns.items()
        ]
        names = dict.fromkeys(value.name for store in stores for value in store.features.extra_values)
        self.extra_values = {name: ExtraValue.of(name, stores) for name in names}
        self.media = BatchMedia.of(stores)
        for columns in self.columns.values() if self.media else ():
            columns[MEDIA_NUMBERS] = Column(dtype="int32", pad_value=NO_ID)

    def setup(self, sources: Sequence[Rows]) -> None:
        """Called once for each loader. Raise an `ArgumentError` for data that the task cannot use."""
        if not sources[0].documents.features.is_single:
            names = [track.name for track in self.tracks]
            raise ArgumentError(f"{type(self).__name__} needs plain texts, but documents have {names}; leave it out.")

    @property
    def takes_shift(self) -> bool:
        return self.causal

    @property
    def has_weights(self) -> bool:
        return LOSS_WEIGHTS in self.extra_values or any(LOSS_WEIGHTS in names for names in self.columns.values())

    def check_has_targets(self) -> None:
        """Raise for data on which nothing can be trained."""

    # The batches.

    def transform(self, segments: Segments) -> dict[str, Array]:
        """New arrays with an entry for each token of `segments`, by their keys in the batch.

        `labels` has -100 for a token that is no target, and `input_ids` replaces the stored ids. The labels of a
        `causal` objective stand in their tokens' own places. Take all randomness from `segments.random()`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method transform(self, segments).")

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        """For a task with several sequences in a row, or other lengths, override this, `shapes` and `row_lengths`."""
        [segments] = tracks
        arrays = self._transformed(segments)
        if self.shift:
            arrays[TARGETS] = shift(arrays[LABELS] if self.for_model else arrays.pop(LABELS), "left", IGNORE)
        fills = {IDS: self.pad_id, LABELS: IGNORE, TARGETS: IGNORE}
        return [self.lane(segments, MAIN, {key: (array, fills.get(key, 0)) for key, array in arrays.items()})]

    def _transformed(self, segments: Segments) -> dict[str, Array]:
        """With no label where a loss mask, a window or a causal model allows none."""
        for column in segments.columns.values():
            column.flags.writeable = False  # Counting transforms the same segments again.
        arrays = {key: np.array(array) for key, array in self.transform(segments).items()}
        arrays = {IDS: arrays.get(IDS, segments.columns[IDS])} | arrays
        tokens = len(segments.columns[IDS])
        for key in (LABELS, *arrays):
            if key not in arrays or arrays[key].shape[:1] != (tokens,):
                found = f"the shape {arrays[key].shape} for" if key in arrays else "no"
                raise ArgumentError(
                    f"{type(self).__name__}.transform returned {found} {key!r}; give it one entry for each of the "
                    f"{tokens:,} tokens."
                )
        labels = arrays[LABELS] = arrays[LABELS].astype(self.dtype, copy=False)
        arrays[IDS] = arrays[IDS].astype(self.dtype)
        if (scored := self.scored(segments)) is not None:
            labels[~scored] = IGNORE
        if self.causal:
            labels[segments.borders.offsets[:-1]] = IGNORE
        return arrays

    def scored(self, segments: Segments) -> Array | None:
        """The stored loss mask, less the tokens that a window has only as context. None stands for all tokens."""
        stored, offsets = segments.columns.get(LOSS_MASK), segments.borders.offsets
        if not self.shape.context:
            return stored
        mask = np.ones(offsets[-1], bool) if stored is None else stored.copy()
        later_windows = offsets[:-1][segments.pieces.starts > 0]
        mask[later_windows[:, None] + np.arange(self.shape.context)] = False
        return mask

    def lane(self, segments: Segments, name: str, arrays: Filled) -> Lane:
        """These arrays and the segments' extra columns, with `name` before every key."""
        for key, values in segments.columns.items():
            if key not in (IDS, LOSS_MASK) and key not in arrays:
                column = self.columns[segments.track.name][key]
                moves = self.causal and self.shift and (column.aligns_with == "target" or key == LOSS_WEIGHTS)
                values = _moved_to_predictors(segments, key, column.pad_value) if moves else values
                arrays[key] = np.require(values, column.dtype, "W"), column.pad_value
        named = {f"{name}_{key}": filled for key, filled in arrays.items()} if name else arrays
        return Lane(name, segments.borders, segments.documents, named)

    @property
    def shapes(self) -> dict[str, RowShape]:
        """By lane."""
        return {track.name: self.shape for track in self.tracks}

    def depth(self, lane: str) -> int:
        """As `Layout` has it."""
        return 0

    def lane_of(self, key: str) -> str:
        """The lane of one of a batch's arrays of tokens."""
        return max((lane for lane in self.shapes if key.startswith(prefix_of(lane))), key=len)

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        """By lane, from the pieces of each track. No token is read, since every rank asks this of all others' rows."""
        return {name: pieces.row_lengths for name, pieces in located.items()}

    @property
    def readers(self) -> list[ValueReader]:
        """What is read of documents. A whole block's is read at once, since each read of a remote store waits."""
        return list(self.extra_values.values())

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        """Arrays with one entry for each row."""
        return {}

    def count_targets(self, segments: Segments) -> Array:
        """For each row of one of the tracks in `count_keys`."""
        before = np.append(0, np.cumsum(self._transformed(segments)[LABELS] != IGNORE))
        return segments.borders.sum_by_row(np.diff(before[segments.borders.offsets]))

    @property
    def count_keys(self) -> dict[str, str]:
        """The tracks that are counted, each with the key of its count in a batch."""
        return {self.tracks[0].name: NUM_TARGETS}

    @property
    def document_count_key(self) -> str | None:
        """A key under which a batch's documents are counted too."""
        return None

    @property
    def counting_rule(self) -> str | None:
        """A name under which each row's count of targets may be saved, or None to count afresh."""
        return None

    # The model.

    @property
    def predicts_next_token(self) -> bool:
        """Whether the loss is a causal language model's own."""
        return self.causal and self.model_has_loss

    @property
    def drops_filler(self) -> bool:
        """Whether a model's batch leaves out filler rows, since its loss or `generate` cannot pass over them."""
        return self.has_row_mask

    @property
    def can_ignore_labels(self) -> bool:
        """Whether the model's loss passes over a label of -100. Those for scores and spans do not."""
        return True

    def model_of(self, given: Any) -> Model:
        return Model.of(given, self.model_tables or (("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM") if self.causal else ()))

    def check_model(self, model: Model) -> None:
        """Raise an `ArgumentError` for a model that would take the batches, and learn the wrong thing."""
        if not self.causal:
            if model.generates:
                raise ArgumentError(
                    f"{model.name} predicts each label from the tokens before it, but {type(self).__name__} has labels "
                    "for the tokens in their own places. Set its causal = True, or use another model."
                )
            return
        if model.has_decoder:
            raise ArgumentError(
                f"{model.name} is an encoder-decoder model, but these batches are for a causal one: its encoder would "
                "read the very tokens that are the targets. Use a decoder-only model, objective=SpanCorruption(), or a "
                "store with schema='seq2seq'."
            )
        if model.has_head("ForMaskedLM") or model.is_encoder:
            raise would_copy(model)
        check_predicts_tokens(model)

    def fit(self, model: Model, *, own_loss: bool) -> None:
        """Take from a model what the batches need. With `own_loss`, the user's code reads its outputs."""
        if self.media:
            self.media = self.media.fitted_to(model, packed=self.shape.packed and self.for_model)
        if self.for_model and (side := self.padding_side(model)):
            self.shape = replace(self.shape, side=side)
        pad_id = getattr(model.text_config, "pad_token_id", None)
        if model.has_head("ForSequenceClassification") and not model.is_encoder and pad_id is not None and pad_id >= 0:
            self.pad_id = pad_id  # By that id it finds a row's last token, not by the mask.

    def padding_side(self, model: Model) -> Side | None:
        """The side that the model needs, where the batch's positions cannot make up for the other."""
        return "right" if model.has_decoder else None

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The keys of the format "transformers", from those of the others."""
        unwanted = {SEGMENT_IDS, TARGETS, *self.stored_for_itself}
        inputs = {key: array for key, array in arrays.items() if key not in unwanted}
        if TOKEN_TYPES in inputs:
            inputs[TOKEN_TYPES] = inputs[TOKEN_TYPES].astype(np.int64)
        if TARGETS in arrays:
            inputs[SHIFT_LABELS] = arrays[TARGETS]
        if self.predicts_next_token and not self.model_shifts_labels:
            # Rolling brings a row's first label to its end, and that is never a target.
            inputs[LABELS] = arrays.get(TARGETS, np.roll(inputs[LABELS], -1, axis=1))
        return inputs

    def extra_columns(self, track: str) -> list[str]:
        return [name for name in self.columns[track] if name not in (IDS, LOSS_MASK, TOKEN_TYPES, MEDIA_NUMBERS)]

    @property
    def extra_keys(self) -> list[str]:
        """Those of a model's batch that are the user's data. A model gets only those that its `forward` names."""
        return [
            *(track.key(name) for track in self.tracks for name in self.extra_columns(track.name)),
            *self.extra_values,
        ]

    # The loss.

    def targets_in(self, batch: Tensors) -> Any:
        """What a batch's loss is the mean over: labels, rows or pairs. It stays on the device, so nothing waits."""
        return batch.get(SHIFT_LABELS, batch[LABELS]).ne(IGNORE).sum()

    def real_rows(self, batch: Tensors) -> Any:
        """False for a filler row of a padded batch, which attends to one pad token."""
        import torch

        if ROW_MASK in batch:
            return batch[ROW_MASK]
        prefixes = [key.removesuffix(ATTENTION_MASK) for key in batch if key.endswith(ATTENTION_MASK)]
        is_real = [
            (batch[prefix + ATTENTION_MASK].sum(-1) > 1) | (batch[prefix + IDS] != self.pad_id).any(-1)
            for prefix in prefixes
            if prefix + IDS in batch and batch[prefix + IDS].ndim == 2
        ]
        return torch.stack(is_real).any(0)

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        """Raise if neither this transformers model nor `loss` has a loss for the batches."""

    def no_loss(self, model: Any, wanted: str) -> ArgumentError:
        return ArgumentError(
            f"{type(model).__name__} has no loss for these {self.name} batches. In its place, give loss a function "
            f"that takes the batch's keys and returns {wanted}."
        )

    def computes_loss(self, batch: Tensors) -> bool:
        """Whether `loss` takes the place of the model's own: for weights, and wherever a user has written one."""
        return LOSS_WEIGHTS in batch or self.has_custom_loss

    @property
    def has_custom_loss(self) -> bool:
        return not type(self).loss.__module__.startswith("batchwright.")

    def loss(self, outputs: Any, batch: Tensors) -> Any:
        """The mean loss over the batch's targets, from the model's outputs. `Loader.loss` and Trainer weight it.

        This one is the cross-entropy of `outputs.logits`, times any `loss_weights`.
        """
        import torch

        targets, weights = batch.get(SHIFT_LABELS, batch[LABELS]), batch.get(LOSS_WEIGHTS)
        if self.causal and SHIFT_LABELS not in batch:
            targets = targets.roll(-1, 1) if self.model_shifts_labels else targets
            weights = None if weights is None else weights.roll(-1, 1)
        logits = outputs.logits.flatten(0, 1).float()
        losses = torch.nn.functional.cross_entropy(logits, targets.flatten().to(logits.device), reduction="none")
        losses = losses if weights is None else losses * weights.flatten().to(logits.device)
        return losses.sum() / targets.ne(IGNORE).sum().clamp(min=1).to(logits.device)

    # How it is printed.

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        """Segment `number` of a row. `segment` has its part of the lane's arrays, and the row's values."""
        labels = segment[LABELS] if LABELS in segment else np.append(IGNORE, segment[TARGETS][:-1])
        return [Shown(lane, segment[IDS], labels != IGNORE)]

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        """One track of a document, as a store gives it."""
        ids = document[track.key(IDS)]
        return Shown(track.name, ids, np.zeros(len(ids), bool))


def has_value(features: Features, name: str) -> bool:
    return field_named(features, name) is not None


def tokenizer_store(sources: Sequence[Rows]) -> Documents:
    """The sources of a mixture agree in their tokenizer, as far as they know it. This one knows it, if any does."""
    return min((rows.documents for rows in sources), key=lambda store: store.tokenizer is None)


def check_predicts_tokens(model: Model) -> None:
    if model.has_head("Classification", "ForQuestionAnswering"):
        raise ArgumentError(
            f"{model.name} predicts no tokens, but these batches' labels are tokens. Use a language model, or prepare "
            "the data with its labels, as schema='classification'."
        )


def would_copy(model: Model) -> ArgumentError:
    return ArgumentError(
        f"{model.name} reads its input in both directions, but these batches hide no token, so it would learn to "
        "copy them. Use objective=MaskedLM(), a causal model, or a causal head with is_decoder=True."
    )


def _joined_columns(stores: Sequence[Documents], name: str) -> dict[str, Column]:
    """Each in a type that holds the values of all stores."""
    joined: dict[str, Column] = {}
    for track in (store.features.track(name) for store in stores):
        for key in track.columns:
            column = track.column(key)
            first = joined.setdefault(key, column)
            if replace(first, dtype=None) != replace(column, dtype=None):
                raise ArgumentError(
                    f"The column {track.key(key)!r} is {first} in one source, and {column} in another. Prepare both "
                    "with one Column, or give it another name in one."
                )
            if first.dtype != column.dtype:
                joined[key] = replace(first, dtype=np.result_type(first.dtype, column.dtype).name)
    return joined


def _moved_to_predictors(segments: Segments, column: str, fill: float) -> Array:
    """Each token's value in the place of the token before it, which predicts it."""
    moved, ends = shift(segments.columns[column], "left", fill, axis=0), segments.borders.offsets[1:] - 1
    moved[ends] = fill
    if len(continued := segments.continued):
        moved[ends[continued]] = segments.following(column)
    return moved
