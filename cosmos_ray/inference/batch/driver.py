"""Run a plan: skip what is finished, ask the reasoner first and the generator next, and report."""

import json
import signal
import statistics
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cosmos_ray.cluster.session import ray_session
from cosmos_ray.errors import UserError
from cosmos_ray.inference import guardrails
from cosmos_ray.inference.batch.batching import batches_for, shift_for
from cosmos_ray.inference.batch.plan import Plan
from cosmos_ray.inference.batch.rerun import kept_and_left, skipped
from cosmos_ray.inference.jobs import Job, Outcome, Shift
from cosmos_ray.progress import Progress
from cosmos_ray.storage import write_atomically

# Its outcomes come from a generator, which is closed to stop it.
Runner = Callable[[Shift, Sequence[list[Job]], Progress], Any]


def run(plan: Plan, progress: Progress, runner: Runner | None = None) -> list[Outcome]:
    """One outcome for each sample. Without `runner`, on Ray, which starts only if it is needed."""
    setup, settings = plan.setup, plan.setup.settings
    if setup.guarded:
        progress.doing("looking for the guardrails")
        guardrails.require_available(settings.guardrails)
    if isinstance(plan.output, Path) and plan.output.is_file():
        raise UserError(f"--output-dir: {plan.output} is a file. Name a folder.")
    plan.output.mkdir(parents=True, exist_ok=True)
    outcomes = list(skipped(plan, progress))
    kept, jobs = kept_and_left(plan, progress)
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
            coming = runner(shift_for(setup, tower, batches), batches, progress)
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


def _told(outcome: Outcome, debug: bool) -> str:
    if not outcome.failure:
        return f"{outcome.label}: done"
    trace = f"\n{outcome.failure.stack_trace}" * debug
    return f"{outcome.label}: failed: {outcome.failure.message}{trace}"


def _summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter[str](outcome.status for outcome in outcomes)
    words = {"success": "made", "kept": "already finished", "error": "failed", "skip": "skipped"}
    return ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key])
