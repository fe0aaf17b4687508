"""One sampling engine: prompts in, groups of completions out."""

import numpy as np
import torch

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.engines.base import Engine, Request
from cosmos_ray.engines.transformers import TransformersEngine
from cosmos_ray.engines.vllm import VllmEngine
from cosmos_ray.errors import RunError
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.source import model_folder
from cosmos_ray.parallel.world import claim_device
from cosmos_ray.protocols.batch import Batch, Handle, Payload, Row
from cosmos_ray.protocols.roles import RolloutSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.workers.weight_sync import Party


class RolloutWorker(Party):
    def __init__(
        self, member: Member, spec: RolloutSpec, source: TrainerSpec, device: Device
    ) -> None:
        settings = spec.settings
        place = claim_device(device, settings.threads, member.on_node)
        folder = model_folder(source.model)
        dtype = getattr(torch, source.settings.precision(device))
        self._tokenizer = Tokenizer(folder)
        self._stop_ids = self._tokenizer.stop_ids() | set(settings.stop_token_ids)
        self._rank = member.rank
        self._version: int | None = None
        self.engine: Engine
        if settings.engine_on(device) == "vllm":
            sequences = -(-spec.completions_per_step // member.size)
            self.engine = VllmEngine(folder, dtype, settings, sequences)
        else:
            self.engine = TransformersEngine(folder, dtype, place)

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
                engine=self._rank,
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

    def load_bucket(self, handle: Handle) -> None:
        (fields,) = handle.get().values()
        self.engine.load(fields["bucket"].tensors())

    def end_sync(self, version: int) -> None:
        self.engine.end_sync()
        self._version = version

    def close(self) -> None:
        self._version = None
