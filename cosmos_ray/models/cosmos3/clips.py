"""Captioned pictures and videos, and pairs of them: their window, their size and their pixels."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.config.sizes import TIERS, nearest_ratio, size_of
from cosmos_ray.errors import UserError
from cosmos_ray.excerpts import Reel
from cosmos_ray.models.cosmos3 import alignment, controls, latent_cache
from cosmos_ray.models.cosmos3.card import Card
from cosmos_ray.models.cosmos3.codecs import latent_frames
from cosmos_ray.models.cosmos3.encoder import DEFAULT_FPS, SceneEncoder
from cosmos_ray.models.cosmos3.fitting import covering
from cosmos_ray.models.cosmos3.recorder import NO_SOUND_ENCODER, Raw
from cosmos_ray.models.source import model_files, read_json
from cosmos_ray.protocols.batch import Batch, Example, Fields
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.video import MAX_DECODED_BYTES

OPENED_ROWS = 5000  # whose control files are measured before a run; the others' when they are read


class Undecodable(UserError):
    """A row that a run may go on without."""


class SoundForm(NamedTuple):
    rate: int
    channels: int
    hop: int  # samples to a token


class Cut(NamedTuple):
    """What is taken of a row's clips."""

    tier: str
    width: int
    height: int
    frames: int
    fps: float
    starts: list[float]  # each clip's second


class ClipEncoder(SceneEncoder):
    _data: ClipData

    def __init__(self, model: ModelSettings, data: ClipData, seed: int) -> None:
        super().__init__(model, data, seed)
        self._sound = _sound_form(self.card) if data.sound else None
        folder = data.latent_cache
        self._cache = latent_cache.LatentCache(folder, self.card, data.sound) if folder else None
        self._opened = 0

    def fits(self, example: Example) -> bool:
        if "controls" in example.clips[0] and self._opened < OPENED_ROWS:
            self._opened += 1
            alignment.check_headers(example)
        return super().fits(example)

    def encode(self, example: Example, key: int) -> Batch:
        rng = random.Random(seed_for(self._seed, "window", key))
        window = rng.choice(example.clips[0].get("windows") or [{}])
        hints = controls.drawn(
            self._data.controls, random.Random(seed_for(self._seed, "controls", key))
        )
        try:
            reels = _skippable(lambda: [Reel(part, example.origin) for part in example.clips])
            cut = _skippable(lambda: self._cut(reels, window, rng, example))
            members = self._members(reels, cut)
            if hints:
                own = members[0].get("media")
                members[0]["controls"] = self._controls(example, hints, reels[0], cut, own)
        except Undecodable as error:
            return Batch(skipped=(str(error),))
        words = self.worded(window.get("caption", example.question), *cut[:5], hints=hints)
        tokens = self.tokens(self.latent_shape(cut.width, cut.height, cut.frames)) * (
            1 + len(hints)
        )
        tokens += self._sound_tokens(members[0])
        words["example"] = replace(example, prompt=words["prompt"], clips=())  # for a reward
        return self.group(key, [words | member for member in members], tokens)

    def frames_of(self, example: Example) -> int:
        """That its longest window gives; 0 if it cannot be read."""
        try:
            reels = [Reel(part, example.origin) for part in example.clips]
            windows = example.clips[0].get("windows") or [{}]
            return max(self._cut(reels, own, random.Random(0), example).frames for own in windows)
        except UserError:
            return 0

    def recorded(self, identity: Callable[[], Any], decode: Callable[[], Raw]) -> Fields:
        """The cache's `recordings`, or else `media`, whose latents the trainer will put there.
        `identity` gives, fit for JSON, all that decides what `decode` gives."""
        if self._cache is None:
            return {"media": decode()}
        slot = self._cache.slot([self.precision, identity()])
        if recordings := latent_cache.load(slot):
            return {"recordings": recordings}
        return {"media": decode().kept_in(slot)}

    def _cut(
        self, reels: list[Reel], window: dict[str, Any], rng: random.Random, example: Example
    ) -> Cut:
        data, (tier, width, height) = self._data, self._bucket(reels)
        still = Cut(tier, width, height, 1, data.fps or DEFAULT_FPS, [0.0] * len(reels))
        if all(reel.is_still for reel in reels):
            return still
        if any(reel.is_still for reel in reels):
            raise UserError(f"{example.origin}: it pairs a picture with a video")
        first, last = window.get("start", 0), window.get("end", math.inf)
        if first >= (total := len(reels[0].times)):
            name = example.clips[0].get("path", "its video")
            raise UserError(f"{example.origin}: {name} has {total} frames, so no frame {first}")
        fps = data.fps or reels[0].fps / window.get("step", 1)
        there = min(reel.moments(first, min(last, len(reel.times) - 1), fps) for reel in reels)
        limit = data.num_frames or TIERS[tier].max_frames
        frames = (min(there, limit) - 1) // 4 * 4 + 1
        if frames * width * height * 3 > MAX_DECODED_BYTES:
            raise UserError(
                f"{example.origin}: {frames} frames of {width} x {height} are over "
                f"{MAX_DECODED_BYTES} bytes. Lower data.num_frames"
            )
        offset = rng.randint(0, there - frames) / fps if there > limit else 0
        starts = [float(reel.times[first]) + offset for reel in reels]
        return Cut(tier, width, height, frames, fps if frames > 1 else still.fps, starts)

    def _bucket(self, reels: Sequence[Reel]) -> tuple[str, int, int]:
        data = self._data
        if data.width and data.height:
            return data.resolution[0], data.width, data.height
        buckets = [
            (tier, *size_of(tier, data.aspect_ratio or nearest_ratio(tier, *reels[0].size)))
            for tier in sorted(data.resolution, key=int)
        ]
        across, down = np.min([reel.size for reel in reels], axis=0)
        return [buckets[0], *(b for b in buckets if b[1] <= across and b[2] <= down)][-1]

    def _members(self, reels: list[Reel], cut: Cut) -> list[Fields]:
        form = self._sound if cut.frames > 1 else None
        shown = [r.shown(at, cut.frames, cut.fps) for r, at in zip(reels, cut.starts, strict=True)]

        @cache
        def waves() -> Sequence[np.ndarray | None]:
            if form:
                shape = form.rate, form.channels, int(cut.frames / cut.fps * form.rate)
                heard = [r.sound(at, *shape) for r, at in zip(reels, cut.starts, strict=True)]
                if all(wave.any() for wave in heard):  # a pair's clips must have one shape
                    return heard
            return [None] * len(reels)

        def identity(at: int) -> Any:
            heard = form and [[reel.digest for reel in reels], cut.starts]
            return [reels[at].digest, shown[at], cut.width, cut.height, cut.fps, heard]

        def decode(at: int) -> Raw:
            return Raw(_fitted(reels[at], shown[at], cut), cut.fps, wave=waves()[at])

        return [
            self.recorded(partial(identity, at), partial(_skippable, partial(decode, at)))
            for at in range(len(reels))
        ]

    def _controls(
        self, example: Example, hints: dict[str, str], clip: Reel, cut: Cut, decoded: Raw | None
    ) -> tuple[Raw | Recording, ...]:
        """Each has the clip's frame numbers, and a file of its own in the cache."""
        shown = clip.shown(cut.starts[0], cut.frames, cut.fps)
        footage = cache(lambda: decoded.frames if decoded else _fitted(clip, shown, cut))

        def control(name: str, preset: str) -> Raw | Recording:
            part = example.clips[0].get("controls", {}).get(name)
            reel = _skippable(lambda: Reel(part, example.origin)) if part else clip

            def decode() -> Raw:
                if part:
                    alignment.require_aligned(
                        example, name, *map(alignment.Extent.of, (clip, reel))
                    )
                frames = (
                    _fitted(reel, shown, cut) if part else controls.DERIVED[name](footage(), preset)
                )
                return Raw(frames, cut.fps, given=latent_frames(cut.frames))

            fields = self.recorded(
                lambda: [reel.digest, shown, cut.width, cut.height, cut.fps, name, preset],
                partial(_skippable, decode),
            )
            return fields.get("media") or fields["recordings"][0]

        return tuple(control(*each) for each in hints.items())

    def _sound_tokens(self, fields: Fields) -> int:
        if (raw := fields.get("media")) is None:
            return sum(each.frames for each in fields["recordings"] if each.kind == "sound")
        if self._sound is None or raw.wave is None:
            return 0
        return math.ceil(raw.wave.shape[1] / self._sound.hop)


def _fitted(reel: Reel, shown: list[int], cut: Cut) -> np.ndarray:
    frames = np.empty((cut.frames, cut.height, cut.width, 3), np.uint8)
    for place, frame in zip(frames, reel.frames(shown), strict=True):
        place[:] = covering(frame[None], cut.width, cut.height)[0]
    return frames


def _skippable(read: Callable[[], Any]) -> Any:
    """Tells a bad clip from a bad setting or cache, which must stop the run."""
    try:
        return read()
    except UserError as error:
        raise Undecodable(str(error)) from None


def _sound_form(card: Card) -> SoundForm:
    name = "sound_tokenizer/config.json"
    if not card.transformer["sound_gen"]:
        raise UserError(f"data.sound: {card.source.path} makes no sound. Set it to false.")
    config = read_json(model_files(card.source, [name], card.key) / name)
    if not config.get("encoder_enabled", True):
        raise UserError(NO_SOUND_ENCODER)
    hop = config.get("hop_size") or math.prod(config.get("dec_strides", (1920,)))
    return SoundForm(config.get("sampling_rate", 48_000), config.get("dec_out_channels", 2), hop)
