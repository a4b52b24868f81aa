"""`MaskedLM` and `SpanCorruption`. Their noise is part of what a run trains on, so it may never change."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from batchwright._engine.core.documents import Documents, RowPieces, Rows, RowShape
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer
from batchwright._engine.core.features import IDS, IGNORE, LOSS_MASK, MAIN
from batchwright._engine.core.hashing import derive_keys, permute
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.objectives.base import LABELS, Objective, Shown, tokenizer_store
from batchwright._engine.objectives.layout import Lane
from batchwright._engine.objectives.model import Model, check_predicts_tokens
from batchwright._engine.objectives.segments import Borders, Segments
from batchwright._engine.objectives.supervised import DECODER, EncoderDecoder
from batchwright._engine.tokenizer.vocabulary import Vocabulary

_MAX_ID = 2**31 - 1
# The labels of packed rows are padded to a multiple of this, so that they come in few widths.
_PACKED_MULTIPLE = 32
_DOCUMENTS_AT_ONCE = 2**20


@dataclass(unsafe_hash=True)
class MaskedLM(Objective):
    """BERT's objective, for `Loader(objective=...)`: hide some tokens, and make only those the labels.

    The noise follows from the seed, the source, the epoch, the document and the token's place. So it is new in each
    epoch, and the same on any world size, batch size or resume. Control tokens are never chosen, nor are tokens
    outside a store's loss mask.

    Args:
        rate: The chance that a token is chosen.
        whole_word: Choose all the tokens of a word, or none.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random token. The rest stay as they are.
        mask_id: The mask token. The default is that of the store's tokenizer.
        vocabulary_size: Random tokens lie below it. The default is that of the store's tokenizer.
        control_ids: The tokens to spare. The default is the tokenizer's special tokens.

    Examples:
        >>> loader = Loader(pad(store, 512), 64, objective=MaskedLM(rate=0.3), model=model)
    """

    rate: float = 0.15
    _: KW_ONLY
    whole_word: bool = False
    mask_share: float = 0.8
    random_share: float = 0.1
    mask_id: int | None = None
    vocabulary_size: int | None = None
    control_ids: Sequence[int] | None = None

    name = "masked"
    model_tables = ("MASKED_LM",)
    counted_columns = (IDS, LOSS_MASK)

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        check_choice("whole_word", self.whole_word, (False, True))
        for name in ("mask_share", "random_share"):
            _check_number(name, getattr(self, name), 0, 1)
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ArgumentError(
                f"mask_share is {self.mask_share} and random_share is {self.random_share}; make their sum 1 or less."
            )
        _check_optional("mask_id", self.mask_id, 0)
        _check_optional("vocabulary_size", self.vocabulary_size, 1)
        self.control_ids = _as_ids("control_ids", self.control_ids)

    def setup(self, sources: Sequence[Rows]) -> None:
        vocabulary = _vocabulary_of_plain_texts(self, sources)
        mask_id = vocabulary.mask_id if self.mask_id is None else self.mask_id
        if mask_id is None:
            raise _lacks(vocabulary, "mask token", "MaskedLM(mask_id=...)")
        size = self.vocabulary_size or (vocabulary.entry.vocabulary_size if vocabulary.entry else 0)
        spared = [mask_id, *(vocabulary.control_ids if self.control_ids is None else self.control_ids)]
        # By token id. The last entry stands for all larger ids.
        is_ordinary = np.ones(max(size, max(spared) + 1) + 1, bool)
        is_ordinary[spared] = False
        random_ids = np.flatnonzero(is_ordinary[:size]).astype(np.int32)
        if self.random_share and not len(random_ids):
            raise _lacks(vocabulary, "tokens to draw at random", "MaskedLM(vocabulary_size=...), or random_share=0")
        self._joints = vocabulary.word_joints() if self.whole_word else None
        if self.whole_word and self._joints is None:
            raise _lacks(vocabulary, "tokenizer.json that tells where words begin", "whole_word=False")
        self._mask_id, self._is_ordinary, self._random_ids = mask_id, is_ordinary, random_ids

    def transform(self, segments: Segments) -> dict[str, Array]:
        chosen, keys = self._choose(segments)
        ids = segments.columns[IDS].astype(self.dtype)
        labels = np.full_like(ids, IGNORE)
        labels[chosen] = ids[chosen]
        fates = keys >> np.uint64(32)
        masked_below = _below(self.mask_share, 32)
        is_random = (fates >= masked_below) & (fates < _below(self.mask_share + self.random_share, 32))
        ids[chosen[fates < masked_below]] = self._mask_id
        if is_random.any():
            picks = keys[is_random].astype(np.uint32) % len(self._random_ids)
            ids[chosen[is_random]] = self._random_ids[picks]
        return {IDS: ids, LABELS: labels}

    def count_targets(self, segments: Segments) -> Array:
        chosen, _ = self._choose(segments)
        return segments.borders.sum_by_row(np.diff(chosen.searchsorted(segments.borders.offsets)))

    def _choose(self, segments: Segments) -> tuple[Array, Array]:
        """Choose the tokens to hide. Returns their indices, and a random number for each."""
        ids, lengths = segments.columns[IDS], segments.borders.lengths
        places = ranges(segments.pieces.starts, lengths)
        deciding = places[self._word_starts(segments)] if self.whole_word else places
        draws = derive_keys(segments.noise_keys.repeat(lengths), deciding)
        chosen = np.flatnonzero(draws >> np.uint64(11) < _below(self.rate, 53))
        chosen = chosen[self._is_ordinary.take(ids[chosen], mode="clip")]
        if LOSS_MASK in segments.columns:
            chosen = chosen[segments.columns[LOSS_MASK][chosen]]
        return chosen, derive_keys(draws[chosen], places[chosen])

    def _word_starts(self, segments: Segments) -> Array:
        """Find the index of the first token of each token's word."""
        assert self._joints is not None
        # A token goes on with a word if it joins to its left, and the token before joins to its right.
        ids, (joins_left, joins_right) = segments.columns[IDS], self._joints
        goes_on = joins_left.take(ids, mode="clip")
        goes_on[1:] &= joins_right.take(ids[:-1], mode="clip")
        goes_on[segments.borders.offsets[:-1]] = False
        starts: Array = np.maximum.accumulate(np.arange(len(ids)) * ~goes_on)
        return starts

    def check_model(self, model: Model) -> None:
        if model.generates or model.has_decoder:
            raise ArgumentError(
                f"{model.name} predicts each token from those before it, but MaskedLM's labels are for an encoder, "
                "which predicts a token in its own place. Use a model from AutoModelForMaskedLM, or another objective."
            )
        check_predicts_tokens(model)

    def show(self, lane: str, number: int, segment: Mapping[str, Array]) -> list[Shown]:
        hidden = segment[LABELS][segment[LABELS] != IGNORE]
        return [*super().show(lane, number, segment), Shown(LABELS, hidden, np.ones(len(hidden), bool), is_text=False)]


@dataclass(unsafe_hash=True)
class SpanCorruption(EncoderDecoder):
    """T5's objective, for `Loader(objective=...)`: replace spans with sentinels, and make the spans the labels.

    The labels of a document are each span behind its sentinel, and then the EOS. Its first and last tokens are never
    hidden. The noise is keyed as that of `MaskedLM`.

    Args:
        rate: The share of a document's tokens that are hidden.
        mean_span: The mean number of tokens in a span.
        sentinel_ids: The tokens for the first span, the second and so on. The default is the `<extra_id_0>`,
            `<extra_id_1>` and so on of the store's tokenizer.
        eos_id: The token that ends the labels. The default is that of the store's tokenizer.
        target_length: A constant width for the labels, as compiled models want. A row that needs more is an error.

    Examples:
        >>> loader = Loader(pad(store, 512), 64, objective=SpanCorruption(rate=0.15, mean_span=3))
    """

    rate: float = 0.15
    mean_span: float = 3
    _: KW_ONLY
    sentinel_ids: Sequence[int] | None = None
    eos_id: int | None = None
    target_length: int | None = None

    name = "spans"

    def __post_init__(self) -> None:
        _check_rate(self.rate)
        _check_number("mean_span", self.mean_span, 1, _MAX_ID)
        _check_optional("eos_id", self.eos_id, 0)
        _check_optional("target_length", self.target_length, 1)
        self.sentinel_ids = _as_ids("sentinel_ids", self.sentinel_ids)

    def setup(self, sources: Sequence[Rows]) -> None:
        vocabulary = _vocabulary_of_plain_texts(self, sources)
        if self.for_model and self.shape.packed:
            raise ArgumentError(
                "transformers' encoder-decoder models take one mask for both the encoder and the cross-attention, so "
                "the documents of a packed row would see each other. Use pad, or format='torch' with "
                "block_diagonal_mask."
            )
        sentinel_ids = vocabulary.sentinel_ids if self.sentinel_ids is None else self.sentinel_ids
        if not sentinel_ids:
            raise _lacks(vocabulary, "sentinel tokens such as <extra_id_0>", "SpanCorruption(sentinel_ids=[...])")
        eos_id = vocabulary.entry.eos_id if self.eos_id is None and vocabulary.entry else self.eos_id
        if eos_id is None:
            raise _lacks(vocabulary, "EOS token", "SpanCorruption(eos_id=...)")
        self._check_sentinels_suffice(sources, len(sentinel_ids))
        if LOSS_MASK in self.tracks[0].columns or self.has_weights:
            raise ArgumentError(
                "The store has a loss mask or loss weights, but SpanCorruption hides spans anywhere in a document, and "
                "so would train on what the mask excludes. Prepare the data with schema='text', or use MaskedLM, which "
                "obeys the mask."
            )
        self._sentinel_ids, self._eos_id = np.array(sentinel_ids), eos_id

    def _check_sentinels_suffice(self, sources: Sequence[Rows], sentinels: int) -> None:
        def spans_in(length: int) -> int:
            return int(self._hidden_counts(np.arange(1, length + 1))[1].max(initial=0))

        limit = self.shape.length
        if limit is not None and spans_in(limit) <= sentinels:
            return
        longest = max(_longest_document(rows.documents) for rows in sources)
        longest = min(longest, limit or longest)
        if (spans := spans_in(longest)) > sentinels:
            raise ArgumentError(
                f"A document of {longest:,} tokens has {spans:,} spans, but there are only {sentinels:,} sentinels. "
                "Use shorter rows, a larger mean_span or a lower rate, or give more sentinel_ids."
            )

    @property
    def shapes(self) -> dict[str, RowShape]:
        shape, width = self.shape, self.target_length
        if width is None and shape.fixed and shape.length:
            width = int(self._target_lengths(np.arange(1, shape.length + 1)).max())
        multiple = _PACKED_MULTIPLE if shape.packed else shape.multiple_of
        return {MAIN: shape, DECODER: RowShape(shape.packed, width, multiple, fixed=width is not None)}

    def lanes(self, tracks: Sequence[Segments]) -> list[Lane]:
        [segments] = tracks
        borders, ids = segments.borders, segments.columns[IDS].astype(self.dtype)
        tokens, spans = self._hidden_counts(borders.lengths)
        starts, sizes = _place_spans(segments, tokens, spans)
        hidden, sentinels = ranges(starts, sizes), self._sentinel_ids[ranges(0, spans)]

        with_sentinels = np.insert(ids[hidden], offsets_of(sizes)[:-1], sentinels)
        targets = Ragged(with_sentinels, offsets_of(tokens + spans)).append(self._eos_id)
        decoder = self._decoder_lane(targets.values, Borders.of(borders.counts, targets.lengths), segments.documents)
        if self.target_length and (longest := int(decoder.borders.row_lengths.max())) > self.target_length:
            raise ArgumentError(
                f"A row has {longest} labels, but target_length is {self.target_length}; raise target_length."
            )

        # A sentinel takes the place of its span's first token, in the other columns too.
        stays = np.ones(len(ids), bool)
        stays[hidden], stays[starts], ids[starts] = False, True, sentinels
        encoder = self.lane(segments, MAIN, {IDS: (ids, self.pad_id)})
        arrays = {key: (values[stays], fill) for key, (values, fill) in encoder.arrays.items()}
        shortened = Borders.of(borders.counts, borders.lengths - tokens + spans)
        return [replace(encoder, borders=shortened, arrays=arrays), decoder]

    def count_targets(self, segments: Segments) -> Array:
        return segments.borders.sum_by_row(self._target_lengths(segments.borders.lengths))

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        borders = Borders.of(located[MAIN].counts, located[MAIN].pieces.lengths)
        tokens, spans = self._hidden_counts(borders.lengths)
        inputs, targets = borders.lengths - tokens + spans, self._target_lengths(borders.lengths)
        return {MAIN: borders.sum_by_row(inputs), DECODER: borders.sum_by_row(targets)}

    def _hidden_counts(self, lengths: Array) -> tuple[Array, Array]:
        """Count the tokens that each segment hides, and its spans. A token that stays lies on both sides of a span.

        The counts follow from the lengths alone, so every rank knows the widths and the targets of a global batch
        without reading it. Only the places are random.
        """
        wanted = np.maximum(np.rint((lengths - 1) * self.rate).astype(np.int64), 1)
        tokens = np.minimum(wanted, np.maximum(lengths - 2, 0))
        spans = np.maximum(np.rint(tokens / self.mean_span).astype(np.int64), 1)
        return tokens, np.minimum(spans, np.minimum(tokens, lengths - tokens - 1))

    def _target_lengths(self, lengths: Array) -> Array:
        tokens, spans = self._hidden_counts(lengths)
        with_eos: Array = tokens + spans + 1
        return with_eos


def _place_spans(segments: Segments, tokens: Array, spans: Array) -> tuple[Array, Array]:
    """Draw where each span begins among all the segments' tokens, and its length."""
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


def _below(chance: float, bits: int) -> np.uint64:
    """The number below which a random one of so many bits lies with that chance."""
    return np.uint64(round(chance * 2**bits))


def _vocabulary_of_plain_texts(objective: Objective, sources: Sequence[Rows]) -> Vocabulary:
    """Refuse other data than plain texts in rows that do not overlap, and read their tokenizer."""
    Objective.setup(objective, sources)
    if objective.shape.context:
        raise ArgumentError(f"{type(objective).__name__} cannot use windows, which overlap; use pad or pack.")
    store = tokenizer_store(sources)
    return Vocabulary.read(store.tokenizer, store.tokenizer_file, store.pad_id)


def _longest_document(store: Documents) -> int:
    groups = (
        range(len(store))[first : first + _DOCUMENTS_AT_ONCE] for first in range(0, len(store), _DOCUMENTS_AT_ONCE)
    )
    return max(int(store.lengths(group, MAIN).max()) for group in groups)


def _lacks(vocabulary: Vocabulary, what: str, fix: str) -> ArgumentError:
    if vocabulary.entry is None:
        return ArgumentError(f"The store has no tokenizer, and so no {what}; give {fix}.")
    return ArgumentError(f"The store's tokenizer, {vocabulary.entry.name}, has no {what}; give {fix}.")


def _check_number(name: str, value: object, minimum: int, maximum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not minimum <= float(value) <= maximum:
        raise ArgumentError(f"{name} is {brief(value)}; use a number from {minimum} to {maximum:,}.")


def _check_rate(rate: float) -> None:
    _check_number("rate", rate, 0, 1)
    if rate == 0:
        raise ArgumentError("rate is 0, which would leave no target; use a number above 0, such as 0.15.")


def _check_optional(name: str, value: object, minimum: int) -> None:
    if value is not None:
        check_integer(name, value, minimum, _MAX_ID)


def _as_ids(name: str, ids: object) -> tuple[int, ...] | None:
    if ids is None:
        return None
    if not isinstance(ids, Iterable):
        raise ArgumentError(f"{name} is {brief(ids)}; give a list of token ids.")
    return tuple(check_integer(f"One of {name}", number, 0, _MAX_ID) for number in ids)
