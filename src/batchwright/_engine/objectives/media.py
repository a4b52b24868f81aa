"""The pictures and clips of a batch: kept whole by its rows, decoded, and joined in the order of their tokens.

Each token gets the number of the picture that it stands for. That column goes through an objective's layout like any
other, so the order is right however the objective arranges, stacks or drops its rows.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from batchwright._engine.core.documents import Documents, Pieces, Rows
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IDS, MEDIA_SPANS, Features, Track
from batchwright._engine.core.ragged import Array, group_indices
from batchwright._engine.media.decode import decode_audio, decode_image
from batchwright._engine.media.processors import MEDIA_KEYS, ChatProcessor, Processor, Whisper, restored, task_of_spec
from batchwright._engine.objectives.layout import ATTENTION_MASK, NO_ID, POSITION_IDS, block_diagonal_mask
from batchwright._engine.objectives.model import Model
from batchwright._engine.objectives.segments import Segments
from batchwright._engine.objectives.values import read_values

MEDIA_NUMBERS = "media_numbers"
_ROWS_AT_ONCE = 2**14

# From a PIL image and a NumPy generator to an image.
ImageTransform = Callable[[Any, np.random.Generator], Any]
Tensors = Mapping[str, Array]  # Of one picture or clip.


@dataclass(frozen=True)
class SpanReader:
    """Reads where the tokens of each document's pictures start and stop in one track, as `(pictures, 2)`."""

    key: str

    @classmethod
    def of(cls, track: Track) -> Self:
        return cls(track.key(MEDIA_SPANS))

    def __call__(self, store: Documents, documents: Array) -> Array:
        spans = (np.array(flat or [], np.int64).reshape(-1, 2) for flat in read_values(store, documents, self.key))
        return np.fromiter(spans, object, len(documents))


def has_image_tokens(features: Features) -> bool:
    return task_of_spec(features.processor) == ChatProcessor.task


def without_cut_images(documents: Documents, pieces: Pieces, track: str) -> Pieces:
    """Shorten each piece that holds only a part of a picture, to that picture's edge."""
    starts, stops = pieces.starts.copy(), pieces.starts + pieces.lengths
    partial = np.flatnonzero(pieces.lengths < documents.lengths(pieces.documents, track))
    all_spans = SpanReader.of(documents.features.track(track))(documents, pieces.documents[partial])
    for piece, spans in zip(partial, all_spans, strict=True):
        for start, stop in spans.tolist():
            if start < starts[piece] < stop:
                starts[piece] = stop
            if start < stops[piece] < stop:
                stops[piece] = start
    return Pieces(pieces.documents, starts, np.maximum(stops - starts, 0))


def check_images_are_whole(rows: Rows) -> None:
    """Refuse rows that hold a part of a picture, or that truncation has left empty."""
    if rows.describe()["kind"] == "concat":
        raise ArgumentError("method='concat' cuts wherever a row ends, even inside a picture; use method='best_fit'.")
    if not (rows.stats["split_documents"] or rows.stats["truncated_documents"]):
        return
    for first, track in product(range(0, len(rows), _ROWS_AT_ONCE), rows.documents.features.tracks):
        pieces = rows.locate(np.arange(first, min(first + _ROWS_AT_ONCE, len(rows))), track.name).pieces
        whole = without_cut_images(rows.documents, pieces, track.name).lengths
        if len(cut := pieces.documents[(whole != pieces.lengths) | (whole == 0)]):
            origin = rows.documents.origin(int(cut[0]))
            raise ArgumentError(
                f"A row of {rows.shape.length:,} tokens would cut a picture of {origin.file}, record {origin.record}. "
                "Raise the length, or use pack or pad with overflow='drop'."
            )


@dataclass(frozen=True)
class BatchMedia:
    """Adds the tensors of pictures or clips to one loader's batches.

    Without `decodes`, as for `show`, tokens only get their numbers. `window` is that of a model's sliding layers.
    """

    processor: Processor
    transform_image: ImageTransform | None = None
    window: int | None = None
    decodes: bool = True

    @classmethod
    def of(cls, stores: Sequence[Documents]) -> Self | None:
        """None for stores without media. The sources of a mixture agree in their processor, if they have one."""
        specs = (store.features.processor for store in stores)
        return next((cls(restored(spec)) for spec in specs if spec), None)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.processor, ChatProcessor)

    def lacks_rows(self, key: str) -> bool:
        """Whether a batch's array has no axis of rows, since a row may hold any number of pictures."""
        return self.is_chat and key.endswith(MEDIA_KEYS)

    def fitted_to(self, model: Model, *, packed: bool) -> Self:
        """Refuse a model that would not see the pictures, and take the sliding window of one that needs masks."""
        processor, config = self.processor, model.config
        if not isinstance(processor, ChatProcessor):
            return self
        if (wanted := getattr(config, "image_token_id", None)) != processor.image_token_id:
            found = "takes no pictures" if wanted is None else f"has image_token_id={wanted}"
            raise ArgumentError(
                f"The store's pictures stand at token {processor.image_token_id}, but {model.name} {found}. Use the "
                "model of the store's processor, from AutoModelForImageTextToText."
            )
        if not (packed and processor.attends_within_images):
            return self
        if (attention := model.text_config._attn_implementation) not in (None, "sdpa", "eager"):
            raise ArgumentError(
                f"Packed pictures need a mask for {model.name}, which {attention} ignores. Load it with "
                "attn_implementation='sdpa', or use pad(store)."
            )
        return replace(self, window=model.text_config.sliding_window)

    def load(self, tracks: Sequence[Segments], sources: Sequence[Rows]) -> list[Tensors]:
        """Add the column `MEDIA_NUMBERS` to the tracks, and give the tensors for each number."""
        found: list[tuple[int, int]] = []  # For each number, its segment and its index among that document's media.
        for segments in tracks:
            found += self._number(segments, len(found))
        if not self.decodes or not found:
            return []
        segments, encoded = tracks[0], dict[int, list[bytes]]()
        for source, at in group_indices(segments.sources):
            encoded |= dict(zip(at.tolist(), sources[source].documents.media(segments.documents[at]), strict=True))
        # The two sides of a pair share their pictures.
        tensors = {
            (segment, index): self._tensors(encoded[segment][index], [int(segments.noise_keys[segment]), index])
            for segment, index in dict.fromkeys(found)
        }
        return [tensors[place] for place in found]

    def _number(self, segments: Segments, first: int) -> list[tuple[int, int]]:
        """Number the media of one track from `first` on. Returns each one's segment, and its index in its document."""
        borders, found = segments.borders, list[tuple[int, int]]()
        if not self.is_chat:
            segments.columns[MEDIA_NUMBERS] = np.arange(len(borders.lengths), dtype=np.int32).repeat(borders.lengths)
            return [(segment, 0) for segment in range(len(borders.lengths))]
        numbers = segments.columns[MEDIA_NUMBERS] = np.full(borders.offsets[-1], NO_ID, np.int32)
        pieces = segments.pieces
        for segment, spans in enumerate(segments.values(SpanReader.of(segments.track))):
            for index, (start, stop) in enumerate((spans - pieces.starts[segment]).tolist()):
                if start >= 0 and stop <= pieces.lengths[segment]:  # No cut falls inside a picture.
                    numbers[borders.offsets[segment] :][start:stop] = first + len(found)
                    found.append((segment, index))
        return found

    def _tensors(self, encoded: bytes, seed: list[int]) -> Tensors:
        processor = self.processor
        if isinstance(processor, Whisper):
            return processor.tensors(decode_audio(encoded, processor.sampling_rate, processor.max_samples))
        image = decode_image(encoded)
        if self.transform_image is not None:
            image = self._transformed(image, self.transform_image(image, np.random.default_rng(seed)))
        return processor.tensors(image)

    def _transformed(self, before: Any, after: Any) -> Any:
        from PIL import Image

        if not isinstance(after, Image.Image):
            raise ArgumentError(f"transform_image returned {brief(after)}; return a PIL image.")
        processor = self.processor
        if isinstance(processor, ChatProcessor) and (
            processor.placeholder(*before.size[::-1]) != processor.placeholder(*after.size[::-1])
        ):
            raise ArgumentError(
                f"transform_image made a picture of {before.size} one of {after.size}, which needs other tokens than "
                "the store has. End it with .resize(image.size)."
            )
        return after.convert("RGB")

    def add_to(self, inputs: dict[str, Any], media: Sequence[Tensors], segment_ids: Array | None) -> dict[str, Any]:
        """Replace each lane's `MEDIA_NUMBERS` in a batch's `inputs` with the tensors.

        `segment_ids` are those of packed rows for a model, and else None.
        """
        processor = self.processor
        prefixes = [key.removesuffix(MEDIA_NUMBERS) for key in inputs if key.endswith(MEDIA_NUMBERS)]
        if not prefixes:
            raise ArgumentError("The objective leaves out the tokens of the store's media; use the default objective.")
        for prefix in prefixes:
            numbers = inputs.pop(prefix + MEDIA_NUMBERS)
            if not isinstance(processor, ChatProcessor):
                inputs |= processor.joined([None if n == NO_ID else media[n] for n in numbers.max(axis=1)])
                continue
            order = dict.fromkeys(numbers[numbers != NO_ID].tolist())
            tensors = processor.joined([media[number] for number in order]) if order else {}
            is_image = (inputs[prefix + IDS] == processor.image_token_id) & (numbers != NO_ID)
            if processor.type_key:
                tensors[processor.type_key] = is_image.astype(inputs[prefix + IDS].dtype)
            if segment_ids is not None and processor.attends_within_images:
                tensors[ATTENTION_MASK] = self._masks(segment_ids, np.where(is_image, numbers, NO_ID))
            inputs |= {prefix + key: tensor for key, tensor in tensors.items()}
        return inputs

    def with_positions(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Change `position_ids` for a model that numbers a picture's tokens in its own way."""
        processor = self.processor
        if isinstance(processor, ChatProcessor) and POSITION_IDS in inputs:
            inputs[POSITION_IDS] = processor.positions(inputs)
        return inputs

    def _masks(self, segment_ids: Array, pictures: Array) -> Any:
        """Make a mask for each kind of layer. The model's own would put the first document's pictures into all."""
        if self.window is None:
            raise ArgumentError("Packed pictures need the model's sliding window; give the loader model=model.")
        is_same_picture = block_diagonal_mask(pictures, causal=False) & (pictures != NO_ID)[:, None, None]
        allowed, places = block_diagonal_mask(segment_ids) | is_same_picture, np.arange(segment_ids.shape[1])
        masks = {"full_attention": allowed, "sliding_attention": allowed & (places[:, None] - places < self.window)}
        return {kind: np.where(mask, np.float32(0), np.finfo(np.float32).min) for kind, mask in masks.items()}


def with_transform(media: BatchMedia | None, transform: ImageTransform | None) -> BatchMedia | None:
    """Check a loader's `transform_image`."""
    if transform is None:
        return media
    if media is None or isinstance(media.processor, Whisper):
        raise ArgumentError("transform_image is for data with pictures, and this has none; leave it out.")
    try:
        inspect.signature(transform).bind(None, None)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"transform_image is {brief(transform)}; give a function of a PIL image and a NumPy generator, which "
            "returns an image."
        ) from None
    return replace(media, transform_image=transform)
