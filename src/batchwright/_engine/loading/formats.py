"""From NumPy batches to what each framework wants, on its device."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwright._engine.collate.segmenting import segment_starts
from batchwright._engine.core.checks import check_choice, require
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array

FormatName = Literal["numpy", "torch", "jax", "transformers"]
NUM_TARGETS = "num_targets"


@dataclass(frozen=True)
class Format:
    """`rows` is this rank's slice of a global batch of `global_rows`."""

    name: FormatName
    device: Any
    rows: range
    global_rows: int

    def convert(self, batch: dict[str, Array]) -> dict[str, Any]:
        if self.name == "numpy":
            return batch
        if self.name == "jax":
            return {key: self._to_jax(array) for key, array in batch.items()}
        arrays, constants = _model_inputs(batch) if self.name == "transformers" else (batch, {})
        return self._to_torch(arrays) | constants

    def _to_torch(self, arrays: dict[str, Array]) -> dict[str, Any]:
        import torch

        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return tensors if self.device is None else {key: self._moved(tensor) for key, tensor in tensors.items()}

    def _moved(self, tensor: Any) -> Any:
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _to_jax(self, array: Array) -> Any:
        import jax

        if not isinstance(self.device, jax.sharding.Sharding):
            return jax.device_put(array, self.device)
        if array.ndim == 0:
            return jax.device_put(array)
        if self.device.is_fully_addressable:
            return jax.device_put(array, self.device)
        return jax.make_array_from_process_local_data(self.device, array, (self.global_rows, array.shape[1]))


def make_format(name: FormatName, device: Any, rows: range, global_rows: int) -> Format:
    check_choice("format", name, ("numpy", "torch", "jax", "transformers"))
    if name == "numpy" and device is not None:
        raise ArgumentError(f"device is {brief(device)}, but NumPy has no devices; choose another format.")
    if name == "jax":
        require("format='jax'", "jax", "jax")
        device = _jax_device(device, rows, global_rows)
    elif name != "numpy":
        require(f"format={name!r}", "torch", "torch")
        device = None if device is None else _torch_device(device)
    return Format(name, device, rows, global_rows)


def _torch_device(device: Any) -> Any:
    import torch

    try:
        # A tensor's device carries the index of the current GPU, which a prefetch thread would not inherit.
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ArgumentError(f"device is {brief(device)}, which torch cannot use ({error}); give another.") from None


def _jax_device(device: Any, rows: range, global_rows: int) -> Any:
    import jax

    if device is None or isinstance(device, jax.Device):
        return device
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
    return device


def _model_inputs(batch: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Any]]:
    """Exactly the keys that make a transformers model's `forward` right."""
    arrays = {key: batch[key] for key in ("input_ids", "position_ids", "labels")}
    arrays["num_items_in_batch"] = batch[NUM_TARGETS]
    if "targets" in batch:
        arrays["shift_labels"] = batch["targets"]
    if "attention_mask" in batch:
        return arrays | {"attention_mask": batch["attention_mask"]}, {}
    segments = batch["segment_ids"]
    borders = np.append(np.flatnonzero(segment_starts(segments)), segments.size).astype(np.int32)
    longest = int(np.diff(borders).max())
    arrays |= {"cu_seq_lens_q": borders, "cu_seq_lens_k": borders.copy()}
    # With a cache, transformers ignores the restarts in position_ids and documents attend to each other.
    return arrays, {"max_length_q": longest, "max_length_k": longest, "use_cache": False}
