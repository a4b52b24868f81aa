"""What all routes share."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from batchwright._engine.core.ragged import Array, Ragged

Encode = Callable[[Sequence[str]], Ragged]


class Route(Protocol):
    name: str

    def __call__(self, texts: Sequence[str]) -> Ragged: ...


def encode_apart(texts: Sequence[str], is_special: Sequence[bool], usual: Encode, special: Encode) -> Ragged:
    """Give each text to one of two encoders."""
    chosen = np.flatnonzero(is_special)
    if len(chosen) == 0:
        return usual(texts)
    stand_ins = ["" if apart else text for text, apart in zip(texts, is_special, strict=True)]
    return redo(usual(stand_ins), chosen, texts, special)


def redo(ids: Ragged, chosen: Array, texts: Sequence[str], encode: Encode) -> Ragged:
    return ids.replace(chosen, encode([texts[index] for index in chosen.tolist()])) if len(chosen) else ids
