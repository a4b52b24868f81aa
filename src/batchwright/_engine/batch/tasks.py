"""Which task a store is for. Its contents alone tell."""

from typing import Literal

from batchwright._engine.core.contents import ANSWERS, LABEL, PROMPT, SOURCE, TARGET, Contents, Field

Task = Literal["causal", "classification", "seq2seq", "prompt", "texts", "preference", "masked", "spans"]


def task_of(contents: Contents) -> Task:
    """Never `"masked"` or `"spans"`, which only a loader's `objective` asks for."""
    names, has_label = {track.name for track in contents.tracks}, label_field(contents) is not None
    if contents.is_single:
        return "classification" if has_label else "causal"
    if has_label:
        return "texts"
    if names == set(ANSWERS):
        return "preference"
    if names == {SOURCE, TARGET}:
        return "seq2seq"
    return "prompt" if names == {PROMPT} else "texts"


def label_field(contents: Contents) -> Field | None:
    return next((field for field in contents.values if field.name == LABEL), None)
