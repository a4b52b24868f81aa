"""`show`: documents, rows and batches as text, marked by what the model is trained on."""

import codecs
import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, pairwise
from typing import Any, TextIO

import msgspec
import numpy as np

from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS
from batchwright._engine.core.documents import Origin
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, check_integer, counted, printable
from batchwright._engine.core.features import IDS, LABEL, LOSS_MASK, MEDIA_SPANS, TOKEN_TYPES
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.loader.batches import Batch
from batchwright._engine.loader.loader import Loader, numpy_copy, recipe_of, set_recipe
from batchwright._engine.media.processors import Whisper, task_of_spec
from batchwright._engine.objectives import objective_of
from batchwright._engine.objectives.base import Shown
from batchwright._engine.objectives.layout import DOCUMENT_IDS, NO_ID, SEGMENT_IDS, SOURCE_IDS, prefix_of
from batchwright._engine.objectives.media import MEDIA_NUMBERS
from batchwright._engine.order.mixture import Mixture, datasets_of
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.tokenizer.spec import BYTES, unknown_id

_SHOWN = 3
_LEGEND = "⟦targets⟧  ⟪control tokens⟫  ↵ ends a line of the text"
_MASK_LEGEND = "⦃a mask's name: what it covers⦄"
_MOST_WEIGHTS = 4
_BOLD, _DIM = "\x1b[1m", "\x1b[2m"
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
# Text that holds one of our marks must not pass for one.
_ESCAPED_MARKS = {ord(mark): mark.encode("unicode_escape").decode() for mark in "⟦⟧⟪⟫⦃⦄↵"}


@dataclass(frozen=True, slots=True)
class Phrase:
    """Text with one set of marks. `omitted` tokens, if any, stand in its place. `masks` names those that cover it."""

    text: str
    target: bool = False
    control: bool = False
    omitted: int = 0
    masks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class SegmentView:
    title: str
    origin: Origin
    tokens: int
    targets: int
    phrases: list[Phrase]
    masked: dict[str, int] = field(default_factory=dict)
    pictures: Sequence[bytes] = ()


@dataclass(frozen=True, slots=True)
class RowView:
    segments: list[SegmentView]
    padding_before: int = 0
    padding_after: int = 0
    source: str = ""


def show(
    data: Store | Dataset | Mixture | Loader,
    indices: int | Iterable[int] | None = None,
    *,
    max_tokens: int | None = 400,
    color: bool | None = None,
    file: TextIO | None = None,
) -> None:
    """Print documents, rows or batches as text, with targets, masks, labels, borders and padding marked.

    Args:
        data: A store, for its documents. A dataset or a mixture, for its rows, unshuffled. A `Loader`, for this rank's
            rows of its batches, as its objective makes them. The loader does not move.
        indices: Which of them. The default is the first three documents or rows, or a loader's next batch.
        max_tokens: A longer document is shown by its two ends.
        color: The marks need none. It is on by default in a terminal.
        file: Where to print, in place of standard output.

    Examples:
        >>> show(pack(store, 512), [0, -1])
    """
    if not isinstance(data, Store | Dataset | Mixture | Loader):
        raise ArgumentError(f"data is {brief(data)}; give a store, a Loader, or what pack, pad or mix returned.")
    file = file or sys.stdout
    if color is None:
        color = file.isatty() and not os.environ.get("NO_COLOR")
    limit = None if max_tokens is None else check_integer("max_tokens", max_tokens)
    if indices is None and isinstance(data, Loader):
        indices = min(data.step, len(data) - 1)
    elif indices is None:
        indices = range(_SHOWN if isinstance(data, Mixture) else min(_SHOWN, len(data)))
    given = indices if isinstance(indices, Iterable) else [indices]
    views = _views(data, [check_integer("index", index, minimum=None) for index in given], limit)
    has_masks = any(segment.masked for _, view in views for segment in view.segments)
    lines = [_styled(f"{_LEGEND}  {_MASK_LEGEND}" if has_masks else _LEGEND, _DIM, color)]
    for title, view in views:
        note = f" from {brief(view.source)}" if view.source else ": filler" * (not view.segments)
        heading = [_styled(f"═══ {title}{note} ═══", _BOLD, color)] if title else []
        lines += ["", *heading, *_lines(view, color)]
    encoding = file.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=file)


def _views(
    data: Store | Dataset | Mixture | Loader, indices: list[int], limit: int | None
) -> list[tuple[str, RowView]]:
    """A title and a view for each of the documents or rows."""
    if isinstance(data, Store):
        decoder = Decoder(data, limit)
        return [("", decoder.document(index)) for index in indices]
    if isinstance(data, Loader):
        viewer = BatchViewer(data, limit)
        return [(f"batch {step}, row {row}", view) for step in indices for row, view in enumerate(viewer.rows(step))]
    return [(f"row {index}", view) for index, view in zip(indices, row_views(data, indices, limit), strict=True)]


def _lines(view: RowView, color: bool) -> Iterator[str]:
    if view.padding_before:
        yield _styled(f"── padding: {counted(view.padding_before, 'token')}", _DIM, color)
    for segment in view.segments:
        place = f"{printable(segment.origin.file, keep='')}:{segment.origin.record}"
        sizes = f"{counted(segment.tokens, 'token')}, {counted(segment.targets, 'target')}"
        sizes += "".join(f", {count:,} in {printable(name, keep='')}" for name, count in segment.masked.items())
        yield _styled(f"── {segment.title}: {sizes} ({place})", _BOLD, color)
        text = _marked_text(segment.phrases, color)
        # The bar keeps a line of text from passing for a border.
        yield "│ " + text.replace("\n", "↵\n│ ")
    if view.padding_after:
        yield _styled(f"── padding: {counted(view.padding_after, 'token')}", _DIM, color)


def in_one_line(phrases: Iterable[Phrase]) -> str:
    return _marked_text(phrases, color=False).replace("\n", "↵")


def _marked_text(phrases: Iterable[Phrase], color: bool) -> str:
    return "".join(_marked(phrase, color) for phrase in phrases).replace("⟧⟦", "")


def _marked(phrase: Phrase, color: bool) -> str:
    if phrase.omitted:
        return f"⟪… {counted(phrase.omitted, 'token')} not shown …⟫"
    text = printable(phrase.text).translate(_ESCAPED_MARKS)
    if phrase.control:
        text = f"⟪{text}⟫"
    if phrase.masks:
        text = f"⦃{printable(', '.join(phrase.masks)).translate(_ESCAPED_MARKS)}: {text}⦄"
    return f"⟦{_styled(text, _GREEN, color)}⟧" if phrase.target else _styled(text, _DIM, color and not phrase.masks)


def _styled(text: str, style: str, color: bool) -> str:
    return f"{style}{text}{_PLAIN}" if color else text


def row_views(data: Dataset | Mixture, indices: list[int], max_tokens: int | None) -> list[RowView]:
    """View a dataset's rows, or those of a mixture with its sources unshuffled."""
    count = len(data) if isinstance(data, Dataset) else max(indices, default=0) + 1
    for index in indices:
        if not (-count if isinstance(data, Dataset) else 0) <= index < count:
            size = f"the data has {count:,}" if isinstance(data, Dataset) else "a mixture has endless rows"
            raise BatchIndexError(f"There is no row {index}: {size}, numbered from 0.")
    if not indices:
        return []
    viewer = BatchViewer(Loader(data, 1, steps=count, shuffle=False, rank=0, world_size=1), max_tokens)
    return [viewer.rows(index)[0] for index in indices]


class BatchViewer:
    """Views the rows of a loader's batches, decoded from the very arrays that it builds."""

    def __init__(self, loader: Loader, max_tokens: int | None) -> None:
        self._loader = numpy_copy(loader)
        recipe, datasets = recipe_of(self._loader), datasets_of(loader.data)
        self._objective = objective = copy.copy(recipe.objective)
        objective.media = objective.media and replace(objective.media, decodes=False)
        set_recipe(self._loader, replace(recipe, objective=objective, own_inputs=lambda batch: {"batch": batch}))
        self._decoder = cache(lambda source: Decoder(datasets[source].store, max_tokens))

    def rows(self, step: int) -> list[RowView]:
        """View this rank's rows at a step. A filler row has no segments."""
        batch: Batch = Loader.__getitem__(self._loader, step)["batch"]  # A subclass may wrap its batches.
        return [self._row(batch, row) if is_real else RowView([]) for row, is_real in enumerate(batch.row_mask)]

    def _row(self, batch: Batch, row: int) -> RowView:
        source = self._loader.source_names[batch.row_values[SOURCE_IDS][row]]
        segments = [view for lane in batch.borders for view in self._segments(batch, row, lane, self._decoder(source))]
        is_padding = batch.arrays[prefix_of(next(iter(batch.borders))) + SEGMENT_IDS][row] == 0
        before = int(is_padding.argmin())
        return RowView(segments, before, int(is_padding.sum()) - before, source)

    def _segments(self, batch: Batch, row: int, lane: str, decoder: "Decoder") -> Iterator[SegmentView]:
        objective, prefix = self._objective, prefix_of(lane)
        arrays = {
            key.removeprefix(prefix): array[row]
            for key, array in batch.arrays.items()
            if objective.lane_of(key) == lane
        }
        numbers, values = arrays[SEGMENT_IDS], {key: array[row] for key, array in batch.row_values.items()}
        if objective.depth(lane):
            numbers = numbers * np.arange(1, len(numbers) + 1)[:, None]
        for number in np.unique(numbers[numbers > 0]).tolist():
            columns = {key: array[numbers == number] for key, array in arrays.items()}
            if LOSS_WEIGHTS in columns and objective.causal and objective.shift:
                columns[LOSS_WEIGHTS] = np.roll(columns[LOSS_WEIGHTS], 1)  # Back to the targets' own places.
            for shown in objective.show(lane, number, values | columns):
                yield decoder.segment(int(columns[DOCUMENT_IDS][0]), shown, columns)


class Decoder:
    """Turns a store's tokens into phrases. It shows the ids themselves where the store has no tokenizer."""

    def __init__(self, store: Store, max_tokens: int | None = None) -> None:
        self._store, self._max_tokens = store, max_tokens
        documents = documents_of(store)
        self._features = documents.features
        self._is_bytes = bool(store.tokenizer and store.tokenizer.vocabulary_hash == BYTES.vocabulary_hash)
        self._objective = objective_of(self._features)
        columns = {name: kind for track in self._features.tracks for name, kind in track.columns.items()}
        hidden = LOSS_MASK, *self._objective.stored_for_itself
        self._mask_names = [
            name
            for name, kind in columns.items()
            if name not in hidden and not np.dtype(kind).shape and (kind == "bool" or name.endswith("_mask"))
        ]
        hidden = IDS, TOKEN_TYPES, LOSS_WEIGHTS, *hidden, *self._mask_names
        self._other_columns = [name for name in columns if name not in hidden]
        self._backend: Any = None
        self.unknown_id: int | None = None
        self.control_tokens = {256: "<eos>", 257: "<pad>"} if self._is_bytes else {}
        if documents.tokenizer_file is not None:
            from tokenizers import Tokenizer

            self._backend = Tokenizer.from_file(str(documents.tokenizer_file))
            added = self._backend.get_added_tokens_decoder().items()
            self.control_tokens = {number: token.content for number, token in added if token.special}
            unknown = unknown_id(msgspec.json.decode(documents.tokenizer_file.read_bytes()))
            ends = (store.tokenizer.eos_id, store.tokenizer.bos_id) if store.tokenizer else ()
            self.unknown_id = None if unknown in ends else unknown

    def document(self, index: int) -> RowView:
        """View a stored document, with a segment for each of its texts."""
        document, segments = self._store[index], []
        for track in self._features.tracks:
            shown = self._objective.show_stored(self._features, track, document)
            columns = {name: document[track.key(name)] for name in track.columns}
            if self._features.processor:
                numbers = columns[MEDIA_NUMBERS] = np.full(len(shown.ids), NO_ID)
                spans = document.get(track.key(MEDIA_SPANS), [0, len(numbers)])
                for number, (start, stop) in enumerate(np.array(spans, np.int64).reshape(-1, 2)):
                    numbers[start:stop] = number
            lengths_field = self._features.lengths_field(track.name)
            for start, stop in pairwise(offsets_of(document[lengths_field] if lengths_field else [len(shown.ids)])):
                text = replace(shown, ids=shown.ids[start:stop], targets=shown.targets[start:stop])
                of_text = {name: column[start:stop] for name, column in columns.items()}
                segments.append(self.segment(index % len(self._store), text, of_text))
        return RowView(segments)

    def excerpt(self, document: int, track: str, start: int, length: int, margin: int) -> list[Phrase]:
        """Decode some tokens, marked as targets are, with up to `margin` others on each side."""
        ids = self._store[document][documents_of(self._store).features.track(track).key(IDS)]
        places = np.arange(max(start - margin, 0), min(start + length + margin, len(ids)))
        return self._phrases(ids[places], (start <= places) & (places < start + length))

    def segment(self, document: int, shown: Shown, columns: Mapping[str, Array]) -> SegmentView:
        """View some tokens. Of their `columns`, masks and weights are marked, and others are named in the title."""
        ids, targets, origin = shown.ids, shown.targets, self._store.origin(document)
        title = f"document {document} {shown.part}".rstrip()
        if not shown.is_text:
            return SegmentView(title, origin, len(ids), len(ids), self._single_tokens(ids))
        masks = {name: columns[name] != 0 for name in self._mask_names if name in columns} | dict(shown.marks)
        if LOSS_WEIGHTS in columns:
            masks |= _weight_marks(columns[LOSS_WEIGHTS], targets)
        is_clip = task_of_spec(self._features.processor) == Whisper.task
        pictures = None if is_clip else columns.get(MEDIA_NUMBERS)
        printed, marked = _with_image_marks(ids, pictures)

        def phrases_of(part: slice) -> list[Phrase]:
            places = printed[part]
            return self._phrases(marked[places], targets[places], {name: mask[places] for name, mask in masks.items()})

        limit = self._max_tokens
        if limit is None or len(printed) <= limit:
            phrases = phrases_of(slice(None))
        else:
            # Both ends stay, since that is where masks and EOS go wrong.
            head, tail = limit // 2, len(printed) - (limit - limit // 2)
            gap = Phrase("", omitted=int(printed[tail] - printed[head]))
            phrases = [*phrases_of(slice(head)), gap, *phrases_of(slice(tail, None))]
        title += ", with a clip" * is_clip + self._values_in_words(document)
        if others := [printable(name, keep="") for name in self._other_columns if name in columns]:
            title += f", with {', '.join(others)}"
        masked = {name: int(mask.sum()) for name, mask in masks.items()}
        encoded = documents_of(self._store).media(np.array([document]))[0] if (marked < 0).any() else []
        return SegmentView(title, origin, len(ids), int(targets.sum()), phrases, masked, encoded)

    def _values_in_words(self, document: int) -> str:
        # Tags are marked on their words.
        named = (DESIRABLE, *([LABEL] if self._objective.has_row_mask else []))
        names = [value.name for value in self._features.values if value.column or value.name in named]
        stored = self._store[document] if names else {}
        words = (f"no {name}" if stored[name] is None else f"{name} {brief(stored[name])}" for name in names)
        return "".join(f", {printable(text, keep='')}" for text in words)

    def _single_tokens(self, ids: Array) -> list[Phrase]:
        """Decode each token alone, as a target, with spaces between them."""
        first = ids[: self._max_tokens]
        tokens = (self._phrases(token, np.ones(1, bool)) for token in first[:, None])
        phrases = [phrase for token in tokens for phrase in (*token, Phrase(" "))][:-1]
        return phrases if len(first) == len(ids) else [*phrases, Phrase("", omitted=len(ids) - len(first))]

    def _phrases(self, ids: Array, targets: Array, masks: Mapping[str, Array] | None = None) -> list[Phrase]:
        numbers: list[int] = ids.tolist()
        texts, phrases = list(self._texts(ids.clip(0).tolist())), []
        images = {number: "image" if number == -1 else f"image: {-number:,} tokens" for number in numbers if number < 0}
        controls = self.control_tokens | images

        def marks(place: int) -> tuple[bool, bool, tuple[str, ...]]:
            covering = tuple(name for name, mask in masks.items() if mask[place]) if masks else ()
            return bool(targets[place]), numbers[place] in controls, covering

        for (target, control, covering), places in groupby(range(len(numbers)), marks):
            if control:
                phrases += [Phrase(controls[numbers[at]], target, True, masks=covering) for at in places]
            else:
                phrases.append(Phrase("".join(texts[at] for at in places), target, masks=covering))
        return phrases

    def _texts(self, ids: list[int]) -> Iterator[str]:
        """Decode each token. A character of several tokens belongs to its last."""
        if self._backend is not None:
            from tokenizers.decoders import DecodeStream

            stream = DecodeStream(skip_special_tokens=False)
            return (stream.step(self._backend, number) or "" for number in ids)
        if self._is_bytes:
            utf8 = codecs.getincrementaldecoder("utf-8")("replace")
            return (utf8.decode(bytes([number])) if number < 256 else "" for number in ids)
        return (f"{' ' * (place > 0)}{number}" for place, number in enumerate(ids))


def _with_image_marks(ids: Array, pictures: Array | None) -> tuple[Array, Array]:
    """Choose the places to print, one for each picture. Also gives the ids, with minus its count of tokens there."""
    marked, is_printed = ids.astype(np.int64), np.ones(len(ids), bool)
    for number in () if pictures is None else np.unique(pictures[pictures != NO_ID]):
        places = np.flatnonzero(pictures == number)
        marked[places[0]], is_printed[places[1:]] = -len(places), False
    return np.flatnonzero(is_printed), marked


def _weight_marks(weights: Array, targets: Array) -> dict[str, Array]:
    """Mark the targets whose weight is not 1. Many different weights get one mark."""
    is_weighted = targets & (weights != 1)
    distinct = np.unique(weights[is_weighted]).tolist()
    if len(distinct) > _MOST_WEIGHTS:
        return {f"weights {distinct[0]:g} to {distinct[-1]:g}": is_weighted}
    return {f"weight {weight:g}": is_weighted & (weights == weight) for weight in distinct}
