"""From a checked example to the rows that a generator's trainers and engines read."""

import math
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.config.sizes import TIERS, nearest_ratio, size_of
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.captions import as_caption
from cosmos_ray.models.cosmos3.card import read_card
from cosmos_ray.models.cosmos3.codecs import latent_frames
from cosmos_ray.models.cosmos3.parts import tokenizer_of
from cosmos_ray.protocols.batch import Batch, Example, Fields, Inline, Row
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.seeds import seed_for

DEFAULT_FPS = 24.0
CACHED_TEXTS = 4096


class SceneEncoder:
    """Prompts to sample from. Their text is what `generate` would make of them."""

    precision = "float32"  # in which the trainer makes latents
    longest = 0  # the most tokens that an example so far may come to

    def __init__(self, model: ModelSettings, data: SceneData, seed: int) -> None:
        self.card, self._data, self._seed = read_card(model, "model.path"), data, seed
        self._tokenizer = tokenizer_of(self.card)
        self._stride = int(self.card.vae.get("scale_factor_spatial", 16))
        self.token_ids = lru_cache(CACHED_TEXTS)(self._tokenized)

    def fits(self, example: Example) -> bool:
        """Raises if there is no room for any caption. A clip's own size is not known yet."""
        data, tier = self._data, max(self._data.resolution, key=int)
        frames = most = data.num_frames or 1
        if example.clips and example.clips[0].get("type") != "video":
            frames = most = 1
        elif example.clips and not data.num_frames:
            frames, most = 5, TIERS[tier].max_frames
        hints = [control.name for control in getattr(data, "controls", ())]
        self.worded("a", *self._format(frames), hints=hints)
        each = self.tokens(self.latent_shape(*self._format(most, tier)[1:4]))
        self.longest = max(self.longest, each * (max(len(example.clips), 1) + len(hints)))
        return True

    def _format(self, frames: int, tier: str = "") -> tuple[str, int, int, int, float]:
        """The tier, width, height, frames and rate that the settings alone give."""
        data, tier = self._data, tier or self._data.resolution[0]
        width, height = size_of(tier, data.aspect_ratio or ("16,9" if frames > 1 else "1,1"))
        return tier, data.width or width, data.height or height, frames, data.fps or DEFAULT_FPS

    def encode(self, example: Example, key: int) -> Batch:
        tier, width, height, frames, fps = self._format(self._data.num_frames or 1)
        shape = self.latent_shape(width, height, frames)
        fields = self.worded(example.question, tier, width, height, frames, fps)
        blank = Recording("vision", np.zeros(shape, np.float32), fps)
        fields |= {"example": example, "recordings": (blank,)}
        return self.group(key, [fields], self.tokens(shape))

    def worded(
        self,
        caption: str,
        tier: str,
        width: int,
        height: int,
        frames: int,
        fps: float,
        *,
        hints: Collection[str] = (),
    ) -> Fields:
        """The fields `prompt`, `text`, `no_text` and `shift`. `hints` name the row's controls."""
        kind, ratio = "video" if frames > 1 else "image", nearest_ratio(tier, width, height)
        sentences = prompts.size_sentences(width, height, frames, fps)

        def ids(words: str) -> tuple[int, ...]:
            text = prompts.described(words, sentences, width, height, ratio, frames, fps)
            named = prompts.emphasized(text, hints if words else ())  # a negative prompt names none
            return self.token_ids(named, "transfer" if hints else kind)

        if len(text := ids(caption)) > self._data.max_caption_tokens:
            text = self._shortened(text, ids("a" if as_caption(caption) is None else '{"a": "a"}'))
        return {"prompt": caption, "text": text, "no_text": ids(""), "shift": TIERS[tier].shift}

    def _shortened(self, text: tuple[int, ...], least: tuple[int, ...]) -> tuple[int, ...]:
        """The caption loses its end. What follows it is as in `least`, which has hardly any."""
        if (limit := self._data.max_caption_tokens) < len(least):
            raise UserError(
                f"data.max_caption_tokens={limit} leaves no room for a caption: the text around "
                f"it takes {len(least)} tokens. Raise it."
            )
        pairs = enumerate(zip(text[::-1], least[::-1], strict=False))
        ending = next(count for count, (ours, theirs) in pairs if ours != theirs)
        return text[: limit - ending] + text[-ending:]

    def _tokenized(self, text: str, kind: str) -> tuple[int, ...]:
        if (system := self._data.system_prompt) is None:
            system = prompts.usual_system(self.card.pipeline, kind)
        return prompts.token_ids(self._tokenizer, text, system)

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, int, int, int]:
        channels = self.card.transformer.get("latent_channel", 48)
        return channels, latent_frames(frames), height // self._stride, width // self._stride

    def tokens(self, shape: tuple[int, ...]) -> int:
        """Of a vision track with latents of that shape."""
        patch = self.card.transformer.get("latent_patch_size", 2)
        return shape[1] * math.ceil(shape[2] / patch) * math.ceil(shape[3] / patch)

    def group(self, key: int, members: list[Fields], tokens: int) -> Batch:
        """`tokens` are those of each member, without its text."""
        rows = tuple(
            Row(seed_for(key, at) if at else key, key, at, len(fields["text"]), tokens)
            for at, fields in enumerate(members)
        )
        return Batch(rows, (Inline({r.id: f for r, f in zip(rows, members, strict=True)}),))
