"""Next-token prediction, for texts and for preferences: each token is predicted from those before it in its segment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwright._engine.core.collate import shift
from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS, MARGIN
from batchwright._engine.core.documents import Rows
from batchwright._engine.core.errors import ArgumentError, brief, require
from batchwright._engine.core.features import ANSWERS, IDS, IGNORE, LABEL, LOSS_MASK, MAIN, Features, Track
from batchwright._engine.core.ragged import Array, ranges
from batchwright._engine.objectives.base import LABELS, NUM_TARGETS, ROW_MASK, TARGETS, Objective, Shown, Tensors
from batchwright._engine.objectives.layout import (
    ATTENTION_MASK,
    DOCUMENT_IDS,
    NO_ID,
    SEGMENT_IDS,
    SOURCE_IDS,
    Filled,
    Lane,
    prefix_of,
)
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Borders, Segments
from batchwright._engine.objectives.values import ExtraValue, has_value

COMPLETION_MASK, NUM_PAIRS = "completion_mask", "num_pairs"


class Causal(Objective):
    """A batch's `labels` are its ids. With `shift`, its `targets` are each token's successor, even from another row."""

    name = "causal"
    causal = True
    counted_columns: tuple[str, ...] = (LOSS_MASK,)

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single

    def setup(self, sources: Sequence[Rows]) -> None:
        self.count_keys = {track.name: track.key(NUM_TARGETS) for track in self.tracks}
        self.counting_rule = "causal-targets" if self.shift else "causal-labels"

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

    A target is a token that the loss mask marks, if there is one, and that is not the first of its segment.
    """
    if loss_mask is not None:
        np.putmask(values, ~loss_mask, blank)
    starts = offsets[:-1]
    # Empty segments at the very end have no token to blank.
    values[starts if len(starts) and starts.item(-1) < len(values) else starts[starts < len(values)]] = blank
    return values


def target_mask(offsets: Array, loss_mask: Array | None) -> Array:
    """Mark the tokens that are targets."""
    marked = np.ones(offsets[-1], bool) if loss_mask is None else loss_mask.copy()
    return keep_only_targets(marked, offsets, None, False)


def count_targets(offsets: Array, loss_mask: Array | None) -> Array:
    """Count the targets in each segment."""
    counts = np.diff(offsets)
    filled = counts > 0
    if loss_mask is None:
        counts -= filled  # The same as below, without a pass over the tokens.
    else:
        counts[filled] = np.add.reduceat(target_mask(offsets, loss_mask), offsets[:-1][filled], dtype=np.int32)
    return counts


def _successors(labels: Array, segments: Segments) -> Array:
    """Each token's next label. For the last token of a cut document, that is read from the store."""
    targets = shift(labels, "left", IGNORE)
    if len(continued := segments.continued):
        following = segments.following(IDS).astype(labels.dtype)
        if LOSS_MASK in segments.columns:
            following[~segments.following(LOSS_MASK)] = IGNORE
        targets[segments.borders.offsets[continued + 1] - 1] = following
    return targets


class _Answers(Causal):
    """A task that scores whole answers. A model gets a `completion_mask` in place of labels, as in TRL."""

    takes_windows = False
    model_has_loss = False
    label_keys = ()

    def setup(self, sources: Sequence[Rows]) -> None:
        self.shift &= not self.for_model  # The completion_mask is never shifted, and neither are the columns.
        self.drops_filler = not self.shape.packed
        super().setup(sources)

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        inputs = super().model_inputs(arrays)
        inputs[COMPLETION_MASK] = (inputs.pop(LABELS) != IGNORE).astype(np.int64)
        return inputs | {SEGMENT_IDS: arrays[SEGMENT_IDS]} if self.shape.packed else inputs


class Preference(_Answers):
    """Pairs of a chosen and a rejected answer.

    Padded pairs have a lane for each side. A packed row's odd segments are chosen, and its even ones rejected.
    """

    name = "preference"
    rows_per_example = 2
    total_key = NUM_PAIRS

    @classmethod
    def suits(cls, features: Features) -> bool:
        return {track.name for track in features.tracks} == set(ANSWERS) and not has_value(features, LABEL)

    def setup(self, sources: Sequence[Rows]) -> None:
        super().setup(sources)
        if not (self.shape.packed or self.for_model):
            return  # The batch has the keys of two causal batches, and no more.
        self.document_count_key = NUM_PAIRS
        if self.shape.packed:
            self.lane_tracks = {MAIN: ANSWERS[0]}
        chosen, rejected = (self.columns[side] for side in ANSWERS)
        if lone := sorted(chosen.keys() ^ rejected.keys()):
            raise ArgumentError(
                f"Only one side of the pairs has the column {lone[0]!r}, but both sides share this batch's arrays. "
                "Give it to both, or use pad with format='torch'."
            )

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        if not self.shape.packed:
            return super().lanes(tracks)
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

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return super().model_inputs(arrays if self.shape.packed else self._stacked(arrays))

    def _stacked(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Stack all chosen rows on all rejected ones, as TRL does. A pair's own values stand once."""
        chosen = prefix_of(ANSWERS[0])
        width = max(arrays[f"{side}_{IDS}"].shape[1] for side in ANSWERS)
        fills = {name: column.pad_value for name, column in self.columns[ANSWERS[0]].items()}
        fills |= {IDS: self.pad_id, LABELS: IGNORE, DOCUMENT_IDS: NO_ID}

        def widened(array: Array, fill: float) -> Array:
            missing = width - array.shape[1]
            ends = (0, missing) if self.shape.side == "right" else (missing, 0)
            return np.pad(array, [(0, 0), ends, *[(0, 0)] * (array.ndim - 2)], constant_values=fill)

        stacked = arrays | {key: np.tile(arrays[key], 2) for key in (SOURCE_IDS, ROW_MASK) if key in arrays}
        for key in (key.removeprefix(chosen) for key in arrays if key.startswith(chosen)):
            if f"{ANSWERS[1]}_{key}" in arrays and chosen + key not in self.extra_values:
                sides = [stacked.pop(f"{side}_{key}") for side in ANSWERS]
                stacked[key] = np.concatenate([widened(array, fills.get(key, 0)) for array in sides])
        return stacked

    @property
    def extra_keys(self) -> list[str]:
        return [*self.extra_columns(ANSWERS[0]), *self.extra_values]

    def check_model(self, model: Model) -> None:
        # An encoder may score pairs, as long as it predicts no tokens.
        if model.has_decoder or model.has_causal_head or model.has_head("ForMaskedLM"):
            super().check_model(model)

    def targets_in(self, batch: Tensors) -> Any:
        if self.shape.packed:
            return batch[SEGMENT_IDS].amax(1).sum() // 2
        return self.real_rows(batch).view(2, -1).any(0).sum()

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        if in_trainer and type(model).__module__.startswith("transformers."):
            raise ArgumentError(
                f"{type(model).__name__} has no loss for preference pairs. Put LoaderMixin in front of TRL's "
                "DPOTrainer or RewardTrainer, or override compute_loss and call pair_log_probs in it."
            )
        is_reward_model = type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == 1
        if not in_trainer and not (is_reward_model and not self.shape.packed and not self.has_weights):
            raise self.no_loss(model, "the mean loss of its pairs, from pair_log_probs")

    def computes_loss(self, batch: Tensors) -> bool:
        return True

    def loss(self, outputs: Any, batch: Tensors) -> Any:
        """The Bradley-Terry loss of a reward model."""
        import torch

        chosen, rejected = outputs.logits.float().squeeze(-1).chunk(2)
        return -torch.nn.functional.logsigmoid(chosen - rejected - batch.get(MARGIN, 0)).mean()

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        return super().show(lane or ANSWERS[1 - number % 2], number, segment)


class UnpairedPreference(_Answers):
    """Each document is an answer that is `desirable` or not, as for KTO. It counts as one target."""

    name = "unpaired_preference"
    counted_columns = ()

    @classmethod
    def suits(cls, features: Features) -> bool:
        return features.is_single and has_value(features, DESIRABLE)

    def setup(self, sources: Sequence[Rows]) -> None:
        super().setup(sources)
        if any(rows.stats["split_documents"] for rows in sources):
            raise ArgumentError(
                "An answer is good or bad as a whole, so it cannot be split. Use method='best_fit' or pad, with "
                "overflow='drop' or 'truncate'."
            )
        self.extra_values[DESIRABLE] = ExtraValue(DESIRABLE, "bool", (), False)
        self.counting_rule = None

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.counts

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        inputs = super().model_inputs(arrays)
        inputs[LABEL] = inputs.pop(DESIRABLE)  # TRL's name.
        return inputs

    def targets_in(self, batch: Tensors) -> Any:
        return batch[SEGMENT_IDS].amax(1).sum() if self.shape.packed else self.real_rows(batch).sum()

    def check_has_loss(self, model: Any, *, in_trainer: bool) -> None:
        if not type(model).__module__.startswith("transformers."):
            return
        if in_trainer:
            raise ArgumentError(
                f"{type(model).__name__} has no loss for unpaired preferences. Put LoaderMixin in front of TRL's "
                "KTOTrainer, or override compute_loss."
            )
        raise self.no_loss(model, "the mean loss of its answers")


def pair_log_probs(logits: Any, batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The summed log-probabilities of each pair's chosen answer, and of its rejected one.

    They are two float32 torch tensors with gradients, in the order of the pairs in the batch. Filler rows give none.
    A batch's `loss_weights` multiply the log-probabilities of their tokens.

    Args:
        logits: The model's logits for the batch's `input_ids`. A padded batch in the format `"torch"` has
            `chosen_input_ids` and `rejected_input_ids` instead; give a tuple of the logits for both.
        batch: A batch of preference pairs, padded or packed, in the format `"transformers"` or `"torch"`.

    Examples:
        >>> chosen, rejected = pair_log_probs(model(**batch).logits, batch)
    """
    require("pair_log_probs", "torch", "torch")
    import torch

    if f"{ANSWERS[0]}_{IDS}" in batch:
        if not isinstance(logits, tuple | list) or len(logits) != 2:
            raise ArgumentError("This batch has its two sides apart; give (chosen_logits, rejected_logits) as logits.")
        chosen, rejected = (
            _token_log_probs(one, batch, f"{side}_").sum(1) for one, side in zip(logits, ANSWERS, strict=True)
        )
        is_real = torch.as_tensor(batch[f"{ANSWERS[0]}_{SEGMENT_IDS}"]).any(1).bool().to(chosen.device)
        return chosen[is_real], rejected[is_real]
    if COMPLETION_MASK not in batch and (SEGMENT_IDS not in batch or ATTENTION_MASK in batch):
        raise ArgumentError(f"The batch has the keys {brief(list(batch))}; give a batch of preference pairs.")
    by_token = _token_log_probs(logits, batch, "")
    if SEGMENT_IDS in batch:
        return _sums_of_packed_pairs(by_token, torch.as_tensor(batch[SEGMENT_IDS], device=by_token.device))
    chosen, rejected = by_token.sum(1).chunk(2)
    # A filler row attends to a single token.
    is_real = torch.as_tensor(batch[ATTENTION_MASK], device=chosen.device).sum(1).view(2, -1).amax(0) > 1
    return chosen[is_real], rejected[is_real]


def _token_log_probs(logits: Any, batch: Mapping[str, Any], prefix: str) -> Any:
    """At each place, the log-probability of the next token if that is a target, and else 0."""
    import torch

    shape = tuple(batch[prefix + IDS].shape)
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != shape:
        found = f"has the shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"is {brief(logits)}"
        raise ArgumentError(f"logits {found}; give a torch tensor with a vector for each of the {shape} tokens.")

    def tensor(key: str) -> Any:
        return torch.as_tensor(batch[prefix + key], device=logits.device)

    # Rolling brings a row's first label to its end, and that is never a target.
    if COMPLETION_MASK in batch:
        targets = tensor(IDS).masked_fill(tensor(COMPLETION_MASK) == 0, IGNORE).roll(-1, 1)
    else:
        targets = tensor(LABELS).roll(-1, 1) if prefix + LABELS in batch else tensor(TARGETS)
    # Only the targets' logits are widened, which spares the memory of all prompts and padding.
    is_target = targets != IGNORE
    losses = torch.nn.functional.cross_entropy(logits[is_target].float(), targets[is_target], reduction="none")
    log_probs = losses.new_zeros(shape).masked_scatter(is_target, -losses)
    if prefix + LOSS_WEIGHTS not in batch:
        return log_probs
    weights = tensor(LOSS_WEIGHTS)
    return log_probs * (weights if prefix + TARGETS in batch else weights.roll(-1, 1))


def _sums_of_packed_pairs(by_token: Any, segment_ids: Any) -> tuple[Any, Any]:
    import torch

    counts = segment_ids.amax(1)
    if (counts % 2).any():
        raise ArgumentError("A row of the batch has an odd number of segments; give a batch of preference pairs.")
    most = int(counts.max())
    sums = by_token.new_zeros(len(counts), most + 1).scatter_add(1, segment_ids, by_token)[:, 1:]
    in_order = sums[torch.arange(most, device=counts.device) < counts[:, None]]
    return in_order[0::2], in_order[1::2]
