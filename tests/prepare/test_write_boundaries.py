"""A fault at every call that opens, writes, syncs, renames or removes a file."""

import errno
import json
import os
import shutil

import pyarrow as pa
import pytest
from support import documents, texts
from support.faults import fail_at_each_write, finished_shards, litter, prepare, shards, write_corpus

import batchwright as bw

pytestmark = pytest.mark.slow


def open_or_none(path):
    try:
        store = bw.open(path)
    except bw.BatchwrightError as error:
        assert "damaged" not in str(error)
        return None
    store.verify()
    return store


def assert_is_replaced_without_a_trace(out):
    store = prepare([{"text": "new"}], out, overwrite=True)
    assert texts(store) == ["new"]
    assert not litter(store)


# Ctrl-C unwinds the same code as a full disk does.
@pytest.mark.parametrize(("fault", "step"), [("kill", 1), ("full-disk", 1), ("ctrl-c", 5)])
def test_prepare_leaves_a_whole_store_or_none_and_resumes(tmp_path, fault, step):
    source = tmp_path / "in.jsonl"
    expected = write_corpus(source, 12)
    unbroken = prepare(source, tmp_path / "unbroken")
    states = set()
    for out in fail_at_each_write(f"prepare({str(source)!r}, out)", tmp_path / "out", fault, step):
        left, finished = open_or_none(out), finished_shards(out)
        states.add("whole" if left else len(finished))
        assert left is None or left.fingerprint == unbroken.fingerprint
        if fault == "kill":
            assert_is_replaced_without_a_trace(shutil.copytree(out, f"{out}-other") if out.exists() else f"{out}-other")
        store = prepare(source, out)
        store.verify()
        assert (store.fingerprint, store.stats, texts(store)) == (unbroken.fingerprint, unbroken.stats, expected)
        assert finished <= shards(store)
        assert not litter(store)
    assert states == {0, 1, 2, "whole"}


def test_overwrite_keeps_the_old_store_until_the_new_one_is_whole(tmp_path):
    old, new = write_corpus(tmp_path / "old.jsonl", 3, "old"), write_corpus(tmp_path / "new.jsonl", 4, "new")
    prepare(tmp_path / "old.jsonl", tmp_path / "out")
    replaced = []
    call = f"prepare({str(tmp_path / 'new.jsonl')!r}, out, overwrite=True)"
    for out in fail_at_each_write(call, tmp_path / "out", "kill"):
        found = texts(open_or_none(out))
        assert found in (old, new)
        replaced.append(found == new)
        store = prepare(tmp_path / "new.jsonl", out, overwrite=True)
        assert texts(store) == new
        assert not litter(store)
    assert replaced == sorted(replaced) and not replaced[0] and replaced[-1]


@pytest.mark.parametrize("fault", ["kill", "full-disk"])
def test_copy_keeps_the_old_store_until_the_new_one_is_whole(tmp_path, fault):
    old, new = write_corpus(tmp_path / "old.jsonl", 3, "old"), write_corpus(tmp_path / "new.jsonl", 4, "new")
    prepare(tmp_path / "old.jsonl", tmp_path / "out")
    source = prepare(tmp_path / "new.jsonl", tmp_path / "source")
    replaced = set()
    call = f"bw.copy(bw.open({str(source.path)!r}), out, overwrite=True)"
    for out in fail_at_each_write(call, tmp_path / "out", fault):
        found = texts(open_or_none(out))
        assert found in (old, new)
        replaced.add(found == new)
        bw.copy(source, out, overwrite=True)
        assert texts(store := open_or_none(out)) == new
        assert not litter(store)
    assert replaced == {False, True}


def test_a_killed_export_leaves_the_old_pair_or_the_new_one(tmp_path):
    # Equally many tokens, so that a mixed pair would open.
    old, new = [[1, 2, 3], [4]], [[5], [6, 7, 8]]
    bw.export(bw.from_tokens(old), tmp_path / "out" / "pair")
    found = []
    call = f"bw.export(bw.from_tokens({new}), out + '/pair', overwrite=True)"
    for out in fail_at_each_write(call, tmp_path / "out", "kill"):
        found.append(documents(store) if (store := open_or_none(out / "pair")) else None)
        bw.export(bw.from_tokens(new), out / "pair", overwrite=True)
        assert sorted(path.name for path in out.iterdir()) == ["pair.bin", "pair.idx"]
    assert {str(state) for state in found} == {str(old), str(new)}


def test_a_killed_export_leaves_the_old_data_set_or_the_new_one(tmp_path):
    def rows(folder):
        [file] = json.loads((folder / "state.json").read_text())["_data_files"]
        return pa.ipc.open_stream(folder / file["filename"]).read_all()["input_ids"].to_pylist()

    old, new = [[1, 2, 3]], [[5, 6]]
    bw.export(bw.from_tokens(old), tmp_path / "out" / "rows", format="datasets")
    call = f"bw.export(bw.from_tokens({new}), out + '/rows', format='datasets', overwrite=True)"
    outs = fail_at_each_write(call, tmp_path / "out", "kill")
    assert {str(rows(out / "rows")) for out in outs} == {str(old), str(new)}
    for out in outs[::4]:
        bw.export(bw.from_tokens(new), out / "rows", format="datasets", overwrite=True)
        assert rows(out / "rows") == new and len(list(out.rglob("*"))) == 4


def test_a_pair_is_replaced_on_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no links here")

    bw.export(bw.from_tokens([[1, 2]]), tmp_path / "pair")
    monkeypatch.setattr(os, "link", refuse)
    bw.export(bw.from_tokens([[3]]), tmp_path / "pair", overwrite=True)
    assert documents(bw.open(tmp_path / "pair")) == [[3]] and len(list(tmp_path.iterdir())) == 2
