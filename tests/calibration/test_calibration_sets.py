import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import documents, write_jsonl

import batchwright as bw
from batchwright.calibration import sample_documents, sample_windows


def numbered(lengths, **options):
    """Each token's id is its position in the store, plus 1."""
    return bw.from_tokens(np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1]), **options)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=12), st.integers(1, 6), st.booleans(), st.integers(0, 3))
@settings(max_examples=40)
def test_windows_are_exactly_the_full_ones(lengths, length, within, seed):
    store = numbered(lengths)
    runs = documents(store) if within else [list(range(1, sum(lengths) + 1))]
    full = [run[start : start + length] for run in runs for start in range(0, len(run) - length + 1, length)]
    with pytest.raises(bw.BatchwrightError, match=f"only {len(full)} full window"):
        sample_windows(store, len(full) + 1, length, within_documents=within)
    if full:
        rows = sample_windows(store, len(full), length, seed=seed, within_documents=within)
        assert sorted(documents(rows)) == full
        origins = zip(rows.documents, rows.starts, strict=True)
        assert [store[d]["input_ids"][start] for d, start in origins] == [ids[0] for ids in documents(rows)]
        assert all(batch["attention_mask"].all() for batch in rows.batches(3))


def test_too_small_a_corpus_names_the_real_count():
    with pytest.raises(ValueError, match=r"count is 8.*100 tokens hold only 3 full windows of 32"):
        sample_windows(numbered([100]), 8, 32)
    with pytest.raises(ValueError, match=r"count is 3.*only 2 usable documents, besides 1 document longer"):
        sample_documents(numbered([2, 9, 3]), 3, max_length=4, overflow="drop")
    with pytest.raises(ValueError, match="only 0 usable"):
        sample_documents(numbered([9]), None, max_length=4, overflow="drop")


def test_choice_is_pinned_by_the_seed():
    store = numbered([4] * 100)
    assert sample_documents(store, 4).documents.tolist() == [99, 90, 34, 42]
    assert sample_windows(store, 4, 4).documents.tolist() == [27, 50, 83, 73]
    assert documents(sample_documents(store, 9))[:4] == documents(sample_documents(store, 4))
    assert documents(sample_documents(store, 4, seed=1)) != documents(sample_documents(store, 4))


def test_documents_are_whole_and_those_left_out_are_counted():
    store = numbered([2, 0, 9, 3])
    rows = sample_documents(store, None, max_length=4, overflow="drop")
    assert sorted(documents(rows)) == [[1, 2], [12, 13, 14]]
    assert rows.stats == {"rows": 2, "tokens": 5, "available_rows": 2, "too_long_documents": 1, "empty_documents": 1}


def test_a_store_on_disk_gives_the_same_rows_however_it_is_sharded(tmp_path):
    parts = [[{"text": f"part {part} line {n} " * (n % 4 + 1)} for n in range(9)] for part in range(3)]
    files = [write_jsonl(tmp_path / f"{number}.jsonl", part) for number, part in enumerate(parts)]
    sharded = bw.prepare(files, tmp_path / "store", tokenizer="bytes", workers=1, part_bytes=200)
    whole = bw.from_tokens(documents(sharded))
    count = whole.stats["tokens"] // 50
    assert documents(sample_windows(sharded, count, 50)) == documents(sample_windows(whole, count, 50))
    assert documents(sample_documents(sharded, 20)) == documents(sample_documents(whole, 20))


@pytest.mark.parametrize("answer", ["chosen", "rejected"])
def test_preference_data_gives_one_side(tmp_path, answer):
    records = [{"prompt": "Well? ", "chosen": "chosen", "rejected": "rejected"}] * 2
    store = bw.prepare(records, tmp_path / "pairs", tokenizer="bytes", workers=1)
    row = sample_documents(store, 1, answer=answer)[0]
    assert bytes(row["input_ids"][row["loss_mask"]][:-1].tolist()).decode() == answer


def test_batches():
    store = bw.from_tokens(
        [[5, 9], [1, 2, 3], [4]],  # The pad id is a real token too.
        loss_masks=[[0, 1], [0, 0, 1], [1]],
        pad_id=9,
        columns={"token_type_ids": [[0, 1], [0, 1, 1], [0]]},
    )
    rows = sample_documents(store, 3)
    first, last = rows.batches(2, labels=True, supervised_only=True)
    assert {key: value.tolist() for key, value in first.items()} == {
        "input_ids": [[1, 2, 3], [5, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "token_type_ids": [[0, 1, 1], [0, 1, 0]],
        "token_mask": [[0, 0, 1], [0, 1, 0]],
        "labels": [[-100, -100, 3], [-100, 9, -100]],
    }
    assert last["input_ids"].tolist() == [[4]]
    assert {value.dtype for value in first.values()} == {torch.int64}
    (fixed,) = rows.batches(3, sort=False, width=4)
    assert fixed.keys() == {"input_ids", "attention_mask", "token_type_ids"}
    assert fixed["input_ids"].tolist() == [ids + [9] * (4 - len(ids)) for ids in documents(rows)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: sample_windows(store, 0, 2), "count is 0"),
        (lambda store: sample_windows([[1, 2]], 1, 2), "store is"),
        (lambda store: sample_documents(store, 1).batches(1, width=2), "width is 2; use 3"),
        (lambda store: sample_documents(store, 1).batches(1, supervised_only=True), "loss mask"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        call(numbered([3]))
