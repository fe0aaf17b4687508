"""On-policy distillation: the student samples, and a frozen teacher corrects every token."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from cosmos_ray.algorithms.advantages import with_advantages
from cosmos_ray.algorithms.divergences import DirectLoss, PenalizedPolicyLoss, TeacherProbe
from cosmos_ray.algorithms.online import Online
from cosmos_ray.algorithms.policy_loss import LogprobProbe, PolicyLossSettings
from cosmos_ray.algorithms.sampler_gap import SamplerCheck, checked_means
from cosmos_ray.config.base import Fraction
from cosmos_ray.config.sampling import RewardSettings, RewardTerms
from cosmos_ray.config.sections import (
    ModelSettings,
    ModelSource,
    OnlineRecipe,
    OnlineSettings,
    Recipe,
)
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, prefixed
from cosmos_ray.protocols.model import Objective
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec


class OPDSettings(OnlineSettings, SamplerCheck):
    reward: RewardTerms = ()
    group_size: PositiveInt = 1
    batch_per_replica: PositiveInt = 32
    distillation_mode: Literal["direct", "advantage"] = "direct"
    top_k: PositiveInt = 32
    jsd_beta: Fraction = 1.0
    kl_penalty_coef: PositiveFloat = 1.0


class TeacherSettings(ModelSource):
    signal_mode: Literal["top_k", "dpca"] = "top_k"


class OPDRecipe(OnlineRecipe):
    rl: OPDSettings = OPDSettings()
    teacher: TeacherSettings

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        rl, by_text = self.rl, self.teacher.signal_mode == "dpca"
        direct = rl.distillation_mode == "direct"
        faults = {
            "rl.batch_per_replica must be a multiple of rl.group_size": rl.batch_per_replica
            % rl.group_size,
            "teacher.signal_mode=dpca needs rl.distillation_mode=advantage": by_text and direct,
            "rl.top_k and rl.jsd_beta have no effect with teacher.signal_mode=dpca": by_text
            and not (rl.is_default("top_k") and rl.is_default("jsd_beta")),
            "rl.kl_penalty_coef has no effect unless rl.distillation_mode=advantage": direct
            and not rl.is_default("kl_penalty_coef"),
            "the reward section has no effect without rl.reward": not rl.reward
            and self.reward != RewardSettings(),
        }
        if found := [fault for fault, present in faults.items() if present]:
            raise ValueError(found[0])
        return self


class OPD(Online):
    recipe_type: ClassVar[type[Recipe]] = OPDRecipe

    def __init__(self, recipe: OPDRecipe) -> None:
        rl, sampling = recipe.rl, recipe.rollout
        super().__init__(recipe, rl.reward, rl.batch_per_replica // rl.group_size, rl.group_size)
        self.recipe, self.rl, by_text = recipe, rl, recipe.teacher.signal_mode == "dpca"
        if not rl.reward:
            scale = (by_text, rl.top_k, rl.jsd_beta, sampling.temperature)
            self.goal = Goal("val/loss_avg", higher_is_better=False, scale=scale)
        self._probe = TeacherProbe(sampling, 0 if by_text else rl.top_k)
        self._direct = None if by_text else DirectLoss(sampling, rl.jsd_beta)
        penalized = PenalizedPolicyLoss(
            PolicyLossSettings(), sampling, rl.kl_penalty_coef, self._direct
        )
        direct = self._direct if rl.distillation_mode == "direct" else None
        self.objective: Objective = direct or penalized

    def roles(self) -> dict[str, RoleSpec]:
        recipe = self.recipe
        teacher = ModelSettings(path=recipe.teacher.path, revision=recipe.teacher.revision)
        foreign = None if self._direct else (recipe.model, recipe.data)
        return super().roles() | {"teacher": TrainerSpec(teacher, recipe.trainer, foreign=foreign)}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch, metrics = self.draw(roles, rows, step)
        if self.rl.distillation_mode == "advantage":
            groups = [with_advantages(group, normalize=True) for group in batch.groups()]
            batch = batch.with_rows(row for group in groups for row in group)
        metrics["valid_token_count"] = sum(row.cost for row in batch.rows)
        return batch, prefixed("train", metrics)

    def consult(self, roles: Roles, batch: Batch) -> tuple[Batch, Metrics]:
        """The teacher shares the trainer's cards, so it is asked in `update`, not in `collect`."""
        if not self._direct and any(row.age for row in batch.rows):  # credit today's student
            probe = LogprobProbe("old_logprobs", self.recipe.rollout)
            batch, _ = roles.trainer().infer(batch, probe)
        batch, sums = roles.trainer("teacher").infer(batch, self._probe)
        tokens = sum(row.cost for row in batch.rows)
        return batch, {} if self._direct else {"train/opd_aligned_frac": sums["aligned"] / tokens}

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        batch, metrics = self.consult(roles, batch)
        metrics |= checked_means(roles.trainer().backward(batch, self.objective), self.rl)
        return metrics | roles.trainer().step(step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        """The loss is the divergence along the student's own answers."""
        batch, metrics = super().validate(roles, rows, step)
        if not self._direct:  # credit compares log-probs at the training temperature
            probe = LogprobProbe("sampler_logprobs", self.recipe.rollout)
            batch, _ = roles.trainer().infer(batch, probe)
        batch, sums = roles.trainer("teacher").infer(batch, self._probe)
        tokens = sum(row.cost for row in batch.rows)
        if self._direct:
            loss = roles.trainer().evaluate(batch, self._direct)["loss"]
        else:
            loss = -sums["credit"] / tokens
        return batch, metrics | {"val/loss_avg": loss, "val/divisor_count": tokens}
