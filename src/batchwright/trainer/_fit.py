"""Whether a trainer's model and loss suit the task of a loader."""

import inspect
from typing import Any

from batchwright._engine.audit.model_fit import check_model_fits, unwrapped
from batchwright._engine.audit.packing_check import window_advice
from batchwright._engine.batch.labels import LabelReader
from batchwright._engine.batch.whole import Texts
from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.loading.recipe import Recipe
from batchwright.trainer._trl import is_dpo_trainer

LIBRARIES = ("transformers", "trl", "batchwright")


def library_of(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]


def has_own_loss(trainer: Any) -> bool:
    """Whether the user's subclass overrides `compute_loss`."""
    return library_of(type(trainer).compute_loss) not in LIBRARIES


def check_fit(trainer: Any, recipe: Recipe) -> None:
    model, is_packed_encoder = unwrapped(trainer.model), recipe.task == "masked" and recipe.objective.shape.packed
    if recipe.task == "prompt":
        _check_generates(trainer)
    if is_packed_encoder:
        _check_packed_encoder(trainer, model, recipe)
    # A loss of the user's own may mask or split the batch as its model needs.
    if has_own_loss(trainer):
        return
    _check_there_is_a_loss(trainer, model, recipe)
    if trainer.compute_loss_func is None:
        check_model_fits(model, recipe.task)
        if recipe.task == "classification" and isinstance(recipe.objective, Texts) and recipe.objective.labels:
            _check_head(model, recipe.objective.labels)


def check_has_targets(recipe: Recipe) -> None:
    """For training."""
    if recipe.task == "prompt":
        raise ArgumentError("Prompts have no targets to train on. Prepare them with their answers, as a completion.")
    if recipe.task == "classification" and isinstance(recipe.objective, Texts) and not recipe.objective.labels:
        raise ArgumentError("No document of train_dataset has a label. Give prepare columns={'label': ...}.")


def _check_generates(trainer: Any) -> None:
    has_own_step = library_of(type(trainer).prediction_step) not in LIBRARIES
    if not has_own_step and not getattr(trainer.args, "predict_with_generate", False):
        raise ArgumentError(
            "Prompts are inputs for generate, which this trainer never calls. Put LoaderMixin in front of "
            "Seq2SeqTrainer, which serves causal models too, and set predict_with_generate=True."
        )


def _check_there_is_a_loss(trainer: Any, model: Any, recipe: Recipe) -> None:
    if is_dpo_trainer(trainer):
        if recipe.task != "preference":
            raise ArgumentError(f"DPOTrainer needs preference pairs, but these are {recipe.task} batches.")
        if recipe.objective.shape.packed:
            raise ArgumentError(
                "DPOTrainer takes a batch's first half as chosen and its second as rejected, which packed rows are "
                "not. Use pad, or a Trainer whose compute_loss calls pair_log_probs."
            )
    elif recipe.task == "preference" and library_of(type(model)) == library_of(type(trainer).compute_loss):
        raise ArgumentError(
            f"{type(model).__name__} has no loss for preference pairs. Put LoaderMixin in front of TRL's DPOTrainer, "
            "or override compute_loss and call pair_log_probs in it."
        )
    elif recipe.task == "texts" and IDS in inspect.signature(model.forward).parameters:
        keys = [track.key(IDS) for track in recipe.objective.tracks]
        raise ArgumentError(
            f"{type(model).__name__} takes {IDS}, but these batches have {keys}. Override compute_loss, and run the "
            "model on each text in it."
        )


def _check_head(model: Any, labels: LabelReader) -> None:
    """transformers chooses a classifier's loss from `num_labels`, and not from the labels."""
    if not any(kind.__name__.endswith("ForSequenceClassification") for kind in type(model).__mro__):
        return
    outputs = model.config.num_labels
    if labels.has_classes:
        classes = len(labels.field.names or ())
        fits, held = outputs >= max(classes, 2), f"{classes} classes" if classes else "classes"
        fix = f"num_labels={max(classes, 2)}" if classes else "one for each class, or write scores as in 3.0"
    else:
        width = labels.width or 1
        fits, held, fix = outputs == width, f"vectors of {width}" if labels.width else "scores", f"num_labels={width}"
    if not fits:
        raise ArgumentError(f"The model has num_labels={outputs}, but the labels are {held}. Give it {fix}.")


def _check_packed_encoder(trainer: Any, model: Any, recipe: Recipe) -> None:
    if advice := window_advice(model, recipe):
        raise ArgumentError(advice)
    # RoBERTa's family keeps the positions up to its pad id for padding.
    for name, module in model.named_modules():
        reserved = getattr(module, "padding_idx", None) if name.endswith(".position_embeddings") else None
        if reserved is not None and recipe.first_position != reserved + 1:
            raise ArgumentError(
                f"{type(model).__name__} numbers tokens from {reserved + 1}, and the packed rows from "
                f"{recipe.first_position}. Give the loader first_position={reserved + 1}."
            )
    if trainer.args.include_num_input_tokens_seen == "non_padding":
        raise ArgumentError(
            "include_num_input_tokens_seen is 'non_padding', which sums the attention mask, but that of packed "
            "encoder rows is additive. Set it to 'all'."
        )
