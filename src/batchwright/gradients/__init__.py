"""Datasets of a model's gradients on pairs of inputs that differ in one feature."""

from batchwright._engine.core.checks import require

require("batchwright.gradients", "torch", "torch")

from batchwright.gradients._dataset import GradientTrainingDataset  # noqa: E402
from batchwright.gradients._labels import _invert_numeric_label as _invert_numeric_label  # noqa: E402
from batchwright.gradients._model import ModelGradients  # noqa: E402
from batchwright.gradients._pairs import Pairs, pairs_from_sentences, pairs_from_swaps  # noqa: E402

__all__ = ["GradientTrainingDataset", "ModelGradients", "Pairs", "pairs_from_sentences", "pairs_from_swaps"]
