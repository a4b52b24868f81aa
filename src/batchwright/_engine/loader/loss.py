"""One batch's share of the mean loss over all targets of an update, for `Loader.loss` and for Trainer.

Some models divide their loss by a count that they are given, and others ignore it. Given the batch's own count, both
return the batch's own mean, which is then weighted by its share of the update's targets.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.loader.formats import with_mask_dtype
from batchwright._engine.loader.recipe import Recipe
from batchwright._engine.objectives.base import LABELS, NUM_ITEMS, SHIFT_LABELS, Objective, Tensors
from batchwright._engine.objectives.causal import COMPLETION_MASK
from batchwright._engine.objectives.layout import DOCUMENT_IDS, SOURCE_IDS
from batchwright._engine.objectives.model import dtype_of, is_pretrained, keywords_of, named_keywords, unwrapped


def batch_loss(recipe: Recipe, model: Any, batch: Tensors, world_size: int) -> Any:
    """Run a transformers model, or anything that takes the batch's keys and returns its mean loss, and weight that."""
    _check(recipe, batch, world_size)
    objective = recipe.objective
    targets = objective.targets_in(batch)
    total = batch.get(objective.total_key, targets.clamp(min=1))
    mean = _mean_loss(objective, model, dict(batch), targets)
    return share_of(reaching_all_weights(mean, objective, model, batch), targets, total, world_size)


def reaching_all_weights(loss: Any, objective: Objective, model: Any, batch: Tensors) -> Any:
    """Tie every weight to the loss, since DDP waits for each, and a batch without pictures skips the vision tower."""
    if not objective.media or objective.media.processor.key in batch or getattr(model, "find_unused_parameters", True):
        return loss
    return loss + sum(weights[(0,) * weights.ndim] * 0 for weights in model.parameters() if weights.requires_grad)


def share_of(mean: Any, targets: Any, total: Any, shares: int) -> Any:
    """Weight the mean of a batch with `targets` of the update's `total`. So many `shares` will then be averaged."""
    return mean.where(targets > 0, mean.nan_to_num(0, 0, 0)) * (targets * shares / total)


def with_some_label(batch: Tensors, targets: Any) -> dict[str, Any]:
    """Make up labels for a batch without targets, so that its loss is finite and reaches every weight, as DDP needs."""
    return {**batch, **{key: batch[key].where(targets > 0, 0) for key in (LABELS, SHIFT_LABELS) if key in batch}}


def forward_inputs(objective: Objective, model: Any, batch: Tensors, *, computes_loss: bool) -> dict[str, Any]:
    """What a transformers model gets: no extra column that its `forward` does not name, and no needless labels."""
    withheld = {COMPLETION_MASK, DOCUMENT_IDS, SOURCE_IDS, *objective.extra_keys} - named_keywords(type(model))
    if computes_loss:
        withheld |= {SHIFT_LABELS, NUM_ITEMS, *(() if objective.model_reads_labels else objective.label_keys)}
    return {key: value for key, value in batch.items() if key not in withheld}


def loss_from_outputs(objective: Objective, model: Any, outputs: Any, batch: Tensors) -> Any:
    """The objective's loss, and the term that balances a mixture of experts."""
    loss, balance = objective.loss(outputs, batch), getattr(outputs, "aux_loss", None)
    return loss if balance is None else loss + model.config.get_text_config().router_aux_loss_coef * balance


def _check(recipe: Recipe, batch: object, world_size: int) -> None:
    if recipe.format != "transformers":
        raise ArgumentError(f"loss runs a transformers model, but format is {recipe.format!r}. Give the loader model=.")
    if recipe.objective.generates:
        raise ArgumentError(
            "Prompts have no targets, and so no loss. Prepare them with their answers, as a completion."
        )
    if not isinstance(batch, Mapping):
        raise ArgumentError(f"batch is {brief(batch)}; give one batch of this loader, and loop over a list of them.")
    if NUM_ITEMS not in batch and world_size > 1:
        raise ArgumentError(
            f"The batch has no {NUM_ITEMS}, so its share of the {world_size} ranks' targets is unknown. "
            "Give the loader with_num_targets=True."
        )


def _mean_loss(objective: Objective, model: Any, batch: dict[str, Any], targets: Any) -> Any:
    import torch

    inner = unwrapped(model)
    is_module, is_transformers = isinstance(inner, torch.nn.Module), is_pretrained(inner)
    if is_module and (dtype := dtype_of(inner)):
        batch = with_mask_dtype(batch, dtype)
    is_counted = NUM_ITEMS in batch
    batch = with_some_label({key: batch[key] for key in batch if key not in (NUM_ITEMS, objective.total_key)}, targets)
    inputs, computes_loss = batch, False
    if is_transformers:
        objective.check_has_loss(inner, in_trainer=False)
        # Not every model reads shift_labels, and those that do not would miss the targets at the ends of rows.
        computes_loss = objective.computes_loss(batch) or SHIFT_LABELS in batch
        if is_counted and objective.predicts_next_token:
            inputs = batch | {NUM_ITEMS: targets.clamp(min=1)}
        inputs = forward_inputs(objective, inner, inputs, computes_loss=computes_loss)
    keywords = keywords_of(type(inner)) if is_module else None
    outputs = model(**{key: inputs[key] for key in inputs if keywords is None or key in keywords})

    if computes_loss:
        return loss_from_outputs(objective, inner, outputs, batch)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if loss is None and is_transformers and not batch.keys() & objective.label_keys:
        return outputs[0].float().mean()  # No row has a label, so the weight is 0.
    loss = loss[0] if isinstance(loss, tuple) else loss
    is_scalar = isinstance(loss, torch.Tensor) and not loss.ndim
    # A module of the user's own that has no loss, or does not name the weights, leaves the loss to the objective.
    is_left = is_module and objective.model_has_loss and objective.computes_loss(batch)
    if is_left and (not is_scalar or LOSS_WEIGHTS in batch.keys() - named_keywords(type(inner))):
        return objective.loss(_with_logits(outputs, inner), batch)
    if not is_scalar:
        raise ArgumentError(
            f"{type(inner).__name__} returned no loss; use a model with a head for {objective.name} batches."
        )
    return loss


def _with_logits(outputs: Any, model: Any) -> Any:
    if hasattr(outputs, "logits"):
        return outputs
    if getattr(outputs, "ndim", 0):
        return SimpleNamespace(logits=outputs)
    raise ArgumentError(
        f"{type(model).__name__} returned no logits, which loss weights or the objective's loss need. Return them, or "
        f"give its forward the argument {LOSS_WEIGHTS} and apply them there."
    )
