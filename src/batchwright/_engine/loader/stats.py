"""What a run takes from its sources, and when. No token is read."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import numbers_of
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.steps import Place, Position
from batchwright._engine.order.mixture import Mixture, Stage, stages_from
from batchwright._engine.order.stream import RowStream
from batchwright._engine.store.search import Hit, numbers_of_hit
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.store.views import view_of

_MOST_EXACT_ROWS = 2**22
_ROWS_AT_ONCE = 2**15


def explain_rows(stream: RowStream, positions: Array) -> list[dict[str, Any]]:
    """Each segment of the rows at `positions`, in their first track."""
    located, sources = stream.locate(stream.draw(positions), len(positions), stream.tracks[0].name)
    rows = np.arange(len(positions)).repeat(located.counts)
    segments = []
    columns = (rows, sources, located.pieces.documents, located.pieces.lengths)
    for row, source, document, tokens in np.stack(columns, axis=1).tolist():
        origin = asdict(stream.sources[source].documents.origin(document))
        segments.append({"row": row, "source": stream.names[source], "document": document, **origin, "tokens": tokens})
    return segments


def report_usage(place: Place) -> dict[str, dict[str, Any]]:
    """What the run has taken from each source when it stands at `place`."""
    stream, current = place.stream, place.current
    ended_epochs, dropped_rows = current.base.epoch, replace(current, base=Position()).dropped_rows
    dropped = ended_epochs * dropped_rows
    report: dict[str, dict[str, Any]] = {}
    for source, taken in enumerate(stream.counts(current.start_of(place.step))):
        size, epoch_tokens = len(stream.datasets[source]), stream.datasets[source].stats["tokens"]
        epochs, given, _ = stream.pass_at(source, taken)
        growth, rows = stream.growths[source], taken - dropped
        is_exact = given + dropped <= _MOST_EXACT_ROWS and not (growth.start or growth.parts)
        tokens = rows * epoch_tokens // size
        if is_exact:
            epoch_ends = (np.arange(ended_epochs if dropped else 0) + 1) * size
            tokens = epochs * epoch_tokens + _count_tokens(stream, source, range(taken - given, taken))
            tokens -= _count_tokens(stream, source, (epoch_ends[:, None] - 1 - np.arange(dropped_rows)).ravel())
        passes = _passes(stream, source, taken) - dropped / size
        report[stream.names[source]] = {"rows": rows, "passes": passes, "tokens": tokens, "tokens_are_exact": is_exact}
    all_rows, all_tokens = (sum(entry[name] for entry in report.values()) for name in ("rows", "tokens"))
    for entry in report.values():
        entry["row_share"] = entry["rows"] / max(all_rows, 1)
        entry["token_share"] = entry["tokens"] / max(all_tokens, 1)
    for number, stage in unreached_stages(place).items():
        for name in stage.weights:
            report[name].setdefault("unreached_stages", []).append(number)
    return report


def unreached_stages(place: Place) -> dict[int, Stage]:
    """The stages that the run never begins. Weights that were set by hand replace all stages."""
    return {} if place.stream.history.planned_from is None else stages_from(place.stream.data, place.current.end)


def describe_unreached_stages(place: Place) -> str | None:
    if not (stages := unreached_stages(place)):
        return None
    names = ", ".join(f"stages[{number}]" for number in stages)
    return (
        f"The run ends after {place.current.end:,} rows, and never reaches {names}. Shorten the stages before, whose "
        "rows count over all ranks, or lengthen the run."
    )


def check_passes(place: Place) -> None:
    """Refuse a run that would go through a source more often than its mixture allows."""
    stream = place.stream
    if not isinstance(stream.data, Mixture) or not (limits := stream.data.max_passes):
        return
    excesses = [
        f"{taken:,} rows of {name!r}, which has {len(stream.datasets[source]):,}: {passes:,.2f} passes, where "
        f"max_passes is {limits[name]:g}"
        for source, (name, taken) in enumerate(zip(stream.names, stream.counts(place.current.end), strict=True))
        if name in limits and (passes := _passes(stream, source, taken)) > limits[name]
    ]
    if excesses:
        raise ArgumentError(
            f"The run would take {'; and '.join(excesses)}. Lower the weight or steps, or raise max_passes."
        )


def unseen_documents(place: Place, name: str | None) -> Store:
    stream, (_, current, step) = place.stream, place.turned_over()
    source = _source_number(stream, name)
    rows, taken = stream.sources[source], stream.counts(current.start_of(step))[source]
    _, given, length = stream.pass_at(source, taken)
    is_delivered = np.zeros(len(rows), bool)
    for places in _in_groups(range(taken - given, taken)):
        is_delivered[stream.rows_at(np.full_like(places, source), places)[0]] = True

    # The rows of a grown pass come after the dataset's own.
    first = len(stream.datasets[source]) if is_delivered[len(stream.datasets[source]) :].any() else 0
    is_begun, is_unfinished = np.zeros((2, len(rows.documents)), bool)
    for numbers in _in_groups(range(first, min(first + length, len(rows)))):
        for track in stream.tracks:
            located = rows.locate(numbers, track.name)
            documents, has_come = located.pieces.documents, is_delivered[numbers].repeat(located.counts)
            is_begun[documents[has_come]] = True
            is_unfinished[documents[~has_come]] = True
    counts = {Count.PARTLY_DELIVERED_DOCUMENTS: int(np.count_nonzero(is_begun & is_unfinished))}
    whole = documents_of(stream.datasets[source].store)
    return Store(view_of(whole, np.flatnonzero(~is_begun), reason=Count.DELIVERED_DOCUMENTS, counts=counts))


def steps_holding(place: Place, document: int | Hit, name: str | None) -> list[int]:
    stream, current = place.stream, place.current
    first = current.sizes.spans[0].step
    if first:
        warn(f"The state that was loaded does not tell the batch sizes before step {first:,}, so those are left out.")
    steps: set[int] = set()
    for source, number in _sources_holding(stream, document, name):
        if current.steps and stream.growths[source].start:
            warn(f"Steps of the passes before the source {stream.names[source]!r} last grew are left out.")
        positions = stream.positions_of(source, number, current.start_of(first), current.end)
        steps.update(current.steps_at(positions).tolist())
    return sorted(steps)


def _sources_holding(stream: RowStream, document: int | Hit, name: str | None) -> list[tuple[int, int]]:
    """The sources that hold a document, each with its number there."""
    if not isinstance(document, Hit):
        count = len(stream.datasets[source := _source_number(stream, name)].store)
        if not -count <= document < count:
            raise BatchIndexError(f"There is no document {document}: the store has {count:,}, numbered from 0.")
        return [(source, document % count)]
    sources = range(len(stream.names)) if name is None else [_source_number(stream, name)]
    found, unrelated = [], []
    for source in sources:
        try:
            numbers = numbers_of_hit(documents_of(stream.datasets[source].store), document)
            found += [(source, number) for number in numbers.tolist()]
        except ArgumentError as error:
            unrelated.append(error)
    if len(unrelated) == len(sources):
        raise unrelated[0]
    return found


def _source_number(stream: RowStream, name: str | None) -> int:
    if name is None and len(stream.names) == 1:
        return 0
    if name not in stream.names:
        is_mixture = isinstance(stream.data, Mixture)
        fix = f"use one of {brief(stream.names, 200)}" if is_mixture else "leave it out, since the data is no mixture"
        raise ArgumentError(f"source is {brief(name)}; {fix}.")
    return stream.names.index(name)


def _passes(stream: RowStream, source: int, taken: int) -> float:
    epochs, given, length = stream.pass_at(source, taken)
    return (epochs * length + given) / length


def _count_tokens(stream: RowStream, source: int, taken: Array | range) -> int:
    """The tokens in the rows at these places of a source's order."""
    tokens = 0
    for places in _in_groups(taken):
        rows, _ = stream.rows_at(np.full_like(places, source), places)
        for track in stream.tracks:
            tokens += int(stream.sources[source].locate(rows, track.name).pieces.lengths.sum())
    return tokens


def _in_groups(numbers: Array | range) -> Iterator[Array]:
    return (numbers_of(numbers[first : first + _ROWS_AT_ONCE]) for first in range(0, len(numbers), _ROWS_AT_ONCE))
