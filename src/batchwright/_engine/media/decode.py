"""From encoded bytes to pixels and samples. `prepare` and the loader share this, so what one accepts the other reads.

Faults are raised as a ValueError whose text follows the name of the picture or clip.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from batchwright._engine.core.errors import brief
from batchwright._engine.core.ragged import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # A processor that scales the shorter side would make a huge picture of a thin one.
# Pillow knows more, but hands some of them to other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip

_MAX_SAMPLES = 1 << 27  # Of all channels together.
_UNKNOWN_SIZE = 0x7E000000  # A file that was written to a pipe claims at least this many bytes or samples.
_SHORTFALL = re.compile(r"^ *(?:Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_JOINED = "joins several recordings, of which only the first can be read; save it again as one"
_AFTER_ID3 = re.compile(rb"\0+|3DI.{7}", re.DOTALL)  # Padding and a footer, which the tag's size leaves out.
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_KILOBITS = (
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),  # MPEG-2
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),  # MPEG-1
)


def decode_image(content: bytes) -> "Image":
    """Decode a picture as a viewer shows it: upright, in RGB, and with white behind what is transparent."""
    with _opened(content) as image:
        return _as_shown(image)


def measure_image(content: bytes) -> tuple[int, int]:
    """Check that a picture is whole, and give the height and width that `decode_image` will."""
    with _strictly(), _opened(content) as image:
        width, height = image.size
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise _FaultError(
                f"has {width} x {height} pixels, and the limit of that ratio is {MAX_ASPECT_RATIO}; crop it"
            )
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (1, 1))  # An eighth of the size reads every byte, several times sooner.
            _as_shown(image)
            return (width, height) if _orientation(image) >= 5 else (height, width)
        return _as_shown(image).size[::-1]


def encode_image(image: "Image") -> bytes:
    """Encode a picture that is in memory, without loss."""
    with _explained("an image"):
        _check_pixels(image)
        _as_shown(image).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()


@contextmanager
def _strictly() -> Iterator[None]:
    """Make Pillow refuse cut pictures. Many programs tell it to fill them up, but a loader's workers would not."""
    from PIL import ImageFile

    was_lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = was_lenient


@contextmanager
def _opened(content: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    with _explained("an image"):
        try:
            image = Image.open(io.BytesIO(content), formats=[name for name in _IMAGE_FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise _FaultError(f"has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
        except UnidentifiedImageError:
            raise _FaultError(f"is no image of a known format: it begins with {content[:16]!r}") from None
        _check_pixels(image)
        yield image


def _check_pixels(image: "Image") -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise _FaultError(f"has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}; scale it down")


def _as_shown(image: "Image") -> "Image":
    from PIL import Image

    image.load()
    turn = _TURNS.get(_orientation(image))
    if image.mode in ("F", "I") and (image.mode, image.format) != ("I", "PPM"):  # Pillow widens PGM's 16 bits.
        raise _FaultError("has signed or 32-bit pixels, on no known scale; save it with 8 or 16 unsigned bits")
    if image.mode.startswith("I"):  # Converting would clip 16 bits, and not scale them.
        levels = np.asarray(image)
        image = Image.fromarray(np.where(levels == image.info.get("transparency", -1), 255, levels >> 8).astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Or a processor might turn it again.
    return image.transpose(Image.Transpose[turn]) if turn else image


def _orientation(image: "Image") -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except Exception:  # Viewers show a picture whose EXIF is damaged as it is stored.
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def decode_audio(content: bytes, sampling_rate: int, max_samples: int | None = None) -> Array:
    """Decode a clip to one channel of float32, the mean of all, at `sampling_rate`."""
    import soundfile
    import soxr

    class Stream(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # Or it seeks after reading, which fails in a FLAC file that states no length.

    with _explained("audio (WAV, FLAC, MP3, Vorbis or Opus)"), Stream(io.BytesIO(_with_mp3_length(content))) as file:
        rate, most = file.samplerate, _MAX_SAMPLES // file.channels
        if max_samples is not None:
            most = min(most, max_samples * rate // sampling_rate)
        channels = file.read(min(file.frames, most + 1), "float32", always_2d=True)
        if len(channels) > most:
            seconds = f"{file.frames / rate:.2f} s" if file.frames < _UNKNOWN_SIZE else "too long"
            raise _FaultError(f"lasts {seconds}, and the limit is {most / rate:g} s; split it, with its text")
        if file.format == "OGG" and content.count(b"OggS\0\2") > 1:  # Such a page begins a stream.
            raise _FaultError(_JOINED)
        if _is_cut(content, file, len(channels)):
            raise _FaultError("is cut short")
    samples: Array = channels.mean(axis=1)
    samples = samples if rate == sampling_rate else soxr.resample(samples, rate, sampling_rate)
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError("holds samples that are not finite" if len(samples) else "holds no sound")
    return samples[:max_samples]


def encode_audio(samples: Any, sampling_rate: Any) -> bytes:
    """Encode one channel of samples, without loss."""
    import soundfile

    with _explained("audio"):
        array = np.asarray(samples).squeeze()
        if array.ndim != 1 or array.dtype.kind != "f":
            raise _FaultError(f"has samples of {array.dtype} in the shape {array.shape}; give one channel of floats")
        if sampling_rate is None:
            raise _FaultError("has no sampling_rate; give one beside its array")
        # A WAV file of floats would hold the time of day.
        soundfile.write(file := io.BytesIO(), array.astype(np.float32), int(sampling_rate), "FLOAT", format="AU")
        return file.getvalue()


def _is_cut(content: bytes, file: Any, samples_read: int) -> bool:
    """Whether a file lacks its end. libsndfile reads most such files without an error."""
    if content.startswith((b"RIFF", b"RIFX", b"FORM")):  # Long tags would push this out of the log.
        order: Literal["little", "big"] = "little" if content.startswith(b"RIFF") else "big"
        at = 12
        while at < len(content) and content[at : at + 4] not in (b"data", b"SSND", b"BODY"):
            at += 8 + (int.from_bytes(content[at + 4 : at + 8], order) + 1) // 2 * 2
        return len(content) - at - 8 < int.from_bytes(content[at + 4 : at + 8], order) < _UNKNOWN_SIZE
    if file.format == "OGG":
        page = content[content.rfind(b"OggS\0") :]
        return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if file.format == "NIST" and (count := re.search(rb"sample_count -i (\d+)", content[:1024])):
        return samples_read < int(count[1])
    if any(int(found) < int(stated) < _UNKNOWN_SIZE for stated, found in _SHORTFALL.findall(file.extra_info)):
        return True
    return file.format != "MP3" and bool(samples_read < file.frames < _UNKNOWN_SIZE)


def _with_mp3_length(content: bytes) -> bytes:
    """Strip an MP3 file of its tags, and check the length that it states, or make it state one. Others stay the same.

    libsndfile stops at the length that it guesses from the first frame, which may be a fraction of the clip.
    """
    import soundfile

    if not (frames := _mp3_frames(content)):
        return content
    content = b"".join(frames)
    # The length stands in a silent first frame, after its side information. Encoders differ in counting that frame.
    is_mpeg_1, is_mono = frames[0][1] & 8, frames[0][3] >= 0xC0
    place = 4 + ((17, 9) if is_mono else (32, 17))[not is_mpeg_1]
    tag = frames[0][place : place + 12]
    if tag[:4] in (b"Xing", b"Info") and tag[7] & 1 and (stated := int.from_bytes(tag[8:], "big")):
        if abs(len(frames) - 1 - stated) > 1:
            raise _FaultError("is damaged or cut short" if len(frames) < stated else _JOINED)
        return content
    if soundfile.info(io.BytesIO(content)).frames >= len(frames) * (1152 if is_mpeg_1 else 576):
        return content
    header = bytes([0xFF, frames[0][1] | 1, frames[0][2] & 0x0C | 0x90, frames[0][3]])  # Large, without a checksum.
    first = header.ljust(place, b"\0") + b"Xing\0\0\0\1" + len(frames).to_bytes(4, "big")
    return first.ljust(_mp3_frame_size(header), b"\0") + content


def _mp3_frames(content: bytes) -> list[bytes]:
    """Split an MP3 file into its frames, passing over tags and padding. Any other file has none."""
    at, frames = 0, []
    while at < len(content):
        if size := _mp3_frame_size(content[at : at + 4]):
            frames.append(content[at : at + size])
            if len(frames[-1]) < size:
                raise _FaultError("is cut short")
        elif content.startswith(b"ID3", at):
            size = 10 + sum(byte << 7 * place for place, byte in enumerate(content[at + 9 : at + 5 : -1]))
        elif frames:
            size = _next_mp3_frames(content, at) - at
        elif skipped := _AFTER_ID3.match(content, at):
            size = skipped.end() - at
        else:
            break
        at += size
    return frames


def _next_mp3_frames(content: bytes, start: int) -> int:
    """Where three frames in a row begin, or else the file's end. A tag's bytes may pass for one frame by chance."""
    for found in _MP3_SYNC.finditer(content, start):
        at = found.start()
        for _ in range(3):
            at += (size := _mp3_frame_size(content[at : at + 4]))
        if size:
            return found.start()
    return len(content)


def _mp3_frame_size(first_bytes: bytes) -> int:
    """The size that a frame's header gives, or 0 if it is none."""
    header = int.from_bytes(first_bytes, "big")
    version, bit_rate, rate = header >> 19 & 3, header >> 12 & 15, header >> 10 & 3
    if header & 0xFFE60000 != 0xFFE20000 or version == 1 or bit_rate in (0, 15) or rate == 3:
        return 0
    kilobits, hertz = _MP3_KILOBITS[version == 3][bit_rate - 1], (44100, 48000, 32000)[rate]
    return (288_000 if version == 0 else 144_000) * kilobits // hertz + (header >> 9 & 1)


class _FaultError(ValueError):
    """A fault that has its message already."""


@contextmanager
def _explained(kind: str) -> Iterator[None]:
    """Turn any error of a decoder into a ValueError that says so."""
    try:
        yield
    except (_FaultError, MemoryError):
        raise
    except Exception as error:  # Each decoder has errors of its own.
        reason = getattr(error, "error_string", None) or str(error)
        raise ValueError(f"is damaged or cut short, or is not {kind}: {brief(reason, 120)}") from None
