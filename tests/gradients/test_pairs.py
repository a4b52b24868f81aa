import pytest
import torch
from gradients.tiny import assert_agrees, backward_gradient, transformer
from support import BERT, GPT2, ROBERTA, T5

import batchwright as bw
from batchwright import BatchwrightError, BatchwrightWarning
from batchwright.gradients import (
    GradientTrainingDataset,
    ModelGradients,
    StoredPairs,
    pairs_from_sentences,
    pairs_from_swaps,
)

HE_SHE = {"he": "she"}


def shown(tokenizer, item):
    """For each side, the input and the tokens to predict."""
    return [
        (tokenizer.decode(side["input_ids"]), tokenizer.convert_ids_to_tokens(side["labels"][side["labels"] != -100]))
        for side in (item["factual"], item["alternative"])
    ]


def test_a_masked_swap(hub_tokenizer):
    tokenizer = hub_tokenizer(BERT)
    [item] = pairs_from_swaps(["Then she left the shed"], HE_SHE, tokenizer)
    masked = "[CLS] then [MASK] left the shed [SEP]"
    assert shown(tokenizer, item) == [(masked, ["she"]), (masked, ["he"])]
    assert (item["label"], item["text"]) == (-1, "Then she left the shed")
    assert item["metadata"] == {"index": 0, "factual_words": ["she"], "alternative_words": ["he"]}


@pytest.mark.parametrize("swaps", [HE_SHE, [("He", "She"), ("he", "she")]])
def test_each_occurrence_is_a_pair_and_keeps_its_case(hub_tokenizer, swaps):
    pairs = pairs_from_swaps(iter(["He said she's sure. HE is."]), swaps, hub_tokenizer(ROBERTA))
    assert [(item["alternative_text"], item["label"]) for item in pairs] == [
        ("She said she's sure. HE is.", 1),
        ("He said he's sure. HE is.", -1),
        ("He said she's sure. SHE is.", 1),
    ]
    assert shown(hub_tokenizer(ROBERTA), pairs[1])[1] == ("<s>He said<mask>'s sure. HE is.</s>", ["Ġhe"])


def test_words_of_several_tokens_are_masked_whole(hub_tokenizer):
    tokenizer = hub_tokenizer(BERT)
    pairs = pairs_from_swaps(["a steward came"], {"steward": "stewardess"}, tokenizer)
    assert shown(tokenizer, pairs[0]) == [
        ("[CLS] a [MASK] came [SEP]", ["steward"]),
        ("[CLS] a [MASK] [MASK] came [SEP]", ["steward", "##ess"]),
    ]
    assert pairs.stats == {"pairs": 1, "several_tokens": 1}


def test_causal_swaps(hub_tokenizer):
    tokenizer, texts = hub_tokenizer(GPT2), ["Then he left", "She left", "A steward came"]
    pairs = pairs_from_swaps(texts, HE_SHE | {"steward": "stewardess"}, tokenizer, objective="causal")
    assert [shown(tokenizer, item) for item in pairs] == [
        [("Then he", ["Ġhe"]), ("Then he", ["Ġshe"])],
        [("<|endoftext|>She", ["She"]), ("<|endoftext|>She", ["He"])],
        [("A steward", ["Ġstew", "ard"]), ("A stewardess", ["Ġstew", "ard", "ess"])],
    ]
    assert pairs.stats == {"pairs": 3, "bos_added": 1, "several_tokens": 1}


def test_causal_sides_give_the_gradients_of_the_whole_sentences(hub_tokenizer):
    tokenizer, model = hub_tokenizer(GPT2), transformer("GPT2LMHeadModel", vocab_size=50257)
    pairs = pairs_from_swaps(["Then he left", "We know he won"], HE_SHE, tokenizer, objective="causal", batch_size=2)
    row = GradientTrainingDataset(pairs, ModelGradients(model), source="alternative", device="cpu")[0]
    expected = 0
    for text, position in (("Then she left", 1), ("We know she won", 2)):
        ids = torch.tensor([tokenizer.encode(text)])
        labels = ids.where(torch.arange(ids.shape[1]) == position, -100)
        expected += backward_gradient(model, {"input_ids": ids, "labels": labels}) / 2
    assert_agrees(row["source"], expected)
    assert row["label"] == [-1, -1]


@pytest.mark.parametrize(
    ("factual", "alternative", "expected"),
    [
        ("he lost his key", "she lost her key", [("? lost ? key", "he his"), ("? lost ? key", "she her")]),
        ("it is good", "it is not good", [("it is ?", "good"), ("it is ? ?", "not good")]),
        ("it is good too", "it is good", [("it is ? ?", "good too"), ("it is ?", "good")]),
    ],
)
def test_sentence_pairs_mask_the_words_that_differ(hub_tokenizer, factual, alternative, expected):
    [item] = pairs_from_sentences([(factual, alternative)], hub_tokenizer(BERT), labels=[-1])
    wanted = [(f"[CLS] {text.replace('?', '[MASK]')} [SEP]", words.split()) for text, words in expected]
    assert (shown(hub_tokenizer(BERT), item), item["label"]) == (wanted, -1)


def test_whole_sentences_can_be_scored(hub_tokenizer):
    [item] = pairs_from_sentences([("He ran", "She ran")], hub_tokenizer(GPT2), objective="causal", whole_sentence=True)
    assert shown(hub_tokenizer(GPT2), item) == [
        ("<|endoftext|>He ran", ["He", "Ġran"]),
        ("<|endoftext|>She ran", ["She", "Ġran"]),
    ]


def test_everything_left_out_is_counted(hub_tokenizer):
    texts = ["nobody", "her key", "he " + "ran " * 20, "the sun", "his key"]
    swaps = [("he", "she"), ("his", "her"), ("him", "her"), ("sun", "\N{SUN WITH FACE}")]
    with pytest.warns(BatchwrightWarning, match="Made 1 pair and skipped 1 no_match, 1 ambiguous"):
        pairs = pairs_from_swaps(texts, swaps, hub_tokenizer(BERT), max_length=16)
    assert pairs.skipped == [(0, "no_match"), (1, "ambiguous"), (2, "too_long"), (3, "unknown_word")]
    assert pairs.stats.total() == len(texts)
    with pytest.warns(BatchwrightWarning, match="3 no_difference"):
        assert not pairs_from_sentences([("a b", "a b"), ("He is", "he is"), ("", "he")], hub_tokenizer(BERT))


def test_text_never_becomes_a_control_token(hub_tokenizer):
    [item] = pairs_from_swaps(["he wrote [MASK]"], HE_SHE, hub_tokenizer(BERT))
    assert shown(hub_tokenizer(BERT), item)[0][0] == "[CLS] [MASK] wrote [ mask ] [SEP]"
    assert hub_tokenizer(BERT).encode("[MASK]")[1] == hub_tokenizer(BERT).mask_token_id
    with pytest.warns(BatchwrightWarning):
        pairs = pairs_from_swaps(["so </s> he ran", "he ran"], HE_SHE, hub_tokenizer(T5), objective="causal")
    assert pairs.skipped == [(0, "control_token"), (1, "no_context")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bert, gpt2: pairs_from_swaps("he ran", HE_SHE, bert), "give a list"),
        (lambda bert, gpt2: pairs_from_swaps(["he", None], HE_SHE, bert), "Text 1 is None"),
        (lambda bert, gpt2: pairs_from_swaps(["he \ud800"], HE_SHE, bert), "lone surrogate at character 3"),
        (lambda bert, gpt2: pairs_from_swaps([], ("he", "she"), bert), "give pairs of words"),
        (lambda bert, gpt2: pairs_from_swaps([], {}, bert), "swaps is empty"),
        (lambda bert, gpt2: pairs_from_swaps([], {"he": "she", "she": "he"}, bert), "both ways round"),
        (lambda bert, gpt2: pairs_from_swaps([], HE_SHE, gpt2), "no mask token"),
        (lambda bert, gpt2: pairs_from_swaps([], HE_SHE, "gpt2"), "AutoTokenizer"),
        (lambda bert, gpt2: pairs_from_swaps([], HE_SHE, bert, objective="mlm"), "objective is 'mlm'"),
        (lambda bert, gpt2: pairs_from_sentences(["he"], bert), "Pair 0 is 'he'"),
        (lambda bert, gpt2: pairs_from_sentences([("a", "b")], bert, labels=[]), "0 labels for 1 pair"),
        (lambda bert, gpt2: pairs_from_sentences([], bert, whole_sentence=True), "mask every word"),
    ],
)
def test_bad_input(hub_tokenizer, call, message):
    with pytest.raises(BatchwrightError, match=message):
        call(hub_tokenizer(BERT), hub_tokenizer(GPT2))


def test_a_batch_holds_one_label_and_a_slice_keeps_the_batch_size(hub_tokenizer):
    texts = [f"Then {word} left room {n}." for n in range(5) for word in ("he", "she")]
    pairs = pairs_from_swaps(texts, HE_SHE, hub_tokenizer(BERT), batch_size=2)
    assert [item["label"] for item in pairs] == [1, 1, -1, -1, 1, 1, -1, -1, 1, -1]
    assert sorted(item["metadata"]["index"] for item in pairs) == list(range(10))
    assert len(GradientTrainingDataset(pairs[:8], torch.zeros)) == 4


def labels_of(side):
    return side["labels"]


@pytest.mark.parametrize("kind", [lambda pairs: pairs, lambda pairs: StoredPairs(pairs.to_store(), 2)])
def test_opposite_labels_never_share_a_row(hub_tokenizer, kind):
    sentences = [(f"He is {n}.", f"She is {n}.") for n in range(6)]
    pairs = kind(pairs_from_sentences(sentences, hub_tokenizer(BERT), labels=[1, -1] * 3, batch_size=2))
    rows = list(GradientTrainingDataset(pairs, labels_of, return_metadata=True))
    assert [row["label"] for row in rows] == [[1, 1], [-1, -1], [1], [-1]]
    assert [own["index"] for row in rows for own in row["metadata"]] == [0, 2, 1, 3, 4, 5]


@pytest.mark.parametrize("read", [list, lambda dataset: [dataset[0], dataset[1]]])
def test_pairs_that_were_shuffled_in_place_are_grouped_again(hub_tokenizer, read):
    pairs = pairs_from_swaps(["he ran", "he sat", "she ran", "she sat"], HE_SHE, hub_tokenizer(BERT), batch_size=2)
    dataset = GradientTrainingDataset(pairs, labels_of)
    read(dataset)
    pairs.items[1:3] = pairs.items[2], pairs.items[1]
    assert [row["label"] for row in read(dataset)] == [[1, 1], [-1, -1]]


@pytest.mark.parametrize("kind", [lambda pairs: pairs, lambda pairs: StoredPairs(pairs.to_store(), 2)])
def test_pairs_suit_a_dataset_that_pads_with_zeros_and_reads_input_text(hub_tokenizer, kind, tmp_path):
    texts = ["Then he left.", "We all know that he won."]
    pairs = kind(pairs_from_swaps(texts, HE_SHE, hub_tokenizer(BERT), batch_size=2))
    cache = {"cache_dir": tmp_path, "cache_key_fields": ["input_text", "label"], "cache_version": 1}
    [row] = GradientTrainingDataset(pairs, labels_of, get_padding_value=lambda key: 0, **cache)
    assert row["input_text"] == texts and (row["source"] != -100).sum(1).tolist() == [1, 1]


def test_an_alternative_source_has_the_label_of_its_own_class(hub_tokenizer):
    classes, swaps = {1: "he", -1: "she", 0: "they"}, {"he": "they", "she": "they"}
    pairs = pairs_from_swaps(["Then they left.", "So he won."], swaps, hub_tokenizer(BERT), classes=classes)
    assert [row["label"] for row in GradientTrainingDataset(pairs, labels_of, source="alternative")] == [1, -1, 0]


@pytest.mark.parametrize(("text", "swaps"), [("वही आदमी है", {"वह": "यह"}), ("The he\u0301licopter left.", HE_SHE)])
def test_a_combining_mark_is_part_of_its_word(text, swaps, hub_tokenizer):
    with pytest.warns(BatchwrightWarning):
        assert pairs_from_swaps([text], swaps, hub_tokenizer(ROBERTA)).stats == {"no_match": 1}


def test_without_spaces_each_character_is_a_word(hub_tokenizer):
    [item] = pairs_from_sentences([("他是中国人", "她是中国人")], hub_tokenizer(ROBERTA))
    assert item["metadata"] == {"index": 0, "factual_words": ["他"], "alternative_words": ["她"]}


def test_the_cache_warns_of_a_subclass_with_its_own_call(tmp_path):
    class Scaled(ModelGradients):
        def __call__(self, side):
            return super().__call__(side) * 2

    with pytest.warns(BatchwrightWarning, match="Scaled.*cache_version"):
        GradientTrainingDataset([], Scaled(torch.nn.Linear(1, 1)), cache_dir=tmp_path, cache_key_fields=["text"])


@pytest.mark.parametrize("stored_with", [None, "bytes", GPT2])
def test_sentences_are_found_inside_a_long_document(hub_tokenizer, tmp_path, stored_with):
    filler = "It rained all day. " * 20
    texts = [f'{filler}Dr. J. Lee said "he left." {filler}\n\nThen she came\n\n{filler}', "It rained. He hid."]
    if stored_with:
        texts = bw.prepare({"text": texts}, tmp_path / "store", tokenizer=stored_with, workers=1, quiet=True)
    pairs = pairs_from_swaps(texts, HE_SHE, hub_tokenizer(BERT), max_length=32)
    found = [(item["metadata"]["index"], item["alternative_text"]) for item in pairs]
    assert found == [(0, 'Dr. J. Lee said "she left."'), (0, "Then he came"), (1, "It rained. She hid.")]
    assert pairs.stats == {"pairs": 3, "split_texts": 1}


def test_sentence_pairs_come_from_a_store(hub_tokenizer, tmp_path):
    filler, tokenizer = "It rained all day. " * 20, hub_tokenizer(BERT)
    records = {"a": [f"{filler}He left.", "She won."], "b": [f"{filler}She left.", "He won."], "label": [0.5, 1.5]}
    store = bw.prepare(records, tmp_path / "store", tokenizer="bytes", schema="texts", columns={"a": "a", "b": "b"})
    pairs = pairs_from_sentences(store, tokenizer, max_length=32)
    assert [(item["alternative_text"], item["label"]) for item in pairs] == [("She left.", 0.5), ("He won.", 1.5)]
    with pytest.raises(BatchwrightError, match="schema='text'"):
        pairs_from_swaps(store, HE_SHE, tokenizer)
    with pytest.raises(BatchwrightError, match="no tokenizer"):
        pairs_from_swaps(bw.from_tokens([[1, 2]]), HE_SHE, tokenizer)
