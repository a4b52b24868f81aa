"""Tagging, question answering, unpaired preferences, lists of texts, and classes of chats and ids."""

import json

import numpy as np
import pytest
from support import BERT, ROBERTA, T5, documents, write_jsonl

import batchwright as bw

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
CHAT = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("QARB")]
CONTEXT = "The café is in Zürich, not in Bern."
ANSWER = {"id": "q1", "question": "Where?", "context": CONTEXT, "answers": {"text": ["Zürich"], "answer_start": [15]}}


def text_of(ids):
    return bytes(ids[ids < 256].tolist()).decode()


def sentences_in(path):
    blocks = (block for block in path.read_text().replace("\n\t\n", "\n\n").split("\n\n") if block.strip())
    return [list(zip(*(line.split("\t") for line in block.strip("\n").split("\n")), strict=True)) for block in blocks]


def tagged(document):
    """Each word's text with its tag."""
    assert document["word_ids"][document["word_starts"]].tolist() == list(range(len(document["label"])))
    return [(text_of(document["input_ids"][document["word_ids"] == n]), tag) for n, tag in enumerate(document["label"])]


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_words_get_the_tokenizers_word_ids(name, hub_tokenizer, shared_data, prepare):
    from transformers import AutoTokenizer

    path = shared_data / "tagging" / "emerging.dev.conll"
    store, sentences = prepare(path, hub_tokenizer(name), workers=1), sentences_in(path)
    assert (len(store), store.stats["schema"]) == (1009, "token_classification")
    assert sum(int(document["word_starts"].sum()) for document in store) == 15_733
    reference = AutoTokenizer.from_pretrained(name, add_prefix_space=True) if name == ROBERTA else hub_tokenizer(name)
    encoded, without_tokens = reference([list(words) for words, _ in sentences], is_split_into_words=True), 0
    for index, (document, (words, tags)) in enumerate(zip(store, sentences, strict=True)):
        expected = [-1 if word is None else word for word in encoded.word_ids(index)]
        lacking = set(range(len(words))) - set(expected)
        kept, without_tokens = ~np.isin(document["word_ids"], list(lacking)), without_tokens + len(lacking)
        assert document["word_ids"][kept].tolist() == expected and document["label"] == list(tags)
        assert document["input_ids"][kept].tolist() == encoded["input_ids"][index]
    assert store.stats.get("words_without_tokens", 0) == without_tokens


@pytest.mark.slow
def test_every_word_of_a_real_file_has_one_label_also_one_without_tokens(hub_tokenizer, shared_data, prepare):
    tokenizer = hub_tokenizer(BERT)
    store = prepare(shared_data / "tagging" / "wnut17train.conll", tokenizer, workers=1)
    assert len(store) == 3394 and len(store.label_names) == 13
    assert sum(int(row["word_starts"].sum()) for row in store) == sum(len(row["label"]) for row in store) == 62_730
    [row] = prepare([{"words": ["a", "\u200b", "b"], "tags": ["O", "X", "O"]}], tokenizer)
    assert row["word_ids"].tolist() == [-1, 0, 1, 2, -1] and row["input_ids"][2] == tokenizer.unk_token_id


@pytest.mark.parametrize(
    "record",
    [
        {"words": ["Ann", "ran"], "tags": ["B", "-"]},
        {"id": 1, "tokens": np.array(["Ann", "ran"]), "ner_tags": "['B' '-']", "pos": ["NN", "VB"]},
        {"text": "Ann ran", "tags": "B -"},
    ],
)
def test_words_and_tags_are_read_as_people_save_them(record, prepare):
    store = prepare([record], schema="token_classification")
    assert tagged(store[0]) == [(" Ann", "B"), (" ran", "-")] and store.label_names == ("-", "B")


@pytest.mark.slow
def test_tags_are_numbered_by_the_whole_input_or_by_what_declares_them(prepare, tmp_path):
    import datasets

    rows = [{"words": ["a"], "tags": ["O"]}] * 200 + [{"words": ["b"], "tags": ["B"]}]
    store = prepare(write_jsonl(tmp_path / "in.jsonl", rows), workers=1, part_bytes=1024)
    assert store.label_names == ("B", "O")
    [path] = bw.export(store, tmp_path / "out.parquet", format="parquet")
    assert prepare(path).fingerprint == store.fingerprint
    with pytest.raises(bw.InputError, match=r"Record 201 .*'B' is not one of label_names"):
        prepare(rows, label_names=["O", "I"])
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=["O", "B"])),
    }
    declared = prepare(
        datasets.Dataset.from_list([{"tokens": ["a", "b"], "ner_tags": [1, 0]}], datasets.Features(features))
    )
    assert declared.label_names == ("O", "B") and declared[0]["label"] == ["B", "O"]
    assert prepare([{"words": ["a", "b"], "tags": ["10", "2"]}])[0]["label"] == [10, 2]


@pytest.mark.parametrize(
    "spans",
    [
        [[0, 7, "PER"], [15, 21, "LOC"]],
        [{"start": 15, "end": 21, "label": "LOC", "text": "Zürich"}, {"start": 0, "end": 8, "labels": ["PER"]}],
    ],
)
def test_spans_become_tags_and_cut_the_words_that_they_end_in(spans, prepare):
    rows = [{"text": "Ann Lee is in, Zürichsee", "spans": spans}, {"text": "No one", "spans": []}]
    first, second = prepare(rows, schema="token_classification")
    assert tagged(first) == [
        *[("Ann", "B-PER"), (" Lee", "I-PER"), (" is", "O"), (" in", "O"), (",", "O")],
        *[(" Zürich", "B-LOC"), ("see", "O")],
    ]
    assert second["label"] == ["O", "O"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_a_text_with_spans_has_the_tokenizers_ids_and_words(name, hub_tokenizer, prepare):
    tokenizer, text = hub_tokenizer(name), "Ann Quixotical lives in Zürich now"
    rows = [{"text": text, "entities": [[0, 14, "PER"], [24, 30, "LOC"]]}]
    rows.append({"text": f"a {tokenizer.pad_token} Ann", "entities": [[8, 11, "PER"]]})
    row, spelling = prepare(rows, tokenizer, schema="token_classification")
    expected = tokenizer(text)
    assert row["input_ids"].tolist() == expected["input_ids"]
    assert row["word_ids"].tolist() == [-1 if word is None else word for word in expected.word_ids()]
    assert row["label"] == ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]
    assert tokenizer.pad_token_id not in spelling["input_ids"] and spelling["label"][-2:] == ["O", "B-PER"]


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        ({"words": ["a"], "tags": ["O"]}, {"tags": ["O", "O"]}, "2 tags for 1 words"),
        ({"words": ["a"], "tags": ["O"]}, {"tags": [None]}, "the tag None"),
        ({"text": "ab", "spans": []}, {"spans": [[1, 3, "X"]]}, "no span of 2 characters"),
        ({"text": "ab", "spans": []}, {"spans": [[0, 2, "X"], [1, 2, "Y"]]}, "shares a token"),
        ({"text": "ab", "spans": []}, {"spans": [{"start": 0, "end": 1, "label": "X", "text": "b"}]}, "is 'a'"),
        ({"text": "ab", "spans": []}, {"spans": [[0, 1]]}, "a label"),
        (ANSWER, {"answers": {"text": ["Zürich"], "answer_start": [14]}}, "'q1'.*not at its offset 14"),
        (ANSWER, {"answers": [{"text": "Bern", "answer_start": 30}, {"text": "Rome", "answer_start": 0}]}, "'Rome'"),
        (ANSWER, {"answers": "in"}, "2 times"),
        (ANSWER, {"context": ""}, "'context' is empty"),
    ],
)
def test_a_bad_record_names_its_place(good, bad, words, prepare):
    rows, schema = [good, good | bad, good], "question_answering" if good is ANSWER else "token_classification"
    with pytest.raises(bw.InputError, match=f"Record 2 .*{words}"):
        prepare(rows, schema=schema)
    assert len(prepare(rows, schema=schema, on_error="skip")) == 2


def answer_of(document, context):
    first, last = document["answer_span"]
    return context[document["offset_mapping"][first, 0] : document["offset_mapping"][last, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "language"), [("google-bert/bert-base-multilingual-cased", "zh"), (ROBERTA, "en")])
def test_questions_have_the_tokenizers_ids_and_offsets(name, language, hub_tokenizer, shared_data, prepare):
    path, tokenizer = shared_data / "qa" / f"xquad.{language}.json", hub_tokenizer(name)
    store = prepare(path, tokenizer, schema="question_answering", metadata=["title", "id"], workers=1)
    paragraphs = [paragraph for article in json.loads(path.read_text())["data"] for paragraph in article["paragraphs"]]
    asked = [(question, paragraph["context"]) for paragraph in paragraphs for question in paragraph["qas"]]
    assert len(store) == 1190 and store.metadata("id").tolist() == [question["id"] for question, _ in asked]
    assert store.metadata("context").tolist() == [context for _, context in asked]
    encoded = tokenizer([question["question"] for question, _ in asked], [context for _, context in asked])
    for document, expected, (question, context) in zip(store, encoded.encodings, asked, strict=True):
        in_context, answer = np.array(expected.sequence_ids) == 1, question["answers"][0]
        assert document["input_ids"].tolist() == expected.ids
        assert (document["offset_mapping"][~in_context] == -1).all()
        assert (document["offset_mapping"] == expected.offsets)[in_context].all()
        assert document["answer_span"][0] == expected.char_to_token(answer["answer_start"], 1)
        assert answer["text"].strip() in answer_of(document, context)


def test_answers_are_read_flat_or_nested_and_may_be_lacking(prepare, tmp_path):
    (tmp_path / "in.csv").write_text(f'id,question,context,answer,answer_start\nq1,Where?,"{CONTEXT}",Zürich,15\n')
    question = {"id": "q1", "question": "Where?", "answers": [{"text": "Zürich", "answer_start": 15}]}
    nested = {"title": "T", "paragraphs": [{"context": CONTEXT, "qas": [question]}]}
    with pytest.raises(bw.InputError, match="give schema='question_answering'"):
        prepare([nested])
    flat = prepare([ANSWER], schema="question_answering")
    assert answer_of(flat[0], CONTEXT) == "Zürich" and flat.metadata("answers").tolist() == [["Zürich"]]
    for source in ([nested], [{"data": [nested]}], [ANSWER | {"answers": "Zürich"}], tmp_path / "in.csv"):
        assert prepare(source, schema="question_answering").fingerprint == flat.fingerprint
    lacking = [ANSWER | {"answers": cell} for cell in ([], {"text": [], "answer_start": []}, None)]
    assert [row["answer_span"] for row in prepare(lacking, schema="question_answering")] == [[], [], None]


def test_answers_and_offsets_are_read_as_pandas_saves_numbers(prepare, tmp_path):
    (tmp_path / "in.csv").write_text("question,context,answer,answer_start\nWhen?,In 1831,1831,3.0\nWho?,In 1831,,\n")
    records = [{"question": "When?", "context": "In 1831", "answer": 1831, "answer_start": 3.0}]
    answered, unanswered = prepare(tmp_path / "in.csv", schema="question_answering")
    [typed] = prepare(records, schema="question_answering")
    assert answer_of(answered, "In 1831") == answer_of(typed, "In 1831") == "1831" and unanswered["answer_span"] == []


def test_one_odd_sentence_changes_no_other(prepare):
    plain = {"words": ["a", "1"], "tags": ["O", "B"]}
    expected = prepare([plain] * 2).fingerprint
    for odd in ({"words": ["a", 1]}, {"words": ("a", b"1")}, {"tags": ["O", np.str_("B")]}, {"tags": "O B"}):
        assert prepare([plain, plain | odd]).fingerprint == expected


def test_unpaired_preferences_keep_both_kinds_and_judge_the_last_reply(prepare, tmp_path):
    rows = [
        {"prompt": "Sky?", "completion": " Blue", "label": 1},
        {"prompt": "Sky?", "completion": " Red", "label": "false"},
    ]
    chats = [{"messages": CHAT, "kto_tag": False}]
    store = prepare(rows, schema="unpaired_preference")
    [chat] = prepare(chats, schema="unpaired_preference", chat_template=TEMPLATE)
    found = [(text_of(row["input_ids"][row["loss_mask"]]), row["desirable"]) for row in (*store, chat)]
    assert found == [(" Blue", True), (" Red", False), ("B.", False)] and not store.warnings
    assert prepare(bw.export(store, tmp_path / "out.parquet", format="parquet")).fingerprint == store.fingerprint
    with pytest.raises(bw.InputError, match=r"Record 3 .*neither true nor false"):
        prepare([*rows, rows[0] | {"label": None}], schema="unpaired_preference")


def test_a_role_of_texts_may_hold_a_list(prepare):
    rows = [
        {"pos": ["Blue"], "query": "Sky?", "neg": neg, "type": "normal", "tags": ["x"]}
        for neg in (["Green", "Red"], [])
    ]
    store = prepare(rows, schema="texts")
    assert list(store[0]) == ["query_input_ids", "pos_input_ids", "neg_input_ids", "pos_lengths", "neg_lengths"]
    assert [(text_of(row["neg_input_ids"]), row["neg_lengths"]) for row in store] == [("GreenRed", [5, 3]), ("", [])]
    each = prepare(rows[:1], schema="texts", columns={"query": "query", "pos": "pos[0]", "neg": "neg[]"})
    assert documents(each, "neg_input_ids") == [list(b"Green"), list(b"Red")]
    with pytest.raises(bw.ArgumentError, match=r"all hold lists.*'neg\[\]'"):
        prepare([{"neg": ["a"]}], schema="texts")


def test_a_chat_may_have_a_class(prepare):
    rows = [{"messages": CHAT[:length], "label": label} for length, label in ((1, "safe"), (2, "rude"))]
    store = prepare(rows, schema="classification", chat_template=TEMPLATE)
    assert [(text_of(row.pop("input_ids")), row) for row in store] == [
        ("<user>Q.", {"label": "safe"}),
        ("<user>Q.<assistant>A.", {"label": "rude"}),
    ]
    assert store.label_names == ("rude", "safe") and store.stats["schema"] == "classification"


@pytest.mark.parametrize("name", ["label", "labels"])
@pytest.mark.parametrize("schema", ["auto", "classification"])
def test_ids_may_have_a_class(name, schema, prepare):
    [row] = prepare([{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], name: 1}], None, schema=schema)
    assert row.pop("input_ids").tolist() == [5, 6] and row == {"label": 1}


@pytest.mark.slow
def test_an_export_with_labels_prepares_back(hub_tokenizer, prepare, tmp_path):
    rows = [{"text": "a b c d e f", "text_pair": "g h", "label": label} for label in ("yes", "no", None)]
    store = prepare(rows, hub_tokenizer(BERT), schema="classification", label_names=["yes", "no"])
    [path] = bw.export(store, tmp_path / "out.parquet", format="parquet")
    assert prepare(path, None).fingerprint == store.fingerprint
    with pytest.warns(bw.BatchwrightWarning, match="Truncated"):
        cut = [bw.pad(each, 7, overflow="truncate") for each in (store, prepare(path, hub_tokenizer(BERT)))]
    first, second = (next(iter(bw.Loader(data, 3, shuffle=False))) for data in cut)
    np.testing.assert_equal(first, second)
