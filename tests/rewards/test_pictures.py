import cv2
import numpy as np
import pytest

from cosmos_ray.config.sampling import RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.pixels import jpeg_compressibility, motion, sharpness
from tests.rewards.support import clips, worker

ROW = Example("a cat", {"level": 2}, None, "rows, line 1")
OWN = """
def spoils(video):
    video[:] = 0
    return 0

def one(image, video, fps, prompt, level):
    assert (image.size, video.shape, fps, prompt) == ((6, 4), (3, 4, 6, 3), 8, "a cat")
    return level * image.getpixel((0, 0))[0] + video[-1].max()

def lists(images, videos, prompts, level, **rest):
    assert prompts == ["a cat"] * 2 and rest["fps"] == [8, 8] and rest["image"] == ["cat.png"] * 2
    return [n * i.getpixel((0, 0))[0] + v[-1].max() for i, v, n in zip(images, videos, level)]

def mixed(image, videos): ...
def about_a_picture(completion, image): ...
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda name: RewardTerm(function=f"{tmp_path}/own.py:{name}")


def square(places, side=32):
    video = np.full((len(places), side, side, 3), 20, np.uint8)
    for frame, x in zip(video, places, strict=True):
        frame[side * 3 // 8 : side * 5 // 8, x : x + side // 4] = (230, 60, 60)
    return video


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def test_a_function_gets_the_samples_and_not_the_columns_of_their_names(own):
    ramp = np.broadcast_to(np.uint8([1, 2, 3])[:, None, None, None], (3, 4, 6, 3))
    columns = {"level": 10, "image": "cat.png", "Video": "cat.mp4", "images": [], "fps": 1}
    with worker(own("spoils"), own("one"), own("lists")) as scorer:
        scored = scorer.score(clips("a cat", [ramp, 2 * ramp], **columns), 1, {0})
    assert [each.terms for each in scored.values()] == [
        {"spoils": 0, "one": 23, "lists": 23},
        {"spoils": 0, "one": 46, "lists": 46},
    ]
    assert scored[0].transcript is None


def test_a_reward_for_the_other_kind_of_sample_is_refused_before_the_run(own):
    for term in (RewardTerm(function="gsm8k"), own("about_a_picture")):
        with pytest.raises(UserError, match=r"scores text, .* Use motion, .*`image` or `video`"):
            RewardFunction(term).check(ROW, frames=5)
    for term in (RewardTerm(function="motion"), own("one"), own("lists")):
        RewardFunction(term).check(ROW, frames=5)
        with pytest.raises(UserError, match=r"scores pictures or videos, .* Use gsm8k"):
            RewardFunction(term).check(ROW)
    with pytest.raises(UserError, match="line 2: the reward one needs `level`"):
        RewardFunction(own("one")).check(Example("a cat", {}, None, "line 2"), frames=5)
    with pytest.raises(UserError, match="asks for image and videos"):
        RewardFunction(own("mixed"))


@pytest.mark.parametrize(("side", "pixels"), [(16, 1), (32, 1), (32, 3), (256, 8)])
def test_motion_is_the_speed_of_a_square_at_any_resolution(side, pixels):
    video = square(range(2, 2 + 5 * pixels, pixels), side)
    assert motion(video, 8) == pytest.approx(pixels * 8 / side, rel=0.15)
    assert motion(video[::-1].swapaxes(1, 2), 16) == pytest.approx(pixels * 16 / side, rel=0.15)


def test_noise_flicker_and_jitter_earn_far_less_than_the_slowest_motion():
    still = square([8] * 9)
    cheats = {
        "still": still,
        "black": 0 * still,
        "jitter": square([8, 11] * 4),
        "blinking": still * np.uint8([1, 0] * 4 + [1])[:, None, None, None],
        "fading": (still * np.linspace(1, 0.1, 9)[:, None, None, None]).astype(np.uint8),
        "grain": still + noise(still.shape) // 12,
        "noise": noise(still.shape),
        "fine noise": noise((9, 128, 128, 3)),
    }
    slowest = motion(square(range(9)), 8)
    earned = {name: motion(video, 8) / slowest for name, video in cheats.items()}
    assert max(earned.values()) < 0.25, earned
    with pytest.raises(UserError, match="at least 3 frames, and got 1"):
        RewardFunction(RewardTerm(function="motion")).check(ROW, frames=1)


def test_sharpness_and_compressibility_agree_with_opencv():
    picture = noise((40, 56, 3))
    grey = cv2.cvtColor(picture.astype(np.float32) / 255, cv2.COLOR_RGB2GRAY)
    laplacian = cv2.Laplacian(grey, -1)[1:-1, 1:-1]
    assert sharpness(picture[None]) == pytest.approx(np.sqrt(np.mean(laplacian**2)), rel=1e-4)
    _, jpeg = cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
    video = np.stack([picture] * 20)
    assert jpeg_compressibility(video) == pytest.approx(-8 * len(jpeg) / (40 * 56), rel=0.01)
