"""All that decides what a loader's batches hold, apart from the order of their rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchwright._engine.core.documents import Rows
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer
from batchwright._engine.core.features import MAIN, Track
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.batches import BatchBuilder, TargetCounter
from batchwright._engine.loader.formats import (
    Format,
    FormatName,
    Inputs,
    MediaInputs,
    ModelInputs,
    PlainInputs,
    Separation,
    check_format,
    index_type,
    make_format,
)
from batchwright._engine.loader.model_trial import Verdict, judge
from batchwright._engine.loader.steps import Steps
from batchwright._engine.objectives.base import NUM_ITEMS, NUM_TARGETS, Objective, tokenizer_store, would_copy
from batchwright._engine.objectives.layout import DOCUMENT_IDS, SOURCE_IDS, Layout
from batchwright._engine.objectives.media import ImageTransform, with_transform
from batchwright._engine.objectives.model import (
    Model,
    ModelFacts,
    check_tokenizer,
    check_vocabulary,
    has_virtual_tokens,
)
from batchwright._engine.objectives.table import objective_of
from batchwright._engine.order.stream import RowStream
from batchwright._engine.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Recipe:
    """The objective, the layout and the format of one loader.

    `keeps_filler` is for a consumer that leaves out rows itself, as `ModelInputs` describes. `own_inputs` is for
    one that has keys of its own, in place of the format's. `facts` are None until a model is known. `is_unchecked`
    waives the refusals that rest on a model's vocabulary or its trial.
    """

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
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    facts: ModelFacts | None = None
    is_unchecked: bool = False
    has_own_first_position: bool = False

    @classmethod
    def choose(
        cls,
        sources: Sequence[Rows],
        tracks: Sequence[Track],
        pad_id: int,
        *,
        format: FormatName | None,
        device: Any,
        shift: bool,
        model: Any = None,
        first_position: int | None = None,
        with_ids: bool = False,
        objective: Objective | None = None,
        max_segments: int | None = None,
        local_attention: int | None = None,
        with_loss_mask: bool = False,
        transform_image: ImageTransform | None = None,
    ) -> "Recipe":
        """Check a loader's arguments of these names."""
        check_choice("shift", shift, (False, True))
        check_choice("with_ids", with_ids, (False, True))
        check_choice("with_loss_mask", with_loss_mask, (False, True))
        if format is None:
            format = "numpy" if model is None else "transformers"
        check_format(format, device)
        first = 0 if first_position is None else check_integer("first_position", first_position, 0, 2**30)
        if objective is None:
            objective = objective_of(sources[0].documents.features)()
        elif not isinstance(objective, Objective):
            raise ArgumentError(
                f"objective is {brief(objective)}; give MaskedLM(), SpanCorruption(), an Objective of your own or None."
            )
        objective = objective.bound(
            sources, pad_id, index_type(format), shift=shift, for_model=format == "transformers"
        )
        objective.media = with_transform(objective.media, transform_image)
        store, is_unchecked = tokenizer_store(sources), isinstance(model, str) and model == "unchecked"
        needs_file = objective.for_model or model is not None  # That of a streamed store is a download.
        recipe = cls(
            objective,
            format,
            device,
            first,
            with_ids,
            None if max_segments is None else check_integer("max_segments", max_segments, maximum=2**20),
            None if local_attention is None else check_integer("local_attention", local_attention, 2),
            with_loss_mask,
            vocabulary=Vocabulary(store.tokenizer, store.tokenizer_file if needs_file else None),
            is_unchecked=is_unchecked,
            has_own_first_position=first_position is not None,
        )
        recipe._check_options()
        return recipe if model is None or is_unchecked else recipe.with_model(model)

    def _check_options(self) -> None:
        objective, is_packed = self.objective, self.objective.shape.packed
        has_borders = is_packed and list(objective.shapes) == [MAIN] and self.format != "jax"
        if self.max_segments is not None and not has_borders:
            raise ArgumentError(
                "max_segments fixes the size of cu_seq_lens, which padded rows, SpanCorruption and format='jax' do not "
                "have; leave it out."
            )
        if self.local_attention is not None and not (is_packed and objective.is_bidirectional and objective.for_model):
            raise ArgumentError(
                "local_attention is for packed rows with MaskedLM or tags, and format='transformers'; leave it out."
            )
        if self.with_loss_mask and (objective.for_model or not objective.causal):
            raise ArgumentError(
                "with_loss_mask is for texts, completions, chats and preference pairs without an objective, in the "
                "formats 'numpy', 'torch' and 'jax'. Leave it out: a label of -100 marks what has no loss."
            )
        if self.with_ids:
            self._check_keys_are_free((DOCUMENT_IDS, SOURCE_IDS), "with_ids=True")

    def with_objective(self, objective: Objective, sources: Sequence[Rows]) -> "Recipe":
        old = self.objective
        bound = objective.bound(sources, old.pad_id, old.dtype, shift=old.shift, for_model=old.for_model)
        bound.media = old.media
        return replace(self, objective=bound)

    def with_model(self, model: Any, *, own_loss: bool = False) -> "Recipe":
        """The recipe for a model or its config. Raises unless the model learns rightly from its batches.

        With `own_loss`, the user's code stands between the batch and the model, so any kind of head may do.
        """
        given = self.objective.model_of(model)
        recipe = self.fitted_to(given, own_loss=own_loss)
        objective, separation, shape = recipe.objective, recipe.separation(), recipe.objective.shape
        is_tried = objective.is_checkable and (objective.predicts_next_token or separation.moves_tokens)
        if self.format != "transformers" or not is_tried:
            return recipe
        if shape.packed and not self.is_unchecked and has_virtual_tokens(model):
            raise ArgumentError(
                "PEFT's prompt and prefix tuning put their tokens before a whole row, and drop its positions, so "
                "packed documents would see each other. Use pad(store) in place of pack."
            )
        verdict = judge(given, separation)
        if verdict and verdict.sees_ahead and objective.causal and not (own_loss or given.is_inner):
            raise would_copy(given)
        if separation.moves_tokens and not self.is_unchecked:
            if verdict and not verdict.result:
                rows = "packed" if shape.packed else "left-padded"
                raise ArgumentError(f"{given.name} cannot train on {rows} rows. {verdict.result.advice}")
            if verdict is None and shape.packed and given.config is not None:
                raise ArgumentError(
                    f"It is unknown whether {given.name} keeps packed documents apart: no small model can be built "
                    "from its config, and it cannot be run here. Either use pad(store) or, if check_packing passes "
                    "the whole model, give the loader model='unchecked'."
                )
        return recipe if verdict is None else recipe.after(verdict)

    def fitted_to(self, model: Model, *, own_loss: bool = False) -> "Recipe":
        """All of `with_model` but the trial."""
        if model.config is None:
            return replace(self, facts=self.facts or model.facts())
        objective, own_loss = copy.copy(self.objective), own_loss or model.is_inner
        if not own_loss:
            objective.check_model(model)
        if not self.is_unchecked:
            check_vocabulary(self.vocabulary, objective.pad_id, model)
        objective.fit(model, own_loss=own_loss)
        window = model.local_attention if objective.is_bidirectional and objective.shape.packed else None
        if self.local_attention not in (None, window):
            raise ArgumentError(
                f"local_attention is {self.local_attention}, but the model's is {window}; leave it out."
            )
        first = model.first_position()
        if self.has_own_first_position and first != self.first_position and not self.is_unchecked:
            raise ArgumentError(
                f"first_position is {self.first_position}, but {model.name} numbers tokens from {first}; leave it out."
            )
        first = self.first_position if self.has_own_first_position else first
        return replace(self, objective=objective, first_position=first, local_attention=window, facts=model.facts())

    def after(self, verdict: Verdict) -> "Recipe":
        """With what a trial has shown."""
        objective, facts = copy.copy(self.objective), self.facts or ModelFacts()
        objective.model_shifts_labels = verdict.shifts_labels
        return replace(self, objective=objective, facts=replace(facts, position_rows=verdict.position_rows))

    def separation(self) -> Separation:
        """As it is before a trial."""
        objective = self.objective
        return Separation(objective.shape, objective.is_bidirectional, self.first_position, self.local_attention)

    def check_has_model(self) -> None:
        """Raise for batches that are right only for some models, unless one has been seen."""
        if self.format != "transformers" or self.facts or self.is_unchecked or self.own_inputs:
            return
        shape, entry = self.objective.shape, self.vocabulary.entry
        if shape.packed:
            raise ArgumentError(
                "Some models let the documents of a packed row see each other, so the loader must know yours. "
                "Give it model=model, or the model's config. model='unchecked' waives the check."
            )
        has_positions = list(self.objective.shapes) == [MAIN] and not self.objective.generates
        is_for_encoder = has_positions and not self.objective.causal and entry is not None and entry.mask_id is not None
        if is_for_encoder and shape.side == "left" and not self.has_own_first_position:
            raise ArgumentError(
                "Encoders differ in how they number the tokens of a left-padded row, so the loader must know yours. "
                "Give it model=model, or the model's config."
            )

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise if a trainer's tokenizer, or its processor's, is not that of the store."""
        check_tokenizer(self.vocabulary, tokenizer)

    @property
    def labels(self) -> Any:
        """The `LabelReader` of a task with a label for each row, or None."""
        return getattr(self.objective, "labels", None)

    @property
    def counts_by_default(self) -> bool:
        """Causal models divide their loss by the count, and `Loader.loss` needs it for any model that tolerates it."""
        if self.format != "transformers" or self.objective.generates:
            return False
        return self.objective.predicts_next_token or (self.facts is not None and self.facts.takes(NUM_ITEMS))

    def check_count_has_a_key(self) -> None:
        if self.format != "transformers":
            other_fix = ", or ask loader.num_targets(step) for the count"
            self._check_keys_are_free((NUM_TARGETS,), "the count of targets", other_fix)

    def _check_keys_are_free(self, keys: Sequence[str], taker: str, other_fix: str = "") -> None:
        for key in keys:
            if key in self.objective.extra_values or any(key in track.columns for track in self.objective.tracks):
                raise ArgumentError(
                    f"The store has a column {key!r}, which {taker} would replace. Give the column another "
                    f"name{other_fix}."
                )

    def builder(
        self, stream: RowStream, slots: range, slot_key: np.uint64 | None, world_size: int, planned_rows: int
    ) -> BatchBuilder:
        objective = self.objective
        layouts = {
            lane: Layout(shape, self.first_position, objective.dtype, self.with_ids, objective.depth(lane))
            for lane, shape in objective.shapes.items()
        }
        counter = TargetCounter(stream, objective, world_size, planned_rows)
        return BatchBuilder(stream, objective, layouts, counter, slots, slot_key, self.with_ids)

    def format_for(self, slots: range, global_rows: int) -> Format:
        inputs: Inputs = PlainInputs(self.objective, self.max_segments, self.with_loss_mask)
        facts = self.facts or ModelFacts()
        if self.format == "transformers":
            separation = replace(self.separation(), max_segments=self.max_segments, facts=facts)
            inputs = ModelInputs(
                self.objective, separation, self.keeps_filler, self.facts is not None or self.is_unchecked
            )
        if media := self.objective.media:
            if self.own_inputs and media.decodes:
                raise ArgumentError("These batches have no place for the store's pictures; use Loader.")
            inputs = MediaInputs(inputs, self.objective, self.format == "transformers")
        return make_format(self.format, self.own_inputs or inputs, self.device, slots, global_rows, facts.mask_dtype)


@dataclass(frozen=True, slots=True)
class _Picked(Steps):
    """One step, whose rows lie at the positions `picked`."""

    picked: Array

    def positions(self, slots: range, key: np.uint64 | None = None) -> Array:
        return self.picked[slots.start : slots.stop]


def batch_at(stream: RowStream, recipe: Recipe, positions: Array | Sequence[int]) -> dict[str, Any]:
    """What a loader on one rank would make of the rows at these positions, without filler or counts."""
    size = len(positions)
    step = _Picked(start=0, count=1, size=size, end=size, picked=np.asarray(positions, np.int64))
    [batch] = recipe.builder(stream, range(size), None, 1, size).batches(step, "none")
    form = recipe.format_for(range(size), size)
    return form.deliver(form.convert(batch))
