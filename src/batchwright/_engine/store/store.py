"""`Store`: tokenised documents with random access."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from batchwright._engine.core.dataset import Extents, Origin
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, counted
from batchwright._engine.core.hashing import DocumentsDigest
from batchwright._engine.core.ragged import Array, Ragged, group_indices, offsets_of
from batchwright._engine.store.manifest import TokenizerEntry, damaged, prefix_of, prefixes_of
from batchwright._engine.store.shards import Shard, SkippedRecord

_CHUNK_TOKENS = 1 << 22
_CHUNK_DOCUMENTS = 1 << 16


class Store:
    """Tokenised documents. Get one from `prepare`, `open` or `from_tokens`.

    `store[i]` is a dict of arrays: `input_ids`, and every other token-aligned column. `docs/reference.md` lists
    the public members; the others serve the engine.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        dtypes: Mapping[str, np.dtype[Any]],
        *,
        pad_id: int,
        stats: dict[str, Any],
        tokenizer: TokenizerEntry | None = None,
        path: Path | None = None,
    ) -> None:
        self.dtypes = dict(dtypes)
        self.prefixes = prefixes_of(self.dtypes)
        self.pad_id = pad_id
        self.stats = stats
        self.tokenizer = tokenizer
        self.path = path
        self._shards = list(shards)
        self._first_documents = offsets_of([len(shard) for shard in shards])

    def __len__(self) -> int:
        return int(self._first_documents[-1])

    def __getitem__(self, index: SupportsIndex) -> dict[str, Array]:
        shard, local = self._find(index)
        document = {}
        for column in self.dtypes:
            start, stop = shard.offsets(prefix_of(column, self.prefixes))[local : local + 2]
            values = shard.values(column)
            if not 0 <= start <= stop <= len(values):
                raise damaged(self.path, f"the offsets of document {index} lie outside its shard")
            document[column] = self._as_given(values[start:stop])
        return document

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        # Grain checks a checkpoint against its source's repr, so this names the content and no path.
        return f"<Store of {counted(len(self), 'document')}, fingerprint {self.fingerprint[:16]}>"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents alone, however they are sharded and wherever they came from."""
        return self._hash_documents()

    @property
    def vocabulary_hash(self) -> str | None:
        return self.tokenizer.vocabulary_hash if self.tokenizer else None

    @property
    def has_loss_mask(self) -> bool:
        return f"{self.prefixes[0]}loss_mask" in self.dtypes

    @property
    def tokenizer_file(self) -> Path | None:
        """The `tokenizer.json` that was saved with the documents, if any."""
        return None

    @property
    def plans_folder(self) -> Path | None:
        """Where packing plans may be saved beside the documents."""
        return None

    def origin(self, index: int) -> Origin:
        """The file and record that document `index` came from."""
        shard, local = self._find(index)
        return shard.origin(local)

    def skipped(self) -> Iterator[SkippedRecord]:
        """Every record that `on_error="skip"` left out, with file, line and reason."""
        for shard in self._shards:
            yield from shard.skipped()

    def lengths(self, start: int = 0, stop: int | None = None, prefix: str | None = None) -> Array:
        """Token counts of a range of documents. `prefix` picks one side of preference data; else the longer."""
        if prefix is None:
            sides = [self.lengths(start, stop, side) for side in self.prefixes]
            return sides[0] if len(sides) == 1 else np.maximum(*sides)
        stop = len(self) if stop is None else min(stop, len(self))
        lengths = np.empty(max(stop - start, 0), np.int64)
        firsts: list[int] = self._first_documents.tolist()
        for number in range(bisect_right(firsts, start) - 1, len(self._shards)):
            first = firsts[number]
            low, high = max(start, first), min(stop, firsts[number + 1])
            if first >= stop:
                break
            offsets = self._shards[number].offsets(prefix)[low - first : high - first + 1]
            if (offsets[1:] < offsets[:-1]).any():
                raise damaged(self.path, "its offsets do not ascend")
            np.subtract(offsets[1:], offsets[:-1], out=lengths[low - start : high - start])
        return lengths

    def chunks(self) -> Iterator[dict[str, Ragged]]:
        """All documents in order, a few million tokens at a time, as columns of values and offsets."""
        for shard in self._shards:
            start, leading = 0, shard.offsets(self.prefixes[0])
            while start < len(shard):
                by_tokens = int(np.searchsorted(leading, int(leading[start]) + _CHUNK_TOKENS))
                stop = max(start + 1, min(by_tokens, start + _CHUNK_DOCUMENTS, len(shard)))
                chunk = {}
                for column in self.dtypes:
                    offsets = shard.offsets(prefix_of(column, self.prefixes))[start : stop + 1]
                    values = shard.values(column)
                    if offsets[0] < 0 or offsets[-1] > len(values) or (offsets[1:] < offsets[:-1]).any():
                        raise damaged(self.path, "its offsets do not ascend")
                    chunk[column] = Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0])
                yield chunk
                start = stop

    def verify(self) -> None:
        """Read everything, and raise unless it is what was written."""
        if self.fingerprint != self._hash_documents():
            raise damaged(self.path, "its documents do not match its fingerprint")

    def extents(self, documents: Array, prefix: str = "") -> Extents:
        """Where whole documents lie."""
        shards = np.searchsorted(self._first_documents, documents, side="right") - 1
        local = documents - self._first_documents[shards]
        starts, stops = np.empty_like(local), np.empty_like(local)
        for number, indices in group_indices(shards):
            offsets, here = self._shards[number].offsets(prefix), local[indices]
            starts[indices], stops[indices] = offsets[here], offsets[here + 1]
        return Extents(shards, starts, stops - starts)

    @cached_property
    def first_tokens(self) -> Array:
        """How many tokens lie before each shard, then the total."""
        return offsets_of([int(shard.offsets("")[-1]) for shard in self._shards])

    def documents_at(self, positions: Array) -> Array:
        """The document that holds each token, for tokens counted through the whole store."""
        shards = np.searchsorted(self.first_tokens, positions, side="right") - 1
        local = positions - self.first_tokens[shards]
        for number, indices in group_indices(shards):
            local[indices] = np.searchsorted(self._shards[number].offsets(""), local[indices], side="right") - 1
        documents: Array = local + self._first_documents[shards]
        return documents

    def view(self, column: str, shard: int) -> memoryview:
        """All of one shard's values. Slicing a memoryview is several times cheaper than slicing an array."""
        values: Any = self._shards[shard].values(column)
        view: memoryview = values.view(np.uint8).data.cast(values.dtype.char)
        return view

    def _as_given(self, values: Array) -> Array:
        """A copy. Ids come as int32, because torch has few operations for uint16."""
        return values.astype(np.int32 if values.dtype.kind in "iu" else values.dtype)

    def _hash_documents(self) -> str:
        return sum(map(DocumentsDigest.of, self.chunks()), DocumentsDigest()).fingerprint(self.dtypes)

    def _find(self, index: SupportsIndex) -> tuple[Shard, int]:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise BatchIndexError(f"There is no document {number}: the store has {len(self):,}, numbered from 0.")
        number %= len(self)
        shard = int(self._first_documents.searchsorted(number, side="right")) - 1
        return self._shards[shard], number - int(self._first_documents[shard])


def check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise ArgumentError(f"store is {brief(store)}; give what prepare, open or from_tokens returned.")
