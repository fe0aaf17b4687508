"""What is too much for one request."""

from cosmos_ray import video
from cosmos_ray.config.sizes import size_of
from cosmos_ray.inference.samples.schema import ACTION_MODES, VIDEO_MODES, Sample
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.settings import Limits

FRAMES_SHOWN = 32  # of a video, to a language model


class OverLimit(Refusal):
    """It keeps its status even where a protocol tells its failures with 200."""


def require_within(limits: Limits, limit: str, key: str, value: int) -> None:
    if value > (most := getattr(limits, limit)):
        flag = f"--max-{limit.replace('_', '-')}"
        raise OverLimit(422, f"{key}: {value} is over this server's limit of {most} ({flag}).")


def too_large(limits: Limits, what: str) -> Refusal:
    return Refusal(413, f"{what} is over this server's limit of {limits.body_mib:g} MiB.")


def check_sample(sample: Sample, limits: Limits, causal: bool = False) -> None:
    if sample.model_mode == "reasoner":
        require_within(limits, "tokens", "max_new_tokens", sample.max_new_tokens)
        return
    if sample.prompt_upsampling:
        key = "prompt_upsampler_max_tokens"
        require_within(limits, "tokens", key, sample.prompt_upsampler_max_tokens)
    texts = sample.prompt, sample.negative_prompt, sample.system_prompt
    require_within(limits, "prompt_characters", "the prompts", sum(len(t or "") for t in texts))
    acts = sample.model_mode in ACTION_MODES
    width, height = size_of(str(sample.image_size if acts else sample.resolution), "16,9")
    if sample.width and sample.height and not acts:
        width, height = sample.width, sample.height
    elif sample.model_mode == "image2image" and not sample.hints:
        width = height = 1  # it keeps its input's size, within 512 x 512
    require_within(limits, "pixels", "width x height", width * height)
    require_within(limits, "steps", "num_steps", sample.num_steps)
    key = "num_video_frames_per_chunk" if sample.hints else "num_frames"
    as_long_as_its_control = causal and sample.hints
    if acts or (sample.model_mode in VIDEO_MODES and not as_long_as_its_control):
        require_within(limits, "frames", key, getattr(sample, key) or 1)


def check_input(sample: Sample, role: str, data: bytes, limits: Limits) -> None:
    if role in ("sound", "action"):
        return
    pixels, frames = check_media(data, key := sample.key_of(role), limits)
    if sample.hints:
        frames = min(frames, sample.max_frames) if sample.model_mode in VIDEO_MODES else 1
        require_within(limits, "frames", f"{key}'s frames, or max_frames", frames)
    elif sample.model_mode == "inverse_dynamics":
        frames = min(frames, sample.action_chunk_size + 1)
    else:
        given = max(sample.condition_frame_indexes_vision, default=0) * 4 + 1
        frames = min(frames, FRAMES_SHOWN if sample.model_mode == "reasoner" else given)
    require_decodable(pixels * frames, key, limits)


def require_decodable(pixels: int, key: str, limits: Limits) -> None:
    """A small file may hold a great many. No more are read than the largest output has."""
    if pixels > (most := max(limits.pixels * limits.frames, limits.input_pixels)):
        raise OverLimit(422, f"{key}: the frames that are read have over {most} pixels in all.")


def check_media(data: bytes, key: str, limits: Limits) -> tuple[int, int]:
    pixels, frames = video.measure(data, key)
    require_within(limits, "input_pixels", f"{key}'s pixels", pixels)
    require_within(limits, "input_frames", f"{key}'s frames", frames)
    return pixels, frames
