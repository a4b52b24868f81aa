"""Entries of the disk cache: what is found again, and what is evicted."""

import os

import numpy as np

from batchwright._engine.io.arrays import SavedArrays
from batchwright._engine.io.cache import cache_folder, entry_path, read_entry, write_entry


def age(*paths):
    for path in paths:
        os.utime(path, (1e9, 1e9))


def test_an_entry_that_is_damaged_or_misplaced_is_missing():
    one, other = entry_path("glue", 1), entry_path("glue", 2)
    write_entry(one, b"content")
    other.write_bytes(one.read_bytes())
    assert (bytes(read_entry(one)), read_entry(other)) == (b"content", None)
    one.write_bytes(one.read_bytes()[1:])
    assert read_entry(one) is None


def test_idle_entries_go_but_used_ones_and_other_files_stay():
    used, idle, new = (entry_path("glue", number) for number in range(3))
    write_entry(used, b"")
    write_entry(idle, b"")
    (notes := used.with_name("notes")).touch()
    age(used, idle, notes)
    assert read_entry(used) == b""
    write_entry(new, b"")
    assert set(new.parent.iterdir()) == {used, new, notes}


def test_idle_plans_go_but_no_downloaded_store():
    def save(folder):
        return SavedArrays([folder], ["a"], lambda: [{"a": np.arange(3)}])

    used, idle, new = (entry_path("plans", number) for number in range(3))
    stores = [cache_folder() / "stores" / (digit * 32) for digit in "01"]
    for folder in (used, idle, stores[0] / "plans" / "a"):
        save(folder)
    age(used, idle, stores[0])
    for folder in (used, new, stores[1] / "plans" / "a"):
        save(folder)
    assert [folder.exists() for folder in (used, idle, new, *stores)] == [True, False, True, True, True]
