"""A Trainer's steps and evaluations, with the same losses and outputs on any world size.

Each batch's loss is the mean over its own targets, and is then weighted as `Loader.loss` does it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from transformers import EvalPrediction

from batchwright._engine.core.collate import pad_sequences
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS, IGNORE
from batchwright._engine.loader.loss import forward_inputs, loss_from_outputs, reaching_all_weights, share_of
from batchwright._engine.objectives.base import LABELS, SHIFT_LABELS, Objective
from batchwright._engine.objectives.causal import COMPLETION_MASK
from batchwright._engine.objectives.layout import ATTENTION_MASK
from batchwright._engine.objectives.model import is_pretrained, keywords_of, unwrapped
from batchwright._engine.objectives.supervised import Texts
from batchwright.trainer._checks import overrides_compute_loss, trl_trainer
from batchwright.trainer._feed import FedBatch, MicroBatches


def count_update(trainer: Any, batches: Sequence[FedBatch]) -> torch.Tensor:
    """The targets of these batches in all processes, and at least 1."""
    local = torch.tensor([sum(batch.targets for batch in batches)], device=trainer.args.device)
    total: torch.Tensor = trainer.accelerator.gather(local).sum()
    return total.clamp(min=1)


def train_on(
    trainer: Any,
    training_step: Callable[..., Any],
    model: Any,
    inputs: Any,
    total: Any,
    by_source: "SourceLosses | None",
) -> Any:
    """Take `training_step` on a batch, or on each micro-batch of a step. `total` is what `count_update` gave."""
    step, accelerator = partial(_weighted_step, trainer, training_step, model, total, by_source), trainer.accelerator
    if isinstance(inputs, FedBatch):
        return step(inputs)
    if not isinstance(inputs, MicroBatches):
        return training_step(model, inputs, total)
    # An epoch's last step may hold micro-batches that are filler on all ranks, of which TRL can log nothing.
    real_rows = torch.tensor([[int(batch.is_real.sum()) for batch in inputs.batches]], device=accelerator.device)
    batches, losses = list(compress(inputs.batches, accelerator.gather(real_rows).sum(0).tolist())), []
    always_reduces = trainer.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    for batch in batches:
        # As in Trainer's own accumulation, only the last batch reduces the gradients.
        is_last = batch is batches[-1]
        accelerator.gradient_state._set_sync_gradients(is_last)
        with nullcontext() if is_last or always_reduces else accelerator.no_sync(model):
            losses.append(step(batch))
    return sum(losses)


def _weighted_step(
    trainer: Any,
    training_step: Callable[..., Any],
    model: Any,
    total: Any,
    by_source: "SourceLosses | None",
    batch: FedBatch,
) -> Any:
    # Trainer divides by the number of batches in the update, and DDP by the number of processes.
    shares = trainer.current_gradient_accumulation_steps * trainer.accelerator.num_processes
    compute_loss = trainer.compute_loss

    def weighted_loss(module: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with _masks_past_trl(trainer, module, inputs), by_source.watch(module, batch) if by_source else nullcontext():
            mean = reaching_all_weights(compute_loss(module, inputs, *args, **kwargs), batch.objective, model, batch)
        return share_of(mean, torch.tensor(batch.targets, device=mean.device), total, shares)

    with (
        _taking_the_mean(trainer, model, batch) as count,
        replaced(trainer, compute_loss=weighted_loss, loss_is_scaled_for_ga=False),
    ):
        return training_step(model, batch.for_loss(), count)


class SourceLosses:
    """Sums each source's next-token cross-entropy and its targets, from the logits that training computes anyway."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        self._totals = torch.zeros(2, len(names), device=device)

    def watch(self, model: torch.nn.Module, batch: FedBatch) -> Any:
        """A context in which the model's outputs are added as those of this batch."""
        return model.register_forward_hook(lambda _model, _inputs, outputs: self._add(outputs, batch))

    def take(self, accelerator: Any) -> dict[str, float]:
        """The mean on all ranks since the last call, of the sources that had targets. Every rank must call it."""
        losses, counts = accelerator.reduce(self._totals, "sum").tolist()
        self._totals.zero_()
        return {
            f"loss_{name}": loss / count for name, loss, count in zip(self._names, losses, counts, strict=True) if count
        }

    @torch.no_grad()
    def _add(self, outputs: Any, batch: FedBatch) -> None:
        targets = batch.get(SHIFT_LABELS, torch.nn.functional.pad(batch[LABELS][:, 1:], (0, 1), value=IGNORE))
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if logits is None or logits.shape[:-1] != targets.shape:
            raise ArgumentError(
                "log_source_losses needs the logits of every token, and the model did not return them. "
                "Switch off any fused or chunked loss, or leave log_source_losses out."
            )
        # Row by row, so that only one row's logits are held in float32.
        for row_logits, row_targets, source in zip(logits, targets.to(logits.device), batch.sources, strict=True):
            loss = torch.nn.functional.cross_entropy(row_logits.float(), row_targets, reduction="sum")
            self._totals[:, source] += torch.stack([loss, row_targets.ne(IGNORE).sum()]).to(self._totals.device)


class Evaluation:
    """One run of a trainer's `evaluation_loop`. Its loss is the mean over all targets, and filler reaches no output."""

    _batch: FedBatch  # The latest.

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._prediction_step, self._compute_metrics = trainer.prediction_step, trainer.compute_metrics
        self._loss_sum, self._targets = 0.0, 0

    def run(self, loop: Callable[[], Any], loss_name: str) -> Any:
        trainer = self._trainer
        metrics = self._metrics if self._compute_metrics else None
        with (
            replaced(trainer, prediction_step=self._step, gather_function=self._gather, compute_metrics=metrics),
            # The loop repeats a batch's losses this often, and `_step` gives one for each row already.
            replaced(trainer.args, per_device_eval_batch_size=1),
        ):
            output = loop()
        local = torch.tensor([self._loss_sum, self._targets], dtype=torch.float32, device=trainer.args.device)
        loss_sum, targets = trainer.accelerator.reduce(local, "sum").tolist()
        if targets or self._batch.objective.predicts_next_token:
            output.metrics[loss_name] = loss_sum / max(targets, 1)
        else:
            output.metrics.pop(loss_name, None)
        return output

    def _step(self, model: Any, batch: FedBatch, prediction_loss_only: bool, **options: Any) -> Any:
        self._batch = batch
        needs_two_passes = not prediction_loss_only and self._some_rank_lacks_a_score()
        with self._computing_the_loss(model):
            inputs = batch.for_loss() if prediction_loss_only else dict(batch)
            loss, outputs, labels = self._prediction_step(model, inputs, prediction_loss_only, **options)
            if needs_two_passes:
                loss = self._prediction_step(model, batch.for_loss(), True, **options)[0]
        if batch.is_scored is not None and isinstance(labels, torch.Tensor):
            labels = labels.clone()
            labels[~batch.is_scored] = torch.nan
        if loss is None:
            return None, outputs, labels
        if batch.targets:
            self._loss_sum += float(loss) * batch.targets
            self._targets += batch.targets
        is_for_pairs = batch.objective.causal and not batch.objective.model_has_loss
        return loss.repeat(batch.targets if is_for_pairs else len(batch.is_real)), outputs, labels

    def _some_rank_lacks_a_score(self) -> bool:
        """Whether a row needs an output but must stay out of the loss. A sharded model needs all ranks in each pass."""
        batch = self._batch
        if batch.is_scored is None:
            return False
        lacking = (batch.is_real & ~batch.is_scored).sum().to(self._trainer.args.device)
        return bool(self._trainer.accelerator.gather(lacking).any())

    @contextmanager
    def _computing_the_loss(self, model: Any) -> Iterator[None]:
        trainer, batch = self._trainer, self._batch
        changes: dict[str, Any] = {}
        if not batch.objective.model_has_loss and overrides_compute_loss(trainer):
            # Trainer would go by the model's arguments, and not call a loss that needs no labels.
            changes = {"label_names": ["labels"] if "labels" in batch else [], "can_return_loss": True}
        with (
            _taking_the_mean(trainer, model, batch) as targets,
            replaced(trainer, _get_num_items_in_batch=lambda *_: targets, **changes),
        ):
            yield

    def _gather(self, outputs: Any) -> Any:
        return _gather_real_rows(self._trainer.accelerator.gather, self._batch, outputs)

    def _metrics(self, prediction: EvalPrediction) -> Any:
        """Call the user's `compute_metrics`, without the rows that have no label."""
        if not isinstance(self._batch.objective, Texts) or "labels" not in self._batch:
            return self._compute_metrics(prediction)
        kept = _has_label(prediction.label_ids)
        if not np.hstack(kept).any():
            return {}
        parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
        return self._compute_metrics(EvalPrediction(*(_kept_rows(part, kept) for part in parts)))


def _has_label(labels: Any) -> Any:
    """A mask of rows. Without `eval_do_concat_batches`, labels and outputs are lists of batches, and so is this."""
    if isinstance(labels, list):
        return [_has_label(batch) for batch in labels]
    first = labels if labels.ndim == 1 else labels[:, 0]
    return ~np.isnan(first) if first.dtype.kind == "f" else first != IGNORE


def _kept_rows(values: Any, kept: Any) -> Any:
    if values is None:
        return None
    if isinstance(kept, list):
        return [_kept_rows(batch, rows) for batch, rows in zip(values, kept, strict=True)]
    if isinstance(values, dict):
        return {key: _kept_rows(part, kept) for key, part in values.items()}
    if isinstance(values, tuple | list):
        return type(values)(_kept_rows(part, kept) for part in values)
    return values[kept] if values.shape[:1] == kept.shape else values


def _masks_past_trl(trainer: Any, model: Any, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
    """Hand a dict of masks straight to the model, since SFTTrainer counts tokens by `attention_mask`."""
    if trl_trainer(trainer) != "SFTTrainer" or not isinstance(inputs.get(ATTENTION_MASK), dict):
        return nullcontext()
    masks = {ATTENTION_MASK: inputs.pop(ATTENTION_MASK)}
    hook: AbstractContextManager[Any] = model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | masks), with_kwargs=True
    )
    return hook


@contextmanager
def _taking_the_mean(trainer: Any, model: Any, batch: FedBatch) -> Iterator[torch.Tensor]:
    """Gives the `num_items_in_batch` with which a loss is the batch's own mean, whether it uses the count or not."""
    objective, name = batch.objective, trl_trainer(trainer)
    with ExitStack() as changes:
        changes.enter_context(replaced(trainer.args, average_tokens_across_devices=False))
        if name and objective.rows_per_example > 1:
            # It gathers each pair's rewards for its log.
            gather = partial(_gather_real_rows, trainer.accelerator.gather, batch)
            changes.enter_context(replaced(trainer.accelerator, gather=gather))
        if getattr(trainer, "calculate_KL", False):
            changes.enter_context(_with_mismatched_answers(trainer, batch))
        if objective.extra_keys or objective.computes_loss(batch):
            for module in filter(None, [model, getattr(trainer, "ref_model", None)]):
                changes.enter_context(_with_objective(module, objective))
        yield torch.tensor(max(batch.targets, 1), device=trainer.args.device)


@contextmanager
def _with_objective(model: Any, objective: Objective) -> Iterator[None]:
    """Keeps extra columns from the model, and makes its loss the objective's, whichever `compute_loss` calls it."""
    inner = unwrapped(model)
    given: dict[str, Any] = {}

    def before(_model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        computes_loss = bool(kwargs.keys() & objective.label_keys) and objective.computes_loss(kwargs)
        given.clear()
        given.update(kwargs if computes_loss else {})
        return args, forward_inputs(objective, inner, kwargs, computes_loss=computes_loss)

    def after(_model: Any, _args: Any, outputs: Any) -> None:
        if given:
            outputs["loss"] = loss_from_outputs(objective, inner, outputs, given)

    def without_extras(inputs: dict[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
        return {key: value for key, value in inputs.items() if key in taken or key not in objective.extra_keys}

    with ExitStack() as hooks:
        if is_pretrained(inner):
            hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(after))
        elif (keywords := keywords_of(type(inner))) is not None:
            hook = model.register_forward_pre_hook(
                lambda _, args, kwargs: (args, without_extras(kwargs, keywords)), with_kwargs=True
            )
            hooks.enter_context(hook)
        if generate := getattr(inner, "generate", None):
            hooks.enter_context(
                replaced(inner, generate=lambda *args, **kwargs: generate(*args, **without_extras(kwargs)))
            )
        yield


@contextmanager
def _with_mismatched_answers(trainer: Any, batch: FedBatch) -> Iterator[None]:
    """Add each prompt with the answer of the row before it, from which KTO estimates a divergence.

    TRL looks within a rank's rows. Looking within the global batch gives its result for one rank on any number.
    """
    prompts, answers = [], []
    for ids, attended, scored in zip(
        *(batch[key].cpu() for key in (IDS, ATTENTION_MASK, COMPLETION_MASK)), strict=True
    ):
        ids, scored = ids[attended > 0], scored[attended > 0]
        start = int(scored.argmax()) if scored.any() else len(ids)
        prompts.append(torch.stack([ids, scored], 1)[:start])
        answers.append(torch.stack([ids, scored], 1)[start:])
    ranks = gather_object([(batch.targets, answers[-1].tolist())])
    rank = trainer.accelerator.process_index
    before: Any = next((answer for count, answer in reversed(ranks[rank:] + ranks[:rank]) if count), [])
    answers = [torch.tensor(before, dtype=torch.int64).view(-1, 2), *answers[:-1]]
    rows = [torch.nn.functional.pad(torch.cat(parts), (0, 1), value=1) for parts in zip(prompts, answers, strict=True)]
    padded = pad_sequences(rows, 0, max(2, *map(len, rows))).unbind(2)
    batch.update(zip((f"KL_{key}" for key in (IDS, COMPLETION_MASK, ATTENTION_MASK)), padded, strict=True))
    batch.pop("position_ids", None)  # TRL would give them to these other rows too.
    # TRL averages the ranks' means, whatever their numbers of rows.
    weight, log_probs = batch.targets * len(ranks) / max(sum(count for count, _ in ranks), 1), trainer._compute_kl_logps
    with replaced(trainer, _compute_kl_logps=lambda *args: log_probs(*args) * weight):
        yield


def _gather_real_rows(gather: Callable[[Any], Any], batch: FedBatch, outputs: Any) -> Any:
    """All ranks' outputs for one global batch, in its order. `gather` is accelerate's, which needs equal shapes."""

    def gather_one(tensor: torch.Tensor) -> Any:
        if tensor.ndim == 0:
            return gather(tensor)
        real = batch.without_filler(tensor)
        counts = gather(torch.tensor([len(real)], device=real.device)).tolist()
        if len(counts) == 1:
            return real
        padded = torch.cat([real, real.new_zeros(max(counts) - len(real), *real.shape[1:])])
        by_rank = gather(padded).tensor_split(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(gather_one, outputs)


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while. Unlike an override, a method set so also wraps those of the user's subclasses."""
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(earlier)
