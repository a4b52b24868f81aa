"""The ids that are stored, against the tokenizer that the user loaded."""

import copy
import resource
import sys

import pytest
from support import BERT, GPT2, SMOL, T5, documents, run_python

import batchwright as bw
from batchwright._engine.prepare.pool import available_cores
from batchwright._engine.tokenizer import reference

pytestmark = pytest.mark.slow


def prepare(texts, out, tokenizer, **options):
    return bw.prepare([{"text": text} for text in texts], out, tokenizer=tokenizer, quiet=True, **options)


def test_unigram_ties_fall_as_in_the_loaded_tokenizer(hub_tokenizer, tmp_path):
    texts = ["-" * length for length in range(1, 40)] + ["a </s> -------"]
    with pytest.warns(bw.BatchwrightWarning, match="control token"):
        stored = documents(prepare(texts, tmp_path, hub_tokenizer(T5)))
    assert sorted(stored[6]) == [1, 3, 18, 14817, 14817]  # Three orders of these tie.
    assert stored[:-1] == hub_tokenizer(T5)(texts[:-1])["input_ids"]
    assert stored[-1][-5:] == stored[6]


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("name", [T5, BERT])
def test_real_documents_and_long_ones_give_the_loaded_tokenizers_ids(name, hub_tokenizer, shared_data, tmp_path):
    files = sorted((shared_data / "text").rglob("*.txt"))
    texts = [file.read_text(encoding="utf-8-sig")[: 8_000 if n % 5 else 80_000] for n, file in enumerate(files)]
    stored = documents(prepare(texts, tmp_path, hub_tokenizer(name), special_tokens="parse", workers=1))
    assert stored == hub_tokenizer(name)(texts, verbose=False)["input_ids"]


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("name", [T5, BERT, GPT2, SMOL])
def test_a_text_is_cut_only_where_its_ids_cannot_change(name, hub_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_STRETCH", 4096)
    units = ["It's  1234567 -------\n\n x ", "日本語の、テキスト。", "1", " \u0301e\t"]
    texts = [unit * (9000 // len(unit)) + "." for unit in units]
    completions = [{"prompt": text[:4201], "completion": text[4201:]} for text in texts]
    expected = hub_tokenizer(name)(texts, verbose=False)["input_ids"]
    options = {"tokenizer": hub_tokenizer(name), "engine": "tokenizers", "quiet": True}
    for number, records in enumerate([[{"text": text} for text in texts], completions]):
        stored = documents(bw.prepare(records, tmp_path / str(number), **options))
        assert [ids[: len(wanted)] for ids, wanted in zip(stored, expected, strict=True)] == expected


HUGE_RECORD = """
import resource, sys, batchwright as bw
bw.prepare([{"text": "Some words, and more. " * 400_000}], sys.argv[2], tokenizer=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_a_huge_record_is_encoded_under_a_memory_limit(hub_tokenizer, tmp_path):
    hub_tokenizer(BERT).save_pretrained(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))

    run_python("-c", HUGE_RECORD, tmp_path / "tokenizer.json", tmp_path / "out", preexec_fn=limit)
    assert bw.open(tmp_path / "out").stats["tokens"] == 6 * 400_000 + 2


def test_a_tokenizer_that_its_json_does_not_describe_is_noticed(hub_tokenizer, tmp_path):
    class Lowering(type(hub_tokenizer(GPT2))):
        def __call__(self, texts, **options):
            return super().__call__([text.lower() for text in texts], **options)

    tokenizer = copy.copy(hub_tokenizer(GPT2))
    tokenizer.__class__ = Lowering
    with pytest.warns(bw.BatchwrightWarning), pytest.raises(bw.BatchwrightError, match=r"\[31373\] for 'Hello'"):
        prepare(["Hello"], tmp_path, tokenizer)
    assert not (tmp_path / "manifest.json").exists()


def test_the_check_leaves_the_users_tokenizer_as_it_was(hub_tokenizer, tmp_path):
    tokenizer = copy.deepcopy(hub_tokenizer(BERT))
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    before = tokenizer.backend_tokenizer.to_str()
    prepare(["one two three four five"], tmp_path, tokenizer)
    assert tokenizer.backend_tokenizer.to_str() == before


def test_asking_for_the_reference_doubts_a_store_from_a_fast_backend(hub_tokenizer, tmp_path):
    prepare(["Hello"], tmp_path, hub_tokenizer(GPT2))
    with pytest.raises(bw.BatchwrightError, match=r"made with word cache.*overwrite"):
        prepare(["Hello"], tmp_path, hub_tokenizer(GPT2), engine="tokenizers")
    rebuilt = prepare(["Hello"], tmp_path, hub_tokenizer(GPT2), engine="tokenizers", overwrite=True)
    assert rebuilt.stats["engine"] == "tokenizers"


def test_a_python_tokenizer_that_cannot_give_its_control_tokens_is_refused_for_chats(tmp_path):
    from transformers import ByT5Tokenizer

    class Literal(ByT5Tokenizer):
        def encode(self, text, **options):
            return super().encode(text, **options | {"split_special_tokens": True})

    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(bw.BatchwrightError, match=r"control token .* as the text .*mistral_format=False"):
        bw.prepare([{"messages": chat}], tmp_path, tokenizer=Literal(), chat_template=template)


@pytest.mark.parametrize(("name", "text", "unknown"), [(BERT, "ሰላም ለዓለም and so on", 2), (T5, '{"a": 1}', 2)])
def test_unknown_tokens_are_counted_and_reported(name, text, unknown, hub_tokenizer, tmp_path):
    with pytest.warns(bw.BatchwrightWarning, match=f"{unknown} tokens are the unknown token"):
        store = prepare([text, "plain"], tmp_path, hub_tokenizer(name))
    assert store.stats["unknown_tokens"] == bw.report(store, 8)["warnings"]["unknown_tokens"]["count"] == unknown


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": None, "completion": "b"},
        {"instruction": "", "output": "b"},
        {"prompt": None, "chosen": "a", "rejected": "b"},
        {"messages": [{"role": "user", "content": None}, {"role": "assistant", "content": "b"}]},
    ],
)
def test_a_null_prompt_is_counted(record, tmp_path):
    template = None if "prompt" in record else "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    with pytest.warns(bw.BatchwrightWarning, match="1 prompt or user turn is null or empty"):
        store = bw.prepare([record], tmp_path, tokenizer="bytes", chat_template=template, quiet=True)
    assert bw.report(store, 64)["warnings"]["empty_prompts"]["count"] == 1


def test_extra_columns_are_not_counted_as_tokens_or_targets(tmp_path):
    record = {"input_ids": [1, 2, 3], "decoder_input_ids": [4, 5, 6], "aux_loss_mask": [True] * 3}
    store = bw.prepare([record], tmp_path, tokenizer=None, columns={name: name for name in record}, quiet=True)
    assert store.stats["tokens"] == 3
    assert "supervised_tokens" not in store.stats


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"}, 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_cores(tmp_path) == cores
