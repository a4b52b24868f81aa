"""Lists and dicts as Python prints them, which is how pandas and datasets write them to a CSV file.

`ast.literal_eval` does not do: NumPy prints a list without commas, and a nested one as `array([...], dtype=object)`.
"""

import re
from collections.abc import Iterator
from typing import Any

_TOKEN = re.compile(
    r"""[\s,]*+(
        '(?:[^'\\]++|\\.)*+' | "(?:[^"\\]++|\\.)*+"
        | (?<![\w.])[-+]?\d++(?:\.\d*+)?(?:e[-+]?\d++)?
        | dtype=(?:\w++|'[^']*+') | (?:array|np\.\w++)\( | \w++ | \S
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_WORDS = {"None": None, "nan": None, "True": True, "False": False}
_DEEPEST = 100


def parse_python(text: str) -> Any:
    """Raises a ValueError. Nothing in the text is run."""
    tokens = _tokens(text)
    value = _value(next(tokens, ""), tokens, 0)
    if next(tokens, None) is not None:
        raise ValueError("more follows the value")
    return value


def _tokens(text: str) -> Iterator[str]:
    place = 0
    while found := _TOKEN.match(text, place):
        place = found.end()
        if not found[1].startswith("dtype="):
            yield found[1]


def _value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if len(token) > 1 and token[0] in "'\"":
        return _ESCAPE.sub(_unescape, token[1:-1])
    if token in _WORDS:
        return _WORDS[token]
    if token == "{":
        return dict(_entries(tokens, depth + 1))
    if token in ("[", "("):
        return [_value(each, tokens, depth + 1) for each in _until("]" if token == "[" else ")", tokens)]
    if token.endswith("("):
        [wrapped] = (_value(each, tokens, depth + 1) for each in _until(")", tokens))
        return wrapped
    return int(token) if token.lstrip("+-").isdecimal() else float(token)


def _entries(tokens: Iterator[str], depth: int) -> Iterator[tuple[str, Any]]:
    for token in _until("}", tokens):
        key = _value(token, tokens, depth)
        if next(tokens, "") != ":":
            raise ValueError("a key has no value")
        yield str(key), _value(next(tokens, ""), tokens, depth)


def _until(closer: str, tokens: Iterator[str]) -> Iterator[str]:
    for token in tokens:
        if token == closer:
            return
        yield token
    raise ValueError(f"{closer} is missing")


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])
