import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchwright as bw
from batchwright.transforms import Batch, LLMBatch, LLMIndexedBatch

TOKENS = np.arange(1, 13, dtype=np.int32).reshape(3, 4)


def indexed():
    return LLMIndexedBatch.from_inputs(jnp.asarray(TOKENS), jnp.array([1, 2, 0]), jnp.array([5, 6, 7]))


@pytest.mark.parametrize(("batch", "leaves"), [(lambda: Batch(TOKENS, TOKENS), 2), (indexed, 8)])
def test_batches_are_frozen_pytrees(batch, leaves):
    batch = batch()
    doubled = jax.jit(lambda batch: batch.replace(inputs=batch.inputs * 2))(batch)
    assert (type(doubled), len(jax.tree.leaves(doubled))) == (type(batch), leaves)
    assert doubled.inputs.tolist() == (batch.inputs * 2).tolist()
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.inputs = None


def test_building_slicing_and_borders_work_under_jit():
    batch = jax.jit(lambda tokens: LLMBatch.from_inputs(tokens)[:, 1:3])(TOKENS)
    assert batch.inputs.tolist() == TOKENS[:, :2].tolist()
    assert batch.targets.tolist() == TOKENS[:, 1:3].tolist()
    # The cut lies inside the document.
    assert not batch.get_document_borders().any()


@pytest.mark.parametrize(
    ("key", "shape", "documents"),
    [
        (np.s_[1:, :2], (2, 2), [2, 0]),
        (np.s_[..., :2], (3, 2), [1, 2, 0]),
        (np.s_[None, :2], (1, 2, 4), [[1, 2]]),
        (([2, 0], slice(3)), (2, 3), [0, 1]),
        ([True, False, True], (2, 4), [1, 0]),
        ([], (0, 4), []),
        (1, (4,), 2),
    ],
)
def test_a_key_is_shortened_for_fields_with_one_axis(key, shape, documents):
    part = indexed()[key]
    assert (part.targets.shape, part.get_document_borders().shape) == (shape, shape)
    assert part.document_idx.tolist() == documents


def test_iteration_ends_after_the_last_row():
    assert [int(row.sequence_idx) for row in indexed()] == [5, 6, 7]


@pytest.mark.parametrize(("kind", "shapes"), [(LLMBatch, [(2, 5)] * 6), (LLMIndexedBatch, [(2, 5)] * 6 + [(2,)] * 2)])
def test_samples_and_structs(kind, shapes):
    sample, struct = kind.get_sample(2, 5), kind.get_dtype_struct(2, 5)
    assert type(sample) is type(struct) is kind
    assert jax.tree.leaves(struct) == [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    assert [(leaf.shape, leaf.dtype, leaf.any()) for leaf in jax.tree.leaves(sample)] == [
        (shape, jnp.int32, False) for shape in shapes
    ]


@pytest.mark.parametrize("make", [lambda: Batch(TOKENS, TOKENS + 1), lambda: LLMBatch.from_inputs(TOKENS), indexed])
def test_flax_serializes_batches(make):
    serialization = pytest.importorskip("flax.serialization")
    for batch in (make(), make()[:2]):
        restored = serialization.from_bytes(jax.tree.map(jnp.zeros_like, batch), serialization.to_bytes(batch))
        assert jax.tree.structure(restored) == jax.tree.structure(batch)
        assert all(map(np.array_equal, jax.tree.leaves(restored), jax.tree.leaves(batch)))


def test_from_inputs_needs_rows_of_one_shape():
    assert LLMBatch.from_inputs(TOKENS, TOKENS + 1).inputs is TOKENS
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        LLMBatch.from_inputs(TOKENS[0])
    with pytest.raises(ValueError, match=r"targets \(1, 4\)"):
        LLMBatch.from_inputs(TOKENS, TOKENS[:1])


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("format", ["numpy", "jax", "torch"])
def test_a_loaders_batch_converts(shift, format):
    pytest.importorskip(format)
    store = bw.from_tokens([[1, 2, 3, 4], [5, 6]], loss_masks=[[0, 0, 1, 1], [1, 1]], pad_id=9)
    batch = LLMBatch.from_loader(bw.Loader(bw.pack(store, 7), 1, shift=shift, format=format)[0])
    assert batch.inputs.tolist() == [[1, 2, 3, 4, 5, 6, 9]]
    assert batch.inputs_segmentation.tolist() == [[1, 1, 1, 1, 2, 2, 0]]
    assert batch.inputs_position.tolist() == batch.targets_position.tolist() == [[0, 1, 2, 3, 0, 1, 0]]
    assert batch.targets.tolist() == [[0, 3, 4, 0, 6, 0, 0]]
    assert batch.targets_segmentation.tolist() == [[0, 1, 1, 0, 2, 0, 0]]
    leaves = jax.tree.leaves(batch)
    assert {(leaf.dtype.name, isinstance(leaf, jax.Array)) for leaf in leaves} == {("int32", format == "jax")}


def test_left_padding_has_no_target_and_a_split_keeps_its_target_if_shifted():
    store = bw.from_tokens([[1, 2, 3, 4], [5, 6]])
    left = LLMBatch.from_loader(bw.Loader(bw.pad(store, side="left"), 2, shuffle=False)[0])
    assert left.targets_segmentation.tolist() == [[1, 1, 1, 0], [0, 0, 1, 0]]
    for shift, targets in ((True, [2, 3, 4]), (False, [2, 3, 0])):
        loader = bw.Loader(bw.pack(store, 3, method="concat"), 2, shuffle=False, shift=shift)
        assert targets in LLMBatch.from_loader(loader[0]).targets.tolist()


def test_conversion_takes_a_prefix_and_explains_missing_keys():
    batch = bw.Loader(bw.pad(bw.from_tokens([[1, 2]])), 1)[0]
    pair = {f"chosen_{key}": value for key, value in batch.items()}
    assert LLMBatch.from_loader(pair, prefix="chosen_").targets.tolist() == [[2, 0]]
    with pytest.raises(ValueError, match=r"no 'input_ids'.*a prefix"):
        LLMBatch.from_loader(pair)
