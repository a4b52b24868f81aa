"""Every column is used, carries nothing, or is named; and marks that say "do not train" are obeyed."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SMOL, documents, texts, write_jsonl

import batchwright as bw

TEXT, ANSWER = {"text": "Hello."}, {"prompt": "Sky?", "completion": " Blue"}
PROSE = "This is a sentence of more than just a few words."


def named(store):
    return {entry["name"]: (entry["notice"], entry["count"]) for entry in store.stats.get("ignored", [])}


@pytest.mark.parametrize(
    ("record", "extra", "notice"),
    [
        (TEXT, {"label": 0}, "unused_labels"),
        (TEXT, {"images": ["pear.jpg"]}, "unused_media"),
        (TEXT, {"role": "prompter"}, "unused_speakers"),
        (TEXT, {"train": False}, "unused_marks"),
        (TEXT, {"Begründung": PROSE}, "unused_texts"),
        (TEXT, {"正文": "这是一个相当长的句子，其中没有任何空格，但它显然是一段正文。"}, "unused_texts"),
        (TEXT, {"system": "Be brief."}, "unused_chat_columns"),
        (ANSWER, {"context": "At noon"}, "unused_texts"),
        (ANSWER, {"Complex_CoT": "Look up"}, "unused_texts"),
        (ANSWER, {"response_rejected": "Green"}, "unused_rejected"),
        (ANSWER, {"weight": 0.5}, "unused_marks"),
        (ANSWER, {"label": 0}, "unused_labels"),
        (ANSWER, {"history": [["Hi", "Yo"]]}, "unused_chat_columns"),
        ({"input_ids": [1, 2]}, {"cu_seqlens": [0, 1, 2]}, "unused_borders"),
    ],
)
def test_content_gives_a_warning_until_it_is_kept_or_dismissed(record, extra, notice, prepare):
    [name] = extra
    store = prepare([record, record | extra, record | extra])
    assert named(store) == {name: (notice, 2)} and store.stats[notice] == 2
    [warning] = store.warnings
    assert f"columns={{{name!r}: None}}" in warning
    dismissed = prepare([record, record | extra, record | extra], columns={name: None})
    assert not dismissed.warnings and dismissed.fingerprint == store.fingerprint
    if name != "history":
        kept = prepare([record | extra], metadata=[name])
        assert not kept.warnings and not named(kept)


def test_ids_dates_scores_and_repeats_carry_nothing(prepare):
    extra = {"id": 1, "promptId": PROSE, "created_at": datetime.date(2020, 1, 1), "url": "a b", "quality_score": 0.5}
    extra |= {"Unnamed: 0": 1, "num_tokens": 3, "input": "", "images": [], "context": float("nan"), "question": "Sky?"}
    store = prepare([ANSWER | extra | {"label": True, "weight": 1, "masked": False}])
    assert not store.warnings and not named(store)


def test_other_columns_are_named_in_the_summary_without_a_warning(tmp_path, capsys, recwarn):
    record = TEXT | {"title": PROSE, "lang": "en", "speaker": "Lincoln", "sentence": 3, "loss": 2.5}
    store = bw.prepare([record], tmp_path, tokenizer="bytes")
    assert named(store) == dict.fromkeys(["lang", "loss", "sentence", "speaker", "title"], (None, 1))
    assert "'lang', 'loss', 'sentence', 'speaker', 'title'" in capsys.readouterr().err and not recwarn.list


@pytest.mark.parametrize("container", ["memory", "jsonl", "parquet", "arrow"])
def test_every_container_gives_the_same_account(container, prepare, tmp_path):
    blank = TEXT | {"id": 1, "lang": "en", "images": [], "label": None, "empty": None, "odd": PROSE}
    records = [blank] * 150 + [blank | {"images": ["a.jpg", "b.jpg"], "label": 1}]
    table, path = pa.Table.from_pylist(records), tmp_path / f"in.{container}"
    if container == "parquet":
        pq.write_table(table, path, row_group_size=40)
    elif container == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 40)
    else:
        write_jsonl(path, records)
    assert named(prepare(records if container == "memory" else path, workers=1)) == {
        "images": ("unused_media", 1),
        "label": ("unused_labels", 1),
        "lang": (None, 151),
        "odd": ("unused_texts", 151),
    }


def test_keys_without_end_keep_the_account_small(prepare):
    records = [TEXT | {f"k{'x' * (index % 90)}{index}": "a"} for index in range(3000)]
    account = named(prepare([*records, TEXT | {"label": 1}]))
    assert len(account) < 60 and sum(count for _, count in account.values()) == 3001
    assert account["label"] == ("unused_labels", 1)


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


def test_a_label_of_a_pair_is_no_verdict(prepare):
    store = prepare([{"prompt": "a", "chosen": "b", "rejected": "c", "label": False}])
    assert len(store) == 1 and store.stats["unused_labels"] == 1


def test_real_files_with_labels_and_images(byte_level, shared_data, prepare):
    tokenizer = byte_level(eos_token="</s>", chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    store = prepare(shared_data / "layouts" / "kto_en_demo.json", tokenizer, workers=1)
    assert (len(store), store.stats["schema"], store.stats["undesirable_answers"]) == (150, "chat", 150)
    store = prepare(shared_data / "layouts" / "mllm_demo.json", tokenizer)
    assert named(store) == {"images": ("unused_media", 6)}


@pytest.mark.parametrize("borders", [{"seq_lengths": [3, 2]}, {"position_ids": [0, 1, 2, 0, 1]}])
def test_ids_that_were_packed_elsewhere_are_cut_into_their_documents(borders, prepare):
    record = {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 1, 1, 0, 1], "id": "a"} | borders
    store = prepare([record], None, metadata=["id"])
    assert documents(store) == [[5, 6, 7], [8, 9]] and documents(store, "loss_mask") == [[0, 1, 1], [0, 1]]
    assert store.stats["unpacked_records"] == 1 and store.metadata("id").tolist() == ["a", "a"]
    assert len(prepare([record], None, columns=dict.fromkeys(borders))) == 1
    with pytest.raises(bw.BatchwrightError, match=f"Record 1 .*{next(iter(borders))}"):
        prepare([{"input_ids": [5, 6]} | borders], None)


def test_the_positions_of_padding_are_no_borders(prepare):
    store = prepare([{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "position_ids": [0, 0, 1, 0]}], None)
    assert documents(store) == [[5, 6]]


def test_messages_as_json_after_many_plain_prompts_are_counted_and_the_advice_works(tmp_path, hub_tokenizer):
    late = {"prompt": '[{"role": "user", "content": "Late?"}]', "completion": " Yes."}
    records = [*[{"prompt": '{"sum": [1, 2]}', "completion": " 3"}] * 100, late]
    options = {"tokenizer": hub_tokenizer(SMOL), "quiet": True}
    with pytest.warns(bw.BatchwrightWarning, match="1 prompt is the JSON of messages"):
        bw.prepare(records, tmp_path / "plain", **options)
    chats = bw.prepare(records, tmp_path / "chats", chat_template="default", **options)
    assert "user\nLate?<|im_end|>" in options["tokenizer"].decode(chats[100]["input_ids"])
