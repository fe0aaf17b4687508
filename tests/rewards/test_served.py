"""What the `http` reward sends of pictures, as `serve` reads and scores it."""

from contextlib import closing

import numpy as np
import pytest

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards.pixels import motion
from cosmos_ray.rewards.scorer import Candidates
from cosmos_ray.rewards.service import _items
from cosmos_ray.serving.catalog import describe
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.routes.reward import Items, checked
from cosmos_ray.serving.settings import Limits, ModelEntry
from tests.rewards.test_pictures import square
from tests.serving.server import Asked, bench

VIDEOS = [square(range(0, 10, 2)), square(range(5))]
ITEMS = list(_items(Candidates(Example("a square", {}, None, "row"), videos=VIDEOS, fps=8)))


@pytest.mark.runs
def test_a_served_reward_scores_videos_as_the_function_does():
    def ask(*items):
        return Asked(replica, checked(Items(items=items), Limits())).value()

    (small,) = _items(Candidates(Example("", {}, None, "row"), videos=[square([0], 16)]))
    with (
        bench(describe("m", ModelEntry(reward="motion")), "reward") as replica,
        closing(replica.model._worker),
    ):
        found = ask(*ITEMS, ITEMS[1] | {"fps": 16})
        with pytest.raises(Refusal, match="these samples are text"):
            ask({"completion": "7"})
        with pytest.raises(Refusal, match=r"items.0: its frames differ in size"):
            ask({"frames": ITEMS[0]["frames"] + small["frames"]})
    assert np.allclose(found, [motion(VIDEOS[0], 8), motion(VIDEOS[1], 8), motion(VIDEOS[1], 16)])


@pytest.mark.parametrize(
    ("items", "limits", "message"),
    [
        ([{}], {}, "items.0: give either completion or frames"),
        ([ITEMS[0] | {"completion": ""}], {}, "either completion or frames"),
        ([{"frames": ["bm90IGEgcGljdHVyZQ=="]}], {}, "items.0.frames: cannot decode"),
        (ITEMS, {"input_frames": 9}, "frames: 10 is over"),
        (ITEMS, {"input_pixels": 1000}, "pixels: 1024 is over"),
        (ITEMS, {"input_pixels": 1024, "pixels": 1024, "frames": 9}, "9216 pixels in all"),
    ],
)
def test_the_route_refuses_before_it_decodes(items, limits, message):
    with pytest.raises((UserError, Refusal), match=message):
        checked(Items(items=items), Limits(**limits))
