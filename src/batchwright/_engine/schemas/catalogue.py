"""The table of schemas: the roles that each has, the names that those go by, and the module that builds it."""

import importlib
from dataclasses import dataclass, field

from batchwright._engine.schemas.base import Detected, Schema
from batchwright._engine.schemas.tokens import MASK_ROLES

Roles = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class RoleSet:
    """One way to fill `schemas`: roles, with the column names that each is recognised by."""

    schemas: tuple[str, ...]
    required: Roles
    optional: Roles = field(default_factory=dict)
    # Names that are too vague to decide a schema, but serve once the user has chosen it or named the other roles.
    vague: Roles = field(default_factory=dict)
    # Names that have no role here, though their text may be a missing half of the record.
    doubtful: tuple[str, ...] = ()

    @property
    def roles(self) -> list[str]:
        return [*self.required, *self.optional]


_MESSAGES = ("messages", "conversations", "conversation")
_SIDES: Roles = {"chosen": ("chosen",), "rejected": ("rejected",)}
_CONTEXT: Roles = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "template_args": ("chat_template_kwargs",),
}
_ALPACA: Roles = {"input": ("input", "context"), "history": ("history",), **_CONTEXT}
_ANSWERS = ("completion", "chat")
# Detection takes the first that fits.
ROLE_SETS = (
    RoleSet(
        ("tokens",),
        {"input_ids": ("input_ids", "tokens", "token_ids")},
        {role: (role,) for role in (*MASK_ROLES, "attention_mask")},
    ),
    RoleSet(("preference",), {"instruction": ("instruction",), **_SIDES}, _ALPACA),
    RoleSet(("preference",), _SIDES, {"prompt": ("prompt", *_MESSAGES, "question", "input"), **_CONTEXT}),
    RoleSet(("chat",), {"messages": _MESSAGES}, _CONTEXT, doubtful=("completion", "response")),
    RoleSet(_ANSWERS, {"instruction": ("instruction",), "completion": ("output", "response", "completion")}, _ALPACA),
    RoleSet(
        _ANSWERS,
        {"prompt": ("prompt",), "completion": ("completion", "response")},
        _CONTEXT,
        {"prompt": ("question", "input"), "completion": ("answer", "output")},
        doubtful=("input", "context"),
    ),
    RoleSet(("text",), {"text": ("text", "content")}),
)


# Each has a function `build`. They are imported on demand, so that a job on plain text does not load Jinja.
_MODULES = {"text": "text", "tokens": "tokens", "completion": "answers", "chat": "answers", "preference": "answers"}


def build_schema(detected: Detected) -> Schema:
    schema: Schema = importlib.import_module(f"{__package__}.{_MODULES[detected.name]}").build(detected)
    return schema
