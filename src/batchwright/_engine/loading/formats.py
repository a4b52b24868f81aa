"""From NumPy batches to what each framework wants, on its device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwright._engine.batch.layout import flattened_borders
from batchwright._engine.core.checks import check_choice, require
from batchwright._engine.core.contents import IDS, LOSS_MASK, MAIN, Track
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.batches import Batch

FormatName = Literal["numpy", "torch", "jax", "transformers"]
NUM_TARGETS = "num_targets"
_TOKEN_TYPES = "token_type_ids"


@dataclass(frozen=True)
class Format:
    """`rows` is this rank's slice of a global batch of `global_rows`. `convert` may run ahead, on another thread."""

    name: FormatName
    tracks: Sequence[Track]
    device: Any
    rows: range
    global_rows: int

    def convert(self, batch: Batch) -> dict[str, Any]:
        if self.name == "transformers":
            arrays, constants = _model_inputs(batch)
            return self._to_torch(arrays) | constants
        arrays = batch.arrays
        for track in self.tracks if batch.targets else ():
            arrays[track.key(NUM_TARGETS)] = _count(batch, track.name, index_type(self.name))
        if self.name == "jax":
            return {key: self._to_jax(array) for key, array in arrays.items()}
        return arrays if self.name == "numpy" else self._to_torch(arrays)

    def deliver(self, batch: dict[str, Any]) -> dict[str, Any]:
        """On the consumer's thread, so that a copy to a GPU joins the stream that will use it, and needs no event."""
        if self.device is None or self.name == "jax":
            return batch
        non_blocking = self.device.type == "cuda"
        return {
            key: value.to(self.device, non_blocking=non_blocking) if hasattr(value, "to") else value
            for key, value in batch.items()
        }

    def _to_torch(self, arrays: dict[str, Array]) -> dict[str, Any]:
        import torch

        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if self.device is None or self.device.type != "cuda":
            return tensors
        # A new thread's current GPU is number 0, on which pinning would make a context.
        with torch.cuda.device(self.device):
            return {key: tensor.pin_memory() for key, tensor in tensors.items()}

    def _to_jax(self, array: Array) -> Any:
        import jax

        if not isinstance(self.device, jax.sharding.Sharding):
            return jax.device_put(array, self.device)
        if array.ndim == 0:
            return jax.device_put(array)
        if self.device.is_fully_addressable:
            return jax.device_put(array, self.device)
        return jax.make_array_from_process_local_data(self.device, array, (self.global_rows, array.shape[1]))


def index_type(name: FormatName) -> type[np.signedinteger[Any]]:
    return np.int32 if name == "jax" else np.int64


def check_format(name: FormatName, device: Any, tracks: Sequence[Track]) -> None:
    """All that can be checked before the ranks are known. It starts no CUDA context, which a fork would not survive."""
    check_choice("format", name, ("numpy", "torch", "jax", "transformers"))
    if name == "numpy" and device is not None:
        raise ArgumentError(f"device is {brief(device)}, but NumPy has no devices; choose another format.")
    if name == "jax":
        require("format='jax'", "jax", "jax")
    elif name != "numpy":
        require(f"format={name!r}", "torch", "torch")
        if device is not None:
            _check_torch_device(device)
    if name == "transformers":
        if [track.name for track in tracks] != [MAIN]:
            raise ArgumentError("A batch of preference pairs is two model calls, not one; use format='torch'.")
        if unused := [column for column in tracks[0].columns if column not in (IDS, LOSS_MASK, _TOKEN_TYPES)]:
            warn(f"format='transformers' leaves out the stored columns {unused}. format='torch' keeps them.")


def check_count_has_a_key(name: FormatName, tracks: Sequence[Track]) -> None:
    if name != "transformers" and any(NUM_TARGETS in track.columns for track in tracks):
        raise ArgumentError(
            f"The store has a column {NUM_TARGETS!r}, which the count of targets would replace. "
            "Give the column another name, or ask loader.num_targets(step) for the count."
        )


def make_format(name: FormatName, tracks: Sequence[Track], device: Any, rows: range, global_rows: int) -> Format:
    """For one use of a loader: "cuda" is the GPU that is current then."""
    if name == "jax":
        device = _jax_device(device, rows, global_rows)
    elif device is not None:
        import torch

        device = torch.empty(0, device=device).device
    return Format(name, tracks, device, rows, global_rows)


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


def _count(batch: Batch, track: str, dtype: type[np.signedinteger[Any]]) -> Array:
    """At least 1, since losses are divided by it."""
    return np.array(max(batch.targets[track], 1), dtype)


def _model_inputs(batch: Batch) -> tuple[dict[str, Array], dict[str, Any]]:
    """Exactly the keys that make a transformers model's `forward` right."""
    given = batch.arrays
    arrays = {key: given[key] for key in (IDS, "position_ids", "labels")}
    if batch.targets:
        arrays["num_items_in_batch"] = _count(batch, MAIN, np.int64)
    if "targets" in given:
        arrays["shift_labels"] = given["targets"]
    if _TOKEN_TYPES in given:
        arrays[_TOKEN_TYPES] = given[_TOKEN_TYPES].astype(np.int64)
    if "attention_mask" in given:
        return arrays | {"attention_mask": given["attention_mask"]}, {}
    borders = flattened_borders(batch.borders[MAIN], given[IDS].shape[1]).astype(np.int32)
    longest = int(np.diff(borders).max())
    arrays |= {"cu_seq_lens_q": borders, "cu_seq_lens_k": borders.copy()}
    # With a cache, transformers ignores the restarts in position_ids and documents attend to each other.
    return arrays, {"max_length_q": longest, "max_length_k": longest, "use_cache": False}
