import warnings

import pytest
from support import documents

import batchwright as bw

from .stores import origins, with_fields

LISTS = [[n % 50, n // 50, 7] for n in range(4000)]
STORE = bw.from_tokens(LISTS)


def test_a_share_is_decided_for_each_document_alone():
    with warnings.catch_warnings(action="error"):
        train, held = map(documents, STORE.split(0.1, seed=3))
    assert 340 < len(held) < 460
    is_held = set(map(tuple, held)).__contains__
    assert (train, held) == tuple([ids for ids in LISTS if is_held(tuple(ids)) == side] for side in (False, True))
    grown = bw.from_tokens([[70_000], *LISTS[::-1], *LISTS[:500]])
    expected = held[::-1] + [ids for ids in LISTS[:500] if is_held(tuple(ids))]
    assert [ids for ids in documents(grown.split(0.1, seed=3)[1]) if ids != [70_000]] == expected
    assert 15 < sum(is_held(tuple(ids)) for ids in documents(STORE.split(0.1, seed=4)[1])) < 70


def test_a_split_never_changes():
    grouped = with_fields(LISTS[:40], site=[f"site {n // 2}" for n in range(40)])
    assert [origin.record for origin in origins(STORE.split(4)[1])] == [1964, 2399, 3444, 3777]
    assert [origin.record for origin in origins(grouped.split(0.2, seed=1, by="site")[1])] == [3, 4, 17, 18, 21, 22]


def test_a_count_is_exact_unless_equal_documents_straddle_it():
    for count in (1, 17, 3999):
        train, held = STORE.split(count)
        assert (len(held), len(train), train.stats["other_side_documents"]) == (count, 4000 - count, count)
    doubled = bw.from_tokens(LISTS[:10] * 2)
    assert [len(doubled.split(count)[1]) for count in (1, 2, 3, 19)] == [2, 2, 4, 18]


def test_equal_values_stay_together_and_missing_ones_go_by_content():
    sites = [None if n % 4 == 0 else n % 101 for n in range(4000)]
    train, held = with_fields(LISTS, site=sites).split(0.3, by="site")
    train_sites, held_sites = (set(side.metadata("site").compressed()) for side in (train, held))
    assert not train_sites & held_sites
    assert 15 < len(held_sites) < 45
    assert documents(held.select(held.metadata("site").mask)) == documents(STORE[::4].split(0.3)[1])
    as_floats = with_fields(LISTS, site=[site and float(site) for site in sites])
    assert as_floats.split(0.3, by="site")[1].fingerprint == held.fingerprint


def test_splitting_a_side_again_with_its_seed_is_noticed():
    train, _ = STORE.split(0.1)
    with pytest.raises(bw.BatchwrightError, match=r"none of the [\d,]+ documents held out.*earlier split with seed=0"):
        train.split(0.1)
    with pytest.warns(bw.BatchwrightWarning, match=r"holds out 1\d.\d% of the documents, not 20.0%.*another seed"):
        train.split(0.2)
    assert 300 < len(train.split(0.1, seed=1)[1]) < 420


@pytest.mark.parametrize(
    ("store", "arguments", "message"),
    [
        *((STORE, {"held_out": bad}, "would leave a side empty") for bad in (0, 0.0, 1.0, -1, 4000, float("nan"))),
        *((STORE, {"held_out": bad}, "give a share such as 0.01") for bad in (True, "10%", None)),
        (STORE, {"held_out": 0.1, "seed": 0.5}, "seed is 0.5"),
        (STORE[:5], {"held_out": 1e-6}, "none of the 5 documents held out. Give another share or seed, or a count"),
        (STORE[:5], {"held_out": 0.999999}, "none of the 5 documents for training"),
        (STORE[:1], {"held_out": 0.5}, "has 1 document, so a side"),
        (STORE.select([0] * 99), {"held_out": 0.5}, "All of them are equal"),
        (with_fields(LISTS[:3], lang=["en"] * 3), {"held_out": 1, "by": "lang"}, "the same 'lang'"),
    ],
)
def test_a_split_that_cannot_work_says_why(store, arguments, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        store.split(**arguments)


def test_documents_that_gained_a_mask_are_split_with_a_warning():
    plain, masked = bw.from_tokens([[n] for n in range(50)]), bw.from_tokens([[1, 2]], loss_masks=[[0, 1]])
    with pytest.warns(bw.BatchwrightWarning, match="split each store first"):
        bw.concat([plain, masked]).split(0.5)
