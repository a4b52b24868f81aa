"""Run `bench_<name>.py` for each name given, or all of them. Each has a `run()` that yields `Result`s."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import SMOKE, WORK

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def run_one(name):
    results = []
    for result in importlib.import_module(f"benchmarks.bench_{name}").run():
        results.append(asdict(result))
        ratio = "" if result.ratio is None else f"{result.ratio:.3g}x"
        if result.target is not None:
            ratio += f" ({'meets' if result.ratio >= result.target else 'MISSES'} {result.target:g}x)"
        peer = f"{result.peer_name}: {result.peer}" if result.peer_name else ""
        print(f"| {result.work} | {result.ours} | {peer} | {ratio} |", flush=True)
    if not SMOKE:
        (WORK / f"{name}.json").write_text(json.dumps(results, indent=2))


def main(names):
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}.")
    WORK.mkdir(exist_ok=True)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    if len(names) == 1:
        run_one(names[0])
        return
    # A process for each, so that none inherits another's caches, threads or memory.
    failed = [name for name in names if subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
