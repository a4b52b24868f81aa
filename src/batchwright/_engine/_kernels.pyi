"""The C extension, whose source is in csrc/. Every function works without the GIL.

A buffer is anything contiguous: bytes, a memoryview or an array. A bad size or index raises `ValueError`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

def hash_pairs(rows: _Buffer, /) -> bytearray:
    """A hash table of rows of four uint32, by the first two. It is itself such rows."""

def new_memory() -> object:
    """An empty word cache. It serves one set of tables, and one call at a time."""

def new_characters(characters: _Buffer, text: _Buffer, /) -> bytearray:
    """The code points in some UTF-8 that the table of `characters` lacks, each once, as uint32."""

def encode(
    memory: object,
    rules: _Buffer,
    tokens: _Buffer,
    trie: _Buffer,
    merges: _Buffer,
    characters: _Buffer,
    normalize: Callable[[str], str | None],
    text: _Buffer,
    offsets: _Buffer,
    wants_spans: bool,
    /,
) -> tuple[bytearray, bytearray, bytearray, bytearray]:
    """Encode the UTF-8 texts between int64 `offsets`.

    Returns the uint32 ids, and in int64: their offsets, the start and end in `text` of each id, and the indices of the
    texts that are left to the reference. Those have no ids.
    """

def take_json_column(lines: _Buffer, key: bytes, /) -> tuple[bytearray, bytearray, bytearray] | None:
    """The UTF-8 of the strings under `key`, their int64 offsets, and the objects without them, each before a comma.

    None unless each line is one object that has the key once, with a valid string. The rest is not checked.
    """

def hold(buffers: tuple[_Buffer, ...], /) -> object:
    """Keep buffers open for `gather`."""

def gather(held: object, item_size: int, numbers: _Buffer, starts: _Buffer, lengths: _Buffer, /) -> bytearray:
    """Join `lengths[i]` items of the buffer `numbers[i]`, from `starts[i]` on. All three are int64."""

def pad_rows(out: _Buffer, values: _Buffer, lengths: _Buffer, fill: _Buffer, left: bool, /) -> None:
    """Spread `values` over the rows of `out`, by int64 `lengths`. `fill` is one item, and so gives their size."""

def number_tokens(
    segment_ids: _Buffer,
    positions: _Buffer,
    item_size: int,
    lengths: _Buffer,
    counts: _Buffer,
    first_position: int,
    left: bool,
    /,
) -> None:
    """Fill two rectangles of int32 or int64, whose rows hold `counts` segments of these `lengths`, both int64."""
