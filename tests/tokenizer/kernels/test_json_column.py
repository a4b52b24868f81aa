"""The kernel that takes texts out of JSON Lines gives what a real parser gives, or leaves the lines to it."""

import json
import random

import msgspec
import pytest

from batchwright._engine.readers.json import from_json_lines

RECORDS = [
    {"text": 'plain, "quoted", a \\ and a /\n\t\r\b\f\0\x1f\x7f' + "and more than eight plain bytes"},
    {"id": 7, "text": "é ß 中文 😀 \ud7ff\ue000\uffff\U0010ffff", "url": 'x"}{'},
    {"meta": {"text": 1, "list": [{"text": "inner"}, "text", "]"]}, "kind": "text", "text": ""},
]


def parsed(lines):
    return [msgspec.json.decode(line) for line in lines.removesuffix(b"\n").split(b"\n")]


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize("end", ["\n", " \r\n"])
def test_ordinary_lines_are_taken(ensure_ascii, end):
    for records in (RECORDS, RECORDS[:1], RECORDS[1:2] * 5):
        lines = end.join(json.dumps(record, ensure_ascii=ensure_ascii) for record in records).encode()
        found = from_json_lines(lines, "text")
        assert [list(record.items()) for record in found] == [list(record.items()) for record in records]
        assert (found[-1], found[1:]) == (records[-1], records[1:])


@pytest.mark.parametrize(
    "line",
    [
        *(b"", b"[]", b"{}", b'{"text": null}', b'{"text": "a"} {"text": "b"}', b'{"text": "a"},', b'{"text": "a"]'),
        *(b'{"text": "a", "text": "b"}', rb'{"text": "a", "\u0074ext": "b"}', b'{"text": "a", "n": NaN}'),
        *(rb'{"text": "\ud800"}', rb'{"text": "\udc00\ud800"}', rb'{"text": "\x"}', rb'{"text": "\u12"}'),
        *(b'{"text": "\t"}', b'{"text": "\xff"}', b'{"text": "\xed\xa0\x80"}', b'{"text": "a", "b": "\xff"}'),
        *(b'{"text": "a', b'{"text": "a\\', b'{"text"', b'{"text": "a", "b": ' + b"[" * 5000 + b"]" * 5000 + b"}"),
    ],
    ids=lambda line: repr(line[:40]),
)
def test_anything_else_is_left_to_the_parser(line):
    assert from_json_lines(b'{"text": "fine"}\n' + line + b"\n", "text") is None


def test_damaged_lines_are_left_or_read_alike():
    pick, taken = random.Random(0), 0
    sound = [json.dumps(record, ensure_ascii=flag).encode() for record in RECORDS for flag in (False, True)]
    for _ in range(20_000):
        lines = bytearray(b"\n".join(pick.choices(sound, k=2)))
        for place in pick.choices(range(len(lines)), k=pick.randint(1, 2)):
            lines[place : place + pick.randint(0, 2)] = pick.choices(b'"\\{}[]:, \nud8e0\x80\xf0', k=pick.randint(0, 1))
        if (found := from_json_lines(bytes(lines), "text")) is not None:
            taken += 1
            assert list(found) == parsed(lines)
    assert taken > 2000
