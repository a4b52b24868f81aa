"""Export, and Megatron pairs in place."""

import importlib.util
import json
import os
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import documents, run_cli, run_python
from support.faults import prepare, write_corpus
from support.sparse import write_sparse_store

import batchwright as bw
from batchwright._engine.store import token_files, views
from batchwright._engine.store.store import documents_of

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}
SEQUENCES, BOUNDARIES = [[1, 2, 3], [4], [], [5, 6, 7, 8, 9], [127, 10]], [0, 2, 2, 4, 5]
JOINED = [[1, 2, 3, 4], [], [5, 6, 7, 8, 9], [127, 10]]


def index_bytes(lengths, boundaries, dtype, starts=None):
    """The documented layout."""
    starts = starts or list(accumulate((np.dtype(dtype).itemsize * length for length in lengths), initial=0))[:-1]
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(boundaries)}q"
    return struct.pack(
        layout, b"MMIDIDX", 1, CODES[dtype], len(lengths), len(boundaries), *lengths, *starts, *boundaries
    )


def write_pair(prefix, sequences=SEQUENCES, boundaries=BOUNDARIES, dtype="uint16", starts=None):
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(sequence, dtype).tobytes() for sequence in sequences))
    Path(f"{prefix}.idx").write_bytes(index_bytes(list(map(len, sequences)), boundaries, dtype, starts))
    return prefix


@pytest.fixture
def store(tmp_path):
    write_corpus(tmp_path / "in.jsonl", 30)
    return prepare(tmp_path / "in.jsonl", tmp_path / "store")


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(views, "_GROUP", 2)
    monkeypatch.setattr(token_files, "_AT_ONCE", 2)


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_exported_bytes_follow_the_documented_layout(store, tmp_path, dtype, small_groups):
    store = store if dtype == "uint16" else bw.from_tokens([[70_000, 1], [], [2]])
    files = bw.export(store, tmp_path / "new" / "web.v1")
    assert [file.name for file in files] == ["web.v1.bin", "web.v1.idx"]
    write_pair(tmp_path / "expected", documents(store), range(len(store) + 1), dtype)
    for file in files:
        assert file.read_bytes() == (tmp_path / f"expected{file.suffix}").read_bytes()
    for path in (*files, tmp_path / "new" / "web.v1"):
        pair = bw.open(path)
        pair.verify()
        assert (pair.fingerprint, documents(pair)) == (store.fingerprint, documents(store))


MEGATRON_SCRIPT = """
import json, sys, numpy, torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

ours = IndexedDataset("ours")
print(json.dumps([[ours[n].tolist() for n in range(len(ours))], ours.document_indices.tolist()]))
for dtype in ("uint16", "int32", "int64"):
    builder = IndexedDatasetBuilder(f"{dtype}.bin", getattr(numpy, dtype))
    for document in ([[1, 2], [3]], [[40000]], [[4], [5], [6, 7]]):
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{dtype}.idx")
"""


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs: pip install --no-deps megatron-core")
@pytest.mark.slow
def test_megatron_core_reads_ours_and_we_read_its(store, tmp_path):
    bw.export(store, tmp_path / "ours")
    read = json.loads(run_python("-c", MEGATRON_SCRIPT, cwd=tmp_path).stdout.splitlines()[-1])
    assert read == [documents(store), list(range(31))]
    for dtype in ("uint16", "int32", "int64"):
        assert documents(bw.open(tmp_path / dtype)) == [[1, 2, 3], [40000], [4, 5, 6, 7]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_integer_type_gives_the_batches_of_a_store(tmp_path, dtype, small_groups):
    pair = bw.open(write_pair(tmp_path / "pair", dtype=dtype), pad_id=70_000)
    plain, other = bw.from_tokens(JOINED, pad_id=70_000), bw.from_tokens([[60_000, 1]], pad_id=70_000)
    assert (documents(pair), pair.fingerprint, pair[0]["input_ids"].dtype) == (JOINED, plain.fingerprint, np.int32)
    assert pair.stats == {"documents": 4, "tokens": 11, "skipped_records": 0, "sequences": 5}
    for rows in (
        lambda store: bw.pack(store, 4),
        lambda store: bw.pack(store, 3, method="concat"),
        lambda store: bw.pad(store, side="left"),
        lambda store: bw.mix({"a": bw.pack(store, 4), "b": bw.pack(other, 4)}, weights={"a": 1, "b": 1}),
    ):
        for shift in (False, True):
            ours, expected = (list(bw.Loader(rows(store), 2, steps=4, shift=shift)) for store in (pair, plain))
            np.testing.assert_equal(ours, expected)
            assert all(ours[0][key].dtype == array.dtype for key, array in expected[0].items())
    bw.export(pair, tmp_path / "pair", overwrite=True)
    bw.copy(pair, tmp_path / "copy")
    assert documents(bw.open(tmp_path / "pair")) == documents(bw.open(tmp_path / "copy")) == JOINED


def test_a_token_file_of_uint32_is_exported(tmp_path):
    np.array([70_000, 9, 80_000, 9], "<u4").tofile(tmp_path / "part.npy")
    bw.export(bw.open(tmp_path / "part.npy", dtype="uint32", separator=9), tmp_path / "pair")
    assert documents(bw.open(tmp_path / "pair")) == [[70_000, 9], [80_000, 9]]


def test_offsets_past_32_bits(tmp_path, small_groups):
    store = bw.open(write_sparse_store(tmp_path / "store", [[400_000_000] * 3, [2**31 - 1, 2**31 - 1, 2]], "int32"))
    with (tmp_path / "pair.idx").open("wb") as file:
        token_files.write_index(file, np.dtype("int32"), documents_of(store))
    starts = np.fromfile(tmp_path / "pair.idx", "<i8", 6, offset=34 + 4 * 6).tolist()
    assert starts[:4] == [0, 1_600_000_000, 3_200_000_000, 4_800_000_000]
    with (tmp_path / "pair.bin").open("wb") as file:
        file.seek(starts[-1])
        file.write(np.array([7, 8], "<i4").tobytes())
    pair = bw.open(tmp_path / "pair")
    assert pair.lengths().tolist() == store.lengths().tolist()
    assert pair[-1]["input_ids"].tolist() == [7, 8]


def test_a_document_too_long_for_the_format(tmp_path):
    with pytest.raises(bw.BatchwrightError, match="more than 2,147,483,647 tokens"):
        bw.export(bw.open(write_sparse_store(tmp_path / "store", [[2**31]])), tmp_path / "pair")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "dtype code is 7"),
        ({"boundaries": [0]}, "no document"),
        ({"sequences": [], "boundaries": [0, 0]}, "no document"),
        ({"boundaries": [0, 4]}, "boundaries"),
        ({"boundaries": [1, 5]}, "boundaries"),
        ({"boundaries": [0, 3, 2, 5]}, "boundaries"),
        ({"boundaries": [0, 1, 2, 9, 5]}, "boundaries"),
        ({"starts": [0, 6, 8, 8 - 2**32, 18]}, "sequence 3"),
    ],
)
def test_an_unsound_index_is_refused(tmp_path, options, message, small_groups):
    with pytest.raises(bw.BatchwrightError, match=message):
        bw.open(write_pair(tmp_path / "pair", **options))


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_truncated_or_missing_half_is_refused(tmp_path, suffix):
    half = write_pair(tmp_path / "pair").with_suffix(suffix)
    half.write_bytes(half.read_bytes()[:-2])
    with pytest.raises(bw.BatchwrightError, match=rf"pair\{suffix} cannot be used: it has"):
        bw.open(tmp_path / "pair")
    half.unlink()
    with pytest.raises(bw.BatchwrightError, match=rf"no file .*pair\{suffix}"):
        bw.open(tmp_path / "pair")


@pytest.mark.parametrize("bad", [-1, 2**31, 2**32 + 1])
def test_ids_outside_int32_are_refused(tmp_path, bad):
    pair = bw.open(write_pair(tmp_path / "pair", [[1, bad]], [0, 1], "int64"))
    for action in (
        pair.verify,
        lambda: pair[0],
        lambda: bw.copy(pair, tmp_path / "copy"),
        lambda: bw.Loader(bw.pack(pair, 4), 1)[0],
        lambda: bw.Loader(bw.pack(pair, 4, method="concat"), 1)[0],
        lambda: bw.Loader(bw.pad(pair), 1)[0],
    ):
        with pytest.raises(bw.BatchwrightError, match=f"holds the id {bad}"):
            action()


@settings(max_examples=150)
@given(data=st.data())
@pytest.mark.slow
def test_a_fuzzed_index_covers_every_token_or_is_refused(tmp_path_factory, data):
    prefix = write_pair(tmp_path_factory.getbasetemp() / "fuzzed-pair")
    content = bytearray(prefix.with_suffix(".idx").read_bytes())
    for place in data.draw(st.lists(st.integers(0, len(content) - 1), min_size=1, max_size=3)):
        content[place] = data.draw(st.integers(0, 8) | st.sampled_from([0x7F, 0x80, 0xFF]))
    prefix.with_suffix(".idx").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    with suppress(bw.BatchwrightError):
        pair = bw.open(prefix)
        assert np.concatenate(documents(pair)).tolist() == np.concatenate(SEQUENCES).tolist()
        assert sum(np.count_nonzero(batch["segment_ids"]) for batch in bw.Loader(bw.pack(pair, 4), 2)) == 11


RANK_SCRIPT = """
import sys, batchwright as bw
def note_saving(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("-fingerprint"):
        print("read")
sys.addaudithook(note_saving)
print(bw.open(sys.argv[1]).fingerprint)
"""


def test_one_rank_reads_a_large_pair_for_its_fingerprint_and_an_edit_is_noticed(tmp_path):
    source = bw.from_tokens(np.arange(1_200_000).reshape(-1, 100))
    tokens, index = bw.export(source, tmp_path / "pair")
    with ThreadPoolExecutor() as threads:
        ranks = threads.map(lambda _: run_python("-c", RANK_SCRIPT, index).stdout, range(2))
    assert sorted("".join(ranks).split()) == sorted([source.fingerprint] * 2 + ["read"])
    assert sorted(tmp_path.iterdir()) == [tokens, index]
    status = tokens.stat()
    with tokens.open("r+b") as file:
        file.write(b"\1")
    os.utime(tokens, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bw.open(index).fingerprint != source.fingerprint


@pytest.mark.parametrize("cache", ["damaged", "unusable"])
def test_a_pair_outlives_its_cache(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(token_files, "_CACHE_ABOVE_BYTES", 0)
    expected = bw.open(write_pair(tmp_path / "pair")).fingerprint
    saved = list(Path(os.environ["BATCHWRIGHT_CACHE"]).glob("megatron/*/[of]*[!m]?"))
    assert len(saved) == 2
    for path in saved:
        path.write_bytes(b"")
    if cache == "unusable":
        monkeypatch.setenv("BATCHWRIGHT_CACHE", str(tmp_path / "pair.bin"))
    pair = bw.open(tmp_path / "pair")
    assert (pair.fingerprint, documents(pair)) == (expected, JOINED)


def test_a_pair_pickles_as_its_path(tmp_path):
    source = bw.from_tokens([range(5000)])
    bw.export(source, tmp_path / "pair")
    pair = bw.open(tmp_path / "pair", pad_id=9)
    assert pair.fingerprint == source.fingerprint
    pickled = pickle.dumps(pair)
    assert len(pickled) < 600
    bw.export(source, tmp_path / "pair", overwrite=True)
    assert (pickle.loads(pickled).pad_id, documents(pickle.loads(pickled))) == (9, documents(source))
    bw.export(bw.from_tokens([[1]]), tmp_path / "pair", overwrite=True)
    with pytest.raises(bw.BatchwrightError, match="changed while in use"):
        pickle.loads(pickled)


def test_what_megatron_cannot_carry_is_refused_and_parquet_keeps(tmp_path):
    columns = {"input_ids": [[1, 2], [], [70_000]], "loss_mask": [[False, True], [], [True]], "w": [[0.5, 1], [], [2]]}
    store = bw.from_tokens(columns["input_ids"], loss_masks=columns["loss_mask"], columns={"w": columns["w"]})
    with pytest.raises(bw.ArgumentError, match=r"no place for loss_mask, w, so prompts would be trained on.*parquet"):
        bw.export(store, tmp_path / "pair")
    assert not list(tmp_path.iterdir())
    bw.export(bw.from_tokens(document["input_ids"] for document in store), tmp_path / "pair")
    assert documents(bw.open(tmp_path / "pair")) == columns["input_ids"]
    bw.export(bw.from_tokens([[1, 2]], loss_masks=[[1, 1]]), tmp_path / "all-targets")
    assert pq.read_table(*bw.export(store, tmp_path / "all.parquet", format="parquet")).to_pydict() == columns


def test_preference_pairs_go_to_parquet_only(tmp_path):
    store = prepare([{"prompt": "Q", "chosen": "yes", "rejected": "no"}], tmp_path / "store")
    with pytest.raises(bw.BatchwrightError, match="format='parquet'"):
        bw.export(store, tmp_path / "pair")
    table = pq.read_table(*bw.export(store, tmp_path / "pairs.parquet", format="parquet"))
    assert table.to_pydict() == {column: documents(store, column) for column in store[0]}


@pytest.mark.parametrize("labels", [["no", None, "yes"], [["no", "yes"], None, [], ["yes"]]])
def test_parquet_keeps_the_classes_in_their_order_and_prepare_does_not_drop_them(labels, tmp_path):
    names, records = ["yes", "unused", "no"], [{"text": "a", "label": label} for label in labels]
    store = prepare(records, tmp_path / "store", schema="classification", label_names=names)
    [exported] = bw.export(store, tmp_path / "all.parquet", format="parquet")
    column = pq.read_table(exported)["label"].chunk(0)
    assert column.to_pylist() == labels
    assert (column.flatten() if type(labels[0]) is list else column).dictionary.to_pylist() == names
    again = prepare(exported, tmp_path / "again", tokenizer=None)
    assert (list(again.label_names), [document["label"] for document in again]) == (names, labels)


def test_export_replaces_nothing_unasked(store, tmp_path):
    (tmp_path / "pair.idx").write_text("mine")
    for path, options, message in [
        (tmp_path / "pair", {}, "exists already"),
        (store.path, {"format": "parquet", "overwrite": True}, "is a folder"),
        (tmp_path / "a.parquet", {}, "format='parquet'"),
        (tmp_path / "a.jsonl", {}, r"no export has the format '\.jsonl'.*add '\.bin'"),
        (f"{tmp_path}/", {}, "give a name"),
        ("memory://pair", {}, "local or mounted"),
        (tmp_path / "pair.idx" / "a", {}, "Cannot write"),
        (tmp_path / "a", {"format": "csv"}, "use one of"),
    ]:
        with pytest.raises(bw.BatchwrightError, match=message):
            bw.export(store, path, **options)
    assert (tmp_path / "pair.idx").read_text() == "mine"
    assert [file.name for file in bw.export(store, tmp_path / "a.jsonl.bin")] == ["a.jsonl.bin", "a.jsonl.idx"]
    with pytest.raises(bw.BatchwrightError, match="pad_id is for Megatron"):
        bw.open(store.path, pad_id=1)


def test_a_pair_never_stands_in_for_a_store_of_its_name(store):
    bw.export(bw.from_tokens([[1]]), store.path)
    assert bw.open(store.path).fingerprint == store.fingerprint
    (store.path / "manifest.json").unlink()
    with pytest.raises(bw.BatchwrightError, match="unfinished"):
        bw.open(store.path)


@pytest.mark.slow
def test_the_command_line_round_trip(store, tmp_path):
    assert "30 documents" in run_cli("export", store.path, "pair", cwd=tmp_path).stdout
    run_cli("export", "pair.bin", "all.parquet", cwd=tmp_path)
    assert prepare(tmp_path / "all.parquet", tmp_path / "again", tokenizer=None).fingerprint == store.fingerprint
