import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import texts

import batchwright as bw

FRENCH = "Un été à Noël, “déjà”.\nIl coûte 5 €.\n"


@pytest.mark.parametrize(
    ("content", "counts"),
    [
        (FRENCH.encode("utf-8-sig"), {}),
        (FRENCH.replace("\n", "\r\n").encode(), {}),
        (FRENCH.encode("utf-16"), {}),
        (("\ufeff" + FRENCH).encode("utf-16-be"), {}),
        (FRENCH.encode("utf-32"), {}),
        (FRENCH.replace("\n", "\r").encode(), {"cr_files": 1}),
    ],
)
def test_encodings_and_line_ends(read, content, counts):
    reading = read("a.txt", content)
    assert (reading.texts, reading.counts) == ([FRENCH], counts)


def test_nothing_else_is_changed(read):
    text = " a\0\rb\x0c\u2028\x85\x1b[0m \n\n"
    assert read("a.txt", text).texts == [text]
    assert read("a.txt", text, split="line").texts == [text.rstrip("\n")]


@pytest.mark.parametrize("order", [1, -1])
def test_a_stray_byte_costs_only_its_line(read, order):
    lines = [b"caf\xe9", *[b"plain " * 20] * 1000, "été".encode()][::order]
    for part_bytes in (10_000, 1 << 30):
        reading = read("a.txt", b"\n".join(lines), split="line", part_bytes=part_bytes)
        assert "été" in reading.texts
        assert list(reading.bad) == [lines.index(b"caf\xe9") + 1]
    [reason] = read("a.txt", b"\n".join(lines)).bad.values()
    assert "0xe9" in reason
    assert ("line 1,002" in reason) == (order == -1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Günaydın, şoför", "cp1254"),
        ("un été", "cp1252"),
        ("Привет, мир", "cp1251"),
        ("カタカナとひらがな", "shift_jis"),
    ],
)
def test_other_encodings_must_be_named(read, text, encoding):
    for name, frame in (("a.txt", "a\n{}"), ("a.csv", "text,n\n{},1"), ("a.jsonl", '{{}}\n{{"text": "{}"}}')):
        [(line, reason)] = read(name, frame.format(text).encode(encoding), split="line").bad.items()
        byte = next(byte for byte in text.encode(encoding) if byte > 127)
        assert line == 2
        assert f"0x{byte:02x}" in reason and "encoding='cp1252'" in reason
    reading = read("a.txt", text.encode(encoding), encoding=encoding)
    assert (reading.texts, reading.counts) == ([text], {})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", [FRENCH, "Plain text.", "Привет, мир", "नमस्ते दुनिया"])
def test_wide_text_without_a_mark_is_not_taken_for_utf8(read, text, encoding):
    with pytest.raises(bw.BatchwrightError, match=r"line 1 .*0x00.*encoding="):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding).texts == [text]


def test_a_known_encoding_is_not_second_guessed(read):
    assert read("a.txt", b"caf\xe9", encoding="UTF8").bad
    assert read("a.txt", b"\xef\xbb\xbfcaf\xe9").bad
    assert read("a.txt", "é".encode("utf-8-sig"), encoding="cp1252").texts == ["é"]
    with pytest.raises(bw.BatchwrightError, match=r"on line 100,001, the byte 0x81 .* is not cp1252"):
        read("a.txt", b"a\n" * 100_000 + b"\x81", encoding="cp1252")
    for encoding in ("hex", "nonsense", "", 5):
        with pytest.raises(bw.BatchwrightError, match="encoding is"):
            read("a.txt", "a", encoding=encoding)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"split": "line"}, {2: "one", 3: " two", 6: "--", 7: "three--four"}),
        ({"split": "blank_line"}, {2: "one\n two", 6: "--\nthree--four"}),
        ({"separator": "\n--\n"}, {2: "\none\n two\n \n", 7: "three--four\n"}),
    ],
)
def test_splitting(read, settings, expected):
    for part_bytes in (1, 4, 1000):
        reading = read("a.txt", "\r\none\r\n two\r\n \r\n\r\n--\r\nthree--four\r\n", part_bytes=part_bytes, **settings)
        assert dict(zip(reading.numbers, reading.texts, strict=True)) == expected


def test_a_separator_in_windows_1252(read):
    assert read("a.txt", "é § à".encode("cp1252"), separator=" § ", encoding="cp1252").texts == ["é", "à"]


@settings(max_examples=200)
@given(st.text("ab \n", max_size=30), st.text("ab\n", min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 12))
def test_cuts_and_limits_wherever_a_chunk_ends(read, small_chunks, text, separator, chunk_bytes, limit):
    with small_chunks(chunk_bytes):
        for options, cut in (({"separator": separator}, separator), ({"split": "line"}, "\n")):
            reading = read("a.txt", ("x\n" + text).replace("\n", "\r\n"), max_record_bytes=limit, **options)
            pieces = ("x\n" + text).split(cut)
            assert reading.texts == [piece for piece in pieces if piece.strip() and len(piece) <= limit]
            assert reading.counts["skipped_records"] == sum(len(piece) > limit for piece in pieces)


def test_large_documents_are_bad_records(read):
    assert "give split or separator" in read("a.txt", "é" * 6, max_record_bytes=11).bad[1]
    reading = read("a.txt", "ééé\néé\nrest\n\nshort", split="blank_line", max_record_bytes=10)
    assert (reading.texts, list(reading.bad)) == (["short"], [1])


def test_prepare_warns_of_empty_files(tmp_path, prepare):
    folder = tmp_path / "in"
    folder.mkdir()
    for name, content in {"a.txt": FRENCH.encode(), "b.txt": b"", "c.jsonl": b"\n", "d.csv": b""}.items():
        (folder / name).write_bytes(content)
    with pytest.warns(bw.BatchwrightWarning) as caught:
        store = prepare(folder)
    assert texts(store) == [FRENCH]
    assert [store.stats[name] for name in ("empty_records", "empty_files")] == [1, 2]
    assert len(caught) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PK\x03\x04\x14\0", "spreadsheet"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_other_kinds_of_file_are_named(read, content, cause):
    with pytest.raises(bw.BatchwrightError, match=cause):
        read("a.csv", content)


def test_madame_bovary(shared_data, read_path):
    path = shared_data / "formats" / "latin1" / "madame-bovary-head.txt"
    text = path.read_text(encoding="latin-1")
    assert "encoding='cp1252'" in read_path(path).bad[1]
    assert read_path(path, encoding="cp1252").texts == [text]


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("a.jsonl", ['{"text": "a"}', '{"text": "b"}'], {}),
        ("a.txt", ["a", "b"], {"split": "line"}),
        ("a.txt", ["a", "b"], {"split": "blank_line"}),
        ("a.csv", ["a", '"b"'], {"header_line": 0}),
    ],
)
@pytest.mark.parametrize("blank", ["\n", " \r\n"])
def test_long_runs_of_blank_lines_keep_the_line_numbers(read, name, rows, settings, blank):
    content = "".join(f"{blank * 400_000}{row}\n" for row in rows)
    reading = read(name, content, **settings)
    assert [[*value.values()] for value in reading.values] == [["a"], ["b"]]
    assert reading.numbers == [400_001, 800_002]
    assert read(name, content, **settings, part_bytes=300_000, deal=True) == reading


def test_a_long_run_of_blank_lines_stays_in_its_cell(read):
    cell = "a" + "\n" * 5000 + "b"
    reading = read("a.csv", f'text,n\n"{cell}",1\nc,2\n')
    assert (reading.texts, reading.numbers) == ([cell, "c"], [2, 5003])
