"""The methods through which a `Trainer` meets its data."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.loading.loader import Loader
from batchwright.trainer._checkpoints import BatchwrightLoaderState, check_checkpoint
from batchwright.trainer._checks import check_collator, check_job, check_starts_afresh, holds_loaders
from batchwright.trainer._feed import Feed

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class LoaderMixin(_Base):  # type: ignore[misc]
    """Lets a `Trainer` subclass take loaders as `train_dataset` and `eval_dataset`. List it before that class.

    The loaders need `format="transformers"`. Their `global_batch_size` replaces the per-device batch sizes.
    """

    eval_dataset: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = call.arguments
        self._eval_loaders: dict[str, Loader] = {}
        self._eval_totals: torch.Tensor | None = None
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

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._train_loader is not None:
            identity = self._identity(self._train_loader)
            checkpoint = resume_from_checkpoint
            if checkpoint is True and Path(self.args.output_dir).is_dir():
                checkpoint = get_last_checkpoint(self.args.output_dir)
            if checkpoint and checkpoint is not True and not self.args.ignore_data_skip:
                check_checkpoint(Path(checkpoint), identity)
            elif checkpoint is not True:
                check_starts_afresh(self._train_loader)
            self.remove_callback(BatchwrightLoaderState)
            self.add_callback(BatchwrightLoaderState(identity))
            sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
            if self.args.world_size > 1 and self.model_wrapped is self.model and not sharded:
                # After an evaluation, accelerate would skip DDP in silence, and each rank would train alone.
                self.model._is_accelerate_prepared = False
        return super().train(resume_from_checkpoint, *args, **kwargs)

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
        return self._feed(loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Feed):
            return Feed(dataloader.loader, num_batches)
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

    def _feed(self, loader: Loader) -> Feed:
        check_job(self, loader)
        if self.data_collator is not self._default_collator:
            check_collator(self.data_collator, has_other_use=self._train_loader is None)
        # Otherwise each rank divides by its own count of targets, and results depend on the world size.
        self.args.average_tokens_across_devices = True
        return Feed(loader)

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
