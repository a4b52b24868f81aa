"""Batches against a slow, obvious reference. Every token has an id of its own, so it can be traced."""

import warnings
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwright as bw
from batchwright._engine.rows import dataset
from batchwright._engine.rows.best_fit import best_fit

PAD = 7
FIRST_ID = 10


@st.composite
def cases(draw):
    lengths = draw(st.lists(st.integers(0, 20), min_size=1, max_size=25))
    ids = iter(range(FIRST_ID, 10**6))
    documents = [[next(ids) for _ in range(length)] for length in lengths]
    masks = draw(st.none() | st.tuples(*(st.lists(st.booleans(), min_size=n, max_size=n) for n in lengths)))
    settings = {
        "overflow": draw(st.sampled_from(["split", "truncate", "drop"])),
        "keep": draw(st.sampled_from(["start", "end"])),
    }
    method = draw(st.sampled_from(["best_fit", "concat", "left", "right"]))
    return documents, masks, draw(st.integers(1, 12)), method, settings


def plan(documents, masks, length, method, settings):
    halves = [[token / 2 for token in document] for document in documents]
    store = bw.from_tokens(documents, loss_masks=masks, pad_id=PAD, columns={"half": halves})
    with warnings.catch_warnings(action="ignore", category=bw.BatchwrightWarning):
        if method in ("left", "right"):
            return bw.pad(store, length, side=method, **settings)
        return bw.pack(store, length, method=method, **settings)


def delivered(document, length, overflow, keep):
    if len(document) <= length or overflow == "split":
        return document
    return [] if overflow == "drop" else document[:length] if keep == "start" else document[-length:]


def reference_row(tokens, following, supervised):
    """What a row must hold, given only its token ids."""
    row = {key: [] for key in ("labels", "targets", "position_ids", "segment_ids", "half")}
    segment, position, previous = 0, 0, None
    for token in tokens:
        opens = following.get(previous) != token
        segment, position = (segment + (token != PAD), 0) if opens else (segment, position + 1)
        row["labels"].append(token if not opens and token in supervised else -100)
        row["targets"].append(following[token] if following.get(token) in supervised else -100)
        row["position_ids"].append(position)
        row["segment_ids"].append(0 if token == PAD else segment)
        row["half"].append(0 if token == PAD else token / 2)
        previous = token
    return row


@settings(max_examples=150)
@given(cases(), st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from([3, 2**20]))
@pytest.mark.slow
def test_every_token_comes_once_an_epoch_with_the_reference_labels(case, batch_size, shift, shuffle, group):
    documents, masks, length, method, settings = case
    kept = [delivered(document, length, **settings) for document in documents]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "GROUP_DOCUMENTS", group)
        data = plan(*case)
        stats = data.stats
    assert stats["tokens"] == sum(map(len, kept))
    assert stats["tokens"] + stats["dropped_tokens"] + stats["truncated_tokens"] == sum(map(len, documents))
    assert stats["empty_documents"] == documents.count([])
    if not any(kept):
        assert len(data) == 0
        return
    following = {token: after for document in kept for token, after in pairwise(document)}
    supervised = {t for d, doc in enumerate(documents) for i, t in enumerate(doc) if masks is None or masks[d][i]}
    loader = bw.Loader(data, batch_size, shift=shift, shuffle=shuffle, with_num_targets=True)
    batches, seen, rows_of = list(loader), [], {}
    assert len(batches) == len(loader) == -(-len(data) // batch_size)
    scored, unused = ("targets", "labels") if shift else ("labels", "targets")
    for step, batch in enumerate(batches):
        assert unused not in batch
        assert ("attention_mask" in batch) == (method in ("left", "right"))
        assert batch["num_targets"] == max((batch[scored] != -100).sum(), 1)
        for index, tokens in enumerate(batch["input_ids"].tolist()):
            real = [token for token in tokens if token != PAD]
            padding = [PAD] * (len(tokens) - len(real))
            assert tokens == (padding + real if method == "left" else real + padding)
            for key, expected in reference_row(tokens, following, supervised).items():
                assert key == unused or batch[key][index].tolist() == expected, key
            if "attention_mask" in batch:
                mask = batch["attention_mask"][index]
                assert mask.tolist() == [token != PAD for token in tokens] if real else mask.sum() == 1
            seen += real
            rows_of |= dict.fromkeys(real, (step, index))
    assert sorted(seen) == [token for document in kept for token in document]
    spread = [len({rows_of[token] for token in document}) for document in kept]
    assert stats["split_documents"] == sum(rows > 1 for rows in spread)
    if method != "concat":
        assert spread == [-(-len(document) // length) for document in kept]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=80))
def test_best_fit_fills_rows_as_the_textbook_algorithm_does(lengths):
    free = []
    for length in sorted(lengths, reverse=True):
        tightest = min((space for space in free if space >= length), default=30)
        if tightest in free:
            free.remove(tightest)
        free.append(tightest - length)
    items, offsets = best_fit(np.array(lengths), 30)
    assert sorted(items) == list(range(len(lengths)))
    assert sorted(30 - sum(lengths[i] for i in items[a:b]) for a, b in pairwise(offsets)) == sorted(free)


@pytest.mark.parametrize("side", ["left", "right"])
def test_wide_rows_are_padded_like_narrow_ones(side):
    documents = [list(range(1, 301)), [5, 6]]
    batch = bw.Loader(bw.pad(bw.from_tokens(documents), side=side, multiple_of=8), 2, shuffle=False)[0]
    for row, document in zip(batch["input_ids"].tolist(), documents, strict=True):
        padding = [0] * (304 - len(document))
        assert row == (document + padding if side == "right" else padding + document)
