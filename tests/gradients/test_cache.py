import copy
import functools
import multiprocessing
import os
import pickle
import threading
import types
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gradients.tiny import Items, Square, counting, identity, pair, square_loss, token_items, transformer
from torch import nn

from batchwright import BatchwrightWarning
from batchwright.gradients import GradientTrainingDataset, ModelGradients, PreComputedTrainingDataset, _state


@pytest.fixture
def cached(tmp_path):
    def make(items, creator=identity, **options):
        settings = {"cache_dir": tmp_path, "cache_key_fields": ["text"], "cache_version": 1, "device": "cpu"}
        return GradientTrainingDataset(items, creator, **settings | options)

    return make


def is_hit(dataset, index=0):
    misses = dataset.cache_stats["misses"]
    dataset[index]
    return dataset.cache_stats["misses"] == misses


def test_a_row_is_two_torch_files_and_is_computed_once(cached, tmp_path):
    calls = []
    assert cached([pair()], counting(calls))[0] == cached([pair()], counting(calls))[0]
    assert len(calls) == 2
    files = {path.name.partition("_")[0]: torch.load(path, weights_only=True) for path in tmp_path.iterdir()}
    assert files == {"factual": 1, "alternative": 3}


def test_entries_are_hits_though_the_user_has_switched_off_torchs_checksums(cached):
    def without_a_note(value):
        return torch.full((2, 3), float(value)).T

    torch.serialization.set_crc32_options(False)
    try:
        dataset = cached([pair()], without_a_note)
        assert [is_hit(dataset), is_hit(dataset)] == [False, True]
        assert torch.serialization.get_crc32_options() is False
    finally:
        torch.serialization.set_crc32_options(True)


def test_only_the_missing_side_is_computed(cached):
    calls = []
    cached([pair()], counting(calls), target=None)[0]
    assert cached([pair()], counting(calls))[0]["target"] == -2
    assert calls == [1, 3]


def test_the_folder_is_made_even_when_caching_is_off(cached, tmp_path):
    cached([pair()], cache_dir=tmp_path / "a" / "b", use_cached_gradients=False)[0]
    assert list((tmp_path / "a" / "b").iterdir()) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [identity, lambda m: m.gradient, lambda m: ModelGradients(m, loss=square_loss)])
def test_the_key_covers_the_weights(cached, make):
    model = Square()
    dataset = cached([pair()], make(model), cache_version=None)
    assert dataset[0]["source"] == 2
    with torch.no_grad():
        model.w.fill_(5)
    assert dataset[0]["source"] == 10
    assert is_hit(cached([pair()], make(Square()), cache_version=None))


def test_other_creators_are_keyed_by_name_code_and_version(cached):
    assert cached([pair()], lambda side: side * 2)[0]["source"] == 2
    assert cached([pair()], lambda side: side * 3)[0]["source"] == 3
    assert [is_hit(cached([pair()], cache_version=version)) for version in (1, 2, 1)] == [False, False, True]


def test_state_that_cannot_be_seen_warns_once(cached):
    scale = 2
    for creator in (identity, ModelGradients(Square(), loss=lambda model, x: scale * square_loss(model, x))):
        with pytest.warns(BatchwrightWarning, match="cache_version") as caught:
            list(cached([pair(), pair(2.0)], creator, cache_version=None))
        assert len(caught) == 1
        with warnings.catch_warnings(action="error"):
            cached([pair()], creator)[0]


SETTINGS = types.ModuleType("settings")
SCALE = SETTINGS.scale = 2


def by_global(side):
    return side * SCALE


class Scaler:
    scale = 2

    def __call__(self, side):
        return side * self.scale


class ScaledSquare(Square):
    def __init__(self):
        super().__init__()
        self.scale = 1

    def forward(self, x):
        return self.scale * self.gradient(x) * SCALE / 2


def creators_with_state(patch):
    """Each gives 2 for an input of 1, and 8 after its change."""
    model, scaled, scaler, table, tensor = Square(), ScaledSquare(), Scaler(), {"scale": 2, "calls": 0}, torch.tensor(2)

    def by_table(side):
        table["calls"] += 1
        return side * table["scale"]

    def step():
        model.w.data.fill_(4)

    def set_global():
        patch.setitem(globals(), "SCALE", 8)

    patch.setenv("SCALE", "2")
    return {
        "captured model": (lambda side: model(side), step),
        "partial": (functools.partial(Square.gradient, model), step),
        "tensor": (lambda side: side * tensor, lambda: tensor.fill_(8)),
        "dict": (by_table, lambda: table.update(scale=8)),
        "global of a helper": (lambda side: by_global(side), set_global),
        "Python module": (lambda side: side * SETTINGS.scale, lambda: patch.setattr(SETTINGS, "scale", 8)),
        "environment": (lambda side: side * int(os.environ["SCALE"]), lambda: patch.setenv("SCALE", "8")),
        "attribute": (scaler, lambda: setattr(scaler, "scale", 8)),
        "class attribute": (scaler.__call__, lambda: patch.setattr(Scaler, "scale", 8)),
        "attribute of a module": (scaled, lambda: setattr(scaled, "scale", 4)),
        "global of a module": (scaled, set_global),
        "hook": (model, lambda: model.register_forward_hook(lambda _, __, output: 4 * output)),
        "global of a loss": (
            ModelGradients(model, loss=lambda model, x: SCALE * square_loss(model, x) / 2),
            set_global,
        ),
    }


@pytest.mark.filterwarnings("ignore:The cache cannot see")
@pytest.mark.parametrize(
    "name",
    [
        "captured model",
        "partial",
        "tensor",
        "dict",
        "global of a helper",
        "Python module",
        "environment",
        "attribute",
        "class attribute",
        "attribute of a module",
        "global of a module",
        "hook",
        "global of a loss",
    ],
)
def test_a_row_follows_the_state_that_its_creator_reads(cached, monkeypatch, name):
    creator, change = creators_with_state(monkeypatch)[name]
    dataset = cached([pair()], creator, cache_version=None)
    assert dataset[0]["source"] == 2 and is_hit(dataset) and dataset.cache_stats["hits"] == 2
    change()
    assert dataset[0]["source"] == 8 == cached([pair()], creator, cache_version=None)[0]["source"]


def test_a_version_does_not_hide_a_captured_model(cached):
    model = Square()
    dataset = cached([pair()], lambda side: model(side))
    assert dataset[0]["source"] == 2
    model.w.data.fill_(4)
    assert dataset[0]["source"] == 8


@pytest.mark.filterwarnings("ignore:The cache cannot see")
def test_a_creator_that_counts_its_calls_is_called_once_for_each_side(cached):
    calls, mock = [], Mock(side_effect=identity)
    for creator in (counting(calls), mock):
        dataset = cached([pair(), pair(2.0, 4.0)], creator, cache_version=None)
        assert list(dataset) == list(dataset)
    assert len(calls) == mock.call_count == 4


@pytest.mark.filterwarnings("ignore:The cache cannot see")
def test_a_creator_that_reads_a_file_is_cached_only_with_a_version(cached, tmp_path):
    file = tmp_path / "scale.txt"
    dataset = cached([pair()], lambda side: side * int(file.read_text()), cache_version=None)
    for scale in (2, 8):
        file.write_text(str(scale))
        with pytest.warns(BatchwrightWarning, match="when creator.file changes. Give cache_version"):
            assert dataset[0]["source"] == scale
    dataset.cache_version = 1
    assert [is_hit(dataset), is_hit(dataset)] == [False, True]


def test_rows_computed_ahead_have_the_consumers_autocast():
    dataset = GradientTrainingDataset([pair()], lambda side: torch.tensor(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"):
        assert [row["source"] for row in PreComputedTrainingDataset(dataset)] == [1]


def test_the_key_covers_inputs_fields_and_dtype(cached):
    assert [row["target"] for row in cached([pair(1.0, 3.0), pair(1.0, 7.0)])] == [-2, -6]
    assert is_hit(cached([pair()]))
    assert not is_hit(cached([pair(text="b")]))
    assert not is_hit(cached([pair()], dtype=torch.bfloat16))
    assert is_hit(cached([pair()], dtype=torch.bfloat16))


@dataclass
class Note:
    words: list


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([1, n]),
        lambda n: torch.tensor([[0, n], [0, 0]], dtype=torch.bfloat16)[:1, 1],
        lambda n: torch.zeros(0, n),
        lambda n: np.array([1, n]),
        lambda n: {"a": {n, "b"}, 3: bytes([n])},
        lambda n: Note([str(n)]),
        lambda n: Path(str(n)),
    ],
)
def test_keys_are_hashed_by_value(cached, tmp_path, make):
    calls = []
    for _ in range(3):
        cached([pair(text=make(2))], counting(calls))[0]
    assert (len(calls), len(list(tmp_path.iterdir()))) == (2, 2)
    assert not is_hit(cached([pair(text=make(3))], counting(calls)))


def test_equal_strings_need_not_be_one_object(cached):
    word = "same"
    cached(Items([pair(text=word), pair(text=word)], 2), sum)[0]
    assert is_hit(cached(Items([pair(text=word), pair(text="".join(["sa", "me"]))], 2), sum))


def test_a_key_without_a_value_is_refused(cached):
    with pytest.raises(ValueError, match="'text' cannot be part of a cache key"):
        cached([pair(text=threading.Lock())])[0]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes().replace(np.float32(1234.5).tobytes(), bytes(4))),
        lambda path: torch.save({"not": "a tensor"}, path),
        lambda path: torch.save(MakesFolder(path.with_name("unpickled")), path),
    ],
    ids=["cut", "empty", "changed value", "other content", "code"],
)
def test_a_damaged_entry_is_recomputed_and_replaced(cached, tmp_path, damage):
    dataset = cached([pair(1234.5)], target=None)
    dataset[0]
    [path] = tmp_path.iterdir()
    damage(path)
    with pytest.warns(BatchwrightWarning, match="unreadable"):
        assert dataset[0]["source"] == 1234.5
    assert is_hit(dataset)
    assert dataset.cache_stats["damaged"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_nothing_and_loses_nothing(cached, tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.warns(BatchwrightWarning, match="No space left"):
        assert cached([pair()])[0]["target"] == -2
    assert list(tmp_path.iterdir()) == []


def test_the_least_recently_used_is_evicted(cached, tmp_path):
    items = [pair(float(n)) for n in range(3)]
    cached(items, target=None)[0]
    size = next(tmp_path.iterdir()).stat().st_size
    (tmp_path / "model.pt").write_bytes(bytes(10 * size))
    dataset = cached(items, target=None, cache_max_bytes=2 * size)
    assert [is_hit(dataset, index) for index in (1, 0, 2, 0, 2, 1)] == [False, True, False, True, True, False]
    assert dataset.cache_stats["evicted"] == 2
    cached(items, cache_max_bytes=size)
    assert len(list(tmp_path.glob("factual_*"))) == 1
    assert (tmp_path / "model.pt").exists()


def test_a_gradient_beyond_the_limit_evicts_nothing(cached):
    dataset = cached([pair(), pair() | {"factual": torch.ones(5000)}], target=None, cache_max_bytes=10_000)
    with pytest.warns(BatchwrightWarning, match="20,000 bytes is not cached"):
        list(dataset)
    assert is_hit(dataset)


def test_only_old_unfinished_files_are_removed(cached, tmp_path):
    old, fresh = (tmp_path / f".factual_{'0' * 64}.pt.{name}.partial" for name in ("a", "b"))
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    cached([pair()])
    assert list(tmp_path.iterdir()) == [fresh]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_share_a_folder_while_both_evict(cached):
    dataset = cached([pair(float(n), 2.0 * n) for n in range(4)], cache_max_bytes=8_000)

    def read():
        for index in [0, 1, 0, 2, 0, 3] * 15:
            assert dataset[index]["target"] == -index
        assert dataset.cache_stats.keys() == {"hits", "misses", "evicted"}

    readers = [multiprocessing.get_context("fork").Process(target=read, daemon=True) for _ in range(2)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join(120)
    assert [reader.exitcode for reader in readers] == [0, 0]


def step(model, **options):
    """Changes one value, which the sample does not hold."""
    weight = model.get_input_embeddings().weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[5, 0] = 1
    torch.optim.SGD([weight], lr=0.5, **options).step()


CHANGES = {
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "write through data": lambda model: model.vocab_transform.weight.data.mul_(2),
    "new data": lambda model: setattr(model.vocab_transform.weight, "data", torch.eye(16)),
    "new parameter": lambda model: setattr(model.vocab_transform, "weight", nn.Parameter(torch.eye(16))),
    "load": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "buffer": lambda model: model.distilbert.embeddings.position_ids.zero_(),
    "dtype": lambda model: model.double(),
    "mode": lambda model: model.train(),
    "freezing": lambda model: model.vocab_transform.requires_grad_(False),
    "layer": lambda model: setattr(model, "activation", nn.ReLU()),
    "layer setting": lambda model: setattr(model.vocab_layer_norm, "eps", 0.1),
    "configuration": lambda model: setattr(model.config, "chunk_size_feed_forward", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses(cached, change):
    model = transformer("DistilBertForMaskedLM")
    dataset = cached(token_items(), ModelGradients(model))
    assert [is_hit(dataset), is_hit(dataset)] == [False, True]
    CHANGES[change](model)
    assert [is_hit(dataset), is_hit(dataset)] == [False, True]


def test_the_key_covers_selection_loss_and_autocast_but_not_the_models_identity(cached):
    model = transformer("DistilBertForMaskedLM")

    def hits(model, *arguments, **options):
        return is_hit(cached(token_items(), ModelGradients(model, *arguments, **options)))

    assert [hits(model, "*.q_lin"), hits(model, "*.k_lin"), hits(copy.deepcopy(model), "*.q_lin")] == [0, 0, 1]
    for scale in (2, 3):
        assert not hits(model, "*.q_lin", loss=lambda model, side, scale=scale: scale * model(**side).loss)
    with torch.autocast("cpu"):
        assert not hits(model, "*.q_lin")


def test_weights_are_read_again_only_when_they_change(cached, monkeypatch):
    model, read = transformer("DistilBertForMaskedLM"), []
    dataset = cached(token_items(), ModelGradients(model))
    dataset[0]
    checksum = _state.checksum_tensor
    monkeypatch.setattr(_state, "checksum_tensor", lambda tensor: read.append(tensor) or checksum(tensor))
    step(transformer("DistilBertForMaskedLM"))
    assert is_hit(dataset)
    assert not any(isinstance(tensor, nn.Parameter) for tensor in read)
    step(model)
    dataset[0]
    assert [tensor.shape for tensor in read if isinstance(tensor, nn.Parameter)] == [(40, 16)]


def test_a_pickled_dataset_follows_its_own_weights(cached):
    dataset = cached(token_items(), ModelGradients(transformer("DistilBertForMaskedLM")))
    dataset[0]
    other = pickle.loads(pickle.dumps(dataset))
    assert is_hit(other)
    step(other.gradient_creator.model, fused=True)
    assert not is_hit(other)


def test_gradients_of_weights_that_move_meanwhile_are_not_stored(cached, tmp_path):
    class Drifting(Square):
        def forward(self, x):
            self.w.data.add_(1)
            return self.gradient(x)

    dataset = cached([pair()], Drifting())
    dataset[0]
    assert (list(tmp_path.iterdir()), dataset.cache_stats["not_stored"]) == ([], 2)


def test_batch_norm_statistics_count_only_where_they_are_read(cached):
    model = nn.BatchNorm1d(1)
    side = {"input": torch.tensor([[1.0], [3.0]]), "labels": torch.zeros(2, 1)}
    items = [{"factual": side, "text": "a"}]
    dataset = cached(items, ModelGradients(model, criterion=nn.MSELoss()), target=None)
    assert [is_hit(dataset), is_hit(dataset)] == [False, True]
    assert not is_hit(cached(items, ModelGradients(model, criterion=nn.MSELoss(reduction="sum")), target=None))
    model.eval()
    dataset[0]
    model.running_mean.add_(1)
    assert not is_hit(dataset)
