"""Tags and answers from files to batches and back, against the tokenizer's own way and with trained models."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import BERT, ROBERTA, T5

import batchwright as bw

NER, SQUAD = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"
SENTENCES = [
    [("Angela", "B-PER"), ("Merkel", "I-PER"), ("visited", "O"), ("Ouagadougou", "B-LOC"), (".", "O")],
    [("Siemens", "B-ORG"), ("unapologetically", "O"), ("left", "O"), ("Munich", "B-LOC")],
    [("It", "O"), ("rains", "O")],
]
RECORDS = [{"words": [word for word, _ in pairs], "tags": [tag for _, tag in pairs]} for pairs in SENTENCES]
FILLER = "The weather was mild, and nothing of note happened on that day. "
CONTEXT = FILLER * 3 + "The bridge was designed by Isambard Brunel in 1831. " + FILLER * 2
ANSWERS = {"Who designed the bridge?": "Isambard Brunel", "In which year was the old bridge designed?": "1831"}
QUESTIONS = [
    {"question": question, "context": CONTEXT, "answers": {"text": [text], "answer_start": [CONTEXT.index(text)]}}
    for question, text in ANSWERS.items()
]


def prepare(records, out, tokenizer, schema):
    return bw.prepare(records, out, tokenizer=tokenizer, schema=schema, workers=1, quiet=True)


def tokenizers_windows(tokenizer, records, length, stride):
    pairs = [record["question"] for record in records], [record["context"] for record in records]
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True, "padding": True}
    return tokenizer(*pairs, truncation="only_second", max_length=length, stride=length - stride, **options)


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_each_word_has_its_tag_where_the_tokenizers_word_ids_put_it(name, hub_tokenizer, tmp_path):
    tokenizer = hub_tokenizer(name, **({"add_prefix_space": True} if name == ROBERTA else {}))
    store = prepare(RECORDS, tmp_path, tokenizer, "token_classification")
    batch = bw.Loader(bw.pad(store), 3, shuffle=False)[0]
    expected = tokenizer([record["words"] for record in RECORDS], is_split_into_words=True, padding=True)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    for row, record in enumerate(RECORDS):
        words = expected.word_ids(row)
        firsts = [word is not None and words.index(word) == place for place, word in enumerate(words)]
        tags = [
            store.label_names.index(record["tags"][w]) if first else -100
            for w, first in zip(words, firsts, strict=True)
        ]
        assert batch["labels"][row].tolist() == tags
    in_windows = bw.Loader(bw.windows(store, 4, stride=2), 64, shuffle=False)[0]["labels"]
    assert in_windows[in_windows >= 0].tolist() == batch["labels"][batch["labels"] >= 0].tolist()


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_windows_and_answers_are_the_tokenizers_overflow_and_offsets(name, hub_tokenizer, tmp_path):
    tokenizer = hub_tokenizer(name)
    data = bw.windows(prepare(QUESTIONS, tmp_path, tokenizer, "question_answering"), 32, stride=26)
    batch, expected = bw.Loader(data, len(data), shuffle=False)[0], tokenizers_windows(tokenizer, QUESTIONS, 32, 26)
    for key in expected.keys() & {"input_ids", "attention_mask", "token_type_ids"}:
        assert batch[key].tolist() == expected[key], key
    assert data.stats["tokens"] == batch["attention_mask"].sum()
    for row, number in enumerate(expected["overflow_to_sample_mapping"]):
        [text], [start] = QUESTIONS[number]["answers"].values()
        ends = [expected.char_to_token(row, character, 1) for character in (start, start + len(text) - 1)]
        assert [batch["start_positions"][row], batch["end_positions"][row]] == ([0, 0] if None in ends else ends)
    assert 0 < np.count_nonzero(batch["start_positions"]) < len(data)

    # A model that points exactly at the labels.
    logits = [np.eye(32)[batch[key]] for key in ("start_positions", "end_positions")]
    assert [answer["text"] for answer in bw.best_answers(data, *logits, allow_none=True)] == list(ANSWERS.values())
    at_first_token = np.eye(32)[np.zeros(len(data), int)]
    assert bw.best_answers(data, at_first_token, at_first_token, allow_none=True)[0]["start"] is None
    with pytest.raises(bw.BatchwrightError, match="one vector of each for each row"):
        bw.best_answers(data, logits[0][1:], logits[1])


def test_show_marks_tags_and_answers(hub_tokenizer, tmp_path, capsys):
    tagged = prepare(RECORDS, tmp_path / "tags", hub_tokenizer(BERT), "token_classification")
    asked = prepare(QUESTIONS, tmp_path / "answers", hub_tokenizer(BERT), "question_answering")
    for data in (tagged, bw.pack(tagged, 32), asked, bw.pad(asked)):
        bw.show(data)
    text = capsys.readouterr().out
    assert text.count("⦃B-PER:  angela⦄") == text.count("⟦ 1831⟧") == 2, text
    for store in (tagged, asked):
        assert bw.report(store, 512, tmp_path / "page.html")["warnings"] == {}


@pytest.mark.slow
@torch.no_grad()
def test_a_trained_tagger_predicts_on_packed_rows_what_it_does_on_its_tokenizers(hub_tokenizer, tmp_path):
    tokenizer, model = hub_tokenizer(NER), transformers.AutoModelForTokenClassification.from_pretrained(NER)
    loader = bw.Loader(
        bw.pack(prepare(RECORDS, tmp_path, tokenizer, "token_classification"), 32), 1, model=model, with_ids=True
    )
    [batch] = loader
    documents = batch.pop("document_ids")[0]
    del batch["source_ids"]
    logits, labels = model(**batch).logits[0], batch["labels"][0]
    for number, record in enumerate(RECORDS):
        alone = model(**tokenizer(record["words"], is_split_into_words=True, return_tensors="pt")).logits[0]
        torch.testing.assert_close(logits[documents == number], alone, atol=1e-3, rtol=1e-3)
    # The labels have the model's numbers, so it gets them right.
    assert logits.argmax(-1)[labels >= 0].tolist() == labels[labels >= 0].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the unknown token")
@torch.no_grad()
def test_a_trained_reader_answers_what_it_does_on_its_tokenizers_windows(hub_tokenizer, shared_data, tmp_path):
    tokenizer, model = hub_tokenizer(SQUAD), transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD)
    paragraph = json.loads((shared_data / "qa/xquad.en.json").read_bytes())["data"][0]["paragraphs"][0]
    records = [{"question": entry["question"], "context": paragraph["context"]} for entry in paragraph["qas"][:2]]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    store = prepare(tmp_path / "squad.json", tmp_path / "store", tokenizer, "question_answering")
    data = bw.windows(store[:2], 128, stride=96)
    [batch] = bw.Loader(data, 64, shuffle=False, model=model)
    outputs = model(**batch)
    answers = bw.best_answers(data, outputs.start_logits, outputs.end_logits)

    expected, best = tokenizers_windows(tokenizer, records, 128, 96), {}
    theirs = model(torch.tensor(expected["input_ids"]), torch.tensor(expected["attention_mask"]))
    for row, number in enumerate(expected["overflow_to_sample_mapping"]):
        starts, ends, offsets = (
            theirs.start_logits[row].tolist(),
            theirs.end_logits[row].tolist(),
            expected["offset_mapping"][row],
        )
        inside = [place for place, text in enumerate(expected.sequence_ids(row)) if text == 1]
        spans = [(starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a in inside for b in inside if 0 <= b - a < 30]
        best[number] = max([*spans, best.get(number, spans[0])])
    assert len(data) > 2
    assert [(answer["start"], answer["end"]) for answer in answers] == [span[1:] for span in best.values()]
    assert answers[0]["text"] == paragraph["qas"][0]["answers"][0]["text"]
