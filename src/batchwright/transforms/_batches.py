"""The batch types, which are frozen dataclasses and JAX pytrees, and a `Loader` that yields them."""

import dataclasses
import importlib
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, SupportsIndex, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from batchwright._engine.core.collate import is_tensor, segment_starts, shift
from batchwright._engine.core.documents import Rows
from batchwright._engine.core.errors import ArgumentError, brief, check_choice
from batchwright._engine.core.features import IGNORE
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.loader.batches import Batch as BuiltBatch
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of, set_recipe, taken_for_good
from batchwright._engine.objectives.causal import Causal
from batchwright._engine.objectives.segments import Segments
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.pad import PaddedRows

T = TypeVar("T", bound=type)
# A NumPy or JAX array, or whatever a `jax.tree.map` put in its place.
Leaf = Any
_TOKEN_FIELDS = tuple(side + part for side in ("inputs", "targets") for part in ("", "_position", "_segmentation"))
# An LLMBatch has no field for what these options of a Loader would add, and its targets are always shifted.
_UNUSABLE = {"model", "shift", "objective", "max_segments", "local_attention", "micro_batch_size"}
_UNUSABLE |= {"with_num_targets", "with_ids", "with_loss_mask"}


def _registered(batch_class: T) -> T:
    """Make a dataclass known to JAX and to flax's serialization, with every field as a leaf."""
    # JAX 0.4 does not find the fields itself.
    jax.tree_util.register_dataclass(batch_class, [field.name for field in dataclasses.fields(batch_class)], [])
    # A flax that does not fit the installed JAX fails with an AttributeError, and nobody can be using it.
    with suppress(ImportError, AttributeError):
        flax = importlib.import_module("flax.serialization")
        flax.register_serialization_state(
            batch_class,
            lambda batch: flax.to_state_dict(batch._fields()),
            lambda batch, state: batch.replace(**flax.from_state_dict(batch._fields(), state)),
        )
    return batch_class


@_registered
@dataclass(frozen=True)
class Batch:
    """Inputs and targets. `batch[key]` indexes every array."""

    inputs: Leaf
    targets: Leaf

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __getitem__(self, key: Any) -> Self:
        axes = np.ndim(self.inputs)
        return self.replace(**{name: _index(value, key, axes) for name, value in self._fields().items()})

    def __iter__(self) -> Iterator[Self]:
        # Python would go on indexing until an IndexError, which JAX never raises.
        return (self[row] for row in range(len(self.inputs)))

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@_registered
@dataclass(frozen=True)
class LLMBatch(Batch):
    """`(rows, tokens)` arrays. A segmentation numbers a row's documents from 1; 0 is padding, or no loss."""

    _: KW_ONLY
    inputs_position: Leaf
    inputs_segmentation: Leaf
    targets_position: Leaf
    targets_segmentation: Leaf
    _document_borders: Leaf = None

    def get_document_borders(self) -> Leaf:
        """True at each token that starts a document or the padding."""
        if self._document_borders is not None:
            return self._document_borders
        return segment_starts(jnp.asarray(self.inputs_segmentation))

    def __getitem__(self, key: Any) -> Self:
        """Index every array. Borders are found first, so that a cut inside a document makes no new one."""
        return Batch.__getitem__(self.replace(_document_borders=self.get_document_borders()), key)

    @staticmethod
    def from_inputs(inputs: Leaf, targets: Leaf = None) -> "LLMBatch":
        """Make a batch of one document a row. Without `targets`, `inputs` become those, and are shifted right."""
        shape = np.shape(inputs)
        if len(shape) != 2 or (targets is not None and np.shape(targets) != shape):
            other = "" if targets is None else f" and targets {np.shape(targets)}"
            raise ArgumentError(f"inputs has the shape {shape}{other}; give (rows, tokens) arrays of one shape.")
        if targets is None:
            inputs, targets = shift(_as_array(inputs), "right", 0), inputs
        positions = jnp.broadcast_to(jnp.arange(shape[1], dtype=jnp.int32), shape)
        # Separate buffers, so that the batch can be donated to a jitted step.
        return LLMBatch(
            inputs,
            targets,
            inputs_position=positions,
            inputs_segmentation=jnp.ones(shape, jnp.int32),
            targets_position=positions.copy(),
            targets_segmentation=jnp.ones(shape, jnp.int32),
        )

    @staticmethod
    def from_loader(batch: Mapping[str, Any], *, prefix: str = "") -> "LLMBatch":
        """Convert a batch of `batchwright.Loader`, shifted or not. JAX arrays stay on their devices.

        Where there is no loss, `targets` and `targets_segmentation` are 0. `prefix` picks a side of preference
        data: `"chosen_"` or `"rejected_"`.
        """
        return LLMBatch(**_fields_from_loader(batch, prefix))

    @staticmethod
    def get_dtype_struct(batch_size: int, max_length: int) -> "LLMBatch":
        """A batch of int32 `jax.ShapeDtypeStruct`s."""
        return LLMBatch(**dict.fromkeys(_TOKEN_FIELDS, jax.ShapeDtypeStruct((batch_size, max_length), jnp.int32)))

    @classmethod
    def get_sample(cls, batch_size: int, max_length: int) -> Self:
        """A batch of zeros, as for initialising a model."""
        shapes = cls.get_dtype_struct(batch_size, max_length)
        sample: Self = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return sample


@_registered
@dataclass(frozen=True)
class LLMIndexedBatch(LLMBatch):
    """An `LLMBatch` that names each row's document and its sequence in it. Document 0 marks a padding row."""

    _: KW_ONLY
    document_idx: Leaf
    sequence_idx: Leaf

    @staticmethod
    def from_inputs(  # type: ignore[override]
        inputs: Leaf, document_idx: Leaf, sequence_idx: Leaf, targets: Leaf = None
    ) -> "LLMIndexedBatch":
        """As `LLMBatch.from_inputs`, with the two `(rows,)` indices."""
        fields = LLMBatch.from_inputs(inputs, targets)._fields()
        return LLMIndexedBatch(**fields, document_idx=document_idx, sequence_idx=sequence_idx)

    @staticmethod
    def get_dtype_struct(batch_size: int, max_length: int) -> "LLMIndexedBatch":
        """A batch of int32 `jax.ShapeDtypeStruct`s."""
        index = jax.ShapeDtypeStruct((batch_size,), jnp.int32)
        fields = LLMBatch.get_dtype_struct(batch_size, max_length)._fields()
        return LLMIndexedBatch(**fields, document_idx=index, sequence_idx=index)


def _fields_from_loader(batch: Mapping[str, Any], prefix: str = "") -> dict[str, Leaf]:
    shifted = f"{prefix}targets" in batch
    keys = [prefix + key for key in ("input_ids", "position_ids", "segment_ids", "targets" if shifted else "labels")]
    if missing := [key for key in keys if key not in batch]:
        raise ArgumentError(
            f"The batch has no {missing[0]!r}; its keys are {brief(list(batch), 300)}. Give a Loader's batch in "
            "the format 'numpy', 'jax' or 'torch', and for preference data a prefix."
        )
    inputs, positions, segments, targets = (_as_array(batch[key]).astype(np.int32) for key in keys)
    if not shifted:
        # Each segment's first label is ignored, so no target crosses into another document.
        targets = shift(targets, "left", IGNORE)
    scored = targets != IGNORE
    return {
        "inputs": inputs,
        "targets": targets * scored,
        "inputs_position": positions,
        "inputs_segmentation": segments,
        "targets_position": positions.copy(),
        "targets_segmentation": segments * scored,
    }


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    return np.asarray(value.cpu() if is_tensor(value) else value)


def _index(value: Any, key: Any, axes: int) -> Any:
    """Index a field by a `key` that is meant for an array with `axes` axes."""
    if not isinstance(value, np.ndarray | jax.Array):
        return value
    # JAX takes no list as an index.
    given = key if isinstance(key, tuple) else (key,)
    parts = [np.asarray(part, None if part else int) if isinstance(part, list) else part for part in given]
    used = [place for place, part in enumerate(parts) if part is not None]
    if value.ndim < axes and len(used) > value.ndim:
        parts = parts[: used[value.ndim]]
    return value[tuple(parts)]


class LLMLoader(Loader):
    """A `Loader` that yields `LLMBatch`, and has the methods of a Grain iterator.

    Over `pad` and `windows` it yields `LLMIndexedBatch`. Loops begin where a `Loader`'s do, and `next(loader)`
    takes the next batch for good.

    Args:
        data: What `pack`, `pad`, `windows` or `mix` returned, for texts, completions or chats.
        global_batch_size: Rows in a batch, over all hosts.
        format: `"jax"`, or `"numpy"` for code that puts batches on the devices itself.
        options: A `Loader`'s options for order and placement, such as `seed`, `steps`, `shuffle` and `device`.

    Examples:
        >>> batches = LLMLoader(bw.pack(store, 2048), 64, steps=10_000, device=sharding)
        >>> batch, state = next(batches), batches.get_state()
    """

    def __init__(
        self,
        data: Dataset | Mixture,
        global_batch_size: int | Mapping[int, int],
        *,
        format: Literal["jax", "numpy"] = "jax",
        **options: Any,
    ) -> None:
        check_choice("format", format, ("jax", "numpy"))
        if unusable := sorted(_UNUSABLE & options.keys()):
            raise ArgumentError(f"LLMLoader takes no {unusable[0]}; leave it out, or use Loader.")
        super().__init__(data, global_batch_size, shift=True, format=format, **options)
        recipe, stream = recipe_of(self), cursor_of(self).stream
        if recipe.objective.name != "causal":
            raise ArgumentError(
                f"An LLMBatch holds one sequence of tokens in each row, but the data is for {recipe.objective.name} "
                "batches. Use Loader; LLMBatch.from_loader converts either side of a padded preference pair."
            )
        if recipe.objective.has_weights:
            raise ArgumentError(
                "The data has loss_weights, for which an LLMBatch has no field. Use Loader with shift=True, convert "
                "its batches with LLMBatch.from_loader, and multiply each target's loss by batch['loss_weights']."
            )
        if not stream.shape.packed:
            recipe = recipe.with_objective(_Indexed(), stream.sources)
        set_recipe(self, dataclasses.replace(recipe, own_inputs=_fields))
        self._open: Generator[Any, None, None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_open": None}

    def __iter__(self) -> Iterator[Any]:
        self.close()
        return _Loop(self, super().__iter__())

    def __next__(self) -> Any:
        if self._open is None:
            self._open = taken_for_good(self)
        try:
            return self._as_batch(next(self._open))
        except BaseException:
            self.close()
            raise

    def __getitem__(self, step: SupportsIndex) -> Any:
        return self._as_batch(super().__getitem__(step))

    def accumulate(self, batches: int) -> Iterator[list[Any]]:
        """Loop over lists of `batches` batches. `num_targets(step, batches)` counts a list's targets."""
        self.close()
        return ([self._as_batch(batch) for batch in some] for some in super().accumulate(batches))

    def get_state(self) -> bytes:
        """`state_dict` as JSON in bytes, which Grain's checkpoint handler expects. It is the same on all hosts."""
        return json.dumps(self.state_dict()).encode()

    def set_state(self, state: bytes | str | Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from what `get_state` or `state_dict` returned, on any number of hosts.

        Args:
            state: A saved state. One that is refused leaves the loader where it was.
            allow_changes: Accept a state of another mixture, as `load_state_dict` does.
        """
        try:
            fields = json.loads(state) if isinstance(state, bytes | str) else state
        except ValueError:
            raise ArgumentError(f"state is {brief(state)}; give what get_state returned.") from None
        self.load_state_dict(fields, allow_changes=allow_changes)

    def start_prefetch(self) -> None:
        """Do nothing, since prefetching begins with `next`. Grain's checkpoint handler calls this after a restore."""

    def close(self) -> None:
        """Stop prefetching. The position stays, and `next` goes on from it."""
        if self._open is not None:
            self._open.close()
            self._open = None

    def _as_batch(self, fields: dict[str, Any]) -> Any:
        if recipe_of(self).own_inputs is None:
            return fields  # This is a copy for `show`, which reads a Loader's usual keys.
        return (LLMIndexedBatch if "document_idx" in fields else LLMBatch)(**fields)


class _Loop:
    """A loop over an `LLMLoader`, with that loader's methods of a Grain iterator."""

    def __init__(self, loader: LLMLoader, batches: Any) -> None:
        self.get_state, self.set_state, self.start_prefetch = loader.get_state, loader.set_state, loader.start_prefetch
        self.close, self._batches = batches.close, map(loader._as_batch, batches)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)


class _Indexed(Causal):
    """The causal objective, plus each padded row's document and its place among that document's rows.

    Documents count from 1, through one source after another.
    """

    def setup(self, sources: Sequence[Rows]) -> None:
        super().setup(sources)
        self._documents_before = offsets_of([len(rows.documents) for rows in sources])
        # A document that is cut has one row, wherever that begins.
        self._splits = np.array([cast(PaddedRows, rows).overflow.choice == "split" for rows in sources])

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        (segments,) = tracks
        stride = (self.shape.length or 1) - self.shape.context
        indices = {
            "document_idx": self._documents_before[segments.sources] + segments.documents + 1,
            "sequence_idx": segments.pieces.starts // stride * self._splits[segments.sources],
        }
        return {name: segments.borders.of_rows(values.astype(np.int32), 0) for name, values in indices.items()}


def _fields(batch: BuiltBatch) -> dict[str, Array]:
    indices = {key: batch.row_values[key] for key in ("document_idx", "sequence_idx") if key in batch.row_values}
    return _fields_from_loader(batch.arrays) | indices
