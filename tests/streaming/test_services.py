"""S3 on a real server, the hub and a signing service on mocks, and credentials that stay where they are."""

import json
import multiprocessing
import pickle
import secrets
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import documents
from support.streaming import KeepingHandler, files_of, plain, run_of, served
from support.web import web_server

import batchwright as bw
from batchwright._engine.store.store import documents_of

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "compatibility" / "release-0.1"


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := f"streams-{secrets.token_hex(4)}")
    return f"s3://{bucket}/my data/web"


@pytest.mark.filterwarnings("error::batchwright.BatchwrightWarning")
def test_s3_gives_the_local_batches_and_keeps_its_keys(local, url, s3_options, caplog):
    bw.copy(local, url, storage_options=s3_options)
    caplog.set_level("INFO", "werkzeug")
    store = bw.open(url, storage_options=s3_options, stream=True, cache_bytes=0)
    loader = bw.Loader(bw.pack(store, 256), 4, steps=4)
    pickled = pickle.dumps(loader)
    assert run_of(pickle.loads(pickled).data, steps=4) == run_of(bw.pack(local, 256), steps=4)
    assert any(".bin?" in line and "AWS4-HMAC-SHA256" in line for line in caplog.messages)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert plain(pool.apply_async(store.__getitem__, [7]).get(60)) == plain(local[7])
    shown = pickled + json.dumps(loader.state_dict()).encode() + repr(loader).encode()
    assert s3_options["endpoint_url"].encode() in pickled and b"dummy" not in shown
    bw.copy(bw.from_tokens([[1]]), url, storage_options=s3_options, overwrite=True)
    with pytest.raises(bw.BatchwrightError, match="replaced or damaged while in use"):
        store[0]
    with pytest.raises(bw.BatchwrightError, match="No store at"):
        bw.open(f"{url}-2", storage_options=s3_options, stream=True)


def test_a_loaders_workers_get_the_credentials(local, server):
    server.fault = lambda handler, body: handler.headers["X-Key"] != "hunter2" and (handler.answer(403) or True)
    store = bw.open(server.url, stream=True, storage_options={"headers": {"X-Key": "hunter2"}})
    assert run_of(bw.pack(store, 256), workers=2) == run_of(bw.pack(local, 256))


@pytest.mark.filterwarnings("error::batchwright.BatchwrightWarning")
def test_a_public_bucket_needs_no_keys(url, s3_options, s3, tmp_path):
    bw.copy(bw.from_tokens([[1, 2], [3]]), tmp_path / "store")
    s3.pipe(files_of(tmp_path / "store", url), ACL="public-read")
    anonymous = {"anon": True, "endpoint_url": s3_options["endpoint_url"]}
    assert documents(bw.open(url, storage_options=anonymous, stream=True)) == [[1, 2], [3]]


def test_a_released_store_on_s3_is_pinned_and_gains_checksums_in_place(url, s3_options, s3, recwarn):
    local, files = bw.open(RELEASED / "text"), files_of(RELEASED / "text", url)
    s3.pipe(files)
    store = bw.open(url, storage_options=s3_options, stream=True)
    assert "versions are pinned" in str(recwarn.pop(bw.BatchwrightWarning).message)
    [name] = (name for name in files if name.endswith(".bin"))
    s3.pipe_file(name, files[name][::-1])
    with pytest.raises(bw.BatchwrightError, match="has changed"):
        store[0]
    with pytest.raises(bw.BatchwrightError, match="has changed"):
        bw.copy(store, url, storage_options=s3_options)
    s3.pipe_file(name, files[name])
    bw.copy(store, url, storage_options=s3_options)
    assert documents(bw.open(url, storage_options=s3_options, stream=True)) == documents(local)
    assert not [caught for caught in recwarn if caught.category is bw.BatchwrightWarning]


def test_web_credentials_reach_the_server_and_nothing_else(local, server):
    def guard(handler, body):
        if handler.headers["X-Key"] != "hunter2" or not handler.path.endswith("?sig=t0ken"):
            handler.answer(403)
            return True
        return False

    server.fault = guard
    store = bw.open(f"{server.url}?sig=t0ken", stream=True, storage_options={"headers": {"X-Key": "hunter2"}})
    pickled = pickle.dumps(store)
    assert plain(pickle.loads(pickled)[5]) == plain(local[5])
    server.fault = lambda handler, body: setattr(handler, "close_connection", True) or True
    with pytest.raises(bw.BatchwrightError) as failed:
        store[5]
    server.fault = guard
    # As in another process, where the original is not to be found.
    name = store._documents._client.address._name.encode()
    with pytest.raises(bw.BatchwrightError, match=r"403.*holds no credentials") as refused:
        pickle.loads(pickled.replace(name, b"0" * len(name)))
    shown = pickled.decode("latin-1") + str(failed.value) + str(refused.value)
    assert "hunter2" not in shown and "t0ken" not in shown


@pytest.mark.parametrize("login", ["headers", "session", "url"])
def test_a_redirect_is_followed_once_and_again_when_its_target_expires(login, local, server):
    logins, valid = {"front": set(), "storage": set()}, "old%3D"

    def redirect(handler, body):
        logins["front"].add(handler.headers["Authorization"])
        handler.answer(302, headers={"Location": f"{server.url}{handler.path}?sig={valid}"})
        return True

    def guard(handler, body):
        logins["storage"].add(handler.headers["Authorization"])
        return not handler.path.endswith(valid) and (handler.answer(403) or True)

    server.fault, headers = guard, {"headers": {"Authorization": "Basic YTpi"}}
    with served(local.path, fault=redirect) as front:
        url = front.url.replace("//", "//a:b@") if login == "url" else front.url
        options = {"headers": headers, "session": {"client_kwargs": headers}, "url": {}}[login]
        data = bw.pack(bw.open(url, stream=True, cache_bytes=0, storage_options=options), 256)
        assert run_of(data) == run_of(bw.pack(local, 256))
        asked = [path for _, path, _ in front.requests]
        assert len(asked) == len(set(asked)) < len(server.requests) / 2
        valid = "new%2F"
        assert run_of(data, seed=1) == run_of(bw.pack(local, 256), seed=1)
    assert logins == {"front": {"Basic YTpi"}, "storage": {None}}


class SigningFiles(MemoryFileSystem):
    """As gcsfs and adlfs do, it signs links, if its credentials allow that."""

    protocol, cachable = "signing", False

    @classmethod
    def _strip_protocol(cls, path):
        return MemoryFileSystem._strip_protocol(path.removeprefix("signing://"))

    def sign(self, path, expiration=100):
        return self.storage_options["signer"](path.partition("/store")[2])


@pytest.fixture
def signing_url(local, tmp_path):
    fsspec.register_implementation("signing", SigningFiles, clobber=True)
    bw.copy(local, f"memory://{tmp_path}/store")
    return f"signing://{tmp_path}/store"


def test_links_are_signed_once_and_again_when_they_expire(local, server, signing_url):
    signed, valid = [], "old"

    def signer(name):
        signed.append(name)
        return f"{server.url}{name}?signature={valid}"

    server.fault = lambda handler, body: not handler.path.endswith(valid) and (handler.answer(403) or True)
    data = bw.pack(bw.open(signing_url, stream=True, cache_bytes=0, storage_options={"signer": signer}), 256)
    assert run_of(data) == run_of(bw.pack(local, 256))
    assert len(signed) == len(set(signed)) < len(server.requests) / 2
    valid = "new"
    assert run_of(data, seed=1) == run_of(bw.pack(local, 256), seed=1)


def test_credentials_that_cannot_sign_read_through_their_own_client(local, signing_url):
    def signer(name):
        raise AttributeError("you need a private key to sign credentials")

    with pytest.warns(bw.BatchwrightWarning, match="Signed links do not work"):
        store = bw.open(signing_url, stream=True, storage_options={"signer": signer})
    assert run_of(bw.pack(store, 256)) == run_of(bw.pack(local, 256))


def test_the_hub_is_asked_once_for_each_file_and_its_token_stays_there(local, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    commit, tokens = "c" * 40, {"hub": set(), "storage": set()}
    prefix = f"/datasets/me/corpus/resolve/{commit}/web"
    files = files_of(local.path, prefix) | {"/api/datasets/me/corpus": json.dumps({"id": "a", "sha": commit}).encode()}

    def redirect(handler, body):
        tokens["hub"].add(handler.headers["Authorization"])
        if not handler.path.endswith(".bin"):
            return False
        if "xet" in (handler.headers["Accept"] or ""):  # The hub then describes the file, and does not redirect.
            return False
        # By another name, as the hub's storage has.
        location = storage.url.replace("127.0.0.1", "localhost") + handler.path.removeprefix(prefix)
        handler.answer(302, headers={"Location": location, "X-Linked-Etag": '"1"', "X-Repo-Commit": commit})
        return True

    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with served(local.path) as storage, web_server(files, redirect, handler=KeepingHandler) as hub:
        hub.socket.listen(512)
        storage.fault = lambda handler, body: tokens["storage"].add(handler.headers["Authorization"])
        options = {"endpoint": hub.url, "token": "hf_secret"}
        store = bw.open("hf://datasets/me/corpus/web", stream=True, storage_options=options)
        assert run_of(bw.pack(store, 256)) == run_of(bw.pack(local, 256))
    assert sum(path.endswith(".bin") for _, path, _ in hub.requests) == 4 < len(storage.requests)
    assert tokens == {"hub": {"Bearer hf_secret"}, "storage": {None}}
    assert b"hf_secret" not in pickle.dumps(store)


def test_a_plan_that_gcs_hides_is_made_again(local, signing_url, monkeypatch):
    """Without the right to list, a missing file is forbidden, which gcsfs reports as a plain OSError."""
    cat_file, hidden = MemoryFileSystem.cat_file, []

    def hide(system, path, **options):
        if "/plans/" in path:
            hidden.append(path)
            raise OSError(f"Forbidden: {path}")
        return cat_file(system, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", hide)
    store = bw.open(signing_url.replace("signing", "memory", 1), stream=True)
    [_, at_url] = documents_of(store).plan_folders()
    assert (at_url / "a-plan").arrays(["rows"]) is None and hidden
