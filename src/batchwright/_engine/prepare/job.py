"""A job: `prepare`'s arguments checked, the recipe that follows from them, and the settings by which jobs compare."""

import dataclasses
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from batchwright._engine.core.columns import parse_extra_columns
from batchwright._engine.core.errors import (
    ArgumentError,
    as_url,
    brief,
    check_choice,
    check_integer,
    printable,
    require,
)
from batchwright._engine.core.features import Field
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.media.processors import load_processor
from batchwright._engine.prepare.fields import Metadata
from batchwright._engine.prepare.inputs import Inputs
from batchwright._engine.prepare.shard_task import Recipe
from batchwright._engine.prepare.transform import Transform
from batchwright._engine.readers.base import ReadOptions, column_key
from batchwright._engine.readers.paths import NestedFields, root_of
from batchwright._engine.schemas.base import SchemaOptions
from batchwright._engine.schemas.detect import choose_schema
from batchwright._engine.schemas.masks import describe_masks, parse_masks
from batchwright._engine.tokenizer.load import load_tokenizer

Arguments = dict[str, Any]  # Those of `prepare`, by name.
Settings = dict[str, Any]  # All that decides a job's documents, but for its inputs, as a JSON tree.

# Each kind of store has a revision, by its schema's name. It is 1 unless it is listed here. Raise it with any fix that
# may change the documents that the same input gives: `prepare` then refuses to reuse or update older stores.
REVISIONS: dict[str, int] = {}
# The options from which the schema was built. They never decide reuse, but say what to call a difference in it.
_GIVEN = "given"
_VERSION = "transform_version"


def check_arguments(prepare: Callable[..., Any], given: Arguments) -> Arguments:
    """Check the arguments, most of them by their annotations, and give each one form. That loads any processor."""
    if isinstance(given["media_roots"], list | tuple):
        given["media_roots"] = [as_url(root) or str(root) for root in given["media_roots"]]
    given["quiet"] = bool(given["quiet"])
    for name, parameter in inspect.signature(prepare).parameters.items():
        given[name] = parse_masks(given[name]) if name == "masks" else _check_annotated(parameter, given[name])
    given["extra_columns"] = parse_extra_columns(given["extra_columns"])
    given["metadata"] = given["metadata"] or ()
    if given["chat_template"] is not None:
        given["chat_template"] = os.fspath(given["chat_template"])
    for name in ("workers", "part_bytes"):
        if given[name] is not None:
            given[name] = check_integer(name, given[name])
    if (address := given["address"]) is not None and (given["executor"] != "ray" or not isinstance(address, str)):
        raise ArgumentError(f"address is {brief(address)}; give 'host:port' with executor='ray', or leave it out.")
    if given["executor"] == "ray":
        require("executor='ray'", "ray", "ray")
    if given["processor"] is not None:
        given |= _load_processor(given)
    if given["eos_token"] is not None and given["tokenizer"] is None:
        raise ArgumentError(
            f"eos_token is {brief(given['eos_token'])}, but tokenizer is None. "
            "Give the tokenizer that the ids came from."
        )
    return given | {"transform": Transform.of(given["transform"], given["transform_version"])}


def types_in(annotation: Any) -> list[Any]:
    """The members of a union, without None."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [member for member in members if member is not NoneType]


def _check_annotated(parameter: inspect.Parameter, value: Any) -> Any:
    """Check a choice, a switch, a dict or a list of names. A dict comes back as a copy, and a list as a tuple."""
    name, (kind, *others) = parameter.name, types_in(parameter.annotation)
    if others:
        return value  # Whatever takes an argument of several types tells them apart.
    if get_origin(kind) is Literal:
        check_choice(name, value, (None, *get_args(kind)) if parameter.default is None else get_args(kind))
    elif kind is bool:
        check_choice(name, value, (False, True))
    elif get_origin(kind) is Mapping:
        return {} if value is None else _as_dict(name, value, get_args(kind)[1])
    elif get_origin(kind) is Sequence and value is not None:
        return _as_names(name, value)
    return value


def _as_dict(name: str, given: Any, value_type: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and (value_type is Any or isinstance(value, value_type)) for key, value in given.items()
    ):
        # Storage options hold keys and passwords, and messages end up in logs.
        shown = f"a {type(given).__name__}" if name == "storage_options" else brief(given)
        raise ArgumentError(f"{name} is {shown}; give a dict from names to values.")
    return dict(given)


def _as_names(name: str, given: object) -> tuple[str, ...]:
    is_ordered = not isinstance(given, str | bytes | Mapping | set | frozenset)
    names = tuple(given) if is_ordered and isinstance(given, Iterable) else None
    if names is None or not all(isinstance(item, str) for item in names):
        raise ArgumentError(f"{name} is {brief(given)}; give a list of names.")
    if repeated := [item for item, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"{name} holds {brief(repeated[0])} twice; give each name once.")
    return tuple(map(str, names))


def _load_processor(given: Arguments) -> Arguments:
    """Returns the loaded processor, with the tokenizer and the schema that it brings."""
    for name in ("tokenizer", "masks"):
        if given[name]:
            raise ArgumentError(f"{name} cannot be given with a processor, which makes the tokens. Leave it out.")
    processor, schema = load_processor(given["processor"], given["revision"]), given["schema"]
    if processor.task != "transcription":
        require("processor", "vision", "PIL")
    if processor.task != "chat":
        if schema not in ("auto", processor.task):
            raise ArgumentError(f"schema is {schema!r}, but the processor is for {processor.task!r}. Use that.")
        schema = processor.task
    return {"processor": processor, "tokenizer": processor.tokenizer, "revision": None, "schema": schema}


def read_options_of(given: Arguments) -> ReadOptions:
    named = frozenset(column_key(root_of(column)) for column in given["columns"].values() if column)
    return ReadOptions(**_fields_of(ReadOptions, given), named_columns=named, takes_media=bool(given["processor"]))


def _schema_options_of(given: Arguments) -> SchemaOptions:
    columns = {role: column for role, column in given["columns"].items() if column}
    absent, kept = frozenset(given["columns"].keys() - columns), frozenset(given["metadata"])
    return SchemaOptions(**_fields_of(SchemaOptions, given | {"columns": columns}), absent=absent, kept=kept)


def _fields_of(options: Any, given: Arguments) -> Arguments:
    """The arguments that are named as fields of the dataclass `options`."""
    return {field.name: given[field.name] for field in dataclasses.fields(options) if field.name in given}


def plan_job(given: Arguments, inputs: Inputs) -> "Job":
    """Load the tokenizer, and tell the schema from the first records."""
    options, sample, spec = _schema_options_of(given), inputs.sample, None
    nested = NestedFields(options.columns.values(), given["metadata"])
    records = nested.apply_to_sample(sample.records)
    if given["tokenizer"] is not None:
        spec = load_tokenizer(given["tokenizer"], given["eos_token"], given["revision"])
        if given["processor"]:
            spec = dataclasses.replace(spec, chat_template=given["processor"].chat_template)
        if given["special_tokens"] == "parse":
            spec.check_parses_control_tokens("special_tokens='parse'")
    schema = choose_schema(options, spec, records, sample.place, sample.is_table)
    # A schema may keep some metadata itself.
    metadata = [name for name in given["metadata"] if Field(name) not in schema.features.metadata]
    recipe = Recipe(
        read_options=inputs.options,
        transform=given["transform"],
        nested=nested,
        schema=schema,
        metadata=Metadata.of(metadata, records, sample.is_table),
        tokenizer=spec,
        special_tokens=given["special_tokens"],
        on_error=given["on_error"],
        media_roots=given["media_roots"] or (),
    )
    return Job(**_fields_of(Job, given | {"inputs": inputs}), recipe=recipe, options=options)


@dataclasses.dataclass(frozen=True)
class Job:
    """All that decides the documents, and the arguments that say how they are made and what they may replace."""

    inputs: Inputs
    recipe: Recipe
    options: SchemaOptions
    engine: str
    executor: str
    overwrite: bool
    update: bool
    quiet: bool

    def say(self, message: str) -> None:
        if not self.quiet:
            print(printable(message), file=sys.stderr, flush=True)

    @property
    def revision(self) -> int:
        return REVISIONS.get(self.recipe.schema.name, 1)

    @property
    def is_repeatable(self) -> bool:
        """Whether a later run can tell, without doing the work, that it would give the same."""
        return self.inputs.identity is not None and not has_unknown_code(self.settings)

    @cached_property
    def settings(self) -> Settings:
        recipe = self.recipe
        settings = {
            "schema": recipe.schema.describe(),
            "tokenizer": recipe.tokenizer and recipe.tokenizer.identity,
            "special_tokens": recipe.special_tokens,
            **recipe.read_options.describe(),
            "label_names": self.options.label_names,
            "masks": describe_masks(self.options.masks),
            "metadata": recipe.metadata.describe(),
            "transform": recipe.transform and True,
            _VERSION: recipe.transform and recipe.transform.version,
            "media_roots": hash_json(recipe.media_roots) if recipe.media_roots else None,  # They may hold logins.
            _GIVEN: _hash_options(self.options),
        }
        # As they read back from a manifest, where tuples are lists.
        return msgspec.json.decode(msgspec.json.encode(settings), type=Settings)

    def describe(self) -> dict[str, Any]:
        """The manifest's `job`."""
        inputs = {"inputs": self.inputs.identity, "changes": self.inputs.changes}
        return {**inputs, "on_error": self.recipe.on_error, "settings": self.settings, "revision": self.revision}

    def difference_from(self, earlier: Settings, *, only_known: bool = False) -> str | None:
        """Say which settings differ, if any. `only_known` ignores a transform's version where one side has none."""
        # A store that was made before an option existed has that option's default, or else None.
        defaults = ReadOptions().describe()
        old, new, ignored = defaults | earlier, defaults | self.settings, {_GIVEN}
        if old.get("transform") != new["transform"] or (only_known and any(map(has_unknown_code, (old, new)))):
            ignored.add(_VERSION)
        names = [name for name in new | old if name not in ignored and old.get(name) != new.get(name)]
        if "schema" in names and isinstance(old.get("schema"), dict):
            # Another tokenizer, transform or way of reading may change the schema too, and is then the cause.
            names.remove("schema")
            then, now = old.get(_GIVEN) or {}, new[_GIVEN]
            names += [name for name in now | then if then.get(name) != now.get(name)]
            names = names or [_name_difference(old["schema"], new["schema"])]
        return f"it was made with another {' and '.join(dict.fromkeys(names))}" if names else None


def has_unknown_code(settings: Settings) -> bool:
    """Whether a job had a transform without a version."""
    return bool(settings.get("transform")) and settings.get(_VERSION) is None


def _hash_options(options: SchemaOptions) -> dict[str, str]:
    """A short hash of each option that is not at its default."""
    defaults = vars(SchemaOptions())
    given = {name: value for name, value in vars(options).items() if value != defaults[name] and name != "kept"}
    if absent := given.pop("absent", None):
        given["columns"] = options.columns | dict.fromkeys(sorted(absent))
    return {name: hash_json(repr(value))[:8] for name, value in given.items()}


def _name_difference(old_schema: dict[str, Any], new_schema: dict[str, Any]) -> str:
    causes = {
        "name": "schema",
        "labels": "reading of the labels, which the first records decide",
        "chat_template": "chat_template",
    }
    return next((causes[key] for key in causes if old_schema.get(key) != new_schema.get(key)), "choice of columns")
