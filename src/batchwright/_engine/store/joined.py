"""Several stores' documents, one store after another, and the checks that they can be used together."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from batchwright._engine.core.columns import LOSS_WEIGHTS, MARGIN, OFFSETS, WORD_STARTS, Column
from batchwright._engine.core.counters import SkippedRecord
from batchwright._engine.core.documents import Documents, Fetched, Origin, Pieces, RemoteStore, Selection, numbers_of
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import (
    IDS,
    LABEL,
    LOSS_MASK,
    MEDIA_SPANS,
    TOKEN_TYPES,
    Features,
    Field,
    Track,
    decode_values,
    encode_values,
    spelled_out,
    widened,
)
from batchwright._engine.core.ragged import Array, Ragged, group_indices, offsets_of
from batchwright._engine.io.cache import cache_folder
from batchwright._engine.store.manifest import PLANS

# Whether a store has these depends on its records, so one that lacks them can be joined all the same.
_FILLS = {LOSS_MASK: True, LOSS_WEIGHTS: 1, TOKEN_TYPES: 0, MARGIN: None}


class JoinedDocuments(Documents):
    """The source of a view that `concat` made. It fills in the columns and fields that some `parents` lack."""

    def __init__(self, parents: Sequence[Documents], features: Features) -> None:
        self.parents, self.features = parents, features
        leading = next((parent for parent in parents if parent.tokenizer), parents[0])
        self.pad_id, self.tokenizer = leading.pad_id, leading.tokenizer
        self._first_documents = offsets_of([len(parent) for parent in parents])

    def __len__(self) -> int:
        return int(self._first_documents[-1])

    def lengths(self, documents: Selection, track: str) -> Array:
        return self._collect(documents, lambda parent, numbers: parent.lengths(numbers, track))

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        buffers: dict[str, list[Array]] = {column: [] for column in columns}
        numbers, starts = np.empty(len(pieces), np.int64), np.empty(len(pieces), np.int64)
        types = self.features.track(track).columns
        for parent, places, local in self._by_parent(pieces.documents):
            part = Pieces(numbers_of(local), pieces.starts[places], pieces.lengths[places])
            stored = parent.features.track(track).columns
            if all(column == IDS or stored.get(column) == types[column] for column in columns):
                fetched = parent.fetch(part, track, columns, scattered=scattered)
            else:
                fetched = _fetch_converted(parent, part, self.features.track(track), columns)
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
        def read(parent: Documents, numbers: Selection) -> Ragged:
            field = _named(parent.features.values, name)
            if field is None:
                fill: object = 1.0 if name == LOSS_WEIGHTS else None
                return encode_values([[] if name in self.features.media_values else fill] * len(numbers))
            if name == LABEL and field.kind != _label_kind(self.features):
                # The parent holds the numbers of its classes, and the join their names.
                return encode_values(spelled_out(field, decode_values(parent.values(numbers, name))))
            return parent.values(numbers, name)

        return self._collect_lines(documents, read)

    def metadata(self, documents: Selection, name: str) -> Ragged:
        def read(parent: Documents, numbers: Selection) -> Ragged:
            has_field = _named(parent.features.metadata, name)
            return parent.metadata(numbers, name) if has_field else encode_values([None] * len(numbers))

        return self._collect_lines(documents, read)

    def media(self, documents: Selection) -> list[list[bytes]]:
        return list(self._collect(documents, lambda parent, at: np.fromiter(parent.media(at), object), object))

    def origins(self, documents: Selection) -> Iterator[Origin]:
        return iter(self._collect(documents, lambda parent, at: np.fromiter(parent.origins(at), object), object))

    def skipped(self) -> Iterator[SkippedRecord]:
        return (record for parent in self.parents for record in parent.skipped())

    def plan_folders(self) -> Sequence[Path]:
        return [cache_folder() / PLANS] if any(parent.plan_folders() for parent in self.parents) else []

    def remote_stores(self) -> Sequence[RemoteStore]:
        return [store for parent in self.parents for store in parent.remote_stores()]

    def added_at(self, documents: Selection) -> Array:
        return self._collect(documents, lambda parent, numbers: parent.added_at(numbers))

    @property
    def last_added(self) -> int:
        return max(parent.last_added for parent in self.parents)

    def hashes(self, documents: Selection) -> Array:
        hashes, numbers = np.empty((len(documents), 2), np.uint64), numbers_of(documents)
        for parent, places, local in self._by_parent(documents):
            is_unchanged = _hashed_form(parent.features) == _hashed_form(self.features)
            hashes[places] = parent.hashes(local) if is_unchanged else self.compute_hashes(numbers[places])
        return hashes

    def verify(self) -> None:
        for parent in self.parents:
            parent.verify()

    def tokens_before(self, documents: Array, track: str) -> Array:
        before = np.empty(len(documents), np.int64)
        owners = self._first_documents[:-1].searchsorted(documents, side="right") - 1
        for number, places in group_indices(owners):
            local = self.parents[number].tokens_before(documents[places] - self._first_documents[number], track)
            before[places] = self._first_tokens[track][number] + local
        return before

    def documents_at(self, tokens: Array, track: str) -> Array:
        documents, first_tokens = np.empty(len(tokens), np.int64), self._first_tokens[track]
        for number, places in group_indices(first_tokens.searchsorted(tokens, side="right") - 1):
            local = self.parents[number].documents_at(tokens[places] - first_tokens[number], track)
            documents[places] = self._first_documents[number] + local
        return documents

    @cached_property
    def _first_tokens(self) -> dict[str, Array]:
        """For each track, the token at which each parent begins."""
        return {
            name: offsets_of([parent.tokens_before(np.array([len(parent)]), name)[0] for parent in self.parents])
            for name in (track.name for track in self.features.tracks)
        }

    def _by_parent(self, documents: Selection) -> Iterator[tuple[Documents, Array, Selection]]:
        """Each parent that holds some of `documents`, their places among those, and their numbers within it."""
        numbers = numbers_of(documents)
        for number, places in group_indices(self._first_documents.searchsorted(numbers, side="right") - 1):
            local = numbers[places] - self._first_documents[number]
            is_run = isinstance(documents, range)
            yield self.parents[number], places, range(int(local[0]), int(local[-1]) + 1) if is_run else local

    def _collect(
        self, documents: Selection, read: Callable[[Documents, Selection], Array], kind: DTypeLike = np.int64
    ) -> Array:
        """Read an item for each document from its parent."""
        items = np.empty(len(documents), kind)
        for parent, places, local in self._by_parent(documents):
            items[places] = read(parent, local)
        return items

    def _collect_lines(self, documents: Selection, read: Callable[[Documents, Selection], Ragged]) -> Ragged:
        """Read a field's line for each document from its parent."""
        parts = list(self._by_parent(documents))
        lines = Ragged.joined([read(parent, local) for parent, _, local in parts] or [encode_values([])])
        return lines if len(parts) < 2 else lines.take(np.concatenate([places for _, places, _ in parts]).argsort())


def _fetch_converted(parent: Documents, pieces: Pieces, track: Track, columns: Collection[str]) -> Fetched:
    """Copy pieces into the types of the joined `track`, and fill in the columns that the parent lacks."""
    stored = parent.read_pieces(pieces, track.name, parent.features.track(track.name).columns.keys() & columns)
    offsets, buffers = offsets_of(pieces.lengths), {}
    for name in columns:
        kind = np.dtype(track.columns[name]).base
        values = stored[name].values if name in stored else np.full(offsets[-1], _FILLS[name], kind)
        buffers[name] = [values.astype(kind, copy=False)]
    return Fetched(buffers, np.zeros(len(pieces), np.int64), offsets[:-1])


def _hashed_form(features: Features) -> object:
    """All of the features that a join can change and that enters a document's hash."""
    types = {key: kind for key, kind in features.column_types.items() if not key.endswith(IDS)}
    return types, len(features.values), _label_kind(features)


def _label_kind(features: Features) -> str | None:
    return next((field.kind for field in features.values if field.name == LABEL), None)


def _named(fields: Sequence[Field], name: str) -> Field | None:
    return next((field for field in fields if field.name == name), None)


def joined_features(stores: Mapping[str, Documents]) -> Features:
    """Features that hold the documents of all `stores`, whose keys are their names in messages."""
    check_same_tokenizer(stores)
    check_same_columns(stores, by_name=True)
    parts = [documents.features for documents in stores.values()]
    tracks = tuple(_joined_track([part.track(track.name) for part in parts]) for track in parts[0].tracks)
    metadata: dict[str, Field] = {}
    for name, documents in stores.items():
        for field in documents.features.metadata:
            try:
                metadata[field.name] = widened(metadata.get(field.name, field), field)
            except ValueError as error:
                raise ArgumentError(
                    f"With {name}, the field {brief(field.name)} {error}. Give it one type in all stores, as a "
                    "transform in prepare can."
                ) from None
    fields = [field for part in parts for field in part.values]
    names = dict.fromkeys(field.name for field in fields)
    values = tuple(_joined_field([field for field in fields if field.name == name]) for name in names)
    return replace(parts[0], tracks=tracks, values=values, metadata=tuple(metadata.values()))


def _joined_field(fields: Sequence[Field]) -> Field:
    if fields[0].name != LABEL or len(set(fields)) == 1:
        return reduce(widened, fields)
    names = dict.fromkeys(name for field in fields for name in field.names or ())
    return replace(fields[0], kind="text", names=tuple(names))


def _joined_track(tracks: Sequence[Track]) -> Track:
    if len({track.frame for track in tracks}) > 1:
        raise ArgumentError(
            "The stores differ in the special tokens around their texts, which truncating must know. Prepare them "
            "with the same schema and tokenizer."
        )
    kinds = [pair for track in tracks for pair in track.columns.items()]
    columns = dict(kinds)
    for name in columns.keys() & {IDS, TOKEN_TYPES, LOSS_WEIGHTS}:
        columns[name] = np.result_type(*(kind for key, kind in kinds if key == name)).name
    targets = dict.fromkeys(name for track in tracks for name in track.target_columns)
    return replace(tracks[0], columns=columns, target_columns=tuple(targets))


def check_same_tokenizer(stores: Mapping[str, Documents]) -> None:
    """Refuse stores of different vocabularies. One without a tokenizer, such as a Megatron pair, agrees with any."""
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
    """Refuse stores that cannot be mixed or, with `by_name`, joined. A join may renumber classes that have names."""
    (first_name, first), *others = ((name, documents.features) for name, documents in stores.items())
    processors = {documents.features.processor: name for name, documents in stores.items()}
    if len(differing := [name for processor, name in processors.items() if processor]) > 1:
        raise ArgumentError(
            f"{differing[0]} and {differing[1]} differ in their processor or its settings. Prepare them with the same."
        )
    for name, features in others:
        for field in features.values:
            other = _named(first.values, field.name) or field
            if field.names != other.names and not (by_name and _has_classes(field) and _has_classes(other)):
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


def _has_classes(field: Field) -> bool:
    """Whether a field holds named classes. A model sees no difference between their names and their numbers."""
    return field.names is not None and field.kind in ("text", "int")


def _columns(features: Features, *, extras: bool) -> str:
    """Describe the columns that stores must share. Without `extras`, as in a mixture, those are only the masks."""
    keys = [track.key(IDS) for track in features.tracks]
    for track in features.tracks:
        names = track.columns.keys() - {IDS, *_FILLS}
        if not extras:  # Filling a mask with false would say that nothing is private.
            names = {name for name in names if name in (WORD_STARTS, OFFSETS) or track.columns[name] == "bool"}
        keys += [f"{track.key(name)} ({track.columns[name]}{_details(track.column(name))})" for name in names]
    # Chats with pictures go with text.
    pictures = features.media_values if any(name.endswith(MEDIA_SPANS) for name in features.media_values) else ()
    for field in (field for field in features.values if field.name not in pictures):
        kind: str = "classes" if _has_classes(field) else field.kind
        if not field.column:
            keys.append(f"{field.name} ({'list of ' * field.is_list}{kind})")
        elif extras and field.name not in _FILLS:
            if kind != "text":
                kind = field.column.numpy_type if field.column.dtype else "number"
            keys.append(f"{field.name} ({'list of ' * field.is_list}{kind}{_details(field.column)})")
    return ", ".join(sorted(keys))


def _details(column: Column) -> str:
    padding = f", padded with {column.pad_value}" if column.pad_value else ""
    return f", of targets{padding}" if column.aligns_with == "target" else padding
