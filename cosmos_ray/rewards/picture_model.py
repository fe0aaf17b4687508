"""The `model` reward for pictures. A video gets the mean over some of its frames."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import cosine_similarity
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification

from cosmos_ray.config.sampling import RewardSettings
from cosmos_ray.rewards.pixels import some_frames
from cosmos_ray.rewards.pretrained import Pretrained
from cosmos_ray.rewards.scorer import Candidates, Score, Scorer


class _PictureModel(Scorer):
    reads = "pictures"
    _kind: Any

    def __init__(self, source: Pretrained, unused: set[str]) -> None:
        source.check(unused)
        self._source, self.batch_size = source, source.args.batch_size
        self._processor = source.image_processor(AutoImageProcessor)

    def load(self, settings: RewardSettings) -> None:
        # A group's scores lie close together, and bfloat16 rounds eight times as coarsely.
        self._model = self._source.load(self._kind, settings, torch.float16)

    @torch.inference_mode()
    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        samples = [
            [(group.example.question, f) for f in some_frames(video, self._source.args.frames)]
            for group in groups
            for video in group.videos
        ]
        pairs, scores = list(itertools.chain(*samples)), list[float]()
        for at in range(0, len(pairs), self.batch_size):
            prompts, frames = zip(*pairs[at : at + self.batch_size], strict=True)
            pixels = self._processor(list(map(Image.fromarray, frames)), return_tensors="pt")
            scores += self._rate(prompts, pixels.to(self._model.device, self._model.dtype)).tolist()
        rest = iter(scores)
        return [statistics.fmean(itertools.islice(rest, len(sample))) for sample in samples]

    def _rate(self, prompts: Sequence[str], pixels: Any) -> torch.Tensor:
        raise NotImplementedError


class Matcher(_PictureModel):
    """CLIP's or SigLIP's logit for the prompt and the picture. PickScore is such a model."""

    _kind = AutoModel

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, unused={"label", "max_length"})
        self._tokenizer = source.tokenizer()

    def _rate(self, prompts: Sequence[str], pixels: Any) -> torch.Tensor:
        model, distinct = self._model, list(dict.fromkeys(prompts))
        # SigLIP reads its last position, so it needs the padding that it was trained with.
        length = model.config.text_config.max_position_embeddings
        text = self._tokenizer(
            distinct, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        out = model(**text.to(model.device), **pixels)
        wanted = out.text_embeds[[distinct.index(prompt) for prompt in prompts]]
        cosines = cosine_similarity(wanted.float(), out.image_embeds.float())
        return model.logit_scale.float().exp() * cosines + getattr(model, "logit_bias", 0)


class Classifier(_PictureModel):
    _kind = AutoModelForImageClassification

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, unused={"max_length"})
        self._output = source.output_index()

    def _rate(self, prompts: Sequence[str], pixels: Any) -> torch.Tensor:
        return self._source.activate(self._model(**pixels).logits.float())[:, self._output]
