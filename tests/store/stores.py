"""Small stores of every kind, made from plain documents."""

from functools import reduce

import numpy as np

import batchwright as bw
from batchwright._engine.core.features import MAIN, Chunk, Features, Track, encode_values, field_of, widened
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.store.shards import MemoryDocuments


def with_fields(tracks, labels=None, names=None, **metadata):
    """A store in memory. `tracks` is lists of ids, or a dict of such."""
    tracks = tracks if isinstance(tracks, dict) else {MAIN: tracks}
    values = {} if labels is None else {"label": labels}

    def fields(columns, names=None):
        found = (reduce(widened, (field_of(name, value) for value in own)) for name, own in columns.items())
        return tuple(type(field)(field.name, field.kind, field.is_list, names) for field in found)

    chunk = Chunk(
        {name: {"input_ids": Ragged.from_lists(lists, np.uint16)} for name, lists in tracks.items()},
        *({name: encode_values(own) for name, own in columns.items()} for columns in (values, metadata)),
    )
    layout = tuple(Track(name, {"input_ids": "uint16"}) for name in tracks)
    return bw.Store(MemoryDocuments(chunk, Features(layout, fields(values, names), fields(metadata)), 0))


def prepare_texts(texts, folder, tokenizer="bytes", **options):
    return bw.prepare([{"text": text} for text in texts], folder, tokenizer=tokenizer, quiet=True, **options)


def plain(store):
    return [{key: np.asarray(value).tolist() for key, value in document.items()} for document in store]


def origins(store):
    return [store.origin(index) for index in range(len(store))]


def assert_same_batches(ours, theirs, rows=3, **options):
    loaders = [bw.Loader(data, rows, **options) for data in (ours, theirs)]
    assert loaders[0].state_dict() == loaders[1].state_dict()
    for left, right in zip(*loaders, strict=True):
        assert left.keys() == right.keys()
        for key in right:
            np.testing.assert_array_equal(left[key], right[key], strict=True)
