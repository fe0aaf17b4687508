"""What a sample cannot ask for, and what it may ask for by mistake."""

from collections.abc import Iterable, Iterator, Mapping

from cosmos_ray.config.sizes import TIERS, whole_latents
from cosmos_ray.inference.samples.schema import ACTION_MODES, IMAGE_MODES, VIDEO_MODES, Sample
from cosmos_ray.models.cosmos3.card import Card
from cosmos_ray.models.cosmos3.embodiments import PUBLISHED, Embodiment


def refusals(sample: Sample, asked: Sample, card: Card) -> Iterator[str]:
    """`asked` is the sample before its defaults."""
    mode, model = sample.model_mode, card.source.path
    if sample.hints and (mode == "reasoner" or mode in ACTION_MODES):
        yield f"{next(iter(sample.hints))}: {mode} takes no control video."
    if sample.enable_sound and not (mode in VIDEO_MODES + ACTION_MODES and not sample.hints):
        yield f"enable_sound, sound_path: {'transfer' if sample.hints else mode} has no sound."
    elif sample.enable_sound and not card.transformer.get("sound_gen"):
        yield f"enable_sound, sound_path: {model} makes no sound. Nano and Super do."
    if sample.prompt_upsampling and mode not in ("text2image", *VIDEO_MODES):
        yield f"prompt_upsampling: there is none for {mode}."
    if (mode == "reasoner" or sample.prompt_upsampling) and not sample.prompt.strip():
        yield "prompt: it is empty."
    if mode == "reasoner":
        if not card.reasons:
            yield f"model_mode: {model} has no reasoner: its config.json is missing."
        return
    if card.source.is_policy:
        yield f"{model} is a robot's policy. Use `serve`, or `eval --suite`."
        return
    if not card.transformer:
        yield f"model_mode: {model} has no generator, so it runs only the mode reasoner."
        return
    if card.sigmas and (sample.num_steps, sample.guidance) != (len(card.sigmas), 1):
        yield f"num_steps, guidance: {model} is distilled to {len(card.sigmas)} steps, unguided."
    if card.chunking:
        yield from _of_chunks(sample, model, card.chunking.size)
    if bool(asked.width) != bool(asked.height):
        yield "width, height: give both or neither."
    if mode in IMAGE_MODES and asked.num_frames not in (None, 1):
        yield f"num_frames: {mode} makes one frame."
    if sample.hints:
        yield from _of_transfer(sample)
    elif bool(sample.vision_path) == str(mode).startswith("text"):
        yield f"vision_path: {mode} {'takes none' if sample.vision_path else 'needs it'}."
    elif mode in ACTION_MODES:
        yield from _of_action(sample, card)
    elif mode in VIDEO_MODES:
        yield from _of_video(sample)


def _of_chunks(sample: Sample, model: str, size: int) -> Iterator[str]:
    mode = sample.model_mode
    if mode in ACTION_MODES or (mode == "image2image" and not sample.hints):
        yield f"model_mode: {model} is causal, and has no {mode}."
    if sample.enable_sound:
        yield f"enable_sound, sound_path: {model} is causal, and makes no sound."
    if sample.hints and not sample.share_vision_temporal_positions:
        yield f"share_vision_temporal_positions: {model} is causal, so it must be true."
    given = sorted(set(sample.condition_frame_indexes_vision))
    if given and (given != list(range(len(given))) or (len(given) - 1) % size):
        yield (
            f"condition_frame_indexes_vision: {model} goes on from whole chunks: latent frame 0, "
            f"then {size} at a time."
        )
    if sample.hints and max(sample.num_first_chunk_conditional_frames - 1, 0) % (4 * size):
        yield (
            f"num_first_chunk_conditional_frames: {model} goes on from whole chunks: one frame, "
            f"then {4 * size} at a time."
        )


def _of_video(sample: Sample) -> Iterator[str]:
    if sample.model_mode == "audio_image2video" and not sample.sound_path:
        yield "sound_path: audio_image2video needs it."
    given, latents = set(sample.condition_frame_indexes_vision), (sample.num_frames or 1) // 4 + 1
    if sample.num_frames == 1:
        yield "num_frames: a video has 5 or more. For one, choose an image mode."
    elif sample.vision_path and not (given and max(given) < latents and len(given) < latents):
        yield (
            f"condition_frame_indexes_vision: {sample.num_frames} frames are {latents} latent "
            "frames, counted from 0. Name some of them, but not all."
        )


def _of_action(sample: Sample, card: Card) -> Iterator[str]:
    config = card.transformer
    if not config["action_gen"]:
        yield f"model_mode: {card.source.path} has no action layers."
        return
    if (sample.domain_id or 0) >= (domains := config["num_embodiment_domains"]):
        yield f"domain_id: the model has those from 0 to {domains - 1}."
    if (sample.raw_action_dim or 0) > config["action_dim"]:
        yield f"raw_action_dim: the model's actions have at most {config['action_dim']} channels."
    rules = card.policy_for(sample.domain_name)
    if rules and sample.raw_action_dim != rules.raw_action_dim:
        yield f"raw_action_dim: the checkpoint was trained on {rules.raw_action_dim} channels."
    if sample.state and not (rules and rules.state_rows):
        yield f"state: {card.source.path} was not trained to read one of {sample.domain_name}."
    elif rules and len(sample.state) % rules.state_width:
        yield f"state: give {rules.state_width} numbers for each step, the newest last."
    if sample.model_mode == "forward_dynamics":
        if not sample.action_path:
            yield "action_path: forward_dynamics needs it."
        if sample.action_chunk_size < 4:
            yield "action_chunk_size: frames are generated four at a time."
    elif not sample.raw_action_dim:
        yield f"raw_action_dim: {sample.domain_name} has no fixed width, so give one."


def _of_transfer(sample: Sample) -> Iterator[str]:
    for name, hint in sample.hints.items():
        if not hint.control_path and not (name in ("edge", "blur") and sample.vision_path):
            derived = ", or a vision_path to derive it from" * (name in ("edge", "blur"))
            yield f"{name}.control_path: give one{derived}."
        if hint.weight == 0 or hint.weight != next(iter(sample.hints.values())).weight:
            yield f"{name}.weight: controls weigh the same. Set their strength by control_guidance."
    chunk = whole_latents(sample.num_video_frames_per_chunk)
    if chunk == 1 and sample.model_mode in VIDEO_MODES:
        yield "num_video_frames_per_chunk: a chunk has 5 frames or more."
    for key in ("num_conditional_frames", "num_first_chunk_conditional_frames"):
        if getattr(sample, key) and whole_latents(getattr(sample, key)) >= chunk:
            yield f"{key}: it leaves nothing of num_video_frames_per_chunk to generate."
    for key in ("num_first_chunk_conditional_frames", "show_input"):
        if getattr(sample, key) and not sample.vision_path:
            yield f"{key}: it needs a vision_path."


def cautions(
    sample: Sample,
    asked: Sample,
    written: Iterable[str],
    card: Card,
    embodiments: Mapping[str, Embodiment],
    sampler: str,
) -> Iterator[str]:
    """`written` are the keys in its file: a flag may be meant for the other samples."""
    mode = "transfer" if sample.hints else sample.model_mode
    used = {key for group in sample.groups for key in group.model_fields}
    used -= {"shift"} if card.sigmas or sampler == "edm" else set()
    used -= {"num_conditional_frames"} if card.chunking else set()
    used -= {"sigma_max"} if sampler != "edm" else set()
    used -= {"resolution"} if mode == "image2image" and not sample.width else set()
    if sample.hints and all(hint.control_path for hint in sample.hints.values()):
        shown = sample.show_input or sample.num_first_chunk_conditional_frames
        if sample.vision_path and not shown:
            yield "vision_path: the model sees it only with num_first_chunk_conditional_frames."
    if not sample.prompt.strip() and mode not in ACTION_MODES:
        yield "There is no prompt."
    used -= {"num_frames"} if sample.hints and sample.num_frames != 1 else set()  # see max_frames
    used -= set() if sample.do_sample else {"temperature", "top_k", "top_p"}
    if unused := [key for key in written if key not in used and not asked.is_default(key)]:
        yield f"{', '.join(unused)}: no effect on this {mode} sample."
    if len(sample.hints) == 1 and next(iter(sample.hints.values())).weight != 1:
        yield "weight: no effect on a single control. Set its strength by control_guidance."
    if len(sample.hints) > 1 or (sample.wsm and sample.num_first_chunk_conditional_frames):
        yield "Only single controls are validated, and wsm only without given first frames."
    if mode in ACTION_MODES and sample.action_chunk_size % 4:
        yield "action_chunk_size: the video has frames only for a multiple of 4 actions."
    rules = card.policy_for(sample.domain_name) if mode in ACTION_MODES else None
    if rules and rules.state_rows and not sample.state:
        yield f"state: the checkpoint was trained to read one: {', '.join(rules.state_keys)}."
    if mode in ACTION_MODES and card.embodiments and sample.domain_name not in card.embodiments:
        yield f"This checkpoint was trained on {', '.join(card.embodiments)}, not on this domain."
    if mode in ACTION_MODES and (body := embodiments.get(str(sample.domain_name))):
        if body.raw_action_dim not in (None, sample.raw_action_dim):
            yield f"raw_action_dim: {sample.domain_name} usually has {body.raw_action_dim}."
    elif mode in VIDEO_MODES and not card.defaults:  # or else it is no published model
        most = TIERS[str(sample.resolution)].max_frames
        if not (card.chunking or 24 <= (sample.num_frames or 0) <= most):
            yield f"num_frames: the model was trained on 24 to {most} at this resolution."
        if not 10 <= (sample.fps or 0) <= 30:
            yield "fps: the model was trained on 10 to 30."
        if sample.negative_prompt is None and sample.guidance != 1 and not card.guessed:
            yield "There is no negative prompt, which videos need. Give --negative-prompt-file."


def beyond_diffusers(sample: Sample, card: Card) -> Iterator[str]:
    """The fields that the stock pipeline has no argument for."""
    body, acts = PUBLISHED.get(str(sample.domain_name)), sample.model_mode in ACTION_MODES
    rules = card.policy_for(sample.domain_name) if acts else None
    lacking = {
        "state": sample.state,
        "the trained prompt": rules and (rules.view_description or not rules.format_prompt_as_json),
        "model_mode": sample.model_mode == "image2image" and not sample.hints,
        "sound_path": sample.sound_path,
        "system_prompt": sample.system_prompt is not None,
        "normalize_cfg": sample.normalize_cfg,
        "guidance_interval": sample.guidance_interval and not sample.hints,
        "guidance": sample.hints and sample.guidance < 1,
        "share_vision_temporal_positions": not sample.share_vision_temporal_positions,
        "domain_id": acts and sample.domain_id != (body and body.domain_id),
        "view_point": acts and sample.view_point in ("top_down_2d_view", "video_game_view"),
        "a distilled checkpoint": card.sigmas and (acts or sample.hints or sample.enable_sound),
    }
    for key in (key for key in lacking if lacking[key] and sample.model_mode != "reasoner"):
        yield f"{key}: --backend diffusers cannot do this. Use --backend fast."
