"""Inputs, checks and sandboxes for the tests of faults. As a program, it fails a call at each write in turn."""

import errno
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import batchwright as bw

_WRITES = {"open", "write", "flush", "close", "replace", "unlink", "mkdir", "rmdir"}
_SURVIVED, _REFUSED = 10, 11


class Fatal(str):
    """Ends the process that receives it, as a record that exhausts memory would."""

    def __reduce__(self):
        return os._exit, (9,)


def write_corpus(path, documents, word="text"):
    texts = [f"{word} {number:06d} " + "x" * (number % 23) for number in range(documents)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def prepare(inputs, out, **options):
    return bw.prepare(inputs, out, **{"tokenizer": "bytes", "workers": 1, "part_bytes": 256, "quiet": True} | options)


def finished_shards(out):
    """The shards that have a receipt. Every attempt names its shard anew, so a name that lasts was not redone."""
    return {json.loads(path.read_bytes())["shard"]["name"] for path in Path(out).glob("build-*/*.receipt")}


def manifest(store):
    return json.loads((store.path / "manifest.json").read_bytes())


def data_files(store):
    """By their paths within the store."""
    tree = manifest(store)
    names = [*tree["files"], *(f"{shard['name']}.{suffix}" for shard in tree["shards"] for suffix in shard["files"])]
    return [f"{tree['folder']}/{name}" for name in names]


def shards(store):
    return {shard["name"] for shard in manifest(store)["shards"]}


def litter(store):
    """What lies in a store's folder without being part of it."""
    listed = {"manifest.json", ".batchwright.lock", manifest(store)["folder"], *data_files(store)}
    return {str(path.relative_to(store.path)) for path in store.path.rglob("*")} - listed


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return result


def namespace(kind):
    """The command that runs a program in a Linux namespace of its own, or None where that is not allowed."""
    for command in (["unshare", kind], ["unshare", "--map-root-user", kind]):
        if shutil.which("unshare") and subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return None


def fail_at_each_write(call, template, fault, step=1):
    """Run `call`, an expression with `out` in it, on copies of the folder `template`, which may be absent.

    Each run meets `fault`, `step` writes later than the one before. Returns the folders that the runs left.
    """
    arguments = [sys.executable, __file__, call, template, fault, str(step)]
    result = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"PYTHONSAFEPATH": "1"})
    assert result.returncode == 0, result.stderr
    return [Path(f"{template}-{number}") for number in range(0, int(result.stdout), step)]


def _copy_template(template, out):
    if Path(template).exists():
        shutil.copytree(template, out)


def _run(call, out):
    eval(call, {"bw": bw, "prepare": prepare, "out": out})


def _run_with_fault(call, out, fault, at):
    writes = itertools.count()

    def meet_fault():
        if next(writes) == at:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt if fault == "ctrl-c" else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in _WRITES:
            return
        is_io = function.__module__ in ("posix", "io", "_io") or isinstance(function.__self__, io.IOBase)
        if is_io and "filelock" not in frame.f_code.co_filename:
            meet_fault()

    os.fsync = lambda descriptor: meet_fault()  # It may fail, but need not wait for the disk.
    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        _run(call, out)
    except (bw.BatchwrightError, KeyboardInterrupt) as error:
        assert fault == "ctrl-c" or "No space left" in str(error), error
        return _REFUSED
    return _SURVIVED if next(writes) > at else 0


def _main(call, template, fault, step):
    # A run without a fault loads all modules here, and not again in each child.
    with tempfile.TemporaryDirectory() as scratch:
        _copy_template(template, out := f"{scratch}/out")
        _run(call, out)
    for at in itertools.count(0, int(step)):
        _copy_template(template, out := f"{template}-{at}")
        if (child := os.fork()) == 0:
            try:
                os._exit(_run_with_fault(call, out, fault, at))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            print(at)
            return
        assert status in ((-signal.SIGKILL,) if fault == "kill" else (_SURVIVED, _REFUSED)), f"write {at}: {status}"


if __name__ == "__main__":
    _main(*sys.argv[1:])
