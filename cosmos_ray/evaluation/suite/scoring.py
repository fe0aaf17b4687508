"""`eval --suite`: success by task, with confidence intervals, and videos."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cosmos_ray.evaluation.suite.ledger import RESULTS, Entry, Ledger
from cosmos_ray.evaluation.suite.match import Match, Venue
from cosmos_ray.evaluation.suite.settings import EvalSettings
from cosmos_ray.protocols.episodes import Episode, Offer, Order
from cosmos_ray.simulators import GYM
from cosmos_ray.storage import Place, write_atomically
from cosmos_ray.storage.copies import staged
from cosmos_ray.video import write_video

CONFIDENCE = 0.95


def wilson(successes: int, count: int) -> tuple[float, float]:
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (successes + z * z / 2) / (count + z * z)
    reach = z * math.sqrt(successes * (count - successes) / count + z * z / 4) / (count + z * z)
    return max(centre - reach, 0.0), min(centre + reach, 1.0)


def evaluate(match: Match, settings: EvalSettings, folder: Place, venue: Venue) -> list[Entry]:
    """Of the cases that are asked for. Those that the folder holds are not played again."""
    ledger, cases = Ledger(folder, match.identity), match.cases
    filmed = set(settings.starts[: settings.videos])
    orders = [
        Order(at, case, settings.seed, filmed=case.start in filmed)
        for at, case in enumerate(cases)
        if case not in ledger.entries
    ]
    if len(orders) < len(cases):
        match.progress.say(f"{len(cases) - len(orders)} of {len(cases)} episodes are in {folder}")

    def finished(offer: Offer, episode: Episode) -> None:
        video = _write_video(episode, offer, folder) if episode.order.filmed else None
        ledger.add(Entry.of(episode).model_copy(update={"video": video}))

    def begin(offer: Offer) -> Callable[[Episode], None]:
        if filmed and not offer.cameras:
            match.progress.say("The simulator has no camera, so there will be no videos.")
        return partial(finished, offer)

    try:
        for lost in match.play(orders, match.staging, begin, venue):
            ledger.add(Entry.of(lost))
    finally:
        if ledger.entries:
            ledger.write()
    entries = [ledger.entries[case] for case in cases]
    results: dict[str, Any] = {"suite": settings.simulator.name, "confidence": CONFIDENCE}
    results |= _summary(entries)
    results["tasks"] = [
        {"task": task, "prompt": max(each.prompt for each in own)} | _summary(own)
        for task in sorted({each.task for each in entries})
        if (own := [each for each in entries if each.task == task])
    ]
    write_atomically(folder / RESULTS, json.dumps(results, indent=2) + "\n")
    match.progress.say("\n".join([*_table(results), f"wrote {folder / RESULTS}"]))
    if settings.simulator.name.lower().startswith(GYM) and not results["successes"]:
        match.progress.say(
            "warning: if this environment tells of no success, go by the reward, or set "
            "success_return in --simulator-args."
        )
    return entries


def _summary(entries: Sequence[Entry]) -> dict[str, Any]:
    outcomes = [each.success for each in entries if each.success is not None]
    count, successes = len(outcomes), sum(outcomes)
    return {
        "episodes": count,
        "successes": successes,
        "success_rate": successes / count if count else None,
        "interval": wilson(successes, count) if count else None,
        "reward_mean": statistics.fmean(e.reward for e in entries if not e.error)
        if count
        else None,
        "simulator_errors": len(entries) - count,
    }


def _table(results: dict[str, Any]) -> list[str]:
    lines = [f"task  succeeded     rate     {CONFIDENCE:.0%} interval    reward"]
    total: dict[str, Any] = {"task": "all", "prompt": ""}
    for row in [*results["tasks"], results | total]:
        figures = "no episode was finished"
        if row["episodes"]:
            low, high = row["interval"]
            figures = f"{row['success_rate']:7.1%}  {low:5.1%} to {high:6.1%}"
            figures += f"  {row['reward_mean']:8.4g}"
        words = "".join(c if c.isprintable() else " " for c in row["prompt"])[:100]
        errors = f" (and {row['simulator_errors']} lost to errors)" * bool(row["simulator_errors"])
        counts = f"{row['successes']}/{row['episodes']}"
        lines.append(f"{row['task']:>4}  {counts:>9}  {figures}  {words}{errors}".rstrip())
    return lines


def _write_video(episode: Episode, offer: Offer, folder: Place) -> str | None:
    """It has a frame for each look, and lasts as long as the episode."""
    if (film := episode.kept("film")) is None:
        return None
    case, outcome = episode.order.case, "success" if episode.last.success else "failure"
    name = f"task{case.task:02d}_start{case.start:03d}_{outcome}.mp4"
    (folder / "videos").mkdir(parents=True, exist_ok=True)
    with staged(folder / "videos") as local:
        write_video(local / name, film, offer.fps * (len(film) - 1) / episode.last.steps, quality=6)
    return f"videos/{name}"
