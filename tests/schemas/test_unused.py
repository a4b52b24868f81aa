"""Every column is used, named or refused; and marks that say "do not train" are obeyed."""

import ast
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SMOL, documents, texts, write_jsonl

import batchwright as bw

TEXT, ANSWER = {"text": "Hello."}, {"prompt": "Sky?", "completion": " Blue"}
PAIR, IDS = {"prompt": "Sky?", "chosen": " Blue", "rejected": " Red"}, {"input_ids": [1, 2, 3]}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
PROSE = "This is a sentence of more than just a few words."


def named(store):
    return {entry["name"]: entry["count"] for entry in store.stats.get("ignored", [])}


def refusal(prepare, *arguments, **options):
    with pytest.raises(bw.BatchwrightError) as caught:
        prepare(*arguments, **options)
    return str(caught.value)


def steps_in(message):
    """The options of each step."""
    steps = re.findall(r"give ((?:schema|columns|extra_columns)=.*?)(?:\. To|\. Only|\.$)", message)
    steps = [step.replace("and a chat_template", f"chat_template={TEMPLATE!r}") for step in steps]
    calls = (ast.parse(f"f({step})").body[0].value for step in steps)
    return [{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords} for call in calls]


LOSSES = [
    (TEXT, {"images": ["pear.jpg"]}),
    (TEXT, {"file_name": "0001.png"}),
    (TEXT, {"audio_filepath": "/clips/1.wav"}),
    (TEXT, {"URL": "https://example.org/pear.jpg?w=200"}),
    (TEXT, {"role": "prompter"}),
    (TEXT, {"train": False}),
    (TEXT, {"rejected": "Bye."}),
    (TEXT, {"Begründung": PROSE}),
    (TEXT, {"正文": "这是一个相当长的句子，其中没有任何空格，但它显然是一段正文。"}),
    (TEXT, {"system": "Be brief."}),
    (ANSWER, {"system": "Be brief."}),
    (ANSWER, {"context": "At noon"}),
    (ANSWER, {"choices": [1, 2]}),
    (ANSWER, {"wiki": "The sky of Mars is red."}),
    (ANSWER, {"retrieved_docs": [{"title": "Mars", "text": PROSE}]}),
    (ANSWER, {"Complex_CoT": "Look up"}),
    (ANSWER, {"response_rejected": "Green sky"}),
    (ANSWER, {"image_file": "COCO_1"}),
    (ANSWER, {"scan": {"bytes": b"\x89PNG", "path": None}}),
    (ANSWER, {"class_weight": "0,5"}),
    (ANSWER, {"label": 0}),
    (ANSWER, {"is_correct": False}),
    (ANSWER, {"advantage": -0.3}),
    (ANSWER, {"history": [["Hi", "Yo"]]}),
    (PAIR, {"label": False}),
    (IDS, {"cu_seqlens": [0, 1, 3]}),
    (IDS, {"topk_ids": [[1, 2], [3, 4], [5, 6]]}),
    (IDS, {"advantages": [0.1, 0.2, 0.3]}),
    (IDS, {"weights": "[1, 0.5, 1]"}),
    (IDS, {"w": [0, 1, 1]}),
    (IDS, {"tags": ["O", "B", "O"]}),
    (IDS, {"start_positions": 1}),
    (IDS, {"prompt_len": 2}),
    (IDS, {"sentiment": 1}),
    (IDS, {"label": [0, 1, 1]}),
]


@pytest.mark.parametrize(("record", "extra"), LOSSES, ids=[next(iter(extra)) for _, extra in LOSSES])
def test_a_loss_is_refused_and_each_step_works(record, extra, prepare):
    [name], records = extra, [record, record | extra, record | extra]
    if record is IDS:
        records[0] = records[1]
    for on_error in ("raise", "skip"):
        message = refusal(prepare, records, on_error=on_error)
        assert re.match(rf"Record [12] .*column {name!r} holds", message) and "on_error" not in message
    *ways, accepting = steps_in(message)
    store = prepare(records, **accepting)
    assert store.fingerprint == prepare([record] * 3).fingerprint and not store.warnings
    assert named(store) == {name: sum(name in item for item in records)}
    assert ways or record is not IDS or name in ("tags", "start_positions")
    for way in ways:
        kept = prepare(records, **way)
        assert kept.fingerprint != store.fingerprint and name not in named(kept)


@pytest.mark.parametrize(
    ("record", "extra", "stored"),
    [
        (TEXT, {"weight": 0.01}, "loss_weights"),
        (ANSWER, {"sample_weight": 0.5}, "loss_weights"),
        (IDS, {"loss_weights": [1, 0.5, 1]}, "loss_weights"),
        (IDS, {"token_type_ids": [0, 0, 1]}, "token_type_ids"),
        (PAIR, {"margin": 2.0}, "margin"),
    ],
)
def test_a_signal_that_only_later_records_hold_is_refused_and_can_be_kept(record, extra, stored, prepare):
    records = [record] * 100 + [record | extra]
    keeping, accepting = steps_in(refusal(prepare, records))
    assert stored not in prepare(records, **accepting)[100]
    store = prepare(records, **keeping)
    assert np.all(store[100][stored] == np.float32(*extra.values()))
    assert np.all(store[0][stored] == {"loss_weights": 1, "token_type_ids": 0, "margin": None}[stored])


def test_a_passage_and_a_system_prompt_have_a_way_to_be_kept(prepare):
    for extra in ({"context": "At noon"}, {"wiki": "At noon it is up."}, {"system": "At noon, be brief."}):
        way, _ = steps_in(refusal(prepare, [ANSWER | extra]))
        assert "At noon" in texts(prepare([ANSWER | extra], **way))[0]


def test_naming_the_answer_passes_over_another_one_but_not_its_reasoning(prepare):
    record, columns = {"q": "Sky?", "a": " Blue", "solution": PROSE}, {"prompt": "q", "completion": "a"}
    assert texts(prepare([record], columns=columns)) == ["Sky? Blue"]
    message = refusal(prepare, [record | {"reasoning": "Look up"}], columns=columns)
    assert steps_in(message)[-1]["columns"] == columns | {"reasoning": None}


def test_no_advice_on_verdicts_leads_to_the_bad_answers(prepare):
    records = [ANSWER | {"label": 1}, {"prompt": "Sky?", "completion": " Green", "label": 0}]
    store = prepare(records, **steps_in(refusal(prepare, records))[0])
    assert texts(store) == ["Sky? Blue"] and "columns" not in store.warnings[0]


@pytest.mark.parametrize(
    ("record", "extra"),
    [
        (TEXT, {"title": PROSE, "url": "https://example.org/a", "file_path": "s3://crawl/1.warc.gz", "label": 0}),
        (TEXT, {"url": "https://example.org/a", "image_url": "https://example.org/a.jpg", "description": PROSE}),
        (TEXT, {"summary": PROSE, "language_score": 0.9, "labels": ["news"], "embedding": [0.1], "split": "train"}),
        (TEXT, {"speaker": "Lincoln", "sentence": 3, "loss": 2.5, "source": "human", "system": "linux", "weight": 1}),
        (TEXT, {"meta": {"url": "https://example.org/a.png", "title": PROSE}, "raw_content": "Hello. " + PROSE}),
        (TEXT, {"body": "<p>HELLO</p> and its markup"}),
        (ANSWER, {"promptId": PROSE, "created_at": datetime.date(2020, 1, 1), "Unnamed: 0": 1, "num_tokens": 3}),
        (ANSWER, {"question": "Sky?", "text": "Q: Sky? Blue", "label": "colours", "context": "N/A", "image_id": 3}),
        (PAIR, {"score_chosen": 8.0, "score_rejected": 3.0, "rejected_model": "small", "chosen_reward": 0.3}),
        (IDS, {"text": PROSE, "length": 3, "input_len": 3, "doc_id": 7, "token_type_ids": [0, 0, 0], "score": 0.2}),
    ],
)
def test_what_changes_no_target_is_only_named(record, extra, prepare):
    store = prepare([record | extra | {"input": "", "images": [], "passage": float("nan")}])
    assert store.fingerprint == prepare([record]).fingerprint
    assert not store.warnings and named(store) == dict.fromkeys(extra, 1)


def test_the_summary_names_them_and_a_rare_picture_among_paths_is_none(tmp_path, capsys):
    records = [TEXT | {"title": "A", "path": f"src/{name}"} for name in ("a.py", "logo.png", "b.py")]
    bw.prepare(records, tmp_path, tokenizer="bytes")
    assert "not used: columns 'path', 'title'" in capsys.readouterr().err


@pytest.mark.parametrize("record", [TEXT, ANSWER])
@pytest.mark.parametrize("container", ["memory", "jsonl", "parquet", "arrow"])
def test_a_late_loss_is_found_in_every_container(container, record, prepare, tmp_path):
    blank = record | {"id": 1, "scans": [], "empty": None}
    records = [blank] * 150 + [blank | {"scans": ["a.jpg", "b.jpg"]}]
    table, path = pa.Table.from_pylist(records), tmp_path / f"in.{container}"
    if container == "parquet":
        pq.write_table(table, path, row_group_size=40)
    elif container == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 40)
    else:
        write_jsonl(path, records)
    source = records if container == "memory" else path
    assert re.search(r"151\b.*column 'scans'", refusal(prepare, source, workers=1))
    assert named(prepare(source, workers=1, columns={"scans": None})) == {"id": 151, "scans": 1}


@pytest.mark.parametrize("name", ["split", "part"])
@pytest.mark.parametrize("sides", [("train", "test"), ("validation", "Train")])
def test_both_sides_of_a_split_never_make_one_store_unasked(name, sides, prepare, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [TEXT | {name: sides[0]}] * 150 + [TEXT | {name: sides[1]}] * 50)
    message = refusal(prepare, path, workers=1, part_bytes=1024)
    assert "line 151" in message and f"metadata=['{name}']" in message
    assert prepare(path, metadata=[name]).metadata(name).tolist().count(sides[1]) == 50


def test_a_record_whose_text_is_in_another_column_is_not_taken_for_empty(prepare):
    assert "Record 2 of the input: column 'body'" in refusal(prepare, [TEXT, {"text": None, "body": "Hello there"}])
    assert len(prepare([TEXT, {"text": "", "image": "pear.png"}])) == 1


def test_keys_without_end_keep_the_account_small(prepare):
    account = named(prepare([TEXT | {f"k{'x' * (index % 90)}{index}": "a"} for index in range(3000)]))
    assert len(account) < 60 and sum(account.values()) == 3000


@pytest.mark.parametrize(
    ("name", "good", "bad", "notice"),
    [
        ("label", True, False, "undesirable_answers"),
        ("label", "True", "False", "undesirable_answers"),
        ("label", "desirable", "undesirable", "undesirable_answers"),
        ("kto_tag", 1, 0, "undesirable_answers"),
        ("train", True, False, "marked_records"),
        ("loss_weight", 1.0, 0.0, "marked_records"),
        ("Do not train", "0", "1", "marked_records"),
        ("masked", None, True, "marked_records"),
    ],
)
def test_refused_records_are_left_out_and_counted(name, good, bad, notice, prepare):
    records = [ANSWER | {name: good}] * 100 + [{"prompt": "Sky?", "completion": " Green", name: bad}]
    store = prepare(records)
    assert set(texts(store)) == {"Sky? Blue"} and store.stats[notice] == 1
    assert len(store.warnings) == 1 and not named(store)
    kept = prepare(records, columns={"label" if notice == "undesirable_answers" else name: None})
    assert len(kept) == 101 and not kept.warnings


def test_any_column_can_be_named_to_judge_the_answers(prepare):
    assert len(prepare([ANSWER | {"ok": 1}, ANSWER | {"ok": 0}], columns={"label": "ok"})) == 1
    with pytest.raises(bw.BatchwrightError, match=r"Record 2 .*'ok' .*neither true nor false"):
        prepare([ANSWER | {"ok": 1}, ANSWER | {"ok": 7}], columns={"label": "ok"})


@pytest.mark.slow
def test_real_files_with_labels_and_images(byte_level, shared_data, prepare):
    tokenizer = byte_level(eos_token="</s>", chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    store = prepare(shared_data / "layouts" / "kto_en_demo.json", tokenizer, workers=1)
    assert (len(store), store.stats["schema"], store.stats["undesirable_answers"]) == (150, "chat", 150)
    assert "record 1: column 'images'" in refusal(prepare, shared_data / "layouts" / "mllm_demo.json", tokenizer)


@pytest.mark.parametrize(
    "borders", [{"seq_lengths": [3, 2]}, {"position_ids": [0, 1, 2, 0, 1]}, {"position_ids": [1, 2, 3, 0, 1]}]
)
def test_ids_that_were_packed_elsewhere_are_cut_into_their_documents(borders, prepare):
    record = {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 1, 1, 0, 1], "id": "a"} | borders
    store = prepare([record], None, metadata=["id"])
    assert documents(store) == [[5, 6, 7], [8, 9]] and documents(store, "loss_mask") == [[0, 1, 1], [0, 1]]
    assert store.stats["unpacked_records"] == 1 and store.metadata("id").tolist() == ["a", "a"]
    assert len(prepare([record], None, columns=dict.fromkeys(borders))) == 1
    with pytest.raises(bw.BatchwrightError, match=f"Record 1 .*{next(iter(borders))}"):
        prepare([{"input_ids": [5, 6]} | borders], None)


def test_a_mask_beside_the_starts_of_packed_documents_marks_the_token_before_each_target(prepare):
    record = {"input_ids": [11, 12, 13, 2, 21, 22, 2], "loss_mask": [0, 1, 1, 0, 1, 1, 0], "seq_start_id": [0, 4]}
    store = prepare([record], None)
    assert documents(store) == [[11, 12, 13, 2], [21, 22, 2]] and not store.warnings
    assert [item["input_ids"][item["loss_mask"]].tolist() for item in store] == [[13, 2], [22, 2]]
    assert "marks the last" in refusal(prepare, [record | {"loss_mask": [0, 0, 1, 1, 0, 1, 1]}], None)


def test_the_positions_of_padding_are_no_borders(prepare):
    store = prepare([{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "position_ids": [0, 0, 1, 0]}], None)
    assert documents(store) == [[5, 6]]


@pytest.mark.slow
def test_messages_as_json_after_many_plain_prompts_are_refused_and_the_advice_works(tmp_path, hub_tokenizer):
    late = {"prompt": '[{"role": "user", "content": "Late?"}]', "completion": " Yes."}
    records = [*[{"prompt": '{"sum": [1, 2]}', "completion": " 3"}] * 100, late]
    options = {"tokenizer": hub_tokenizer(SMOL), "quiet": True}
    with pytest.raises(bw.BatchwrightError, match=r"Record 101 .*chat_template='default'"):
        bw.prepare(records, tmp_path / "plain", **options)
    chats = bw.prepare(records, tmp_path / "chats", chat_template="default", **options)
    assert "user\nLate?<|im_end|>" in options["tokenizer"].decode(chats[100]["input_ids"])
