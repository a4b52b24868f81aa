"""Servers that fail, lie or change. The batches are right, or there is one error and a state that resumes."""

import asyncio
import itertools
import pickle
import threading
from collections import Counter
from pathlib import Path

import pytest
from support import documents
from support.streaming import files_of, names_in, plain, run_of, served

import batchwright as bw
from batchwright._engine.io import http
from batchwright._engine.store.store import documents_of

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "compatibility" / "release-0.1"


def drop(handler, body):
    handler.close_connection = True


def cut_short(handler, body):
    handler.answer(handler.status, body[:-1], handler.extra, length=len(body))
    handler.close_connection = True


def stall(handler, body):
    handler.rfile.read(1)  # Until the client gives up.
    handler.close_connection = True


def answering(status):
    return lambda handler, body: handler.answer(status)


FAULTS = {
    "503": answering(503),
    "dropped": drop,
    "cut short": cut_short,
    "short, with a length to match": lambda handler, body: handler.answer(handler.status, body[:-1], handler.extra),
    "stalled": stall,
}


def harming(harm, is_chosen):
    def fault(handler, body):
        if handler.headers["Range"] and is_chosen(handler):
            harm(handler, body)
            return True
        return False

    return fault


def first_tries(count):
    tries, lock = Counter(), threading.Lock()

    def is_chosen(handler):
        with lock:
            tries[key := (handler.path, handler.headers["Range"])] += 1
            return tries[key] <= count

    return is_chosen


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch, request):
    if "stalled" in request.node.name:
        monkeypatch.setenv("BATCHWRIGHT_TIMEOUT", "0.4")


@pytest.mark.parametrize("harm", FAULTS.values(), ids=FAULTS)
def test_a_passing_fault_is_retried_and_counted(local, server, harm):
    server.fault = harming(harm, first_tries(1 if harm is stall else 2))
    loader = bw.Loader(bw.pack(bw.open(server.url, stream=True), 256), 4, steps=2)
    assert [plain(batch) for batch in loader] == [batch for batch, _ in run_of(bw.pack(local, 256), steps=2)]
    assert loader.traffic()["retries"] > 0


@pytest.mark.parametrize("harm", [FAULTS["503"], cut_short], ids=["503", "cut short"])
def test_a_lasting_fault_is_one_error_and_the_state_resumes(local, server, harm):
    data = bw.pack(bw.open(server.url, stream=True, cache_bytes=0), 256)
    loader, delivered = bw.Loader(data, 1, steps=40), []
    with pytest.raises(bw.BatchwrightError, match=rf"{server.url} cannot be read at build-\S+input_ids.bin \("):
        for batch in loader:
            delivered.append((plain(batch), loader.state_dict()))
            server.fault = harming(harm, lambda handler: handler.path.endswith(".bin"))
    assert 0 < len(delivered) == loader.step < 40
    server.fault = lambda handler, body: False
    resumed = bw.Loader(data, 1, steps=40)
    resumed.load_state_dict(loader.state_dict())
    delivered += [(plain(batch), resumed.state_dict()) for batch in resumed]
    assert delivered == run_of(bw.pack(local, 256), 1, steps=40)


def test_a_run_outlasts_minutes_of_outage_and_obeys_retry_after(local, server, monkeypatch):
    waited, sleep = [], asyncio.sleep

    def refuse(handler, body):
        handler.answer(429, headers={"Retry-After": 20}) if not waited else handler.answer(522)

    monkeypatch.delenv("BATCHWRIGHT_RETRIES")
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0.25)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (seconds and waited.append(seconds)) or sleep(0))
    store = bw.open(server.url, stream=True)
    server.fault = harming(refuse, lambda handler: handler.path.endswith(".bin") and sum(waited) < 360)
    assert plain(store[0]) == plain(local[0])
    assert 20 <= waited[0] < 21 and max(waited[1:]) <= 15 and sum(waited) >= 360


def test_a_refusal_is_not_retried(server):
    store = bw.open(server.url, stream=True)
    for status, tries in [(500, 4), (522, 4), (501, 1), (403, 1)]:
        server.fault = harming(answering(status), lambda handler: handler.path.endswith(".bin"))
        server.requests.clear()
        with pytest.raises(bw.BatchwrightError, match=str(status)):
            store[0]
        assert sum(path.endswith(".bin") for _, path, _ in server.requests) == tries


@pytest.mark.parametrize("ending", ["input_ids.bin", "offsets", "records", "sums", "hashes"])
def test_a_flipped_byte_raises_and_does_not_stay_in_the_cache(local, server, ending):
    name = names_in(server, ending)[1]
    sound = server.files[name]
    server.files[name] = flipped(sound, len(sound) // 2 if ending == "sums" else len(sound) - 1)
    store = bw.open(server.url, stream=True)

    def everything(store):
        return documents(store), list(documents_of(store).origins(range(len(store)))), store[1:].fingerprint

    with pytest.raises(bw.BatchwrightError, match=r"is damaged: \S+ does not match its checksum"):
        everything(store)
    with pytest.raises(bw.BatchwrightError, match=f"{ending} does not match its checksum"):
        store.verify()
    server.files[name] = sound
    assert everything(store) == everything(local)


def test_a_byte_flipped_on_the_way_is_fetched_again(local, server):
    def flip(handler, body):
        handler.answer(handler.status, flipped(body, 0), handler.extra)

    tries = itertools.count()
    server.fault = harming(flip, lambda handler: handler.path.endswith(".bin") and next(tries) == 0)
    assert plain(bw.open(server.url, stream=True)[0]) == plain(local[0])


@pytest.mark.parametrize("how", ["the whole file", "another range"])
def test_a_server_that_ignores_ranges_is_noticed(server, how):
    store = bw.open(server.url, stream=True)
    if how == "the whole file":
        server.serves_ranges = False
    else:
        shifted = {"Content-Range": "bytes 1-9/99"}
        server.fault = harming(lambda handler, body: handler.answer(206, body, shifted), lambda handler: True)
    with pytest.raises(bw.BatchwrightError, match=r"ignores Range headers.*leave out stream=True"):
        store[100]


def test_a_store_that_is_replaced_in_mid_run_is_an_error(local, server, tmp_path):
    bw.copy(bw.from_tokens([[1, 2, 3]]), tmp_path / "other")
    store = bw.open(server.url, stream=True, cache_bytes=0)
    pickled, delivered = pickle.dumps(store), []
    with pytest.raises(bw.BatchwrightError, match=r"replaced or damaged while in use.*Open it again"):
        for batch in bw.Loader(bw.pack(store, 256), 1, steps=40):
            delivered.append(plain(batch))
            server.files = files_of(tmp_path / "other")
    assert delivered == [batch for batch, _ in run_of(bw.pack(local, 256), 1, steps=len(delivered))]
    with pytest.raises(bw.BatchwrightError, match="holds other documents"):
        pickle.loads(pickled)


@pytest.mark.parametrize("change", [lambda content: content + b"ab", lambda content: content[:-2], lambda _: b"ab"])
def test_a_file_of_another_size_is_an_error(server, change):
    store = bw.open(server.url, stream=True)
    server.files |= {name: change(server.files[name]) for name in names_in(server, ".bin")}
    with pytest.raises(bw.BatchwrightError, match="replaced or damaged"):
        documents(store)


def test_a_released_store_is_pinned_with_one_warning():
    local = bw.open(RELEASED / "chat")
    with served(local.path) as server:
        with pytest.warns(bw.BatchwrightWarning, match=r"no block checksums.*pinned.*copy") as caught:
            store = bw.open(server.url, stream=True, cache_bytes=0)
            untouched = pickle.loads(pickle.dumps(store))
            assert run_of(bw.pad(store[::-1])) == run_of(bw.pad(local[::-1]))
        assert len(caught) == 1
        server.etag = '"2"'
        for pinned in (store, untouched):
            with pytest.raises(bw.BatchwrightError, match=r"replaced or damaged while in use: \S+ has changed"):
                pinned[0]
        server.etag = None
        with pytest.warns(bw.BatchwrightWarning, match="tells no versions"):
            bw.open(server.url, stream=True)
