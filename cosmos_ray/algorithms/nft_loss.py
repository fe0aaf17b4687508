"""DiffusionNFT's loss: move from the lagged policy towards good samples, and away from bad ones."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.algorithms.noising import Noised, Noising
from cosmos_ray.config.base import Section
from cosmos_ray.protocols.model import MicroBatch, Sums, summed

MAX_ADVANTAGE, LEAST_ERROR = 5.0, 1e-5


class NFTLossSettings(Section):
    beta: PositiveFloat = 1.0
    r_map: Literal["linear", "sigmoid"] = "linear"
    r_tau: PositiveFloat = 0.5
    policy_loss_scale: PositiveFloat = 5.0
    kl_beta: NonNegativeFloat = 1.0


@dataclass(frozen=True)
class NFTLoss(RowMean):
    """Reads `old_velocity`, and with a KL term `reference_velocity`."""

    inputs: Noising
    settings: NFTLossSettings

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        (velocity, noised), rl, old = outputs, self.settings, micro.tokens("old_velocity")

        def error(implied: Tensor) -> Tensor:
            miss = noised.x - noised.level * implied - noised.clean
            size = noised.row_means(miss.detach().abs()).clamp(min=LEAST_ERROR)
            return noised.row_means(miss.square()) / size

        advantages = micro.tensor([row.advantage for row in micro.rows])
        good = (advantages / MAX_ADVANTAGE).clamp(-1, 1) / 2 + 0.5
        if rl.r_map == "sigmoid":
            good = (advantages / rl.r_tau).sigmoid()
        move = rl.beta * (velocity - old)
        logged = {"positive_error": error(old + move), "negative_error": error(old - move)}
        mixed = good * logged["positive_error"] + (1 - good) * logged["negative_error"]
        losses = logged["policy_loss"] = rl.policy_loss_scale * mixed / rl.beta
        if rl.kl_beta:
            gap = velocity - micro.tokens("reference_velocity")
            logged["kl_loss"] = noised.row_means(gap.square())
            losses = losses + rl.kl_beta * logged["kl_loss"]
        return losses.sum(), summed(logged | {"optimality_mean": good})
