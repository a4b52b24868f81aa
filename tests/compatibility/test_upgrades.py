"""What `prepare` does with a released store that a fix or a new option concerns."""

import json
import shutil
import warnings

import pytest
from compatibility import release_0_2, released
from support import texts, write_jsonl
from support.faults import finished_shards, prepare, shards, write_corpus
from support.web import web_server

import batchwright as bw
from batchwright._engine.prepare import job as reuse

OUTDATED = r"earlier release.*overwrite=True"


def as_release_0_2(out, **counts):
    def change(tree):
        del tree["job"]["revision"]
        tree["job"]["fixes"] = 7
        tree["stats"] |= counts
        tree["files"] = {name: entry for name, entry in tree["files"].items() if name == "parts.json"}

    released.edit_manifest(out, change)


def test_plain_text_of_release_0_2_is_reused(tmp_path):
    out = shutil.copytree(release_0_2.FOLDER / "pages", tmp_path / "pages")
    before = (out / "manifest.json").read_bytes()
    with warnings.catch_warnings(action="ignore"):
        release_0_2.prepare("pages", tmp_path)
    assert (out / "manifest.json").read_bytes() == before


def test_plain_text_of_release_0_2_is_updated_without_tokenising_it_again(tmp_path):
    expected = write_corpus(tmp_path / "a.jsonl", 30)
    before = shards(prepare(tmp_path / "a.jsonl", tmp_path / "out"))
    as_release_0_2(tmp_path / "out", control_token_documents=1, blank_lines=5)
    expected += write_corpus(tmp_path / "b.jsonl", 3)
    store = prepare(tmp_path / "*.jsonl", tmp_path / "out", update=True)
    assert texts(store) == expected and before < shards(store)


@pytest.mark.parametrize(
    "counts", [{"windows_1252_texts": 1}, {"unused_media": 1}, {"unread_keys": 1}, {"control_token_documents": 20}]
)
def test_text_that_release_0_2_had_doubts_about_is_made_again(counts, tmp_path):
    write_corpus(tmp_path / "a.jsonl", 30)
    before = shards(prepare(tmp_path / "a.jsonl", tmp_path / "out"))
    as_release_0_2(tmp_path / "out", **counts)
    with pytest.raises(bw.StoreError, match=OUTDATED):
        prepare(tmp_path / "a.jsonl", tmp_path / "out")
    assert not before & shards(prepare(tmp_path / "a.jsonl", tmp_path / "out", update=True, overwrite=True))


def test_so_is_text_whose_faults_left_no_trace(tmp_path):
    (tmp_path / "a.csv").write_text("text\nOne.\n")
    with web_server({"/a.jsonl": b'{"text": "One."}\n'}) as server:
        for number, source in enumerate([tmp_path / "a.csv", f"{server.url}/a.jsonl"]):
            prepare(source, out := tmp_path / str(number))
            as_release_0_2(out)
            with pytest.raises(bw.StoreError, match=OUTDATED):
                prepare(source, out)


@pytest.mark.parametrize("others", [{"file_name": "cat.png"}, {"split": "test"}])
def test_and_text_beside_a_column_that_is_no_longer_dropped(others, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "A cat", **others}])
    prepare(source, tmp_path / "out", columns=dict.fromkeys(others))
    as_release_0_2(tmp_path / "out")
    with pytest.raises(bw.StoreError, match=OUTDATED):
        prepare(source, tmp_path / "out")


def test_a_new_revision_concerns_only_its_own_kind_of_store(tmp_path, monkeypatch):
    text, answers = [{"text": "One."}], [{"prompt": "2 + 2 =", "completion": " 4"}]
    before = shards(prepare(text, tmp_path / "text")), shards(prepare(answers, tmp_path / "answers"))
    monkeypatch.setitem(reuse.REVISIONS, "completion", 99)
    assert shards(prepare(text, tmp_path / "text")) == before[0]
    with pytest.raises(bw.StoreError, match=OUTDATED):
        prepare(answers, tmp_path / "answers")
    rebuilt = shards(prepare(answers, tmp_path / "answers", overwrite=True))
    assert before[1] != rebuilt == shards(prepare(answers, tmp_path / "answers"))


def test_an_option_that_a_store_does_not_know_counts_as_its_default(tmp_path):
    before = shards(prepare([{"text": "One."}], tmp_path))
    released.edit_manifest(tmp_path, lambda tree: tree["job"]["settings"].pop("quoting"))
    assert shards(prepare([{"text": "One."}], tmp_path)) == before
    with pytest.raises(bw.BatchwrightError, match=r"another quoting\."):
        prepare([{"text": "One."}], tmp_path, quoting="none")


def test_an_unfinished_job_from_before_a_fix_starts_again(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    expected = write_corpus(source, 30)
    (tmp_path / "last.jsonl").write_text("{broken\n")
    with pytest.raises(bw.BatchwrightError, match="line 1"):
        prepare([source, tmp_path / "last.jsonl"], out)
    [job] = out.glob("*/job.json")
    job.write_text(json.dumps({key: value for key, value in json.loads(job.read_text()).items() if key != "revision"}))
    finished = finished_shards(out)
    assert texts(prepare(source, out)) == expected
    assert finished and not any(name in (out / "manifest.json").read_text() for name in finished)
