"""From the user's paths to a sorted list of sources, each with its format, size and stamp."""

import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from batchwright._engine.core.errors import InputError, brief, warn
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.urls import is_url, public_name
from batchwright._engine.io.hub import is_in_repository
from batchwright._engine.io.remote import Remote
from batchwright._engine.readers import formats
from batchwright._engine.readers.discovery import Found, discover
from batchwright._engine.readers.held_out import held_out_files
from batchwright._engine.readers.json_lines import holds_lines
from batchwright._engine.readers.json_wrappers import find_wrapper
from batchwright._engine.readers.locations import open_file, unreadable
from batchwright._engine.readers.model import InputFile, InputFormat, ReadOptions, Span
from batchwright._engine.readers.saved_datasets import take_saved_datasets
from batchwright._engine.readers.streams import HEAD_BYTES, open_text

# What file systems call a file's version, best first.
_STAMP_KEYS = ("etag", "generation", "blob_id", "crc", "mtime", "lastmodified", "last_modified", "last-modified")
_LAST_RESORT_KEYS = ("updated", "modify", "modified", "created")
_REQUESTS_AT_ONCE = 16
_LISTED = 3
_NOT_PLAIN = re.compile(rb"[\r\n]|\[\s*[{\[]")


def find_sources(paths: Sequence[str], options: ReadOptions, exclude: Path | None = None) -> list[InputFile]:
    """`exclude` is the output folder, which may lie inside an input folder."""
    found = Found()
    for path in paths:
        discover(path, options, exclude, found)
    take_saved_datasets(found, options)
    # Sorted and told apart by their public names, so that credentials decide nothing.
    names = {location: public_name(location) for location in _data_files(found, options)}
    locations = sorted(names, key=lambda location: (names[location], location))
    _report(found.left_out, held_out_files(set(locations) - found.named))

    def describe(location: str) -> InputFile:
        pinned = found.commits.pinned(location, options.storage_options)
        return _source(names[location], pinned, found.details.get(location, {}), options)

    if not any(map(is_url, locations)):
        return list(map(describe, locations))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return _without_twins(pool.map(describe, locations))


def current_stamp(source: InputFile, options: ReadOptions) -> tuple[int, str]:
    """The file's size and stamp as they are now."""
    if is_in_repository(source.location):
        return source.size, source.stamp  # It is pinned to a commit.
    return _size_and_stamp(source.location, {}, options)


def change_times(sources: Sequence[InputFile]) -> list[int]:
    """Unlike a modification time, a local file's change time cannot be set back."""
    return [0 if is_url(source.path) else _status(source.location).st_ctime_ns for source in sources]


def _data_files(found: Found, options: ReadOptions) -> set[str]:
    files = found.named | found.saved
    named = {formats.named_format(location) for location in found.matched if not formats.describes_data(location)}
    # A glob that matches nothing known gets the error that names input_format.
    any_known = any(map(formats.named_format, found.matched))
    # A glob that also matches data files, as "data/*" does, was not after their README.
    any_data = bool(named - {None, "text", *(formats.SECONDARY if "text" in named else ())})
    secondary: set[str] = set()
    for location in (found.matched | found.inside) - files:
        in_folder = any_data or location not in found.matched
        if in_folder and options.input_format != "text" and formats.describes_data(location):
            found.leave_out(location, "not data")
        elif kind := options.input_format or formats.named_format(location, in_folder=in_folder):
            (secondary if kind in formats.SECONDARY and not options.input_format else files).add(location)
        elif in_folder or any_known:
            found.leave_out(location, "of unknown format; input_format reads them")
        else:
            files.add(location)
    if all(formats.named_format(location) in formats.SECONDARY for location in files):
        return files | secondary
    for location in secondary:
        found.leave_out(location, "beside files of other formats; give them by name to read them")
    return files


def _without_twins(sources: Iterable[InputFile]) -> list[InputFile]:
    """URLs that differ only in their credentials are one file, unless the server says otherwise."""
    named: dict[str, InputFile] = {}
    for source in sources:
        twin = named.setdefault(source.path, source)
        if twin is not source and (twin != source or not source.stamp):
            raise InputError(
                f"Two URLs of {source.path} differ only in their login or signature, but may be different files. "
                "Give one of them, or add a parameter to each that tells them apart."
            )
    return list(named.values())


def _report(left_out: Mapping[str, set[str]], held_out: set[str]) -> None:
    for reason, locations in sorted(left_out.items()):
        warn(f"Left out {_listed(locations)} ({reason}).")
    if held_out:
        warn(
            f"The input holds held-out data beside the training split: {_listed(held_out)}. All of it goes into one "
            "store. To keep the splits apart, prepare each from its own files, as with 'data/train*'."
        )


def _listed(locations: set[str]) -> str:
    listed = ", ".join(brief(public_name(location), 200) for location in sorted(locations)[:_LISTED])
    return listed + (f" and {len(locations) - _LISTED:,} more" if len(locations) > _LISTED else "")


def _source(name: str, location: str, listed: Mapping[str, Any], options: ReadOptions) -> InputFile:
    size, stamp = _size_and_stamp(location, listed, options)
    extension, compression = formats.extensions(location)
    kind = options.input_format or formats.named_format(location)
    if kind is None:
        raise InputError(
            f"{name}: the extension {extension!r} names no known format. Give input_format: "
            f"one of {', '.join(map(repr, get_args(InputFormat)))}."
        )
    source = InputFile(name, size, stamp, kind, compression, None if location == name else location)
    if options.field and kind in ("json", "jsonl"):
        return replace(source, format="json", wrapper=tuple(options.field.split(".")))
    return _by_content(source, options) if kind == "json" else source


def _by_content(source: InputFile, options: ReadOptions) -> InputFile:
    """A .json file may hold an array, a wrapper around one, or JSON Lines."""
    if _is_one_plain_object(source, options):
        return replace(source, format="jsonl")
    with open_text(Span(source, source.size), options, Ledger()) as stream:
        may_guess = options.field is None and stream.head.lstrip().startswith(b"{")
        if may_guess and (wrapper := find_wrapper(stream.chunks, options.named_columns)):
            return replace(source, wrapper=wrapper)
        return replace(source, format="jsonl") if holds_lines(stream.head, in_doubt=False) else source


def _is_one_plain_object(source: InputFile, options: ReadOptions) -> bool:
    """A short cut for folders with a small file for each record."""
    if source.size > HEAD_BYTES or options.encoding or is_url(source.location):
        return False
    with open_file(source, options) as file:
        content = file.read(HEAD_BYTES).rstrip()
    return content.startswith(b'{"') and content.endswith(b"}") and not _NOT_PLAIN.search(content)


def _size_and_stamp(location: str, listed: Mapping[str, Any], options: ReadOptions) -> tuple[int, str]:
    """The stamp is empty where a server offers none."""
    if not is_url(location):
        status = _status(location)
        return status.st_size, str(status.st_mtime_ns)
    # Only these are sure to be spelt alike in a listing and in a file's own details.
    if not (listed.get("ETag") or listed.get("blob_id")):
        remote = Remote(location, options.storage_options)
        remote.system.invalidate_cache()
        listed = remote.attempt(lambda: remote.system.info(remote.path))
    details = {str(key).lower(): value for key, value in listed.items()}
    stamp = next((details[key] for key in (*_STAMP_KEYS, *_LAST_RESORT_KEYS) if details.get(key)), "")
    return details.get("size") or 0, str(stamp.timestamp() if isinstance(stamp, datetime) else stamp)


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than this)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{public_name(path)} is a pipe or a device, which cannot be read twice. "
                "Save its content to a file, or give the records as an iterable."
            )
        if not os.access(path, os.R_OK):
            Path(path).open("rb").close()  # For the system's own words.
    except OSError as error:
        raise unreadable(path, error) from None
    return status
