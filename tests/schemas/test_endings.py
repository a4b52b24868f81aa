"""Text that is rendered already, tokenizers without an EOS, and bytes that a vocabulary lacks."""

import pytest
from support import SMOL, documents
from tokenizers import processors


@pytest.fixture(scope="module")
def opening(byte_level):
    tokenizer = byte_level(bos_token="<s>", eos_token="</s>")
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def test_rendered_text_gets_no_second_bos_or_eos(opening, prepare):
    expected = {
        "<s>Yo</s>\n": "<s>Yo</s>\n",
        "Yo</s>": "<s>Yo</s>",
        "a</s>b": "<s>a</s>b</s>",
        "<s>a</s>\n<s>b</s> \n": "<s>a</s>\n<s>b</s> \n",
        "plain\n": "<s>plain\n</s>",
    }
    store = prepare([{"text": text} for text in expected], opening, special_tokens="parse")
    assert list(map(opening.decode, documents(store))) == list(expected.values())


def test_a_rendered_answer_has_one_end_token_as_a_target(opening, prepare):
    [document] = prepare([{"prompt": "<s>Hi", "completion": "Yo</s>\n"}], opening, special_tokens="parse")
    assert opening.decode(document["input_ids"]) == "<s>HiYo</s>\n"
    assert opening.decode(document["input_ids"][document["loss_mask"]]) == "Yo</s>\n"


def test_text_that_only_spells_the_end_still_gets_it(opening, prepare):
    [ids] = documents(prepare([{"text": "Yo</s>\n"}], opening))
    assert ids.count(opening.eos_token_id) == 1 and ids[-1] == opening.eos_token_id


def test_a_missing_eos_gives_a_warning_where_one_would_be_added(byte_level, prepare):
    tokenizer = byte_level()
    for record in ({"text": "Hello"}, {"prompt": "Hello", "completion": " you"}):
        [warning] = prepare([record], tokenizer).warnings
        assert "names no EOS" in warning
    assert not prepare([{"text": "Hello", "label": 1}], tokenizer, schema="classification").warnings


def test_bytes_that_the_vocabulary_lacks_are_counted(byte_level, hub_tokenizer, prepare):
    records = [{"text": text} for text in ("a\x04b", "fine é 😀", "c \U00046131")]
    store = prepare(records, hub_tokenizer(SMOL))
    assert store.stats["unspelled_texts"] == 2 and any("lacks" in warning for warning in store.warnings)
    records = [{"prompt": "a", "completion": "z"}, {"prompt": "a", "completion": "b"}]
    assert prepare(records, byte_level("z", eos_token="</s>")).stats["unspelled_texts"] == 1
