"""Compare the C tokenizer's ids and offsets with those of loaded tokenizers.

python -m support.fuzz_tokenizers 600            odd strings, for that many seconds
python -m support.fuzz_tokenizers --code-points  every code point, in context
python -m support.fuzz_tokenizers --files DIR    every text file in a folder
"""

import argparse
import functools
import json
import random
import string
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from batchwright._engine.core.ragged import Texts
from batchwright._engine.tokenizer.backends import CompiledTokenizer
from batchwright._engine.tokenizer.reference import Reference
from batchwright._engine.tokenizer.tables import build_tables

NAMES = [
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
CODE = [path.read_text() for path in sorted(Path(json.__file__).parents[1].glob("[a-c]*.py"))[:12]]
CODE_POINTS = [*range(0xD800), *range(0xE000, 0x110000)]
PARTS = [
    *string.printable,
    *[" "] * 25,
    *["the", "ing", "The", "0000", "----", "....", "___", "\r\n", "{}", "<<", "▁", " ▁", "##", "'s", "'ll", "'re"],
    *["[CLS]", "[cls]", "[UNK]", "</s>", "<s>", "<unk>", "<extra_id_3>", "<mask>", "<|endoftext|>", "<|im_end|>"],
    *["covid", "New_Word", "<0x41>", "internationalisation", "a" * 60, "\u1112\u1161", "\u11ab", "\U000e0100"],
    *"\0\x1c\x7f\x85\xa0\xad¨´ßİΣςé\u0301\u0308\u0338\u0340\u0600\u0d4e\u0e33\u0903\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *"日本語、。한ﬁ½²ｶﾞ≠👩🇳🇴🏽",
]


def odd_strings(number, seed=0):
    pick = random.Random(seed)

    def part():
        if pick.random() < 0.9:
            return pick.choice(PARTS)
        return chr(CODE_POINTS[pick.randrange(pick.choice([0x400, 0x3400, 0x20000, len(CODE_POINTS)]))])

    return ["".join(part() for _ in range(pick.randrange(14))) for _ in range(number)]


def in_context(codes):
    """After and before letters, digits, punctuation, spaces and itself."""
    return ["a{0}b {0}{0}1{0}. {0}".format(chr(code)) for code in codes]


@functools.cache
def _trained_llama():
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    # Some pieces reach across spaces.
    lines = pre_tokenizers.Split(Regex("\n"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(split=False), lines])
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=special, show_progress=False)
    backend.train_from_iterator([*CODE[:4], *["é日本語 한"] * 99], trainer)
    tree = json.loads(backend.to_str())
    return json.dumps(tree | {"added_tokens": tree["added_tokens"][:3]})


def llama_like(scheme="first", split=False):
    """A BPE with byte fallback, trained here since Llama's own files are gated. `scheme=None` is the older spelling."""
    backend = Tokenizer.from_str(_trained_llama())
    backend.pre_tokenizer = scheme and pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    if scheme is None:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


def compile_tokenizer(backend):
    """None for a pipeline that the kernel does not take."""
    pipeline = json.dumps(json.loads(backend.to_str()) | {"post_processor": None, "padding": None, "truncation": None})
    reference = Reference(pipeline.encode(), backend.model)
    tables = build_tables(reference.tree)
    return tables and CompiledTokenizer(tables, reference)


class Comparison:
    def __init__(self, backend):
        self.compiled, self.counts = compile_tokenizer(backend), Counter()
        # A post-processor may trim offsets. Masks are made without it.
        self._backend = Reference(self.compiled._reference.pipeline, backend.model).tokenizer

    def wrong(self, texts):
        """The texts whose ids or offsets differ."""
        content = Texts(texts).utf8
        ids, spanned = self.compiled.encode_utf8(content), self.compiled.with_spans(content)
        characters = np.concatenate([[0], np.cumsum(content.values & 0xC0 != 0x80)])
        spans = characters[spanned.spans] - np.repeat(characters[content.offsets[:-1]], spanned.ids.lengths)[:, None]
        refused, wrong = set(spanned.refused.tolist()), []
        for index, expected in enumerate(self._backend.encode_batch(texts, add_special_tokens=False)):
            is_right = ids[index].tolist() == expected.ids
            if index not in refused:
                found = spans[spanned.ids.offsets[index] : spanned.ids.offsets[index + 1]].tolist()
                is_right &= spanned.ids[index].tolist() == expected.ids and list(map(tuple, found)) == expected.offsets
            if not is_right:
                wrong.append(texts[index])
        self.counts.update(
            texts=len(texts),
            tokens=len(ids.values),
            ids_from_c=len(texts) - len(self.compiled._run(content, wants_spans=False).refused),
            offsets_from_c=len(texts) - len(refused),
            wrong=len(wrong),
        )
        return wrong


def _batches(options, seconds):
    if options.code_points:
        yield from (in_context(CODE_POINTS[first : first + 4096]) for first in range(0, len(CODE_POINTS), 4096))
    elif options.files:
        for path in sorted(path for path in options.files.rglob("*") if path.is_file()):
            if b"\0" not in (content := path.read_bytes()):
                lines = content.decode(errors="replace").splitlines(keepends=True)
                yield ["".join(lines[first : first + 8]) for first in range(0, len(lines), 8)]
    else:
        end = time.monotonic() + seconds
        for number in count():
            yield odd_strings(2000, f"{options.seed} {number}")
            if time.monotonic() > end:
                return


def main():
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seconds", type=float, nargs="?", default=60)
    parser.add_argument("--code-points", action="store_true")
    parser.add_argument("--files", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--names", nargs="+", default=[*NAMES, "llama-like"])
    options, total = parser.parse_args(), Counter()
    for name in options.names:
        backend = llama_like() if name == "llama-like" else AutoTokenizer.from_pretrained(name).backend_tokenizer
        comparison = Comparison(backend)
        for texts in _batches(options, options.seconds / len(options.names)):
            for text in comparison.wrong(texts)[:3]:
                print(f"{name} differs on {text[:200]!a}")
        print(name, dict(comparison.counts), flush=True)
        total.update(comparison.counts)
    print("In all", dict(total))
    sys.exit(total["wrong"] > 0)


if __name__ == "__main__":
    main()
