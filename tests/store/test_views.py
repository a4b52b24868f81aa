"""Slices, `select`, `concat` and `metadata`, and what else works on a view."""

import io
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest
from compatibility import released
from store.stores import assert_same_batches, origins, plain, prepare_texts, with_fields
from support import documents, texts, write_jsonl
from support.sparse import write_sparse_store

import batchwright as bw
from batchwright._engine.core import documents as core_documents
from batchwright._engine.core import jobs
from batchwright._engine.rows import best_fit as plan
from batchwright._engine.store.dedup import documents_as_of
from batchwright._engine.store.metadata import tokens_by
from batchwright._engine.store.store import documents_of

LISTS = [[1], [2, 2], [3, 3, 3], [4, 4, 4, 4]]
FIELDS = {
    "score": [0.75, None, 0, 1.5],
    "year": [None, 0, 2**40, -1],
    "ok": [True, False, None, True],
    "lang": ["null", "", None, "né\n"],
    "tags": [["a"], [], None, ["a", "b"]],
    "huge": [2**64 - 1, None, -1, 0],
    "never": [None] * 4,
}


@pytest.fixture
def store():
    return with_fields(LISTS, ["no", "yes", None, "no"], ("no", "yes"), **FIELDS)


def test_metadata_tells_missing_values_from_real_ones(store, tmp_path):
    bw.copy(store.select([3, 2, 1, 0]), tmp_path / "copy")
    for name, values in FIELDS.items():
        assert store.metadata(name).tolist() == values
        assert store.metadata(name).mask.tolist() == [value is None for value in values]
        assert bw.open(tmp_path / "copy").metadata(name).tolist() == values[::-1]
    assert [store.metadata(name).dtype.kind for name in ("score", "year", "ok", "lang")] == list("fibO")


def test_numbers_are_read_exactly():
    floats = [*np.random.default_rng(0).integers(0, 2**62, 500).view(float).tolist(), 5e-324, -1e308, 1e22, 3, None]
    ints = [2**63 - 1, -(2**63), *range(503)]
    store = with_fields([[1]] * 505, floats=floats, ints=ints)
    assert (store.metadata("floats").tolist(), store.metadata("ints").tolist()) == (floats, ints)


def test_prepared_fields_are_read_and_their_damage_is_reported(tmp_path):
    records = [{"text": "a", "score": 1, "lang": "en"}, {"text": "b"}, {"text": "c", "score": 0.5}]
    store = bw.prepare(records, tmp_path, tokenizer="bytes", metadata=["score", "lang"], quiet=True)
    assert (store.metadata("score").tolist(), store[::-2].metadata("lang").tolist()) == ([1, None, 0.5], [None, "en"])
    for file in tmp_path.rglob("*.metadata-?.jsonl"):
        file.write_bytes(b"?" + file.read_bytes()[1:])
    for name in ("score", "lang"):
        with pytest.raises(bw.BatchwrightError, match=f"damaged: the field '{name}' cannot be read"):
            bw.open(tmp_path).metadata(name)


def test_a_missing_value_passes_no_comparison(store):
    assert documents(store.select(store.metadata("score") > 0.5)) == [LISTS[0], LISTS[3]]
    assert documents(store.select(~(store.metadata("score") > 0.5))) == [LISTS[2]]
    assert documents(store.select(store.metadata("lang") != "null")) == [LISTS[1], LISTS[3]]
    assert documents(store.select(store.metadata("lang") == "")) == [LISTS[1]]
    assert documents(store.select(store.metadata("lang").mask)) == [LISTS[2]]


def test_labels_follow_their_documents(store):
    view = bw.concat([store[1:], store[:1]])
    assert [view[index]["label"] for index in range(4)] == view.metadata("label").tolist() == ["yes", None, "no", "no"]
    assert (view.label_names, bw.from_tokens(LISTS).label_names) == (("no", "yes"), None)


def test_tokens_are_tallied_by_a_field(store):
    assert [tuple(row.values()) for row in tokens_by(documents_of(store), "ok")] == [
        (True, 2, 5),
        (None, 1, 3),
        (False, 1, 2),
    ]
    assert [row["value"] for row in tokens_by(documents_of(store), "tags")] == FIELDS["tags"][::-1]


def test_concat_joins_the_fields_of_all_stores():
    both = bw.concat([with_fields([[1], [2]], score=[1, 2]), with_fields([[3]], score=[0.5], lang=["en"])])[::-1]
    assert both.metadata("score").tolist() == [0.5, 2, 1]
    assert both.metadata("lang").tolist() == ["en", None, None]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_concat_gives_weights_of_different_types_one_type(dtype, tmp_path):
    weights, column = {"loss_weights": [[0.5, 2]]}, bw.Column(dtype=dtype, aligns_with="target")
    other = bw.from_tokens([[1, 2]], columns=weights, extra_columns={"loss_weights": column})
    both = bw.concat([bw.from_tokens([[1, 2]], columns=weights), other])
    bw.copy(both, tmp_path)
    assert bw.open(tmp_path).fingerprint == both.fingerprint
    assert both[0]["loss_weights"].dtype == both[1]["loss_weights"].dtype and len(both.deduplicate()) == 1


def test_a_view_keeps_no_hold_on_its_indices_and_has_its_own_pad_id(store):
    indices = np.array([1, -1])
    view = store.select(indices)
    assert indices.tolist() == [1, -1]
    indices[0], view.pad_id = 0, 9
    assert (documents(view), view[:1].pad_id, store.pad_id) == ([LISTS[1], LISTS[3]], 9, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.select([0, 4]), "no document 4: the store has 4"),
        (lambda store: store.select([-5]), "no document -5"),
        (lambda store: store.select(range(9)), "no document 8"),
        (lambda store: store.select(np.array([2**64 - 1], np.uint64)), "no document 18446744073709551615"),
        (lambda store: store[1:][3], "no document 3: the store has 3"),
        (lambda store: store[1:].select(store.lengths() > 1), "mask has 4 values, and the store has 3 documents"),
        (lambda store: store.select([0.5]), r"got \[0.5\]; give a list of indices"),
        (lambda store: store.select(2), "got 2; give a list of indices"),
        (lambda store: store.select(store.metadata("year")), "numbers of which some are masked"),
        (lambda store: store[::0], "step other than 0"),
        (lambda store: store.metadata("scor"), "no field 'scor'; its fields are 'score', 'year', .*'label'"),
        (lambda store: store.split(1, by="scor"), "no field 'scor'; its fields are 'score'"),
        (lambda store: bw.from_tokens(LISTS).metadata("x"), r"it has no fields.*prepare\(metadata="),
        (lambda store: bw.concat([]), "give a list of one or more stores"),
        (lambda store: bw.concat(store), "give a list of one or more stores"),
        (lambda store: bw.concat([store, "web"]), r"stores\[1\] is 'web'"),
        (lambda store: bw.concat([store, bw.from_tokens(LISTS)]), r"stores\[0\] has input_ids, label \(classes\), and"),
        (lambda store: bw.concat([store, with_fields([[1]], [0])]), "number the classes of 'label'"),
        (
            lambda store: bw.concat([store, with_fields([[1]], ["no"], ("no", "yes"), year=["1999"])]),
            r"With stores\[1\], the field 'year' holds both whole numbers and texts",
        ),
        (
            lambda store: bw.concat([bw.open(released.FOLDER / name) for name in ("text", "unigram")]),
            r"differ in their tokenizer: stores\[0\] has bytes",
        ),
    ],
)
def test_each_mistake_gets_one_clear_message(store, call, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        call(store)


def test_an_empty_view_is_a_store_until_documents_are_needed(tmp_path):
    store = bw.from_tokens(LISTS)
    for empty in (store[4:], store.select([]), bw.concat([store[:0], bw.from_tokens([[1]])[:0]])):
        assert (len(empty), list(empty), empty.lengths().tolist(), empty.stats["tokens"]) == (0, [], [], 0)
        assert empty.find([1]) == list(empty.deduplicate()) == list(empty.decontaminate(store, n=1)) == []
        assert bw.concat([empty, store]).fingerprint == store.decontaminate(empty).fingerprint == store.fingerprint
        for use, argument in {
            bw.pad: 4,
            bw.pack: 4,
            bw.report: 4,
            bw.copy: tmp_path,
            bw.export: tmp_path / "a",
        }.items():
            with pytest.raises(bw.BatchwrightError, match="store is a view that holds no documents"):
                use(empty, argument)


def test_slices_of_a_large_store_need_no_index_and_views_pickle_small(tmp_path):
    count = 2_000_000
    store = bw.open(write_sparse_store(tmp_path, [np.full(count // 2, 5)] * 2))
    tracemalloc.start()
    view = bw.concat([store[1000:], store.select([7, 3]), store[:-5]])[10:-10]
    assert documents_of(view).tokens_before(np.array([len(view)]), "").tolist() == [5 * len(view)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(view) == 2 * count - 1023
    assert peak < 100_000
    assert len(pickle.dumps(view)) < 3000
    half = store.select(np.random.default_rng(0).random(count) < 0.5)
    assert len(pickle.dumps(half)) < count / 2


def test_each_view_has_saved_plans_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 1)
    store = prepare_texts(["x" * (1 + n * 7 % 23) for n in range(60)], tmp_path / "store")
    for view in [store, store[:30], store[30:], store[::-1], store[:30]]:
        real = bw.from_tokens(documents(view), pad_id=store.pad_id)
        assert_same_batches(pickle.loads(pickle.dumps(bw.pack(view, 32))), bw.pack(real, 32))
    assert len(list(store.path.glob("*/plans/[!.]*"))) == 4


def test_a_copy_keeps_origins_skipped_records_and_the_tokenizer(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * n} for n in range(1, 200)]) for name in "ab"]
    files[1].write_text("{broken\n" + files[1].read_text())
    with pytest.warns(bw.BatchwrightWarning, match="Skipped 1"):
        store = bw.prepare(files, tmp_path / "store", tokenizer="bytes", on_error="skip", quiet=True)
    view = store.select(np.argsort(store.lengths(), kind="stable")[2:])
    for _ in range(2):
        bw.copy(view, tmp_path / "copy")
    copied = bw.open(tmp_path / "copy")
    assert (texts(copied), origins(copied), copied.stats) == (texts(view), origins(view), view.stats)
    assert [(bad.file, bad.record) for bad in copied.skipped()] == [(str(files[1]), 1)]
    assert (tmp_path / "copy" / "manifest.json").stat().st_size < 4000

    unigram = bw.open(released.FOLDER / "unigram")
    bw.copy(unigram[:1], tmp_path / "unigram")
    pages = [io.StringIO() for _ in range(3)]
    for own, page in zip((unigram, unigram[:1], bw.open(tmp_path / "unigram")), pages, strict=True):
        bw.show(own, 0, file=page)
    assert len({page.getvalue() for page in pages}) == 1


def test_a_loader_state_carries_over_to_the_copy(tmp_path):
    view = prepare_texts([f"text {n}" * (n % 5 + 1) for n in range(80)], tmp_path / "store").split(0.2)[0]
    bw.copy(view, tmp_path / "copy")
    first, second = (bw.Loader(bw.pack(own, 64), 2) for own in (view, bw.open(tmp_path / "copy")))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(batches) != []


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_run_goes_on_over_copies_of_a_view_in_which_new_duplicates_replace_old_documents(is_streamed, tmp_path):
    (tmp_path / "web").mkdir()
    state, seen, place = None, [], f"memory://{tmp_path.name}" if is_streamed else tmp_path / "copy"
    for name, numbers in (("m", range(40)), ("g", range(30, 70)), ("a", [*range(35, 45), 3, 99]), ("z", range(60, 80))):
        write_jsonl(tmp_path / "web" / f"{name}.jsonl", [{"text": f"Text {n}"} for n in numbers])
        store = bw.prepare(tmp_path / "web", tmp_path / "store", tokenizer="bytes", update=True, quiet=True)
        bw.copy(store.deduplicate(), place, overwrite=True)
        on_view, on_copy = (
            bw.Loader(bw.pad(data.split(0.2)[0]), 1, steps=99, allow_changes=True)
            for data in (store.deduplicate(), bw.open(place, stream=True))
        )
        for loader in (on_view, on_copy) if state else ():
            loader.load_state_dict(state)
        rest = plain(on_view)
        seen += plain(islice(on_copy, 3))
        state = on_copy.state_dict()
        assert seen[-3:] + plain(on_copy) == rest
    assert len({str(row) for row in (seen + rest[3:])[: len(on_copy.data)]}) == len(on_copy.data)


def test_old_documents_are_found_through_a_join_that_is_deduplicated_again(tmp_path):
    def updated(name, file, lines):
        (tmp_path / name).mkdir(exist_ok=True)
        write_jsonl(tmp_path / name / f"{file}.jsonl", [{"text": line} for line in lines])
        return bw.prepare(tmp_path / name, tmp_path / f"{name}.store", tokenizer="bytes", update=True, quiet=True)

    updated("first", "m", "ab"), updated("second", "m", "cdxe")
    first, second = updated("first", "a", "xb"), updated("second", "a", "fxcx")
    bw.copy(second.deduplicate(), tmp_path / "copy")
    for part in (second.deduplicate(), bw.open(tmp_path / "copy")):
        view = bw.concat([first, part]).deduplicate()
        assert texts(view) == list("xbafcde")
        assert texts(view.select(documents_as_of(documents_of(view), 0))) == list("abcdxe")


def test_a_view_is_exported_verified_and_reported(tmp_path):
    view = bw.concat([bw.from_tokens(LISTS)[::-2], bw.from_tokens([[70_000]])])
    bw.export(view, tmp_path / "pair")
    [table] = bw.export(view, tmp_path / "out.parquet", format="parquet")
    assert documents(bw.open(tmp_path / "pair")) == pq.read_table(table)["input_ids"].to_pylist() == documents(view)
    assert bw.report(view, 8)["documents"] == 3

    store = prepare_texts(["one", "two"], tmp_path / "store")
    store[:1].verify()
    tokens = next(store.path.rglob("*.input_ids.bin"))
    tokens.write_bytes(b"X" + tokens.read_bytes()[1:])
    with pytest.raises(bw.BatchwrightError, match="damaged"):
        bw.concat([view, store[:1]]).verify()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_on_a_terminal_only(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(core_documents, "_CHUNK_TOKENS", 1)
    monkeypatch.setattr(jobs, "PROGRESS_DELAY_SECONDS", 0)
    bw.from_tokens(LISTS).find([9])
    assert ("Searching" in screen.getvalue()) == is_terminal == bool(screen.getvalue())
