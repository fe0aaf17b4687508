"""GEPA's search for a prompt. It is given the training and validation rows, and no others."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gepa
from gepa.strategies.instruction_proposal import InstructionProposalSignature

from cosmos_ray.errors import UserError
from cosmos_ray.inference.endpoint import Unacceptable
from cosmos_ray.protocols.batch import as_turns
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import locate
from cosmos_ray.storage.text import read_text
from cosmos_ray.tuning.prompts.examiner import Examiner
from cosmos_ray.tuning.prompts.replies import Replies
from cosmos_ray.tuning.prompts.rows import Question, parts_of
from cosmos_ray.tuning.prompts.settings import PromptSettings
from cosmos_ray.tuning.prompts.views import View

_PART = "system_prompt"  # the one part of GEPA's candidates


@dataclass(frozen=True)
class Candidate:
    prompt: str
    view: View
    validation_score: float


def read_template(settings: PromptSettings) -> str | None:
    if not settings.reflection_template:
        return None
    text = read_text(locate(settings.reflection_template, "--reflection-template"))
    try:
        InstructionProposalSignature.validate_prompt_template(text)
    except ValueError as error:
        raise UserError(f"--reflection-template: {error}.") from None
    return text


def calls_of_a_round(settings: PromptSettings, validation: Sequence[Question]) -> int:
    """At most: the old and the new prompt on a minibatch, the reflection, and validation."""
    return 2 * settings.minibatch_size + 1 + len(validation)


class Search:
    """GEPA's adapter, and its callback, logger and rule for stopping."""

    def __init__(
        self, settings: PromptSettings, template: str | None, examine: Examiner, reflector: Replies
    ) -> None:
        self._settings, self._template = settings, template
        self._examine, self._reflector, self._progress = examine, reflector, examine.progress
        self.candidates: list[Candidate] = []  # those that were validated, the baseline first
        self.calls = self.rounds = self.cut_off_proposals = 0  # a saved reply is a call too
        self._view, self._outcome, self._refused = View(), "", ""
        self._has_reflected = False
        self._failure: Exception | None = None

    @property
    def best(self) -> Candidate:
        """The earliest of equals, so the baseline stays unless it is beaten."""
        return max(self.candidates, key=lambda each: each.validation_score)

    def run(
        self, prompt: str, views: Sequence[View], train: list[Question], validation: list[Question]
    ) -> None:
        for self._view in views:
            score = statistics.fmean(self.evaluate(validation, {_PART: prompt}).scores)
            self.candidates.append(Candidate(prompt, self._view, score))
            shown = f" with {self._view}" if any(self._view) else ""
            self._progress.say(f"first prompt{shown}: validation {score:.4f}")
        self._view = self.best.view
        self.calls -= len(validation)  # GEPA begins by asking the same again
        last_start = self._settings.max_calls - calls_of_a_round(self._settings, validation)
        by_label = not self._settings.reward  # only then is the highest score known

        def is_over(_state: Any) -> bool:
            perfect = by_label and self.best.validation_score == 1
            return perfect or self.calls > last_start or self._failure is not None

        gepa.optimize(
            {_PART: prompt},
            train,
            validation,
            adapter=self,
            reflection_minibatch_size=self._settings.minibatch_size,
            skip_perfect_score=by_label,
            stop_callbacks=is_over,
            callbacks=[self],
            logger=self,
            track_best_outputs=False,
            seed=seed_for(self._settings.seed, "prompt search"),
        )
        if self._failure:
            raise self._failure

    def evaluate(
        self, batch: list[Question], candidate: dict[str, str], capture_traces: bool = False
    ) -> Any:
        activity = f"round {self.rounds}" if self.rounds else "first prompt"
        self.calls += len(batch)
        try:
            verdicts = self._examine(prompt := candidate[_PART], self._view, batch, activity)
        except Unacceptable:
            if not self.rounds or any(prompt == each.prompt for each in self.candidates):
                raise
            self._refused = "the endpoint refused the new prompt"  # as too long, say
            return gepa.EvaluationBatch([None] * len(batch), [-math.inf] * len(batch), None)
        traces = list(zip(batch, verdicts, strict=True))
        return gepa.EvaluationBatch(verdicts, [each.score for each in verdicts], traces)

    def make_reflective_dataset(self, _candidate: Any, evaluated: Any, _parts: Any) -> Any:
        # GEPA would swallow a failure here, so the records are made where it is caught.
        return {_PART: [{"trace": trace} for trace in evaluated.trajectories]}

    def propose_new_texts(self, candidate: dict[str, str], dataset: Any, _parts: Any) -> Any:
        try:
            text = self._reflect(candidate[_PART], [each["trace"] for each in dataset[_PART]])
        except Exception as error:  # noqa: BLE001  # GEPA would log it, and spend the budget
            self._failure, text = error, None
        return {_PART: text} if text else {}

    def _reflect(self, prompt: str, traces: list[Any]) -> str | None:
        self._progress.doing(f"round {self.rounds}: reflecting")
        records = [
            {"Inputs": self._inputs(q), "Reply": verdict.reply.text, "Feedback": verdict.feedback}
            for q, verdict in traces
        ]
        values = (prompt, records, self._template)
        keys = ("current_instruction_doc", "dataset_with_feedback", "prompt_template")
        request = InstructionProposalSignature.prompt_renderer(dict(zip(keys, values, strict=True)))
        self.calls += 1
        try:
            reply = self._reflector.get([self.rounds, request], lambda: as_turns(request, "user"))
        except Unacceptable:
            if not self._has_reflected:  # so the flags are the likelier cause
                raise
            self._refused = "the endpoint refused the reflection"
            return None
        self._has_reflected = True
        if reply.cut_off:
            self.cut_off_proposals += 1
            self._outcome = "the reflection was cut off at --reflection-max-tokens"
            return None
        said = reply.text.encode(errors="replace").decode().rpartition("</think>")[2].strip()
        text = InstructionProposalSignature.output_extractor(said)["new_instruction"]
        if not text or any(text == each.prompt for each in self.candidates):
            self._outcome = "the reflection gave no new prompt"
            return None
        return text

    def _inputs(self, question: Question) -> Any:
        """The words of each turn, and its pictures if they are asked for."""
        with_images, lines = self._settings.reflection_images, list[Any]()
        for turn in self._view.turns_of(question) if with_images else question.turns:
            speaker = f"{turn['role']}: " * (len(question.turns) > 1)
            for part in parts_of(turn):
                if part["type"] == "image_url":
                    lines.append(gepa.Image(url=part["image_url"]["url"]))
                else:
                    kind = part["type"].removesuffix("_url")
                    lines.append(speaker + part.get("text", f"[{kind}, not shown here]"))
        return lines if len(lines) > 1 else lines[0]

    def on_iteration_start(self, event: Mapping[str, Any]) -> None:
        self.rounds, self._outcome, self._refused = event["iteration"], "it did not finish", ""

    def on_evaluation_skipped(self, _event: Mapping[str, Any]) -> None:
        self._outcome = "every reply of the minibatch was right"

    def on_candidate_rejected(self, _event: Mapping[str, Any]) -> None:
        self._outcome = "the new prompt was no better on the minibatch"

    def on_valset_evaluated(self, event: Mapping[str, Any]) -> None:
        if event["iteration"] and not self._refused:
            score = statistics.fmean(event["scores_by_val_id"].values())
            self.candidates.append(Candidate(event["candidate"][_PART], self._view, score))
            self._outcome = f"the new prompt scores {score:.4f} on validation"

    def on_iteration_end(self, _event: Mapping[str, Any]) -> None:
        self._progress.say(
            f"round {self.rounds:3}  calls {self.calls}/{self._settings.max_calls}  "
            f"best {self.best.validation_score:.4f}  {self._refused or self._outcome}"
        )

    def log(self, _message: str) -> None:
        """GEPA's own lines hold whole prompts and tracebacks."""
