"""Finding the files that paths, globs, folders and URLs stand for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwright._engine.core.errors import InputError, brief
from batchwright._engine.core.urls import is_url, is_web
from batchwright._engine.io.hub import Commits
from batchwright._engine.io.remote import WILDCARD, Listing, Remote, is_folder
from batchwright._engine.io.store_names import BUILD_NAME, BUILD_PREFIX, MANIFEST
from batchwright._engine.readers.formats import is_litter
from batchwright._engine.readers.globbing import expand
from batchwright._engine.readers.locations import explained
from batchwright._engine.readers.model import ReadOptions

_TOOL_FOLDERS = ("__MACOSX", "__pycache__", "_temporary")


@dataclass
class Found:
    """`named` files were asked for outright, `matched` ones by a glob, and `inside` ones lie in a folder.

    `details` holds what a remote listing said about them, and `left_out` the names that each reason applies to.
    `saved` files are those that a saved dataset lists.
    """

    named: set[str] = field(default_factory=set)
    matched: set[str] = field(default_factory=set)
    inside: set[str] = field(default_factory=set)
    saved: set[str] = field(default_factory=set)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: dict[str, set[str]] = field(default_factory=dict)
    commits: Commits = field(default_factory=Commits)

    def leave_out(self, location: str, reason: str) -> None:
        self.left_out.setdefault(reason, set()).add(location)


def discover(given: str, options: ReadOptions, exclude: Path | None, found: Found) -> None:
    """Add what one argument stands for. `exclude` is the output folder, which may lie inside an input folder."""
    if not given or "\0" in given:
        raise _no_match(given)
    if given.startswith(("file://", "local://")):
        given = Remote(given, {}).path
    if is_url(given):
        _discover_remote(given, options, found)
    else:
        _discover_local(given, exclude, found)


def _discover_local(given: str, exclude: Path | None, found: Found) -> None:
    path = Path(os.path.abspath(os.path.expanduser(given)))  # noqa: PTH100, PTH111 (these follow no links)
    walked: set[str] = set()
    if os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        found.inside.update(_walk(path, exclude, found, walked))
        return
    if os.path.lexists(path):
        found.named.add(str(path))
        return
    # Brackets in the name of a folder that exists are no pattern.
    base = next(parent for parent in path.parents if os.path.lexists(parent))
    matches = dict(expand(base, path.relative_to(base).parts))
    matches.pop(str(base), None)
    if not matches:
        raise _no_match(given)
    tool_folders = set(_TOOL_FOLDERS) - set(path.parts)
    marks_of_a_store = (BUILD_PREFIX, MANIFEST, str(exclude))
    for match, is_directory in sorted(matches.items()):
        parts = match.split("/")
        if not tool_folders.isdisjoint(parts):
            found.leave_out(match, "hidden")
        elif is_litter(parts[-1]):
            continue
        elif is_directory:
            found.inside.update(_walk(Path(match), exclude, found, walked))
        elif not any(mark in match for mark in marks_of_a_store) or not _belongs_to_store(Path(match), exclude, found):
            found.matched.add(match)


def _walk(folder: Path, exclude: Path | None, found: Found, walked: set[str]) -> Iterator[str]:
    """Links are followed, but no folder is entered twice."""
    if (real := os.path.realpath(folder)) in walked:
        return
    walked.add(real)
    if exclude is not None and real == os.path.realpath(exclude) and not BUILD_NAME.fullmatch(folder.name):
        return
    if any(map(BUILD_NAME.fullmatch, folder.parts)):
        _belongs_to_store(folder, exclude, found)
        return
    with explained(folder), os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.path, entry.is_dir()) for entry in listing)
    for name, path, is_directory in entries:
        if is_litter(name):
            continue
        if _is_hidden(name):
            found.leave_out(path, "hidden")
        elif is_directory:
            yield from _walk(folder / name, exclude, found, walked)
        elif name != MANIFEST or not _belongs_to_store(folder / name, exclude, found):
            yield path


def _belongs_to_store(path: Path, exclude: Path | None, found: Found) -> bool:
    if exclude is not None and path.is_relative_to(exclude):
        return True
    store = next((own.parent for own in (path, *path.parents) if BUILD_NAME.fullmatch(own.name)), None)
    if path.name == MANIFEST and any(BUILD_NAME.fullmatch(own.name) for own in path.parent.glob(f"{BUILD_PREFIX}*")):
        store = path.parent
    if store is not None:
        found.leave_out(str(store), "a store")
    return store is not None


def _discover_remote(url: str, options: ReadOptions, found: Found) -> None:
    if is_web(url):  # The web has no listings, and its ? begins a query.
        found.named.add(url)
        return
    pinned = found.commits.pinned(url, options.storage_options)
    remote = Remote(pinned, options.storage_options)
    if pinned == url:
        remote.system.invalidate_cache()
    path, (first, chained, rest) = remote.path, url.partition("::")
    wildcard = WILDCARD.search(path)
    matches: Listing
    if wildcard and (pinned != url or not remote.system.exists(path)):
        root = path[: path.rfind("/", 0, wildcard.start()) + 1]
        matches = remote.matches(root, path)
    elif (details := remote.details(path)) is None:
        raise _no_match(url)
    elif is_folder(details):
        wildcard = None
        root, matches = path.rstrip("/") + "/" * bool(path), {path: details}
    else:
        found.named.add(url)
        found.details[url] = details
        return
    if not matches:
        raise _no_match(url)
    # A listing's names lack the protocol, and often the host and the login.
    base = first.rstrip("/").removesuffix(path.rstrip("/")[len(root) :]) if wildcard else first
    base += "" if base.endswith("/") else "/"
    listed = {name: (detail, found.matched) for name, detail in matches.items() if not is_folder(detail)}
    for folder in matches.keys() - listed.keys():
        inside = remote.tree(folder).items()
        listed |= {name: (detail, found.inside) for name, detail in inside if not is_folder(detail)}
    stores = {name[: build.start()] for name in listed if (build := BUILD_NAME.search(name))}
    asked = set(path.split("/"))
    for name, (detail, files) in listed.items():
        parts = name.removeprefix(root).split("/")
        location = base + "/".join(parts) + chained + rest
        hidden = next((index for index, part in enumerate(parts) if _is_hidden(part) and part not in asked), None)
        if not parts[-1] or is_litter(parts[-1]):
            continue  # An empty name marks a folder.
        if hidden is not None:
            found.leave_out(base + "/".join(parts[: hidden + 1]), "hidden")
        elif any(map(BUILD_NAME.fullmatch, parts)) or name.removesuffix(MANIFEST) in stores:
            store = BUILD_NAME.split(name)[0].removesuffix(MANIFEST)
            found.leave_out(base + store.removeprefix(root), "a store")
        else:
            files.add(location)
            found.details[location] = detail


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _TOOL_FOLDERS


def _no_match(given: str) -> InputError:
    name = brief(given, 200)
    return InputError(f"No file matches {name}. Check the path, or give texts as {{'text': ...}}.")
