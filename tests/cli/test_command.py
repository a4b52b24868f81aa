"""What the command says, and what it does without."""

import json

import pytest
import typer
from support import GPT2, run_python, write_jsonl
from support.faults import prepare, write_corpus

import batchwright as bw
from batchwright._engine.prepare import pool
from batchwright.cli import flags_of, options, spelt_as_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Fix it, or use on_error='skip' to count.", "Fix it, or use --on-error skip to count."),
        ("Use overwrite to replace it, or overwrite=True.", "Use --overwrite to replace it, or --overwrite."),
        ("If that is wrong, give encoding.", "If that is wrong, give --encoding."),
        ("Use schema='chat', columns={'messages': ...}.", "Use --schema chat --columns messages=...."),
        ("workers is 0; use 1 or more.", "--workers is 0; use 1 or more."),
        ("Give columns={'text': 'a b', 'label': None}.", "Give --columns 'text=a b' --columns label=."),
        ("name one in columns, as in {'text': 'body'}.", "name one in --columns, as in --columns text=body."),
        ("put them in label_names, as in ['-1', '0']", "put them in --label-names, as in --label-names=-1,0"),
        ("The table's cell 'use on_error' is in /my/on_error.csv, beside on_error.txt.", None),
        ("The columns are ['input_format']; give one split, or use fewer workers.", None),
        ("Load it with mistral_format=False, or give columns={'text': 'cut sh...", None),
    ],
)
def test_advice_is_spelt_as_flags_and_the_users_text_is_not(message, expected):
    assert spelt_as_flags(message, flags_of(options.prepare)) == (expected or message)


def test_sizes():
    sizes = {"4096": 4096, "64MB": 64 * 10**6, "64m": 64 * 10**6, "1.5 GiB": 3 << 29, "2kb": 2000}
    assert {given: options.parse_size(given) for given in sizes} == sizes
    with pytest.raises(typer.BadParameter, match="64MB"):
        options.parse_size("much")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"supervise": "all"}, "supervise"),
        ({"columns": {"text": "prompt"}}, "columns"),
        ({"metadata": ["n"]}, "metadata"),
    ],
)
def test_a_changed_setting_is_called_by_its_name(change, named, tmp_path):
    records = [{"prompt": "a", "completion": "b", "n": 1}]
    prepare(records, tmp_path)
    with pytest.raises(bw.StoreError, match=rf"another {named}\. "):
        prepare(records, tmp_path, **change)


@pytest.mark.slow
def test_little_work_starts_no_worker_and_much_starts_them_once(tmp_path, monkeypatch):
    started, start = [], pool._Worker
    monkeypatch.setattr(pool, "available_cores", lambda: 2)
    monkeypatch.setattr(pool, "_Worker", lambda threads: started.append(start(threads)) or started[-1])
    write_corpus(tmp_path / "little.jsonl", 30)
    prepare(tmp_path / "little.jsonl", tmp_path / "little", workers=None)
    assert not started
    much = write_jsonl(tmp_path / "much.jsonl", [{"text": "x" * 10**5}] * 90)
    for _ in ("made", "reused"):
        prepare(much, tmp_path / "much", workers=None, part_bytes=None)
    assert [worker._process.poll() is not None for worker in started] == [True, True]


@pytest.mark.slow
def test_reuse_and_a_small_job_with_a_known_tokenizer_import_nothing_heavy(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a few words"}])
    prepare(source, tmp_path / "old", tokenizer=GPT2)
    script = f"""import json, sys, batchwright as bw
for out in ("old", "new"):
    bw.prepare("in.jsonl", out, tokenizer="{GPT2}")
print(json.dumps(list(sys.modules)))"""
    result = run_python("-c", script, cwd=tmp_path)
    assert "reused" in result.stderr and "made in" in result.stderr
    heavy = {"transformers", "torch", "jax", "datasets", "pyarrow", "pandas", "ray", "jinja2", "cloudpickle"}
    assert not heavy & set(json.loads(result.stdout))
