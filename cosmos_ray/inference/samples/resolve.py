"""From a file's fields and the flags to complete samples: flags, then the file, then defaults."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from cosmos_ray.config.sizes import TIERS, nearest_ratio, size_of, whole_latents
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference import inputs
from cosmos_ray.inference.samples.checks import cautions, refusals
from cosmos_ray.inference.samples.files import Entry, entries_in
from cosmos_ray.inference.samples.layers import Find, Layer, layer_of, merged, named_file, validated
from cosmos_ray.inference.samples.schema import (
    ACTION_MODES,
    IMAGE_MODES,
    OF_A_POLICY,
    VIDEO_MODES,
    Sample,
)
from cosmos_ray.inference.samples.stored import defaults_for
from cosmos_ray.models.cosmos3.card import Card
from cosmos_ray.models.cosmos3.embodiments import Embodiment
from cosmos_ray.storage import Place

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v")
_BY_MODE: dict[str | None, Layer] = {
    "text2image": {"num_steps": 50, "guidance": 4.0, "shift": 3.0},
    "image2image": {"shift": 5.0},
    **{mode: {"num_steps": 30, "guidance": 1.0} for mode in ACTION_MODES},
}
_BY_ONLY_HINT: dict[str, Layer] = {
    **{hint: {"guidance": 3.0, "control_guidance": 1.5} for hint in ("edge", "blur", "depth")},
    "seg": {"guidance": 3.0, "control_guidance": 2.0},
    "wsm": {"guidance": 1.0, "control_guidance": 3.0, "fps": 10, "num_video_frames_per_chunk": 101},
}


@dataclass(frozen=True)
class Resolver:
    card: Card
    embodiments: Mapping[str, Embodiment]
    output: Place
    flags: Layer
    sampler: str
    find: Find = inputs.located

    def __call__(self, entry: Entry) -> tuple[list[Sample], list[str]]:
        """One sample for each output, and warnings."""
        own = layer_of(entry.values, entry.folder, self.find)
        given = merged({"name": entry.name}, own, self.flags)
        if isinstance(path := given.get("defaults_file"), str):
            first, *others = entries_in(named_file(path, "defaults_file"))
            if others:
                raise UserError(f"defaults_file: {path} holds more than one object.")
            given = merged(layer_of(first.values, first.folder, self.find), given)
        if self.flags.keys() & {"resolution", "aspect_ratio"}:  # or the file's size would win
            given |= {side: self.flags.get(side) for side in ("width", "height")}
        asked = validated(given)
        mode = asked.model_mode or _mode_of(asked, self.card.defaults.get("num_frames"))
        asked = asked.model_copy(update={"model_mode": mode})
        given |= {"model_mode": asked.model_mode}
        sample = validated(self._defaults(asked) | given)
        sample = sample.model_copy(update=self._derived(sample))
        if problems := list(refusals(sample, asked, self.card)):
            raise UserError(" ".join(problems))
        warnings = list(
            cautions(sample, asked, own.keys(), self.card, self.embodiments, self.sampler)
        )
        return self._outputs(sample), warnings

    def _defaults(self, asked: Sample) -> Layer:
        mode, card = asked.model_mode, self.card
        if mode == "reasoner":
            return {"video_fps": card.media.get("fps") or 2.0}
        tier = asked.resolution or card.tier
        defaults = {"fps": None if asked.hints else 24} | _BY_MODE.get(mode, {})
        if mode not in ACTION_MODES:
            defaults["resolution"] = tier
        if len(asked.hints) == 1:
            defaults |= {"shift": 10.0} | _BY_ONLY_HINT[next(iter(asked.hints))]
        elif mode in VIDEO_MODES and not asked.hints:
            defaults["num_frames"] = 121 if card.is_edge else 189
            if asked.vision_path:
                source = _kind_of(asked.vision_path) or str(mode).partition("2")[0]
                more = (card.chunking.size if card.chunking else 1) * (source == "video")
                defaults["condition_frame_indexes_vision"] = tuple(range(1 + more))
        if asked.defaults_file:  # it takes the place of all but what no sample can do without
            defaults["shift"] = TIERS[str(asked.image_size) if mode in ACTION_MODES else tier].shift
        elif mode in VIDEO_MODES and not card.sigmas:
            defaults["negative_prompt"] = card.negative_prompt
        if mode not in ACTION_MODES:
            defaults |= defaults_for(asked, card)
        elif rules := card.policy_for(asked.domain_name):
            defaults |= rules.model_dump(include=OF_A_POLICY) | {"image_size": rules.resolution}
        if asked.hints and (card.regime or card.defaults):  # trained here, at its clips' rate
            defaults["fps"] = None
        if asked.hints and card.regime:
            defaults["control_guidance"] = 1.0
        return defaults | ({"num_steps": len(card.sigmas), "guidance": 1.0} if card.sigmas else {})

    def _derived(self, sample: Sample) -> Layer:
        mode, derived = sample.model_mode, Layer(enable_sound=sample.enable_sound)
        derived["enable_sound"] |= bool(sample.sound_path)
        if mode == "reasoner":
            return {}
        if mode in ACTION_MODES:
            return derived | self._embodiment(sample) | {"num_frames": sample.action_chunk_size + 1}
        if mode in IMAGE_MODES:
            derived["num_frames"] = 1
        elif sample.num_frames:
            derived["num_frames"] = whole_latents(sample.num_frames)
        tier, ratio = str(sample.resolution), sample.aspect_ratio
        if sample.width and sample.height:
            return derived | {"aspect_ratio": nearest_ratio(tier, sample.width, sample.height)}
        if not ratio and (mode == "image2image" or (sample.hints and not sample.vision_path)):
            return derived  # the size follows the input
        ratio = ratio or ("1,1" if mode == "text2image" else "16,9")
        width, height = size_of(tier, ratio)
        return derived | {"aspect_ratio": ratio, "width": width, "height": height}

    def _embodiment(self, sample: Sample) -> Layer:
        if sample.domain_name is None:
            raise UserError(f"domain_name: {sample.model_mode} needs it, such as av or pusht.")
        if (body := self.embodiments.get(sample.domain_name)) is None:
            if sample.domain_id is None:
                raise UserError(
                    f"domain_name: there is no embodiment {sample.domain_name}."
                    f"{did_you_mean(sample.domain_name, self.embodiments)} Declare your own with "
                    "domain_id and raw_action_dim, or in --embodiments."
                )
            return {}
        return {
            "domain_id": body.domain_id if sample.domain_id is None else sample.domain_id,
            "raw_action_dim": sample.raw_action_dim or body.raw_action_dim,
        }

    def _outputs(self, sample: Sample) -> list[Sample]:
        folder, seed = self.output / sample.name, sample.seed
        if seed is None:
            digest = hashlib.sha256(f"{sample.name}|{folder}".encode()).digest()
            seed = int.from_bytes(digest[:4], "big") & (2**31 - 1)
        count = sample.num_outputs
        folders = [folder / str(index) for index in range(count)] if count > 1 else [folder]
        return [
            sample.model_copy(update={"seed": seed + n, "num_outputs": 1, "output_dir": str(each)})
            for n, each in enumerate(folders)
        ]


def _kind_of(path: str) -> str | None:
    suffix = inputs.suffix_of(path)
    return "image" if suffix in IMAGE_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else None


def _mode_of(sample: Sample, usual_frames: int | None) -> str:
    if not (source := _kind_of(sample.vision_path) if sample.vision_path else "text"):
        raise UserError("vision_path: its ending tells no picture or video. Set model_mode.")
    if (sample.num_frames or usual_frames) == 1:
        return "text2image" if source == "text" else "image2image"
    return f"{source}2video"
