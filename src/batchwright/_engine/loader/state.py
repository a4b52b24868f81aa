"""Saving a loader's state, and going on from it with the same data or with other data.

`docs/store-format.md` describes the state. Every later release must load it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from batchwright._engine.core.errors import ArgumentError, brief, counted
from batchwright._engine.loader.steps import Pass, Place, Position, Span
from batchwright._engine.order.mixture import ALONE, datasets_of, plan_of
from batchwright._engine.order.schedule import MAX_ROWS, read_history
from batchwright._engine.order.shuffle import describe_shuffle
from batchwright._engine.order.stream import Extent, Growth, History, Part, RowStream, Source, Whole, documents_within
from batchwright._engine.rows.dataset import Dataset, replanned
from batchwright._engine.store.store import documents_of

VERSION = 3

_Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)]
_CHANGES_SHOWN = 12
_HASHES_AT_ONCE = 2**20
_VIEWS_OF_0_2 = (
    " If release 0.2 saved it on a view, choose the view as that did: give by='document' to each split, "
    "by=(field, 'document') in place of by=field, and by='ids' to decontaminate."
)


class State(msgspec.Struct, frozen=True):
    """A saved state. All data has the same keys, because `torch.distributed.checkpoint` loads into a fresh state.

    `sources` is empty if it came from version 1, which does not name them. `last_row` is no key: it is read from the
    end of `sizes`, where version 3 puts it.
    """

    version: int
    data: str
    seed: int
    shuffle: bool | dict[str, Any]
    has_steps: bool
    global_batch_size: _Size
    epoch: Whole
    step: Whole
    row: Whole
    sizes: list[tuple[Whole, Whole, _Size]]
    sources: list[Source]
    history: list[str]
    planned_from: Whole | None
    last_row: int | None = None

    def earlier_sizes(self) -> list[Span]:
        """The batch sizes that led to this step and row."""
        spans = [Span(*span) for span in self.sizes]
        if not all(one.step < two.step and one.rows_before(two.step) == two.row for one, two in pairwise(spans)):
            raise _damaged(f"its sizes, {brief(self.sizes)}, do not follow each other")
        if spans and spans[0].step > spans[0].row:
            raise _damaged(f"its sizes, {brief(self.sizes)}, have more steps than rows")
        if spans and spans[-1].step <= self.step and spans[-1].rows_before(self.step) == self.row:
            return spans
        if self.row == self.step * self.global_batch_size:
            return [Span(0, 0, self.global_batch_size)]
        raise ArgumentError(
            f"The loader state's step, {self.step}, does not belong to its row, {self.row}. "
            "Load the state as it was saved, and move with loader.seek(step)."
        )

    def read_history(self) -> History:
        if len({source.name for source in self.sources}) < len(self.sources):
            raise _damaged("it has two sources of one name")
        try:
            return History(self.sources, read_history(self.history, len(self.sources)), self.planned_from)
        except ValueError as error:
            raise _damaged(error) from None


class _MisfitError(Exception):
    """The data does not fit the state. The message says what to do."""


def save_state(place: Place) -> dict[str, Any]:
    stream, current, step = place.turned_over()
    position, history = current.position(step), stream.history
    sizes = current.saved_sizes(step)
    # Stages that are still to come belong to the data. Changes do not, even if `seek` has gone back before them.
    known_rows = MAX_ROWS + 1 if history.planned_from is None else max(position.row, history.planned_from, 1)
    return {
        "version": VERSION,
        "data": stream.data.fingerprint,
        "seed": stream.seed,
        "shuffle": describe_shuffle(stream.shuffle),
        "has_steps": bool(current.steps),
        "global_batch_size": [span.size for span in sizes if span.size][-1],
        **asdict(position),
        "sizes": [list(span) for span in sizes],
        "sources": msgspec.json.decode(msgspec.json.encode(stream.described(current.start_of(step)))),
        "history": [phase.line for phase in history.schedule.phases_before(known_rows)],
        "planned_from": history.planned_from,
    }


def load_state(saved: object, place: Place, *, allow_changes: bool) -> Place:
    """Where a loader that stands at `place` goes on after a saved state. Raises unless the state fits."""
    state, (stream, current, _) = _read(saved), place
    _check_equal("seed", state.seed, stream.seed, "Use the saved seed")
    _check_equal("shuffle", state.shuffle, describe_shuffle(stream.shuffle), "Use the saved shuffle")
    is_same_data = state.data == stream.data.fingerprint
    try:
        if not is_same_data:
            state = _with_sources(state, stream, allow_changes)
            if not allow_changes:
                raise _MisfitError(_describe_changes(state, stream))
        if allow_changes and current.steps and not state.has_steps:
            state = _as_one_pass(state, stream, current)
        _check_equal("has_steps", state.has_steps, bool(current.steps), "Give steps to both loaders, or to neither")
        history = _same_history(state, stream) if is_same_data else _changed_history(state, stream)
    except _MisfitError as advice:
        raise ArgumentError(
            f"The loader state does not fit: its data is {brief(state.data[:16])}, and this loader's is "
            f"{brief(stream.data.fingerprint[:16])}. {advice}{_VIEWS_OF_0_2 if state.version == 2 else ''}"
        ) from None
    stream = stream.with_history(history)
    if not current.steps:
        growth = stream.growths[0]
        current = replace(current, grown_epoch=(growth.epoch, growth.length) if growth.parts else None)
    current = _pass_from(state, current)
    return Place(stream, current, current.base.step)


def _read(state: object) -> State:
    if not isinstance(state, Mapping):
        raise ArgumentError(f"The loader state is {brief(state)}; give what state_dict returned.")
    if "version" not in state:
        raise ArgumentError("The loader state has no 'version'; give what state_dict returned.")
    if state["version"] not in range(1, VERSION + 1):
        raise ArgumentError(
            f"The loader state has version {brief(state['version'])}, and this release reads up to {VERSION}. "
            "Upgrade Batchwright."
        )
    fields = _from_version_1(state) if state["version"] == 1 else dict(state)
    if missing := [field for field in State.__struct_fields__[:-1] if field not in fields]:
        raise ArgumentError(f"The loader state has no {missing[0]!r}; give what state_dict returned.")
    match fields["sizes"]:
        case [*sizes, [_, last_row, 0]]:
            fields |= {"sizes": sizes, "last_row": last_row}
    try:
        read = msgspec.convert(fields, State)
    except msgspec.ValidationError as error:
        raise _damaged(error) from None
    for source in read.sources:
        if not source.growth.is_possible or (source.extent and not source.extent.rows):
            raise _damaged(f"the source {brief(source.name)} cannot have grown as it says")
    return read


def _damaged(reason: object) -> ArgumentError:
    return ArgumentError(f"The loader state is damaged ({reason}); give what state_dict returned.")


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what version 1 lacks. Its run had one set of weights, and any batch sizes may have led to its row."""
    size, step, row = state.get("global_batch_size", 1), state.get("step"), state.get("row")
    has_changed = isinstance(size, int) and isinstance(step, int) and step > 0 and row != step * size
    sizes = [(step, row, size)] if has_changed else []
    return {**state, "global_batch_size": size, "sizes": sizes, "sources": [], "history": [], "planned_from": 0}


def _check_equal(field: str, saved: object, given: object, fix: str) -> None:
    if saved != given:
        raise ArgumentError(
            f"The loader state does not fit: its {field} is {brief(saved)}, and this loader's is {brief(given)}. "
            f"{fix}, or start afresh without the state."
        )


def _with_sources(state: State, stream: RowStream, allow_changes: bool) -> State:
    """Name the source of a state of version 1. If its one fingerprint is a source's, it ran on that dataset alone."""
    if state.sources:
        return state
    if any(dataset.fingerprint == state.data for dataset in stream.datasets):
        history = [phase.line for phase in ALONE.phases]
        return msgspec.structs.replace(state, sources=[Source("", "", state.data)], history=history)
    if allow_changes:
        raise _MisfitError(
            "This state is of version 1, which does not name its sources. Bring it up to date first: load it into a "
            "loader with the data that it was saved with, and give that loader's state_dict() to this one."
        )
    raise _MisfitError(
        "The documents, their pack or pad settings, or the mixture's names or weights differ; restore them."
    )


def _as_one_pass(state: State, stream: RowStream, current: Pass) -> State:
    """The state of a run in epochs, as if it had had `steps`."""
    saved = state.sources[0] if state.sources else Source("", "")
    unchanged = (len(dataset) for dataset in stream.datasets if dataset.fingerprint == state.data)
    rows = saved.extent.rows if saved.extent else next(unchanged, None)
    if rows is None:
        return state
    if state.epoch:
        state.earlier_sizes()  # It raises for a step that does not belong to the row.
        whole, rest = divmod(rows, size := state.global_batch_size)
        step = state.epoch * (whole + (rest > 0 and not current.drop_last)) + state.step
        row = _taken_in_epochs(state, saved.growth, rows)
        state = msgspec.structs.replace(state, epoch=0, step=step, row=row, sizes=[(step, row, size)])
    return msgspec.structs.replace(state, has_steps=True, planned_from=state.row or 0)


def _taken_in_epochs(state: State, growth: Growth, rows: int) -> int:
    return state.epoch * rows + state.row - (growth.shift(rows) if state.epoch > growth.epoch else 0)


def _same_history(state: State, stream: RowStream) -> History:
    """The history of a run that goes on with the data that it was saved with."""
    planned = History.of(stream.data)
    if state.planned_from == 0 or not state.sources:
        has_grown = not state.has_steps and state.sources
        return replace(planned, sources=[Source("", "", growth=state.sources[0].growth)]) if has_grown else planned
    history = state.read_history()
    if not state.has_steps or not {source.name for source in history.sources}.issuperset(stream.names):
        raise _damaged("its sources are not those of its data")
    return history if state.planned_from is None else history.following(stream.data, state.planned_from)


def _changed_history(state: State, stream: RowStream) -> History:
    """The history of a run whose sources are now other ones, have other weights, or have grown."""
    datasets = datasets_of(stream.data)
    history = _with_new_names(state.read_history(), datasets)
    sources = list(history.sources)
    for number, (source, taken) in enumerate(zip(sources, history.schedule.counts(state.row), strict=True)):
        if (dataset := datasets.get(source.name)) is None or dataset.fingerprint == source.fingerprint:
            continue
        extent, added = _earlier_extent(source, dataset)
        if not state.has_steps:
            taken = _taken_in_epochs(state, source.growth, extent.rows)
        epoch, given, _ = source.growth.pass_at(taken, extent.rows)
        parts: list[Part] = []
        if given:
            earlier = source.growth.parts if epoch == source.growth.epoch else ()
            parts = [*(earlier or [Part(extent.rows, 0, extent)]), Part(added, given, Extent.of(dataset))]
        start = taken - given if state.has_steps else epoch * len(dataset)
        sources[number] = source._replace(growth=Growth(start, epoch, parts))
    if not state.has_steps:
        return replace(History.of(stream.data), sources=sources)
    return replace(history, sources=sources).following(stream.data, state.row)


def _with_new_names(history: History, datasets: Mapping[str, Dataset]) -> History:
    """Follow renamed sources, by their fingerprints or, if they have changed too, by documents that they delivered."""
    sources = list(history.sources)
    for is_same in (_has_same_rows, _has_same_documents):
        for name in sorted(datasets.keys() - {source.name for source in sources}):
            for number, source in enumerate(sources):
                if source.name not in datasets and is_same(source, datasets[name]):
                    sources[number] = source._replace(name=name)
                    break
    return replace(history, sources=sources)


def _has_same_rows(source: Source, dataset: Dataset) -> bool:
    return source.fingerprint == dataset.fingerprint


def _has_same_documents(source: Source, dataset: Dataset) -> bool:
    store, sample = dataset.store, source.sample
    if not sample:
        return False
    try:
        missing = np.array([int(value, 16) for value in sample.split()], np.uint64)
    except (ValueError, OverflowError):
        raise _damaged(f"a source has the sample {brief(sample)}") from None
    for first in range(0, len(store), _HASHES_AT_ONCE):
        hashes = documents_of(store).hashes(range(first, min(first + _HASHES_AT_ONCE, len(store))))[:, 0]
        missing = np.setdiff1d(missing, hashes[np.isin(hashes, missing)])
        if not len(missing):
            return True
    return False


def _earlier_extent(source: Source, dataset: Dataset) -> tuple[Extent, int]:
    """The extent that a source had, and the rows of the documents that were added. Raises unless it has only grown."""
    # Release 0.2 recorded no extent, and no time for a document.
    extent = source.extent or Extent(0, len(dataset.store), 0)
    kept = documents_within(dataset.store, extent)
    if len(kept) and (before := replanned(dataset, kept)).fingerprint == source.fingerprint:
        added = np.setdiff1d(np.arange(len(dataset.store)), kept, assume_unique=True)
        return Extent(len(before), len(kept), extent.last_added), len(replanned(dataset, added)) if len(added) else 0
    what = f"The source {source.name!r}" if source.name else "The dataset"
    if source.extent and len(kept) < extent.documents:
        cause = f"{what} has lost or changed {extent.documents - len(kept):,} of its {extent.documents:,} documents"
    else:
        cause = f"{what} has other documents, or other pack or pad settings, than it had"
        if dataset.store.label_names:
            cause += " (a new class counts, unless prepare's label_names listed it from the start)"
    raise _MisfitError(
        f"{cause}, so its saved count of rows means nothing. Restore it; it may only grow, as by "
        "prepare(update=True). To pack it anew, take loader.unseen() from a loader with the saved data and state, "
        "and give that a new name."
    )


def _describe_changes(state: State, stream: RowStream) -> str:
    datasets, history = datasets_of(stream.data), state.read_history()
    changes = []
    for source in history.sources:
        if source.name in datasets and (dataset := datasets[source.name]).fingerprint != source.fingerprint:
            added = len(dataset.store) - _earlier_extent(source, dataset)[0].documents
            changes.append(f"{repr(source.name) if source.name else 'the data'} has {counted(added, 'new document')}")
    history = _with_new_names(history, datasets)
    saved = dict(zip((source.name for source in history.sources), history.schedule.shares_at(state.row), strict=True))
    changes += _changed_shares(saved, dict(zip(datasets, plan_of(stream.data).shares_at(state.row), strict=True)))
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = [f"and so on, for {len(changes) - _CHANGES_SHOWN} more"]
    listed = "; ".join(changes) or "the shares are the same, so a name or an earlier or a later stage differs"
    return f"At row {state.row:,}, {listed}. To go on with this loader's data from there, give allow_changes=True."


def _changed_shares(saved: Mapping[str, float], planned: Mapping[str, float]) -> Iterator[str]:
    for name in sorted(saved.keys() | planned.keys()):
        if name not in saved:
            yield f"{name!r} is new"
        elif name not in planned and saved[name]:
            yield f"{name!r} is gone"
        elif name in planned and planned[name] != saved[name]:
            yield f"{name!r} goes from {saved[name]:.4g} of the rows to {planned[name]:.4g}"


def _pass_from(state: State, current: Pass) -> Pass:
    """The loader's pass, whose batch sizes take over at the saved row."""
    position, earlier, last_row = Position(state.epoch, state.step, state.row), state.earlier_sizes(), None
    if current.steps:
        planned_rows = current.planned.rows_before(current.steps)
        if current.ends_by_rows or state.last_row == planned_rows:
            # The same run, perhaps cut into other batches, as when accumulation makes up for fewer ranks.
            last_row = max(planned_rows, position.row)
            step = int(current.planned.steps_at(np.array(position.row)))
            if step != position.step:
                position, earlier = replace(position, step=step), []
    if current.steps and position.step > current.steps:
        fix = "tokens" if current.ends_by_rows else "steps"
        raise ArgumentError(f"The loader state is at step {position.step}, past steps={current.steps}; raise {fix}.")
    rows, last_epoch = (MAX_ROWS, 0) if current.steps else (current.rows_in(position.epoch), current.last_epoch)
    if not position.step <= position.row <= rows or position.epoch > last_epoch:
        raise _damaged(f"{asdict(position)} lies outside the data")
    return replace(current, base=position, earlier=earlier, last_row=last_row)
