"""Score samples against their references or labels, or with --suite a policy in a simulator."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from cosmos_ray.cli import generate
from cosmos_ray.cli.generate_flags import add_flags, flag_of, sample_flags, settings_from
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Console, Progress

if TYPE_CHECKING:
    from cosmos_ray.inference.batch.driver import Runner
    from cosmos_ray.inference.batch.plan import Plan
    from cosmos_ray.inference.settings import GenerateSettings

_FOR_SCORING = ("setting.keep_going", "setting.cluster.storage_timeout_s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    told = "questions with their answers, in a format that SFT reads (docs/evaluation.md)"
    parser.add_argument("--labelled", nargs="+", action="extend", metavar="FILE", help=told)
    add_flags(parser, required=False)
    parser.epilog = "For a robot's policy, see `cosmos-ray eval --suite NAME --help`."
    parser.usage = (
        "%(prog)s -o DIR [-i FILE...] [--labelled FILE...] [--checkpoint-path MODEL] [flags]"
    )


def run(arguments: argparse.Namespace, runner: Runner | None = None) -> int:
    settings, code = _settings(arguments), 0
    with Console(errors=arguments.dry_run) as console:
        from cosmos_ray.evaluation.report import evaluate, samples_in
        from cosmos_ray.storage import locate
        from cosmos_ray.storage.s3_client import patience

        with patience(settings.cluster.storage_timeout_s):
            output, samples = locate(settings.output_dir, "--output-dir"), {}
            if arguments.checkpoint_path:
                from cosmos_ray.inference.batch import driver

                plan = _plan(arguments, settings, console)
                if arguments.dry_run:
                    generate.show(plan, console)
                    return 0
                outcomes = driver.run(plan, console, runner)
                code = generate.exit_code(outcomes, settings.keep_going)
                samples = dict.fromkeys(sorted(each.label for each in outcomes))
                samples |= {job.label: job.sample for job in plan.jobs}
            elif arguments.dry_run:
                Console().say("\n".join(samples_in(output)))
                return 0
            scores = evaluate(output, samples or dict.fromkeys(samples_in(output)), console)
    if (bad := sum(each.status == "bad_reference" for each in scores)) and not settings.keep_going:
        print(f"error: {bad} of {len(scores)} samples have a bad reference.", file=sys.stderr)
        return code or 2
    return code


def _settings(arguments: argparse.Namespace) -> GenerateSettings:
    named, values = arguments.input_files or arguments.labelled, vars(arguments)
    if named and not arguments.checkpoint_path:
        raise UserError("Add --checkpoint-path. To score what is there already, give -o alone.")
    flags = [key for key in values if "." in key and key not in _FOR_SCORING]
    if not named and (idle := ["checkpoint_path"] * bool(arguments.checkpoint_path) + flags):
        flag = flag_of(idle[0].split(".", 1)[-1]).replace("_", "-")
        raise UserError(f"--{flag} has no effect without -i or --labelled: nothing is generated.")
    model = {"checkpoint_path": arguments.checkpoint_path or "none"}
    return settings_from(argparse.Namespace(**values | model))


def _plan(arguments: argparse.Namespace, settings: GenerateSettings, progress: Progress) -> Plan:
    from cosmos_ray.evaluation.labelled import labelled_entries
    from cosmos_ray.evaluation.references import cautions
    from cosmos_ray.inference.batch.plan import make_plan
    from cosmos_ray.inference.samples.files import read_entries

    progress.doing("reading the samples and the checkpoint's config")
    entries = read_entries(arguments.input_files or ())
    entries += [e for path in arguments.labelled or () for e in labelled_entries(path, progress)]
    plan = make_plan(settings, entries, sample_flags(arguments), progress, arguments.dry_run)
    for caution in cautions(plan.jobs):
        progress.say(f"warning: {caution}")
    return plan
