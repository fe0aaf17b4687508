"""Scores whole groups of samples with a weighted sum of functions, under a time limit."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from cosmos_ray.budget import runs_within
from cosmos_ray.cluster.group import Member
from cosmos_ray.config.sampling import RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Batch, Fields, Row, Transcript
from cosmos_ray.protocols.roles import GroupFunction, RewardSpec
from cosmos_ray.rewards.function import BATCHED
from cosmos_ray.rewards.process import RewardProcess
from cosmos_ray.rewards.scorer import Candidates, Score


@dataclass(frozen=True)
class Scored:
    reward: float  # NaN where there is none
    terms: dict[str, float]
    timed_out: bool = False
    transcript: Transcript | None = None


@dataclass
class _Tally:
    """A completion, and its scores so far."""

    fields: Fields
    scores: list[tuple[RewardTerm, Score]]
    timed_out: bool = False


_Groups = Sequence[Sequence[_Tally]]


class RewardWorker:
    def __init__(self, member: Member | None, spec: RewardSpec, max_steps: int) -> None:
        self._settings, self.max_steps = spec.settings, max_steps
        with ExitStack() as stack:
            self._processes = [
                stack.enter_context(closing(RewardProcess(terms, spec.settings)))
                for terms in _by_process(spec.terms)
            ]
            self._cleanup = stack.pop_all()
        self._timeouts = 0

    def score(self, batch: Batch, step: int, shown: set[int]) -> dict[int, Scored]:
        """By row id. The rows in `shown` come with a transcript."""
        self._timeouts = 0
        fields = batch.fetch(batch.rows)
        tallies = {row.id: _Tally(fields[row.id], []) for row in batch.rows}
        groups = [[tallies[row.id] for row in group] for group in batch.groups()]
        for process in self._processes:
            pending = [[tally for tally in group if not tally.timed_out] for group in groups]
            self._score_all(process, [group for group in pending if group], step)
        results = {row_id: _combine(tally) for row_id, tally in tallies.items()}
        # Pictures to show come from their sampler, since a run without a reward has them too.
        for row_id in (key for key in shown & results.keys() if "frames" not in fields[key]):
            transcript = _transcript(fields[row_id], results[row_id].reward)
            results[row_id] = replace(results[row_id], transcript=transcript)
        return results

    def map_groups(self, batch: Batch, function: GroupFunction) -> list[Row]:
        fields = batch.fetch(batch.rows)
        revised = [function(rows, [fields[row.id] for row in rows]) for rows in batch.groups()]
        return [row for rows in revised for row in rows]

    def close(self) -> None:
        self._cleanup.close()

    def _score_all(self, process: RewardProcess, groups: _Groups, step: int) -> None:
        # After one bundle has run out of time, the others would probably waste theirs too.
        bundling = True
        for bundle in runs_within(process.batch_size, groups, len):
            if bundling and len(bundle) > 1:
                if self._try(process, bundle, step):
                    continue
                bundling = False
            for group in bundle:
                self._score_group(process, group, step)

    def _score_group(self, process: RewardProcess, group: Sequence[_Tally], step: int) -> None:
        if self._try(process, [group], step):
            return
        if len(group) == 1:
            self._count_timeout(group[0])
        else:  # find the slow ones, and keep the others' scores
            for tally in group:
                self._score_group(process, [tally], step)

    def _try(self, process: RewardProcess, groups: _Groups, step: int) -> bool:
        """Add the process's scores to the tallies, unless time runs out."""
        by_term = process.score([self._candidates(group, step) for group in groups])
        if by_term is None:
            return False
        tallies = [tally for group in groups for tally in group]
        for term, scores in zip(process.terms, by_term, strict=True):
            for tally, score in zip(tallies, scores, strict=True):
                tally.scores.append((term, score))
        return True

    def _candidates(self, group: Sequence[_Tally], step: int) -> Candidates:
        members = [tally.fields for tally in group]
        none = Candidates(members[0]["example"], step=step, max_steps=self.max_steps)
        if "frames" in members[0]:
            return replace(none, videos=[m["frames"] for m in members], fps=members[0]["fps"])
        texts, ids = [m["text"] for m in members], [m["token_ids"].tolist() for m in members]
        return replace(none, texts=texts, token_ids=ids)

    def _count_timeout(self, tally: _Tally) -> None:
        tally.timed_out = True
        self._timeouts += 1
        if self._timeouts > self._settings.max_timeouts:
            raise UserError(
                f"rl.reward: {self._timeouts} completions of one step ran past "
                f"reward.timeout_s={self._settings.timeout_s:g}, the last for "
                f"{tally.fields['example'].origin}. Mend the function, or raise that limit or "
                "reward.max_timeouts."
            )


def _by_process(terms: Sequence[RewardTerm]) -> list[list[RewardTerm]]:
    """A batched term has its own process: a model stays loaded when a function is killed."""
    functions = [term for term in terms if term.function not in BATCHED]
    batched = [[term] for term in terms if term.function in BATCHED]
    return [functions, *batched] if functions else batched


def _combine(tally: _Tally) -> Scored:
    pairs = [(term, score) for term, score in tally.scores if score is not None]
    total = sum(term.weight * score for term, score in pairs)
    if tally.timed_out or not pairs or not math.isfinite(total):
        return Scored(math.nan, {}, tally.timed_out)
    return Scored(total, {term.label: score for term, score in pairs})


def _transcript(fields: Fields, reward: float) -> Transcript:
    example = fields["example"]
    return Transcript(example.question, fields["text"], example.reference, reward)
