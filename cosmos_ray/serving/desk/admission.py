"""From a request's body to checked samples, as `generate` would resolve them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.plan import require_runnable
from cosmos_ray.inference.jobs import Job
from cosmos_ray.inference.samples.files import Entry, checked
from cosmos_ray.inference.samples.layers import Find
from cosmos_ray.inference.samples.resolve import Resolver
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.serving.catalog import Served, named
from cosmos_ray.serving.limits import check_sample, require_within
from cosmos_ray.serving.settings import Endpoint, Limits
from cosmos_ray.storage import Place


@dataclass(frozen=True)
class Admitted:
    model: Served
    endpoint: Endpoint
    samples: list[Sample]
    warnings: list[str]
    upsampled_here: bool  # by the model's own reasoner, first


def admit(
    body: Any, folder: Place, models: Sequence[Served], limits: Limits, find: Find
) -> Admitted:
    """`folder` is the job's. Relative paths start from the one above it."""
    values = checked(body, "the body")
    reasons = str(values.get("model_mode")).strip().lower() == "reasoner"
    endpoint: Endpoint = "chat" if reasons else "generate"
    model = named(models, [endpoint], values.get("model"))
    setup = model.setup
    resolve = Resolver(setup.card, setup.embodiments, folder, {}, setup.settings.sampler, find)
    samples, warnings = resolve(Entry(values, "the body", folder.parent, "sample"))
    first = samples[0]
    if (first.model_mode == "reasoner") != reasons or named(
        models, [endpoint], first.model
    ) != model:
        raise UserError("model, model_mode: write these in the request itself, under those keys.")
    try:
        first.model_dump_json()
    except ValueError:
        raise UserError("The sample holds half of a Unicode character.") from None
    require_within(limits, "outputs", "num_outputs", len(samples))
    require_within(limits, "queue", "num_outputs", len(samples))
    check_sample(first, limits, causal=bool(setup.card.chunking))
    require_runnable(first, setup, dry=False)
    here = not reasons and Job(first, "").awaits_upsampling
    here = here and not setup.settings.upsampler.endpoint_url
    if here and "chat" not in model.endpoints:
        raise UserError(f"prompt_upsampling: {model.name} is served without its reasoner.")
    samples = [sample.model_copy(update={"output_dir": str(folder)}) for sample in samples]
    return Admitted(model, endpoint, samples, warnings, here)
