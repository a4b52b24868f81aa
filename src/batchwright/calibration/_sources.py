"""Sharing a set's rows among several stores, and making one store of what each gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.contents import ANSWERS, MAIN, Chunk, Contents, Track
from batchwright._engine.core.documents import Origin
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.permutation import make_key, permute
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.order.quotas import check_weights
from batchwright._engine.order.stages import Stage, schedule_of
from batchwright._engine.store.agreement import check_same_tokenizer
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.concatenating import concat
from batchwright._engine.store.memory import MemoryDocuments
from batchwright._engine.store.store import Store, documents_of
from batchwright.calibration._sets import CalibrationSet

Stores = Store | Mapping[str, Store]


@dataclass(frozen=True)
class Source:
    """One track of a store. A single store has an empty name."""

    name: str
    store: Store
    track: Track

    def lengths(self) -> Array:
        return self.store.lengths(prefix=self.track.key(""))

    def asked_for(self, share: int, count: int) -> str:
        """How a complaint of too little data begins."""
        return f"count is {count:,}" + (f", of which {self.name!r} must give {share:,}" if self.name else "")

    def choose(self, kind: str, count: int, available: int, seed: int) -> Array:
        names = [self.name] if self.name else []
        key = make_key("calibration", kind, check_integer("seed", seed, None), *names)
        return permute(np.arange(count), available, key)


@dataclass(frozen=True)
class Part:
    """The `rows` that one source gives. Row `i` starts at token `starts[i]` of its document `documents[i]`."""

    name: str
    rows: Store
    documents: Array
    starts: Array


def sources_of(stores: Stores, answer: str) -> list[Source]:
    """Sorted by name, so that the order in which a dict was written decides nothing."""
    check_choice("answer", answer, ANSWERS)
    named = stores if isinstance(stores, Mapping) else {"": stores}
    if not named or not all(isinstance(name, str) and isinstance(store, Store) for name, store in named.items()):
        raise ArgumentError(
            f"store is {brief(stores)}; give what prepare, open, from_tokens or load_glue_store returns, "
            "or a dict of them by name."
        )
    documents = {name: documents_of(named[name], f"store[{name!r}]" if name else "store") for name in sorted(named)}
    check_same_tokenizer({repr(name): own for name, own in documents.items()})
    return [Source(name, named[name], _track(own.contents, answer)) for name, own in documents.items()]


def _track(contents: Contents, answer: str) -> Track:
    names = [track.name for track in contents.tracks]
    if len(names) > 1 and answer not in names:
        raise ArgumentError(f"The documents have the texts {names}; give a store of single texts or preference pairs.")
    return contents.tracks[0] if len(names) == 1 else contents.track(answer)


def share_out(sources: Sequence[Source], weights: Mapping[str, float] | None, count: int) -> Array:
    """The source of each row, as `mix` interleaves them. So every beginning of the set has the right shares too."""
    names = [source.name for source in sources]
    if weights is None:
        weights = dict.fromkeys(names, 1)
    elif names == [""]:
        raise ArgumentError("weights are for several stores; give a dict of stores by name, or leave weights out.")
    elif not isinstance(weights, Mapping) or set(weights) != set(names):
        raise ArgumentError(f"weights is {brief(weights)}; give a dict with exactly the keys {names}.")
    return schedule_of([Stage(check_weights(weights, allow_zero=False))], names).locate(np.arange(count))[0]


def joined(parts: Sequence[Part], owners: Array, stats: dict[str, int]) -> CalibrationSet:
    """Row `i` is the next one of source `owners[i]`. `parts` lacks the sources that give none."""
    order = np.argsort(np.argsort(owners, kind="stable"))
    rows = parts[0].rows if len(parts) == 1 else concat([part.rows for part in parts]).select(order)
    sources = np.repeat([part.name for part in parts], [len(part.rows) for part in parts])
    documents = np.concatenate([part.documents for part in parts])
    starts = np.concatenate([part.starts for part in parts])
    stats = {"rows": len(rows), "tokens": int(rows.lengths().sum())} | stats
    return CalibrationSet(rows, sources[order], documents[order], starts[order], stats)


class Excerpts(MemoryDocuments):
    """Parts of documents, copied, since a view holds only whole ones.

    Excerpt `i` has the origin and the `fields` of `parent`'s document `documents[i]`.
    """

    def __init__(
        self, parent: StoredDocuments, documents: Array, columns: Mapping[str, Ragged], fields: Contents
    ) -> None:
        track = Track(MAIN, {name: column.values.dtype.name for name, column in columns.items()})
        values = {field.name: parent.values(documents, field.name) for field in fields.values}
        metadata = {field.name: parent.metadata(documents, field.name) for field in fields.metadata}
        super().__init__(Chunk({MAIN: columns}, values, metadata), replace(fields, tracks=(track,)), parent.pad_id)
        self.tokenizer, self.tokenizer_file = parent.tokenizer, parent.tokenizer_file
        self._origins = list(parent.origins(documents))

    def origin(self, document: int) -> Origin:
        return self._origins[document]
