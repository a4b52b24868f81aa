"""What several test files share."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATH_WITH_TESTS = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA = "FacebookAI/roberta-base"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def documents(store, column="input_ids"):
    return [document[column].tolist() for document in store]


def texts(store):
    """The documents of a store that was made with the "bytes" tokenizer."""
    return [bytes(ids[:-1]).decode() for ids in documents(store)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_python(*arguments, check=True, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_cli(*arguments, check=True, **options):
    return run_python("-m", "batchwright", *arguments, check=check, **options)
