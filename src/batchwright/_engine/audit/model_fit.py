"""Whether a model is of the kind that a loader's batches are for."""

from typing import Any

from batchwright._engine.batch.tasks import Task
from batchwright._engine.core.errors import ArgumentError

_CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def check_model_fits(model: Any, task: Task = "causal") -> None:
    """Raise for a model that would take the batches of `task` without an error, and learn the wrong thing."""
    model = unwrapped(model)
    config, name = getattr(model, "config", None), type(model).__name__
    kinds = [kind.__name__ for kind in type(model).__mro__]
    has_causal_head = any(kind.endswith(_CAUSAL_HEADS) for kind in kinds)
    has_masked_head = any(kind.endswith("ForMaskedLM") for kind in kinds)
    has_decoder = getattr(config, "is_encoder_decoder", False)
    if task in ("causal", "preference"):
        # The labels are the inputs, so a model that can see ahead learns to copy them.
        if has_decoder:
            raise ArgumentError(
                f"{name} is an encoder-decoder model, but these batches are for a causal one: its encoder would read "
                "the very tokens that are the targets. Use a decoder-only model, objective=SpanCorruption(), or a "
                "store with schema='seq2seq'."
            )
        # BERT's family has causal heads too, which see ahead unless they are told not to.
        sees_ahead = _has_masked_head(config) and getattr(config, "is_decoder", None) is False
        if has_masked_head or (has_causal_head and sees_ahead):
            raise ArgumentError(
                f"{name} reads its input in both directions, but these batches hide no token, so it would learn to "
                "copy them. Use objective=MaskedLM(), a causal model, or a causal head with is_decoder=True."
            )
    elif task == "masked" and (has_causal_head or has_decoder):
        raise ArgumentError(
            f"{name} predicts each token from those before it, but MaskedLM's labels are for an encoder, which "
            "predicts a token in its own place. Use a model from AutoModelForMaskedLM, or another objective."
        )
    elif task in ("seq2seq", "spans") and (has_causal_head or has_masked_head):
        raise ArgumentError(
            f"{name} has no decoder of its own for these batches' labels. Use a model from AutoModelForSeq2SeqLM, or "
            "prepare the data with schema='completion' for a causal model."
        )
    elif task == "classification" and (has_causal_head or has_masked_head or name.endswith("ForConditionalGeneration")):
        raise ArgumentError(
            f"{name} predicts tokens, but these batches have one label for each row. Use a model from "
            "AutoModelForSequenceClassification."
        )


def local_attention_of(model: Any) -> int | None:
    """The window of an encoder whose layers do not all see the whole row, such as ModernBERT."""
    window = getattr(getattr(unwrapped(model), "config", None), "local_attention", None)
    return window if type(window) is int and window > 0 else None


def unwrapped(model: Any) -> Any:
    """Of DDP, `torch.compile` and PEFT."""
    while not hasattr(type(model), "config_class"):
        inner = model.get_base_model() if hasattr(type(model), "get_base_model") else None
        inner = inner or getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None:
            break
        model = inner
    return model


def _has_masked_head(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return getattr(config, "model_type", None) in MODEL_FOR_MASKED_LM_MAPPING_NAMES
