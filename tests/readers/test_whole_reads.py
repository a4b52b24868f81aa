"""A listing or a body that ends early never passes for whole, and no secret is saved or printed."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run_cli, run_python, texts
from support.faults import namespace
from support.s3 import s3_server
from support.web import Handler, web_server

import batchwright as bw

WORDS = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(3000)]
LINES = "".join(f'{{"text": "{word}"}}\n' for word in WORDS).encode()


def parquet():
    pq.write_table(pa.table({"text": WORDS}), buffer := io.BytesIO(), row_group_size=500)
    return buffer.getvalue()


FILES = {
    "/a.jsonl": LINES,
    "/a.jsonl.gz": gzip.compress(LINES),
    "/a.csv": "\n".join(["text", *WORDS]).encode(),
    "/a.json": json.dumps([{"text": word} for word in WORDS]).encode(),
    "/a.parquet": parquet(),
}


pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_RETRIES", "1")


def end_early(handler, body, stop):
    """No Content-Length, and the connection closes at a line's end."""
    cut = body[: body.find(b"\n", stop) + 1 or None]
    if handler.command == "GET":
        handler.answer(handler.status, cut, handler.extra, length=None)
    return handler.command == "GET"


@pytest.mark.parametrize("path", FILES)
def test_a_body_that_always_ends_early_is_an_error(path, prepare, tmp_path):
    def fault(handler, body):
        return end_early(handler, body[: len(body) // 2], len(body) // 3)

    with (
        web_server(FILES, fault, serves_ranges=False) as server,
        pytest.raises(bw.BatchwrightError, match=f"{path} cannot be read .*it ended"),
    ):
        prepare(server.url + path, tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize("part_bytes", [None, 100_000])
@pytest.mark.parametrize("path", FILES)
def test_a_read_goes_on_by_range_from_where_it_was_cut(path, part_bytes, prepare, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with web_server(FILES, lambda handler, body: end_early(handler, body[:50_000], 40_000)) as server:
        assert texts(prepare(server.url + path, part_bytes=part_bytes)) == WORDS


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("kind", ["503", "dropped", "silent"])
def test_passing_failures_are_tried_again(kind, serves_ranges, prepare, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_TIMEOUT", "0.5")
    monkeypatch.setenv("BATCHWRIGHT_RETRIES", "3")
    numbers = count()

    def fault(handler, body):
        if handler.command == "HEAD" or next(numbers) % 2:
            return False
        if kind == "503":
            handler.answer(503)
        else:
            handler.answer(handler.status, body[: len(body) // 2], handler.extra, length=len(body))
            time.sleep(kind == "silent")
        return True

    with web_server(FILES, fault, serves_ranges=serves_ranges) as server:
        assert texts(prepare(f"{server.url}/a.jsonl")) == WORDS


def test_a_steady_download_has_no_time_limit(prepare, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_TIMEOUT", "1")
    monkeypatch.setenv("BATCHWRIGHT_RETRIES", "0")

    def trickle(handler, body):
        handler.answer(200, headers=handler.extra, length=len(body))
        for start in range(0, len(body), 10) if handler.command == "GET" else ():
            time.sleep(0.11)
            handler.wfile.write(body[start : start + 10])
        return True

    with web_server({"/a.txt": b"x" * 100}, trickle) as server:
        assert texts(prepare(f"{server.url}/a.txt")) == ["x" * 100]


def test_a_token_that_expires_within_parquet_is_named(prepare):
    def expire(handler, body):
        if has_expired := not (handler.headers["Range"] or "bytes=0-").startswith("bytes=0-") and len(body) > 1:
            handler.answer(403)
        return has_expired

    with web_server(FILES, expire) as server, pytest.raises(bw.BatchwrightError, match="403") as caught:
        prepare(f"{server.url}/a.parquet")
    assert "damaged" not in str(caught.value)


def test_a_store_is_downloaded_over_a_connection_that_keeps_dropping(prepare, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    store = prepare([{"text": word} for word in WORDS])
    files = {f"/s/{path.relative_to(store.path)}": path.read_bytes() for path in store.path.rglob("*.*")}
    with web_server(files, lambda handler, body: end_early(handler, body[:90_000], 80_000)) as server:
        assert texts(bw.open(f"{server.url}/s")) == WORDS


def test_queries_that_only_look_like_signatures_name_different_files(prepare):
    files = {f"/a.txt?{query}": query.encode() for query in ("st=CA", "st=NY", "policy=a", "sig=1", "sig=22")}
    with web_server(files) as server:
        urls = [server.url + path for path in files]
        assert sorted(texts(prepare(urls[:3]))) == ["policy=a", "st=CA", "st=NY"]
        with pytest.raises(bw.BatchwrightError, match="may be different files"):
            prepare(urls[3:])


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl", ""])
def test_a_remote_folder_that_cannot_be_listed_is_an_error(pattern, prepare, monkeypatch):
    system = fsspec.filesystem("memory")
    system.pipe({"/listing/a/1.jsonl": LINES, "/listing/b/2.jsonl": LINES})
    ls = type(system).ls

    def refuse(self, path, **options):
        if path.endswith("/b"):
            raise PermissionError("Access Denied")
        return ls(self, path, **options)

    with monkeypatch.context() as patch, pytest.raises(bw.BatchwrightError, match=r"cannot be listed .*Access Denied"):
        patch.setattr(type(system), "ls", refuse)
        prepare(f"memory://listing/{pattern}")
    system.rm("/listing", recursive=True)


@pytest.mark.parametrize("status", [403, 500])
def test_an_s3_prefix_that_cannot_be_listed_is_an_error(status, prepare, monkeypatch):
    from moto.s3.responses import S3Response

    listing = S3Response.list_objects_v2

    def refuse(self):
        is_refused = self.querystring.get("prefix") == ["web/b/"]
        return (status, {}, "<Error><Code>AccessDenied</Code></Error>") if is_refused else listing(self)

    with s3_server() as options:
        options["config_kwargs"] = {"retries": {"max_attempts": 0}}
        system = fsspec.filesystem("s3", **options)
        system.mkdir(bucket := f"listing-{status}")
        system.pipe({f"{bucket}/web/{name}/1.jsonl": LINES for name in "ab"})
        assert len(prepare(f"s3://{bucket}/web/*/*.jsonl", storage_options=options)) == 2 * len(WORDS)
        monkeypatch.setattr(S3Response, "list_objects_v2", refuse)
        with pytest.raises(bw.BatchwrightError, match="cannot be listed"):
            prepare(f"s3://{bucket}/web/*/*.jsonl", storage_options=options)


LOCKED = """
import batchwright as bw
for pattern in ("*/*.jsonl", "**/*.jsonl", "*/1.jsonl"):
    try:
        bw.prepare(f"in/{pattern}", "out", tokenizer="bytes")
    except bw.BatchwrightError as error:
        print(error)
"""


def test_a_local_folder_that_cannot_be_read_is_an_error(tmp_path):
    # Root ignores permissions, except in a user namespace.
    if (sandbox := namespace("--user") if os.geteuid() == 0 else []) is None:
        pytest.skip("needs a user whom permissions bind")
    for name in "ab":
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "1.jsonl").write_bytes(LINES)
    (tmp_path / "in" / "b").chmod(0)
    result = subprocess.run([*sandbox, sys.executable, "-c", LOCKED], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "in" / "b").chmod(0o755)
    assert ["in/b" in line and "Permission denied" in line for line in result.stdout.splitlines()] == [True] * 3


def test_a_link_back_into_a_globbed_folder_repeats_nothing(prepare, tmp_path):
    (tmp_path / "in" / "a").mkdir(parents=True)
    (tmp_path / "in" / "a" / "1.txt").write_text("once")
    (tmp_path / "in" / "a" / "back").symlink_to(tmp_path / "in")
    assert texts(prepare(f"{tmp_path}/in/**/*.txt")) == ["once"]


SECRET_URLS = [
    "http://{host}/a.jsonl?name=it's&key=S3CRET",
    "http://{host}/a.jsonl?name=a b&key=S3CRET",
    "http://{host}/a.jsonl?S3CRET",
    "http://ann:pass S3CRET@{host}/a.jsonl",
    "http://{host}/a.jsonl?key=a::S3CRET",
]


@pytest.mark.parametrize("url", SECRET_URLS)
def test_no_secret_is_saved_or_printed(url, prepare, tmp_path):
    store = bw.from_tokens([[1]])
    with web_server(FILES) as server:
        url = url.format(host=server.url.removeprefix("http://"))
        if "::" not in url:
            assert b"S3CRET" not in (prepare(url).path / "manifest.json").read_bytes()
        missing = url.replace("a.jsonl", "none.jsonl")
        uses = [
            lambda given: prepare(given),
            lambda given: prepare([{"text": "a"}], given),
            lambda given: prepare([{"text": "a"}], tokenizer=given),
            lambda given: bw.export(store, given),
            lambda given: bw.report(store, 8, given),
            lambda given: bw.pack(given, 8),
            lambda given: bw.mix({"a": given}, weights={"a": 1}),
            bw.open,
        ]
        for use in uses:
            for given in (missing, Path(missing)):
                with pytest.raises(bw.BatchwrightError) as caught:
                    use(given)
                assert "S3CRET" not in str(caught.value)
        if url == SECRET_URLS[0].format(host=server.url.removeprefix("http://")):
            result = run_cli("report", prepare([{"text": "a"}]).path, "--out", missing, check=False, cwd=tmp_path)
            assert result.returncode == 1 and "S3CRET" not in result.stderr


class Hub(Handler):
    """A data set of 100 files, whose main branch moves on after the first question."""

    def do_GET(self):
        path, requests = unquote(self.path).partition("?")[0], self.server.requests
        if not path.startswith("/api/"):
            super().do_GET()
            return
        requests.append(("API", path, None))
        if "/tree/" in path:
            assert "/tree/" + "a" * 40 in path
            entries = [{"type": "file", "path": f"{n:03}.txt", "size": 3, "oid": f"{n:040}"} for n in range(100)]
            self.answer(200, json.dumps(entries).encode())
        else:
            self.answer(200, json.dumps({"id": "ann/set", "sha": ("a" if len(requests) == 1 else "b") * 40}).encode())


@pytest.mark.parametrize("pattern", ["/*.txt", ""])
def test_the_hub_is_asked_three_times_for_a_hundred_files(pattern, tmp_path):
    files = {f"/datasets/ann/set/resolve/{'a' * 40}/{n:03}.txt": b"%03d" % n for n in range(100)}
    script = "import sys, batchwright as bw; bw.prepare(*sys.argv[1:], tokenizer='bytes')"
    with web_server(files, handler=Hub) as server:
        environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        run_python("-c", script, f"hf://datasets/ann/set{pattern}", tmp_path / "out", env=environment)
    store = bw.open(tmp_path / "out")
    assert texts(store) == [f"{n:03}" for n in range(100)]
    assert store.origin(7).file == "hf://datasets/ann/set/007.txt"
    assert sum(kind == "API" for kind, _, _ in server.requests) == 3
