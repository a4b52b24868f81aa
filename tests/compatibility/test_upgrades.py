"""What `prepare` does with a released store that a fix or a new option concerns."""

import hashlib
import json
import shutil
import warnings

import pytest
from compatibility import released
from support import texts
from support.faults import finished_shards, prepare, write_corpus
from support.web import web_server

import batchwright as bw


def build(folder):
    return json.loads((folder / "manifest.json").read_bytes())["folder"]


def test_a_store_from_before_a_fix_is_reused_with_a_warning_until_it_is_overwritten(tmp_path):
    out = shutil.copytree(released.FOLDER / "unigram", tmp_path / "unigram")
    before = build(out)
    with pytest.warns(bw.BatchwrightWarning, match="reused.*before a fix: a Unigram.*overwrite"):
        released.prepare("unigram", tmp_path)
    assert build(out) == before
    with warnings.catch_warnings(action="error"):
        released.prepare("unigram", tmp_path, overwrite=True)
        rebuilt = build(out)
        released.prepare("unigram", tmp_path, overwrite=True)
    assert before != rebuilt == build(out)


def test_an_option_that_a_store_does_not_know_counts_as_its_default(tmp_path):
    out = shutil.copytree(released.FOLDER / "text", tmp_path / "text")
    released.edit_manifest(out, lambda tree: tree["job"]["settings"].pop("quoting"))
    before = build(out)
    released.prepare("text", tmp_path)
    assert build(out) == before
    with pytest.raises(bw.BatchwrightError, match=r"another quoting\."):
        released.prepare("text", tmp_path, quoting="none")


def test_a_changed_setting_is_named(tmp_path):
    shutil.copytree(released.FOLDER / "chat", tmp_path / "chat")
    with pytest.raises(bw.BatchwrightError, match=r"another supervise\."):
        released.prepare("chat", tmp_path, supervise="all")


def test_a_store_of_urls_that_have_new_names_is_reused_with_a_warning(tmp_path):
    files = {f"/a.jsonl?st={state}": b'{"text": "%s"}\n' % state.encode() for state in ("CA", "NY")}
    with web_server(files) as server:
        urls = [server.url + path for path in files]
        prepare(urls[1], tmp_path)

        def as_released(tree):
            sources = [[f"{server.url}/a.jsonl", 15, '"1"', "jsonl", None]]
            tree["job"]["inputs"] = hashlib.sha256(json.dumps(sources, separators=(",", ":")).encode()).hexdigest()
            del tree["job"]["fixes"]

        released.edit_manifest(tmp_path, as_released)
        with pytest.warns(bw.BatchwrightWarning, match="before a fix: .*two URLs for one"):
            assert texts(prepare(urls, tmp_path)) == ["NY"]
        assert sorted(texts(prepare(urls, tmp_path, overwrite=True))) == ["CA", "NY"]


def test_an_unfinished_job_from_before_a_fix_starts_again(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    expected = write_corpus(source, 30)
    (tmp_path / "last.jsonl").write_text("{broken\n")
    with pytest.raises(bw.BatchwrightError, match="line 1"):
        prepare([source, tmp_path / "last.jsonl"], out)
    [job] = out.glob("*/job.json")
    job.write_text(json.dumps({key: value for key, value in json.loads(job.read_text()).items() if key != "fixes"}))
    finished = finished_shards(out)
    assert texts(prepare(source, out)) == expected
    assert finished and not any(name in (out / "manifest.json").read_text() for name in finished)
