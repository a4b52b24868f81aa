"""Hypothesis strategies that damage a JSON tree in one place."""

import copy

from hypothesis import strategies as st

_EDGES = [-1, 0, 1, 2**31, 2**62, 2**63, 2**64, 0.5, "", "../x", "int32", "bool", "float32"]
_LEAVES = st.sampled_from(_EDGES) | st.none() | st.booleans() | st.integers(-9, 999) | st.text(max_size=5)
VALUES = _LEAVES | st.lists(_LEAVES, max_size=2) | st.dictionaries(st.text(max_size=3), _LEAVES, max_size=2)


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


@st.composite
def mutated(draw, tree):
    tree = copy.deepcopy(tree)
    places = list(_places(tree))
    parent, key = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.integers(0, 3)) == 3:
        del parent[key]
    else:
        parent[key] = draw(VALUES)
    return tree
