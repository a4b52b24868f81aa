"""Chats, pairs and prompts with pictures: the same schemas, which also say where each picture's tokens stand."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from batchwright._engine.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.chat.images import ImageChatEncoder, Picture, pictures_of, with_marks, with_pictures
from batchwright._engine.chat.messages import Conversation
from batchwright._engine.chat.reading import as_messages
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import IDS, LOSS_MASK, MEDIA, MEDIA_SPANS, Chunk, encode_values
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.core.unused import is_filled, is_media
from batchwright._engine.media.decode import measure_image
from batchwright._engine.media.processors import ChatProcessor
from batchwright._engine.media.sources import Load, Medium, inner_key, pretend_to_load
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.schemas.base import IMAGES, Context, Detected, Encoded, Roles, Schema
from batchwright._engine.schemas.cells import Record, Sample, find_column, optional_field
from batchwright._engine.schemas.chat import ChatDraft, ChatPairSchema, ChatPromptSchema, ChatSchema, LabelledChatSchema
from batchwright._engine.schemas.media import cells_in

_NAMES = ("images", "image")
_VAGUE_NAMES = ("img", "image_path", "image_paths", "image_url", "image_urls", "picture", "file_name", "file_names")
_ROLES_OF_MESSAGES = ("messages", "prompt", "completion", "chosen", "rejected", "history")


def with_images(schema: Schema, detected: Detected, column: str | None) -> Schema:
    """The form of a schema of chats that takes pictures. `column` is the one that the user named for them."""
    if type(schema) not in _WITH_IMAGES:
        return schema
    sample, columns, processor = Sample(detected.records), schema.columns, detected.options.processor
    assert isinstance(processor, ChatProcessor)
    absent = detected.options.absent
    usual = [] if IMAGES in absent else [name for name in _NAMES if name not in absent]
    vague = [name for name in _VAGUE_NAMES if usual and name not in absent and any(map(is_media, sample.cells(name)))]
    if column := column or next(filter(sample.cells, [*usual, *vague]), None):
        columns = replace(columns, roles=columns.roles | {IMAGES: column})
    else:
        columns = replace(columns, late=columns.late | dict.fromkeys(map(column_key, usual), IMAGES))
    given = {each.name: getattr(schema, each.name) for each in fields(schema)}
    given |= {"columns": columns, "features": schema.features.with_media(processor.spec, has_spans=True)}
    return _WITH_IMAGES[type(schema)](**given, processor=processor)


@dataclass(frozen=True)
class ImageChatSchema(ChatSchema):
    processor: ChatProcessor = field(kw_only=True)

    def with_media(self, record: Record, load: Load) -> Record:
        def load_part(part: dict[str, Any]) -> Picture | None:
            return _picture(load(part)) if inner_key(part) else None

        roles, loaded = self.columns.of(record), dict(record)
        for name in {find_column(record, roles[role]) for role in _ROLES_OF_MESSAGES if role in roles} - {None}:
            messages = as_messages(record[name]) if isinstance(record[name], str) else record[name]
            marked = with_marks(messages, load_part)
            if not isinstance(record[name], str) or marked != messages:
                loaded[name] = marked
        if IMAGES in roles and (name := find_column(record, roles[IMAGES])) is not None:
            loaded[name] = list(map(load, cells_in(record[name])))
        return loaded

    def measure(self, content: bytes) -> tuple[int, ...]:
        size = measure_image(content)
        try:
            self.processor.placeholder(*size)
        except ValueError as error:
            raise ValueError(f"has {size[1]} x {size[0]} pixels, which the processor refuses: {error}") from None
        return size

    def has_weights(self, sample: Sample) -> bool:
        records = []
        for record in sample.records:
            with suppress(ValueError, RecursionError):  # The job rejects this record, with its place.
                records.append(self.with_media(record, pretend_to_load))
        return super().has_weights(Sample(records))

    def convert(self, records: Records, context: Context) -> Encoded:
        """`tokenise` hands on the values of each track among its columns."""
        encoded = super().convert(records, context)
        tracks, values = {}, dict(encoded.chunk.values)
        for track in self.features.tracks if encoded.numbers else ():
            tracks[track.name] = columns = dict(encoded.chunk.tracks[track.name])
            values |= {MEDIA: columns.pop(MEDIA), track.key(MEDIA_SPANS): columns.pop(MEDIA_SPANS)}
        return Encoded(Chunk(tracks, values), encoded.numbers)

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[ChatDraft]:
        sides = super().draft(record, roles, context, counters)
        if any(side.pictures != sides[0].pictures for side in sides):
            raise ValueError("the two sides hold different images, so they answer different questions")
        return sides

    def tokenise(self, drafts: list[ChatDraft], context: Context) -> dict[str, Ragged]:
        columns = _with_prefix(super().tokenise(drafts, context), context.encoder.spec.prefix)
        spans = [self._spans(columns[IDS][index], draft, context) for index, draft in enumerate(drafts)]
        for index, borders in enumerate(spans if LOSS_MASK in columns else ()):
            for start, stop in zip(borders[::2], borders[1::2], strict=True):
                columns[LOSS_MASK][index][start:stop] = False
        keys = [[key for key, _, _ in draft.pictures] for draft in drafts]
        return columns | {MEDIA: encode_values(keys), MEDIA_SPANS: encode_values(spans)}

    def _render(
        self, conversation: Conversation, record: Record, roles: Roles, context: Context, counters: Counters
    ) -> ChatDraft:
        images = optional_field(record, roles.get(IMAGES))
        conversation = with_pictures(conversation, list(map(_picture, images)) if is_filled(images) else [])
        draft = super()._render(conversation, record, roles, context, counters)
        return draft._replace(pictures=pictures_of(conversation))

    def _encoder_type(self) -> Callable[..., ChatEncoder]:
        return partial(ImageChatEncoder, self.processor.marker, self.processor.placeholder)

    def _spans(self, ids: Array, draft: ChatDraft, context: Context) -> list[int]:
        """A placeholder begins and ends with a control token, so it has the same ids wherever it stands."""
        borders, known = [0], context.cache.setdefault("placeholders", {})
        for _, height, width in draft.pictures:
            if (text := self.processor.placeholder(height, width).strip()) not in known:
                known[text] = self._encoder(context).masked([ChatText(text, [], False)], Counters()).ids.values.copy()
            tokens = known[text]
            starts = (borders[-1] + np.flatnonzero(ids[borders[-1] :] == tokens[0])).tolist()
            if (start := next((at for at in starts if np.array_equal(ids[at : at + len(tokens)], tokens)), -1)) < 0:
                raise ArgumentError("The tokenizer lacks the processor's image tokens; use the model's own processor.")
            borders += [start, start + len(tokens)]
        return borders[1:]


class _ImagePairSchema(ImageChatSchema, ChatPairSchema):
    pass


class _ImagePromptSchema(ImageChatSchema, ChatPromptSchema):
    pass


class _LabelledImageChatSchema(ImageChatSchema, LabelledChatSchema):
    pass


_WITH_IMAGES: dict[type[Schema], type[ImageChatSchema]] = {
    ChatSchema: ImageChatSchema,
    ChatPairSchema: _ImagePairSchema,
    ChatPromptSchema: _ImagePromptSchema,
    LabelledChatSchema: _LabelledImageChatSchema,
}


def _picture(medium: Medium) -> Picture:
    height, width = medium.size
    return medium.key, height, width


def _with_prefix(columns: dict[str, Ragged], prefix: tuple[int, ...]) -> dict[str, Ragged]:
    """Unlike a tokenizer, a processor adds the BOS that a template does not print."""
    if not prefix:
        return columns
    ids = columns[IDS]
    counts = len(prefix) * np.array([ids[index][:1].tolist() != [prefix[0]] for index in range(len(ids))])
    places, offsets = ids.offsets[:-1].repeat(counts), ids.offsets + offsets_of(counts)
    added = {IDS: np.resize(prefix, len(places))}
    return {name: Ragged(np.insert(part.values, places, added.get(name, 0)), offsets) for name, part in columns.items()}
