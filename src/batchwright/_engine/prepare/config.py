"""What a job asks for, and how that differs from what an earlier one did."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from batchwright._engine.core.errors import is_web
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.unused import may_be_lost
from batchwright._engine.prepare.build import FileStates, states_of
from batchwright._engine.prepare.inputs import Inputs
from batchwright._engine.prepare.shard_task import Recipe
from batchwright._engine.readers.base import ReadOptions
from batchwright._engine.schemas.base import SchemaOptions
from batchwright._engine.schemas.mask_rules import describe_masks
from batchwright._engine.store.legacy import first_revision
from batchwright._engine.store.manifest import Manifest
from batchwright._engine.tokenizer.spec import TokenizerSpec

# Each kind of store has a revision, by its schema's name. It is 1 unless it is listed here. Raise it with any fix that
# may change the documents that the same input gives: `prepare` then refuses to reuse or update older stores.
REVISIONS: dict[str, int] = {}
# A store that was made before an option existed has that option's default, or else None.
_DEFAULTS = ReadOptions().describe()
# The options from which the schema was built. They never decide reuse, but say what to call a difference in it.
_GIVEN = "given"
_VERSION = "transform_version"


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that decides a job's documents, and what it may do to a store that is there already."""

    inputs: Inputs
    recipe: Recipe
    options: SchemaOptions
    reference_only: bool
    overwrite: bool
    update: bool
    sums_inputs: bool  # Off for a cluster's job, whose input is too large for one machine to read.

    @property
    def tokenizer(self) -> TokenizerSpec | None:
        return self.recipe.tokenizer

    @property
    def is_repeatable(self) -> bool:
        """Whether a later run can tell, without doing the work, that it would give the same."""
        return self.inputs.identity is not None and not _has_unknown_code(self.settings)

    @property
    def revision(self) -> int:
        return REVISIONS.get(self.recipe.schema.name, 1)

    @cached_property
    def settings(self) -> dict[str, Any]:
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
            _GIVEN: _given(self.options),
        }
        # As they read back from a manifest, where tuples are lists.
        return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])

    @cached_property
    def states(self) -> FileStates:
        """The states of the input files, before any is tokenised."""
        return states_of(self.inputs.sources)

    @cached_property
    def changes(self) -> str:
        """A stricter identity of the files, which even a changed permission alters."""
        return hash_json([state.change_time for state in self.states.values()]) if self.states else ""

    def describe(self) -> dict[str, Any]:
        """The manifest's `job`."""
        inputs = {"inputs": self.inputs.identity, "changes": self.changes}
        return {**inputs, "on_error": self.recipe.on_error, "settings": self.settings, "revision": self.revision}


def is_outdated(manifest: Manifest, config: Config) -> bool:
    """Whether a later fix may have made the store wrong."""
    revision = manifest.job.get("revision")
    if not isinstance(revision, int):
        sources = config.inputs.sources
        formats = {"http" if is_web(source.path.rpartition("::")[2]) else source.format for source in sources}
        kinds = (finding.kind for finding in config.recipe.schema.columns.findings.values())
        may_lose = any(may_be_lost(kind, "text") for kind in kinds)
        revision = 0 if may_lose else first_revision(manifest.job, manifest.stats, manifest.features, formats)
    return revision < REVISIONS.get(manifest.summary.schema or "", 1)


def why_unknown(job: dict[str, Any], config: Config) -> str | None:
    """Why only doing the work can tell whether it gives what `job` gave."""
    if config.inputs.identity is None or job.get("inputs") is None:
        return "its input, such as a generator or a URL without an ETag, cannot be compared"
    if _has_unknown_code(config.settings) or _has_unknown_code(job.get("settings", {})):
        return "a transform without transform_version cannot be compared"
    return None


def changed_settings(old: dict[str, Any], new: dict[str, Any], *, only_known: bool = False) -> str | None:
    """Say which settings differ, if any. `only_known` ignores a transform's version where one side has none."""
    old, new = _DEFAULTS | old, _DEFAULTS | new
    unknown = only_known and (_has_unknown_code(old) or _has_unknown_code(new))
    left_aside = {_GIVEN, _VERSION} if unknown or old.get("transform") != new.get("transform") else {_GIVEN}
    names = [name for name in new | old if name not in left_aside and old.get(name) != new.get(name)]
    if "schema" in names and isinstance(old.get("schema"), dict):
        # Another tokenizer, transform or way of reading may change the schema too, and is then the cause.
        names.remove("schema")
        names += _changed_options(old, new) or ([] if names else [_changed_in_schema(old["schema"], new["schema"])])
    return f"it was made with another {' and '.join(dict.fromkeys(names))}" if names else None


def _has_unknown_code(settings: dict[str, Any]) -> bool:
    return bool(settings.get("transform")) and settings.get(_VERSION) is None


def _given(options: SchemaOptions) -> dict[str, str]:
    """A short hash of each option that is not at its default."""
    defaults = vars(SchemaOptions())
    given = {name: value for name, value in vars(options).items() if value != defaults[name] and name != "kept"}
    if absent := given.pop("absent", None):
        given["columns"] = options.columns | dict.fromkeys(sorted(absent))
    return {name: hash_json(repr(value))[:8] for name, value in given.items()}


def _changed_options(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    then, now = old.get(_GIVEN) or {}, new[_GIVEN]
    return [name for name in now | then if then.get(name) != now.get(name)]


def _changed_in_schema(old: dict[str, Any], new: dict[str, Any]) -> str:
    if old.get("name") != new["name"]:
        return "schema"
    if old.get("labels") != new.get("labels"):
        return "reading of the labels, which the first records decide"
    return "chat_template" if old.get("chat_template") != new.get("chat_template") else "choice of columns"
