"""The way from NumPy to each framework and its device, and what tells a transformers model where documents lie."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwright._engine.core.documents import RowShape
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, require
from batchwright._engine.core.features import MAIN, TOKEN_TYPES
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.batches import Batch
from batchwright._engine.media.processors import MEDIA_KEYS
from batchwright._engine.objectives.layout import (
    ATTENTION_MASK,
    POSITION_IDS,
    SEGMENT_IDS,
    block_diagonal_mask,
    cumulative_lengths,
)
from batchwright._engine.objectives.media import BatchMedia
from batchwright._engine.objectives.model import ModelFacts

FormatName = Literal["numpy", "torch", "jax", "transformers"]
# Chooses a batch's keys. Its values are arrays, dicts of arrays, or constants.
Inputs = Callable[[Batch], dict[str, Any]]

# A model whose `forward` lacks these has no use for them.
_OPTIONAL = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache", POSITION_IDS, TOKEN_TYPES)


@dataclass
class Format:
    """Converts batches for one use of a loader. `convert` may run ahead, on another thread."""

    name: FormatName
    inputs: Inputs
    device: Any
    mask_dtype: str
    media: BatchMedia | None = None
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.has_torch_device:
            import torch

            self.device = torch.empty(0, device=self.device).device  # "cuda" is the GPU that is current now.

    @property
    def has_torch_device(self) -> bool:
        return self.device is not None and self.name != "jax"

    def convert(self, batch: Batch) -> dict[str, Any]:
        inputs = self.inputs(batch)
        if self.name == "jax":
            return {key: self._to_jax(array, key, batch) for key, array in inputs.items()}
        return inputs if self.name == "numpy" else self._to_torch(inputs)

    def deliver(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Move tensors to the device. On the consumer's thread, a copy joins the CUDA stream that will use it."""
        if not self.has_torch_device:
            return batch
        import torch

        non_blocking = self.device.type == "cuda"
        return _mapped(batch, torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=non_blocking))

    def _to_torch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        import torch

        # Texts become lists.
        tensors = _mapped(
            inputs, np.ndarray, lambda array: array.tolist() if array.dtype.hasobject else torch.from_numpy(array)
        )
        if self.mask_dtype != "float32":
            tensors = with_mask_dtype(tensors, getattr(torch, self.mask_dtype))
        if self.device is None or self.device.type != "cuda":
            return tensors
        # A new thread's current GPU is number 0, on which pinning would make a context.
        with torch.cuda.device(self.device):
            return _mapped(tensors, torch.Tensor, torch.Tensor.pin_memory)

    def _to_jax(self, array: Array, key: str, batch: Batch) -> Any:
        import jax

        sharding = self.device
        if array.dtype.hasobject:
            return array.tolist()
        if not isinstance(sharding, jax.sharding.Sharding):
            return jax.device_put(array, sharding)
        if array.ndim == 0 or key in batch.segment_values or (self.media and self.media.lacks_rows(key)):
            return jax.device_put(array)
        has_tokens = array.ndim > 1 and key not in (*batch.row_values, *MEDIA_KEYS)
        if not has_tokens and isinstance(sharding, jax.sharding.NamedSharding):
            sharding = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(*sharding.spec[:1]))
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        return jax.make_array_from_process_local_data(sharding, array, (len(array) * self.world_size, *array.shape[1:]))


def _mapped(inputs: dict[str, Any], kind: type, change: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `change` to each value of that kind, in nested dicts too."""
    changed = {}
    for key, value in inputs.items():
        if isinstance(value, kind):
            changed[key] = change(value)
        else:
            changed[key] = _mapped(value, kind, change) if isinstance(value, dict) else value
    return changed


def with_mask_dtype(batch: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """Give the model's type to an additive attention mask, to pixels and to sound."""
    import torch

    def cast(mask: Any) -> Any:
        is_right = mask.dtype == dtype or not mask.is_floating_point()
        return mask if is_right else mask.to(dtype).clamp(min=torch.finfo(dtype).min)

    floats = {key: batch[key] for key in batch if key in (ATTENTION_MASK, *MEDIA_KEYS)}
    return batch | _mapped(floats, torch.Tensor, cast)


def check_format(name: FormatName, device: Any) -> None:
    """Check a format and its device without starting a CUDA context, which a fork would not survive."""
    check_choice("format", name, ("numpy", "torch", "jax", "transformers"))
    if name == "numpy" and device is not None:
        raise ArgumentError(f"device is {brief(device)}, but NumPy has no devices; choose another format.")
    if name == "jax":
        require("format='jax'", "jax", "jax")
    elif name != "numpy":
        require(f"format={name!r}", "torch", "torch")
        if device is not None:
            _check_torch_device(device)


def _check_torch_device(device: Any) -> None:
    import torch

    try:
        parsed = torch.device(device)
        if parsed.type != "cuda":
            torch.empty(0, device=parsed)
        elif (parsed.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"it sees {torch.cuda.device_count()} GPUs")
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ArgumentError(f"device is {brief(device)}, which torch cannot use ({error}); give another.") from None


def check_sharding(device: Any, rows: range, global_rows: int) -> None:
    """Raise unless a JAX sharding puts on this process just the `rows` that its rank has of a batch."""
    import jax

    if device is None or isinstance(device, jax.Device):
        return
    if not isinstance(device, jax.sharding.Sharding):
        raise ArgumentError(f"device is {brief(device)}; with format='jax', give a jax.Device or a sharding.")
    total = len(rows) if device.is_fully_addressable else global_rows
    try:
        places = device.addressable_devices_indices_map((total, device.num_devices))
    except ValueError as error:
        raise ArgumentError(f"The sharding does not fit {total} rows ({error}); change global_batch_size.") from None
    needed = {row for place in places.values() if place for row in range(total)[place[0]]}
    if not device.is_fully_addressable and needed != set(rows):
        raise ArgumentError(
            f"The sharding puts rows {brief(sorted(needed))} on this process, whose rank holds rows {rows.start} to "
            f"{rows.stop - 1}. Order the mesh by process, or give the rank and world_size of its data axis."
        )


@dataclass(frozen=True)
class Separation:
    """What tells a transformers model where each document of a row lies."""

    shape: RowShape
    is_bidirectional: bool
    first_position: int
    local_attention: int | None
    max_segments: int | None = None
    facts: ModelFacts = ModelFacts()  # noqa: RUF009

    def __call__(self, inputs: dict[str, Any], batch: Batch) -> dict[str, Any]:
        """Add those keys to `inputs`, and take out any that this model has no use for."""
        if self.shape.packed:
            inputs = inputs | self._packing(batch)
        if self.facts.position_rows:
            inputs = inputs | {POSITION_IDS: np.stack([inputs[POSITION_IDS]] * self.facts.position_rows)}
        return {key: value for key, value in inputs.items() if key not in _OPTIONAL or self.facts.takes(key)}

    @property
    def moves_tokens(self) -> bool:
        """Whether a document may begin elsewhere than at the start of its row."""
        return self.shape.packed or self.shape.side == "left"

    def _packing(self, batch: Batch) -> dict[str, Any]:
        segment_ids = batch.arrays[SEGMENT_IDS]
        width = segment_ids.shape[1]
        borders = cumulative_lengths(batch.borders[MAIN], width, self.max_segments)
        # torch.compile would compile again for each new value.
        longest = int(np.diff(borders).max()) if self.max_segments is None else width
        inputs = {
            "cu_seq_lens_q": borders,
            "cu_seq_lens_k": borders.copy(),
            "max_length_q": longest,
            "max_length_k": longest,
        }
        if self.is_bidirectional:
            return inputs | {ATTENTION_MASK: self._encoder_mask(segment_ids)}
        # With a cache, transformers ignores the restarts in position_ids and documents attend to each other.
        return inputs | {"use_cache": False}

    def _encoder_mask(self, segment_ids: Array) -> Array | dict[str, Array]:
        """A 4D mask, since encoders do not find documents by position. ModernBERT takes one for each kind of layer."""
        allowed = block_diagonal_mask(segment_ids, causal=False)
        if self.local_attention is None:
            return _additive(allowed)
        places = np.arange(segment_ids.shape[1])
        is_near = np.abs(places[:, None] - places) <= self.local_attention // 2
        return {"full_attention": _additive(allowed), "sliding_attention": _additive(allowed & is_near)}


def _additive(allowed: Array) -> Array:
    """Eager attention adds a mask to its scores, even a boolean one."""
    return np.where(allowed, np.float32(0), np.finfo(np.float32).min)
