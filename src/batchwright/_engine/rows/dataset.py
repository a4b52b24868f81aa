"""`Dataset`, and what all ways of making rows share: their identity, and what happens to long documents."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from batchwright._engine.core.collate import kept_stretches, longest_first, rounded_up
from batchwright._engine.core.documents import (
    Documents,
    Parts,
    Pieces,
    RowPieces,
    RowShape,
    Selection,
    Side,
    numbers_at,
)
from batchwright._engine.core.errors import ArgumentError, check_choice, counted, warn
from batchwright._engine.core.features import FIRST_LENGTH, IDS, LOSS_MASK, MAIN, Frame, decode_values
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.objectives.causal import count_targets
from batchwright._engine.objectives.media import check_images_are_whole, has_image_tokens, without_cut_images
from batchwright._engine.store.store import Store, documents_of

Keep = Literal["start", "end"]
OverflowChoice = Literal["split", "truncate", "drop", "error"]

# Plans are made for this many documents at a time. It decides data order, so it may never change.
GROUP_DOCUMENTS = 2**20
_MASK_TOKENS_AT_ONCE = 2**24
_SAMPLED_DOCUMENTS = 16
_PLAIN = RowShape(packed=False, length=None)


class Dataset:
    """Rows planned over a `store`, as made by `pack` and `pad`."""

    def __init__(self, store: Store, rows: "PlannedRows") -> None:
        if has_image_tokens(rows.documents.features):
            check_images_are_whole(rows)
        self.store, self._rows = store, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{self.describe()['kind']} dataset of {len(self):,} rows>"

    @property
    def stats(self) -> dict[str, Any]:
        """Rows, tokens, and all that was split, cut or dropped."""
        return self._rows.stats

    @property
    def fingerprint(self) -> str:
        """A hash of `describe()`, by which a loader's state knows its data."""
        return self._rows.fingerprint

    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""
        return self._rows.describe()


def rows_of(dataset: Dataset) -> "PlannedRows":
    return dataset._rows


def replanned(dataset: Dataset, documents: Array) -> Dataset:
    """Plan rows over some of a dataset's documents, with the same settings."""
    store, rows = dataset.store.select(documents), dataset._rows
    return Dataset(store, type(rows)(documents_of(store), rows.shape, rows.overflow, **rows.options))


class PlannedRows(ABC):
    """Says which pieces of which documents each row holds. `options` are a subclass's arguments that were given."""

    kind: ClassVar[str]
    account: "Account"
    blocks: Array | None = None  # With `block_tokens`: the first row of each block, and then their end.
    neighbourhood: float = 1  # Neighbouring rows draw on about so many consecutive documents.

    def __init__(self, documents: Documents, shape: RowShape, overflow: "Overflow", **options: Any) -> None:
        self.documents, self.shape, self.overflow = documents, shape, overflow
        self.options = {name: value for name, value in options.items() if value is not None}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, rows: Array, track: str) -> RowPieces: ...

    def rows_holding(self, document: int) -> Array:
        """Find a document's rows by bisection, which needs rows that keep the documents in order."""

        def documents_in(row: int) -> list[int]:
            located = (self.locate(np.array([row]), track.name) for track in self.documents.features.tracks)
            return [number for found in located for number in found.pieces.documents.tolist()]

        first = bisect_left(range(len(self)), document, key=lambda row: max(documents_in(row)))
        stop = bisect_right(range(len(self)), document, first, key=lambda row: min(documents_in(row)))
        # An empty or dropped document may lie between two others of one row.
        return np.arange(first, stop if first < stop and document in documents_in(first) else first)

    @cached_property
    def frames(self) -> dict[str, Frame]:
        if self.overflow.choice != "truncate" or not self.account.truncated_documents:
            return {}
        found = {track.name: frame_of(self.documents, track.name) for track in self.documents.features.tracks}
        frames = {track: frame for track, frame in found.items() if frame}
        check_frames_fit(frames.values(), self.overflow.length)
        return frames

    def parts(self, pieces: Pieces, track: str) -> Parts | None:
        if track not in self.frames:
            return None
        return _framed_parts(self.documents, pieces, track, self.frames[track], self.overflow)

    def describe(self) -> dict[str, Any]:
        shape, overflow = self.shape, self.overflow
        settings: dict[str, Any] = {"length": shape.length, "overflow": overflow.choice}
        if overflow.choice == "truncate":
            settings["keep"] = overflow.keep
        if not shape.packed:
            settings |= {"multiple_of": shape.multiple_of, "side": shape.side, "fixed": shape.fixed}
        for name in ("group_rows", "context", "segment_multiple"):
            if getattr(shape, name) != getattr(_PLAIN, name):  # So that all other rows keep their fingerprints.
                settings[name] = getattr(shape, name)
        child = {"kind": "store", "fingerprint": self.documents.fingerprint}
        return {"kind": self.kind, "version": 1, "settings": settings | self.options, "children": [child]}

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(self.describe())

    @cached_property
    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {"rows": len(self), "documents": len(self.documents), **self.account._asdict()}
        if self.shape.packed:
            slots = len(self) * self.overflow.length
            stats |= {"padding_tokens": slots - stats["tokens"], "fill": stats["tokens"] / max(slots, 1)}
        return stats


class Account(NamedTuple):
    """The tokens that are delivered, and all that is not. Saved plans hold these numbers in this order."""

    tokens: int = 0
    empty_documents: int = 0
    split_documents: int = 0
    truncated_documents: int = 0
    truncated_tokens: int = 0
    truncated_without_targets: int = 0
    dropped_documents: int = 0
    dropped_tokens: int = 0

    @classmethod
    def total(cls, accounts: Iterable[Iterable[int]]) -> "Account":
        return cls(*(int(sum(counts)) for counts in zip(*accounts, strict=True)))


@dataclass(frozen=True)
class Overflow:
    """What happens to a document that is longer than `length`.

    With `shares_row`, a document's two tracks lie in one row, where each is padded to a `multiple` of tokens.
    """

    length: int
    choice: OverflowChoice
    keep: Keep
    shares_row: bool = False
    multiple: int = 1

    def __post_init__(self) -> None:
        check_choice("overflow", self.choice, ("split", "truncate", "drop", "error"))
        check_choice("keep", self.keep, ("start", "end"))

    def measure(self, documents: Documents, group: Selection) -> Array:
        """The lengths that must fit a row."""
        if not self.shares_row:
            return longest_lengths(documents, group)
        first, second = self._shared_lengths(documents, group)
        lengths: Array = first + second
        return lengths

    def refuse_if_asked(self, documents: Documents) -> None:
        if self.choice != "error":
            return
        count, longest, longest_document = 0, 0, 0
        for group, lengths in groups(documents, self.measure):
            count += int(np.count_nonzero(lengths > self.length))
            if lengths.max() > longest:
                longest, longest_document = int(lengths.max()), group[lengths.argmax()]
        if count:
            origin = documents.origin(longest_document)
            may_split = documents.features.is_single and all(field.column for field in documents.features.values)
            raise ArgumentError(
                f"{count:,} of {counted(len(documents), 'document')} exceed the row length of {self.length:,}. "
                f"The longest has {longest:,} tokens ({origin.file}, record {origin.record}). Raise the length, or "
                "choose overflow='drop', overflow='truncate' (with keep='start' or 'end')"
                + (" or overflow='split'." if may_split else ".")
            )

    def kept(self, lengths: Array) -> Array:
        """How many tokens of each document are delivered."""
        if self.choice == "truncate":
            return np.minimum(lengths, self.length)
        return np.where(lengths > self.length, 0, lengths) if self.choice == "drop" else lengths

    def cut(self, documents: Documents, numbers: Array, track: str) -> Pieces:
        """The delivered part of each text of these documents."""
        texts = texts_of(documents, numbers, track)
        lengths, kept = texts.lengths, self.kept(texts.lengths)
        if self.shares_row and self.choice == "truncate":
            first, second = (side // self.multiple for side in self._shared_lengths(documents, numbers))
            rooms = longest_first(first, second, self.length // self.multiple)
            kept = np.minimum(lengths, rooms[track != documents.features.tracks[0].name] * self.multiple)
        pieces = Pieces(texts.documents, texts.starts + lengths - kept if self.keep == "end" else texts.starts, kept)
        may_cut_images = self.choice == "truncate" and has_image_tokens(documents.features)
        return without_cut_images(documents, pieces, track) if may_cut_images else pieces

    def account(self, documents: Documents, group: Selection, longest: Array) -> Account:
        """Count what is delivered and lost of a group of documents, whose `measure` is `longest`."""
        tracks, long = documents.features.tracks, np.flatnonzero(longest > self.length)
        lengths = [longest] if len(tracks) == 1 else [documents.lengths(group, track.name) for track in tracks]
        tokens = sum(int(side.sum()) for side in lengths)
        account = Account(tokens, empty_documents=len(longest) - int(np.count_nonzero(longest)))
        if self.choice == "drop":
            lost = sum(int(side[long].sum()) for side in lengths)
            return account._replace(tokens=tokens - lost, dropped_documents=len(long), dropped_tokens=lost)
        if self.choice == "truncate":
            numbers = numbers_at(group, long)
            kept = sum(int(self.cut(documents, numbers, track.name).lengths.sum()) for track in tracks)
            lost = sum(int(side[long].sum()) for side in lengths) - kept
            return account._replace(
                tokens=tokens - lost,
                truncated_documents=len(long),
                truncated_tokens=lost,
                truncated_without_targets=self._count_without_targets(documents, numbers),
            )
        return account._replace(split_documents=len(long))

    def _shared_lengths(self, documents: Documents, group: Selection) -> list[Array]:
        return [rounded_up(documents.lengths(group, track.name), self.multiple) for track in documents.features.tracks]

    def _count_without_targets(self, documents: Documents, numbers: Array) -> int:
        is_bare = np.zeros(len(numbers), bool)
        at_once = max(_MASK_TOKENS_AT_ONCE // self.length, 1)
        for track in (track for track in documents.features.tracks if track.has_loss_mask):
            for first in range(0, len(numbers), at_once):
                kept = self.cut(documents, numbers[first : first + at_once], track.name)
                mask = documents.read_pieces(kept, track.name, {LOSS_MASK: "bool"})[LOSS_MASK]
                is_bare[first : first + at_once] |= count_targets(mask.offsets, mask.values) == 0
        return int(is_bare.sum())


def warn_of_losses(account: Account, length: int) -> None:
    losses = {
        "Dropped": (account.dropped_documents, account.dropped_tokens),
        "Truncated": (account.truncated_documents, account.truncated_tokens),
    }
    for verb, (documents, tokens) in losses.items():
        if documents:
            message = (
                f"{verb} {counted(documents, 'document')} longer than {length:,}, losing {counted(tokens, 'token')}."
            )
            if bare := account.truncated_without_targets:
                message += f" That leaves {bare:,} with no target; try the other keep=, or overflow='drop'."
            warn(message)


def longest_lengths(documents: Documents, group: Selection) -> Array:
    """A document is as long as its longest text."""
    longest, *others = (_longest_texts(documents, group, track.name) for track in documents.features.tracks)
    for lengths in others:
        np.maximum(longest, lengths, out=longest)
    return longest


def _longest_texts(documents: Documents, group: Selection, track: str) -> Array:
    if (listed := listed_lengths(documents, group, track)) is None:
        return documents.lengths(group, track)
    longest = np.zeros(len(listed), np.int64)
    np.maximum.at(longest, np.arange(len(listed)).repeat(listed.lengths), listed.values)
    return longest


def listed_lengths(documents: Documents, group: Selection, track: str) -> Ragged | None:
    """The lengths of each document's texts, if the track holds a list of texts back to back."""
    if (name := documents.features.lengths_field(track)) is None:
        return None
    return Ragged.from_lists(decode_values(documents.values(group, name)) if len(group) else [], np.int64)


def texts_of(documents: Documents, numbers: Array, track: str) -> Pieces:
    """These documents' whole texts: one each, or all of a list."""
    if (listed := listed_lengths(documents, numbers, track)) is None:
        return Pieces(numbers, np.zeros_like(numbers), documents.lengths(numbers, track))
    before = offsets_of(listed.values)
    starts = before[:-1] - before[listed.offsets[:-1]].repeat(listed.lengths)
    return Pieces(numbers.repeat(listed.lengths), starts, listed.values)


def groups(
    documents: Documents, measure: Callable[[Documents, Selection], Array] = longest_lengths
) -> Iterator[tuple[range, Array]]:
    """All documents in groups that fit memory, each with its lengths."""
    for first in range(0, len(documents), GROUP_DOCUMENTS):
        group = range(first, min(first + GROUP_DOCUMENTS, len(documents)))
        yield group, measure(documents, group)


def check_frames_fit(frames: Iterable[Frame], length: int) -> None:
    added = max((frame.opening + frame.middle + frame.closing for frame in frames), default=0)
    if length <= added:
        raise ArgumentError(
            f"max_length is {length}, but the tokenizer adds {added} tokens of its own, so no text would be left. "
            "Raise max_length."
        )


def frame_of(documents: Documents, track: str) -> Frame | None:
    """The special tokens around each text, which truncation keeps as a tokenizer's does.

    A store of plain texts records none, but its documents show those of an encoder's tokenizer, as BERT's or T5's.
    The EOS that `prepare` appends for a causal model is no frame: a text that was cut has not ended.
    """
    features = documents.features
    if has_image_tokens(features):
        return None  # Its template prints all control tokens.
    if (frame := features.track(track).frame) or track != MAIN or features.has_loss_mask:
        return frame
    if documents.tokenizer_file is None:
        return None
    added = msgspec.json.decode(documents.tokenizer_file.read_bytes(), type=dict[str, msgspec.Raw])["added_tokens"]
    ids = {token["content"]: token["id"] for token in msgspec.json.decode(added)}
    closing = {ids.get("[SEP]"), ids.get("</s>") if "<mask>" in ids or "<extra_id_0>" in ids else None}
    numbers = np.arange(min(len(documents), _SAMPLED_DOCUMENTS))
    lengths = documents.lengths(numbers, MAIN)
    numbers, lengths = numbers[lengths > 0], lengths[lengths > 0]

    def found_at(places: Array) -> set[int]:
        pieces = Pieces(numbers, places, np.ones_like(numbers))
        return set(documents.read_pieces(pieces, MAIN, {IDS: features.track(MAIN).columns[IDS]})[IDS].values.tolist())

    if not len(numbers) or not found_at(lengths - 1) <= closing:
        return None
    return Frame(int(found_at(lengths * 0) <= {ids.get("[CLS]"), ids.get("<s>")}), 1)


def _framed_parts(documents: Documents, pieces: Pieces, track: str, frame: Frame, overflow: Overflow) -> Parts | None:
    """The stretches that each truncated piece keeps: its special tokens stay, and a pair's longer text is cut first."""
    texts = _texts_holding(documents, pieces, track)
    long = np.flatnonzero(texts.lengths > overflow.length)
    if not len(long):
        return None
    first = None
    if any(field.name == FIRST_LENGTH for field in documents.features.values):
        first = np.array(decode_values(documents.values(pieces.documents[long], FIRST_LENGTH)))
    side: Side = "right" if overflow.keep == "start" else "left"
    starts, lengths = kept_stretches(frame, texts.lengths[long], first, overflow.length, side)
    return Parts(long, starts + texts.starts[long, None], lengths)


def _texts_holding(documents: Documents, pieces: Pieces, track: str) -> Pieces:
    if documents.features.lengths_field(track) is None:
        return texts_of(documents, pieces.documents, track)
    texts, span = texts_of(documents, np.unique(pieces.documents), track), 2**31
    starts = texts.documents * span + texts.starts
    return texts[starts.searchsorted(pieces.documents * span + pieces.starts, "right") - 1]
