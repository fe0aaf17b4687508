"""What a family of policies writes. Training, rollouts, `eval` and `serve` all run this class."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.protocols.policy import Observation
from cosmos_ray.protocols.schedule import Schedule

Inputs = dict[str, np.ndarray]


class FlowPolicy:
    """A flow from noise at t = 1 to a chunk of normalised actions at t = 0.

    It is built with its parameters on the meta device, and always runs in evaluation mode. Rows of
    a batch must not affect each other, or PPO's ratio would not start at 1.
    """

    library: nn.Module  # all its weights
    shape: tuple[int, ...]  # of one row's noise, usually [horizon, channels] with their padding
    feature_size: int
    learns_padding: ClassVar[bool] = False  # whether cloning teaches the padding to become zero
    graphable: ClassVar[bool] = False  # it never waits for the card, so CUDA graphs can replay it
    spare_keys: ClassVar[tuple[str, ...]] = ()  # patterns of stored tensors that it does not use
    # Set before any of the methods below is called. Weights are in `dtype` while they compute.
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, folder: Path, rules: Conventions) -> None:
        self.folder, self.rules = folder, rules

    def read(self, observation: Observation) -> Inputs:
        """The arrays that `condition` needs of one row. PPO keeps them, so they should be small."""
        raise NotImplementedError

    def condition(self, inputs: dict[str, Tensor]) -> Any:
        """All that depends on neither the noise nor the time. It serves any number of steps.

        `inputs` are the rows' arrays, stacked; where they differ in length, zeros end the shorter.
        """
        raise NotImplementedError

    def velocity(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        """Noise less data, like `x`, which is fp32 [rows, *shape]. `t` is fp32 [rows]."""
        raise NotImplementedError

    def features(self, condition: Any) -> Tensor:
        """[rows, feature_size]: what PPO's value head reads."""
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding and of activation checkpointing. Every pass must call each."""
        return []

    def stored_keys(self, keys: Collection[str]) -> dict[str, list[str]]:
        """By the names of `library.state_dict()`, those of the checkpoint's `keys` that hold it."""
        return {key: [key] for key in keys}

    def save_assets(self, target: Path) -> None:
        """All that an export needs besides its weights and its conventions."""
        for file in self.folder.glob("*.json"):
            if not file.name.startswith("cosmos_ray") and not file.name.endswith(".index.json"):
                shutil.copyfile(file, target / file.name)

    def noise(self, seed: int) -> Tensor:
        """From a CPU generator: one seed gives one chunk everywhere."""
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(seed))

    def actions(self, x: Tensor) -> Tensor:
        """[rows, action_chunk_size, raw_action_dim], without the padding."""
        return x[:, : self.rules.action_chunk_size, : self.rules.raw_action_dim]

    def finished(self, actions: Tensor) -> Tensor:
        """What is left to do to sampled actions, and to those that are taught: clipping, say."""
        return actions

    def value(self, condition: Any) -> Tensor:
        """[rows], where a run has added the head. Its loss does not reach the policy."""
        head = self.library.get_submodule("value_head")
        return head(self.features(condition).detach().to(self.dtype))[:, 0].float()

    def logprob(self, densities: Tensor) -> Tensor:
        """Of each row, from that of each value. Only the actions that reach the robot count."""
        return self.actions(densities)[:, : self.rules.executed].sum((1, 2))

    def schedule(self, rows: int) -> Schedule:
        """For so many rows, end to end."""
        steps = self.rules.num_steps
        return Schedule([1 - step / steps for step in range(steps + 1)])
