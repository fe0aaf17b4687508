"""The episodes that a folder holds, so that the same command goes on where it stopped."""

import json
import time
from typing import Any

from pydantic import BaseModel, ValidationError

from cosmos_ray.errors import UserError
from cosmos_ray.models.source import read_json
from cosmos_ray.protocols.episodes import Episode
from cosmos_ray.protocols.simulator import Case
from cosmos_ray.storage import Place, text, write_atomically

EPISODES, SETTINGS, RESULTS = "episodes.jsonl", "settings.json", "results.json"
_PAUSE_S = 1.0  # between two writes


class Entry(BaseModel):
    task: int
    start: int
    prompt: str
    success: bool | None  # None after an error of the simulator's
    steps: int
    reward: float
    error: str | None = None
    video: str | None = None
    episode_index: int | None = None  # in a recorded data set

    @classmethod
    def of(cls, episode: Episode) -> "Entry":
        last = episode.last
        return cls(
            **vars(episode.order.case),
            prompt=last.prompt,
            success=None if last.error else last.success,
            steps=last.steps,
            reward=episode.reward,
            error=last.error or None,
        )


class Ledger:
    def __init__(self, folder: Place, identity: dict[str, Any]) -> None:
        """It writes nothing yet. `identity` is all that the outcomes depend on."""
        self._folder, self._identity = folder, json.loads(json.dumps(identity))
        self.entries: dict[Case, Entry] = {}
        self._written_at = 0.0
        before = read_json(folder / SETTINGS) if (folder / SETTINGS).is_file() else {}
        taken = [name for name in (EPISODES, SETTINGS, RESULTS) if (folder / name).exists()]
        if taken and not before.keys() >= {"suite", "policy"}:
            raise UserError(f"-o: {folder} has another {taken[0]}. Name another folder.")
        if EPISODES not in taken:
            return
        for number, line in enumerate(text.lines(folder / EPISODES, "utf-8"), 1):
            try:
                if line.strip() and (entry := Entry.model_validate_json(line)).success is not None:
                    self.entries[Case(entry.task, entry.start)] = entry
            except ValidationError:
                raise UserError(
                    f"{folder / EPISODES}, line {number} is damaged. Remove it."
                ) from None
        changed = [key for key, value in self._identity.items() if before.get(key) != value]
        if changed and self.entries:
            raise UserError(
                f"-o: the episodes in {folder} were played with another {', '.join(changed)}. "
                "Name another folder."
            )

    def add(self, entry: Entry, at_once: bool = False) -> None:
        self.entries[Case(entry.task, entry.start)] = entry
        if at_once or time.monotonic() > self._written_at + _PAUSE_S:
            self.write()

    def write(self) -> None:
        if not self._written_at:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / SETTINGS, json.dumps(self._identity, indent=2) + "\n")
        lines = (self.entries[case].model_dump_json() + "\n" for case in sorted(self.entries))
        write_atomically(self._folder / EPISODES, "".join(lines))
        self._written_at = time.monotonic()
