"""Running a script under this tree and under the last release, by turns."""

import compileall
import io
import os
import subprocess
import sys
import tarfile

from benchmarks.harness import ROOT, SMOKE, WORK

RELEASE = "087272b"
NAME = "release 0.2"
LEAST_RATIO = 0.9  # Nothing may get more than a tenth slower.


def _release_source():
    folder = WORK / RELEASE
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=True).stdout
        tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")  # noqa: SIM115
        compileall.compile_dir(folder, quiet=1)
    return folder / "src"


def run_script(script, *arguments, released=False):
    """The numbers that it prints."""
    environment = os.environ | {"PYTHONPATH": f"{_release_source() if released else ROOT / 'src'}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(word) for word in output.split()]


def least_of_both(script, own_arguments, released_arguments, repeats=3):
    """The least of each number that the script prints: for this tree, then for the release."""
    runs = [
        (run_script(script, *own_arguments), run_script(script, *released_arguments, released=True))
        for _ in range(1 if SMOKE else repeats)
    ]
    return [list(map(min, zip(*side, strict=True))) for side in zip(*runs, strict=True)]
