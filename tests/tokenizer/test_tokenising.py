"""Ids against the reference tokenizer."""

import copy
import os
import shutil

import numpy as np
import pytest
from support import BERT, GPT2, ROBERTA, SMOL, T5, documents, run_python
from support.fuzz_tokenizers import odd_strings
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

import batchwright as bw
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.tokenizer import backends
from batchwright._engine.tokenizer.backends import CompiledTokenizer
from batchwright._engine.tokenizer.encoder import Encoder
from batchwright._engine.tokenizer.load import load_tokenizer

ALL = [GPT2, SMOL, ROBERTA, BERT, T5]
ODD_TEXTS = [
    "a  1",
    "\t's and 'S and don't",
    "  leading and trailing  \n\n",
    " ",
    "NUL \x00 inside \x00",
    "e\u0301 Z\u0351\u036b\u0343a\u0300\u0301\u0302 \u0301",
    "\U0001fae8\U0001fae9 \U00011f04\U00011f05 \U0001e4d0 \U00010d4a\U00010d6f \U0002ebf0 \u1c89\ua7cb",
    "👩‍👩‍👧‍👦 🇳🇴 \ufeff\u200b\u2028\u0085\u00a0 ﬁ Ⅻ ½ ٣٤٥",
    "日本語のテキスト、한국어, ไทย, עברית",
    "x" * 20_000,
    " " * 5_000 + "1" * 5_000 + "\n" * 5_000,
    "type <|endoftext|> or <|im_end|> or </s> or <s> or [SEP] or <mask> or <unk> here",
]

pytestmark = pytest.mark.slow  # Nearly all load a published tokenizer.


def prepare(texts, out, tokenizer, **options):
    return bw.prepare([{"text": text} for text in texts], out, tokenizer=tokenizer, quiet=True, **options)


def reference(tokenizer, texts, **options):
    eos = tokenizer.eos_token_id
    encoded = tokenizer(texts, verbose=False, **options)["input_ids"]
    return [ids if eos is None or ids[-1:] == [eos] else [*ids, eos] for ids in encoded]


@pytest.mark.parametrize("name", ALL)
def test_odd_text_gives_the_reference_ids(name, hub_tokenizer, tmp_path):
    store = prepare(ODD_TEXTS, tmp_path, hub_tokenizer(name), special_tokens="parse")
    assert documents(store) == reference(hub_tokenizer(name), ODD_TEXTS)
    assert store.stats["engine"] == "word cache"


@pytest.mark.parametrize("name", ALL)
def test_real_text_gives_the_reference_ids(name, hub_tokenizer, shared_data, tmp_path):
    files = sorted(map(str, (shared_data / "text").rglob("*.txt")))
    if name == GPT2:  # It takes whole files, which is slow for the reference.
        files = sorted(sorted(files, key=os.path.getsize)[:4])
    texts = [open(file, encoding="utf-8-sig", newline="").read().replace("\r\n", "\n") for file in files]  # noqa: PTH123, SIM115
    if name == GPT2:
        store = bw.prepare(files, tmp_path, tokenizer=hub_tokenizer(name), special_tokens="parse", quiet=True)
    else:
        texts = [text[10_000:14_000] for text in texts]
        store = prepare(texts, tmp_path, hub_tokenizer(name), special_tokens="parse")
    assert len(store) == len(texts) >= 4
    for document, text in zip(store, texts, strict=True):
        assert document["input_ids"].tolist() == reference(hub_tokenizer(name), [text])[0]


def test_a_very_long_run_gives_the_reference_ids(hub_tokenizer, tmp_path):
    texts = ["short", "!" * 1_200_000]
    assert documents(prepare(texts, tmp_path, hub_tokenizer(SMOL))) == reference(hub_tokenizer(SMOL), texts)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(GPT2, "<|endoftext|>"), (SMOL, "<|endoftext|>"), (ROBERTA, "</s>"), (BERT, "[SEP]"), (T5, "</s>"), (T5, "<pad>")],
)
def test_text_that_spells_a_control_token_stays_text(name, spelling, hub_tokenizer, tmp_path):
    tokenizer, texts = hub_tokenizer(name), ["plain", f"type {spelling} here", "also plain"]
    with pytest.warns(bw.BatchwrightWarning, match="1 document spells a control token.*'parse'"):
        store = prepare(texts, tmp_path, tokenizer)
    plain, spelled, last = documents(store)
    assert [plain, last] == reference(tokenizer, texts[::2])
    assert tokenizer.convert_tokens_to_ids(spelling) not in spelled[1:-1]
    assert store.stats["control_token_documents"] == 1
    if name != T5:
        assert [spelled] == reference(tokenizer, texts[1:2], split_special_tokens=True)


def test_the_unknown_token_is_no_control_token(hub_tokenizer, tmp_path):
    store = prepare(["a <unk> word ☃"], tmp_path, hub_tokenizer(T5))
    assert documents(store) == reference(hub_tokenizer(T5), ["a <unk> word ☃"])
    assert "control_token_documents" not in store.stats


def test_a_parsed_eos_at_the_end_is_not_doubled(hub_tokenizer, tmp_path):
    store = prepare(["a<|endoftext|>"], tmp_path, hub_tokenizer(GPT2), special_tokens="parse")
    assert documents(store) == [[64, 50256]]
    assert store.pad_id == 50256


def test_a_wrong_fast_engine_is_caught_and_the_job_redone(hub_tokenizer, tmp_path, monkeypatch):
    right = CompiledTokenizer.__call__
    monkeypatch.setattr(
        CompiledTokenizer, "__call__", lambda *args: Ragged(right(*args).values ^ 1, right(*args).offsets)
    )
    with pytest.warns(bw.BatchwrightWarning, match="disagree.*redone with tokenizers"):
        store = prepare(["Hello there"], tmp_path / "list", hub_tokenizer(GPT2))
    assert documents(store) == reference(hub_tokenizer(GPT2), ["Hello there"])
    assert store.stats["engine"] == "tokenizers"
    with pytest.raises(bw.BatchwrightError, match="engine='tokenizers'"):
        bw.prepare(iter([{"text": "Hello"}]), tmp_path / "generator", tokenizer=hub_tokenizer(GPT2))


def test_a_batch_on_which_the_fast_engine_raises_falls_back(hub_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(CompiledTokenizer, "__call__", lambda *args: 1 / 0)
    store = prepare(["Hello there"], tmp_path, hub_tokenizer(GPT2))
    assert documents(store) == reference(hub_tokenizer(GPT2), ["Hello there"])
    assert store.stats["fallback_batches"] == 1


def test_saved_truncation_and_padding_are_ignored(hub_tokenizer, tmp_path):
    tokenizer = copy.deepcopy(hub_tokenizer(ROBERTA))
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    texts = ["one two three four five six seven"]
    assert documents(prepare(texts, tmp_path, tokenizer)) == reference(hub_tokenizer(ROBERTA), texts)


def test_added_tokens_past_uint16_widen_the_store(hub_tokenizer, tmp_path):
    tokenizer = copy.deepcopy(hub_tokenizer(GPT2))
    tokenizer.add_tokens([AddedToken(f"<w{n}>", normalized=False) for n in range(15_400)])
    store = prepare(["a <w15399>"], tmp_path, tokenizer)
    assert documents(store) == [[64, 220, 50257 + 15399, 50256]]


def test_a_name_a_folder_and_a_tokenizer_json_agree(hub_tokenizer, tmp_path):
    hub_tokenizer(GPT2).save_pretrained(tmp_path / "saved")
    given = [GPT2, tmp_path / "saved", tmp_path / "saved" / "tokenizer.json"]
    assert [documents(prepare(["Hi"], tmp_path / str(n), t)) for n, t in enumerate(given)] == [[[17250, 50256]]] * 3
    bare = shutil.copy(given[2], tmp_path)
    with pytest.warns(bw.BatchwrightWarning, match="names no EOS"):
        assert documents(prepare(["Hi"], tmp_path / "bare", bare)) == [[17250]]
    assert documents(prepare(["Hi"], tmp_path / "eos", bare, eos_token="<|endoftext|>")) == [[17250, 50256]]


def test_a_tokenizer_without_a_rust_backend_works(tmp_path):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    with pytest.warns(bw.BatchwrightWarning, match="control token"):
        store = prepare(["né", "</s>"], tmp_path, tokenizer)
    assert documents(store) == [tokenizer("né")["input_ids"], [*(byte + 3 for byte in b"</s>"), 1]]


def test_a_lone_surrogate_is_repaired_and_counted(hub_tokenizer, tmp_path):
    with pytest.warns(bw.BatchwrightWarning, match="surrogate"):
        store = prepare(["ab\ud83dcd"], tmp_path, hub_tokenizer(GPT2))
    assert documents(store) == reference(hub_tokenizer(GPT2), ["ab\ufffdcd"])


@pytest.fixture
def spoil_backend(monkeypatch):
    """Make the C tokenizer give a wrong first id for each text that `is_spoilt` picks."""
    right = CompiledTokenizer.__call__

    def spoil(is_spoilt):
        def spoilt(self, texts):
            ids = right(self, texts)
            ids.values[ids.offsets[:-1][[is_spoilt(text) for text in texts]]] ^= 1
            return ids

        monkeypatch.setattr(CompiledTokenizer, "__call__", spoilt)

    return spoil


def test_a_backend_that_goes_wrong_late_is_caught_and_its_finished_parts_are_redone(
    hub_tokenizer, tmp_path, spoil_backend
):
    # One wrong text among 9,000 escapes the sample, so its part gets a receipt before the engine is caught.
    texts = [f"{'late' if n == 4321 or n >= 9000 else 'early'} text number {n}. " * 10 for n in range(18_000)]
    spoil_backend(lambda text: text.startswith("late"))
    with pytest.warns(bw.BatchwrightWarning, match=r"disagree on 'late text number (?!4321)"):
        store = prepare(texts, tmp_path, hub_tokenizer(GPT2), workers=1, part_bytes=1 << 20)
    assert documents(store.select([4321, 17_999])) == reference(hub_tokenizer(GPT2), [texts[4321], texts[-1]])
    assert store.stats["engine"] == "tokenizers"


@pytest.mark.parametrize("length", [2000, 300_000])
def test_a_backend_that_is_wrong_only_on_long_texts_is_caught(length, hub_tokenizer, tmp_path, spoil_backend):
    texts = [*(f"short text {n}" for n in range(20_000)), "many words " * (length // 11)]
    spoil_backend(lambda text: len(text) >= length - 11)
    with pytest.warns(bw.BatchwrightWarning, match="disagree"):
        store = prepare(texts, tmp_path, hub_tokenizer(GPT2), workers=1)
    assert store[-1]["input_ids"].tolist() == reference(hub_tokenizer(GPT2), texts[-1:])[0]


@pytest.mark.parametrize(
    ("control", "merges", "options"),
    [("ab", [("a", "b")], {}), ("aab", [], {"ignore_merges": True}), ("aab", [], {})],
)
def test_a_control_token_that_a_bpe_model_holds_itself_stays_text(control, merges, options):
    vocabulary = {"?": 0, "a": 1, "b": 2, control: 3}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="?", **options))
    backend.add_special_tokens([control])
    encoder = Encoder(load_tokenizer(backend, eos_token=control), "text")
    expected = [vocabulary[letter] for letter in control]
    assert encoder.bodies([control], Counters()).values.tolist() == expected


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_spelled_control_tokens_give_the_same_ids_once_a_backend_is_worth_building(name, hub_tokenizer, monkeypatch):
    spec = load_tokenizer(hub_tokenizer(name))
    encoder, eos = Encoder(spec, "text"), spec.control_tokens[spec.eos_id or spec.suffix[-1]]
    texts = [f"{text} {eos} and {encoder.aliases[eos]}" for text in odd_strings(400)]
    chosen, choose = [], backends.fastest_backend
    monkeypatch.setattr(backends, "_WORTH_BUILDING", sum(map(len, texts)))
    monkeypatch.setattr(backends, "fastest_backend", lambda *a, **k: chosen.append(choose(*a, **k)) or chosen[-1])
    engine = encoder.literal_backend
    slow = engine.encode(texts, Counters())
    assert chosen == []
    fast = engine.encode(texts, counters := Counters())
    assert chosen[0].name != "tokenizers" and not counters.counts
    assert np.array_equal(slow.values, fast.values) and np.array_equal(slow.offsets, fast.offsets)
    assert np.flatnonzero(np.isin(fast.values, list(spec.control_tokens))).tolist() == list(fast.offsets[1:] - 1)


@pytest.mark.parametrize(
    ("name", "compiled", "backend"),
    [(GPT2, False, "fastokens"), (SMOL, False, "fastokens"), (BERT, False, "tokenizers")]
    + [(name, True, "word cache") for name in (ROBERTA, SMOL, BERT, T5)],
)
def test_each_backend_gives_the_masks_of_the_reference(name, compiled, backend, hub_tokenizer, monkeypatch):
    monkeypatch.setattr(backends, "HAS_KERNELS", compiled)
    spec, texts = load_tokenizer(hub_tokenizer(name)), odd_strings(800, seed=5)
    spans = [[(len(text) // 4, len(text) // 2), (len(text) * 3 // 4, len(text))] for text in texts]
    encoders = [Encoder(spec, "parse"), Encoder(spec, "parse", reference_only=True)]
    fast, slow = (encoder.with_spans(texts, spans, Counters(), literal=np.zeros(0, int)) for encoder in encoders)
    assert encoders[0].backend.name == backend
    assert np.array_equal(fast.ids.values, slow.ids.values) and np.array_equal(fast.mask.values, slow.mask.values)
    if compiled:  # By lengths alone, a character that is cut into several tokens has borders within it.
        assert np.array_equal(fast.straddles, slow.straddles)


def test_another_split_pattern_goes_to_fastokens(hub_tokenizer, tmp_path):
    tokenizer = copy.deepcopy(hub_tokenizer(GPT2))
    steps = [pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    store = prepare(["It is 1234567."], tmp_path, tokenizer.backend_tokenizer, eos_token="<|endoftext|>")
    assert (store.stats["engine"], documents(store)) == ("fastokens", reference(tokenizer, ["It is 1234567."]))


WITHOUT_EXTENSION = """
import sys
sys.modules["batchwright._engine._kernels"] = None
import batchwright as bw
for out in "ab":
    store = bw.prepare([{"text": "Hello there"}], out, tokenizer=sys.argv[1], quiet=True)
    print(store.stats["engine"], *store[0]["input_ids"])
"""


def test_without_the_extension_the_ids_are_the_same_and_one_warning_says_so(hub_tokenizer, tmp_path):
    hub_tokenizer(BERT).save_pretrained(tmp_path)
    result = run_python("-W", "always", "-c", WITHOUT_EXTENSION, tmp_path / "tokenizer.json", cwd=tmp_path)
    assert result.stdout.splitlines() == ["tokenizers 101 7592 2045 102"] * 2
    assert result.stderr.count("without its C extension") == 1
