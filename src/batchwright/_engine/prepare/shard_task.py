"""The one function that every executor runs: a part in, a shard and its result out."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import repeat
from typing import Literal

import numpy as np

from batchwright._engine.core.counters import Count, Counters, RecordError
from batchwright._engine.core.errors import InputError
from batchwright._engine.core.features import IDS, Features
from batchwright._engine.core.jobs import collecting_rarely
from batchwright._engine.media.sources import Sources
from batchwright._engine.prepare.fields import FieldTracker, Metadata
from batchwright._engine.prepare.inputs import MEMORY, Part
from batchwright._engine.prepare.media import MediaLoader, have_changed
from batchwright._engine.prepare.output import Build, ShardResult
from batchwright._engine.prepare.transform import Transform
from batchwright._engine.readers.base import InputFormat, ReadOptions, Records, column_key
from batchwright._engine.readers.formats import FORMATS
from batchwright._engine.readers.paths import NestedFields
from batchwright._engine.readers.spans import SpanSeries, span_and_number
from batchwright._engine.schemas.base import Context, Encoded, Schema
from batchwright._engine.store.media import PackWriter
from batchwright._engine.store.writer import ShardWriter
from batchwright._engine.tokenizer.encoder import Encoder, SpecialTokens
from batchwright._engine.tokenizer.reference import fast_backends_in
from batchwright._engine.tokenizer.spec import BYTES, TokenizerSpec

OnError = Literal["raise", "skip"]
_FIX = "Fix it, or use on_error='skip' to count and list such records."


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How records are read, and how they become documents."""

    read_options: ReadOptions
    transform: Transform | None
    nested: NestedFields
    schema: Schema
    metadata: Metadata
    tokenizer: TokenizerSpec | None
    special_tokens: SpecialTokens
    on_error: OnError
    media_roots: tuple[str, ...]

    @property
    def features(self) -> Features:
        """The features without the types of their fields, which only the whole input settles."""
        return self.metadata.added_to(self.schema.features)

    def wanted(self) -> Collection[str] | None:
        """The `column_key`s that are read; None for all."""
        of_schema = None if self.transform else self.schema.columns.wanted()
        return None if of_schema is None else {*of_schema, *map(column_key, self.metadata.names)}


@dataclass(frozen=True)
class Task:
    """Writes a part's shard into `build`, and saves its result there, so that a later run need not do it again."""

    build: Build
    recipe: Recipe
    started: datetime
    reference_only: bool

    def __call__(self, part: Part, advance: Callable[[int], None] = lambda size: None) -> ShardResult:
        """Write the shard. `advance` is told how many bytes of the part are done."""
        # A new name each time: an attempt that was given up on may still be writing.
        name = f"{part.key[:16]}-{secrets.token_hex(3)}"
        with (
            collecting_rarely(),
            self.build.directory.staging() as folder,
            ShardWriter(folder, name, self.recipe.features) as writer,
            PackWriter(folder) as packs,
        ):
            result = self._write_shard(part, writer, packs, advance)
        self.build.save_result(part.name, result)
        return result

    def would_give(self, result: ShardResult) -> bool:
        """Whether this task would have done the same as the earlier run that left the result."""
        would_raise = self.recipe.on_error == "raise" and Count.SKIPPED_RECORDS in result.counts
        distrusted = self.reference_only and fast_backends_in(result.engine)
        return not would_raise and not distrusted and not have_changed(result.media_files)

    def _write_shard(
        self, part: Part, writer: ShardWriter, packs: PackWriter, advance: Callable[[int], None]
    ) -> ShardResult:
        def skip(record: int, reason: str) -> None:
            span, number = span_and_number(record)
            writer.note_skipped(number, reason, span)

        recipe, encoder = self.recipe, self._context.encoder
        counters, fields = Counters(skip if recipe.on_error == "skip" else None), FieldTracker(recipe.features)
        is_corpus = recipe.schema.name == "text" and not recipe.transform
        options = replace(recipe.read_options, text_column=recipe.schema.columns.roles["text"] if is_corpus else None)
        series = SpanSeries(part.spans, options, recipe.wanted(), counters)
        sources = Sources(recipe.media_roots, options.storage_options, options.max_record_bytes)
        media = MediaLoader(recipe.schema, part.spans, sources, packs)
        for path in [span.source.path for span in part.spans] or [MEMORY]:
            writer.begin_run(path)
        try:
            for records, kind in series if part.spans else zip(part.records, repeat(None)):
                encoded = self._encode(records, kind, media, counters)
                if encoded.numbers and (encoded := fields.admit(encoded, counters)).numbers:
                    spans, numbers = span_and_number(np.array(encoded.numbers, np.int64))
                    writer.append(encoded.chunk, numbers, spans)
                    for columns in encoded.chunk.tracks.values():
                        encoder.count_unknown(columns[IDS], counters)
                if kind:
                    advance(records.consumed)
        except RecordError as error:
            span, number = span_and_number(error.number)
            if part.spans:
                series.check_unchanged(span)
            place = part.place(span, number, recipe.read_options)
            fix = f" {_FIX}" if error.skippable else ""
            raise InputError(f"{place if part.spans else place.capitalize()}: {error.reason}.{fix}") from None
        return ShardResult(
            shard=writer.finish(),
            reached=series.reached,
            counts=dict(counters.counts),
            tokens=writer.tokens,
            supervised_tokens=writer.supervised_tokens,
            engine=encoder.backend.name if recipe.schema.tokenises else None,
            samples=encoder.take_samples(),
            fields=fields.notes,
            ignored=counters.ignored,
            packs=packs.finish(),
            media_files=media.files,
        )

    def _encode(self, records: Records, kind: InputFormat | None, media: MediaLoader, counters: Counters) -> Encoded:
        """Turn records into documents. `kind` is their file's format, or None for records from memory."""
        recipe = self.recipe

        def encode(records: Records, counters: Counters) -> Encoded:
            return recipe.schema.encode(records, replace(self._context, counters=counters))

        if recipe.transform:
            records = recipe.transform.apply(records, counters, shared=kind is None)
        records = media.apply(recipe.nested.apply(records, counters), counters)
        from_table = kind is not None and FORMATS[kind].is_table and not recipe.transform
        return recipe.metadata.encode_with(encode, records, counters, from_table)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_context"}

    @cached_property
    def _context(self) -> Context:
        """What this process keeps from part to part. Each part brings its counters."""
        recipe = self.recipe
        encoder = Encoder(
            recipe.tokenizer or BYTES, recipe.special_tokens, reference_only=self.reference_only, hands_over=True
        )
        return Context(encoder, Counters(), self.started, {})
