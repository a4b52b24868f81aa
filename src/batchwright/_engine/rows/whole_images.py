"""No cut falls inside a picture's tokens: truncation steps back to the picture's edge, and other cuts are refused."""

import numpy as np

from batchwright._engine.core.documents import Documents, Pieces, Rows
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array
from batchwright._engine.objectives.media import SpanReader

_ROWS_AT_ONCE = 2**14


def without_cut_images(documents: Documents, pieces: Pieces, track: str) -> Pieces:
    """The pieces, less the tokens of any picture that they hold only a part of."""
    starts, stops = pieces.starts.copy(), pieces.starts + pieces.lengths
    partial = np.flatnonzero(pieces.lengths < documents.lengths(pieces.documents, track))
    all_spans = SpanReader.of(documents.features.track(track))(documents, pieces.documents[partial])
    for piece, spans in zip(partial, all_spans, strict=True):
        for start, stop in spans.tolist():
            if start < starts[piece] < stop:
                starts[piece] = stop
            if start < stops[piece] < stop:
                stops[piece] = start
    return Pieces(pieces.documents, starts, np.maximum(stops - starts, 0))


def check_images_are_whole(rows: Rows) -> None:
    if rows.describe()["kind"] == "concat":
        raise ArgumentError("method='concat' cuts wherever a row ends, even inside a picture; use method='best_fit'.")
    if not (rows.stats["split_documents"] or rows.stats["truncated_documents"]):
        return
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        for track in rows.documents.features.tracks:
            pieces = rows.locate(np.arange(first, min(first + _ROWS_AT_ONCE, len(rows))), track.name).pieces
            whole = without_cut_images(rows.documents, pieces, track.name).lengths
            _refuse(rows, pieces.documents[(whole != pieces.lengths) | (whole == 0)])


def _refuse(rows: Rows, documents: Array) -> None:
    if len(documents):
        origin = rows.documents.origin(int(documents[0]))
        raise ArgumentError(
            f"A row of {rows.shape.length:,} tokens would cut a picture of {origin.file}, record {origin.record}. "
            "Raise the length, or use pack or pad with overflow='drop'."
        )
