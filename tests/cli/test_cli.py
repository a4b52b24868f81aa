import inspect
import json
import os
import pty
import subprocess
import sys

import pytest
from support import texts, write_jsonl

import batchwright as bw
from batchwright.cli.options import parse_pairs, prepare


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "good.jsonl", [{"body": "one", "text": "1"}, {"body": "two", "text": "2"}])
    write_jsonl(tmp_path / "other.jsonl", [{"title": "a", "story": "b"}])
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": \x1b[31m\n')
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("years of work")
    return tmp_path


def test_prepare_stats_and_verify(folder, run_cli):
    made = run_cli("prepare", "good.jsonl", "--tokenizer", "bytes", "--out", "s", "--columns", "text=body", cwd=folder)
    assert "2 documents, 8 tokens" in made.stderr
    assert "schema text (text=body)" in made.stderr
    store = bw.open(folder / "s")
    assert texts(store) == ["one", "two"]
    assert json.loads(run_cli("stats", "s", "--json", cwd=folder).stdout)["tokens"] == 8
    assert store.fingerprint in run_cli("stats", "s", cwd=folder).stdout
    assert run_cli("verify", "s", cwd=folder).stdout.startswith("OK: 2 documents")
    tokens = next((folder / "s").rglob("*.input_ids.bin"))
    tokens.write_bytes(b"X" + tokens.read_bytes()[1:])
    failed = run_cli("verify", "s", cwd=folder, check=False)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "damaged" in failed.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prepare empty.jsonl --tokenizer bytes --out s", "empty"),
        ("prepare absent*.jsonl --tokenizer bytes --out s", "absent"),
        ("prepare other.jsonl --tokenizer bytes --out s", "'title', 'story'"),
        ("prepare other.jsonl --tokenizer bytes --out s --columns text=body", "'title', 'story'"),
        ("prepare bad.jsonl --tokenizer bytes --out s", "bad.jsonl, line 2"),
        ("prepare good.jsonl --tokenizer bytes --out s --workers 0", "workers is 0"),
        ("prepare good.jsonl --tokenizer bytes --out s --on-error ignore", "--on-error"),
        ("prepare good.jsonl --tokenizer bytes --out s --columns body", "name=value"),
        ("prepare good.jsonl --tokenizer absent.json --out s", "Cannot load the tokenizer"),
        ("prepare good.jsonl --tokenizer bytes --out mine --overwrite", "thesis.tex"),
        ("prepare good.jsonl --tokenizer bytes --out good.jsonl", "is a file"),
        ("stats mine", "No store at"),
        ("verify absent", "does not exist"),
    ],
)
def test_a_mistake_gets_one_message_and_deletes_nothing(command, message, folder, run_cli):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    result = run_cli(*command.split(), cwd=folder, check=False)
    assert result.returncode != 0
    assert result.stderr.count("Error") == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "\x1b" not in result.stderr
    assert all(path.read_bytes() == content for path, content in before.items())


def test_skipped_records_are_warned_of_and_listed(folder, run_cli):
    made = run_cli("prepare", "bad.jsonl", "--tokenizer", "bytes", "--out", "s", "--on-error", "skip", cwd=folder)
    assert "Warning: Skipped 1 bad record" in made.stderr
    assert run_cli("stats", "s", "--skipped", cwd=folder).stdout.startswith(f"{folder}/bad.jsonl:2: ")


@pytest.mark.slow
def test_a_terminal_shows_progress(folder):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "batchwright", "prepare", "good.jsonl", "--tokenizer", "bytes", "--out", "s"]
    subprocess.run(command, cwd=folder, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"Preparing" in shown


def test_every_argument_of_prepare_is_a_flag_with_the_same_default():
    flags, arguments = inspect.signature(prepare).parameters, inspect.signature(bw.prepare).parameters
    assert {name: p.default for name, p in flags.items()} == {name: p.default for name, p in arguments.items()}


def test_pairs_may_be_repeated_listed_or_json():
    expected = {"prompt": "q", "completion": "1"}
    for given in (["prompt=q", "completion=1"], ["prompt=q,completion=1"], [json.dumps(expected)]):
        assert parse_pairs("--columns", given, json_values=False) == expected
    assert parse_pairs("--template-args", ["think=False", "name=a,b=c"]) == {"think": False, "name": "a,b=c"}


def test_stats_of_several_stores_have_percentiles_and_grouped_reasons(tmp_path, run_cli):
    lines = [*(json.dumps({"text": "x" * n}) for n in range(1, 101)), '{"text": 5}', '{"text": 77}', "{broken"]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.warns(bw.BatchwrightWarning, match="skipped"):
        bw.prepare(tmp_path / "a.jsonl", tmp_path / "a", tokenizer="bytes", on_error="skip", quiet=True)
    bw.prepare([{"text": "abc"}], tmp_path / "b", tokenizer="bytes", quiet=True)
    first, second = json.loads(run_cli("stats", "a", "b", "--json", cwd=tmp_path).stdout)
    assert (first["lengths"]["p50"], first["lengths"]["p99"], second["store"], second["tokens"]) == (51, 100, "b", 4)
    assert [(reason["count"], reason["record"]) for reason in first["skip_reasons"]] == [(2, 101), (1, 103)]
    printed = run_cli("stats", "a", "b", cwd=tmp_path).stdout
    assert "skipped 2, such as" in printed
    assert printed.split()[-4:] == ["documents", "101", "tokens", "5,154"]


def test_show_picks_at_random_and_a_seed_repeats_that(tmp_path, run_cli):
    bw.prepare([{"text": f"page {n}"} for n in range(1000)], tmp_path / "s", tokenizer="bytes", quiet=True)
    first, again, other = (run_cli("show", "s", "--random", "--seed", seed, cwd=tmp_path).stdout for seed in "112")
    assert first == again != other
    assert first.count("── document") == 3


def test_short_help_and_shell_completion(monkeypatch, run_cli):
    assert "--tokenizer" in run_cli("prepare", "-h").stdout
    for name, value in {
        "_BATCHWRIGHT_COMPLETE": "complete_bash",
        "COMP_WORDS": "batchwright ver",
        "COMP_CWORD": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert run_cli().stdout.split() == ["verify"]


def test_advice_is_spelt_as_flags(folder, run_cli):
    result = run_cli("prepare", "bad.jsonl", "--tokenizer", "bytes", "-o", "s", cwd=folder, check=False)
    assert "use --on-error skip to" in result.stderr


def test_show_says_that_overflow_needs_rows(folder, run_cli):
    bw.prepare(folder / "good.jsonl", folder / "s", tokenizer="bytes", quiet=True)
    assert "give --length too" in run_cli("show", "s", "--overflow", "drop", cwd=folder).stderr


def test_every_flag_of_prepare_has_help():
    for name, parameter in inspect.signature(prepare).parameters.items():
        assert f"    {name}: " in bw.prepare.__doc__
        assert parameter.annotation.__metadata__[0].help


def test_a_mask_may_be_given_as_json():
    given = ['noise={"roles": ["user", "tool"]}', "names=spans"]
    assert parse_pairs("--masks", given, json_values=False) == {"noise": {"roles": ["user", "tool"]}, "names": "spans"}
