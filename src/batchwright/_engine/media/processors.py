"""The families of processors: the tokens that stand for a picture, and the tensors that a model makes of it.

`prepare` reduces a processor of transformers to a JSON `spec`, which the store keeps. Both it and the loader work from
that spec, so they agree. A further family is a subclass of `ChatProcessor`, and an entry in `FAMILIES`.
"""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from batchwright._engine.core.collate import rounded_up
from batchwright._engine.core.errors import ArgumentError, MissingExtraError, brief, require
from batchwright._engine.core.features import IDS, TOKEN_TYPES
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array

PIXEL_VALUES, IMAGE_GRID, INPUT_FEATURES = "pixel_values", "image_grid_thw", "input_features"
MEDIA_KEYS = (PIXEL_VALUES, IMAGE_GRID, INPUT_FEATURES)

_EXTRACTOR_BASES = ("BaseImageProcessor", "SequenceFeatureExtractor")
_AS_BYTES = {"do_rescale": False, "do_normalize": False}
_PIXELS_AT_ONCE = 2**16  # So that the indices of a look-up stay in the cache.


class Processor:
    """Makes a model's tensors of pictures or clips. Only a processor from `load_processor` has a `tokenizer`."""

    task: ClassVar[str]
    key: ClassVar[str] = PIXEL_VALUES
    tokenizer: Any = None
    chat_template: str | None = None

    def __init__(self, spec: str) -> None:
        self.spec, saved = spec, json.loads(spec)
        self.settings: dict[str, Any] = saved["settings"]
        self.facts: dict[str, Any] = saved["facts"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the spec, so that a worker imports transformers only if it needs the extractor."""
        return type(self), (self.spec,), {"chat_template": self.chat_template}

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        """Take from a whole processor what the family needs beside its extractor, as JSON."""
        return {}

    @cached_property
    def extractor(self) -> Any:
        """The image processor or feature extractor. A spec comes from a store's files, so it may name nothing else."""
        require("A store with pictures or sound", "vision", "transformers")
        import transformers

        name = json.loads(self.spec)["extractor"]
        kind: Any = getattr(transformers, name, None)
        if not any(base.__name__ in _EXTRACTOR_BASES for base in getattr(kind, "__mro__", ())):
            raise ArgumentError(
                f"The store was prepared with {brief(name)}, which cannot be loaded here. Install the packages that it "
                "was prepared with, or prepare it again."
            )
        return kind.from_dict(copy.deepcopy(self.settings))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} processor {hash_json(self.spec)[:16]}>"

    def tensors(self, decoded: Any) -> dict[str, Array]:
        """Process one picture or clip to a small form, which is cheap to send from a worker. `joined` finishes it."""
        return self._extract(decoded, **({} if self._levels is None else _AS_BYTES))

    def joined(self, parts: Sequence[Mapping[str, Array] | None]) -> dict[str, Array]:
        """Join a batch's tensors along their first axis. None stands for a filler row, which gets zeros."""
        found = [part or self._probe for part in parts]
        tensors = {key: np.concatenate([part[key] for part in found]) for key in found[0]}
        if self._levels is not None:
            tensors[self.key] = _looked_up(self._levels, tensors[self.key])
        tensors[self.key][[row for row, part in enumerate(parts) if part is None]] = 0
        return tensors

    def _extract(self, image: Any, **options: Any) -> dict[str, Array]:
        return {self.key: np.asarray(self.extractor([image], **options)[self.key])}

    @cached_property
    def _probe(self) -> dict[str, Array]:
        return self.tensors(_noise())

    @cached_property
    def _levels(self) -> Array | None:
        """The table of what the extractor makes of each byte in each channel. None if no table gives its pixels."""
        extractor, levels = self.extractor, np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if getattr(extractor, "backend", None) != "pil" or not (extractor.do_rescale and extractor.do_normalize):
            return None
        levels = extractor.rescale(levels, extractor.rescale_factor)
        levels = extractor.normalize(levels, extractor.image_mean, extractor.image_std)[:, 0]
        raw, wanted = (self._extract(_noise(), **options)[self.key] for options in (_AS_BYTES, {}))
        return levels if raw.dtype == np.uint8 and np.array_equal(_looked_up(levels, raw), wanted) else None


def _noise() -> Any:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 256, 3), np.uint8))


def _looked_up(levels: Array, raw: Array) -> Array:
    """Turn bytes into pixels by a table. Each item of `raw` holds its three channels one after another."""
    channels = raw.reshape(len(raw), 3, -1)
    pixels = np.empty(channels.shape, levels.dtype)
    at_once = max(_PIXELS_AT_ONCE // channels.shape[2], 1)
    for first, channel in product(range(0, len(raw), at_once), range(3)):
        part = slice(first, first + at_once), channel
        levels[channel].take(channels[part], out=pixels[part], mode="wrap")
    return pixels.reshape(raw.shape)


class ImageClassifier(Processor):
    """Any image processor that gives all pictures one shape, as ViT's does."""

    task = "image_classification"


class Whisper(Processor):
    task = "transcription"
    key = INPUT_FEATURES
    max_labels = 448

    def __init__(self, spec: str) -> None:
        super().__init__(spec)
        self.sampling_rate: int = self.settings["sampling_rate"]
        self.max_samples: int = self.settings["chunk_length"] * self.sampling_rate

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec,), {"tokenizer": self.tokenizer}  # Workers tokenise transcripts.

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        return {"start_id": whole.tokenizer.prefix_tokens[0]}

    def transcript_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise transcripts, without the first token, which the model adds itself."""
        return [ids[1:] for ids in self.tokenizer(list(texts), split_special_tokens=True)[IDS]]

    def tensors(self, decoded: Any) -> dict[str, Array]:
        """Compute the frames up to the next whole second. Those of the silence after it are all equal."""
        extractor, rate = self.extractor, self.sampling_rate
        length = self.max_samples if extractor.dither else rounded_up(len(decoded) + extractor.n_fft, rate)
        length = min(int(length), self.max_samples)
        return {self.key: extractor(decoded, sampling_rate=rate, max_length=length, return_tensors="np")[self.key]}

    def joined(self, parts: Sequence[Mapping[str, Array] | None]) -> dict[str, Array]:
        features = np.zeros((len(parts), self.extractor.feature_size, self.extractor.nb_max_frames), np.float32)
        for row, part in zip(features, parts, strict=True):
            if part is not None:
                [frames] = part[self.key]
                row[:, : frames.shape[1]], row[:, frames.shape[1] :] = frames, frames[:, -1:]
        return {self.key: features}


class ChatProcessor(Processor):
    """A chat template prints `marker` for each picture, and `placeholder` takes its place."""

    task = "chat"
    type_key: ClassVar[str | None] = None  # Under which the model wants 1 for a picture's tokens, and 0 for text.
    attends_within_images: ClassVar[bool] = False  # Whether a picture's tokens see each other in both directions.

    def __init__(self, spec: str) -> None:
        super().__init__(spec)
        self.marker: str = self.facts.get("marker", self.facts["image_token"])
        self.image_token_id: int = self.facts["image_token_id"]

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        return cls._token_facts(whole, getattr(whole, "image_token", "<image>"))

    @staticmethod
    def _token_facts(whole: Any, token: str) -> dict[str, Any]:
        if (number := whole.tokenizer.get_added_vocab().get(token)) is None:
            raise ArgumentError(f"The processor's tokenizer has no token {token}; use the model's own processor.")
        return {"image_token": token, "image_token_id": number}

    def placeholder(self, height: int, width: int) -> str:
        """The text of the tokens for a picture of that size."""
        raise NotImplementedError

    def positions(self, inputs: Mapping[str, Array]) -> Array:
        """The model's `position_ids`, for a batch that has those of plain text."""
        return inputs["position_ids"]


class Llava(ChatProcessor):
    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        if not whole.patch_size:
            raise ArgumentError("The LlavaProcessor has no patch_size; set it to that of the model's vision_config.")
        tensors = _in_one_shape(whole.image_processor)
        return super().facts_of(whole) | {"tokens": whole.replace_image_token(tensors, 0).count(whole.image_token)}

    def placeholder(self, height: int, width: int) -> str:
        return self.marker * int(self.facts["tokens"])


class Idefics3(ChatProcessor):
    """Idefics3 and SmolVLM, which cut a picture into tiles, and then show it whole."""

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        images = whole.image_processor
        if images.do_image_splitting and not (images.do_resize and 0 < (images.size.get("longest_edge") or 0) <= 4096):
            raise ArgumentError(
                "The processor splits pictures, so give it do_resize=True, and a size with a longest_edge up to 4096."
            )
        return super().facts_of(whole) | {"tokens": whole.image_seq_len}

    def placeholder(self, height: int, width: int) -> str:
        rows, columns = self._grid(height, width)
        border, tile = "<fake_token_around_image>", self.marker * self.facts["tokens"]
        lines = [
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(lines) + f"{border}<global-img>{tile}{border}"

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Count the rows and columns of tiles. The extractor's own count is off unless tiles divide its size."""
        if not self.settings["do_image_splitting"]:
            return 0, 0

        def scaled(height: int, width: int, longest: int) -> tuple[int, int]:
            ratio = width / height
            return (int(longest / ratio), longest) if width >= height else (longest, int(longest * ratio))

        longest, tile = self.settings["size"]["longest_edge"], self.settings["max_image_size"]["longest_edge"]
        height, width = scaled(height, width, longest)
        height, width = (max(side + side % 2 * (side < longest), 1) for side in (height, width))
        rows, columns = (-(-side // tile) for side in scaled(height, width, -(-longest // tile) * tile))
        return (rows, columns) if max(rows, columns) > 1 else (0, 0)

    def _extract(self, image: Any, **options: Any) -> dict[str, Array]:
        # All tiles have one size, so they need no padding, and no mask of it.
        return {self.key: np.asarray(self.extractor([[image]], do_pad=False, **options)[self.key][0])}

    def joined(self, parts: Sequence[Mapping[str, Array] | None]) -> dict[str, Array]:
        return {key: tiles[None] for key, tiles in super().joined(parts).items()}


class QwenVL(ChatProcessor):
    """Qwen2-VL to Qwen3-VL, whose positions have a row for the text, and one each for time, height and width."""

    type_key = "mm_token_type_ids"

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        if not whole.image_processor.do_resize:
            raise ArgumentError("The processor does not resize pictures to whole patches; give it do_resize=True.")
        return cls._token_facts(whole, "<|image_pad|>")

    def placeholder(self, height: int, width: int) -> str:
        patches = self.extractor.get_number_of_image_patches(height, width, {})
        return self.marker * int(patches // self.extractor.merge_size**2)

    def _extract(self, image: Any, **options: Any) -> dict[str, Array]:
        tensors = self.extractor([image], **options)
        return {key: np.asarray(tensors[key]) for key in (self.key, IMAGE_GRID)}

    def positions(self, inputs: Mapping[str, Array]) -> Array:
        text = inputs["position_ids"].reshape(-1, *inputs[IDS].shape)[0]
        rows, places = np.stack([text] * 4), np.argwhere(inputs[self.type_key])
        for _, height, width in inputs[IMAGE_GRID] // self.extractor.merge_size if len(places) else ():
            (row, start), places = places[0], places[height * width :]
            stop = start + height * width
            grid = np.indices((1, height, width)).reshape(3, -1)
            rows[1:, row, start:stop] = rows[1, row, start] + grid
            # For the rest of its document, the picture was only as long as its longer side.
            is_rest = np.logical_and.accumulate(np.diff(text[row, stop - 1 :]) == 1)
            rows[1:, row, stop:] -= is_rest * (height * width - max(height, width))
        return rows


class Gemma3(ChatProcessor):
    type_key = TOKEN_TYPES
    attends_within_images = True

    @classmethod
    def facts_of(cls, whole: Any) -> dict[str, Any]:
        if whole.image_processor.do_pan_and_scan:
            raise ArgumentError("Gemma 3's pan-and-scan is not supported; give the processor do_pan_and_scan=False.")
        texts = {"marker": whole.boi_token, "placeholder": whole.full_image_sequence}
        return cls._token_facts(whole, whole.tokenizer.image_token) | texts

    def placeholder(self, height: int, width: int) -> str:
        return str(self.facts["placeholder"])


# By the names of transformers' classes.
FAMILIES: dict[str, type[Processor]] = {
    "Idefics3Processor": Idefics3,
    "SmolVLMProcessor": Idefics3,
    "LlavaProcessor": Llava,
    "Qwen2VLProcessor": QwenVL,
    "Qwen2_5_VLProcessor": QwenVL,
    "Qwen3VLProcessor": QwenVL,
    "Gemma3Processor": Gemma3,
    "WhisperProcessor": Whisper,
}


def load_processor(given: Any, revision: str | None = None) -> Processor:
    """Load a processor from its name on the Hub or its folder, or wrap one of transformers."""
    if isinstance(given, Processor):
        return given
    if (installed := version("transformers")).startswith("4."):
        # Its classes name no backend, so a store would get other pixels after an upgrade.
        raise MissingExtraError(f"processor needs transformers 5.27, not {installed}. Run pip install -U transformers.")
    whole = _from_pretrained(os.fspath(given), revision) if isinstance(given, str | os.PathLike) else given
    names = [getattr(whole, "processor_class", None), *(kind.__name__ for kind in type(whole).__mro__)]
    if "BaseImageProcessor" in names:
        _in_one_shape(whole)
        return ImageClassifier(_spec_of(ImageClassifier, whole, whole))
    if (family := next((FAMILIES[name] for name in names if name in FAMILIES), None)) is None:
        raise ArgumentError(
            f"processor is a {names[0] or names[1]}, which is not supported. Use one of {', '.join(FAMILIES)} or, to "
            "classify pictures, an image processor."
        )
    processor = family(_spec_of(family, whole, whole.feature_extractor if family is Whisper else whole.image_processor))
    processor.tokenizer = whole.tokenizer
    template = getattr(whole, "chat_template", None) or whole.tokenizer.chat_template
    processor.chat_template = template.get("default") if isinstance(template, dict) else template
    return processor


def _spec_of(family: type[Processor], whole: Any, extractor: Any) -> str:
    """Describe a processor as JSON. The extractor's class names its backend too, since their pixels may differ."""
    kind = type(extractor)
    if not kind.__module__.startswith("transformers."):
        raise ArgumentError(
            f"A store keeps its processor's settings and no code, so it cannot keep {kind.__name__}. Use a class of "
            "transformers, and change pictures with the loader's transform_image."
        )
    settings = json.loads(extractor.to_json_string())
    settings.pop("processor_class", None)
    spec = {"task": family.task, "family": family.__name__, "extractor": kind.__name__, "settings": settings}
    return json.dumps(spec | {"facts": family.facts_of(whole)}, sort_keys=True)


def _from_pretrained(name: str, revision: str | None) -> Any:
    import transformers

    try:
        settings = transformers.ProcessorMixin.get_processor_dict(name, revision=revision)[0]
        images = {}
        if find_spec("PIL"):  # Sound needs none.
            images = transformers.ImageProcessingMixin.get_image_processor_dict(name, revision=revision)[0]
        kind = settings.get("processor_class") or images.get("processor_class") or ""
        if not (kind in FAMILIES and kind.startswith(("Qwen", "SmolVLM"))):
            return transformers.AutoProcessor.from_pretrained(name, revision=revision)
        # These classes do not load without torchvision, which they need only for video.
        parts = {
            "image_processor": transformers.AutoImageProcessor.from_pretrained(name, revision=revision),
            "tokenizer": transformers.AutoTokenizer.from_pretrained(name, revision=revision),
        }
    except (OSError, ValueError, ImportError) as error:
        raise ArgumentError(
            f"processor is {brief(name, 200)}, which cannot be loaded: {brief(str(error), 300)}. Give the name of a "
            "model on the Hub, its folder, or a processor."
        ) from error
    return SimpleNamespace(**settings | parts | {"processor_class": kind})


def _in_one_shape(extractor: Any) -> Any:
    """Refuse an extractor that gives pictures different shapes, and return the tensors of one."""
    from PIL import Image

    wide, tall = (extractor([Image.new("RGB", size)]) for size in ((96, 48), (48, 64)))
    if list(wide) != [PIXEL_VALUES] or np.shape(wide[PIXEL_VALUES]) != np.shape(tall[PIXEL_VALUES]):
        raise ArgumentError(
            f"The {type(extractor).__name__} does not give every picture one {PIXEL_VALUES} of one "
            "shape. Use an image processor that resizes or crops to a fixed size or, for chats, the whole processor."
        )
    return wide


@lru_cache(maxsize=8)
def task_of_spec(spec: str | None) -> str | None:
    return None if spec is None else str(json.loads(spec)["task"])


@lru_cache(maxsize=8)
def restored(spec: str) -> Processor:
    """The processor of a store's spec."""
    families: dict[str, type[Processor]] = {family.__name__: family for family in (*FAMILIES.values(), ImageClassifier)}
    if (name := json.loads(spec)["family"]) not in families:
        raise ArgumentError(f"The store's processor is of the unknown family {brief(name)}; upgrade batchwright.")
    return families[name](spec)
