"""Self-forcing DMD: move the model's own samples from where a critic finds them to the teacher."""

from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from cosmos_ray.algorithms.distilling import (
    Distilling,
    FewStepRecipe,
    FewStepSettings,
    GuessProbe,
    ask_teacher,
    guess_of,
    teachers_guess,
)
from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.algorithms.flow_sft import FlowMatching, LossWeights
from cosmos_ray.algorithms.noising import AtStep, Noised, Noising
from cosmos_ray.config.base import Section
from cosmos_ray.config.generator import FlowSampling, GeneratorSource
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.training import AdapterSettings, OptimizerSettings
from cosmos_ray.protocols.batch import (
    Batch,
    Metrics,
    means,
    merge_metrics,
    of_critic,
    prefixed,
)
from cosmos_ray.protocols.model import MicroBatch, Sums, summed
from cosmos_ray.protocols.roles import (
    LIVE,
    FlowOrder,
    FlowRolloutSpec,
    Roles,
    RoleSpec,
    TrainerSpec,
)
from cosmos_ray.protocols.seeds import seed_for

LEAST_ERROR = 1e-6


class DMDSettings(FewStepSettings):
    critic_updates: PositiveInt = 5
    reuse_samples: bool = False
    random_exit: bool = False


class CriticOptimizer(OptimizerSettings):
    lr: NonNegativeFloat = 2e-7


class CriticSettings(Section):
    optimizer: CriticOptimizer = CriticOptimizer()


class DMDRecipe(FewStepRecipe):
    trains_on_samples: ClassVar[bool] = True

    rl: DMDSettings = DMDSettings()
    teacher: GeneratorSource
    critic: CriticSettings = CriticSettings()


@dataclass(frozen=True)
class DistributionMatching(RowMean):
    """Takes each chunk's last step again. Reads the teacher's guesses, and `critic_guess`."""

    guidance: float

    def inputs(self, micro: MicroBatch) -> Noised:
        return replace(AtStep(step=-1)(micro), frozen_past=True)

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        sample, noised, teacher = (
            guess_of(outputs),
            outputs[1],
            teachers_guess(micro, self.guidance),
        )
        error = noised.row_means((sample.detach() - teacher).abs())
        away = (micro.tokens("critic_guess") - teacher) / noised.spread(error + LEAST_ERROR)
        losses = noised.row_means((sample - (sample.detach() - away)).square()) / 2
        return losses.sum(), summed({"teacher_error": error})


class DMD(Distilling):
    """The critic is the fake score: it starts as the teacher, and learns the model's samples."""

    recipe_type: ClassVar[type[Recipe]] = DMDRecipe

    def __init__(self, recipe: DMDRecipe) -> None:
        super().__init__(recipe, Regime(sigmas=recipe.rl.sigmas))
        self.recipe, self.rl = recipe, recipe.rl
        self._samples = 1 if self.rl.reuse_samples else 1 + self.rl.critic_updates  # of each row

    def roles(self) -> dict[str, RoleSpec]:
        recipe, rl = self.recipe, self.rl
        teacher = TrainerSpec(recipe.teacher, recipe.trainer, seed=rl.seed)
        adapters = rl.adapters if rl.adapters.rank else AdapterSettings()
        critic = replace(
            teacher, optimizer=recipe.critic.optimizer, adapters=adapters, section="critic"
        )
        rollout = FlowRolloutSpec(recipe.rollout)
        return super().roles() | {"teacher": teacher, "critic": critic, "rollout": rollout}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        order = self._order(self._samples, seed_for(self.rl.seed, "rollout", step))
        return roles.flow_rollout().sample(roles.trainer().prepare(rows), order, LIVE), {}

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        def samples(turn: int) -> Batch:
            return batch.with_rows(r for r in batch.rows if r.member == turn % self._samples)

        rl, critic, updates = self.rl, roles.trainer("critic"), []
        for turn in range(1, rl.critic_updates + 1):
            matching = FlowMatching(self._noising(seed_for(rl.seed, "noise", turn)), LossWeights())
            loss = critic.backward(samples(turn), matching)["loss"]
            updates.append({"train/loss": loss} | critic.step(step))
        scored = self._scored(roles, samples(0), seed_for(rl.seed, "noise"))
        sums = roles.trainer().backward(scored, DistributionMatching(rl.teacher_guidance))
        own = prefixed("train", means(sums, len(scored.rows))) | self.step(roles, step)
        return merge_metrics([own, of_critic(merge_metrics(updates))])

    def held_out_loss(self, roles: Roles, batch: Batch) -> Metrics:
        seed = seed_for(self.rl.validation.seed, "validation")
        samples = roles.flow_rollout().sample(batch, self._order(1, seed), self.exported)
        objective = DistributionMatching(self.rl.teacher_guidance)
        sums = roles.trainer().evaluate(
            self._scored(roles, samples, seed), objective, self.exported
        )
        return means(sums, len(samples.rows))

    def _order(self, count: int, seed: int) -> FlowOrder:
        short = self.rl.random_exit
        return FlowOrder(FlowSampling(), count, seed, decoded=False, cut_short=short, retaken=1)

    def _noising(self, seed: int) -> Noising:
        return Noising(self.rl.noise, seed, by_group=False)

    def _scored(self, roles: Roles, samples: Batch, seed: int) -> Batch:
        noising, teacher = self._noising(seed), roles.trainer("teacher")
        samples = ask_teacher(teacher, LIVE, samples, noising, self.rl.teacher_guidance)
        return roles.trainer("critic").infer(samples, GuessProbe(noising, "critic_guess"))[0]
