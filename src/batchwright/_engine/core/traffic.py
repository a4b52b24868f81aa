"""What reading a store over a network has cost."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass


@dataclass(eq=False)
class Traffic:
    """The counts of one open store, in this process. `seconds_waited` is the time that loaders stood still for it."""

    requests: int = 0
    bytes: int = 0
    retries: int = 0
    seconds_waited: float = 0.0


def total_traffic(parts: Iterable[Traffic]) -> dict[str, float]:
    distinct = [asdict(part) for part in dict.fromkeys(parts)]
    return {name: sum((part[name] for part in distinct), zero) for name, zero in asdict(Traffic()).items()}
