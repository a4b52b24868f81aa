"""From spans of characters to masks of tokens. A token that overlaps a span is in it."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.text.checking import EngineMismatchError
from batchwright._engine.text.engines import BytesEngine, Engine, FastEngine, PatientEngine
from batchwright._engine.text.pipeline import steps_of
from batchwright._engine.text.reference import ReferenceEngine

CharacterSpan = tuple[int, int]
_UNKNOWN_LENGTH = 1 << 31


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    differences = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, slots=True)
class Masked:
    """`straddles` says for each text whether a token begins before one of its spans and reaches into it."""

    ids: Ragged
    mask: Ragged
    straddles: Array

    def replace(self, indices: Array, others: "Masked") -> "Masked":
        straddles = self.straddles.copy()
        straddles[indices] = others.straddles
        return Masked(self.ids.replace(indices, others.ids), self.mask.replace(indices, others.mask), straddles)


class SpanMasker:
    """fastokens gives no offsets and the reference's are slow, so tokens' lengths in bytes serve where they can."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        reference = engine.reference if isinstance(engine, FastEngine | PatientEngine) else engine
        self._reference = reference if isinstance(reference, ReferenceEngine) else None
        self._byte_lengths = np.ones(256, np.int64) if isinstance(engine, BytesEngine) else None
        self._normalises = False
        self._stripping: set[int] = set()
        if self._reference is not None:
            tree = self._reference.tree
            self._byte_lengths, self._normalises = _byte_lengths(tree), bool(steps_of(tree["normalizer"]))
            self._stripping = {token["id"] for token in tree["added_tokens"] if token["lstrip"] or token["rstrip"]}

    def __call__(self, texts: Sequence[str], spans: Sequence[Sequence[CharacterSpan]], ledger: Ledger) -> Masked:
        if self._byte_lengths is None:
            return self._one_by_one(texts, spans, ledger)
        ids = self._engine.encode(texts, ledger)
        borders = offsets_of(self._byte_lengths[ids.values])
        bases = borders[ids.offsets]
        measured = [self._in_bytes(text, own) for text, own in zip(texts, spans, strict=True)]
        # A tokenizer may drop a byte that it has no token for, and then the lengths do not add up.
        adds_up = np.diff(bases) == [size for size, _ in measured]
        rows = [(index, *span) for index, (_, own) in enumerate(measured) for span in own if span[0] < span[1]]
        table = np.array(rows, np.int64).reshape(-1, 3)
        owners, starts, ends = table[adds_up[table[:, 0]]].T
        first = borders.searchsorted(bases[owners] + starts, side="right") - 1
        mask, straddles = np.zeros(len(ids.values), bool), np.zeros(len(texts), bool)
        mask[ranges(first, borders.searchsorted(bases[owners] + ends) - first)] = True
        straddles[owners[borders[first] < bases[owners] + starts]] = True
        masked = Masked(ids, Ragged(mask, ids.offsets), straddles)
        if len(odd := np.flatnonzero(~adds_up)):
            redone = self._one_by_one([texts[i] for i in odd.tolist()], [spans[i] for i in odd.tolist()], ledger)
            if not np.array_equal(redone.ids.values, ids.take(odd).values):
                raise EngineMismatchError("fastokens and tokenizers disagree on a text that loses bytes")
            masked = masked.replace(odd, redone)
        return masked

    def _in_bytes(self, text: str, spans: Sequence[CharacterSpan]) -> tuple[int, Sequence[CharacterSpan]]:
        """The text's size and its spans. The size is -1 if the tokenizer will change the text."""
        if text.isascii():
            return len(text), spans
        if self._normalises and not unicodedata.is_normalized("NFC", text):
            return -1, ()
        moved, size, done = {}, 0, 0
        for place in sorted({len(text), *(place for span in spans for place in span)}):
            size += len(text[done:place].encode())
            moved[place], done = size, place
        return size, [(moved[start], moved[end]) for start, end in spans]

    def _one_by_one(self, texts: Sequence[str], spans: Sequence[Sequence[CharacterSpan]], ledger: Ledger) -> Masked:
        pairs = zip(texts, spans, strict=True)
        if self._reference is None:
            found = [self._by_prefixes(text, own, ledger) for text, own in pairs]
        else:
            encoded = self._reference.with_offsets(texts)
            found = [self._by_offsets(*tokens, *pair) for tokens, pair in zip(encoded, pairs, strict=True)]
        ids = Ragged.from_arrays([own for own, _, _ in found], np.uint32)
        mask = Ragged.from_arrays([own for _, own, _ in found], bool)
        return Masked(ids, mask, np.array([own for _, _, own in found], bool))

    def _by_offsets(
        self, ids: Array, offsets: Array, text: str, spans: Sequence[CharacterSpan]
    ) -> tuple[Array, Array, bool]:
        starts, ends = offsets.T
        for index in np.flatnonzero(np.isin(ids, list(self._stripping))).tolist() if self._stripping else ():
            # A header that swallows the whitespace of a reply is still a header.
            covered = text[starts[index] : ends[index]]
            starts[index] += len(covered) - len(covered.lstrip())
            ends[index] = starts[index] + len(covered.strip())
        mask, straddles = np.zeros(len(ids), bool), False
        # Only the tokens near a span are looked at, or a chat of many turns would take quadratic time.
        furthest_ends, nearest_starts = np.maximum.accumulate(ends), np.minimum.accumulate(starts[::-1])[::-1].copy()
        for start, end in spans:
            near = slice(furthest_ends.searchsorted(start, side="right"), nearest_starts.searchsorted(end))
            inside = (starts[near] < end) & (ends[near] > start) & (start < end)
            mask[near] |= inside
            straddles |= bool((starts[near][inside] < start).any())
        return ids, mask, straddles

    def _by_prefixes(self, text: str, spans: Sequence[CharacterSpan], ledger: Ledger) -> tuple[Array, Array, bool]:
        """For a tokenizer without offsets: the tokens before a place are those that its prefix also gives."""
        encoded = self._engine.encode([text, *(text[:place] for span in spans for place in span)], ledger)
        ids, *prefixes = (encoded[index].tolist() for index in range(len(encoded)))
        mask, straddles = np.zeros(len(ids), bool), False
        for (start, end), before, through in zip(spans, prefixes[::2], prefixes[1::2], strict=True):
            if start < end:
                first, last = shared_length(ids, before), shared_length(ids, through)
                mask[first : last + (last < len(through))] = True
                straddles |= first < len(before)
        return encoded[0], mask, straddles


def _byte_lengths(tree: dict[str, Any]) -> Array | None:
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
