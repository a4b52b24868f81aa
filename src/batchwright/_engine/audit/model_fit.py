"""Whether a model is of the kind that a loader's batches are for."""

from typing import Any

from batchwright._engine.core.errors import ArgumentError


def check_model_fits(model: Any) -> None:
    """The labels of the causal objective are the inputs, so a model that can see ahead learns to copy them."""
    model = _unwrapped(model)
    config, name = getattr(model, "config", None), type(model).__name__
    if getattr(config, "is_encoder_decoder", False):
        raise ArgumentError(
            f"{name} is an encoder-decoder model, but these batches are for a causal one: its encoder would read the "
            "very tokens that are the targets. Use a decoder-only model."
        )
    kinds = [kind.__name__ for kind in type(model).__mro__]
    is_masked = any(kind.endswith("ForMaskedLM") for kind in kinds)
    # BERT's family has causal heads too, which see ahead unless they are told not to.
    sees_ahead = _has_masked_head(config) and getattr(config, "is_decoder", None) is False
    if is_masked or (sees_ahead and any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)):
        raise ArgumentError(
            f"{name} reads its input in both directions, but these batches hide no token, so it would learn to copy "
            "them. Use a causal model, or a causal head with is_decoder=True."
        )


def _unwrapped(model: Any) -> Any:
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
