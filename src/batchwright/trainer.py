"""A transformers `Trainer` that trains, evaluates and resumes from a `Loader`."""

import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchwright._engine.core.checks import require
from batchwright._engine.core.dataset import IGNORE, Blend, Dataset
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.loading.loader import Loader
from batchwright._engine.store.store import Store

require("batchwright.trainer", "torch", "torch", "accelerate")

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.trainer_callback import ExportableState  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

__all__ = ["LoaderMixin", "Trainer"]


class _Feed:
    """A loader as `Trainer` drives one. It is no `DataLoader`, so accelerate cannot shard it a second time."""

    def __init__(self, loader: Loader, first_step: int = 0) -> None:
        self.loader, self.first_step, self.epoch = copy.copy(loader), first_step, 0
        self.real_rows = 0  # Of the global batch that was delivered last.
        self._move(0, 0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._move(self.epoch, self.first_step)
        size, rows = self.loader.global_batch_size, self.rows
        for step, batch in enumerate(self.loader, self.first_step):
            self.real_rows = min(size, rows - step * size)
            # Trainer counts targets itself, over all the batches that it accumulates.
            del batch["num_items_in_batch"]
            yield batch

    @property
    def rows(self) -> int:
        whole_batches = len(self) * self.loader.global_batch_size
        return whole_batches if self.loader.steps else min(whole_batches, len(self.loader.data))  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _move(self, epoch: int, step: int) -> None:
        position = {"epoch": epoch, "step": step, "row": step * self.loader.global_batch_size}
        self.loader.load_state_dict(self.loader.state_dict() | position)


class BatchwrightLoaderState(transformers.TrainerCallback, ExportableState):
    """Puts the identity of the data into each checkpoint's `trainer_state.json`, under this class's name."""

    def __init__(self, identity: dict[str, Any]) -> None:
        self.identity = identity

    def state(self) -> dict[str, Any]:
        return {"args": {"identity": self.identity}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[type(self).__name__] = self.state()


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
        loaders = {name: given[name] for name in ("train_dataset", "eval_dataset") if _holds_loaders(given.get(name))}
        given |= {name: self._placeholder(given) for name in loaders}
        super().__init__(*call.args, **call.kwargs)
        for name, loader in loaders.items():
            setattr(self, name, loader)

    @property
    def _train_loader(self) -> Loader | None:
        return self.train_dataset if _holds_loaders(self.train_dataset) else None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._train_loader is not None:
            identity = self._identity(self._train_loader)
            checkpoint = resume_from_checkpoint
            if checkpoint is True and Path(self.args.output_dir).is_dir():
                checkpoint = get_last_checkpoint(self.args.output_dir)
            if checkpoint and checkpoint is not True and not self.args.ignore_data_skip:
                _check_checkpoint(Path(checkpoint), identity)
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
        elif _holds_loaders(eval_dataset):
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
        if isinstance(dataloader, _Feed):
            return _Feed(dataloader.loader, num_batches)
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
        return dataloader.rows if isinstance(dataloader, _Feed) else super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if self._train_loader is None:
            return super().get_total_train_batch_size(args)
        return self._train_loader.global_batch_size * args.gradient_accumulation_steps

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over all targets, and filler rows reach no metric, on any world size."""
        if not isinstance(dataloader, _Feed):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.args.batch_eval_metrics:
            raise ArgumentError("batch_eval_metrics is True, which needs accelerate's own loader; set it to False.")
        self.gather_function = lambda values: _first_rows(self.accelerator.gather(values), dataloader.real_rows)
        self._eval_totals = totals = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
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

    def _feed(self, loader: Loader) -> _Feed:
        if loader.format != "transformers":
            raise ArgumentError(f"The loader has format={loader.format!r}; a Trainer needs format='transformers'.")
        if self.args.n_gpu > 1:
            raise ArgumentError(f"One process sees {self.args.n_gpu} GPUs; start one for each, with torchrun.")
        replicas = self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        wrong_rank = replicas == self.args.world_size and loader.rank != self.args.process_index
        if loader.world_size != replicas or wrong_rank:
            raise ArgumentError(
                f"The loader is rank {loader.rank} of {loader.world_size}, but this is process "
                f"{self.args.process_index} of a job with {replicas} data-parallel ranks. Give the loader those."
            )
        # Otherwise each rank divides by its own count of targets, and results depend on the world size.
        self.args.average_tokens_across_devices = True
        return _Feed(loader)

    def _identity(self, loader: Loader) -> dict[str, Any]:
        state = loader.state_dict()
        return {
            **{field: state[field] for field in ("data", "seed", "shuffle", "has_steps")},
            "global batch size": self.get_total_train_batch_size(self.args),
            "drop_last": loader.global_batch_size if loader.drop_last and not loader.steps else False,
        }

    @staticmethod
    def _placeholder(given: dict[str, Any]) -> Any:
        """What the base class gets in a loader's place. TRL's trainers insist on a data set, and tokenise it."""
        settings = given.get("args")
        if not hasattr(settings, "dataset_kwargs"):
            return [{}]
        import datasets

        settings.dataset_kwargs = {**(settings.dataset_kwargs or {}), "skip_prepare_dataset": True}  # type: ignore[union-attr]
        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[IGNORE]]})


class Trainer(LoaderMixin, transformers.Trainer):
    """`transformers.Trainer`, with loaders as `train_dataset` and `eval_dataset`."""


def _holds_loaders(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else [value]
    for item in items:
        if isinstance(item, Store | Dataset | Blend):
            rows = "pack(store, length)" if isinstance(item, Store) else "data"
            raise ArgumentError(
                f"A Trainer's data set is {brief(item)}; give Loader({rows}, batch_size, format='transformers')."
            )
    return any(isinstance(item, Loader) for item in items)


def _first_rows(values: Any, rows: int) -> Any:
    return type(values)(_first_rows(v, rows) for v in values) if isinstance(values, tuple | list) else values[:rows]


def _check_checkpoint(checkpoint: Path, identity: dict[str, Any]) -> None:
    if not checkpoint.is_dir():
        raise ArgumentError(f"There is no checkpoint folder {checkpoint}. Check the path.")
    fix = "To train on from its weights with the data starting afresh, set ignore_data_skip=True."
    try:
        callbacks = json.loads((checkpoint / "trainer_state.json").read_bytes())["stateful_callbacks"]
        saved = callbacks[BatchwrightLoaderState.__name__]["args"]["identity"]
    except (OSError, ValueError, KeyError):
        raise ArgumentError(f"The checkpoint {checkpoint} does not say which data it was trained on. {fix}") from None
    for field, value in identity.items():
        if saved.get(field) != value:
            raise ArgumentError(
                f"The checkpoint {checkpoint} does not fit: its {field} is {saved.get(field)!r}, "
                f"and this run's is {value!r}. Restore the setting. {fix}"
            )
