"""Each fast route by itself, with no running check to fall back on, against the loaded tokenizer."""

import copy
import json
import random
import string
from pathlib import Path

import numpy as np
import pytest
from support import BERT, GPT2, T5, documents
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

import batchwright as bw
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.text import engines
from batchwright._engine.text.encoder import Encoder
from batchwright._engine.text.load import load_tokenizer
from batchwright._engine.text.reference import ReferenceEngine
from batchwright._engine.text.routes import words
from batchwright._engine.text.routes.choice import choose_route

XLM_R = "FacebookAI/xlm-roberta-base"
CODE = [path.read_text() for path in sorted(Path(json.__file__).parents[1].glob("[a-c]*.py"))[:12]]
PARTS = [
    *string.printable,
    *[" "] * 25,
    *["the", "ing", "The", "0000", "----", "....", "___", "\r\n", "{}", "<<", "▁", " ▁", "##"],
    *["[CLS]", "[cls]", "</s>", "<s>", "<unk>", "<extra_id_3>", "<mask>", "covid", "New_Word"],
    *"\0\x1c\x7f\x85\xa0\xad¨´ßİΣςé\u0301\u0308\u0338\u0340\u0600\u0d4e\u0e33\u0903\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *"日本語、。한ﬁ½ｶﾞ≠👩🇳🇴",
]


def fuzzed(count, seed=0):
    pick = random.Random(seed)
    return ["".join(pick.choices(PARTS, k=pick.randrange(14))) for _ in range(count)]


def assert_exact(backend, name, texts):
    route = choose_route(ReferenceEngine(load_tokenizer(backend).pipeline))
    assert route.name == name
    expected = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    # In two calls, so that the second finds words of the first.
    halves = [route(texts[: len(texts) // 2]), route(texts[len(texts) // 2 :])]
    found = [half[index].tolist() for half in halves for index in range(len(half))]
    assert [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs] == []


@pytest.mark.parametrize("name", [BERT, "google-bert/bert-base-cased", T5, XLM_R])
def test_words_give_the_loaded_ids_on_code_and_fuzzed_strings(name, hub_tokenizer):
    assert_exact(hub_tokenizer(name).backend_tokenizer, "word cache", [*CODE, *fuzzed(12_000), "", "x" * 300])


@pytest.mark.parametrize("name", [BERT, T5])
def test_words_give_the_loaded_ids_with_added_tokens_and_a_full_cache(name, hub_tokenizer, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 100)
    backend = copy.deepcopy(hub_tokenizer(name).backend_tokenizer)
    backend.add_tokens(["covid", AddedToken("New_Word", single_word=True), AddedToken("{}", lstrip=True, rstrip=True)])
    assert_exact(backend, "word cache", fuzzed(6_000, seed=1))


def test_a_pipeline_that_looks_across_white_space_takes_no_route(hub_tokenizer):
    def changed(change):
        backend = copy.deepcopy(hub_tokenizer(BERT).backend_tokenizer)
        change(backend)
        return choose_route(ReferenceEngine(load_tokenizer(backend).pipeline))

    assert changed(lambda backend: None) is not None
    assert changed(lambda backend: backend.add_tokens(["new york"])) is None
    assert changed(lambda backend: setattr(backend, "normalizer", normalizers.Replace("a b", "c"))) is None
    assert changed(lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace())) is None


@pytest.fixture(scope="module")
def llama_like():
    """A BPE with byte fallback, some of whose pieces reach across spaces."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=special, show_progress=False)
    backend.train_from_iterator("\n".join(CODE).splitlines(), trainer)
    tree = json.loads(backend.to_str())
    return json.dumps(tree | {"added_tokens": tree["added_tokens"][:3]})


@pytest.mark.filterwarnings("ignore:.*names no EOS")
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_metaspace_bpe_gives_the_loaded_ids(scheme, split, llama_like):
    backend = Tokenizer.from_str(llama_like)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    assert_exact(backend, "fastokens", [*CODE[:3], *fuzzed(4_000), ""])


def test_the_running_check_covers_the_word_cache(hub_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(words.Words, "__call__", lambda _, texts: Ragged.from_lists([[7]] * len(texts), np.uint32))
    with pytest.warns(bw.BatchwrightWarning, match="word cache and tokenizers disagree"):
        store = bw.prepare([{"text": "Hello there"}], tmp_path, tokenizer=hub_tokenizer(BERT), quiet=True)
    assert documents(store) == [hub_tokenizer(BERT)("Hello there")["input_ids"]]


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_spelled_control_tokens_give_the_same_ids_once_a_route_is_worth_building(name, hub_tokenizer, monkeypatch):
    spec = load_tokenizer(hub_tokenizer(name))
    encoder, eos = Encoder(spec, "text"), spec.control_tokens[spec.eos_id or spec.suffix[-1]]
    texts = [f"{text} {eos} and {encoder.aliases[eos]}" for text in fuzzed(400)]
    chosen = []
    monkeypatch.setattr(engines, "_WORTH_A_ROUTE", sum(map(len, texts)))
    monkeypatch.setattr(engines, "choose_route", lambda own: chosen.append(choose_route(own)) or chosen[-1])
    engine = encoder.literal_engine
    slow = engine.encode(texts, Ledger())
    assert chosen == []
    fast = engine.encode(texts, ledger := Ledger())
    assert chosen[0] is not None and not ledger.counts
    assert np.array_equal(slow.values, fast.values) and np.array_equal(slow.offsets, fast.offsets)
    assert np.flatnonzero(np.isin(fast.values, list(spec.control_tokens))).tolist() == list(fast.offsets[1:] - 1)
