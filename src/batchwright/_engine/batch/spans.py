"""The objective of span corruption. Its noise is part of what a run trains on, so it may never change.

How many tokens and spans a segment hides follows from its length alone. So every rank knows the widths and the count
of targets of a global batch without reading it. Only the places are random.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Segments
from batchwright._engine.batch.noise import SpanCorruption
from batchwright._engine.batch.objective import Lane
from batchwright._engine.batch.seq2seq import DECODER, EncoderDecoder
from batchwright._engine.core.contents import IDS, MAIN
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.permutation import derive_keys, permute
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.core.rows import RowPieces, RowShape

# The labels of packed rows are padded to a multiple of this, so that they come in few widths.
_PACKED_MULTIPLE = 32


def hidden_counts(lengths: Array, noise: SpanCorruption) -> tuple[Array, Array]:
    """The tokens that segments hide, and their spans. A token that stays lies on both sides of each span."""
    wanted = np.maximum(np.rint((lengths - 1) * noise.rate).astype(np.int64), 1)
    tokens = np.minimum(wanted, np.maximum(lengths - 2, 0))
    spans = np.maximum(np.rint(tokens / noise.mean_span).astype(np.int64), 1)
    return tokens, np.minimum(spans, np.minimum(tokens, lengths - tokens - 1))


@dataclass(frozen=True)
class Spans(EncoderDecoder):
    noise: SpanCorruption
    sentinel_ids: Array
    eos_id: int

    is_noisy = True

    @property
    def shapes(self) -> dict[str, RowShape]:
        shape, width = self.shape, self.noise.target_length
        if width is None and shape.fixed and shape.length:
            width = int(self._target_lengths(np.arange(1, shape.length + 1)).max())
        multiple = _PACKED_MULTIPLE if shape.packed else shape.multiple_of
        return {MAIN: shape, DECODER: RowShape(shape.packed, width, multiple, fixed=width is not None)}

    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]:
        [segments] = tracks
        borders, ids = segments.borders, segments.columns[IDS].astype(self.dtype)
        tokens, spans = hidden_counts(borders.lengths, self.noise)
        starts, sizes = _place_spans(segments, tokens, spans)
        hidden, sentinels = ranges(starts, sizes), self.sentinel_ids[ranges(0, spans)]

        with_sentinels = np.insert(ids[hidden], offsets_of(sizes)[:-1], sentinels)
        targets = Ragged(with_sentinels, offsets_of(tokens + spans)).append(self.eos_id)
        decoder = self._decoder_lane(targets.values, Borders.of(borders.counts, targets.lengths), segments.documents)
        self._check_width(decoder.borders)

        # A sentinel takes the place of its span's first token, in the other columns too.
        stays = np.ones(len(ids), bool)
        stays[hidden], stays[starts], ids[starts] = False, True, sentinels
        encoder = Lane.of(segments, MAIN, {IDS: (ids, self.pad_id)})
        arrays = {key: (values[stays], fill) for key, (values, fill) in encoder.arrays.items()}
        shortened = Borders.of(borders.counts, borders.lengths - tokens + spans)
        return [replace(encoder, borders=shortened, arrays=arrays), decoder]

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.sum_by_row(self._target_lengths(segments.borders.lengths))

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        borders = Borders.of(located[MAIN].counts, located[MAIN].pieces.lengths)
        tokens, spans = hidden_counts(borders.lengths, self.noise)
        inputs, targets = borders.lengths - tokens + spans, self._target_lengths(borders.lengths)
        return {MAIN: borders.sum_by_row(inputs), DECODER: borders.sum_by_row(targets)}

    def _target_lengths(self, lengths: Array) -> Array:
        tokens, spans = hidden_counts(lengths, self.noise)
        with_eos: Array = tokens + spans + 1
        return with_eos

    def _check_width(self, targets: Borders) -> None:
        limit = self.noise.target_length
        if limit is not None and (longest := int(targets.row_lengths.max())) > limit:
            raise ArgumentError(f"A row has {longest} labels, but target_length is {limit}; raise target_length.")


def _place_spans(segments: Segments, tokens: Array, spans: Array) -> tuple[Array, Array]:
    """Where each span begins among all the segments' tokens, and its length."""
    keys = derive_keys(segments.noise_keys, segments.pieces.starts)
    sizes = _split(tokens, spans, keys)
    gaps = _split(segments.borders.lengths - tokens, spans + 1, derive_keys(keys, spans))
    # Before a span lie all earlier spans, a gap for each, its own gap, and the last gap of each earlier segment.
    gaps_before = np.arange(len(sizes)) + np.arange(len(spans)).repeat(spans) + 1
    return offsets_of(gaps)[gaps_before] + offsets_of(sizes)[:-1], sizes


def _split(totals: Array, counts: Array, keys: Array) -> Array:
    """Cut each total at random into `count` sizes above 0."""
    offsets, cuts = offsets_of(totals), np.maximum(counts - 1, 0)
    inner = permute(ranges(0, cuts), (totals - 1).repeat(cuts), keys.repeat(cuts)) + (offsets[:-1] + 1).repeat(cuts)
    return np.diff(np.sort(np.concatenate([offsets[:1], inner, offsets[1:][counts > 0]])))
