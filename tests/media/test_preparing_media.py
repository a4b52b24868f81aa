import base64
import copy
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
import transformers as hf
from PIL import Image
from support.vision import (
    FAMILIES,
    SMOLVLM,
    WHISPER,
    hub_processor,
    picture,
    png,
    processor_of,
    reference_of,
    tokenizer_of,
)
from tokenizers.processors import TemplateProcessing

import batchwright as bw
from batchwright._engine.media.processors import load_processor

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:1 document spells")

A, B, C = (png(picture(seed)) for seed in range(3))
VIT = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})


def chat(question="<image>Who?", answer="Me.", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_records = isinstance(content, list)
        (folder / name).write_bytes("".join(f"{json.dumps(r)}\n" for r in content).encode() if is_records else content)
    return folder / next(iter(files))


def all_media(store):
    return [store.media(index) for index in range(len(store))]


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*/media-*.bin"))


@pytest.fixture
def prepare(tmp_path):
    def run(inputs, out="out", processor=None, **options):
        processor = processor or processor_of("llava")
        return bw.prepare(inputs, tmp_path / out, processor=processor, **{"workers": 1, "quiet": True} | options)

    return run


def reference_ids(processor, messages, **options):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, **options)["input_ids"][0]


def parts(*contents):
    return [{"type": "text", "text": c} if isinstance(c, str) else {"type": "image", "image": c} for c in contents]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors_and_only_replies_are_targets(prepare, family):
    processor, images = reference_of(family), [picture(0), picture(1, 90, 30), picture(0)]
    messages = [
        {"role": "user", "content": parts(images[0], images[1], "Which?")},
        {"role": "assistant", "content": parts("Left.")},
        {"role": "user", "content": parts("And ", images[2], " now?")},
        {"role": "assistant", "content": parts("Same.")},
    ]
    [document] = store = prepare([{"messages": messages}], processor=processor_of(family))
    ids, decode = document["input_ids"], processor.tokenizer.decode
    assert ids.tolist() == list(reference_ids(processor, messages))
    assert decode(ids[document["loss_mask"]]) == "Left.<|im_end|>Same.<|im_end|>"
    inside = np.zeros(len(ids), bool)
    for start, stop in np.reshape(document["media_spans"], (3, 2)):
        inside[start:stop] = True
    outside = re.sub(r"\n|<\|vision_\w+\|>", "", decode(ids[~inside]))
    assert outside.count("userWhich?") == 1
    assert "And  now?" in outside
    assert [Image.open(io.BytesIO(content)).tobytes() for content in store.media(0)] == [i.tobytes() for i in images]


@pytest.mark.parametrize("longest", [16, 32, 37, 40])
def test_pictures_of_any_shape_have_as_many_tiles_as_the_processor_cuts(prepare, longest):
    processor = copy.deepcopy(processor_of("idefics3"))
    processor.image_processor = hf.Idefics3ImageProcessorPil(
        size={"longest_edge": longest}, max_image_size={"longest_edge": 16}
    )
    sizes = [size for side in (1, 3, *range(8, 61, 4)) for size in ((side, 60), (60, side))]
    records = [chat(parts(picture(0, *size), "Who?"), parts("Me.")) for size in sizes]
    for document, record in zip(prepare(records, processor=processor), records, strict=True):
        assert document["input_ids"].tolist() == list(reference_ids(processor, record["messages"]))


def test_the_bos_is_added_as_the_processor_adds_it(prepare):
    processor = copy.deepcopy(processor_of("llava"))
    bos = ("<pad>", processor.tokenizer.pad_token_id)
    processor.tokenizer.bos_token = "<pad>"
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<pad> $A", special_tokens=[bos])
    record = chat(parts(picture(0), "Who?"), parts("Me."))
    for document in prepare([record, record], processor=processor):
        assert document["input_ids"].tolist() == list(reference_ids(processor, record["messages"]))
        assert document["input_ids"][0] == bos[1]


@pytest.mark.slow
def test_the_demo_has_smolvlms_ids(prepare, shared_data):
    processor, folder = hub_processor(SMOLVLM), shared_data / "media"
    store = prepare(folder / "mllm_demo.json", processor=processor)
    record = json.loads((folder / "mllm_demo.json").read_text())[0]
    image, (first, reply, second, last) = Image.open(folder / record["images"][0]), record["messages"]
    messages = [
        first | {"content": parts(image, first["content"].removeprefix("<image>"))},
        reply | {"content": parts(reply["content"])},
        second | {"content": parts(second["content"].removesuffix("<image>"), image)},
        last | {"content": parts(last["content"])},
    ]
    assert store[0]["input_ids"].tolist() == list(reference_ids(processor, messages))
    assert len(store) == 6
    assert stored_bytes(store.path) == sum(path.stat().st_size for path in folder.glob("mllm_demo_data/*.jpg"))


def test_every_spelling_of_an_image_gives_one_document(prepare, tmp_path):
    text, encoded = {"type": "text", "text": "Who?"}, base64.b64encode(A).decode()
    url = f"data:image/png;base64,{encoded}"
    spellings = [
        {"type": "image", "image": "pictures/a.png"},
        {"type": "image", "path": str(tmp_path / "data/pictures/a.png")},
        {"image": f"file://{tmp_path}/data/pictures/a.png"},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"inlineData": {"mimeType": "image/png", "data": encoded}},
    ]
    records = [chat([part, text]) for part in spellings]
    records += [chat(images=[cell]) for cell in ("pictures/a.png", "pictures\\a.png", url, encoded)]
    records += [chat(question, images="pictures/a.png") for question in ("Who?", [{"type": "image"}, text])]
    records += [{"messages": json.dumps(records[0]["messages"])}]
    store = prepare(write(tmp_path / "data", {"chats.jsonl": records, "pictures/a.png": A}))
    assert len(store) == len(records) and len(store.deduplicate()) == 1
    assert store.media(0) == [A] and stored_bytes(store.path) == len(A)


def test_datasets_parquet_and_tars_give_the_files_bytes(prepare, tmp_path):
    import datasets

    rows = [chat(images=[{"bytes": content, "path": None}]) for content in (A, B)]
    dataset = datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image()])
    dataset.to_parquet(tmp_path / "chats.parquet")
    with tarfile.open(tmp_path / "chats.tar", "w") as archive:
        for name, content in (("0.png", A), ("0.json", None), ("1.png", B), ("1.json", None)):
            (member := tarfile.TarInfo(name)).size = len(content := content or json.dumps(chat()).encode())
            archive.addfile(member, io.BytesIO(content))
    inputs = [dataset, tmp_path / "chats.parquet", tmp_path / "chats.tar"]
    stores = [prepare(given, f"out{number}") for number, given in enumerate(inputs)]
    assert [all_media(store) for store in stores] == [[[A], [B]]] * 3
    assert len({store.fingerprint for store in stores}) == 1
    assert isinstance(dataset[0]["images"][0], Image.Image)


def test_pairs_and_prompts_have_their_pictures(prepare):
    decode = tokenizer_of("llava").decode
    record = {"prompt": "Who?", "chosen": "Me.", "rejected": "Nobody.", "pic": A}
    [pair] = prepare([record], columns={"images": "pic"})
    assert pair["chosen_media_spans"] == pair["rejected_media_spans"] == [6, 10]
    assert decode(pair["rejected_input_ids"][pair["rejected_loss_mask"]]) == "Nobody.<|im_end|>"
    [prompt] = prepare([chat(images=[A])], "prompts", schema="prompt")
    assert decode(prompt["prompt_input_ids"]).endswith("<image>\nWho?<|im_end|>\n<|im_start|>assistant\n")
    assert prompt["prompt_media_spans"] == [6, 10] and prompt["media"] == pair["media"]


def test_a_reply_to_a_picture_may_have_a_weight(prepare):
    record = chat(parts(A, "Who?"))
    record["messages"][1]["weight"] = 0.5
    [document] = prepare([record])
    assert document["loss_weights"][document["loss_mask"]].tolist() == [0.5] * 4


def test_image_tokens_are_no_targets_and_spelled_tokens_stay_text(prepare):
    image_id = tokenizer_of("llava").convert_tokens_to_ids("<image>")
    [document] = prepare([chat("<pad><image>", "An <image> tag.", images=[A])], supervise="all")
    assert np.flatnonzero(document["input_ids"] == image_id).tolist() == [11, 12, 13, 14]
    assert np.flatnonzero(~document["loss_mask"]).tolist() == [11, 12, 13, 14]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat(images=["gone.png"]), "'gone.png' is missing"),
        (chat(images=["cut.png"]), "'cut.png' is damaged or cut short"),
        (chat(images=["chats.jsonl"]), "no image of a known format"),
        (chat(images=["."]), "no regular file"),
        (chat(images=[None]), "is missing"),
        (chat("<image><image>", images=["b.png"]), "2 <image> marks for 1 image"),
        (chat(images=["a.png", "b.png"]), "1 <image> mark for 2 images"),
        (chat(), "1 <image> mark for 0 images"),
        (chat("Draw.", [{"type": "image", "image": "b.png"}]), "a reply that holds an image"),
        (chat([{"type": "video", "video": "a.mp4"}]), "holds 'video'"),
        (chat([{"type": "input_audio", "input_audio": {"data": ""}}]), "holds 'input_audio'"),
    ],
)
def test_faults_are_bad_records(prepare, tmp_path, record, reason):
    files = {"chats.jsonl": [chat(images=["a.png"]), record], "a.png": A, "b.png": B, "cut.png": A[:999]}
    path = write(tmp_path / "data", files)
    with pytest.raises(bw.InputError, match=f"line 2: .*{reason}"):
        prepare(path)
    store = prepare(path, on_error="skip")
    assert all_media(store) == [[A]] and stored_bytes(store.path) == len(A)


@pytest.mark.parametrize("record", [chat(images=["a.png"]), chat([{"type": "image", "image": "a.png"}])])
def test_without_a_processor_the_error_names_it(tmp_path, record):
    with pytest.raises(bw.InputError, match="processor"):
        bw.prepare([record], tmp_path, tokenizer=tokenizer_of("qwen2_vl"), workers=1)


@pytest.mark.parametrize("place", ["../other/a.png", "link.png", "{}/other/a.png", "file://{}/other/a.png"])
def test_a_path_stays_in_the_datas_folder_unless_more_is_allowed(prepare, tmp_path, place):
    record = chat(images=[place.format(tmp_path)])
    path = write(tmp_path, {"data/chats.jsonl": [record], "other/a.png": A})
    (tmp_path / "data/link.png").symlink_to(tmp_path / "other/a.png")
    with pytest.raises(bw.InputError, match=rf"media_roots=\['{tmp_path}/other'\]"):
        prepare(path)
    assert prepare(path, media_roots=[tmp_path / "other"]).media(0) == [A]
    assert prepare([chat(images=[tmp_path / "data/link.png"])], "of-the-program").media(0) == [A]


def test_relative_paths_are_looked_for_in_the_roots(prepare, tmp_path):
    path = write(tmp_path, {"data/chats.jsonl": [chat(images=["train/a.png"])], "coco/train/a.png": A})
    assert prepare(path, media_roots=[tmp_path / "coco"]).media(0) == [A]


def test_a_url_is_fetched_only_below_a_root(prepare, tmp_path):
    write(tmp_path / "site", {"open/a.png": A, "opened/b.png": B})
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path != "/open/moved.png":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/opened/b.png")
            return self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        names = ["open/a.png", "opened/b.png", "open/../opened/b.png", "open/moved.png", "open/gone.png"]
        records = [chat(images=[f"{site}/{name}"]) for name in names]
        with pytest.raises(bw.InputError, match=rf"media_roots=\['{site}/'\]"):
            prepare(records)
        assert requests == []
        store = prepare(records, media_roots=[f"{site}/open"], on_error="skip")
        server.shutdown()
    assert all_media(store) == [[A]] and requests == ["/open/a.png", "/open/moved.png", "/open/gone.png"]


def test_paths_in_an_archive_stay_in_it(prepare, tmp_path):
    records = [chat(images=[name]) for name in ("a.png", "more/b.png", "../a.png")]
    write(tmp_path, {"data/chats.jsonl": records, "data/a.png": A, "data/more/b.png": B, "a.png": C})
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "data")
    assert all_media(prepare(archive, on_error="skip")) == [[A], [B]]


def test_paths_beside_a_url_stay_in_its_folder(prepare, tmp_path):
    import fsspec

    root, records = f"memory://{tmp_path.name}", [chat(images=[name]) for name in ("a.png", "../b.png")]
    lines = "\n".join(map(json.dumps, records)).encode()
    fsspec.filesystem("memory").pipe({f"{root}/data/chats.jsonl": lines, f"{root}/data/a.png": A, f"{root}/b.png": B})
    with pytest.raises(bw.InputError, match=rf"line 2: .*media_roots=\['{root}/'\]"):
        prepare(f"{root}/data/chats.jsonl")
    assert all_media(prepare(f"{root}/data/chats.jsonl", media_roots=[root])) == [[A], [B]]


@pytest.fixture
def many(tmp_path):
    records = [chat(answer=f"No. {n}.", images=[f"{n % 10}.png"]) for n in range(30)]
    return write(tmp_path / "data", {"chats.jsonl": records} | {f"{n}.png": png(picture(n)) for n in range(10)})


def test_each_picture_is_stored_once_and_goes_wherever_the_store_goes(prepare, tmp_path, many):
    store, contents = prepare(many, part_bytes=500), [[png(picture(n % 10))] for n in range(30)]
    assert store.fingerprint == prepare(many, "one-part").fingerprint
    shutil.rmtree(many.parent)
    assert stored_bytes(store.path) == sum(len(content) for [content] in contents[:10])
    text = bw.prepare([chat("Hi")], tmp_path / "text", tokenizer=processor_of("llava"), workers=1, quiet=True)
    view = bw.concat([store[3:5], text, store.select([13])])
    for name, each, expected in (("whole", store, contents), ("view", view, [*contents[3:5], [], contents[3]])):
        bw.copy(each, url := f"memory://{tmp_path.name}/{name}")
        bw.copy(each, url)
        for copied in (each, bw.open(url), bw.open(url, stream=True)):
            copied.verify()
            assert all_media(copied) == expected and copied.fingerprint == each.fingerprint
    with pytest.raises(bw.ArgumentError, match="pictures or sound"):
        bw.export(store, tmp_path / "export", format="parquet")
    with next(store.path.glob("*/media-*.bin")).open("r+b") as pack:
        pack.write(b"x")
    for read in (bw.Store.verify, all_media):
        with pytest.raises(bw.StoreError, match="checksum"):
            read(bw.open(store.path))


@pytest.mark.slow
def test_workers_make_the_same_store(prepare, many):
    assert prepare(many, part_bytes=500, workers=2).fingerprint == prepare(many, "alone").fingerprint


@pytest.mark.slow
def test_opened_images_reach_workers_as_their_files(prepare):
    records = [{"image": Image.open(io.BytesIO(content)), "label": 0} for content in (A, A[:999], B)]
    options = {"processor": VIT, "part_bytes": 100, "workers": 2, "on_error": "skip"}
    assert all_media(prepare(records, **options)) == [[A], [B]]
    with pytest.raises(bw.InputError, match="workers=1"):  # A transform is given the images themselves.
        prepare(records, "transformed", transform=dict, **options)
    assert len(prepare(records, "transformed", transform=dict, **options | {"workers": 1})) == 2


KILLED_JOB = """
import os, signal, sys
import batchwright as bw
from batchwright._engine.media.processors import restored
def transform(record):
    if record["label"] == 25 and os.path.exists(sys.argv[2]):  # Not while the first records are sampled.
        os.kill(os.getpid(), signal.SIGKILL)
    return record
vit = restored(sys.argv[3])  # Importing transformers would take longer than the job.
options = {"part_bytes": 300, "workers": 1, "transform_version": "1"}
bw.prepare(*sys.argv[1:3], processor=vit, transform=transform, **options)
"""


@pytest.mark.slow
def test_a_killed_job_resumes(prepare, tmp_path, many):
    path = write(many.parent, {"labels.jsonl": [{"image": f"{n % 10}.png", "label": n} for n in range(30)]})
    job = [sys.executable, "-c", KILLED_JOB, path, tmp_path / "out", load_processor(VIT).spec]
    assert subprocess.run(job, timeout=300).returncode == -9
    finished = {file.name for file in tmp_path.glob("out/*/media-*.bin")}
    store = prepare(path, processor=VIT, part_bytes=300, transform=dict, transform_version="1")
    store.verify()
    assert all_media(store) == [[png(picture(n % 10))] for n in range(30)]
    assert stored_bytes(store.path) == sum(len(png(picture(n))) for n in range(10))
    assert finished & {file.name for file in tmp_path.glob("out/*/media-*.bin")}


def test_a_job_resumes_with_its_pictures_as_they_are_now(prepare, many):
    many.write_text(many.read_text() + json.dumps(chat(images=["last.png"])))
    with pytest.raises(bw.InputError, match="missing"):
        prepare(many, part_bytes=500)
    write(many.parent, {"last.png": A, "1.png": C})
    store = prepare(many, part_bytes=500)
    assert store.fingerprint == prepare(many, "fresh").fingerprint and store.media(1) == [C]
    store.verify()


def test_an_update_follows_new_files_and_changed_pictures(prepare, many):
    fingerprint = prepare(many.parent, part_bytes=500).fingerprint
    (many.parent / "4.png").touch()
    (many.parent / "5.png").unlink()
    assert prepare(many.parent).fingerprint == fingerprint
    write(many.parent, {"0.png": (new := png(picture(99))), "5.png": png(picture(5))})
    with pytest.raises(bw.StoreError, match="inputs have changed"):
        prepare(many.parent)
    write(many.parent, {"more.jsonl": [chat(images=["7.png"])]})
    store, fresh = prepare(many.parent, update=True), prepare(many.parent, "fresh")
    assert store.media(10) == [new] and all_media(store) == all_media(fresh)
    assert stored_bytes(store.path) == stored_bytes(fresh.path)


def test_split_keeps_equal_pictures_on_one_side(prepare):
    pictures = [png(picture(n, 8, 8)) for n in range(20)]
    records = [chat(f"<image>{n}?", images=[pictures[n % 20]]) for n in range(60)]
    store = prepare(records + [chat("<image><image>", images=pictures[n : n + 2]) for n in range(0, 20, 2)])
    for seed in range(4):
        train, held = ({key for document in side for key in document["media"]} for side in store.split(20, seed=seed))
        assert train and held and not train & held


def test_a_folder_of_classes(prepare, tmp_path):
    files = {"10/a.png": A, "2/b.PNG": B, "None, really/c.png": C, "README.md": b"Hi"}
    write(tmp_path / "photos", files)
    store = prepare(tmp_path / "photos", processor=VIT)
    assert store.label_names == ("10", "2", "None, really") == tuple(document["label"] for document in store)
    assert all_media(store) == [[A], [B], [C]]
    write(tmp_path, {"photos/3/c.png": C, "elsewhere/a.png": A})
    assert prepare(tmp_path / "photos", processor=VIT, update=True).label_names == ("10", "2", "None, really", "3")
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(bw.InputError, match="media_roots"):
        prepare(tmp_path / "photos", "linked", VIT)
    write(tmp_path, {"photos/cover.png": A})
    with pytest.raises(bw.InputError, match="another depth"):
        prepare(tmp_path / "photos", "covered", VIT)


def test_a_folder_with_two_splits_is_refused(prepare, tmp_path):
    write(tmp_path / "photos", {f"{side}/{name}/a.png": A for side in ("train", "val") for name in ("cat", "dog")})
    with pytest.raises(bw.InputError, match="held-out"):
        prepare(tmp_path / "photos", processor=VIT)
    assert prepare(tmp_path / "photos/train", processor=VIT).label_names == ("cat", "dog")


def test_a_table_of_pictures(prepare, tmp_path):
    write(tmp_path / "photos", {"metadata.csv": b"file_name,label\na.png,dog\nb.webp,cat\n", "a.png": A, "b.webp": B})
    store = prepare(tmp_path / "photos", processor=VIT, schema="image_classification")
    assert [document["label"] for document in store] == ["dog", "cat"] and all_media(store) == [[A], [B]]
    rows = [{"image": {"bytes": A, "path": "a.png"}, "image_file_path": "/gone/a.png", "labels": 1}]
    assert prepare(rows, "embedded", VIT).media(0) == [A]


@pytest.mark.slow
def test_transcripts_have_whispers_ids(prepare, tmp_path):
    import datasets

    processor, folder = hub_processor(WHISPER), tmp_path / "clips"
    rows = "file_name,transcription\na.wav,Hello there.\nlong.flac,Too long\na.wav," + "word " * 500
    write(folder, {"metadata.csv": rows.encode()})
    soundfile.write(folder / "a.wav", np.zeros(800), 8000)
    soundfile.write(folder / "long.flac", np.zeros(8000 * 31), 8000)
    store = prepare(folder, processor=WHISPER, on_error="skip")
    assert [document["input_ids"].tolist() for document in store] == [processor.tokenizer("Hello there.").input_ids[1:]]
    assert store.media(0) == [(folder / "a.wav").read_bytes()]
    long_clip, long_text = (bad.reason for bad in store.skipped())
    assert "limit is 30 s" in long_clip and "takes 448" in long_text
    columns = {"audio": [{"bytes": store.media(0)[0], "path": None}], "sentence": ["Hello there."]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())
    assert prepare(dataset, "dataset", processor).fingerprint == store.fingerprint
