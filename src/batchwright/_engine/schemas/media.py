"""The schemas of one picture or clip a document: `image_classification` and `transcription`."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from batchwright._engine.core.counters import Count
from batchwright._engine.core.errors import ArgumentError, brief, require, warn
from batchwright._engine.core.features import IDS, LABEL, MAIN, MEDIA, Chunk, Features, Track, encode_values
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.core.unused import is_filled
from batchwright._engine.media.decode import decode_audio, measure_image
from batchwright._engine.media.processors import Processor, Whisper
from batchwright._engine.media.sources import Load
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.schemas.base import Columns, Context, Detected, Encoded, Layout, Schema, SchemaType, read_each
from batchwright._engine.schemas.cells import Record, as_text, find_column, get_field, parse_cell
from batchwright._engine.schemas.labelled import LABELS, VAGUE_LABELS
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.tokenizer.encoder import repair_surrogates

_FILES = ("file_name", "path", "file", "file_path", "url")
_IMAGES = ("image", "img", "images", "picture", "photo", "image_path", "image_url", *_FILES)
_CLIPS = ("audio", "audio_path", "audio_filepath", "audio_url", "wav", *_FILES)
_TRANSCRIPTS = ("text", "transcription", "transcript", "sentence", "normalized_text")


def cells_in(cell: Any) -> list[Any]:
    """A cell's pictures or clips: none, one or a list, which a table spells as text."""
    cell = parse_cell(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    if isinstance(cell, list | tuple) or getattr(cell, "dtype", None) == "O":
        return list(cell)
    return [cell] if is_filled(cell) else []


@dataclass(frozen=True)
class _OneMediumSchema(Schema):
    tokenises = False
    role: ClassVar[str]

    def with_media(self, record: Record, load: Load) -> Record:
        column = self.columns.roles[self.role]
        if len(cells := cells_in(get_field(record, column))) != 1:
            raise ValueError(f"column {column!r} holds {len(cells)} files, and a document has one")
        return record | {find_column(record, column): load(cells[0])}

    def _keys(self, record: Record) -> list[str]:
        return [get_field(record, self.columns.roles[self.role]).key]


class ImageClassificationSchema(_OneMediumSchema):
    """A picture and its label. The document has one token, so that it fills a row."""

    role = "image"

    def measure(self, content: bytes) -> tuple[int, ...]:
        return measure_image(content)

    def convert(self, records: Records, context: Context) -> Encoded:
        def read(record: Record) -> tuple[list[str], Any]:
            return self._keys(record), self.labels and self.labels.of_record(record, self.columns, context.counters)

        rows, numbers = read_each(records, context.counters, read)
        ids = Ragged(np.zeros(len(rows), np.uint16), np.arange(len(rows) + 1))
        values = {MEDIA: encode_values([keys for keys, _ in rows]), LABEL: encode_values([label for _, label in rows])}
        return Encoded(Chunk({MAIN: {IDS: ids}}, values), numbers)


@dataclass(frozen=True)
class TranscriptionSchema(_OneMediumSchema):
    role = "audio"

    processor: Whisper

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"frame": self.processor.transcript_ids([""])}  # It holds the language and task.

    def measure(self, content: bytes) -> tuple[int, ...]:
        return decode_audio(content, self.processor.sampling_rate, self.processor.max_samples).shape

    def convert(self, records: Records, context: Context) -> Encoded:
        column, most = self.columns.roles["text"], self.processor.max_labels

        def read(record: Record) -> tuple[list[str], list[int]]:
            if (cell := get_field(record, column)) is None:
                raise ValueError(f"column {column!r} is null, so the transcript is missing")
            text = repair_surrogates(as_text(cell, column, numbers=True), context.counters)
            if len(ids := self.processor.transcript_ids([text])[0]) > most:
                raise ValueError(f"the transcript {brief(text)} has {len(ids)} tokens, and the model takes {most}")
            context.counters.count(Count.EMPTY_REPLIES, not text.strip())
            return self._keys(record), ids

        rows, numbers = read_each(records, context.counters, read)
        ids = Ragged.from_arrays([np.array(tokens) for _, tokens in rows], np.int32)
        return Encoded(Chunk({MAIN: {IDS: ids}}, {MEDIA: encode_values([keys for keys, _ in rows])}), numbers)


def _build_image_classification(detected: Detected) -> Schema:
    processor, columns = _processor(detected), _columns(detected, "image")
    if LABEL not in columns.roles and LABEL not in detected.options.absent:
        warn("No column is known to hold the labels, so the pictures have none. Name it, as in columns={'label': ...}.")
    labels = Labels.of(detected)
    features = Features((Track(MAIN, {IDS: "uint16"}),), (labels.field,)).with_media(processor.spec)
    return ImageClassificationSchema(columns, features, labels=labels)


def _build_transcription(detected: Detected) -> Schema:
    processor = _processor(detected)
    assert isinstance(processor, Whisper)
    require("The transcription schema", "audio", "soundfile", "soxr")
    features = Features(detected.tracks([MAIN])).with_media(processor.spec)
    return TranscriptionSchema(_columns(detected, "audio"), features, processor)


def _processor(detected: Detected) -> Processor:
    if (processor := detected.options.processor) is None or processor.task != detected.name:
        example = "openai/whisper-tiny" if detected.name == "transcription" else "google/vit-base-patch16-224"
        raise ArgumentError(f"The {detected.name} schema needs the processor of a model for it, as in {example!r}.")
    return processor


def _columns(detected: Detected, role: str) -> Columns:
    """Dismiss a column that only repeats the name of each embedded file, as many datasets have."""
    columns, sample = detected.columns, detected.sample
    files = [PurePath(str(cell.get("path"))).name for cell in sample.cells(columns.roles[role]) if type(cell) is dict]
    repeats = (name for name in sample.names if [PurePath(str(cell)).name for cell in sample.cells(name)] == files)
    return replace(columns, dismissed=columns.dismissed | set(map(column_key, repeats))) if files else columns


IMAGE_CLASSIFICATION = SchemaType(
    "image_classification",
    "pictures to classify",
    _build_image_classification,
    find_layout=lambda options, sample: Layout({"image": _IMAGES}, {LABEL: (*LABELS, "cls")}, {LABEL: VAGUE_LABELS}),
)
TRANSCRIPTION = SchemaType(
    "transcription",
    "clips with their text",
    _build_transcription,
    find_layout=lambda options, sample: Layout({"audio": _CLIPS, "text": _TRANSCRIPTS}),
)
