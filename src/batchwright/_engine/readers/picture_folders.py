"""Pictures in a folder for each class, as records of an `image` and its `label`."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from batchwright._engine.core.columns import ClassName
from batchwright._engine.core.errors import brief, is_url, public_name, warn
from batchwright._engine.readers.base import FileError, InputFile, Item, Reading
from batchwright._engine.readers.formats import extensions

FORMAT = "image"
LEVELS = 2  # A record's path starts at the folder of its class.
PICTURES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2", ".avif"}
CLIPS = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a"}

_NO_CLASSES = ("images", "imgs")  # As in "goldfish/images/1.jpg".


def read(reading: Reading) -> Iterator[Item]:
    source = reading.span.source
    names, reading.consumed = _names(source.location), source.size
    yield 1, {"image": "/".join(names[-LEVELS:]), "label": ClassName(_class_of(names)).among(source.classes)}, 0


def is_picture(location: str) -> bool:
    return extensions(location)[0] in PICTURES


def is_medium(location: str) -> bool:
    return is_picture(location) or extensions(location)[0] in CLIPS


def check_depths(pictures: Collection[str]) -> None:
    """Refuse a picture above or below the others, which would make a class of a folder that is none."""
    depths = {location: len(_names(location)) for location in sorted(pictures)}
    [(usual, _)] = Counter(depths.values()).most_common(1)
    if odd := next((location for location, depth in depths.items() if depth != usual), None):
        raise FileError(
            f"{brief(public_name(odd), 200)} lies at another depth than most pictures, so its class is not clear. "
            "Move it into the folder of a class, or give a glob for the others"
        )


def with_classes(sources: list[InputFile]) -> list[InputFile]:
    """Let the first picture declare all classes, so that names such as "10" and "None" are taken as they are."""
    pictures = [source for source in sources if source.format == FORMAT]
    classes = tuple(sorted({_class_of(_names(source.location)) for source in pictures}))
    if len(classes) == 1:
        warn(f"All pictures have the class {brief(classes[0])}, after their folder. Give a folder of classes' folders.")
    return [replace(source, classes=classes) if pictures and source is pictures[0] else source for source in sources]


def _names(location: str) -> list[str]:
    return (location.partition("::")[0].rpartition("://")[2] if is_url(location) else location).split("/")


def _class_of(names: list[str]) -> str:
    return public_name(next((name for name in reversed(names[:-1]) if name not in _NO_CLASSES), ""))
