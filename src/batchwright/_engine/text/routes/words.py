"""Encoding each distinct word once, for pipelines that never look across white space: BERT, T5, XLM-R."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

import numpy as np
import regex

from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.text.literal import any_of
from batchwright._engine.text.pipeline import Tree, kinds_of, steps_of
from batchwright._engine.text.reference import ReferenceEngine
from batchwright._engine.text.routes.base import Encode, encode_apart, redo
from batchwright._engine.text.routes.splitting import split_words
from batchwright._engine.text.routes.unigram import PlainUnigram

# Steps that change a character, or a cluster of them, by itself alone.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
_SPACE_DROPPERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_SPACES = (" ", "\t", "\n", "\r", "\r\n")
# Words are split at these too, and normalizers delete them.
_FALSE_SPACES = ("\v", "\f")
# SentencePiece's normalizer works on grapheme clusters, and such a word forms one with the space beside it.
_CLINGS = regex.compile(r"\A[\p{M}\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]|\p{GCB=Prepend}\Z")
_NEEDS_CONTEXT = np.iinfo(np.uint32).max  # In place of such a word's ids.

# A full cache starts afresh. Frequent words are back at once, and it stays under about 100 MB.
_MOST_WORDS, _MOST_BYTES = 1 << 19, 1 << 24
_LONGEST_TEXT = 1 << 22


def stays_within_words(tree: Tree, reference: ReferenceEngine) -> bool:
    """Whether a text's ids are those of its words, one after the other."""
    splitters = steps_of(tree["pre_tokenizer"])
    if not splitters or splitters[0]["type"] not in _SPACE_DROPPERS:
        return False
    if any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in splitters[1:]):
        return False
    if not set(kinds_of(tree["normalizer"])) <= _LOCAL_NORMALIZERS:
        return False
    keeps_spaces = all(len(reference.normalize(f"a{space}a").split()) == 2 for space in _SPACES)
    return keeps_spaces and not any(map(str.isspace, "".join(_added_spellings(tree, reference))))


def _added_spellings(tree: Tree, reference: ReferenceEngine) -> list[str]:
    tokens = tree["added_tokens"]
    normalized = [reference.normalize(token["content"]) for token in tokens if token["normalized"]]
    return [*(token["content"] for token in tokens), *normalized]


class WordCache:
    """The ids of the words seen so far. Looking one up runs no Python."""

    _ids: Ragged
    _bytes: int

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._clear()

    def __call__(self, words: list[bytes], indices: Array) -> Ragged:
        """The ids of the words at `indices`."""
        if len(self._numbers) > _MOST_WORDS or self._bytes > _MOST_BYTES:
            self._clear()
        known = len(self._numbers)
        try:
            numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
            if new_words := list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1]:
                self._learn(new_words)
        except BaseException:
            self._clear()  # It holds words whose ids it lacks.
            raise
        starts = self._ids.offsets[numbers]
        lengths = (self._ids.offsets[numbers + 1] - starts)[indices]
        return Ragged(self._ids.values[ranges(starts[indices], lengths)], offsets_of(lengths))

    def _learn(self, words: list[bytes]) -> None:
        joined = b" ".join(words)
        self._ids = Ragged.joined([self._ids, self._encode(joined.decode().split(" "))])
        self._bytes += len(joined)

    def _clear(self) -> None:
        self._numbers: dict[bytes, int] = defaultdict(count().__next__)
        self._ids, self._bytes = Ragged.from_lists([], np.uint32), 0


class Words:
    """The route for a pipeline that `stays_within_words`."""

    name = "word cache"

    def __init__(self, tree: Tree, reference: ReferenceEngine) -> None:
        self._reference = reference
        added = any_of(_added_spellings(tree, reference))
        self._plain = PlainUnigram.for_pipeline(tree, reference, added)
        self._cache = WordCache(self._encode_words)
        self._has_clusters = "Precompiled" in kinds_of(tree["normalizer"])
        # BERT makes each punctuation mark a word, so far fewer words are distinct. That would tear "[CLS]" apart.
        self._isolates_punctuation = (
            kinds_of(tree["pre_tokenizer"]) == ["BertPreTokenizer"]
            and kinds_of(tree["normalizer"]) in ([], ["BertNormalizer"])
            and not any(token["normalized"] for token in tree["added_tokens"])
        )
        self._torn = added if self._isolates_punctuation else None

    def __call__(self, texts: Sequence[str]) -> Ragged:
        return encode_apart(texts, list(map(self._must_stay_whole, texts)), self._by_words, self._reference)

    def _must_stay_whole(self, text: str) -> bool:
        if len(text) > _LONGEST_TEXT or any(space in text for space in _FALSE_SPACES):
            return True
        return self._torn is not None and self._torn.search(text) is not None

    def _by_words(self, texts: Sequence[str]) -> Ragged:
        words = split_words(texts, isolate_punctuation=self._isolates_punctuation)
        of_words = self._cache(words.distinct, words.indices)
        ids = Ragged(of_words.values, of_words.offsets[words.firsts])
        return redo(ids, np.unique(ids.owners(np.flatnonzero(ids.values == _NEEDS_CONTEXT))), texts, self._reference)

    def _encode_words(self, words: Sequence[str]) -> Ragged:
        if self._plain is None or not self._plain.pays_for(len(words)):
            return self._encode_any_words(words)
        return encode_apart(words, self._plain.refuses(words), self._plain, self._encode_any_words)

    def _encode_any_words(self, words: Sequence[str]) -> Ragged:
        clings = [self._has_clusters and not word.isascii() and bool(_CLINGS.search(word)) for word in words]
        return encode_apart(words, clings, self._reference, _mark_needing_context)


def _mark_needing_context(words: Sequence[str]) -> Ragged:
    return Ragged(np.full(len(words), _NEEDS_CONTEXT, np.uint32), np.arange(len(words) + 1))
