"""The picture sizes that Cosmos3 was trained on."""

from typing import Annotated, NamedTuple

from pydantic import Field

from cosmos_ray.config.base import one_of


class Sizes(NamedTuple):
    square: tuple[int, int]  # each is a width and a height
    standard: tuple[int, int]
    wide: tuple[int, int]
    max_frames: int
    shift: float


TIERS = {
    "256": Sizes((256, 256), (320, 256), (320, 192), 400, 3.0),
    "480": Sizes((640, 640), (736, 544), (832, 480), 300, 5.0),
    "704": Sizes((960, 960), (1088, 832), (1280, 704), 200, 10.0),
    "720": Sizes((960, 960), (1104, 832), (1280, 720), 200, 10.0),
    "768": Sizes((1024, 1024), (1184, 880), (1360, 768), 200, 10.0),
}
RATIOS = ("1,1", "4,3", "3,4", "16,9", "9,16")

Tier = Annotated[str, one_of(*TIERS)]
Ratio = Annotated[str, one_of(*RATIOS)]
Side = Annotated[int, Field(ge=16, le=8192, multiple_of=16)]


def size_of(tier: str, ratio: str) -> tuple[int, int]:
    square, standard, wide = TIERS[tier][:3]
    return (square, standard, standard[::-1], wide, wide[::-1])[RATIOS.index(ratio)]


def nearest_ratio(tier: str, width: int, height: int) -> str:
    def distance(ratio: str) -> float:
        across, down = size_of(tier, ratio)
        return abs(down / across - height / width)

    return min(RATIOS, key=distance)


def canvas_for(tier: str, width: int, height: int) -> tuple[int, int]:
    return size_of(tier, nearest_ratio(tier, width, height))


def whole_latents(frames: int, chunk: int = 1) -> int:
    """Rounded up to 4k + 1, where k is a multiple of `chunk`."""
    return frames + (1 - frames) % (4 * chunk)
