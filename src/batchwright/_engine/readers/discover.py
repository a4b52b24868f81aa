"""Finding the files that paths, globs, folders, zip archives and URLs stand for, and choosing the data among them.

Where it is not clear which files of a folder, glob or archive are the data, the input is refused.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import InputError, brief, is_url, is_web, public_name, warn
from batchwright._engine.io.layouts import (
    BUILD_NAME,
    BUILD_PREFIX,
    ICEBERG_LOG,
    MANIFEST,
    TABLE_LOGS,
    refuse_foreign_layout,
)
from batchwright._engine.io.remote import WILDCARD, Commits, Listing, Remote, is_folder
from batchwright._engine.readers import picture_folders
from batchwright._engine.readers.base import BATCH_BYTES, FileError, InputFile, ReadOptions
from batchwright._engine.readers.files import check_expansion, explained, list_members, named, open_file, size_and_stamp
from batchwright._engine.readers.formats import (
    FORMATS,
    describes_data,
    extensions,
    file_name,
    find_held_out,
    is_hidden,
    is_litter,
    named_format,
    without_extensions,
)

_REQUESTS_AT_ONCE = 16
_LISTED = 3
_LOST_AND_FOUND = "lost+found"  # Only root may read it, and it holds nobody's data.
_PARTITIONS = re.compile(r"(?<=/)(?:[^/=]+=[^/]*/)+\Z")
_SHARD_NUMBER = re.compile(r"(?<=[-_.])\d")
_STATE = "state.json"
# Beside other data files, these are as often a copy, a cache or a key to them as further data.
_CONTAINERS = (*(name for name, row in FORMATS.items() if row.may_be_copy), "zip")
_LEFT_BY_TOOLS = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|_temporary|_(spark_|common_)?metadata|_(committed|started)_.*", re.S
)
# Texts that are data only where all of it is text.
_NOTES = re.compile(
    r"(notes?|about|info|description|requirements|todo|sources?|labels|classes|vocab|stats|log|\w*sums?)\.txt", re.I
)
# Code, settings, checksums and figures, as they are published with data.
_ACCESSORIES = {
    *(".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".log", ".lock", ".md", ".rst", ".bib"),
    *(".md5", ".sha1", ".sha256", ".idx", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg"),
}


def find_sources(paths: Sequence[str], options: ReadOptions, exclude: Path | None = None) -> list[InputFile]:
    """The data files that `paths` stand for. `exclude` is the output folder, which may lie inside an input folder."""
    finder = _Finder(options, exclude)
    # Each path is judged alone, since what the user lists side by side is meant to be read together.
    files = {file for path in paths for file in _data_files(finder, path)}
    # Sorted by their public names, so that credentials decide nothing.
    locations = sorted(files, key=lambda location: (public_name(location), location))
    if not any(map(is_url, locations)):
        return picture_folders.with_classes(list(map(finder.describe, locations)))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return picture_folders.with_classes(_without_twins(pool.map(finder.describe, locations)))


def _data_files(finder: "_Finder", given: str) -> Iterator[str]:
    found = finder.find(given)
    with named(public_name(given)):
        locations = found.named or _choose_data(finder, found)
    for location in sorted(locations):
        if not _is_zip(location) or finder.options.input_format == "excel":
            yield location
            continue
        with named(public_name(location)):
            if not (members := _choose_data(finder, finder.find_in_zip(location))):
                raise FileError("it holds no file of a known format. Give input_format")
        yield from members


def _without_twins(sources: Iterable[InputFile]) -> list[InputFile]:
    """The files, with one for all URLs that differ only in their credentials. The server must show them as one."""
    by_name: dict[str, InputFile] = {}
    for source in sources:
        twin = by_name.setdefault(source.path, source)
        if twin is not source and (twin != source or not source.stamp):
            raise InputError(
                f"Two URLs of {source.path} differ only in their login or signature, but may be different files. "
                "Give one of them, or add a parameter to each that tells them apart."
            )
    return list(by_name.values())


@dataclass
class _Found:
    """What one path, glob or archive stands for."""

    named: set[str] = field(default_factory=set)  # The file, if it was asked for outright.
    files: set[str] = field(default_factory=set)  # Otherwise, all that lie in the folder or fit the glob.
    matched: set[str] = field(default_factory=set)  # Those of `files` whose own names fit the glob.
    hidden: set[str] = field(default_factory=set)  # The files and folders that were passed over.

    def drop(self, locations: set[str]) -> None:
        self.files -= locations
        self.matched -= locations


class _Finder:
    """Lists local and remote files, and keeps what the listings said about them."""

    def __init__(self, options: ReadOptions, exclude: Path | None) -> None:
        self.options, self._exclude = options, exclude
        self._details: dict[str, dict[str, Any]] = {}
        self._commits = Commits()

    def find(self, given: str) -> _Found:
        if not given or "\0" in given:
            raise _no_match(given)
        if given.startswith(("file://", "local://")):
            given = Remote(given, {}).path
        return self._find_remote(given) if is_url(given) else self._find_local(given)

    def find_in_zip(self, location: str) -> _Found:
        if is_url(location):
            try:
                found = self._find_remote(f"zip://::{location}")
            except InputError as error:
                raise InputError(f"{error} If the server sends only whole files, download the archive first.") from None
            remote = Remote(location, self.options.storage_options)
            check_expansion(self.size(found.files), (remote.details(remote.path) or {}).get("size") or 0)
            return found
        found = _Found()
        for name, size in list_members(location).items():
            member = f"zip://{name}::{location}"
            if hidden := _hidden_part(name.split("/"), ()):
                found.hidden.add(f"zip://{hidden}::{location}")
            elif not is_litter(name.rpartition("/")[2]):
                found.files.add(member)
                self._details[member] = {"size": size}
        return found

    def size(self, locations: Iterable[str]) -> int:
        total = 0
        for location in locations:
            with suppress(OSError):
                total += (
                    (self._details[location].get("size") or 0) if is_url(location) else Path(location).stat().st_size
                )
        return total

    def pinned(self, location: str) -> str:
        """The location, at one commit if it lies in a hub repository."""
        return self._commits.pinned(location, self.options.storage_options)

    def describe(self, location: str) -> InputFile:
        """The file with its size, stamp and format."""
        name, pinned, options = public_name(location), self.pinned(location), self.options
        size, stamp = size_and_stamp(pinned, self._details.get(location, {}), options)
        extension, compression = extensions(location)
        kind = options.input_format or named_format(location)
        if kind is None and options.takes_media and picture_folders.is_picture(location):
            kind = picture_folders.FORMAT
        if kind is None:
            raise InputError(
                f"{name}: the extension {extension!r} names no known format. Give input_format: "
                f"one of {', '.join(map(repr, FORMATS))}."
            )
        source = InputFile(name, size, stamp, kind, compression, None if pinned == name else pinned)
        identify = getattr(FORMATS[kind].reader, "identify", None)
        return identify(source, options) if identify else source

    def _find_local(self, given: str) -> _Found:
        path = Path(os.path.abspath(os.path.expanduser(given)))  # noqa: PTH100, PTH111 (these follow no links)
        found, walked = _Found(), set[str]()
        if os.path.isdir(path):  # noqa: PTH112 (this one never raises)
            self._walk(path, found, walked)
        elif os.path.lexists(path):
            return _Found(named={str(path)})
        else:
            # Brackets in the name of a folder that exists are no pattern.
            base = next(parent for parent in path.parents if os.path.lexists(parent))
            matches = dict(_glob(base, path.relative_to(base).parts))
            matches.pop(str(base), None)
            if not matches:
                raise _no_match(given)
            for match, is_directory in sorted(matches.items()):
                parts = Path(match).relative_to(base).parts if "/_" in match else (match.rpartition("/")[2],)
                if is_litter(parts[-1]):
                    continue
                if hidden := _hidden_part(parts, path.parts, is_directory):
                    found.hidden.add(f"{base}/{hidden}")
                elif is_directory:
                    self._walk(Path(match), found, walked)
                elif not self._belongs_to_store(match):
                    found.matched.add(match)
        found.files |= found.matched
        found.hidden.update(_local_table_logs(found.files))
        return found

    def _walk(self, folder: Path, found: _Found, walked: set[str]) -> None:
        """Add the files below a folder. Links are followed, but no folder is entered twice."""
        real = os.path.realpath(folder)
        is_output = self._exclude is not None and real == os.path.realpath(self._exclude)
        if real in walked or is_output or any(map(BUILD_NAME.fullmatch, folder.parts)):
            return
        walked.add(real)
        with explained(folder), os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.path, entry.is_dir()) for entry in listing if not is_litter(entry.name))
        for name, path, is_directory in entries:
            if is_hidden(name, is_directory):
                found.hidden.add(path)
            elif is_directory:
                self._walk(folder / name, found, walked)
            elif name != MANIFEST or not self._belongs_to_store(path):
                found.files.add(path)

    def _belongs_to_store(self, file: str) -> bool:
        if self._exclude is not None and file.startswith(f"{self._exclude}/"):
            return True
        if file.endswith(f"/{MANIFEST}") and any(
            BUILD_NAME.fullmatch(build.name) for build in Path(file).parent.glob(f"{BUILD_PREFIX}*")
        ):
            return True
        return BUILD_PREFIX in file and any(map(BUILD_NAME.fullmatch, file.split("/")))

    def _find_remote(self, url: str) -> _Found:
        if is_web(url):  # The web has no listings, and its ? begins a query.
            return _Found(named={url})
        is_pinned = self.pinned(url) != url
        remote = Remote(self.pinned(url), self.options.storage_options)
        if not is_pinned:
            remote.system.invalidate_cache()
        path, (first, chained, archive) = remote.path, url.partition("::")
        wildcard = WILDCARD.search(path)
        # `root` is the folder that is listed, and `base` its URL: a listing's names lack protocol, host and login.
        matches: Listing = {}
        if wildcard and (is_pinned or not remote.system.exists(path)):
            root = path[: path.rfind("/", 0, wildcard.start()) + 1]
            base, matches = first.rstrip("/").removesuffix(path.rstrip("/")[len(root) :]), remote.matches(root, path)
        elif (details := remote.details(path)) is not None:
            if not is_folder(details):
                self._details[url] = details
                return _Found(named={url})
            root, base, matches = path.rstrip("/") + "/" * bool(path), first, {path: details}
        if not matches:
            raise _no_match(url)
        base += "" if base.endswith("/") else "/"
        folders = [name for name, details in matches.items() if is_folder(details)]
        inside = {name: details for folder in folders for name, details in remote.tree(folder).items()}
        found, listed = _Found(), matches | inside
        stores = {name[: build.start()] for name in listed if (build := BUILD_NAME.search(name))}
        for name, details in listed.items():
            parts = name.removeprefix(root).split("/")
            location = base + "/".join(parts) + chained + archive
            if is_folder(details) or not parts[-1] or is_litter(parts[-1]):  # An empty name marks a folder too.
                continue
            if hidden := _hidden_part(parts, path.split("/")):
                found.hidden.add(base + hidden + chained + archive)
            elif not any(map(BUILD_NAME.fullmatch, parts)) and name.removesuffix(MANIFEST) not in stores:
                found.files.add(location)
                self._details[location] = details
                if name not in inside:
                    found.matched.add(location)
        may_be_part = wildcard or "=" in path or root.endswith("/data/")
        if may_be_part and not is_pinned and any(named_format(name) == "parquet" for name in listed):
            found.hidden.update(log + chained + archive for log in _remote_table_logs(remote, root, base))
        return found


def _glob(folder: Path, parts: Sequence[str], above: frozenset[str] = frozenset()) -> Iterator[tuple[str, bool]]:
    """The paths below `folder` that fit a pattern's `parts`, each with whether it is a folder's.

    As in a shell, wildcards match no hidden name. `Path.glob` would silently pass over a folder that it cannot read.
    """
    if not parts:
        yield str(folder), os.path.isdir(folder)  # noqa: PTH112 (this one never raises)
    elif parts[0] == "**":
        # `above` holds the folders that this `**` has entered, to which a link may lead back.
        if (real := os.path.realpath(folder)) not in above:
            yield from _glob(folder, parts[1:])
            for path, is_directory in _entries(folder, "*"):
                if is_directory:
                    yield from _glob(Path(path), parts, above | {real})
                elif len(parts) == 1:
                    yield path, False
    elif WILDCARD.search(parts[0]):
        for path, is_directory in _entries(folder, parts[0]):
            if len(parts) == 1:
                yield path, is_directory
            elif is_directory:
                yield from _glob(Path(path), parts[1:])
    elif _exists(folder / parts[0]):
        yield from _glob(folder / parts[0], parts[1:])


def _entries(folder: Path, pattern: str) -> list[tuple[str, bool]]:
    """Each fitting path, and whether it is a folder's."""

    def fits(name: str) -> bool:
        is_dotted = name.startswith(".") and not pattern.startswith(".")
        return fnmatchcase(name, pattern) and not is_dotted and name != _LOST_AND_FOUND

    with explained(folder):
        try:
            with os.scandir(folder) as listing:
                return [(entry.path, entry.is_dir()) for entry in listing if fits(entry.name)]
        except NotADirectoryError:
            return []


def _exists(path: Path) -> bool:
    """Whether the path exists. Unlike `os.path.lexists`, this does not take "may not look" for "not there"."""
    with explained(path):
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
    return True


def _local_table_logs(files: set[str]) -> list[str]:
    """The logs of Delta, Hudi or Iceberg tables above these files, which a glob or one partition does not show."""
    folders = {file.rpartition("/")[0] for file in files if named_format(file) == "parquet"}
    above = {parent for folder in folders for parent in Path(folder, "file").parents}
    logs = [str(folder / log) for folder in above for log in TABLE_LOGS if os.path.isdir(folder / log)]  # noqa: PTH112
    return logs + [str(log) for folder in above if folder.name == "data" for log in folder.parent.glob(ICEBERG_LOG)]


def _remote_table_logs(remote: Remote, root: str, base: str) -> list[str]:
    """The same for the folder `root` of a remote file system, whose URL is `base`."""
    root, base = _PARTITIONS.sub("", root), _PARTITIONS.sub("", base)
    logs = [base + log for log in TABLE_LOGS if remote.details(root + log)]
    if root.endswith("/data/") and base.endswith("/data/"):
        root, base = root.removesuffix("data/"), base.removesuffix("data/")
        with suppress(InputError):  # The user may have no right to look beside the folder that was given.
            beside = remote.matches(root + ICEBERG_LOG.partition("*")[0], root + ICEBERG_LOG)
            logs += [base + log.removeprefix(root) for log in beside]
    return logs


def _hidden_part(parts: Sequence[str], asked: Sequence[str], is_directory: bool = False) -> str:
    """The path up to its first hidden name, if it has one for which no part of the pattern has `asked`."""
    for count, name in enumerate(parts, 1):
        if is_hidden(name, is_directory or count < len(parts)) and not any(
            part == name or (part[:1] == name[0] and fnmatchcase(name, part)) for part in asked
        ):
            return "/".join(parts[:count])
    return ""


def _no_match(given: str) -> InputError:
    return InputError(f"No file matches {brief(given, 200)}. Check the path, or give texts as {{'text': ...}}.")


def _choose_data(finder: _Finder, found: _Found) -> set[str]:
    """The files of a folder, glob or archive that are its data."""
    options = finder.options
    refuse_foreign_layout(found.files | found.hidden)
    saved = _take_saved_datasets(finder, found)
    if options.takes_media and (pictures := _take_pictures(found)):
        return pictures
    # A glob that also matches data files, as "data/*" does, was not after their README.
    matches_data = any(named_format(file) not in (None, "text") and not describes_data(file) for file in found.matched)
    # A glob that matches nothing known gets the error that names input_format.
    matches_known = any(map(_kind, found.matched))
    kinds: dict[str, str | None] = dict.fromkeys(saved, "arrow")
    unknown = set()
    for location in found.files - saved:
        in_folder = matches_data or location not in found.matched
        if in_folder and options.input_format != "text" and describes_data(location):
            continue
        kind = options.input_format or _kind(location, in_folder)
        if kind is None and (in_folder or matches_known):
            unknown.add(location)
        else:
            kinds[location] = kind
    are_texts = set(kinds.values()) == {"text"}
    _refuse_doubtful_formats(kinds)
    _refuse_held_out(kinds, are_texts)
    _refuse_copies(kinds)
    if kinds and (unknown := unknown if are_texts else _without_accessories(unknown)):
        _account_for_unknown(unknown, kinds, outweigh=finder.size(unknown) > finder.size(kinds))
    if underscored := _without_accessories(
        file for file in found.hidden if not _LEFT_BY_TOOLS.fullmatch(file_name(file))
    ):
        warn(f"Left out {_listed(underscored)}, as Spark does with names that begin with _. To read one, name it.")
    return set(kinds)


def _kind(location: str, in_folder: bool = False) -> str | None:
    return "zip" if _is_zip(location) else named_format(location, in_folder=in_folder)


def _is_zip(location: str) -> bool:
    return extensions(location) == (".zip", None) and "::" not in location


def _without_accessories(locations: Iterable[str]) -> set[str]:
    return {location for location in locations if extensions(location)[0] not in _ACCESSORIES}


def _take_saved_datasets(finder: _Finder, found: _Found) -> set[str]:
    """The files that each `state.json` of `save_to_disk` lists. Descriptions and caches of `map` are dropped."""
    saved: set[str] = set()
    for location in sorted(file for file in found.files if f"/{_STATE}" in file):
        folder, _, chain = location.rpartition(_STATE)
        if chain and not chain.startswith("::"):
            continue
        source = InputFile(finder.pinned(location), finder.size([location]), "", "json", None)
        with open_file(source, finder.options, in_order=True) as file:
            try:
                state = msgspec.json.decode(file.read(16 * BATCH_BYTES))
                data = {folder + entry["filename"] + chain for entry in state["_data_files"]}
            except (ValueError, LookupError, TypeError, RecursionError):
                continue  # Somebody's data, of the same name.
        if state.get("_indices_data_files"):
            raise InputError(
                f"{public_name(folder)} was saved as a selection of its rows. Give datasets.load_from_disk(...) of it."
            )
        if missing := data - found.files:
            raise InputError(
                f"{public_name(location)} lists {_listed([min(missing)])}, which is missing. Give the whole folder."
            )
        is_cache = re.compile(rf"{re.escape(folder)}[^/]*\.arrow{re.escape(chain)}").fullmatch
        above = folder.rstrip("/").rpartition("/")[0]
        found.drop({location, f"{folder}dataset_info.json{chain}", f"{above}/dataset_dict.json{chain}"})
        found.drop(set(filter(is_cache, found.files - data)))
        saved |= data
    return saved


def _take_pictures(found: _Found) -> set[str]:
    """The pictures, if they are the data. Beside a table, pictures and clips are only what its records name."""
    media = set(filter(picture_folders.is_medium, found.files))
    found.drop(media)
    others = {location for location in found.files if not describes_data(location)}
    pictures = set(filter(picture_folders.is_picture, media))
    if not pictures or any(_kind(location, in_folder=True) not in (None, "text") for location in others):
        return set()
    picture_folders.check_depths(pictures)
    _refuse_held_out(pictures, are_texts=True)
    if unread := _without_accessories((others | media) - pictures):
        warn(f"Left out {_listed(unread)}, which no known extension shows to be pictures.")
    return pictures


def _refuse_doubtful_formats(kinds: dict[str, str | None]) -> None:
    present = set(kinds.values())
    if len(present) == 1:
        return
    container = next((kind for kind in _CONTAINERS if kind in present), None)
    if container:
        some = {location for location, kind in kinds.items() if kind == container}
    elif any(kind == "text" and _NOTES.fullmatch(file_name(location)) for location, kind in kinds.items()):
        some = {location for location, kind in kinds.items() if kind != "text"}
    else:
        return
    raise FileError(
        f"it holds {_listed(some)} beside {_listed(kinds.keys() - some)}. Either may be the data, a "
        f"copy of it or notes on it. Give the data alone, as with {_glob_for(min(some))}, or a list with a path or a "
        "glob for each format"
    )


def _refuse_held_out(files: Collection[str], are_texts: bool) -> None:
    paths = {without_extensions(location): location for location in sorted(files, reverse=True)}
    if pair := find_held_out(paths, are_texts):
        held_out, other = ({file for path, file in paths.items() if f"{path}/".startswith(f"{name}/")} for name in pair)
        raise FileError(
            f"it holds the held-out {_listed(held_out)} beside {_listed(other)}, and a model would "
            f"be trained on both. Give the files of one split, as with {_glob_for(min(other), pair[1])}, or a list "
            "with a path or a glob for each split that belongs in this store"
        )


def _refuse_copies(kinds: dict[str, str | None]) -> None:
    """Refuse one name in two formats, or with and without compression: that is usually the same records twice."""
    if len({(kind, extensions(location)[1]) for location, kind in kinds.items()}) < 2:
        return
    by_stem: dict[tuple[str, str], str] = {}
    for location in sorted(kinds):
        first = by_stem.setdefault((without_extensions(location), location.partition("::")[2]), location)
        (extension, compression), (first_extension, first_compression) = extensions(location), extensions(first)
        if kinds[location] != kinds[first] or (extension == first_extension and compression != first_compression):
            raise FileError(
                f"it holds {_listed([first])} beside {_listed([location])}. One may be a copy of the "
                f"other, whose records would be read twice. Give one kind, as with {_glob_for(first)}, or a list with "
                "a path or a glob for each"
            )


def _account_for_unknown(unknown: set[str], files: Collection[str], outweigh: bool) -> None:
    """Warn of files of unknown format. Refuse them if they `outweigh` the rest, or are further shards of a series."""
    stems = set(map(without_extensions, files))
    series = {re.sub(r"\d+", "0", stem) for stem in stems}
    others = {location: without_extensions(location) for location in unknown}
    # A file with the very name of one that is read, such as "part-0.idx", only goes with it.
    shards = {file for file, stem in others.items() if stem not in stems and re.sub(r"\d+", "0", stem) in series}
    if shards or outweigh:
        raise FileError(
            f"it holds {_listed(shards or unknown)} of unknown format, which may be data too. To "
            f"read such files, give a glob for them and input_format. To leave them out, give {_glob_for(min(files))}"
        )
    warn(f"Left out {_listed(unknown)}, of unknown format. To read such files, give input_format.")


def _glob_for(location: str, split: str | None = None) -> str:
    """A glob to advise for files like this one: those of the `split` at that path, or else those of its folder."""
    path, chained, archive = public_name(location).partition("::")
    stem = without_extensions(location)
    if split in (None, stem):
        folder, _, name = stem.rpartition("/")
        if split and not _SHARD_NUMBER.search(name):
            return repr(path + chained + archive)
        start = _SHARD_NUMBER.split(name)[0] if split else ""
        return repr(f"{folder}/{start}*{path.removeprefix(stem)}{chained}{archive}")
    return repr(f"{split}{chained}{archive}")


def _listed(locations: Collection[str]) -> str:
    listed = ", ".join(brief(public_name(location), 200) for location in sorted(locations)[:_LISTED])
    return listed + (f" and {len(locations) - _LISTED:,} more" if len(locations) > _LISTED else "")
