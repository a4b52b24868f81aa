"""From paths, globs, folders and URLs to a sorted list of files."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from batchwright._engine.core.errors import InputError, brief, warn
from batchwright._engine.readers.model import InputFormat, ReadOptions, Source

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
_OTHER_TEXT = {".md", ".rst", ".py", ".text"}


def find_sources(paths: Sequence[str], options: ReadOptions, exclude: Path) -> list[Source]:
    """`exclude` is the output folder, which may lie inside an input folder."""
    files = {file for path in paths for file in _expand(path, options, exclude)}
    return [_source(file, options) for file in sorted(files)]


def current_stamp(source: Source, options: ReadOptions) -> tuple[int, str]:
    """The file's size and stamp as they are now."""
    now = _source(source.path, options)
    return now.size, now.stamp


def change_times(sources: Sequence[Source]) -> list[int]:
    """Unlike a modification time, a local file's change time cannot be set back."""
    return [Path(source.path).stat().st_ctime_ns for source in sources]


def _expand(path: str, options: ReadOptions, exclude: Path) -> Iterator[str]:
    pattern = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH110, PTH207
    if not matches:
        raise InputError(f"No file matches {brief(path, 200)}. Check the path, or give texts as {{'text': ...}}.")
    for match in map(Path, matches):
        inside = [p for p in match.rglob("[!.]*") if p.is_file()] if match.is_dir() else [match]
        files = [str(file) for file in inside if not file.is_relative_to(exclude)]
        if match.is_dir() and not options.input_format:
            known = [file for file in files if _suffixes(file)[0] in _FORMATS]
            if len(known) < len(files):
                warn(f"Left out {len(files) - len(known)} files of unknown format in {match}.")
            files = known
        yield from files


def _suffixes(path: str) -> tuple[str, str | None]:
    name = PurePosixPath(path.lower())
    compression = _COMPRESSIONS.get(name.suffix)
    return (name.with_suffix("") if compression else name).suffix, compression


def _source(path: str, options: ReadOptions) -> Source:
    suffix, compression = _suffixes(path)
    kind = options.input_format or _FORMATS.get(suffix) or ("text" if suffix in _OTHER_TEXT else None)
    if kind is None:
        raise InputError(f"{path}: the extension {suffix!r} names no known format. Give input_format.")
    try:
        status = Path(path).stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return Source(path, status.st_size, str(status.st_mtime_ns), kind, compression)
