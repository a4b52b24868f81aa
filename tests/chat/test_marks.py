"""Marks that say what not to train on, and the account of all other keys."""

import pytest

import batchwright as bw
from chat.chats import assistant, call, chat, targets, user
from chat.spellings import CALL_TEXTS, typed

FALSE = ["loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "loss_weight", "lossScale"]


def retried(**mark):
    return {"messages": [user("2+2?"), assistant("five", **mark), user("Again."), assistant("four")]}


def replied(*messages):
    return {"messages": [user("Go"), *messages]}


def test_each_spelling_of_a_mark_is_a_weight_of_zero(prepare, tiny):
    marks = [{key: value} for key in FALSE for value in (False, 0, 0.0, "false")] + [{"masked": True}]
    store = prepare([retried(**mark) for mark in marks])
    assert [targets(tiny, document) for document in store] == [["four<|im_end|>"]] * len(marks)
    allowed = prepare([retried(loss=True), retried(masked=False), retried(train=None)])
    assert [len(targets(tiny, document)) for document in allowed] == [2, 2, 2]
    assert store.warnings == allowed.warnings == ""


@pytest.mark.parametrize("template", ["smollm2", "gemma3", "llama3", "qwen3"])
def test_a_mark_on_a_part_or_a_range_hides_only_that(template, prepare, tiny, trl_templates):
    parts = [typed("text", " Given:") | {"train": False}, typed("text", "new")]
    ranges = [{"begin_offset": 7, "end_offset": 9, "train": True}]
    opposite = [parts[0] | {"train": None}, parts[1] | {"weight": 1}]
    marked = [assistant(parts), assistant(" Given:new", train_detail=ranges), assistant(opposite, train=False)]
    store = prepare(
        [replied(each) for each in (assistant(" Given:new"), *marked)], chat_template=trl_templates[template]
    )
    whole, *others = store
    for document in others:
        assert document["input_ids"].tolist() == whole["input_ids"].tolist()
        expected = "".join(targets(tiny, whole)).replace(" Given:", "").replace("Given:", "")
        assert "".join(targets(tiny, document)) == expected


def test_a_mark_on_reasoning_and_beside_a_spelled_control_token(prepare, tiny, trl_templates):
    parts = [typed("thinking", "Hm <|im_start|>", "thinking") | {"loss": False}, typed("text", "Yes")]
    store = prepare([replied(assistant(parts)) | {"system": "Be brief"}], chat_template=trl_templates["qwen3"])
    assert targets(tiny, store[0]) == ["<think>\n", "\n</think>\n\nYes<|im_end|>"]


def test_marks_on_tool_calls(prepare, tiny, trl_templates):
    first, second = ({"role": "tool_call", "content": text} for text in CALL_TEXTS)
    off = {"loss": False}
    records = [
        replied(first | off, {"role": "tool", "content": "3"}, assistant("Cold")),
        replied(assistant("Looking."), first | off),
        replied(assistant("Looking.", **off), first),
    ]
    store = prepare(records, chat_template=trl_templates["qwen2_5"])
    calling = f"\n<tool_call>\n{CALL_TEXTS[0]}\n</tool_call><|im_end|>"
    assert [targets(tiny, each) for each in store] == [["Cold<|im_end|>"], ["Looking."], [calling]]
    with pytest.raises(bw.BatchwrightError, match="Give them the same mark"):
        prepare([replied(assistant("Looking."), first | off, second)], chat_template=trl_templates["qwen2_5"])


@pytest.mark.parametrize(
    ("message", "key"),
    [
        (assistant("a", advantage=0.5), "advantage"),
        (assistant("a", label=False), "label"),
        (assistant("a", images=["cat.png"]), "images"),
        (assistant("a", text="another text"), "text"),
        (assistant([typed("text", "a") | {"translation": "b"}]), "translation"),
        (assistant("a", tool_calls=[call("f", {}) | {"output": "b"}]), "output"),
    ],
)
def test_a_key_that_would_be_lost_is_refused_until_that_is_accepted(message, key, prepare, trl_templates):
    with pytest.raises(bw.BatchwrightError, match=rf"Record 1.* key '{key}' .*columns=\{{'{key}': None\}}"):
        prepare([replied(message)], chat_template=trl_templates["qwen2_5"])
    store = prepare([replied(message)], chat_template=trl_templates["qwen2_5"], columns={key: None})
    assert [entry["name"] for entry in store.stats["ignored"]] == [key] and not store.warnings


def test_other_keys_are_only_named_and_not_if_the_template_prints_them(prepare):
    record = replied(assistant("a", name="Ann", id="m1", created_at="2024-01-01", rationale="b"))
    template = "{% for m in messages %}{{ m.rationale }}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    store = prepare([record], chat_template=template)
    assert store.warnings == ""
    assert [key for key in record["messages"][1] if repr(key) in str(store.stats["ignored"])] == ["name"]


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
def test_messages_that_are_rendered_already_are_refused_where_most_are(special_tokens, prepare):
    records = [chat("<|im_start|>user\nHi", "Yo<|im_end|>\n"), chat("What is <|im_end|> for?", "Ending")]
    assert prepare(records, special_tokens=special_tokens).stats["rendered_messages"] == 1
    with pytest.raises(bw.BatchwrightError, match="3 documents, 2 have a message that begins or ends with a turn"):
        prepare([*records, records[0]], special_tokens=special_tokens)


def test_a_template_that_ends_replies_in_no_token_is_refused(prepare, tiny):
    records = [chat("Hi", "Yo")]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|stop|>\n{% endfor %}"
    with pytest.raises(bw.BatchwrightError, match=r"'<\|stop\|>', which is no token"):
        prepare(records, chat_template=template)
    assert len(prepare(records, chat_template=template, schema="prompt")) == 1
    for ending in ("", " ", "{{ eos_token if not loop.last }}", "{{ raise_exception('') if loop.index > 2 }}"):
        with pytest.raises(bw.BatchwrightError, match="ends a reply with nothing"):
            prepare(records, chat_template=template.replace("<|stop|>\n", ending))
    template, bare = (
        template.replace("<|stop|>", "{{ eos_token }}"),
        type(tiny)(tokenizer_object=tiny.backend_tokenizer),
    )
    with pytest.raises(bw.BatchwrightError, match=r"prints eos_token, but.*Give eos_token"):
        prepare(records, tokenizer=bare, chat_template=template)
    store = prepare(records, tokenizer=bare, chat_template=template, eos_token="<|im_end|>")
    assert targets(tiny, store[0]) == ["Yo<|im_end|>"] and not store.warnings
