"""Several stores' documents, one store after another, and the checks that they can be used together."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from batchwright._engine.core.columns import LOSS_WEIGHTS, MARGIN, OFFSETS, WORD_STARTS, Column
from batchwright._engine.core.counters import SkippedRecord
from batchwright._engine.core.documents import Documents, Fetched, Origin, Pieces, RemoteStore, Selection, numbers_of
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import (
    IDS,
    LOSS_MASK,
    MEDIA_SPANS,
    TOKEN_TYPES,
    Features,
    Field,
    Track,
    encode_values,
)
from batchwright._engine.core.ragged import Array, Ragged, group_indices, offsets_of
from batchwright._engine.io.local import cache_folder
from batchwright._engine.store.manifest import PLANS

# Whether a store has these depends on its records, so one that lacks them can be joined all the same.
_FILLS = {LOSS_MASK: True, LOSS_WEIGHTS: 1, TOKEN_TYPES: 0, MARGIN: None}


class JoinedDocuments(Documents):
    """Only ever read through a view. `features` may hold columns and metadata that some of the parents lack."""

    def __init__(self, parents: Sequence[Documents], features: Features) -> None:
        self.parents, self.features = parents, features
        leading = next((parent for parent in parents if parent.tokenizer), parents[0])
        self.pad_id, self.tokenizer = leading.pad_id, leading.tokenizer
        self.first_documents = offsets_of([len(parent) for parent in parents])

    def __len__(self) -> int:
        return int(self.first_documents[-1])

    def lengths(self, documents: Selection, track: str) -> Array:
        lengths = np.empty(len(documents), np.int64)
        for parent, places, local in self._by_parent(documents):
            lengths[places] = parent.lengths(local, track)
        return lengths

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        buffers: dict[str, list[Array]] = {column: [] for column in columns}
        numbers, starts = np.empty(len(pieces), np.int64), np.empty(len(pieces), np.int64)
        for parent, places, local in self._by_parent(pieces.documents):
            part = Pieces(numbers_of(local), pieces.starts[places], pieces.lengths[places])
            if set(columns) - parent.features.track(track).columns.keys():
                fetched = _fetch_filled(parent, part, self.features.track(track), columns)
            else:
                fetched = parent.fetch(part, track, columns, scattered=scattered)
            numbers[places] = fetched.numbers + len(next(iter(buffers.values()), ()))
            starts[places] = fetched.starts
            for column in columns:
                buffers[column] += fetched.buffers[column]
        return Fetched(buffers, numbers, starts)

    def read_track(self, documents: Selection, track: str, columns: Collection[str]) -> dict[str, Ragged]:
        if list(columns) == [IDS] and len(parts := list(self._by_parent(documents))) == 1:
            [(parent, _, local)] = parts
            return parent.read_track(local, track, columns)
        return super().read_track(documents, track, columns)

    def values(self, documents: Selection, name: str) -> Ragged:
        parts = []
        for parent, places, local in self._by_parent(documents):
            if any(field.name == name for field in parent.features.values):
                parts.append((places, parent.values(local, name)))
            else:
                fill: object = [] if name in self.features.media_values else 1.0 if name == LOSS_WEIGHTS else None
                parts.append((places, encode_values([fill] * len(local))))
        return _in_order(parts)

    def metadata(self, documents: Selection, name: str) -> Ragged:
        parts = []
        for parent, places, local in self._by_parent(documents):
            has_field = any(field.name == name for field in parent.features.metadata)
            parts.append((places, parent.metadata(local, name) if has_field else encode_values([None] * len(local))))
        return _in_order(parts)

    def media(self, documents: Selection) -> list[list[bytes]]:
        found: dict[int, list[bytes]] = {}
        for parent, places, local in self._by_parent(documents):
            found.update(zip(places.tolist(), parent.media(local), strict=True))
        return [found[place] for place in range(len(documents))]

    def origins(self, documents: Selection) -> Iterator[Origin]:
        found: dict[int, Origin] = {}
        for parent, places, local in self._by_parent(documents):
            found.update(zip(places.tolist(), parent.origins(local), strict=True))
        return map(found.__getitem__, range(len(documents)))

    def skipped(self) -> Iterator[SkippedRecord]:
        for parent in self.parents:
            yield from parent.skipped()

    def plan_folders(self) -> Sequence[Path]:
        return [cache_folder() / PLANS] if any(parent.plan_folders() for parent in self.parents) else []

    def remote_stores(self) -> Sequence[RemoteStore]:
        return [store for parent in self.parents for store in parent.remote_stores()]

    def added_at(self, documents: Selection) -> Array:
        times = np.empty(len(documents), np.int64)
        for parent, places, local in self._by_parent(documents):
            times[places] = parent.added_at(local)
        return times

    @property
    def last_added(self) -> int:
        return max(parent.last_added for parent in self.parents)

    def hashes(self, documents: Selection) -> Array:
        hashes, numbers = np.empty((len(documents), 2), np.uint64), numbers_of(documents)
        for parent, places, local in self._by_parent(documents):
            hashes[places] = (
                self.compute_hashes(numbers[places]) if self.adds_columns_to(parent) else parent.hashes(local)
            )
        return hashes

    def adds_columns_to(self, parent: Documents) -> bool:
        """Its documents then have other hashes here."""
        ours, theirs = self.features, parent.features
        return ours.column_types.keys() != theirs.column_types.keys() or len(ours.values) != len(theirs.values)

    def verify(self) -> None:
        for parent in self.parents:
            parent.verify()

    def tokens_before(self, documents: Array, track: str) -> Array:
        before = np.empty(len(documents), np.int64)
        owners = self.first_documents[:-1].searchsorted(documents, side="right") - 1
        for number, places in group_indices(owners):
            local = self.parents[number].tokens_before(documents[places] - self.first_documents[number], track)
            before[places] = self._first_tokens[track][number] + local
        return before

    def documents_at(self, tokens: Array, track: str) -> Array:
        documents, first_tokens = np.empty(len(tokens), np.int64), self._first_tokens[track]
        for number, places in group_indices(first_tokens.searchsorted(tokens, side="right") - 1):
            local = self.parents[number].documents_at(tokens[places] - first_tokens[number], track)
            documents[places] = self.first_documents[number] + local
        return documents

    @cached_property
    def _first_tokens(self) -> dict[str, Array]:
        return {
            track.name: offsets_of(
                [parent.tokens_before(np.array([len(parent)]), track.name)[0] for parent in self.parents]
            )
            for track in self.features.tracks
        }

    def _by_parent(self, documents: Selection) -> Iterator[tuple[Documents, Array, Selection]]:
        """Each parent that holds some of `documents`, their places among those, and their numbers within it."""
        numbers = numbers_of(documents)
        for number, places in group_indices(self.first_documents.searchsorted(numbers, side="right") - 1):
            local = numbers[places] - self.first_documents[number]
            is_run = isinstance(documents, range)
            yield self.parents[number], places, range(int(local[0]), int(local[-1]) + 1) if is_run else local


def _fetch_filled(parent: Documents, pieces: Pieces, track: Track, columns: Collection[str]) -> Fetched:
    """With the columns that the parent lacks. All columns share their starts, so its others are copied to lie alike."""
    stored = parent.features.track(track.name).columns.keys() & columns
    buffers = {column: [read.values] for column, read in parent.read_pieces(pieces, track.name, stored).items()}
    offsets = offsets_of(pieces.lengths)
    for name in set(columns) - stored:
        buffers[name] = [np.full(offsets[-1], _FILLS[name], track.columns[name])]
    return Fetched(buffers, np.zeros(len(pieces), np.int64), offsets[:-1])


def _in_order(parts: Sequence[tuple[Array, Ragged]]) -> Ragged:
    """Each part is some of a field's lines, and the places where they belong."""
    if len(parts) < 2:
        return parts[0][1] if parts else encode_values([])
    joined = Ragged.joined([lines for _, lines in parts])
    return joined.take(np.concatenate([places for places, _ in parts]).argsort())


def check_same_tokenizer(stores: Mapping[str, Documents]) -> None:
    """`stores` are by their names in messages. One without a tokenizer, such as a Megatron pair, agrees with any."""
    known = [(name, documents.tokenizer) for name, documents in stores.items() if documents.tokenizer]
    for name, tokenizer in known:
        if tokenizer.vocabulary_hash != known[0][1].vocabulary_hash:
            shown = [
                f"{owner} has {entry.name} (vocabulary {entry.vocabulary_hash[:8]})"
                for owner, entry in (known[0], (name, tokenizer))
            ]
            raise ArgumentError(
                f"The stores differ in their tokenizer: {', and '.join(shown)}. Prepare them with the same tokenizer."
            )


def check_same_columns(stores: Mapping[str, Documents], *, by_name: bool = False) -> None:
    """With `by_name`, classes that have names need not have the same numbers."""
    (first_name, first), *others = ((name, documents.features) for name, documents in stores.items())
    processors = {documents.features.processor: name for name, documents in stores.items()}
    if len(differing := [name for processor, name in processors.items() if processor]) > 1:
        raise ArgumentError(
            f"{differing[0]} and {differing[1]} differ in their processor or its settings. Prepare them with the same."
        )
    for name, features in others:
        fields = {field.name: field for field in first.values}
        for field in features.values:
            other = fields.get(field.name, field)
            if field.names != other.names and not (by_name and has_named_classes(field) and has_named_classes(other)):
                raise ArgumentError(
                    f"The stores number the classes of {field.name!r} differently: {first_name} has the names "
                    f"{brief(other.names, 200)}, and {name} has {brief(field.names, 200)}. Prepare them with the same "
                    "label_names."
                )
        ours, theirs = (_columns(side, extras=by_name) for side in (first, features))
        if ours != theirs:
            raise ArgumentError(
                f"The stores differ in their columns: {first_name} has {ours}, and {name} has "
                f"{theirs}. Prepare them with the same schema and columns."
            )


def has_named_classes(field: Field) -> bool:
    """Whether documents hold the names or the numbers makes no difference to a model."""
    return field.names is not None and field.kind in ("text", "int")


def _columns(features: Features, *, extras: bool) -> str:
    """Ids may differ in width, and some columns may be lacking. A mixture's `extras` may differ, but not its masks."""
    keys = [track.key(IDS) for track in features.tracks]
    for track in features.tracks:
        names = track.columns.keys() - {IDS, *_FILLS}
        if not extras:  # Filling a mask with false would say that nothing is private.
            names = {name for name in names if name in (WORD_STARTS, OFFSETS) or track.columns[name] == "bool"}
        keys += [f"{track.key(name)} ({track.columns[name]}{_details(track.column(name))})" for name in names]
    # Chats with pictures go with text.
    pictures = features.media_values if any(name.endswith(MEDIA_SPANS) for name in features.media_values) else ()
    for field in (field for field in features.values if field.name not in pictures):
        kind: str = "classes" if has_named_classes(field) else field.kind
        if not field.column:
            keys.append(f"{field.name} ({'list of ' * field.is_list}{kind})")
        elif extras and field.name not in _FILLS:
            kind = "text" if kind == "text" else field.column.numpy_type if field.column.dtype else "number"
            keys.append(f"{field.name} ({'list of ' * field.is_list}{kind}{_details(field.column)})")
    return ", ".join(sorted(keys))


def _details(column: Column) -> str:
    return ", of targets" * (column.aligns_with == "target") + f", padded with {column.pad_value}" * bool(
        column.pad_value
    )
