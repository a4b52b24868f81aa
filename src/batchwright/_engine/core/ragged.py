"""Sequences of different lengths as one array of values plus int64 offsets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Array | int, lengths: Array) -> Array:
    """Join `arange(start, start + length)` for every pair."""
    ends = lengths.cumsum(dtype=np.int64)
    joined = np.repeat(starts + lengths - ends, lengths)
    joined += np.arange(len(joined))
    return joined


def group_indices(keys: Array) -> list[tuple[int, Array]]:
    """Each distinct key, with the indices that hold it. Keys are small and not negative."""
    if len(keys) == 0:
        return []
    counts = np.bincount(keys)
    # NumPy sorts keys of up to 16 bits by radix, in linear time.
    order = np.argsort(keys.astype(np.min_scalar_type(len(counts) - 1)), kind="stable")
    bounds = offsets_of(counts).tolist()
    return [(key, order[bounds[key] : bounds[key + 1]]) for key in np.flatnonzero(counts).tolist()]


@dataclass(frozen=True, slots=True)
class Ragged:
    """Sequences of different lengths: number `i` is `values[offsets[i]:offsets[i + 1]]`, and `offsets` starts at 0."""

    values: Array
    offsets: Array

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[Any]], dtype: DTypeLike) -> Self:
        offsets = offsets_of([len(items) for items in lists])
        return cls(np.fromiter(chain.from_iterable(lists), dtype, offsets[-1]), offsets)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], dtype: DTypeLike) -> Self:
        values = np.concatenate(arrays, dtype=dtype, casting="unsafe") if len(arrays) else np.empty(0, dtype)
        return cls(values, offsets_of([len(array) for array in arrays]))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The sequences of one or more parts, one part after another."""
        if len(parts) == 1:
            return parts[0]
        bases = offsets_of([len(part.values) for part in parts])
        ends = [part.offsets[1:] + base for part, base in zip(parts, bases[:-1], strict=True)]
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([bases[:1], *ends]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def take(self, indices: Array) -> "Ragged":
        lengths = self.lengths[indices]
        return Ragged(self.values[ranges(self.offsets[indices], lengths)], offsets_of(lengths))

    def replace(self, indices: Array, others: "Ragged") -> "Ragged":
        """Return a copy in which the sequences at `indices` are `others`."""
        lengths, pieces, done = self.lengths, [], 0
        lengths[indices] = others.lengths
        # The stretches between are copied whole, since few sequences are replaced as a rule.
        for place in np.argsort(indices).tolist():
            pieces += [self.values[done : self.offsets[indices[place]]], others[place]]
            done = self.offsets[indices[place] + 1]
        return Ragged(np.concatenate([*pieces, self.values[done:]]), offsets_of(lengths))

    def distinct(self) -> tuple["Ragged", Array]:
        """The distinct sequences of bytes, in the order of their first places, and each sequence's index among them."""
        import pyarrow as pa

        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.values)]
        coded = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).dictionary_encode()
        # By way of the buffers, since Arrow's own conversion imports pandas.
        _, offsets, content = coded.dictionary.buffers()
        borders = np.frombuffer(offsets, np.int64, len(coded.dictionary) + 1)
        found = Ragged(np.frombuffer(content, np.uint8, borders[-1]), borders)
        return found, np.frombuffer(coded.indices.buffers()[1], np.int32, len(self))

    def prepend(self, value: int) -> "Ragged":
        """Put `value` before every sequence."""
        return Ragged(np.insert(self.values, self.offsets[:-1], value), self.offsets + np.arange(len(self.offsets)))

    def append(self, value: int) -> "Ragged":
        """Put `value` after every sequence."""
        return Ragged(np.insert(self.values, self.offsets[1:], value), self.offsets + np.arange(len(self.offsets)))

    def ends_with(self, value: int) -> Array:
        result: Array = self.lengths > 0
        result[result] = self.values[self.offsets[1:][result] - 1] == value
        return result

    def owners(self, positions: Array) -> Array:
        """The sequence in which each index into `values` lies."""
        return np.searchsorted(self.offsets, positions, side="right") - 1


class Texts(Sequence[str]):
    """Texts as strings and as one buffer of UTF-8. Either form is made from the other only if it is asked for."""

    def __init__(self, texts: Sequence[str] | Ragged) -> None:
        self._given = texts

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        return texts if isinstance(texts, Texts) else cls(texts)

    @cached_property
    def utf8(self) -> Ragged:
        if isinstance(self._given, Ragged):
            return self._given
        encoded = list(map(str.encode, self._given))
        return Ragged(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(self._given, Ragged):
            return self._given[index]
        chosen = range(len(self))[index]
        return str(self._given[chosen].data, "utf-8") if isinstance(chosen, int) else [self[i] for i in chosen]

    def __iter__(self) -> Iterator[str]:
        return iter(self[:] if isinstance(self._given, Ragged) else self._given)
