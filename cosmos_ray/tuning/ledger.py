"""All that a search needs to go on, as JSON. Ray Tune's own state is pickled, so it is not kept."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from cosmos_ray.controller.folder import is_upkeep, settings_of
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.storage import Place, write_atomically
from cosmos_ray.tuning.search import Search
from cosmos_ray.tuning.space import Values

LEDGER = "search.json"
State = Literal["unfinished", "finished", "stopped", "diverged", "failed"]


class Trial(BaseModel):
    number: int  # 0 is the baseline
    values: Values
    state: State = "unfinished"
    scores: dict[int, float] = {}  # by step
    cause: str = ""
    cores: int | None = None  # its share on CPUs, kept so that it resumes to the same bits
    kept: bool = False  # its weights, even if it is beaten

    @property
    def label(self) -> str:
        return f"trial_{self.number:03d}"

    @property
    def changes(self) -> Values:
        """To the recipe. The baseline's values are only there to be shown."""
        return self.values if self.number else {}

    @property
    def step(self) -> int:
        return max(self.scores, default=0)

    @property
    def score(self) -> float | None:
        return self.scores.get(self.step)


class Ledger(BaseModel):
    format: Literal[1] = 1
    metric: str
    higher_is_better: bool
    space: dict[str, str]
    settings: dict[str, Any]
    digests: dict[str, Any] = {}  # of the baseline's rows and weights
    trials: list[Trial] = []

    @classmethod
    def open(cls, search: Search, digests: dict[str, Any], progress: Progress) -> Self:
        """With the trials that the folder has, if they can be compared with new ones."""
        ledger = cls(
            metric=search.goal.metric,
            higher_is_better=search.goal.higher_is_better,
            space={key: dimension.written for key, dimension in search.space.items()},
            settings={
                k: value for k, value in settings_of(search.base).items() if not is_upkeep(k)
            },
            digests=digests,
        )
        if not (path := search.folder / LEDGER).is_file():
            return ledger
        try:
            before = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise UserError(
                f"{path} is damaged: {error.errors()[0]['msg']}. Restore it, or choose another "
                "job.name or job.output_dir."
            ) from None
        if changes := ledger._changes_since(before):
            if any(trial.scores for trial in before.trials):
                raise UserError(
                    f"Cannot continue the search in {search.folder}: {first_and_more(changes)}. "
                    "Undo the change, or choose another job.name or job.output_dir."
                )
            progress.say(f"starting afresh, since no trial has a score, and {changes[0]}")
            return ledger
        for key, written in ledger.space.items():
            if written != before.space[key]:
                progress.say(f"{key} was {before.space[key]}: only new trials follow the change")
        ledger.trials, ledger.digests = before.trials, before.digests | digests
        for trial in ledger.trials:
            if trial.state == "failed" and search.settings.retry_failed:
                trial.state, trial.cause = "unfinished", ""
        ended = sum(trial.state != "unfinished" for trial in ledger.trials)
        progress.say(f"continuing: {ended} trials ended, {len(ledger.trials) - ended} to resume")
        return ledger

    def save(self, folder: Place) -> None:
        write_atomically(folder / LEDGER, self.model_dump_json(indent=1))

    def ranked(self) -> list[Trial]:
        """Finished trials first, then by how far they came. The earlier one wins a tie."""

        def rank(trial: Trial) -> tuple[Any, ...]:
            loss = (trial.score or 0) * (-1 if self.higher_is_better else 1)
            if trial.state == "finished":
                return 0, loss
            return 1 + (trial.state in ("diverged", "failed")), -trial.step, loss

        return sorted(self.trials, key=rank)

    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.state == "finished"), None)

    def _changes_since(self, before: Self) -> list[str]:
        then, now = (
            {"--metric": each.metric, "--mode": "max" if each.higher_is_better else "min"}
            | {"the list of searched keys": sorted(each.space)}
            | each.settings
            for each in (before, self)
        )
        changed = [key for key in now if then.get(key, now[key]) != now[key]]
        replaced = [
            k for k, digest in self.digests.items() if before.digests.get(k, digest) != digest
        ]
        return [f"{key} was {then[key]} and is now {now[key]}" for key in changed] + [
            f"{key} has other contents" for key in replaced
        ]
