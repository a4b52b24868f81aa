"""`Encoder` turns texts into documents, and spans of characters into masks. A token that overlaps a span is in it."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.kernels import Buffers
from batchwright._engine.core.ragged import Array, Ragged, Texts, offsets_of, ranges
from batchwright._engine.tokenizer.backends import (
    BytesBackend,
    CompiledTokenizer,
    DeferredBackend,
    FastBackend,
    PythonBackend,
    Spanned,
    fastest_backend,
)
from batchwright._engine.tokenizer.reference import Backend, Reference, Sample, Sampler, literal_reference, make_aliases
from batchwright._engine.tokenizer.spec import TokenizerSpec, Tree, steps_of

SpecialTokens = Literal["text", "parse"]
CharacterSpan = tuple[int, int]
# The spans of one mask, for each text.
Spans = Sequence[Sequence[CharacterSpan]]
# A mask's values, and which texts have a token that straddles a span's start.
_Mask = tuple[Array, Array]

_UNKNOWN_LENGTH = 1 << 31
# A whole word may be one unknown token, with a known one for the space before it.
_UNKNOWN_SHARE = 0.4


class Encoder:
    """Turns texts into documents: ids with the tokenizer's usual special tokens and one EOS."""

    def __init__(
        self,
        spec: TokenizerSpec,
        special_tokens: SpecialTokens,
        *,
        reference_only: bool = False,
        hands_over: bool = False,
    ) -> None:
        """With `hands_over`, the caller must give what `take_samples` returns to a `Verifier`."""
        self.spec, self.special_tokens, self._reference_only = spec, special_tokens, reference_only
        self.aliases = make_aliases(spec.control_tokens)
        self._control_ids = np.array(sorted(spec.control_tokens), np.uint32)
        self._reference = None if spec.pipeline is None else Reference(spec.pipeline, spec.loaded_model)
        self._sampler = self._reference and Sampler(self._reference, hands_over=hands_over)

    @cached_property
    def backend(self) -> Backend:
        """The backend that parses the control tokens which a text spells."""
        if self._reference:
            return self._reference if self._reference_only else fastest_backend(self._reference)
        return BytesBackend() if self.spec.python_tokenizer is None else PythonBackend(self.spec.python_tokenizer)

    @cached_property
    def literal_backend(self) -> Backend:
        """The backend that keeps their spellings as text, and parses `aliases` in their place."""
        if self._reference:
            reference = literal_reference(self._reference, self.aliases)
            return reference if self._reference_only else DeferredBackend(reference)  # Few texts need it, as a rule.
        aliases = {self.aliases[text]: number for number, text in self.spec.control_tokens.items()}
        return PythonBackend(self.spec.python_tokenizer, aliases) if aliases else self.backend

    def documents(self, texts: Sequence[str], counters: Counters) -> Ragged:
        return self.wrap(self.bodies(texts, counters))

    def bodies(self, texts: Sequence[str], counters: Counters) -> Ragged:
        """The ids of the texts alone."""
        texts = Texts.of(texts)
        ids = self.backend.encode(texts, counters)
        self._check(texts, ids, counters)
        if len(literal := self._spelling_control_tokens(texts, ids, counters)):
            ids = ids.replace(literal, self.literal_backend.encode([texts[i] for i in literal.tolist()], counters))
        return ids

    def masked_bodies(self, texts: Sequence[str], others: Sequence[Spans], counters: Counters) -> Masked:
        """The ids and counts of `bodies`, with a mask in `others` for each set of spans."""
        return self.with_spans(texts, [()] * len(texts), counters, others=others)

    def completions(
        self, texts: Sequence[str], starts: Sequence[int], counters: Counters, others: Sequence[Spans] = ()
    ) -> Masked:
        """The same ids as `documents`. The mask covers each text from its start on, and the tokens that end it."""
        spans = [[(start, len(text))] for text, start in zip(texts, starts, strict=True)]
        body = self.with_spans(texts, spans, counters, others=others)
        ids, opening = self.wrap(body.ids), len(self.spec.prefix)
        places = ranges(ids.offsets[:-1] + opening, body.ids.lengths)
        masks = np.zeros((1 + len(others), len(ids.values)), bool)
        masks[0, ranges(ids.offsets[:-1] + opening, ids.lengths - opening)] = True
        masks[:, places] = [mask.values for mask in (body.mask, *body.others)]
        mask, *more = (Ragged(values, ids.offsets) for values in masks)
        return Masked(ids, mask, body.straddles, tuple(more))

    def with_spans(
        self,
        texts: Sequence[str],
        spans: Spans,
        counters: Counters,
        *,
        literal: Array | None = None,
        others: Sequence[Spans] = (),
    ) -> Masked:
        """The ids of the texts alone, masked by `spans` and by each of `others`.

        Those at the indices `literal` go to the literal backend. By default they are chosen as `bodies` does.
        """
        texts, masks = Texts.of(texts), [spans, *others]
        masked = self._masker(texts, masks, counters)
        self._check(texts, masked.ids, counters)
        if literal is None:
            literal = self._spelling_control_tokens(texts, masked.ids, counters)
        if len(literal) == 0:
            return masked
        return masked.replace(literal, self._literal_masker(*_chosen(texts, masks, literal), counters))

    def wrap(self, ids: Ragged) -> Ragged:
        """Add the tokenizer's usual special tokens, and an EOS where there is none yet."""
        prefix, suffix, eos = self.spec.prefix, self.spec.suffix, self.spec.eos_id
        adds_eos = eos is not None and eos not in suffix
        added = np.array([*prefix, *suffix, *[eos] * adds_eos], ids.values.dtype)
        # Each document is three pieces: of `added`, of the ids, and of `added` again.
        numbers, starts, lengths = np.zeros((3, len(ids), 3), np.int64)
        numbers[:, 1], starts[:, 1], starts[:, 2] = 1, ids.offsets[:-1], len(prefix)
        lengths[:, 0], lengths[:, 1], lengths[:, 2] = len(prefix), ids.lengths, len(added) - len(prefix)
        if eos is not None and not suffix:
            lengths[:, 2] -= ids.ends_with(eos) | ((ids.lengths == 0) & (prefix[-1:] == (eos,)))
        values = Buffers([added, ids.values], added.dtype).gather(numbers.ravel(), starts.ravel(), lengths.ravel())
        return Ragged(values, offsets_of(lengths.sum(axis=1)))

    def with_control_tokens(self, ids: Ragged) -> Array:
        """The indices of the sequences that hold a control token."""
        if len(self._control_ids) == 0:
            return np.zeros(0, np.int64)
        # Control tokens lie at the ends of a vocabulary, so a range test rules out nearly all ids cheaply.
        middle = self._control_ids.searchsorted(self.spec.vocabulary_size // 2)
        suspect = np.zeros(len(ids.values), bool)
        if middle > 0:
            suspect |= ids.values <= self._control_ids[middle - 1]
        if middle < len(self._control_ids):
            suspect |= ids.values >= self._control_ids[middle]
        places = np.flatnonzero(suspect)
        return np.unique(ids.owners(places[np.isin(ids.values[places], self._control_ids)])) if len(places) else places

    def count_unknown(self, ids: Ragged, counters: Counters) -> None:
        """Count the tokens that stand for text which the vocabulary cannot spell."""
        if self.spec.unknown_id is None or not len(places := np.flatnonzero(ids.values == self.spec.unknown_id)):
            return
        unknown = np.bincount(ids.owners(places), minlength=len(ids))
        bodies = ids.lengths - len(self.spec.prefix) - len(self.spec.suffix)
        counters.count(Count.UNKNOWN_TOKENS, len(places))
        counters.count(Count.MOSTLY_UNKNOWN_TEXTS, int(np.count_nonzero(unknown > _UNKNOWN_SHARE * bodies.clip(1))))

    def take_samples(self) -> list[Sample]:
        return self._sampler.take() if self._sampler else []

    def _spelling_control_tokens(self, texts: Texts, ids: Ragged, counters: Counters) -> Array:
        """Count the texts whose control tokens must stay text, and return their indices."""
        indices = self.with_control_tokens(ids) if self.special_tokens == "text" else np.zeros(0, np.int64)
        if len(indices):
            # A web page may quote a control token. One at a text's edge was more likely put there for a model.
            tokens, stripped = tuple(self.spec.control_tokens.values()), (texts[i].strip() for i in indices.tolist())
            counters.count(Count.CONTROL_TOKEN_DOCUMENTS, len(indices))
            counters.count(
                Count.RENDERED_TEXTS, sum(text.startswith(tokens) or text.endswith(tokens) for text in stripped)
            )
        return indices

    def _check(self, texts: Texts, ids: Ragged, counters: Counters) -> None:
        """Offer the texts to the running check, and count those that lose bytes."""
        if self._sampler:
            self._sampler.offer(texts, ids, self.backend)
        counters.count(Count.UNSPELLED_TEXTS, _count_unspelled(texts, self.spec.missing_bytes))

    @cached_property
    def _masker(self) -> _SpanMasker:
        return _SpanMasker(self.backend)

    @cached_property
    def _literal_masker(self) -> _SpanMasker:
        return _SpanMasker(self.literal_backend)


def _count_unspelled(texts: Texts, missing: bytes) -> int:
    """How many of the texts hold one of the `missing` bytes."""
    if not missing:
        return 0
    content = texts.utf8
    everything = content.values.tobytes()
    found = [byte for byte in missing if byte in everything]
    return len(np.unique(content.owners(np.flatnonzero(np.isin(content.values, found))))) if found else 0


def repair_surrogates(text: str, counters: Counters) -> str:
    """Replace each half of a UTF-16 pair, which JSON can spell and no tokenizer takes, and count the text."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            counters.count(Count.SURROGATE_DOCUMENTS)
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


@dataclass(frozen=True, slots=True)
class Masked:
    """Ids with a `mask`, and with any `others`.

    `straddles` says for each text whether a token begins before one of the mask's spans and reaches into it.
    """

    ids: Ragged
    mask: Ragged
    straddles: Array
    others: tuple[Ragged, ...] = ()

    def replace(self, indices: Array, redone: Masked) -> Masked:
        straddles = self.straddles.copy()
        straddles[indices] = redone.straddles
        others = tuple(mask.replace(indices, new) for mask, new in zip(self.others, redone.others, strict=True))
        return Masked(self.ids.replace(indices, redone.ids), self.mask.replace(indices, redone.mask), straddles, others)


class _SpanMasker:
    """Tokenises, and masks by spans. The reference's offsets are slow, so it gets only what cannot be placed faster."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        reference = backend.reference if isinstance(backend, FastBackend | DeferredBackend) else backend
        self._reference = reference if isinstance(reference, Reference) else None

    def __call__(self, texts: Texts, masks: Sequence[Spans], counters: Counters) -> Masked:
        """Tokenise once, and lay each of `masks` over the tokens. The first is the `mask`."""
        backend = self._backend
        if isinstance(backend, FastBackend) and isinstance(backend.tokenizer, CompiledTokenizer):
            found = backend.tokenizer.with_spans(texts.utf8)
        elif self._byte_lengths is not None:
            found = self._by_lengths(self._byte_lengths, texts, counters)
        else:
            return self._one_by_one(texts, masks, counters)
        masked = _masked(found.ids, [_mask_placed(found, texts, spans) for spans in masks])
        if len(found.refused) == 0:
            return masked
        return masked.replace(found.refused, self._one_by_one(*_chosen(texts, masks, found.refused), counters))

    @cached_property
    def _stripping(self) -> list[int]:
        """The tokens that swallow the white space beside them."""
        added = self._reference.steps["added_tokens"] if self._reference else []
        return [token["id"] for token in added if token["lstrip"] or token["rstrip"]]

    @cached_property
    def _byte_lengths(self) -> Array | None:
        if isinstance(self._backend, BytesBackend):
            return np.ones(256, np.int64)
        return None if self._reference is None else _byte_lengths(self._reference.tree)

    def _by_lengths(self, lengths: Array, texts: Texts, counters: Counters) -> Spanned:
        """Place tokens by their lengths, which add up unless bytes are dropped or changed. fastokens has no offsets."""
        ids, content = self._backend.encode(texts, counters), texts.utf8
        adds_up = np.diff(offsets_of(lengths[ids.values])[ids.offsets]) == content.lengths
        if self._reference is not None and steps_of(self._reference.steps["normalizer"]):
            adds_up &= np.array([unicodedata.is_normalized("NFC", text) for text in texts], bool)
        kept = Ragged(ids.values[np.repeat(adds_up, ids.lengths)], offsets_of(ids.lengths * adds_up))
        sizes = lengths[kept.values]
        borders = offsets_of(sizes)
        starts = borders[:-1] + np.repeat(content.offsets[:-1] - borders[kept.offsets[:-1]], kept.lengths)
        return Spanned(kept, np.column_stack([starts, starts + sizes]), np.flatnonzero(~adds_up))

    def _one_by_one(self, texts: Texts, masks: Sequence[Spans], counters: Counters) -> Masked:
        if self._reference is None:
            ids = self._backend.encode(texts, counters)
            rows = [[self._by_prefixes(text, ids[i], spans[i]) for i, text in enumerate(texts)] for spans in masks]
        else:
            encoded = self._reference.with_offsets(texts)
            ids = Ragged.from_arrays([tokens for tokens, _ in encoded], np.uint32)
            offsets = [self._unstripped(text, *tokens) for text, tokens in zip(texts, encoded, strict=True)]
            rows = [list(map(_by_offsets, offsets, spans)) for spans in masks]
        found = [
            (Ragged.from_arrays([mask for mask, _ in row], bool).values, np.array([flag for _, flag in row], bool))
            for row in rows
        ]
        return _masked(ids, found)

    def _unstripped(self, text: str, ids: Array, offsets: Array) -> Array:
        """Take out of the offsets the white space that a token swallows. A header that does so is still a header."""
        for index in np.flatnonzero(np.isin(ids, self._stripping)).tolist() if self._stripping else ():
            covered = text[offsets[index, 0] : offsets[index, 1]]
            start = offsets[index, 0] + len(covered) - len(covered.lstrip())
            offsets[index] = start, start + len(covered.strip())
        return offsets

    def _by_prefixes(self, text: str, ids: Array, spans: Sequence[CharacterSpan]) -> tuple[Array, bool]:
        """Mask one text without offsets: the tokens before a place are those that the text up to there gives too."""
        mask, straddles, whole = np.zeros(len(ids), bool), False, ids.tolist()
        for start, end in spans:
            if start < end:
                prefixes = self._backend.encode([text[:start], text[:end]], Counters())
                before, through = prefixes[0].tolist(), prefixes[1].tolist()
                first, last = shared_length(whole, before), shared_length(whole, through)
                mask[first : last + (last < len(through))] = True
                straddles |= first < len(before)
        return mask, straddles


def _chosen(texts: Texts, masks: Sequence[Spans], indices: Array) -> tuple[Texts, list[Spans]]:
    """Some of the texts, with their spans."""
    places = indices.tolist()
    return Texts([texts[i] for i in places]), [[spans[i] for i in places] for spans in masks]


def _masked(ids: Ragged, masks: list[_Mask]) -> Masked:
    first, *others = (Ragged(values, ids.offsets) for values, _ in masks)
    return Masked(ids, first, masks[0][1], tuple(others))


def _mask_placed(found: Spanned, texts: Texts, spans: Spans) -> _Mask:
    """Mask all texts at once, from where their tokens lie in the buffer."""
    in_bytes = [_in_bytes(text, within) if within else () for text, within in zip(texts, spans, strict=True)]
    owners = np.arange(len(texts)).repeat(list(map(len, in_bytes)))
    places = np.fromiter(chain.from_iterable(chain.from_iterable(in_bytes)), np.int64, 2 * len(owners))
    starts, ends = places.reshape(-1, 2).T + texts.utf8.offsets[owners]
    token_starts, token_ends = found.spans.T
    first = token_ends.searchsorted(starts, side="right")
    counts = np.maximum(token_starts.searchsorted(ends) - first, 0) * (starts < ends)
    mask, straddles = np.zeros(len(found.spans), bool), np.zeros(len(texts), bool)
    mask[ranges(first, counts)] = True
    covered = counts > 0
    straddles[owners[covered][token_starts[first[covered]] < starts[covered]]] = True
    return mask, straddles


def _by_offsets(offsets: Array, spans: Sequence[CharacterSpan]) -> tuple[Array, bool]:
    """Mask one text by the reference's offsets, which need not be in order."""
    starts, ends = offsets.T
    mask, straddles = np.zeros(len(offsets), bool), False
    # Only the tokens near a span are looked at, or a chat of many turns would take quadratic time.
    furthest_ends, nearest_starts = np.maximum.accumulate(ends), np.minimum.accumulate(starts[::-1])[::-1].copy()
    for start, end in spans:
        near = slice(furthest_ends.searchsorted(start, side="right"), nearest_starts.searchsorted(end))
        inside = (starts[near] < end) & (ends[near] > start) & (start < end)
        mask[near] |= inside
        straddles |= bool((starts[near][inside] < start).any())
    return mask, straddles


def _in_bytes(text: str, spans: Sequence[CharacterSpan]) -> Sequence[CharacterSpan]:
    if text.isascii():
        return spans
    moved, size, done = {}, 0, 0
    for place in sorted({place for span in spans for place in span}):
        size += len(text[done:place].encode())
        moved[place], done = size, place
    return [(moved[start], moved[end]) for start, end in spans]


def _byte_lengths(tree: Tree) -> Array | None:
    """Each id's length, for a byte-level tokenizer that adds nothing: a sum that is right then proves every term."""
    model, splitters = tree["model"], steps_of(tree["pre_tokenizer"])
    kinds = [step["type"] for step in splitters]
    if (
        model["type"] != "BPE"
        or any(model.get(option) for option in ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"))
        or any(step["type"] != "NFC" for step in steps_of(tree["normalizer"]))
        or kinds.count("ByteLevel") != 1
        or not set(kinds) <= {"ByteLevel", "Split", "Digits", "Punctuation"}
        or any(step.get("add_prefix_space") for step in splitters)
    ):
        return None
    # The vocabulary spells each byte as one character.
    sizes = {number: len(piece) for piece, number in model["vocab"].items()}
    sizes |= {token["id"]: len(token["content"].encode()) for token in tree["added_tokens"]}
    if model.get("unk_token") in model["vocab"]:
        sizes[model["vocab"][model["unk_token"]]] = _UNKNOWN_LENGTH
    lengths = np.full(max(sizes) + 1, _UNKNOWN_LENGTH, np.int64)
    lengths[list(sizes)] = list(sizes.values())
    return lengths


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    differences = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))
