"""Whether a finished store is what a job asks for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from batchwright._engine.preparation.inputs import Inputs
from batchwright._engine.preparation.task import OnError
from batchwright._engine.readers.model import ReadOptions
from batchwright._engine.schemas.base import Schema, SchemaOptions
from batchwright._engine.text.encoder import SpecialTokens
from batchwright._engine.text.spec import TokenizerSpec

# A store that was made before an option existed has that option's default. Release 0.1 also wrote its own number.
_DEFAULTS = {**ReadOptions().describe(), "release of Batchwright": 1}


@dataclass(frozen=True)
class Request:
    """All that decides a job's documents."""

    inputs: Inputs
    schema: Schema
    tokenizer: TokenizerSpec | None
    special_tokens: SpecialTokens
    read_options: ReadOptions
    on_error: OnError
    reference_only: bool
    options: SchemaOptions

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = {
            "schema": self.schema.describe(),
            "tokenizer": self.tokenizer and self.tokenizer.identity,
            "special_tokens": self.special_tokens,
            **self.read_options.describe(),
            "label_names": self.options.label_names,
            "masks": self.options.masks or None,
        }
        # As they read back from a manifest, where tuples are lists.
        return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])

    @cached_property
    def changes(self) -> str:
        return self.inputs.changes()

    def describe(self) -> dict[str, Any]:
        """The manifest's `job`."""
        inputs = {"inputs": self.inputs.identity, "changes": self.changes}
        return {**inputs, "on_error": self.on_error, "settings": self.settings}


def difference(job: dict[str, Any], skipped_records: int, request: Request) -> str | None:
    """Why a store that was made by `job` is not the one that `request` asks for; None if it is."""
    if request.inputs.identity is None or job.get("inputs") is None:
        return "there is no telling whether its input is the same, as with a generator or a URL without an ETag"
    if job["inputs"] != request.inputs.identity:
        return "the inputs have changed since"
    if skipped_records and request.on_error == "raise":
        return "it was made with on_error='skip'"
    return changed_settings(job.get("settings", {}), request.settings)


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    old, new = _DEFAULTS | old, _DEFAULTS | new
    names = [name for name in new | old if old.get(name) != new.get(name)]
    if "schema" in names and isinstance(old.get("schema"), dict):
        names[names.index("schema")] = _changed_in_schema(old["schema"], new["schema"])
    return f"it was made with another {' and '.join(names)}" if names else None


def _changed_in_schema(old: dict[str, Any], new: dict[str, Any]) -> str:
    if old.get("name") != new["name"]:
        return "schema"
    options = [name for name in ("supervise", "chat_template", "template_args") if old.get(name) != new.get(name)]
    return " and ".join(options) or "choice of columns"
