"""`Store`: what users see of tokenised documents."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.counters import SkippedRecord
from batchwright._engine.core.documents import Documents, Origin, Selection, TokenizerEntry
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, counted
from batchwright._engine.core.features import (
    IDS,
    LABEL,
    TOKEN_TYPES,
    Features,
    Field,
    Track,
    decode_values,
    encode_values,
    spelled_out,
    widened,
)
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.dedup import Comparison, decontaminate, deduplicate
from batchwright._engine.store.find import Hit, find
from batchwright._engine.store.joined import JoinedDocuments, check_same_columns, check_same_tokenizer
from batchwright._engine.store.metadata import field_array, no_such_document, selection_of
from batchwright._engine.store.split import SplitBy, split
from batchwright._engine.store.views import LeftOut, Numbering, ViewDocuments, as_view, view_of


class Store:
    """Tokenised documents. Get one from `prepare`, `open` or `from_tokens`.

    `store[i]` is a dict of arrays: `input_ids`, and every other token-aligned column. It also holds the document's
    values, such as `label`. `store[a:b]` is a *view*: a store of some of these documents, which copies no tokens.
    """

    _keeps_signed_types = False  # Whether a Megatron pair's int16 or int64 ids come as they are stored.

    def __init__(self, documents: Documents) -> None:
        self._documents = documents

    def __len__(self) -> int:
        return len(self._documents)

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> "Store": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "dict[str, Any] | Store":
        if isinstance(index, slice):
            return self.select(index)
        if isinstance(index, list | np.ndarray) and np.ndim(index):
            raise TypeError(
                f"The index is {brief(index)}; give one number or a slice, or use store.select for several."
            )
        number = self._number(index)
        columns = self._documents.document(number)
        document: dict[str, Any] = {key: self._for_users(key, values) for key, values in columns.items()}
        for field in self._documents.features.values:
            [document[field.name]] = decode_values(self._documents.values(range(number, number + 1), field.name))
        return document

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for chunk in self._documents.chunks():
            columns = dict(chunk.columns(self._documents.features))
            values = {name: decode_values(encoded) for name, encoded in chunk.values.items()}
            for index in range(len(chunk)):
                document = {key: self._for_users(key, column[index]) for key, column in columns.items()}
                yield document | {name: decoded[index] for name, decoded in values.items()}

    def __repr__(self) -> str:
        # Grain checks a checkpoint against its source's repr, so this names the content and no path.
        return f"<Store of {counted(len(self), 'document')}, fingerprint {self.fingerprint[:16]}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"_documents": self._documents}

    @property
    def fingerprint(self) -> str:
        """A hash of the documents alone, however they are sharded and wherever they came from."""
        return self._documents.fingerprint

    @cached_property
    def stats(self) -> dict[str, Any]:
        """Documents and tokens, and the counts of all that was skipped or repaired."""
        return self._documents.summary.as_stats()

    @property
    def path(self) -> Path | None:
        """The store's folder, or a Megatron pair's index. None for a view, or a store in memory."""
        return self._documents.path

    @property
    def pad_id(self) -> int:
        """The id that fills rows."""
        return self._documents.pad_id

    @pad_id.setter
    def pad_id(self, pad_id: int) -> None:
        self._documents.pad_id = pad_id

    @property
    def tokenizer(self) -> TokenizerEntry | None:
        """The `name`, `vocabulary_size`, `eos_id` and `bos_id` of the tokenizer that made the ids, if known."""
        return self._documents.tokenizer

    @property
    def label_names(self) -> tuple[str, ...] | None:
        """The names of the classes, in the order of their numbers. None unless the documents have named labels."""
        return next((field.names for field in self._documents.features.values if field.name == LABEL), None)

    def metadata(self, name: str) -> "np.ma.MaskedArray[Any, Any]":
        """A field's value for each document, as a masked array in which the missing values are masked.

        Args:
            name: A field that `prepare(metadata=...)` kept, or a value such as `"label"`.

        Examples:
            >>> good = store.select(store.metadata("score") > 0.5)
        """
        return field_array(self._documents, name)

    def select(self, chosen: Any) -> "Store":
        """A view of some documents.

        Args:
            chosen: Indices, in any order and with repeats, or a boolean for each document. A condition on
                `metadata` leaves out the documents for which a missing value makes it unknown.

        Examples:
            >>> short = store.select(store.lengths() <= 512)
        """
        return Store(view_of(self._documents, selection_of(chosen, len(self))))

    def split(self, held_out: float, *, seed: int = 0, by: SplitBy = None) -> tuple["Store", "Store"]:
        """Two views, `(train, held_out)`, each in stored order. Documents with one input fall on one side.

        The input is the text without its label, or the prompt without its answers.

        Args:
            held_out: A float is a share. Each document's side then follows from its input and the seed alone, so it
                stays there when others are added. An int is a count, exact unless equal inputs straddle it.
            seed: Another seed gives another split.
            by: A metadata field whose equal values stay together too. `"document"` draws by the whole content in
                place of the input, and `(field, "document")` by the field alone, or else by the whole content.

        Examples:
            >>> train, validation = store.split(0.01, seed=0)
        """
        train, held = split(self._documents, held_out, seed, by)
        return Store(train), Store(held)

    def deduplicate(self) -> "Store":
        """A view that keeps the first of equal documents. All columns and values count, and metadata does not.

        Examples:
            >>> store.deduplicate().stats["duplicate_documents"]
        """
        return Store(deduplicate(self._documents))

    def decontaminate(self, other: "Store", *, n: int = 13, by: Comparison = "text") -> "Store":
        """A view without the documents that hold the text of `n` consecutive tokens of a document of `other`.

        Case, accents, punctuation and white space are ignored.

        Args:
            other: A benchmark, prepared with the same tokenizer. A document of fewer than `n` tokens is matched as a
                whole if it has 16 letters and digits. Shorter ones are counted in `stats["too_short_to_match"]`.
            n: How many tokens make a match.
            by: `"ids"` matches only `n` equal ids.

        Examples:
            >>> store.decontaminate(benchmark).stats["contaminated_documents"]
        """
        return Store(decontaminate(self._documents, documents_of(other, "other", may_be_empty=True), n, by))

    def find(self, text_or_ids: Any, *, limit: int | None = 100) -> list[Hit]:
        """The places where a text occurs, in stored order, each with `document`, `offset`, `file` and `record`.

        Args:
            text_or_ids: A text, which is found with and without a leading space, or a list of token ids. Tokens are
                compared, so a text should begin and end where a word does.
            limit: The most hits to return, or None for all.

        Examples:
            >>> [(hit.file, hit.record) for hit in store.find("the quick brown fox")]
        """
        return find(self._documents, text_or_ids, limit)

    def left_out(self) -> Iterator[LeftOut]:
        """Every document that was left out on the way to this view, with its `file`, its `record` and the `reason`.

        Examples:
            >>> [(gone.file, gone.record) for gone in store.deduplicate().left_out()]
        """
        return as_view(self._documents).left_out()

    def origin(self, index: int) -> Origin:
        """The file and record that document `index` came from."""
        return self._documents.origin(self._number(index))

    def media(self, index: int) -> list[bytes]:
        """The pictures or the clip of document `index`, as their files' bytes, in the order of their tokens."""
        return self._documents.media(np.array([self._number(index)]))[0]

    def skipped(self) -> Iterator[SkippedRecord]:
        """Every record that `on_error="skip"` left out, with file, line and reason."""
        return self._documents.skipped()

    def lengths(self, start: int = 0, stop: int | None = None, prefix: str | None = None) -> Array:
        """Token counts of the documents `[start:stop]`.

        `prefix`, such as `"chosen_"`, picks one track of documents that have several. By default the longest counts.
        """
        tracks = {track.key(""): track.name for track in self._documents.features.tracks}
        check_choice("prefix", prefix, (None, *tracks))
        chosen = tracks.values() if prefix is None else [tracks[prefix]]
        documents = range(len(self))[start:stop]
        return reduce(np.maximum, [self._documents.lengths(documents, track) for track in chosen])

    def verify(self) -> None:
        """Read everything, and raise unless it is what was written."""
        self._documents.verify()

    def _for_users(self, key: str, values: Array) -> Array:
        """A copy. Ids come as int32, because torch has few operations for uint16."""
        is_ids = key.endswith(IDS) and values.dtype.kind in ("u" if self._keeps_signed_types else "iu")
        return values.astype(np.int32 if is_ids or values.dtype == np.uint16 else values.dtype)

    def _number(self, index: SupportsIndex) -> int:
        number, count = operator.index(index), len(self._documents)
        if not -count <= number < count:
            raise no_such_document(number, count)
        return number % count


def documents_of(store: object, name: str = "store", *, may_be_empty: bool = False) -> Documents:
    """What the engine works with, for the argument `name` of a public function."""
    if not isinstance(store, Store):
        raise ArgumentError(f"{name} is {brief(store)}; give what prepare, open or from_tokens returned.")
    if len(store) == 0 and not may_be_empty:
        raise ArgumentError(f"{name} is a view that holds no documents. Its stats count what was left out, and why.")
    return store._documents


def concat(stores: Iterable[Store]) -> Store:
    """A view of several stores' documents, one store after another. No token is copied.

    The stores must have the same tokenizer and columns. Classes are joined by name, and keep the first store's numbers.
    As in `mix`, a store without a loss mask is all targets beside one that has it, and one without `loss_weights`
    has weights of 1. Where a store lacks `margin` or a metadata field, its values are missing.

    Args:
        stores: Stores or views, in order.

    Examples:
        >>> both = bw.concat([web, books[:1000]])
    """
    if isinstance(stores, Store | str | Mapping) or not isinstance(stores, Iterable) or not (given := list(stores)):
        raise ArgumentError(f"stores is {brief(stores)}; give a list of one or more stores.")
    names = [f"stores[{place}]" for place in range(len(given))]
    named = {name: documents_of(store, name, may_be_empty=True) for name, store in zip(names, given, strict=True)}
    check_same_tokenizer(named)
    check_same_columns(named, by_name=True)
    views = [as_view(documents) for documents in named.values()]
    source = _source_of(views, _joined_features(named))
    parts, omissions = [], []
    for view in views:
        moved = _numbers_in(source, view)
        parts.append(moved.take(view.numbering))
        omissions += [replace(omission, numbers=moved.take(omission.numbers)) for omission in view.omissions]
    joined = ViewDocuments(source, Numbering.joined(parts), omissions)
    joined.pad_id = next((view for view in views if view.tokenizer), views[0]).pad_id
    return Store(joined)


def _source_of(views: Sequence[ViewDocuments], features: Features) -> Documents:
    """Each parent once, however many of the views read from it."""
    parents = list({id(parent): parent for view in views for parent in view.parents}.values())
    if len(parents) == 1:
        return parents[0]
    all_features = features, *(parent.features for parent in parents)
    kinds = {(field.name, field.kind) for features in all_features for field in features.values if field.name == LABEL}
    return (JoinedDocuments if len(kinds) < 2 else _JoinedByName)(parents, features)


class _JoinedByName(JoinedDocuments):
    """Where a parent holds the numbers of its classes, this holds their names."""

    def values(self, documents: Selection, name: str) -> Ragged:
        if name != LABEL:
            return super().values(documents, name)
        values = decode_values(super().values(documents, name))
        for parent, places, _ in self._by_parent(documents):
            field = next(field for field in parent.features.values if field.name == name)
            for place, value in zip(places, spelled_out(field, [values[place] for place in places]), strict=True):
                values[place] = value
        return encode_values(values)

    def hashes(self, documents: Selection) -> Array:
        return self.compute_hashes(documents)


def _numbers_in(source: Documents, view: ViewDocuments) -> Numbering:
    """The number that each document of a view's source has in `source`."""
    if not isinstance(source, JoinedDocuments):
        return Numbering.of(range(len(source)))
    firsts = dict(zip(map(id, source.parents), source.first_documents.tolist(), strict=False))
    starts = [firsts[id(parent)] for parent in view.parents]
    return Numbering.of_runs(np.array(starts), np.array([len(parent) for parent in view.parents]))


def _joined_features(stores: Mapping[str, Documents]) -> Features:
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
