"""Cheaper ways to a transformers model's own loss. Each is refused unless it is known to give the same."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from batchwright._engine.core.contents import IGNORE
from batchwright.gradients._inputs import without_labels

# These classes are their base model, then the named modules on each position alone, then a mean cross entropy.
_HEADS = {
    "BertForMaskedLM": ("cls",),
    "DistilBertForMaskedLM": ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    "RobertaForMaskedLM": ("lm_head",),
    "XLMRobertaForMaskedLM": ("lm_head",),
    "GPT2LMHeadModel": ("lm_head",),
    "LlamaForCausalLM": ("lm_head",),
    "MistralForCausalLM": ("lm_head",),
    "Qwen2ForCausalLM": ("lm_head",),
    "Qwen3ForCausalLM": ("lm_head",),
}
_TOKEN_KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_UNSHIFTED = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForImageClassification")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def labelled_position_losses(model: Any, sides: Sequence[Mapping[str, Any]]) -> list[torch.Tensor] | None:
    """The losses of sides that differ only in labels, with the vocabulary head run only where one has a label."""
    head = _known_head(model)
    if head is None or not all(_is_plain_token_batch(side) for side in sides):
        return None
    labels = torch.stack([side["labels"] for side in sides])
    causal = type(model).__name__.endswith(_CAUSAL)
    options = {"use_cache": False} if causal else {}
    hidden = model.base_model(**without_labels(sides[0]), **options, return_dict=True).last_hidden_state
    if causal:
        hidden, labels = hidden[:, :-1], labels[..., 1:]
    labelled = (labels != IGNORE).any(0)
    logits = hidden[labelled.to(hidden.device)]
    for module in head:
        logits = module(logits)
    if causal:
        logits = logits.float()  # As the causal models' own loss does.
    return [cross_entropy(logits, targets.to(logits.device)) for targets in labels[:, labelled]]


def rescored_loss(model: Any, outputs: Any, scored: Any, wanted: Any) -> torch.Tensor | None:
    """The loss for the labels `wanted`, from the `outputs` of a call with the labels `scored`.

    Only for the library's own classes whose logits do not depend on labels, and only if a cross entropy gives the
    loss that the model has just reported.
    """
    name, logits = type(model).__name__, getattr(outputs, "logits", None)
    if not (name.endswith(_CAUSAL + _UNSHIFTED) and _is_stock_model(model)) or model.config.is_encoder_decoder:
        return None
    if logits is None or not all(_are_class_ids(labels, logits.shape[:-1]) for labels in (scored, wanted)):
        return None
    if name.endswith(_CAUSAL):
        logits, scored, wanted = logits[:, :-1].float(), scored[:, 1:], wanted[:, 1:]
    logits = logits.flatten(0, -2)
    with torch.no_grad():
        check = cross_entropy(logits, scored.flatten().to(logits.device))
        if not torch.allclose(check.double(), outputs.loss.double(), rtol=1e-6, atol=0):
            return None
    return cross_entropy(logits, wanted.flatten().to(logits.device))


def _known_head(model: Any) -> list[nn.Module] | None:
    names = _HEADS.get(type(model).__name__)
    if names is None or not _is_stock_model(model):
        return None
    head = [getattr(model, name) for name in names]
    parts = [part for module in head for part in module.modules()]
    return head if all(_is_stock_layer(part, model) and _is_untouched(part) for part in parts) else None


def _is_stock_model(model: Any) -> bool:
    """Whether the model is the library's own class, with the library's own loss."""
    if not type(model).__module__.startswith("transformers.models.") or not _is_untouched(model):
        return False
    if hasattr(model, "_loss_function") or any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS):
        return False
    if type(model).__name__.endswith(_CAUSAL) and getattr(model, "loss_type", None) not in (None, "ForCausalLM"):
        return False
    loss = getattr(model, "mlm_loss_fct", None)  # DistilBERT keeps its loss where users can replace it.
    return loss is None or (
        type(loss) is nn.CrossEntropyLoss
        and _is_untouched(loss)
        and loss.weight is None
        and (loss.reduction, loss.ignore_index, loss.label_smoothing) == ("mean", IGNORE, 0)
    )


def _is_stock_layer(layer: nn.Module, model: nn.Module) -> bool:
    kind = type(layer)
    is_from_library = kind.__module__ in (type(model).__module__, "transformers.activations")
    return is_from_library or kind in (nn.Linear, nn.LayerNorm, nn.ReLU, nn.GELU, nn.SiLU)


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not any(getattr(module, kind) for kind in _HOOKS)


def _is_plain_token_batch(side: Mapping[str, Any]) -> bool:
    ids = side.get("input_ids")
    is_batch = isinstance(ids, torch.Tensor) and ids.ndim == 2
    return is_batch and side.keys() <= _TOKEN_KEYS and _are_class_ids(side.get("labels"), side["input_ids"].shape)


def _are_class_ids(labels: object, shape: torch.Size) -> bool:
    return isinstance(labels, torch.Tensor) and labels.dtype == torch.int64 and labels.shape == shape
