import io

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps
from support import run_python
from support.vision import WHISPER

from batchwright._engine.media.decode import decode_audio, decode_image, encode_audio, encode_image, measure_image

NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tone(rate, seconds=2.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def clip(samples, rate, kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_its_exif_says(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(Image.fromarray(NOISE), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert measure_image(content) == expected.shape[:2] == ((56, 40) if orientation > 4 else (40, 56))
    for same in (content, encode_image(Image.open(io.BytesIO(content)))):
        assert np.array_equal(ImageOps.exif_transpose(decode_image(same)), expected)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), {}, (90, 90, 90)),
        (Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), {"transparency": 90 * 257}, (255, 255, 255)),
        (Image.new("I", (8, 8), 90 * 257), {"kind": "PPM"}, (90, 90, 90)),
        (Image.new("P", (8, 8), (9, 8, 7)), {}, (9, 8, 7)),
        (Image.new("P", (8, 8), (9, 8, 7)), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 51)), {}, (204, 204, 255)),
        (Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"kind": "JPEG"}, (255, 0, 0)),
    ],
)
def test_every_mode_gives_the_colour_that_is_seen(image, options, colour):
    assert decode_image(saved(image, **options)).getpixel((3, 3)) == colour


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_cut_picture_is_a_fault(kind, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    content = saved(Image.fromarray(NOISE), kind)
    with pytest.raises(ValueError, match=r"cut short|known format"):
        measure_image(content[: len(content) * 3 // 4])


@pytest.mark.parametrize("mode", ["I", "F"])
def test_pixels_on_no_known_scale_are_refused(mode):
    with pytest.raises(ValueError, match="no known scale"):
        encode_image(Image.new(mode, (8, 8), 90))


def test_a_thin_line_is_refused():
    assert measure_image(saved(Image.new("L", (200, 1)))) == (1, 200)
    with pytest.raises(ValueError, match="ratio is 200"):
        measure_image(saved(Image.new("L", (201, 1))))


@pytest.mark.parametrize("side", [9000, 20000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ValueError, match="80,000,000"):
        measure_image(b"P5 %d %d 255 " % (side, side))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "RF64", "W64", "AU", "NIST"])
def test_stereo_at_another_rate_is_mixed_and_resampled_and_half_of_it_is_a_fault(kind):
    noise = np.random.default_rng(0).normal(0, 0.002, 88200)
    content = clip(np.stack([1.5 * tone(44100), 0.5 * tone(44100) + noise], axis=1), 44100, kind)
    samples = decode_audio(content, 16000)
    assert samples.dtype == np.float32
    assert np.abs(samples - tone(16000))[500:-500].max() < 0.05
    with pytest.raises(ValueError, match="cut short"):
        decode_audio(content[: len(content) * 2 // 3], 16000)


def test_an_mp3_file_that_states_no_length_must_end_with_a_whole_frame(shared_data):
    content = (shared_data / "media/mllm_demo_data/1.mp3").read_bytes()
    assert len(decode_audio(content, 16000)) == 64512
    with pytest.raises(ValueError, match="cut short"):
        decode_audio(content[: len(content) // 2 + 50], 16000)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 1), (48000, 2)])
@pytest.mark.parametrize("loud_second", [0, 3])
def test_an_mp3_file_of_variable_bit_rate_that_states_no_length_is_read_whole(rate, channels, loud_second):
    samples = np.zeros((4, rate, channels))
    samples[loud_second] = np.random.default_rng(0).normal(0, 0.2, (rate, channels))
    content = clip(samples.reshape(-1, channels), rate, "MP3")
    without_length = content[content.index(content[:2], 4) :]
    tag = b"ID3\3\0\0\0\0\0\x0fTIT2\0\0\0\5\0\0\0Info"
    found, wanted = (decode_audio(each, rate) for each in (tag + without_length, content))
    assert 0 <= len(found) - len(wanted) < 2400
    assert np.square(found).sum() == pytest.approx(np.square(wanted).sum(), rel=0.01)


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_joined_files_are_not_read_in_part(kind):
    with pytest.raises(ValueError, match="joins several recordings"):
        decode_audio(clip(tone(16000), 16000, kind) * 2, 16000)


def test_a_flac_file_from_a_pipe_does_not_know_its_length():
    content = clip(tone(16000), 16000, "FLAC")
    from_a_pipe = content[:22] + bytes(4) + content[26:]
    assert np.array_equal(decode_audio(from_a_pipe, 16000), decode_audio(content, 16000))
    with pytest.raises(ValueError, match="lasts too long, and the limit is 1 s"):
        decode_audio(from_a_pipe, 16000, 16000)
    with pytest.raises(ValueError, match="cut short"):
        decode_audio(from_a_pipe[:-100], 16000)


def test_a_wav_file_from_a_pipe_does_not_know_its_length():
    content = clip(tone(16000), 16000)
    assert len(decode_audio(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:], 16000)) == 32000


def test_a_clip_may_be_as_long_as_the_limit_and_no_longer():
    assert len(decode_audio(clip(tone(44100), 44100), 16000, 32000)) == 32000
    with pytest.raises(ValueError, match=r"lasts 2\.01 s, and the limit is 2 s"):
        decode_audio(clip(tone(44100, 2.01), 44100), 16000, 32000)


def test_samples_in_memory_are_kept_exactly():
    samples = tone(8000).astype(np.float32)
    assert np.array_equal(decode_audio(encode_audio(samples, 8000), 8000), samples)
    with pytest.raises(ValueError, match="not finite"):
        decode_audio(encode_audio(samples * np.nan, 8000), 8000)


APE_TAG = b"APETAGEX" + bytes(range(255, 0, -1))


@pytest.mark.parametrize("states_length", [True, False])
def test_tags_and_padding_hide_no_frames_of_an_mp3_file(states_length):
    content = clip(np.concatenate([np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(24000)]), 16000, "MP3")
    content = content if states_length else content[content.index(content[:2], 4) :]
    wanted, title = decode_audio(content, 16000), b"\0\0\0\x0fTIT2\0\0\0\5\0\0\0Info"
    for tag in (b"ID3\3\0\0" + title + bytes(100), b"ID3\4\0\x10" + title + b"3DI\4\0\x10" + title[:4]):
        assert np.array_equal(decode_audio(tag + content + APE_TAG, 16000), wanted)
    if states_length:
        with pytest.raises(ValueError, match="joins several recordings"):
            decode_audio(content + APE_TAG + content, 16000)
    else:
        assert len(decode_audio(content + APE_TAG + content, 16000)) >= 2 * len(wanted)


def test_an_aiff_file_from_a_pipe_does_not_know_its_length():
    content = clip(tone(16000), 16000, "AIFF")
    at, size = content.index(b"SSND") + 4, 0x7F000008  # What SoX claims.
    from_a_pipe = b"FORM" + (size + at - 4).to_bytes(4) + content[8:at] + size.to_bytes(4) + content[at + 4 :]
    assert len(decode_audio(from_a_pipe, 16000)) == 32000


@pytest.mark.parametrize(("kind", "order"), [("WAV", "little"), ("WAV", "big"), ("AIFF", "big")])
def test_long_tags_hide_no_cut(kind, order):
    soundfile.write(file := io.BytesIO(), tone(16000), 16000, format=kind, endian=None if kind == "AIFF" else order)
    content = file.getvalue()
    at = content.index(b"SSND" if kind == "AIFF" else b"data")
    body = content[8:at] + (b"ANNO" + (200).to_bytes(4, order) + b"a" * 200) * 100 + content[at:]
    content = content[:4] + len(body).to_bytes(4, order) + body
    assert len(decode_audio(content, 16000)) == 32000
    with pytest.raises(ValueError, match="cut short"):
        decode_audio(content[:-1000], 16000)


@pytest.mark.slow
def test_the_audio_extra_needs_no_pillow():
    without = "import sys; sys.modules.update(PIL=None, torch=None)"
    load = f"from batchwright._engine.media.processors import load_processor; print(load_processor({WHISPER!r}).task)"
    assert run_python("-c", f"{without}\n{load}").stdout.split() == ["transcription"]
