"""The samples that need no replica: those that are finished, and those that are invalid."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.fingerprints import Fingerprints
from cosmos_ray.inference.batch.plan import Plan
from cosmos_ray.inference.batch.records import RESULT, holds_a_result, is_finished, write_result
from cosmos_ray.inference.jobs import Failure, Job, Outcome
from cosmos_ray.inference.samples.layers import validated
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, names_in


def kept_and_left(plan: Plan, progress: Progress) -> tuple[list[Outcome], dict[str, Job]]:
    progress.doing("looking for finished samples")
    fingerprint, settings = Fingerprints(plan.setup), plan.setup.settings
    jobs = [replace(job, fingerprint=fingerprint(job)) for job in plan.jobs[:1]]  # fills its caches
    with ThreadPoolExecutor(16) as pool:
        jobs += pool.map(lambda job: replace(job, fingerprint=fingerprint(job)), plan.jobs[1:])
        again = settings.benchmark or settings.profile
        done = list(pool.map(lambda job: not again and is_finished(job), jobs))
        pairs = list(zip(jobs, done, strict=True))
        labels, names = {job.label for job in jobs}, {j.sample.name for j, d in pairs if not d}
        earlier = pool.map(lambda name: _results_named(name, plan.output), sorted(names))
    if strays := [label for found in earlier for label in found if label not in labels]:
        progress.say(f"warning: left from another num_outputs: {', '.join(strays[:10])}")
    kept = [Outcome(job.label, "kept") for job, finished in pairs if finished]
    return kept, {job.label: job for job, finished in pairs if not finished}


def skipped(plan: Plan, progress: Progress) -> Iterator[Outcome]:
    taken = {job.sample.name for job in plan.jobs}
    for entry, message in plan.invalid:
        progress.say(f"skipping {message}")
        try:
            name = validated({"name": entry.values.get("name") or entry.name}).name
        except UserError:
            name = entry.name
        if name not in taken and not holds_a_result(plan.output / name):
            write_result(plan.output / name, entry.values, "skip", Failure(message))
        yield Outcome(name, "skip", Failure(message))


def _results_named(name: str, output: Place) -> list[str]:
    inside = names_in(output / name)
    return [name] * (RESULT in inside) + [f"{name}/{n}" for n in inside if n.isdecimal()]
