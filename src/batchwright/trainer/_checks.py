"""Refusing the set-ups in which a `Trainer` would train on something other than its loader's batches."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import transformers

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.errors import ArgumentError, MissingExtraError, brief, warn
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of, set_recipe
from batchwright._engine.objectives.base import Objective
from batchwright._engine.objectives.causal import Preference, UnpairedPreference
from batchwright._engine.objectives.model import is_pretrained, named_keywords, unwrapped
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.order.stream import RowStream
from batchwright._engine.rows.dataset import Dataset, groups
from batchwright._engine.store.store import Store

LIBRARIES = ("transformers", "trl", "batchwright")
# TRL's trainers that take loaders: for each, any objective that it needs, and that in words.
_TRL_TRAINERS = {
    "SFTTrainer": None,
    "DPOTrainer": (Preference, "preference pairs"),
    "RewardTrainer": (Preference, "preference pairs"),
    "KTOTrainer": (UnpairedPreference, "a store with schema='unpaired_preference'"),
}
# Settings with which TRL would make its rows from text, and the argument of `prepare` that does the same.
_TEXT_SETTINGS = {"dataset_text_field": "columns", "chat_template_path": "chat_template", "eos_token": "eos_token"}
# What these do to batches, a loader has done already.
_PADDING_COLLATORS = {
    "DataCollatorForLanguageModeling",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "DefaultDataCollator",
    "default_data_collator",
    "torch_default_data_collator",
}


def check_has_hooks() -> None:
    """Refuse an older Trainer, which would train, but could not resume, or would weight losses wrongly."""
    hooks = ("get_resumed_dataloader", "get_cp_size", "get_sp_size", "_get_num_items_in_batch", "loss_is_scaled_for_ga")
    if missing := [hook for hook in hooks if not hasattr(transformers.Trainer, hook)]:
        raise MissingExtraError(
            f"batchwright.trainer needs Trainer.{missing[0]}, which transformers {transformers.__version__} lacks. "
            "Run pip install 'transformers>=5.27', or loop over the loader yourself."
        )


def holds_loaders(value: object) -> bool:
    """Whether a data set of a Trainer is a loader, or a dict with one."""
    items = value.values() if isinstance(value, dict) else [value]
    for item in items:
        if isinstance(item, Store | Dataset | Mixture):
            rows = "pack(store, length)" if isinstance(item, Store) else "data"
            raise ArgumentError(
                f"A Trainer's data set is {brief(item)}; give Loader({rows}, batch_size, format='transformers')."
            )
    return any(isinstance(item, Loader) for item in items)


def check_job(trainer: Any, loader: Loader) -> None:
    """Refuse a loader whose batches would not reach the trainer's ranks once each."""
    args = trainer.args
    if loader.format != "transformers":
        raise ArgumentError(f"The loader has format={loader.format!r}; a Trainer needs format='transformers'.")
    if args.n_gpu > 1:
        raise ArgumentError(f"One process sees {args.n_gpu} GPUs; start one for each, with torchrun.")
    if trainer.get_cp_size() > 1:
        raise ArgumentError(
            f"cp_size is {trainer.get_cp_size()}. Trainer's context parallelism drops the attention mask, so documents "
            "would attend to each other and to padding. Set it to 1."
        )
    if trainer.get_sp_size() > 1:
        raise ArgumentError(
            f"sp_size is {trainer.get_sp_size()}. DeepSpeed's Ulysses shares out a batch of each rank among its group, "
            "so a loader's batches would repeat. Set it to 1."
        )
    replicas = args.world_size // trainer.get_tp_size()
    if loader.world_size != replicas or (replicas == args.world_size and loader.rank != args.process_index):
        raise ArgumentError(
            f"The loader is rank {loader.rank} of {loader.world_size}, but this is process "
            f"{args.process_index} of a job with {replicas} data-parallel ranks. Give the loader those."
        )
    check_nothing_is_precomputed(args)
    if trl_trainer(trainer):
        check_rows_are_as_set(args, loader)


def check_has_source_losses(loader: Loader | None) -> None:
    if loader is None or not isinstance(loader.data, Mixture):
        raise ArgumentError("log_source_losses is True, but train_dataset is no loader of a mixture; leave it out.")
    if not (objective := recipe_of(loader).objective).predicts_next_token:
        raise ArgumentError(
            f"log_source_losses gives next-token losses, but the task is {objective.name!r}; leave it out."
        )


def check_collator(collator: Any, *, has_other_use: bool) -> None:
    """Refuse a user's collator that would change batches, since a loader's never pass through it."""
    kind = collator if hasattr(collator, "__name__") else type(collator)
    only_pads = kind.__name__ in _PADDING_COLLATORS and library_of(kind) in LIBRARIES
    hides_tokens = getattr(collator, "mlm", False)
    if not only_pads or hides_tokens:
        fix = "give the loader objective=MaskedLM()" if hides_tokens else "make any change in compute_loss"
        raise ArgumentError(
            f"data_collator is {kind.__name__}, which would change the batches, but a loader's batches are ready and "
            f"never pass through a collator. Leave it out, and {fix}."
        )
    if not has_other_use:
        warn(f"data_collator is {kind.__name__}, which is not used: the loader pads its own batches. Leave it out.")


def check_starts_afresh(loader: Loader) -> None:
    """Refuse a loader that was moved, since a run without a checkpoint begins with its first batch."""
    cursor = cursor_of(loader)
    start = cursor.start.position
    if start.step or (start.epoch and not cursor.was_looped):
        place, fix = (f"step {start.step}", "seek(0)") if start.step else (f"epoch {start.epoch}", "set_epoch(0)")
        raise ArgumentError(
            f"The loader was moved to {place}, but a Trainer counts steps itself, and would begin at 0. "
            f"Resume with train(resume_from_checkpoint=...), or begin afresh after loader.{fix}."
        )


def check_sampling(loader: Loader, args: Any) -> None:
    if (strategy := args.train_sampling_strategy) == type(args).train_sampling_strategy:
        return  # The user did not set it. KTO's is "sequential".
    is_grouped = cursor_of(loader).stream.is_grouped
    if not {"random": True, "sequential": loader.shuffle is False, "group_by_length": is_grouped}.get(strategy):
        raise ArgumentError(
            f"train_sampling_strategy is {strategy!r}, but the loader decides the order. Leave it out: the loader "
            "takes shuffle=False, and pad takes group_by_length=True."
        )


def hand_over_model(trainer: Any, loader: Loader) -> None:
    """Fit the loader's batches to the trainer's model, or refuse it."""
    recipe, own_loss = recipe_of(loader), overrides_compute_loss(trainer)
    objective = recipe.objective
    if objective.generates:
        _check_generates(trainer)
    is_packed_encoder = objective.is_bidirectional and objective.shape.packed
    if is_packed_encoder and trainer.args.include_num_input_tokens_seen == "non_padding":
        raise ArgumentError(
            "include_num_input_tokens_seen is 'non_padding', which sums the attention mask, but that of packed "
            "encoder rows is additive. Set it to 'all'."
        )
    # A loss of the user's own may mask or split the batch as its model needs.
    if not own_loss:
        _check_there_is_a_loss(trainer, unwrapped(trainer.model), objective)
    recipe.check_tokenizer(trainer.processing_class)
    set_recipe(loader, recipe.with_model(trainer.model, own_loss=own_loss or trainer.compute_loss_func is not None))


def _check_generates(trainer: Any) -> None:
    has_own_step = library_of(type(trainer).prediction_step) not in LIBRARIES
    if not has_own_step and not getattr(trainer.args, "predict_with_generate", False):
        raise ArgumentError(
            "Prompts are inputs for generate, which this trainer never calls. Put LoaderMixin in front of "
            "Seq2SeqTrainer, which serves causal models too, and set predict_with_generate=True."
        )


def _check_there_is_a_loss(trainer: Any, model: Any, objective: Objective) -> None:
    name = trl_trainer(trainer)
    if needed := _TRL_TRAINERS.get(name or ""):
        if not isinstance(objective, needed[0]):
            raise ArgumentError(f"{name} needs {needed[1]}, but these are {objective.name} batches.")
        if objective.shape.packed and objective.rows_per_example > 1:
            raise ArgumentError(
                f"{name} takes a batch's first half as chosen and its second as rejected, which packed rows are "
                "not. Use pad, or a Trainer whose compute_loss calls pair_log_probs."
            )
        if objective.shape.packed:
            raise ArgumentError(f"{name} scores each row as one answer, which a packed row is not. Use pad.")
    else:
        objective.check_has_loss(model, in_trainer=True)
    has_other_loss = name or trainer.compute_loss_func or trainer.label_smoother
    takes_weights = is_pretrained(model) or LOSS_WEIGHTS in named_keywords(type(model))
    if objective.has_weights and (has_other_loss or not takes_weights):
        culprit = name or ("compute_loss_func or label smoothing" if has_other_loss else type(model).__name__)
        raise ArgumentError(
            f"The batches have {LOSS_WEIGHTS}, which {culprit} would ignore. Use batchwright.trainer.Trainer with a "
            "transformers model and its own loss, or override compute_loss and apply them there."
        )
    if objective.has_custom_loss and (has_other_loss or not is_pretrained(model)):
        raise ArgumentError(
            f"{type(objective).__name__} has a loss of its own, which this trainer would not call. Use "
            "batchwright.trainer.Trainer with a transformers model, or override compute_loss."
        )


def library_of(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]


def overrides_compute_loss(trainer: Any) -> bool:
    return library_of(type(trainer).compute_loss) not in LIBRARIES


def trl_trainer(trainer: Any) -> str | None:
    """The name of the class of TRL that this trainer derives from."""
    return next((kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)


def check_takes_loaders(trainer: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a trainer that cannot take loaders, or cannot with these `arguments` of its constructor."""
    if (name := trl_trainer(trainer)) not in (None, *_TRL_TRAINERS):
        raise ArgumentError(
            f"{name} makes its own batches from records, so it cannot take a loader. Give it a datasets.Dataset. "
            f"Of TRL's trainers, these take loaders: {', '.join(_TRL_TRAINERS)}."
        )
    if arguments.get("formatting_func") is not None:
        raise ArgumentError(
            "formatting_func would change the text, but a loader's is tokenised already. Leave it out, and give "
            "prepare a transform."
        )
    check_nothing_is_precomputed(arguments.get("args"))


def check_rows_are_as_set(args: Any, loader: Loader) -> None:
    """Refuse settings of TRL's preparation, which does not run, unless they hold for the loader's rows already."""
    changed = {field.name for field in fields(args) if getattr(args, field.name, field.default) != field.default}
    for setting in sorted(changed & _TEXT_SETTINGS.keys()):
        raise ArgumentError(
            f"{setting} is {brief(getattr(args, setting))}, but a loader's text is tokenised already. Leave it out, "
            f"and give prepare {_TEXT_SETTINGS[setting]}."
        )
    stream = cursor_of(loader).stream
    if "max_length" in changed and args.max_length and (longest := _longest_row(stream)) > args.max_length:
        raise ArgumentError(
            f"max_length is {args.max_length:,}, but the loader has rows of {longest:,} tokens. Give that length to "
            "pack, or to pad with overflow='truncate', or leave max_length out."
        )
    if "packing" in changed and not stream.shape.packed:
        raise ArgumentError("packing is True, but the loader's rows are padded. Use pack, or leave packing out.")
    has_mask = any(rows.documents.features.has_loss_mask for rows in stream.sources)
    for setting in sorted(changed & {"completion_only_loss", "assistant_only_loss"}):
        if getattr(args, setting) and not has_mask:
            raise ArgumentError(
                f"{setting} is True, but the store has no loss mask, so every token is a target. Prepare the data as "
                f"completions or chats, or leave {setting} out."
            )
        if not getattr(args, setting) and has_mask and "assistant_only_loss" not in changed:
            raise ArgumentError(
                f"{setting} is False, but the store's loss mask decides the targets. Prepare the data as plain "
                f"text or with supervise='all', or leave {setting} out."
            )


def _longest_row(stream: RowStream) -> int:
    if stream.shape.packed and stream.shape.length:
        return stream.shape.length
    longest = max(int(lengths.max()) for rows in stream.sources for _, lengths in groups(rows.documents))
    return min(longest, stream.shape.length or longest)


def check_nothing_is_precomputed(args: Any) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise ArgumentError(
            "precompute_ref_log_probs is True, which adds columns to a data set, but a loader's batches are ready. "
            "Set it to False, so that the reference model scores each batch."
        )
