"""The `text` schema: one column of plain text."""

from batchwright._engine.preparation.schemas.base import Context, Encoded, Schema, as_text, get_field
from batchwright._engine.readers.model import Records
from batchwright._engine.text.encoder import repair_surrogates


class TextSchema(Schema):
    name = "text"

    def encode(self, records: Records, context: Context) -> Encoded:
        column, ledger = self.columns["text"], context.ledger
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
                ledger.count("empty_records")
        return Encoded({"input_ids": context.encoder.documents(texts, ledger)}, numbers)
