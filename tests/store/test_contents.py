"""Any tracks, values and metadata survive the store; and a kind of store needs only a few methods."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from compatibility import released
from support import documents
from support.faults import data_files, manifest

import batchwright as bw
from batchwright._engine.core.documents import Documents, Origin, Pieces, numbers_of
from batchwright._engine.core.features import (
    Chunk,
    Features,
    Field,
    Track,
    decode_values,
    encode_values,
    field_of,
    widened,
)
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.store.shards import MemoryDocuments
from batchwright._engine.store.store import documents_of

SOURCES, TARGETS = [[1, 2], [3], [4, 5, 6]], [[7], [8, 9], []]
LABELS, NOTES = ["no", None, "yes"], ["", 'line\nand "é"', None]
CONTENTS = Features(
    (Track("source", {"input_ids": "uint16"}), Track("target", {"input_ids": "uint16"})),
    values=(Field("label", "text", names=("no", "yes")),),
    metadata=(Field("a/note", "text"),),
)


def store_of(labels=LABELS, notes=NOTES, features=CONTENTS):
    tracks = {"source": SOURCES, "target": TARGETS}
    ids = {name: {"input_ids": Ragged.from_lists(lists, np.uint16)} for name, lists in tracks.items()}
    chunk = Chunk(ids, {"label": encode_values(labels)}, {"a/note": encode_values(notes)})
    return bw.Store(MemoryDocuments(chunk, features, 0))


def test_tracks_values_and_metadata_are_saved_and_read(tmp_path):
    bw.copy(store_of(), tmp_path / "store")
    store = pickle.loads(pickle.dumps(bw.open(tmp_path / "store")))
    store.verify()
    assert store.fingerprint == store_of().fingerprint
    assert (documents(store, "source_input_ids"), documents(store, "target_input_ids")) == (SOURCES, TARGETS)
    assert [document["label"] for document in store] == [store[index]["label"] for index in range(3)] == LABELS
    assert decode_values(documents_of(store).metadata(np.array([2, 0, 1, 1]), "a/note")) == [
        None,
        "",
        NOTES[1],
        NOTES[1],
    ]
    assert store.lengths(prefix="target_").tolist() == [1, 2, 0]
    [exported] = bw.export(store, tmp_path / "out.parquet", format="parquet")
    assert pq.read_table(exported).to_pydict() == {
        "source_input_ids": SOURCES,
        "target_input_ids": TARGETS,
        "label": LABELS,
    }


def test_values_and_their_names_count_in_the_fingerprint_and_metadata_does_not():
    renumbered = replace(CONTENTS, values=(Field("label", "text", names=("yes", "no")),))
    assert store_of(notes=["a", "b", "c"]).fingerprint == store_of().fingerprint
    assert len({own.fingerprint for own in (store_of(), store_of(LABELS[::-1]), store_of(features=renumbered))}) == 3


def test_a_field_widens_to_hold_its_values_or_says_why_not():
    def field_for(*values):
        field = Field("x")
        for value in values:
            field = widened(field, field_of("x", value))
        return field.kind, field.is_list

    assert field_for(None, 1, 2.5) == ("float", False)
    assert field_for([], None, ["a"]) == ("text", True)
    for values, message in (((1, "a"), "whole numbers and texts"), (([1], 1), "lists of"), (({},), "no number")):
        with pytest.raises(ValueError, match=message):
            field_for(*values)


def test_a_released_store_gives_the_hashes_that_a_new_one_keeps(tmp_path):
    old, new = bw.open(released.FOLDER / "preference"), released.prepare("preference", tmp_path)
    assert not any(name.endswith("hashes") for name in data_files(old))
    assert np.array_equal(documents_of(old).hashes(range(1)), documents_of(new).hashes(range(1)))


def test_a_copy_that_release_0_1_made_is_the_same_store(tmp_path):
    shutil.copytree(released.FOLDER / "text", tmp_path / "copy")
    before = (tmp_path / "copy" / "manifest.json").read_bytes()
    bw.copy(bw.open(released.FOLDER / "text"), tmp_path / "copy")
    # It needs no overwrite, and gains the checksums of format 2.
    bw.open(tmp_path / "copy").verify()
    renewed = json.loads((tmp_path / "copy" / "manifest.json").read_bytes())
    assert (renewed["version"], renewed["fingerprint"]) == (2, json.loads(before)["fingerprint"])
    bw.copy(bw.open(released.FOLDER / "text"), tmp_path / "new")
    assert (
        bw.open(tmp_path / "new").stats == json.loads(before)["stats"] == manifest(bw.open(tmp_path / "new"))["stats"]
    )


class Backwards(Documents):
    """Another store's documents, last first."""

    def __init__(self, inner):
        self.inner, self.features, self.pad_id, self.summary = inner, inner.features, inner.pad_id, inner.summary

    def __len__(self):
        return len(self.inner)

    def lengths(self, documents, track):
        return self.inner.lengths(len(self) - 1 - numbers_of(documents), track)

    def fetch(self, pieces, track, columns, *, scattered):
        turned = Pieces(len(self) - 1 - pieces.documents, pieces.starts, pieces.lengths)
        return self.inner.fetch(turned, track, columns, scattered=scattered)

    def origins(self, documents):
        return (Origin("backwards", number) for number in documents)

    values = metadata = None


@pytest.mark.parametrize("method", ["best_fit", "concat", "pad"])
def test_a_new_kind_of_store_needs_only_lengths_fetch_and_origin(method):
    lists = [list(range(n, 2 * n)) for n in range(30)]
    stores = [bw.Store(Backwards(documents_of(bw.from_tokens(lists)))), bw.from_tokens(lists[::-1])]
    assert stores[0].fingerprint == stores[1].fingerprint
    plans = [bw.pad(own) if method == "pad" else bw.pack(own, 16, method=method) for own in stores]
    for ours, theirs in zip(*(bw.Loader(data, 4, shift=True) for data in plans), strict=True):
        assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)


def test_completion_offers_only_what_is_documented():
    store = bw.from_tokens([[1]])
    offered = [{name for name in dir(own) if name[0] != "_"} for own in (store, bw.pad(store))]
    reference = (released.FOLDER.parents[2] / "docs" / "reference.md").read_text()
    assert all(f"`{name}" in reference for name in offered[0] | offered[1])


@pytest.mark.parametrize("index", [[0, 1], np.array([True, False])])
def test_several_indices_point_to_select(index):
    with pytest.raises(TypeError, match=r"store\.select"):
        bw.from_tokens([[1], [2]])[index]
