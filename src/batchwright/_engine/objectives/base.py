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
from batchwright._engine.objectives.layout import ATTENTION_MASK, NO_ID, SEGMENT_IDS, Filled, Lane, prefix_of
from batchwright._engine.objectives.media import MEDIA_NUMBERS, BatchMedia
from batchwright._engine.objectives.model import Model, check_predicts_tokens
from batchwright._engine.objectives.segments import Segments, ValueReader
from batchwright._engine.objectives.values import ExtraValue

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

    # What `bound` sets.
    shape: RowShape
    pad_id: int
    dtype: type[np.signedinteger[Any]]
    shift: bool
    for_model: bool
    # What the data may be.
    stored_for_itself: ClassVar[tuple[str, ...]] = ()  # Columns that only the objective reads, and no model gets.
    takes_windows: ClassVar[bool] = True
    default_side: ClassVar[Side] = "right"
    # What batches hold.
    lane_tracks: Mapping[str, str] = {}  # The track that fills each lane. By default, each has a lane of its name.
    has_row_mask: ClassVar[bool] = False  # For a task whose labels do not show which rows are filler.
    weights_rows: ClassVar[bool] = False  # Whether a loss weight belongs to a row, and not to a token.
    hidden_keys: ClassVar[tuple[str, ...]] = ()  # Arrays of tokens that only stand for a picture.
    label_keys: ClassVar[tuple[str, ...]] = (LABELS,)
    rows_per_example: ClassVar[int] = 1  # In a model's padded batch.
    # How targets are counted.
    counted_columns: tuple[str, ...] | None = None  # What `count_targets` reads. None is all.
    counting_rule: str | None = None  # A name under which each row's count may be saved. None counts afresh.
    document_count_key: str | None = None  # A key under which a batch's documents are counted too.
    total_key: ClassVar[str] = NUM_ITEMS  # The count that a loss is the mean over.
    # What models are like.
    model_tables: ClassVar[tuple[str, ...]] = ()  # Of transformers' auto classes, in which a config is looked up.
    is_checkable: ClassVar[bool] = True  # Whether the model has an output for each token, as `check_packing` needs.
    generates: ClassVar[bool] = False  # Whether the batches are inputs for `generate`.
    model_has_loss: ClassVar[bool] = True
    model_reads_labels: ClassVar[bool] = False  # Whether it makes its decoder's inputs from them.
    model_shifts_labels = True  # A few causal heads, such as BART's, do not.
    can_ignore_labels = True  # Whether the model's loss passes over -100. Those for scores and spans do not.

    # The data.

    @classmethod
    def suits(cls, features: Features) -> bool:
        """Whether this is the default objective of a store with these features."""
        return False

    def bound(self, sources: Sequence[Rows], pad_id: int, dtype: Any, *, shift: bool, for_model: bool) -> Self:
        """Make a copy for one loader, and check its data. `for_model` says that the format is "transformers"."""
        bound = copy.copy(self)
        bound.shape, bound.pad_id, bound.dtype = sources[0].shape, pad_id, dtype
        bound.shift, bound.for_model = shift, for_model
        bound._read_features([rows.documents for rows in sources])
        bound.setup(sources)
        if shift and not (bound.causal or bound.model_reads_labels):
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

    def _read_features(self, stores: Sequence[Documents]) -> None:
        """Gather the columns and values that any of the stores has, and set the defaults that `setup` may change."""
        self.columns = {track.name: _joined_columns(stores, track.name) for track in stores[0].features.tracks}
        self.tracks = [
            Track(track, {name: column.numpy_type for name, column in columns.items()})
            for track, columns in self.columns.items()
        ]
        names = dict.fromkeys(value.name for store in stores for value in store.features.extra_values)
        self.extra_values = {name: ExtraValue.of(name, stores) for name in names}
        self.has_weights = LOSS_WEIGHTS in names or any(LOSS_WEIGHTS in track.columns for track in self.tracks)
        self.media = BatchMedia.of(stores)
        for columns in self.columns.values() if self.media else ():
            columns[MEDIA_NUMBERS] = Column(dtype="int32", pad_value=NO_ID)

        self.lane_tracks = dict(type(self).lane_tracks) or {track: track for track in self.columns}
        self.count_keys = {self.tracks[0].name: NUM_TARGETS}  # The counted tracks, each with its count's key.
        self.is_bidirectional = not self.causal
        self.predicts_next_token = self.causal and self.model_has_loss
        # Whether a model's batch leaves out filler rows, since its loss or `generate` cannot pass over them.
        self.drops_filler = self.has_row_mask

    def setup(self, sources: Sequence[Rows]) -> None:
        """Called once for each loader. Raise an `ArgumentError` for data that the task cannot use."""
        if not sources[0].documents.features.is_single:
            names = [track.name for track in self.tracks]
            raise ArgumentError(f"{type(self).__name__} needs plain texts, but documents have {names}; leave it out.")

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
        """Turn the tracks of a batch into lanes. Override this where `transform` is not enough."""
        [segments] = tracks
        arrays = self._transformed(segments)
        if self.shift:
            arrays[TARGETS] = shift(arrays[LABELS] if self.for_model else arrays.pop(LABELS), "left", IGNORE)
        fills = {IDS: self.pad_id, LABELS: IGNORE, TARGETS: IGNORE}
        return [self.lane(segments, MAIN, {key: (array, fills.get(key, 0)) for key, array in arrays.items()})]

    def _transformed(self, segments: Segments) -> dict[str, Array]:
        """Call `transform`, check its arrays, and remove the labels that a mask, window or causal model forbids."""
        for column in segments.columns.values():
            column.flags.writeable = False  # Counting transforms the same segments again.
        arrays = {key: np.array(array) for key, array in self.transform(segments).items()}
        arrays = {IDS: segments.columns[IDS]} | arrays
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
        """A lane of these arrays and the segments' extra columns, with `name` before every key."""
        for key, values in segments.columns.items():
            if key not in (IDS, LOSS_MASK) and key not in arrays:
                column = self.columns[segments.track.name][key]
                moves = self.causal and self.shift and (column.aligns_with == "target" or key == LOSS_WEIGHTS)
                values = _moved_to_predictors(segments, key, column.pad_value) if moves else values
                arrays[key] = np.require(values, column.dtype, "W"), column.pad_value
        named = {f"{name}_{key}": filled for key, filled in arrays.items()} if name else arrays
        return Lane(name, segments.borders, segments.documents, named)

    def input_lane(self, segments: Segments, name: str) -> Lane:
        """A lane of the stored ids and extra columns, without labels."""
        return self.lane(segments, name, {IDS: (segments.columns[IDS].astype(self.dtype), self.pad_id)})

    @property
    def shapes(self) -> dict[str, RowShape]:
        """The shape of each lane's rows."""
        return dict.fromkeys(self.lane_tracks, self.shape)

    def depth(self, lane: str) -> int:
        """The most texts in a row of a lane that holds a list of them, and else 0."""
        return 0

    def key_of(self, lane: str, column: str) -> str:
        """The batch's key for a lane's column."""
        return prefix_of(lane) + column

    def lane_of(self, key: str) -> str:
        """The lane of one of a batch's arrays of tokens."""
        return max((lane for lane in self.shapes if key.startswith(prefix_of(lane))), key=len)

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        """Each lane's tokens in each row. It reads no token, since every rank asks this of all others' rows."""
        return {lane: located[track].row_lengths for lane, track in self.lane_tracks.items()}

    @property
    def readers(self) -> list[ValueReader]:
        """The readers of documents' values. A block calls them at once, since each read of a remote store waits."""
        return list(self.extra_values.values())

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        """The batch's arrays that have one entry for each row."""
        return {}

    def count_targets(self, segments: Segments) -> Array:
        """Count the targets in each row, for one of the tracks in `count_keys`."""
        before = np.append(0, np.cumsum(self._transformed(segments)[LABELS] != IGNORE))
        return segments.borders.sum_by_row(np.diff(before[segments.borders.offsets]))

    # The model.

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
        """Choose the keys of the format "transformers" from those of the other formats."""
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
        """The keys of the user's own data in a model's batch. A model gets only those that its `forward` names."""
        columns = [
            self.key_of(lane, name) for lane, track in self.lane_tracks.items() for name in self.extra_columns(track)
        ]
        return [*columns, *self.extra_values]

    # The loss.

    def targets_in(self, batch: Tensors) -> Any:
        """Count what a batch's loss is the mean over: labels, rows or pairs. The count stays on the device."""
        return batch.get(SHIFT_LABELS, batch[LABELS]).ne(IGNORE).sum()

    def real_rows(self, batch: Tensors) -> Any:
        """Mark the rows of a padded batch that are not filler. A filler row attends to one pad token."""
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
        is_weighted = self.model_has_loss and LOSS_WEIGHTS in batch and self.label_keys[0] in batch
        return is_weighted or self.has_custom_loss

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
        """Describe segment `number` of a row. `segment` has its part of the lane's arrays, and the row's values."""
        labels = segment[LABELS] if LABELS in segment else np.append(IGNORE, segment[TARGETS][:-1])
        return [Shown(lane, segment[IDS], labels != IGNORE)]

    @classmethod
    def show_stored(cls, features: Features, track: Track, document: Mapping[str, Any]) -> Shown:
        """Describe one track of a document, as a store gives it."""
        ids = document[track.key(IDS)]
        return Shown(track.name, ids, np.zeros(len(ids), bool))


def tokenizer_store(sources: Sequence[Rows]) -> Documents:
    """A source's store that knows the tokenizer, if any does. Those that know it agree."""
    return min((rows.documents for rows in sources), key=lambda store: store.tokenizer is None)


def would_copy(model: Model) -> ArgumentError:
    return ArgumentError(
        f"{model.name} reads its input in both directions, but these batches hide no token, so it would learn to "
        "copy them. Use objective=MaskedLM(), a causal model, or a causal head with is_decoder=True."
    )


def _joined_columns(stores: Sequence[Documents], name: str) -> dict[str, Column]:
    """The columns that any of the stores has in a track, each in a type that holds the values of all."""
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
    """Move each token's value to the place of the token before it, which predicts it."""
    moved, ends = shift(segments.columns[column], "left", fill, axis=0), segments.borders.offsets[1:] - 1
    moved[ends] = fill
    if len(continued := segments.continued):
        moved[ends[continued]] = segments.following(column)
    return moved
