"""Damaged and hostile stores."""

import json
import os
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import documents, run_cli
from support.faults import data_files, prepare, write_corpus
from support.json_trees import mutated

import batchwright as bw
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.store import shards


def make_store(path):
    write_corpus(path / "in.jsonl", 12)
    with (path / "in.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.warns(bw.BatchwrightWarning):
        return prepare(path / "in.jsonl", path / "store", on_error="skip")


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path)


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    store = make_store(tmp_path_factory.mktemp("fuzzed"))
    return store.path, (store.path / "manifest.json").read_bytes()


def write_manifest(path, tree):
    """With a checksum that fits, as someone who edits it on purpose would."""
    tree = {key: value for key, value in tree.items() if key != "checksum"}
    (path / "manifest.json").write_text(json.dumps(tree | {"checksum": hash_json(tree)}))


def use(store):
    documents(store)
    list(store.skipped())
    store.origin(-1)
    for data in (bw.pack(store, 16, overflow="split"), bw.pack(store, 16, method="concat"), bw.pad(store)):
        list(bw.Loader(data, 8))


@pytest.mark.parametrize("change", ["shorter", "longer", "missing", "folder"])
def test_a_file_of_the_wrong_size_fails_at_open(store, change):
    for name in data_files(store):
        path = store.path / name
        content = path.read_bytes()
        path.unlink()
        if change == "folder":
            path.mkdir()
        elif change != "missing":
            path.write_bytes(content[:-1] if change == "shorter" else content + b"\0")
        with pytest.raises(bw.BatchwrightError, match=f"damaged: {name}"):
            bw.open(store.path)
        shutil.rmtree(path, ignore_errors=True)
        path.write_bytes(content)


@pytest.mark.slow
def test_any_flipped_byte_fails_at_verify_and_never_as_another_error(store):
    for name in data_files(store):
        path = store.path / name
        content = path.read_bytes()
        for place in range(0, len(content), 3 if name.endswith("offsets") else 47):
            path.write_bytes(content[:place] + bytes([content[place] ^ 0xC1]) + content[place + 1 :])
            with pytest.raises(bw.BatchwrightError, match=f"{name} does not match"):
                bw.open(store.path).verify()
            with suppress(bw.BatchwrightError):
                bw.pack(bw.open(store.path), 16)
                use(bw.open(store.path))
        path.write_bytes(content)
    bw.open(store.path).verify()


def test_a_file_that_shrinks_after_open_is_an_error_and_no_crash(store):
    next(store.path.glob("*/*.input_ids.bin")).write_bytes(b"")
    with pytest.raises(bw.BatchwrightError, match="changed its size"):
        documents(store)


@pytest.mark.slow
def test_the_command_line_reports_damage_in_one_line(store):
    path = next(store.path.glob("*/*.input_ids.bin"))
    path.write_bytes(path.read_bytes()[::-1])
    result = run_cli("verify", store.path, check=False)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1 and path.name in result.stderr


@pytest.mark.parametrize("name", ["..", "../outside", "/etc", "a/../../outside", ".", "", "a\0", "a\n", "..\\outside"])
@pytest.mark.parametrize("field", ["folder", "shard", "suffix", "file", "column"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(fuzzed, field, name):
    path, tree = fuzzed[0], json.loads(fuzzed[1])
    entry = {"size": 0, "checksum": ""}
    if field == "folder":
        tree["folder"] = name
    elif field == "shard":
        tree["shards"][0]["name"] = name
    elif field == "column":
        tree["contents"]["tracks"][0]["columns"][name] = "bool"
    else:
        (tree if field == "file" else tree["shards"][0])["files"][name] = entry
    write_manifest(path, tree)
    with pytest.raises(bw.BatchwrightError, match=r"manifest\.json cannot be read"):
        bw.open(path)


@pytest.mark.parametrize("pattern", ["build-*", "build-*/*.input_ids.bin"])
def test_a_link_cannot_lead_outside_either(store, tmp_path, pattern):
    expected, link = documents(store), next(store.path.glob(pattern))
    link.rename(tmp_path / "store-outside")
    link.symlink_to(tmp_path / "store-outside")
    with pytest.raises(bw.BatchwrightError, match="link that leads outside"):
        bw.open(store.path)
    (tmp_path / "store-outside").rename(store.path / "inside")
    link.unlink()
    link.symlink_to(store.path / "inside")
    (tmp_path / "alias").symlink_to(store.path)
    assert documents(bw.open(tmp_path / "alias")) == expected


@pytest.mark.parametrize("pattern", ["manifest.json", "build-*/*.records"])
def test_a_pipe_does_not_hang_open(store, pattern):
    path = next(store.path.glob(pattern))
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(bw.BatchwrightError, match="not a file"):
        bw.open(store.path)


def test_a_later_format_asks_for_an_upgrade(store):
    write_manifest(store.path, json.loads((store.path / "manifest.json").read_bytes()) | {"version": 99})
    with pytest.raises(bw.BatchwrightError, match=r"version 99.*Upgrade"):
        bw.open(store.path)


def test_what_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file", "/"):
        with pytest.raises(bw.BatchwrightError, match="No store at"):
            bw.open(path)
    for path in (None, 3, ""):
        with pytest.raises(bw.BatchwrightError, match="give the folder"):
            bw.open(path)


def test_opening_while_another_job_replaces_the_store(tmp_path, monkeypatch):
    prepare([{"text": "old"}], tmp_path)
    read_manifest = shards.read_manifest

    def read_just_before_the_other_job_ends(path):
        manifest = read_manifest(path)
        monkeypatch.setattr(shards, "read_manifest", read_manifest)
        prepare([{"text": "new"}, {"text": "er"}], tmp_path, overwrite=True)
        return manifest

    monkeypatch.setattr(shards, "read_manifest", read_just_before_the_other_job_ends)
    assert len(bw.open(tmp_path)) == 2


@settings(max_examples=120)
@given(data=st.data())
@pytest.mark.slow
def test_fuzzed_manifest_bytes_are_refused_or_mean_the_same(fuzzed, data):
    path, content = fuzzed
    start = data.draw(st.integers(0, len(content)))
    stop = data.draw(st.integers(start, min(start + 4, len(content))) | st.just(len(content)))
    changed = content[:start] + data.draw(st.binary(max_size=4) | st.just(b"[" * 100_000)) + content[stop:]
    (path / "manifest.json").write_bytes(changed)
    with suppress(bw.BatchwrightError):
        bw.open(path)
        assert json.loads(changed) == json.loads(content)


@settings(max_examples=200)
@given(data=st.data())
@pytest.mark.slow
def test_fuzzed_manifest_fields_give_a_usable_store_or_our_error(fuzzed, data):
    path, content = fuzzed
    write_manifest(path, data.draw(mutated(json.loads(content))))
    with suppress(bw.BatchwrightError):
        store = bw.open(path)
        assert len(store) == store.stats["documents"] == 12
        use(store)
        store.verify()
