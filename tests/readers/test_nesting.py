"""Records inside wrappers, fields inside records, and records that are bare lists."""

import json

import pytest

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import InputError
from batchwright._engine.readers import json as json_reader
from batchwright._engine.readers.base import Records
from batchwright._engine.readers.paths import NestedFields, leaves

RECORDS = [{"text": "one"}, {"text": 'two"],}'}]
CHAT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_wrapper_is_found_and_its_other_keys_are_named(read, indent):
    wrapped = {"version": "1", "result": {"rows": RECORDS, "total": 2}, "about": "Long words. " * 9}
    reading = read("a.json", json.dumps(wrapped, indent=indent))
    assert (reading.values, reading.numbers) == (RECORDS, [1, 2])
    assert reading.ignored == {"version", "total", "about"}


def test_a_wrapper_is_streamed(read, monkeypatch):
    monkeypatch.setattr(json_reader, "_WINDOW_BYTES", 1)
    content = json.dumps({"data": RECORDS * 5000, "more": RECORDS})
    with pytest.raises(InputError, match="'more' holds data"):
        read("a.json", content, max_record_bytes=100)
    reading = read("a.json", content, max_record_bytes=100, field="data")
    assert (reading.values, reading.ignored) == (RECORDS * 5000, {"more"})
    with pytest.raises(InputError, match="cut short"):
        read("a.json", content[:-1])


def test_field_chooses_among_lists(read):
    content = json.dumps({"train": RECORDS, "test": RECORDS[:1]})
    with pytest.raises(InputError, match=r"\['train', 'test'\]\. Give one of them as field"):
        read("a.json", content)
    assert read("a.json", content, field="test").values == RECORDS[:1]
    assert read("pages.jsonl", f"{content}\n{content}\n", field="train").values == RECORDS * 2
    assert read("a.json", content, field="").values == [json.loads(content)]
    for lacking in ('{"data": []}', f'{content}\n{{"data": []}}', f'{{"data": []}}\n{content}'):
        with pytest.raises(InputError, match=r"no key 'train'.*'data'"):
            read("a.json", lacking, field="train")


@pytest.mark.parametrize(
    "record", [{"spans": RECORDS, "Text": "a"}, {"dialogue": CHAT}, {"body": "a", "comments": RECORDS}, {"tags": ["a"]}]
)
def test_a_record_that_holds_a_list_is_no_wrapper(read, record):
    for indent in (None, 1):
        assert read("a.json", json.dumps(record, indent=indent), named_columns=frozenset({"body"})).values == [record]


def test_a_bad_record_in_a_wrapper_has_its_true_line(read):
    reading = read("a.json", '{"info": {\n"a": 1\n},\n"data":\n[{"text": "a"},\n{oops}]}')
    assert reading.bad[2].endswith("it begins on line 6")


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.json", json.dumps([CHAT, CHAT]), 2),
        ("a.json", json.dumps({"data": [CHAT, CHAT]}, indent=1), 2),
        ("a.json", f"{json.dumps(CHAT)}\n" * 2, 2),
        ("a.jsonl", f"{json.dumps(CHAT)}\n" * 2, 2),
        ("a.jsonl", json.dumps(CHAT), 1),
    ],
)
def test_bare_lists_of_messages(read, name, content, count):
    assert read(name, content).values == [{"messages": CHAT}] * count


def flat(record, columns, metadata=()):
    return NestedFields(columns, metadata).apply(Records([record], [1], 1), Counters()).values


TASK = {"id": 1, "Meta": {"lang": "en", "by": "Ann"}, "items": [{"q": "a", "as": ["b", "c"]}, {"q": "d", "as": ["e"]}]}


@pytest.mark.parametrize(
    ("paths", "rows"),
    [
        (["meta.LANG"], [["en"]]),
        (["items[0].q", "items.1.as.0", "items[-1].q", "items[5].q"], [["a", "e", "d", None]]),
        (["items[].q"], [["a"], ["d"]]),
        (["items.q", "items[*].as[0]"], [["a", "b"], ["d", "e"]]),
        (["meta.by", "items[].q", "items.as[]"], [["Ann", "a", "b"], ["Ann", "a", "c"], ["Ann", "d", "e"]]),
    ],
)
def test_paths(paths, rows):
    assert [[record[path] for path in paths] for record in flat(TASK, paths)] == rows


def test_fields_beside_a_path_become_columns():
    assert flat(TASK, ["meta.lang", "items[0].q"]) == [
        {
            "id": 1,
            "meta.lang": "en",
            "meta.by": "Ann",
            "items[0].q": "a",
            "items[0].as": ["b", "c"],
            "items[1]": TASK["items"][1],
        }
    ]


def test_metadata_follows_the_items_but_never_makes_records():
    assert [record["items.as[0]"] for record in flat(TASK, ["items[].q"], ["items.as[0]"])] == ["b", "e"]
    [record] = flat(TASK, ["id"], ["items[].q", "meta.lang"])
    assert (record["Meta"], record["meta.lang"], record["items[].q"]) == (TASK["Meta"], "en", ["a", "d"])


def test_dotted_names_json_cells_and_lists_side_by_side():
    assert flat({"a.b": 1, "a": {"b": 2}}, ["a.b"])[0]["a.b"] == 1
    assert flat({"a": '{"b": "cell"}'}, ["a.b"]) == [{"a.b": "cell"}]
    assert flat({"q": [1, 2], "a": [3, 4]}, ["q[]", "a[]"]) == [{"q[]": 1, "a[]": 3}, {"q[]": 2, "a[]": 4}]
    with pytest.raises(InputError, match="differ in length"):
        flat({"q": [1, 2], "a": [3]}, ["q[]", "a[]"])
    counters = Counters()
    assert not NestedFields(["q[]"]).apply(Records([{"q": []}], [1], 1), counters).values
    assert counters.counts == {Count.EMPTY_RECORDS: 1}


def test_the_paths_of_a_record():
    assert list(dict(leaves(TASK))) == ["id", "Meta.lang", "Meta.by", "items[].q", "items[].as"]
