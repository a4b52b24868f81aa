"""The metrics in which GLUE's results are reported."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import is_tensor
from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array
from batchwright.glue._tasks import CLASSES, UNLABELLED, find_task, unknown_task


@dataclass(frozen=True)
class GlueMetric:
    """A task's usual metrics. Call it with predictions and labels, or give it to Trainer as `compute_metrics`.

    CoLA has `matthews_correlation`, and STS-B `pearson` and `spearmanr`. The others have `accuracy`, and MRPC and
    QQP also `f1`. Rows labelled -1 or -100 are left out.

    Args:
        task_name: One of the nine tasks.

    Examples:
        >>> GlueMetric("mrpc")([1, 0, 1, 1], [1, 0, 0, 1])
        {'accuracy': 0.75, 'f1': 0.8}
    """

    task_name: str

    def __post_init__(self) -> None:
        if not find_task(self.task_name).is_known:
            raise ArgumentError(unknown_task(self.task_name))

    def __call__(self, predictions: Any, labels: Any = None) -> dict[str, float]:
        """`predictions` holds each row's logits, class or score. Without `labels`, it is Trainer's `EvalPrediction`."""
        if labels is None:
            predictions, labels = _from_trainer(predictions)
        task = find_task(self.task_name).name
        predicted, right = _labelled_rows(_as_array(predictions), _as_array(labels), len(CLASSES.get(task, ())))
        if task == "stsb":
            return {"pearson": _pearson(predicted, right), "spearmanr": _pearson(_ranks(predicted), _ranks(right))}
        if task == "cola":
            # For two classes, Matthews' correlation is Pearson's. It is 0 by convention if one class never occurs.
            return {"matthews_correlation": float(np.nan_to_num(_pearson(predicted, right)))}
        metrics = {"accuracy": float(np.mean(predicted == right))}
        if task in ("mrpc", "qqp"):
            metrics["f1"] = float(2 * (predicted * right).sum() / max(predicted.sum() + right.sum(), 1))
        return metrics


def _from_trainer(evaluation: Any) -> tuple[Any, Any]:
    if getattr(evaluation, "label_ids", None) is None:
        raise ArgumentError(f"{brief(evaluation)} comes without labels; give predictions and labels.")
    outputs = evaluation.predictions
    # A model such as T5 returns more than its logits.
    return outputs[0] if isinstance(outputs, tuple) else outputs, evaluation.label_ids


def _as_array(values: Any) -> Array:
    return np.asarray(values.detach().cpu().double() if is_tensor(values) else values, np.float64)


def _labelled_rows(predicted: Array, right: Array, classes: int) -> tuple[Array, Array]:
    """One prediction for each label. `classes` is 0 for scores."""
    if predicted.shape == (*right.shape, classes or 1):
        predicted = predicted.argmax(axis=-1) if classes else predicted[..., 0]
    if right.ndim != 1 or predicted.shape != right.shape:
        raise ArgumentError(
            f"The predictions have the shape {predicted.shape} and the labels {right.shape}. Give one label for each "
            f"row, and either one prediction or a row of {classes or 1} logits."
        )
    is_labelled = ~np.isin(right, (UNLABELLED, IGNORE))
    if not is_labelled.any():
        raise ArgumentError("No row has a label, as in GLUE's test splits; score the validation split.")
    predicted, right = predicted[is_labelled], right[is_labelled]
    for name, values in (("predictions", predicted), ("labels", right)) if classes else ():
        if len(wrong := values[~np.isin(values, range(classes))]):
            raise ArgumentError(f"The {name} hold {wrong[0]:g}; this task's classes are 0 to {classes - 1}.")
    return predicted, right


def _pearson(first: Array, second: Array) -> float:
    """NaN if either is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return float("nan")
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - (counts - 1) / 2)[groups])
