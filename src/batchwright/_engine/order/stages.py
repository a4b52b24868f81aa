"""`Stage`: a mixture's weights for a stretch of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.order.legs import Ramp, Shares
from batchwright._engine.order.quotas import check_names, check_weights, named_quotas
from batchwright._engine.order.schedule import Schedule

MAX_ROWS = 2**62


@dataclass(frozen=True)
class Stage:
    """The weights of a mixture's sources for a stretch of the run.

    Args:
        weights: Shares of rows, by the source's name. A source that is not named, or has the weight 0, rests.
        rows: The stage's length, in rows over all ranks. The last stage never ends, so it needs none.
        ramp: Move linearly from the weights of the stage before to these, over `rows` rows.

    Examples:
        >>> stages = [Stage({"web": 1}, rows=640_000), Stage({"web": 1, "math": 1}, rows=64_000, ramp=True)]
    """

    weights: Mapping[str, float]
    _: KW_ONLY
    rows: int | None = None
    ramp: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", check_weights(self.weights))
        check_choice("ramp", self.ramp, (False, True))
        if self.rows is not None:
            object.__setattr__(self, "rows", check_integer("rows", self.rows, maximum=MAX_ROWS))
        elif self.ramp:
            raise ArgumentError("ramp=True needs rows, the number of rows over which the weights move.")


def schedule_of(stages: Sequence[Stage], names: Sequence[str]) -> Schedule:
    """The sources are numbered as in `names`, which are sorted."""
    _check_stages(stages, set(names))
    numbers = {name: number for number, name in enumerate(names)}
    changes, start = [], 0
    before: dict[int, int] = {}
    for stage in stages:
        quotas = {numbers[name]: quota for name, quota in named_quotas(stage.weights).items()}
        if stage.ramp and stage.rows and quotas != before:
            sources = tuple(sorted(before | quotas))
            ramp = Ramp(start, stage.rows, tuple(before.get(source, 0) for source in sources))
            changes.append((start, Shares(sources, tuple(quotas.get(source, 0) for source in sources), ramp)))
        else:
            changes.append((start, Shares(tuple(quotas), tuple(quotas.values()))))
        before, start = quotas, start + (stage.rows or 0)
    return Schedule(len(names)).then(changes)


def _check_stages(stages: Sequence[Stage], names: set[str]) -> None:
    if not isinstance(stages, Sequence) or not stages or not all(isinstance(stage, Stage) for stage in stages):
        raise ArgumentError(f"stages is {brief(stages)}; give a list of one Stage or more.")
    for number, stage in enumerate(stages):
        check_names(f"stages[{number}]", stage.weights, names)
        if stage.rows is None and number + 1 < len(stages):
            raise ArgumentError(
                f"stages[{number}] has no rows, so it never ends and stages[{number + 1}] would never begin; "
                "give rows to every stage but the last."
            )
    if stages[0].ramp:
        raise ArgumentError("stages[0] has ramp=True, but there are no weights before it; put a stage in front of it.")
    check_integer("The sum of the stages' rows", sum(stage.rows or 0 for stage in stages), 0, MAX_ROWS)
