"""A loader as `Trainer` drives one, and what a checkpoint says about its data."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS
from batchwright._engine.loader.loader import (
    Loader,
    cursor_of,
    is_seed_given,
    recipe_of,
    restarted,
    row_sources,
    set_recipe,
)
from batchwright._engine.loader.loss import with_some_label
from batchwright._engine.objectives.base import LABEL_MASK, ROW_MASK, Objective
from batchwright._engine.order.mixture import datasets_of
from batchwright.trainer._checks import check_sampling, check_starts_afresh

_START_AFRESH = "To train on from its weights on other data, load them with from_pretrained and start a new run."


class Feed:
    """Gives a Trainer the batches of a copy of a loader. It is no `DataLoader`, so accelerate cannot shard it again."""

    def __init__(self, loader: Loader, *, with_sources: bool = False) -> None:
        self.loader, self.first_step, self.epoch, self._with_sources = restarted(loader), 0, 0, with_sources
        # Trainer counts targets itself, over all the batches that it accumulates.
        set_recipe(self.loader, replace(recipe_of(loader), with_counts=False, keeps_filler=True))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(self.epoch)
        self.loader.seek(self.first_step)
        objective, is_listed = recipe_of(self.loader).objective, bool(self.loader.micro_batch_size)
        for step, given in enumerate(self.loader, self.first_step):
            batches = [FedBatch.of(batch, objective) for batch in (given if is_listed else [given])]
            if self._with_sources:
                sources = np.split(row_sources(self.loader, step), len(batches))
                for batch, of_rows in zip(batches, sources, strict=True):
                    batch.sources = of_rows.tolist()
            yield MicroBatches(batches) if is_listed else batches[0]

    @property
    def rows(self) -> int:
        current = cursor_of(self.loader).current
        return current.end - current.start_of(0)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def resumed_at(self, step: int) -> "Feed":
        """A feed that begins at `step`. It shares this one's loader, so new weights reach both."""
        resumed = copy.copy(self)
        resumed.first_step = step
        return resumed

    def set_weights(self, weights: Mapping[str, float], steps_done: int) -> None:
        if self.loader.steps and self.loader.step < steps_done:
            self.loader.seek(steps_done)  # A resumed run has not asked for its first batch yet.
        self.loader.set_weights(weights)

    def state_after(self, steps_done: int) -> dict[str, Any] | None:
        """The loader's state for a checkpoint. Only a run with `steps` can change its data, and so needs one."""
        if not self.loader.steps:
            return None
        loader = copy.copy(self.loader)
        loader.seek(steps_done)
        return loader.state_dict()


class FedBatch(dict[str, Any]):
    """The model's inputs. What else is known of them is an attribute, since every key reaches the model."""

    objective: Objective
    targets: int  # What the batch's loss is the mean over.
    is_real: torch.Tensor  # False for a filler row.
    is_scored: torch.Tensor | None  # Which rows have a label, if it is one that a loss cannot ignore, such as a score.
    sources: list[int]  # Each row's, with `log_source_losses`.

    @classmethod
    def of(cls, given: dict[str, Any], objective: Objective) -> Self:
        """Take the masks of rows out of a batch. Filler stays only where its labels keep it out of the loss."""
        batch = cls(_rows(given, given[ROW_MASK], objective) if objective.drops_filler else given)
        batch.objective, batch.targets = objective, int(objective.targets_in(batch))
        batch.is_real, is_labelled = batch.pop(ROW_MASK), batch.pop(LABEL_MASK, None)
        batch.is_scored = None if objective.can_ignore_labels else is_labelled
        return batch

    def for_loss(self) -> dict[str, Any]:
        """Inputs whose loss is the mean over the targets. Without targets its gradient is finite."""
        if self.is_scored is not None:
            return _rows(self, self.is_scored, self.objective)
        # Made-up labels would reach the logs of a language model's losses and accuracy.
        is_fine = self.targets or self.objective.predicts_next_token
        return dict(self) if is_fine else with_some_label(self, torch.tensor(0))

    def without_filler(self, outputs: torch.Tensor) -> torch.Tensor:
        """Keep the outputs of this batch's real rows. A padded pair's two rows come one after the other."""
        objective, is_real = self.objective, self.is_real.to(outputs.device)
        if objective.shape.packed and not objective.model_has_loss and outputs.shape[:2] != self[IDS].shape:
            return outputs  # One for each document, even if there are as many of those as rows.
        if len(outputs) != len(is_real):
            return outputs if is_real.any() else outputs[:0]
        if objective.rows_per_example > 1 and not objective.shape.packed:
            return torch.stack(outputs[is_real].tensor_split(objective.rows_per_example), dim=1).flatten(0, 1)
        return outputs[is_real]


def _rows(batch: dict[str, Any], kept: torch.Tensor, objective: Objective) -> dict[str, Any]:
    """Select rows. If none is kept the first example stays, since all ranks must run the model, and on some row."""
    if kept.all():
        return dict(batch)
    rows = kept.nonzero()[:, 0].tolist() or range(0, len(kept), len(kept) // objective.rows_per_example)

    def of_rows(values: Any) -> Any:
        chosen = [row for row in rows if row < len(values)]  # A pair's own values stand once.
        return [values[row] for row in chosen] if isinstance(values, list) else values[chosen]

    media = objective.media
    return {key: values if media and media.lacks_rows(key) else of_rows(values) for key, values in batch.items()}


class MicroBatches(dict[str, Any]):
    """A step's batches, which Trainer takes for one. Its keys serve only Trainer's counts of tokens and FLOPs."""

    def __init__(self, batches: list[FedBatch]) -> None:
        counted = [key for key in (IDS, "attention_mask") if getattr(batches[0].get(key), "ndim", 0) == 2]
        super().__init__({key: torch.cat([batch[key].flatten() for batch in batches]) for key in counted})
        self.batches = batches


class BatchwrightLoaderState(transformers.TrainerCallback, ExportableState):
    """Puts the identity of the data into each checkpoint's `trainer_state.json`, under this class's name.

    `loader` is the state of a loader with `steps`, which holds the history of its sources and weights.
    """

    def __init__(self, identity: dict[str, Any], loader: dict[str, Any] | None = None) -> None:
        self.identity, self.loader = identity, loader

    def state(self) -> dict[str, Any]:
        return {"args": {"identity": self.identity, "loader": self.loader}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.ignore_data_skip and state.global_step >= state.max_steps:
            raise ArgumentError(
                f"The checkpoint is at step {state.global_step}, and this run ends at step {state.max_steps}, so no "
                f"batch would be trained: ignore_data_skip restarts the data, but not the count. {_START_AFRESH}"
            )
        state.stateful_callbacks[type(self).__name__] = self.state()


def starting_loader(trainer: Any, loader: Loader, checkpoint: Any, *, allow_changes: bool) -> Loader:
    """The loader of a run. `checkpoint` is `resume_from_checkpoint`."""
    args = trainer.args
    _check_accumulation(loader, args.gradient_accumulation_steps)
    check_sampling(loader, args)
    if checkpoint is True and Path(args.output_dir).is_dir():
        checkpoint = get_last_checkpoint(args.output_dir)
    if checkpoint and checkpoint is not True and not args.ignore_data_skip:
        return _resumed_loader(trainer, Path(checkpoint), loader, allow_changes=allow_changes)
    if checkpoint is not True:
        check_starts_afresh(loader)
    return as_arguments_say(loader, args)


def as_arguments_say(loader: Loader, args: Any, saved: Mapping[str, Any] | None = None) -> Loader:
    """A copy that obeys what the user set in the arguments. A checkpoint's `saved` identity keeps its order."""
    seed = loader.seed
    if is_seed_given(loader):
        if saved is None and args.data_seed not in (None, seed):
            raise ArgumentError(f"data_seed is {args.data_seed}, but the loader's seed is {seed}. Leave one out.")
    elif saved is not None:
        seed = saved["seed"]
    elif args.data_seed is not None:
        seed = args.data_seed
    elif args.seed != type(args).seed:
        seed = args.seed
    drop_last = loader.drop_last or bool(args.dataloader_drop_last and (saved is None or saved["drop_last"]))
    return restarted(loader, seed=seed, drop_last=drop_last, workers=loader.workers or args.dataloader_num_workers)


def _check_accumulation(loader: Loader, batches: int) -> None:
    has_schedule = len(cursor_of(loader).current.planned.spans) > 1
    if batches > 1 and (loader.micro_batch_size or has_schedule):
        cause = "micro_batch_size" if loader.micro_batch_size else "changing global_batch_size"
        raise ArgumentError(
            f"gradient_accumulation_steps is {batches}, but with the loader's {cause} each of its steps is an update. "
            "Leave it out, and let the loader's micro_batch_size say how many rows a rank runs at once."
        )


def replace_saved_state(trainer: Any, loader: Loader, state: dict[str, Any] | None) -> None:
    """Set what checkpoints save, in a new callback, since Trainer may have restored that of an earlier checkpoint."""
    handler = trainer.callback_handler
    # A new list, because a callback that saves may be in a loop over the old one.
    others = [callback for callback in handler.callbacks if not isinstance(callback, BatchwrightLoaderState)]
    handler.callbacks = [*others, BatchwrightLoaderState(_identity(trainer, loader), state)]


def _identity(trainer: Any, loader: Loader) -> dict[str, Any]:
    state, spans = loader.state_dict(), cursor_of(loader).current.planned.spans
    sizes = {str(span.step): span.size for span in spans}
    return {
        **{field: state[field] for field in ("data", "seed", "shuffle", "has_steps")},
        "global batch size": sizes if len(spans) > 1 else spans[0].size * trainer.args.gradient_accumulation_steps,
        "drop_last": loader.global_batch_size if loader.drop_last and not loader.steps else False,
    }


def _resumed_loader(trainer: Any, checkpoint: Path, loader: Loader, *, allow_changes: bool) -> Loader:
    """A copy of `loader` that knows the checkpoint's earlier sources and weights."""
    saved, updates = _read(checkpoint)
    loader = as_arguments_say(loader, trainer.args, saved.identity)
    identity = _identity(trainer, loader)

    def misfit(field: str, fix: str) -> ArgumentError:
        return ArgumentError(
            f"The checkpoint {checkpoint} does not fit: its {field} is {saved.identity.get(field)!r}, "
            f"and this run's is {identity[field]!r}. {fix} {_START_AFRESH}"
        )

    differing = [field for field, value in identity.items() if saved.identity.get(field) != value]
    for field in differing:
        if field != "data" or not loader.steps:
            raise misfit(field, "Restore the setting.")
    if not loader.steps or not (saved.loader or differing):
        return loader
    sources = [dataset.fingerprint for dataset in datasets_of(loader.data).values()]
    if not saved.loader and saved.identity.get("data") not in sources:
        advice = (
            "It is of release 0.1, which does not name its sources. Restore the data. To change a mixture, bring the "
            "checkpoint up to date first: resume it with its own data until a new one is saved."
        )
        raise misfit("data", advice)
    state = saved.loader or {"version": 1, "epoch": 0, **saved.identity}
    if isinstance(identity["global batch size"], int):
        # Accumulation may stand in for batch size, so the steps are counted anew, in this loader's batches.
        row, size = updates * identity["global batch size"], loader.global_batch_size
        state = state | {"step": row // size, "row": row, "global_batch_size": size, "sizes": []}
    try:
        loader.load_state_dict(state, allow_changes=allow_changes)
    except ArgumentError as error:
        raise ArgumentError(f"The checkpoint {checkpoint} cannot be resumed. {error}") from None
    return loader


def _read(checkpoint: Path) -> tuple[BatchwrightLoaderState, int]:
    """What a checkpoint says about its data, and its number of updates."""
    if not checkpoint.is_dir():
        raise ArgumentError(f"There is no checkpoint folder {checkpoint}. Check the path.")
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        saved = state["stateful_callbacks"][BatchwrightLoaderState.__name__]["args"]
        return BatchwrightLoaderState(saved["identity"], saved.get("loader")), state["global_step"]
    except (OSError, ValueError, KeyError):
        raise ArgumentError(
            f"The checkpoint {checkpoint} does not say which data it was trained on. {_START_AFRESH}"
        ) from None
