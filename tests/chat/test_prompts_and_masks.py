"""Conversations as prompts for generation, and masks of what a message's key marks."""

import pytest
from support import documents

import batchwright as bw
from chat.chats import assistant, chat, reference_ids, system, user
from chat.spellings import typed

PROMPT_IDS = "prompt_input_ids"


def marked(tokenizer, document, prefix=""):
    return tokenizer.decode(document[f"{prefix}input_ids"][document[f"{prefix}noise"]].tolist())


def test_a_prompt_ends_in_the_generation_prompt(prepare, tiny, trl_templates):
    asked, options = chat("a", "b", "c")["messages"], {"chat_template": trl_templates["qwen3"]}
    expected = reference_ids(tiny, asked, add_generation_prompt=True, enable_thinking=False, **options)
    records = [{"messages": asked}, {"messages": [*asked, assistant("d")]}]
    store = prepare(records, schema="prompt", template_args={"enable_thinking": False}, **options)
    assert documents(store, PROMPT_IDS) == [expected] * 2
    assert (list(store[0]), store.stats["removed_replies"]) == ([PROMPT_IDS], 1)


def test_a_plain_prompt_is_a_users_turn_on_request(prepare, tiny):
    store = prepare(
        [{"prompt": "Hi Ann", "pii": ["Ann"]}], schema="prompt", chat_template="default", masks={"noise": "pii"}
    )
    assert documents(store, PROMPT_IDS) == [reference_ids(tiny, [user("Hi Ann")], add_generation_prompt=True)]
    assert marked(tiny, store[0], "prompt_") == "Ann"
    assert tiny.decode(documents(prepare([{"prompt": "Hi"}], schema="prompt"), PROMPT_IDS)[0]) == "Hi"


@pytest.mark.parametrize("template", ["smollm2", "llama3", "gemma3", "qwen3", "idefics3"])
def test_a_mask_marks_the_same_characters_in_the_rendering(template, prepare, tiny, trl_templates):
    messages = [
        system("Ann is <|im_end|> not marked here"),
        user("  I am Åsa, user", pii=[[7, 10], [8, 9]]),
        assistant([typed("text", "Hi Å"), typed("text", "sa!")], pii=["Åsa"]),
    ]
    options = {"chat_template": trl_templates[template]}
    store = prepare([{"messages": messages}], masks={"noise": "pii"}, **options)
    assert marked(tiny, store[0]) == "ÅsaÅsa"
    assert "ignored" not in store.stats
    plain = prepare([{"messages": messages}], **options)
    assert [documents(store, key) for key in plain[0]] == [documents(plain, key) for key in plain[0]]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [user("Hi", pii=[[0, 3]]), assistant("Yo")]}, "the key 'pii' of message 1 holds the span"),
        (chat("Hi", "Yo") | {"pii": [[0, 1]]}, "must be a key of each message"),
    ],
)
def test_spans_that_fit_no_message_are_a_bad_record(record, reason, prepare):
    with pytest.raises(bw.BatchwrightError, match=reason):
        prepare([record], masks={"noise": "pii"})


def test_a_key_that_no_message_has_is_an_error(prepare):
    with pytest.raises(bw.InputError, match="no message with that key"):
        prepare([chat("Hi", "Yo")], masks={"noise": "pii"})
