"""Settle `data.robot` while planning, and store it with each checkpoint to make that a policy."""

import json
import re
from typing import Any

from cosmos_ray.config.conventions import (
    COMPLETE,
    COSMOS3,
    POLICY_FILE,
    STATE_STATISTICS,
    STATISTICS,
    Conventions,
    preset_in,
    preset_values,
)
from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.config.robot import OF_SAMPLING, OF_THE_CLIENT, RobotData
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.sizes import canvas_for
from cosmos_ray.data.lerobot.features import fitted, is_droid, require_features
from cosmos_ray.data.lerobot.folder import Folder, find
from cosmos_ray.data.lerobot.rows import gripper_is_command
from cosmos_ray.data.lerobot.statistics import measure, state_sizes
from cosmos_ray.data.rows import RowSet
from cosmos_ray.errors import UserError
from cosmos_ray.inference.policies.conventions import conventions_of, validated
from cosmos_ray.inference.policies.statistics import with_statistics
from cosmos_ray.models.cosmos3.card import Card, read_card
from cosmos_ray.models.cosmos3.embodiments import ARM, EMBODIMENTS_FILE, PUBLISHED, Embodiment
from cosmos_ray.models.patterns import matches
from cosmos_ray.progress import Progress
from cosmos_ray.storage import locate

_MEANING = {"action_space", "gripper", "action_normalization", "raw_action_dim", "fps"}
_OF_THE_SPACE = {"raw_action_dim", "state_keys"}
_LARGE_STATE = 10  # normalised actions are around 1
_ACTION_LAYERS = ("action_proj_in.fc.weight", "action_proj_out.fc.weight")


def with_conventions(recipe: Recipe, progress: Progress) -> Recipe:
    """Later ones win: the preset, the starting policy, the data's features, and the recipe."""
    if (robot := getattr(recipe.data, "robot", None)) is None:
        return recipe
    card = read_card(recipe.model, "model.path")
    if not card.transformer.get("action_gen"):
        raise UserError(f"data.robot: {card.source.path} has no action layers.")
    if robot.family not in (None, COSMOS3):
        raise UserError("data.robot.family: flow_sft trains Cosmos3. For others, use policy_sft.")
    folders = folders_of(recipe)
    preset, before = _starting_point(recipe, robot, card, folders[0], progress)
    usual = preset_values(preset, card.is_edge, robot.action_space)
    if before:
        stale = set() if robot.action_space in (None, before.action_space) else _OF_THE_SPACE
        usual = {key: usual[key] for key in stale & usual.keys()}
        usual |= before.model_dump(include={*RobotData.model_fields} - STATISTICS - stale)
        usual["action_stats_path"] = None
    values = fitted(robot, usual, preset == "droid", folders[0])
    values["domain_name"] = str(values.get("domain_name") or _name_in(folders[0])).strip().lower()
    features = {key: tuple(values.pop(key)) for key in ("cameras", "actions", "state")}
    rules = validated(with_given_statistics(values, robot), "data.robot")
    rules = with_kept_statistics(rules, before, recipe, robot, progress)
    if rules.action_chunk_size % 4:
        raise UserError("data.robot.action_chunk_size: frames come four at a time. Set 4, 8, ...")
    if rules.raw_action_dim > (most := card.transformer["action_dim"]):
        raise UserError(f"data.robot.actions: the model's actions have at most {most} channels.")
    settled = rules.model_dump(include={*RobotData.model_fields}) | features
    settled |= {"preset": preset, "domain_id": _domain_id(robot, rules, card)}
    asked, robot = robot, robot.model_copy(update=settled)
    _describe(robot, usual, progress)
    for folder in folders:
        check_source(folder, robot, asked, progress)
    return with_robot(recipe, robot)


def folders_of(recipe: Recipe) -> list[Folder]:
    sources, keys = recipe.data.sources(), recipe.data.source_keys()
    return [Folder(find(source, key)) for source, key in zip(sources, keys, strict=True)]


def rules_of(recipe: Recipe) -> Conventions | None:
    """Once they are settled."""
    section = getattr(recipe, "policy", None) or getattr(recipe.data, "robot", None)
    return section.conventions() if section else None


def with_measured_statistics(recipe: Recipe, training: RowSet, progress: Progress) -> Recipe:
    robot = getattr(recipe.data, "robot", None)
    if robot is None or robot.action_normalization == "none":
        return recipe
    if not robot.action_scale:
        robot = _measured(robot, training, progress)
    if (rules := robot.conventions()).state_dim and not rules.state_scale:
        offset, scale, _ = measure(training, rules, of_state=True)
        robot = robot.model_copy(update={"state_offset": (*offset,), "state_scale": (*scale,)})
    elif rules.state_rows and not rules.state_dim:
        sizes = state_sizes(training, rules)
        if sizes.max() > _LARGE_STATE:
            progress.say(
                f"warning: data.robot.state: {' + '.join(robot.state or ())} takes the actions' "
                f"statistics, which make its channel {sizes.argmax()} about {sizes.max():.0f}, "
                "not about 1. If the actions are moves and it is a position, set "
                "data.robot.state=[] or data.robot.action_normalization=none."
            )
    return with_robot(recipe, robot)


def _measured(robot: RobotData, training: RowSet, progress: Progress) -> RobotData:
    progress.doing("measuring the actions")
    offset, scale, frames = measure(training, robot.conventions())
    constant = ", ".join(str(at) for at, each in enumerate(scale) if not each)
    progress.say(
        f"data.robot: {robot.action_normalization} statistics from {frames} training frames"
        + f"; these channels never change: {constant}" * bool(constant)
    )
    numbers = {"action_offset": tuple(offset), "action_scale": tuple(scale)}
    return robot.model_copy(update=numbers)


def robot_identity(recipe: Recipe) -> dict[str, Any]:
    free = {"preset", "keep_statistics", "action_stats_path", "family"}  # a user's file may move
    if isinstance(recipe, EpisodeRecipe):  # here sampling defines a decision, and so its value
        world = {"simulator.name": recipe.simulator.name.rpartition(":")[2].lower()}
        rules = recipe.policy.model_dump(mode="json", exclude=free)
        return world | {f"policy.{key}": value for key, value in rules.items()}
    if (robot := getattr(recipe.data, "robot", None)) is None:
        return {}
    free |= OF_SAMPLING | OF_THE_CLIENT
    if robot.family in (None, COSMOS3):
        free |= {"family_args", *STATE_STATISTICS}
    return {f"data.robot.{k}": v for k, v in robot.model_dump(mode="json", exclude=free).items()}


def policy_files(recipe: Recipe) -> dict[str, str]:
    """Their text by name. No convention is left to a default, which a release might change."""
    if (rules := rules_of(recipe)) is None:
        return {}
    documents: dict[str, Any] = {POLICY_FILE: COMPLETE | rules.model_dump(mode="json")}
    if rules.family == COSMOS3 and (robot := getattr(recipe.data, "robot", None)):
        channels = ARM if rules.action_space != "joint_pos" else ()
        own = Embodiment(
            domain_id=robot.domain_id, raw_action_dim=rules.raw_action_dim, channels=channels
        )
        earlier = read_card(recipe.model, "model.path").embodiments
        bodies = {name: each for name, each in earlier.items() if each.domain_id != own.domain_id}
        bodies[rules.domain_name] = own
        documents[EMBODIMENTS_FILE] = {
            n: each.model_dump(mode="json") for n, each in bodies.items()
        }
    return {name: json.dumps(each, indent=2) + "\n" for name, each in documents.items()}


def _starting_point(
    recipe: Recipe, robot: RobotData, card: Card, folder: Folder, progress: Progress
) -> tuple[str | None, Conventions | None]:
    """The preset, and the starting checkpoint's conventions if it is a policy for this robot."""
    try:
        before = conventions_of(card, {}, recipe.rl.adapters.path)
    except UserError as error:  # such as Cosmos-Framework's, which keep their statistics elsewhere
        progress.say(f"warning: model.path: its conventions are not used. {error}")
        before = None
    preset = robot.preset or preset_in(robot.domain_name or "")
    if not (preset or robot.domain_name):
        preset = "droid" if is_droid(folder) else preset_in(before.domain_name if before else "")
    name = robot.domain_name or preset_values(preset, False, None).get("domain_name")
    if before and name and name.strip().lower() != before.domain_name.lower():
        progress.say(f"model.path is a policy for {before.domain_name}; this run makes another")
        return preset, None
    return preset, before


def with_given_statistics(values: dict[str, Any], robot: RobotData) -> dict[str, Any]:
    if not (robot.action_stats_path or robot.action_scale):
        return values
    if robot.action_normalization == "none" or (robot.action_stats_path and robot.action_scale):
        raise UserError(
            "data.robot: give only one of action_stats_path, action_scale and "
            "action_normalization=none."
        )
    if values.get("action_normalization", "none") == "none":
        values = values | {"action_normalization": "auto"}
    if path := robot.action_stats_path:
        values = values | {"action_stats_path": str(locate(path, "data.robot.action_stats_path"))}
    try:
        return with_statistics(values) | {"action_stats_path": None}
    except UserError as error:
        message = str(error).replace("--action-stats-path", "data.robot.action_stats_path")
        raise UserError(message) from None


def with_kept_statistics(
    rules: Conventions,
    before: Conventions | None,
    recipe: Recipe,
    robot: RobotData,
    progress: Progress,
) -> Conventions:
    """Action layers that go on learning must go on seeing the same numbers."""
    if not (before and before.action_scale):
        return rules
    patterns = getattr(recipe.model, "reinit", ())
    meaning = _MEANING - ({"fps"} if rules.family != COSMOS3 else set())  # others store no rate
    changed = sorted(key for key in meaning if getattr(rules, key) != getattr(before, key))
    reasons = {
        "the recipe has its own": rules.action_scale,
        "data.robot.keep_statistics is false": not robot.keep_statistics,
        "its action layers start afresh": any(matches(patterns, name) for name in _ACTION_LAYERS),
        f"this run has another {' and '.join(changed)}": changed,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        progress.say(f"data.robot: not keeping the statistics of model.path: {reason}")
        return rules
    progress.say("data.robot: keeping the statistics of model.path")
    same_state = rules.state_dim == before.state_dim and not rules.state_scale
    kept = STATISTICS | (STATE_STATISTICS if same_state else set())
    return rules.model_copy(update=before.model_dump(include=kept))


def _name_in(folder: Folder) -> str:
    """The robot's type, unless that would pass for a published embodiment."""
    name = re.sub(r"\W+", "_", str(folder.info.robot_type or "").lower()).strip("_")[:64]
    return "robot" if name in ("", "unknown", *PUBLISHED) or preset_in(name) else name


def _domain_id(robot: RobotData, rules: Conventions, card: Card) -> int:
    """A new embodiment takes the last action layers that no known one has."""
    known, count = PUBLISHED | card.embodiments, card.transformer["num_embodiment_domains"]
    free = {*range(count)} - {each.domain_id for each in known.values()}
    usual = known[name].domain_id if (name := rules.domain_name) in known else max(free or {count})
    if (chosen := usual if robot.domain_id is None else robot.domain_id) >= count:
        raise UserError(f"data.robot.domain_id: set one from 0 to {count - 1}, as the model has.")
    return chosen


def _describe(robot: RobotData, usual: dict[str, Any], progress: Progress) -> None:
    from cosmos_ray.models.cosmos3.fitting import shrunk_into  # Diffusers is slow to import

    size = robot.image_width, robot.image_height
    seen = shrunk_into(*size, *canvas_for(robot.resolution, *size))
    progress.say(
        f"data.robot: {robot.domain_name} (domain {robot.domain_id}), {robot.action_chunk_size} "
        f"actions at {robot.fps} fps, from {' + '.join(robot.actions)} as {robot.action_space}; "
        f"state: {' + '.join(robot.state or ['none'])}; {seen[0]} x {seen[1]} "
        f"pixels of {' + '.join(robot.cameras or ())}"
        + f", shrunk from {size[0]} x {size[1]} to fit data.robot.resolution"
        * (seen != size)
    )
    progress.say(f"data.robot: a client sends {', '.join([*robot.camera_keys, *robot.state_keys])}")
    if (body := PUBLISHED.get(robot.domain_name)) and body.domain_id == robot.domain_id:
        # DROID's joints are published too, and a starting policy has learnt its own width.
        widths = [each for each in (usual.get("raw_action_dim"), body.raw_action_dim) if each]
        if widths and robot.raw_action_dim not in widths:
            progress.say(
                f"warning: {robot.domain_name} has actions of {widths[0]} channels, and these "
                f"have {robot.raw_action_dim}. For another robot, choose another "
                "data.robot.domain_name."
            )
    if usual and len(robot.cameras or ()) != len(keys := usual["camera_keys"]):
        progress.say(f"warning: {robot.domain_name} usually has the cameras {', '.join(keys)}")


def check_source(folder: Folder, robot: RobotData, asked: RobotData, progress: Progress) -> None:
    if (step := require_features(robot, folder)) > 1:
        if not asked.fps:
            raise UserError(f"data.robot.fps: the mixture's rates differ. Set it to {robot.fps}.")
        progress.say(f"data.robot: taking one frame in {step} of {folder.root}")
    if not gripper_is_command(robot, folder):
        progress.say(f"data.robot: the gripper of {folder.root} is stored as the model has it")
    lengths = [episode.length for episode in folder.episodes()]
    if robot.family == COSMOS3 and (
        short := sum(length <= robot.action_chunk_size * step for length in lengths)
    ):
        progress.say(
            f"warning: {short} of {len(lengths)} episodes in {folder.root} are shorter than a "
            "window, and are padded with an arm at rest"
        )


def with_robot(recipe: Recipe, robot: RobotData) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"robot": robot})})
