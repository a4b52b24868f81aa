"""A tokenizer in which no text can spell a control token.

`split_special_tokens` is not enough: T5's own vocabulary holds `</s>`. So the control tokens are renamed throughout,
to aliases that no input can foresee.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping

import msgspec

from batchwright._engine.text.pipeline import Tree
from batchwright._engine.text.reference import ReferenceEngine

# Options with which a BPE model finds a piece otherwise than by joining two others as they are spelled.
_WAYS_AROUND_MERGES = ("ignore_merges", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")


def make_aliases(control_tokens: Mapping[int, str]) -> dict[str, str]:
    """From each control token's spelling to an alias."""
    salt = secrets.token_hex(8)
    return {text: f"<{salt}.{number}>" for number, text in control_tokens.items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of `texts` at each place, as a group, so that `split` keeps it. Without any it finds none."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def literal_reference(reference: ReferenceEngine, aliases: Mapping[str, str]) -> ReferenceEngine:
    tree, model = reference.tree, reference.tree["model"]
    # Loading a model is most of the work, and most models never give a control token by themselves.
    is_shared = not any(_may_give(model, spelling) for spelling in aliases)
    added = [token | {"content": aliases.get(token["content"], token["content"])} for token in tree["added_tokens"]]
    renamed = _renamed(model if is_shared else _without_merges_of(model, aliases), aliases)
    pipeline = msgspec.json.encode(tree | {"added_tokens": added, "model": renamed}).decode()
    return ReferenceEngine(pipeline, reference.backend.model if is_shared else None)


def _may_give(model: Tree, piece: str) -> bool:
    """False only where it is certain that no text leads the model to that piece."""
    vocabulary = model["vocab"]
    if model["type"] != "BPE":
        return True
    if piece not in vocabulary:
        return False
    if len(piece) == 1 or any(model.get(option) for option in _WAYS_AROUND_MERGES):
        return True
    return any(piece[:cut] in vocabulary and piece[cut:] in vocabulary for cut in range(1, len(piece)))


def _without_merges_of(model: Tree, pieces: Collection[str]) -> Tree:
    if "merges" not in model:
        return model
    merges = [
        (left, right)
        for left, right in msgspec.json.decode(model["merges"], type=list[tuple[str, str]])
        if left not in pieces and right not in pieces and left + right not in pieces
    ]
    return model | {"merges": merges}


def _renamed(model: Tree, aliases: Mapping[str, str]) -> Tree:
    if isinstance(model["vocab"], dict):
        renamed = model | {"vocab": {aliases.get(piece, piece): number for piece, number in model["vocab"].items()}}
    else:
        renamed = model | {"vocab": [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]}
    if model.get("unk_token") in aliases:
        renamed["unk_token"] = aliases[model["unk_token"]]
    return renamed
