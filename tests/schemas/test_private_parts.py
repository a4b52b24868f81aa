import io

import pytest
from support import BERT

import batchwright as bw

MASKS = {"noise_mask": "private"}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LETTER = {"system": "Help Ann.", "instruction": "Write to Ann.", "input": "Ann owes Bob.", "output": "Dear Ann"}
TURNS = [
    ("system", "Help Ann."),
    ("user", "I am Ann."),
    ("assistant", "Hi Ann."),
    ("user", "Bob?"),
    ("assistant", "Ann"),
]


def hidden(document):
    ids, mask = document["input_ids"].tolist(), document["noise_mask"]
    return "".join("#" if masked else chr(item) for item, masked in zip(ids, mask, strict=True) if item < 256)


def shown(data, **options):
    bw.show(data, file=(file := io.StringIO()), **options)
    return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"schema": "chat", "chat_template": TEMPLATE}])
def test_a_substring_is_masked_in_every_part_of_the_prompt(prepare, options):
    text = hidden(prepare([LETTER | {"private": ["Ann", "Bob", [0, 5]]}], masks=MASKS, **options)[0])
    assert all(part in text for part in ("Help ###.", "##### to ###.", "### owes ###.", "Dear Ann"))


def test_a_column_beside_messages_covers_all_before_the_last_reply(prepare):
    chat = {"messages": [{"role": role, "content": text} for role, text in TURNS], "private": ["Ann", "Bob"]}
    text = hidden(prepare([chat], masks=MASKS, chat_template=TEMPLATE)[0])
    assert text == "<system>Help ###.\n<user>I am ###.\n<assistant>Hi ###.\n<user>###?\n<assistant>Ann\n"


def test_a_substring_in_a_tool_call_is_refused(prepare):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"who": "Ann"}}]}
    turns = [{"role": role, "content": text} for role, text in TURNS]
    with pytest.raises(bw.BatchwrightError, match="'Ann', which is also in a tool"):
        prepare([{"messages": [turns[1], call, *turns[3:]], "private": ["Ann"]}], masks=MASKS, chat_template=TEMPLATE)


@pytest.mark.slow
def test_both_texts_of_a_pair_are_masked(prepare, hub_tokenizer):
    tokenizer = hub_tokenizer(BERT)
    pairs = [("ann left", "bob saw ann"), ("a longer text of bob", "ann")]
    records = [{"text": a, "text_pair": b, "label": 0, "private": ["ann", "bob"]} for a, b in pairs]
    store = prepare(records, tokenizer, schema="classification", masks=MASKS)
    assert [tokenizer.decode(item["input_ids"][item["noise_mask"]]) for item in store] == ["ann bob ann", "bob ann"]


@pytest.mark.parametrize(
    "view",
    [
        lambda store: store,
        lambda store: bw.pack(store, 128),
        lambda store: bw.Loader(bw.pad(store, side="left"), 2, format="torch", shift=True),
    ],
)
@pytest.mark.parametrize(
    "record",
    [{"prompt": "Ann met ⦃Ann", "completion": " Ann"}, {"prompt": "Ann met ⦃Ann", "chosen": " Ann", "rejected": " No"}],
)
def test_show_marks_masks(prepare, view, record):
    text = shown(view(prepare([record | {"private": ["Ann"]}], masks=MASKS)))
    assert "⦃noise_mask: Ann⦄ met \\u2983⦃noise_mask: Ann⦄⟦ Ann" in text and ", 6 in noise_mask" in text


def test_show_marks_an_encoders_mask_and_counts_what_it_leaves_out(prepare):
    store = prepare(
        [{"source": "Ann and Ann and so on", "target": "Ann", "private": ["Ann"]}], schema="seq2seq", masks=MASKS
    )
    for data in (store, bw.Loader(bw.pad(store), 1)):
        text = shown(data, max_tokens=8)
        assert text.count("⦃noise_mask: Ann⦄") == 1 and ", 6 in noise_mask" in text
