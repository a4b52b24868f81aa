"""Samples from the engine's rows, and subclasses of `InputConfig`."""

import dataclasses

import pytest
import torch
import transformers

import batchwright as bw
from batchwright import samples
from batchwright.samples import InputConfig, RowSamples, ensure_enough_samples, measure_shapes, samples_generator

LENGTHS = [5, 2, 9, 3, 3, 7, 4]


@pytest.fixture
def store():
    return bw.from_tokens([[number + 1] * length for number, length in enumerate(LENGTHS)])


def calls(data, sizes, **options):
    return [kwargs for _, _, kwargs in samples_generator(data, sizes, **options)]


def firsts(data, sizes, **options):
    return [kwargs["input_ids"][:, 0].tolist() for kwargs in calls(data, sizes, **options)]


def test_padded_rows_are_batched_at_each_size(store, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert firsts(bw.pad(store), [3, 9]) == [[1, 2, 3], [4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 1, 2]]
    assert [size for size, _, _ in samples_generator(bw.pad(store), [3], drop_last=False)] == [3, 3, 1]
    first = calls(bw.pad(store), [2])[0]
    assert first.keys() == {"input_ids", "attention_mask", "position_ids"}
    assert first["attention_mask"].tolist() == [[1] * 5, [1, 1, 0, 0, 0]]


def test_packed_documents_stay_apart_in_a_model(store):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, **sizes)).eval()
    kwargs = calls(ensure_enough_samples(bw.pack(store, 12), 4), [4])[0]
    assert kwargs["input_ids"].shape == (4, 12)
    states = model(**kwargs).last_hidden_state[:3]
    for document in store:
        ids = torch.tensor(document["input_ids"]).long()
        alone = model(ids[None]).last_hidden_state[0]
        assert torch.allclose(states[kwargs["input_ids"][:3] == ids[0]], alone, atol=1e-5)


@pytest.mark.parametrize("format", ["numpy", "torch", "transformers"])
def test_a_loader_gives_the_rows_of_all_ranks_and_does_not_move(store, format):
    options = {"seed": 3, "objective": bw.MaskedLM(rate=0.5, mask_id=8, vocabulary_size=9), "format": format}
    loader, whole = bw.Loader(bw.pad(store), 4, rank=1, world_size=2, **options), bw.Loader(bw.pad(store), 3, **options)
    loader.set_epoch(2), whole.set_epoch(2)
    state, made = loader.state_dict(), calls(loader, [3])
    assert len(made) == 2
    for step, kwargs in enumerate(made):
        assert {key: own.tolist() for key, own in kwargs.items()} == {k: v.tolist() for k, v in whole[step].items()}
    assert loader.state_dict() == state


def test_counts_keys_mixtures_and_own_collators(store):
    assert firsts(ensure_enough_samples(ensure_enough_samples(bw.pad(store), 2), 5), [5]) == [[1, 2, 1, 2, 1]]
    assert calls(RowSamples(bw.pack(store, 12), keys=["input_ids", "labels"]), [1])[0].keys() == {"input_ids", "labels"}
    mixture = bw.mix({"a": bw.pad(store[:1]), "b": bw.pad(store[1:2])}, weights={"a": 3, "b": 1})
    assert sorted(firsts(ensure_enough_samples(mixture, 4), [4])[0]) == [1, 1, 1, 2]
    factory = samples.DataLoaderFactory(bw.pad(store), lambda rows: [len(row["input_ids"]) for row in rows])
    assert list(factory.create_dataloader(7)) == [LENGTHS]
    with pytest.raises(bw.ArgumentError, match="mixture has no end"):
        calls(mixture, [1])
    with pytest.raises(bw.ArgumentError, match=r"choose among .*input_ids"):
        RowSamples(bw.pad(store), keys=["pixels"])


def test_shapes_follow_the_real_lengths(store):
    assert measure_shapes(store, [1, 4], opt_batch_size=1)["input_ids"] == ((1, 2), (1, 4), (4, 9))
    assert measure_shapes(store, [7])["attention_mask"].opt == (7, 9)
    assert measure_shapes(bw.pad(store, multiple_of=4), [1])["input_ids"][::2] == ((1, 4), (1, 12))
    packed = measure_shapes(bw.pack(store, 16), [1, 3])
    assert packed == dict.fromkeys(["input_ids", "position_ids"], ((1, 16), (2, 16), (3, 16)))
    with pytest.raises(bw.ArgumentError, match="give a store"):
        measure_shapes([torch.ones(1)], [1])


def test_each_text_has_its_own_shapes(tmp_path):
    records = [{"source": "a" * n, "target": "b" * (20 - n)} for n in (1, 4, 8)]
    store = bw.prepare(records, tmp_path / "store", tokenizer="bytes", schema="seq2seq", workers=1)
    shapes = measure_shapes(store, [1])
    for key, prefix in (("input_ids", "source_"), ("labels", "target_")):
        assert [shape[1] for shape in shapes[key]] == sorted(store.lengths(prefix=prefix))


def test_a_subclass_of_a_config_may_call_post_init():
    @dataclasses.dataclass
    class Noted(InputConfig):
        note: str = ""

        def __post_init__(self):
            super().__post_init__()
            self.note = f"up to {self.max_input}"

    @dataclasses.dataclass
    class Scaled(Noted):
        scale: dataclasses.InitVar[int] = 1

        def __post_init__(self, scale):
            super().__post_init__()
            self.max_value *= scale

    @dataclasses.dataclass
    class Knowing(InputConfig):
        def __post_init__(self, dim_names):
            super().__post_init__(dim_names)

    assert (Noted((2,)).note, Noted((2,)).dim_names) == ("up to (2,)", None)
    assert Scaled((2,), scale=3).max_value == 3
    for kind in (Noted, Scaled, Knowing):
        assert dataclasses.replace(kind((2,), dim_names=("n",))).dim_names == ("n",)
