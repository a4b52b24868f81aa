"""Several jobs in one folder, on file systems that cache or cannot lock."""

import errno
import fcntl
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import documents, run_cli, texts
from support.faults import prepare, wait_until

import batchwright as bw


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_finished_build_whose_manifest_is_not_seen_is_never_deleted(tmp_path, overwrite):
    first = prepare([{"text": "words"}], tmp_path)
    (tmp_path / "manifest.json").unlink()  # As it looks to a machine that remembers the folder from before.
    with pytest.warns(bw.BatchwrightWarning, match="finished build.*stays"):
        second = prepare([{"text": "words"}], tmp_path, overwrite=overwrite)
    assert texts(first) == texts(second) == ["words"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_job_runs_and_names_the_lock_that_it_waits_for(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    left_behind = tmp_path / ".batchwright.lock.held"
    left_behind.write_text("1\nanother-machine\n")
    with warnings.catch_warnings(record=True, action="always") as caught:
        job = threading.Thread(target=prepare, args=([{"text": "words"}], tmp_path), daemon=True)
        job.start()
        wait_until(lambda: caught)
        assert str(left_behind) in str(caught[0].message) and "delete it" in str(caught[0].message)
        left_behind.unlink()
        job.join(120)
    assert texts(bw.open(tmp_path)) == ["words"]


@pytest.mark.slow
def test_exports_to_one_place_take_turns(tmp_path):
    store = prepare([{"text": "x" * 5000}] * 2000, tmp_path / "store", part_bytes=None)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: bw.export(store, tmp_path / "out" / "web", overwrite=True), range(12)))
        list(threads.map(lambda _: run_cli("export", store.path, tmp_path / "out" / "web", "--overwrite"), range(2)))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["web.bin", "web.idx"]
    assert documents(bw.open(tmp_path / "out" / "web")) == documents(store)


def test_an_escape_code_in_a_file_name_is_spelled_out(tmp_path):
    source = tmp_path / "\x1b[2J.jsonl"
    source.write_text('{"text": "a"}\n{broken\n')
    with pytest.raises(bw.BatchwrightError, match=r"\\x1b\[2J"):
        prepare(source, tmp_path / "out")
    with pytest.warns(bw.BatchwrightWarning, match=r"\\x1b\[2J"):
        prepare(source, tmp_path / "out", on_error="skip")
