"""GLUE's tasks, with their columns, classes and splits as the hub has them; and their metrics."""

import re
from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.collate import is_tensor
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.features import IGNORE
from batchwright._engine.core.ragged import Array
from batchwright._engine.readers.base import column_key

UNLABELLED = -1
GLUE_TASK_KEYS: dict[str, tuple[str, str | None]] = {
    "cola": ("sentence", None),
    "sst2": ("sentence", None),
    "mrpc": ("sentence1", "sentence2"),
    "qqp": ("question1", "question2"),
    "stsb": ("sentence1", "sentence2"),
    "mnli": ("premise", "hypothesis"),
    "qnli": ("question", "sentence"),
    "rte": ("sentence1", "sentence2"),
    "wnli": ("sentence1", "sentence2"),
}
"""Each task's text column, and its second one or None."""

GLUE_TASK_TEXT_KEYS = GLUE_TASK_KEYS
"""Another name for `GLUE_TASK_KEYS`."""

GLUE_TASK_HF_NAME = {task: ("glue", task) for task in GLUE_TASK_KEYS}
"""Each task's data set and configuration on the hub."""

# The diagnostic set has only a test split, for models that were trained on MNLI.
TEXT_KEYS = ChainMap[str, tuple[str, str | None]]({"ax": ("premise", "hypothesis")}, GLUE_TASK_KEYS)

# In the order of their label numbers. STS-B has scores instead.
CLASSES = {
    "cola": ("unacceptable", "acceptable"),
    "sst2": ("negative", "positive"),
    "mrpc": ("not_equivalent", "equivalent"),
    "qqp": ("not_duplicate", "duplicate"),
    "mnli": ("entailment", "neutral", "contradiction"),
    "ax": ("entailment", "neutral", "contradiction"),
    "qnli": ("entailment", "not_entailment"),
    "rte": ("entailment", "not_entailment"),
    "wnli": ("not_entailment", "entailment"),
}
SPLITS = ("train", "validation", "test")
MNLI_SPLITS = ("train", "validation_matched", "validation_mismatched", "test_matched", "test_mismatched")
_MNLI_HALVES = {"mnlim": "matched", "mnlimatched": "matched", "mnlimm": "mismatched", "mnlimismatched": "mismatched"}


@dataclass(frozen=True)
class Task:
    """One of GLUE's tasks, or a user's task as they spelled it. Names such as `mnli-mm` choose a `half` of MNLI."""

    name: str
    half: str | None = None

    @property
    def is_known(self) -> bool:
        return self.name in TEXT_KEYS

    @property
    def config(self) -> str:
        return f"{self.name}_{self.half}" if self.half else self.name

    @property
    def hub_splits(self) -> tuple[str, ...]:
        return {"mnli": MNLI_SPLITS, "ax": ("test",)}.get(self.name, SPLITS)

    def find_split(self, split: str, available: Collection[str]) -> str | None:
        """The name among `available` that `split` means, such as `validation_matched` for `dev`."""
        if split not in available:
            split = re.sub(r"^(dev|valid|val)(?=_|$)", "validation", str(split).lower())
        spellings = [split, f"{split}_{self.half or 'matched'}"] if self.name == "mnli" else [split]
        spellings += [split.removesuffix(f"_{self.half}")] if self.half else []
        return next((spelling for spelling in spellings if spelling in available), None)


def find_task(name: str) -> Task:
    """The task that a name means. Case, `-` and `_` do not matter."""
    if not isinstance(name, str):
        raise ArgumentError(unknown_task(name))
    key = column_key(name)
    return Task("mnli", _MNLI_HALVES[key]) if key in _MNLI_HALVES else Task(key if key in TEXT_KEYS else name)


def unknown_task(name: object) -> str:
    return f"{brief(name)} is not a GLUE task; use one of {', '.join(TEXT_KEYS)}."


def get_num_labels_and_is_regression(task_name: str) -> tuple[int, bool]:
    """The size of the task's output layer, and whether its labels are scores. An unknown task warns."""
    task = find_task(task_name)
    if not task.is_known:
        warn(f"{unknown_task(task_name)} Two classes are assumed.")
        return 2, False
    return (len(CLASSES[task.name]), False) if task.name in CLASSES else (1, True)


@dataclass(frozen=True)
class GlueMetric:
    """A task's usual metrics. Call it with predictions and labels, or give it to Trainer as `compute_metrics`.

    CoLA and AX have `matthews_correlation`, and STS-B `pearson` and `spearmanr`. The others have `accuracy`, and
    MRPC and QQP also `f1`. Rows labelled -1 or -100 are left out.

    Args:
        task_name: One of GLUE's tasks.

    Examples:
        >>> GlueMetric("mrpc")([1, 0, 1, 1], [1, 0, 0, 1])
        {'accuracy': 0.75, 'f1': 0.8}
    """

    task_name: str

    def __post_init__(self) -> None:
        if not find_task(self.task_name).is_known:
            raise ArgumentError(unknown_task(self.task_name))

    def __call__(self, predictions: Any, labels: Any = None) -> dict[str, float]:
        """`predictions` holds each row's logits, class, score or generated text, or is Trainer's `EvalPrediction`."""
        if labels is None:
            if (labels := getattr(predictions, "label_ids", None)) is None:
                raise ArgumentError(f"{brief(predictions)} comes without labels; give predictions and labels.")
            outputs = predictions.predictions
            predictions = outputs[0] if isinstance(outputs, tuple) else outputs  # T5 returns more than its logits.
        task, labels = find_task(self.task_name).name, _as_array(labels)
        classes = CLASSES.get(task, ())
        if isinstance(predictions, list | tuple | np.ndarray) and any(isinstance(text, str) for text in predictions):
            predictions = _from_words(predictions, labels, classes)
        predicted, right = _labelled_rows(_as_array(predictions), labels, len(classes))
        if task == "stsb":
            return {"pearson": _pearson(predicted, right), "spearmanr": _pearson(_ranks(predicted), _ranks(right))}
        if task in ("cola", "ax"):
            return {"matthews_correlation": _matthews(predicted, right)}
        metrics = {"accuracy": float(np.mean(predicted == right))}
        if task in ("mrpc", "qqp"):
            metrics["f1"] = float(2 * (predicted * right).sum() / max(predicted.sum() + right.sum(), 1))
        return metrics


def _from_words(texts: Sequence[Any] | Array, labels: Array, classes: Sequence[str]) -> list[float]:
    """Read generated answers. As in T5's evaluation, any other text counts as a wrong class, or as the score -1."""
    if labels.shape != (len(texts),):
        raise ArgumentError(
            f"There are {len(texts):,} predictions, but labels of the shape {labels.shape}; give one each."
        )
    words = [str(text).strip() for text in texts]
    if not classes:
        return [float(word) if re.fullmatch(r"\d+(\.\d+)?", word) else -1 for word in words]
    wrong = (labels + 1) % len(classes)
    return [classes.index(word) if word in classes else other for word, other in zip(words, wrong, strict=True)]


def _as_array(values: Any) -> Array:
    return np.asarray(values.detach().cpu().double() if is_tensor(values) else values, np.float64)


def _labelled_rows(predicted: Array, right: Array, classes: int) -> tuple[Array, Array]:
    """The prediction and the label of each row that has one. `classes` is 0 for scores."""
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


def _matthews(predicted: Array, right: Array) -> float:
    """The Matthews correlation, for any number of classes. It is 0 by convention if either side has only one."""
    classes = np.union1d(predicted, right)
    first, second = (hot - hot.mean(0) for hot in (predicted[:, None] == classes, right[:, None] == classes))
    spread = np.sqrt(np.square(first).sum() * np.square(second).sum())
    return float((first * second).sum() / spread) if spread else 0.0


def _pearson(first: Array, second: Array) -> float:
    """The correlation, or NaN if either side is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return float("nan")
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: Array) -> Array:
    """Each value's rank. Equal values share the mean of theirs."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - (counts - 1) / 2)[groups])
