"""A tokenizer in which no text can spell a control token.

`split_special_tokens` is not enough: T5's own vocabulary holds `</s>`. So the control tokens are renamed throughout,
to aliases that no input can foresee.
"""

import re
import secrets
from collections.abc import Iterable, Mapping

import msgspec


def make_aliases(control_tokens: Mapping[int, str]) -> dict[str, str]:
    """From each control token's spelling to an alias."""
    salt = secrets.token_hex(8)
    return {text: f"<{salt}.{number}>" for number, text in control_tokens.items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of `texts` at each place, as a group, so that `split` keeps it. Without any it finds none."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def rename_tokens(pipeline: str, aliases: Mapping[str, str]) -> str:
    tree = msgspec.json.decode(pipeline)
    model = tree["model"]
    for token in tree["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if left not in aliases and right not in aliases and left + right not in aliases
        ]
    return msgspec.json.encode(tree).decode()
