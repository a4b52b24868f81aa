"""Chats, pairs and prompts with pictures: the same schemas, which also say where each picture's tokens stand.

Within a message's text, a picture is a mark that no input can foresee. So whatever reads, compares or cuts messages
needs to know nothing of them. Only the template is given real image parts, and what it prints for each is then
replaced by the picture's placeholder tokens.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from batchwright._engine.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.chat.formats import CONTENT_KEYS, ChatError, Message, map_strings
from batchwright._engine.chat.formats import MEDIA as MEDIA_PARTS
from batchwright._engine.chat.messages import Conversation, text_of
from batchwright._engine.chat.reading import as_messages
from batchwright._engine.chat.template import ChatTemplate
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError, counted
from batchwright._engine.core.features import IDS, LOSS_MASK, MEDIA, MEDIA_SPANS, Chunk, encode_values
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.core.unused import is_filled, is_media
from batchwright._engine.media.decode import measure_image
from batchwright._engine.media.processors import ChatProcessor
from batchwright._engine.media.sources import Load, Medium, inner_key, pretend_to_load
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.schemas.base import IMAGES, Context, Detected, Encoded, Roles, Schema
from batchwright._engine.schemas.cells import Record, Sample, find_column, optional_field
from batchwright._engine.schemas.chat import ChatDraft, ChatSchema
from batchwright._engine.schemas.media import cells_in

_NAMES = ("images", "image")
_VAGUE_NAMES = ("img", "image_path", "image_paths", "image_url", "image_urls", "picture", "file_name", "file_names")
_ROLES_OF_MESSAGES = ("messages", "prompt", "completion", "chosen", "rejected", "history")

_SALT = secrets.token_hex(8)
_MARK = f"<image-{_SALT}>"
_PICTURE = re.compile(rf"<{_SALT} (\w+) (\d+) (\d+)>")  # Its key, height and width.
_SLOT = re.compile(rf"<image(?:-{_SALT} (\d+))?>")  # For the next of a record's images, or the one of that index.
_IMAGE_PARTS = {"image", "image_url", "input_image", "inlineData", "inline_data", "fileData", "file_data"}


def with_images(schema: Schema, detected: Detected, column: str | None) -> Schema:
    """Turn a schema of chats into one that takes pictures. `column` is the one that the user named for them."""
    if not isinstance(schema, ChatSchema):
        return schema
    sample, columns, processor = detected.sample, schema.columns, detected.options.processor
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
    return ImageChatSchema(**given, processor=processor)


@dataclass(frozen=True)
class ImageChatSchema(ChatSchema):
    processor: ChatProcessor = field(kw_only=True)

    def with_media(self, record: Record, load: Load) -> Record:
        roles, loaded = self.columns.of(record), dict(record)
        for name in {find_column(record, roles[role]) for role in _ROLES_OF_MESSAGES if role in roles} - {None}:
            messages = as_messages(record[name]) if isinstance(record[name], str) else record[name]
            marked = _with_marks(messages, load)
            if not isinstance(record[name], str) or marked != messages:
                loaded[name] = marked
        if IMAGES in roles and (name := find_column(record, roles[IMAGES])) is not None:
            loaded[name] = list(map(load, cells_in(record[name])))
        return loaded

    def measure(self, content: bytes) -> tuple[int, ...]:
        return measure_image(content)

    def has_weights(self, sample: Sample) -> bool:
        records = []
        for record in sample.records:
            with suppress(ValueError, RecursionError):  # The job rejects this record, with its place.
                records.append(self.with_media(record, pretend_to_load))
        return super().has_weights(Sample(records))

    def convert(self, records: Records, context: Context) -> Encoded:
        """Move the keys and spans that `tokenise` gave from each track's columns to the document's values."""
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
        keys = [[picture.key for picture in draft.pictures] for draft in drafts]
        return columns | {MEDIA: encode_values(keys), MEDIA_SPANS: encode_values(spans)}

    def _render(
        self, conversation: Conversation, record: Record, roles: Roles, context: Context, counters: Counters
    ) -> ChatDraft:
        images = optional_field(record, roles.get(IMAGES))
        conversation = _with_pictures(conversation, images if is_filled(images) else [])
        draft = super()._render(conversation, record, roles, context, counters)
        return draft._replace(pictures=_pictures_in(conversation.messages))

    def _encoder_type(self) -> Callable[..., ChatEncoder]:
        return partial(_ImageChatEncoder, self.processor)

    def _spans(self, ids: Array, draft: ChatDraft, context: Context) -> list[int]:
        """Find each picture's tokens. They begin and end with a control token, so they have the same ids anywhere."""
        borders, known = [0], context.cache.setdefault("placeholders", {})
        for picture in draft.pictures:
            if (text := self.processor.placeholder(*picture.size).strip()) not in known:
                known[text] = self._encoder(context).masked([ChatText(text, [], False)], Counters()).ids.values.copy()
            tokens = known[text]
            starts = (borders[-1] + np.flatnonzero(ids[borders[-1] :] == tokens[0])).tolist()
            if (start := next((at for at in starts if np.array_equal(ids[at : at + len(tokens)], tokens)), -1)) < 0:
                raise ArgumentError("The tokenizer lacks the processor's image tokens; use the model's own processor.")
            borders += [start, start + len(tokens)]
        return borders[1:]


def _with_prefix(columns: dict[str, Ragged], prefix: tuple[int, ...]) -> dict[str, Ragged]:
    """Add the BOS that a template does not print, as a processor does and a tokenizer does not."""
    if not prefix:
        return columns
    ids = columns[IDS]
    counts = len(prefix) * np.array([ids[index][:1].tolist() != [prefix[0]] for index in range(len(ids))])
    places, offsets = ids.offsets[:-1].repeat(counts), ids.offsets + offsets_of(counts)
    added = {IDS: np.resize(prefix, len(places))}
    return {name: Ragged(np.insert(part.values, places, added.get(name, 0)), offsets) for name, part in columns.items()}


def _with_marks(value: Any, load: Load, is_content: bool = False) -> Any:
    """Replace each image part of messages in any format with a text part. That holds a picture's mark, or a slot."""
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return [_with_marks(item, load, is_content) for item in value]
    if not isinstance(value, dict):
        return value
    names = [value["type"]] if value.get("type") else [key for key in value if value[key] is not None]
    if not is_content or not (kind := next((name for name in map(str, names) if name in MEDIA_PARTS), None)):
        return {key: _with_marks(item, load, key in CONTENT_KEYS) for key, item in value.items()}
    if isinstance(inner := value.get(kind), dict) and (mime := inner.get("mimeType") or inner.get("mime_type")):
        kind = str(mime).partition("/")[0]
    if kind not in _IMAGE_PARTS:
        raise ChatError(f"a message holds {kind!r}. Chats take images, but no video, audio or documents")
    slot = "<image>" if type(value.get("index")) is not int else f"<image-{_SALT} {abs(value['index'])}>"
    return {"type": "text", "text": _mark_of(load(value)) if inner_key(value) else slot}


def _mark_of(picture: Medium) -> str:
    return "<{} {} {} {}>".format(_SALT, picture.key, *picture.size)


def _with_pictures(conversation: Conversation, images: Sequence[Medium]) -> Conversation:
    """Put a record's `images` in its slots. Where there is no slot or picture, they open the first question."""
    messages, indices = list(conversation.messages), list[int]()

    def fill(slot: re.Match[str]) -> str:
        indices.append(int(slot[1] or len(indices)))
        return _mark_of(images[indices[-1]]) if indices[-1] < len(images) else ""

    for number, message in enumerate(messages):
        if message["role"] != "assistant" and "content" in message:
            content = map_strings(message["content"], lambda text: _SLOT.sub(fill, text))
            messages[number] = message | {"content": content}
        elif _SALT in text_of(message):
            raise ChatError(f"message {number + 1} is a reply that holds an image, which a model cannot write")
    questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
    placed = _pictures_in(messages)
    if images and questions and not (placed or indices) and 1 in (len(images), len(questions)):
        first = messages[questions[0]]
        messages[questions[0]] = first | {"content": "".join(map(_mark_of, images)) + text_of(first)}
    elif set(indices) != set(range(len(images))) and (indices or placed != list(images)):
        raise ChatError(
            f"the messages have {counted(len(indices), '<image> mark')} for {counted(len(images), 'image')}. Give one "
            "mark for each, or name the column of images in columns={'images': ...}"
        )
    return replace(conversation, messages=messages)


def _pictures_in(messages: Sequence[Message]) -> list[Medium]:
    found = (picture for message in messages for picture in _PICTURE.findall(text_of(message)))
    return [Medium(key, (int(height), int(width))) for key, height, width in found]


class _ImageTemplate(ChatTemplate):
    """Renders real image parts. A template may print text otherwise after one, so a pasted marker gives other ids."""

    marks = frozenset({_MARK})

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> str:
        return super().render(list(map(_with_image_parts, messages)), variables, prompt=prompt)


def _with_image_parts(message: Message) -> Message:
    if _MARK not in text_of(message):
        return message
    texts = [content] if isinstance(content := message["content"], str) else [part["text"] for part in content]
    pieces = (piece for text in texts for piece in re.split(f"({_MARK})", text) if piece)
    parts = [{"type": "image"} if piece == _MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


class _ImageChatEncoder(ChatEncoder):
    """Replaces the `marker` that a template prints for an image part with the picture's placeholder tokens."""

    template_type = _ImageTemplate

    def __init__(self, processor: ChatProcessor, *args: Any) -> None:
        super().__init__(*args)
        self._processor = processor

    def render(self, conversation: Conversation, counters: Counters, **options: Any) -> ChatText:
        pictures, messages = _pictures_in(conversation.messages), conversation.messages
        messages = map_strings(messages, lambda text: _PICTURE.sub(_MARK, text)) if pictures else messages
        chat = super().render(replace(conversation, messages=messages), counters, **options)
        spell = self._guard.swap if chat.literal and self._guard else str
        text, *rests = chat.text.split(marker := spell(self._processor.marker))
        if len(rests) != len(pictures):
            raise ChatError(
                f"the chat template prints {self._processor.marker} {counted(len(rests), 'time')} for "
                f"{counted(len(pictures), 'image')}. Give a chat_template that prints it once for each image part"
            )
        spans = chat.spans
        for picture, rest in zip(pictures, rests, strict=True):
            placeholder = spell(self._processor.placeholder(*picture.size))
            at, growth = len(text), len(placeholder) - len(marker)
            spans = [(start + growth * (start > at), end + growth * (end > at)) for start, end in spans]
            text += placeholder + rest
        return ChatText(text, spans, chat.literal)
