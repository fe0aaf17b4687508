"""Run a recipe's stages in turn, as one run: under one lock, on one Ray, until one signal."""

import re
import threading
from contextlib import ExitStack
from dataclasses import replace

from cosmos_ray.cluster.session import coming_session
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.stages import REFERENCE
from cosmos_ray.controller import driver
from cosmos_ray.controller.folder import as_yaml
from cosmos_ray.controller.journal import METRICS, read_records
from cosmos_ray.controller.loop import RunResult
from cosmos_ray.controller.model_check import RESOLVED
from cosmos_ray.controller.plan import Plan
from cosmos_ray.controller.signals import stop_on_signals
from cosmos_ray.controller.stages import record
from cosmos_ray.controller.stages.checks import check_stages
from cosmos_ray.controller.stages.handover import hand_over
from cosmos_ray.controller.stages.listing import Stage, Staged, recipes_of
from cosmos_ray.errors import blamed_on
from cosmos_ray.progress import Progress
from cosmos_ray.storage import write_atomically
from cosmos_ray.storage.lease import Lease, lease
from cosmos_ray.storage.runs import LAST_STAGE
from cosmos_ray.storage.s3_client import patience


def run_on_ray(loaded: Recipe | Staged, progress: Progress) -> RunResult:
    stop, connected = threading.Event(), False

    def launch(plan: Plan, progress: Progress) -> RunResult:
        nonlocal connected
        if not connected:
            connect()
            stack.enter_context(stop_on_signals(stop))  # after Ray has set its own handler
            connected = True
        from cosmos_ray.controller.supervisor import supervise

        result = supervise(plan, progress, stop)
        if isinstance(loaded, Recipe):
            stack.close()  # the export needs no Ray, and a signal should end it
        return result

    with ExitStack() as stack:  # Ray starts while the data is checked
        connect = stack.enter_context(coming_session(recipes_of(loaded)[0].cluster, progress))
        return run(loaded, progress, launch, stop)


def run(
    loaded: Recipe | Staged, progress: Progress, launch: driver.Launcher, stop: threading.Event
) -> RunResult:
    """`stop` is the event that ends `launch` early. The result is that of the last stage to run."""
    if isinstance(loaded, Recipe):
        return driver.run(loaded, progress, launch)
    for note in loaded.about.notes:
        progress.say(note)
    with patience(loaded.stages[0].recipe.cluster.storage_timeout_s):
        check_stages(loaded, progress)
        with lease(loaded.folder, progress.say) as held:
            record.refuse_changes(loaded)  # another run may have gone on while this one waited
            _describe(loaded)
            for stage in loaded.stages:
                progress.say(loaded.heading(stage))
                with blamed_on(f"stage {stage.name}"):
                    result = _run_stage(stage, loaded, progress, launch, held)
                if result.finished and stop.is_set() and stage is not loaded.stages[-1]:
                    progress.say(f"Stopped after stage {stage.name}. The same command resumes it.")
                    result = replace(result, finished=False)
                if not result.finished:
                    break
    return replace(result, output_dir=loaded.folder)


def _run_stage(
    stage: Stage, staged: Staged, progress: Progress, launch: driver.Launcher, held: Lease
) -> RunResult:
    def begin(plan: Plan, progress: Progress) -> RunResult:
        record.write(stage)
        return launch(plan, progress)

    if step := record.skipped_at(stage, staged):
        progress.say(f"finished at step {step}")
        logged = list(read_records(stage.folder / METRICS))
        return RunResult(stage.folder, logged[-1] if logged else {}, step, True)
    held.require()
    result = driver.run(
        stage.recipe_with(hand_over(stage, staged, progress)), progress, begin, held
    )
    if result.finished:
        held.require()
        record.write(stage, result.step)
    return result


def _describe(staged: Staged) -> None:
    """The pointer comes first: a folder with only a recipe would pass for a run without stages."""
    write_atomically(staged.folder / LAST_STAGE, staged.stages[-1].name + "\n")
    stages = {s.name: {k: v for k, v in s.values.items() if k != "job"} for s in staged.stages}
    cluster = staged.stages[0].recipe.cluster.model_dump(include={"address", "dashboard"})
    for values in stages.values():
        values["cluster"] = {k: v for k, v in values.get("cluster", {}).items() if k not in cluster}
    top = {"about": staged.about.model_dump(mode="json"), "job": staged.job.model_dump()}
    text = as_yaml(top | {"cluster": cluster, "stages": stages})
    write_atomically(staged.folder / RESOLVED, re.sub(rf"\\(?={REFERENCE.pattern})", "", text))
