"""The C tokenizer by itself, with no running check to fall back on. `make test-sanitized` runs this folder too."""

import copy
import functools
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BERT, GPT2, T5
from support.fuzz_tokenizers import (
    CODE,
    CODE_POINTS,
    NAMES,
    Comparison,
    compile_tokenizer,
    in_context,
    llama_like,
    odd_strings,
)
from tokenizers import AddedToken, normalizers, pre_tokenizers

from batchwright._engine import _kernels  # So the suite fails where the extension was not built.
from batchwright._engine.core.ragged import Ragged, Texts
from batchwright._engine.tokenizer.backends import CompiledTokenizer

KINDS = [GPT2, BERT, T5, "llama-like"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backend_of(hub_tokenizer):
    return lambda name: llama_like() if name == "llama-like" else hub_tokenizer(name).backend_tokenizer


@pytest.fixture(scope="module")
def comparison_of(backend_of):
    return functools.cache(lambda name: Comparison(backend_of(name)))


@pytest.mark.parametrize("name", NAMES)
def test_ids_and_offsets_are_the_loaded_tokenizers(name, comparison_of):
    codes = [*range(0x400), *random.Random(0).sample(CODE_POINTS[:0x20000], 1500)]
    comparison = comparison_of(name)
    assert comparison.wrong([*CODE[:3], *odd_strings(3000), *in_context(codes), "", "x" * 300]) == []
    assert comparison.counts["ids_from_c"] > 0.9 * comparison.counts["texts"]
    assert len(comparison.compiled.with_spans(Texts(["Plain text, as in most chats.\n"]).utf8).refused) == 0


@pytest.mark.parametrize("name", KINDS)
def test_real_text_in_many_languages(name, comparison_of, shared_data):
    files = sorted((shared_data / "text").rglob("*.txt"))
    lines = [line for file in files for line in file.read_text(encoding="utf-8")[:3000].splitlines()]
    assert comparison_of(name).wrong(lines) == []


def test_vowel_signs_after_wide_and_narrow_characters(comparison_of):
    marks = [chr(code) for code in CODE_POINTS[0x800:0x20000] if unicodedata.category(chr(code))[0] == "M"]
    texts = [f"{base}{mark} {base}{mark}{mark}a {mark}{base}{mark}\u0301" for mark in marks for base in "eéकか²ｶ"]
    assert comparison_of("FacebookAI/xlm-roberta-base").wrong(texts) == []


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never", None])
def test_each_way_to_mark_spaces(scheme, split):
    assert Comparison(llama_like(scheme, split)).wrong([CODE[0], *odd_strings(1500, seed=2)]) == []


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_added_tokens_with_each_option(name, normalized, backend_of):
    backend = copy.deepcopy(backend_of(name))
    options = {"covid": {}, "New_Word": {"single_word": True}, "{}": {"lstrip": True, "rstrip": True}}
    backend.add_tokens([AddedToken(text, normalized=normalized, **option) for text, option in options.items()])
    backend.add_tokens([AddedToken("<<", normalized=not normalized, rstrip=True)])
    assert Comparison(backend).wrong(odd_strings(2000, seed=1)) == []


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.NFKC(), normalizers.Lowercase()])
@pytest.mark.parametrize("name", [BERT, T5])
def test_other_normalizers(name, normalizer, backend_of):
    backend = copy.deepcopy(backend_of(name))
    backend.normalizer = normalizer
    assert Comparison(backend).wrong(odd_strings(1500, seed=3)) == []


def test_a_pipeline_that_is_not_fully_understood_gets_no_tables(backend_of):
    def changed(change):
        backend = copy.deepcopy(backend_of(BERT))
        change(backend)
        return compile_tokenizer(backend)

    assert changed(lambda backend: None) is not None
    assert changed(lambda backend: backend.add_tokens(["new york"])) is None
    assert changed(lambda backend: setattr(backend, "normalizer", normalizers.Replace("a b", "c"))) is None
    assert changed(lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Digits())) is None


@pytest.mark.parametrize("name", KINDS)
def test_long_runs(name, comparison_of):
    units = ["a", " ", "-", "ab", "é", "\n ", "<", "\u0301"]
    assert comparison_of(name).wrong([unit * 5000 for unit in units]) == []


@pytest.mark.parametrize("name", KINDS)
def test_a_word_of_ten_megabytes_ends(name, comparison_of):
    """Anything quadratic would take days."""
    compiled = comparison_of(name).compiled
    short, long = (compiled(["ab" * size])[0] for size in (2000, 5_000_000))
    assert np.array_equal(np.unique(long), np.unique(short))


def words_of(numbers, size):
    """A space and `size` letters for each number, as rows of bytes."""
    letters = numbers[:, None] // 26 ** np.arange(size) % 26 + ord("a")
    return np.insert(letters.astype(np.uint8), 0, ord(" "), axis=1)


@pytest.mark.parametrize("name", KINDS)
def test_a_million_distinct_words(name, comparison_of):
    """Twice as many as the cache holds."""
    comparison, words = comparison_of(name), words_of(np.arange(1_000_000), 5)
    texts = Ragged(words.ravel(), np.arange(0, words.size + 1, 600))
    ids = comparison.compiled.encode_utf8(texts)
    chosen = range(0, len(texts), 500)
    expected = comparison.compiled._reference.encode([texts[index].tobytes().decode() for index in chosen])
    assert np.array_equal(ids.take(np.array(chosen)).values, expected.values)


def mix(bits):
    """As in word_cache.h."""
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ bits >> 32


def test_words_that_share_a_bucket_keep_their_ids(comparison_of):
    words = words_of(np.arange(2_000_000), 7)
    high = np.uint64(8 << 56)
    buckets = (mix(words.view("<u8")[:, 0]) ^ high ^ high >> np.uint64(40)) * np.uint64(0xD6E8FEB86659FD93) >> 46
    colliding = [word.tobytes().decode() for word in words[buckets == np.bincount(buckets.astype(int)).argmax()]]
    assert len(colliding) > 10
    assert comparison_of(GPT2).wrong(["".join(random.Random(0).choices(colliding, k=20_000))]) == []


def test_long_words_with_the_same_key_keep_their_ids(comparison_of):
    # The key of 16 bytes is mix(mix(first half) ^ second half), so a second half can make up for another first.
    starts = words_of(np.arange(1_000_000), 7)
    mixed = mix(starts.view("<u8")[:, 0])
    ends = (mixed ^ mixed[0] ^ np.frombuffer(b"pppppppp", "<u8")).view(np.uint8).reshape(-1, 8)
    are_letters = ((ends | 0x20) - np.uint8(ord("a")) < 26).all(axis=1)
    colliding = [word.tobytes().decode() for word in np.hstack([starts, ends])[are_letters]]
    assert len(colliding) > 1
    assert comparison_of(GPT2).wrong(["".join(colliding * 3)]) == []


def test_a_full_cache_starts_afresh(comparison_of):
    # Their spellings and ids overflow the cache's 16 MB.
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (30_000, 200), np.uint8)
    letters[:, 0] = ord(" ")
    words, comparison = Ragged(letters.ravel(), np.arange(0, letters.size + 1, 200)), comparison_of(GPT2)
    first, second = (comparison.compiled.encode_utf8(words) for _ in range(2))
    assert np.array_equal(first.values, second.values)
    assert comparison.wrong([row.tobytes().decode() for row in letters[::300]]) == []


def test_threads_may_share_a_tokenizer(comparison_of):
    compiled, texts = comparison_of(BERT).compiled, odd_strings(500, seed=4)
    with ThreadPoolExecutor(4) as pool:
        assert len({ids.values.tobytes() for ids in pool.map(compiled, [texts] * 8)}) == 1


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("bad", [b"\xff", b"a\xc3", b"\x80a", b"\xed\xa0\x80", b"\xc0\xaf", b"\xf4\x90\x80\x80"])
def test_bytes_that_are_not_utf8_raise(name, bad, comparison_of):
    with pytest.raises(UnicodeDecodeError):
        comparison_of(name).compiled.encode_utf8(Ragged(np.frombuffer(bad, np.uint8), np.array([0, len(bad)])))


@pytest.mark.parametrize("offsets", [[0, 6], [-1, 2], [3, 2], [0, 2**62]])
def test_offsets_outside_the_text_raise(offsets, comparison_of):
    with pytest.raises(ValueError, match="damaged"):
        comparison_of(GPT2).compiled.encode_utf8(Ragged(np.frombuffer(b"hello", np.uint8), np.array(offsets)))


def test_tables_of_the_wrong_size_raise(comparison_of):
    compiled = comparison_of(T5).compiled
    for field, table in compiled._tables._asdict().items():
        for cut in (table.tobytes()[:-1], b""):
            compiled_again = copy.copy(compiled)
            compiled_again._tables = compiled._tables._replace(**{field: cut})
            with pytest.raises(ValueError, match="damaged"):
                compiled_again(["hello"])
    with pytest.raises(ValueError, match="damaged"):
        _kernels.hash_pairs(b"123")


@pytest.mark.parametrize("name", KINDS)
def test_damaged_tables_raise_or_give_ids_of_the_vocabulary(name, comparison_of):
    good, pick = comparison_of(name).compiled, np.random.default_rng(0)
    content = Texts([CODE[0][:500], *odd_strings(60)]).utf8
    for field in good._tables._fields * 10:
        table = getattr(good._tables, field).copy()
        numbers = table.view(np.uint32)[: 300 if field == "rules" else None]
        places = pick.integers(len(numbers), size=len(numbers) // 20 + 1)
        numbers[places] = pick.integers(pick.choice([3, 1000, 2**32]), size=len(places))
        damaged = CompiledTokenizer(good._tables, good._reference)
        damaged._tables = good._tables._replace(**{field: table})
        for wants_spans in (False, True):
            try:
                ids = damaged._run(content, wants_spans=wants_spans).ids
            except ValueError as error:
                assert "damaged" in str(error)
            else:
                assert ids.values.max(initial=0) < len(good._tables.tokens)


def test_a_damaged_table_of_characters_raises(comparison_of):
    good = comparison_of(BERT).compiled
    compiled = CompiledTokenizer(good._tables, good._reference)
    compiled._characters.table[ord("a") * 16 + 1] = 255  # The size of its form.
    with pytest.raises(ValueError, match="damaged"):
        compiled(["a"])
    with pytest.raises(ValueError, match="damaged"):
        _kernels.new_characters(compiled._characters.table[:-1], b"a")
