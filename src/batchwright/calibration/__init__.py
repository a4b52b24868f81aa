"""Calibration sets for compressing models, and statistics over them that count real tokens only."""
# ruff: noqa: E402 (the extra is checked before torch is imported)

from batchwright._engine.core.checks import require

require("batchwright.calibration", "torch", "torch")

from batchwright.calibration._covariance import InputStatistics, collect_covariance
from batchwright.calibration._fisher import collect_fisher
from batchwright.calibration._sampling import sample_documents, sample_windows
from batchwright.calibration._sets import CalibrationSet

__all__ = [
    "CalibrationSet",
    "InputStatistics",
    "collect_covariance",
    "collect_fisher",
    "sample_documents",
    "sample_windows",
]
