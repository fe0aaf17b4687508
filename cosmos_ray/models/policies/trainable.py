"""A family of policies as a model that the trainer can shard."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cosmos_ray.models.fresh import fresh_weight
from cosmos_ray.models.policies.base import Inputs
from cosmos_ray.models.policies.network import empty_policy, family_class, stacked, value_head
from cosmos_ray.models.policies.weights import VALUE_HEAD, PolicyWeights
from cosmos_ray.models.robots.transforms import blank_observation
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow_sde import noisy_step
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.policy import Cloning, Retake, Retaken
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.protocols.seeds import seed_for


class TrainablePolicy(nn.Module):
    packs_rows = True

    def __init__(self, folder: Path, spec: TrainerSpec) -> None:
        super().__init__()
        assert spec.robot
        self._spec, self._from_scratch = spec, getattr(spec.model, "from_scratch", False)
        pipeline = [spec.model] * bool(spec.model.part)  # its other parts lie beside `folder`
        self.family = empty_policy(folder, spec.robot.conventions(), *pipeline)
        self.library, self._stored = self.family.library, PolicyWeights(self.family)
        self.units = nn.ModuleList(self.family.blocks())
        if spec.value_head:
            with init_empty_weights():
                self.library.value_head = value_head(self.family.feature_size)

    def place(self, device: torch.device) -> None:
        precision = self._spec.settings.precision(device.type)  # type: ignore[arg-type]
        self.family.device, self.family.dtype = device, getattr(torch, precision)

    def layout(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        """Each stored tensor's file, and by the model's names their stored keys."""
        if not self._from_scratch:
            return self._stored.file_of, self._stored.keys
        keys = self._stored.own_keys
        return dict.fromkeys(keys, "model.safetensors"), keys

    def prepare(self, fields: Fields, device: torch.device) -> Fields:
        return fields

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.units)

    def compile_blocks(self) -> None:
        """Policies run as they are."""

    def checkpoint_activations(self) -> None:
        for block in self.units:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def read_weight(self, name: str, rows: slice) -> Tensor:
        if name.startswith(VALUE_HEAD):
            return fresh_weight(self.library, name, self._spec.seed)[rows]
        if self._from_scratch:
            return whole[rows] if (whole := self._random[name]).dim() else whole
        return self._stored.read(name, rows)

    def save_assets(self, folder: Path) -> None:
        (folder := folder / self._spec.model.part).mkdir(parents=True, exist_ok=True)
        self.family.save_assets(folder)

    def forward(self, micro: MicroBatch, query: Cloning | Retake) -> Tensor | Retaken:
        self.place(micro.device)
        if isinstance(query, Cloning):
            return self._errors(micro, query)
        family, names = self.family, ("x", "next", "levels")
        kept = stacked([{name: own[name] for name in names} for own in micro.fields], micro.device)
        condition = self._condition([own["inputs"] for own in micro.fields])
        time, level, after = kept["levels"].T
        velocity = family.velocity(kept["x"], time, condition).float()
        law = noisy_step(kept["x"], velocity, level, after, query.noise_level)
        values = family.value(condition) if self._spec.value_head else None
        return Retaken(family.logprob(law.log_density(kept["next"])), values)

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        self.place(device)
        family, zeros = self.family, np.zeros(self.family.shape, np.float32)
        inputs = family.read(blank_observation(family.rules))
        fields = {
            "inputs": inputs,
            "x": zeros,
            "next": zeros,
            "levels": np.array([0.5, 0.5, 0], "f"),
        }
        retaken = self(MicroBatch([], [fields], device), Retake(1.0))
        return torch.cat([each for each in retaken if each is not None]).sum() * 0

    def _condition(self, rows: Sequence[Inputs]) -> object:
        return self.family.condition(stacked(rows, self.family.device))

    def _errors(self, micro: MicroBatch, query: Cloning) -> Tensor:
        """[rows, values]: the predicted velocity less the true one."""
        family = self.family
        noise = torch.stack([family.noise(seed) for seed in query.seeds]).to(micro.device)
        clean, t = torch.zeros_like(noise), micro.tensor(query.levels)
        taught = micro.tensor(np.stack([own["actions"] for own in micro.fields]))
        family.actions(clean).copy_(family.finished(taught))
        x = torch.lerp(clean, noise, t.view(-1, *[1] * len(family.shape)))
        condition = self._condition([family.read(own["observation"]) for own in micro.fields])
        errors = family.velocity(x, t, condition).float() - (noise - clean)
        return (errors if family.learns_padding else family.actions(errors)).flatten(1)

    @cached_property
    def _random(self) -> dict[str, Tensor]:
        """As the family's own constructor draws them, and alike on every rank."""
        family = self.family
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_for(self._spec.seed, "scratch"))
            built = family_class(family.rules.family)(family.folder, family.rules)
        return built.library.state_dict()
