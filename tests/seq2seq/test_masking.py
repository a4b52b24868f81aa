import pickle

import pytest
from support import BERT, GPT2, ROBERTA, SMOL, T5

import batchwright as bw
from batchwright.seq2seq import MaskingTokenizer

PROMPT, RESPONSE = "Ann owes Bob 40 dollars. Who pays?", " Ann does."


@pytest.fixture(scope="module")
def gpt2(hub_tokenizer):
    return MaskingTokenizer(hub_tokenizer(GPT2))


@pytest.fixture
def masked(hub_tokenizer):
    return lambda example, key, name=GPT2: hub_tokenizer(name).decode(example["input_ids"][example[key]])


@pytest.mark.parametrize("name", [GPT2, T5, BERT, ROBERTA])
def test_ids_are_the_tokenizers_and_masks_cover_their_text(hub_tokenizer, masked, name):
    tokenizer = hub_tokenizer(name)
    builder = MaskingTokenizer(tokenizer)
    train, test = (build(PROMPT, RESPONSE, ["Bob", (13, 15)]) for build in (builder.train_input, builder.test_input))
    eos, end = [tokenizer.eos_token_id] * (name == GPT2), tokenizer.eos_token or tokenizer.sep_token
    assert train["input_ids"].tolist() == tokenizer(PROMPT + RESPONSE).input_ids + eos
    assert masked(train, "loss_mask", name).lower().replace(" ", "") == f"anndoes.{end.lower()}"
    assert test["input_ids"].tolist() == tokenizer(PROMPT).input_ids
    assert test["labels"].tolist() == tokenizer(RESPONSE).input_ids + eos
    assert {masked(example, "noise_mask", name).lower().strip() for example in (train, test)} == {"bob 40"}


@pytest.mark.parametrize(
    ("prompt", "spans", "noisy"),
    [
        (PROMPT, None, PROMPT),
        (PROMPT, [], ""),
        (PROMPT, "Ann", "Ann"),
        (PROMPT, [(17, 18), (3, 3)], " dollars"),
        ("Ann met Ann", ["Ann"], "Ann Ann"),
        ("é🙂x猫y", ["猫"], "猫"),
        ("", None, ""),
    ],
)
def test_spans(gpt2, masked, prompt, spans, noisy):
    assert masked(gpt2.train_input(prompt, RESPONSE, spans), "noise_mask") == noisy


def test_a_token_across_the_join_is_a_target(gpt2, masked):
    example = pickle.loads(pickle.dumps(gpt2)).train_input("Colour: ", "red")
    assert masked(example, "loss_mask") == " red<|endoftext|>"
    assert masked(gpt2.train_input("", ""), "loss_mask") == "<|endoftext|>"


@pytest.mark.parametrize("name", [GPT2, T5])
def test_a_spelled_control_token_stays_text(hub_tokenizer, masked, name):
    tokenizer = hub_tokenizer(name)
    with pytest.warns(bw.BatchwrightWarning, match="special_tokens='parse'"):
        example = MaskingTokenizer(tokenizer).train_input(f"a {tokenizer.eos_token} secret", " b", ["secret"])
    assert example["input_ids"].tolist().count(tokenizer.eos_token_id) == 1
    assert masked(example, "noise_mask", name).strip() == "secret"


def test_a_rendered_chat_is_parsed_and_gets_no_second_bos_or_eos(hub_tokenizer, masked):
    smol = hub_tokenizer(SMOL)
    chat = [{"role": "user", "content": "I am Ann."}]
    prompt = smol.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    example = MaskingTokenizer(smol, special_tokens="parse").train_input(prompt, "Hi<|im_end|>", ["I am Ann."])
    assert (masked(example, "noise_mask", SMOL), masked(example, "loss_mask", SMOL)) == ("I am Ann.", "Hi<|im_end|>")
    example = MaskingTokenizer(hub_tokenizer(ROBERTA), special_tokens="parse").train_input("<s>Hi", " you", ["Hi"])
    assert example["input_ids"].tolist() == hub_tokenizer(ROBERTA)("Hi you").input_ids
    assert masked(example, "noise_mask", ROBERTA) == "Hi"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("abc", "d", ["x"]), "noise_spans holds 'x', which is not in 'abc'"),
        (("abc", "d", [(1, 4)]), "within the text's 3 characters"),
        (("abc", "d", [(2, 1)]), "does not lie within"),
        (("abc", "d", [(0, 1.5)]), "start, stop. pairs"),
        (("abc", "d", [""]), "which is not in"),
        (("abc", None), "response is None"),
        (("a\ud83d", "d"), "lone surrogate at character 1"),
    ],
)
def test_bad_input_is_explained(gpt2, arguments, message):
    with pytest.raises(ValueError, match=message):
        gpt2.train_input(*arguments)


def test_a_tokenizer_without_offsets_works():
    from transformers import ByT5Tokenizer

    example = MaskingTokenizer(ByT5Tokenizer()).train_input("aé b", "c", ["é"])
    assert example["noise_mask"].int().tolist() == [0, 1, 1, 0, 0, 0, 0]
    assert example["loss_mask"].int().tolist() == [0, 0, 0, 0, 0, 1, 1]
