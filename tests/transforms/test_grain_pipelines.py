"""Real Grain pipelines over real text."""

import functools
import pickle
import runpy
from itertools import pairwise

import grain.python as grain
import numpy as np
import pytest
from absl import flags
from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import batchwright as bw
from batchwright import transforms as T

TEXT = ROOT / "LICENSE"
EXAMPLE = runpy.run_path(str(ROOT / "examples/grain_pipeline.py"))
CAN_GROUP = pytest.mark.skipif(
    not hasattr(grain.experimental, "ConcatThenSplitIterDataset"), reason="needs a newer Grain"
)
flags.FLAGS.mark_as_parsed()

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.train([str(TEXT)], trainers.BpeTrainer(vocab_size=300, special_tokens=["<eod>"], show_progress=False))
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eod>").save_pretrained(folder)
    return folder


@pytest.fixture
def store(tmp_path):
    records = [{"input_ids": [100 * number + place for place in range(2 + number % 5)]} for number in range(24)]
    return bw.prepare(records, tmp_path / "store", tokenizer=None, workers=1)


@pytest.mark.parametrize(
    ("layout", "workers"), [("packed", 1), ("padded", 0), pytest.param("grouped", 0, marks=CAN_GROUP)]
)
@pytest.mark.slow
def test_the_example_trains(tokenizer_folder, capsys, layout, workers):
    options = f"--layout {layout} --workers {workers} --length 48 --batch-size 8 --steps 60"
    EXAMPLE["main"]([str(TEXT), "--tokenizer", str(tokenizer_folder), *options.split()])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 60
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.4


@pytest.mark.parametrize("layout", ["packed", "padded", pytest.param("grouped", marks=CAN_GROUP)])
def test_each_scored_target_follows_its_input_in_a_document(tokenizer_folder, tmp_path, layout):
    create = functools.partial(PreTrainedTokenizerFast.from_pretrained, tokenizer_folder)
    EXAMPLE["write_records"](TEXT, tmp_path / "text.array_record")
    shape = {"layout": layout, "length": 64, "batch_size": 8, "workers": 0}
    batch = next(iter(EXAMPLE["make_batches"](tmp_path / "text.array_record", create, 0, **shape)))
    documents = [[0, *ids, 0] for ids in create()(TEXT.read_text().split("\n\n")).input_ids if ids]
    pairs = {pair for ids in documents for pair in pairwise(ids)}
    scored = batch.targets_segmentation != 0
    # Grouped text starts every row with an EOD, even inside a document.
    scored[:, 0] &= layout != "grouped"
    assert scored.sum() > 100
    assert set(zip(batch.inputs[scored].tolist(), batch.targets[scored].tolist(), strict=True)) <= pairs
    assert (batch.inputs_segmentation.max() > 1) == (layout != "padded")
    assert not batch.inputs_position[np.asarray(batch.get_document_borders())].any()


def data_loader(source, *operations):
    sampler = grain.IndexSampler(len(source), grain.NoSharding(), True, num_epochs=1, seed=0)
    operations = [T.HFNormalizeFeatures("input_ids"), *operations, T.CollateToBatch(T.LLMBatch)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=operations)


def test_pack_and_batch_operation_delivers_every_token(store):
    packing = grain.experimental.PackAndBatchOperation({"inputs": 12, "targets": 12}, batch_size=2)
    batches = list(data_loader(store, packing, T.ReformatPacking(), T.ShiftData(isolate_documents=True)))
    delivered = np.concatenate([batch.inputs[batch.inputs_segmentation != 0] for batch in batches])
    assert sorted(delivered) == sorted(np.concatenate([document["input_ids"] for document in store]))
    for batch in batches:
        assert (batch.targets == batch.inputs + 1)[batch.targets_segmentation != 0].all()


def test_a_pickled_store_is_a_source_for_checkpoints(store, tmp_path):
    def batches(source):
        return iter(data_loader(source, T.PadToMaxLength(6), grain.Batch(2)))

    first = batches(pickle.loads(pickle.dumps(store)))
    head = [next(first) for _ in range(4)]
    state, rest = first.get_state(), list(first)
    assert sorted(token for batch in head + rest for token in batch.inputs[:, 0]) == list(range(0, 2400, 100))
    # A checkpoint names the content, so it outlives a move.
    resumed = batches(bw.open((tmp_path / "store").rename(tmp_path / "moved")))
    resumed.set_state(state)
    assert [batch.inputs.tolist() for batch in resumed] == [batch.inputs.tolist() for batch in rest]


def test_a_store_is_a_map_dataset_and_other_data_refuses_its_checkpoint(store):
    shuffled = grain.MapDataset.source(store).shuffle(seed=1).map(T.HFNormalizeFeatures("input_ids"))
    assert sorted(item["inputs"].tolist() for item in shuffled) == [item["input_ids"].tolist() for item in store]
    state = iter(data_loader(store)).get_state()
    with pytest.raises(ValueError, match="DataSource"):
        iter(data_loader(bw.from_tokens([[1, 2]] * 24))).set_state(state)
