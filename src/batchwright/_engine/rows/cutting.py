"""Truncating as a tokenizer does: the tokens that it added stay, and the longer text of a pair is cut first."""

from typing import Literal

import numpy as np

from batchwright._engine.core.contents import FIRST_LENGTH, Contents
from batchwright._engine.core.documents import Documents, Pieces
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.fields import decode_values
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Parts

Keep = Literal["start", "end"]


def longest_first(first: Array, second: Array, room: Array | int) -> tuple[Array, Array]:
    """The lengths of two texts that share `room`. An odd token goes to the longer one, or to the second of equals."""
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)


def check_frames_fit(contents: Contents, length: int) -> None:
    frames = [track.frame for track in contents.tracks if track.frame is not None]
    added = max((frame.opening + frame.middle + frame.closing for frame in frames), default=0)
    if length <= added:
        raise ArgumentError(
            f"max_length is {length}, but the tokenizer adds {added} tokens of its own, so no text would be left. "
            "Raise max_length."
        )


def framed_parts(documents: Documents, pieces: Pieces, track: str, length: int, keep: Keep) -> Parts | None:
    """Three stretches for each of the `pieces` that was truncated to `length`: around the ends that its texts lose."""
    frame = documents.contents.track(track).frame
    if frame is None:
        return None
    totals = documents.lengths(pieces.documents, track)
    long = np.flatnonzero(totals > length)
    if not len(long):
        return None
    totals = totals[long]
    if any(field.name == FIRST_LENGTH for field in documents.contents.values):
        middle, first = frame.middle, np.array(decode_values(documents.values(pieces.documents[long], FIRST_LENGTH)))
    else:
        middle, first = 0, totals - frame.opening - frame.closing
    added = frame.opening + middle + frame.closing
    second = totals - added - first
    first_kept, second_kept = longest_first(first, second, length - added)
    first_lost, second_lost = first - first_kept, second - second_kept
    first_gap, second_gap = np.full_like(first, frame.opening), frame.opening + first + middle
    if keep == "start":
        first_gap, second_gap = first_gap + first_kept, second_gap + second_kept
    starts = np.stack([np.zeros_like(totals), first_gap + first_lost, second_gap + second_lost], axis=1)
    stops = np.stack([first_gap, second_gap, totals], axis=1)
    return Parts(long, starts, stops - starts)
