"""Put questions to the endpoint under a prompt, several at once, and have the replies scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.endpoint import Completion
from cosmos_ray.progress import Progress
from cosmos_ray.tuning.prompts.judge import Judge, Verdict
from cosmos_ray.tuning.prompts.replies import Replies
from cosmos_ray.tuning.prompts.rows import Question
from cosmos_ray.tuning.prompts.views import View


@dataclass
class Examiner:
    replies: Replies
    judge: Judge
    concurrency: int
    progress: Progress

    def __call__(
        self, prompt: str, view: View, questions: Sequence[Question], activity: str
    ) -> list[Verdict]:
        system = [{"role": "system", "content": prompt}] * bool(prompt)

        def ask(question: Question) -> tuple[str, Completion]:
            try:
                identity = [prompt, view, question.key]
                reply = self.replies.get(identity, lambda: system + view.turns_of(question))
            except (UserError, RunError) as error:
                origin = question.example.origin
                raise type(error)(f"{origin}: {str(error).removeprefix(f'{origin}: ')}") from None
            return question.key, reply

        distinct, replies = {each.key: each for each in questions}, dict[str, Completion]()
        self.progress.doing(f"{activity}: 0 of {len(distinct)} replies")
        # Unlike an executor's, its threads let an error or Ctrl-C end the command at once.
        with ThreadPool(min(self.concurrency, len(distinct))) as pool:
            for key, reply in pool.imap_unordered(ask, distinct.values()):
                replies[key] = reply
                self.progress.doing(f"{activity}: {len(replies)} of {len(distinct)} replies")
        self.progress.doing(f"{activity}: scoring")
        return self.judge([q.example for q in questions], [replies[q.key] for q in questions])
