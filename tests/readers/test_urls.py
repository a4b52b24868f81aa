import base64
import gzip
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import texts
from support.s3 import s3_server

import batchwright as bw
from batchwright._engine.core.errors import public_name

WORDS = [f"word {n}" for n in range(60)]
LINES = "".join(f'{{"text": "{word}"}}\n' for word in WORDS).encode()


def fill(system, root):
    system.pipe({f"{root}/a.json": LINES, f"{root}/b/c.jsonl.gz": gzip.compress(LINES), f"{root}/.d/e.txt": b"no"})
    system.pipe({f"{root}/old/manifest.json": b"{}", f"{root}/old/build-{'0' * 16}/tokenizer.json": b"{}"})
    with system.open(f"{root}/f.parquet", "wb") as file:
        pq.write_table(pa.table({"text": WORDS}), file, row_group_size=20)


def saved(store):
    return b"".join(path.read_bytes() for path in store.path.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def s3():
    with s3_server() as options:
        system = fsspec.filesystem("s3", **options)
        system.mkdir("inputs")
        yield system, options


def test_memory(prepare):
    system = fsspec.filesystem("memory")
    fill(system, "/inputs")
    try:
        assert texts(prepare("memory://inputs", workers=2, part_bytes=500)) == WORDS * 3
        assert texts(prepare("memory://inputs/b*/*.gz")) == WORDS
        for missing in ("memory://inputs/none.txt", "memory://inputs/*.csv"):
            with pytest.raises(bw.BatchwrightError, match="No file matches"):
                prepare(missing)
    finally:
        system.rm("/inputs", recursive=True)


def test_files_in_an_archive(tmp_path, prepare):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", LINES)
        archive.writestr("b/c.jsonl", LINES)
    assert texts(prepare(f"zip://**/*.jsonl::{tmp_path}/a.zip", part_bytes=500)) == WORDS * 2
    assert texts(prepare(f"zip://::file://{tmp_path}/a.zip")) == WORDS * 2


@pytest.mark.slow
def test_s3_with_workers(s3, prepare):
    system, options = s3
    fill(system, "inputs/all")
    store = prepare("s3://inputs/all/", storage_options=options, workers=2, part_bytes=500)
    assert texts(store) == WORDS * 3
    assert b"s3://inputs/all/b/c.jsonl.gz" in saved(store)
    assert b"dummy-" not in saved(store)


@pytest.mark.slow
def test_an_archive_in_a_bucket_gets_the_buckets_options(s3, prepare, monkeypatch):
    system, options = s3
    with system.open("inputs/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.jsonl", LINES)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert texts(prepare("s3://inputs/a.zip", storage_options=options)) == WORDS


@pytest.mark.slow
def test_s3_changes_and_errors(s3, tmp_path, prepare):
    system, options = s3
    system.pipe("inputs/one/a.jsonl", LINES)
    for _ in range(2):
        prepare("s3://inputs/one/*.jsonl", tmp_path / "out", storage_options=options)
    system.pipe("inputs/one/a.jsonl", LINES.replace(b'"word 50"', b"{word 50}"))
    with pytest.raises(bw.BatchwrightError, match="the inputs have changed"):
        prepare("s3://inputs/one/*.jsonl", tmp_path / "out", storage_options=options)
    with pytest.raises(bw.BatchwrightError, match=r"s3://inputs/one/a\.jsonl, line 51: "):
        prepare("s3://inputs/one/a.jsonl", storage_options=options, part_bytes=500)
    with pytest.raises(bw.BatchwrightError, match="s3://no-bucket"):
        prepare("s3://no-bucket/a.jsonl", storage_options=options)


class Handler(BaseHTTPRequestHandler):
    """Wants a password and a signature, and serves no ranges."""

    def do_GET(self):
        login = "Basic " + base64.b64encode(b"ann:hunter22").decode()
        allowed = self.headers["Authorization"] == login and "sig=s3cret" in self.path
        self.send_response(200 if allowed else 403)
        self.send_header("Content-Length", str(len(LINES) + ("short" in self.path)))
        if "unstamped" not in self.path:
            self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(LINES * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://ann:hunter22@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_credentials_in_a_url_are_used_but_never_saved(web, tmp_path, prepare):
    for signature in ("s3cret-1", "s3cret-2"):
        store = prepare(f"{web}/a.jsonl?token=t0ken&sig={signature}", tmp_path / "out", part_bytes=500)
        assert texts(store) == WORDS
    assert not any(secret in saved(store) for secret in (b"hunter22", b"s3cret", b"t0ken"))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["a.jsonl?sig=wr0ng", "short.jsonl?sig=s3cret", "a.odd?sig=s3cret"])
def test_nor_printed(web, prepare, path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(bw.BatchwrightError, match=path.partition("?")[0]) as caught:
        prepare(f"{web}/{path}")
    assert not any(secret in str(caught.getrepr(style="native")) for secret in ("hunter22", "s3cret", "wr0ng"))


@pytest.mark.slow
def test_a_file_without_a_stamp_is_read_again_and_compared(web, tmp_path, prepare, monkeypatch):
    url = f"{web}/unstamped.jsonl?sig=s3cret"
    assert prepare(url, tmp_path / "out").fingerprint == prepare(url, tmp_path / "out").fingerprint
    monkeypatch.setitem(globals(), "LINES", b"".join(reversed(LINES.splitlines(keepends=True))))
    with pytest.raises(bw.BatchwrightError, match=r"gave other documents.*URL without an ETag"):
        prepare(url, tmp_path / "out")


def test_an_unknown_protocol(prepare):
    with pytest.raises(bw.BatchwrightError, match=r"nowhere://b/a\.txt cannot be read .*not known"):
        prepare("nowhere://key:s3cret@b/a.txt")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://key:se/cr+et@bucket/a.txt", "s3://bucket/a.txt"),
        ("sftp://ann:p@ss@host:22/a@b.txt", "sftp://host:22/a@b.txt"),
        ("https://token@host/a.txt?X-Amz-Signature=1&Expires=2", "https://host/a.txt"),
        ("zip://*.txt::ftp://ann:secret@host/a.zip", "zip://*.txt::ftp://host/a.zip"),
        ("http://host:80/a@b.txt", None),
        ("hf://datasets/ann/set@main/part-?.txt", None),
        ("s3://bucket/part-?/day=1/a.txt", None),
        ("abfs://container@account.example/a.txt", None),
    ],
)
def test_public_names(url, name):
    assert public_name(url) == (name or url)


def test_queries_tell_files_apart():
    assert public_name("https://host/get?id=1") != public_name("https://host/get?id=2")
