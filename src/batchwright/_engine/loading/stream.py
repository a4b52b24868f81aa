"""The endless sequence of rows that data, seed and shuffle define. Batch size and ranks only slice it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.dataset import Blend, Dataset, Extents, Pieces
from batchwright._engine.core.ragged import Array, group_indices, offsets_of, ranges
from batchwright._engine.order.permutation import make_key
from batchwright._engine.order.schedule import Schedule
from batchwright._engine.order.shuffle import WindowedShuffle, rows_at

FILLER = -1
_EXACT_REPORT_ROWS = 2**22
_REPORT_CHUNK_ROWS = 2**14


@dataclass(frozen=True, slots=True)
class Located:
    """Pieces, with the number of the source that each comes from."""

    pieces: Pieces
    sources: Array


class RowStream:
    def __init__(self, data: Dataset | Blend, seed: int, shuffle: bool | WindowedShuffle) -> None:
        named = data.datasets if isinstance(data, Blend) else {"": data}
        self.names, self.datasets = list(named), list(named.values())
        self._schedule = Schedule(list(data.quotas.values()) if isinstance(data, Blend) else [1])
        self._sizes = np.array([len(dataset) for dataset in self.datasets], np.int64)
        self._keys = np.array([make_key(seed, name) for name in self.names], np.uint64)
        self._shuffle = shuffle

    def locate(self, positions: Array, prefix: str) -> Located:
        """The pieces of the rows at `positions`. A `FILLER` position has none."""
        real = np.flatnonzero(positions != FILLER)
        sources, taken = self._schedule.locate(positions[real])
        rows = self._rows(sources, taken)
        groups = group_indices(sources)
        found = [self.datasets[source].locate(rows[indices], prefix) for source, indices in groups]
        counts = np.zeros_like(positions)
        if len(found) == 1:
            counts[real] = found[0].counts
            pieces = Pieces(counts, found[0].documents, found[0].extents, found[0].continued)
            return Located(pieces, np.full(len(pieces.documents), groups[0][0]))

        # The pieces lie source after source; bring them back into the order of the positions.
        slots = real[np.concatenate([indices for _, indices in groups])]
        counts[slots] = np.concatenate([pieces.counts for pieces in found])
        firsts = np.zeros_like(positions)
        firsts[slots] = offsets_of(counts[slots])[:-1]
        order = ranges(firsts, counts)
        columns = [(p.documents, p.extents.shards, p.extents.starts, p.extents.lengths, p.continued) for p in found]
        documents, shards, starts, lengths, continued = (np.concatenate(c)[order] for c in zip(*columns, strict=True))
        pieces = Pieces(counts, documents, Extents(shards, starts, lengths), continued)
        return Located(pieces, sources.repeat(counts[real]))

    def report(self, positions: int) -> dict[str, dict[str, Any]]:
        """What the first `positions` rows take from each source."""
        report: dict[str, dict[str, Any]] = {}
        for source, rows in enumerate(self._schedule.counts(positions)):
            dataset = self.datasets[source]
            epochs, rest = divmod(rows, len(dataset))
            exact = rest <= _EXACT_REPORT_ROWS
            tokens = rows * dataset.stats["tokens"] // len(dataset)
            if exact:
                tokens = epochs * dataset.stats["tokens"] + self._count_tokens(source, rows - rest, rows)
            entry = {"rows": rows, "passes": rows / len(dataset), "tokens": tokens, "tokens_are_exact": exact}
            report[self.names[source]] = entry
        all_tokens = sum(entry["tokens"] for entry in report.values())
        for entry in report.values():
            entry["row_share"] = entry["rows"] / max(positions, 1)
            entry["token_share"] = entry["tokens"] / max(all_tokens, 1)
        return report

    def _rows(self, sources: Array, taken: Array) -> Array:
        return rows_at(taken, self._sizes[sources], self._keys[sources], self._shuffle)

    def _count_tokens(self, source: int, start: int, stop: int) -> int:
        dataset, tokens = self.datasets[source], 0
        for first in range(start, stop, _REPORT_CHUNK_ROWS):
            taken = np.arange(first, min(first + _REPORT_CHUNK_ROWS, stop))
            rows = self._rows(np.full_like(taken, source), taken)
            tokens += sum(int(dataset.locate(rows, side).extents.lengths.sum()) for side in dataset.store.prefixes)
        return tokens
