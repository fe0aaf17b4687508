"""The reasoner's stage: it answers its own samples, and upsamples the prompts of the others."""

from collections.abc import Callable, Sequence

import torch

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.inference.batch.stage import Guard
from cosmos_ray.inference.crew import Crew
from cosmos_ray.inference.jobs import Outcome, Setup
from cosmos_ray.inference.reasoner import Answer, Question, Reasoner
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.upsampling import UpsamplerSettings, cleaned, request_for
from cosmos_ray.video import read_frames


class Reasoning:
    def __init__(
        self, setup: Setup, device: torch.device, guard: Guard, batch: int, crew: Crew
    ) -> None:
        self._settings, self._guard = (settings := setup.settings), guard
        self.timings: dict[str, float] = {}
        self._reasoner = Reasoner(
            setup.card.source,
            getattr(torch, settings.precision_on(device.type)),
            device,
            adapter=setup.adapter_of("reasoner"),
            max_model_len=settings.max_model_len,
            sequences=batch,
            memory_gib=settings.gpu_memory_gib,
            quantization=settings.quantization_method,
            crew=crew,
        )

    def prepare(self, record: Record, files: dict[str, str]) -> Question:
        return question_for(record.job.sample, files, self._settings.upsampler)

    def compute(self, prepared: Sequence[Question], on_step: Callable[..., None]) -> list[Answer]:
        return self._reasoner.answer(prepared)

    def finish(self, record: Record, prepared: Question, result: Answer) -> Outcome:
        if record.job.tower == "generator":
            return Outcome(record.job.label, "upsampled", upsampled=cleaned(result.text))
        self._guard.text(record.verdicts, result.text, "output")
        with record.writing("reasoner_text.txt") as file:
            file.write_text(result.text, encoding="utf-8")
        record.notes |= {"prompt": record.job.sample.prompt, "cut_off": result.cut_off}
        return record.succeed({"reasoner_text": result.text})


def question_for(sample: Sample, files: dict[str, str], upsampler: UpsamplerSettings) -> Question:
    if sample.model_mode != "reasoner":
        return _to_upsample(sample, files, upsampler)
    parts = []
    if path := files.get("vision"):
        moves = read_frames(path, "vision_path", limit=1).fps is not None
        parts = [{"type": "video" if moves else "image", "path": path}]
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": sample.prompt}]}
    system = [{"role": "system", "content": sample.system_prompt}] * bool(sample.system_prompt)
    sampling = Sampling(
        max_tokens=sample.max_new_tokens,
        temperature=sample.temperature * sample.do_sample,
        top_k=max(sample.top_k or 0, 0),
        top_p=sample.top_p or 1,
        repetition_penalty=sample.repetition_penalty,
        presence_penalty=sample.presence_penalty,
    )
    return Question([*system, turn], sampling, sample.seed or 0, "prompt", sample.video_fps)


def _to_upsample(sample: Sample, files: dict[str, str], upsampler: UpsamplerSettings) -> Question:
    from cosmos_ray.inference.modes.scene import read_scene  # these import Diffusers
    from cosmos_ray.inference.modes.upsample import draft_of, sampling_of

    messages = request_for(draft_of(read_scene(sample, files)), upsampler)
    sampling = sampling_of(sample) | {"top_k": max(sample.prompt_upsampler_top_k, 0)}
    seed = sample.prompt_upsampler_seed
    return Question(messages, Sampling.model_validate(sampling), seed, "prompt_upsampling")
