"""`prepare` on ArrayRecord files."""

import gzip

import fsspec
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from support import GPT2, documents, texts

import batchwright as bw
from batchwright._engine.core.counters import Counters
from batchwright._engine.readers.array_record import example_class
from batchwright._engine.readers.base import BATCH_BYTES, InputFile, ReadOptions, Span
from batchwright._engine.readers.spans import read_span, split_source
from batchwright.transforms import ParseTokenizedArrayRecords

to_bytes = ParseTokenizedArrayRecords.sequence_to_bytestring
TEXTS = ["Grüße 猫", "four", "\n\nstarts as an Example does", "12345678"]

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")


def write(path, records, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record.encode() if isinstance(record, str) else record)
    writer.close()
    return path


def example(**columns):
    message = example_class()()
    for name, value in columns.items():
        feature = message.features.feature[name]
        if isinstance(value, str):
            feature.bytes_list.value.append(value.encode())
        else:
            (feature.float_list if isinstance(value[0], float) else feature.int64_list).value.extend(value)
    return message.SerializeToString()


@pytest.fixture
def prepare(tmp_path):
    def run(records, tokenizer="bytes", **options):
        path = write(tmp_path / "in.array_record", records) if isinstance(records, list) else records
        return bw.prepare(path, tmp_path / "out", tokenizer=tokenizer, workers=1, overwrite=True, **options)

    return run


@pytest.mark.parametrize("name", ["a.array_record", "a.arrayrecord", "a.arecord", "a.array_record-00000-of-00010"])
def test_text(prepare, tmp_path, name):
    store = prepare(write(tmp_path / name, ["", *TEXTS]))
    assert texts(store) == TEXTS
    assert store.origin(0).record == 2


@pytest.mark.parametrize("ids", [[[10, 0, 97], [65]], [[128000, 50256], [200, 70000]]])
def test_tokens(prepare, ids):
    assert documents(prepare([to_bytes(row) for row in ids], None)) == ids


@pytest.mark.slow
def test_tokens_end_in_the_eos_that_is_named(prepare):
    store = prepare([to_bytes([1, 2]), to_bytes([3, 50256])], GPT2, record_type="tokens", eos_token="<|endoftext|>")
    assert documents(store) == [[1, 2, 50256], [3, 50256]]


def test_examples(prepare):
    assert texts(prepare([example(text=text, id=[7]) for text in TEXTS])) == TEXTS
    assert texts(prepare([example(body="kept", title="not")], columns={"text": "body"})) == ["kept"]
    store = prepare([example(input_ids=[5, 6], loss_mask=[0, 1]), example(input_ids=[7], loss_mask=[1])])
    assert (documents(store), documents(store, "loss_mask")) == ([[5, 6], [7]], [[0, 1], [1]])


def test_examples_hold_completions(prepare):
    store = prepare([example(prompt="ab", completion="c")])
    assert documents(store, "loss_mask") == [[0, 0, 1, 1]]


@pytest.mark.parametrize("records", [[b"abc\0"], [b"\xff\xfe\xfd"], [b"text", to_bytes([1, 2])]])
def test_unclear_records_ask_for_record_type(prepare, records):
    with pytest.raises(bw.BatchwrightError, match=r"in\.array_record: cannot tell.*record_type"):
        prepare(records)


def test_record_type_settles_it(prepare):
    assert texts(prepare([b"abc\0"], record_type="text")) == ["abc\0"]
    assert documents(prepare([b"abc\0"], None, record_type="tokens")) == [[0x636261]]


@pytest.mark.parametrize(
    ("good", "reason"), [(b"text", "not UTF-8"), (to_bytes([1]), "3 bytes"), (example(text="a"), "not a tf.train")]
)
def test_a_bad_record_is_named_or_skipped(prepare, good, reason):
    records = [good, good, b"\xff\xff\xff", good]
    with pytest.raises(bw.BatchwrightError, match=f"record 3: .*{reason}"):
        prepare(records)
    store = prepare(records, on_error="skip")
    assert (len(store), len(list(store.skipped()))) == (3, 1)


def test_a_record_over_the_limit_is_rejected(prepare):
    with pytest.raises(bw.BatchwrightError, match=r"record 2: .*max_record_bytes"):
        prepare(["short", "long" * 100], max_record_bytes=100)


def test_parts_of_a_file_number_their_records_through(prepare):
    records = [f"text {number}" for number in range(300)]
    store = prepare(records, part_bytes=20_000)
    assert texts(store) == records
    assert [store.origin(index).record for index in range(300)] == list(range(1, 301))
    with pytest.raises(bw.BatchwrightError, match="record 301: "):
        prepare([*records, b"\xff"], part_bytes=20_000)


@pytest.mark.parametrize("options", ["group_size:1", "group_size:7", ""])
def test_spans_cover_the_file_in_bounded_batches_and_agree_on_its_type(tmp_path, options):
    # The later records alone would pass for tokens.
    records = ["x" * 30_000] * 100 + ["a\0\0\0"] * 100
    path = write(tmp_path / "a.array_record", records, options)
    source = InputFile(str(path), path.stat().st_size, "", "arrayrecord", None)
    spans = split_source(source, source.size // 4, ReadOptions())
    assert len(spans) >= 4
    assert sum(span.size for span in spans) == source.size
    for parts in (spans, [Span(source, source.size)]):
        batches = [batch for span in parts for batch in read_span(span, ReadOptions(), None, Counters())]
        assert [value["text"] for batch in batches for value in batch.values] == records
        assert max(sum(len(value["text"]) for value in batch.values) for batch in batches) < BATCH_BYTES + 30_000


def test_compressed_and_remote_files(prepare, tmp_path):
    content = write(tmp_path / "a.array_record", TEXTS).read_bytes()
    (tmp_path / "a.array_record.gz").write_bytes(gzip.compress(content))
    assert texts(prepare(tmp_path / "a.array_record.gz")) == TEXTS
    url = f"memory://{tmp_path.name}/a.array_record"
    with fsspec.open(url, "wb") as file:
        file.write(content)
    assert texts(prepare(url)) == TEXTS


@pytest.mark.parametrize("damage", ["cut", "flipped", "other"])
def test_a_damaged_file_is_named(prepare, tmp_path, damage):
    random = np.random.default_rng(0)
    path = write(tmp_path / "a.array_record", [random.bytes(500).hex() for _ in range(200)])
    content = bytearray(path.read_bytes())
    content[90_000] ^= 0xFF
    path.write_bytes({"cut": content[:70_000], "flipped": content, "other": b"plain text"}[damage])
    with pytest.raises(bw.BatchwrightError, match=r"a\.array_record is damaged"):
        prepare(path, on_error="skip")


def test_an_empty_file_is_an_empty_input(prepare):
    with pytest.raises(bw.BatchwrightError, match="empty"):
        prepare([])
