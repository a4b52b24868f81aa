"""`pair_log_probs`: from a model's logits to the two numbers that a preference loss needs of each pair."""

from collections.abc import Mapping
from typing import Any

from batchwright._engine.core.checks import require
from batchwright._engine.core.contents import ANSWERS, IDS, IGNORE
from batchwright._engine.core.errors import ArgumentError, brief

COMPLETION_MASK = "completion_mask"


def pair_log_probs(logits: Any, batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The summed log-probabilities of each pair's chosen answer, and of its rejected one.

    They are two float32 torch tensors with gradients, in the order of the pairs in the batch. Filler rows give none.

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
            _token_log_probs(own, batch, f"{side}_").sum(1) for own, side in zip(logits, ANSWERS, strict=True)
        )
        is_real = _tensor(batch[f"{ANSWERS[0]}_segment_ids"], chosen).any(1).bool()
        return chosen[is_real], rejected[is_real]
    if COMPLETION_MASK not in batch and ("segment_ids" not in batch or "attention_mask" in batch):
        raise ArgumentError(f"The batch has the keys {brief(list(batch))}; give a batch of preference pairs.")
    by_token = _token_log_probs(logits, batch, "")
    if "segment_ids" in batch:
        return _of_packed_rows(by_token, _tensor(batch["segment_ids"], by_token))
    chosen, rejected = by_token.sum(1).chunk(2)
    # A filler row attends to a single token.
    is_real = _tensor(batch["attention_mask"], by_token).sum(1).view(2, -1).amax(0) > 1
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
    elif prefix + "labels" in batch:
        targets = _tensor(batch[prefix + "labels"], logits).roll(-1, 1)
    else:
        targets = _tensor(batch[prefix + "targets"], logits)
    # Only the targets' logits are widened, which spares the memory of all prompts and padding.
    is_target = targets != IGNORE
    losses = torch.nn.functional.cross_entropy(logits[is_target].float(), targets[is_target], reduction="none")
    return losses.new_zeros(shape).masked_scatter(is_target, -losses)


def _of_packed_rows(by_token: Any, segment_ids: Any) -> tuple[Any, Any]:
    import torch

    counts = segment_ids.amax(1)
    if (counts % 2).any():
        raise ArgumentError("A row of the batch has an odd number of segments; give a batch of preference pairs.")
    most = int(counts.max())
    sums = by_token.new_zeros(len(counts), most + 1).scatter_add(1, segment_ids, by_token)[:, 1:]
    in_order = sums[torch.arange(most, device=counts.device) < counts[:, None]]
    return in_order[0::2], in_order[1::2]
