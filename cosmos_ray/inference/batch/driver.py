"""Run a plan: skip what is finished, ask the reasoner first and the generator next, and report."""

import json
import signal
import statistics
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cosmos_ray.cluster.session import ray_session
from cosmos_ray.errors import UserError
from cosmos_ray.inference import guardrails, memory
from cosmos_ray.inference.batch.fingerprints import Fingerprints
from cosmos_ray.inference.batch.jobs import Failure, Job, Outcome, Setup, Shift, Tower
from cosmos_ray.inference.batch.plan import Plan
from cosmos_ray.inference.batch.records import RESULT, holds_a_result, is_finished, write_result
from cosmos_ray.inference.samples.layers import validated
from cosmos_ray.plugins import user_folders
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, names_in, write_atomically

# Its outcomes come from a generator, which is closed to stop it.
Runner = Callable[[Shift, Sequence[list[Job]], Progress], Any]

_BATCH = {"reasoner": 64, "generator": 1}


def run(plan: Plan, progress: Progress, runner: Runner | None = None) -> list[Outcome]:
    """One outcome for each sample. Without `runner`, on Ray, which starts only if it is needed."""
    setup, settings = plan.setup, plan.setup.settings
    if setup.guarded:
        progress.doing("looking for the guardrails")
        guardrails.require_available(settings.guardrails)
    if isinstance(plan.output, Path) and plan.output.is_file():
        raise UserError(f"--output-dir: {plan.output} is a file. Name a folder.")
    plan.output.mkdir(parents=True, exist_ok=True)
    outcomes = list(_skipped(plan, progress))
    kept, jobs = _kept_and_left(plan, progress)
    outcomes += kept
    timings, total = defaultdict[str, list[float]](list), len(outcomes) + len(jobs)
    with ExitStack() as stack:
        if jobs and runner is None:
            stack.enter_context(ray_session(settings.cluster, progress))
            stack.enter_context(_tidy_on_sigterm())
            from cosmos_ray.inference.batch import pool

            setup, runner = pool.with_device(setup, progress), pool.run_on_pool
        for tower in ("reasoner", "generator"):
            if not (batches := batches_for(tower, list(jobs.values()), setup)) or not runner:
                continue
            coming = runner(_shift(setup, tower, batches), batches, progress)
            for outcome in stack.enter_context(closing(coming)):
                job = jobs.pop(outcome.label)
                for timer, seconds in outcome.timings.items():
                    timings[f"{tower}.{timer}"] += seconds
                if outcome.upsampled:
                    jobs[job.label] = replace(job, upsampled=outcome.upsampled)
                    continue
                outcomes.append(outcome)
                progress.say(f"[{len(outcomes)}/{total}] {_told(outcome, settings.debug)}")
    if settings.benchmark:
        average = {timer: statistics.fmean(seconds) for timer, seconds in timings.items()}
        report = json.dumps({"all": timings, "average": average}, indent=2)
        write_atomically(plan.output / "benchmark.json", report + "\n")
    progress.say(f"{_summary(outcomes)}, in {plan.output}")
    return outcomes


def batches_for(tower: Tower, jobs: Sequence[Job], setup: Setup) -> list[list[Job]]:
    settings, batches, tokens = setup.settings, list[list[Job]](), 0
    upsamples = tower == "reasoner" and not settings.upsampler.endpoint_url
    limit = settings.max_model_len if tower == "generator" else None
    for job in (j for j in jobs if j.tower == tower or (upsamples and j.awaits_upsampling)):
        own = memory.load_of([job.sample]).tokens if limit else 0
        full = batches and len(batches[-1]) == (settings.max_num_seqs or _BATCH[tower])
        if not batches or full or (limit and tokens + own > limit):
            batches.append([])
            tokens = 0
        batches[-1].append(job)
        tokens += own
    return batches


def loads_of(batches: Sequence[list[Job]]) -> tuple[memory.Load, ...]:
    return tuple({memory.load_of([job.sample for job in batch]) for batch in batches})


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Ray's own handler prints a stack, as if for a crash."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _shift(setup: Setup, tower: Tower, batches: list[list[Job]]) -> Shift:
    loads = loads_of(batches) if tower == "generator" else ()
    return Shift(setup, tower, max(map(len, batches)), loads, tuple(user_folders()))


def _kept_and_left(plan: Plan, progress: Progress) -> tuple[list[Outcome], dict[str, Job]]:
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


def _results_named(name: str, output: Place) -> list[str]:
    inside = names_in(output / name)
    return [name] * (RESULT in inside) + [f"{name}/{n}" for n in inside if n.isdecimal()]


def _skipped(plan: Plan, progress: Progress) -> Iterator[Outcome]:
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


def _told(outcome: Outcome, debug: bool) -> str:
    if not outcome.failure:
        return f"{outcome.label}: done"
    trace = f"\n{outcome.failure.stack_trace}" * debug
    return f"{outcome.label}: failed: {outcome.failure.message}{trace}"


def _summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter[str](outcome.status for outcome in outcomes)
    words = {"success": "made", "kept": "already finished", "error": "failed", "skip": "skipped"}
    return ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key])
