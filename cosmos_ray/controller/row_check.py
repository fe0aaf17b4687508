"""What the roles of a run need of each row, checked before any of them starts."""

from collections.abc import Callable, Mapping
from functools import partial

from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.model_check import blind_roles
from cosmos_ray.data.cases import CaseEncoder
from cosmos_ray.errors import UserError
from cosmos_ray.models import build_encoder
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Example, as_turns
from cosmos_ray.protocols.model import Encoder
from cosmos_ray.protocols.roles import RewardSpec, RoleSpec, RolloutSpec
from cosmos_ray.rewards.function import RewardFunction


def encoder_of(recipe: Recipe, specs: Mapping[str, RoleSpec]) -> Callable[..., Encoder]:
    if isinstance(recipe, EpisodeRecipe):
        return CaseEncoder
    rollouts = (spec.settings for spec in specs.values() if isinstance(spec, RolloutSpec))
    return partial(build_encoder, recipe.model, recipe.data, next(rollouts, None), recipe.rl.seed)


class RowCheck:
    def __init__(self, recipe: Recipe, specs: Mapping[str, RoleSpec]) -> None:
        scoring = [spec for spec in specs.values() if isinstance(spec, RewardSpec)]
        frames = getattr(recipe.data, "num_frames", None) or 1
        self._rewards = [(RewardFunction(t), frames * s.pictures) for s in scoring for t in s.terms]
        self._encoder = encoder_of(recipe, specs)()
        self._blind = blind_roles(specs)
        self._prefilled = 0
        self.local_media: dict[str, str] = {}  # one file, to stand for all

    def fits(self, example: Example) -> bool:
        for reward, frames in self._rewards:
            reward.check(example, frames)
        self.local_media = self.local_media or _first_local_file(example)
        if not example.replies and not isinstance(chat := example.prompt, str):
            self._prefilled += chat[-1]["role"] == "assistant"
            if self._blind and not all(isinstance(turn["content"], str) for turn in chat):
                raise UserError(
                    f"{example.origin}: it shows media, which {self._blind[0]}.path cannot read "
                    "as model.path does. Choose a model of the same family."
                )
        return self._encoder.fits(example)

    @property
    def longest_row(self) -> int:
        """In tokens; 0 if the encoder does not count any."""
        return getattr(self._encoder, "longest", 0)

    def finish(self, progress: Progress) -> None:
        """What only shows once every row has been seen."""
        for reward, _ in self._rewards:
            reward.check_columns_exist()
        if self._prefilled:
            progress.say(
                f"warning: {self._prefilled} prompts end in an assistant's message, which the "
                "model will continue. If that is the answer, take it out of the prompt."
            )


def _first_local_file(example: Example) -> dict[str, str]:
    for parts in (example.clips, *(turn["content"] for turn in as_turns(example.prompt, "user"))):
        for part in () if isinstance(parts, str) else parts:
            if part.get("path", "").startswith("/"):
                return {example.origin: part["path"]}
    return {}
