"""What the name of a column, or of a key in a message, says about its content."""

import re
from functools import lru_cache
from typing import Literal

Kind = Literal["nothing", "remark", "text", "answer", "chat", "rejected", "label", "mark", "speaker", "border", "media"]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\dA-Za-z_]+")

# Marks that say whether to train: those of the first kind refuse when false, and the others when true.
PERMITS = frozenset({"train", "training", "trainable", "istrainable", "shouldtrain", "loss", "computeloss"})
WEIGHTS = frozenset({"weight", "lossweight", "sampleweight", "lossscale", "lossmask", "steplossmask"})
FORBIDS = frozenset(
    {"masked", "ismasked", "donottrain", "notrain", "skiptraining", "ignoreloss", "excludefromtraining"}
)
# All that mean "leave out" when true. "mask" and "ignore" are too vague to be obeyed, and are only warned of.
EXCLUDES = FORBIDS | {"mask", "ignore"}
# Whether an answer is a good one, as for KTO.
VERDICTS = frozenset({"label", "ktotag", "ktolabel", "desirable", "isdesirable"})

_NAMES: dict[Kind, str] = {
    "text": "text textpair content body sentence premise hypothesis prompt instruction instructions question query "
    "problem input inputs context choices messages conversations positive negative negatives anchor",
    "answer": "completion response answer answers output outputs reply solution target targets summary highlights "
    "translation chosen reasoning reasoningcontent thinking thought rationale explanation cot complexcot refusal",
    "chat": "system systemprompt systemmessage systeminstruction history tools functions toolcalls functioncall "
    "chattemplatekwargs",
    "rejected": "rejected rejectedresponse rejectedmessages rejectedanswer responserejected nonpreferredoutput",
    "label": "labels class classlabel goldlabel sentiment nertags " + " ".join(VERDICTS),
    "mark": " ".join(PERMITS | WEIGHTS | EXCLUDES) + " completionmask assistantmasks hasloss "
    "trainonturn outputwithloss traindetail trainingdetail",
    "speaker": "role speaker from sender",
    "border": "seqlengths seqlens sequencelengths positionids cuseqlens segmentids documentlengths doclens",
    "media": "image images imageurl imageurls imagepath imagepaths img pixelvalues audio audios audiourl audiopath "
    "video videos videourl videopath attachments",
    # Prose about a record, which is seldom meant for training.
    "remark": "title headline name author authors source meta metadata category tags license licenses comment "
    "comments note notes tokentypeids",
}
KINDS: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# By a name's last word.
_BOOKKEEPING = frozenset(
    "id ids uid uuid guid idx index key hash sha md checksum url urls uri link path filename date datetime time "  # noqa: SIM905
    "timestamp at year created updated modified score scores rating ratings rank count length len size version "
    "signature parse unnamed".split()
)


@lru_cache(maxsize=4096)
def stem(name: str) -> str:
    """The name without case, spacing and digits: `Sentence_1` gives `sentence`."""
    return "".join(_WORDS.findall(name)).casefold()


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    """None if only the content can tell."""
    if kind := KINDS.get(stem(name)):
        return kind
    words = [word.casefold() for word in _WORDS.findall(name)]
    if words and (words[-1] in _BOOKKEEPING or words[0] in ("num", "index")):
        return "nothing"
    return None
