"""The defaults that a checkpoint has of its own, in `cosmos_ray_defaults.json`."""

from cosmos_ray.config.sizes import TIERS
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference.samples.layers import Layer, field_named, validated
from cosmos_ray.inference.samples.schema import VIDEO_MODES, Canvas, Diffusion, Sample
from cosmos_ray.models.cosmos3.card import SAMPLE_DEFAULTS, Card

# None of them names a file, since a checkpoint may be a stranger's.
FIELDS = {
    *Canvas.model_fields,
    *Diffusion.model_fields,
    "system_prompt",
    "num_video_frames_per_chunk",
}
FIELDS -= {"negative_prompt_file", "sound_path", "enable_sound"}


def checked_defaults(card: Card) -> Layer:
    given = {field_named(key): value for key, value in card.defaults.items() if value is not None}
    try:
        for key in sorted(given.keys() - FIELDS):
            raise UserError(f"{key}: a checkpoint cannot set it.{did_you_mean(key, FIELDS)}")
        own = validated(given)
        if bool(own.width) != bool(own.height):
            raise UserError("width, height: give both or neither.")
    except UserError as error:
        raise UserError(f"{card.source.path}/{SAMPLE_DEFAULTS}: {error}") from None
    layer = own.model_dump(include=set(given))
    if own.width and own.height and not own.resolution:  # for a sample that asks for a ratio
        area = own.width * own.height
        layer["resolution"] = min(TIERS, key=lambda tier: abs(TIERS[tier].square[0] ** 2 - area))
    return layer


def defaults_for(asked: Sample, card: Card) -> Layer:
    """Those that do not contradict what is `asked`."""
    left_out = set[str]()
    if asked.resolution or asked.aspect_ratio or asked.width or asked.height:
        left_out |= {"width", "height"}
    if asked.model_mode not in VIDEO_MODES or asked.hints or card.defaults.get("num_frames") == 1:
        left_out.add("num_frames")
    if asked.hints:  # a control has its own rate, and strengths that suit it
        left_out |= {"fps", "guidance", "shift"}
    return {key: value for key, value in card.defaults.items() if key not in left_out}
