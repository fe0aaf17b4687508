"""One sampling engine, or one of its ranks: prompts in, groups of completions out."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.engines.base import Engine, Request
from cosmos_ray.engines.choice import engine_for
from cosmos_ray.engines.native.engine import NativeEngine
from cosmos_ray.engines.transformers import TransformersEngine
from cosmos_ray.engines.vllm import VllmEngine
from cosmos_ray.errors import RunError
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.source import model_folder
from cosmos_ray.parallel.world import Rendezvous, World, claim_device
from cosmos_ray.protocols.batch import Batch, Payload, Row
from cosmos_ray.protocols.roles import RolloutSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.workers.receiver import Receiver


class RolloutWorker(Receiver):
    def __init__(
        self, member: Member, spec: RolloutSpec, source: TrainerSpec, device: Device
    ) -> None:
        settings = self._settings = spec.settings
        super().__init__(member, claim_device(device, settings.threads, member.on_node))
        self._folder = model_folder(source.model)
        self._dtype = getattr(torch, source.settings.precision(device))
        self._compiling = source.settings.compile
        self._tokenizer = Tokenizer(self._folder)
        self._stop_ids = self._tokenizer.stop_ids() | set(settings.stop_token_ids)
        ways = settings.tensor_parallel_size
        self._world = World(member.rank % ways, ways, self._device, member.address)
        self._sequences = -(-spec.completions_per_step * ways // member.size)
        self._version: int | None = None
        self._joined = ways == 1
        if self._joined:
            self._build(None)

    def host_rendezvous(self) -> Rendezvous | None:
        """Of an engine with several ranks, on its first, unless they have met already."""
        if self._joined or self._world.rank > 0:
            return None
        one_node = self._member.on_node == self._member.size
        return self._world.host(None if one_node else self._member.address)

    def join(self, rendezvous: Rendezvous | None) -> None:
        if rendezvous:
            self._world.join(rendezvous)
            self._build(self._world)
            self._joined = True

    def _build(self, world: World | None) -> None:
        folder, dtype, settings = self._folder, self._dtype, self._settings
        self.engine: Engine
        kind = engine_for(settings, self._device.type, folder)  # type: ignore[arg-type]
        if kind == "native":
            self.engine = NativeEngine(
                folder, dtype, self._device, settings, self._sequences, self._compiling
            )
        elif kind == "vllm":
            self.engine = VllmEngine(folder, dtype, settings, self._sequences, world=world)
        else:
            self.engine = TransformersEngine(folder, dtype, self._device)

    def generate(
        self, prompts: Batch, sampling: Sampling, group_size: int, seed: int
    ) -> tuple[list[Row], Payload]:
        if self._version is None:
            raise RunError("An engine was asked to sample before it had received weights.")
        if not prompts.rows:
            return [], {}
        asked = prompts.fetch(prompts.rows)
        members = [(key, member) for key in asked for member in range(group_size)]
        requests = [
            Request(
                asked[key]["prompt_ids"].tolist(),
                sampling,
                seed_for(seed, key, member),
                asked[key].get("media"),
            )
            for key, member in members
        ]
        completions = self.engine.generate(requests, self._stop_ids)
        if self._world.rank > 0:  # its engine's first rank has the same
            return [], {}

        bodies = [[t for t in done.token_ids if t not in self._stop_ids] for done in completions]
        rows, payload = [], {}
        for (key, member), completion, text in zip(
            members, completions, self._tokenizer.decode(bodies), strict=True
        ):
            row = Row(
                id=seed_for(key, member),
                group=key,
                member=member,
                shared=len(asked[key]["prompt_ids"]),
                cost=len(completion.token_ids),
                version=self._version,
                engine=self._member.rank,
                truncated=completion.token_ids[-1] not in self._stop_ids,
            )
            rows.append(row)
            payload[row.id] = asked[key] | {
                "token_ids": np.array(completion.token_ids),
                "sampler_logprobs": np.array(completion.logprobs, np.float32),
                "text": text,
            }
        return rows, payload

    def sleep(self) -> None:
        self.engine.sleep()

    def begin_sync(self) -> None:
        self._version = None
        self.engine.begin_sync()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.engine.load(weights)

    def end_sync(self, version: int) -> None:
        self.engine.end_sync()
        self._version = version

    def close(self) -> None:
        self._version = None
