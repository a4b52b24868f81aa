"""From texts to their words, with a Python object only for each distinct one."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwright._engine.core.ragged import Array, Ragged, offsets_of

_SPACE, _LETTER, _MARK = 0, 1, 2
_SPACES, _MARKS = string.whitespace.encode(), string.punctuation.encode()
_KINDS = bytes(_SPACE if byte in _SPACES else _LETTER for byte in range(256))
_KINDS_WITH_MARKS = bytes(_MARK if byte in _MARKS else kind for byte, kind in enumerate(_KINDS))


@dataclass(frozen=True, slots=True)
class SplitTexts:
    """Word `n` is `distinct[indices[n]]`, and text `i` has the words from `firsts[i]` up to `firsts[i + 1]`."""

    distinct: list[bytes]
    indices: Array
    firsts: Array


def split_words(texts: Sequence[str], *, isolate_punctuation: bool) -> SplitTexts:
    """At ASCII white space. `isolate_punctuation` makes each ASCII punctuation mark a word of its own."""
    contents = [text.encode() for text in texts]
    joined = b" ".join(contents)
    kinds = np.frombuffer(joined.translate(_KINDS_WITH_MARKS if isolate_punctuation else _KINDS), np.uint8)
    is_letter, is_kept = kinds == _LETTER, kinds != _SPACE
    begins = is_kept.copy()
    begins[1:] &= ~(is_letter[1:] & is_letter[:-1])
    firsts = np.flatnonzero(begins).searchsorted(offsets_of([len(content) + 1 for content in contents]))

    letters = np.frombuffer(joined.translate(None, _SPACES), np.uint8)
    distinct, indices = Ragged(letters, np.append(np.flatnonzero(begins[is_kept]), len(letters))).distinct()
    return SplitTexts(distinct.append(ord(" ")).values.tobytes().split(), indices, firsts)
