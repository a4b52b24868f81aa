"""What TRL's trainers need beyond transformers' own."""

from typing import Any

from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError


def is_dpo_trainer(trainer: Any) -> bool:
    return any(kind.__name__ == "DPOTrainer" and kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def placeholder_dataset() -> Any:
    """What such a trainer is made with in a loader's place, since it insists on a real data set."""
    import datasets

    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[IGNORE]]})


def check_nothing_is_precomputed(args: Any) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise ArgumentError(
            "precompute_ref_log_probs is True, which adds columns to a data set, but a loader's batches are ready. "
            "Set it to False, so that the reference model scores each batch."
        )
