"""All that decides what a loader's batches hold, apart from the order of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.causal import Causal
from batchwright._engine.batch.layout import Layout
from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.contents import Track
from batchwright._engine.core.rows import Rows
from batchwright._engine.loading.batches import BatchBuilder
from batchwright._engine.loading.counting import TargetCounter
from batchwright._engine.loading.formats import (
    Format,
    FormatName,
    check_count_has_a_key,
    check_format,
    index_type,
    make_format,
)
from batchwright._engine.order.stream import RowStream


@dataclass(frozen=True)
class Recipe:
    """The objective, the layout and the format of one loader."""

    objective: Causal
    layout: Layout
    tracks: Sequence[Track]
    format: FormatName
    device: Any

    @classmethod
    def choose(
        cls,
        sources: Sequence[Rows],
        tracks: Sequence[Track],
        pad_id: int,
        *,
        seed: int,
        format: FormatName,
        device: Any,
        shift: bool,
        first_position: int,
        with_ids: bool = False,
        objective: Any = None,
        max_segments: int | None = None,
        local_attention: int | None = None,
    ) -> "Recipe":
        check_choice("shift", shift, (False, True))
        check_format(format, device, tracks)
        dtype = index_type(format)
        layout = Layout(sources[0].shape, check_integer("first_position", first_position, 0, 2**30), dtype)
        return cls(Causal(format == "transformers" or not shift, shift, pad_id, dtype), layout, tracks, format, device)

    @property
    def counts_by_default(self) -> bool:
        return self.format == "transformers"

    def check_count_has_a_key(self) -> None:
        check_count_has_a_key(self.format, self.tracks)

    def builder(
        self, stream: RowStream, slots: range, slot_key: np.uint64 | None, world_size: int, planned_rows: int
    ) -> BatchBuilder:
        counter = TargetCounter(stream, self.objective, world_size, planned_rows)
        return BatchBuilder(stream, self.objective, self.layout, counter, slots, slot_key)

    def format_for(self, slots: range, global_rows: int) -> Format:
        return make_format(self.format, self.tracks, self.device, slots, global_rows)
