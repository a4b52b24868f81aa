"""`mix` and `Stage`: several datasets in exact shares."""

import decimal
import math
import numbers
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from batchwright._engine.core.documents import Documents, RowShape
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, warn
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.order.schedule import MAX_ROWS, MAX_TOTAL, Phase, Ramp, Schedule, Shares
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.store.joined import check_same_columns, check_same_tokenizer
from batchwright._engine.store.store import documents_of

# Tokenizers with one vocabulary differ in how they treat case, accents, digits and spaces.
_PROBE = "The Caf\u00e9's cafe\u0301 \ufb01led 1234567 re-runs:\n\n\tif x:\r\n    y  = [\u4e2d\u6587, \U0001f600] "
_MUST_AGREE: dict[str, Callable[[RowShape], object]] = {
    "method": lambda shape: "pack" if shape.packed else "pad",
    "row length": lambda shape: shape.length or "no limit",
    "context from windows": lambda shape: shape.context or "none",
    "group_by_length": lambda shape: shape.group_rows or False,
    "segment_multiple": lambda shape: shape.segment_multiple,
    "padding": lambda shape: f"multiple_of={shape.multiple_of}, side={shape.side!r}, fixed_width={shape.fixed}",
}


@dataclass(frozen=True)
class Stage:
    """The weights of a mixture's sources for a stretch of the run.

    Args:
        weights: Shares, by the source's name. A source that is not named, or has the weight 0, rests.
        rows: The stage's length, in rows over all ranks. The last stage never ends, so it needs none.
        tokens: In place of `rows`, for packed rows: their number times their length, rounded up to whole rows.
        ramp: Move linearly from the weights of the stage before to these, over this stage's length.

    Examples:
        >>> stages = [Stage({"web": 1}, rows=640_000), Stage({"web": 1, "math": 1}, rows=64_000, ramp=True)]
    """

    weights: Mapping[str, float]
    _: KW_ONLY
    rows: float | None = None
    tokens: float | None = None
    ramp: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", check_weights(self.weights))
        check_choice("ramp", self.ramp, (False, True))
        if self.rows is not None and self.tokens is not None:
            raise ArgumentError("A stage got rows and tokens; give one of them.")
        if self.ramp and self.rows is None and self.tokens is None:
            raise ArgumentError("ramp=True needs rows or tokens, the length over which the weights move.")
        for name in ("rows", "tokens"):
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, count, maximum=MAX_ROWS))


def mix(
    datasets: Mapping[str, Dataset],
    *,
    weights: Mapping[str, float] | None = None,
    stages: Sequence[Stage] | None = None,
    temperature: float | None = None,
    max_passes: float | Mapping[str, float] | None = None,
    by: Literal["rows", "tokens"] = "rows",
) -> "Mixture":
    """Interleave packed or padded datasets. Each is shuffled on its own and repeats when it runs out.

    Give one of `weights`, `stages` and `temperature`. Whatever the weights do, each source goes on from where it was.

    Args:
        datasets: What `pack` or `pad` returned, by name. The name decides a source's shuffle.
        weights: Each source's share. They need not add up to 1.
        stages: Weights that change as the run goes on, as a list of `Stage`.
        temperature: Weigh each source by its size to the power `1 / temperature`. At 1 all sources end a pass
            together, and higher values favour the small ones.
        max_passes: Refuse a run that would go through a source more often than this. A dict limits those it names.
        by: What weights are shares of: `"rows"`, or real `"tokens"`, however full each source's rows are.

    Examples:
        >>> data = mix({"web": pack(web, 2048), "code": pack(code, 2048)}, weights={"web": 0.9, "code": 0.1})
    """
    if not isinstance(datasets, Mapping) or not datasets or not all(isinstance(name, str) for name in datasets):
        raise ArgumentError(f"datasets is {brief(datasets)}; give a dict from names to packed or padded datasets.")
    check_choice("by", by, ("rows", "tokens"))
    choices = {"weights": weights, "stages": stages, "temperature": temperature}
    if len(given := [name for name, value in choices.items() if value is not None]) != 1:
        raise ArgumentError(
            f"mix got {' and '.join(given) or 'no weights'}; give one of weights, stages and temperature."
        )
    # Sorted, so that the order in which a dict was written decides nothing.
    named = {name: _checked_source(name, datasets[name]) for name in sorted(datasets)}
    _check_sources_agree(named)
    if stages is None:
        if temperature is not None:
            weights = _weights_at(temperature, {name: dataset.stats[by] for name, dataset in named.items()})
        if not isinstance(weights, Mapping) or weights.keys() != named.keys():
            raise ArgumentError(f"weights is {brief(weights)}; give a dict with exactly the keys {list(named)}.")
        stages = [Stage(check_weights(weights, allow_zero=False))]
    return Mixture(named, stages, _checked_limits(max_passes, list(named)), by)


class Mixture:
    """An endless stream of rows from several datasets, as made by `mix`. A `Loader` over it needs `steps`.

    `datasets` is sorted by name. `max_passes` holds the limit of each source that has one.
    """

    def __init__(
        self, datasets: dict[str, Dataset], stages: Sequence[Stage], max_passes: dict[str, float], by: str
    ) -> None:
        _check_stages(stages, set(datasets))
        self.datasets, self.max_passes, self.by, self._stages = datasets, max_passes, by, list(stages)
        lengths = [rows_for(stage.tokens, self) if stage.tokens else int(stage.rows or 0) for stage in stages]
        check_integer("The sum of the stages' rows", sum(lengths), 0, MAX_ROWS)
        self._spans = list(zip(accumulate(lengths, initial=0), lengths, strict=False))  # First row, and rows.
        self._schedule = _schedule_of(self)

    def __repr__(self) -> str:
        stages = len(self._schedule.phases)
        return f"<mixture with quotas {self.quotas}{f' in the first of {stages:,} stages' if stages > 1 else ''}>"

    @property
    def quotas(self) -> dict[str, int]:
        """The whole-number shares with which a run begins."""
        return dict.fromkeys(self.datasets, 0) | self._quotas(self._schedule.phases[0])

    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""
        settings: dict[str, Any] = {"quotas": self.quotas}
        if later := self._schedule.phases[1:]:
            settings["later_stages"] = [self._describe_stage(phase) for phase in later]
        children = [dataset.describe() for dataset in self.datasets.values()]
        return {"kind": "mixture", "version": 1, "settings": settings, "children": children}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of `describe()`, by which a loader's state knows its data."""
        return hash_json(self.describe())

    @property
    def stats(self) -> dict[str, dict[str, Any]]:
        """Each source's share of rows at the start, with its own stats. `Loader.report` says what a run takes."""
        quotas = self.quotas
        total = sum(quotas.values())
        return {name: {"share": quotas[name] / total, **data.stats} for name, data in self.datasets.items()}

    def _describe_stage(self, phase: Phase) -> dict[str, Any]:
        ramp = phase.shares.ramp
        return {"row": phase.start, "ramp": ramp.rows if ramp else 0, "quotas": self._quotas(phase)}

    def _quotas(self, phase: Phase) -> dict[str, int]:
        names = list(self.datasets)
        return {names[source]: quota for source, quota in zip(phase.shares.sources, phase.shares.quotas, strict=True)}


ALONE = Schedule(1).then([(0, Shares((0,), (1,)))])  # The schedule of a single dataset.


def datasets_of(data: Dataset | Mixture) -> dict[str, Dataset]:
    """The sources by name. A single dataset has an empty name."""
    return data.datasets if isinstance(data, Mixture) else {"": data}


def plan_of(data: Dataset | Mixture) -> Schedule:
    """The schedule of a run that follows `data` from its start. Sources are numbered as in `datasets_of`."""
    return data._schedule if isinstance(data, Mixture) else ALONE


def fixed_schedule(weights: Mapping[str, float]) -> Schedule:
    """One set of shares for a whole run. The sources are numbered in the order of their names."""
    quotas = quotas_of(list(check_weights(weights, allow_zero=False).values()))
    return Schedule(len(quotas)).then([(0, Shares(tuple(range(len(quotas))), tuple(quotas)))])


def stages_from(data: Dataset | Mixture, row: int) -> dict[int, Stage]:
    """The stages that begin at `row` or later, by their numbers."""
    if not isinstance(data, Mixture):
        return {}
    return {number: data._stages[number] for number, (start, _) in enumerate(data._spans) if start >= row}


def rows_for(tokens: float, data: Dataset | Mixture) -> int:
    """The packed rows that hold so many tokens, padding included."""
    shape = rows_of(next(iter(datasets_of(data).values()))).shape
    if not (shape.packed and shape.length):
        raise ArgumentError("tokens counts rows of one length, but these rows are padded. Use pack, or count in rows.")
    return -(-check_integer("tokens", tokens) // shape.length)


def _schedule_of(mixture: Mixture) -> Schedule:
    """Turn stages into phases. The sources are numbered in the order of their names."""
    numbers = {name: number for number, name in enumerate(mixture.datasets)}
    changes = []
    before: dict[int, int] = {}
    for stage, (start, rows) in zip(mixture._stages, mixture._spans, strict=True):
        quotas = {numbers[name]: quota for name, quota in row_quotas(stage.weights, mixture).items()}
        if stage.ramp and quotas != before:
            sources = tuple(sorted(before | quotas))
            ramp = Ramp(start, rows, tuple(before.get(source, 0) for source in sources))
            changes.append((start, Shares(sources, tuple(quotas.get(source, 0) for source in sources), ramp)))
        else:
            changes.append((start, Shares(tuple(quotas), tuple(quotas.values()))))
        before = quotas
    return Schedule(len(numbers)).then(changes)


def _check_stages(stages: Sequence[Stage], names: set[str]) -> None:
    if not isinstance(stages, Sequence) or not stages or not all(isinstance(stage, Stage) for stage in stages):
        raise ArgumentError(f"stages is {brief(stages)}; give a list of one Stage or more.")
    for number, stage in enumerate(stages):
        check_names(f"stages[{number}]", stage.weights, names)
        if stage.rows is None and stage.tokens is None and number + 1 < len(stages):
            raise ArgumentError(
                f"stages[{number}] has no rows, so it never ends and stages[{number + 1}] would never begin; "
                "give rows or tokens to every stage but the last."
            )
    if stages[0].ramp:
        raise ArgumentError("stages[0] has ramp=True, but there are no weights before it; put a stage in front of it.")


def check_weights(weights: object, *, allow_zero: bool = True) -> dict[str, float]:
    """Return the weights sorted by name, so that the order in which a dict was written decides nothing."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise ArgumentError(f"weights is {brief(weights)}; give a dict from the sources' names to numbers.")
    for name, weight in weights.items():
        if not (_is_number(weight) and 0 <= weight < math.inf and (allow_zero or weight > 0)):
            fix = "use 0 or a number above it" if allow_zero else "use a number above 0, or leave the source out"
            raise ArgumentError(f"The weight of {name!r} is {brief(weight)}; {fix}.")
    if not any(weights.values()):
        raise ArgumentError(f"weights is {brief(weights)}; give at least one source a weight above 0.")
    return {name: float(weights[name]) for name in sorted(weights)}


def check_names(what: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(f"{what} names {brief(unknown[0])}, which is no source; use {brief(sorted(known), 200)}.")


def _checked_source(name: str, dataset: object) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ArgumentError(f"Source {name!r} is {brief(dataset)}; give what pack or pad returned.")
    if len(dataset) == 0:
        raise ArgumentError(f"Source {name!r} has no rows; leave it out, or raise its row length.")
    return dataset


def _checked_limits(max_passes: float | Mapping[str, float] | None, names: list[str]) -> dict[str, float]:
    if max_passes is None:
        return {}
    limits = dict(max_passes) if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
    check_names("max_passes", limits, names)
    for name, limit in limits.items():
        if not _is_number(limit) or not limit > 0:
            raise ArgumentError(f"max_passes is {brief(limit)} for {name!r}; use a number above 0.")
    return {name: float(limit) for name, limit in limits.items()}


def _is_number(value: object) -> bool:
    return type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def _check_sources_agree(datasets: Mapping[str, Dataset]) -> None:
    (first_name, first), *others = ((name, rows_of(dataset).shape) for name, dataset in datasets.items())
    for what, describe in _MUST_AGREE.items():
        for name, shape in others:
            if describe(shape) != describe(first):
                raise ArgumentError(
                    f"The sources differ in their {what}: {first_name!r} has {describe(first)}, and {name!r} has "
                    f"{describe(shape)}. Make all sources with the same {what}."
                )
    stores = {repr(name): documents_of(dataset.store) for name, dataset in datasets.items()}
    check_same_tokenizer(stores)
    check_same_columns(stores)
    _warn_of_other_rules(stores)


def _warn_of_other_rules(stores: Mapping[str, Documents]) -> None:
    """Warn of tokenizers that share a vocabulary, so that their stores can be mixed, but treat a text differently."""
    known = [(name, store, store.tokenizer) for name, store in stores.items() if store.tokenizer]
    probed: dict[bytes, list[int]] = {}
    for name, store, entry in known[1:]:
        first_name, first_store, first_entry = known[0]
        files = first_store.tokenizer_file, store.tokenizer_file
        if len({first_entry.eos_id, entry.eos_id} - {None}) > 1:
            difference = f"end texts with different tokens, {first_entry.eos_id} and {entry.eos_id}"
        elif files[0] and files[1] and _split_differently(files[0], files[1], probed):
            difference = "split the same text into different tokens"
        else:
            continue
        warn(
            f"The tokenizers of {first_name} ({first_entry.name}) and {name} ({entry.name}) have one vocabulary, "
            f"but {difference}. Unless that is meant, prepare all sources with the same tokenizer."
        )
        return


def _split_differently(first: Path, second: Path, probed: dict[bytes, list[int]]) -> bool:
    """Try two tokenizer files on a probe, since they may differ only by the release that wrote them."""
    pipelines = first.read_bytes(), second.read_bytes()
    if pipelines[0] == pipelines[1]:
        return False
    from tokenizers import Tokenizer

    for pipeline in set(pipelines) - probed.keys():
        probed[pipeline] = Tokenizer.from_buffer(pipeline).encode(_PROBE, add_special_tokens=False).ids
    return probed[pipelines[0]] != probed[pipelines[1]]


def row_quotas(weights: Mapping[str, float], mixture: Mixture) -> dict[str, int]:
    """Whole-number shares of rows, for the sources that do not rest. They alone decide the order."""
    active = {name: weight for name, weight in weights.items() if weight}
    if mixture.by == "tokens":
        stats = {name: mixture.datasets[name].stats for name in active}
        active = {name: weight * (stats[name]["rows"] / stats[name]["tokens"]) for name, weight in active.items()}
    return dict(zip(active, quotas_of(list(active.values())), strict=True))


def quotas_of(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the ratio of `weights`: 0.9 and 0.1 give 9 and 1."""
    return _simple_quotas(weights) or _rounded_quotas(weights)


def _weights_at(temperature: float, rows: Mapping[str, int]) -> dict[str, float]:
    """Rows to the power 1 / temperature. Decimals give the same digits on every machine, which `pow` does not."""
    if not _is_number(temperature) or not temperature > 0:
        raise ArgumentError(f"temperature is {brief(temperature)}; use a number above 0. At 1, shares follow sizes.")
    context, most = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN, traps=[]), max(rows.values())
    exponent = context.divide(1, decimal.Decimal(float(temperature)))
    powers = {name: context.power(context.divide(count, most), exponent) for name, count in rows.items()}
    return {name: max(float(power), sys.float_info.min) for name, power in powers.items()}


def _simple_quotas(weights: Sequence[float]) -> list[int] | None:
    ratios, scale, largest = [], 1, max(weights)
    for weight in weights:
        ratio = _simple_ratio(weight, largest)
        if ratio is None or (scale := math.lcm(scale, ratio.denominator)) > MAX_TOTAL:
            return None
        ratios.append(ratio)
    quotas = [ratio.numerator * scale // ratio.denominator for ratio in ratios]
    return quotas if sum(quotas) <= MAX_TOTAL else None


@lru_cache(maxsize=2**14)
def _simple_ratio(weight: float, largest: float) -> Fraction | None:
    ratio = Fraction(weight) / Fraction(largest)
    near = ratio.limit_denominator(10**6)
    return near if abs(near - ratio) <= ratio / 10**12 else None


def _rounded_quotas(weights: Sequence[float]) -> list[int]:
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # All are powers of two.
    whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total = sum(whole)
    return [max(1, round(Fraction(weight * (MAX_TOTAL // 2), total))) for weight in whole]
