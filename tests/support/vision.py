"""Processors and tiny random models of each family, for tests of pictures and sound."""

import io
import tempfile
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
import transformers as hf
from PIL import Image

SMOLVLM, VIT, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/vit-base-patch16-224", "openai/whisper-tiny"
FAMILIES = ("idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3")

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'image' %}MARKER"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@cache
def hub_processor(name):
    return hf.AutoProcessor.from_pretrained(name)


def picture(seed, height=40, width=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _tokenizer(**tokens):
    """Of bytes, so that the models' embeddings are small."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>", extra_special_tokens=tokens
    )


@cache
def processor_of(family):
    """What `prepare` is given. Qwen's is a folder, since its class does not load without torchvision."""
    square = {"height": 16, "width": 16}
    if family == "idefics3":
        images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        template = _TEMPLATE.replace("MARKER", "<image>")
        return hf.Idefics3Processor(images, _tokenizer(), image_seq_len=4, chat_template=template)
    if family == "llava":
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        template, tokenizer = _TEMPLATE.replace("MARKER", "<image>\n"), _tokenizer(image_token="<image>")
        return hf.LlavaProcessor(images, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    if family == "gemma3":
        tokenizer = _tokenizer(image_token="<soft>", boi_token="<start_of_image>", eoi_token="<end_of_image>")
        template = _TEMPLATE.replace("MARKER", "<start_of_image>")
        return hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=square), tokenizer, template, image_seq_length=4)
    folder = tempfile.TemporaryDirectory()
    _FOLDERS.append(folder)
    tokenizer = _tokenizer(image_token="<|image_pad|>", start_token="<|vision_start|>", end_token="<|vision_end|>")
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", "<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer.save_pretrained(folder.name)
    images = hf.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096})
    images.processor_class = "Qwen2VLProcessor"
    images.save_pretrained(folder.name)
    return folder.name


_FOLDERS = []


@cache
def reference_of(family):
    """The processor of transformers. Qwen's is made without its part for video, which needs torchvision."""
    if not isinstance(folder := processor_of(family), str):
        return folder
    prefix = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
    kind = getattr(import_module(f"transformers.models.{family}.processing_{family}"), f"{prefix}Processor")
    tokenizer = tokenizer_of(family)
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind(hf.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None, tokenizer.chat_template)


@cache
def tokenizer_of(family):
    processor = processor_of(family)
    return hf.AutoTokenizer.from_pretrained(processor) if isinstance(processor, str) else processor.tokenizer


def model_of(family):
    import torch

    tokenizer = tokenizer_of(family)
    number = tokenizer.convert_tokens_to_ids
    text = _TEXT | {"vocab_size": len(tokenizer), "bos_token_id": None}
    text |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    vision = _VISION | {"image_size": 16, "patch_size": 4}
    if family == "idefics3":
        config = hf.Idefics3Config(
            text_config=text, vision_config=vision, image_token_id=number("<image>"), pad_token_id=text["pad_token_id"]
        )
    elif family == "llava":
        vision |= {"patch_size": 8}
        config = hf.LlavaConfig(
            text_config=text, vision_config=vision, image_token_index=number("<image>"), vision_feature_layer=-1
        )
    elif family == "gemma3":
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        config = hf.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=number("<soft>")
        )
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 8} | {
            "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
            "qwen2_5_vl": {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "window_size": 32},
            "qwen3_vl": {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32},
        }[family]
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16} if family == "qwen3_vl" else {}
        tokens = {"image_token_id": number("<|image_pad|>"), "vision_start_token_id": number("<|vision_start|>")}
        config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **tokens)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for weights in model.parameters():
        if weights.ndim > 1 and not weights.any():  # Gemma's projection begins as zeros, which would hide pictures.
            weights.data.normal_(std=0.2)
    return model
