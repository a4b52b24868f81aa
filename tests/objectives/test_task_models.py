"""`model(**batch)` against the same documents run alone."""

import numpy as np
import pytest
import torch
from support.tasks import (
    MASKED,
    SPANS,
    extra_value,
    on_ranks,
    preference_store,
    question_store,
    segments,
    sequences,
    task_store,
    tiny,
    with_signals,
)

import batchwright as bw

TEXTS = sequences(5, shortest=2)
FOR_MODEL = {"format": "transformers", "shuffle": False}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.filterwarnings("ignore:format='transformers' leaves out rows without a label")
@pytest.mark.parametrize(("kind", "side"), [("bert", "right"), ("roberta", "right"), ("gpt2", "left")])
@pytest.mark.parametrize(
    ("labels", "field", "expected"),
    [
        ([2, None, 0, -1, 1], {"kind": "int"}, [2, None, 0, None, 1]),
        (["b", "c", None, "a", "a"], {"kind": "text", "names": ("c", "b", "a")}, [1, 0, None, 2, 2]),
        ([0.5, None, -1.0, 3, 2.5], {"kind": "float"}, [0.5, None, -1.0, 3.0, 2.5]),
        (
            [["a", "c"], [], None, ["b"], ["a"]],
            {"kind": "text", "is_list": True, "names": ("a", "b", "c")},
            [[1.0, 0, 1], [0.0, 0, 0], None, [0.0, 1, 0], [1.0, 0, 0]],
        ),
    ],
)
def test_neither_filler_nor_unlabelled_rows_change_a_classifiers_loss(kind, side, labels, field, expected):
    model = tiny("AutoModelForSequenceClassification", kind, num_labels=1 if field["kind"] == "float" else 3)
    [batch] = bw.Loader(bw.pad(task_store({"": TEXTS}, labels, **field), side=side), 8, with_ids=True, **FOR_MODEL)
    known = [(ids, label) for ids, label in zip(TEXTS, expected, strict=True) if label is not None]
    alone = [model(torch.tensor([ids]), labels=torch.tensor([label])).loss for ids, label in known]
    torch.testing.assert_close(model(**batch).loss, torch.stack(alone).mean())


def test_a_rank_without_a_labelled_row_has_no_score_to_learn():
    data = bw.pad(task_store({"": TEXTS[:3]}, [0.5, None, 1.5], kind="float"))
    with pytest.warns(bw.BatchwrightWarning, match="leaves out rows without a label"):
        [batches] = on_ranks(data, 6, 3, with_ids=True, **FOR_MODEL)
    assert [batch["labels"].tolist() for batch in batches[:2]] == [[0.5], [1.5]]
    assert "labels" not in batches[2] and batches[2]["source_ids"].tolist() == [-1]
    assert tiny("AutoModelForSequenceClassification", num_labels=1)(**batches[2]).logits.isfinite().all()


@pytest.mark.parametrize("problem_type", [None, "regression", "multi_label_classification"])
def test_weights_keep_the_kind_of_loss_of_a_classifier_with_one_output(problem_type):
    model = tiny("AutoModelForSequenceClassification", num_labels=1, problem_type=problem_type)
    store = task_store({"": TEXTS}, [[1.0], [0.0], [0.0], [1.0], [1.0]], kind="float", is_list=True)
    doubled = with_signals(store, values={extra_value("loss_weights", "float"): [2.0] * 5})
    plain, weighted = (bw.Loader(bw.pad(data), 5, model=model) for data in (store, doubled))
    torch.testing.assert_close(weighted.loss(model, weighted[0]), 2 * plain.loss(model, plain[0]))


def test_the_loss_of_answers_is_that_of_each_row_alone_at_any_width():
    model, store = tiny("AutoModelForQuestionAnswering"), question_store(5)
    alone = torch.stack([model(**batch).loss for batch in bw.Loader(bw.pad(store), 1, model=model)]).mean()
    for data in bw.pad(store), bw.pad(store, 40, fixed_width=True):
        loader = bw.Loader(data, 8, model=model)
        torch.testing.assert_close(loader.loss(model, loader[0]), alone)


def test_the_keys_of_each_task():
    def keys(store, **options):
        return sorted(bw.Loader(bw.pad(store), 8, **FOR_MODEL, **options)[0])

    usual = ["attention_mask", "input_ids", "labels"]
    assert keys(task_store({"": TEXTS}, [1] * 5, kind="int")) == usual
    assert keys(task_store({"": TEXTS}, [None] * 5)) == keys(task_store({"prompt": TEXTS})) == usual[:2]
    assert keys(task_store({"source": TEXTS, "target": TEXTS})) == usual
    assert keys(bw.from_tokens(TEXTS), objective=MASKED) == keys(bw.from_tokens(TEXTS), objective=SPANS) == usual
    assert keys(preference_store(3)) == ["attention_mask", "completion_mask", "input_ids"]
    of_texts = ["a_attention_mask", "a_input_ids", "b_attention_mask", "b_input_ids"]
    assert keys(task_store({"a": TEXTS, "b": TEXTS})) == of_texts
    assert keys(task_store({"a": TEXTS, "b": TEXTS}, [0.5] * 5, kind="float")) == [*of_texts, "labels"]


@pytest.mark.parametrize(("side", "shift"), [("right", False), ("left", False), ("right", True)])
def test_an_encoder_decoders_loss_is_that_of_its_pairs_alone(side, shift):
    model, targets = tiny("AutoModelForSeq2SeqLM", "t5"), sequences(5, 1, longest=20)
    data = bw.pad(task_store({"source": TEXTS, "target": targets}), side=side)
    [batch] = bw.Loader(data, 8, shift=shift, with_ids=True, **FOR_MODEL)
    pairs = zip(TEXTS, targets, strict=True)
    total = sum(model(torch.tensor([ids]), labels=torch.tensor([own])).loss * len(own) for ids, own in pairs)
    torch.testing.assert_close(model(**batch).loss, total / sum(map(len, targets)))


def test_prompts_generate_what_they_do_alone():
    model, options = tiny("AutoModelForCausalLM", "gpt2"), {"max_new_tokens": 3, "min_new_tokens": 3}
    [batch] = bw.Loader(bw.pad(task_store({"prompt": TEXTS})), 8, **FOR_MODEL)
    alone = [model.generate(torch.tensor([ids]), **options)[0, -3:].tolist() for ids in TEXTS]
    assert model.generate(**batch, **options)[:, -3:].tolist() == alone


MODERN = {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "settings"), [("bert", {}), ("roberta", {"pad_token_id": 1}), ("modernbert", MODERN)])
def test_a_packed_encoder_gives_its_documents_alone(attention, kind, settings):
    model, data = tiny("AutoModelForMaskedLM", kind, attention, **settings), bw.pack(bw.from_tokens(TEXTS), 24)
    loader = bw.Loader(data, 4, model=model, objective=MASKED, shuffle=False, with_ids=True)
    plain = bw.Loader(data, 4, format="torch", objective=MASKED, shuffle=False, with_ids=True)[0]
    together = plain | {"logits": model(**loader[0]).logits}
    for (_, ids), (_, logits) in zip(segments(together), segments(together, "logits"), strict=True):
        torch.testing.assert_close(torch.tensor(logits), model(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
    assert bw.check_packing(model, bw.Loader(data, 4, objective=MASKED)).ok
    assert bw.check_packing(model, bw.Loader(bw.pad(data.store), 4, objective=MASKED)).ok


def test_check_packing_sees_an_encoder_that_ignores_the_mask():
    model, loader = tiny("AutoModelForMaskedLM"), bw.Loader(bw.pack(bw.from_tokens(TEXTS), 24), 4, objective=MASKED)

    def open_the_mask(module, args, given):
        return args, {key: value * 0 if key == "attention_mask" else value for key, value in given.items()}

    model.register_forward_pre_hook(open_the_mask, with_kwargs=True)
    assert "Documents in a row affect each other" in bw.check_packing(model, loader).advice
    with pytest.raises(bw.BatchwrightError, match="AutoModelForMaskedLM"):
        bw.check_packing(tiny("AutoModelForCausalLM", "gpt2"), loader)


def test_packed_spans_give_t5_its_documents_alone():
    model, data = tiny("AutoModelForSeq2SeqLM", "t5"), bw.pack(bw.from_tokens(sequences(8)), 24)
    [batch] = bw.Loader(data, 4, objective=SPANS, format="torch", shift=True, with_ids=True)

    def mask(*args, **options):
        return torch.where(bw.block_diagonal_mask(*args, **options), 0, torch.finfo().min)

    encoder, decoder = batch["segment_ids"], batch["decoder_segment_ids"]
    states = model.decoder(
        batch["decoder_input_ids"],
        attention_mask=mask(decoder),
        encoder_hidden_states=model.encoder(batch["input_ids"], attention_mask=mask(encoder, causal=False))[0],
        encoder_attention_mask=mask(decoder, key_segment_ids=encoder),
        use_cache=False,
    )[0]
    of_decoder = ("decoder_segment_ids", "decoder_document_ids")
    labels, together = dict(segments(batch, "labels", *of_decoder)), batch | {"states": states}
    for (document, ids), (_, own) in zip(segments(batch), segments(together, "states", *of_decoder), strict=True):
        alone = model(torch.tensor([ids]), labels=torch.tensor([labels[document]]), output_hidden_states=True)
        torch.testing.assert_close(torch.tensor(own), alone.decoder_hidden_states[-1][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("length", "stride"), [(8, 3), (8, 7), (8, 1), (64, 32)])
def test_perplexity_through_windows_is_that_of_a_sliding_loop(length, stride):
    model, documents = tiny("AutoModelForCausalLM", "gpt2"), [*sequences(2, shortest=15, longest=22), [5], [6] * 8]
    total = 0
    for ids in map(torch.tensor, documents):
        scored = 1
        for start in range(0, len(ids), stride):
            window = ids[start : start + length]
            losses = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
            total, scored = total + losses[scored - start - 1 :].sum(), start + len(window)
            if scored == len(ids):
                break
    data = bw.windows(bw.from_tokens(documents), length, stride=stride)
    for world_size, shift in ((1, False), (3, True)):
        steps = on_ranks(data, 12, world_size, format="transformers", shift=shift)
        found = sum(model(**batch).loss * batch["num_items_in_batch"] for step in steps for batch in step)
        assert sum(step[0]["num_items_in_batch"] for step in steps) == sum(len(ids) - 1 for ids in documents)
        torch.testing.assert_close(found, total)
    assert data.stats["tokens"] == sum(np.count_nonzero(batch["segment_ids"]) for batch in bw.Loader(data, 7))
