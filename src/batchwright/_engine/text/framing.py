"""The tokens that a tokenizer puts around a text, a pair of texts or a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from batchwright._engine.core.contents import Frame
from batchwright._engine.core.ragged import Ragged, offsets_of, ranges

Use = Literal["text", "pair", "target"]


@dataclass(frozen=True)
class Framing:
    """`added` holds the ids before each text, and those after the last.

    `added_types` are their token types, and `text_types` those of the texts. Both are None if the tokenizer makes none.
    """

    added: tuple[tuple[int, ...], ...]
    added_types: tuple[tuple[int, ...], ...] | None = None
    text_types: tuple[int, ...] | None = None

    @property
    def frame(self) -> Frame:
        return Frame(len(self.added[0]), len(self.added[-1]), sum(map(len, self.added[1:-1])))

    def ids(self, texts: Sequence[Ragged]) -> Ragged:
        """`texts` holds the ids of every document's first text and, for pairs, those of its second."""
        return _interleave(self.added, texts)

    def token_types(self, texts: Sequence[Ragged]) -> Ragged:
        assert self.added_types is not None and self.text_types is not None
        typed = zip(texts, self.text_types, strict=True)
        return _interleave(
            self.added_types, [Ragged(np.full(len(ids.values), own, np.uint16), ids.offsets) for ids, own in typed]
        )

    def without_types(self) -> "Framing":
        return Framing(self.added)


def _interleave(added: Sequence[Sequence[int]], texts: Sequence[Ragged]) -> Ragged:
    offsets = offsets_of(np.sum([text.lengths for text in texts], axis=0) + sum(map(len, added)))
    values, places = np.empty(offsets[-1], texts[0].values.dtype), offsets[:-1].copy()
    for tokens, text in zip(added, [*texts, None], strict=True):
        for token in tokens:
            values[places] = token
            places += 1
        if text is not None:
            values[ranges(places, text.lengths)] = text.values
            places += text.lengths
    return Ragged(values, offsets)
