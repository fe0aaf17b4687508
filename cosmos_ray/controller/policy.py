"""Settle the conventions of a recipe that clones a policy or has it play, and list its cases."""

from pathlib import Path
from typing import Any

from cosmos_ray.config.conventions import COSMOS3, STATE_STATISTICS, STATISTICS, Conventions
from cosmos_ray.config.policy import Cosmos3PolicySettings, EpisodeRecipe, PolicyRecipe
from cosmos_ray.config.robot import PolicyOverrides, RobotData
from cosmos_ray.controller import robot
from cosmos_ray.controller.model_check import exported
from cosmos_ray.data.cases import dataset_of
from cosmos_ray.data.dataset import Dataset
from cosmos_ray.data.lerobot.features import fitted_plainly
from cosmos_ray.data.lerobot.folder import Folder
from cosmos_ray.errors import UserError
from cosmos_ray.inference.policies.conventions import (
    check_fit,
    conventions_of,
    stored_values,
    validated,
)
from cosmos_ray.models.cosmos3.card import Card, read_card
from cosmos_ray.models.cosmos3.embodiments import PUBLISHED
from cosmos_ray.models.policies.source import is_pipeline
from cosmos_ray.models.source import has_weights, model_folder
from cosmos_ray.progress import Progress
from cosmos_ray.simulators import suite_of
from cosmos_ray.simulators.cases import cases_of

_OF_ANY_ROBOT = {"family", "family_args", "action_chunk_size", "num_steps", "action_normalization"}
_OF_ANY_ROBOT |= {"deterministic_seed"}


def with_model_kind(recipe: PolicyRecipe) -> Any:
    model = recipe.model.model_copy(update={"path": exported(recipe.model.path, "model.path")})
    if not is_pipeline(model, "model.path"):
        return recipe
    if not isinstance(recipe, EpisodeRecipe):
        raise UserError(
            f"algorithm: {model.path} is Cosmos3, which learns the video with the actions. Use "
            "flow_sft, as sft/policy_libero does."
        )
    if model.from_scratch or model.family not in (None, COSMOS3):
        raise UserError("model.family and model.from_scratch have no effect on a Cosmos3 policy.")
    pipeline = Cosmos3PolicySettings(path=model.path, revision=model.revision)
    return recipe.model_copy(update={"model": pipeline})


def with_conventions(recipe: Any, progress: Progress) -> Any:
    card = read_card(recipe.model, "model.path")
    if recipe.model.from_scratch and has_weights(model_folder(recipe.model)):
        progress.say(
            f"warning: model.from_scratch leaves the weights of {recipe.model.path} unused. To go "
            "on from them, set it to false."
        )
    if isinstance(recipe, EpisodeRecipe):
        return recipe.model_copy(update={"policy": _to_play(recipe, card, progress)})
    return robot.with_robot(recipe, _to_clone(recipe, card, progress))


def load_cases(recipe: EpisodeRecipe, spool: Path) -> Dataset:
    suite, data = suite_of(recipe.simulator.name, "simulator.name"), recipe.data
    training = cases_of(suite, data.tasks, data.starts, ("data.tasks", "data.starts"))
    held_out = []
    if (validation := recipe.rl.validation).enabled:
        keys = ("data.tasks", "rl.validation.starts")
        held_out = cases_of(suite, data.tasks, validation.starts, keys)[: validation.max_samples]
    return dataset_of(training, held_out, data.shuffle, spool)


def _asked(recipe: PolicyRecipe, overrides: PolicyOverrides, key: str) -> dict[str, Any]:
    if len(families := {recipe.model.family, overrides.family} - {None}) > 1:
        raise UserError(f"model.family and {key}.family differ. Set only the first.")
    return overrides.given() | ({"family": families.pop()} if families else {})


def _to_play(recipe: EpisodeRecipe, card: Card, progress: Progress) -> PolicyOverrides:
    asked = _asked(recipe, recipe.policy, "policy") | {"preset": recipe.policy.preset}
    if not (rules := conventions_of(card, asked)):
        raise UserError(
            f"model.path: {recipe.model.path} has no policy's conventions. Clone a policy first, "
            "or give them under `policy`."
        )
    check_fit(rules, card, PUBLISHED | card.embodiments)
    if rules.deterministic_seed and recipe.rl.validation.seed:
        raise UserError("rl.validation.seed has no effect unless policy.deterministic_seed=false.")
    if rules.family == COSMOS3 and not rules.image_width:  # as simulators' square cameras give it
        width = rules.image_height * len(rules.camera_keys)
        rules = rules.model_copy(update={"image_width": width})
    progress.say(
        f"policy: {rules.family} for {rules.domain_name}, {rules.executed} of "
        f"{rules.action_chunk_size} actions from {rules.num_steps} steps, on "
        f"{', '.join([*rules.camera_keys, *rules.state_keys])}"
    )
    return PolicyOverrides(**_settled(rules))


def _to_clone(recipe: Any, card: Card, progress: Progress) -> RobotData:
    """The starting checkpoint's conventions hold, unless they are for another robot or none."""
    asked: RobotData = recipe.data.robot
    for key in ("preset", "domain_id"):
        if getattr(asked, key) is not None:
            raise UserError(f"data.robot.{key} is for Cosmos3, and has no effect here.")
    given, folders = _asked(recipe, asked, "data.robot"), robot.folders_of(recipe)
    usual = stored_values(card, given)
    name = str(given.get("domain_name", usual.get("domain_name"))).lower()
    known = "raw_action_dim" in usual and name == str(usual["domain_name"]).lower()
    known &= not recipe.model.from_scratch
    before = validated(usual, "model.path") if known else None
    if not known:
        usual = {key: usual[key] for key in _OF_ANY_ROBOT & usual.keys()}
        usual["domain_name"] = _name_in(folders[0])
    given["family_args"] = usual.get("family_args", {}) | given.get("family_args", {})
    values = fitted_plainly(asked, usual, folders[0]) | given
    if "family" not in values:
        raise UserError(
            f"model.family: set it. {recipe.model.path} is no checkpoint that is known."
        )
    features = {key: tuple(values.pop(key)) for key in ("cameras", "actions", "state")}
    values = {
        k: v for k, v in values.items() if k in given or k not in STATISTICS | STATE_STATISTICS
    }
    rules = validated(robot.with_given_statistics(values, asked), "data.robot")
    if rules.state_keys and not rules.history_length:
        raise UserError("data.robot.history_length is 0. For no state, set data.robot.state=[].")
    rules = robot.with_kept_statistics(rules, before, recipe, asked, progress)
    settled = asked.model_copy(update=_settled(rules) | features)
    progress.say(
        f"data.robot: {rules.family} for {rules.domain_name}, {rules.action_chunk_size} actions at "
        f"{rules.fps} fps, from {' + '.join(settled.actions)}; it sees "
        f"{', '.join([*features['cameras'], *features['state']])}, which a client sends as "
        f"{', '.join([*rules.camera_keys, *rules.state_keys])}"
    )
    for folder in folders:
        robot.check_source(folder, settled, asked, progress)
    return settled


def _name_in(folder: Folder) -> str:
    return str(folder.info.robot_type or "robot")[:64]


def _settled(rules: Conventions) -> dict[str, Any]:
    return rules.model_dump(include={*PolicyOverrides.model_fields}) | {"action_stats_path": None}
