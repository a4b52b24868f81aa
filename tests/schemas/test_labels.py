import numpy as np
import pytest

import batchwright as bw


@pytest.fixture
def labelled(prepare):
    return lambda cells, **options: prepare(
        [{"text": "a", "label": cell} for cell in cells], schema="classification", **options
    )


def labels(store):
    """As numbers."""

    def number(label):
        if isinstance(label, list):
            return [number(item) for item in label]
        return store.label_names.index(label) if isinstance(label, str) else label

    return [number(document["label"]) for document in store]


@pytest.mark.parametrize(
    ("cells", "expected", "names"),
    [
        ([2, "0", " 1 ", np.int64(3), True], [2, 0, 1, 3, 1], None),
        ([1, None, "", float("nan"), -100], [1, None, None, None, None], None),
        (["0.5", 2, "1e1", np.float32(0.25)], [0.5, 2, 10, 0.25], None),
        ([-0.5, -1, -1.0, -2], [-0.5, -1, -1, -2], None),
        (["pos", "neg", None, "pos"], [1, 0, None, 1], ["neg", "pos"]),
        ([[0, 1], "[1, 0]", np.array([1, 1])], [[0, 1], [1, 0], [1, 1]], None),
        ([["b", "a"], "['b']", []], [[1, 0], [1], []], ["a", "b"]),
        ([str(np.array(["b", "a"])), str(np.array(["b"]))], [[1, 0], [1]], ["a", "b"]),
        ([str(np.array([1, 0])), str(np.array([0.5, -1]))], [[1, 0], [0.5, -1]], None),
        (["[10-20]", "[0-10]"], [1, 0], ["[0-10]", "[10-20]"]),
    ],
)
def test_labels_are_read_in_each_spelling(cells, expected, names, labelled):
    store = labelled(cells)
    assert labels(store) == expected and not store.warnings
    assert (store.label_names and list(store.label_names)) == names
    assert store.stats.get("unlabelled_records", 0) == expected.count(None)


def test_minus_one_is_unlabelled_unless_it_is_named_as_a_class(labelled):
    store = labelled([1, -1, "-1", 0])
    assert labels(store) == [1, None, None, 0] and "label_names" in store.warnings[0]
    assert labels(labelled([4.5, -1.0])) == [4.5, None]
    assert labels(labelled([1, -1, "-1", 0], label_names=["-1", "0", "1"])) == [2, 0, 0, 1]


def test_given_names_fix_the_order(labelled):
    assert labels(labelled(["yes", "no"], label_names=["yes", "maybe", "no"])) == [0, 2]
    assert labels(labelled([5, "1"], label_names=["1", "2", "3", "4", "5"])) == [4, 0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[1, 0, 1], [0, 0, 0]], [[1, 0, 1], [0, 0, 0]]),
        ([[0.5, 0.0, 0.25], [0, 1, 0]], [[0.5, 0, 0.25], [0, 1, 0]]),
        ([[2], [0, 1], [0, 1, 2]], [[0, 0, 1], [1, 1, 0], [1, 1, 1]]),
    ],
)
def test_names_leave_a_number_for_each_class_as_it_is(cells, expected, labelled):
    data = bw.pad(labelled(cells, label_names=["a", "b", "c"]))
    assert bw.Loader(data, len(cells), shuffle=False)[0]["labels"].tolist() == expected


def test_vectors_beside_lists_of_classes_are_refused(labelled):
    data = bw.pad(labelled([[1, 0, 1], [2]], label_names=["a", "b", "c"]))
    with pytest.raises(bw.InputError, match="record 2 lists 1 numbers, but other labels have a number for each"):
        bw.Loader(data, 2)[0]


def test_an_update_does_not_mix_two_meanings_of_minus_one(tmp_path):
    def update():
        return bw.prepare(tmp_path / "*.csv", tmp_path / "out", tokenizer="bytes", schema="classification", update=True)

    (tmp_path / "b.csv").write_text("text,label\nx,-1.0\ny,0.5\n")
    with pytest.warns(bw.BatchwrightWarning, match="unlabelled"):
        update()
    (tmp_path / "a.csv").write_text("text,label\nz,-0.5\n")
    with pytest.raises(bw.StoreError, match="another meaning of the label -1"):
        update()


@pytest.mark.parametrize("names", [("source", "target"), ("chosen", "rejected"), ("prompt",)])
def test_texts_without_a_label_cannot_pass_for_another_task(names, prepare):
    records = [dict.fromkeys(names, "Some words.")]
    with pytest.raises(bw.ArgumentError, match=f"other names, as in columns=.'{names[0]}_text'"):
        prepare(records, schema="texts", columns={name: name for name in names})
    store = prepare(records, schema="texts", columns={f"{name}_text": name for name in names})
    assert f"{names[0]}_text_attention_mask" in bw.Loader(bw.pad(store), 1)[0]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["yes", "maybe"], {"label_names": ["yes", "no"]}, "Record 2 .*'maybe' is not one of label_names"),
        ([1, "yes"], {}, "both whole numbers and texts: 1 at record 1.*'yes' at record 2"),
        ([1, [1]], {}, "both whole numbers and lists"),
        ([1, {"a": 1}], {}, "Record 2 .*a label is a number"),
        ([1.0, float("inf")], {}, "Record 2 .*inf"),
        ([[1], [[1]]], {}, "Record 2 .*a list of labels"),
        ([2, -2], {}, "Record 2 .*numbered from 0"),
    ],
)
def test_labels_that_cannot_work_are_refused(cells, options, message, labelled):
    with pytest.raises(bw.BatchwrightError, match=message):
        labelled(cells, **options)


def test_a_file_without_labels_warns_unless_that_is_said(prepare):
    records = [{"sentence": "a"}] * 100 + [{"sentence": "b", "label": 3}]
    store = prepare(records, schema="classification")
    assert labels(store)[-2:] == [None, 3] and "columns={'label': None}" in store.warnings[0]
    store = prepare(records, schema="classification", columns={"label": None})
    assert labels(store)[-2:] == [None, None] and not store.warnings


def test_label_names_are_refused_where_no_label_is_kept(prepare):
    with pytest.raises(bw.BatchwrightError, match=r"label_names is .*schema='classification'"):
        prepare([{"text": "a", "label": "x"}], label_names=["x"])
