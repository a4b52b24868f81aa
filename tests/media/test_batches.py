"""From a store with pictures or sound to the model."""

import copy
import io
import json
import re
import runpy
import subprocess
import sys
import tracemalloc
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import ImageOps
from support import ROOT
from support.vision import (
    FAMILIES,
    SMOLVLM,
    VIT,
    WHISPER,
    hub_processor,
    model_of,
    picture,
    png,
    processor_of,
    reference_of,
    tokenizer_of,
)

import batchwright as bw
from batchwright.calibration import collect_covariance, sample_documents, sample_windows
from batchwright.samples import RowSamples

# Each chat's question: texts, and the sizes of pictures.
QUESTIONS = [
    [(40, 56), "Who?"],
    ["Tell me what this is: ", (64, 32)],
    ["No picture."],
    ["A", (16, 16), "or", (32, 48), "?"],
    ["And here ", (48, 48)],
]


def question(number):
    parts = [
        {"type": "text", "text": part} if type(part) is str else {"type": "image", "image": picture(number + at, *part)}
        for at, part in enumerate(QUESTIONS[number])
    ]
    return [{"role": "user", "content": parts}]


def answer(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


def chat(number):
    return question(number) + answer("Yes, " * number + "it is.")


def pictures_of(messages):
    return [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]


def by_its_processor(family, messages):
    processor, images = reference_of(family), pictures_of(messages)
    text = processor.apply_chat_template(messages)
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return lambda records, **options: bw.prepare(records, tmp_path_factory.mktemp("media") / "s", workers=1, **options)


@pytest.fixture(scope="module")
def chats(prepared):
    records = [{"messages": chat(number)} for number in range(len(QUESTIONS))]
    return cache(lambda family: prepared(records, processor=processor_of(family)))


@pytest.fixture(scope="module")
def photos(prepared):
    records = [{"image": png(picture(n)), "label": ("cat", "dog", "ant")[n % 3]} for n in range(5)]
    processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    return prepared(records, processor=processor, schema="image_classification")


def vit(**settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **sizes, **settings)).eval()


def assert_same(first, second):
    assert len(first) == len(second)
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_and_padded_logits_are_those_of_each_chat_alone(family, chats):
    model, store = model_of(family), chats(family)
    alone = [model(**by_its_processor(family, chat(number))).logits[0] for number in range(len(store))]
    for rows in bw.pack(store, 3 * int(store.lengths().max())), bw.pad(store), bw.pad(store, side="left"):
        batch = bw.Loader(rows, 6, model=model, with_ids=True)[0]
        documents, _ = batch.pop("document_ids"), batch.pop("source_ids")
        logits = model(**batch).logits
        for number, wanted in enumerate(alone):
            torch.testing.assert_close(logits[documents == number], wanted, atol=2e-4, rtol=0)
        assert not (batch["labels"] == model.config.image_token_id).any()


@pytest.mark.slow
def test_ids_and_pixels_are_those_of_smolvlms_processor(prepared):
    processor = hub_processor(SMOLVLM)
    messages = chat(1)
    batch = bw.Loader(bw.pad(prepared([{"messages": messages}], processor=SMOLVLM)), 1)[0]
    wanted = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="np")
    assert wanted["pixel_attention_mask"].all()
    for key in ("input_ids", "pixel_values"):
        np.testing.assert_array_equal(batch[key], wanted[key], strict=True)


@pytest.mark.slow
def test_pixels_are_those_of_vits_processor(prepared):
    images = [picture(0, 300, 200), picture(1)]
    store = prepared([{"image": png(one), "label": 1} for one in images], processor=VIT, schema="image_classification")
    batch = bw.Loader(bw.pad(store), 3, shuffle=False)[0]
    wanted = hf.AutoImageProcessor.from_pretrained(VIT)(images, return_tensors="np").pixel_values
    np.testing.assert_array_equal(batch["pixel_values"][:2], wanted, strict=True)
    assert batch.keys() == {"pixel_values", "labels", "label_mask", "row_mask"}
    assert batch["labels"].tolist() == [1, 1, -100]
    assert not batch["pixel_values"][2].any()


@pytest.mark.slow
def test_whisper_gets_its_processors_features_and_labels(prepared):
    processor, texts, records = hub_processor(WHISPER), ["one", "two and a half", "three"], []
    clips = [np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32) for size in (900, 31_700, 479_900)]
    for samples, text in zip(clips, texts, strict=True):
        soundfile.write(file := io.BytesIO(), samples, 16_000, "FLOAT", format="WAV")
        records.append({"audio": file.getvalue(), "text": text})
    store = prepared(records, processor=processor, schema="transcription")
    sizes = {"d_model": 6, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 6, "decoder_ffn_dim": 6}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = hf.WhisperForConditionalGeneration(hf.AutoConfig.from_pretrained(WHISPER, **sizes, **heads)).eval()

    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    ids = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = ids.input_ids.masked_fill(ids.attention_mask == 0, -100)[:, 1:]
    batch = bw.Loader(bw.pad(store), 4, shuffle=False, model=model)[0]
    torch.testing.assert_close(batch["input_features"], features, atol=1e-6, rtol=0)
    assert torch.equal(batch["labels"], labels)
    assert bw.Loader(bw.pad(store), 1, shift=True)[0]["decoder_input_ids"][0, 0] == model.config.decoder_start_token_id
    with torch.no_grad():
        ranks = [bw.Loader(bw.pad(store), 4, model=model, rank=rank, world_size=4) for rank in range(4)]
        mean = sum(loader.loss(model, loader[0]) for loader in ranks) / 4
        torch.testing.assert_close(mean, model(input_features=features, labels=labels).loss)
    bw.show(bw.pad(store), file=(printed := io.StringIO()))
    assert "with a clip" in printed.getvalue()
    assert "two and a half" in printed.getvalue()
    assert sample_documents(store, 2).batches()[0].keys() == {"input_features", "labels"}
    with pytest.raises(bw.ArgumentError, match="whole text"):
        bw.Loader(bw.pack(store, 64), 1)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3"])
@torch.no_grad()
def test_the_loss_is_the_same_on_any_ranks_and_in_micro_batches(family, chats):
    model, rows = model_of(family), bw.pack(chats(family), 256)
    whole = bw.Loader(rows, 8, model=model)
    assert len(rows) < 6  # So the last rank has only filler.
    ranks = [bw.Loader(rows, 8, model=model, rank=rank, world_size=4, micro_batch_size=1) for rank in range(4)]
    shares = [loader.loss(model, batch) for loader in ranks for batch in loader[0]]
    torch.testing.assert_close(sum(shares) / 4, whole.loss(model, whole[0]))


def test_pictures_are_classified_by_the_models_own_numbers(photos):
    model = vit(id2label={0: "dog", 1: "ant", 2: "cat"})
    whole = bw.Loader(bw.pad(photos), 8, shuffle=False, model=model)
    assert whole[0]["labels"].tolist() == [2, 0, 1, 2, 0]
    ranks = [bw.Loader(bw.pad(photos), 8, model=model, rank=rank, world_size=4) for rank in range(4)]
    torch.testing.assert_close(sum(loader.loss(model, loader[0]) for loader in ranks) / 4, model(**whole[0]).loss)
    assert RowSamples(bw.pad(photos))[0]["pixel_values"].shape == (3, 16, 16)
    assert sample_documents(photos, 2).batches(labels=True)[0].keys() == {"pixel_values", "labels"}


def test_a_model_that_would_not_see_the_pictures_is_refused(chats, photos):
    with pytest.raises(bw.ArgumentError, match="takes no pictures"):
        bw.Loader(bw.pad(chats("llava")), 1, model=model_of("llava").config.text_config)
    with pytest.raises(bw.ArgumentError, match="does not classify pictures"):
        bw.Loader(bw.pad(photos), 1, model=model_of("llava"))
    with pytest.raises(bw.ArgumentError, match="sliding window"):
        bw.Loader(bw.pack(chats("gemma3"), 200), 1, model="unchecked", format="transformers")[0]


def test_another_processor_is_refused_by_name(prepared):
    processor = hf.CLIPProcessor(hf.CLIPImageProcessorPil(), tokenizer_of("llava"))
    with pytest.raises(bw.ArgumentError, match="CLIPProcessor, which is not supported"):
        prepared([{"messages": chat(0)}], processor=processor)
    with pytest.raises(bw.ArgumentError, match="CLIPImageProcessorPil does not give every picture"):
        prepared([{"image": png(picture(0)), "label": 0}], processor=hf.CLIPImageProcessorPil(do_center_crop=False))
    qwen = copy.deepcopy(reference_of("qwen2_vl"))
    qwen.image_processor.do_resize = False
    with pytest.raises(bw.ArgumentError, match="give it do_resize=True"):
        prepared([{"messages": chat(0)}], processor=qwen)
    with pytest.raises(bw.ArgumentError, match="cannot keep Mine"):
        prepared(
            [{"image": png(picture(0)), "label": 0}],
            processor=type("Mine", (hf.ViTImageProcessorPil,), {"__module__": __name__})(),
        )


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("keep", ["start", "end"])
def test_no_cut_falls_inside_a_picture(keep, chats):
    store, refused = chats("llava"), 0
    token = tokenizer_of("llava").image_token_id
    for length in range(6, 50):
        plans = [lambda plan=plan: plan(store, length, overflow="truncate", keep=keep) for plan in (bw.pack, bw.pad)]  # noqa: B023
        for plan in (*plans, lambda: bw.pad(store, length, overflow="split"), lambda: bw.windows(store, length)):  # noqa: B023
            try:
                rows = plan()
            except bw.ArgumentError as error:
                assert "would cut a picture" in str(error)
                assert plan not in plans
                refused += 1
                continue
            batch = bw.Loader(rows, len(rows))[0]
            assert (batch["input_ids"] == token).sum() == 4 * len(batch.get("pixel_values", ()))
            assert not ((batch["input_ids"] == token).sum(1) % 4).any()
            assert (batch["segment_ids"] > 0).sum() == rows.stats["tokens"]
    assert 0 < refused < 88
    with pytest.raises(bw.ArgumentError, match="best_fit"):
        bw.pack(store, 200, method="concat")


@torch.no_grad()
def test_both_sides_of_pairs_and_prompts_get_their_pictures(prepared):
    family, numbers = "qwen2_vl", [0, 2, 3]
    model, sides = model_of(family), {"chosen": answer("Yes."), "rejected": answer("No, never.")}
    store = prepared([{"prompt": question(number), **sides} for number in numbers], processor=processor_of(family))
    found = []
    for rows, size in (bw.pad(store), 1), (bw.pad(store), 4), (bw.pack(store, 600), 1):
        loader = bw.Loader(rows, size, shuffle=False, model=model)
        scores = [torch.stack(bw.pair_log_probs(model(**batch).logits, batch)) for batch in loader]
        found.append(torch.cat(scores, 1).sort().values)
    torch.testing.assert_close(found[1:], found[:1] * 2)

    store = prepared([{"prompt": question(n)} for n in numbers], processor=processor_of(family), schema="prompt")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    together, alone = (
        torch.cat([model.generate(**batch, **options)[:, -3:] for batch in loader])
        for loader in (bw.Loader(bw.pad(store), size, shuffle=False, model=model) for size in (4, 1))
    )
    assert torch.equal(together, alone)


def test_image_chats_mix_with_text_in_every_format(chats, prepared):
    texts = prepared([{"text": "Plain text. " * 9}] * 4, tokenizer=tokenizer_of("llava"))
    run = bw.mix(
        {"a": bw.pack(texts, 128), "b": bw.pack(chats("llava").select([4, 0, 3]), 128)}, weights={"a": 1, "b": 1}
    )
    batch = bw.Loader(run, 4, steps=1)[0]
    assert (batch["input_ids"] == tokenizer_of("llava").image_token_id).sum() == 4 * len(batch["pixel_values"]) > 0
    for format in ("torch", "jax"):
        other = bw.Loader(run, 4, steps=1, format=format)[0]
        assert_same([{key: np.asarray(value) for key, value in other.items()}], [batch])


def jitter(image, generator):
    return ImageOps.mirror(image).rotate(generator.uniform(0, 90))


def test_a_transform_follows_from_seed_epoch_and_document(photos):
    def loader(**options):
        return bw.Loader(bw.pad(photos), 10, steps=3, shuffle=False, transform_image=jitter, **options)

    whole = list(loader())
    pixels = np.concatenate([batch["pixel_values"] for batch in whole])
    assert len(np.unique(pixels, axis=0)) == 30
    assert not np.array_equal(loader(seed=1)[0]["pixel_values"], pixels[:10])
    (first := loader()).seek(2)
    for rank in range(2):
        (resumed := loader(rank=rank, world_size=2)).load_state_dict(first.state_dict())
        np.testing.assert_array_equal([batch["pixel_values"] for batch in resumed], [pixels[20 + 5 * rank :][:5]])


def test_a_rank_decodes_only_its_own_pictures(chats):
    seen = []
    loader = bw.Loader(
        bw.pad(chats("llava")), 4, shuffle=False, rank=1, world_size=2, with_num_targets=True,
        transform_image=lambda image, _: seen.append(image.size) or image,
    )  # fmt: skip
    loader[0]
    assert seen == [(16, 16), (48, 32)]


def test_a_transform_that_does_not_fit_is_refused(chats):
    rows = bw.pad(chats("qwen2_vl"))
    with pytest.raises(bw.ArgumentError, match=r"resize\(image.size\)"):
        bw.Loader(rows, 5, transform_image=lambda image, _: image.crop((0, 0, 9, 9)))[0]
    bw.Loader(rows, 5, transform_image=lambda image, _: image.crop((0, 0, 9, 9)).resize(image.size))[0]
    with pytest.raises(bw.ArgumentError, match="a PIL image and a NumPy generator"):
        bw.Loader(rows, 5, transform_image=lambda image: image)
    with pytest.raises(bw.ArgumentError, match="has none"):
        bw.Loader(bw.pad(bw.from_tokens([[1]])), 1, transform_image=jitter)


@pytest.mark.slow
def test_workers_and_streaming_give_the_same_batches(chats):
    store, options = (
        chats("qwen2_vl"),
        {"steps": 4, "transform_image": lambda image, rng: image.rotate(rng.random() * 90)},
    )
    wanted = list(bw.Loader(bw.pack(store, 160), 2, **options))
    assert_same(list(bw.Loader(bw.pack(store, 160), 2, workers=1, **options)), wanted)
    bw.copy(store, "memory://image-chats")
    assert_same(list(bw.Loader(bw.pack(bw.open("memory://image-chats", stream=True), 160), 2, **options)), wanted)


def test_memory_stays_flat_over_an_epoch(prepared):
    records = [{"image": png(picture(number, 64, 64)), "label": number % 2} for number in range(300)]
    processor = hf.ViTImageProcessorPil(size={"height": 64, "width": 64})
    loader = bw.Loader(bw.pad(prepared(records, processor=processor, schema="image_classification")), 2)
    loader[0]
    tracemalloc.start()
    try:
        used = [tracemalloc.get_traced_memory()[0] for _ in loader]
    finally:
        tracemalloc.stop()
    assert max(used) - used[0] < sum(len(record["image"]) for record in records) / 10


def test_show_marks_pictures_and_report_has_thumbnails(chats, photos, tmp_path):
    for data in chats("llava"), bw.pack(chats("llava"), 400), bw.Loader(bw.pad(chats("llava")), 5):
        bw.show(data, [3] if isinstance(data, bw.Store) else [0], file=(printed := io.StringIO()))
        assert "A⟪image: 4 tokens⟫↵\n│ or⟪image: 4 tokens⟫" in printed.getvalue()
    bw.show(bw.pad(photos), [0], file=(printed := io.StringIO()))
    assert re.search("label 'cat'.*\n│ ⟪image⟫", printed.getvalue())
    for store in chats("llava"), photos:
        bw.report(store, 128, tmp_path / "page.html")
        assert 'src="data:image/jpeg;base64,' in (tmp_path / "page.html").read_text()


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@torch.no_grad()
def test_samples_and_calibration_keep_the_pictures(chats):
    store, model = chats("qwen2_vl"), model_of("qwen2_vl")
    wanted = by_its_processor("qwen2_vl", chat(3))
    assert torch.equal(RowSamples(bw.pad(store))[3]["pixel_values"], wanted["pixel_values"])
    [batch] = sample_documents(store.select([3]), 1).batches()
    torch.testing.assert_close(model(**batch).logits, model(**wanted).logits)
    [batch] = sample_documents(store.select([3]), 1, max_length=len(store[3]["input_ids"]) - 9, keep="end").batches()
    assert torch.equal(batch["image_grid_thw"], wanted["image_grid_thw"][1:])
    model(**batch)
    with pytest.raises(bw.ArgumentError, match="sample_documents"):
        sample_windows(store, 1, 8)
    layer = "model.language_model.layers.1.mlp.up_proj"
    of_set, of_loader = (
        collect_covariance(model, rows, layers=[layer])[layer]
        for rows in (sample_documents(store, None), bw.Loader(bw.pad(store), 4))
    )
    torch.testing.assert_close(of_set.second_moment, of_loader.second_moment)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chats", "photos"])
def test_trainer_trains_and_evaluates(kind, chats, photos, tmp_path):
    from batchwright.trainer import Trainer

    model, rows = (vit(num_labels=3), bw.pad(photos))
    if kind == "chats":
        model, rows = model_of("qwen2_vl"), bw.pack(chats("qwen2_vl"), 160)
    arguments = hf.TrainingArguments(tmp_path, learning_rate=0.01, save_strategy="no", use_cpu=True, report_to=[])
    train = bw.Loader(rows, 4, steps=8, micro_batch_size=2, format="transformers")
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=bw.Loader(rows, 4, format="transformers"))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.95 * before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_trls_trainer_has_the_loaders_loss_on_packed_pictures(family, chats, tmp_path):
    import trl

    from batchwright.trainer import LoaderMixin

    class Trainer(LoaderMixin, trl.SFTTrainer):
        pass

    model = model_of(family)
    loader = bw.Loader(bw.pack(chats(family), 512), 1, steps=1, model=model)
    wanted = loader.loss(model, loader[0]).item()
    arguments = trl.SFTConfig(tmp_path, save_strategy="no", use_cpu=True, bf16=False, report_to=[])
    trainer = Trainer(model, arguments, processing_class=tokenizer_of(family), train_dataset=loader)
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_the_example_resumes_on_another_world_size(tmp_path, monkeypatch, capsys):
    """The chats have the form of LLaMA-Factory's mllm_demo.json. Some rows hold no picture."""
    records = []
    for number in range(4):
        picture(number, 90, 120).save(tmp_path / f"{number}.jpg")
        images, text = [f"{number}.jpg"] * (number % 2), "Who are they? " * 6
        turns = {"user": "<image>" * len(images) + text, "assistant": "They play football."}
        records.append({"messages": [{"role": r, "content": c} for r, c in turns.items()], "images": images})
    (tmp_path / "demo.json").write_text(json.dumps(records))

    example = [str(ROOT / "examples/finetune_images.py"), str(tmp_path / "demo.json"), "--shrink", "--length", "64"]
    example += ["--steps", "6", "--work"]

    def losses(printed):
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", printed)}

    def alone(work):
        monkeypatch.setattr(sys, "argv", [*example, str(tmp_path / work)])
        runpy.run_path(example[0])
        return losses(capsys.readouterr().out)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, *example, tmp_path / "parts", "--stop-after", "3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, rest, whole = losses(done.stdout), alone("parts"), alone("whole")
    assert [*first, *rest] == [1, 2, 3, 4, 5, 6]
    assert first | rest == pytest.approx(whole, rel=0.01)
    assert whole[6] < whole[1]
