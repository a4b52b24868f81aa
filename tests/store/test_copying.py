"""Copies in folders and on a real S3-protocol server, and the cache that ranks share."""

import logging
import os
import pickle
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from msgspec.structs import replace
from support import documents, run_cli, run_python, texts
from support.faults import data_files, litter, prepare, write_corpus

import batchwright as bw
from batchwright._engine.rows import best_fit
from batchwright._engine.store.store import documents_of


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := f"stores-{secrets.token_hex(4)}")
    return f"s3://{bucket}/data/web"


@pytest.fixture
def requests(caplog):
    """The names in the requests for data files and manifests since the last call, from the server's own log."""
    caplog.set_level(logging.INFO, "werkzeug")

    def since(method):
        lines = [record.getMessage() for record in caplog.records if record.name == "werkzeug"]
        caplog.clear()
        paths = [line.partition(f"{method} /")[2].split()[0] for line in lines if f"{method} /" in line]
        return [path.partition("/web/")[2] for path in paths if "?" not in path and "/web/" in path]

    return since


@pytest.fixture
def store(tmp_path):
    write_corpus(tmp_path / "in.jsonl", 12)
    return prepare(tmp_path / "in.jsonl", tmp_path / "store")


def token_file(store):
    return next(name for name in data_files(store) if name.endswith("input_ids.bin"))


def flip(path):
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:])


def test_round_trip_with_the_manifest_last(store, url, s3_options, requests):
    bw.copy(store, url, storage_options=s3_options)
    *files, last = requests("PUT")
    assert (sorted(files), last) == (sorted(data_files(store)), "manifest.json")
    remote = bw.open(url + "/", storage_options=s3_options)
    remote.verify()
    assert (remote.fingerprint, remote.stats, texts(remote)) == (store.fingerprint, store.stats, texts(store))
    assert remote.origin(5) == store.origin(5)
    assert texts(pickle.loads(pickled := pickle.dumps(remote))) == texts(store)
    assert s3_options["secret"].encode() not in pickled


@pytest.mark.slow
def test_ranks_share_one_download(store, url, s3_options, requests):
    bw.copy(store, url, storage_options=s3_options)
    requests("GET")
    script = f"import batchwright as bw; print(bw.open({url!r}, storage_options={s3_options}).fingerprint)"
    with ThreadPoolExecutor() as threads:
        assert set(threads.map(lambda _: run_python("-c", script).stdout.strip(), range(2))) == {store.fingerprint}
    assert sorted(requests("GET")) == sorted([*data_files(store), *["manifest.json"] * 2])


def test_a_damaged_cache_fetches_that_file_again(store, url, s3_options, requests):
    bw.copy(store, url, storage_options=s3_options)
    cache = bw.open(url, storage_options=s3_options).path
    for harm in (flip, os.unlink, lambda path: os.truncate(path, 2)):
        requests("GET")
        os.utime(cache / "manifest.json", ns=(0, (cache / "manifest.json").stat().st_mtime_ns - 10**7))
        harm(cache / token_file(store))
        assert texts(bw.open(url, storage_options=s3_options)) == texts(store)
        assert requests("GET") == ["manifest.json", token_file(store)]


def test_a_damaged_object_never_enters_the_cache_and_overwrite_repairs_it(store, url, s3_options, s3):
    bw.copy(store, url, storage_options=s3_options)
    path = f"{url}/{token_file(store)}"
    content = s3.cat_file(path)
    for damaged in (None, content[:-2], content + b"ab", content[::-1]):
        s3.pipe_file(path, damaged) if damaged else s3.rm_file(path)
        for _ in range(2):
            with pytest.raises(bw.BatchwrightError, match=f"{url} is damaged: {token_file(store)}"):
                bw.open(url, storage_options=s3_options)
    bw.copy(store, url, storage_options=s3_options, overwrite=True)
    bw.open(url, storage_options=s3_options).verify()


def test_damage_is_not_uploaded_and_the_copy_resumes(store, url, s3_options, requests):
    last = [name for name in data_files(store) if name.endswith(".bin")][-1]
    flip(store.path / last)
    with pytest.raises(bw.BatchwrightError, match="does not match its checksum"):
        bw.copy(store, url, storage_options=s3_options)
    sent = requests("PUT")
    with pytest.raises(bw.BatchwrightError, match="unfinished"):
        bw.open(url, storage_options=s3_options)
    flip(store.path / last)
    bw.copy(store, url, storage_options=s3_options)
    assert sent and sorted(sent + requests("PUT")) == sorted([*data_files(store), "manifest.json"])
    bw.copy(store, url, storage_options=s3_options)
    assert requests("PUT") == []


def test_a_replaced_store_is_not_read_from_the_cache(store, url, s3_options, s3):
    bw.copy(store, url, storage_options=s3_options)
    old, other = bw.open(url, storage_options=s3_options), bw.from_tokens([[1, 2]])
    s3.pipe_file(f"{url}/README.md", b"mine")
    with pytest.raises(bw.BatchwrightError, match="another store"):
        bw.copy(other, url, storage_options=s3_options)
    bw.copy(other, url, storage_options=s3_options, overwrite=True)
    new = bw.open(url, storage_options=s3_options)
    assert (documents(new), texts(old)) == ([[1, 2]], texts(store))
    left = {path.partition("/web/")[2] for path in s3.find(url)}
    assert left == {"README.md", "manifest.json", *data_files(new)}


def test_mistaken_places(store, url, s3_options, s3):
    s3.pipe_file(f"{url}/thesis.tex", b"mine")
    with pytest.raises(bw.BatchwrightError, match=r"something else.*thesis"):
        bw.copy(store, url, storage_options=s3_options, overwrite=True)
    with pytest.raises(bw.BatchwrightError, match="No store at"):
        bw.open(url, storage_options=s3_options)
    with pytest.raises(bw.BatchwrightError, match="s3://misspelt/web cannot be written to"):
        bw.copy(store, "s3://misspelt/web", storage_options=s3_options)
    assert not s3.exists("misspelt")
    with pytest.raises(bw.BatchwrightError, match="download or mount"):
        bw.open(f"{url}.idx", storage_options=s3_options)
    with pytest.raises(bw.BatchwrightError, match=r"nonesuch://127\.0\.0\.1/web cannot be read") as caught:
        bw.open("nonesuch://me:hunter2@127.0.0.1/web?signature=hunter2")
    assert "hunter2" not in str(caught.value)


def test_errors_hold_no_credentials(store, monkeypatch):
    def refuse(self, *arguments, **options):
        raise PermissionError(f"{self.storage_options['token']} has expired")

    for method in ("info", "ls"):
        monkeypatch.setattr(fsspec.get_filesystem_class("memory"), method, refuse)
    places = {
        "nonesuch://me:hun/ter2@bucket/web": "nonesuch://bucket/web cannot be read",
        "memory://web": r"\*\*\* has expired",
    }
    secret = {"token": "t0ken"}
    for place, message in places.items():
        for use, arguments in ((bw.open, [place]), (bw.copy, [store, place])):
            with pytest.raises(bw.BatchwrightError, match=message) as caught:
                use(*arguments, storage_options=secret)
            assert not any(text in str(caught.getrepr(style="native")) for text in ("ter2", "t0ken"))


def test_an_unusable_cache_is_named(store, url, s3_options, monkeypatch):
    bw.copy(store, url, storage_options=s3_options)
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(store.path / "manifest.json"))
    with pytest.raises(bw.BatchwrightError, match="Set BATCHWRIGHT_CACHE"):
        bw.open(url, storage_options=s3_options)


@pytest.mark.slow
def test_the_command_line_copies_up_and_down(store, url, s3_options, tmp_path):
    flags = [f"--storage-options={name}={value}" for name, value in s3_options.items()]
    assert run_cli("copy", store.path, url, *flags).stdout == f"Copied 12 documents to {url}\n"
    run_cli("copy", url, tmp_path / "down", *flags)
    assert texts(bw.open(tmp_path / "down")) == texts(store)


@pytest.mark.parametrize("form", ["{}", "file://{}", "memory://{}"])
def test_other_file_systems(store, tmp_path, form):
    expected, destination = texts(store), form.format(tmp_path / "a [b]" / "copy")
    bw.copy(bw.from_tokens([[1]]), destination)
    bw.copy(store, destination, overwrite=True)
    shutil.rmtree(store.path)
    copied = bw.open(destination)
    copied.verify()
    assert texts(copied) == expected
    assert not litter(copied)


def test_a_streamed_stores_plans_go_to_the_build_that_its_copy_has(store, tmp_path, monkeypatch):
    monkeypatch.setattr(best_fit, "SAVE_ABOVE_DOCUMENTS", 0)
    bw.copy(store, url := f"memory://{tmp_path.name}")
    manifest, build = documents_of(store).manifest, store.path / f"build-{'0' * 16}"
    (store.path / manifest.folder).rename(build)
    (store.path / "manifest.json").write_bytes(replace(manifest, folder=build.name).encode())
    bw.pack(streamed := bw.open(url, stream=True), 64)
    bw.copy(streamed, store.path)
    assert list(store.path.glob("build-*")) == [build] and len(list(build.glob("plans/[!.]*"))) == 1


def test_a_copy_onto_itself_loses_nothing(store):
    bw.copy(store, store.path, overwrite=True)
    bw.open(store.path).verify()


def test_a_folder_gets_no_damaged_copy_and_keeps_foreign_files(store, tmp_path):
    for destination, message in [(tmp_path, "something else"), (tmp_path / "in.jsonl", "is a file")]:
        with pytest.raises(bw.BatchwrightError, match=message):
            bw.copy(store, destination, overwrite=True)
    flip(store.path / token_file(store))
    with pytest.raises(bw.BatchwrightError, match="does not match its checksum"):
        bw.copy(store, tmp_path / "copy")
    assert not (tmp_path / "copy" / "manifest.json").exists()


def test_a_store_in_memory_is_saved_with_all_its_columns(tmp_path):
    store = bw.from_tokens([[1, 70_000], []], loss_masks=[[0, 1], []], columns={"w": [[0.5, 2], []]}, pad_id=7)
    for _ in range(2):
        bw.copy(store, tmp_path / "saved")
    saved = bw.open(tmp_path / "saved")
    saved.verify()
    assert (saved.fingerprint, saved.pad_id, saved.stats) == (store.fingerprint, 7, store.stats)
    assert documents(saved, "w") == [[0.5, 2], []]
