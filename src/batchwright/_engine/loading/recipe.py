"""All that decides what a loader's batches hold, apart from the order of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.layout import DOCUMENT_IDS, SOURCE_IDS, Layout
from batchwright._engine.batch.noise import Noise
from batchwright._engine.batch.objective import NUM_TARGETS, Objective
from batchwright._engine.batch.tasks import Task
from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.contents import Track
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.rows import Rows
from batchwright._engine.loading.batches import BatchBuilder
from batchwright._engine.loading.counting import TargetCounter
from batchwright._engine.loading.formats import Format, FormatName, Inputs, check_format, index_type, make_format
from batchwright._engine.loading.model_inputs import ModelInputs, check_model_inputs
from batchwright._engine.loading.objectives import choose_task, make_objective
from batchwright._engine.loading.plain_inputs import PlainInputs
from batchwright._engine.order.stream import RowStream


@dataclass(frozen=True)
class Recipe:
    """The objective, the layout and the format of one loader.

    `keeps_filler` is for a consumer that leaves out rows itself, as `ModelInputs` describes. `own_inputs` is for
    one that has keys of its own, in place of the format's.
    """

    task: Task
    objective: Objective
    format: FormatName
    device: Any
    first_position: int
    with_ids: bool
    max_segments: int | None
    local_attention: int | None
    with_loss_mask: bool = False
    keeps_filler: bool = False
    own_inputs: Inputs | None = None

    @classmethod
    def choose(
        cls,
        sources: Sequence[Rows],
        tracks: Sequence[Track],
        pad_id: int,
        *,
        format: FormatName,
        device: Any,
        shift: bool,
        first_position: int,
        with_ids: bool = False,
        objective: Noise | None = None,
        max_segments: int | None = None,
        local_attention: int | None = None,
        with_loss_mask: bool = False,
    ) -> "Recipe":
        """Check a loader's arguments of these names."""
        check_choice("shift", shift, (False, True))
        check_choice("with_ids", with_ids, (False, True))
        check_choice("with_loss_mask", with_loss_mask, (False, True))
        check_format(format, device)
        first_position = check_integer("first_position", first_position, 0, 2**30)
        task, shape, is_for_model = choose_task(sources, objective, shift), sources[0].shape, format == "transformers"
        if max_segments is not None:
            max_segments = check_integer("max_segments", max_segments, maximum=2**20)
            if not shape.packed or task == "spans" or format == "jax":
                raise ArgumentError(
                    "max_segments fixes the size of cu_seq_lens, which padded rows, SpanCorruption and format='jax' "
                    "do not have; leave it out."
                )
        if local_attention is not None:
            local_attention = check_integer("local_attention", local_attention, 2)
            if not (shape.packed and task == "masked" and is_for_model):
                raise ArgumentError(
                    "local_attention is for packed rows with MaskedLM and format='transformers'; leave it out."
                )
        if with_loss_mask and (is_for_model or task not in ("causal", "preference")):
            raise ArgumentError(
                "with_loss_mask is for texts, completions, chats and preference pairs without an objective, in the "
                "formats 'numpy', 'torch' and 'jax'. Leave it out: a label of -100 marks what has no loss."
            )
        if with_ids:
            _check_keys_are_free(tracks, (DOCUMENT_IDS, SOURCE_IDS), "with_ids=True", "")
        if is_for_model:
            check_model_inputs(task, shape, tracks)
        basics = tracks, shape, pad_id, index_type(format)
        made = make_objective(task, sources, basics, objective, shift=shift, keeps_labels=is_for_model)
        return cls(task, made, format, device, first_position, with_ids, max_segments, local_attention, with_loss_mask)

    @property
    def counts_by_default(self) -> bool:
        """Only transformers' causal models divide their loss by a count that they are given."""
        return self.format == "transformers" and self.task == "causal"

    def check_count_has_a_key(self) -> None:
        if self.format != "transformers":
            other_fix = ", or ask loader.num_targets(step) for the count"
            _check_keys_are_free(self.objective.tracks, (NUM_TARGETS,), "the count of targets", other_fix)

    def builder(
        self, stream: RowStream, slots: range, slot_key: np.uint64 | None, world_size: int, planned_rows: int
    ) -> BatchBuilder:
        objective = self.objective
        layouts = {
            lane: Layout(shape, self.first_position, objective.dtype, self.with_ids)
            for lane, shape in objective.shapes.items()
        }
        counter = TargetCounter(stream, objective, world_size, planned_rows)
        # Padded pairs in the other formats have the keys of two causal batches, and no more.
        counts_pairs = self.task == "preference" and (objective.shape.packed or self.format == "transformers")
        return BatchBuilder(stream, objective, layouts, counter, slots, slot_key, self.with_ids, counts_pairs)

    def format_for(self, slots: range, global_rows: int) -> Format:
        inputs: Inputs = PlainInputs(self.task, self.objective.dtype, self.max_segments, self.with_loss_mask)
        if self.format == "transformers":
            options = self.first_position, self.max_segments, self.local_attention, self.keeps_filler
            inputs = ModelInputs(self.task, self.objective.shape, self.objective.pad_id, *options)
        return make_format(self.format, self.own_inputs or inputs, self.device, slots, global_rows)


def _check_keys_are_free(tracks: Sequence[Track], keys: Sequence[str], taker: str, other_fix: str) -> None:
    for key in keys:
        if any(key in track.columns for track in tracks):
            raise ArgumentError(
                f"The store has a column {key!r}, which {taker} would replace. Give the column another name{other_fix}."
            )
