"""The `text` schema: one column of plain text."""

from batchwright._engine.core.contents import IDS, MAIN, Chunk, Contents
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.model import Records
from batchwright._engine.schemas.base import Context, Detected, Encoded, Schema, as_text, get_field
from batchwright._engine.schemas.endings import without_doubled_tokens
from batchwright._engine.schemas.masks import spans_of, token_masks
from batchwright._engine.text.encoder import repair_surrogates


def build(detected: Detected) -> Schema:
    detected.options.refuse_chat_options(detected.name, ("assistant",))
    return TextSchema(detected.columns, Contents(detected.tracks([MAIN])))


class TextSchema(Schema):
    name = "text"
    appends_eos = True

    def convert(self, records: Records, context: Context) -> Encoded:
        column, ledger, encoder = self.columns.roles["text"], context.ledger, context.encoder
        texts, spans, numbers = [], [], []
        for record, number in zip(records.values, records.numbers, strict=True):
            text = record.get(column) if type(record) is dict else None
            try:
                if type(text) is not str:
                    text = as_text(get_field(record, column), column)
                text = repair_surrogates(text, ledger)
                if text and self.masks:
                    spans.append(spans_of(record, self.masks, text))
            except ValueError as error:
                ledger.reject(number, str(error))
                continue
            if text:
                texts.append(text)
                numbers.append(number)
            else:
                ledger.count(Notice.EMPTY_RECORDS)
        ids = encoder.documents(texts, ledger)
        columns = {IDS: ids} | token_masks(encoder, texts, spans, ids, len(encoder.spec.prefix))
        return Encoded(Chunk({MAIN: without_doubled_tokens(columns, texts, encoder)}), numbers)
