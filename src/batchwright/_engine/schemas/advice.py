"""What to tell a user whose records fit no schema: a reading that their names and contents bear out, or none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.account import is_prose
from batchwright._engine.core.column_names import stem
from batchwright._engine.core.contents import LABEL, SOURCE, TARGET
from batchwright._engine.core.errors import brief
from batchwright._engine.readers.nested import leaves
from batchwright._engine.schemas import catalogue
from batchwright._engine.schemas.base import SchemaOptions
from batchwright._engine.schemas.catalogue import RoleSet
from batchwright._engine.schemas.sample import Sample
from batchwright._engine.text.spec import TokenizerSpec

_LOOKS = {
    "text": "plain text",
    "chat": "turns of a chat",
    "completion": "prompts and answers",
    "preference": "preference pairs",
    "classification": "texts to classify",
    "seq2seq": "sources and targets",
    "prompt": "prompts without answers",
    "texts": "texts that belong together",
}
_GOOD, _BAD = ("chosen", "preferred", "accepted", "winner"), ("rejected", "nonpreferred", "dispreferred", "loser")
_LANGUAGES = frozenset(
    "ar bn cs da de el en es fa fi fr he hi hu it ja ko nl pl pt ro ru sv sw ta th tr uk vi zh "  # noqa: SIM905
    "ara deu eng fra hin ita jpn kor nld por rus spa zho arabic chinese dutch english french german hindi italian "
    "japanese korean portuguese russian spanish".split()
)
_MOST_FIELDS = 200


@dataclass(frozen=True)
class Suggestion:
    schema: str
    columns: dict[str, str]

    def __str__(self) -> str:
        return f"the records look like {_LOOKS[self.schema]}: give schema={self.schema!r}, columns={self.columns!r}"


def explain_failure(
    role_sets: list[RoleSet], options: SchemaOptions, sample: Sample, tokenizer: TokenizerSpec | None
) -> str:
    """Why none of the `role_sets` fits, and what to do."""
    listed = f"The columns are {brief(sample.names, 400)}"
    is_open = options.schema == "auto" and not options.columns
    closest = min(role_sets, key=lambda own: len(_missing(own, options, sample)))
    missing = ["text"] if is_open else _missing(closest, options, sample) or list(closest.required)
    problem = f"cannot tell which column holds the {' and the '.join(missing)}. {listed}"
    if any(is_prose(name) for name in sample.names):
        return f"{problem}; that looks like a row of data. If the table has no header, give header_line=0."
    if (suggestion := suggest(sample, tokenizer, options)) is not None:
        return f"{problem}; {suggestion}."
    fields = _Fields(sample)
    wordy = [name for name in fields.names if fields.is_prose(name)]
    found = f" Text is in {brief(wordy, 200)}." if wordy else ""
    if not is_open:
        unused = [name for name in sample.names if name not in options.columns.values()]
        if len(missing) == len(unused) == 1:
            return (
                f"{problem}; if it is the one that is left, give columns={options.columns | {missing[0]: unused[0]}}."
            )
        return f"{problem}.{found} Name the {' and the '.join(map(repr, missing))} in columns."
    return (
        f"{problem}.{found} Give each column its role in columns: 'text'; 'text' and 'label'; 'prompt' and "
        "'completion'; 'source' and 'target'; 'messages'; or 'chosen' and 'rejected'."
    )


def suggest(sample: Sample, tokenizer: TokenizerSpec | None, options: SchemaOptions | None = None) -> Suggestion | None:
    """One that agrees with the columns that the user named, and with their schema if any does."""
    chosen, named = (options.schema, options.columns) if options else ("auto", {})
    given = {role: sample.find(column) for role, column in named.items()}
    fitting = [own for own in _readings(_Fields(sample), tokenizer) if given.items() <= own.columns.items()]
    # Any column of words could be read alone, which is no reason to overrule a choice.
    others = (own for own in fitting if chosen == "auto" or len(own.columns) > 1 or own.schema == "chat")
    return next((own for own in fitting if own.schema == chosen), next(others, None))


def _missing(role_set: RoleSet, options: SchemaOptions, sample: Sample) -> list[str]:
    open_roles = (role for role in role_set.required if role not in options.columns)
    return [
        role for role in open_roles if sample.first_of(role_set.required[role] + role_set.vague.get(role, ())) is None
    ]


class _Fields:
    """The columns, and the fields inside them by their paths."""

    def __init__(self, sample: Sample) -> None:
        self.chats = [name for name in sample.names[:_MOST_FIELDS] if sample.holds_messages(name)]
        nested = (leaves({name: own[name] for name in own if name not in self.chats}) for own in sample.records)
        self._sample = Sample([dict(own) for own in nested])
        self.names: list[str] = self._sample.names[:_MOST_FIELDS]
        self.wordy = [name for name in self.names if self._sample.holds_words(name)]

    def is_prose(self, name: str) -> bool:
        return name in self.wordy and self._sample.kind(_last(name)) != "nothing" and self._sample.holds_prose(name)

    def text(self, names: Iterable[str]) -> str | None:
        return _named(self.wordy, names)

    def filled(self, names: Iterable[str]) -> str | None:
        return _named([name for name in self.names if self._sample.cells(name)], names)


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _named(paths: list[str], names: Iterable[str]) -> str | None:
    spellings = Sample([{_last(path): path for path in reversed(paths)}])
    own = spellings.first_of(names)
    return None if own is None else str(spellings.records[0][own])


def _readings(fields: _Fields, tokenizer: TokenizerSpec | None) -> Iterator[Suggestion]:
    """The likeliest first. Each has a column for every role."""
    prose = [name for name in fields.names if fields.is_prose(name)]
    only_prose = prose[0] if len(prose) == 1 else None
    question, answer = fields.text(catalogue.QUESTIONS), fields.filled(catalogue.ANSWERS)
    first, second = fields.text(catalogue.FIRST_TEXTS), fields.text(catalogue.SECOND_TEXTS)
    if first is None:
        first, second = fields.text(["question"]), fields.text(["sentence", "passage"])
    text = fields.text(("text", "sentence", "content", "body")) or only_prose
    label = fields.filled(catalogue.LABELS)
    translated = [name for name in fields.wordy if _last(name).casefold() in _LANGUAGES]
    sides = [*fields.chats, *fields.wordy]
    bad = next((name for name in sides if any(word in stem(str(name)) for word in _BAD)), None)
    good = next((name for name in sides if name != bad and any(word in stem(str(name)) for word in _GOOD)), None)
    anchor = fields.text(("anchor", "query", "question", "text"))

    def reading(schema: str, required: dict[str, Any], **optional: str | None) -> Iterator[Suggestion]:
        if None not in required.values() and len(set(required.values())) == len(required):
            others = {
                role: name for role, name in optional.items() if name is not None and name not in required.values()
            }
            yield Suggestion(schema, required | others)

    yield from reading("preference", {"chosen": good, "rejected": bad}, prompt=question)
    yield from reading("chat", {"messages": fields.chats[0] if len(fields.chats) == 1 else None})
    yield from reading(
        "seq2seq",
        {
            SOURCE: fields.text((*catalogue.SOURCES, "inputs", "input")),
            TARGET: fields.text((*catalogue.TARGETS, "targets")),
        },
    )
    yield from reading(
        "seq2seq",
        {SOURCE: fields.text(("article", "document", "dialogue", "text")), TARGET: fields.text(catalogue.SUMMARIES)},
    )
    if len(translated) == 2:
        yield from reading("seq2seq", dict(zip((SOURCE, TARGET), translated, strict=True)))
    yield from reading(
        "texts",
        {"anchor": anchor, "positive": fields.text(("positive", "pos"))},
        negative=fields.text(("negative", "neg")),
    )
    yield from reading(
        "classification", {"text": first, "text_pair": second, LABEL: label or fields.filled(catalogue.VAGUE_LABELS)}
    )
    context = fields.text(("context", "input", "passage"))
    if tokenizer is not None and _is_for_seq2seq(tokenizer):
        yield from reading("seq2seq", {SOURCE: question, TARGET: answer})
    else:
        system = fields.text(("system", "system_prompt"))
        schema = "chat" if tokenizer is not None and tokenizer.chat_template else "completion"
        if context not in (None, question) or (system and schema == "completion"):
            yield from reading(schema, {"instruction": question, "completion": answer}, input=context, system=system)
        yield from reading(
            schema if system else "completion", {"prompt": question, "completion": answer}, system=system
        )
    yield from reading("classification", {"text": text, LABEL: label})
    yield from reading("classification", {"text": first, "text_pair": second})
    yield from reading("texts", {"first": first, "second": second})
    if len(prose) <= 1:
        yield from reading("prompt", {"prompt": question})
        yield from reading("text", {"text": text})


def _is_for_seq2seq(tokenizer: TokenizerSpec) -> bool:
    """Such tokenizers end each text with their EOS, and have no chat template."""
    return tokenizer.eos_id in tokenizer.suffix and not tokenizer.chat_template
