"""Real training runs that change."""

import json
import runpy
import sys

import pytest
import torch
from loader import changing_job
from support import ROOT
from training.ranks import run_script

import batchwright as bw

pytestmark = pytest.mark.slow


def test_a_run_from_a_config_goes_from_four_ranks_to_two_as_it_would_on_one(tmp_path):
    (ranks := tmp_path / "ranks").mkdir()
    (alone := tmp_path / "alone").mkdir()
    run_script(changing_job, ranks)
    changing_job.write_config(alone, "first")
    changing_job.train(alone, "first")
    [first], [second] = (bw.from_config(alone / "run.yaml", rank=rank, world_size=2)[0] for rank in range(2))
    on_mesh = [json.loads((ranks / f"rows-{rank}.json").read_text()) for rank in range(4)]
    assert on_mesh == [batch["input_ids"].tolist() for batch in (first, first, second, second)]
    changing_job.write_config(alone, "second")
    expected = changing_job.train(alone, "second")
    assert torch.load(ranks / "checkpoint.pt")["loader"]["step"] == changing_job.CHANGE
    for rank in range(2):
        torch.testing.assert_close(torch.load(ranks / f"weights-{rank}.pt"), expected, atol=1e-5, rtol=0)


def test_the_example_grows_anneals_and_lengthens(tmp_path, monkeypatch, capsys):
    arguments = ["changing_run.py", "--steps=12", f"--work={tmp_path}"]
    for name in ("broad", "fine"):
        (tmp_path / f"{name}.txt").write_text("\n\n".join(f"A {name} text, number {n}. " * 2 for n in range(300)))
        arguments += [f"--{name}", str(tmp_path / f"{name}.txt")]
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(ROOT / "examples" / "changing_run.py"), run_name="__main__")
    steps = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    shapes = [line.split(": ")[1].partition(" tokens")[0] for line in steps]
    assert shapes == ["4 x 64", "8 x 64", *["16 x 64"] * 10, "4 x 256"]
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1])
