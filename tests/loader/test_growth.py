"""Sources that grow in mid-run."""

import json
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loader.sources import rows, saved
from support import write_jsonl

import batchwright as bw

PLANS = {
    "best fit": lambda store: bw.pack(store, 8),
    "concat": lambda store: bw.pack(store, 8, method="concat"),
    "grouped": lambda store: bw.pad(store, 8, overflow="split", group_by_length=4),
}


def numbered(first, count):
    """Each token is one of its own: 100 times its document's number, plus its place."""
    return bw.from_tokens([100 * n + np.arange(1 + n * 7 % 12) for n in range(first, first + count)])


def tokens_of(store):
    return Counter(token for document in store for token in document["input_ids"].tolist())


def rows_of_step(ranks):
    """The next step's rows on all ranks, and the state after it."""
    loops = [iter(loader) for loader in ranks]
    steps = [next(loop) for loop in loops]
    states = [saved(loader) for loader in ranks]
    assert all(state == states[0] for state in states)
    return [row for step in steps for row in rows(step if isinstance(step, list) else [step])], states[0]


# Documents that are added, steps, the world size and the micro-batch size.
PHASES = st.tuples(
    st.sampled_from([0, 1, 6]), st.integers(1, 5), st.sampled_from([1, 2]), st.sampled_from([None, 1, 3])
)


@settings(max_examples=40)
@given(
    st.lists(PHASES, min_size=2, max_size=5),
    st.sampled_from(list(PLANS)),
    st.sampled_from(["epochs", "steps", "stages"]),
    st.sampled_from([True, False, bw.BlockShuffle(2, 2)]),
)
def test_each_document_comes_once_in_each_pass_and_a_resumed_run_equals_an_unbroken_one(phases, plan, kind, shuffle):
    def loader_of(store, **options):
        data, size = PLANS[plan](store), 4 if kind == "epochs" else {0: 2, 3: 4}
        if kind == "stages":
            stages = [bw.Stage({"a": 1}, rows=3), bw.Stage({"a": 2, "b": 1}, rows=9, ramp=True)]
            data = bw.mix({"a": data, "b": PLANS[plan](numbered(900, 3))}, stages=stages)
        return bw.Loader(data, size, steps=None if kind == "epochs" else 40, shuffle=shuffle, **options)

    store, state, owed = numbered(1, 9), None, Counter()
    for added, steps, world_size, micro in phases:
        if added:
            new = numbered(len(store) + 1, added)
            store, owed = bw.concat([store, new]), owed and owed + tokens_of(new)
        unbroken, delivered = loader_of(store), []
        if state:
            unbroken.load_state_dict(state, allow_changes=True)
        state = saved(unbroken)
        for _ in range(steps):  # Each step is a resume of its own.
            ranks = [loader_of(store, rank=r, world_size=world_size, micro_batch_size=micro) for r in range(world_size)]
            for loader in ranks:
                loader.load_state_dict(state)
            step, state = rows_of_step(ranks)
            delivered += step
        assert delivered == rows(islice((batch for _ in range(9) for batch in unbroken), steps))
        for row in (row for row in delivered if row[0] < 90_000):
            owed = owed or tokens_of(store)
            assert Counter(row) <= owed
            owed -= Counter(row)
        unbroken.load_state_dict(state)
        unseen = tokens_of(unbroken.unseen("a" if kind == "stages" else None))
        whole = [tokens for tokens in map(tokens_of, ([document] for document in store)) if tokens <= owed]
        assert unseen == (sum(whole, Counter()) if owed else tokens_of(store))


def test_new_documents_are_spread_over_the_rest_of_the_pass_and_their_steps_are_known():
    old, new = numbered(1, 60), numbered(61, 40)
    first, grown = (bw.Loader(bw.pad(store), 1, steps=250) for store in (old, bw.concat([old, new])))
    first.seek(20)
    with pytest.raises(bw.ArgumentError, match=r"the data has 40 new documents.*allow_changes=True"):
        grown.load_state_dict(saved(first))
    grown.load_state_dict(saved(first), allow_changes=True)
    documents = [grown[step]["input_ids"][0, 0] // 100 for step in range(250)]
    assert [number > 60 for number in documents[:100]] == [False] * 20 + [False, True] * 40
    assert [n for n in documents[:100] if n <= 60] == [first[step]["input_ids"][0, 0] // 100 for step in range(60)]
    for document in (0, 59, 60, 99):
        assert grown.steps_of(document) == [step for step, number in enumerate(documents) if number == document + 1]
    assert grown.report()[""]["passes"] == 2.5


def test_passes_from_before_a_growth_are_not_made_up():
    old = numbered(1, 5)
    first, grown = (bw.Loader(bw.pad(store), 1, steps=30) for store in (old, bw.concat([old, numbered(6, 2)])))
    first.seek(12)
    grown.load_state_dict(saved(first), allow_changes=True)
    assert rows([grown[10]]) == rows([first[10]])
    with pytest.raises(bw.ArgumentError, match="a pass before the source '' grew"):
        grown[9]


class Corpus:
    def __init__(self, folder):
        self.folder = folder
        (folder / "web").mkdir()

    def write(self, name, numbers):
        write_jsonl(self.folder / "web" / f"{name}.jsonl", [{"text": f"Text {n}"} for n in numbers])

    def loader(self, **options):
        store = bw.prepare(self.folder / "web", self.folder / "store", tokenizer="bytes", update=True, **options)
        train, _ = store.deduplicate().split(0.2)
        return bw.Loader(bw.mix({"web": bw.pack(train, 32)}, weights={"web": 1}), 1, steps=200, allow_changes=True)


def texts(batches):
    joined = (bytes(token if token < 256 else 10 for token in row) for row in rows(batches))
    return [text for row in joined for text in row.decode().splitlines()]


def test_files_may_be_added_wherever_they_sort_and_more_than_once_in_a_pass(tmp_path):
    corpus, state, seen = Corpus(tmp_path), None, []
    # The second file comes first and repeats some texts, whose new copies deduplicate then keeps.
    for name, numbers in (("m", range(40)), ("a", range(30, 70)), ("g", range(70, 90)), ("g", range(70, 99))):
        corpus.write(name, numbers)
        loader = corpus.loader()
        if state:
            loader.load_state_dict(state)
        seen += texts(islice(loader, 3))
        state = saved(loader)
    expected = texts(bw.Loader(loader.data.datasets["web"], 1))
    assert sorted((seen + texts(loader))[: len(expected)]) == sorted(expected)
    assert len(json.dumps(state)) < 1000


def test_a_grown_pass_needs_the_store_that_grew_and_a_file_of_duplicates_changes_nothing(tmp_path):
    corpus, state, seen = Corpus(tmp_path), None, []
    for name, numbers in (("m", range(40)), ("b", range(30, 40)), ("a", range(40, 70))):
        corpus.write(name, numbers)
        loader = corpus.loader()
        if state:
            loader.load_state_dict(state)
        seen += texts(islice(loader, 3))
        state = saved(loader)
    expected = texts(bw.Loader(loader.data.datasets["web"], 1))
    assert sorted((seen + texts(loader))[: len(expected)]) == sorted(expected)

    shutil.rmtree(tmp_path / "store")
    afresh = corpus.loader()
    with pytest.raises(bw.ArgumentError, match="Use the store that was updated"):
        afresh.load_state_dict(state)
        next(iter(afresh))


def test_a_run_goes_on_over_streamed_copies_of_a_view_that_grows(tmp_path):
    corpus, state, seen, url = Corpus(tmp_path), None, [], f"memory://{tmp_path.name}/train"
    for name, numbers in (("m", range(40)), ("a", range(40, 70)), ("g", range(70, 90))):
        corpus.write(name, numbers)
        train = corpus.loader().data.datasets["web"].store
        bw.copy(train, url, overwrite=True)
        data = bw.pack(bw.open(url, stream=True), 32, block_tokens=128)
        loader = bw.Loader(data, 1, steps=60, shuffle=bw.BlockShuffle(window_blocks=2), allow_changes=True)
        if state:
            loader.load_state_dict(state)
        seen += texts(islice(loader, 3))
        state = saved(loader)
    assert sorted((seen + texts(loader))[: len(train)]) == sorted(texts(bw.Loader(data, 1)))


@pytest.mark.parametrize("change", [range(30), [*range(30), *range(100, 110)]])
def test_a_source_that_lost_or_changed_documents_is_refused_with_their_number(change, tmp_path):
    corpus = Corpus(tmp_path)
    corpus.write("m", range(40))
    first = corpus.loader()
    first.seek(2)
    state, before = saved(first), set(texts(first))
    corpus.write("m", change)
    corpus.write("z", range(50, 90))
    changed = corpus.loader(overwrite=True)
    lost = len(before - {f"Text {n}" for n in change})
    with pytest.raises(bw.ArgumentError, match=f"'web' has lost or changed {lost} of its {len(before)} documents"):
        changed.load_state_dict(state)
