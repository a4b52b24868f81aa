"""The methods through which a `Trainer` meets its data."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.loading.loader import Loader, cursor_of
from batchwright._engine.order.stream import RowStream
from batchwright.trainer._checkpoints import BatchwrightLoaderState, resumed_loader
from batchwright.trainer._checks import (
    check_collator,
    check_has_source_losses,
    check_job,
    check_one_batch_size,
    check_starts_afresh,
    holds_loaders,
)
from batchwright.trainer._feed import Feed
from batchwright.trainer._source_losses import ROW_SOURCES, SourceLosses

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _Run(NamedTuple):
    """One call of `train`. `loader` knows the checkpoint's history; `given` is the stream of the user's own loader."""

    loader: Loader
    given: RowStream
    source_losses: SourceLosses | None


class LoaderMixin(_Base):  # type: ignore[misc]
    """Lets a `Trainer` subclass take loaders as `train_dataset` and `eval_dataset`. List it before that class.

    The loaders need `format="transformers"`. Their `global_batch_size` replaces the per-device batch sizes.

    Args:
        log_source_losses: Log the training loss of each source of a mixture, as `loss_<name>`.
    """

    eval_dataset: Any

    def __init__(self, *args: Any, log_source_losses: bool = False, **kwargs: Any) -> None:
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = call.arguments
        self._eval_loaders: dict[str, Loader] = {}
        self._eval_totals: torch.Tensor | None = None
        self._logs_source_losses = log_source_losses
        self._run: _Run | None = None
        loaders = {name: given[name] for name in ("train_dataset", "eval_dataset") if holds_loaders(given.get(name))}
        self._placeholder = self._make_placeholder() if loaders else None
        given |= dict.fromkeys(loaders, self._placeholder)
        super().__init__(*call.args, **call.kwargs)
        self._default_collator = self.data_collator if given.get("data_collator") is None else None
        for name, loader in loaders.items():
            setattr(self, name, loader)

    @property
    def _train_loader(self) -> Loader | None:
        return self.train_dataset if holds_loaders(self.train_dataset) else None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, allow_changes: bool = False, **kwargs: Any) -> Any:
        """As the base class's. With `allow_changes`, this mixture takes over from a checkpoint that had another."""
        given = self._train_loader
        if self._logs_source_losses:
            check_has_source_losses(given)
        if given is not None:
            loader = self._starting_loader(given, resume_from_checkpoint, allow_changes)
            losses = SourceLosses(given.source_names, self.args.device) if self._logs_source_losses else None
            self._run = _Run(loader, cursor_of(given).stream, losses)
            self._replace_saved_state(given, None)
            sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
            if self.args.world_size > 1 and self.model_wrapped is self.model and not sharded:
                # After an evaluation, accelerate would skip DDP in silence, and each rank would train alone.
                self.model._is_accelerate_prepared = False
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._run = None

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """`Loader.set_weights` for the run in progress: call it from a callback, on all ranks. Checkpoints keep it."""
        feed = self.callback_handler.train_dataloader
        if self._run is None or not isinstance(feed, Feed):
            raise ArgumentError("No run on a loader is in progress; before train, give the weights to mix.")
        feed.set_weights(weights, 0 if self.args.ignore_data_skip else self._batches_done)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if run and cursor_of(self.train_dataset).stream is not run.given:
            raise ArgumentError(
                "The loader got new weights or a new state during the run, but a Trainer trains from a copy of it. "
                "Call trainer.set_weights(weights) instead."
            )
        if not run or not run.source_losses or ROW_SOURCES not in inputs:
            return super().training_step(model, inputs, *args, **kwargs)
        with run.source_losses.watching(model, inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._run and self._run.source_losses and "loss" in logs:
            logs |= self._run.source_losses.take(self.accelerator)
        super().log(logs, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        # By name, because subclasses inspect or tokenise whatever else they are given.
        if isinstance(eval_dataset, Loader):
            self._eval_loaders[""], eval_dataset = eval_dataset, ""
        elif holds_loaders(eval_dataset):
            own, self.eval_dataset = self.eval_dataset, eval_dataset
            try:
                return super().evaluate(None, *args, **kwargs)
            finally:
                self.eval_dataset = own
        return super().evaluate(eval_dataset, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self._train_loader
        if loader is None:
            return super().get_train_dataloader()
        if loader.steps is not None:
            accumulated = self.args.gradient_accumulation_steps
            if loader.steps % accumulated or self.args.max_steps * accumulated > loader.steps:
                raise ArgumentError(
                    f"The loader has steps={loader.steps}, and each update takes {accumulated} of them; "
                    f"use a multiple of {accumulated} that covers max_steps."
                )
            self.args.num_train_epochs = 1  # The loader's pass is the whole run.
        if self._run is None:
            return self._feed(loader)
        return self._feed(self._run.loader, with_sources=self._logs_source_losses)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Feed):
            return dataloader.resumed_at(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self._eval_loaders.pop(chosen) if chosen in self._eval_loaders else self.eval_dataset[chosen]
        return self._feed(chosen) if isinstance(chosen, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._feed(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        return dataloader.rows if isinstance(dataloader, Feed) else super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if self._train_loader is None:
            return super().get_total_train_batch_size(args)
        return self._train_loader.global_batch_size * args.gradient_accumulation_steps

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over all targets, and filler rows reach no metric, on any world size."""
        if not isinstance(dataloader, Feed):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.args.batch_eval_metrics:
            raise ArgumentError("batch_eval_metrics is True, which needs accelerate's own loader; set it to False.")
        self.gather_function = lambda values: _first_rows(self.accelerator.gather(values), dataloader.real_rows)
        self._eval_totals = totals = torch.zeros(2, dtype=torch.float64)
        # Trainer repeats a batch's loss this often, to have one for each row.
        own_size, loader = self.args.per_device_eval_batch_size, dataloader.loader
        self.args.per_device_eval_batch_size = loader.global_batch_size // loader.world_size
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.per_device_eval_batch_size = own_size
            self._eval_totals, self.gather_function = None, self.accelerator.gather_for_metrics
        loss, targets = self.accelerator.reduce(totals.float().to(self.args.device), "sum").tolist()
        output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = loss / max(targets, 1)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._eval_totals is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        targets = int(inputs.get("shift_labels", inputs["labels"]).ne(IGNORE).sum())
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if targets and loss is not None:
            self._eval_totals += torch.tensor([float(loss) * targets, targets], dtype=torch.float64)
        return loss, *rest

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        # Without a count, each rank's evaluation loss is the mean over its own targets.
        count = None if self._eval_totals is not None else super()._get_num_items_in_batch(batch_samples, device)
        return torch.where(count > 0, count, 1) if isinstance(count, torch.Tensor) else count

    @property
    def _batches_done(self) -> int:
        return int(self.state.global_step * self.args.gradient_accumulation_steps)

    def _starting_loader(self, loader: Loader, checkpoint: Any, allow_changes: bool) -> Loader:
        check_one_batch_size(loader)
        if checkpoint is True and Path(self.args.output_dir).is_dir():
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint and checkpoint is not True and not self.args.ignore_data_skip:
            return resumed_loader(Path(checkpoint), loader, self._identity(loader), allow_changes=allow_changes)
        if checkpoint is not True:
            check_starts_afresh(loader)
        return loader

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(feed := self.callback_handler.train_dataloader, Feed):
            self._replace_saved_state(feed.loader, feed.state_after(self._batches_done))
        return super()._save_checkpoint(*args, **kwargs)

    def _replace_saved_state(self, loader: Loader, state: dict[str, Any] | None) -> None:
        """A new callback, since `restore_callback_states_from_checkpoint` brings back the checkpoint's own."""
        # A new list, because a callback that saves may be in a loop over the old one.
        others = [own for own in self.callback_handler.callbacks if not isinstance(own, BatchwrightLoaderState)]
        self.callback_handler.callbacks = [*others, BatchwrightLoaderState(self._identity(loader), state)]

    def _feed(self, loader: Loader, *, with_sources: bool = False) -> Feed:
        check_job(self, loader)
        if self.data_collator is not self._default_collator:
            check_collator(self.data_collator, has_other_use=self._train_loader is None)
        # Otherwise each rank divides by its own count of targets, and results depend on the world size.
        self.args.average_tokens_across_devices = True
        return Feed(loader, with_sources=with_sources)

    def _identity(self, loader: Loader) -> dict[str, Any]:
        state = loader.state_dict()
        return {
            **{field: state[field] for field in ("data", "seed", "shuffle", "has_steps")},
            "global batch size": self.get_total_train_batch_size(self.args),
            "drop_last": loader.global_batch_size if loader.drop_last and not loader.steps else False,
        }

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers tokenise their data sets here."""
        return dataset if dataset is self._placeholder else super()._prepare_dataset(dataset, *args, **kwargs)

    def _make_placeholder(self) -> Any:
        """What the base class gets in a loader's place. TRL's trainers insist on a real data set."""
        if not hasattr(super(), "_prepare_dataset"):
            return [{}]
        import datasets

        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[IGNORE]]})


class Trainer(LoaderMixin, transformers.Trainer):
    """`transformers.Trainer`, with loaders as `train_dataset` and `eval_dataset`."""


def _first_rows(values: Any, rows: int) -> Any:
    return type(values)(_first_rows(v, rows) for v in values) if isinstance(values, tuple | list) else values[:rows]
