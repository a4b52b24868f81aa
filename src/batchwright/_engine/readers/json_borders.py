"""Finding where JSON values begin and end without decoding them. NumPy does it, a chunk at a time."""

import numpy as np

QUOTE, COMMA, OPEN, CLOSE = 1, 2, 3, 4
# What may stand between top-level values: files that were joined with `cat` keep their byte-order marks.
BETWEEN = b" \t\r\n,\xef\xbb\xbf"

_KINDS = bytes(
    {'"': QUOTE, ",": COMMA, "[": OPEN, "{": OPEN, "]": CLOSE, "}": CLOSE}.get(chr(byte), 0) for byte in range(256)
)


class Borders:
    """Finds the brackets of top-level values, and the commas directly inside them."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def find(self, chunk: bytes) -> list[tuple[int, int]]:
        """Each border's position and kind."""
        if self._escaped:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = chunk.endswith(b"\\")
        everywhere = np.frombuffer(chunk.translate(_KINDS), np.uint8)
        places = np.flatnonzero(everywhere != 0)
        kinds = everywhere[places]
        is_quote = kinds == QUOTE
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        if len(places):
            self._in_string = bool(in_string[-1])
        outside = ~(in_string | is_quote)
        places, kinds = places[outside], kinds[outside]
        closes = kinds == CLOSE
        depths = self._depth + np.cumsum((kinds == OPEN).astype(np.int8) - closes, dtype=np.int64)
        if len(places):
            self._depth = int(depths[-1])
        chosen = np.where(closes, depths <= 0, depths == 1)
        return list(zip(places[chosen].tolist(), kinds[chosen].tolist(), strict=True))
