"""From the shapes of real data to random samples and exports; and sizes that are multiples."""

import dataclasses
import pickle
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import BERT

import batchwright as bw
from batchwright import samples
from batchwright.samples import InputConfig, MinMaxRandomDataset, measure_shapes, samples_generator, to_dynamic_shapes

LENGTHS = [9, 3, 30, 5, 17, 12, 6]
STORE = bw.from_tokens([list(range(1, length + 1)) for length in LENGTHS])
LATENT = InputConfig((4, 16, 8), (4, 64, 32), kwarg_name="latent", multiple_of=8)


@pytest.mark.slow
def test_an_export_runs_the_datas_shortest_and_longest_rows():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=31, **sizes)).eval()
    rows = bw.pad(STORE, multiple_of=8)
    shapes = measure_shapes(rows, [1, 4])
    real = [kwargs for _, _, kwargs in samples_generator(rows, [1, 4], 2)]
    random = [kwargs for _, _, kwargs in samples_generator(MinMaxRandomDataset(4, shapes, seed=0), [2])]
    exported = torch.export.export(model, (), real[2], dynamic_shapes=to_dynamic_shapes(shapes)).module()
    assert {tuple(kwargs["input_ids"].shape) for kwargs in real} == {(size, w) for size in (1, 4) for w in (8, 32)}
    for kwargs in real + random:
        torch.testing.assert_close(exported(**kwargs).last_hidden_state, model(**kwargs).last_hidden_state)


def test_random_samples_are_like_the_data(tmp_path):
    shapes = pickle.loads(pickle.dumps(measure_shapes(bw.pad(STORE, multiple_of=4), [1, 4])))
    assert samples.to_shape_profiles(shapes) == shapes
    data = MinMaxRandomDataset(40, shapes, seed=0)
    assert {len(sample["input_ids"]) for sample in data} == set(range(4, 33, 4))
    for sample in data:
        assert sample["attention_mask"].tolist() == [1] * len(sample["input_ids"]) and sample["input_ids"].max() <= 30
    records = [{"source": "a" * length, "target": "b" * (33 - length)} for length in LENGTHS]
    pairs = bw.prepare(records, tmp_path / "pairs", tokenizer="bytes", schema="seq2seq", workers=1)
    dims = to_dynamic_shapes(measure_shapes(pairs, [2]))
    assert dims["input_ids"][1] is dims["attention_mask"][1] is not dims["labels"][1]
    assert list(to_dynamic_shapes({"ids": shapes["input_ids"]})) == ["ids"]


@pytest.mark.slow
def test_sizes_are_held_to_a_multiple():
    class Halves(torch.nn.Module):
        def forward(self, latent):
            return torch.nn.functional.avg_pool2d(latent, 2).repeat_interleave(2, 2).repeat_interleave(2, 3) + latent

    calls = [kwargs for _, _, kwargs in samples_generator(MinMaxRandomDataset(30, [LATENT], seed=0), [2])]
    assert {call["latent"].shape[3] for call in calls} == {8, 16, 24, 32}
    exported = torch.export.export(Halves(), (), calls[1], dynamic_shapes=to_dynamic_shapes([LATENT], [2])).module()
    assert all(torch.equal(exported(**call), Halves()(**call)) for call in calls)
    assert samples.to_shape_profiles([LATENT], [2])["latent"].opt == (2, 4, 40, 24)


def test_a_subclass_keeps_its_multiple():
    @dataclasses.dataclass
    class Scaled(InputConfig):
        scale: dataclasses.InitVar[int] = 1

        def __post_init__(self, scale):
            super().__post_init__()
            self.max_value = scale

    config = Scaled((2,), scale=5, multiple_of=2, dim_names=["n"])
    assert (config.max_value, config.multiple_of, config.dim_names) == (5, 2, ["n"])


def test_bad_multiples_and_shapes_are_refused():
    for multiple, message in [(5, "multiples of 5"), ((8, 8), "tuple of 3"), (0, "multiple_of")]:
        with pytest.raises(bw.ArgumentError, match=message):
            MinMaxRandomDataset(2, [dataclasses.replace(LATENT, multiple_of=multiple)])
    with pytest.raises(bw.ArgumentError, match="multiple of 8"):
        samples.to_shape_profiles([LATENT], [1], opt={"input0_axis2": 20})
    with pytest.raises(bw.ArgumentError, match="batch_sizes"):
        to_dynamic_shapes([LATENT])
    with pytest.raises(bw.ArgumentError, match="measure_shapes"):
        to_dynamic_shapes({"ids": (1, 2)})


def test_aitunes_dimensions(monkeypatch):
    # aitune needs CUDA's libraries, so two classes with its signatures stand in.
    batch, dynamic = (namedtuple(name, "name min max opt") for name in ("BatchDim", "DynamicDim"))
    monkeypatch.setitem(sys.modules, "aitune.torch.dynamic_shapes", SimpleNamespace(BatchDim=batch, DynamicDim=dynamic))
    shapes = measure_shapes(STORE, [1, 4], opt_batch_size=2)
    found = samples.to_aitune_shapes(shapes)
    assert found == dict.fromkeys(shapes, (("batch", 1, 4, 2), ("input_ids_axis1", 3, 30, shapes["input_ids"].opt[1])))
    assert list(map(type, found["input_ids"])) == [batch, dynamic]
    assert samples.to_aitune_shapes([LATENT], [2])["latent"][:2] == (2, 4)


def test_a_stores_further_columns_are_inputs_only_when_named():
    rows = bw.pad(bw.from_tokens([[1, 2]], columns={"noise_mask": [[True, False]]}))
    assert list(measure_shapes(rows, [1])) == ["input_ids", "attention_mask"]
    assert list(measure_shapes(samples.RowSamples(rows, keys=["noise_mask"]), [1])) == ["noise_mask"]


def test_answers_are_no_inputs_and_unsigned_columns_are_measured(hub_tokenizer, tmp_path):
    record = {"question": "who", "context": "a dog ran", "answers": {"text": ["dog"], "answer_start": [2]}}
    store = bw.prepare([record], tmp_path / "s", tokenizer=hub_tokenizer(BERT), schema="question_answering", workers=1)
    assert set(measure_shapes(store, [1])) == {"input_ids", "token_type_ids", "attention_mask"}
    shapes = measure_shapes(bw.Loader(bw.pad(store), 1), [1])
    assert MinMaxRandomDataset(2, shapes)[0].keys() == shapes.keys() > {"start_positions"}
