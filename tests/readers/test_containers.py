"""Records in Arrow files, saved datasets, workbooks, tars and tables in memory."""

import datetime
import gzip
import io
import json
import random
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pytest
from support import texts

from batchwright._engine.core.counters import Count
from batchwright._engine.core.errors import ArgumentError, BatchwrightWarning, InputError
from batchwright._engine.readers import excel, memory
from batchwright._engine.readers.memory import as_records

RECORDS = [{"text": f"café {n}", "meta": {"a": n} if n % 2 else {"b": "x"}} for n in range(40)]
TEXTS = [record["text"] for record in RECORDS]


def arrow_bytes(new_writer):
    table, file = pa.Table.from_pylist(RECORDS), io.BytesIO()
    with new_writer(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return file.getvalue()


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_whole_in_spans_and_compressed(read, new_writer):
    content = arrow_bytes(new_writer)
    whole, cut = read("a.arrow", content), read("a.arrow", content, part_bytes=900)
    assert (whole.values, whole.numbers) == (RECORDS, list(range(1, 41)))
    assert cut == whole == read("a.arrow.gz", gzip.compress(content))
    assert cut.spans > 2
    assert [row["meta"] for row in read("a.arrow", content, wanted={"meta.a"}).values] == [r["meta"] for r in RECORDS]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_no_cut_off_arrow_file_passes_for_whole(read, new_writer):
    content = arrow_bytes(new_writer)
    for size in range(0, len(content), 8):
        with pytest.raises(InputError, match=r"a\.arrow: .*again"):
            read("a.arrow", content[:size])


def test_columns_of_one_name_never_hide_each_other(tmp_path, prepare):
    table = pa.Table.from_arrays([["a"], ["b"]], ["text", "text"])
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    for given in (table, tmp_path / "a.arrow"):
        with pytest.raises(ArgumentError, match="several columns named 'text'; rename or drop all but one"):
            prepare(given)
    assert texts(prepare(table.select([0]))) == ["a"]


@pytest.mark.slow
def test_a_saved_dataset_is_read_without_its_caches(tmp_path, prepare):
    datasets = pytest.importorskip("datasets")
    saved = tmp_path / "saved"
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(saved, num_shards=3)
    with warnings.catch_warnings(action="error", category=BatchwrightWarning):
        assert texts(prepare(saved)) == texts(prepare(saved / "*")) == TEXTS
    datasets.load_from_disk(saved).map(lambda record: {"text": "changed"})
    assert texts(prepare(saved)) == TEXTS
    (saved / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00003\.arrow', which is missing"):
        prepare(saved)


def test_somebody_elses_state_json_is_data(tmp_path, prepare):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/state.json").write_text('[{"text": "Ohio"}]')
    assert texts(prepare(tmp_path / "in")) == ["Ohio"]


def workbook(**sheets):
    book, file = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for place, value in cells.items():
            sheet[place] = value
    book.save(file)
    return file.getvalue()


@pytest.mark.slow
def test_a_sheet_is_a_table_of_text_numbered_as_excel_shows_it(read):
    values = ["007", 7, 2.5, True, datetime.date(2020, 1, 2), "a\nb"]
    cells = {"B2": "Export", "B4": "id", "C4": "text"}
    for row, value in enumerate(values, 6):
        cells |= {f"B{row}": row, f"C{row}": value}
    content = workbook(hidden={"A1": "text", "A2": "secret"}, Data=cells, Notes={"A1": "By Ann", "A2": "note"})
    reading = read("a.xlsx", content)
    assert reading.texts == ["007", "7", "2.5", "TRUE", "2020-01-02", "a\nb"]
    assert (reading.numbers, reading.counts[Count.TITLE_ROWS]) == (list(range(6, 12)), 1)
    assert reading.ignored == {"Notes", "hidden"}
    assert read("a.xlsx", content, header_line=4).values == reading.values
    chosen = read("a.xlsx", content, sheet="notes")
    assert (chosen.values, chosen.ignored) == ([{"By Ann": "note"}], {"Sheet", "Data", "hidden"})
    assert read("a.xlsx", content, sheet="Notes", header_line=0).values == [{"1": "By Ann"}, {"1": "note"}]
    with pytest.raises(InputError, match=r"no sheet 'Other'.*'Data', 'Notes'"):
        read("a.xlsx", content, sheet="Other")
    with pytest.raises(InputError, match=r"a\.xlsx: it is damaged"):
        read("a.xlsx", content[:-300])


@pytest.mark.slow
def test_a_cover_sheet_is_passed_over(read):
    reading = read("a.xlsx", workbook(Cover={"A1": "Exported today"}, Data={"A1": "text", "A2": "one"}))
    assert (reading.texts, reading.ignored) == (["one"], {"Cover"})


@pytest.mark.parametrize(
    "other",
    [
        {"A1": "text", "A2": "two"},
        {"A1": "nr", "B1": "remark", "A2": 1, "B2": "two"},
        {f"A{row}": "more of it" for row in range(1, 9)},
    ],
)
@pytest.mark.slow
def test_records_on_several_sheets_are_refused(read, other):
    content = workbook(May={"A1": "text", "A2": "one"}, June=other)
    with pytest.raises(InputError, match=r"\['May', 'June'\] all hold records.*as sheet"):
        read("a.xlsx", content)
    assert read("a.xlsx", content, sheet="May").texts == ["one"]


@pytest.mark.slow
def test_tables_below_one_another_on_a_sheet(read):
    cells = {"A1": "id", "B1": "text", "A2": 1, "B2": "one", "A4": "id", "B4": "text", "A5": 2, "B5": "two"}
    assert read("a.xlsx", workbook(Data=cells)).texts == ["one", "two"]
    with pytest.raises(InputError, match="row 4 is the header of another table"):
        read("a.xlsx", workbook(Data=cells | {"A4": "text", "B4": "id"}))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("stray", ["XFD1048576", "CL1048576"])
def test_a_stray_cell_in_the_far_corner_of_a_sheet(read, stray):
    with pytest.raises(InputError, match=r"sheet 'Data' needs more memory than the limit of 1,024 MiB.*Stray cells"):
        read("a.xlsx", workbook(Data={"A1": "text", "A2": "one", stray: "x"}))


@pytest.mark.slow
def test_rows_hold_only_the_columns_that_have_cells(read):
    reading = read("a.xlsx", workbook(Data={"A1": "text", "A2": "one", "A3": "two", "XFD3": "x"}))
    assert reading.values == [{"text": "one", "16384": ""}, {"text": "two", "16384": "x"}]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_long_text_that_fills_many_cells(read, monkeypatch):
    monkeypatch.setattr(excel, "_FREE_MEMORY", 1 << 27)
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    rows = '<row><c t="s"><v>0</v></c></row>' * 20_000
    parts = {
        "xl/sharedStrings.xml": f'<sst xmlns="{main}"><si><t>{"x" * 30_000}</t></si></sst>',
        "xl/worksheets/sheet1.xml": f'<worksheet xmlns="{main}"><sheetData>{rows}</sheetData></worksheet>',
    }
    file, blank = io.BytesIO(), zipfile.ZipFile(io.BytesIO(workbook()))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in {*blank.namelist(), *parts}:
            archive.writestr(name, parts.get(name) or blank.read(name))
    with pytest.raises(InputError, match="a long text that fills many cells"):
        read("a.xlsx", file.getvalue())


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.slow
def test_what_webdataset_writes(tmp_path, read_path):
    ids = np.arange(3)
    with pytest.importorskip("webdataset").TarWriter(str(tmp_path / "a.tar.gz")) as writer:
        for n in range(3):
            fields = {"json": {"lang": "fr", "text": "other"}, "cls": n, "jpg": b"\xff\xd8", "input_ids.npy": ids}
            writer.write({"__key__": f"v1.0/{n}", "txt": f"café {n}", "note.txt.gz": "packed", **fields})
    reading = read_path(tmp_path / "a.tar.gz")
    assert (reading.texts, reading.numbers) == (TEXTS[:3], [1, 2, 3])
    assert reading.values[1].pop("input_ids").tolist() == [0, 1, 2]
    expected = {"__key__": "v1.0/1", "text": "café 1", "note": "packed", "cls": "1", "lang": "fr", "json.text": "other"}
    assert reading.values[1] == expected | {"jpg": "v1.0/1.jpg"}
    as_named = read_path(tmp_path / "a.tar.gz", named_columns=frozenset({"txt", "json"})).values[0]
    assert (as_named["txt"], as_named["json"]["lang"]) == ("café 0", "fr")


def test_a_picture_in_a_tar_is_not_dropped_unasked(tmp_path, prepare):
    (path := tmp_path / "a.tar").write_bytes(
        tar({"1.jpg": b"\xff\xd8", "1.prompt.txt": b"Who?", "1.completion.txt": b"Me"})
    )
    with pytest.raises(InputError, match="jpg"):
        prepare(path)
    assert texts(prepare(path, columns={"jpg": None})) == ["Who?Me"]


def test_bad_samples_and_bad_tars(read):
    members = {"1.txt": b"\xff", "2.json": b"{", "2.txt": b"b", "3.txt": b"x" * 99, "4.npy": b"no", "5.txt": b"fine"}
    content = tar(members)
    reading = read("a.tar", content + tar({"6.txt": b"joined"}), max_record_bytes=50)
    assert (reading.texts, reading.numbers, list(reading.bad)) == (["fine", "joined"], [5, 6], [1, 2, 3, 4])
    assert "'2.json'" in reading.bad[2]
    for broken in (content[:2048], content[:2100], content[:2560], content[:2048] + b"x" + content[2049:], b""):
        with pytest.raises(InputError, match=r"a\.tar: it is damaged"):
            read("a.tar", broken)
    with pytest.raises(InputError, match=r"tar://\*\*/\*\.jsonl::"):
        read("a.tar", tar({"data/a.jsonl": b"{}"}))
    assert read("a.tar", tar({"1.csv": b"a,b", "1.txt": b"c"})).values[0]["csv"] == "1.csv"
    huge = tarfile.TarInfo("1.jpg")
    huge.size = 1 << 60
    with pytest.raises(InputError, match=r"cut short|is damaged"):  # From Python 3.14, tarfile notices.
        read("a.tar", huge.tobuf(tarfile.GNU_FORMAT))


@pytest.mark.slow
def test_damage_to_a_container_gives_records_or_a_clear_error(read):
    files = {
        "a.tar": tar({"é" * 90 + ".json": json.dumps(RECORDS[0]).encode(), "1.txt": b"a"})[:4608],
        "a.arrow": arrow_bytes(pa.ipc.new_stream),
        "a.xlsx": workbook(Data={"A1": "text", "A2": "one"}),
    }
    choose, refused = random.Random(0), set()
    for name, whole in files.items():
        for _ in range(8 if name == "a.xlsx" else 60):
            content = bytearray(whole)
            content[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
            try:
                read(name, bytes(content))
            except InputError:
                refused.add(name)
    assert refused == files.keys()


@pytest.mark.slow
def test_tables_in_memory_give_the_same_records():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    table = pa.Table.from_pylist(RECORDS)
    columns = {"text": np.array(TEXTS), "meta": tuple(record["meta"] for record in RECORDS)}
    frame = polars.from_arrow(table)
    given = [table, table.to_batches()[0], pyarrow.dataset.dataset(table), frame, frame.lazy(), columns]
    for each in [*given, pandas.DataFrame(RECORDS)]:
        records = as_records(each)
        assert list(memory.iterate(records)) == RECORDS
        assert memory.identify(records) == memory.identify(RECORDS) != memory.identify(RECORDS[1:])
    assert list(as_records(table.to_reader())) == RECORDS


def test_what_pandas_calls_missing_is_null_and_a_named_index_is_a_column():
    pandas = pytest.importorskip("pandas")
    columns = {
        "id": [7, 8],
        "text": ["a", None],
        "score": [np.nan, 1.5],
        "day": pandas.to_datetime(["2020-01-02", None]),
    }
    assert list(as_records(pandas.DataFrame(columns).set_index("id"))) == [
        {"id": 7, "text": "a", "score": None, "day": "2020-01-02"},
        {"id": 8, "text": None, "score": 1.5, "day": None},
    ]


@pytest.mark.parametrize("given", [{"text": "one"}, {"train": RECORDS, "test": RECORDS}, {"a": [1], "b": []}, {}])
def test_mappings_that_are_no_table(given):
    with pytest.raises(ArgumentError, match=r"give one split|differ in length"):
        as_records(given)
