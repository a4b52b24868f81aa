"""The stores and runs that release 0.3 fixed for good, through the public API alone.

`format-3/` is what this file wrote, as a program, under that release. It refuses to write that folder again.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np

import batchwright as bw

FOLDER = Path(__file__).with_name("format-3")

_CONTEXT = "The sum is {0}, they say."
_TOP_K = {"topk": bw.Column(aligns_with="target", pad_value=-np.inf), "reward": bw.Column()}
JOBS = {
    "text": ([{"text": f"Row {n}" + " again" * (n % 5)} for n in range(24)], {}),
    "weighted": ([{"prompt": f"{n}+{n}=", "completion": str(2 * n), "weight": 1 + n / 4} for n in range(12)], {}),
    "teacher": (
        [{"input_ids": [5] * n, "topk": np.full((n, 2), -n / 2, np.float16), "reward": n / 2} for n in range(2, 14)],
        {"extra_columns": _TOP_K},
    ),
    "tags": (
        [{"words": ["Ada", "saw", str(n)], "tags": ["B-PER", "O", "B-NUM"]} for n in range(12)],
        {"schema": "token_classification"},
    ),
    "answers": (
        [
            {"question": "Sum?", "context": _CONTEXT.format(n), "answers": {"text": [str(n)], "answer_start": [11]}}
            for n in range(12)
        ],
        {"schema": "question_answering"},
    ),
    "verdicts": (
        [{"prompt": f"{n} is", "completion": " odd", "label": n % 2 == 1} for n in range(12)],
        {"schema": "unpaired_preference"},
    ),
    "negatives": (
        [{"a": f"q{n}", "b": "near", "c": ["far", "off" * n][: 1 + n % 2]} for n in range(12)],
        {"schema": "texts", "columns": {"anchor": "a", "positive": "b", "negative": "c"}},
    ),
}
MEDIA = ("pictures", "picture_chats")
_GROWN_AT = 3


def prepare(name, folder):
    records, options = JOBS[name]
    return bw.prepare(records, folder / name, tokenizer="bytes", quiet=True, **options)


def loaders(folder):
    stores = {name: bw.open(folder / name) for name in (*JOBS, *MEDIA, "grown")}
    text, weighted = bw.pack(stores["text"], 16, block_tokens=64), bw.pack(stores["weighted"], 16)
    mixture = bw.mix({"text": text, "weighted": weighted}, weights={"text": 0.7, "weighted": 0.3}, by="tokens")
    return {
        "by tokens": bw.Loader(mixture, 4, tokens=1000),
        "blocks": bw.Loader(text, 2, shuffle=bw.BlockShuffle(window_blocks=2), with_ids=True),
        "teacher": bw.Loader(bw.pack(stores["teacher"], 16), 1, shift=True),
        "tags": bw.Loader(bw.pack(stores["tags"], 20), 1),
        "answers": bw.Loader(bw.windows(stores["answers"], 24, stride=10), 2),
        "verdicts": bw.Loader(bw.pad(stores["verdicts"]), 2),
        "negatives": bw.Loader(bw.pad(stores["negatives"]), 2),
        "pictures": bw.Loader(bw.pad(stores["pictures"]), 1),
        "picture_chats": bw.Loader(bw.pack(stores["picture_chats"], 64), 1),
        "grown": _growing_run(stores["grown"]),
    }


def batches_of(loader):
    """Pictures have one colour each, so that no library's resizing changes them. Their values are rounded."""
    return [
        {key: np.round(values, 3).tolist() if key == "pixel_values" else values.tolist() for key, values in items}
        for items in (batch.items() for batch in islice(loader, 3))
    ]


def content(store):
    documents = [{key: np.asarray(values).tolist() for key, values in document.items()} for document in store]
    return {"fingerprint": store.fingerprint, "documents": documents, "tokens": store.stats["tokens"]}


def media_of(store):
    return [[bytes(file).hex() for file in store.media(index)] for index in range(len(store))]


def _growing_run(store):
    return bw.Loader(bw.pack(store, 16), 2, steps=30, allow_changes=True)


def _prepare_media(folder):
    import transformers
    from PIL import Image
    from support.vision import png, processor_of

    pictures = [png(Image.new("RGB", (6, 6), (40 * n, 0, 200))) for n in range(6)]
    labelled = [{"image": picture, "label": ["cat", "dog"][n % 2]} for n, picture in enumerate(pictures)]
    small = transformers.ViTImageProcessorPil(size={"height": 2, "width": 2})
    bw.prepare(labelled, folder / "pictures", processor=small, quiet=True)
    turns = [{"role": "user", "content": "<image>Hi"}, {"role": "assistant", "content": "Blue"}]
    chats = [{"messages": turns, "images": [picture]} for picture in pictures]
    bw.prepare(chats, folder / "picture_chats", processor=processor_of("llava"), quiet=True)


def _prepare_grown(folder):
    """Returns the state of a run that began before the store's second file was added."""

    def add(name):
        lines = [json.dumps({"text": f"{name} {n}" * (1 + n % 3)}) + "\n" for n in range(20)]
        fsspec.filesystem("memory").pipe(f"corpus/{name}.jsonl", "".join(lines).encode())
        return bw.prepare("memory://corpus", folder / "grown", tokenizer="bytes", update=True, quiet=True)

    before = _growing_run(add("old"))
    before.seek(_GROWN_AT)
    state = before.state_dict()
    after = _growing_run(add("new"))
    after.load_state_dict(state)
    after.seek(_GROWN_AT + 2)
    return after.state_dict()


def _record(work):
    for name in JOBS:
        prepare(name, work)
    _prepare_media(work)
    grown_state = _prepare_grown(work)
    shutil.copytree(work, FOLDER, ignore=shutil.ignore_patterns(".*"))
    expected = {
        "stores": {name: content(bw.open(FOLDER / name)) for name in (*JOBS, *MEDIA, "grown")},
        "media": {name: media_of(bw.open(FOLDER / name)) for name in MEDIA},
        "loaders": {},
    }
    for name, loader in loaders(FOLDER).items():
        if name == "grown":
            loader.load_state_dict(grown_state)
        else:
            loader.seek(2)
        expected["loaders"][name] = {"state": loader.state_dict(), "batches": batches_of(loader)}
    (FOLDER / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} is released, and may not change.")
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        os.environ["BATCHWRIGHT_CACHE"] = f"{temporary}/cache"
        _record(Path(temporary, "stores"))
