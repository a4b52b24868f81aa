"""Conditions on metadata with missing values, and what `select` makes of them."""

import itertools
import warnings

import numpy as np
import pytest
from store.stores import origins, with_fields

import batchwright as bw

PAIRS = list(itertools.product([1, 0, None], repeat=2))
STORE = with_fields([[n] for n in range(9)], a=[a for a, _ in PAIRS], b=[b for _, b in PAIRS], word=list("abcdefghi"))


def chosen(condition):
    with warnings.catch_warnings(action="error"):
        return [PAIRS[origin.record - 1] for origin in origins(STORE.select(condition))]


def test_a_missing_value_matters_only_where_the_rest_does_not_decide():
    a, b = STORE.metadata("a") == 1, STORE.metadata("b") > 0
    either = [pair for pair in PAIRS if 1 in pair]
    assert chosen(a | b) == chosen(np.logical_or(b, a)) == chosen(a.filled(False) | b) == either
    assert chosen(~(a & b)) == [pair for pair in PAIRS if 0 in pair]
    assert chosen(~(a | b)) == [(0, 0)] and chosen(a & b) == [(1, 1)]
    keep = np.ones(len(STORE), bool)
    keep &= STORE.metadata("a") < 1
    assert chosen(keep) == [pair for pair in PAIRS if pair[0] == 0]
    a |= b
    assert chosen(a) == either


def test_a_condition_that_numpy_has_masked_is_refused():
    a, b = STORE.metadata("a") == 1, STORE.metadata("b") == 1
    with pytest.raises(bw.ArgumentError, match=r"masked for 5 documents.*\.filled\(False\)"):
        STORE.select(np.ma.logical_or(a, b))
    assert len(STORE.select(np.ma.logical_or(a.filled(False), b.filled(False)))) == 5


def test_zeros_and_ones_are_not_taken_for_indices():
    flags = [0, 1, 1] * 3
    with pytest.raises(bw.ArgumentError, match=r"a 0 or 1 for each of the 9 documents.*== 1"):
        STORE.select(flags)
    assert len(STORE.select(np.asarray(flags) == 1)) == 6
    assert len(STORE.select([1, 0, 1])) == 3 and len(STORE[:2].select([1, 0])) == 2


def test_texts_are_not_compared_with_a_number():
    with pytest.raises(bw.ArgumentError, match=r"holds texts, such as \['a', 'b', 'c'\].*number 2020"):
        STORE.select(STORE.metadata("word") == 2020)
    assert len(STORE.select(STORE.metadata("word") == "b")) == 1


def test_numbers_are_not_compared_with_a_text():
    store = with_fields([[1], [2], [3]], [0, 1, 1], ("no", "yes"))
    with pytest.raises(bw.ArgumentError, match=r"such as \[0, 1, 1\].*text 'yes'.*label_names\.index"):
        store.select(store.metadata("label") == "yes")
    assert len(store.select(store.metadata("label") == store.label_names.index("yes"))) == 2


def test_a_large_whole_number_beside_fractions_is_not_rounded():
    values = [9007199254740993, 1.5, None]
    assert with_fields([[1]] * 3, size=values).metadata("size").tolist() == values
    assert with_fields([[1]] * 2, size=[1e300, 1.5]).metadata("size").dtype == np.float64
