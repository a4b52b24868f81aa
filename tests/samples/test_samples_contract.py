"""The recorded cases, the contract's tables, and every deliberate difference by its number."""

import dataclasses
import itertools
import json
import logging

import numpy as np
import pytest
import torch
from contracts import replay
from support import ROOT
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from batchwright import samples
from batchwright.samples import (
    DataLoaderFactory,
    DynamicShapeDataset,
    InputConfig,
    MinMaxRandomDataset,
    SingleBatchDatasetWrapper,
    default_data_collator,
    ensure_enough_samples,
    samples_generator,
)

CASES = json.loads((ROOT / "tests/contracts/tuning-samples.json").read_text())
t = torch.tensor


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def generated(*args, **kwargs):
    return plain(list(samples_generator(*args, **kwargs)))


def numbers(count):
    return [t(number) for number in range(count)]


class Counting(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return t(index)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_case(case):
    assert replay.check(samples, case) is None


def test_1_every_args_and_kwargs_sample_joins_the_batch():
    data = [((t([1]),), {"m": t([10])}), ((t([2]),), {"m": t([20])})]
    assert generated(data, [2]) == [[2, [[[1], [2]]], {"m": [[10], [20]]}]]


def test_2_positional_arguments_stay_apart():
    assert generated([((t([1]), t([2])), {"m": 1})], [1]) == [[1, [[[1]], [[2]]], {"m": [1]}]]
    assert generated([((), {"m": 1})], [1]) == [[1, [], {"m": [1]}]]
    assert generated([(t([1, 2]), {"m": 1})], [1]) == [[1, [[[1, 2]]], {"m": [1]}]]


def test_3_a_collator_may_return_one_tensor():
    assert generated(DataLoaderFactory(numbers(2), torch.stack), [2]) == [[2, [[0, 1]], {}]]


def test_4_random_dataset_iterates():
    data = MinMaxRandomDataset(3, [InputConfig((1,), (4,))])
    assert len(data) == 3
    assert plain(list(data)) == plain(ensure_enough_samples(data, 3)) == [plain(data.samples[i]) for i in range(3)]


def test_5_dynamic_shapes_survive_ensure_enough_samples():
    data = ensure_enough_samples(DynamicShapeDataset([t([1]), t([1, 2])]), 2)
    assert generated(data, [2]) == [[2, [[[1], [1]]], {}], [2, [[[1, 2], [1, 2]]], {}]]


def test_6_empty_torch_dataset():
    assert ensure_enough_samples(TensorDataset(torch.empty(0, 2)), 3) == []


def test_7_factory_is_copied():
    factory = DataLoaderFactory(numbers(3), torch.stack)
    short = ensure_enough_samples(factory, 1)
    assert (len(factory.dataset), len(short.dataset), short.collate_fn) == (3, 1, torch.stack)


def test_8_not_a_dataset():
    with pytest.raises(TypeError, match="dataset is 5"):
        ensure_enough_samples(5, 2)


def test_9_integer_and_bool_inputs():
    configs = [InputConfig((500,), dtype=torch.int64, max_value=10), InputConfig((500,), dtype=torch.bool)]
    integers, flags = MinMaxRandomDataset(2, configs, seed=0)[0]
    assert (integers.dtype, flags.dtype) == (torch.int64, torch.bool)
    assert (set(integers.tolist()), set(flags.tolist())) == (set(range(10)), {False, True})


def test_10_mixed_labels_keep_their_fraction():
    labels = default_data_collator([{"label": 1}, {"label": 2.5}])["labels"]
    assert (labels.dtype, labels.tolist()) == (torch.float32, [1.0, 2.5])


@pytest.mark.parametrize("sample", [{"label": np.int64(1)}, {"label": [1, 2]}, {"label_ids": np.array([1], np.int32)}])
def test_11_integer_labels_stay_integers(sample):
    assert default_data_collator([sample] * 2)["labels"].dtype == torch.int64


def test_12_empty_dataset():
    with pytest.raises(ValueError, match="dataset is empty"):
        generated([], [2])
    assert generated(DynamicShapeDataset(), [2]) == []


def test_13_wrappers_end():
    wrapper = SingleBatchDatasetWrapper([1, 2], 3)
    assert list(itertools.islice(wrapper, 9)) == [1, 2, 1]
    assert list(itertools.islice(samples._DynamicShapeDatasetWrapper([1, 2], 2), 9)) == [1, 1, 2, 2]
    with pytest.raises(IndexError):
        wrapper[3]


def test_14_torch_state_fixes_shapes_and_values():
    def build(seed):
        torch.manual_seed(seed)
        return plain(MinMaxRandomDataset(8, [InputConfig((1,), (50,))]))

    assert build(0) == build(0) != build(1)


@pytest.mark.parametrize(
    ("configs", "message"),
    [([InputConfig((1,), (2, 3))], "one rank"), ([InputConfig((1,), kwarg_name="x")] * 2, "kwarg_name 'x'")],
)
def test_15_configs_that_cannot_work(configs, message):
    with pytest.raises(ValueError, match=message):
        MinMaxRandomDataset(2, configs)


def test_16_limit_reads_no_further():
    data = Counting()
    assert len(generated(data, [2], 1)) == 1
    assert data.reads == 2
    assert generated(data, [2], -1) == []


def test_17_short_batch_on_request(caplog):
    factory = DataLoaderFactory(numbers(5))
    with caplog.at_level(logging.INFO, "batchwright.samples"):
        assert generated(factory, [2]) == [[2, [[0, 1]], {}], [2, [[2, 3]], {}]]
    assert "last 1 of 5 samples" in caplog.text
    assert generated(factory, [2], drop_last=False)[1:] == [[2, [[2, 3]], {}], [1, [[4]], {}]]
    assert factory.drop_last
    assert generated(DataLoaderFactory(numbers(5), drop_last=False), [3])[-1] == [2, [[3, 4]], {}]


@pytest.mark.parametrize(
    ("batch", "dtype", "values"),
    [
        ([{"label": True}, {"label": False}], torch.int64, [1, 0]),
        ([{"label": t([3], dtype=torch.int16)}], torch.int64, [3]),
        ([{"label": t(0.5, dtype=torch.float64)}], torch.float32, [0.5]),
        ([{"label": None, "label_ids": t([1], dtype=torch.int16)}], torch.int16, [[1]]),
        ([{"label_ids": [0.5, 1]}], torch.float32, [[0.5, 1.0]]),
        ([{"label_ids": [1, 2.0]}], torch.int64, [[1, 2]]),
        ([{"label_ids": [1, 2.5]}], torch.float32, [[1.0, 2.5]]),
        ([{"labels": [[1, 2.5]], "label": 7}], torch.float32, [[[1.0, 2.5]]]),
        ([{"labels": [t([1.0], dtype=torch.bfloat16)] * 2}], torch.bfloat16, [[[1.0], [1.0]]]),
        ([{"labels": 1}, {"labels": 2, "extra": 3}], torch.int64, [1, 2]),
    ],
)
def test_label_table(batch, dtype, values):
    collated = default_data_collator(batch)
    assert (plain(collated), collated["labels"].dtype) == ({"labels": values}, dtype)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([], IndexError, None),
        ([np.zeros(2)], ValueError, "ndarray"),
        ([(t([1]), 3)], ValueError, "position 1"),
        ([[t(1)], [t(1), t(2)]], ValueError, "2 entries"),
        ([{"label": "good"}], ValueError, "'label'"),
        ([{"label": t([1, 2])}], RuntimeError, "'label'"),
        ([{"x": ["a"]}], ValueError, "'x'"),
        ([{"x": b"a"}], TypeError, "'x'"),
        ([{"x": []}, {"x": [1]}], ValueError, "DynamicShapeDataset"),
        ([{"x": np.zeros(1)}, {"x": np.zeros(2)}], ValueError, "'x'"),
        ([{"x": 1}, {"y": 1}], KeyError, "x"),
    ],
)
def test_bad_batches(batch, error, message):
    with pytest.raises(error, match=message):
        default_data_collator(batch)


def test_autograd_and_bfloat16_survive():
    leaf = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    ((_, (batch,), _),) = samples_generator(leaf, [3])
    batch.sum().backward()
    assert (batch.dtype, leaf.grad.tolist()) == (torch.bfloat16, [3, 3])


def test_subclass_overrides_and_lazy_batch_sizes():
    class Own(DataLoaderFactory):
        def __init__(self):
            pass

        def create_dataloader(self, batch_size):
            return [{"size": batch_size}]

    assert list(itertools.islice(samples_generator(Own(), itertools.count(1)), 2))[1] == (2, [], {"size": 2})


def test_hugging_face_and_torch_datasets():
    import datasets

    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4]], "label": [0, 1]}))
    assert generated(splits["train"], [2, 3]) == [
        [2, [], {"ids": [[1, 2], [3, 4]], "labels": [0, 1]}],
        [3, [], {"ids": [[1, 2], [3, 4], [1, 2]], "labels": [0, 1, 0]}],
    ]
    with pytest.raises(TypeError, match="pick one split"):
        generated(splits, [1])
    assert generated(TensorDataset(t([1, 2]), t([3, 4])), [2]) == [[2, [[1, 2], [3, 4]], {}]]


def test_datasets_without_a_length():
    class Endless(IterableDataset):
        def __iter__(self):
            return map(t, itertools.count())

    class Unsized(Dataset):
        def __getitem__(self, index):
            return "ab"[index]

    for data in (Endless(), iter(numbers(2)), Unsized()):
        with pytest.raises(TypeError, match="ensure_enough_samples"):
            generated(data, [1])
    assert plain(ensure_enough_samples(Endless(), 3)) == [0, 1, 2]
    assert plain(ensure_enough_samples(iter(numbers(2)), 3)) == [0, 1, 0]
    assert ensure_enough_samples(Unsized(), 3) == ["a", "b", "a"]
    sample = t([1, 2])
    assert [item is sample for item in ensure_enough_samples(sample, 2)] == [True, True]


def test_dim_names_are_kept_and_compared():
    config = InputConfig((1,), (4,), dim_names=("length",))
    assert dataclasses.replace(config) == config != InputConfig((1,), (4,))
    assert dataclasses.replace(config, max_value=2).dim_names == ("length",)


def test_the_keys_of_a_mapping_are_no_samples():
    with pytest.raises(TypeError, match="pick one split"):
        samples.ensure_enough_samples({"train": [1], "test": [2]}, 4)
    assert samples.ensure_enough_samples({0: "a", 1: "b"}, 3) == ["a", "b", "a"]
