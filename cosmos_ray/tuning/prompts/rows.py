"""The training, validation and test rows: read as for training, and kept apart."""

import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from cosmos_ray.config.data import DataSettings, DataSource
from cosmos_ray.data.examples import read_checked
from cosmos_ray.data.files import training_files, validation_files
from cosmos_ray.errors import UserError
from cosmos_ray.media import opened, read_image, read_video
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Example, Messages, as_turns, text_of
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.text import read_text
from cosmos_ray.tuning.prompts.settings import SPLITS, PromptSettings


@dataclass(frozen=True)
class Question:
    example: Example
    system: str  # the row's own, which the prompt replaces
    turns: Messages  # the others
    key: str  # follows from those turns and their media's bytes
    gist: str  # the same, whatever their spacing and letter case

    @property
    def shows(self) -> set[str]:
        return {p["type"] for turn in self.turns for p in parts_of(turn)} - {"text"}


Splits = dict[str, list[Question]]


def parts_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    content = turn["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def read_splits(settings: PromptSettings, progress: Progress) -> Splits:
    splits: Splits = {}
    for split in SPLITS:
        progress.doing(f"reading --{split}")
        files = _files(split, settings.data.model_copy(update={"path": getattr(settings, split)}))
        rows = (row.example for file in files for row in read_checked(file, settings.data))
        splits[split] = list(map(_question, itertools.islice(rows, settings.max_samples)))
        names = ", ".join(map(str, files[:4])) + ", ..." * (len(files) > 4)
        if not splits[split]:
            raise UserError(f"--{split}: there is no row in {names}.")
        progress.say(f"{split}: {len(splits[split])} rows of {names}")
    _require_apart(splits)
    return splits


def first_prompt(settings: PromptSettings, splits: Splits) -> str:
    first, *others = itertools.chain(*splits.values())
    if odd := next((each for each in others if each.system != first.system), None):
        raise UserError(
            f"{odd.example.origin}: its system prompt differs from that of {first.example.origin}, "
            "and one prompt will replace both. Move what differs into the user's turn."
        )
    if name := settings.system_prompt_file:
        if not (prompt := read_text(locate(name, "--system-prompt-file")).strip()):
            raise UserError(f"--system-prompt-file: {name} is empty. Fill it in, or leave it out.")
        return prompt
    return (first.system if settings.system_prompt is None else settings.system_prompt).strip()


def _files(split: str, data: DataSettings) -> list[Place]:
    """Of a folder or a Hub data set that has splits, the one for this use."""
    if split == "test":
        with suppress(UserError):
            return validation_files(DataSource(path=data.path, split=split), data)
    try:
        return (
            training_files(data)
            if split == "train"
            else validation_files(DataSource(path=data.path), data)
        )
    except UserError as error:
        named = re.sub(r"^(rl\.validation\.)?data\.(path|split)", f"--{split}", str(error))
        raise UserError(named.removeprefix("rl.validation.")) from None


def _question(example: Example) -> Question:
    turns, system = as_turns(example.prompt, "user"), ""
    if turns[0]["role"] in ("system", "developer"):
        system, turns = text_of(turns[0]).strip(), turns[1:]
    if example.tools or any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns):
        raise UserError(f"{example.origin}: tune-prompt sends no tools. Remove them, or the row.")
    if not turns or turns[-1]["role"] != "user":
        raise UserError(f"{example.origin}: the prompt must end with a user's turn.")
    said = [(t["role"], [_identity(part, example.origin) for part in parts_of(t)]) for t in turns]
    plain = [(role, [part.casefold().split() for part in parts]) for role, parts in said]
    key, gist = (xxhash.xxh3_128_hexdigest(json.dumps(each).encode()) for each in (said, plain))
    return Question(example, system, turns, key, gist)


def _identity(part: dict[str, Any], origin: str) -> str:
    """By content: splits in separate folders may each have a `0.png`, or a copy by another name."""
    if part["type"] == "text":
        return part["text"]
    # A test row that cannot be decoded would otherwise show only once the budget is spent.
    if part["type"] == "image":
        read_image(part, origin)
    else:
        read_video(part, origin, fps=1, max_frames=2)
    with opened(part, origin) as file:
        return xxhash.xxh3_128_hexdigest(file.read())


def _require_apart(splits: Splits) -> None:
    for earlier, later in itertools.combinations(splits, 2):
        seen = {each.gist: each.example.origin for each in splits[earlier]}
        if shared := [each for each in splits[later] if each.gist in seen]:
            raise UserError(
                f"--{later} shares {len(shared)} of its rows with --{earlier}: "
                f"{shared[0].example.origin} asks what {seen[shared[0].gist]} asks. Keep each "
                "question in one split."
            )
