"""`record`: episodes as a LeRobot data set."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from cosmos_ray.data.lerobot.folder import INFO, Folder
from cosmos_ray.data.lerobot.writer import Writer
from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.suite.ledger import Entry, Ledger
from cosmos_ray.evaluation.suite.match import Match, Venue
from cosmos_ray.evaluation.suite.settings import RecordSettings
from cosmos_ray.protocols.episodes import Episode, Offer, Order
from cosmos_ray.storage import Place

LEDGER = ".recording"
_OUTCOMES = {"action": "action", "reward": "next.reward", "success": "next.success"}


def feature_of(key: str, is_camera: bool) -> str:
    """The name from which training derives that key again."""
    name = re.sub(r"[^\w.-]+", ".", key.removeprefix("observation/")).strip(".")
    return _OUTCOMES.get(key) or f"observation.{'images.' * is_camera}{name}"


def record(match: Match, settings: RecordSettings, folder: Place, venue: Venue) -> list[Entry]:
    """Of the cases that are asked for. Those that the folder has seen are not played again."""
    kept = settings.model_dump(mode="json", include={"keys", "keep_failures"})
    ledger, cases = Ledger(folder / LEDGER, match.identity | kept), match.cases
    held = len([*Folder(folder / INFO).episodes()]) if (folder / INFO).is_file() else 0
    # An entry is written before its episode, so a kill between the two leaves one too many.
    ledger.entries = {
        case: entry
        for case, entry in ledger.entries.items()
        if entry.episode_index is None or entry.episode_index < held
    }
    orders = [Order(at, c, settings.seed) for at, c in enumerate(cases) if c not in ledger.entries]

    def finished(writer: Writer, episode: Episode) -> None:
        if not ((entry := Entry.of(episode)).success or settings.keep_failures):
            return ledger.add(entry)
        ledger.add(entry.model_copy(update={"episode_index": writer.episodes}), at_once=True)
        frames = episode.kept("record").items()
        writer.add(entry.prompt, {feature_of(k, v.ndim == 4): v for k, v in frames})

    with ExitStack() as ending:

        def begin(offer: Offer) -> Callable[[Episode], None]:
            writer = Writer(folder, offer.fps, _robot_type(settings.simulator.name))
            ending.callback(writer.close)
            ending.callback(ledger.write)
            return partial(finished, writer)

        for lost in match.play(
            orders, replace(match.staging, recorded=settings.keys), begin, venue
        ):
            ledger.add(Entry.of(lost))
    entries = [ledger.entries[case] for case in cases]
    if not (count := sum(each.episode_index is not None for each in ledger.entries.values())):
        if all(each.error for each in entries):
            return entries
        raise UserError("No episode succeeded, so none was recorded. Try --keep-failures.")
    failed = sum(each.episode_index is None and each.success is False for each in entries)
    match.progress.say(f"{folder} has {count} episodes" + f"; {failed} failed" * bool(failed))
    return entries


def _robot_type(suite: str) -> str:
    name = re.sub(r"\W+", "_", suite.rpartition(":")[2]).lower()
    return "libero" if name.startswith("libero_") else name
