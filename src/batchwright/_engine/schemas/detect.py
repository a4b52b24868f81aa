"""The table of schemas, and choosing one with its columns from the user's options and the first records.

If none fits, or a column would be lost, the error gives advice. Only what worked on those records is advised.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from typing import Any, Literal

from batchwright._engine.core.columns import LOSS_WEIGHTS, parse_extra_columns
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, BatchwrightError, InputError, brief
from batchwright._engine.core.features import IDS, LABEL, SOURCE, TARGET
from batchwright._engine.core.unused import VERDICTS, is_prose, kind_of_name, stem
from batchwright._engine.media.sources import pretend_to_load
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.readers.paths import NestedFields, leaves, root_of
from batchwright._engine.schemas import labelled, media, supervised, tagging, text, tokens
from batchwright._engine.schemas.base import IMAGES, Columns, Context, Detected, Layout, Roles, Schema, SchemaOptions
from batchwright._engine.schemas.cells import Sample, keys_of
from batchwright._engine.schemas.extras import WELL_KNOWN, with_extras
from batchwright._engine.schemas.masks import Mask, check_masks
from batchwright._engine.tokenizer.encoder import Encoder
from batchwright._engine.tokenizer.spec import BYTES, TokenizerSpec

SchemaName = Literal[
    "auto", "text", "tokens", "completion", "chat", "preference", "unpaired_preference", "prompt",
    "classification", "token_classification", "question_answering", "seq2seq", "texts",
    "image_classification", "transcription",
]  # fmt: skip
# A new schema is a `SchemaType`, with its name above and a line here. Detection takes the first that fits.
SCHEMAS = {
    schema.name: schema
    for schema in (
        labelled.CLASSIFICATION,
        tokens.TOKENS,
        supervised.PREFERENCE,
        supervised.CHAT,
        supervised.COMPLETION,
        text.TEXT,
        labelled.SEQ2SEQ,
        supervised.PROMPTS,
        labelled.TEXTS,
        supervised.UNPAIRED_PREFERENCE,
        tagging.TOKEN_CLASSIFICATION,
        tagging.QUESTION_ANSWERING,
        media.IMAGE_CLASSIFICATION,
        media.TRANSCRIPTION,
    )
}

_ORDER = ("first", "last", "on request")
_LAYOUTS = [layout for schema in SCHEMAS.values() for layout in schema.layouts]
_ALL_ROLES = {role for layout in _LAYOUTS for role in layout.roles}
_OPTIONAL_ROLES = {"text_pair"} | {role for layout in _LAYOUTS for role in layout.roles if role not in layout.required}
_MOST_SAMPLED, _MOST_FIELDS = 100, 200
_TARGET_ROLES = frozenset({"text", "completion", "messages", "chosen", "target"})
# Advice is tried with this template where there is none.
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m | tojson }}{{ tools | tojson }}\n{% endfor %}"
_GOOD, _BAD = ("chosen", "preferred", "accepted", "winner"), ("rejected", "nonpreferred", "dispreferred", "loser")
_LANGUAGES = frozenset(
    "ar bn cs da de el en es fa fi fr he hi hu it ja ko nl pl pt ro ru sv sw ta th tr uk vi zh "  # noqa: SIM905
    "ara deu eng fra hin ita jpn kor nld por rus spa zho arabic chinese dutch english french german hindi italian "
    "japanese korean portuguese russian spanish".split()
)


def choose_schema(
    options: SchemaOptions, tokenizer: TokenizerSpec | None, first: list[Any], place: str, from_table: bool = False
) -> Schema:
    """Build the schema that fits the `first` records of the input, which come from `place`."""
    detector = Detector(options, tokenizer, first, place, from_table)
    if (schema := detector.detect()) is None:
        problem = Adviser(detector, detector.offered).explain_failure([layout for _, layout in detector.candidates])
        raise InputError(f"{place}: {problem}")
    if lost := schema.usage.lost_columns(detector.sample.records):
        advice = Adviser(detector, detector.sample).way_to_keep(schema, lost)
        schema = replace(schema, columns=replace(schema.columns, advice=advice))
    return schema


class Detector:
    """Matches the first records with the layouts that the options allow."""

    def __init__(
        self, options: SchemaOptions, tokenizer: TokenizerSpec | None, first: list[Any], place: str, from_table: bool
    ) -> None:
        self.options, self.tokenizer, self.from_table = options, tokenizer, from_table
        unnest = SCHEMAS[options.schema].unnest if options.schema in SCHEMAS else None
        flat = [inner for record in first for inner in unnest(record)][:_MOST_SAMPLED] if unnest else first
        self.sample = Sample([record for record in flat if isinstance(record, dict)])
        if not self.sample.names:
            raise InputError(f"{place}: the first record is {brief(first[0])}. Give objects such as {{'text': ...}}.")
        _check_names(options, self.sample, place)
        # Extra columns and the pictures of chats belong to no layout, and nor does a column that is given as None.
        extras = {*WELL_KNOWN, *options.extra_columns} - _ALL_ROLES
        self._renamed = {name: column for name, column in options.columns.items() if name in extras}
        self._image_roles = (IMAGES, "image") if options.processor and options.processor.task == "chat" else ()
        named = {role: column for role, column in options.columns.items() if role not in {*extras, *self._image_roles}}
        self._asked = replace(options, columns=named)
        self.offered = self.sample.without([*(options.absent - _OPTIONAL_ROLES), *self._renamed.values()])
        self.candidates = _candidates(self._asked, self.offered)

    def detect(self) -> Schema | None:
        """The schema of the first layout that fits, or failing that of the last doubtful one."""
        found = None
        for name, layout in self.candidates:
            if roles := _match(layout, self._asked, self.offered):
                found = name, layout, roles
                if not layout.is_doubtful(roles, self.sample):
                    break
        return self._build(*found) if found else None

    def _build(self, name: str, layout: Layout, roles: Roles) -> Schema:
        options, kind = self.options, SCHEMAS[name]
        masks = {key: mask if isinstance(mask, Mask) else Mask(field=mask) for key, mask in options.masks.items()}
        columns = _plan_columns(layout, roles, options, [mask.field for mask in masks.values() if mask.field])
        detected = Detected(name, columns, options, self.tokenizer, self.sample)
        schema = kind.build(detected)
        schema = replace(schema, name=schema.name or name, masks=masks, unnest=kind.unnest)
        check_masks(schema, self.sample)
        _refuse_idle_options(options, schema)
        if self._image_roles:
            from batchwright._engine.schemas.image_chats import with_images  # Only chats need Jinja.

            images = next(filter(None, map(options.columns.get, self._image_roles)), None)
            schema = with_images(schema, detected, images)
        others = {role: column for role, column in roles.items() if kind.takes_any_role and role not in layout.roles}
        schema = with_extras(schema, detected, self._renamed | others, self.from_table)
        return replace(schema, columns=schema.usage.survey(self.sample.records))


def _check_names(options: SchemaOptions, sample: Sample, place: str) -> None:
    listed = f"The columns are {brief(sample.names, 400)}"
    for role, column in options.columns.items():
        if sample.find(column) is None:
            raise InputError(
                f"{place}: there is no column {column!r} for {role}. {listed}; name one of them in columns."
            )
    for name in sorted(options.absent - _OPTIONAL_ROLES):
        # Any name may belong to later records, but one that nearly spells a role is a slip.
        near = get_close_matches(name, sorted(_OPTIONAL_ROLES), 1, 0.8)
        if near and sample.find(name) is None and kind_of_name(name) is None:
            raise ArgumentError(
                f"columns gives {name!r} as None, which is no optional role and no column. Write {near[0]!r}. {listed}."
            )


def _candidates(options: SchemaOptions, sample: Sample) -> list[tuple[str, Layout]]:
    """The layouts to try, each with its schema's name. They have every role that the user named."""
    named = options.columns.keys()
    if options.schema == "auto":
        requested = [name for name, schema in SCHEMAS.items() if named & set(schema.requested_by)]
        known = [(name, layout) for name, schema in SCHEMAS.items() for layout in schema.layouts]
        known.sort(key=lambda pair: _ORDER.index("on request" if pair[0] in requested else pair[1].tried))
        known = [pair for pair in known if requested or pair[1].tried != "on request"]
    else:
        chosen = SCHEMAS[options.schema]
        known = [(chosen.name, layout) for layout in chosen.layouts or [chosen.find_layout(options, sample)]]

    def has_roles(name: str, layout: Layout) -> bool:
        is_meant = name == options.schema or (named >= layout.required.keys() and LABEL not in named)
        return named <= set(layout.roles) or (SCHEMAS[name].takes_any_role and is_meant)

    if fitting := [pair for pair in known if has_roles(*pair)]:
        return fitting
    related = [pair for pair in known if named & pair[1].required.keys()] or known
    choices = "; ".join(dict.fromkeys(f"{name} has {layout.roles}" for name, layout in related))
    raise ArgumentError(
        f"columns names the roles {list(named)}, which no schema has together: {choices}. "
        "With schema='texts', the roles may have any names."
    )


def _match(layout: Layout, options: SchemaOptions, sample: Sample) -> Roles | None:
    """Give each role the column that the user named, or else the first with one of its usual names."""
    is_guided = options.schema != "auto" or bool(options.columns.keys() & layout.required.keys())
    roles: Roles = {}

    def free(names: Sequence[str]) -> list[str]:
        taken = {sample.find(column) for column in (*options.columns.values(), *roles.values())}
        return [name for name in names if sample.find(name) not in {None, *taken}]

    usual = {**layout.required, **layout.optional}
    for role in {**usual, **layout.vague}:
        names = free([*usual.get(role, ()), *(layout.vague.get(role, ()) if is_guided else ())])
        if role not in options.absent and (column := options.columns.get(role) or next(iter(names), None)):
            roles[role] = column
    if not layout.required.keys() <= roles.keys() or not layout.fits(roles, sample):
        return None
    roles |= options.columns
    for role, spellings in layout.if_lost.items():
        lost = [name for name in free(spellings) if sample.adds_text(name, roles.values())]
        if lost and role not in {*roles, *options.absent} and layout.has_place_for(role, roles, sample):
            roles[role] = lost[0]
    return roles


def _plan_columns(layout: Layout, roles: Roles, options: SchemaOptions, read_by_masks: list[str]) -> Columns:
    # A role that is given as None stands for all its names.
    named = layout.optional, layout.if_lost, {LABEL: (*VERDICTS, *labelled.LABELS)}
    left_out = [name for role in options.absent for names in named for name in names.get(role, ())]
    dismissed = keys_of([*options.absent, *left_out])
    taken = dismissed | keys_of(roles.values())
    open_roles = {role: names for role, names in layout.optional.items() if role not in roles}
    late = {key: role for role, names in open_roles.items() for key in map(column_key, names) if key not in taken}
    given = options.columns | dict.fromkeys(sorted(options.absent))
    chosen = bool(options.columns.keys() & _TARGET_ROLES) or options.schema == "text"
    chosen |= options.schema == "texts" and bool(options.columns.keys() - {LABEL})
    # A column that bears the name of a role has been passed over for the one that the user gave it.
    dismissed |= keys_of(options.columns)
    return Columns(roles, late, given, options.absent, dismissed, keys_of([*options.kept, *read_by_masks]), chosen)


def _refuse_idle_options(options: SchemaOptions, schema: Schema) -> None:
    """An option that a schema does not describe has no effect on its documents."""
    described = schema.describe()
    if options.label_names and not schema.labels:
        raise ArgumentError(
            f"label_names is {brief(options.label_names)}, but the {schema.name} schema keeps no labels of these "
            "records. Use schema='classification', or name the 'label' in columns."
        )
    if options.supervise != "assistant" and "supervise" not in described:
        raise ArgumentError(
            f"supervise is {options.supervise!r}, but the {schema.name} schema finds no answers in these records. "
            "Leave it out."
        )
    for_chats = {
        "supervise": options.supervise == "last_turn",
        "chat_template": options.chat_template is not None,
        "template_args": bool(options.template_args),
    }
    if "chat_template" not in described and (option := next(filter(for_chats.get, for_chats), None)):
        way = "chat_template='default'" if schema.name == "preference" else "schema='chat'"
        raise ArgumentError(
            f"{option} is {brief(getattr(options, option))}, which is for conversations, but the {schema.name} schema "
            f"takes these records as they are. Leave it out, or use {way}."
        )


@dataclass(frozen=True)
class Suggestion:
    """Options to try. It `needs_template` if it renders chats, and the user has none."""

    schema: str
    columns: Roles
    needs_template: bool = False
    extras: tuple[str, ...] = ()

    def step(self, options: SchemaOptions) -> str:
        if self.extras:
            return f"give extra_columns={[*options.extra_columns, *self.extras]}"
        columns = self.columns | dict.fromkeys(sorted(options.absent))
        step = f"give schema={self.schema!r}" + (f", columns={columns!r}" if columns else "")
        return step + (", and a chat_template" if self.needs_template else "")


class Adviser:
    """Finds options that work on a detector's records. It guesses them from the columns of `sample`."""

    def __init__(self, detector: Detector, sample: Sample) -> None:
        self.detector, self.sample = detector, sample
        self.options, self.tokenizer = detector.options, detector.tokenizer

    def explain_failure(self, layouts: list[Layout]) -> str:
        """Why none of the layouts fits, and what to do."""
        options, sample = self.options, self.sample
        is_open = options.schema == "auto" and not options.columns
        closest = min(layouts, key=lambda layout: len(self._missing(layout)))
        missing = ["text"] if is_open else self._missing(closest) or list(closest.required)
        listed = f"The columns are {brief(sample.names, 400)}"
        problem = f"cannot tell which column holds the {' and the '.join(missing)}. {listed}"
        if any(is_prose(name) for name in sample.names):
            return f"{problem}; that looks like a row of data. If the table has no header, give header_line=0."
        fields = _Fields(sample)
        if suggestion := self._first_that_works(self._agreeing_readings(fields)):
            return f"{problem}; the records look like {SCHEMAS[suggestion.schema].looks}: {suggestion.step(options)}."
        found = f" Text is in {brief(fields.prose, 200)}." if fields.prose else ""
        if listed_texts := [name for name in fields.lists if kind_of_name(name) == "input"]:
            found += f" {brief(listed_texts, 200)} hold lists of texts, which only schema='texts' takes."
        if is_open:
            return (
                f"{problem}.{found} Give each column its role in columns: 'text'; 'text' and 'label'; 'prompt' and "
                "'completion'; 'source' and 'target'; 'messages'; or 'chosen' and 'rejected'."
            )
        unused = [name for name in sample.names if name not in options.columns.values()]
        if len(missing) == len(unused) == 1:
            last = Suggestion(options.schema, options.columns | {missing[0]: unused[0]})
            if self._works(last):
                return f"{problem}; if it is the one that is left, give columns={last.columns}."
        return f"{problem}.{found} Name the {' and the '.join(map(repr, missing))} in columns."

    def way_to_keep(self, schema: Schema, lost: list[Any]) -> str:
        """A sentence that says how to keep the columns that `schema` would lose, or nothing."""
        options, names = self.options, list(map(str, lost))
        kinds = {schema.columns.findings[column_key(name)].kind for name in names}
        if len(names) == 1 and kinds == {"weight"}:
            ways = [Suggestion(options.schema, options.columns | {LOSS_WEIGHTS: names[0]})]
        elif schema.beside == "ids" and kinds == {"label"}:
            ways = [Suggestion("classification", {IDS: schema.columns.roles[IDS], LABEL: names[0]})]
        elif schema.beside == "ids" or kinds <= {"signal", "border"}:
            ways = [Suggestion(options.schema, options.columns, extras=tuple(names))]
        elif schema.name == "texts":
            ways = [Suggestion("texts", schema.columns.roles | {name: name for name in names})]
        elif len(names) == 1 and kind_of_name(names[0]) == "label":
            verdict = Suggestion(options.schema, options.columns | {LABEL: names[0]})
            is_verdict = schema.name in ("completion", "chat") and self._works(verdict)
            return f"To leave out the answers that it calls bad, give columns={verdict.columns}. " if is_verdict else ""
        else:
            ways = self._readings_with(schema, names)
        way = self._first_that_works(ways)
        return f"To keep {'it' if len(lost) == 1 else 'them'}, {way.step(options)}. " if way else ""

    def _readings_with(self, schema: Schema, lost: list[str]) -> list[Suggestion]:
        """The readings that have a place for the lost columns, and for those that are used now."""
        roles, first, given = schema.columns.roles, lost[0], self.options.columns

        def roots(names: Iterable[str]) -> set[str]:
            return {column_key(root_of(name)) for name in names}

        readings = _readings(_Fields(self.sample), self.tokenizer)
        ways = [way for way in readings if roots([*lost, *roles.values()]) <= roots(way.columns.values())]
        is_passage = kind_of_name(first) in ("input", None) and stem(first) not in ("history", "tools", "functions")
        if "completion" in roles and "input" not in roles and is_passage:
            # An instruction has a place for a passage, and a prompt has none.
            asked = {"instruction" if role == "prompt" else role: column for role, column in roles.items()}
            role = "system" if stem(first).startswith("sys") else "input"
            ways.append(Suggestion(schema.name, asked | {role: first}))
        if schema.name == "completion":
            ways.insert(0 if self.tokenizer and self.tokenizer.chat_template else len(ways), Suggestion("chat", given))
        elif schema.name in ("preference", "prompt"):
            ways.append(Suggestion(schema.name, given))
        return ways

    def _agreeing_readings(self, fields: "_Fields") -> list[Suggestion]:
        """The readings that agree with the columns that the user named, those of the chosen schema first."""
        chosen = self.options.schema
        given = {role: self.sample.find(column) for role, column in self.options.columns.items()}
        ways = [way for way in _readings(fields, self.tokenizer) if given.items() <= way.columns.items()]
        # Any column of words could be read alone, which is no reason to overrule a choice.
        others = [way for way in ways if chosen == "auto" or len(way.columns) > 1 or way.schema == "chat"]
        return [way for way in ways if way.schema == chosen] + others

    def _first_that_works(self, ways: list[Suggestion]) -> Suggestion | None:
        if self.options.chat_template is not None:
            ways = [replace(way, schema="chat") if way.schema == "completion" else way for way in ways]
        elif not (self.tokenizer and self.tokenizer.chat_template):
            ways = [replace(way, needs_template=needs) for way in ways for needs in (False, True)]
        return next(filter(self._works, ways), None)

    def _missing(self, layout: Layout) -> list[str]:
        """The required roles that neither the user nor the columns' names give a column."""
        names = {role: [*usual, *layout.vague.get(role, ())] for role, usual in layout.required.items()}
        found = {*self.options.columns, *(role for role in names if any(map(self.sample.find, names[role])))}
        return [role for role in names if role not in found]

    def _works(self, advice: Suggestion) -> bool:
        """Whether following the advice makes documents of most of the first records, and loses nothing."""
        tokenizer, sample = self.tokenizer, self.detector.sample
        extras = {**self.options.extra_columns, **dict.fromkeys(advice.extras)}
        template = _PLAIN_TEMPLATE if advice.needs_template else self.options.chat_template
        if advice.schema == "tokens" or sample.find(IDS):
            spec = tokenizer or replace(BYTES, vocabulary_size=2**31)
        elif tokenizer and advice.schema in ("text", "completion", "chat", "preference", "prompt") and not extras:
            # Single bytes show as well whether the records can be read, and need no time to load.
            spec = replace(BYTES, chat_template=tokenizer.chat_template, named_tokens=tokenizer.named_tokens)
        else:
            spec = tokenizer or BYTES
        records = NestedFields(advice.columns.values()).apply_to_sample(sample.records)
        counters = Counters(lambda number, reason: None)
        try:
            with warnings.catch_warnings(action="ignore"):
                options = replace(self.options, schema=advice.schema, columns=advice.columns, chat_template=template)
                options = replace(options, extra_columns=parse_extra_columns(extras))
                if (schema := Detector(options, spec, records, "", self.detector.from_table).detect()) is None:
                    return False
                context = Context(Encoder(spec, "text", reference_only=True), counters, datetime.now(), {})
                records = [schema.with_media(record, pretend_to_load) for record in records]
                encoded = schema.encode(Records(records, list(range(len(records))), 0), context)
        except (BatchwrightError, ValueError, RecursionError):
            return False
        failed = counters.counts[Count.SKIPPED_RECORDS] + counters.counts[Count.RECORDS_WITHOUT_TARGETS]
        return not failed if advice.extras else len(set(encoded.numbers)) > failed


class _Fields:
    """The columns, and the fields inside them by their paths, sorted by what they hold."""

    def __init__(self, sample: Sample) -> None:
        self.chats = [name for name in sample.names[:_MOST_FIELDS] if sample.holds_messages(name)]
        flat = Sample([dict(leaves(record, depth=5)) for record in sample.without(self.chats).records])
        names = flat.names[:_MOST_FIELDS]
        self.filled = [name for name in names if flat.cells(name)]
        self.wordy = [name for name in names if flat.holds_words(name)]
        self.prose = [name for name in self.wordy if kind_of_name(name) != "bookkeeping" and flat.holds_prose(name)]
        self.lists = [name for name in names if flat.holds_lists_of_texts(name)]


def _named(paths: list[str], names: Iterable[str]) -> str | None:
    """The path that ends in the earliest of these names."""
    by_key = {column_key(path.rpartition(".")[2]): path for path in reversed(paths)}
    return next((by_key[key] for key in map(column_key, names) if key in by_key), None)


def _readings(fields: _Fields, tokenizer: TokenizerSpec | None) -> Iterator[Suggestion]:
    """Guesses from looser names than the schemas' layouts have, the likeliest first."""

    def wordy(*names: str) -> str | None:
        return _named(fields.wordy, names)

    def reading(schema: str, required: dict[str, Any], **optional: Any) -> Iterator[Suggestion]:
        """A suggestion, if each required role has a column of its own."""
        taken = {None, *required.values()}
        if len(taken) > len(required):
            yield Suggestion(schema, required | {role: name for role, name in optional.items() if name not in taken})

    question, answer = wordy(*supervised.QUESTIONS), _named(fields.filled, supervised.REPLIES)
    first, second = wordy(*labelled.FIRST_TEXTS), wordy(*labelled.SECOND_TEXTS)
    if first is None:
        first, second = wordy("question"), wordy("sentence", "passage")
    body = wordy("text", "sentence", "content", "body") or (fields.prose[0] if len(fields.prose) == 1 else None)
    label = _named(fields.filled, labelled.LABELS)
    sides = [*fields.chats, *fields.wordy]
    bad = next((name for name in sides if any(word in stem(str(name)) for word in _BAD)), None)
    good = next((name for name in sides if name != bad and any(word in stem(str(name)) for word in _GOOD)), None)
    chat = fields.chats[0] if len(fields.chats) == 1 else _named(fields.lists, ("data", "dialog", "dialogue", "turns"))

    yield from reading("preference", {"chosen": good, "rejected": bad}, prompt=question)
    yield from reading("chat", {"messages": chat})
    yield from reading("chat", {"prompt": chat, "completion": wordy("completion", "response", "output")})
    yield from reading("prompt", {"messages": chat})
    source, target = wordy(*labelled.SOURCES, "inputs", "input"), wordy(*labelled.TARGETS)
    yield from reading("seq2seq", {SOURCE: source, TARGET: target})
    yield from reading("seq2seq", {SOURCE: wordy(*labelled.ARTICLES), TARGET: wordy(*labelled.SUMMARIES)})
    if len(translated := [name for name in fields.wordy if name.rpartition(".")[2].casefold() in _LANGUAGES]) == 2:
        yield from reading("seq2seq", dict(zip((SOURCE, TARGET), translated, strict=True)))
    positive = _named(fields.wordy + fields.lists, ("positive", "positives", "pos"))
    negative = _named(fields.wordy + fields.lists, ("negative", "negatives", "neg"))
    anchor = wordy("anchor", "query", "question", "text")
    yield from reading("texts", {"anchor": anchor, "positive": positive}, negative=negative)
    if _named(fields.filled, ["answer_start"]):
        yield Suggestion("question_answering", {})
    if _named(fields.filled, ["start"]) and _named(fields.filled, ["end"]):
        yield Suggestion("token_classification", {})
    score = label or _named(fields.filled, labelled.VAGUE_LABELS)
    yield from reading("classification", {"text": first, "text_pair": second, LABEL: score})
    if tokenizer is not None and tokenizer.is_for_seq2seq:
        yield from reading("seq2seq", {SOURCE: question, TARGET: answer})
    else:
        context, system = wordy("context", "input", "passage"), wordy("system", "system_prompt")
        schema = "chat" if tokenizer is not None and tokenizer.chat_template else "completion"
        if context not in (None, question) or (system and schema == "completion"):
            yield from reading(schema, {"instruction": question, "completion": answer}, input=context, system=system)
        answered = {"prompt": question, "completion": answer}
        yield from reading(schema if system else "completion", answered, system=system)
    yield from reading("classification", {"text": body, LABEL: label})
    yield from reading("classification", {"text": first, "text_pair": second})
    yield from reading("texts", {"first": first, "second": second})
    if len(fields.prose) <= 1:
        yield from reading("prompt", {"prompt": question})
        yield from reading("text", {"text": body})
