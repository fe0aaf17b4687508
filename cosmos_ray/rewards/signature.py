"""Call a reward function with the arguments that its signature asks for."""

import asyncio
import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from PIL import Image

from cosmos_ray.config.sampling import RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.plugins import describe_failure, load_object
from cosmos_ray.protocols.batch import Example, column_key
from cosmos_ray.rewards.builtin import BUILTIN
from cosmos_ray.rewards.scorer import Candidates, Score, Scorer

# One loop for the life of the process, so that a function's clients and semaphores stay usable.
_EVENT_LOOP = asyncio.Runner()
_TRL_LOGGERS = dict.fromkeys(["log_metric", "log_extra"], lambda *_, **__: None)
# What a function may be given of each sample, and its name in a call with lists.
_LISTED = {"prompt": "prompts", "completion": "completions", "image": "images", "video": "videos"}


class PythonFunction(Scorer):
    """Called for each `completion`, `image` or `video`; otherwise with lists, as in TRL."""

    def __init__(self, term: RewardTerm) -> None:
        self._term = term
        name = term.function
        self._function: Any = BUILTIN.get(name) or load_object(name, "rl.reward")
        if not callable(self._function) or inspect.isclass(self._function):
            raise UserError(f"rl.reward: {name} is not a function.")
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        # Beside a completion, `image` is a column: the picture that the prompt shows.
        texts = {"completion", "completions"} & set(self._names)
        samples = texts or {"image", "images", "video", "videos"} & set(self._names)
        if not (samples or self._takes_any):
            raise UserError(
                f"rl.reward: {name} needs a parameter `completion` or `completions`, or for "
                "pictures `image`, `video`, `images` or `videos`."
            )
        self.reads = "text" if texts else "pictures" if samples else "either"
        self._one_by_one = bool(samples) and samples <= _LISTED.keys()
        if not (texts or self._one_by_one) and samples & _LISTED.keys():
            raise UserError(
                f"rl.reward: {name} asks for {' and '.join(sorted(samples))}. Take one sample "
                "(`image`, `video`) or lists (`images`, `videos`), not both."
            )
        self._found: set[str] = set()
        self._first: Example | None = None
        if not self._takes_any and (unknown := term.args.keys() - set(self._names)):
            raise UserError(f"rl.reward: {name} has no parameter {min(unknown)}.")

    def check(self, blank: Candidates) -> None:
        """Fail now for a row that could never be scored. A user's function is not run."""
        example = blank.example
        offered = {column_key(name) for name in self._offers(blank)[0]}
        for name in self._required:
            if column_key(name) in offered:
                self._found.add(name)
            elif self._one_by_one or name == "reference":
                raise self._missing(name, example)
        # For the built-in picture rewards, all rows are alike.
        if self._term.function in BUILTIN and not (blank.videos and self._first):
            self._call(blank)
        self._first = self._first or example

    def check_columns_exist(self) -> None:
        """As in TRL, a column may be None in some rows; but some checked row must have it."""
        for name in self._required:
            if self._first and name not in self._found:
                raise self._missing(name, self._first)

    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        return [score for group in groups for score in self._call(group)]

    def _call(self, candidates: Candidates) -> list[Score]:
        scores = []
        try:
            for offer in self._offers(candidates):
                result = self._function(**self._bind(offer, len(candidates)))
                if inspect.iscoroutine(result):
                    result = _EVENT_LOOP.run(result)
                if not self._one_by_one and not hasattr(result, "__iter__"):
                    raise TypeError(f"it returned {result!r}, not a list of scores")
                scores += [result] if self._one_by_one else list(result)
            if len(scores) != len(candidates):
                kind = "samples" if candidates.videos else "completions"
                raise ValueError(f"{len(scores)} scores for {len(candidates)} {kind}")
            return [None if score is None else float(score) for score in scores]
        except (Exception, SystemExit) as error:
            raise UserError(
                f"rl.reward: {self._term.label} failed on {candidates.example.origin}: "
                f"{describe_failure(error)}"
            ) from error

    def _offers(self, candidates: Candidates) -> list[dict[str, Any]]:
        example, samples = candidates.example, self._samples(candidates)
        of_row = dict(example.columns)
        if example.reference is not None:
            of_row["reference"] = example.reference
        state = SimpleNamespace(global_step=candidates.step, max_steps=candidates.max_steps)
        shared = {"trainer_state": state} | _TRL_LOGGERS | self._term.args
        if self._one_by_one:
            return [of_row | sample | shared for sample in samples]
        lists = {name: [value] * len(samples) for name, value in of_row.items() if name != "prompt"}
        lists |= {_LISTED.get(name, name): [each[name] for each in samples] for name in samples[0]}
        return [lists | shared]

    def _samples(self, candidates: Candidates) -> list[dict[str, Any]]:
        prompt, fps = candidates.example.prompt, candidates.fps
        as_chat = not (self._one_by_one or isinstance(prompt, str))
        replies = [
            [{"role": "assistant", "content": t}] if as_chat else t for t in candidates.texts
        ]
        # Copies, since the next term reads the same frames.
        return [
            {
                "prompt": prompt,
                "image": Image.fromarray(v[len(v) // 2]),
                "video": v.copy(),
                "fps": fps,
            }
            for v in candidates.videos
        ] or [
            {"prompt": prompt, "completion": reply, "completion_ids": ids}
            for reply, ids in zip(replies, candidates.token_ids, strict=True)
        ]

    def _bind(self, offer: dict[str, Any], count: int) -> dict[str, Any]:
        loosely = {column_key(name): value for name, value in offer.items()}
        asked: dict[str, Any] = {name: [None] * count for name in self._required}
        for name in self._names:
            if column_key(name) in loosely:
                asked[name] = offer.get(name, loosely[column_key(name)])
        return offer | asked if self._takes_any else asked

    def _missing(self, name: str, example: Example) -> UserError:
        remedy = (
            "Fill in the answer, or set data.response_column."
            if name == "reference"
            else "Add that column, or set it in the term's args."
        )
        return UserError(
            f"{example.origin}: the reward {self._term.label} needs `{name}`, and the row has "
            f"{', '.join(example.columns)}. {remedy}"
        )
