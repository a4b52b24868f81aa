"""Entries of the disk cache: what is found again, and what is evicted."""

import os

import numpy as np

import batchwright as bw
from batchwright._engine.io import cache
from batchwright._engine.io.arrays import SavedArrays
from batchwright._engine.io.cache import cache_folder, entry_path, read_entry, write_entry
from batchwright._engine.store.directory import scratch_directory


def age(*paths):
    for path in paths:
        os.utime(path, (1e9, 1e9))


def save(folder):
    return SavedArrays([folder], ["a"], lambda: [{"a": np.arange(3)}])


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
    used, idle, new = (entry_path("plans", number) for number in range(3))
    stores = [cache_folder() / "stores" / (digit * 32) for digit in "01"]
    for folder in (used, idle, stores[0] / "plans" / "a"):
        save(folder)
    age(used, idle, stores[0])
    for folder in (used, new, stores[1] / "plans" / "a"):
        save(folder)
    assert [folder.exists() for folder in (used, idle, new, *stores)] == [True, False, True, True, True]


def test_the_users_files_stay_though_they_are_named_by_hashes():
    names = ["a" * 32, "b" * 40, f"run-{'c' * 32}", f"{'d' * 32}-final"]
    folders = [cache_folder() / kind / name for kind in ("scratch", "plans", "glue") for name in names]
    files = [folder.with_name(f"e{folder.name[1:]}") for folder in folders]
    for folder, file in zip(folders, files, strict=True):
        folder.mkdir(parents=True)
        for path in (file, folder / "index.json"):
            path.write_text("The user's work.")
    with scratch_directory() as killed:
        pass
    killed.path.mkdir()
    save(streamed := cache_folder() / "plans" / f"of-{'0' * 32}" / ("1" * 32))
    age(*folders, *files, killed.path, streamed.parent)
    with scratch_directory():
        save(entry_path("plans", 1))
        write_entry(entry_path("glue", 1), b"")
    assert [path for path in (*folders, *files, killed.path, streamed) if not path.exists()] == [killed.path, streamed]


def test_a_run_of_many_weeks_keeps_its_plan(monkeypatch):
    save(plan := entry_path("plans", 1))
    age(plan)
    monkeypatch.setattr(cache, "_renewed_at", 1e9)
    bw.Loader(bw.pad(bw.from_tokens([[1, 2]])), 1)[0]
    save(entry_path("plans", 2))
    assert plan.exists()
