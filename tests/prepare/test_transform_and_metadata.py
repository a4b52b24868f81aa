import datetime
import functools
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run_cli, run_python, texts, write_jsonl
from support.faults import litter, prepare, shards

import batchwright as bw

RECORDS = [{"body": f"text {n}", "n": n, "lang": "de" if n % 3 else "en"} for n in range(60)]
ENGLISH = [record["body"].upper() for record in RECORDS if record["lang"] == "en"]


def shout(record, lang="en"):
    return record | {"text": record.pop("body").upper()} if record["lang"] == lang else None


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", RECORDS)


def listed(store, name):
    return store.metadata(name).tolist()


@pytest.mark.parametrize("kind", ["file", "list", "generator"])
def test_a_transform_runs_before_the_schema_is_chosen_and_leaves_the_input_alone(kind, source, tmp_path):
    records = json.loads(json.dumps(RECORDS))
    inputs = {"file": source, "list": records, "generator": iter(records)}[kind]
    store = prepare(inputs, tmp_path / "out", transform=functools.partial(shout), metadata=["n"])
    assert (texts(store), listed(store, "n")) == (ENGLISH, list(range(0, 60, 3)))
    assert (store.stats["filtered_records"], store.origin(1).record) == (40, 4)
    assert records == RECORDS


def test_a_transform_that_changes_a_nested_list_does_so_once(tmp_path):
    def extend(record):
        record["words"].append("end")
        return {"text": " ".join(record["words"])}

    records = [{"words": ["a"]}]
    assert texts(prepare(records, tmp_path, transform=extend)) == ["a end"]
    assert records == [{"words": ["a"]}]


@pytest.mark.slow
def test_a_notebooks_lambda_reaches_workers_with_the_modules_beside_it(source, tmp_path):
    (tmp_path / "helpers.py").write_text("def loud(text):\n    return text.upper()\n")
    script = """import batchwright as bw, helpers
wanted = "en"
clean = lambda record: {"text": helpers.loud(record["body"])} if record["lang"] == wanted else None
bw.prepare("in.jsonl", "out", tokenizer="bytes", transform=clean, workers=2, part_bytes=1000)"""
    assert "left out 40 records" in run_python("-c", script, cwd=tmp_path).stderr
    assert texts(bw.open(tmp_path / "out")) == ENGLISH


@pytest.mark.slow
def test_the_command_takes_a_module_and_function_sizes_and_fields(source, tmp_path):
    (tmp_path / "cleaning.py").write_text("def clean(record):\n    return record | {'text': record['body'][5:]}\n")
    flags = ["--transform", "cleaning:clean", "--transform-version", "1", "--metadata", "n,lang", "--part-bytes", "1kB"]
    run_cli("prepare", source, "--tokenizer", "bytes", "-o", "out", *flags, cwd=tmp_path)
    store = bw.open(tmp_path / "out")
    assert texts(store) == [str(n) for n in listed(store, "n")]
    assert len(shards(store)) == -(-source.stat().st_size // 1000)


@pytest.mark.parametrize("inputs", [list, iter, None])
def test_the_sample_goes_on_until_the_transform_keeps_a_record(inputs, tmp_path):
    records = [{"text": str(n)} for n in range(1000)]
    given = inputs(records) if inputs else write_jsonl(tmp_path / "in.jsonl", records)
    store = prepare(given, tmp_path / "out", part_bytes=None, transform=lambda r: r if r["text"] == "998" else None)
    assert (texts(store), store.stats["filtered_records"]) == (["998"], 999)


def test_an_exception_makes_a_bad_record(source, tmp_path):
    def divide(record):
        return {"text": str(1 // (record["n"] - 7))}

    with pytest.raises(bw.InputError, match=r"in.jsonl, line 8: the transform raised ZeroDivisionError.* in divide"):
        prepare(source, tmp_path / "out", transform=divide)
    with pytest.warns(bw.BatchwrightWarning, match="Skipped 1 bad record"):
        store = prepare(source, tmp_path / "out", transform=divide, on_error="skip")
    assert (len(store), [bad.record for bad in store.skipped()]) == (59, [8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": lambda record, lock=threading.Lock(): record}, "cannot be pickled.*lock"),  # noqa: B008
        ({"transform": lambda record: record["body"]}, "line 1: the transform returned 'text 0'.*a dict, or None"),
        ({"transform": lambda record: None}, r"returned None for every record.*60 records"),
        ({"transform": "module:function"}, "give a function"),
        ({"transform_version": "1"}, "together with a transform"),
        ({"metadata": "lang"}, "give a list of names"),
        ({"metadata": ["n", "n"]}, "'n' twice"),
        ({"metadata": ["language"]}, r"'language', which no record has.*\['body', 'n', 'lang'\]"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_does_not_block_the_next_try(options, message, source, tmp_path):
    with pytest.raises(bw.BatchwrightError, match=message):
        prepare(source, tmp_path / "out", columns={"text": "body"}, **options)
    assert len(prepare(source, tmp_path / "out", columns={"text": "body"})) == 60


def test_a_transform_that_remembers_records_is_refused(tmp_path):
    seen, records = set(), [{"text": "a"}] * 2
    with pytest.raises(bw.ArgumentError, match=r"depend on the record alone.*deduplicate"):
        prepare(records, tmp_path, transform=lambda r: None if r["text"] in seen else seen.add("a") or r)
    assert texts(prepare(records, tmp_path).deduplicate()) == ["a"]


@pytest.mark.slow
def test_an_edited_transform_never_reuses_output_unless_its_version_says_so(source, tmp_path):
    out, german = tmp_path / "out", functools.partial(shout, lang="de")
    first = prepare(source, out, transform=shout)
    with pytest.raises(bw.StoreError, match=r"other documents.*transform_version.*overwrite"):
        prepare(source, out, transform=german)
    same = prepare(source, out, transform=lambda record: shout(record), part_bytes=999)
    assert shards(same) == shards(first) and not litter(same)
    versioned = shards(prepare(source, out, transform=shout, transform_version="1"))
    assert shards(prepare(source, out, transform=german, transform_version="1")) == versioned
    with pytest.raises(bw.StoreError, match="another transform_version"):
        prepare(source, out, transform=german, transform_version="2")
    with pytest.raises(bw.StoreError, match="another transform"):
        prepare(source, out, columns={"text": "body"})
    assert len(prepare(source, out, transform=german, transform_version="2", overwrite=True)) == 40


@pytest.mark.slow
def test_an_edited_transform_does_not_resume_the_parts_of_the_old_one(source, tmp_path):
    with pytest.raises(bw.InputError, match="line 60"):
        prepare(source, tmp_path / "out", transform=lambda r: {"text": "old" * (59 // (59 - r["n"]))})
    assert set(texts(prepare(source, tmp_path / "out", transform=lambda r: {"text": "new"}))) == {"new"}


def test_a_generator_runs_again_and_an_equal_store_is_kept(tmp_path):
    def run(shift, **options):
        return prepare(({"text": "a", "n": n + shift} for n in range(30)), tmp_path, metadata=["n"], **options)

    first = shards(run(0))
    assert shards(run(0, part_bytes=99)) == shards(run(0, overwrite=True)) == first
    with pytest.raises(bw.StoreError, match="generator"):
        run(1)
    assert listed(run(1, update=True), "n")[0] == 1


def test_metadata_stays_with_its_document_and_out_of_the_fingerprint(tmp_path):
    records = [{"text": "a", "s": 1, "meta": {"tags": ["x"]}}, {"text": "", "s": 2}, {"text": 3}, {"text": "b"}]
    records += [{"text": "c", "s": {"no": "scalar"}}, {"text": "d", "s": np.float32(0.5), "late": "\ud800"}]
    with pytest.warns(bw.BatchwrightWarning):
        store = prepare(records, tmp_path / "with", metadata=["s", "meta.tags", "late"], on_error="skip")
    assert (texts(store), listed(store, "s")) == (["a", "b", "d"], [1.0, None, 0.5])
    assert (listed(store, "meta.tags"), listed(store, "late")) == ([["x"], None, None], [None, None, "\ufffd"])
    assert [bad.record for bad in store.skipped()] == [3, 5]
    assert store.fingerprint == prepare([{"text": text} for text in "abd"], tmp_path / "without").fingerprint
    assert not {"s", "late"} & next(iter(bw.Loader(bw.pad(store, 4), 1))).keys()


def test_a_tables_cells_become_numbers_unless_they_are_codes(tmp_path):
    (tmp_path / "in.csv").write_text("text,score,zip,ok\na,0.5,12345,True\nb,,01234,false\nc,2,,true\n")
    store = prepare(tmp_path / "in.csv", tmp_path / "out", metadata=["score", "zip", "ok"])
    assert [listed(store, name) for name in ("score", "zip", "ok")] == [
        [0.5, None, 2.0],
        ["12345", "01234", None],
        [True, False, True],
    ]


def test_parquet_gives_the_columns_that_no_schema_wants(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "day": [datetime.date(2020, 1, 2)]}), tmp_path / "in.parquet")
    assert listed(prepare(tmp_path / "in.parquet", tmp_path / "out", metadata=["day"]), "day") == ["2020-01-02"]


def test_numpys_times_are_dates_and_no_numbers(tmp_path):
    texts = ["2020-01-02T03:04:00", "2020-01-02T03:04:00.000000001", None]
    times = np.array(texts, "datetime64[ns]")
    store = prepare([{"text": "a", "at": time, "all": times[:2]} for time in times], tmp_path, metadata=["at", "all"])
    assert (listed(store, "at"), listed(store, "all")[0]) == (texts, texts[:2])


@pytest.mark.parametrize("part_bytes", [100, None])
def test_a_field_whose_type_changes_is_named_with_both_places(part_bytes, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "s": s} for s in [None, *range(30), "high"]])
    with pytest.raises(bw.InputError, match=r"'s' holds both.*0 at .*in.jsonl, line 2, but 'high' at .*, line 32"):
        prepare(source, tmp_path / "out", metadata=["s"], part_bytes=part_bytes, on_error="skip")


def test_labels_are_numbered_over_all_shards_or_as_given(tmp_path):
    labels = ["dog"] * 20 + ["ant", None, "cat"]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "label": label} for label in labels])

    def run(name, **options):
        return prepare(source, tmp_path / name, schema="classification", **options)

    found, given = run("found"), run("given", label_names=["dog", "cat", "ant"])
    assert (list(found.label_names), list(given.label_names)) == (["ant", "cat", "dog"], ["dog", "cat", "ant"])
    assert given.fingerprint != found.fingerprint == run("sorted", label_names=["ant", "cat", "dog"]).fingerprint
    with pytest.raises(bw.InputError, match=r"line 23: .*'cat'.*label_names"):
        run("lacking", label_names=["dog", "ant"])
    with pytest.raises(bw.StoreError, match="another label_names"):
        run("found", label_names=["dog", "cat", "ant"])


def test_a_transform_keeps_the_spelling_of_a_tables_numbers(tmp_path):
    (tmp_path / "in.csv").write_text("text,version\na,1.1\nb,1.10\n")
    options = {"tokenizer": "bytes", "metadata": ["version"], "transform": dict, "transform_version": "1"}
    assert bw.prepare(tmp_path / "in.csv", tmp_path / "out", **options).metadata("version").tolist() == ["1.1", "1.10"]


def prepare_column(cells, folder, **options):
    (folder / "in.csv").write_text("text,x\n" + "".join(f'a,"{cell}"\n' for cell in cells))
    return bw.prepare(folder / "in.csv", folder / "out", tokenizer="bytes", metadata=["x"], quiet=True, **options)


@pytest.mark.parametrize(
    ("cells", "expected", "blanks"),
    [
        (["2020", "NA", "", "null", "-", "#N/A"], [2020, None, None, None, None, None], 4),
        (["NA"] * 100 + ["7"], [None] * 100 + [7], 100),
        (["TRUE", "N/A", "false"], [True, None, False], 1),
        (["4,5", "1.234,5", "1.234", "2,125", "-3"], [4.5, 1234.5, 1234, 2.125, -3], 0),
        (["1,234", "1,234,567", ".5", "1e-300"], [1234, 1234567, 0.5, 1e-300], 0),
        (["1.234", "2"], [1.234, 2], 0),
        (["9007199254740993", "1.5"], [9007199254740993, 1.5], 0),
        *((cells, cells, 0) for cells in (["NA", "NL"], ["01234", "7"], ["+4915112345"], ["100.200.100.200"])),
    ],
)
def test_a_table_s_numbers_are_read_as_people_write_them(cells, expected, blanks, tmp_path):
    store = prepare_column(cells, tmp_path)
    assert listed(store, "x") == expected and store.stats.get("no_value_cells", 0) == blanks


@pytest.mark.parametrize(("cell", "message"), [("1,234", "may be 1234 or 1.234"), ("Infinity", "holds inf")])
def test_a_number_that_cannot_be_kept_is_refused(cell, message, tmp_path):
    with pytest.raises(bw.InputError, match=f"line 3: the field 'x' .*{message}.*transform"):
        prepare_column(["1", cell], tmp_path)
    store = prepare_column(["1", cell], tmp_path, transform=lambda row: row | {"x": len(row["x"])})
    assert listed(store, "x") == [1, len(cell)]


@pytest.mark.parametrize("column", ["x", "label"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_a_deeply_nested_value_is_a_bad_record(column, opening, closing, tmp_path):
    cells = ["1", f"{opening * 500}1{closing * 500}"]
    (tmp_path / "in.jsonl").write_text("".join(f'{{"text": "a", "{column}": {cell}}}\n' for cell in cells))
    options = {"metadata": ["x"]} if column == "x" else {"schema": "classification"}
    with pytest.warns(bw.BatchwrightWarning, match="Skipped 1 bad record"):
        store = bw.prepare(tmp_path / "in.jsonl", tmp_path / "out", tokenizer="bytes", on_error="skip", **options)
    assert listed(store, column) == [1]
