"""All that decides what a loader's batches hold, apart from the order of their rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from batchwright._engine.core.documents import Rows
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.features import IDS, IGNORE, LOSS_MASK, MAIN
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.batches import Batch, BatchBuilder, Counting
from batchwright._engine.loader.formats import Format, FormatName, Inputs, Separation
from batchwright._engine.loader.model_trial import Verdict, judge
from batchwright._engine.objectives import objective_of
from batchwright._engine.objectives.base import (
    LABEL_MASK,
    LABELS,
    NUM_ITEMS,
    NUM_TARGETS,
    ROW_MASK,
    TARGETS,
    Objective,
    tokenizer_store,
    would_copy,
)
from batchwright._engine.objectives.layout import (
    DOCUMENT_IDS,
    POSITION_IDS,
    SEGMENT_IDS,
    SOURCE_IDS,
    Layout,
    cumulative_lengths,
    prefix_of,
)
from batchwright._engine.objectives.media import BatchMedia, ImageTransform, with_transform
from batchwright._engine.objectives.model import (
    Model,
    ModelFacts,
    check_tokenizer,
    check_vocabulary,
    has_virtual_tokens,
)
from batchwright._engine.order.stream import RowStream
from batchwright._engine.tokenizer.vocabulary import Vocabulary


def choose_recipe(
    sources: Sequence[Rows],
    objective: Objective | None,
    model: Any,
    format: FormatName,
    shift: bool,
    transform_image: ImageTransform | None,
    **fields: Any,
) -> "Recipe":
    """Bind the objective to the data, check it against the recipe's other `fields`, and fit it to any model."""
    if objective is None:
        objective = objective_of(sources[0].documents.features)()
    elif not isinstance(objective, Objective):
        raise ArgumentError(
            f"objective is {brief(objective)}; give MaskedLM(), SpanCorruption(), an Objective of your own or None."
        )
    store, dtype = tokenizer_store(sources), np.int32 if format == "jax" else np.int64
    objective = objective.bound(sources, store.pad_id, dtype, shift=shift, for_model=format == "transformers")
    objective.media = with_transform(objective.media, transform_image)
    needs_file = objective.for_model or model is not None  # That of a streamed store is a download.
    vocabulary = Vocabulary(store.tokenizer, store.tokenizer_file if needs_file else None)
    is_unchecked = isinstance(model, str) and model == "unchecked"
    recipe = Recipe(objective, format, vocabulary, is_unchecked, **fields)
    recipe.check_options()
    return recipe if model is None or is_unchecked else recipe.with_model(model)


def batch_at(stream: RowStream, recipe: "Recipe", positions: Array | Sequence[int]) -> dict[str, Any]:
    """What a loader on one rank would make of the rows at these positions, without filler or counts."""
    form = recipe.format_for(world_size=1)
    return form.deliver(form.convert(recipe.builder(stream).batch_at(np.asarray(positions, np.int64))))


@dataclass(frozen=True)
class Recipe:
    """The objective, the layout and the keys of a loader's batches. Most fields are the loader's arguments."""

    objective: Objective
    format: FormatName
    vocabulary: Vocabulary
    is_unchecked: bool  # It waives the refusals that rest on a model's vocabulary or its trial.
    device: Any
    first_position: int
    has_own_first_position: bool
    with_ids: bool
    with_loss_mask: bool
    with_counts: bool | None  # None leaves it to the format and the model.
    max_segments: int | None
    local_attention: int | None
    facts: ModelFacts | None = None  # None until a model is known.
    keeps_filler: bool = False  # For a consumer that leaves out rows itself, by `row_mask` and `label_mask`.
    own_inputs: Inputs | None = None  # For a consumer that has other keys than the format's.

    def check_options(self) -> None:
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
        if self.with_counts:
            self.check_count_has_a_key()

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
        """Check a model, and take its settings. `with_model` also tries it."""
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
        """Take over what a trial has shown."""
        objective, facts = copy.copy(self.objective), self.facts or ModelFacts()
        objective.model_shifts_labels = verdict.shifts_labels
        return replace(self, objective=objective, facts=replace(facts, position_rows=verdict.position_rows))

    def separation(self) -> Separation:
        """How batches tell documents apart, as far as is known before a trial."""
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
    def has_counts(self) -> bool:
        """Whether batches hold their count of targets: if asked, or for a model that divides by it or tolerates it."""
        if self.with_counts is not None:
            return self.with_counts
        if self.format != "transformers" or self.objective.generates:
            return False
        return self.objective.predicts_next_token or (self.facts is not None and self.facts.takes(NUM_ITEMS))

    def builder(self, stream: RowStream, counting: Counting = "none", planned_rows: int = 0) -> BatchBuilder:
        objective = self.objective
        layouts = {
            lane: Layout(shape, self.first_position, objective.dtype, self.with_ids, objective.depth(lane))
            for lane, shape in objective.shapes.items()
        }
        return BatchBuilder(stream, objective, layouts, self.with_ids, counting, planned_rows)

    def format_for(self, world_size: int) -> Format:
        inputs: Inputs = self._model_inputs if self.format == "transformers" else self._plain_inputs
        if media := self.objective.media:
            if self.own_inputs and media.decodes:
                raise ArgumentError("These batches have no place for the store's pictures; use Loader.")
            inputs = partial(self._with_media, media, inputs)
        mask_dtype = (self.facts or ModelFacts()).mask_dtype
        return Format(self.format, self.own_inputs or inputs, self.device, mask_dtype, media, world_size)

    def _plain_inputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of the formats "numpy", "torch" and "jax"."""
        arrays = batch.arrays | batch.row_values | batch.segment_values
        if self.objective.has_row_mask:
            arrays[ROW_MASK] = batch.row_mask
        for prefix in map(prefix_of, batch.borders) if self.with_loss_mask else ():
            arrays[prefix + LOSS_MASK] = arrays[prefix + (TARGETS if prefix + TARGETS in arrays else LABELS)] != IGNORE
        if self.max_segments is not None:
            arrays["cu_seq_lens"] = cumulative_lengths(batch.borders[MAIN], arrays[IDS].shape[1], self.max_segments)
        for key, count in batch.targets.items():
            # At least 1, since losses are divided by it.
            arrays[key] = np.array(max(count, 1), self.objective.dtype)
        return arrays

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of the format "transformers"."""
        objective, separation, arrays = self.objective, self._separation, batch.arrays | batch.row_values
        if self.keeps_filler:
            arrays[ROW_MASK] = batch.row_mask
        elif objective.drops_filler:
            arrays = self._rows_that_count(arrays, batch.row_mask)
        inputs: dict[str, Any] = objective.model_inputs(arrays | batch.segment_values)
        if self.facts is None and not self.is_unchecked:
            inputs.pop("decoder_input_ids", None)  # The model makes them from the labels.
        if not (objective.predicts_next_token or separation.moves_tokens or separation.first_position):
            # Left alone, a model numbers the places of a row in its own way, which for RoBERTa begins at 2.
            inputs.pop(POSITION_IDS, None)
        if batch.targets:
            documents = {key: count for key, count in batch.targets.items() if key == objective.document_count_key}
            counts = {NUM_ITEMS: sum(batch.targets.values()) - sum(documents.values())} | documents
            # At least 1, since losses are divided by them.
            inputs |= {key: np.array(max(count, 1), np.int64) for key, count in counts.items()}
        return separation(inputs, batch)

    @cached_property
    def _separation(self) -> Separation:
        return replace(self.separation(), max_segments=self.max_segments, facts=self.facts or ModelFacts())

    def _rows_that_count(self, arrays: dict[str, Array], is_real: Array) -> dict[str, Array]:
        """Leave out the rows that a loss or `generate` cannot pass over. One stays, since no model runs on none."""
        kept, is_labelled = is_real, arrays.pop(LABEL_MASK, None)
        if is_labelled is not None and not self.objective.can_ignore_labels:
            if not is_labelled.any():
                arrays = {key: array for key, array in arrays.items() if key not in self.objective.label_keys}
            elif (is_real != (kept := is_labelled)).any():
                warn(
                    "format='transformers' leaves out rows without a label, since the model's loss for scores or spans "
                    "cannot ignore them. format='torch' keeps them, and marks them in label_mask."
                )
        if kept.all():
            return arrays
        rows = np.flatnonzero(kept) if kept.any() else [0]
        return {key: array[rows] for key, array in arrays.items()}

    def _with_media(self, media: BatchMedia, other_inputs: Inputs, batch: Batch) -> dict[str, Any]:
        """Add the tensors of the batch's pictures or clips."""
        for_model = self.format == "transformers"
        segment_ids = batch.arrays[SEGMENT_IDS] if for_model and self.objective.shape.packed else None
        inputs = media.add_to(other_inputs(batch), batch.media, segment_ids)
        inputs = media.with_positions(inputs) if for_model else inputs
        return {key: value for key, value in inputs.items() if key not in self.objective.hidden_keys}
