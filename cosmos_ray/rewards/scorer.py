"""What every kind of reward is given, and what it offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import numpy as np
from pydantic import ValidationError

from cosmos_ray.config.base import Section
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.protocols.batch import Example

Args = TypeVar("Args", bound=Section)
Reads = Literal["text", "pictures", "either"]
Score = float | None  # None means, as in TRL, that the term does not apply


@dataclass(frozen=True)
class Candidates:
    """Completions of one prompt, or else pictures or videos."""

    example: Example
    texts: Sequence[str] = ()
    token_ids: Sequence[list[int]] = ()
    step: int = 0
    max_steps: int = 0
    videos: Sequence[np.ndarray] = ()  # bytes [T, H, W, 3]; a picture has one frame
    fps: float = 0.0

    def __len__(self) -> int:
        return len(self.videos or self.texts)

    @classmethod
    def blank(cls, example: Example, frames: int) -> Self:
        if frames:
            return cls(example, videos=[np.zeros((min(frames, 3), 8, 8, 3), np.uint8)], fps=1.0)
        return cls(example, [""], [[0]])


class Scorer:
    """The driver builds one too, for its checks: what is costly or leaves traces is in `load`."""

    batch_size = 1  # completions that are worth scoring together, whatever their groups
    reads: Reads = "text"

    def check(self, blank: Candidates) -> None:
        """Fail now for a row that could never be scored."""

    def check_columns_exist(self) -> None:
        """Fail for what only shows once every row has been checked."""

    def load(self, settings: RewardSettings) -> None:
        """Get ready to score."""

    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        """One for each completion, in order."""
        raise NotImplementedError


def in_batches(groups: Sequence[Candidates], size: int) -> list[list[tuple[Example, str]]]:
    pairs = [(group.example, text) for group in groups for text in group.texts]
    return [pairs[start : start + size] for start in range(0, len(pairs), size)]


def origin_of(groups: Sequence[Candidates]) -> str:
    first = groups[0].example.origin
    return first if len(groups) == 1 else f"{first} or one of the {len(groups) - 1} rows with it"


def parse_args(term: RewardTerm, kind: type[Args]) -> Args:
    where = f"rl.reward: {term.label}"
    if unknown := term.args.keys() - kind.model_fields.keys():
        name, known = min(unknown), list(kind.model_fields)
        raise UserError(
            f"{where} has no parameter {name}.{did_you_mean(name, known)} "
            f"It takes {', '.join(known)}."
        )
    try:
        return kind.model_validate(term.args)
    except ValidationError as error:
        first = error.errors()[0]  # its input is left out: it may be a misplaced secret
        reason = first["msg"].removeprefix("Value error, ")
        raise UserError(f"{where}: args.{first['loc'][0]}: {reason}.") from None
