"""Extra columns and weights, from the record to the store, its views and its exports."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import documents, texts, write_jsonl

import batchwright as bw
from batchwright._engine.core.columns import Column

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
PAIR = {"prompt": "Sky?", "chosen": " Blue", "rejected": " Red"}
EXTRAS = {"topk": Column(pad_value=-np.inf, aligns_with="target"), "reward": None, "solution": None}


def records(count=30):
    random = np.random.default_rng(0)
    return [
        {
            "input_ids": random.integers(0, 99, length).tolist(),
            "topk": random.normal(size=(length, 3)).astype(np.float16),
            "reward": number / 4,
            "solution": f"x = {number}",
        }
        for number, length in enumerate(random.integers(1, 9, count))
    ]


def assert_holds(store, expected):
    assert len(store) == len(expected)
    for found in (list(store), [store[index] for index in range(len(store))]):
        for document, record in zip(found, expected, strict=True):
            assert document.keys() == record.keys() and document["topk"].dtype == np.float16
            for name, values in record.items():
                np.testing.assert_array_equal(document[name], values)


def test_columns_go_through_views_copies_streams_and_exports(prepare, tmp_path):
    rows = records()
    store = prepare(rows, None, extra_columns=EXTRAS, part_bytes=1024, workers=1)
    assert_holds(store, rows)
    store.verify()
    columns = {name: [row[name] for row in rows] for name in EXTRAS}
    memory = bw.from_tokens([row["input_ids"] for row in rows], columns=columns, extra_columns=EXTRAS)
    assert memory.fingerprint == store.fingerprint
    assert_holds(bw.concat([store.select([7, 2]), memory[:3]]), [rows[7], rows[2], *rows[:3]])
    assert len(bw.concat([store, memory]).deduplicate()) == len(rows)
    bw.copy(store[5:9], tmp_path / "view")
    assert_holds(bw.open(tmp_path / "view"), rows[5:9])
    bw.copy(store, url := f"memory://{tmp_path.name}/columns")
    assert_holds(bw.open(url, stream=True), rows)
    [path] = bw.export(store, tmp_path / "all.parquet", format="parquet")
    assert pq.read_schema(path).field("topk").type.value_type.value_type == pa.float16()
    again = prepare(path, None, extra_columns=EXTRAS, workers=1)
    assert_holds(again, rows)
    assert again.fingerprint == store.fingerprint != prepare(path, None, extra_columns=list(EXTRAS)).fingerprint


@pytest.mark.slow
def test_a_datasets_export_holds_the_rows_of_each_kind_of_store(prepare, tmp_path):
    from datasets import load_from_disk

    def exported(data, name):
        return load_from_disk(bw.export(data, tmp_path / name, format="datasets")[0])[0]

    rows = records(2)
    store = prepare(rows, None, extra_columns=EXTRAS)
    padded, packed = exported(store, "padded"), exported(bw.pack(store, 64), "packed")
    assert (padded["topk"], padded["reward"], padded["solution"]) == (rows[0]["topk"].tolist(), 0, "x = 0")
    order = [rows[int(solution[-1])] for solution in packed["solution"]]
    assert packed["reward"] == [row["reward"] for row in order] and len(order) == 2
    assert packed["topk"] == np.concatenate([row["topk"] for row in order]).tolist()
    asked = prepare([{"question": "Q", "context": "ab", "answers": "b"}], schema="question_answering")
    assert exported(asked, "asked")["start_positions"] == 3
    listed = prepare([{"query": "q", "neg": ["ab", "c"]}, {"query": "r", "neg": ["d"] * 3}], schema="texts")
    assert exported(listed, "listed")["neg_input_ids"] == [[97, 98], [99]]
    judged = prepare([{"prompt": "a", "completion": "b", "label": False}], schema="unpaired_preference")
    assert exported(judged, "judged")["desirable"] is False
    translated = prepare([{"source": "a", "target": "b", "weight": 2}], schema="seq2seq")
    assert exported(translated, "translated")["loss_weights"] == [2, 2]


def test_concat_gives_weights_of_1_where_there_are_none_and_refuses_other_differences(tmp_path):
    plain, weighted = bw.from_tokens([[1, 2]]), bw.from_tokens([[3]], columns={"loss_weights": [[0.5]], "margin": [2]})
    both = bw.from_tokens([[1, 2], [3]], columns={"loss_weights": [[1, 1], [0.5]], "margin": [None, 2]})
    joined = bw.concat([plain, weighted])
    bw.copy(joined, tmp_path / "copy")
    assert joined.fingerprint == bw.open(tmp_path / "copy").fingerprint == both.fingerprint
    padded = [
        bw.from_tokens([[1]], columns={"x": [[1]]}, extra_columns={"x": Column(pad_value=pad)}) for pad in (0, -1)
    ]
    with pytest.raises(bw.ArgumentError, match="padded with -1"):
        bw.concat(padded)


def test_only_a_store_with_something_new_has_format_3(prepare):
    def version(*arguments, **options):
        return json.loads((prepare(*arguments, **options).path / "manifest.json").read_text())["version"]

    row = {"input_ids": [1, 2], "w": [0.5, 1]}
    assert (
        version([row], None, extra_columns=["w"]) == version([{"text": "a", "label": 1}], schema="classification") == 2
    )
    assert version([row], None, columns={"loss_weights": "w"}) == version([PAIR | {"margin": 1}]) == 3


@pytest.mark.parametrize(
    ("cell", "column", "dtype"),
    [
        ([1, 2], None, np.int32),
        ([1, 2**40], None, np.int64),
        ([0.5, 2], None, np.float32),
        ([True, False], None, np.bool_),
        ([True, False], Column(pad_value=-1), np.int32),
        ([0.5, 2], Column(dtype=torch.float16), np.float16),
        (torch.tensor([0.5, 2], dtype=torch.bfloat16), None, np.float32),
        ("[0.5, 2]", None, np.float32),
    ],
)
def test_the_type_is_the_given_one_or_follows_from_the_values(cell, column, dtype, prepare):
    [document] = prepare([{"input_ids": [5, 6], "x": cell}], None, extra_columns={"x": column})
    assert document["x"].dtype == dtype
    assert document["x"].tolist() == (json.loads(cell) if isinstance(cell, str) else list(cell))


@pytest.mark.parametrize(
    ("name", "good", "bad", "words"),
    [
        ("x", [1, 2], [1, 2, 3], "3 values for 2 tokens"),
        ("x", [[1, 2], [3, 4]], [[1], [2]], r"shape \(1,\)"),
        ("x", [[1, 2], [3, 4]], [[1], [2, 3]], "equally long"),
        ("x", [1, 2], None, "is None"),
        ("x", [0.5, 2], [0.5, np.nan], "nan"),
        ("x", np.ones(2, np.float16), [0.5, 1e6], None),
        ("x", 0.5, None, "has no value"),
        ("x", 0.5, np.inf, "finite"),
        ("loss_weights", [0.5, 2], [0.5, np.nan], "nan"),
        ("loss_weights", [0.5, 2], [np.inf, 1], "inf"),
        ("weight", 0.5, np.nan, "nan"),
        ("weight", 0.5, "heavy", "heavy"),
    ],
)
@pytest.mark.parametrize("record", [{"input_ids": [5, 6]}, {"text": "a"}])
def test_a_bad_value_is_a_bad_record_with_its_place(record, name, good, bad, words, prepare):
    rows = [record | {name: good}] * 100 + [record | {name: bad}] * 2
    options = {"extra_columns": ["x"] if name == "x" else None}
    with pytest.raises(bw.InputError, match=rf"Record 101 .*column '{name}' .*{words or 'float16'}"):
        prepare(rows, **options)
    store = prepare(rows, on_error="skip", **options)
    assert len(store) == 100 and [bad.record for bad in store.skipped()] == [101, 102]


def test_lists_lose_their_padding_and_are_unpacked_with_their_ids(prepare):
    row = {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "seq_lengths": [2, 1]}
    store = prepare([row | {"x": [9, 1, 2, 3], "weight": 0.5, "y": "a"}], None, extra_columns=["x", "y"])
    assert documents(store, "x") == [[1, 2], [3]] and documents(store, "loss_weights") == [[0.5, 0.5], [0.5]]
    assert store.metadata("y").tolist() == ["a", "a"]


def test_a_table_spells_numbers_where_json_has_texts(prepare, tmp_path):
    (tmp_path / "in.csv").write_text("prompt;n;solution;v\nOne?;0,5;4;[1, 2]\nTwo?;2;x + 1;[3, 4]\n")
    extras = {"n": None, "solution": None, "v": Column(aligns_with="document")}
    table = prepare(tmp_path / "in.csv", schema="prompt", extra_columns=extras)
    assert [(row["n"], row["solution"], row["v"]) for row in table] == [(0.5, "4", [1, 2]), (2, "x + 1", [3, 4])]
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "One?", "answer": "4"}])
    [row] = prepare(path, schema="prompt", columns={"solution": "answer"}, extra_columns=["solution"])
    assert row["solution"] == "4"


def test_a_pair_carries_its_margin_and_each_side_its_lists(prepare):
    [row] = prepare([PAIR | {"margin": 2, "chosen_x": list(range(10)), "weight": 0.5}], extra_columns=["chosen_x"])
    assert row["margin"] == 2 and row["chosen_x"].tolist() == list(range(10))
    assert {*row["chosen_loss_weights"], *row["rejected_loss_weights"]} == {0.5}
    with pytest.raises(bw.ArgumentError, match="as in 'chosen_x'"):
        prepare([PAIR | {"x": [1]}], extra_columns=["x"])


@pytest.mark.parametrize("extras", ["x", ["labels"], ["a b"], {"x": 1}, ["missing"]])
def test_wrong_extra_columns_are_refused(extras, prepare):
    with pytest.raises(bw.BatchwrightError, match=r"extra_columns|A column is named"):
        prepare([{"text": "a", "x": 1}], extra_columns=extras)


@pytest.mark.parametrize(
    "options", [{"dtype": "str"}, {"shape": (0,)}, {"dtype": "uint8", "pad_value": -1}, {"aligns_with": "x"}]
)
def test_a_wrong_column_is_refused(options):
    with pytest.raises(bw.ArgumentError, match=list(options)[-1]):
        Column(**options)


def test_other_extra_columns_make_another_store(tmp_path):
    rows, options = [{"text": "a", "x": 1}], {"tokenizer": "bytes", "quiet": True}
    first = bw.prepare(rows, tmp_path, extra_columns=["x"], **options)
    assert bw.prepare(rows, tmp_path, extra_columns=["x"], **options).fingerprint == first.fingerprint
    with pytest.raises(bw.BatchwrightError, match="another extra_columns"):
        bw.prepare(rows, tmp_path, extra_columns={"x": Column(pad_value=-1)}, **options)


def chat(*weights, **others):
    turns = (
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "AB"[n], "weight": w}]
        for n, w in enumerate(weights)
    )
    return {"messages": [message for turn in turns for message in turn], **others}


def weighted_targets(document):
    chosen = document["loss_mask"]
    return list(zip(map(chr, document["input_ids"][chosen]), document["loss_weights"][chosen].tolist(), strict=True))


def test_the_weights_of_messages_and_records_multiply(prepare):
    store = prepare([chat(0.5, 1), chat(0, 3, weight=0.5), chat(1, 1)], chat_template=TEMPLATE)
    assert list(map(weighted_targets, store)) == [
        [("A", 0.5), (".", 0.5), ("B", 1), (".", 1)],
        [("B", 1.5), (".", 1.5)],
        [("A", 1), (".", 1), ("B", 1), (".", 1)],
    ]
    assert not store.warnings and "ignored" not in store.stats
    [everything] = prepare([chat(0.5, 1)], chat_template=TEMPLATE, supervise="all")
    assert [pair for pair in weighted_targets(everything) if pair[1] != 1] == [("A", 0.5), (".", 0.5)]
    with pytest.raises(bw.InputError, match=r"Record 2 .*message 2 holds nan"):
        prepare([chat(0.5), chat(np.nan)], chat_template=TEMPLATE)


def test_weights_of_0_and_1_stay_a_mask_and_a_late_other_one_can_be_applied(prepare):
    rows = [chat(0, 1, weight=1)] * 100
    assert list(prepare(rows, chat_template=TEMPLATE)[0]) == ["input_ids", "loss_mask"]
    with pytest.raises(bw.InputError, match=r"Record 101 .*extra_columns=\['loss_weights'\]"):
        prepare([*rows, chat(0.5)], chat_template=TEMPLATE)
    store = prepare([*rows, chat(0.5)], chat_template=TEMPLATE, extra_columns=["loss_weights"])
    assert weighted_targets(store[100]) == [("A", 0.5), (".", 0.5)]


def test_a_weight_is_for_the_targets_whatever_those_are(prepare):
    [labelled] = prepare([{"text": "a", "label": 1, "weight": 0.25}], schema="classification")
    [translated] = prepare([{"source": "a", "target": "b", "weight": 0.25}], schema="seq2seq")
    assert labelled["loss_weights"] == 0.25 and translated["target_loss_weights"].tolist() == [0.25, 0.25]
    for options in ({"metadata": ["weight"]}, {"columns": {"weight": None}}):
        store = prepare([{"text": "a", "weight": 70}], **options)
        assert list(store[0]) == ["input_ids"] and texts(store) == ["a"]


def test_a_record_with_one_label_takes_no_list_of_weights(prepare):
    rows = [{"input_ids": [5, 6], "label": 1, "loss_weights": [1, 0.5]}]
    with pytest.raises(bw.ArgumentError, match=r"one weight for each record.*columns=\{'loss_weights': None\}"):
        prepare(rows, None)
    assert list(prepare(rows, None, columns={"loss_weights": None})[0]) == ["input_ids", "label"]
