"""Stores as release 0.1 described them, from inputs that are now read otherwise."""

import warnings

import pytest
from compatibility import released
from support import write_jsonl

import batchwright as bw

PAIR = {"query": "Sky?", "chosen": " Blue", "rejected": " Green"}
ANSWER = {"prompt": "Sky?", "completion": " Blue"}


def as_released(records, folder, left_out):
    """That release did what `left_out` does now. Returns the call that made the store."""
    source = write_jsonl(folder / "in.jsonl", records)

    def run(**options):
        return bw.prepare(source, folder / "out", tokenizer="bytes", quiet=True, **options)

    def change(tree):
        schema = tree["job"]["settings"]["schema"]
        del tree["job"]["fixes"], schema["absent"]
        schema["late"] = {"system": "system", "context": "doubtful"}

    run(columns=dict.fromkeys(left_out))
    released.edit_manifest(folder / "out", change)
    return run


@pytest.mark.parametrize(
    ("records", "column", "fault"),
    [
        ([PAIR], "query", "part of the prompt"),
        ([ANSWER | {"label": True}, ANSWER | {"label": False}], "label", "not for training"),
        ([{"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}], "seq_lengths", "packed already"),
    ],
)
def test_it_is_reused_with_a_warning_until_it_is_overwritten(records, column, fault, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        run = as_released(records, tmp_path, [column])
    before = bw.open(tmp_path / "out").fingerprint
    with pytest.warns(bw.BatchwrightWarning, match=f"before a fix: .*{fault}"):
        assert run().fingerprint == before
    with warnings.catch_warnings(action="ignore"):
        assert run(overwrite=True).fingerprint != before


def test_other_stores_are_reused_in_silence_unless_a_role_is_now_left_out(tmp_path):
    run = as_released([ANSWER], tmp_path, [])
    with warnings.catch_warnings(action="error"):
        run()
    with pytest.raises(bw.BatchwrightError, match="holds a store already"):
        run(columns={"system": None})
