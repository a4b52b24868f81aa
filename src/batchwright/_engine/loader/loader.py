"""`Loader`: where a run stands, and the batches from there on."""

import copy
import operator
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat, takewhile
from typing import Any, NoReturn, Self, SupportsIndex, TypeVar

from batchwright._engine.core.documents import total_traffic
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, check_choice, check_integer, warn
from batchwright._engine.core.hashing import make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader import stats
from batchwright._engine.loader.batches import Batch, BatchBuilder, Counting
from batchwright._engine.loader.formats import FormatName, check_format, check_sharding
from batchwright._engine.loader.loss import batch_loss
from batchwright._engine.loader.prefetch import Workers, prefetched
from batchwright._engine.loader.ranks import (
    NoDataLoaderError,
    Ranks,
    check_ranks_agree,
    known_to_accelerate,
    refuse_a_dataloader,
)
from batchwright._engine.loader.recipe import Recipe, choose_recipe
from batchwright._engine.loader.state import load_state, save_state
from batchwright._engine.loader.steps import Cursor, Pass, Place, Steps
from batchwright._engine.objectives.base import Objective
from batchwright._engine.objectives.media import ImageTransform
from batchwright._engine.order.mixture import Mixture, check_names, check_weights, row_quotas
from batchwright._engine.order.shuffle import Shuffle
from batchwright._engine.order.stream import RowStream
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.store.search import Hit
from batchwright._engine.store.store import Store

T = TypeVar("T")


class Loader:
    """Batches whose order depends on the data, the seed and the step alone. Rank r holds the r-th slice of each.

    Without `steps` a pass is one epoch, and its last batch is filled with rows that have no targets. With `steps`
    it is the whole run, across epoch ends.

    Args:
        data: What `pack`, `pad` or `mix` returned.
        global_batch_size: Rows in a batch, over all ranks. With `steps` it may be a dict such as `{0: 32, 1000: 64}`,
            which gives the size from each step on. The sequence of rows stays the same.
        model: A transformers model or its config. The batches are fitted to it, and one that would learn wrongly from
            them is refused. `"unchecked"` waives that.
        seed: Decides the shuffle. All ranks need the same. The default is 0, or a Trainer's seed if that was set.
        steps: The number of batches in the whole run. A mixture needs it, or `tokens`.
        tokens: In place of `steps`, for packed rows: their number times their length, rounded up to whole steps.
        micro_batch_size: The rows that one rank runs at once. A step is then an optimizer update, and gives a list of
            batches, each with the count of targets of the whole list.
        shuffle: True, False, a `BlockShuffle` or a `WindowedShuffle`.
        drop_last: Leave out an epoch's last batch if it is short. `dropped_rows` counts its rows.
        rank, world_size: Default to those of the torch or JAX job that runs when a batch is asked for, else to
            `RANK` and `WORLD_SIZE`.
        mesh: In their place, the data-parallel dimension of a torch `DeviceMesh`.
        allow_changes: As for `load_state_dict`, for frameworks that load the state themselves.
        shift: Give next-token `targets` in place of unshifted `labels`.
        format: `"numpy"`, `"torch"`, `"jax"`, or `"transformers"` for `model(**batch)`. The default is the last with
            a `model`, and else the first.
        device: A torch device, or a JAX device or sharding.
        prefetch: Batches to build ahead on a thread. The default is 2 with a `device`, else 0.
        workers: Processes that build batches, and last as long as the loader. They change no batch or state.
        first_position: The position of a segment's first token. The default is the model's, or 0.
        with_num_targets: Add `num_targets`, the global batch's count of targets, to each batch.
        global_count: False makes a batch's count of targets this rank's own, which costs the same on any world size.
        shuffle_within_batch: Shuffle the rows of each global batch, so that every rank sees every source of a mixture.
        with_ids: Add `source_ids`, which number each row's source as in `source_names`, and `document_ids`, one for
            each token. Both are -1 on filler and padding.
        with_loss_mask: Add `loss_mask`, which is true where `labels`, or with `shift` the `targets`, are not -100.
        objective: A `MaskedLM`, a `SpanCorruption` or an `Objective` of your own.
            By default the data decides the task.
        max_segments: The most documents in a packed row. It fixes the size of `cu_seq_lens`, for compiled models.
        local_attention: The window of a packed encoder, if the `model` is `"unchecked"`.
        transform_image: A function of a PIL image and a NumPy generator, which gives the image that the processor
            gets. The generator follows from the seed, the epoch and the document, so a resumed run is equal.

    Examples:
        >>> loader = Loader(pack(store, 2048), 64, steps=10_000, model=model)
        >>> for batch in loader:
        ...     loader.loss(model, batch).backward()
    """

    batch_sampler = None  # Lightning reads it wherever it finds a `sampler`.

    def __init__(
        self,
        data: Dataset | Mixture,
        global_batch_size: int | Mapping[int, int],
        *,
        model: Any = None,
        seed: int | None = None,
        shuffle: Shuffle = True,
        steps: float | None = None,
        tokens: float | None = None,
        micro_batch_size: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        allow_changes: bool = False,
        shift: bool = False,
        format: FormatName | None = None,
        device: Any = None,
        prefetch: int | None = None,
        workers: int = 0,
        first_position: int | None = None,
        with_num_targets: bool = False,
        global_count: bool = True,
        shuffle_within_batch: bool = False,
        with_ids: bool = False,
        with_loss_mask: bool = False,
        objective: Objective | None = None,
        max_segments: int | None = None,
        local_attention: int | None = None,
        transform_image: ImageTransform | None = None,
    ) -> None:
        flags = {
            "drop_last": drop_last,
            "allow_changes": allow_changes,
            "shift": shift,
            "with_num_targets": with_num_targets,
            "global_count": global_count,
            "shuffle_within_batch": shuffle_within_batch,
            "with_ids": with_ids,
            "with_loss_mask": with_loss_mask,
        }
        for name, flag in flags.items():
            check_choice(name, flag, (False, True))
        if not isinstance(shuffle, Shuffle):
            raise ArgumentError(f"shuffle is {brief(shuffle)}; use True, False, a BlockShuffle or a WindowedShuffle.")
        if format is None:
            format = "numpy" if model is None else "transformers"
        check_format(format, device)
        if prefetch is None:
            prefetch = 0 if device is None else 2

        self.data, self.shuffle, self.drop_last, self.shift = data, shuffle, drop_last, shift
        self.allow_changes, self._shuffle_within_batch = allow_changes, shuffle_within_batch
        self.seed, self._is_seed_given = _optional("seed", seed, None) or 0, seed is not None
        self.micro_batch_size = _optional("micro_batch_size", micro_batch_size, 1)
        self.prefetch, self.workers = check_integer("prefetch", prefetch, 0), check_integer("workers", workers, 0)
        self._count_scope: Counting = "global" if global_count else "local"
        self._ranks, self._workers, self._made_in = Ranks(rank, world_size, mesh), Workers(), os.getpid()

        current = Pass.over(data, global_batch_size, steps, drop_last, tokens)
        start = Place(RowStream(data, self.seed, shuffle), current, 0)
        stats.check_passes(start)
        if unreached := stats.describe_unreached_stages(start):
            warn(unreached)
        self.steps, self._cursor = current.steps, Cursor(start)
        self._recipe = choose_recipe(
            start.stream.sources,
            objective,
            model,
            format,
            shift,
            transform_image,
            device=device,
            first_position=_optional("first_position", first_position, 0, 2**30) or 0,
            has_own_first_position=first_position is not None,
            with_ids=with_ids,
            with_loss_mask=with_loss_mask,
            with_counts=True if with_num_targets or micro_batch_size else None,
            max_segments=_optional("max_segments", max_segments, 1, 2**20),
            local_attention=_optional("local_attention", local_attention, 2),
        )
        if not self._ranks.are_pending:
            self._spans(start, len(current))  # It refuses sizes that do not fit the ranks.

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, and moves on its own."""
        return vars(self) | {"_cursor": copy.copy(self._cursor), "_ranks": copy.copy(self._ranks)}

    def __len__(self) -> int:
        """Batches in the whole pass, the same on all ranks."""
        return len(self._cursor.current)

    def __iter__(self) -> Iterator[Any]:
        """Go on with the run or, without `steps`, begin an epoch. A loop that ends after one batch is only a look."""
        return self._loop()

    def __getitem__(self, step: SupportsIndex) -> Any:
        """Build batch `step` of the pass, and move nothing."""
        refuse_a_dataloader(self._made_in)
        place = self._place_of(step)
        [steps] = self._spans_to_deliver(place, place.step + 1)
        form = self._recipe.format_for(steps.world_size)
        built = _with_joint_counts(list(self._builder(place).batches(steps)))
        batches = [form.deliver(form.convert(batch)) for batch in built]
        return batches if self.micro_batch_size else batches[0]

    def __repr__(self) -> str:
        ranks = "" if self._ranks.are_pending else f", rank {self.rank} of {self.world_size}"
        return f"<Loader of {len(self):,} batches{ranks}, over {self.data!r}>"

    @property
    def format(self) -> FormatName:
        return self._recipe.format

    @property
    def first_position(self) -> int:
        return self._recipe.first_position

    @property
    def rank(self) -> int:
        return self._ranks.resolve()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.resolve()[1]

    @property
    def global_batch_size(self) -> int:
        """The rows of the next batch, over all ranks."""
        return self._cursor.current.planned.at(self.step).size

    @property
    def step(self) -> int:
        """The number of the next batch, as the state has it."""
        return self._cursor.position.step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, as the state has it. It stays 0 with `steps`."""
        return self._cursor.position.epoch

    @property
    def source_names(self) -> list[str]:
        """The sources, sorted, as `source_ids` numbers them. A single dataset has an empty name."""
        return list(self._cursor.stream.names)

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning and many training scripts call `loader.sampler.set_epoch`."""
        return self

    @property
    def dropped_rows(self) -> int:
        """Rows that `drop_last` leaves out of this epoch."""
        return self._cursor.current.dropped_rows

    @property
    def dataset(self) -> NoReturn:
        raise NoDataLoaderError(
            "A Loader is no DataLoader, and has no dataset to wrap anew. In place of skip_first_batches, call "
            "loader.seek(n), or load its state."
        )

    def loss(self, model: Any, batch: Mapping[str, Any] | list[Any]) -> Any:
        """Run the model on a batch, and return this batch's share of the update's loss.

        Summed over the batches of an update and averaged over the ranks, as DDP does, it is the mean over all their
        targets. Do not scale it. A batch without targets gives 0.

        Args:
            model: The model, wrapped or not, or a function that takes the batch's keys and returns its mean loss.
            batch: One of this loader's. To accumulate gradients, take it from a list of micro-batches or of
                `accumulate`. A whole list gives the sum, which holds all its graphs in memory at once.
        """
        if isinstance(batch, list):
            return sum(self.loss(model, part) for part in batch)
        world_size = self.world_size if self._count_scope == "global" else 1
        return batch_loss(self._recipe, model, batch, world_size)

    def seek(self, step: int) -> None:
        """Make `step` the next batch of this pass, in an open loop too. Skipped rows are spent."""
        self._cursor.seek(step)

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of an epoch, unless a loaded state stands in it. A run with `steps` has no epochs."""
        self._cursor.set_epoch(check_integer("epoch", epoch, 0, self._cursor.current.last_epoch))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Change a mixture's weights from the next batch on, in an open loop too. All ranks must call it alike.

        The weights hold until the next call, in place of any stages to come. The state keeps their history.

        Args:
            weights: Shares as in `mix`, by the source's name. A source that is not named, or has the weight 0, rests.

        Examples:
            >>> loader.set_weights({"web": 0.5, "math": 0.5})
        """
        if not isinstance(self.data, Mixture):
            raise ArgumentError("This loader has one dataset, and so no weights; give it a mix of several.")
        place, checked = self._cursor.place, check_weights(weights)
        check_names("weights", checked, place.stream.names)
        history = place.stream.history.with_quotas(row_quotas(checked, self.data), place.position.row)
        self._move(place._replace(stream=place.stream.with_history(history)))

    def accumulate(self, batches: int) -> Iterator[list[dict[str, Any]]]:
        """Loop over lists of `batches` batches, each of which carries the count of targets of its whole list.

        The state moves on list by list. The last list of a pass may be shorter.
        """
        if self.micro_batch_size:
            raise ArgumentError("With micro_batch_size each step is a list already; loop over the loader itself.")
        self._recipe.check_count_has_a_key()
        return self._loop(check_integer("batches", batches))

    def state_dict(self) -> dict[str, Any]:
        """Where the consumer stands, as small JSON. It is the same on all ranks."""
        return save_state(self._cursor.place)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from a saved state: on any world size, with more steps or with another global batch size.

        Args:
            state: What `state_dict` returned. One that is refused leaves the loader where it was.
            allow_changes: Accept a state of another mixture. This loader's sources and weights take over from the
                saved row, with stages still counted from the run's start. Sources go on by name or, if renamed, by
                their data. New ones begin at their first row. A source that has grown finishes its pass with the
                new documents too. One that has changed otherwise is refused.

        Examples:
            >>> loader.load_state_dict(checkpoint["loader"], allow_changes=True)
        """
        check_choice("allow_changes", allow_changes, (False, True))
        self._move(load_state(state, self._cursor.place, allow_changes=allow_changes or self.allow_changes))

    def num_targets(self, step: int, count: int = 1) -> int:
        """Targets on all ranks in batch `step`, or in up to `count` batches from it on. At least 1."""
        place = self._place_of(step)
        spans = self._spans(place, min(place.step + check_integer("count", count), len(self)))
        return max(sum(map(self._builder(place).count_targets, spans)), 1)

    def explain(self, step: int) -> list[dict[str, Any]]:
        """Name the file and record of every segment in this rank's rows of batch `step`."""
        return stats.explain_rows(self._cursor.stream, self._positions(step))

    def report(self, steps: int | None = None) -> dict[str, dict[str, Any]]:
        """Each source's rows, tokens, shares and passes once `steps` batches of the pass are done; by default all.

        A source of a stage that the whole run never reaches also has `unreached_stages`, with such stages' numbers.
        """
        done = len(self) if steps is None else check_integer("steps", steps, 0, len(self))
        return stats.report_usage(self._cursor.place._replace(step=done))

    def traffic(self) -> dict[str, float]:
        """The `requests`, `bytes`, `retries` and `seconds_waited` of the streamed stores behind this loader.

        They count from when this process opened the stores. All are 0 for local data.
        """
        return total_traffic(self._cursor.stream.traffic)

    def unseen(self, source: str | None = None) -> Store:
        """A view of the documents of which a source's current pass has delivered nothing, on any rank.

        It is the data for a phase at another row length. Documents that were delivered in part are left out, and
        counted in the view's `stats["partly_delivered_documents"]`. Once a pass is complete the next is current.

        Args:
            source: The name of one of a mixture's sources.

        Examples:
            >>> longer = pack(loader.unseen("web"), 8192)
        """
        return stats.unseen_documents(self._cursor.place, source)

    def steps_of(self, document: Hit | SupportsIndex, source: str | None = None) -> list[int]:
        """The steps of the pass, past and planned, whose global batches hold any of a document. None is built.

        Args:
            document: A hit of `find` on any store or view that a source came from, or an index into the very store or
                view that was packed or padded.
            source: The name of one of a mixture's sources. A hit needs none.

        Examples:
            >>> loader.steps_of(store.find("the quick brown fox")[0])
        """
        document = document if isinstance(document, Hit) else operator.index(document)
        return stats.steps_holding(self._cursor.place, document, source)

    def _loop(self, together: int | None = None, *, goes_on: bool = False) -> Generator[Any, None, None]:
        """Batches, lists of micro-batches or, with `together`, lists of so many batches. The cursor follows them."""
        refuse_a_dataloader(self._made_in)
        return self._cursor.loop(partial(self._deliver, together), together or 1, goes_on=goes_on)

    def _deliver(self, together: int | None, place: Place) -> Generator[Any, None, None]:
        """The pass from `place` on: slice it, build the batches, convert them, and move them to their device.

        What a prefetch thread runs must not refer to the loader, or it would keep an abandoned loop alive.
        """
        spans = self._spans_to_deliver(place, len(place.current))
        builder, form = self._builder(place, with_counts=bool(together)), self._recipe.format_for(self.world_size)
        build: Callable[[Steps], Iterator[Batch]] = builder.batches
        if self.workers:
            build = partial(self._workers.batches, self.workers, builder)
        built = chain.from_iterable(map(build, spans))
        if together or self.micro_batch_size:
            built = chain.from_iterable(map(_with_joint_counts, _in_lists(built, spans, together)))
        converted = (form.convert(batch) for batch in built)
        ready = prefetched(converted, self.prefetch) if self.prefetch else converted
        items: Iterator[Any] = map(form.deliver, ready) if form.has_torch_device else ready
        if together or self.micro_batch_size:
            items = _in_lists(items, spans, together)

        last = None if self.micro_batch_size else len(place.current) - place.step - 1
        with closing(ready), known_to_accelerate() as end:
            for number, item in enumerate(items):
                if number == 1:  # Not before, since a look may be one rank's alone.
                    check_ranks_agree(self._ranks, place)
                end.end_of_dataloader = number == last
                yield item

    def _spans_to_deliver(self, place: Place, stop: int) -> list[Steps]:
        self._recipe.check_has_model()
        spans = self._spans(place, stop)
        self._ranks.check_tasks_are_joined()
        return spans

    def _spans(self, place: Place, stop: int) -> list[Steps]:
        """This rank's batches from `place` up to step `stop`, in spans of one size."""
        key = make_key(self.seed, "within a batch", 1) if self._shuffle_within_batch else None
        spans = list(place.current.batches(place.step, stop, *self._ranks.resolve(), self.micro_batch_size, key))
        if self.format == "jax":
            for steps in spans:
                check_sharding(self._recipe.device, steps.slots, steps.size)
        return spans

    def _builder(self, place: Place, *, with_counts: bool = False) -> BatchBuilder:
        counting = self._count_scope if with_counts or self._recipe.has_counts else "none"
        return self._recipe.builder(place.stream, counting, place.current.sizes.rows_before(len(place.current)))

    def _positions(self, step: int) -> Array:
        """The positions of this rank's rows in a step, with any filler."""
        place = self._place_of(step)
        [steps] = self._spans(place, place.step + 1)
        return steps.positions(steps.slots)

    def _place_of(self, step: SupportsIndex) -> Place:
        number, length = operator.index(step), len(self)
        if not -length <= number < length:
            raise BatchIndexError(f"There is no batch {number}: the pass has {length:,}, numbered from 0.")
        return self._cursor.place._replace(step=number % length)

    def _move(self, place: Place) -> None:
        stats.check_passes(place)
        self._cursor.move(place)


def _optional(name: str, value: int | None, minimum: int | None, maximum: int | None = None) -> int | None:
    return None if value is None else check_integer(name, value, minimum, maximum)


def _in_lists(batches: Iterator[T], spans: list[Steps], together: int | None) -> Iterator[list[T]]:
    """Lists of `together` batches or, without that, of each step's micro-batches."""
    by_step = (repeat(steps.batches_a_step, steps.count // steps.batches_a_step) for steps in spans)
    lengths = repeat(together) if together else chain.from_iterable(by_step)
    return takewhile(bool, (list(islice(batches, length)) for length in lengths))


def _with_joint_counts(batches: list[Batch]) -> list[Batch]:
    """Give each batch the counts of targets of the whole list."""
    totals = {key: sum(batch.targets[key] for batch in batches) for key in batches[0].targets}
    for batch in batches:
        batch.targets = totals
    return batches


# What the rest of the package needs of a loader, and users do not.


def cursor_of(loader: Loader) -> Cursor:
    return loader._cursor


def recipe_of(loader: Loader) -> Recipe:
    return loader._recipe


def set_recipe(loader: Loader, recipe: Recipe) -> None:
    loader._recipe = recipe


def is_seed_given(loader: Loader) -> bool:
    return loader._is_seed_given


def row_sources(loader: Loader, step: int) -> Array:
    """The source of each of this rank's rows in batch `step` of a run with `steps`."""
    return loader._cursor.stream.sources_at(loader._positions(step).clip(min=0))[0]


def taken_for_good(loader: Loader) -> Generator[Any, None, None]:
    """A loop for a framework's iterator: it goes on at the position, and even its first batch is no look."""
    return loader._loop(goes_on=True)


def numpy_copy(loader: Loader) -> Loader:
    """A copy for looking at this rank's steps, each as one batch of NumPy arrays with ids, whatever its format."""
    copied = copy.copy(loader)
    copied.micro_batch_size, copied._ranks = None, Ranks(loader.rank, loader.world_size)
    plain = replace(loader._recipe, format="numpy", device=None, max_segments=None, own_inputs=None)
    copied._recipe = replace(plain, with_ids=True, with_counts=False)
    return copied


def restarted(loader: Loader, *, in_order: bool = False, **settings: Any) -> Loader:
    """A copy at the start of its run, with any other `seed`, `drop_last` or `workers`.

    With `in_order` its rows come in the order of the documents. With `micro_batch_size=None` each micro-batch becomes
    a step of its own, for a consumer that updates nothing.
    """
    copied, (stream, current, _) = copy.copy(loader), loader._cursor.place.at_epoch(0)
    vars(copied).update(settings)
    if in_order:
        copied.shuffle = copied._shuffle_within_batch = False
    current = replace(current, drop_last=copied.drop_last)
    if loader.micro_batch_size and not copied.micro_batch_size:
        current = current.in_steps_of(min(loader.micro_batch_size * loader.world_size, current.planned.at(0).size))
    rows = RowStream(loader.data, copied.seed, copied.shuffle, group_by_length=stream.is_grouped and not in_order)
    copied.steps, copied._cursor = current.steps, Cursor(Place(rows.with_history(stream.history), current, 0))
    return copied
