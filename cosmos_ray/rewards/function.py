"""The reward that a term names, whichever kind it is."""

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import failing_as, load_object
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards.builtin import BUILTIN
from cosmos_ray.rewards.pixels import PIXELS
from cosmos_ray.rewards.scorer import Candidates, Score, Scorer, origin_of
from cosmos_ray.rewards.signature import PythonFunction

# They score several groups at once. Imported on demand, so that only `model` pays for torch.
BATCHED = {
    "model": "cosmos_ray.rewards.model:reward_model",
    "http": "cosmos_ray.rewards.service:RewardService",
}


class RewardFunction:
    def __init__(self, term: RewardTerm) -> None:
        self._label, self._scorer = term.label, _scorer_of(term)
        self.batch_size = self._scorer.batch_size

    def check(self, example: Example, frames: int = 0) -> None:
        """Fail now for a row that could never be scored. No user's code, model or service runs.

        Its samples will have `frames` frames, or with none be text.
        """
        self._check_reads(frames > 0)
        self._scorer.check(Candidates.blank(example, frames))

    def check_columns_exist(self) -> None:
        self._scorer.check_columns_exist()

    def load(self, settings: RewardSettings) -> None:
        with failing_as(f"rl.reward: loading {self._label} failed"):
            self._scorer.load(settings)

    def __call__(self, *groups: Candidates) -> list[Score]:
        for group in groups:
            self._check_reads(bool(group.videos))
        with failing_as(f"rl.reward: {self._label} failed on {origin_of(groups)}"):
            return self._scorer.score(groups)

    def _check_reads(self, pictures: bool) -> None:
        if pictures and self._scorer.reads == "text":
            raise UserError(
                f"rl.reward: {self._label} scores text, and these samples are pictures or videos. "
                f"Use {', '.join(PIXELS)}, http, a model such as PickScore, or a function with "
                "the parameter `image` or `video` and no `completion`."
            )
        if not pictures and self._scorer.reads == "pictures":
            usable = ", ".join(name for name in BUILTIN if name not in PIXELS)
            raise UserError(
                f"rl.reward: {self._label} scores pictures or videos, and these samples are text. "
                f"Use {usable}, http, a sequence classifier as model, or a function with the "
                "parameter `completion` or `completions`."
            )


def _scorer_of(term: RewardTerm) -> Scorer:
    name, known = term.function, [*BUILTIN, *BATCHED]
    if name == "http" and term.args.keys() & {"fetch_url", "type", "score_key"}:
        return load_object("cosmos_ray.rewards.queue_service:QueueService", "rl.reward")(term)
    if name in BATCHED:
        return load_object(BATCHED[name], "rl.reward")(term)
    if name not in BUILTIN and not {":", "."} & set(name):
        raise UserError(
            f"rl.reward: {name} is not built in.{did_you_mean(name, known)} Choose from "
            f"{', '.join(known)}, or write FILE.py:NAME or MODULE:NAME."
        )
    return PythonFunction(term)
