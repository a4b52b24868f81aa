"""Grain transforms and JAX batch types for language models, with the names of xlstm-jax."""

# ruff: noqa: E402 (the extra is checked before anything imports it)
from batchwright._engine.core.errors import require

require("batchwright.transforms", "grain", "grain", "jax")

from batchwright.transforms._batches import Batch, LLMBatch, LLMIndexedBatch, LLMLoader
from batchwright.transforms._rows import (
    CollateToBatch,
    InferSegmentations,
    PadToMaxLength,
    ReformatLazyPacking,
    ReformatPacking,
    ShiftData,
    shift_and_refine,
    shift_left,
    shift_right,
)
from batchwright.transforms._text import (
    AddEODToken,
    HFNormalizeFeatures,
    HFPrefixTokenize,
    HFTokenize,
    NormalizeFeatures,
    ParseArrayRecords,
    ParseFeatures,
    ParseTokenizedArrayRecords,
)

__all__ = [
    "AddEODToken",
    "Batch",
    "CollateToBatch",
    "HFNormalizeFeatures",
    "HFPrefixTokenize",
    "HFTokenize",
    "InferSegmentations",
    "LLMBatch",
    "LLMIndexedBatch",
    "LLMLoader",
    "NormalizeFeatures",
    "PadToMaxLength",
    "ParseArrayRecords",
    "ParseFeatures",
    "ParseTokenizedArrayRecords",
    "ReformatLazyPacking",
    "ReformatPacking",
    "ShiftData",
    "shift_and_refine",
    "shift_left",
    "shift_right",
]
