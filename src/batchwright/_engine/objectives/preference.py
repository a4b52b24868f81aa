"""Objectives for preferences: pairs of a chosen and a rejected answer, and single answers that are good or bad."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS, MARGIN
from batchwright._engine.core.documents import Rows, RowShape
from batchwright._engine.core.errors import ArgumentError, brief, require
from batchwright._engine.core.features import ANSWERS, IDS, IGNORE, LABEL, MAIN, Features
from batchwright._engine.core.ragged import Array, ranges
from batchwright._engine.objectives.base import LABELS, ROW_MASK, TARGETS, Shown, Tensors, has_value
from batchwright._engine.objectives.causal import Causal
from batchwright._engine.objectives.layout import (
    ATTENTION_MASK,
    DOCUMENT_IDS,
    NO_ID,
    SEGMENT_IDS,
    SOURCE_IDS,
    Lane,
    prefix_of,
)
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Borders, Segments
from batchwright._engine.objectives.values import ExtraValue

COMPLETION_MASK, NUM_PAIRS = "completion_mask", "num_pairs"


class _Answers(Causal):
    """Whole answers are scored. So a model gets a `completion_mask` in place of labels, as in TRL."""

    takes_windows = False
    model_has_loss = False
    label_keys = ()

    @property
    def drops_filler(self) -> bool:
        return not self.shape.packed

    def setup(self, sources: Sequence[Rows]) -> None:
        self.shift &= not self.for_model  # The completion_mask is never shifted, and neither are the columns.

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        inputs = super().model_inputs(arrays)
        inputs[COMPLETION_MASK] = (inputs.pop(LABELS) != IGNORE).astype(np.int64)
        return inputs | {SEGMENT_IDS: arrays[SEGMENT_IDS]} if self.shape.packed else inputs

    def computes_loss(self, batch: Tensors) -> bool:
        return False


class Preference(_Answers):
    """Padded pairs have a lane for each side. A packed row's odd segments are chosen, and its even ones rejected."""

    name = "preference"
    rows_per_example = 2
    total_key = NUM_PAIRS

    @classmethod
    def suits(cls, features: Features) -> bool:
        return {track.name for track in features.tracks} == set(ANSWERS) and not has_value(features, LABEL)

    @property
    def shapes(self) -> dict[str, RowShape]:
        return {MAIN: self.shape} if self.shape.packed else super().shapes

    @property
    def document_count_key(self) -> str | None:
        # Padded pairs in the other formats have the keys of two causal batches, and no more.
        return NUM_PAIRS if self.shape.packed or self.for_model else None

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

    def setup(self, sources: Sequence[Rows]) -> None:
        super().setup(sources)
        chosen, rejected = (self.columns[side] for side in ANSWERS)
        if (self.shape.packed or self.for_model) and (lone := sorted(chosen.keys() ^ rejected.keys())):
            raise ArgumentError(
                f"Only one side of the pairs has the column {lone[0]!r}, but both sides share this batch's arrays. "
                "Give it to both, or use pad with format='torch'."
            )

    def model_inputs(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return super().model_inputs(arrays if self.shape.packed else self._stacked(arrays))

    def _stacked(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """TRL's layout: all chosen rows, and then all rejected ones. A pair's own values stand once."""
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
        """Bradley-Terry, for a reward model."""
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

    @property
    def counting_rule(self) -> None:
        return None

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
    if f"{ANSWERS[0]}_{IDS}" in batch:
        if not isinstance(logits, tuple | list) or len(logits) != 2:
            raise ArgumentError("This batch has its two sides apart; give (chosen_logits, rejected_logits) as logits.")
        chosen, rejected = (
            _token_log_probs(one, batch, f"{side}_").sum(1) for one, side in zip(logits, ANSWERS, strict=True)
        )
        is_real = _tensor(batch[f"{ANSWERS[0]}_segment_ids"], chosen).any(1).bool()
        return chosen[is_real], rejected[is_real]
    if COMPLETION_MASK not in batch and (SEGMENT_IDS not in batch or ATTENTION_MASK in batch):
        raise ArgumentError(f"The batch has the keys {brief(list(batch))}; give a batch of preference pairs.")
    by_token = _token_log_probs(logits, batch, "")
    if SEGMENT_IDS in batch:
        return _of_packed_rows(by_token, _tensor(batch[SEGMENT_IDS], by_token))
    chosen, rejected = by_token.sum(1).chunk(2)
    # A filler row attends to a single token.
    is_real = _tensor(batch[ATTENTION_MASK], by_token).sum(1).view(2, -1).amax(0) > 1
    return chosen[is_real], rejected[is_real]


def _tensor(array: Any, like: Any) -> Any:
    import torch

    return torch.as_tensor(array, device=like.device)


def _token_log_probs(logits: Any, batch: Mapping[str, Any], prefix: str) -> Any:
    """At each place, that of the next token if it is a target, and else 0."""
    import torch

    shape = tuple(batch[prefix + IDS].shape)
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != shape:
        found = f"has the shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"is {brief(logits)}"
        raise ArgumentError(f"logits {found}; give a torch tensor with a vector for each of the {shape} tokens.")
    # Rolling brings a row's first label to its end, and that is never a target.
    if COMPLETION_MASK in batch:
        is_context = _tensor(batch[COMPLETION_MASK], logits) == 0
        targets = _tensor(batch[IDS], logits).masked_fill(is_context, IGNORE).roll(-1, 1)
    elif prefix + LABELS in batch:
        targets = _tensor(batch[prefix + LABELS], logits).roll(-1, 1)
    else:
        targets = _tensor(batch[prefix + TARGETS], logits)
    # Only the targets' logits are widened, which spares the memory of all prompts and padding.
    is_target = targets != IGNORE
    losses = torch.nn.functional.cross_entropy(logits[is_target].float(), targets[is_target], reduction="none")
    log_probs = losses.new_zeros(shape).masked_scatter(is_target, -losses)
    if prefix + LOSS_WEIGHTS not in batch:
        return log_probs
    weights = _tensor(batch[prefix + LOSS_WEIGHTS], logits)
    return log_probs * (weights if prefix + TARGETS in batch else weights.roll(-1, 1))


def _of_packed_rows(by_token: Any, segment_ids: Any) -> tuple[Any, Any]:
    import torch

    counts = segment_ids.amax(1)
    if (counts % 2).any():
        raise ArgumentError("A row of the batch has an odd number of segments; give a batch of preference pairs.")
    most = int(counts.max())
    sums = by_token.new_zeros(len(counts), most + 1).scatter_add(1, segment_ids, by_token)[:, 1:]
    in_order = sums[torch.arange(most, device=counts.device) < counts[:, None]]
    return in_order[0::2], in_order[1::2]
