import wave
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cosmos_ray import media, video
from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate
from cosmos_ray.video import Sound, read_frames, read_sound, write_image, write_video
from tests.s3_server import BUCKET

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 120, 40), (0, 0, 0), (255, 255, 255)]


def flat(colours, height=16, width=32):
    return np.tile(np.array(colours, np.uint8)[:, None, None], (1, height, width, 1))


def counter(path, count=12):
    """Frame n has the brightness 10 n."""
    write_video(path, flat([(10 * n,) * 3 for n in range(count)]), 12, 10)
    return str(path)


def numbers(footage):
    return (footage.frames.mean((1, 2, 3)) / 10).round().tolist()


def tones(hertz, rate, seconds=1.0):
    times = np.arange(round(rate * seconds)) / rate
    return (0.5 * np.sin(2 * np.pi * np.outer(hertz, times))).astype(np.float32)


def pitches(sound, rate):
    return np.abs(np.fft.rfft(sound)).argmax(1) * rate / sound.shape[1]


def loudness(sound):
    """A sine's amplitude."""
    return np.sqrt(2 * np.square(sound).mean(1))


def write_sound(path, sound, rate):
    if path.suffix == ".wav":
        with wave.open(str(path), "wb") as file:
            file.setparams((len(sound), 2, rate, 0, "NONE", ""))
            file.writeframes((sound.T * 32767).astype("<i2").tobytes())
        return str(path)
    layout = ["mono", "stereo"][len(sound) - 1]
    with av.open(str(path), "w") as out:
        stream = out.add_stream(path.suffix[1:], rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(sound, "fltp", layout)
        frame.sample_rate = rate
        out.mux([*stream.encode(frame), *stream.encode()])
    return str(path)


def test_a_video_is_what_browsers_play(tmp_path):
    write_video(path := tmp_path / "a.mp4", flat(COLOURS), 30000 / 1001, 10)
    with av.open(path) as file:
        (stream,) = file.streams
        assert (stream.name, stream.profile, stream.pix_fmt) == ("h264", "High", "yuv420p")
        assert (stream.average_rate, stream.frames) == (Fraction(30000, 1001), 6)
        red = next(file.decode(stream))
    assert (red.colorspace, red.color_range) == (1, 1)  # BT.709, from 16 to 235
    np.testing.assert_allclose([bytes(p)[0] for p in red.planes], [63, 102, 240], atol=1)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    np.testing.assert_allclose(read_frames(str(path), "here").frames, flat(COLOURS), atol=3)


@settings(max_examples=25)
@given(
    colours=st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=5),
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    fps=st.sampled_from([0.5, 10, 23.976, 24, 29.97, 60]),
)
def test_any_clip_reads_back_with_even_sides(tmp_path_factory, colours, height, width, fps):
    path = tmp_path_factory.mktemp("clip") / "a.mp4"
    write_video(path, flat(colours, height, width), fps, 10)
    footage = read_frames(str(path), "here")
    assert footage.fps == pytest.approx(fps) and footage.frames.dtype == np.uint8
    expected = flat(colours, height + height % 2, width + width % 2)
    np.testing.assert_allclose(footage.frames, expected, atol=4)


def test_quality_buys_fidelity(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (1, 32, 48, 1), np.uint8).repeat(3, 3)

    def error(write, *arguments):
        write(path := tmp_path / "draft", *arguments)
        return np.abs(read_frames(str(path), "here").frames - grey.astype(int)).mean()

    worst, middling, best = (error(write_video, grey, 24, quality) for quality in (0, 5, 10))
    assert worst > middling > 1 > best
    assert error(write_image, grey[0], 20) > 5 > error(write_image, grey[0], 95)
    assert (tmp_path / "draft").read_bytes().startswith(b"\xff\xd8")


@pytest.mark.parametrize(("rate", "seconds"), [(48_000, 3), (16_000, 0.5), (12_345, 1)])
def test_sound_lasts_as_long_as_the_video(tmp_path, rate, seconds):
    sound = Sound(tones([440, 1000], rate, seconds), rate)
    write_video(path := tmp_path / "a.mp4", flat(COLOURS), 6, 5, sound)
    with av.open(path) as file:
        assert [stream.name for stream in file.streams] == ["h264", "aac"]
        lengths = [float(stream.duration * stream.time_base) for stream in file.streams]
    assert lengths == pytest.approx([1, 1], abs=0.002)
    heard = read_sound(str(path), "here", 8000, 2, 8000)
    np.testing.assert_allclose(heard[:, 200:3800], tones([440, 1000], 8000)[:, 200:3800], atol=0.1)
    np.testing.assert_allclose(loudness(heard[:, 5000:]), 0.5 * (seconds >= 1), atol=0.03)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.flac"])
def test_sound_is_resampled_and_cut_or_padded(tmp_path, name):
    path = write_sound(tmp_path / name, tones([440, 1000], 44_100), 44_100)
    cut, padded = (read_sound(path, "here", 16_000, 2, samples) for samples in (4000, 20_000))
    assert (cut.shape, padded.shape, cut.dtype) == ((2, 4000), (2, 20_000), np.float32)
    assert pitches(cut, 16_000).tolist() == [440, 1000]
    np.testing.assert_array_equal(cut, padded[:, :4000])
    np.testing.assert_allclose(loudness(padded[:, 15_900:16_000]), 0.5, atol=0.06)
    assert not padded[:, 16_500:].any()


@pytest.mark.parametrize(("stored", "asked"), [(1, 2), (2, 1), (1, 1)])
def test_mono_and_stereo_are_equally_loud(tmp_path, stored, asked):
    path = write_sound(tmp_path / "a.wav", tones([440] * stored, 8000), 8000)
    heard = read_sound(path, "here", 8000, asked, 8000)
    np.testing.assert_allclose(heard, tones([440] * asked, 8000), atol=1e-3)


@pytest.mark.parametrize(
    ("limit", "last", "expected"),
    [
        (None, True, range(12)),
        (3, False, [0, 1, 2]),
        (3, True, [9, 10, 11]),
        (99, True, range(12)),
    ],
)
def test_the_first_or_last_frames_are_kept(tmp_path, limit, last, expected):
    assert numbers(read_frames(counter(tmp_path / "a.mp4"), "here", limit, last)) == list(expected)


def test_only_the_frames_kept_count_against_the_limit(tmp_path, monkeypatch):
    path = counter(tmp_path / "a.mp4")
    monkeypatch.setattr(video, "MAX_DECODED_BYTES", 3 * 16 * 32 * 3)
    assert [len(read_frames(path, "here", 3, last).frames) for last in (False, True)] == [3, 3]
    with pytest.raises(UserError, match=r"here: .*4 frames of 32 x 16 are over 4608 bytes"):
        read_frames(path, "here")
    monkeypatch.setattr(media, "MAX_PIXELS", 511)
    with pytest.raises(UserError, match=r"here: .*32 x 16 is over 511 pixels"):
        read_frames(path, "here", 1)


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)])
def test_a_phones_video_is_upright_as_opencv_shows_it(tmp_path, matrix):
    def stored(a, b, c, d):
        return (np.array([a, b, 0, c, d, 0, 0, 0, 2**14]) * 2**16).astype(">i4").tobytes()

    frames = flat([(0, 0, 0)] * 2)
    frames[:, :8, :8] = 255
    write_video(path := tmp_path / "a.mp4", frames, 24, 10)
    before, _, after = path.read_bytes().rpartition(stored(1, 0, 0, 1))  # the track's
    path.write_bytes(before + stored(*matrix) + after)
    shown = cv2.VideoCapture(str(path)).read()[1]
    assert shown[0, 0, 0] < 9
    np.testing.assert_allclose(read_frames(str(path), "here").frames[1], shown, atol=5)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.txt", "a"])
def test_content_tells_a_video_from_a_picture(tmp_path, name):
    footage = read_frames(counter(tmp_path / name, 3), "here")
    assert (numbers(footage), footage.fps) == ([0, 1, 2], 12)


@pytest.mark.parametrize(
    ("kind", "count", "expected", "fps"),
    [("PNG", 1, [1], None), ("GIF", 1, [1], None), ("MPO", 2, [1], None), ("GIF", 2, [1, 2], 10)],
)
def test_a_picture_is_still_unless_it_is_animated(tmp_path, kind, count, expected, fps):
    first, *rest = (Image.new("RGB", (6, 4), (10 * n + 10,) * 3) for n in range(count))
    first.save(tmp_path / "a.mp4", kind, save_all=True, append_images=rest, duration=100)
    footage = read_frames(str(tmp_path / "a.mp4"), "here")
    assert (numbers(footage), footage.fps, footage.frames.shape[1:]) == (expected, fps, (4, 6, 3))


@pytest.mark.slow  # a new server takes 15 s over its first file
def test_files_are_read_from_s3(tmp_path, s3):
    (locate(BUCKET) / "a.mp4").upload(counter(tmp_path / "a.mp4"))
    (locate(BUCKET) / "a.wav").upload(write_sound(tmp_path / "a.wav", tones([440], 8000), 8000))
    assert numbers(read_frames(f"{BUCKET}/a.mp4", "here", 2, last=True)) == [10, 11]
    assert pitches(read_sound(f"{BUCKET}/a.wav", "here", 8000, 1, 8000), 8000) == [440]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("absent.mp4", None),
        ("empty.mp4", b""),
        ("page.jpg", b"<html>Sign in</html>"),
        ("prompt.txt", b"A robot folds a towel.\n" * 99),
        ("cut.png", b"\x89PNG\r\n\x1a\n\0\0"),
        ("list.mp4", b"ffconcat version 1.0\nfile a.mp4\n"),
    ],
)
def test_a_bad_file_is_named_with_its_origin(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", flat(COLOURS), 6, 5, Sound(tones([440], 8000), 8000))
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"line 3: cannot decode .*{name}"):
        read_frames(name, "line 3")
    with pytest.raises(UserError, match=f"line 3: cannot decode the sound .*{name}"):
        read_sound(name, "line 3", 8000, 2, 100)


def test_a_missing_track_is_named(tmp_path):
    with pytest.raises(UserError, match="it has no sound"):
        read_sound(counter(tmp_path / "a.mp4"), "here", 8000, 2, 100)
    with pytest.raises(UserError, match="it has no pictures"):
        read_frames(write_sound(tmp_path / "a.wav", tones([440], 8000), 8000), "here")


def test_a_video_cut_short_is_refused(tmp_path):
    counter(path := tmp_path / "a.mp4")
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux()][6]
    for end in (start + 6, start):  # within a frame, and between two
        path.write_bytes(path.read_bytes()[:end])
        with pytest.raises(UserError, match="here: cannot decode"):
            read_frames(str(path), "here")
