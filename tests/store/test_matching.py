"""`deduplicate`, `decontaminate` and `find`: ids decide, and no match crosses a border."""

import json
import random
import re
import warnings

import numpy as np
import pytest
from compatibility import released
from store.stores import plain, prepare_texts, with_fields
from support import BERT, GPT2, T5, documents, write_jsonl

import batchwright as bw
from batchwright._engine.core import documents as core_documents
from batchwright._engine.store import search
from batchwright._engine.store.dedup import count_duplicates
from batchwright._engine.store.search import numbers_of_hit
from batchwright._engine.store.store import documents_of


def places(hits):
    return [(hit.document, hit.offset) for hit in hits]


@pytest.mark.parametrize("colliding", [False, True])
def test_only_documents_that_are_equal_in_all_are_duplicates(colliding, monkeypatch):
    if colliding:
        monkeypatch.setattr(
            core_documents, "hash_documents", lambda chunk, features: np.zeros((len(chunk), 2), np.uint64)
        )
    stores = [
        bw.from_tokens([[1, 2], [2, 1], [], [1], [2, 1], [1, 2], []]),
        bw.from_tokens([[1, 2]] * 7, loss_masks=[[0, 1], [1, 1], [0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]),
        bw.from_tokens([[1]] * 7, columns={"weight": [[1.0], [-0.0], [0.5], [0.0], [-0.0], [1.0], [0.5]]}),
        with_fields([[1]] * 7, [1, 10, 2, None, 10, 1, None], note=list("abcdefg")),
        with_fields(
            {"source": [[1], [1, 2], [1], [], [], [1], [1]], "target": [[2], [], [3], [1, 2], [1, 2], [2], [3]]}
        ),
    ]
    for store in stores:
        unique = store.deduplicate()
        assert [(gone.record, gone.reason) for gone in unique.left_out()] == [
            (record, "duplicate_documents") for record in (5, 6, 7)
        ]
        assert (len(unique), unique.stats["duplicate_documents"], count_duplicates(documents_of(store))) == (4, 3, 3)


def test_no_overlap_crosses_a_border():
    other = bw.from_tokens([[1, 2, 3], [4, 5, 6, 7], [8, 9], [1, 2, 3], []])
    clean = [[0, 1, 2], [3, 0], [2, 3, 4], [3, 4, 5], [8, 9], [7, 8, 9], [], [1], [2], [3], [3, 2, 1]]
    dirty = [[1, 2, 3], [0, 0, 5, 6, 7], [4, 5, 6, 70_000]]
    with pytest.warns(bw.BatchwrightWarning, match="5 documents, 2 cannot be matched, having fewer than 3 tokens"):
        view = bw.from_tokens([dirty[0], *clean, *dirty[1:]]).decontaminate(other, n=3)
    assert documents(view) == clean
    assert (view.stats["contaminated_documents"], view.stats["too_short_to_match"]) == (3, 2)


@pytest.mark.parametrize("n", [1, 2, 5, 8, 13, 31, 50])
def test_an_overlap_is_n_ids_and_no_fewer(n):
    ids = list(range(100, 200))
    store = bw.from_tokens([[0, *ids[9 : 9 + length], 0] for length in (n - 1, n, n + 1)])
    assert [gone.record for gone in store.decontaminate(bw.from_tokens([ids]), n=n).left_out()] == [2, 3]


def test_any_track_matches_any_track_and_none_runs_into_another():
    pairs = with_fields({"source": [[1, 2], [9], [5, 6, 7]], "target": [[3], [1, 2, 3], [9]]})
    other = with_fields({"chosen": [[1, 2, 3]], "rejected": [[5, 6, 7]]})
    assert plain(pairs.decontaminate(other, n=3)) == plain(pairs[:1])
    assert [(hit.document, hit.track, hit.offset) for hit in pairs.find([2])] == [(0, "source", 1), (1, "target", 1)]
    assert places(pairs.find([2, 3])) == [(1, 1)]


ITEM = "Natalia sold clips to forty of her friends in April, didn't she?"
SHORT = "Who wrote the Origin of Species?"
RUSSIAN = "Сколько яблок осталось у Маши после обеда?"
COPIES = [
    ITEM,
    f"We read that {ITEM} Then it rained.",
    f"Note: {ITEM.upper()}",
    ITEM.lower().replace(" of ", "\r\n\tof  "),
    f"\u201c{ITEM}\u201d".replace("'", "\u2019").replace(",", " \u2014"),
    ITEM.replace("'", "").replace("Natalia", "Nat\u00e1lia"),
    f"Quiz. {SHORT.lower()[:-1]} (Darwin)",
]


@pytest.mark.parametrize(("name", "n"), [("bytes", 50), (GPT2, 13), (T5, 13), (BERT, 13)])
@pytest.mark.slow
def test_a_copy_is_found_whatever_its_case_punctuation_and_spacing(name, n, hub_tokenizer, tmp_path):
    tokenizer = name if name == "bytes" else hub_tokenizer(name)
    clean = [
        "Natalia sold clips to forty",
        "of her friends in April, didn't she?",
        "Who wrote the Origin?",
        "Yes, sir.",
    ]
    with warnings.catch_warnings(action="ignore"):
        web = prepare_texts([*clean, *COPIES], tmp_path / "web", tokenizer)
    benchmark = prepare_texts([ITEM, SHORT, "Yes, sir."], tmp_path / "benchmark", tokenizer)
    with pytest.warns(bw.BatchwrightWarning, match="1 cannot be matched, having fewer than 16 letters"):
        view = web.decontaminate(benchmark, n=n)
    assert view.fingerprint == web[:4].fingerprint and view.stats["too_short_to_match"] == 1


@pytest.mark.parametrize("name", ["bytes", GPT2])
@pytest.mark.slow
def test_characters_that_span_tokens_are_normalised_whole(name, hub_tokenizer, tmp_path):
    tokenizer = name if name == "bytes" else hub_tokenizer(name)
    texts = [RUSSIAN[::-1], f"1. \u00ab{RUSSIAN.upper()}\u00bb", "请问\uff1a北京到上海\uff0c有多少公里\uff1f"]
    web = prepare_texts(texts, tmp_path / "web", tokenizer)
    benchmark = prepare_texts([RUSSIAN, "北京到上海有多少公里"], tmp_path / "benchmark", tokenizer)
    assert [gone.record for gone in web.decontaminate(benchmark, n=60).left_out()] == [2, 3]


def test_an_item_of_symbols_is_matched_by_its_ids(tmp_path):
    formula = "(1 + 2) * (3 - 4) / (5 ^ 6) = ?"
    web = prepare_texts([f"So {formula}", "Call 123456 now."], tmp_path / "web")
    assert [gone.record for gone in web.decontaminate(prepare_texts([formula], tmp_path / "b"), n=30).left_out()] == [1]


def test_matching_agrees_with_a_search_of_the_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_TAIL_BLOCK", 7)
    monkeypatch.setattr(search, "_NORMALISE_BLOCK", 300)
    generator, n = random.Random(0), 24
    items = ["".join(generator.choices("ab ", [5, 5, 1], k=generator.randint(24, 40))) for _ in range(20)]
    noisy = [
        "".join(c.upper() + generator.choice(["", "", " ", "-" * 40]) for c in item[generator.randrange(12) :])
        for item in items * 5
    ]
    runs = {item[start : start + n].replace(" ", "") for item in items for start in range(len(item) - n + 1)}
    expected = [n for n, text in enumerate(noisy, 1) if any(run in re.sub("[ -]", "", text.lower()) for run in runs)]
    view = prepare_texts(noisy, tmp_path / "web").decontaminate(prepare_texts(items, tmp_path / "items"), n=n)
    assert [gone.record for gone in view.left_out()] == expected and 20 < len(expected) < 90


def test_ids_alone_are_compared_on_request_and_without_a_tokenizer(tmp_path):
    web, benchmark = prepare_texts(COPIES, tmp_path / "web"), prepare_texts([ITEM], tmp_path / "benchmark")
    assert [gone.record for gone in web.decontaminate(benchmark, n=60, by="ids").left_out()] == [1, 2]
    store = bw.from_tokens([range(20), range(3, 9)])
    assert documents(store.decontaminate(bw.from_tokens([range(2, 10)]))) == [list(range(3, 9))]


def test_a_template_that_both_stores_share_is_refused(tmp_path):
    questions = [f"Is {7**n} a prime number, or is it not?"[: 20 + n] for n in range(20, 40)]
    texts = [f"Answer the following question with great care. {question}" for question in questions]
    web = prepare_texts(texts, tmp_path / "web")
    with pytest.raises(bw.ArgumentError, match=r"record 1 does from its token 0 on, so 20 of 20.*as plain text"):
        web.decontaminate(prepare_texts(texts[:2], tmp_path / "wrapped"), n=36)
    assert len(web.decontaminate(prepare_texts([questions[-1]], tmp_path / "plain"), n=36)) == 19
    assert len(web.decontaminate(prepare_texts(questions, tmp_path / "all"), n=36)) == 0


@pytest.mark.slow
def test_gsm8k_questions_are_removed_wherever_they_are_planted(shared_data, hub_tokenizer, tmp_path):
    lines = (shared_data / "sft" / "gsm8k_test.jsonl").read_text().splitlines()
    questions = [json.loads(line)["question"] for line in lines]
    pages = []
    for name in ("wikitext-2/test.txt", "gutenberg/sherlock-holmes.txt", "gutenberg/federalist-papers.txt"):
        text = (shared_data / "text" / name).read_text(encoding="utf-8-sig")
        pages += [text[start : start + 1000] for start in range(0, len(text) - 1000, 1000)]
    planted = dict(zip(random.Random(0).sample(range(len(pages)), len(questions)), questions, strict=True))
    for count, (index, question) in enumerate(planted.items()):
        cut = pages[index].index(" ", 400)
        start = f"{question} {pages[index]}"
        pages[index] = start if count % 2 else f"{pages[index][:cut]} {question}{pages[index][cut:]}"
    web = prepare_texts(pages, tmp_path / "web", hub_tokenizer(GPT2))
    benchmark = prepare_texts(questions, tmp_path / "gsm8k", hub_tokenizer(GPT2))
    clean = web.decontaminate(benchmark)
    assert {gone.record - 1 for gone in clean.left_out()} == planted.keys()
    assert clean.stats["too_short_to_match"] == 0
    for index in list(planted)[:10]:
        assert [hit.record for hit in web.find(planted[index])] == [index + 1]


def test_a_hit_is_traced_to_every_view_and_copy_of_its_store(tmp_path):
    store, other = (
        prepare_texts(["a", "b", "c", "c", "d"], tmp_path / "store"),
        prepare_texts(["e"], tmp_path / "other"),
    )
    hit = bw.concat([other, store[::-1]]).find("c")[0]
    bw.copy(store[2:], tmp_path / "copy")
    expected = [
        (bw.open(store.path), [3]),
        (store.select([3, 2, 3]), [0, 2]),
        (store.deduplicate(), []),
        (bw.concat([other, store[1:]]), [3]),
        (bw.open(tmp_path / "copy"), [1]),
    ]
    for view, numbers in expected:
        assert numbers_of_hit(documents_of(view), hit).tolist() == numbers
    with pytest.raises(bw.ArgumentError, match="record 4 is from a store that this data does not read"):
        numbers_of_hit(documents_of(other), hit)


def test_hits_come_in_order_and_stay_within_a_document(monkeypatch):
    monkeypatch.setattr(core_documents, "_CHUNK_TOKENS", 5)
    store = bw.from_tokens([[1, 1, 1], [1], [], [1, 2, 1, 1], [257, 1]])
    assert places(store.find([1, 1])) == [(0, 0), (0, 1), (3, 2)]
    assert places(store.find(np.array([1]), limit=4)) == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert store.find([1] * 4) == store.find([1] * 99) == store.find([65_537]) == []
    assert len(bw.from_tokens([[1] * 150]).find([1])) == 100


@pytest.mark.parametrize("name", ["bytes", GPT2, T5])
@pytest.mark.slow
def test_a_text_is_found_once_wherever_it_stands(name, hub_tokenizer, tmp_path):
    lines = ["brown fox jumps", "the quick brown fox", "a brown dog", "It said (brown fox) and\nbrown fox.", "brown"]
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in [*lines, "fox"]])
    tokenizer = name if name == "bytes" else hub_tokenizer(name)
    store = bw.prepare(file, tmp_path / "store", tokenizer=tokenizer, quiet=True)
    for text in ("brown fox", " brown fox"):
        hits = store[::-1].find(text)
        assert [(hit.document, hit.file, hit.record) for hit in hits] == [(6 - n, str(file), n) for n in (4, 4, 2, 1)]
    for hit in hits:
        ids = store[hit.record - 1]["input_ids"][hit.offset : hit.offset + hit.length].tolist()
        assert (bytes(ids).decode() if name == "bytes" else tokenizer.decode(ids)).strip() == "brown fox"


@pytest.mark.filterwarnings("ignore:.*spells a control token")
def test_a_control_token_is_found_as_itself_and_as_text(hub_tokenizer, tmp_path):
    store = prepare_texts(["see <|endoftext|> here", "the end"], tmp_path / "store", hub_tokenizer(GPT2))
    assert places(store.find("<|endoftext|> here")) == [(0, 1)]
    assert places(store.find("end<|endoftext|>")) == [(1, 1)]


def test_text_that_the_tokenizer_cannot_spell_is_warned_of():
    with pytest.warns(bw.BatchwrightWarning, match="cannot spell all of '龍'"):
        bw.open(released.FOLDER / "unigram").find("龍")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.find(""), "has no tokens"),
        (lambda store: store.find([]), "has no tokens"),
        (lambda store: store.find([-1]), "holds the id -1"),
        (lambda store: store.find(["a"]), "not a flat list of numbers"),
        (lambda store: store.find("a", limit=0), "limit is 0"),
        (lambda store: bw.from_tokens([[1]]).find("a"), "no tokenizer.json, so it cannot encode 'a'.*token ids"),
        (lambda store: store.decontaminate(["a"]), r"other is \['a'\]; give what prepare"),
        (lambda store: store.decontaminate(store, n=0), "n is 0"),
        (lambda store: store.decontaminate(bw.open(released.FOLDER / "unigram")), "differ in their tokenizer"),
    ],
)
def test_a_search_that_cannot_work_says_why(call, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        call(bw.open(released.FOLDER / "text"))
