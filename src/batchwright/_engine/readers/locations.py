"""Local paths and fsspec URLs: opening them, and explaining what fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from batchwright._engine.core.credentials import is_url, public_name, scrubbed
from batchwright._engine.core.errors import BatchwrightError, InputError
from batchwright._engine.readers.model import ReadOptions, Source


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def file_system(url: str, options: ReadOptions) -> tuple[Any, str]:
    """The URL's file system, and its path in there."""
    import fsspec

    system, path = fsspec.core.url_to_fs(url, **options.storage_options)
    return system, path


@contextmanager
def explained(location: str, options: ReadOptions) -> Iterator[None]:
    """Turn a file system's failure into an error that names the file and holds no credentials."""
    try:
        yield
    except (BatchwrightError, MemoryError):
        raise
    except Exception as error:
        if is_url(location):  # Every file system has errors of its own.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            reason = scrubbed(f"{type(cause).__name__}: {cause}", location, options.storage_options)
            fix = "Check the URL and storage_options"
        elif isinstance(error, OSError):
            reason, fix = error.strerror or str(error), "Check the file and its permissions"
        else:
            raise
        raise InputError(f"{public_name(location)} cannot be read ({reason}). {fix}.") from None


@contextmanager
def open_file(source: Source, options: ReadOptions, *, seekable: bool = True) -> Iterator[IO[bytes]]:
    """The file's bytes as they are stored."""
    location = source.location
    with explained(location, options):
        if is_url(location):
            system, path = file_system(location, options)
            # Not every web server serves ranges, and object stores would fetch 50 MB for a look at the start.
            file = system.open(path, "rb", block_size=0 if is_http(location) and not seekable else 1 << 22)
        else:
            file = Path(location).open("rb")  # noqa: SIM115
        with file:
            yield file
