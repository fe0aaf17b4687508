"""One engine of a flow model: prompts in, groups of pictures or videos out."""

import math
import random
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.engines.base import require_complete
from cosmos_ray.engines.chunked import sampled
from cosmos_ray.engines.flow import FlowJob, Guide, complete, sample
from cosmos_ray.errors import RunError
from cosmos_ray.models import flow_schedule
from cosmos_ray.models.cosmos3.codecs import VideoCodec, as_frames
from cosmos_ray.models.cosmos3.fast import FastFlow, in_fp8
from cosmos_ray.models.cosmos3.fitting import covering
from cosmos_ray.models.cosmos3.trainable import Cosmos3Generator
from cosmos_ray.parallel.world import claim_device
from cosmos_ray.protocols.batch import Batch, Fields, Payload, Transcript
from cosmos_ray.protocols.flow import FlowRow, Recording, Track
from cosmos_ray.protocols.flow_sde import NoisySchedule
from cosmos_ray.protocols.roles import FlowOrder, FlowRolloutSpec, TrainerSpec
from cosmos_ray.protocols.schedule import Schedule
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.workers.follower import Follower

SHOWN_SIDE, SHOWN_FRAMES = 256, 16


class FlowRolloutWorker(Follower):
    def __init__(
        self, member: Member, spec: FlowRolloutSpec, source: TrainerSpec, device: Device
    ) -> None:
        self._settings = spec.settings
        place, offload = (
            claim_device(device, spec.settings.threads, member.on_node),
            spec.settings.offload,
        )
        super().__init__(member, source, place, place if offload == "none" else torch.device("cpu"))
        assert isinstance(self.model, Cosmos3Generator)
        if spec.settings.quantization == "fp8":
            in_fp8(self.library, place, "rollout.quantization")
        self._flow = FastFlow(self.library, place, source.settings.compile, True, offload)
        parts = self.model.parts(place)
        self._card, self._codec = parts.card, VideoCodec(parts.vae)

    @torch.no_grad()
    def sample(self, prompts: Batch, order: FlowOrder) -> tuple[Batch, Payload]:
        """This rank's run of all the samples, which may begin and end inside a group."""
        require_complete(self._missing)
        rank, size = self._member.rank, self._member.size
        every = [
            replace(row, id=seed_for(row.group, at), member=at, version=self._version, engine=rank)
            for row in prompts.rows
            for at in range(order.group_size)
        ]
        rows = every[len(every) * rank // size : len(every) * (rank + 1) // size]
        groups = {row.group for row in rows}
        asked = prompts.fetch([row for row in prompts.rows if row.group in groups])
        payload: Payload = {}
        for batch in runs_within(self._settings.batch_tokens, rows, lambda row: row.cost):
            tasks = [self._task(asked[r.group], order, seed_for(order.seed, r.id)) for r in batch]
            payload |= zip((row.id for row in batch), complete(tasks, self._sample), strict=True)
        if self._device.type == "cuda":  # the trainer's turn
            self._flow.read_only([])
            torch.cuda.empty_cache()
        shown = [_transcript(payload[row.id]) for row in order.showing(every) if row.id in payload]
        return Batch(tuple(rows), transcripts=tuple(shown)), payload

    def _sample(self, jobs: list[FlowJob]) -> list[list[Tensor]]:
        self._flow.read_only([row for job in jobs for row in job.rows])
        return sample(self._flow, jobs)

    def _task(
        self, fields: Fields, order: FlowOrder, seed: int
    ) -> Generator[FlowJob, list[Tensor], Fields]:
        job = self._job(fields, order, seed)
        latents, trail = yield from sampled(job, self._card.chunking)
        if not all(each.isfinite().all() for each in latents):
            raise RunError("The model sampled NaN or infinity. Lower rl.optimizer.lr.")
        pairs = zip(fields["recordings"], latents, strict=True)
        made = tuple(replace(asked, latents=own.cpu().numpy()) for asked, own in pairs)
        fields = fields | {"recordings": made}
        if order.decoded:
            fields |= {"frames": as_frames(self._codec.decode(latents[0])), "fps": made[0].fps}
        if steps := order.retaken:
            states = torch.stack(trail[-steps:]).cpu().numpy()
            fields |= {"states": states, "levels": job.schedule.sigmas[:-1][-steps:]}
        return fields

    def _job(self, fields: Fields, order: FlowOrder, seed: int) -> FlowJob:
        def on_device(recording: Recording, given: int) -> Track:
            return recording.track(torch.tensor(recording.latents, device=self._device), given)

        card, sampling = self._card, order.sampling
        tracks = tuple(on_device(each, 0) for each in fields["recordings"])
        controls = tuple(on_device(each, each.frames) for each in fields.get("controls", ()))
        row = FlowRow(fields["text"], tracks, controls)
        schedule: Schedule
        if (sigmas := card.sigmas) and not order.noise_level:
            steps = random.Random(seed).randint(1, len(sigmas)) if order.cut_short else None
            schedule = flow_schedule.distilled(card.scheduler, sigmas[:steps])
        else:
            shift = sampling.shift or fields["shift"]
            native = bool(card.pipeline.get("use_native_flow_schedule")) and not controls
            schedule = flow_schedule.unipc(card.scheduler, sampling.num_steps, shift, native)
        if order.noise_level:
            schedule = NoisySchedule(schedule.sigmas, order.noise_level)
        guide = Guide(replace(row, text=fields["no_text"]), sampling.guidance)
        noise = torch.Generator().manual_seed(seed)
        return FlowJob(row, schedule, noise, (guide,), trail=[] if order.retaken else None)


def _transcript(fields: Fields) -> Transcript:
    frames = fields["frames"]
    frames = frames[:: math.ceil(len(frames) / SHOWN_FRAMES)]
    scale = min(SHOWN_SIDE / max(frames.shape[1:3]), 1)
    height, width = (max(round(side * scale), 1) for side in frames.shape[1:3])
    small = np.ascontiguousarray(covering(frames, width, height))
    return Transcript(fields["prompt"], "", None, math.nan, small)
