"""A reward worker, and batches for it."""

from contextlib import closing

import numpy as np

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.sampling import RewardSettings
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.scorer import Candidates
from cosmos_ray.workers.reward import RewardWorker


def worker(*terms, **settings):
    return closing(RewardWorker(Member(), RewardSpec(RewardSettings(**settings), terms), 9))


def groups_of_one(prompt, texts):
    example = Example(prompt, {}, None, "row")
    fields = [{"example": example, "text": t, "token_ids": np.ones(1, int)} for t in texts]
    return Batch(tuple(Row(n, n) for n in range(len(texts))), (Inline(dict(enumerate(fields))),))


def clips(prompt, videos, **columns):
    """One group, as a flow sampler makes it."""
    example = Example(prompt, columns, None, "row")
    fields = [{"example": example, "text": (1, 2), "frames": v, "fps": 8.0} for v in videos]
    return Batch(tuple(Row(n, 0) for n in range(len(videos))), (Inline(dict(enumerate(fields))),))


def scores_of(term, videos, prompt="a red square", fps=8.0, **settings):
    reward = RewardFunction(term)
    reward.load(RewardSettings(**settings))
    return reward(Candidates(Example(prompt, {}, None, "row"), videos=videos, fps=fps))
