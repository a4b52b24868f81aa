import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import texts

import batchwright as bw
from batchwright._engine.readers import csv as csv_reader
from batchwright._engine.readers import dialect

ROWS = [["id", "text", "label"], ["1", 'He said "hi", twice', "a"], ["2", "NA", "b"], ["3", " 007\nnull; ", ""]]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def table(rows=ROWS, **dialect):
    file = io.StringIO(newline="")
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "counts"),
    [
        (table(), {}),
        (table().rstrip("\n"), {}),
        ("\ufeff" + table(lineterminator="\r\n"), {}),
        (table(lineterminator="\r\n").replace("\n", "\r\n"), {}),
        (table(quoting=csv.QUOTE_ALL), {}),
        (table().encode("utf-16"), {}),
        (table(lineterminator="\r", quoting=csv.QUOTE_ALL), {"cr_files": 1}),
        (table(delimiter=";"), {"guessed_delimiters": 1}),
        (table(delimiter="|"), {"guessed_delimiters": 1}),
        (table(delimiter="\t"), {"guessed_delimiters": 1, "quoted_tables": 1}),
        ("sep=;\n" + table(delimiter=";"), {}),
        ("\n\n" + table() + ",,\n  \n\n", {"blank_lines": 3}),
        ("Reviews, 2024\n\n" + table(), {"title_rows": 1}),
        ("Reviews;;\n;;\n" + table(delimiter=";"), {"title_rows": 1, "guessed_delimiters": 1}),
        ("Exported,2024-01-02\nBy,Ann\n" + table(), {"title_rows": 2}),
        ("Input,,Output\n" + table(), {"title_rows": 1}),
        (table([["id ", " text", "label "], *ROWS[1:]]), {}),
        (table(ROWS[:2]) + "\ufeff" + table([ROWS[0], *ROWS[2:]]), {"repeated_headers": 1}),
        (table([ROWS[0], *([*row, ""] for row in ROWS[1:])]), {}),
        ('id, text, label\n1, "He said ""hi"", twice", a\n2, NA, b\n3, " 007\nnull; ", \n', {"spaced_tables": 1}),
    ],
)
def test_ways_to_save_a_table(read, content, counts):
    reading = read("a.CSV", content)
    assert (reading.values, reading.counts) == (RECORDS, counts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_table_whose_reading_is_clear_gives_no_warning(tmp_path, prepare, delimiter):
    content = "My export\r\r" + table([*ROWS, ROWS[0]], delimiter=delimiter, lineterminator="\r", quoting=csv.QUOTE_ALL)
    (tmp_path / "a.csv").write_bytes(content.encode())
    store = prepare(tmp_path / "a.csv")
    assert texts(store) == [row[1] for row in ROWS[1:]]
    assert {store.stats[name] for name in ("cr_files", "title_rows", "guessed_delimiters", "repeated_headers")} == {1}


def test_rows_are_numbered_by_their_first_line(read):
    assert read("a.csv", 'Title\n\ntext,n\n"a\nb",1\n\nc,2\n').numbers == [4, 7]


@pytest.mark.parametrize("names", ["review,stars", ",review", "review"])
def test_a_title_above_unusual_names(read, names):
    body = "good,5\nbad,1\n" if "," in names else "good\nbad\n"
    settings = {} if "," in names else {"header_line": 3}
    assert len(read("a.csv", f"My data\n\n{names}\n{body}", **settings).values) == 2


def test_a_cell_that_reads_like_a_name_is_no_header(read):
    assert read("a.csv", "title,kind\nWhy?,question\nSo.,answer\n").numbers == [2, 3]


def test_a_glue_quotation_mark_swallows_no_rows(read):
    sentences = ['"It begins', "goes on", 'and ends"', "here"]
    content = "sentence\tlabel\n" + "".join(f"{sentence}\t1\n" for sentence in sentences)
    for options in ({}, {"quoting": "none", "header_line": 1}):
        assert [row["sentence"] for row in read("a.tsv", content, **options).values] == sentences
    assert len(read("a.tsv", content, quoting="csv").values) == 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Yes"', "no"], ['"Yes"', "no"]),
        (['"Yes, sir"', "no"], ["Yes, sir", "no"]),
        (['"Yes, sir"', "no, sir"], ['"Yes, sir"', "no, sir"]),
        (['"Yes"', '"no"'], ["Yes", "no"]),
        (['"a ""b"""', "no"], ['a "b"', "no"]),
        (['"a" b', 'c "d"'], ['"a" b', 'c "d"']),
        (['"a\tb"', '"c\nd"'], ["a\tb", "c\nd"]),
    ],
)
def test_tsv_quoting_is_told_however_late_the_first_mark_comes(read, cells, expected):
    content = "n\ttext\n" + "1\tplain\n" * 3000 + "".join(f"2\t{cell}\n" for cell in cells)
    assert read("a.tsv", content).texts[3000:] == expected


def test_truly_ambiguous_quoting_names_the_option(read):
    with pytest.raises(bw.BatchwrightError, match=r"a\.tsv: .*quoting='csv' or quoting='none'"):
        read("a.tsv", 'text\n"a\nb"\nc\n')


def test_without_a_header_columns_are_numbered(read):
    reading = read("a.tsv", "gj04\t1\t\tOne.\ngj04\t0\t*\tTwo.", header_line=0)
    assert reading.values[1] == {"1": "gj04", "2": "0", "3": "*", "4": "Two."}
    assert reading.numbers == [1, 2]
    assert read("a.csv", '"a\nb,c", d\n', header_line=0).values == [{"1": "a\nb,c", "2": " d"}]


def test_options_overrule_guesses(read):
    assert read("a.csv", "text,x\nb§c\n1§2\n", header_line=2, delimiter="§").values == [{"b": "1", "c": "2"}]
    for line in (2, 9):
        with pytest.raises(bw.BatchwrightError, match=f"header_line is {line}, but"):
            read("a.csv", "text\n\na\n", header_line=line)
    with pytest.raises(bw.BatchwrightError, match="delimiter is"):
        read("a.csv", "", delimiter='"')


def test_columns_of_one_name_are_both_kept_and_the_user_chooses_among_texts(read):
    with pytest.raises(bw.BatchwrightError, match=r"two columns are named 'text'.*columns.*'text\.3'"):
        read("a.csv", ",text,text\n0,a,b\n")
    reading = read("a.csv", ",text,text\n0,a,b\n", named_columns=frozenset({"text"}))
    assert (reading.values, reading.counts) == ([{"1": "0", "text": "a", "text.3": "b"}], {"renamed_columns": 1})


@pytest.mark.parametrize("second", ["id,text", '\ufeff"id","text"', "ID, Text ", "\ufeffid,text,"])
def test_joined_files_with_the_same_columns(read, second):
    reading = read("a.csv", f"\ufeffid,text\n1,a\n{second}\n2,b\n")
    assert (reading.texts, reading.counts) == (["a", "b"], {"repeated_headers": 1})


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_joined_files_of_one_column(read, mark):
    assert read("a.csv", f"{mark}text\na\n{mark}text\nb\n").texts == ["a", "b"]


@pytest.mark.parametrize(
    "second", ["label,text,id", "\ufeffText,ID,Label", "id,text,stars", "id,sentence,label", "\ufeffnr,body,stars"]
)
def test_joined_files_with_other_columns_are_refused(read, second):
    with pytest.raises(bw.BatchwrightError, match=r"line 3 is the header of another table.*file of its own"):
        read("a.csv", f"id,text,label\n1,a,x\n{second}\ny,b,2\n")


def test_the_files_of_a_refused_join_are_read_apart(tmp_path, prepare):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n")
    (tmp_path / "b.csv").write_text("text,id\nb,2\n")
    assert texts(prepare(tmp_path / "*.csv")) == ["a", "b"]


@pytest.mark.parametrize(
    "content", ["0,1\n0,1\n1,0\n", "kind,text\ntext,Hello\nimage,text\n", "text,n\n\ufeffHi,1\nb,2\n"]
)
def test_rows_that_only_resemble_a_header_are_data(read, content):
    assert read("a.csv", content).numbers == [2, 3]


def test_a_row_of_totals_is_no_document(read):
    content = "text,label,stars\ntotal,,1\nTotal,,5\n"
    reading = read("a.csv", content)
    assert reading.texts == ["total"]
    assert "holds totals; if it is data, give header_line" in reading.bad[3]
    assert read("a.csv", content, header_line=1).texts == ["total", "Total"]


@pytest.mark.parametrize("cell", ["c{}", '"c{}"'])
def test_columns_have_a_limit(read, cell):
    def wide(columns):
        return ",".join(map(cell.format, range(columns))) + "\n" + "1," * (columns - 1) + "1\n"

    with pytest.MonkeyPatch.context() as patch:
        for module in (dialect, csv_reader):
            patch.setattr(module, "MOST_COLUMNS", 50)
        assert len(read("a.csv", wide(50)).values[0]) == 50
        with pytest.raises(bw.BatchwrightError, match=r"more than 50 (columns|cells), which is the limit"):
            read("a.csv", wide(60), header_line=1)


def test_a_bad_row_costs_only_itself(read):
    reading = read("a.csv", b'n,text\n1,\xc3\xa9\n2,x,y\n3\n4,"open\n5,b\n6,"c" d\n7,\xff\n8,e\n9,"cut')
    assert reading.texts == ["é", "b", "e"]
    assert list(reading.bad) == [3, 4, 5, 7, 8, 10]
    assert "has 3 cells and the header has 2" in reading.bad[3]
    assert "quoting='none'" in reading.bad[10]


def test_commas_in_a_single_column_are_not_guessed_away(read):
    content = "text\nHello, world\nGood, bad\n"
    assert "give a delimiter" in read("a.csv", content).bad[2]
    assert read("a.csv", content, delimiter="\t").texts == ["Hello, world", "Good, bad"]


@pytest.mark.parametrize("above", ["", "# Exported today\n# By Ann\n"])
@pytest.mark.parametrize("last", ['"So; it ends"', "So; it ends"])
def test_a_single_column_as_saved_where_commas_need_no_quotes(read, above, last):
    assert read("a.csv", f"{above}text\nHello, world\nGood\n{last}\n").texts[:2] == ["Hello, world", "Good"]


def test_a_code_fence_is_no_header(read):
    with pytest.raises(bw.BatchwrightError, match="line 1 is a Markdown code fence"):
        read("a.csv", "```csv\ntext\na\n```\n")


@pytest.mark.slow
def test_long_cells(read):
    cell = "word, \0\n".ljust(80) * 15_000
    assert read("a.csv", table([["text", "n"], [cell, 1]])).texts == [cell]
    reading = read("a.csv", table([["text", "n"], ["a,b\n" * 100, 1], ["c", 2]]), max_record_bytes=100)
    assert (reading.texts, list(reading.bad)) == (["c"], [2])


def test_a_stray_quotation_mark_never_takes_the_rest_of_the_file(read, monkeypatch):
    content = 'n,text\n1,"open\n' + "2,b\n" * 50
    with pytest.raises(bw.BatchwrightError, match=r"line 2 is larger than max_record_bytes.*no end"):
        read("a.csv", content, max_record_bytes=100)
    monkeypatch.setattr(dialect, "MOST_LINES", 10)
    reading = read("a.csv", content)
    assert reading.texts == ["b"] * 50
    assert "still open after 10 lines" in reading.bad[2]


def test_prepare_matches_names_loosely_and_counts_empty_cells(tmp_path, prepare):
    (tmp_path / "a.csv").write_text(" Review Text ,n\nnan,1\n,2\n1.50,3\n")
    with pytest.warns(bw.BatchwrightWarning, match="1 record was null or empty"):
        assert texts(prepare(tmp_path / "a.csv", columns={"text": "review_text"})) == ["nan", "1.50"]
    with pytest.raises(bw.BatchwrightError, match=r"header_line.*'Review Text', 'n'"):
        prepare(tmp_path / "a.csv")


CELLS = st.text(st.sampled_from('ab1 ,;|\t"\n\\é\0'), max_size=6)
BODIES = st.integers(1, 3).flatmap(lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=1, max_size=6))


@pytest.mark.slow
@settings(max_examples=400)
@given(BODIES, st.sampled_from(",;|\t"), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans(), st.booleans())
def test_what_the_csv_module_writes_is_read_back(read, body, delimiter, end, quote_all, title, usual):
    names = (["id", "text", "x", "label"] if usual else ["nr", "review", "x", "stars"])[: len(body[0]) + 1]
    rows = [[str(number), *cells] for number, cells in enumerate(body)]
    content = table([names, *rows], delimiter=delimiter, lineterminator=end, quoting=int(quote_all))
    # With tabs, some of these tables are also valid without quoting.
    quoting = "csv" if delimiter == "\t" and not quote_all else "auto"
    reading = read("a.csv", f"My export{end}{end}" * title + content, quoting=quoting)
    assert reading.values == [dict(zip(names, row, strict=True)) for row in rows]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([*(bytes([byte]) for byte in b'a1 ,;\t"\r\n\n\0\xe9'), b"text", b"sep="]), max_size=40),
    st.sampled_from(["a.csv", "a.tsv"]),
    st.sampled_from([None, 0, 1, 2]),
    st.sampled_from([8, 1000]),
)
def test_any_bytes_give_rows_or_a_clear_error(read, pieces, name, header_line, limit):
    try:
        reading = read(name, b"".join(pieces), header_line=header_line, max_record_bytes=limit)
    except bw.BatchwrightError as error:
        assert name in str(error)
        return
    numbers = reading.numbers + list(reading.bad)
    assert len(set(numbers)) == len(numbers)
    assert all(1 <= number <= len(pieces) for number in numbers)
    assert all(type(cell) is str for row in reading.values for cell in row.values())


def test_csv_spectrum(shared_data, read_path):
    folder = shared_data / "formats" / "csv-spectrum"
    paths = sorted(folder.glob("csvs/*.csv"))
    assert len(paths) == 11
    for path in paths:
        assert read_path(path).values == json.loads((folder / "json" / f"{path.stem}.json").read_bytes()), path


@pytest.mark.slow
def test_glue_and_winogender_need_no_options(shared_data, read_path):
    paths = [*shared_data.glob("glue/*/*.tsv"), *shared_data.glob("pairs/winogender/*.tsv")]
    assert len(paths) > 30
    for path in paths:
        rows = [line.decode("utf-8-sig").split("\t") for line in path.read_bytes().splitlines()]
        headless = path.parent.name == "CoLA"
        reading = read_path(path, header_line=0 if headless else None)
        assert [list(row.values()) for row in reading.values] == rows[not headless :], path


def test_crows_pairs(shared_data, read_path):
    path = shared_data / "pairs" / "crows_pairs_anonymized.csv"
    with path.open(newline="", encoding="utf-8") as file:
        assert [list(row.values()) for row in read_path(path).values] == list(csv.reader(file))[1:]


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"Stop\n2,b\n3,c\n4,a pipe of 5"\n5,e\n',
        'text,label\n"Stop,0\nb,1\nc,0\na pipe of 5",1\ne,0\n',
        'text;n\n"Stop, you;0\n\nb;1\nc;0\na pipe of 5";1\ne;0\n',
        'id,text\n1,"Stop\n2,a pipe of 5"\n3,"Go\n4,one of 6"\n5,e\n',
        'prompt,completion\nq,"Stop\nr,b\ns,c\nt,a pipe of 5"\nu,e\n',
        'text\n"Stop\nb\nc\na pipe of 5"\ne\n',
    ],
)
def test_rows_between_stray_quotation_marks_are_refused(read, table):
    with pytest.raises(bw.BatchwrightError, match=r"lines 2 to \d look like rows.*Stop.*quoting='none'"):
        read("a.csv", table)
    assert len(read("a.csv", table, quoting="none").values) == 5
    assert len(read("a.csv", table, quoting="csv").values) < 5


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"Stop\n2,a pipe of 5"\n3,"Yes, sir"\n',
        'text,label\n"Stop,pos\na pipe of 5",neg\n"Yes, sir",pos\n',
        'text,label\r\n"Stop, you,1\r\na pipe of 5",0\r\nb,1\r\nc,0\r\nd,1\r\n',
        'id,text,by\n9,"Stop, you,Ann\n10,a pipe of 5",Bob\n',
        'text\n"Stop\na pipe of 5"\nHe said "no"\n',
    ],
)
def test_two_merged_rows_are_told_by_the_rest_of_the_table(read, table):
    with pytest.raises(bw.BatchwrightError, match=r"lines 2 to 3 look like rows.*Stop.*quoting='none'"):
        read("a.csv", table)


@pytest.mark.parametrize(
    "rows",
    [
        [["id", "text"], ["1", "Hello\nyes, sir"]],
        [["text", "label"], ["Dear Ann, hello\nBob", "pos"]],
        [["text", "label"], ["Yes, sir", "1"], ["It costs 1,000\nor so", "0"]],
        [["text", "stars"], ["Yes, sir", "5"], ["No", "5"], ["I give it 4,5\nor so", "5"]],
        [["text", "label"], ["Whispers in the wind,\nLeaves fall,\nAutumn", "1"], ["Dear Ann,\nhello", "0"]],
        [["id", "text", "label"], ["1", "Yes, sir", "0"], ["7", "It costs 1,000\nor 2,000", "1"]],
        [["prompt", "completion"], ["Best regards,\nAnn", "Thanks\nand so,"]],
        [["id", "text"], ["3", "Yes, sir"], ["57", "Take\n3,and go"]],
        [["city", "text"], ["London", "10 Downing St\nLondon, UK"]],
        [["label", "text"], ["Yes", "Fine"], ["No", "Do you like it?\nNo, I don't"]],
        [["id", "text"], ["a", "names = [\n    first,\n    second,"]],
        [["id", "text"], ["a", "Two\nlines"], ["b", "and\nmore"], ["c", "The wind\nblows on,\nand on,"]],
        [["text"], ["Two\nlines"], ["one"], ['He said "no"']],
        [["text"], ["Two\nlines"], ['He said "no".\n' * 1100]],
        [["text"], ["Two\nlines"], ["one"]],
        [["text"], ["a\nb\nc"], ["d\ne\nf"]],
        [["text"], ["a\nb\nc"], ["Yes, sir"]],
    ],
)
def test_texts_of_several_lines_are_read(read, rows):
    assert [list(row.values()) for row in read("a.csv", table(rows)).values] == rows[1:]


def test_a_header_with_a_gap_is_known_by_a_column_that_the_user_named(tmp_path):
    (tmp_path / "a.csv").write_text("Opinion,,Stars\n" + "good one,x,five\nbad one,y,one\n" * 3)
    store = bw.prepare(tmp_path / "a.csv", tmp_path / "out", tokenizer="bytes", columns={"text": "Opinion"})
    assert len(store) == 6
