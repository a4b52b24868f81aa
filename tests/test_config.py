"""A run from one YAML file, and the commands that take it."""

import json
import os
import re

import pytest
from loader.sources import rows, saved
from support import run_cli, write_jsonl

import batchwright as bw

CONFIG = """\
tokenizer: bytes
sources:
  web:
    prepare: {inputs: web/*.jsonl, out: data/web, metadata: [site], quiet: true}
    view:
      - deduplicate
      - decontaminate: {other: {prepare: {inputs: quiz.jsonl, out: data/quiz, quiet: true}}}
      - split: {held_out: 0.2}
    pack: {length: 64}
  no:
    open: {path: data/no}
    pack: {length: 64}
mix:
  by: tokens
  stages:
    - {weights: {web: 0.9, no: 0.1}, tokens: 1e3}
    - {weights: {no: 1}}
loader: {global_batch_size: {0: 2, 4: 4}, tokens: 2e3, seed: 1, shuffle: {BlockShuffle: {block_rows: 2}}}
"""


@pytest.fixture
def config(tmp_path):
    folder = tmp_path / "run [1]"
    (folder / "web").mkdir(parents=True)
    texts = [{"text": f"Page {n % 50} has its own words.", "site": f"s{n % 50}"} for n in range(60)]
    write_jsonl(folder / "web" / "0.jsonl", texts)
    write_jsonl(folder / "quiz.jsonl", [{"text": "Which page 7777 has words?"}])
    bw.prepare([{"text": f"Side {n}"} for n in range(30)], folder / "data" / "no", tokenizer="bytes", quiet=True)
    (folder / "run.yaml").write_text(CONFIG)
    return folder / "run.yaml"


def test_a_config_gives_the_loader_that_the_same_calls_give(config):
    loader, data = bw.from_config(config), config.parent / "data"
    train, held_out = bw.open(data / "web").deduplicate().decontaminate(bw.open(data / "quiz")).split(0.2)
    stages = [bw.Stage({"web": 0.9, "no": 0.1}, tokens=1000), bw.Stage({"no": 1})]
    mixed = bw.mix({"web": bw.pack(train, 64), "no": bw.pack(bw.open(data / "no"), 64)}, stages=stages, by="tokens")
    expected = bw.Loader(mixed, {0: 2, 4: 4}, tokens=2000, seed=1, shuffle=bw.BlockShuffle(2))
    assert (saved(loader), rows(loader)) == (saved(expected), rows(expected))
    assert rows(bw.from_config(config, held_out=True)) == rows(bw.Loader(bw.pack(held_out, 64), 4, shuffle=False))
    other = bw.from_config(config, steps=30, micro_batch_size=1)
    assert (len(other), len(other[0])) == (30, 2)


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("web_rows", ["{length: 32}", "{length: 32, method: concat}"])
def test_held_out_rows_treat_long_documents_as_their_sources_do(web_rows, tmp_path):
    write_jsonl(tmp_path / "web.jsonl", [{"text": f"{n:>49}"} for n in range(9)])
    write_jsonl(tmp_path / "qa.jsonl", [{"prompt": f"{n:>{15 + n % 2 * 30}}", "completion": "Yes."} for n in range(12)])
    sources = {"qa": "{length: 32, overflow: drop}", "web": web_rows}
    lines = [
        f"  {name}: {{prepare: {{inputs: {name}.jsonl, out: {name}}}, view: {{split: {{held_out: 6}}}}, pack: {pack}}}"
        for name, pack in sources.items()
    ]
    rest = ["mix: {weights: {qa: 1, web: 1}}", "loader: {global_batch_size: 64}"]
    (tmp_path / "run.yaml").write_text("\n".join(["tokenizer: bytes", "sources:", *lines, *rest]))
    [batch] = bw.from_config(tmp_path / "run.yaml", held_out=True)
    short = (bw.open(tmp_path / "qa").split(6)[1].lengths() == 20).sum()
    segments = [int((row == n).sum()) for row in batch["segment_ids"] for n in range(1, row.max() + 1)]
    assert 0 < short < 6 and sorted(segments) == [18] * 6 + [20] * short + [32] * 6


@pytest.mark.slow
def test_a_source_of_pictures_takes_no_default_tokenizer_and_its_roots_count_from_the_file(tmp_path):
    from support.vision import picture, processor_of

    processor_of("llava").save_pretrained(tmp_path / "processor")
    for name in ("pictures", "chats"):
        (tmp_path / name).mkdir()
    picture(0).save(tmp_path / "pictures" / "0.png")
    messages = [{"role": "user", "content": "<image>Who?"}, {"role": "assistant", "content": "Ada."}]
    write_jsonl(tmp_path / "chats" / "0.jsonl", [{"messages": messages, "images": ["0.png"]}])
    prepare = "{inputs: chats, out: store, processor: processor, media_roots: [pictures]}"
    (tmp_path / "run.yaml").write_text(f"tokenizer: bytes\nsources: {{chats: {{prepare: {prepare}, pad: {{}}}}}}")
    assert len(bw.from_config(tmp_path / "run.yaml", global_batch_size=1)[0]["pixel_values"]) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed: 1", "sead: 1", "line 18: loader has no key 'sead'. Did you mean 'seed'?"),
        ("{held_out: 0.2}", "{held_out: 0.2, share: 1}", "line 8: split has no key 'share'"),
        ("- deduplicate", "- dedupe", "line 5: this place has no key 'dedupe'"),
        ("tokens: 1e3", "steps: 1e3", "line 16: a stage has no key 'steps'"),
        ("mix:", "mixture:", "line 13: the file has no key 'mixture'"),
        ("{path: data/no}", "{}", "line 11: open needs the key 'path'"),
        ("  no:", "  web:", "line 10: the key 'web' is given twice"),
        ("    open:", "    pad: {}\n    open:", "line 11: give exactly one of pack, pad, windows"),
        ("tokenizer: bytes", "tokenizer: !!python/name:os.system", "cannot be read"),
        ("seed: 1", "seed: [1", "line 18"),
        ("seed: 1", "seed: !!timestamp x", "line 18: the tag 'timestamp' cannot be read"),
        ("web/*.jsonl", "*.jsonl", "with quotation marks around a value"),
        ("tokenizer: bytes", "tokenizer: {{ name }}", "line 1: a key is no name"),
        ("mix:", "---\nmix:", "Give one YAML document"),
        ("4: 4}", "4: 4, 04: 8}", "line 18: global_batch_size gives a step twice"),
        ("seed: 1", "<<: {seed: 1, seed: 2}", "line 18: the key 'seed' is given twice"),
        ("seed: 1", "seed: &a [*a]", "cannot be read"),
    ],
)
def test_a_mistake_is_named_with_its_line_before_anything_is_prepared(config, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    with pytest.raises(bw.ArgumentError, match=re.escape(message)):
        bw.from_config(config)
    assert not (config.parent / "data" / "web").exists()


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        *[(word, "False") for word in ("no", "Off", "FALSE")],
        *[(word, "True") for word in ("yes", "on", "!!bool true")],
        *[("1e3", "1000.0"), ("1_000", "1000"), ("010", "10"), ("0x2A", "42"), ("-.Inf", "-inf"), ("~", "None")],
        *[("'no'", "no"), ("!!str 010", "010"), ("1:30", "1:30"), ("2024-01-31", "2024-01-31")],
    ],
)
def test_a_scalar_reaches_a_template_as_it_was_meant(typed, printed, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": ""}, {"role": "ai", "content": "."}]}])
    (tmp_path / "t.jinja").write_text("{{ x }}{% for m in messages %}|{{ m.content }};{% endfor %}")
    prepare = f"{{inputs: a.jsonl, out: a, chat_template: t.jinja, quiet: yes, template_args: {{x: {typed} }}}}"
    (tmp_path / "run.yaml").write_text(f"tokenizer: bytes\nsources: {{a: {{prepare: {prepare}, pad: {{}}}}}}")
    with pytest.warns(bw.BatchwrightWarning, match="empty"):
        [batch] = bw.from_config(tmp_path / "run.yaml", global_batch_size=1)
    assert bytes(batch["input_ids"][0].tolist()).decode() == f"{printed}|;|.;"


NAMES = """\
tokenizer: bytes
sources:
  1.10: &first
    prepare: {inputs: 2024_01, out: 010, columns: {text: no, label: 7}, label_names: [01, on], quiet: true}
    pad: {<<: [&wide {<<: {multiple_of: 2}, multiple_of: 8}, {multiple_of: 3, max_length: 16}], fixed_width: no}
  1.1: {<<: *first, pad: {<<: *wide, max_length: 16}}
mix: {weights: {1.10: 1, 1.1: 3}}
loader: {global_batch_size: 4, steps: 1, shuffle: off}  # \u00e9
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_names_that_look_like_numbers_stay_as_written_and_merged_keys_give_way(encoding, newline, tmp_path):
    (tmp_path / "2024_01").mkdir()
    write_jsonl(tmp_path / "2024_01" / "a.jsonl", [{"no": "One", "7": "01"}, {"no": "Two", "7": "on"}])
    (tmp_path / "run.yaml").write_text(NAMES, encoding=encoding, newline=newline)
    loader, store = bw.from_config(tmp_path / "run.yaml"), bw.open(tmp_path / "010")
    data = bw.pad(store, 16, multiple_of=8)
    mixed = bw.mix({"1.10": data, "1.1": data}, weights={"1.10": 1, "1.1": 3})
    assert saved(loader) == saved(bw.Loader(mixed, 4, steps=1, shuffle=False))
    assert list(store.label_names) == ["01", "on"] and loader[0]["input_ids"].shape == (4, 8)
    (tmp_path / "run.yaml").write_text(NAMES, encoding="latin-1")
    with pytest.raises(bw.ArgumentError, match="in UTF-8"):
        bw.from_config(tmp_path / "run.yaml")


def test_records_in_the_file_keep_their_numbers(tmp_path, monkeypatch):
    source = "{prepare: {inputs: [{input_ids: [1, 2, 3]}], out: a, quiet: true}, pad: {}}"
    (tmp_path / "run.yaml").write_text(f"tokenizer: bytes\nsources: {{a: {source}}}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert bw.from_config("~/run.yaml", global_batch_size=1)[0]["input_ids"][0, :3].tolist() == [1, 2, 3]


def test_a_wrong_value_is_named_with_its_line(config):
    config.write_text(CONFIG.replace("length: 64", "length: -1", 1))
    with pytest.raises(bw.ArgumentError, match="line 9: length is -1"):
        bw.from_config(config)


@pytest.mark.slow
def test_plan_shows_each_source_and_what_is_wrong_with_the_run(config):
    config.write_text(CONFIG.replace("tokens: 1e3", "tokens: 1e6").replace("tokens: 2e3", "tokens: 2e4"))
    result = run_cli("plan", config, env=os.environ | {"SLURM_STEP_NUM_TASKS": "2"})
    with pytest.warns(bw.BatchwrightWarning):
        web = bw.from_config(config).report()["web"]
    assert f"web {web['tokens']:,} {web['token_share']:.1%} {web['passes']:.2f}" in " ".join(result.stdout.split())
    assert "repeats 'no', 'web'" in result.stdout and result.stderr.count("never reaches stages[1]") == 1
    assert "never reaches" in config.with_suffix(".html").read_text()


@pytest.mark.slow
def test_explain_names_a_steps_documents_as_a_saved_run_had_them(config, tmp_path):
    loader = bw.from_config(config)
    loader.seek(7)
    loader.set_weights({"web": 1})
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    printed = run_cli("explain", config, "--step", 8, "--state", tmp_path / "state.json", "--text").stdout
    for segment in loader.explain(8):
        page = (segment["record"] - 1) % 50
        assert f'0.jsonl, record {segment["record"]}  {segment["tokens"]} tokens  {{"site": "s{page}"}}' in printed
        assert f"age {page} has" in printed
