"""The one rule for what is not used.

A column, or a key of a message, that no document takes up is *lost* if leaving it out changes what the kept targets
mean, or drops data that the user meant. That is refused. Any other is only named in the summary.

`kind_of` tells what a column holds, by its values and its name, and `is_lost` whether it matters beside what is kept.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, cast

# In place of a filled cell that was not worth reading, or sending to a worker.
UNREAD = ...
MEDIA_ADVICE = "Images, and clips to transcribe, need the model's processor; video, and audio in chats, are not taken"

_Content = Literal["bookkeeping", "remark", "input", "answer", "rejected", "prose", "media"]
Kind = _Content | Literal["label", "mark", "weight", "signal", "border", "speaker", "split"]
# What the documents are made of. "texts" are those of classification, seq2seq and the like.
Beside = Literal["text", "ids", "answers", "prompts", "texts", "tags"]

# For each kind: what a message calls it, and the documents beside which it can be a loss.
_ALL = ("text", "ids", "answers", "prompts", "texts", "tags")
_LOSSES: dict[Kind | None, tuple[str, tuple[str, ...]]] = {
    "input": ("text that belongs to the input", ("text", "answers", "prompts", "texts")),
    "answer": ("text that belongs to the answer", ("text", "answers")),
    "rejected": ("a rejected answer", ("text", "ids", "answers", "texts")),
    "prose": ("text that is in no other column", ("text", "answers", "texts")),
    "media": ("an image, audio or video", _ALL),
    "label": ("a label for the whole record", ("ids", "answers")),
    "mark": ("a mark that says what to train on", _ALL),
    "weight": ("a weight or a mask for the loss", ("text", "ids", "answers", "texts", "tags")),
    "signal": ("a signal for the loss", ("ids", "answers", "texts")),
    "border": ("borders within the record", ("text", "ids", "answers", "texts")),
    "speaker": ("the speaker of one message", ("text",)),
    "split": ("another split than that of the first records", _ALL),
}

# Marks that say whether to train: those of the first two sets refuse when false, and the others when true.
PERMITS = frozenset({"train", "training", "trainable", "istrainable", "shouldtrain", "loss", "computeloss"})
WEIGHTS = frozenset({"weight", "lossweight", "sampleweight", "lossscale", "lossmask", "steplossmask"})
# Those that scale the loss where they are not 0 or 1, and so become `loss_weights`.
LOSS_SCALES = frozenset({"lossweights", "weight", "lossweight", "sampleweight", "lossscale"})
FORBIDS = frozenset(
    {"masked", "ismasked", "donottrain", "notrain", "skiptraining", "ignoreloss", "excludefromtraining"}
)
# Whether an answer is a good one, as for KTO.
VERDICTS = frozenset({"label", "ktotag", "ktolabel", "desirable", "isdesirable"})
_EXCLUDES = FORBIDS | {"mask", "ignore"}

# A name is looked up whole, and then by its last word.
_NAMES: dict[Kind, str] = {
    "bookkeeping": "id ids uid uuid guid idx index key hash sha md checksum url urls uri link path filename date "
    "datetime time timestamp at year created updated modified score scores rating ratings rank count length len size "
    "version signature parse unnamed type lang language task dataset domain genre specialtokensmask offsetmapping",
    "remark": "title headline name author authors meta metadata category topic subject tags keywords license licenses "
    "comment comments note notes citations annotations embedding embeddings thumbnail avatar icon favicon logo",
    "input": "text textpair content body sentence premise hypothesis prompt instruction instructions question query "
    "problem input inputs context contexts passage passages document documents evidence choices options messages "
    "table paragraph paragraphs background persona sys "
    "conversations positive positives pos negative negatives neg anchor system systemmessage history tools "
    "functions calls functioncall chattemplatekwargs",
    "answer": "completion response answer answers output outputs reply replies solution target targets translation "
    "chosen reasoning reasoningcontent thinking thought rationale explanation cot complexcot refusal",
    "rejected": "rejected rejectedresponse rejectedmessages rejectedanswer nonpreferredoutput",
    "media": "image images img picture photo pixelvalues audio audios video videos attachments inputfeatures "
    "inputvalues inlinedata filedata",
    "label": "labels class sentiment correct " + " ".join(VERDICTS),
    "mark": " ".join(PERMITS | _EXCLUDES) + " masks istrain trainonturn traindetail trainingdetail",
    "weight": " ".join(WEIGHTS) + " weights",
    "signal": "margin advantage advantages reward rewards returns logprobs logps probs logits tokentypeids",
    "border": "seqlengths seqlens sequencelengths positionids cuseqlens segmentids documentlengths doclens seqstartid",
    "speaker": "role speaker from sender",
}
KINDS: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# An object with one of these keys is a record, whatever lists it holds. Names such as "summary", "source" or "response"
# also describe or wrap a whole file, so they only tell a table's header from a title above it.
RECORD_NAMES = frozenset(
    "text content contents messages conversations conversation chosen prompt question instruction input "  # noqa: SIM905
    "inputids tokens tokenids words paragraphs sentence premise review article body label target tgt".split()
)
HEADER_NAMES = RECORD_NAMES | {"completion", "answer", "output", "response", "rejected"}
# Beside a prompt these may be the passage, and beside a web page they only describe it.
_DESCRIPTIONS = frozenset({"description", "summary", "abstract", "snippet", "excerpt", "highlights", "source", "html"})
_REASONING = ("reasoning", "reasoningcontent", "thinking", "thought", "cot")
_PLACES = frozenset({"file", "files", "filepath", "filename", "name", "path", "paths", "url", "urls", "uri", "bytes"})
_PARTS = frozenset({"prompt", "prefix", "context", "question", "input", "source", "completion", "response", "answer"})
_MEASURES = frozenset({"len", "length", "start", "end", "offset", "tokens"})

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\dA-Za-z_]+")
_MEDIA = re.compile(
    r"data:(?:image|audio|video)/.*|/9j/\S{64}.*|iVBORw0KGgo.*|[^\n]*\S\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|dcm"
    r"|wav|mp3|flac|ogg|opus|m4a|aac|sph|mp4|mov|avi|mkv|webm)(?:[?#]\S*|['\"]\])?",
    re.I | re.S,
)
_MEDIA_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"OggS", b"fLaC", b"ID3")
_SPLIT = re.compile(r"(?:(train)(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|he?o?ld.?out)(?:[_-]\w+)?", re.I)
_NUMBER = re.compile(r"\s*[-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?\s*", re.I | re.ASCII)
_SPELT_NUMBERS = re.compile(r"\s*\[[\[\s]*(?:-?\.?\d|true|false)[^'\"]*", re.I)
_TAG = re.compile(r"[\w./:#@+-]*\w", re.ASCII)
_SPEAKERS = frozenset({"system", "user", "human", "prompter", "assistant", "gpt", "bot", "model", "tool"})
_BAD = frozenset({"bad", "wrong", "incorrect", "undesirable", "rejected", "negative", "unsafe", "fail", "failed"})
_NOTHING = frozenset({"", "[]", "{}", "none", "null", "nan", "n/a"})
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}
_SHARED_WORDS = 0.75
_PROSE_WORDS, _SENTENCE_WORDS, _UNSPACED_PROSE_CHARACTERS, _LOOKED_AT, _MEDIA_BYTES = 8, 4, 24, 256, 256


@dataclass(frozen=True)
class Kept:
    """What a record's document keeps, against which an unused cell is judged."""

    beside: Beside
    cells: Sequence[Any]  # Those that are used, the main one first.
    chosen: bool = False  # Whether the user named the columns of the targets.
    record: Mapping[Any, Any] | None = None


def kind_of(name: str, cells: Sequence[Any], beside: Beside) -> Kind | None:
    """What a column holds, judged by its name and some of its filled cells."""
    named, words = kind_of_name(name), _words(name)

    def share(test: Any) -> float:
        return sum(map(bool, map(test, cells))) / max(len(cells), 1)

    if name.endswith("]") or (named == "remark" and words[-1] in ("thumbnail", "avatar", "icon", "favicon", "logo")):
        return "remark"  # An index chooses among a list's items.
    # Among a corpus's addresses and paths, a few are those of pictures.
    if share(is_media) > (0.5 if beside == "text" else 0):
        return "media"
    if share(lambda cell: side_of(cell) is not None) > 0.5 and named != "label":
        return "split"
    if share(_is_speaker) > 0.5 and (named == "speaker" or "assistant" in filter(_is_speaker, cells)):
        return "speaker"
    if beside == "ids" and named not in ("mark", "weight", "label", "media", "border"):
        is_derived = stem(name) in ("specialtokensmask", "offsetmapping", "tokens", "embedding", "embeddings")
        if share(_is_list) > 0 and not is_derived:
            return "signal"
        if words and (words[-1] in ("position", "positions") or (_PARTS & {*words} and _MEASURES & {*words})):
            return "border"
    if named is None and share(_is_sentence) > 0.25 and not (beside == "text" and _DESCRIPTIONS & {*words}):
        return "prose"
    return named


def may_be_lost(kind: Kind | None, beside: Beside) -> bool:
    return kind in _LOSSES and beside in _LOSSES[kind][1]


def in_words(kind: Kind | None) -> str:
    return _LOSSES[kind][0]


def is_lost(kind: Kind | None, name: str, cell: Any, kept: Kept) -> bool:
    """Whether leaving out a filled cell, of a column of this kind, gives a wrong document. Not for splits."""
    if cell is UNREAD or not may_be_lost(kind, kept.beside):
        return False
    if isinstance(cell, str) and len(cell) < _LOOKED_AT and cell.strip().casefold() in _NOTHING:
        return False
    number = _as_number(cell)
    match kind:
        case "media":
            return number is None and not _illustrates_a_page(name, cell, kept)
        case "speaker":
            return _is_speaker(cell)
        case "label":
            return kept.beside == "ids" or (_is_bad_verdict(cell) and not _is_said(cell, kept.cells))
        case "mark":
            is_model_loss = stem(name).endswith("loss") and number is not None and type(cell) is not bool
            refuses = as_truth(cell) is (stem(name) in _EXCLUDES) and not is_model_loss
            return refuses or _is_numbers(cell) or (_is_list(cell) and "train" in stem(name))
        case "weight":
            return _is_numbers(cell) or as_truth(cell) is False or number not in (None, 1)
        case "signal":
            return _is_signal(name, cell, kept)
        case "border":
            return _is_numbers(cell) or (kept.beside == "ids" and number not in (None, _count_ids(kept)))
    return number is None and _is_lost_text(kind, name, cell, kept)


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> Kind | None:
    """What a column of this name holds, or None if only its values can tell."""
    if kind := KINDS.get(stem(name.rpartition(".")[2])):
        return kind
    if not (words := _words(name)):
        return None
    if words[0] in ("num", "index", "has") and KINDS.get(words[-1]) != "mark":
        return "bookkeeping"
    if words[0] in ("original", "orig", "raw", "seed"):
        return "remark"
    if KINDS.get(words[0]) == "media" and _PLACES.issuperset(words[1:]):
        return "media"
    return "remark" if words[-1] in ("from", "train", "training") else KINDS.get(words[-1])


@lru_cache(maxsize=4096)
def stem(name: str) -> str:
    """The name without case, spacing and digits: `Sentence_1` gives `sentence`."""
    return "".join(_words(name))


def is_filled(cell: Any) -> bool:
    """Whether a cell holds anything. pandas writes NaN for an empty one."""
    if type(cell) is str:
        return cell != ""
    if isinstance(cell, float):
        return not math.isnan(cell)
    return cell is not None and (not isinstance(cell, Sized) or getattr(cell, "ndim", 1) == 0 or len(cell) > 0)


def as_truth(value: Any) -> bool | None:
    """A boolean, 0 or 1, also as a table spells them. None for anything else."""
    if isinstance(value, str):
        return _TRUTHS.get(value.strip().lower()) if len(value) < _LOOKED_AT else None
    value = value.item() if getattr(value, "shape", None) == () else value
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def side_of(cell: Any) -> bool | None:
    """True for the name of a training split, False for that of a held-out one, and None for anything else."""
    found = _SPLIT.fullmatch(cell.strip()) if isinstance(cell, str) and len(cell) < _LOOKED_AT else None
    return found and bool(found[1])


def is_prose(cell: Any, depth: int = 2) -> bool:
    """Whether a cell holds a sentence or more, and not just a name, a tag or an address."""
    if isinstance(cell, str):
        start = cell[:_LOOKED_AT]
        if len(start.split()) >= _PROSE_WORDS:
            return True
        return not start.isascii() and sum(letter >= "\u0e00" for letter in start) >= _UNSPACED_PROSE_CHARACTERS
    if depth and isinstance(cell, Mapping):
        texts = (key for key in cell if is_prose(cell[key], depth - 1))
        return any(kind_of_name(str(key)) in ("input", "answer") or key == "value" for key in texts)
    return depth > 0 and isinstance(cell, list | tuple) and any(is_prose(item, depth - 1) for item in cell[:4])


def is_media(cell: Any, depth: int = 3) -> bool:
    """Whether a cell is a picture, a sound or a film, or the path of one."""
    if isinstance(cell, str):
        is_path = len(cell) < 8 * _LOOKED_AT and not is_prose(cell)
        return bool(_MEDIA.fullmatch(cell.strip() if is_path else cell[:_LOOKED_AT].partition(" ")[0]))
    if isinstance(cell, bytes):
        return cell.startswith(_MEDIA_STARTS) or (len(cell) >= _MEDIA_BYTES and b"\0" in cell[:_MEDIA_BYTES])
    if isinstance(cell, Mapping):
        if cell.keys() == {"bytes", "path"} or "sampling_rate" in cell:
            return True
        # Within an object, an address is as a rule that of a page's or an author's picture.
        inner = (value for key, value in cell.items() if kind_of_name(str(key)) != "remark" and not is_address(value))
        return depth > 0 and any(is_media(value, depth - 1) for value in inner)
    if isinstance(cell, list | tuple):
        return depth > 0 and any(is_media(item, depth - 1) for item in cell[:4])
    is_pixels = getattr(cell, "ndim", 0) > 2
    return is_pixels or type(cell).__module__.startswith(("PIL.", "torchcodec.", "datasets.features._torchcodec"))


def is_address(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith(("http://", "https://"))


def repeats(cell: Any, others: Iterable[Any]) -> bool:
    """Whether `others` hold all the text of `cell`. Many files repeat a prompt or a reply in a column of its own."""
    whole = _normal("\n".join(_texts(list(others))))
    texts = list(_texts(cell)) if isinstance(cell, str) or _is_list(cell) or isinstance(cell, Mapping) else [str(cell)]
    return all(_normal(text) in whole for text in texts if not _is_speaker(text))


def _is_lost_text(kind: Kind | None, name: str, cell: Any, kept: Kept) -> bool:
    if kept.beside == "text" and kept.chosen and kind != "rejected":
        return False
    # Of several answers the user has taken one, but reasoning is a part of it.
    is_other_answer = kind == "answer" and not stem(name).endswith(_REASONING)
    if kept.chosen and (is_other_answer or (kind == "prose" and kept.beside == "texts")):
        return False
    # A single word under a vague name says which one it is, as in "system": "linux" beside a forum's post.
    if isinstance(cell, str) and _TAG.fullmatch(cell) and kind != "rejected":
        is_vague = kept.beside == "text" or stem(name.rpartition(".")[2]) not in KINDS
        if is_vague or kind == "prose" or stem(name) in ("answer", "solution", "target"):
            return False
    if next(_texts(cell), None) is None:  # Such as choices that are numbers.
        return kept.beside != "text" and isinstance(cell, Mapping | list | tuple)
    if repeats(cell, kept.cells):
        return False
    used = [text for text in _texts(list(kept.cells)) if text and not _is_speaker(text)]
    if kept.beside == "text":
        # The text may be a cleaned copy of it, as after a transform.
        words, others = (set(re.findall(r"\w+", " ".join(texts).casefold())) for texts in (used, _texts(cell)))
        return len(words & others) < _SHARED_WORDS * len(words) or not words
    # Many files also hold the whole record, laid out for some model.
    may_be_whole = kept.beside == "answers" and len(used) > 1 and (kind == "prose" or stem(name).endswith("text"))
    return not (may_be_whole and repeats(used, [cell]))


def _is_signal(name: str, cell: Any, kept: Kept) -> bool:
    if not _is_list(cell):
        # Beside a pair or a text, a reward is a score that chose it.
        is_score = "reward" in stem(name) and (stem(name) not in KINDS or kept.beside == "texts")
        return not is_score and _as_number(cell) not in (None, 1 if "reward" in stem(name) else None)
    if stem(name) == "tokentypeids":
        return any(digit in str(list(cell)) for digit in "123456789")  # Models take zeros where there are none.
    return _is_numbers(cell) or (kept.beside == "ids" and len(cell) == _count_ids(kept))


def _illustrates_a_page(name: str, cell: Any, kept: Kept) -> bool:
    """Whether a cell is a web page's link to its picture. A caption has its picture's address, and no other."""
    first = cell[0] if isinstance(cell, list | tuple) else cell
    if kept.beside != "text" or not is_address(first):
        return False
    others = (value for key, value in (kept.record or {}).items() if str(key) != name)
    return not is_media(first) or any(is_address(value) and not is_media(value) for value in others)


def _is_bad_verdict(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return any(as_truth(item) is False for item in cell)
    number = _as_number(cell)
    is_bad_word = isinstance(cell, str) and cell.strip().casefold() in _BAD
    return as_truth(cell) is False or is_bad_word or (number is not None and number < 1)


def _is_said(label: Any, cells: Sequence[Any]) -> bool:
    """Whether an answer only spells the label, which is then its class."""
    said = (str(cell) if isinstance(cell, int) else cell for cell in cells)
    return str(label).strip().casefold() in {text.strip(" .\n").casefold() for text in _texts(list(said))}


def _is_sentence(cell: Any) -> bool:
    if not isinstance(cell, str):
        return is_prose(cell)
    if cell.startswith(("[", "{")) and cell.endswith(("]", "}")):  # A table spells its lists and objects.
        return any(map(is_prose, re.split(r"""["'],? ?[\[{]*["']""", cell[: 8 * _LOOKED_AT]))) and ". " in cell
    is_short_one = cell.endswith((".", "?", "!")) and len(cell[:_LOOKED_AT].split()) >= _SENTENCE_WORDS
    return is_short_one or is_prose(cell)


def _is_speaker(cell: Any) -> bool:
    return isinstance(cell, str) and cell[:_LOOKED_AT].casefold() in _SPEAKERS


def _is_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_SPELT_NUMBERS.fullmatch(cell[:_LOOKED_AT]))
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _is_numbers(cell: Any) -> bool:
    """Whether a cell is a list of numbers, or of lists or objects of them."""
    return _is_list(cell) and (isinstance(cell, str) or not any(isinstance(item, str) for item in cell[:4]))


def _normal(text: str) -> str:
    return " ".join(text.casefold().split())


def _count_ids(kept: Kept) -> int:
    """The number of ids, which are the first cell."""
    ids = next(iter(kept.cells), None)
    if isinstance(ids, str):
        return ids.count(",") + 1
    return len(ids) if isinstance(ids, Sized) else 0


def _as_number(cell: Any) -> float | None:
    if isinstance(cell, str):
        return float(cell.replace(",", ".")) if len(cell) < _LOOKED_AT and _NUMBER.fullmatch(cell) else None
    cell = cell.item() if getattr(cell, "shape", None) == () else cell
    return cast(float, cell) if isinstance(cell, Real) else None


def _texts(value: Any, depth: int = 32) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif depth and (isinstance(value, Mapping) or _is_list(value)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, depth - 1)


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _WORDS.findall(name))
