"""Generate images, video, sound, actions or text from sample files."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cosmos_ray import extras
from cosmos_ray.cli.generate_flags import add_flags, sample_flags, settings_from
from cosmos_ray.progress import Console, Progress

if TYPE_CHECKING:
    from cosmos_ray.inference.batch.plan import Plan
    from cosmos_ray.inference.jobs import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, required=True)


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    # A dry run's standard output is JSON alone.
    with Console(errors=arguments.dry_run) as console:
        from cosmos_ray.inference.batch import driver
        from cosmos_ray.inference.batch.plan import make_plan
        from cosmos_ray.inference.samples.files import read_entries
        from cosmos_ray.storage.s3_client import patience

        with patience(settings.cluster.storage_timeout_s):
            console.doing("reading the samples and the checkpoint's config")
            entries, flags = read_entries(arguments.input_files), sample_flags(arguments)
            plan = make_plan(settings, entries, flags, console, arguments.dry_run)
            if arguments.dry_run:
                show(plan, console)
                return 0
            return exit_code(driver.run(plan, console), settings.keep_going)


def exit_code(outcomes: Sequence[Outcome], keep_going: bool) -> int:
    failures = [each.failure for each in outcomes if each.failure and each.status == "error"]
    if keep_going or not failures:
        return 0
    print(f"error: {len(failures)} of {len(outcomes)} samples failed.", file=sys.stderr)
    return 2 if all(failure.by_user for failure in failures) else 1


def show(plan: Plan, progress: Progress) -> None:
    from cosmos_ray.inference import memory
    from cosmos_ray.inference.batch.batching import batches_for, loads_of
    from cosmos_ray.inference.layout import generator_layout
    from cosmos_ray.inference.samples.layers import named_file

    setup, settings = plan.setup, plan.setup.settings
    for _, message in plan.invalid:
        progress.say(f"skipping {message}")
    if setup.card.guessed:
        path = setup.card.source.path
        progress.say(f"{path} is no local folder, and was not fetched: defaults follow its name.")
    for name in (name for name in settings.guardrails.blocklist if "://" not in name):
        named_file(name, "--guardrail-blocklist")
    if setup.guarded and settings.guardrails.uses_nvidia and not extras.is_installed("guardrail"):
        progress.say("warning: " + extras.missing("guardrail", "A run", "give --no-guardrails"))
    if loads := loads_of(batches_for("generator", plan.jobs, setup)):
        free = settings.gpu_memory_gib and settings.gpu_memory_gib * memory.GIB
        layout = generator_layout(settings, setup.card)  # a preset's depends on the cluster
        progress.say(memory.report(setup.card, settings, loads, free, layout))
    output = Console()
    for job in plan.jobs:
        output.say(json.dumps(job.sample.model_dump(mode="json")))
