"""The cache of gradients: a folder of files, named by a hash of all that can be seen to decide a gradient.

An entry is a `torch.save` file, and so a zip archive. Its comment, which other readers pass over, is a note of where
the values lie and of their checksum. With that, an entry is read many times faster than by unpickling it.
"""

import inspect
import math
import os
import re
import secrets
import struct
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import torch
from torch import nn

from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.hashing import hash_chunks, hash_json
from batchwright._engine.io.files import TEMPORARY_SUFFIX, atomic_file
from batchwright.gradients._model import ModelGradients, autocasts
from batchwright.gradients._state import Captured, Route, WeightTracker, checksum, describe, describe_callable

_FORMAT = 2
_MISSES_BEFORE_WARNING = 3
_MODEL = ("creator's model",)  # Its route.
_ENTRY = re.compile(r"(factual|alternative)_[0-9a-f]{64}\.pt")
_UNFINISHED = re.compile(rf"\.{_ENTRY.pattern}\..+{re.escape(TEMPORARY_SUFFIX)}")
_ABANDONED_AFTER_SECONDS = 3600
_MARK = b"\nbatchwright:"
_TAIL_BYTES = 512
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip entry. It ends with the sizes of its name and its extra field.
_COMMENT_SIZE = struct.Struct("<H")  # The last field of an archive without a comment.


@dataclass(frozen=True)
class GradientCache:
    """A folder of entries. What happens to them is counted in `stats`."""

    folder: str
    max_bytes: int | None
    stats: Counter[str]

    def load(self, side: str, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        path = self._path(side, key)
        try:
            gradient = _read_entry(path, dtype)
        except FileNotFoundError:
            pass
        except Exception as error:
            self._report("damaged", f"The cached gradient {path} is unreadable ({type(error).__name__}); recomputing.")
        else:
            self.stats["hits"] += 1
            _mark_used(path)
            return gradient
        self.stats["misses"] += 1
        return None

    def store(self, side: str, key: str, gradient: torch.Tensor) -> None:
        """Add an entry. A gradient that cannot be stored is still of use, so a failure only warns."""
        size = gradient.numel() * gradient.element_size()
        if self.max_bytes is not None and size > self.max_bytes:
            message = f"A gradient of {size:,} bytes is not cached, as cache_max_bytes is {self.max_bytes:,}. Raise it."
            self._report("not_stored", message)
            return
        path = self._path(side, key)
        try:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            with atomic_file(Path(path), durable=False) as file:
                _write_entry(file, gradient)
        except (OSError, RuntimeError) as error:
            message = f"Cannot cache a gradient in {self.folder}: {error}. Check its space and rights."
            self._report("not_stored", message)
            return
        _mark_used(path)
        self.evict()

    def evict(self) -> None:
        """Remove the least recently used entries beyond the limit. Other files are neither counted nor touched."""
        if self.max_bytes is None:
            return
        entries = sorted(self._list(_ENTRY), key=lambda entry: entry[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in entries) - self.max_bytes
        for path, status in entries:
            if excess <= 0:
                break
            excess -= status.st_size
            with suppress(OSError):
                path.unlink()
                self.stats["evicted"] += 1

    def remove_abandoned(self) -> None:
        """Remove what killed writers left."""
        for path, status in self._list(_UNFINISHED):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                with suppress(OSError):
                    path.unlink()

    def _list(self, pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in Path(self.folder).iterdir():
            if pattern.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found.append((path, path.stat()))
        return found

    def _path(self, side: str, key: str) -> str:
        # Making a `Path` takes as long as reading a small entry.
        return f"{self.folder}{os.sep}{side}_{key}.pt"

    def _report(self, event: str, message: str) -> None:
        self.stats[event] += 1
        if self.stats[event] == 1:
            warn(f"{message} Further cases are counted in cache_stats[{event!r}].")


def _mark_used(path: str) -> None:
    # The file system's own clock ticks too slowly to order quick reads.
    now = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now, now))


class State(NamedTuple):
    """A description of a creator: `fixed` holds its code and weights, and `variables` the rest."""

    fixed: list[object]
    variables: dict[Route, object]


class CreatorKeys:
    """Hashes a creator's state, and warns when rows that were read before keep missing the cache.

    A variable that the creator changes itself, such as a count of its calls, is left out. Its weights never are.
    """

    def __init__(self) -> None:
        self._trackers = defaultdict[Route, WeightTracker](WeightTracker)
        self._bookkeeping: set[Route] = set()
        self._nonce = secrets.token_hex(16)
        self._last: tuple[object, str] = None, ""
        self._rows_read: set[int] = set()
        self._misses_running = 0
        self._has_warned = False

    def state(self, creator: Any, patterns: Sequence[str] | None, has_version: bool) -> State | None:
        """Describe the creator, or give None if a change might go unnoticed. A version stands for all but weights."""
        owner, module = owner_of(creator), module_of(creator)
        fixed: list[object] = [_FORMAT, describe_callable(creator), list(map(str, autocasts().values()))]
        roots = {"creator": creator}
        variables: dict[Route, object] = {}
        if module is not None:
            weights, variables = self._trackers[_MODEL].describe(module, _MODEL, patterns)
            fixed.append(weights)
            roots = {}
        if isinstance(owner, ModelGradients):
            # With all weights in the key, the patterns say which are selected, and the model need not be walked again.
            selected = [owner._patterns] if patterns is None and type(owner) is ModelGradients else owner.names
            fixed += [selected, *map(_describe_loss, (owner.loss, owner.criterion))]
            roots = {"loss": owner.loss, "criterion": owner.criterion}
            if type(owner) is not ModelGradients:
                roots |= {"class": type(owner)} | {name: part for name, part in vars(owner).items() if name != "model"}
        captured = Captured(roots, self._bookkeeping, with_values=not has_version)
        for route, reached in captured.modules.items():
            if reached is not module:
                weights, attributes = self._trackers[route].describe(reached, route)
                fixed.append(weights)
                variables |= attributes
        if not has_version and captured.unseen is not None:
            warn(
                f"No gradient is cached, since the cache cannot tell when {'.'.join(map(str, captured.unseen[:3]))} "
                "changes. Give cache_version, and change it whenever that does."
            )
            return None
        for route, tensor in captured.tensors.items():
            if isinstance(tensor, nn.Parameter):
                fixed.append(self._trackers[route].describe_tensor(tensor))
            elif not has_version:
                variables[route] = self._trackers[route].describe_tensor(tensor)
        if not has_version:
            variables |= captured.values
            if opaque_part(creator) is not None:
                fixed.append(self._nonce)  # What it read from files or libraries may differ in another run.
        return State(fixed, variables)

    def key(self, state: State) -> str:
        last, known = self._last, (state, len(self._bookkeeping))
        if known != last[0]:
            kept = [repr(item) for item in state.variables.items() if not self._is_bookkeeping(item[0])]
            self._last = last = known, hash_json([state.fixed, sorted(kept)])
        return last[1]

    def key_after_call(self, before: State, after: State | None) -> str | None:
        """The key for what a call has just computed. None if the weights moved during it."""
        if after is None or after.fixed != before.fixed:
            return None
        for route in before.variables.keys() | after.variables.keys():
            if before.variables.get(route, ...) != after.variables.get(route, ...):
                self._bookkeeping.add(route)
        return self.key(after)

    def _is_bookkeeping(self, route: Route) -> bool:
        return any(route[:length] in self._bookkeeping for length in range(1, len(route) + 1))

    def note_read(self, indices: Sequence[int], is_hit: bool) -> None:
        row = hash(tuple(indices))
        self._misses_running = 0 if is_hit else self._misses_running + (row in self._rows_read)
        self._rows_read.add(row)
        if self._misses_running == _MISSES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            cause = "The inputs or the model's modes differ from read to read, or the entries are not kept."
            if changed := self._trackers[_MODEL].changed:
                cause = (
                    f"These weights keep changing: {brief(changed, 200)}. If the gradients do not depend on them, "
                    "name the parts that they do depend on in cache_weights."
                )
            warn(f"The gradient cache keeps missing rows that were read before. {cause}")


def side_keys(batch: Mapping[str, Any], fields: Sequence[str], sides: Iterable[str], shared: str) -> dict[str, str]:
    """Hash each side's inputs together with the key fields and `shared`."""
    if missing := [field for field in fields if field not in batch]:
        raise KeyError(f"cache_key_fields names {missing}, which the batch lacks. It has {brief(list(batch), 200)}.")
    common = repr([shared, [describe_part(repr(field), batch[field]) for field in fields]])
    return {side: hash_chunks([f"{common}{describe_part(repr(side), batch[side])}".encode()]) for side in sides}


def owner_of(creator: Any) -> Any:
    """The object of a bound method; otherwise the callable itself."""
    return creator.__self__ if inspect.ismethod(creator) else creator


def module_of(creator: Any) -> nn.Module | None:
    """The module whose weights decide a creator's gradients."""
    owner = owner_of(creator)
    return owner.model if isinstance(owner, ModelGradients) else owner if isinstance(owner, nn.Module) else None


def opaque_part(creator: Any) -> Any:
    """The callable that may have state which no key can cover, if there is one."""
    owner = owner_of(creator)
    if not isinstance(owner, ModelGradients):
        return None if isinstance(owner, nn.Module) else creator
    if type(owner).__call__ is not ModelGradients.__call__:
        return creator
    custom = owner.criterion if owner.loss is None else owner.loss
    is_plain_function = inspect.isfunction(custom) and not custom.__closure__
    return None if is_plain_function or isinstance(custom, nn.Module) else custom


def _describe_loss(loss: Any) -> object:
    defaults = [getattr(loss, name, None) for name in ("__defaults__", "__kwdefaults__")]
    return [describe_callable(loss), describe_part("A default argument of the loss", defaults)]


def describe_part(place: str, value: object) -> object:
    try:
        return describe(value)
    except (TypeError, RecursionError) as error:
        raise ArgumentError(
            f"{place} cannot be part of a cache key ({error}). "
            "Use tensors, arrays and plain data, or set use_cached_gradients=False."
        ) from error


class _Note(msgspec.Struct, array_like=True):
    """Where an entry's values lie in its file."""

    offset: int
    shape: list[int]
    checksum: str


_NOTES = msgspec.json.Decoder(_Note)


def _write_entry(file: IO[bytes], gradient: torch.Tensor) -> None:
    gradient = gradient.detach().cpu()
    # An entry without a note is checked by the archive's sums. Recent torch keeps this option for each thread.
    users_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(gradient, file)
    finally:
        torch.serialization.set_crc32_options(users_choice)
    is_plain = gradient.layout == torch.strided and gradient.is_contiguous() and not gradient.is_conj()
    if is_plain and 0 < gradient.nbytes == gradient.untyped_storage().nbytes():
        file.flush()
        shape, values = list(gradient.shape), gradient.reshape(-1).view(torch.uint8).numpy().data
        note = _Note(_offset_of_values(file.name), shape, checksum(f"{gradient.dtype}{shape}".encode(), values))
        comment = _MARK + msgspec.json.encode(note)
        file.seek(-_COMMENT_SIZE.size, os.SEEK_END)
        file.write(_COMMENT_SIZE.pack(len(comment)) + comment)


def _read_entry(path: str, dtype: torch.dtype) -> torch.Tensor:
    """Read an entry by its note, or else by unpickling it. Damage can surface as any error of the zip reader."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            note = _NOTES.decode(file.read(_TAIL_BYTES).rpartition(_MARK)[2])
            count = math.prod(note.shape) * dtype.itemsize
            if 0 < count <= size - note.offset <= size:
                raw = torch.empty(count, dtype=torch.uint8, device="cpu")
                values, done = raw.numpy().data, 0
                file.seek(note.offset)
                while done < count and (read := file.readinto(values[done:])):
                    done += read
                if checksum(f"{dtype}{note.shape}".encode(), values) == note.checksum:
                    return raw.view(dtype).view(note.shape)
    return _read_by_torch(path, dtype)


def _read_by_torch(path: str, dtype: torch.dtype) -> torch.Tensor:
    with open(path, "rb") as file:  # noqa: PTH123
        # torch.load does not look at the archive's checksums.
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        file.seek(0)
        gradient = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    if not isinstance(gradient, torch.Tensor) or gradient.dtype != dtype:
        raise TypeError
    return gradient


def _offset_of_values(path: str) -> int:
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:  # noqa: PTH123
        header = next((entry.header_offset for entry in archive.infolist() if entry.filename.endswith("/data/0")), 0)
        file.seek(header)
        sizes: tuple[int, int] = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return header + _LOCAL_HEADER.size + sum(sizes)
