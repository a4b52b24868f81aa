"""The one function that every executor runs: a part in, a shard and its receipt out."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.core.notices import Notice
from batchwright._engine.io.files import write_atomically
from batchwright._engine.preparation.field_types import FieldNotes, FieldWatch
from batchwright._engine.preparation.inputs import MEMORY, Part, place_word
from batchwright._engine.readers.model import ReadOptions, Records, Span
from batchwright._engine.readers.sources import current_stamp
from batchwright._engine.readers.spans import read_span, records_before
from batchwright._engine.schemas.base import Context, Schema
from batchwright._engine.store.manifest import ShardEntry
from batchwright._engine.store.writer import ShardWriter
from batchwright._engine.text.encoder import Encoder, SpecialTokens
from batchwright._engine.text.spec import BYTES, TokenizerSpec
from batchwright._engine.text.witness import Specimen

OnError = Literal["raise", "skip"]
RECEIPT_SUFFIX = ".receipt"
_FIX = "Fix it, or use on_error='skip' to count and list such records."


class Receipt(msgspec.Struct, frozen=True):
    """Proof that a part is done. `reached` holds the lines or rows of each of its spans."""

    shard: ShardEntry
    reached: list[int]
    counts: dict[Notice, int]
    tokens: int
    supervised_tokens: int
    engine: str | None
    specimens: list[Specimen] = []
    fields: list[FieldNotes] = []


@dataclass(frozen=True)
class Task:
    folder: Path
    schema: Schema
    tokenizer: TokenizerSpec | None
    special_tokens: SpecialTokens
    read_options: ReadOptions
    on_error: OnError
    started: datetime
    reference_only: bool

    def __call__(self, part: Part, advance: Callable[[int], None] = lambda size: None) -> Receipt:
        """`advance` is told the bytes of the part that are done."""
        # A name of its own: an attempt that was given up on may still be writing.
        with ShardWriter(self.folder, f"{part.key[:16]}-{secrets.token_hex(3)}", self.schema.contents) as writer:
            ledger = Ledger(writer.note_skipped if self.on_error == "skip" else None)
            reached, done, watch = [], 0, FieldWatch(self.schema.contents)
            for span in part.spans:
                reached.append(
                    self._write_span(span, writer, watch, ledger, lambda size, done=done: advance(done + size))
                )  # type: ignore[misc]
                done += span.size
            if part.records:
                writer.begin_run(MEMORY)
                try:
                    reached.append(self._write(part.records, writer, watch, ledger, lambda size: None))
                except RecordError as error:
                    raise InputError(f"Record {error.number} of the input: {error.reason}. {_FIX}") from None
            encoder = self._worker.encoder
            engine = encoder.engine.name if self.schema.tokenises else None
            counts = (dict(ledger.counts), writer.tokens, writer.supervised_tokens)
            receipt = Receipt(writer.finish(), reached, *counts, engine, encoder.specimens.take(), watch.notes)
        write_atomically(self._receipt_path(part), msgspec.json.encode(receipt))
        return receipt

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_worker"}

    def finished(self, part: Part) -> Receipt | None:
        """The receipt of an earlier run, if its files are still there and this run would have written them."""
        try:
            receipt = msgspec.json.decode(self._receipt_path(part).read_bytes(), type=Receipt)
            sizes = {s: (self.folder / f"{receipt.shard.name}.{s}").stat().st_size for s in receipt.shard.files}
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        whole = all(entry.size == sizes[suffix] for suffix, entry in receipt.shard.files.items())
        would_raise = self.on_error == "raise" and Notice.SKIPPED_RECORDS in receipt.counts
        distrusted = self.reference_only and receipt.engine == "fastokens"
        return receipt if whole and not would_raise and not distrusted else None

    @cached_property
    def _worker(self) -> Context:
        """What this process keeps from part to part. Each part brings a ledger of its own."""
        encoder = Encoder(self.tokenizer or BYTES, self.special_tokens, reference_only=self.reference_only)
        return Context(encoder, Ledger(), self.started, {})

    def _receipt_path(self, part: Part) -> Path:
        return self.folder / f"{part.key[:32]}{RECEIPT_SUFFIX}"

    def _write_span(
        self, span: Span, writer: ShardWriter, watch: FieldWatch, ledger: Ledger, advance: Callable[[int], None]
    ) -> int:
        source, options = span.source, self.read_options
        writer.begin_run(source.path)
        try:
            reached = self._write(
                read_span(span, options, self.schema.columns.wanted(), ledger), writer, watch, ledger, advance
            )
        except RecordError as error:
            self._check_unchanged(span)
            number = records_before(span, options) + error.number
            raise InputError(f"{source.path}, {place_word(source)} {number}: {error.reason}. {_FIX}") from None
        self._check_unchanged(span)
        return reached

    def _check_unchanged(self, span: Span) -> None:
        if current_stamp(span.source, self.read_options) != (span.source.size, span.source.stamp):
            raise InputError(f"{span.source.path} changed while it was being read. Run the same command again.")

    def _write(
        self,
        batches: Iterable[Records],
        writer: ShardWriter,
        watch: FieldWatch,
        ledger: Ledger,
        advance: Callable[[int], None],
    ) -> int:
        context, reached = replace(self._worker, ledger=ledger), 0
        for records in batches:
            encoded = self.schema.encode(records, context)
            if encoded.numbers:
                encoded = watch.admit(encoded, writer.run, ledger)
            if encoded.numbers:
                writer.append(encoded.chunk, np.array(encoded.numbers, np.int64))
                for columns in encoded.chunk.tracks.values():
                    self._worker.encoder.count_unknown(columns[IDS], ledger)
            reached = records.reached
            advance(records.consumed)
        return reached
