"""The table of file formats, and what a file's name says: its format, whether it is data, and its split.

To add a format, write its reader in this folder and give it a row in `FORMATS`. A reader is imported when a file needs
it. Only `read` is required; without the rest, one worker reads each file whole.

Any reader:
    read(reading): A generator of `Item`s, which raises `FileError` if the whole file is faulty.
    identify(source, options): The `InputFile`, corrected by a look at its content.
    records_before(span, options): The records that precede a span. Needed if a file is split and its unit is no line.

A reader of text, whose `Reading` is a `TextStream` (`conll.py` is a short example):
    splitter(stream, counters): A `Splitter`, by which one process cuts the file into blocks for all workers.
    has_a_record_a_line(stream): Whether workers can read ranges of the file's bytes themselves.

Any other reader:
    split(source, target_bytes, options): Spans that can be read independently, or none to read the file whole.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from os.path import commonprefix
from types import ModuleType

from batchwright._engine.core.errors import is_url, without_secrets
from batchwright._engine.io.layouts import LOCK


@dataclass(frozen=True)
class Format:
    """One row of `FORMATS`.

    Attributes:
        module: The reader's file in this folder.
        extensions: The endings of names that stand for the format, between spaces.
        unit: What the numbers in origins and errors count.
        is_text: The reader is given a `TextStream`: decompressed, in UTF-8, and perhaps a part of the file.
        is_table: Records are rows below a header, with text in every cell.
        may_be_copy: Beside files of other formats, such a file is as often a copy or a cache as further data.
        checks_itself: A download that was cut short cannot pass for a whole file.
        magic: The first bytes and a name for them, to advise a user who gives the file as text.
    """

    module: str
    extensions: str
    unit: str = "record"
    is_text: bool = False
    is_table: bool = False
    may_be_copy: bool = False
    checks_itself: bool = False
    magic: tuple[bytes, str] | None = None

    @cached_property
    def reader(self) -> ModuleType:
        return import_module(f"{__package__}.{self.module}")


FORMATS = {
    "jsonl": Format("json", ".jsonl .ndjson .jsonlines", "line", is_text=True),
    "json": Format("json", ".json", is_text=True),
    "parquet": Format("arrow", ".parquet .pq", checks_itself=True, magic=(b"PAR1\x15", "Parquet")),
    "csv": Format("csv", ".csv", "line", is_text=True, is_table=True),
    "tsv": Format("csv", ".tsv .tab", "line", is_text=True, is_table=True),
    "text": Format("text", ".txt", "line", is_text=True),
    "arrayrecord": Format("array_record", ".array_record .arrayrecord .arecord"),
    "arrow": Format("arrow", ".arrow .arrows .feather .ipc", may_be_copy=True, magic=(b"ARROW1\0\0", "Arrow")),
    "excel": Format("excel", ".xlsx .xlsm .xlsb .xls .ods", "row", is_table=True, may_be_copy=True, checks_itself=True),
    "webdataset": Format("webdataset", ".tar .tgz", may_be_copy=True),
    "conll": Format("conll", ".conll .conllu .iob .iob2 .bio", "line", is_text=True),
    "image": Format("picture_folders", ""),  # Files are taken for it only if there is a processor.
}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}

_BY_EXTENSION = {extension: name for name, row in FORMATS.items() for extension in row.extensions.split()}
# These are text when asked for, but in a folder they usually describe the data.
_OTHER_TEXT = {".md", ".rst", ".py", ".text"}
_EXTENSIONS = re.compile(rf"(?<=[^/])\.[a-z]\w*({'|'.join(map(re.escape, COMPRESSIONS))})?\Z", re.I)
_SHARD = re.compile(r"-\d+-of-\d+$")
# What a desktop or a job leaves in every folder is not worth a warning.
_LITTER = re.compile(rf"\.DS_Store|\._.*|\..*\.crc|{re.escape(LOCK)}|_SUCCESS|Thumbs\.db|desktop\.ini")
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|contributing)(\.\w+)?|dataset_(infos?|dict)\.json", re.I
)

_TRAINING = re.compile(r"train(ing|val)?(set|data)?")
_HELD_OUT = re.compile(r"(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|heldout|holdout)(set|data)?")
_MAY_BE_HELD_OUT = re.compile(r"test|val|dev|h[eo]ld")
_WORDS = re.compile(r"[Hh][eo]ld[-_ ]?[Oo]ut|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\dA-Za-z_]+")
# Words that name no topic, so that "test_questions" says no more than "test".
_FILLERS = re.compile(
    r"(data|dataset|set|split|part|shard|of|answer|chat|conversation|dialog(ue)?|doc(ument)?|example|inputs|instruction|"
    r"item|pair|problem|prompt|qa|question|record|row|sample|sentence|task|text)s?|corpus|query|queries|v"
)
# Topics that are spelled with the name of a split.
_TOPICS = re.compile(
    r"(game|web|app|mobile|software)[-_ ]?dev|dev[-_. ]?(to|ops|blog|tools)(?![a-z])|"
    r"(unit|software|pen|penetration)[-_ ]?test|(input|form)[-_ ]?validation",
    re.I,
)
# A folder with more names than this is a collection, in which one may well be called "Test pilot".
_FEW_NAMES = 3


def named_format(location: str, *, in_folder: bool = False) -> str | None:
    extension = extensions(location)[0]
    return _BY_EXTENSION.get(extension) or ("text" if extension in _OTHER_TEXT and not in_folder else None)


def extensions(location: str) -> tuple[str, str | None]:
    """The format's extension, and the compression that follows it."""
    name = file_name(location).strip()
    return _extensions("name" + name[dot:]) if (dot := name.find(".", 1)) > 0 else ("", None)


@lru_cache(maxsize=256)
def _extensions(name: str) -> tuple[str, str | None]:
    name = _SHARD.sub("", name.lower())
    stem, dot, last = name.rpartition(".")
    compression = COMPRESSIONS.get(dot + last)
    if compression:
        stem, dot, last = _SHARD.sub("", stem).rpartition(".")
    return dot + last if stem and last else "", compression


def without_extensions(location: str) -> str:
    """The path up to the dot before the extensions, such as those of "wiki.train.jsonl.gz"."""
    return _EXTENSIONS.sub("", _path(location))


def file_name(location: str) -> str:
    return _path(location).rstrip("/").rpartition("/")[2]


def _path(location: str) -> str:
    return without_secrets(location).partition("::")[0] if is_url(location) else location


def is_hidden(name: str, is_folder: bool) -> bool:
    """Whether a name is hidden. As in Spark, one that begins with _ is, unless it is a partition's or a text's."""
    is_underscored = name.startswith("_") and "=" not in name and (is_folder or named_format(name) != "text")
    return is_underscored or name.startswith((".", "~$"))


def is_litter(name: str) -> bool:
    return _LITTER.fullmatch(name) is not None


def describes_data(location: str) -> bool:
    return _DESCRIPTION.fullmatch(file_name(location)) is not None


def find_held_out(paths: Collection[str], are_texts: bool) -> tuple[str, str] | None:
    """A file or folder that is named as held out, and one beside it that is not. `paths` lack their extensions.

    Texts and pictures are often named by their topics, such as "train_robbery", so their names must be clearer.
    """
    # The folders that all share say nothing: "~/dev/train/" is no split.
    top = commonprefix(list(paths)).rpartition("/")[0]  # noqa: RUF071 (URLs are no paths)
    others = [path for path in paths if not _MAY_BE_HELD_OUT.search(path[len(top) :].lower())]
    if len(others) == len(paths):
        return None
    folders: defaultdict[str, set[str]] = defaultdict(set)
    for path in paths:
        while len(path) > len(top):
            path, _, name = path.rpartition("/")
            folders[path].add(name)
    for folder, names in sorted(folders.items()):
        if pair := _held_out_sibling(folder, sorted(names), are_texts, is_top=folder == top):
            return f"{folder}/{pair[0]}", f"{folder}/{pair[1]}"
    if are_texts or not others:
        return None
    # A name that says nothing but "test" is as clear in another folder.
    bare = [f"{at}/{name}" for at, names in folders.items() for name in names if _parse_name(name) == (_HELD_OUT, ())]
    return (min(bare), min(others)) if bare else None


def _held_out_sibling(folder: str, names: list[str], are_texts: bool, is_top: bool) -> tuple[str, str] | None:
    """Among the names in one folder, a held-out one and the one that it was held out from."""
    by_topic: defaultdict[object, dict[tuple[str, ...], str]] = defaultdict(dict)
    for name in names:
        split, topic = _parse_name(name)
        by_topic[split].setdefault(topic, name)
    training, plain = by_topic[_TRAINING], by_topic[None]
    are_few = is_top and len(plain) + len(training) <= _FEW_NAMES
    is_one_split = _parse_name(file_name(folder)) in ((_TRAINING, ()), (_HELD_OUT, ()))
    for topic, name in by_topic[_HELD_OUT].items():
        other = training.get(topic)
        if are_few or not are_texts:
            other = other or plain.get(topic)
            stands_out = are_few and not is_one_split and not _TOPICS.search(name)
            if not topic or (not are_texts and (training or stands_out)):
                other = other or next(iter((training or plain).values()), None)
        if other:
            return name, other
    return None


def _parse_name(name: str) -> tuple[re.Pattern[str] | None, tuple[str, ...]]:
    """The split that a name tells of, and the words of its topic."""
    words = [re.sub(r"[-_ ]", "", word).lower() for word in _WORDS.findall(name)]
    split = next((split for split in (_TRAINING, _HELD_OUT) if any(map(split.fullmatch, words))), None)
    topic = (word for word in words if not any(kind.fullmatch(word) for kind in (_TRAINING, _HELD_OUT, _FILLERS)))
    return split, tuple(topic)
