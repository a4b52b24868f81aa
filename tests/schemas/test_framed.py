"""`classification`, `seq2seq`, `prompt` and `texts`, against the tokenizers themselves."""

import copy
import csv

import pytest
from support import BERT, ROBERTA, T5, documents
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import batchwright as bw

FIRSTS = ["A short one.", " Café  déjà vu\n", "x", "It is 5 o'clock, isn't it?"]
SECONDS = ["Another.", "naïve ", " ", "y " * 40]


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_texts_and_pairs_equal_the_tokenizers_own(name, hub_tokenizer, prepare):
    tokenizer = hub_tokenizer(name)
    records = [{"premise": a, "hypothesis": b, "label": 1} for a, b in zip(FIRSTS, SECONDS, strict=True)]
    store, expected = prepare(records, tokenizer, schema="classification"), tokenizer(FIRSTS, SECONDS)
    assert documents(store) == expected["input_ids"]
    assert ("token_type_ids" in store[0]) == ("token_type_ids" in expected)
    if name == BERT:
        assert documents(store, "token_type_ids") == expected["token_type_ids"]
    alone = tokenizer(FIRSTS, add_special_tokens=False)["input_ids"]
    assert store.metadata("first_length").tolist() == list(map(len, alone))


@pytest.mark.slow
@pytest.mark.parametrize("load", [lambda hub: hub(T5), lambda hub: ByT5Tokenizer()], ids=["fast", "python"])
def test_sources_and_targets_equal_the_tokenizers_own(load, hub_tokenizer, prepare):
    tokenizer = load(hub_tokenizer)
    records = [{"source": a, "target": b} for a, b in zip(FIRSTS, reversed(FIRSTS), strict=True)]
    store, expected = prepare(records, tokenizer, schema="seq2seq"), tokenizer(FIRSTS, text_target=FIRSTS[::-1])
    assert documents(store, "source_input_ids") == expected["input_ids"]
    assert documents(store, "target_input_ids") == expected["labels"]


class Translating(PreTrainedTokenizerFast):
    """It opens each text with its language, as those of mBART and NLLB do."""

    def open_with(self, language):
        tokens = [(token, self.convert_tokens_to_ids(token)) for token in (language, "</s>")]
        template = processors.TemplateProcessing(single=f"{language} $A </s>", special_tokens=tokens)
        self.backend_tokenizer.post_processor = template

    def _switch_to_input_mode(self):
        self.open_with("en")

    def _switch_to_target_mode(self):
        self.open_with(self.target_language)


@pytest.fixture
def translating():
    vocabulary = {word: index for index, word in enumerate(["?", "</s>", "en", "de", "fr", "yes", "ja"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = Translating(tokenizer_object=backend, eos_token="</s>")
    tokenizer.target_language = "de"
    tokenizer.open_with("en")
    return tokenizer


def test_a_target_gets_its_own_language_and_another_is_no_reuse(translating, tmp_path):
    def run():
        records = [{"source": "yes", "target": "ja"}]
        return bw.prepare(records, tmp_path, tokenizer=translating, schema="seq2seq", quiet=True)

    assert {key: ids.tolist() for key, ids in run()[0].items()} == {
        "source_input_ids": [2, 5, 1],
        "target_input_ids": [3, 6, 1],
    }
    translating.target_language = "fr"
    with pytest.raises(bw.BatchwrightError, match="holds a store already"):
        run()


def test_a_tokenizer_whose_framing_depends_on_the_text_is_refused(translating, prepare, monkeypatch):
    usual = Translating.__call__

    def call(self, text=None, **options):
        found = usual(self, text, **options)
        if text == ["yes"] and options["add_special_tokens"]:
            found["input_ids"][0].append(0)
        return found

    monkeypatch.setattr(Translating, "__call__", call)
    with pytest.raises(bw.BatchwrightError, match=r"same tokens around each, as for \['yes'\]"):
        prepare([{"text": "yes", "label": 0}], translating, schema="classification")


@pytest.mark.slow
def test_the_users_truncation_is_neither_applied_nor_lost(hub_tokenizer, prepare):
    tokenizer = copy.deepcopy(hub_tokenizer(BERT))
    tokenizer.backend_tokenizer.enable_truncation(4)
    store = prepare([{"text": FIRSTS[3], "label": 0}], tokenizer, schema="classification")
    assert documents(store) == [hub_tokenizer(BERT)(FIRSTS[3])["input_ids"]]
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 4


@pytest.mark.slow
def test_text_that_spells_a_control_token_stays_text(hub_tokenizer, prepare):
    tokenizer = hub_tokenizer(BERT)
    store = prepare([{"text": "a [SEP] b", "text_pair": "[CLS]", "label": 0}], tokenizer, schema="classification")
    assert documents(store) == [tokenizer("a [SEP] b", "[CLS]", split_special_tokens=True)["input_ids"]]
    assert documents(store)[0].count(tokenizer.sep_token_id) == 2
    assert "control token" in store.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), [("MRPC", BERT), ("RTE", ROBERTA), ("STS-B", BERT), ("SST-2", BERT)])
def test_glue_files_need_no_columns(task, name, hub_tokenizer, shared_data, prepare):
    path, tokenizer = shared_data / "glue" / task / "dev.tsv", hub_tokenizer(name)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    *texts, label = {
        "MRPC": ("#1 String", "#2 String", "Quality"),
        "RTE": ("sentence1", "sentence2", "label"),
        "STS-B": ("sentence1", "sentence2", "score"),
        "SST-2": ("sentence", "label"),
    }[task]
    store = prepare(path, tokenizer, schema="classification", quoting="none")
    expected = tokenizer(*([row[column] for row in rows] for column in texts))
    assert documents(store) == expected["input_ids"]
    if name == BERT:
        assert documents(store, "token_type_ids") == expected["token_type_ids"]
    number = str if task == "RTE" else float
    assert [document["label"] for document in store] == pytest.approx([number(row[label]) for row in rows])
    assert not [warning for warning in store.warnings if "unknown token" not in warning]


@pytest.mark.parametrize(
    ("schema", "bad", "message"),
    [
        ("seq2seq", {"source": "a", "target": None}, "'target' holds None, so the target is missing"),
        ("seq2seq", {"source": "", "target": "b"}, "the source is missing"),
        ("seq2seq", {"source": "a"}, "no column 'target'"),
        ("texts", {"anchor": "a", "positive": ""}, "the positive is missing"),
        ("texts", {"anchor": "a", "positive": ["b"]}, "not text"),
    ],
)
def test_a_missing_side_is_a_bad_record(schema, bad, message, prepare):
    first, second = ("anchor", "positive") if schema == "texts" else ("source", "target")
    records = [{first: "a", second: "b"}] * 2 + [bad, {first: "", second: None}]
    with pytest.raises(bw.BatchwrightError, match=f"Record 3 .*{message}"):
        prepare(records, schema=schema)
    store = prepare(records, schema=schema, on_error="skip")
    assert (len(store), store.stats["skipped_records"], store.stats["empty_records"]) == (2, 1, 1)


@pytest.mark.slow
def test_a_pair_may_have_an_empty_text_but_no_null(hub_tokenizer, prepare):
    tokenizer, record = hub_tokenizer(BERT), {"question1": "Why?", "question2": "", "is_duplicate": 0}
    store = prepare([record], tokenizer, schema="classification")
    assert documents(store) == tokenizer(["Why?"], [""])["input_ids"] and store.stats["half_empty_pairs"] == 1
    with pytest.raises(bw.BatchwrightError, match="the text_pair is missing"):
        prepare([record | {"question2": None}], schema="classification")


@pytest.mark.slow
def test_texts_take_their_names_from_the_columns_or_the_roles(hub_tokenizer, prepare):
    tokenizer = hub_tokenizer(BERT)
    records = [{"id": "a1", "Short query": "Who?", "positive": "She did.", "score": 0.5}]
    found = prepare(records, tokenizer, schema="texts")[0]
    assert list(found) == ["Short_query_input_ids", "positive_input_ids", "label"] and found["label"] == 0.5
    named = prepare(
        records, tokenizer, schema="texts", columns={"anchor": "short query", "label": None, "positive": None}
    )[0]
    assert {key: ids.tolist() for key, ids in named.items()} == {"anchor_input_ids": tokenizer("Who?")["input_ids"]}


def test_a_prompt_has_no_eos_and_its_answer_is_no_loss(byte_level, prepare):
    tokenizer, record = byte_level(eos_token="</s>"), {"question": "yes", "answer": "Four"}
    store = prepare([record], tokenizer, schema="prompt")
    assert documents(store, "prompt_input_ids") == [tokenizer("yes")["input_ids"]]
    assert not store.warnings and [entry["name"] for entry in store.stats["ignored"]] == ["answer"]


def test_a_prompt_is_how_its_completion_begins(prepare):
    record = {"instruction": "Add.", "input": "2, 2", "output": "4"}
    [prompt], [whole] = documents(prepare([record], schema="prompt"), "prompt_input_ids"), documents(prepare([record]))
    assert whole == [*prompt, ord("4"), 256]


def test_a_target_gets_the_end_that_its_tokenizer_does_not_add(byte_level, prepare):
    records, tokenizer = [{"source": "a", "target": "b"}], byte_level(eos_token="</s>")
    expected = [[*tokenizer("b")["input_ids"], tokenizer.eos_token_id]]
    store = prepare(records, tokenizer, schema="seq2seq")
    assert documents(store, "target_input_ids") == expected and not store.warnings
    store = prepare([{"source": "a", "target": "b</s>"}], tokenizer, schema="seq2seq", special_tokens="parse")
    assert documents(store, "target_input_ids") == expected
    with pytest.raises(bw.ArgumentError, match=r"no token to end a target with.*eos_token"):
        prepare(records, byte_level(pad_token="</s>"), schema="seq2seq")
    store = prepare(records, byte_level(pad_token="</s>"), schema="seq2seq", eos_token="</s>")
    assert documents(store, "target_input_ids") == expected
