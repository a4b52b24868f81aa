"""The `text` schema: one column of plain text. Also how the texts of all schemas get their special tokens."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import warn
from batchwright._engine.core.features import IDS, LOSS_MASK, MAIN, TOKEN_TYPES, Chunk, Features, Track
from batchwright._engine.core.ragged import Array, Ragged, Texts, ranges
from batchwright._engine.readers.base import Records, TextRecords
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Schema, SchemaType, read_each
from batchwright._engine.schemas.cells import Record, as_text, get_field
from batchwright._engine.schemas.masks import Spans, find_spans
from batchwright._engine.tokenizer.encoder import Encoder, repair_surrogates
from batchwright._engine.tokenizer.load import framing_for
from batchwright._engine.tokenizer.spec import Framing, Use

TokenColumns = dict[str, Ragged]  # The ids of some texts, and other values for each of their tokens.

_EXAMPLES, _EXAMPLE_CHARACTERS = 8, 1 << 10


def _build(detected: Detected) -> Schema:
    tokenizer = detected.required_tokenizer()
    if tokenizer.eos_id is None and not tokenizer.suffix:
        warn(f"The tokenizer {tokenizer.name} names no EOS, so documents end without one. Give eos_token to add it.")
    return TextSchema(detected.columns, Features(detected.tracks([MAIN])), beside="text")


TEXT = SchemaType("text", "plain text", _build, [Layout({"text": ("text", "content")}, tried="first")])


class TextSchema(Schema):
    def convert(self, records: Records, context: Context) -> Encoded:
        encoder, counters = context.encoder, context.counters
        if isinstance(records.values, TextRecords) and not self.masks:
            texts, numbers = _not_empty(records.values.texts, records.numbers, counters)
            spans: list[Spans] = []
        else:
            texts, spans, numbers = self._read(records, counters)
        if spans:
            columns = tokenise_answered(texts, [0] * len(texts), spans, context)[0]
            del columns[LOSS_MASK]
        else:
            columns = without_doubled_tokens({IDS: encoder.wrap(encoder.bodies(texts, counters))}, texts, encoder)
        return Encoded(Chunk({MAIN: columns}), numbers)

    def _read(self, records: Records, counters: Counters) -> tuple[Texts, list[Spans], list[int]]:
        column, spans = self.columns.roles["text"], []

        def read(record: Record) -> str | None:
            if type(text := record.get(column)) is not str:
                text = as_text(get_field(record, column), column)
            text = repair_surrogates(text, counters)
            if text and self.masks:
                spans.extend(find_spans(record, self.masks, [text]))
            return text or None

        texts, numbers = read_each(records, counters, read)
        return Texts(texts), spans, numbers


def _not_empty(texts: Texts, numbers: list[int], counters: Counters) -> tuple[Texts, list[int]]:
    filled = np.flatnonzero(texts.utf8.lengths)
    if len(filled) == len(texts):
        return texts, numbers
    counters.count(Count.EMPTY_RECORDS, len(texts) - len(filled))
    offsets = np.append(0, texts.utf8.offsets[filled + 1])
    return Texts(Ragged(texts.utf8.values, offsets)), np.take(numbers, filled).tolist()


def tokenise_answered(
    texts: Sequence[str], answer_starts: Sequence[int], spans: Sequence[Spans], context: Context
) -> tuple[TokenColumns, int]:
    """Documents with a loss mask and the user's masks, and how many tokens straddle the start of an answer."""
    masks = [[of_text[name] for of_text in spans] for name in spans[0]]
    tokens = context.encoder.completions(texts, answer_starts, context.counters, masks)
    columns = {IDS: tokens.ids, LOSS_MASK: tokens.mask} | dict(zip(spans[0], tokens.others, strict=True))
    return without_doubled_tokens(columns, texts, context.encoder), int(tokens.straddles.sum())


def tokenise_bare(texts: Sequence[str], spans: Sequence[Spans], encoder: Encoder, counters: Counters) -> TokenColumns:
    """Texts without special tokens, with the user's masks."""
    if not any(spans):
        return {IDS: encoder.bodies(texts, counters)}
    tokens = encoder.masked_bodies(texts, [[of_text[name] for of_text in spans] for name in spans[0]], counters)
    return {IDS: tokens.ids} | dict(zip(spans[0], tokens.others, strict=True))


def find_framing(detected: Detected, roles: Sequence[str], use: Use) -> Framing:
    """The tokens that the tokenizer puts around the texts of these roles, checked on the first records."""
    columns = [detected.sample.column(detected.columns.roles[role])[:_EXAMPLES] for role in roles]
    examples = [
        [repair_surrogates(text[:_EXAMPLE_CHARACTERS], Counters()) for text in row]
        for row in zip(*columns, strict=True)
        if all(isinstance(text, str) and text for text in row)
    ]
    return framing_for(detected.required_tokenizer(), use, examples)


def framed_track(detected: Detected, name: str, framing: Framing, masks: Iterable[str] = ()) -> Track:
    """The track whose columns `framed` makes."""
    types = {} if framing.text_types is None else {TOKEN_TYPES: "uint16"}
    return Track(name, {IDS: detected.id_type()} | types | dict.fromkeys(masks, "bool"), framing.frame)


def framed(framing: Framing, bodies: Sequence[Mapping[str, Ragged]], pad: int = 0) -> TokenColumns:
    """Put one text or a pair between the framing's tokens. Other columns hold `pad` where they lack a value."""
    texts = [body[IDS] for body in bodies]
    ids = framing.ids(texts)
    columns = {IDS: ids} if framing.text_types is None else {IDS: ids, TOKEN_TYPES: framing.token_types(texts)}
    ends = ids.offsets[:-1]
    for added, body in zip(framing.added, bodies, strict=False):
        starts, lengths = ends + len(added), body[IDS].lengths
        for name in body.keys() - {IDS}:
            values = body[name].values
            if name not in columns:
                columns[name] = Ragged(np.full((len(ids.values), *values.shape[1:]), pad, values.dtype), ids.offsets)
            columns[name].values[ranges(starts, lengths)] = values
        ends = starts + lengths
    return columns


def without_doubled_tokens(columns: TokenColumns, texts: Sequence[str], encoder: Encoder) -> TokenColumns:
    """Take the added BOS and EOS off the texts that spell their own."""
    spec, ids = encoder.spec, columns[IDS]
    eos = None if spec.eos_id is None else spec.control_tokens.get(spec.eos_id)
    if encoder.special_tokens == "parse" and eos and spec.suffix in ((), (spec.eos_id,)):
        # An EOS was added, as after a template's last newline, where a document has more than its text spells.
        places = np.flatnonzero(ids.values == spec.eos_id)
        held = places.searchsorted(ids.offsets[1:]) - places.searchsorted(ids.offsets[:-1] + len(spec.prefix))
        suspects = ((index, texts[index]) for index in np.flatnonzero(held > 1).tolist())
        doubled = [index for index, text in suspects if text.rstrip().endswith(eos) and held[index] > text.count(eos)]
        columns = _without_tokens(columns, ids.offsets[1:][doubled] - 1)
    return without_doubled_bos(columns, encoder)


def without_doubled_bos(columns: TokenColumns, encoder: Encoder) -> TokenColumns:
    spec, ids = encoder.spec, columns[IDS]
    if encoder.special_tokens != "parse" or spec.prefix != (spec.bos_id,):
        return columns
    starts = ids.offsets[:-1][ids.lengths > 2]
    return _without_tokens(columns, starts[ids.values[starts + 1] == spec.bos_id])


def _without_tokens(columns: TokenColumns, places: Array) -> TokenColumns:
    if len(places) == 0:
        return columns
    offsets = columns[IDS].offsets - places.searchsorted(columns[IDS].offsets)
    return {name: Ragged(np.delete(column.values, places), offsets) for name, column in columns.items()}
