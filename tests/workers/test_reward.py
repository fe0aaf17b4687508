import math
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.workers.reward import RewardWorker
from tests.support import REWARDS


def completions(*texts, reference="7"):
    example = Example("3+4=", {"prompt": "3+4=", "Answer": reference}, reference, "rows, line 1")
    fields = [{"example": example, "text": t, "token_ids": np.ones(len(t), int)} for t in texts]
    return Batch(tuple(Row(n, 0) for n in range(len(texts))), (Inline(dict(enumerate(fields))),))


def worker(*terms, **settings):
    terms = [RewardTerm(function=f"{REWARDS}:{t}") if isinstance(t, str) else t for t in terms]
    return closing(RewardWorker(Member(), RewardSpec(RewardSettings(**settings), tuple(terms)), 9))


def rewards(scorer, *texts):
    return [scored.reward for scored in scorer.score(completions(*texts), 1, set()).values()]


def test_a_weighted_sum_leaves_out_terms_that_do_not_apply():
    with worker(
        RewardTerm(function="exact_match", weight=2), "only_letters", "asynchronous"
    ) as scorer:
        assert rewards(scorer, "7", "abc", "12") == [2 + 1, 1 + 3, 2]
    with worker("only_letters") as scorer:
        assert math.isnan(rewards(scorer, "7")[0])


@pytest.mark.runs
def test_pitfall_32_an_endless_scorer_is_killed_and_counted_and_the_next_call_works():
    with worker("endless_on_loop", timeout_s=0.5, max_timeouts=1) as scorer:
        first = scorer._processes[0]._child
        scores = scorer.score(completions("a", "loop", "b"), 1, set())
        assert [scored.timed_out for scored in scores.values()] == [False, True, False]
        assert scores[0].reward == scores[2].reward == 1 and math.isnan(scores[1].reward)
        assert first.poll() is not None
        assert rewards(scorer, "c") == [1]
        with pytest.raises(UserError, match=r"reward.timeout_s=0.5"):
            rewards(scorer, "loop", "loop")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("broken", r"rows, line 1: ZeroDivisionError.*user_rewards.py, line \d+"),
        ("crashing", "ended with status 3 while scoring rows, line 1"),
        ("too_few", "1 scores for 2 completions"),
    ],
)
def test_a_failing_function_is_an_error_and_never_a_zero(function, message):
    with worker(function) as scorer, pytest.raises(UserError, match=message):
        rewards(scorer, "a", "b")


def test_a_time_out_also_ends_what_the_function_started(tmp_path):
    term = RewardTerm(
        function=f"{REWARDS}:waits_for_a_program", args={"pid_file": tmp_path / "pid"}
    )
    with worker(term, timeout_s=1) as scorer:
        assert math.isnan(rewards(scorer, "a")[0])
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
