"""`mix`: several datasets in exact shares."""

import math
import numbers
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from batchwright._engine.core.contents import IDS, LOSS_MASK
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.rows import Rows
from batchwright._engine.order.schedule import quotas_of
from batchwright._engine.rows.dataset import Dataset, rows_of


def mix(datasets: Mapping[str, Dataset], *, weights: Mapping[str, float]) -> "Mixture":
    """Interleave packed or padded datasets. Each is shuffled on its own and repeats when it runs out.

    Weights are shares of rows: after `pack`, of tokens; after `pad`, of documents. They need not add up to 1.
    """
    if not isinstance(datasets, Mapping) or not datasets or not all(isinstance(name, str) for name in datasets):
        raise ArgumentError(f"datasets is {brief(datasets)}; give a dict from names to packed or padded datasets.")
    if not isinstance(weights, Mapping) or weights.keys() != datasets.keys():
        raise ArgumentError(f"weights is {brief(weights)}; give a dict with exactly the keys {sorted(datasets)}.")
    # Sorted, so that the order in which a dict was written decides nothing.
    named = {name: datasets[name] for name in sorted(datasets)}
    for name, dataset in named.items():
        _check_source(name, dataset, weights[name])
    check_sources_agree({name: rows_of(dataset) for name, dataset in named.items()})
    return Mixture(named, dict(zip(named, quotas_of([float(weights[name]) for name in named]), strict=True)))


class Mixture:
    """An endless stream of rows from several datasets. A `Loader` over it needs `steps`.

    `datasets` and their whole-number shares, `quotas`, are sorted by name.
    """

    def __init__(self, datasets: dict[str, Dataset], quotas: dict[str, int]) -> None:
        self.datasets, self.quotas = datasets, quotas

    def __repr__(self) -> str:
        return f"<mixture with quotas {self.quotas}>"

    def describe(self) -> dict[str, Any]:
        children = [dataset.describe() for dataset in self.datasets.values()]
        return {"kind": "mixture", "version": 1, "settings": {"quotas": self.quotas}, "children": children}

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(self.describe())

    @property
    def stats(self) -> dict[str, dict[str, Any]]:
        """Each source's share of rows, with its own stats. `Loader.report` says what a run takes from it."""
        total = sum(self.quotas.values())
        return {name: {"share": self.quotas[name] / total, **data.stats} for name, data in self.datasets.items()}


def _check_source(name: str, dataset: object, weight: object) -> None:
    if not isinstance(dataset, Dataset):
        raise ArgumentError(f"Source {name!r} is {brief(dataset)}; give what pack or pad returned.")
    if len(dataset) == 0:
        raise ArgumentError(f"Source {name!r} has no rows; leave it out, or raise its row length.")
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
        raise ArgumentError(
            f"The weight of {name!r} is {brief(weight)}; use a number above 0, or leave the source out."
        )


def check_sources_agree(sources: Mapping[str, Rows]) -> None:
    """Their rows must fit into one batch, and their ids mean the same."""
    for what, describe in _MUST_AGREE.items():
        values = {name: value for name, rows in sources.items() if (value := describe(rows)) is not None}
        first = next(iter(values), "")
        for name, value in values.items():
            if value != values[first]:
                raise ArgumentError(
                    f"The sources differ in their {what}: {first!r} has {_shown(sources[first], what)}, "
                    f"and {name!r} has {_shown(sources[name], what)}. Make all sources with the same {what}."
                )


def _columns(rows: Rows) -> list[str]:
    # Ids may differ in width, and a source without a loss mask is all targets.
    contents = rows.documents.contents
    columns = [(track, column, kind) for track in contents.tracks for column, kind in track.columns.items()]
    keys = [
        track.key(name) + ("" if name == IDS else f" ({kind})") for track, name, kind in columns if name != LOSS_MASK
    ]
    return sorted([*keys, *map(str, contents.values)])


_MUST_AGREE: dict[str, Callable[[Rows], object]] = {
    "method": lambda rows: "pack" if rows.shape.packed else "pad",
    "row length": lambda rows: rows.shape.length or "no limit",
    "padding": lambda rows: rows.shape,
    "tokenizer": lambda rows: rows.documents.tokenizer and rows.documents.tokenizer.vocabulary_hash,
    "columns": _columns,
}


def _shown(rows: Rows, what: str) -> object:
    tokenizer = rows.documents.tokenizer
    if what == "tokenizer" and tokenizer:
        return f"{tokenizer.name} (vocabulary {tokenizer.vocabulary_hash[:8]})"
    return _MUST_AGREE[what](rows)
