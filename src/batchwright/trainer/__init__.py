"""A transformers `Trainer` that trains, evaluates and resumes from a `Loader`."""

# ruff: noqa: E402
from batchwright._engine.core.errors import ArgumentError, require

require("batchwright.trainer", "torch", "torch", "accelerate")

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import transformers

from batchwright._engine.core.features import IDS, IGNORE
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of, restarted
from batchwright._engine.order.stream import RowStream
from batchwright.trainer import _checks
from batchwright.trainer._feed import (
    FedBatch,
    Feed,
    MicroBatches,
    as_arguments_say,
    replace_saved_state,
    starting_loader,
)
from batchwright.trainer._losses import Evaluation, SourceLosses, count_update, replaced, train_on

__all__ = ["LoaderMixin", "Trainer"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class LoaderMixin(_Base):  # type: ignore[misc]
    """Lets a `Trainer` subclass take loaders as `train_dataset` and `eval_dataset`. List it before that class.

    The loaders need `format="transformers"`. The trainer shows them its model. Their `global_batch_size` replaces the
    per-device batch sizes. A `compute_loss` of your own returns the mean over its batch's targets.

    Args:
        log_source_losses: Log the training loss of each source of a mixture, as `loss_<name>`.

    Examples:
        >>> class DPOTrainer(LoaderMixin, trl.DPOTrainer):
        ...     pass
    """

    eval_dataset: Any

    def __init__(self, *args: Any, log_source_losses: bool = False, **kwargs: Any) -> None:
        _checks.check_has_hooks()
        call = inspect.signature(super().__init__).bind_partial(*args, **kwargs)
        given = call.arguments
        self._eval_loaders: dict[str, Loader] = {}
        self._logs_source_losses = log_source_losses
        # While `train` runs: a copy of the loader that knows the checkpoint's history, and the sums of the losses.
        self._running_loader: Loader | None = None
        self._source_losses: SourceLosses | None = None
        names = ("train_dataset", "eval_dataset")
        loaders = {name: given[name] for name in names if _checks.holds_loaders(given.get(name))}
        self._placeholder: Any = [{}]
        if loaders:
            _checks.check_takes_loaders(self, given)
            if hasattr(super(), "_prepare_dataset"):  # TRL's trainers insist on a real data set.
                import datasets

                self._placeholder = datasets.Dataset.from_dict({IDS: [[0]], "labels": [[IGNORE]]})
        given |= dict.fromkeys(loaders, self._placeholder)
        super().__init__(*call.args, **call.kwargs)
        self._default_collator = self.data_collator if given.get("data_collator") is None else None
        for name, loader in loaders.items():
            setattr(self, name, loader)

    @property
    def _train_loader(self) -> Loader | None:
        return self.train_dataset if _checks.holds_loaders(self.train_dataset) else None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, allow_changes: bool = False, **kwargs: Any) -> Any:
        """Train or resume. With `allow_changes`, this mixture takes over from a checkpoint that had another."""
        given = self._train_loader
        if self._logs_source_losses:
            _checks.check_has_source_losses(given)
        if given is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        recipe_of(given).objective.check_has_targets()
        loader = starting_loader(self, given, resume_from_checkpoint, allow_changes=allow_changes)
        replace_saved_state(self, loader, None)
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not sharded:
            # After an evaluation, accelerate would skip DDP in silence, and each rank would train alone.
            self.model._is_accelerate_prepared = False
        losses = SourceLosses(given.source_names, self.args.device) if self._logs_source_losses else None
        step = partial(self._step, self.training_step, cursor_of(given).stream)
        with replaced(self, training_step=step, _running_loader=loader, _source_losses=losses):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """`Loader.set_weights` for the run in progress: call it from a callback, on all ranks. Checkpoints keep it."""
        feed = self.callback_handler.train_dataloader
        if self._running_loader is None or not isinstance(feed, Feed):
            raise ArgumentError("No run on a loader is in progress; before train, give the weights to mix.")
        feed.set_weights(weights, 0 if self.args.ignore_data_skip else self._batches_done)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._source_losses and "loss" in logs:
            logs |= self._source_losses.take(self.accelerator)
        super().log(logs, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        # By name, because subclasses inspect or tokenise whatever else they are given.
        if isinstance(eval_dataset, Loader):
            self._eval_loaders[""], eval_dataset = eval_dataset, ""
        elif _checks.holds_loaders(eval_dataset):
            with replaced(self, eval_dataset=eval_dataset):
                return super().evaluate(None, *args, **kwargs)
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
        if self._running_loader is None:
            return self._feed(as_arguments_say(loader, self.args))
        return self._feed(self._running_loader, with_sources=self._logs_source_losses)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Feed):
            return dataloader.resumed_at(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self._eval_loaders.pop(chosen) if chosen in self._eval_loaders else self.eval_dataset[chosen]
        if isinstance(chosen, Loader):
            return self._evaluation_feed(chosen, in_order=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            # Users pair the predictions with the records of a file.
            return self._evaluation_feed(test_dataset, in_order=True)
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
        loop = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        return Evaluation(self).run(loop, f"{kwargs.get('metric_key_prefix', 'eval')}_loss")

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        if batch_samples and isinstance(batch_samples[0], MicroBatches):
            return count_update(self, batch_samples[0].batches)
        if batch_samples and isinstance(batch_samples[0], FedBatch):
            return count_update(self, batch_samples)
        return super()._get_num_items_in_batch(batch_samples, device)

    @property
    def _batches_done(self) -> int:
        return int(self.state.global_step * self.args.gradient_accumulation_steps)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(feed := self.callback_handler.train_dataloader, Feed):
            replace_saved_state(self, feed.loader, feed.state_after(self._batches_done))
        return super()._save_checkpoint(*args, **kwargs)

    def _step(
        self,
        training_step: Callable[..., Any],
        stream: RowStream,
        model: Any,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Wraps `training_step`, a subclass's too. `stream` is the one that the user's loader had at the start."""
        if cursor_of(self.train_dataset).stream is not stream:
            raise ArgumentError(
                "The loader got new weights or a new state during the run, but a Trainer trains from a copy of it. "
                "Call trainer.set_weights(weights) instead."
            )
        return train_on(self, training_step, model, inputs, num_items_in_batch, self._source_losses)

    def _evaluation_feed(self, loader: Loader, *, in_order: bool) -> Feed:
        """The loader keeps its seed, so that runs with different seeds are scored on the same noise."""
        self._show_model(loader)
        drop_last = loader.drop_last or self.args.dataloader_drop_last
        workers = loader.workers or self.args.dataloader_num_workers
        return self._feed(
            restarted(loader, in_order=in_order, drop_last=drop_last, workers=workers, micro_batch_size=None)
        )

    def _show_model(self, loader: Loader) -> None:
        # The training data comes first, since it names the classes of a new head.
        for shown in (self._train_loader, loader):
            if shown is not None and shown.format == "transformers":
                _checks.hand_over_model(self, shown)

    def _feed(self, loader: Loader, *, with_sources: bool = False) -> Feed:
        _checks.check_job(self, loader)
        self._show_model(loader)
        if self.data_collator is not self._default_collator:
            _checks.check_collator(self.data_collator, has_other_use=self._train_loader is None)
        return Feed(loader, with_sources=with_sources)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers tokenise their data sets here."""
        return dataset if dataset is self._placeholder else super()._prepare_dataset(dataset, *args, **kwargs)


class Trainer(LoaderMixin, transformers.Trainer):
    """`transformers.Trainer`, with loaders as `train_dataset` and `eval_dataset`.

    Examples:
        >>> Trainer(model, arguments, train_dataset=Loader(pad(store, 128), 32, format="transformers")).train()
    """
