"""The formats of docs/store-format.md, read without the engine and pinned."""

import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from support import documents
from support.faults import manifest, prepare, write_corpus
from support.json_trees import VALUES, mutated

import batchwright as bw

DOCUMENTS = [[1, 2, 3], [70_000], [4, 5]]
MASKS = [[0, 1, 1], [1], [0, 1]]


def sha256(tree):
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def hashes_in(content):
    return np.frombuffer(content, "<u8").reshape(-1, 2).tolist()


def test_any_block_of_a_file_can_be_verified_on_its_own(tmp_path):
    write_corpus(tmp_path / "in.jsonl", 30_000)
    store = prepare(tmp_path / "in.jsonl", tmp_path / "out", part_bytes=None)
    [shard] = manifest(store)["shards"]
    stem, expected = store.path / manifest(store)["folder"] / shard["name"], []
    for suffix in sorted(shard["files"].keys() - {"sums"}):
        content = Path(f"{stem}.{suffix}").read_bytes()
        for block, start in enumerate(range(0, len(content), 1024)):
            expected.append(xxhash.xxh3_64_intdigest(content[start : start + 1024], block) % 2**32)
    assert np.fromfile(f"{stem}.sums", "<u4").tolist() == expected


def test_files_are_as_documented(tmp_path):
    expected = write_corpus(tmp_path / "in.jsonl", 20)
    out = prepare(tmp_path / "in.jsonl", tmp_path / "out").path
    tree = json.loads((out / "manifest.json").read_bytes())
    assert tree.pop("checksum") == sha256(tree)
    assert (tree["format"], tree["version"]) == ("batchwright-store", 2)
    assert tree["contents"]["tracks"] == [{"name": "", "columns": {"input_ids": "uint16"}, "frame": None}]
    found, lines = [], []
    for shard in tree["shards"]:
        files = {suffix: (out / tree["folder"] / f"{shard['name']}.{suffix}").read_bytes() for suffix in shard["files"]}
        for suffix, content in files.items():
            assert shard["files"][suffix] == {"size": len(content), "checksum": xxhash.xxh3_128_hexdigest(content)}
        ids, offsets = np.frombuffer(files["input_ids.bin"], "<u2"), np.frombuffer(files["offsets"], "<i8")
        found += [bytes(document[:-1].tolist()).decode() for document in np.split(ids, offsets[1:-1])]
        lines += (np.frombuffer(files["records"], "<i8") + shard["runs"][0]["base"]).tolist()
        for document, (high, low) in zip(np.split(ids, offsets[1:-1]), hashes_in(files["hashes"]), strict=True):
            assert xxhash.xxh3_128_intdigest(document.astype("<i4").tobytes()) == high << 64 | low
    assert (found, lines) == (expected, list(range(1, 21)))


def test_the_fingerprint_is_as_documented():
    digest = 0
    for ids, mask in zip(DOCUMENTS, MASKS, strict=True):
        first = xxhash.xxh3_128_intdigest(np.array(ids, "<i4").tobytes(), 0)
        document = xxhash.xxh3_128_intdigest(bytes(mask), first % 2**64)
        digest = (digest * 0x5851F42D4C957F2D14057B7EF767814F + document) % (2**127 - 1)
    expected = sha256({"columns": ["input_ids", "loss_mask"], "documents": 3, "digest": f"{digest:032x}"})
    assert bw.from_tokens(DOCUMENTS, loss_masks=MASKS).fingerprint == expected


def test_the_fingerprint_follows_the_documents_and_not_the_shards(tmp_path):
    write_corpus(tmp_path / "in.jsonl", 20)
    stores = [prepare(tmp_path / "in.jsonl", tmp_path / str(size), part_bytes=size) for size in (50, 200, 9999)]
    assert len({len(manifest(store)["shards"]) for store in stores}) == 3
    assert {store.fingerprint for store in stores} == {bw.from_tokens(documents(stores[0])).fingerprint}
    others = ([[1, 2], [3]], [[1], [2, 3]], [[3], [1, 2]], [[1, 2], [3], []], [[1, 2, 3]])
    assert len({bw.from_tokens(ids).fingerprint for ids in others}) == len(others)


def test_a_store_pickles_as_its_path(tmp_path):
    store = prepare([{"text": "x" * 9999}], tmp_path)
    assert documents(pickle.loads(pickled := pickle.dumps(store))) == documents(store)
    assert len(pickled) < 500


def make_loader(steps):
    data = bw.pad(bw.from_tokens([[number, number] for number in range(10)]))
    return bw.Loader(data, 2, steps=steps, shuffle=bw.WindowedShuffle(2, 2))


def test_the_loader_state_is_as_documented():
    loader = make_loader(7)
    loader.seek(1)
    state = loader.state_dict()
    [[_, _, _, sample, *_]] = state["sources"]
    assert sample and state == {
        "version": 3,
        "data": loader.data.fingerprint,
        "seed": 0,
        "shuffle": {"block_rows": 2, "window_blocks": 2},
        "has_steps": True,
        "global_batch_size": 2,
        "epoch": 0,
        "step": 1,
        "row": 2,
        "sizes": [[0, 0, 2], [7, 14, 0]],
        "sources": [["", "", loader.data.fingerprint, sample, [10, 10, 0], [0, 0, []]]],
        "history": ["0 0 1"],
        "planned_from": 0,
    }


@pytest.mark.parametrize("steps", [None, 7])
@settings(max_examples=120)
@given(data=st.data())
@pytest.mark.slow
def test_a_fuzzed_loader_state_loads_soundly_or_moves_nothing(steps, data):
    loader = make_loader(steps)
    next(iter(loader))
    before = loader.state_dict()
    try:
        loader.load_state_dict(data.draw(mutated(before) | mutated(before).flatmap(mutated) | VALUES))
    except bw.BatchwrightError:
        assert loader.state_dict() == before
        return
    start = loader.state_dict()["step"]
    try:
        length, batches = len(loader), list(loader)
    except bw.ArgumentError as error:  # A sound state may stand before a growth, after `seek`.
        assert "a pass before the source '' grew" in str(error)
        return
    assert start + len(batches) == length
    assert all(batch["segment_ids"].any() for batch in batches)
