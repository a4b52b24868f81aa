from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import pytest

import batchwright as bw
from batchwright._engine.core.counters import Counters
from batchwright._engine.readers import files, text
from batchwright._engine.readers.base import ReadOptions
from batchwright._engine.readers.discover import find_sources
from batchwright._engine.readers.spans import read_span, records_before, split_source


@dataclass
class Reading:
    values: list = field(default_factory=list)
    numbers: list = field(default_factory=list)
    bad: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)
    ignored: set = field(default_factory=set)
    spans: int = field(default=0, compare=False)

    @property
    def texts(self):
        return [value["text"] for value in self.values]


def _read_path(path, part_bytes=1 << 40, wanted=None, deal=False, **settings):
    options, reading, base = ReadOptions(**settings), Reading(), 0
    [source] = find_sources([str(path)], options)
    counters = Counters(lambda number, reason: reading.bad.update({base + number: reason}), reading.counts)
    for span in split_source(source, part_bytes, options, deal):
        reached = 0
        for records in read_span(span, options, wanted, counters):
            assert not records.values or records_before(span, options) == base
            reading.values += records.values
            reading.numbers += [base + number for number in records.numbers]
            reached = records.reached
        base += reached
        reading.spans += 1
    reading.ignored = {entry.name for entry in counters.ignored}
    return reading


@pytest.fixture(scope="session")
def read_path():
    """Read a file span by span, as a job with on_error="skip" does."""
    return _read_path


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """`read_path` for a file of this name and content."""
    folder = tmp_path_factory.mktemp("files")

    def write_and_read(name, content, **settings):
        path = folder / name
        path.unlink(missing_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return _read_path(path, **settings)

    return write_and_read


@pytest.fixture(scope="session")
def small_chunks():
    """A context in which files are read in chunks of a few bytes."""

    @contextmanager
    def patched(chunk_bytes, head_bytes=4):
        with pytest.MonkeyPatch.context() as patch:
            for module in (files, text):
                patch.setattr(module, "BATCH_BYTES", chunk_bytes)
                patch.setattr(module, "HEAD_BYTES", head_bytes)
            yield

    return patched


@pytest.fixture
def prepare(tmp_path):
    """`bw.prepare` in this process, into a new folder."""
    folders = (tmp_path / f"store-{number}" for number in count())

    def run(inputs, out=None, **settings):
        return bw.prepare(
            inputs, out or next(folders), **{"tokenizer": "bytes", "workers": 1, "quiet": True} | settings
        )

    return run
