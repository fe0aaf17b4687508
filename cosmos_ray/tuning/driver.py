"""The process that the user started: checks a search, holds its folder, runs it and reports."""

from typing import Any

from cosmos_ray.cluster.session import ray_session
from cosmos_ray.controller import driver as training
from cosmos_ray.controller.signals import stop_on_signals
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage import names_in
from cosmos_ray.storage.lease import lease
from cosmos_ray.storage.s3_client import patience
from cosmos_ray.tuning import table
from cosmos_ray.tuning.ledger import LEDGER, Ledger
from cosmos_ray.tuning.search import Search


def dry_run(search: Search, progress: Progress) -> None:
    progress.say("\n".join(search.describe()))
    with patience(search.base.cluster.storage_timeout_s):
        Ledger.open(search, _check(search, progress, everything=True), progress)
    progress.say(f"folder: {search.folder}\nThe search is valid.")


def run(search: Search, progress: Progress) -> bool:
    """False when a signal stopped it early."""
    progress.say("\n".join(search.describe()))
    with patience(search.base.cluster.storage_timeout_s):
        digests = _check(search, progress, everything=False)
        with lease(search.folder, progress.say) as held:
            ledger = Ledger.open(search, digests, progress)
            progress.say(f"folder: {search.folder}")
            # Ray reads some of its variables on import, so Tune is imported once they are set.
            with ray_session(search.base.cluster, progress), stop_on_signals() as stop:
                from cosmos_ray.tuning.conductor import conduct
                from cosmos_ray.tuning.room import Room
                from cosmos_ray.tuning.schedule import Schedule

                schedule = Schedule(search, ledger, held, progress)
                schedule.tidy()
                conduct(schedule, Room(search, progress), progress, stop)
                schedule.running.clear()
                schedule.save()
                schedule.tidy()
    progress.say("\n".join(["", *table.as_lines(ledger), ""]))
    if best := ledger.best():
        progress.say("\n".join(table.verdict(ledger, best, search.folder)))
    if schedule.recipe_changed:
        raise UserError(
            "The recipe's file has changed during the search, so no more trials were started. "
            "Undo the change, and the same command continues."
        )
    if schedule.has_more:
        progress.say("Stopped. The same command continues the search.")
    elif not best:
        raise RunError(
            f"No trial finished. {search.folder / table.TRIALS} has the causes in full, and "
            "--retry-failed runs the failed ones again."
        )
    return not schedule.has_more


def _check(search: Search, progress: Progress, everything: bool) -> dict[str, Any]:
    """The baseline's data and model, once, rather than as a failure of every trial."""
    names = [name for name in names_in(search.folder) if not name.startswith(".")]
    if names and LEDGER not in names:
        raise UserError(
            f"job.output_dir: {search.folder} is not a search, yet has {names[0]}. Choose another "
            "job.name or job.output_dir."
        )
    shown = _Filtered(progress, everything)
    return training.dry_run(search.recipe({}, "trial"), shown, config_only=False)


class _Filtered:
    def __init__(self, progress: Progress, everything: bool) -> None:
        self._progress, self._everything, self.doing = progress, everything, progress.doing

    def say(self, text: str) -> None:
        """No run will have the folder that was checked."""
        if text.startswith("warning") or (self._everything and not text.startswith("run:")):
            self._progress.say(text)
