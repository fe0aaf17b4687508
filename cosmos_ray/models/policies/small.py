"""A small flow policy that trains on a CPU: a convolutional net for each camera, and an MLP."""

import math
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from cosmos_ray.config.base import Section
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.validate import validate
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.base import FlowPolicy, Inputs
from cosmos_ray.models.source import read_json
from cosmos_ray.protocols.policy import Observation
from cosmos_ray.protocols.seeds import seed_for

WORD_BUCKETS, WAVES, KEYPOINTS = 1024, 4, 16


class Sizes(Section):
    model_type: str = ""
    width: Annotated[int, Field(ge=8, le=8192)] = 256
    layers: Annotated[int, Field(ge=1, le=64)] = 3
    image_size: Annotated[int, Field(ge=16, le=512)] = 64


class Eye(nn.Module):
    """Says where in the picture each of some learnt features is."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.GroupNorm(4, 16), nn.SiLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.SiLU()),
            nn.Conv2d(32, KEYPOINTS, 3, 1, 1),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.layers(pixels)
        weights = maps.flatten(2).softmax(-1).view_as(maps)
        axis = torch.linspace(-1, 1, maps.shape[-1], device=maps.device, dtype=maps.dtype)
        return torch.cat([weights.sum(2) @ axis, weights.sum(3) @ axis], dim=1)


class Network(nn.Module):
    def __init__(self, sizes: Sizes, cameras: int, senses: int, values: int) -> None:
        super().__init__()
        width = sizes.width
        self.eyes = nn.ModuleList(Eye() for _ in range(cameras))
        self.words = nn.Embedding(WORD_BUCKETS, width)
        nn.init.zeros_(self.words.weight)
        self.senses = nn.Linear(senses, width)
        self.way_in = nn.Linear(values + 2 * WAVES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(sizes.layers)
        )
        self.way_out = nn.Linear(width, values)


class SmallPolicy(FlowPolicy):
    library: Network

    def __init__(self, folder: Path, rules: Conventions) -> None:
        super().__init__(folder, rules)
        if rules.family_args:
            raise UserError(
                "family_args: the family small takes none. Its config.json has its sizes."
            )
        try:
            self._sizes = validate(Sizes, read_json(folder / "config.json"))
        except (UserError, FileNotFoundError) as error:
            raise UserError(f"{folder / 'config.json'}: {error}") from None
        self.shape, cameras = (
            (rules.action_chunk_size, rules.raw_action_dim),
            len(rules.camera_keys),
        )
        numbers = rules.state_rows * (rules.state_dim or rules.raw_action_dim)
        senses = numbers + cameras * 2 * KEYPOINTS
        self.library = Network(self._sizes, cameras, senses, math.prod(self.shape))
        self.feature_size = self._sizes.width

    def read(self, observation: Observation) -> Inputs:
        words = re.findall(r"\w+", observation.prompt.lower())[:64] or [""]
        ids = [1 + seed_for(word) % (WORD_BUCKETS - 1) for word in words]  # 0 is padding
        inputs = {"state": observation.state.ravel(), "words": np.array(ids)}
        if observation.images:
            size = (self._sizes.image_size,) * 2
            pictures = [
                Image.fromarray(each).resize(size, Image.Resampling.BILINEAR)
                for each in observation.images
            ]
            inputs["pictures"] = np.stack([np.asarray(each) for each in pictures])
        return inputs

    def condition(self, inputs: dict[str, Tensor]) -> Tensor:
        library, senses = self.library, [inputs["state"].to(self.dtype)]
        for at, eye in enumerate(library.eyes):
            senses.append(
                eye(inputs["pictures"][:, at].permute(0, 3, 1, 2).to(self.dtype) / 127.5 - 1)
            )
        said = (inputs["words"] > 0)[..., None]
        words = (library.words(inputs["words"]) * said).sum(1) / said.sum(1)
        return library.senses(torch.cat(senses, dim=1)) + words

    def velocity(self, x: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        phases = t[:, None] * torch.arange(1, WAVES + 1, device=t.device) * (math.pi / 2)
        told = torch.cat([x.flatten(1), phases.sin(), phases.cos()], dim=1)
        hidden = self.library.way_in(told.to(self.dtype)) + condition
        for block in self.library.blocks:
            hidden = hidden + block(hidden)
        return self.library.way_out(hidden).view_as(x)

    def features(self, condition: Tensor) -> Tensor:
        return condition
