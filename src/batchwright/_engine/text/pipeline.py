"""Reading the parts of a `tokenizer.json`."""

from typing import Any

Tree = dict[str, Any]


def steps_of(stage: Tree | None) -> list[Tree]:
    """A normalizer's or pre-tokenizer's steps, out of any sequences."""
    if stage is None or stage["type"] != "Sequence":
        return [] if stage is None else [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers") or () for step in steps_of(inner)]


def kinds_of(stage: Tree | None) -> list[str]:
    return [step["type"] for step in steps_of(stage)]


def unknown_id(pipeline: Tree) -> int | None:
    """The model's unknown token, not `unk_token`: GPT-2 and SmolLM2 give that name to a real control token."""
    model = pipeline["model"]
    added = {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    number: int | None
    if "unk_id" in model:
        number = model["unk_id"]
    else:
        number = added.get(model.get("unk_token"), model["vocab"].get(model.get("unk_token")))
    return number
