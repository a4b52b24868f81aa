import json
import pickle

import numpy as np
import pytest
from support import GPT2, documents, run_python, texts, write_jsonl

import batchwright as bw

TEXTS = [f"Document {n}: " + "word " * (n % 17) for n in range(300)]
RECORDS = [{"text": text, "id": n} for n, text in enumerate(TEXTS)]


def prepare(inputs, out, **options):
    return bw.prepare(inputs, out, **{"tokenizer": "bytes", "quiet": True, **options})


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", RECORDS)


@pytest.mark.slow
def test_the_fingerprint_depends_on_the_documents_alone(corpus, tmp_path):
    from datasets import Dataset

    stores = [
        prepare(corpus, tmp_path / "one"),
        prepare(corpus, tmp_path / "parts", part_bytes=1000, workers=2),
        prepare(RECORDS, tmp_path / "list", part_bytes=2000, workers=2),
        prepare(iter(RECORDS), tmp_path / "generator"),
        prepare(Dataset.from_list(RECORDS), tmp_path / "dataset"),
        bw.from_tokens([[*text.encode(), 256] for text in TEXTS]),
    ]
    assert {store.fingerprint for store in stores} == {
        "6feff5c72fec72b61affcd5c2e59beb48931dc340e4c4a52d966e66efd17a81e"
    }
    for store in stores:
        assert texts(store) == TEXTS
        assert store.origin(299).record == 300
        store.verify()


def test_order_borders_and_masks_change_the_fingerprint():
    stores = [bw.from_tokens(d) for d in ([[1, 2], [3]], [[3], [1, 2]], [[1], [2, 3]], [[1, 2], [3], []])]
    stores += [bw.from_tokens([[1, 2], [3]], loss_masks=[[first, 1], [1]]) for first in (0, 1)]
    assert len({store.fingerprint for store in stores}) == len(stores)


@pytest.mark.slow
def test_batches_do_not_depend_on_the_shards(corpus, tmp_path):
    stores = [prepare(corpus, tmp_path / "one"), prepare(corpus, tmp_path / "many", part_bytes=150, workers=1)]
    for method in ("best_fit", "concat"):
        loaders = [bw.Loader(bw.pack(store, 48, method=method), 5, shift=True) for store in stores]
        for one, many in zip(*loaders, strict=True):
            assert all(np.array_equal(one[key], many[key]) for key in one)


@pytest.mark.slow
def test_the_same_job_is_reused_and_any_other_refused(corpus, tmp_path, capsys, hub_tokenizer):
    out = tmp_path / "out"
    prepare(corpus, out)
    written = (out / "manifest.json").stat().st_mtime_ns
    prepare(corpus, out, workers=2, part_bytes=100, quiet=False)
    prepare(corpus, out, overwrite=True)
    assert (out / "manifest.json").stat().st_mtime_ns == written
    assert "reused" in capsys.readouterr().err
    for change in ({"special_tokens": "parse"}, {"tokenizer": hub_tokenizer(GPT2)}, {"encoding": "cp1252"}):
        with pytest.raises(bw.BatchwrightError, match=f"another .*{next(iter(change))}.*overwrite"):
            prepare(corpus, out, **change)
    write_jsonl(corpus, RECORDS[:5])
    with pytest.raises(bw.BatchwrightError, match="inputs have changed"):
        prepare(corpus, out)
    assert texts(bw.open(out)) == TEXTS
    assert texts(prepare(corpus, out, overwrite=True)) == TEXTS[:5]


def test_records_in_memory_are_reused_only_when_they_can_be_identified(tmp_path):
    from datasets import Dataset

    for name, make in (("list", list), ("dataset", Dataset.from_list)):
        assert (
            prepare(make(RECORDS), tmp_path / name).fingerprint == prepare(make(RECORDS), tmp_path / name).fingerprint
        )
        with pytest.raises(bw.BatchwrightError, match="inputs have changed"):
            prepare(make([*RECORDS[:-1], {"text": "other", "id": 0}]), tmp_path / name)
    prepare(iter(RECORDS), tmp_path / "generator")
    with pytest.raises(bw.BatchwrightError, match=r"generator.*overwrite"):
        prepare(iter(RECORDS[1:]), tmp_path / "generator")


def test_a_generator_may_refill_one_dict(tmp_path):
    def records(record={}):  # noqa: B006
        for record["text"] in TEXTS:
            yield record

    assert texts(prepare(records(), tmp_path)) == TEXTS


def test_bad_records_raise_with_their_line_or_are_listed(tmp_path):
    lines = [json.dumps(record) for record in RECORDS]
    lines[100], lines[200], lines[250], lines[260] = "{oops", '{"text": 5}', '{"text": null}', '{"body": "x"}'
    path = tmp_path / "bad.jsonl"
    path.write_text("\n".join(lines))
    with pytest.raises(bw.BatchwrightError, match=r"bad\.jsonl, line 101: .*on_error='skip'"):
        prepare(path, tmp_path / "out", part_bytes=1000, workers=1)
    with pytest.warns(bw.BatchwrightWarning) as caught:
        store = prepare(path, tmp_path / "out", part_bytes=1000, on_error="skip")
    assert [str(warning.message)[:21] for warning in caught] == ["Skipped 3 bad records", "1 record was null or "]
    assert [(bad.file, bad.record) for bad in store.skipped()] == [(str(path), n) for n in (101, 201, 261)]
    assert (len(store), store.stats["skipped_records"], store.stats["empty_records"]) == (296, 3, 1)
    with pytest.raises(bw.BatchwrightError, match="on_error='skip'"):
        prepare(path, tmp_path / "out")


def test_tokens_are_stored_as_given_with_their_columns(tmp_path):
    records = [{"ids": [70000, 2], "mask": [0, 1], "w": [0.5, 2]}, {"ids": [3], "mask": [True], "w": [1]}]
    columns = {"input_ids": "ids", "loss_mask": "mask", "weight": "w"}
    store = prepare(records, tmp_path, tokenizer=None, columns=columns)
    batch = bw.Loader(bw.pack(store, 4), 1)[0]
    assert batch["input_ids"].tolist() == [[70000, 2, 3, 0]]
    assert batch["labels"].tolist() == [[-100, 2, -100, -100]]
    assert batch["weight"].tolist() == [[0.5, 2, 1, 0]]


def test_labels_become_the_mask_and_padding_is_removed(tmp_path, capsys):
    record = {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}
    store = prepare([record], tmp_path, quiet=False)
    assert "padding" in capsys.readouterr().err
    assert (documents(store), documents(store, "loss_mask")) == ([[5, 6, 7]], [[False, False, True]])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 258]}, "id 258, outside 0 to 257"),
        ({"input_ids": [-1]}, "id -1"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [[1], [2]]}, "not a flat list"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 values for 2 tokens"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "use 0 and 1"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "not shifted"),
    ],
)
def test_bad_tokens_are_refused(record, message, tmp_path):
    with pytest.raises(bw.BatchwrightError, match=f"Record 1 .*{message}"):
        prepare([record], tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"documents": []}, "empty"),
        ({"documents": [1, 2]}, r"documents\[0\] is 1"),
        ({"documents": [[1], [2**31]]}, r"documents\[1\] holds the id 2147483648"),
        ({"documents": [[1], [0.5]]}, r"documents\[1\] holds float"),
        ({"documents": [[1, 2]], "loss_masks": [[1]]}, r"loss_masks\[0\] has 1 values for 2"),
        ({"documents": [[1]], "columns": {"labels": [[1]]}}, "another name"),
    ],
)
def test_from_tokens_names_the_bad_document(arguments, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        bw.from_tokens(**arguments)


def test_a_store_pickles_as_its_path(corpus, tmp_path):
    store = prepare(corpus, tmp_path / "out")
    assert len(pickle.dumps(store)) < 500
    assert texts(pickle.loads(pickle.dumps(store))) == TEXTS


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_import_is_light(corpus, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, batchwright as bw\n"
        "print('started')\n"
        "store = bw.prepare('corpus.jsonl', 'out', tokenizer='bytes', workers=2, part_bytes=2000)\n"
        "bw.Loader(bw.pack(store, 64), 2)[0]\n"
        "print(len(store), {'torch', 'jax', 'ray', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules))\n"
    )
    assert run_python(script, cwd=tmp_path).stdout == "started\n300 set()\n"
    assert texts(bw.open(tmp_path / "out")) == TEXTS
