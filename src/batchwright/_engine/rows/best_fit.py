"""Best-fit decreasing, worked on the histogram of lengths. It decides data order, so it may never change."""

from bisect import bisect_left, insort

import numpy as np

from batchwright._engine.core.ragged import Array, offsets_of, ranges


def best_fit(lengths: Array, row_length: int) -> tuple[Array, Array]:
    """Place items of `0 < length <= row_length` in rows.

    Returns the items' indices row after row, and the offsets of the rows in that array.
    """
    if len(lengths) == 0:
        return np.zeros(0, np.int64), np.zeros(1, np.int64)
    # NumPy sorts 16-bit keys by radix, in linear time.
    spare = (row_length - lengths).astype(np.uint16 if row_length <= 2**16 else np.int64)
    longest_first = np.argsort(spare, kind="stable")
    ordered = spare[longest_first]
    borders = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, [len(ordered)]])
    sizes = row_length - ordered[borders[:-1]].astype(np.int64)
    first_rows, row_counts, held, added = _place(sizes.tolist(), np.diff(borders).tolist(), row_length)

    rows, added = ranges(first_rows, row_counts), np.repeat(added, row_counts)
    offsets = offsets_of(np.bincount(rows, added).astype(np.int64))
    items = np.empty(len(lengths), np.int64)
    items[ranges(offsets[rows] + np.repeat(held, row_counts), added)] = longest_first
    return items, offsets


def _place(sizes: list[int], counts: list[int], row_length: int) -> Array:
    """Fill whole runs of identical rows at a time, so that the work grows with the histogram and not the items.

    Each placement is: first row, rows, items that each of them held already, items added to each.
    """
    placements: list[int] = []
    runs_by_space: dict[int, list[tuple[int, int, int]]] = {}  # first row, rows, items held
    spaces: list[int] = []
    opened, smallest = 0, sizes[-1]

    def keep_open(space: int, run: tuple[int, int, int]) -> None:
        if space >= smallest:
            if space not in runs_by_space:
                runs_by_space[space] = []
                insort(spaces, space)
            runs_by_space[space].append(run)

    for size, count in zip(sizes, counts, strict=True):
        while count:
            tightest = bisect_left(spaces, size)
            space = spaces[tightest] if tightest < len(spaces) else row_length
            added = min(space // size, count)
            rows = count // added
            if space == row_length:
                first, held = opened, 0
                opened += rows
            else:
                runs = runs_by_space[space]
                first, available, held = runs.pop()
                if rows < available:
                    runs.append((first + rows, available - rows, held))
                else:
                    rows = available
                    if not runs:
                        del runs_by_space[space], spaces[tightest]
            placements += (first, rows, held, added)
            keep_open(space - added * size, (first, rows, held + added))
            count -= rows * added
    return np.array(placements, np.int64).reshape(-1, 4).T
