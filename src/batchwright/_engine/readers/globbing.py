"""Local globs. Python's own passes over a folder that it cannot read, and so would lose its files in silence."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from batchwright._engine.io.remote import WILDCARD
from batchwright._engine.readers.locations import explained

# Only root may read it, and it holds nobody's data.
_LOST_AND_FOUND = "lost+found"


def expand(folder: Path, parts: Sequence[str], above: frozenset[str] = frozenset()) -> Iterator[tuple[str, bool]]:
    """The paths below `folder` that fit a pattern's `parts`, each with whether it is a folder's.

    As in a shell, wildcards match no hidden name.
    """
    if not parts:
        yield str(folder), os.path.isdir(folder)  # noqa: PTH112 (this one never raises)
    elif parts[0] == "**":
        # `above` holds the folders that this `**` has entered, to which a link may lead back.
        if (real := os.path.realpath(folder)) not in above:
            yield from expand(folder, parts[1:])
            for path, is_folder in _entries(folder, "*"):
                if is_folder:
                    yield from expand(Path(path), parts, above | {real})
                elif len(parts) == 1:
                    yield path, False
    elif WILDCARD.search(parts[0]):
        for path, is_folder in _entries(folder, parts[0]):
            if len(parts) == 1:
                yield path, is_folder
            elif is_folder:
                yield from expand(Path(path), parts[1:])
    elif exists(folder / parts[0]):
        yield from expand(folder / parts[0], parts[1:])


def exists(path: Path) -> bool:
    """Unlike `os.path.lexists`, this does not take "may not look" for "not there"."""
    with explained(path):
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
    return True


def _entries(folder: Path, pattern: str) -> list[tuple[str, bool]]:
    """Each fitting path, and whether it is a folder's."""

    def fits(name: str) -> bool:
        is_hidden = name.startswith(".") and not pattern.startswith(".")
        return fnmatchcase(name, pattern) and not is_hidden and name != _LOST_AND_FOUND

    with explained(folder):
        try:
            with os.scandir(folder) as listing:
                return [(entry.path, entry.is_dir()) for entry in listing if fits(entry.name)]
        except NotADirectoryError:
            return []
