"""Truncating as a tokenizer does: the tokens that it added stay, and the longer text of a pair is cut first."""

from typing import Literal

import numpy as np

from batchwright._engine.collate.truncation import kept_stretches
from batchwright._engine.core.contents import FIRST_LENGTH, Contents
from batchwright._engine.core.documents import Documents, Pieces
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.fields import decode_values
from batchwright._engine.core.rows import Parts

Keep = Literal["start", "end"]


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
    first = None
    if any(field.name == FIRST_LENGTH for field in documents.contents.values):
        first = np.array(decode_values(documents.values(pieces.documents[long], FIRST_LENGTH)))
    return Parts(long, *kept_stretches(frame, totals[long], first, length, "right" if keep == "start" else "left"))
