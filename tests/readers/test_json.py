import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import texts

import batchwright as bw

RECORDS = [{"text": "café", "args": {"city": "Oslo"}}, {"args": {"n": 2}, "text": 'a\u2028"],{\\'}, {"text": "c"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
        json.dumps(RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2) + "\n",
        "[" + ",\n".join(LINES) + "\n]",
        "[\n" + ",\n".join(LINES) + ",\n]",
        json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:]),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
)
def test_ways_to_save_records(read, name, content):
    for encoding in ("utf-8", "utf-16-le"):
        reading = read(name, content.encode(encoding), encoding=None if encoding == "utf-8" else encoding)
        assert (reading.values, reading.bad) == (RECORDS, {})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_no_cut_changes_the_result(read, name):
    lines = ["\ufeff" + LINES[0], "", "{oops", '{"text": NaN}\r', f'{{"text": "{"x" * 70}"}}', "{} {}", LINES[1]]
    content = "\n".join(lines).encode() + b'\n{"text": "\xff"}\n\n' + LINES[2].encode()
    whole = read(name, content, max_record_bytes=60)
    assert (whole.numbers, list(whole.bad)) == ([1, 4, 7, 10], [3, 5, 6, 8])
    for part_bytes in range(1, 50):
        cut = read(name, content, part_bytes=part_bytes, max_record_bytes=60)
        assert repr(cut.values) == repr(whole.values)
        assert (cut.numbers, cut.bad, cut.counts) == (whole.numbers, whole.bad, whole.counts)
        assert cut.spans > 1


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": 5}\n{oops\n', "line 3"),
        ("a.json", '{"text": "a"}\n\n{oops\n', "line 3"),
        ("a.json", '{oops\n{"text": "a"}\n', "line 1"),
        ("a.json", '[\n{"text": "a"},\n{"text": 5}]', "record 2"),
        ("a.json", '[\n{"text": "a"},\n{oops}]', "record 2: .*begins on line 3"),
        ("a.jsonl", '[\n{"text": "a"},\n{oops}]', "line 3"),
    ],
)
def test_the_first_fault_is_named_with_the_right_word(tmp_path, prepare, name, content, place):
    (tmp_path / name).write_text(content)
    for part_bytes in (5, None):
        with pytest.raises(bw.BatchwrightError, match=f"{name}, {place}"):
            prepare(tmp_path / name, part_bytes=part_bytes)
    with pytest.warns(bw.BatchwrightWarning, match="Skipped"):
        assert texts(prepare(tmp_path / name, on_error="skip")) == ["a"]


@pytest.mark.parametrize("content", ['[{"text": "a"}, {"te', '[{"text": "a"}', '[{"text": "a"}]]', '[{"a": "b"}}', "["])
def test_a_broken_array_is_never_a_short_one(read, content):
    with pytest.raises(bw.BatchwrightError, match=r"a\.json: this is not JSON"):
        read("a.json", content)


def test_text_around_an_array_is_a_bad_record(read):
    reading = read("a.json", '// notes\n[{"text": "a"}]\nend')
    assert (reading.texts, list(reading.bad)) == (["a"], [1, 3])


def test_a_comment_above_a_wrapper_is_named(read):
    with pytest.raises(bw.BatchwrightError, match="begins with '// notes', which is not JSON"):
        read("a.json", '// notes\n{"data": [{"text": "a"}]}')


def test_a_lone_surrogate_is_replaced_and_counted(tmp_path, prepare):
    (tmp_path / "a.jsonl").write_bytes(b'{"text":"ab\\ud83dcd"}\n{"text":"ab\xed\xa0\xbdcd"}\n')
    with pytest.warns(bw.BatchwrightWarning, match="2 texts held a lone surrogate"):
        assert texts(prepare(tmp_path / "a.jsonl")) == ["ab\ufffdcd"] * 2


@pytest.mark.parametrize(("name", "frame"), [("a.jsonl", "{}\n{}"), ("a.json", "[{},{}]")])
def test_limits(read, name, frame):
    deep, long = '{"a":' + "[" * 200_000 + "]" * 200_000 + "}", f'{{"text": "{"x" * 3_000_000}"}}'
    for record, reason in ((deep, "nested deeper"), (long, "max_record_bytes"), (f'{{"a": {"9" * 9000}}}', "digits")):
        reading = read(name, frame.format(record, LINES[2]), max_record_bytes=500_000)
        assert reading.texts == ["c"]
        assert reason in reading.bad[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
def test_no_depth_near_the_limit_crashes(tmp_path, prepare):
    depths = range(sys.getrecursionlimit() - 120, sys.getrecursionlimit())
    (tmp_path / "a.jsonl").write_text("\n".join([LINES[2], *(f'{{"text":{"[" * n}{"]" * n}}}' for n in depths)]))
    assert prepare(tmp_path / "a.jsonl", on_error="skip").stats["skipped_records"] == len(depths)


STRINGS = st.text(st.sampled_from('a"\\[]{},\né😀'), max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(VALUES, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]), st.booleans())
def test_arrays_are_cut_right_wherever_a_chunk_ends(read, small_chunks, values, chunk_bytes, indent, ensure_ascii):
    content = json.dumps(values, indent=indent, ensure_ascii=ensure_ascii)
    with small_chunks(chunk_bytes):
        assert read("a.json", content).values == values


def test_published_files(shared_data, read_path):
    for path in (shared_data / "sft").glob("*.json"):
        assert read_path(path).values == json.loads(path.read_bytes())
    path = shared_data / "pairs" / "blimp_anaphor_gender_agreement.jsonl"
    assert read_path(path, part_bytes=50_000).values == list(map(json.loads, path.read_bytes().splitlines()))


def test_a_record_with_a_list_of_records_is_no_wrapper(read):
    record = {"source": "Welt", "target": "World", "others": [{"source": "Erde", "target": "Earth"}]}
    assert read("a.json", json.dumps(record)).values == [record]


@pytest.mark.parametrize("beside", [{"system": "Be brief."}, {"more": ["A further text"]}, {"ids": list(range(2000))}])
def test_data_beside_a_guessed_list_of_records_is_refused(read, beside):
    content = json.dumps({"description": "My own data", "data": RECORDS} | beside)
    with pytest.raises(bw.BatchwrightError, match=rf"'{next(iter(beside))}' holds data.*as field"):
        read("a.json", content)
    assert read("a.json", content, field="data").values == RECORDS


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_records_under_their_ids(read, small_chunks, indent, wrapped):
    by_id = {f'q"{number}': record for number, record in enumerate([*RECORDS, {}])}
    content = json.dumps({"version": 1, "data": by_id} if wrapped else by_id, indent=indent)
    expected = [{"__key__": key} | record for key, record in by_id.items()]
    assert read("a.json", content).values == expected
    assert read("a.json", content, field="").values == [json.loads(content)]
    with small_chunks(1):
        assert read("a.json", content, field="data.*" if wrapped else "*").values == expected


def test_objects_that_are_no_records_under_ids(read):
    record = {"meta": {"by": "Ann"}, "page": {"words": "a"}}
    assert read("a.json", json.dumps(record)).values == [record]
    with pytest.raises(bw.BatchwrightError, match="orient='records'"):
        read("a.json", '{"text":{"0":"a","1":"b"}}')
    with pytest.raises(bw.BatchwrightError, match="the value of 'b' is no object"):
        read("a.json", '{"a": {}, "b": 5}', field="*")
