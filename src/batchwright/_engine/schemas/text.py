"""The `text` schema: one column of plain text."""

from batchwright._engine.core.contents import IDS, MAIN, Chunk, Contents
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.model import Records
from batchwright._engine.schemas.base import Context, Detected, Encoded, Schema, as_text, get_field
from batchwright._engine.text.encoder import repair_surrogates


def build(detected: Detected) -> Schema:
    detected.options.refuse_chat_options(detected.name, ("assistant",))
    return TextSchema(detected.columns, Contents(detected.tracks([MAIN])))


class TextSchema(Schema):
    name = "text"

    def encode(self, records: Records, context: Context) -> Encoded:
        column, ledger = self.columns.roles["text"], context.ledger
        texts, numbers = [], []
        for record, number in zip(records.values, records.numbers, strict=True):
            text = record.get(column) if type(record) is dict else None
            if type(text) is not str:
                try:
                    text = as_text(get_field(record, column), column)
                except ValueError as error:
                    ledger.reject(number, str(error))
                    continue
            if text:
                texts.append(repair_surrogates(text, ledger))
                numbers.append(number)
            else:
                ledger.count(Notice.EMPTY_RECORDS)
        return Encoded(Chunk({MAIN: {IDS: context.encoder.documents(texts, ledger)}}), numbers)
