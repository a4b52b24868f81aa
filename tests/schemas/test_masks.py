import re

import numpy as np
import pytest
from support import BERT, GPT2, T5, documents

import batchwright as bw
from batchwright._engine.tokenizer.backends import BytesBackend

MASKS = {"noise_mask": "spans"}
TEXT = "Ann met Bob, and Ann left."


def marked(document, track=""):
    return bytes(document[f"{track}input_ids"][document[f"{track}noise_mask"]].tolist()).decode()


def test_spans_are_read_in_each_spelling(prepare):
    cases = [
        ([[0, 3], [8, 11]], "AnnBob"),
        ("[[0, 3], [8, 11]]", "AnnBob"),
        (np.array([[0, 3]]), "Ann"),
        ([4, 7], "met"),
        ([{"start": 8, "end": 11, "label": "PER"}], "Bob"),
        ([[8, 11, "PER"]], "Bob"),
        (["Ann", [8, 11]], "AnnBobAnn"),
        ("Bob", "Bob"),
        ([[3, 3]], ""),
        (None, ""),
        ("", ""),
    ]
    store = prepare([{"text": TEXT, "spans": cell} for cell, _ in cases], masks=MASKS)
    assert list(map(marked, store)) == [expected for _, expected in cases] and "ignored" not in store.stats


@pytest.mark.parametrize(
    ("schema", "record", "track"),
    [
        ("auto", {"prompt": TEXT, "completion": " Bob stayed."}, ""),
        ("auto", {"system": "Eve", "instruction": TEXT, "input": "Eve", "output": "Bob"}, ""),
        ("auto", {"prompt": TEXT, "chosen": " Bob", "rejected": " No"}, "rejected_"),
        ("prompt", {"prompt": TEXT}, "prompt_"),
        ("classification", {"text": TEXT, "text_pair": "Eve", "label": 0}, ""),
        ("seq2seq", {"source": TEXT, "target": "Bob"}, "source_"),
    ],
)
def test_spans_count_within_the_text_prompt_or_source(schema, record, track, prepare):
    store = prepare([record | {"spans": ["Bob", [0, 3]]}], schema=schema, masks=MASKS)
    assert marked(store[0], track) == "AnnBob"


@pytest.mark.parametrize("name", [BERT, GPT2, T5])
def test_a_token_that_touches_a_span_is_in_the_mask(name, hub_tokenizer, prepare):
    tokenizer, text = hub_tokenizer(name), "Zoë Featherstonehaugh lives at 221B, naïvely."
    spans = [(start, start + 5) for start in range(0, len(text) - 5, 3)]
    records = [{"text": text, "label": 0, "spans": [span]} for span in spans]
    store = prepare(records, tokenizer, schema="classification", masks=MASKS)
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    expected = [[left < stop and right > start for left, right in offsets] for start, stop in spans]
    assert documents(store, "noise_mask") == expected


def test_a_mask_changes_no_id_and_no_count(byte_level, prepare):
    tokenizer, records = byte_level(eos_token="</s>"), [{"text": "a </s> secret", "spans": "secret"}]
    plain, masked = prepare(records, tokenizer), prepare(records, tokenizer, masks=MASKS)
    assert documents(plain) == documents(masked) and masked.stats["control_token_documents"] == 1
    assert tokenizer.decode(masked[0]["input_ids"][masked[0]["noise_mask"]]) == "secret"


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"spans": ["Eve"]}, {}, "Record 1 .*'spans' holds 'Eve', which is not in"),
        ({"spans": [[0, 99]]}, {}, "26 characters"),
        ({"spans": [[3, 1]]}, {}, "does not lie within"),
        ({"spans": [[0.5, 2]]}, {}, "pairs of character offsets"),
        ({"span": []}, {}, "no column 'spans' for the mask 'noise_mask'"),
        ({"spans": []}, {"masks": {"labels": "spans"}}, "batches use already"),
        ({"spans": []}, {"masks": {"token_type_ids": "spans"}}, "batches use already"),
        ({"spans": []}, {"schema": "texts"}, "no one text"),
        ({"spans": [], "input_ids": [5], "label": 1}, {}, "no one text"),
        ({"meta": {"spans": ["Ann"]}}, {}, "no column 'spans'"),
    ],
)
def test_spans_that_cannot_work_are_refused(record, options, message, prepare):
    with pytest.raises(bw.BatchwrightError, match=message):
        prepare([{"text": TEXT} | record], **{"masks": MASKS} | options)


CHAT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "I am Ann, PIN 1234.", "names": ["Ann"]},
    {"role": "assistant", "content": "Hi Ann."},
    {"role": "user", "content": "Annual fee for Ann 77?"},
    {"role": "assistant", "content": "Ann pays 5."},
]
TEMPLATE = "{% for m in messages %}<user Ann 9 {{ m.role }}>{{ m.content | trim }}<end>{% endfor %}"


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (bw.Mask(roles=["user"]), "I am Ann, PIN 1234.Annual fee for Ann 77?"),
        (bw.Mask(roles=["assistant", "system"]), "Be brief.Hi Ann.Ann pays 5."),
        (bw.Mask(pattern=r"\d+"), "123477"),
        ("names", "AnnAnnAnnAnn"),
        (bw.Mask(field="names", whole_words=True), "AnnAnnAnn"),
        (bw.Mask(pattern=r"\d\d", whole_words=True), "77"),
        ({"roles": "system", "pattern": r"\d+", "field": "names", "whole_words": True}, "Be brief.Ann1234AnnAnn77"),
    ],
)
def test_a_mask_is_the_union_of_its_parts_and_leaves_the_template_out(mask, expected, prepare):
    store = prepare([{"messages": CHAT}], masks={"noise_mask": mask}, chat_template=TEMPLATE, columns={"names": None})
    assert marked(store[0]) == expected


@pytest.mark.parametrize("schema", ["unpaired_preference", "classification"])
def test_a_chat_with_a_label_is_masked_by_role_and_by_a_key_in_any_case(schema, prepare):
    masks = {"noise_mask": bw.Mask(roles="system", field="Names", whole_words=True)}
    store = prepare([{"messages": CHAT, "label": True}], schema=schema, masks=masks, chat_template=TEMPLATE)
    assert marked(store[0]) == "Be brief.AnnAnnAnn"


@pytest.mark.parametrize(
    ("record", "mask", "expected"),
    [
        ({"prompt": TEXT, "completion": " Bob."}, bw.Mask(roles="user"), TEXT),
        ({"system": "S", "instruction": "Q", "input": "I", "output": "A"}, bw.Mask(roles="user"), "QI"),
        ({"system": "S", "instruction": "Q", "output": "A"}, bw.Mask(roles="system"), "S"),
        ({"text": "Ann, ann, Anna"}, bw.Mask(pattern=re.compile("ann", re.I), whole_words=True), "Annann"),
        ({"text": "我是李明的朋友", "who": "李明"}, bw.Mask(field="who", whole_words=True), "李明"),
    ],
)
def test_a_mask_without_a_chat(record, mask, expected, prepare):
    assert marked(prepare([record], masks={"noise_mask": mask})[0]) == expected


def test_masks_cost_no_second_tokenising_and_are_shown(prepare, monkeypatch, capsys):
    calls, encode = [], BytesBackend.encode
    monkeypatch.setattr(
        BytesBackend, "encode", lambda self, texts, *rest: calls.append(texts) or encode(self, texts, *rest)
    )
    masks = {"noise_mask": bw.Mask(pattern="Bob"), "user_mask": bw.Mask(pattern="Ann")}
    chat = {"messages": [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Hi"}]}
    for record, options in [
        ({"text": TEXT}, {}),
        ({"prompt": TEXT, "completion": "!"}, {}),
        (chat, {"chat_template": TEMPLATE}),
    ]:
        calls.clear()
        bw.show(prepare([record], masks=masks, **options))
        assert sum(TEXT in text for texts in calls for text in texts) == 1
        assert "⦃noise_mask: Bob⦄" in capsys.readouterr().out


def test_a_store_is_reused_only_for_the_same_mask(tmp_path):
    def made(**parts):
        masks = {"noise_mask": bw.Mask(**parts)}
        return bw.prepare([{"text": TEXT}], tmp_path / "store", tokenizer="bytes", masks=masks, workers=1)

    assert made(pattern="Ann").fingerprint == made(pattern=re.compile("Ann")).fingerprint
    with pytest.raises(bw.BatchwrightError, match="masks"):
        made(pattern=re.compile("Ann", re.I))


def test_a_bad_mask_is_refused(prepare):
    for parts, message in [({}, "mark nothing"), ({"roles": ["human"]}, "'user'"), ({"pattern": "("}, "regular")]:
        with pytest.raises(bw.ArgumentError, match=message):
            bw.Mask(**parts)
    with pytest.raises(bw.ArgumentError, match="no messages"):
        prepare([{"text": TEXT}], masks={"noise_mask": bw.Mask(roles="user")})
    assert marked(prepare([{"text": TEXT}], masks={"noise_mask": bw.Mask(pattern="(?s).+")})[0]) == TEXT
    tools = [{"type": "function", "function": {"name": "pin_1234"}}]
    with pytest.raises(bw.InputError, match="'1234', which is also in a tool"):
        masks = {"noise_mask": bw.Mask(pattern=r"\d+")}
        prepare([{"messages": CHAT[3:], "tools": tools}], masks=masks, chat_template="{{ tools }}" + TEMPLATE)
