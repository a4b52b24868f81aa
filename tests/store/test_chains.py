"""Any chain of views is a store of the same documents. The chains are followed on plain lists as well."""

import pickle
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from compatibility import released
from store.stores import assert_same_batches, origins, plain, with_fields
from support import write_jsonl

import batchwright as bw
from batchwright._engine.core import documents as core_documents
from batchwright._engine.store import search
from batchwright._engine.store import views as numbering
from batchwright._engine.store.store import documents_of
from batchwright._engine.store.views import ViewDocuments

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")


class Followed(NamedTuple):
    """A view, and what it should hold: `(document, origin)` pairs, and `(file, record, reason)` for those left out."""

    store: bw.Store
    entries: list
    gone: list

    def keeping(self, store, indices, reason="unselected_documents"):
        others = [origin for index, (_, origin) in enumerate(self.entries) if index not in indices]
        gone = [(origin.file, origin.record, reason) for origin in others]
        return Followed(store, [self.entries[index] for index in indices], self.gone + gone)


def followed(store):
    return Followed(store, list(zip(plain(store), origins(store), strict=True)), [])


def random_lists(generator, count, shortest=0):
    """So few ids, that documents repeat and overlap."""
    return [generator.choices(range(1, 5), k=generator.choice([shortest, 1, 2, 3, 7, 19])) for _ in range(count)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("sources"), random.Random(0)
    files = [
        write_jsonl(folder / f"{part}.jsonl", [{"input_ids": ids} for ids in random_lists(generator, 30, 1)])
        for part in range(3)
    ]
    bw.export(bw.from_tokens(random_lists(generator, 40, 1)), folder / "pair")
    masked = random_lists(generator, 30)
    stores = [
        bw.prepare(files, folder / "all", tokenizer=None, quiet=True),
        bw.open(folder / "pair"),
        bw.open(released.FOLDER / "text"),
        bw.from_tokens([*random_lists(generator, 40), [70_000, 1]]),
        bw.from_tokens(masked, loss_masks=[[generator.random() < 0.7 for _ in ids] for ids in masked]),
    ]
    for store in stores:
        store.pad_id = 0
    return [followed(store) for store in stores]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that these few documents cross the borders of groups, chunks and blocks."""
    monkeypatch.setattr(numbering, "_GROUP", 23)
    monkeypatch.setattr(numbering, "_MIN_MEAN_RUN", 2)
    monkeypatch.setattr(core_documents, "_CHUNK_TOKENS", 90)
    monkeypatch.setattr(search, "_TAIL_BLOCK", 37)
    monkeypatch.setattr(search, "_FIND_BLOCK", 37)


def made_from(documents):
    masks = [document["loss_mask"] for document in documents] if "loss_mask" in documents[0] else None
    return bw.from_tokens([document["input_ids"] for document in documents], loss_masks=masks)


def ngrams_of(document, n):
    lists = [ids for key, ids in document.items() if key.endswith("input_ids")]
    return {tuple(ids[start : start + n]) for ids in lists for start in range(len(ids) - n + 1)}


def sliced(own, generator, sources):
    start, stop = generator.choice([None, 1, 4, -25]), generator.choice([None, -1, -6, 33, 1000])
    chosen = slice(start, stop) if generator.random() < 0.7 else slice(None, None, generator.choice([2, -1, -3]))
    return own.keeping(own.store[chosen], range(len(own.entries))[chosen])


def indexed(own, generator, sources):
    count = len(own.entries)
    indices = generator.choices(range(-count, count), k=generator.choice([5, 40]))
    return own.keeping(own.store.select(indices), [index % count for index in indices])


def masked(own, generator, sources):
    mask = [generator.random() < 0.8 for _ in own.entries]
    return own.keeping(own.store.select(mask), np.flatnonzero(mask).tolist())


def deduplicated(own, generator, sources):
    documents = [document for document, _ in own.entries]
    firsts = [index for index, document in enumerate(documents) if documents.index(document) == index]
    return own.keeping(own.store.deduplicate(), firsts, "duplicate_documents")


def decontaminated(own, generator, sources):
    other, n = bw.from_tokens(random_lists(generator, 3)), generator.choice([3, 4, 6])
    known = set().union(*(ngrams_of(document, n) for document in plain(other)))
    clean = [index for index, (document, _) in enumerate(own.entries) if not ngrams_of(document, n) & known]
    return own.keeping(own.store.decontaminate(other, n=n), clean, "contaminated_documents")


def split(own, generator, sources):
    documents = [document for document, _ in own.entries]
    if len({str(document) for document in documents}) < 15:
        return own
    held_out, seed, side = generator.choice([0.5, 6]), generator.getrandbits(32), generator.randrange(2)
    wanted = plain(made_from(documents).split(held_out, seed=seed)[side])
    indices = [index for index, document in enumerate(documents) if document in wanted]
    return own.keeping(own.store.split(held_out, seed=seed)[side], indices, "other_side_documents")


def joined(own, generator, sources):
    parts = [own, sliced(generator.choice([own, *sources]), generator, sources), generator.choice(sources)]
    parts = generator.sample(parts, generator.choice([2, 3]))
    store, entries = bw.concat([part.store for part in parts]), [entry for part in parts for entry in part.entries]
    if documents_of(store).features.has_loss_mask:
        entries = [({"loss_mask": [True] * len(ids["input_ids"])} | ids, origin) for ids, origin in entries]
    return Followed(store, entries, [gone for part in parts for gone in part.gone])


def random_chain(generator, sources, steps=(sliced, indexed, masked, deduplicated, decontaminated, split, joined)):
    own = generator.choice(sources)
    for _ in range(generator.randint(1, 6)):
        longer = generator.choice([*steps, steps[0], steps[-1]])(own, generator, sources)
        if sum(bool(ngrams_of(document, 1)) for document, _ in longer.entries) > 3:
            own = longer
    return own


def check_documents(store, own):
    documents = [document for document, _ in own.entries]
    assert plain(store) == documents
    assert plain(store[index] for index in (0, -1)) == [documents[0], documents[-1]]
    assert origins(store) == [origin for _, origin in own.entries]
    assert {reason: store.stats[reason] for *_, reason in own.gone} == Counter(reason for *_, reason in own.gone)


@pytest.mark.parametrize("seed", range(24))
def test_a_chain_of_views_is_a_store_of_its_documents(seed, sources, tmp_path):
    own = random_chain(random.Random(seed), sources)
    view = pickle.loads(pickle.dumps(own.store)) if seed % 2 else own.store
    real = made_from([document for document, _ in own.entries])
    check_documents(view, own)
    assert Counter((gone.file, gone.record, gone.reason) for gone in view.left_out()) == Counter(own.gone)
    assert not isinstance(getattr(documents_of(view), "source", None), ViewDocuments)
    assert view.fingerprint == real.fingerprint
    assert view.stats.items() >= {key: count for key, count in real.stats.items() if key != "skipped_records"}.items()
    assert [(hit.document, hit.offset) for hit in view.find([2, 1], limit=None)] == [
        (index, offset)
        for index, (document, _) in enumerate(own.entries)
        for offset in range(len(document["input_ids"]))
        if document["input_ids"][offset : offset + 2] == [2, 1]
    ]

    overflow = ("split", "truncate", "drop")[seed % 3]
    plans = (
        lambda store: bw.pack(store, 16, overflow=overflow),
        lambda store: bw.pack(store, 16, overflow=overflow, method="concat"),
        lambda store: bw.pad(store, 16, overflow=overflow),
    )
    for plan in plans:
        assert plan(view).stats == plan(real).stats
        if len(plan(real)):
            assert_same_batches(plan(view), plan(real), drop_last=False, shift=seed % 4 == 0)
    other = bw.pack(sources[0].store, 16)
    mixtures = (
        bw.mix({"a": bw.pack(store, 16, overflow="split"), "b": other}, weights={"a": 2, "b": 1})
        for store in (view, real)
    )
    assert_same_batches(*mixtures, steps=8)

    if seed % 3 == 0:
        bw.copy(view, tmp_path / "copy")
        copied = bw.open(tmp_path / "copy")
        copied.verify()
        check_documents(copied, own)
        assert (copied.fingerprint, list(copied.skipped())) == (view.fingerprint, list(view.skipped()))


@pytest.mark.parametrize("seed", range(8))
def test_so_is_a_chain_over_documents_with_two_tracks_and_fields(seed):
    generator = random.Random(seed)

    def made(documents, **metadata):
        tracks = {side: [own[f"{side}_input_ids"] for own in documents] for side in ("chosen", "rejected")}
        return with_fields(tracks, **metadata)

    def source():
        sides = zip(random_lists(generator, 40, 1), random_lists(generator, 40, 1), strict=True)
        documents = [{"chosen_input_ids": chosen, "rejected_input_ids": rejected} for chosen, rejected in sides] * 2
        return followed(made(documents, note=list(map(str, documents))))

    own = random_chain(generator, [source(), source()], (sliced, indexed, deduplicated, decontaminated, joined))
    documents = [document for document, _ in own.entries]
    check_documents(own.store, own)
    assert own.store.metadata("note").tolist() == list(map(str, documents))
    assert own.store.fingerprint == made(documents).fingerprint
    assert_same_batches(bw.pad(own.store), bw.pad(made(documents)), drop_last=False)
