"""Refusing the set-ups in which a `Trainer` would train on something other than its loader's batches."""

from typing import Any

import transformers

from batchwright._engine.core.errors import ArgumentError, MissingExtraError, brief, warn
from batchwright._engine.loading.loader import Loader, cursor_of, recipe_of
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.store.store import Store
from batchwright.trainer._fit import LIBRARIES, check_fit, library_of
from batchwright.trainer._trl import check_nothing_is_precomputed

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
    """An older Trainer would train, but could not resume, or would weight losses wrongly."""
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
    args = trainer.args
    if loader.format != "transformers":
        raise ArgumentError(f"The loader has format={loader.format!r}; a Trainer needs format='transformers'.")
    check_one_batch_size(loader)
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
    check_fit(trainer, recipe_of(loader))


def check_one_batch_size(loader: Loader) -> None:
    if len(sizes := cursor_of(loader).current.planned.stretches) > 1:
        raise ArgumentError(
            f"The loader's global_batch_size changes at step {sizes[1].step:,}, but a Trainer plans its updates and "
            "counts its samples with one size. Give one size, or write the loop yourself, with loader.accumulate."
        )


def check_has_source_losses(loader: Loader | None) -> None:
    if loader is None or not isinstance(loader.data, Mixture):
        raise ArgumentError("log_source_losses is True, but train_dataset is no loader of a mixture; leave it out.")
    if (task := recipe_of(loader).task) != "causal":
        raise ArgumentError(f"log_source_losses gives next-token losses, but the task is {task!r}; leave it out.")


def check_collator(collator: Any, *, has_other_use: bool) -> None:
    """`collator` is one that the user gave. A loader's batches never pass through it."""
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
    """For a run that resumes no checkpoint, and so begins with the loader's first batch."""
    anchor = cursor_of(loader).anchor_position
    if anchor.step:
        raise ArgumentError(
            f"The loader was moved to step {anchor.step}, but a Trainer counts steps itself, and would begin at 0. "
            "Resume with train(resume_from_checkpoint=...), or begin afresh after loader.seek(0)."
        )
    if anchor.epoch:
        warn(f"The loader is in epoch {anchor.epoch}, but a Trainer counts epochs itself, and begins with epoch 0.")


def warn_of_another_order(loader: Loader) -> None:
    """For predictions, which a user will pair with the records of a file."""
    recipe = recipe_of(loader)
    is_reordered = loader.shuffle is not False or recipe.objective.shape.group_rows
    if is_reordered and recipe.task in ("classification", "seq2seq", "prompt", "texts"):
        warn(
            "The predictions are in the loader's order, which is not that of the records. Give the loader "
            "shuffle=False, and leave out group_by_length."
        )
