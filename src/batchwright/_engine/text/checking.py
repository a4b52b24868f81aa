"""Comparing the ids that are stored with those of a slower, trusted tokenizer."""

from collections.abc import Sequence

import numpy as np

from batchwright._engine.core.errors import BatchwrightError, brief
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.text.reference import ReferenceEngine

# The reference is some 40 times slower, so it sees the first characters of a job and then one in 512.
_FIRST_SAMPLE = 1 << 15
_SAMPLE_RATE = 512
_CHARACTERS_IN_A_TOKEN = 3
_COST_OF_A_TEXT = 16
# A longer text is compared at its start, at its end and somewhere between.
_WHOLE, _EXCERPT = 1 << 15, 1 << 12


class EngineMismatchError(BatchwrightError):
    """A fast route and the reference disagree."""


def fast_engines_in(engine: str | None) -> list[str]:
    """Of those that a receipt or a summary names, the ones that `engine="tokenizers"` rules out."""
    return [name for name in ("fastokens", "word cache") if name in (engine or "")]


class RunningCheck:
    """Compares a sample of an engine's results: random texts, and each that is far longer than all before it."""

    def __init__(self, reference: ReferenceEngine, engine: str) -> None:
        self._reference, self._engine = reference, engine
        self._owed: float = _FIRST_SAMPLE
        self._longest = 0
        self._random = np.random.default_rng(0)

    def __call__(self, texts: Sequence[str], ids: Ragged) -> None:
        self._owed += len(ids.values) * _CHARACTERS_IN_A_TOKEN / _SAMPLE_RATE
        for index in self._random.permutation(len(texts)).tolist() if self._owed > 0 else ():
            self._owed -= self._compare(texts[index], ids[index]) + _COST_OF_A_TEXT
            if self._owed <= 0:
                break
        if len(texts) and (longest := max(map(len, texts))) > 2 * self._longest:
            index = list(map(len, texts)).index(longest)
            self._compare(texts[index], ids[index])

    def _compare(self, text: str, ids: Array) -> int:
        """Return how many characters were compared."""
        self._longest = max(self._longest, len(text))
        cuts = self._cuts(text)
        if cuts is None:
            agree = np.array_equal(ids, self._reference([text]).values)
        else:
            head_end, start, stop, tail_start = cuts
            excerpts = self._reference([text[:head_end], text[start:stop], text[tail_start:]])
            stored, (head, middle, tail) = ids.tobytes(), (excerpts[index].tobytes() for index in range(3))
            agree = stored.startswith(head) and middle in stored and stored.endswith(tail)
        if not agree:
            raise EngineMismatchError(f"{self._engine} and tokenizers disagree on {brief(text)}")
        return len(text) if cuts is None else 3 * _EXCERPT

    def _cuts(self, text: str) -> list[int] | None:
        if len(text) <= _WHOLE:
            return None
        middle = int(self._random.integers(len(text) - 2 * _EXCERPT))
        places = (_EXCERPT, middle, middle + _EXCERPT, len(text) - _EXCERPT)
        cuts = [cut for place in places if (cut := self._reference.find_cut(text, place)) is not None]
        return cuts if len(cuts) == len(places) else None
