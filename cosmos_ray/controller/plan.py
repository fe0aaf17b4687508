"""All that can be checked and decided before Ray starts or a weight is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos_ray.algorithms import algorithm_class
from cosmos_ray.checkpoint.resume import resume_point
from cosmos_ray.checkpoint.store import Checkpoint
from cosmos_ray.config.compose import compose
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.validate import validate
from cosmos_ray.data.dataset import Dataset, load_dataset
from cosmos_ray.errors import UserError
from cosmos_ray.models.source import fingerprint, model_folder, pin
from cosmos_ray.plugins import anchor
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.algorithm import Algorithm
from cosmos_ray.protocols.batch import Example
from cosmos_ray.protocols.roles import RewardSpec, RolloutSpec
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.storage import local_path

# Besides the model and the rows themselves, these decide what a saved position in the data means.
_ORDER_KEYS = ("prompt_column", "response_column", "shuffle")


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    data: Dataset
    identity: dict[str, Any]
    resume: Checkpoint | None

    @property
    def folder(self) -> Path:
        return Path(self.recipe.job.output_dir)


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Composed and validated, with the paths that actors will need made absolute."""
    values = compose(name, overrides)
    recipe_type = algorithm_class(values.get("algorithm")).recipe_type
    recipe = validate(recipe_type, values)
    settled = _anchor_functions(recipe.model_dump())
    settled["algorithm"] = anchor(recipe.algorithm)
    settled["job"]["output_dir"] = str(local_path(recipe.job.output_dir, "job.output_dir"))
    return validate(recipe_type, settled)


def algorithm_of(recipe: Recipe) -> Algorithm:
    return algorithm_class(recipe.algorithm)(recipe)


def make_plan(recipe: Recipe, spool: Path, progress: Progress, weights: bool = True) -> Plan:
    """Checked rows are written to `spool`. Without `weights`, none are downloaded or read."""
    progress.doing(f"fetching {recipe.model.path}")
    folder = model_folder(recipe.model, weights=False)
    data = load_dataset(
        recipe.data, recipe.rl.validation, _row_check(recipe, folder), spool, progress
    )
    identity = {"algorithm": recipe.algorithm.rpartition(":")[2].lower(), "rl.seed": recipe.rl.seed}
    identity |= {f"data.{key}": getattr(recipe.data, key) for key in _ORDER_KEYS} | data.identity
    if weights:
        progress.doing(f"fetching the weights of {recipe.model.path}")
        folder = model_folder(recipe.model)
    if weights or any(folder.glob("*.safetensors")):
        identity["model.path"] = fingerprint(folder)
    resume = resume_point(Path(recipe.job.output_dir), recipe.rl.resume, identity)
    if resume and resume.manifest.step > recipe.rl.max_steps:
        raise UserError(
            f"rl.max_steps={recipe.rl.max_steps}, but {resume.folder} is already at step "
            f"{resume.manifest.step}. Raise it, or choose another job.name."
        )
    if resume and weights:
        progress.doing(f"verifying {resume.folder}")
        resume.verify()
    return Plan(
        recipe.model_copy(update={"model": pin(recipe.model, folder)}), data, identity, resume
    )


def _row_check(recipe: Recipe, folder: Path) -> Callable[[Example], bool]:
    """Each role's demands on a row."""
    from cosmos_ray.models.language.tokenizer import Tokenizer

    specs = algorithm_of(recipe).roles().values()
    rewards = [RewardFunction(t) for s in specs if isinstance(s, RewardSpec) for t in s.terms]
    rollouts = [spec.settings for spec in specs if isinstance(spec, RolloutSpec)]
    tokenizer = Tokenizer(folder, recipe.data.chat_template, recipe.data.system_prompt)
    for rollout in rollouts:
        for key in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(rollout, key), default=0)) >= tokenizer.vocab_size:
                raise UserError(f"rollout.{key}: the model has no token {token}.")

    def fits(example: Example) -> bool:
        for reward in rewards:
            reward.check(example)
        for rollout in rollouts:
            if not (length := len(tokenizer.encode(example))):
                raise UserError(f"{example.origin}: the prompt has no tokens.")
            if length + rollout.max_tokens > rollout.max_model_len:
                if recipe.data.overlong == "skip":
                    return False
                raise UserError(
                    f"{example.origin}: the prompt's {length} tokens and rollout.max_tokens="
                    f"{rollout.max_tokens} exceed rollout.max_model_len={rollout.max_model_len}. "
                    "Raise that, or set data.overlong=skip."
                )
        return True

    return fits


def _anchor_functions(values: Any) -> Any:
    if isinstance(values, tuple):
        return tuple(map(_anchor_functions, values))
    if not isinstance(values, dict):
        return values
    if isinstance(values.get("function"), str):
        return values | {"function": anchor(values["function"])}
    return {key: _anchor_functions(value) for key, value in values.items()}
