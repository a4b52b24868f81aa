"""The engine's errors and warnings."""

import sys
import warnings
from types import FrameType


class BatchwrightError(Exception):
    """Base of the engine's own errors. The message names the place, the value and the fix."""


class ArgumentError(BatchwrightError, ValueError):
    """An argument that cannot work."""


class InputError(BatchwrightError):
    """An input file or record that cannot be read."""


class StoreError(BatchwrightError):
    """A store that is missing, unfinished or damaged, or an output folder that cannot be used."""


class BatchIndexError(BatchwrightError, IndexError):
    """A document or batch number outside the data."""


class MissingExtraError(BatchwrightError, ImportError):
    """An optional dependency that is not installed."""


class BatchwrightWarning(UserWarning):
    """Data was dropped, cut or repaired, or a setting deserves a second look."""


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "batchwright":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BatchwrightWarning, stacklevel=level)


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value for a message: escaped, so that it stays text, and short."""
    shown = repr(value[: limit + 1] if isinstance(value, str | bytes | list) else value)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def printable(text: str, keep: str = "\n\t") -> str:
    """Spell out escape codes and other characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
