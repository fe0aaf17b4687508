"""Who plays: a checkpoint, a served policy or the simulator's script. Settled before Ray starts."""

from dataclasses import dataclass
from typing import Any

from cosmos_ray.config.conventions import Client, Conventions
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.validate import validate_flags
from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.suite.served import ServedPilot
from cosmos_ray.evaluation.suite.settings import OF_A_CLIENT, PlaySettings
from cosmos_ray.inference.batch.plan import setup_for
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.policies.conventions import check_fit, conventions_of
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.models.cosmos3.card import KEY
from cosmos_ray.models.cosmos3.lora import adapter_file
from cosmos_ray.models.source import fingerprint, model_folder, sampled_digest
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.episodes import Sight
from cosmos_ray.simulators.cases import sight_of


@dataclass(frozen=True)
class Player:
    client: Client
    identity: dict[str, Any]  # all that its actions depend on
    checkpoint: tuple[Setup, Conventions] | None = None
    served: ServedPilot | None = None

    @property
    def sight(self) -> Sight:
        if self.checkpoint or self.served:
            return sight_of(self.client)
        return Sight((), (), self.client.image_height)


def player_of(settings: PlaySettings, progress: Progress, weights: bool) -> Player:
    if settings.checkpoint_path:
        return _of_checkpoint(settings, progress, weights)
    if not settings.policy_address:
        return Player(
            client := validate_flags(Client, settings.policy), {"policy": "scripted"} | vars(client)
        )
    progress.doing(f"connecting to {settings.policy_address}")
    told = (served := ServedPilot(settings.policy_address, settings.cluster.call_timeout_s)).greet()
    client = validate_flags(
        Client, {k: told[k] for k in OF_A_CLIENT if told.get(k) is not None} | settings.policy
    )
    if told.get("deterministic_seed") and settings.seed:
        raise UserError("--seed has no effect unless the server has --no-deterministic-seed.")
    served.action_steps = client.action_steps
    # Another server than ours names no version, and then its address has to stand for it.
    known = {key: str(told[key]) for key in ("version", *Conventions.model_fields) if key in told}
    identity = {"policy": known.pop("version", settings.policy_address)} | known
    return Player(client, identity | client.model_dump(mode="json"), served=served)


def _of_checkpoint(settings: PlaySettings, progress: Progress, weights: bool) -> Player:
    progress.doing(f"fetching {settings.checkpoint_path}")
    named = settings.model_dump(include={"checkpoint_path", "revision", "adapter_path", "dtype"})
    setup = setup_for(GenerateSettings.model_validate(named | {"output_dir": "-"}))
    card, adapter = setup.card, setup.adapter_of("generator")
    if not (rules := conventions_of(card, settings.policy, adapter)):
        hint = " Give --policy or --policy-file." * bool(card.transformer)
        raise UserError(f"{KEY}: {card.source.path} is no robot's policy.{hint}")
    check_fit(rules, card, setup.embodiments)
    if rules.deterministic_seed and settings.seed:
        raise UserError("--seed has no effect on this policy without --no-deterministic-seed.")
    source = card.source
    if card.transformer:
        source = GeneratorSettings(path=source.path, revision=source.revision)
    digest = fingerprint(model_folder(source, key=KEY)) if weights else ""
    digest += sampled_digest([adapter_file(adapter)]) if adapter and weights else ""
    identity = {"policy": digest, "dtype": settings.dtype}
    identity |= rules.model_dump(mode="json", exclude={"family", "action_stats_path"})
    return Player(
        validate_flags(Client, rules.model_dump(include={*OF_A_CLIENT})), identity, (setup, rules)
    )
