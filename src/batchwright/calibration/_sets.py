"""Calibration sets: samples of stores, chosen from their lengths. Only the chosen tokens are read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchwright._engine.core.collate import pad_sequences
from batchwright._engine.core.columns import ANSWER_SPAN
from batchwright._engine.core.documents import Documents, Origin, Pieces, RowShape, Selection, numbers_of
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.features import (
    ANSWERS,
    FIRST_LENGTH,
    IDS,
    IGNORE,
    LABEL,
    LOSS_MASK,
    MAIN,
    MEDIA,
    MEDIA_SPANS,
    TOKEN_TYPES,
    Chunk,
    Features,
    Field,
    Track,
    encode_values,
)
from batchwright._engine.core.hashing import make_key, permute
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of
from batchwright._engine.loader.recipe import batch_at
from batchwright._engine.media.processors import INPUT_FEATURES, MEDIA_KEYS, QwenVL
from batchwright._engine.objectives import objective_of
from batchwright._engine.objectives.base import LABEL_MASK
from batchwright._engine.objectives.causal import count_targets
from batchwright._engine.objectives.media import SpanReader, check_images_are_whole, has_image_tokens
from batchwright._engine.objectives.segments import Block
from batchwright._engine.order.mixture import fixed_schedule
from batchwright._engine.rows.dataset import Keep, Overflow, check_frames_fit, frame_of
from batchwright._engine.rows.pack import ConcatenatedRows
from batchwright._engine.rows.pad import NO_LIMIT, PaddedRows, pad
from batchwright._engine.store.joined import check_same_tokenizer
from batchwright._engine.store.shards import MemoryDocuments
from batchwright._engine.store.store import Store, concat, documents_of

ATTENTION, TOKEN_MASK = "attention_mask", "token_mask"
TOKEN_INPUTS = (IDS, TOKEN_TYPES, QwenVL.type_key)
Batch = dict[str, torch.Tensor]
Stores = Store | Mapping[str, Store]
Answer = Literal["chosen", "rejected"]


class CalibrationSet(Store):
    """The rows that `sample_windows` or `sample_documents` chose, as a store with one document for each.

    Row `i` starts at token `starts[i]` of document `documents[i]` in the store named `sources[i]`. A single store has
    an empty name. `stats` counts what was chosen and what could not be.

    Examples:
        >>> rows = sample_documents(store, 128)
        >>> bw.copy(rows, "data/calibration")
    """

    def __init__(self, rows: Store, sources: Array, documents: Array, starts: Array, stats: dict[str, int]) -> None:
        super().__init__(documents_of(rows))
        self.sources, self.documents, self.starts, self.stats = sources, documents, starts, stats

    def __repr__(self) -> str:
        return f"<CalibrationSet of {len(self):,} rows, {self.stats['tokens']:,} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def batches(
        self,
        batch_size: int = 8,
        *,
        sort: bool = True,
        width: int | None = None,
        labels: bool = False,
        supervised_only: bool = False,
    ) -> list[Batch]:
        """Every row once, as keyword arguments for a model, padded on the right to the longest in each batch.

        Args:
            batch_size: Rows in a batch. The last may have fewer.
            sort: Longest rows first, so that little is padded and a batch too large for memory fails at once.
            width: Pad every batch to this width.
            labels: Add the store's classes, scores, tags or answers. A store without any gives its unshifted ids as
                `labels`, with -100 on padding and unsupervised tokens.
            supervised_only: Add `token_mask`, the store's loss mask, so that the collectors skip prompts and
                template tokens. The model still sees them.

        Examples:
            >>> outputs = [model(**batch) for batch in rows.batches(8)]
        """
        made = self.dataloader(batch_size, sort=sort, width=width, labels=labels, supervised_only=supervised_only)
        return list(made)

    def dataloader(
        self,
        batch_size: int = 1,
        *,
        sort: bool = True,
        width: int | None = None,
        labels: bool = False,
        supervised_only: bool = False,
    ) -> DataLoader[Any]:
        """The same batches from a torch `DataLoader`, which builds each when it is asked for.

        Args:
            batch_size: Rows in a batch. The default needs no padding, which a quantiser might count as data.
            sort, width, labels, supervised_only: As for `batches`.

        Examples:
            >>> llmcompressor.oneshot(model=model, recipe=recipe, dataset=rows.dataloader())
        """
        batch_size, lengths = check_integer("batch_size", batch_size), self.lengths()
        if width is not None:
            width = check_integer("width", width, int(lengths.max()))
        if supervised_only and not self._documents.features.has_loss_mask:
            raise ArgumentError("supervised_only=True needs a store with a loss mask, such as chats; leave it out.")
        loader = Loader(pad(self, width, fixed_width=bool(width)), 1, shuffle=False, world_size=1, format="torch")
        order = np.argsort(-lengths, kind="stable") if sort else np.arange(len(self))
        collate = partial(self._batch, loader, labels, supervised_only)
        # With a separate generator, a loop leaves torch's global random state alone.
        return DataLoader(order.tolist(), batch_size, collate_fn=collate, generator=torch.Generator())

    def _batch(self, loader: Loader, labels: bool, supervised_only: bool, rows: Sequence[int]) -> Batch:
        built = batch_at(cursor_of(loader).stream, recipe_of(loader), rows)
        batch = {key: built[key].long() for key in (*TOKEN_INPUTS, ATTENTION) if key in built}
        batch |= {key: built[key] for key in MEDIA_KEYS if key in built}
        if supervised_only:
            batch[TOKEN_MASK] = self._supervised(rows, built).long()
        if not labels and INPUT_FEATURES not in built:  # Whisper's decoder reads the labels.
            return batch
        objective = recipe_of(loader).objective
        stored = {key: built[key] for key in objective.label_keys if key in built and not objective.causal}
        if stored or IDS not in built:
            check_rows_have_scores(built)
            return batch | stored
        if LABEL in built:  # A column that repeats the label at every token.
            firsts = built[LABEL][:, 0]
            return batch | {"labels": firsts.clone() if firsts.is_floating_point() else firsts.long()}
        return batch | {"labels": batch[IDS].masked_fill(~self._supervised(rows, built), IGNORE)}

    def _supervised(self, rows: Sequence[int], built: Batch) -> torch.Tensor:
        """The rows' loss mask, padded. Unlike a loader's labels, it may mark a row's first token."""
        if not self._documents.features.has_loss_mask:
            return built[ATTENTION] != 0
        masks = [self._documents.document(row)[LOSS_MASK] for row in rows]
        return torch.from_numpy(pad_sequences(masks, False, built[IDS].shape[1]))


def check_rows_have_scores(batch: Batch) -> None:
    """Refuse a row without a score, which would pass for a 0. A missing class is -100, and needs no check."""
    if (
        LABEL_MASK in batch
        and "labels" in batch
        and batch["labels"].is_floating_point()
        and not batch[LABEL_MASK].all()
    ):
        raise ArgumentError("Some of the rows have no score; select those that have a label first.")


def sample_windows(
    store: Stores,
    count: int,
    length: int,
    *,
    seed: int = 0,
    within_documents: bool = False,
    answer: Answer = "chosen",
    weights: Mapping[str, float] | None = None,
) -> CalibrationSet:
    """Choose exactly `count` windows of exactly `length` tokens. They never overlap and hold no padding.

    Args:
        store: A store, or several in a dict by name.
        count: The number of windows. A smaller one gives the first windows of a larger one.
        length: Tokens in a window.
        seed: Decides the choice.
        within_documents: Cut windows from each document on its own, and not from the documents joined in order.
        answer: The side of preference data.
        weights: Each store's share of the windows. By default all have the same.

    Examples:
        >>> sample_windows({"web": web, "code": code}, 128, 2048, weights={"web": 3, "code": 1})
    """
    sources = _sources_of(store, answer)
    count, length = check_integer("count", count), check_integer("length", length)
    owners, shares = _share_out(sources, weights, count)
    parts, all_available = [], 0
    for source, share in zip(sources, shares, strict=True):
        tokens = int(source.lengths.sum())
        available = int((source.lengths // length).sum()) if within_documents else tokens // length
        if available < share:
            where = " within documents" if within_documents else ""
            raise ArgumentError(
                f"{source.describe_share(share, count)}, but the store's {counted(tokens, 'token')} hold only "
                f"{counted(available, 'full window')} of {length:,}{where}. Lower count or length, or give more data."
            )
        all_available += available
        if share:
            chosen = source.choose("windows", share, available, seed)
            parts.append(_read_windows(source, chosen, length, within_documents))
    return _join(parts, owners, {"available_rows": all_available})


def sample_documents(
    store: Stores,
    count: int | None,
    *,
    max_length: int | None = None,
    seed: int = 0,
    answer: Answer = "chosen",
    weights: Mapping[str, float] | None = None,
    overflow: Literal["drop", "truncate"] = "truncate",
    keep: Keep = "start",
) -> CalibrationSet:
    """Choose exactly `count` different documents. Empty ones are never chosen, and are counted.

    Args:
        store: A store, or several in a dict by name. If their labels differ in kind or classes, the set has none.
        count: The number of documents; `None` takes all of one store. A smaller one gives the first of a larger one.
        max_length: The most tokens in a row.
        seed: Decides the choice.
        answer: The side of preference data.
        weights: Each store's share of the documents. By default all have the same.
        overflow: `"truncate"` gives all documents the same chance, and cuts as `pad` does. `"drop"` never chooses a
            longer one, which favours short ones.
        keep: The end that `"truncate"` keeps.

    Examples:
        >>> sample_documents(chats, 256, max_length=2048, keep="end")
    """
    sources = _sources_of(store, answer)
    check_choice("overflow", overflow, ("drop", "truncate"))
    limit = NO_LIMIT if max_length is None else check_integer("max_length", max_length)
    policy = Overflow(limit, overflow, keep)
    if count is None and len(sources) > 1:
        raise ArgumentError("count=None takes all of one store; give a count, or join the stores with concat.")
    candidates = [np.flatnonzero(policy.kept(source.lengths) > 0) for source in sources]
    count = max(len(candidates[0]), 1) if count is None else check_integer("count", count)
    owners, shares = _share_out(sources, weights, count)
    stats: Counter[str] = Counter()
    chosen = []
    for source, share, usable in zip(sources, shares, candidates, strict=True):
        empty = int((source.lengths == 0).sum())
        too_long = len(source.lengths) - len(usable) - empty
        if len(usable) < share:
            reasons = {f"longer than max_length={max_length}": too_long, "empty": empty}
            left_out = " and ".join(f"{counted(number, 'document')} {why}" for why, number in reasons.items() if number)
            besides = f", besides {left_out}" if left_out else ""
            fixes = "raise max_length, use overflow='truncate', " if too_long else ""
            raise ArgumentError(
                f"{source.describe_share(share, count)}, but the store has only "
                f"{counted(len(usable), 'usable document')}{besides}. Lower count, {fixes}or give more data."
            )
        stats.update(available_rows=len(usable), too_long_documents=too_long, empty_documents=empty)
        if share:
            chosen.append((source, usable[source.choose("documents", share, len(usable), seed)]))

    if overflow == "truncate":
        stats.update(truncated_documents=0, truncated_tokens=0, truncated_without_targets=0)
    if all(source.track.name == MAIN and source.lengths[numbers].max() <= limit for source, numbers in chosen):
        # Whole documents need no copy: the set is a view.
        parts = [_Part(source.name, source.store.select(numbers), numbers, 0 * numbers) for source, numbers in chosen]
    else:
        parts = [_read_cut(source, numbers, replace(policy, choice="truncate"), stats) for source, numbers in chosen]
    if bare := stats["truncated_without_targets"]:
        warn(f"max_length={max_length} left {bare:,} of the {count:,} documents no target; raise it, or change keep.")
    return _join(parts, owners, dict(stats))


class _Source(NamedTuple):
    """The track of a store that rows are drawn from, and its documents' lengths. A single store has an empty name."""

    name: str
    store: Store
    track: Track
    lengths: Array

    def choose(self, kind: str, count: int, available: int, seed: int) -> Array:
        """The first `count` numbers of a permutation of `available`."""
        names = [self.name] if self.name else []
        key = make_key("calibration", kind, check_integer("seed", seed, None), *names)
        return permute(np.arange(count), available, key)

    def describe_share(self, share: int, count: int) -> str:
        return f"count is {count:,}" + (f", of which {self.name!r} must give {share:,}" if self.name else "")


class _Part(NamedTuple):
    """The `rows` that one source gives. Row `i` starts at token `starts[i]` of its document `documents[i]`."""

    name: str
    rows: Store
    documents: Array
    starts: Array


def _sources_of(stores: Stores, answer: str) -> list[_Source]:
    """Check the stores, and sort them by name, so that the order in which a dict was written decides nothing."""
    check_choice("answer", answer, ANSWERS)
    named = stores if isinstance(stores, Mapping) else {"": stores}
    if not named or not all(isinstance(name, str) and isinstance(store, Store) for name, store in named.items()):
        raise ArgumentError(
            f"store is {brief(stores)}; give what prepare, open, from_tokens or load_glue_store returns, "
            "or a dict of them by name."
        )
    documents = {name: documents_of(named[name], f"store[{name!r}]" if name else "store") for name in sorted(named)}
    check_same_tokenizer({repr(name): stored for name, stored in documents.items()})
    sources = []
    for name, stored in documents.items():
        tracks = {track.name: track for track in stored.features.tracks}
        if len(tracks) > 1 and answer not in tracks:
            raise ArgumentError(
                f"The documents have the texts {list(tracks)}; give a store of single texts or preference pairs."
            )
        track = tracks.get(answer, stored.features.tracks[0])
        sources.append(_Source(name, named[name], track, named[name].lengths(prefix=track.key(""))))
    return sources


def _share_out(sources: Sequence[_Source], weights: Mapping[str, float] | None, count: int) -> tuple[Array, list[int]]:
    """Each row's source, and each source's count of rows. As in `mix`, every prefix has the right shares too."""
    names = [source.name for source in sources]
    if weights is None:
        weights = dict.fromkeys(names, 1)
    elif names == [""]:
        raise ArgumentError("weights are for several stores; give a dict of stores by name, or leave weights out.")
    elif not isinstance(weights, Mapping) or set(weights) != set(names):
        raise ArgumentError(f"weights is {brief(weights)}; give a dict with exactly the keys {names}.")
    owners = fixed_schedule(weights).locate(np.arange(count))[0]
    return owners, np.bincount(owners, minlength=len(sources)).tolist()


def _read_windows(source: _Source, chosen: Array, length: int, within_documents: bool) -> _Part:
    """Copy the windows with the numbers `chosen`. They have no labels or fields, which belong to whole documents."""
    stored, track = documents_of(source.store), source.track
    if stored.features.processor:
        raise ArgumentError("Windows would part tokens from their pictures or sound; use sample_documents.")
    if within_documents:
        first_windows = offsets_of(source.lengths // length)
        documents = first_windows.searchsorted(chosen, side="right") - 1
        pieces = firsts = Pieces(documents, (chosen - first_windows[documents]) * length, np.full_like(chosen, length))
    else:
        rows = ConcatenatedRows(stored, RowShape(True, length), Overflow(length, "split", "start"), track.name)
        located = rows.locate(chosen, track.name)
        pieces, firsts = located.pieces, located.pieces[offsets_of(located.counts)[:-1]]
    offsets = np.arange(len(chosen) + 1) * length
    columns = {name: Ragged(column.values, offsets) for name, column in _read_inputs(stored, track, pieces).items()}
    excerpts = _Excerpts(stored, track, firsts, columns, Features(()))
    return _Part(source.name, Store(excerpts), firsts.documents, firsts.starts)


def _read_inputs(stored: Documents, track: Track, pieces: Pieces) -> dict[str, Ragged]:
    """Copy the pieces' columns, except those that hold labels or say where they go."""
    for_labels = (LABEL, *objective_of(stored.features).stored_for_itself)
    return stored.read_pieces(pieces, track.name, [name for name in track.columns if name not in for_labels])


def _read_cut(source: _Source, documents: Array, policy: Overflow, stats: Counter[str]) -> _Part:
    """Copy these documents as `pad` would cut them, and add what is lost to `stats`."""
    view, track, numbers = documents_of(source.store.select(documents)), source.track, np.arange(len(documents))
    check_frames_fit([frame] if (frame := frame_of(view, track.name)) else [], policy.length)
    rows = PaddedRows(view, RowShape(False, policy.length), policy)
    if has_image_tokens(view.features):
        check_images_are_whole(rows)
    located = rows.locate(numbers, track.name)
    block = Block(located, np.zeros_like(numbers), [rows], track, track.columns, scattered=True)
    offsets = offsets_of(located.pieces.lengths)
    columns = {name: Ragged(values, offsets) for name, values in block.gather(0, len(numbers)).columns.items()}
    lost = source.lengths[documents] - located.pieces.lengths
    if lost.any():
        stats.update(truncated_documents=int((lost > 0).sum()), truncated_tokens=int(lost.sum()))
        if track.has_loss_mask:
            targets = count_targets(offsets, columns[LOSS_MASK].values)
            stats.update(truncated_without_targets=int((targets[lost > 0] == 0).sum()))
    # These count tokens of the whole document.
    values = tuple(field for field in view.features.values if field.name not in (FIRST_LENGTH, ANSWER_SPAN))
    if ANSWER_SPAN in (field.name for field in view.features.values):
        stats.update(rows_without_labels=len(documents))
    excerpts = _Excerpts(view, track, located.pieces, columns, replace(view.features, values=values))
    return _Part(source.name, Store(excerpts), documents, located.pieces.starts)


def _join(parts: Sequence[_Part], owners: Array, stats: dict[str, int]) -> CalibrationSet:
    """Interleave the parts, so that row `i` is the next one of source `owners[i]`."""
    order = np.argsort(np.argsort(owners, kind="stable"))
    stores = [part.rows for part in parts]
    if not _have_the_same_labels(stores):
        stats = stats | {"rows_without_labels": len(order)}
        has_types = any(TOKEN_TYPES in documents_of(store).features.tracks[0].columns for store in stores)
        stores = [_without_labels(documents_of(store), has_types) for store in stores]
    rows = stores[0] if len(stores) == 1 else concat(stores).select(order)
    sources = np.repeat([part.name for part in parts], [len(part.rows) for part in parts])
    documents = np.concatenate([part.documents for part in parts])
    starts = np.concatenate([part.starts for part in parts])
    stats = {"rows": len(rows), "tokens": int(rows.lengths().sum())} | stats
    return CalibrationSet(rows, sources[order], documents[order], starts[order], stats)


def _have_the_same_labels(stores: Sequence[Store]) -> bool:
    """Whether the stores are for one task. One may lack some of another's classes."""
    classes = sorted((set(store.label_names or ()) for store in stores), key=len)
    kinds = set()
    for store in stores:
        features = documents_of(store).features
        labels = (field for field in features.values if field.name not in features.media_values)
        fields = {(field.name, field.is_list, bool(field.names) or field.kind) for field in labels}
        kinds.add((frozenset(fields), features.tracks[0].columns.get(LABEL)))
    return len(kinds) == 1 and all(names <= classes[-1] for names in classes)


def _without_labels(stored: Documents, has_types: bool) -> Store:
    """Copy the documents without their labels and fields. With `has_types`, missing token types become 0."""
    numbers, [track] = np.arange(len(stored)), stored.features.tracks
    whole = Pieces(numbers, np.zeros_like(numbers), stored.lengths(numbers, track.name))
    columns = _read_inputs(stored, track, whole)
    if has_types:
        columns.setdefault(TOKEN_TYPES, Ragged(np.zeros(len(columns[IDS].values), np.uint8), columns[IDS].offsets))
    media = tuple(field for field in stored.features.values if field.name in stored.features.media_values)
    return Store(_Excerpts(stored, track, whole, columns, replace(stored.features, values=media)))


class _Excerpts(MemoryDocuments):
    """Parts of documents, copied, since a view holds only whole ones.

    Excerpt `i` begins where piece `i` of `firsts` does, in that `track` of `parent`. It has the origin of that piece's
    document, and those of its values and metadata that `fields` lists.
    """

    def __init__(
        self, parent: Documents, track: Track, firsts: Pieces, columns: Mapping[str, Ragged], fields: Features
    ) -> None:
        documents = firsts.documents
        kept = tuple(field for field in fields.values if field.name == MEDIA or field.name not in fields.media_values)
        values = {field.name: parent.values(documents, field.name) for field in kept}
        metadata = {field.name: parent.metadata(documents, field.name) for field in fields.metadata}
        if has_image_tokens(fields):
            spans = SpanReader.of(track)(parent, documents) - firsts.starts
            values[MEDIA_SPANS] = encode_values([moved.ravel().tolist() for moved in spans])
            kept += (Field(MEDIA_SPANS, "int", is_list=True),)
        types = {
            name: column.values.dtype.name if column.values.ndim == 1 else track.columns[name]
            for name, column in columns.items()
        }
        features = replace(fields, tracks=(replace(track, name=MAIN, columns=types, frame=None),), values=kept)
        super().__init__(Chunk({MAIN: columns}, values, metadata), features, parent.pad_id)
        self.tokenizer, self.tokenizer_file = parent.tokenizer, parent.tokenizer_file
        self._media, self._origins = parent.media(documents), list(parent.origins(documents))

    def media(self, documents: Selection) -> list[list[bytes]]:
        return [self._media[number] for number in numbers_of(documents)]

    def origin(self, document: int) -> Origin:
        return self._origins[document]
