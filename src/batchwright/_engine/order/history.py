"""Reading back the legs that a loader's state holds."""

from collections.abc import Sequence
from itertools import pairwise

from batchwright._engine.core.errors import brief
from batchwright._engine.order.legs import Ramp, Shares
from batchwright._engine.order.quotas import MAX_TOTAL
from batchwright._engine.order.schedule import Schedule
from batchwright._engine.order.stages import MAX_ROWS


def read_history(lines: Sequence[str], sources: int) -> Schedule:
    """The inverse of `Leg.line`. Raises ValueError for lines that no run has written."""
    changes = []
    for line in lines:
        try:
            changes.append(_read_line(line, sources))
        except ValueError:
            raise ValueError(f"its history has the line {brief(line)}") from None
    if not changes or changes[0][0] != 0 or any(one >= two for (one, _), (two, _) in pairwise(changes)):
        raise ValueError("its history does not go from row 0 upwards")
    return Schedule(sources).then(changes)


def _read_line(line: str, sources: int) -> tuple[int, Shares]:
    (start,), numbers, quotas, *rest = (tuple(map(int, part.split(","))) for part in line.split(" "))
    ramp, lanes = None, [quotas]
    if rest:
        (ramp_start, rows), before = rest
        ramp, lanes = Ramp(ramp_start, rows, before), [quotas, before]
    if not (
        0 <= start <= MAX_ROWS
        and len({number for number in numbers if 0 <= number < sources}) == len(numbers)
        and all(len(lane) == len(numbers) and min(lane) >= 0 and 0 < sum(lane) <= MAX_TOTAL for lane in lanes)
        and (ramp is None or (0 <= ramp.start <= start and 0 < ramp.rows <= MAX_ROWS))
    ):
        raise ValueError(line)
    return start, Shares(numbers, quotas, ramp)
