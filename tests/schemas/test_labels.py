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


def test_minus_one_is_unlabelled_beside_classes_from_zero_or_positive_scores(labelled):
    store = labelled([2, -1, "-1", 0])
    assert labels(store) == [2, None, None, 0] and store.stats["minus_one_labels"] == 2 and not store.warnings
    assert labels(labelled([4.5, -1.0])) == [4.5, None] and labels(labelled([-1, -1])) == [None, None]


def from_csv(cells, folder, prepare, **options):
    (folder / "in.csv").write_text("text,label\n" + "".join(f'a,"{cell}"\n' for cell in cells))
    return prepare(folder / "in.csv", schema="classification", **options)


@pytest.mark.parametrize(
    ("cells", "expected", "names"),
    [
        (["1", "0", "NA", "n/a", "NULL", "None", "nan", "-", "?", "#N/A"], [1, 0] + [None] * 8, None),
        (["b", "a", "NA", "N/A", "null", "None", "NaN", "-"], [1, 0] + [None] * 6, ("a", "b")),
        (["none", "racism"], [0, 1], ("none", "racism")),
        (["None", "Mild"], [1, 0], ("Mild", "None")),
        (["+", "-"], [0, 1], ("+", "-")),
        (["4,5", "3", "NA", "1,250", "\u22120,5"], [4.5, 3, None, 1.25, -0.5], None),
        (["1,250", "1,250.5"], [1250, 1250.5], None),
        (["5.0", "1.0"], [5.0, 1.0], None),
        (["joy,fear", "joy", "anger"], [[2, 1], [2], [0]], ("anger", "fear", "joy")),
        (["joy; fear", "joy"], [[1, 0], [1]], ("fear", "joy")),
        (["Arts, Crafts", "Toys"], [0, 1], ("Arts, Crafts", "Toys")),
    ],
)
def test_labels_are_read_as_tables_spell_them(cells, expected, names, prepare, tmp_path):
    store = from_csv(cells, tmp_path, prepare)
    assert (labels(store), store.label_names, store.warnings) == (expected, names, [])


@pytest.mark.parametrize(
    ("cells", "message", "steps"),
    [
        (["-1", "1"], r"-1 in 1 record, beside \[1\]", [(["-1", "1"], [0, 1]), (["0", "1"], [None, 1])]),
        (["1", "-1", "0"], "-1 in 1 record", [(["-1", "0", "1"], [2, 0, 1]), (["0", "1"], [1, None, 0])]),
        (["1.0", "0.0", "", "2.0"], "pandas", [(["0", "1", "2"], [1, 0, None, 2]), ([], [1.0, 0.0, None, 2.0])]),
        (["-1.0", "1.0"], "only whole numbers", [(["-1", "1"], [0, 1]), ([], [-1.0, 1.0])]),
        (["-1", "0.5"], "beside scores", [([], [-1, 0.5])]),
        (["3.5"] * 100 + ["-1", "-0.5"], "beside scores", [([], [3.5] * 100 + [-1, -0.5])]),
        (["good"] * 100 + ["Good", "bad"], "both 'Good' and 'good'", [(["Good", "bad"], [0] * 101 + [1])]),
        (["EU", "NA"], "'NA', which may be a class", [(["EU", "NA"], [0, 1])]),
        (["a"] * 100 + ["a,b"], "'a,b', though its first cells", [(["a", "a,b"], [0] * 100 + [1])]),
        ([""] * 100 + ["4,5"], "numbers such as '4,5'", [(["4,5"], [None] * 100 + [0])]),
        (["[3]", "[27]"], r"whole numbers, such as \[27\]", [([], [[3], [27]])]),
    ],
)
def test_a_column_with_two_readings_is_refused_with_the_step_for_each(cells, message, steps, prepare, tmp_path):
    with pytest.raises(bw.InputError, match=f"Column 'label' holds .*{message}") as refusal:
        from_csv(cells, tmp_path, prepare)
    for names, expected in steps:
        assert f"label_names={names}" in str(refusal.value)
        assert labels(from_csv(cells, tmp_path, prepare, label_names=names)) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.0", "", "1.0"], [0, -100, 1]),
        (["0,0", "NaN", "1,0"], [0, -100, 1]),
        (["No", "NA", "YES"], [0, -100, 1]),
        (["False", "", "TRUE"], [0, -100, 1]),
        (["0,1", "1", "0"], [[1, 1], [0, 1], [1, 0]]),
    ],
)
def test_classes_reach_the_batch_beside_their_names(cells, expected, prepare, tmp_path):
    store = from_csv(cells, tmp_path, prepare, label_names=["no", "yes"])
    assert batch_labels(store) == expected


def batch_labels(store):
    return bw.Loader(bw.pad(store), len(store), shuffle=False)[0]["labels"].tolist()


def test_minus_one_and_one_are_not_taken_for_the_numbers_of_two_names(labelled):
    with pytest.raises(bw.InputError, match="names with a transform"):
        labelled([-1, 1], label_names=["no", "yes"])
    spell = {"transform": lambda item: item | {"label": "yes" if item["label"] > 0 else "no"}}
    assert labels(labelled([-1, 1], label_names=["no", "yes"], **spell)) == [0, 1]


@pytest.mark.parametrize(
    "tags", [["B-ORG", "O", "B-MISC"], "B-ORG O B-MISC", ["PROPN", "VERB", "ADJ"], [3, 0, 7]], ids=str
)
def test_a_tag_for_each_word_is_refused(tags, prepare):
    shorter = " ".join(tags.split()[:2]) if isinstance(tags, str) else tags[:2]
    records = [{"text": "EU rejects German", "labels": tags}, {"text": "EU rejects", "labels": shorter}]
    with pytest.raises(bw.InputError, match="'labels' holds a tag for each word"):
        prepare(records, schema="classification")
    assert labels(prepare(records, schema="classification", columns={"label": None})) == [None, None]


def declared(names, numbers):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict({"text": ["a"] * len(numbers), "label": numbers}, features)


@pytest.mark.parametrize("form", ["dataset", "numpy", "iterable", "table", "parquet", "saved"])
def test_classes_keep_the_names_that_their_features_declare(form, prepare, tmp_path):
    dataset = declared(["warm", "cold", "mild"], [0, 1, -1])
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    inputs = {
        "dataset": dataset,
        "numpy": dataset.with_format("numpy"),
        "iterable": dataset.to_iterable_dataset(),
        "table": dataset.data.table,
        "parquet": tmp_path / "a.parquet",
        "saved": tmp_path / "saved",
    }[form]
    store = prepare(inputs, schema="classification", metadata=["label"])
    assert (store.label_names, batch_labels(store)) == (("warm", "cold", "mild"), [0, 1, -100])
    assert store.metadata("label").tolist() == [0, 1, -1]
    assert batch_labels(prepare(inputs, schema="classification", label_names=["cold", "warm"])) == [1, 0, -100]


@pytest.mark.parametrize("form", ["frame", "parquet", "lists"])
def test_ordered_categories_keep_their_order(form, prepare, tmp_path):
    import pandas
    import pyarrow

    names = ["low", "NA", "high"]
    inputs = pandas.DataFrame({"text": "a", "label": pandas.Categorical(["high", "low", None], names, ordered=True)})
    if form == "parquet":
        inputs.to_parquet(inputs := tmp_path / "a.parquet")
    elif form == "lists":
        items = pyarrow.DictionaryArray.from_arrays([2, 0], names, ordered=True)
        inputs = pyarrow.table({"text": ["a"], "label": pyarrow.ListArray.from_arrays([0, 2], items)})
    store = prepare(inputs, schema="classification", metadata=["label"])
    assert (list(store.label_names), batch_labels(store)) == (names, [[1, 0, 1]] if form == "lists" else [2, 0, -100])


def test_a_transform_sees_the_numbers_of_declared_classes(prepare):
    dataset = declared(["warm", "cold"], [0, 1])
    store = prepare(dataset, schema="classification", transform=lambda item: item if item["label"] == 1 else None)
    assert [document["label"] for document in store] == ["cold"] and store.label_names == ("warm", "cold")


def test_files_and_stores_of_opposite_orders_are_joined_by_name(prepare, labelled, tmp_path):
    files = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    declared(["warm", "cold"], [0, 1]).to_parquet(files[0])
    declared(["cold", "warm", "mild"], [0, 2]).to_parquet(files[1])
    together = prepare(files, schema="classification")
    assert (together.label_names, batch_labels(together)) == (("warm", "cold", "mild"), [0, 1, 1, 2])
    first = prepare(files[0], schema="classification")
    for second in (prepare(files[1], schema="classification"), labelled([0, 2], label_names=["cold", "warm", "mild"])):
        joined = bw.concat([first, second])
        assert (joined.fingerprint, batch_labels(joined)) == (together.fingerprint, [0, 1, 1, 2])


def test_stores_of_names_and_of_numbers_go_together(labelled):
    numbers, names = (labelled(cells, label_names=["no", "yes"]) for cells in ([1, None], ["no", "yes"]))
    assert batch_labels(bw.concat([numbers, names])) == [1, -100, 0, 1]
    mixed = bw.Loader(bw.mix({"a": bw.pad(numbers), "b": bw.pad(names)}, weights={"a": 1, "b": 1}), 4, steps=1)
    assert sorted(mixed[0]["labels"].tolist()) == [-100, 0, 1, 1]
    with pytest.raises(bw.ArgumentError, match="the same label_names"):
        bw.concat([labelled([1, 0]), names])


def test_an_update_keeps_the_numbers_of_the_old_classes(tmp_path):
    for name, cells in (("b", "x,neg\ny,pos\n"), ("a", "z,mixed\n")):
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{cells}")
        store = bw.prepare(
            tmp_path / "*.csv", tmp_path / "out", tokenizer="bytes", schema="classification", update=True
        )
    assert (store.label_names, batch_labels(store)) == (("neg", "pos", "mixed"), [2, 0, 1])


def test_the_summary_lists_the_classes(tmp_path, capsys):
    bw.prepare([{"text": "a", "label": item} for item in "ba"], tmp_path, tokenizer="bytes", schema="classification")
    assert "2 classes, ['a', 'b']" in capsys.readouterr().err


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

    (tmp_path / "b.csv").write_text("text,label\nx,-1.0\ny,4.5\n")
    update()
    (tmp_path / "a.csv").write_text("text,label\nz,-0.5\n")
    with pytest.raises(bw.StoreError, match="another reading of the labels"):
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
