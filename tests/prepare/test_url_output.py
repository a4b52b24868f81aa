"""`prepare` to a real S3 server on loopback, and to fsspec's memory, where jobs can be made to take turns."""

import errno
import itertools
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import texts
from support.faults import prepare, write_corpus

import batchwright as bw
from batchwright._engine.prepare import output as url_output
from batchwright._engine.store.directory import RemoteDirectory


class Killed(BaseException):
    pass


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := f"prepared-{secrets.token_hex(4)}")
    return f"s3://{bucket}/web"


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(url_output, "_PAUSES", (0, 0))
    root = f"memory://{secrets.token_hex(4)}"
    yield root
    fsspec.filesystem("memory").rm(root, recursive=True)


def before_each_request(monkeypatch, action):
    def watched(method):
        return lambda *arguments, **options: action(method.__name__) or method(*arguments, **options)

    for name in ("_change", "write_first", "link", "remove", "sizes", "read"):
        monkeypatch.setattr(RemoteDirectory, name, watched(getattr(RemoteDirectory, name)))


def texts_at(url):
    """None where there is no store."""
    try:
        store = bw.open(url)
    except bw.StoreError as error:
        assert "damaged" not in str(error)
        return None
    store.verify()
    return texts(store)


@pytest.mark.slow
def test_workers_write_a_local_runs_store_which_resumes_is_reused_and_updates(s3, s3_options, url, tmp_path, capsys):
    source = tmp_path / "in"
    source.mkdir()
    expected = write_corpus(source / "a.jsonl", 12)
    (source / "b.jsonl").write_text('{"text": "' + "long " * 50 + '"}\n{broken\n')
    options = {"storage_options": s3_options, "quiet": False}
    with pytest.raises(bw.InputError, match=r"b\.jsonl, line 2"):
        prepare(source, url, workers=2, **options)
    assert texts_at(url) is None
    expected += write_corpus(source / "b.jsonl", 7)
    store = prepare(source, url, **options)
    assert "parts from an earlier run" in capsys.readouterr().err
    local = prepare(source, tmp_path / "local")
    assert (store.fingerprint, store.stats, texts(store)) == (local.fingerprint, local.stats, expected)
    written = s3.find(url)
    assert len(written) == sum(path.is_file() for path in local.path.rglob("[!.]*"))
    assert not any(b"dummy" in s3.cat_file(path) for path in written)
    prepare(source, url, **options)
    assert "reused" in capsys.readouterr().err and s3.find(url) == written
    expected += write_corpus(source / "c.jsonl", 7)
    prepare(source, url, update=True, **options)
    assert "keeping" in capsys.readouterr().err
    assert texts_at(url) == expected and not set(written[:-1]) & set(s3.find(url))


@pytest.mark.slow
def test_what_is_not_a_store_is_left_alone_and_errors_hold_no_secret(s3, s3_options, url):
    s3.pipe_file(f"{url}/thesis.tex", b"mine")
    with pytest.raises(bw.StoreError, match="something else"):
        prepare([{"text": "a"}], url, overwrite=True, storage_options=s3_options)
    with pytest.raises(bw.StoreError, match="no-such-bucket/web cannot be") as caught:
        prepare([{"text": "a"}], "s3://dummy-key:dummy-secret@no-such-bucket/web", storage_options=s3_options)
    assert "dummy-secret" not in str(caught.value)
    assert len(s3.find(url)) == 1


@pytest.mark.filterwarnings("ignore:.*may be publishing")
@pytest.mark.slow
def test_a_job_that_dies_at_any_request_leaves_a_whole_store_and_resumes(memory, monkeypatch):
    left, outcomes = [None], []

    def count_down(request):
        if left[0] is not None and request not in ("sizes", "read"):
            left[0] -= 1
            if left[0] < 0:
                raise Killed

    before_each_request(monkeypatch, count_down)
    for writes in itertools.count():
        url = f"{memory}/{writes}"
        prepare([{"text": "old"}], url)
        left[0] = writes
        try:
            prepare([{"text": "new"}], url, overwrite=True)
            break
        except Killed:
            left[0] = None
        outcomes.append(texts_at(url))
        assert texts(prepare([{"text": "new"}], url, overwrite=True)) == texts_at(url) == ["new"]
    assert outcomes == sorted(outcomes, reverse=True) and (outcomes[0], outcomes[-1]) == (["old"], ["new"])


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("words", [("same", "same"), ("one", "other")])
@pytest.mark.slow
def test_two_jobs_never_publish_a_mixed_or_broken_store(words, memory, monkeypatch):
    """The jobs take turns at random between requests, and the store is checked at every turn."""
    turn, waiting, state = threading.Condition(), {}, threading.local()

    def wait_for_turn(request):
        if (number := getattr(state, "number", None)) is not None:
            with turn:
                waiting[number] = True
                turn.notify_all()
                turn.wait_for(lambda: not waiting[number])

    def job(number, url, overwrite):
        state.number = number
        try:
            wait_for_turn(None)
            return prepare([{"text": words[number]}] * 2, url, overwrite=overwrite, part_bytes=1).fingerprint
        except bw.StoreError:
            return None
        finally:
            with turn:
                del waiting[number]
                turn.notify_all()

    before_each_request(monkeypatch, wait_for_turn)
    for seed in range(12):
        url, generator, overwrite = f"{memory}/{seed}", random.Random(seed), bool(seed % 2)
        if seed % 4 == 3:
            prepare([{"text": "old"}], url)
        waiting.update({0: False, 1: False})
        is_whole, number = True, 0
        with ThreadPoolExecutor(2) as threads, turn:
            jobs = [threads.submit(job, number, url, overwrite) for number in (0, 1)]
            while turn.wait_for(lambda: all(waiting.values())) and waiting:
                try:
                    url_output.open_output(url, {}).stored()
                except bw.StoreError:
                    is_whole = False
                if number not in waiting or generator.random() < (0.5, 0.1, 0.03)[seed % 3]:
                    number = generator.choice(sorted(waiting))
                waiting[number] = False
                turn.notify_all()
        assert is_whole and texts_at(url) in [[word] * 2 for word in words], seed
        succeeded = [ended.result() is not None for ended in jobs]
        assert all(succeeded) if words[0] == words[1] else any(succeeded), seed


@pytest.mark.parametrize("word", ["same", "other"])
@pytest.mark.filterwarnings("ignore:.*may be publishing")
@pytest.mark.slow
def test_a_job_that_stalls_just_before_it_publishes_replaces_no_other(word, url, s3_options, monkeypatch):
    write, stalled = RemoteDirectory.write_first, []

    def write_late(directory, name, content):
        if not stalled:
            stalled.append(True)
            assert texts(prepare([{"text": word}], url, overwrite=True, storage_options=s3_options)) == [word]
        return write(directory, name, content)

    monkeypatch.setattr(url_output, "_PAUSES", (0,))
    monkeypatch.setattr(RemoteDirectory, "write_first", write_late)
    with nullcontext() if word == "same" else pytest.raises(bw.StoreError, match=r"store already.*overwrite"):
        assert texts(prepare([{"text": "same"}], url, storage_options=s3_options)) == ["same"]
    assert texts_at(url) == [word]
    assert texts(prepare([{"text": "same"}], url, overwrite=True, storage_options=s3_options)) == ["same"]


@pytest.mark.slow
def test_nor_does_a_copy(url, s3_options, monkeypatch):
    write, first = RemoteDirectory.write_first, bw.from_tokens([[1]])

    def write_late(directory, name, content):
        monkeypatch.setattr(RemoteDirectory, "write_first", write)
        bw.copy(first, url, overwrite=True, storage_options=s3_options)
        return write(directory, name, content)

    monkeypatch.setattr(RemoteDirectory, "write_first", write_late)
    with pytest.raises(bw.StoreError, match="Another job has just put a store"):
        bw.copy(bw.from_tokens([[2]]), url, storage_options=s3_options)
    assert bw.open(url, storage_options=s3_options).fingerprint == first.fingerprint


def test_a_service_without_conditional_writes_still_gets_its_store(memory, monkeypatch):
    pipe_file = MemoryFileSystem.pipe_file

    def plain_only(system, path, content, mode="overwrite"):
        if mode != "overwrite":
            raise OSError(errno.ENOSYS, "A header you provided implies functionality that is not implemented")
        pipe_file(system, path, content)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", plain_only)
    assert texts(prepare([{"text": "a"}], memory)) == ["a"]


@pytest.mark.slow
def test_a_delete_that_s3_denies_is_an_error(url, s3_options, monkeypatch):
    from moto.s3.responses import S3Response

    denied = "<Error><Key>a</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    with monkeypatch.context() as patch, pytest.raises(bw.StoreError, match=r"cannot be tidied .*Access Denied"):
        patch.setattr(S3Response, "_key_response_delete", lambda *_: (403, {}, denied))
        patch.setattr(S3Response, "_bucket_response_delete_keys", lambda *_: f"<DeleteResult>{denied}</DeleteResult>")
        prepare([{"text": "a"}], url, storage_options=s3_options)
    assert texts(prepare([{"text": "a"}], url, storage_options=s3_options)) == ["a"]


def test_an_update_waits_for_copies_that_the_service_has_only_begun(memory, tmp_path, monkeypatch):
    """As adlfs does. Each pause lets the copies finish."""
    copy, begun = MemoryFileSystem.cp_file, []

    def begin(system, source, path):
        system.pipe_file(path, b"")
        begun.append(partial(copy, system, source, path))

    expected = write_corpus(tmp_path / "a.jsonl", 12)
    prepare(tmp_path / "a.jsonl", memory)
    expected += write_corpus(tmp_path / "b.jsonl", 12)
    monkeypatch.setattr(MemoryFileSystem, "cp_file", begin)
    monkeypatch.setattr(time, "sleep", lambda seconds: [finish() for finish in begun])
    assert texts(prepare(tmp_path / "*.jsonl", memory, update=True)) == expected and begun


def test_a_url_that_would_be_deleted_from_as_a_pattern_is_refused():
    with pytest.raises(bw.ArgumentError, match=r"web\[1\]; give a URL without"):
        bw.prepare([{"text": "a"}], "memory://patterns/web[1]", tokenizer="bytes")
