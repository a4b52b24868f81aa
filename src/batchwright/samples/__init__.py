"""Sample inputs for compiling and tuning torch models, with the names of `aitune.torch.dataloader`."""
# ruff: noqa: E402 (the extra is checked before torch is imported)

from batchwright._engine.core.errors import require

require("batchwright.samples", "torch", "torch")

from batchwright.samples._datasets import (
    DatasetLike,
    DynamicShapeDataset,
    RowSamples,
    SingleBatchDatasetWrapper,
    _DynamicShapeDatasetWrapper,
)
from batchwright.samples._loading import (
    DataLoaderFactory,
    _list_data_collator,
    _make_dataloader_factory,
    _map_data_collator,
    default_data_collator,
    ensure_enough_samples,
    samples_generator,
)
from batchwright.samples._shapes import (
    InputConfig,
    MinMaxRandomDataset,
    ShapeProfile,
    measure_shapes,
    to_aitune_shapes,
    to_dynamic_shapes,
    to_shape_profiles,
)

__all__ = [
    "DataLoaderFactory",
    "DatasetLike",
    "DynamicShapeDataset",
    "InputConfig",
    "MinMaxRandomDataset",
    "RowSamples",
    "ShapeProfile",
    "SingleBatchDatasetWrapper",
    "_DynamicShapeDatasetWrapper",
    "_list_data_collator",
    "_make_dataloader_factory",
    "_map_data_collator",
    "default_data_collator",
    "ensure_enough_samples",
    "measure_shapes",
    "samples_generator",
    "to_aitune_shapes",
    "to_dynamic_shapes",
    "to_shape_profiles",
]
