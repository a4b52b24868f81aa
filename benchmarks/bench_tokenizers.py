"""`prepare` against `datasets.map`, with the tokenizers that fastokens does not take as they are."""

import json
import shutil

from benchmarks.bench_prepare import OUT, compare, timed
from benchmarks.corpus import MEGABYTES, corpus
from benchmarks.harness import WORK, Result

BERT = "google-bert/bert-base-uncased"
NAMES = {"BERT": BERT, "T5": "google-t5/t5-small", "XLM-R": "FacebookAI/xlm-roberta-base"}


def llama_like():
    """transformers' Llama class, with 32,000 pieces that are trained here. Llama's own files are gated."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
    from transformers import LlamaTokenizer

    folder = WORK / f"llama-like-{MEGABYTES}"
    if not folder.exists():
        backend = Tokenizer(models.BPE())
        # As SentencePiece trains: a piece never joins letters with punctuation, and each digit stands alone.
        words = pre_tokenizers.Split(Regex(r"\n|\d|▁?\p{L}+|▁+|[^\p{L}\d\n▁]+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(split=False), words])
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(
            vocab_size=32000, limit_alphabet=2000, special_tokens=special, show_progress=False
        )
        lines = corpus().read_bytes().splitlines()[::10]
        backend.train_from_iterator((json.loads(line)["text"] for line in lines), trainer)
        model = json.loads(backend.to_str())["model"]
        LlamaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))).save_pretrained(folder)
    return folder


def run():
    for label, name in (NAMES | {"BPE with Metaspace": llama_like()}).items():
        ours, _, result = compare(f"prepare, {label}", name, 4)
        yield result
        if name == BERT:
            tenth = timed("ours", name, corpus(max(MEGABYTES // 10, 1)))
            memory = [f"{side['megabytes']:,.0f} MB" for side in (ours, tenth)]
            yield Result("Its peak memory, all processes", memory[0], "on a tenth of the text", memory[1])
    shutil.rmtree(OUT)
