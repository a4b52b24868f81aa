"""Noticing that a folder or a glob holds held-out splits beside the training split."""

import re
from collections.abc import Collection

_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|held_?out)(?![a-z])")


def held_out_files(locations: Collection[str]) -> set[str]:
    """Those whose path says "test" or the like in the very place where another's says "train"."""
    # The folders that all share say nothing: "~/dev/train/" is no split.
    shared, last = min(locations, default=""), max(locations, default="")
    while not last.startswith(shared := shared[: shared.rfind("/") + 1]):
        shared = shared[:-1]
    training: set[str] = set()
    others: dict[str, set[str]] = {}
    for location in locations:
        path = location.removeprefix(shared).lower()
        for split in _SPLIT.finditer(path):
            if split[1]:
                training.add(path[: split.start()])
                break
            others.setdefault(path[: split.start()], set()).add(location)
    return {location for before in training for location in others.get(before, ())}
