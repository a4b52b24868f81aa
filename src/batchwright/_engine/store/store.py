"""`Store`, which is what users see of tokenised documents, and the functions that make one from others or from ids."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np

from batchwright._engine.core.columns import (
    ID_LIMIT,
    Column,
    as_array,
    check_ids,
    check_name,
    check_token_column,
    described,
    document_value,
    parse_extra_columns,
    token_type,
    token_values,
)
from batchwright._engine.core.counters import SkippedRecord
from batchwright._engine.core.documents import Documents, Origin, TokenizerEntry
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted
from batchwright._engine.core.features import (
    IDS,
    LABEL,
    LOSS_MASK,
    MAIN,
    Chunk,
    Features,
    Field,
    Track,
    decode_values,
    encode_values,
    field_of,
    widened,
)
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.dedup import deduplicate
from batchwright._engine.store.metadata import field_array, no_such_document, selection_of
from batchwright._engine.store.search import Comparison, Hit, decontaminate, find
from batchwright._engine.store.shards import MemoryDocuments
from batchwright._engine.store.split import SplitBy, split
from batchwright._engine.store.views import LeftOut, as_view, concatenate, view_of


class Store:
    """Tokenised documents. Get one from `prepare`, `open` or `from_tokens`.

    `store[i]` is a dict of arrays: `input_ids`, and every other token-aligned column. It also holds the document's
    values, such as `label`. `store[a:b]` is a *view*: a store of some of these documents, which copies no tokens.
    """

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
        document: dict[str, Any] = {key: _for_users(key, values) for key, values in columns.items()}
        for field in self._documents.features.values:
            [document[field.name]] = decode_values(self._documents.values(range(number, number + 1), field.name))
        return document

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for chunk in self._documents.chunks():
            columns = dict(chunk.columns(self._documents.features))
            values = {name: decode_values(encoded) for name, encoded in chunk.values.items()}
            for index in range(len(chunk)):
                document = {key: _for_users(key, column[index]) for key, column in columns.items()}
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

    def _number(self, index: SupportsIndex) -> int:
        number, count = operator.index(index), len(self._documents)
        if not -count <= number < count:
            raise no_such_document(number, count)
        return number % count


def _for_users(key: str, values: Array) -> Array:
    """Copy a column. Ids come as int32, because torch has few operations for uint16."""
    is_ids = key.endswith(IDS) and values.dtype.kind in "iu"
    return values.astype(np.int32 if is_ids or values.dtype == np.uint16 else values.dtype)


def documents_of(store: object, name: str = "store", *, may_be_empty: bool = False) -> Documents:
    """Check that the argument `name` of a public function is a store, and return the documents behind it."""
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
    named = {f"stores[{place}]": store for place, store in enumerate(given)}
    return Store(concatenate({name: documents_of(store, name, may_be_empty=True) for name, store in named.items()}))


def from_tokens(
    documents: Iterable[Any],
    *,
    loss_masks: Iterable[Any] | None = None,
    pad_id: int = 0,
    columns: Mapping[str, Iterable[Any]] | None = None,
    extra_columns: Mapping[str, Column] | None = None,
) -> Store:
    """Make a store in memory from lists or arrays of ids. Nothing is added to them.

    Args:
        documents: The ids of each document.
        loss_masks: For each document, which of its tokens are targets.
        pad_id: The id that fills rows.
        columns: Other values that reach the batches, by name. For each document, one holds a number or a text, or
            a list with a value or a vector for each token.
        extra_columns: A `Column` for those of `columns` of which there is more to say.

    Examples:
        >>> store = bw.from_tokens([[5, 6], [7]], columns={"loss_weights": [[1, 0.5], [2]], "reward": [0.1, 0.9]})
    """
    pad_id = check_integer("pad_id", pad_id, 0, ID_LIMIT - 1)
    ids = _token_ids(_listed("documents", documents))
    columns, given, lengths = columns or {}, parse_extra_columns(extra_columns), ids.lengths.tolist()
    if unknown := given.keys() - columns.keys():
        raise ArgumentError(f"extra_columns describes {min(unknown)!r}, which columns lacks; give its values there.")
    track, values, types = {IDS: ids}, {}, {IDS: ids.values.dtype.name}
    if loss_masks is not None:
        cells = _listed("loss_masks", loss_masks, len(ids))
        track[LOSS_MASK] = _token_values("loss_masks", LOSS_MASK, Column(dtype="bool"), cells, lengths)
        types[LOSS_MASK] = "bool"
    features = Features((Track(MAIN, types),))
    for name, listed in columns.items():
        check_token_column(name)
        what = f"columns[{name!r}]"
        cells = _listed(what, listed, len(ids))
        try:
            column = described(name, given.get(name) or Column(), cells)
        except ValueError as error:
            raise ArgumentError(f"{what} {error}.") from None
        if column.aligns_with == "document":
            field, values[name] = _document_values(what, name, column, cells)
            features = replace(features, values=(*features.values, field))
        else:
            track[name] = _token_values(what, name, column, cells, lengths)
            features = features.with_column(MAIN, name, column)
    return Store(MemoryDocuments(Chunk({MAIN: track}, values), features, pad_id))


def _listed(what: str, cells: Iterable[Any], documents: int | None = None) -> list[Any]:
    if not isinstance(cells, Iterable):
        raise ArgumentError(f"{what} is {brief(cells)}; give one list of numbers for each document.")
    listed = list(cells)
    if documents not in (None, len(listed)):
        raise ArgumentError(f"{what} has {len(listed)} entries for {documents} documents; give one for each.")
    return listed


def _read_each(what: str, cells: list[Any], read: Callable[[int, Any], Any]) -> list[Any]:
    results = []
    for index, cell in enumerate(cells):
        try:
            results.append(read(index, cell))
        except ValueError as error:
            raise ArgumentError(f"{what}[{index}] {error}.") from None
    return results


def _token_ids(documents: list[Any]) -> Ragged:
    arrays = _read_each("documents", documents, lambda _, ids: as_array(ids, flat=True))
    if not arrays:
        raise ArgumentError("documents is empty; give at least one list of token ids.")
    if all(array.dtype.kind in "iu" for array in arrays if len(array)):
        ids = Ragged.from_arrays(arrays, np.int64)
        largest = int(ids.values.max(initial=0))
        if ids.values.min(initial=0) >= 0 and largest < ID_LIMIT:
            return Ragged(ids.values.astype(token_type(largest)), ids.offsets)
    # Something is wrong; only now is it worth looking at each document.
    _read_each("documents", arrays, lambda _, array: check_ids(array))
    raise AssertionError("the bulk check and check_ids disagree")


def _token_values(what: str, name: str, column: Column, cells: list[Any], lengths: list[int]) -> Ragged:
    arrays = _read_each(what, cells, lambda index, cell: token_values(name, column, cell, lengths[index]))
    return Ragged.from_arrays(arrays, column.dtype)


def _document_values(what: str, name: str, column: Column, cells: list[Any]) -> tuple[Field, Ragged]:
    check_name(name)
    values = _read_each(what, cells, lambda _, cell: document_value(name, column, cell))
    try:
        field = reduce(widened, (field_of(name, value) for value in values), Field(name, column=column))
    except ValueError as error:
        raise ArgumentError(f"{what} {error}; give it one type.") from None
    return field, encode_values(values)
