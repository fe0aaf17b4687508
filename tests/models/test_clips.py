import functools
import json
import random
import shutil
import tracemalloc
from fractions import Fraction

import av
import cv2
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from cosmos_ray import excerpts
from cosmos_ray.config.clips import ClipData, SceneData
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.inference.modes.wording import wording_of
from cosmos_ray.inference.samples.files import read_entries
from cosmos_ray.inference.samples.resolve import Resolver
from cosmos_ray.models import build_encoder
from cosmos_ray.models.cosmos3 import encoder as scenes
from cosmos_ray.models.cosmos3.codecs import as_pixels
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.models.cosmos3.prompts import token_ids
from cosmos_ray.models.cosmos3.recorder import Recorder
from cosmos_ray.protocols.batch import Example
from cosmos_ray.storage import files_in, locate
from tests.cosmos3 import footage, write_samples
from tests.s3_server import BUCKET

SMALL = {"width": 32, "height": 16}
RATE = 48_000


@pytest.fixture(scope="module")
def new(cosmos3):
    """Makes an encoder. All have the same tokenizer, which is slow to load."""

    def encoder(path=None, kind=ClipData, seed=0, precision="float32", **settings):
        model = GeneratorSettings(path=str(path or cosmos3("nano")))
        return build_encoder(model, kind(path="rows", **settings), None, seed, precision)

    with pytest.MonkeyPatch.context() as patch:
        tokenizer = scenes.tokenizer_of(encoder().card)
        patch.setattr(scenes, "tokenizer_of", lambda card: tokenizer)
        yield encoder


@pytest.fixture(scope="module")
def recorder(new):
    return Recorder(Parts(new().card, torch.float32, torch.device("cpu")))


def film(path, frames, stamps=None, rate=10, turn=0, codec="libx264", wave=None, lag=0, **options):
    """`stamps` count in 1 / `rate` seconds. The sound starts `lag` seconds after the picture."""
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, rate, options=options or {"crf": "1"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv444p" if stream.width % 2 else "yuv420p"
        if turn:
            stream.set_display_rotation(turn)
        if wave is not None:
            sound = out.add_stream("pcm_f32le", RATE, layout="stereo")
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "stereo")
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), int(lag * RATE)
            out.mux([*sound.encode(frame), *sound.encode()])
        for pixels, stamp in zip(frames, stamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def counting(count):
    """The left half of frame n tells n // 20, and the right half the rest."""
    halves = np.stack(np.divmod(np.arange(count), 20), 1) * 12 + 10
    return np.tile(halves.repeat(16, 1)[:, None, :, None], (1, 16, 1, 3)).astype(np.uint8)


def numbers(fields):
    frames = fields["media"].frames
    high, low = (((frames[:, :, at].mean((1, 2)) - 10) / 12).round() for at in (4, 28))
    return (20 * high + low).astype(int).tolist()


def example_of(*paths, prompt="A cat.", **more):
    clips = [{"type": "video", "path": str(path)} | more for path in paths]
    return Example(prompt, {}, None, "rows, line 1", clips=clips)


def members(encoder, *paths, key=0, **more):
    batch = encoder.encode(example_of(*paths, **more), key)
    assert not batch.skipped
    return [
        fields | {"cost": row.cost}
        for row, fields in zip(batch.rows, batch.fetch(batch.rows).values(), strict=True)
    ]


def one(*arguments, **more):
    (fields,) = members(*arguments, **more)
    return fields


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (2, int(seconds * RATE))).astype(np.float32)


@pytest.mark.parametrize(
    ("count", "rate", "settings", "window", "expected", "fps"),
    [
        (12, 10, {}, {}, range(9), 10),
        (4, 10, {}, {}, [0], 24),
        (9, 10, {"num_frames": 21}, {}, range(9), 10),
        (9, Fraction(30000, 1001), {}, {}, range(9), 30000 / 1001),
        (15, 30, {"fps": 10}, {}, [0, 3, 6, 9, 12], 10),
        (11, 30, {"fps": 25}, {}, [0, 1, 2, 4, 5, 6, 7, 8, 10], 25),
        (5, 10, {"fps": 20}, {}, [0, 0, 1, 1, 2, 2, 3, 3, 4], 20),
        (20, 10, {}, {"start": 3, "end": 11, "step": 2}, [3, 5, 7, 9, 11], 5),
        (20, 10, {}, {"start": 3, "end": 10, "step": 1}, range(3, 8), 10),
        (20, 10, {}, {"start": 15, "end": 99, "step": 1}, range(15, 20), 10),
    ],
)
def test_which_frames_are_taken(new, tmp_path, count, rate, settings, window, expected, fps):
    path = film(tmp_path / "a.mp4", counting(count), rate=rate)
    fields = one(new(**SMALL, **settings), path, windows=[window])
    assert (numbers(fields), fields["media"].fps) == (list(expected), fps)
    assert fields["cost"] == len(expected) // 4 + 1


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        ("mp4", "libx264", {"crf": "8", "g": "50", "x264-params": "open-gop=1"}),
        ("mkv", "libx264", {"crf": "8", "g": "50"}),
        ("ts", "libx264", {"crf": "8", "g": "50"}),
        ("avi", "libx264", {"crf": "8", "g": "50"}),
        ("avi", "mpeg4", {"bf": "2", "qmax": "2"}),
        ("mpg", "mpeg2video", {"bf": "2", "qmax": "2"}),
        ("webm", "libvpx-vp9", {"lossless": "1", "deadline": "realtime"}),
    ],
)
def test_any_container_is_cut_at_the_right_frame(new, tmp_path, suffix, codec, options):
    path = film(tmp_path / f"a.{suffix}", counting(160), rate=30, codec=codec, **options)
    for start in (0, 149):
        fields = one(new(**SMALL), path, windows=[{"start": start, "end": start + 8}])
        assert (numbers(fields), fields["media"].fps) == (list(range(start, start + 9)), 30)


def test_windows_and_starts_are_drawn_from_the_seed_and_the_position(new, tmp_path):
    path, encoder = film(tmp_path / "a.mp4", counting(17)), new(**SMALL, num_frames=5)
    windows = [{"start": 0, "end": 6, "caption": "early"}, {"start": 12, "caption": "late"}]

    def draws(encoder, count):
        each = [one(encoder, path, key=key, windows=windows) for key in range(count)]
        return [(fields["prompt"], *numbers(fields)) for fields in each]

    late, first = ("late", *range(12, 17)), draws(encoder, 16)
    assert set(first) == {late, *(("early", *range(at, at + 5)) for at in range(3))}
    assert first[:4] == draws(encoder, 4) != draws(new(**SMALL, num_frames=5, seed=1), 4)


def test_a_long_clip_is_cut_to_what_the_tier_was_trained_on(new, tmp_path):
    fields = one(new(**SMALL, resolution="720"), film(tmp_path / "a.mp4", counting(210)))
    assert np.diff(numbers(fields)).tolist() == [1] * 196


@pytest.mark.parametrize(
    ("size", "settings", "expected", "shift"),
    [
        ((100, 57), {}, (320, 192), 3),
        ((90, 120), {}, (256, 320), 3),
        ((100, 57), {"aspect_ratio": "1:1"}, (256, 256), 3),
        ((100, 57), {"resolution": ["480", "256"]}, (320, 192), 3),
        ((832, 480), {"resolution": ["720", "480", "256"]}, (832, 480), 5),
        ((854, 479), {"resolution": ["256", "480"]}, (320, 192), 3),
    ],
)
def test_buckets(new, tmp_path, size, settings, expected, shift):
    Image.new("RGB", size).save(path := tmp_path / "a.bmp")
    fields = one(new(**settings), path)
    assert (fields["media"].frames.shape, fields["shift"]) == ((1, *expected[::-1], 3), shift)
    assert fields["cost"] == expected[0] * expected[1] // 32**2


def test_a_turned_file_goes_to_the_upright_bucket(new, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (32, 18)).save(tmp_path / "a.jpg", exif=exif)
    for path in (tmp_path / "a.jpg", film(tmp_path / "a.mp4", counting(1), turn=90)):
        assert one(new(), path)["media"].frames.shape == (1, 320, 192, 3)


def test_a_pair_shares_its_shape_and_its_window(new, tmp_path):
    winner = film(tmp_path / "a.mp4", counting(30))
    loser = film(tmp_path / "b.mp4", counting(24).repeat(2, 1).repeat(2, 2), rate=20)
    starts = set()
    for key in range(4):
        won, lost = members(new(**SMALL, num_frames=9), winner, loser, key=key)
        assert [2 * n for n in numbers(won)] == numbers(lost) and len(numbers(won)) == 9
        starts.add(numbers(won)[0])
    assert len(starts) > 1
    Image.new("RGB", (9, 9)).save(still := tmp_path / "c.png")
    assert "pairs a picture with" in new().encode(example_of(winner, still), 0).skipped[0]


@pytest.mark.runs
def test_large_frames_are_scaled_one_at_a_time(new, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_HELD_BYTES", 0)
    path = film(tmp_path / "a.mp4", footage(41, 640, 360), preset="ultrafast")
    encoder = new(**SMALL)
    tracemalloc.start()
    fields, (_, peak) = one(encoder, path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(fields["media"].frames) == 41 and peak < 6 * 640 * 360 * 3


@pytest.mark.parametrize("variant", ["nano", "edge"])
@pytest.mark.parametrize("caption", ["A cat sleeps.", '{"subjects": ["é"], "fps": 1}'])
@pytest.mark.parametrize("frames", [1, 5])
def test_the_text_is_what_generate_conditions_on(new, cosmos3, tmp_path, variant, caption, frames):
    sample = {"prompt": caption, "negative_prompt": "", "num_frames": frames, "resolution": "256"}
    sample |= {"model_mode": "text2video", "fps": 10} if frames > 1 else {}
    sample = {"model_mode": "text2image"} | sample
    clips = new(cosmos3(variant))
    (entry,) = read_entries([str(write_samples(tmp_path / "s.jsonl", sample))])
    (resolved,), _ = Resolver(clips.card, {}, tmp_path, {}, "unipc")(entry)
    words = wording_of(read_scene(resolved, {}), clips.card)
    path = film(tmp_path / "a.mp4", footage(frames, 32, 18 if frames > 1 else 32))
    prompts = new(cosmos3(variant), SceneData, num_frames=frames, fps=sample.get("fps"))
    tokens = functools.partial(token_ids, scenes.tokenizer_of(clips.card), system=words.system)
    for fields in (one(clips, path, prompt=caption), one(prompts, prompt=caption)):
        assert (fields["text"], fields["no_text"]) == (tokens(words.prompt), tokens(words.negative))


@pytest.mark.parametrize("form", ["{}", '{{"subjects": "{}"}}'])
def test_a_long_caption_loses_only_its_own_end(new, form):
    encoder = new(kind=SceneData, max_caption_tokens=300)
    short, long = (one(encoder, prompt=form.format("x" * n))["text"] for n in (1, 500))
    fitting = form.format("x" * (301 - len(short)))  # a token for each letter
    assert len(long) == 300 and long == one(encoder, prompt=fitting)["text"]
    with pytest.raises(UserError, match="max_caption_tokens=20 leaves no room"):
        new(kind=SceneData, max_caption_tokens=20).fits(Example("x", {}, None, "here"))


def test_damage_skips_a_row_and_names_its_file(new, tmp_path):
    Image.fromarray(footage(1, 32, 16)[0]).save(tmp_path / "a.png")
    encoder, rng, skipped = new(**SMALL), random.Random(0), 0
    for path in (tmp_path / "a.png", film(tmp_path / "a.mp4", footage(5, 32, 16))):
        whole = path.read_bytes()
        for _ in range(25):
            at = rng.randrange(len(whole))
            path.write_bytes(whole[:at] + rng.choice([b"", rng.randbytes(9) + whole[at + 9 :]]))
            batch = encoder.encode(example_of(path), 0)
            assert len(batch.rows) + len(batch.skipped) == 1
            assert all("line 1: cannot decode" in why and str(path) in why for why in batch.skipped)
            skipped += len(batch.skipped)
    assert 25 < skipped < 50
    path.write_bytes(whole)
    late = example_of(path, windows=[{"start": 5, "end": 9}])
    assert "a.mp4 has 5 frames, so no frame 5" in encoder.encode(late, 0).skipped[0]


def by_opencv(path):
    """Upright, and with the second at which each appears."""
    capture, frames, times = cv2.VideoCapture(str(path)), [], []
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1].copy())
        times.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
    return np.stack(frames), times


@pytest.mark.runs
@pytest.mark.parametrize(
    ("size", "turn", "stamps", "shown"),
    [
        ((75, 41), 0, None, range(9)),
        ((35, 81), 90, None, range(9)),
        ((64, 32), 0, None, range(9)),
        ((65, 33), 180, [0, 1, 2, 3, 4, 10, 12, 13, 16], [0, 2, 4, 4, 4, 5, 6, 7, 8]),
        ((47, 63), -90, [5, 13, 14, 15, 16, 17, 18, 19, 21], [0, 0, 0, 0, 1, 3, 5, 7, 8]),
    ],
)
def test_real_files_give_the_latents_of_diffusers(
    new, recorder, cosmos3, tmp_path, size, turn, stamps, shown
):
    from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import _preprocess_conditioning_image

    # Odd sizes keep all their colour. From 4:2:0, OpenCV's quick conversion is a little off.
    exact = size[0] % 2
    path = film(tmp_path / "a.mp4", footage(9, *size)[..., [0, exact, 0]], stamps, turn=turn)
    fields, (frames, times) = one(new(width=64, height=32), path), by_opencv(path)
    (ours,) = recorder.prepare(fields)["recordings"]
    assert ours.fps == pytest.approx(8 / (times[-1] - times[0])) == (5 if stamps else 10)
    pixels = torch.stack([_preprocess_conditioning_image(frames[at], 32, 64) for at in shown], 2)
    assert (as_pixels(fields["media"].frames) - pixels).abs().max() < (1e-6 if exact else 0.03)
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(cosmos3("nano"))
    stock = pipeline._encode_video(pixels)[0].detach()
    np.testing.assert_allclose(ours.latents, stock, atol=1e-5 if exact else 5e-3)


@pytest.mark.parametrize("lag", [0, 0.5])
def test_sound_is_that_of_the_window(new, recorder, cosmos3, tmp_path, lag):
    path = film(tmp_path / "a.mov", counting(14), wave=(wave := noise(1)), lag=lag)
    fields = one(new(**SMALL, sound=True), path, windows=[{"start": 3, "end": 11}])
    heard = np.pad(wave, [(0, 0), (int(lag * RATE), RATE)])[:, 3 * RATE // 10 : 12 * RATE // 10]
    np.testing.assert_array_equal(fields["media"].wave, heard)
    stock = diffusers.Cosmos3AVAEAudioTokenizer.from_pretrained(cosmos3("nano") / "sound_tokenizer")
    expected = stock.encode(torch.tensor(heard)[None]).latent_dist.mode()[0].detach()
    _, sound = recorder.prepare(fields)["recordings"]
    np.testing.assert_allclose(sound.latents, expected, atol=1e-6)
    assert (sound.kind, sound.fps, sound.frames, fields["cost"]) == ("sound", 25, 23, 3 + 23)


def test_silence_is_no_track(new, tmp_path):
    loud, muted, silent = (
        film(tmp_path / f"{at}.mov", counting(5), wave=wave)
        for at, wave in enumerate([noise(0.5), 0 * noise(0.5), None])
    )
    for paths in ([muted], [silent], [loud, silent]):
        for fields in members(new(**SMALL, sound=True), *paths):
            assert (fields["media"].wave, fields["cost"]) == (None, 2)
    assert one(new(**SMALL), loud)["media"].wave is None


def test_sound_needs_an_encoder(new, cosmos3, tmp_path):
    with pytest.raises(UserError, match=r"data\.sound: .* makes no sound"):
        new(cosmos3("edge"), sound=True)
    config = shutil.copytree(cosmos3("nano"), tmp_path / "m") / "sound_tokenizer/config.json"
    config.write_text(json.dumps({"encoder_enabled": False}))
    with pytest.raises(UserError, match="has no encoder"):
        new(tmp_path / "m", sound=True)


@pytest.mark.parametrize("place", ["local", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_cache_gives_the_same_bits(new, recorder, tmp_path, request, monkeypatch, place):
    folder = (
        tmp_path / "c" if place == "local" else request.getfixturevalue("s3") and locate(BUCKET)
    )
    path = film(tmp_path / "a.mov", footage(5, 32, 16), wave=noise(0.5))
    encoder = new(**SMALL, sound=True, latent_cache=str(folder := folder / "latents"))
    made = recorder.prepare(one(encoder, path))
    (file,) = [folder / name for name in files_in(folder)]
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]):
        file.write_bytes(damaged)
        fields = one(encoder, path)
        assert "media" in fields
    recorder.prepare(fields)
    monkeypatch.delattr(excerpts.Reel, "frames")
    monkeypatch.delattr(excerpts.Reel, "sound")
    kept = one(encoder, shutil.move(path, tmp_path / "moved.mov"))
    assert kept.keys() == made.keys() and kept["cost"] == made["cost"] == 2 + 13
    for ours, first in zip(kept["recordings"], made["recordings"], strict=True):
        np.testing.assert_equal(vars(ours), vars(first))


def test_the_cache_tells_apart_all_that_changes_latents(new, recorder, cosmos3, tmp_path):
    path, usual = film(tmp_path / "a.mp4", counting(9)), SMALL | {"latent_cache": str(tmp_path)}
    other = shutil.copytree(cosmos3("nano"), tmp_path / "model")

    def slot(path=path, model=None, window=(0, 4), **settings):
        windows = [{"start": window[0], "end": window[1]}]
        return one(new(model, **usual | settings), path, windows=windows)["media"].slot

    assert slot() == slot(model=other) == slot(system_prompt="x")
    weights = other / "vae/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    slots = [slot(), slot(model=other), slot(window=(1, 5)), slot(window=(0, 8)), slot(fps=20)]
    slots += [slot(width=48), slot(sound=True), slot(precision="bfloat16")]
    for colour in ("red", "blue"):  # one name, and one size
        Image.new("RGB", (9, 9), colour).save(tmp_path / "a.bmp")
        slots.append(slot(tmp_path / "a.bmp"))
    assert len(set(slots)) == len(slots)
    with pytest.raises(UserError, match=r"data\.latent_cache: cannot read .*Not a directory"):
        slot(latent_cache=str(path))
