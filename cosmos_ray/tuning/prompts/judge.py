"""Score replies: against their labels as `eval` does, or by rewards as training does."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cosmos_ray.config.sampling import RewardSettings
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.evaluation.answers import mark
from cosmos_ray.evaluation.labelled import label_of
from cosmos_ray.inference.endpoint import Completion
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.tuning.prompts.settings import PromptSettings
from cosmos_ray.workers.reward import RewardWorker


@dataclass(frozen=True)
class Verdict:
    reply: Completion
    score: float
    feedback: str  # for the model that reflects


def check_rows(settings: PromptSettings, examples: Iterable[Example]) -> None:
    """Fail now for a row that could never be scored."""
    functions = list(map(RewardFunction, settings.reward))
    for example in examples:
        for function in functions:
            function.check(example)
        if not functions:
            _by_label(example, Completion("", False, 0))
    for function in functions:
        function.check_columns_exist()


class Judge:
    def __init__(self, settings: PromptSettings) -> None:
        limits = RewardSettings(timeout_s=settings.reward_timeout_s, max_timeouts=0)
        spec = RewardSpec(limits, settings.reward)
        self._worker = RewardWorker(None, spec, 0) if settings.reward else None
        self._needs_length = any(term.function == "overlong" for term in settings.reward)

    def __call__(self, examples: Sequence[Example], replies: Sequence[Completion]) -> list[Verdict]:
        if not self._worker:
            return list(map(_by_label, examples, replies))
        if self._needs_length and any(reply.tokens is None for reply in replies):
            raise RunError("--reward: overlong needs `usage`, which the endpoint leaves out.")
        # An endpoint tells how many tokens it wrote, but not which.
        fields = {
            at: {"example": each, "text": reply.text, "token_ids": np.zeros(reply.tokens or 0, int)}
            for at, (each, reply) in enumerate(zip(examples, replies, strict=True))
        }
        batch = Batch(tuple(Row(at, at) for at in fields), (Inline(fields),))
        verdicts = []
        for at, scored in self._worker.score(batch, 0, set()).items():
            if math.isnan(scored.reward):
                raise UserError(
                    f"--reward: {examples[at].origin} got no finite score, so prompts cannot be "
                    "compared on it. Have some term return a number for every reply."
                )
            terms = ", ".join(f"{name} {score:g}" for name, score in scored.terms.items())
            said = f"It scored {scored.reward:g} ({terms}); higher is better."
            verdicts.append(_verdict(examples[at], replies[at], scored.reward, said))
        return verdicts

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _by_label(example: Example, reply: Completion) -> Verdict:
    try:
        label, given = mark(reply.text, label_of(example))
    except UserError:
        raise UserError(
            f"{example.origin}: it needs a label that is text, a number or a list of them. Add "
            "`answer` or an assistant's turn, or give --response-column or --reward."
        ) from None
    read = (
        "no answer was found in it" if given is None else f"its answer was read as {given!s:.200}"
    )
    said = "Right." if label == given else f"Wrong: {read}."
    return _verdict(example, reply, float(label == given), said)


def _verdict(example: Example, reply: Completion, score: float, said: str) -> Verdict:
    if (label := label_of(example)) is not None:
        said += f" The expected answer is: {label}"
    return Verdict(reply, score, "The reply was cut off for its length. " * reply.cut_off + said)
