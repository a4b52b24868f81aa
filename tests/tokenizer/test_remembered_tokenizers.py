"""A tokenizer that was loaded before needs no transformers, and is never stale."""

import json
import os
import shutil
import warnings
from importlib import metadata
from pathlib import Path

import huggingface_hub
import pytest
from support import GPT2, SMOL, documents, run_python
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import batchwright as bw
from batchwright._engine.io.cache import MOST_ENTRIES
from batchwright._engine.tokenizer import backends
from batchwright._engine.tokenizer.load import load_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def loads(monkeypatch):
    """The names that transformers was asked to load."""
    asked, real = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name, **kw: asked.append(name) or real(name, **kw))
    return asked


@pytest.fixture(autouse=True)
def empty_cache(private_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    backend = Tokenizer(models.BPE({"Hello": 0, "end": 1, "<|endoftext|>": 2}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def change_eos(folder):
    """Of the same size and time, so that only the content tells."""
    path = folder / "tokenizer_config.json"
    status, config = path.stat(), json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"eos_token": "end"}).ljust(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_second_job_imports_no_transformers_and_works_offline(tmp_path, monkeypatch):
    first = bw.prepare([{"text": "Hello there"}], tmp_path / "first", tokenizer=GPT2, quiet=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    job = f"print(bw.prepare([{{'text': 'Hello there'}}], 'second', tokenizer={GPT2!r}, quiet=True).fingerprint)"
    script = f"import sys, batchwright as bw; {job}; print('transformers' in sys.modules)"
    assert run_python("-c", script, cwd=tmp_path).stdout.split() == [first.fingerprint, "False"]


def test_a_changed_file_library_or_eos_is_noticed(folder, loads, monkeypatch):
    first = load_tokenizer(folder)
    assert (load_tokenizer(folder), len(loads)) == (first, 1)
    assert (load_tokenizer(folder, "end").eos_id, len(loads)) == (1, 2)
    change_eos(folder)
    assert (load_tokenizer(folder).eos_id, len(loads)) == (1, 3)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert (load_tokenizer(folder).chat_template, len(loads)) == ("{{ messages }}", 4)
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "9.9" if name == "transformers" else real(name))
    load_tokenizer(folder)
    assert len(loads) == 5


def test_a_damaged_entry_is_made_again(folder, loads):
    first = load_tokenizer(folder)
    for entry in (Path(os.environ["BATCHWRIGHT_CACHE"]) / "tokenizers").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"Hello", b"Jello"))
    assert ([load_tokenizer(folder), load_tokenizer(folder)], len(loads)) == ([first, first], 2)


def test_a_new_commit_is_noticed_and_revision_chooses_one(folder, tmp_path, loads, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, (old, new) = tmp_path / "hub" / "models--some--model", ("a" * 40, "b" * 40)
    for commit in (old, new):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "config.json").write_text('{"model_type": "gpt2"}')
    change_eos(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(old)
    assert load_tokenizer("some/model").eos_id == 2
    (repository / "refs" / "main").write_text(new)
    assert load_tokenizer("some/model").eos_id == 1
    assert (load_tokenizer("some/model", revision=old).eos_id, len(loads)) == (2, 2)
    with pytest.raises(bw.BatchwrightError, match="at the revision 'v9'"):
        load_tokenizer("some/model", revision="v9")
    with pytest.raises(bw.BatchwrightError, match="with a hub name"):
        load_tokenizer(folder, revision=old)


def test_a_tokenizer_that_differs_from_its_file_on_this_data_is_warned_of(hub_tokenizer, tmp_path):
    differing = [{"text": "Steps:\n\n1. Mix"}]
    for number, tokenizer in enumerate([SMOL, SMOL, hub_tokenizer(SMOL)]):
        with pytest.warns(bw.BatchwrightWarning, match="differs from its own tokenizer.json"):
            store = bw.prepare(differing, tmp_path / str(number), tokenizer=tokenizer, quiet=True)
        assert documents(store)[0][:-1] == hub_tokenizer(SMOL)(differing[0]["text"])["input_ids"]
    with warnings.catch_warnings(action="error"):
        bw.prepare([{"text": "Mix well"}], tmp_path / "same", tokenizer=SMOL, quiet=True)
        bw.prepare(differing, tmp_path / "gpt2", tokenizer=GPT2, quiet=True)


def test_tables_are_built_once_and_again_if_damaged(monkeypatch, tmp_path):
    built, build = [], backends.build_tables
    monkeypatch.setattr(backends, "build_tables", lambda tree: built.append(1) or build(tree))
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "##a": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline = load_tokenizer(tokenizer).pipeline

    def tables():
        return [table.tobytes() for table in backends.cached_tables(pipeline)]

    first = tables()
    assert (tables() == first, len(built)) == (True, 1)
    [entry] = (tmp_path / "cache" / "tables").iterdir()
    for damaged in (entry.read_bytes()[:-1] + b"x", b""):
        entry.write_bytes(damaged)
        assert tables() == first
    assert len(built) == 3


def test_a_loaded_tokenizer_that_is_changed_is_read_again_and_old_entries_go(monkeypatch):
    monkeypatch.setitem(MOST_ENTRIES, "tokenizers", 3)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    for size in range(2, 7):
        assert [load_tokenizer(tokenizer).vocabulary_size for _ in range(2)] == [size, size]
        tokenizer.add_tokens([f"word{size}"])
    assert load_tokenizer(tokenizer, eos_token="word2").eos_id == 2
    assert len(list((Path(os.environ["BATCHWRIGHT_CACHE"]) / "tokenizers").iterdir())) == 3
