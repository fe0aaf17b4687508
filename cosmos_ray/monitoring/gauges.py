"""A run's latest figures, sent to Prometheus through Ray's metrics agent."""

import string
import threading
import weakref
from collections.abc import Mapping
from urllib.parse import quote

PREFIX = "cosmos_ray_"  # Ray puts `ray_` before it
REFRESH_S = 0.5  # Ray exports at most once a second

# Name: description, and the tag beside `run`. Ray's own tags are capitalized, so none clashes.
GAUGES = {
    "step": ("The last finished step.", None),
    "loss": ("The latest mean loss.", "split"),
    "reward": ("The latest mean reward.", "split"),
    "grad_norm": ("The gradient's norm before clipping.", None),
    "tokens_per_second": ("The last step's throughput.", None),
    "phase_seconds": ("Seconds that the last step spent in a phase.", "phase"),
    "staleness": ("How many updates behind the sampling weights were, on average.", None),
    "skipped_updates": ("Updates skipped since the driver started.", None),
    "restarts": ("Restarts of a role so far.", "role"),
    "checkpoint_step": ("The step of the newest complete checkpoint.", None),
}
_FROM_RECORD = {
    "step": ("step", ""),
    "train/loss_avg": ("loss", "train"),
    "val/loss_avg": ("loss", "val"),
    "train/reward_mean": ("reward", "train"),
    "val/reward_mean": ("reward", "val"),
    "train/grad_norm": ("grad_norm", ""),
    "perf/tokens_per_s": ("tokens_per_second", ""),
    "train/staleness_mean": ("staleness", ""),
}


class Gauges:
    """Ray forgets a gauge once it has exported it, so a thread sends the latest values again.

    The thread ends with `close`, or when nothing refers to this object any more.
    """

    def __init__(self, run: str) -> None:
        from ray.util.metrics import Gauge

        self._run = tag_value(run)
        self._gauges = {
            name: Gauge(PREFIX + name, description, ("run", tag) if tag else ("run",))
            for name, (description, tag) in GAUGES.items()
        }
        self._latest: dict[tuple[str, str], float] = {}  # by name and the tag's value
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._send({("skipped_updates", ""): 0})
        self._thread = threading.Thread(
            target=_refresh, args=(weakref.ref(self), self._closed), name="gauges", daemon=True
        )
        self._thread.start()

    def record(self, record: dict[str, float]) -> None:
        # A phase that this step did without took no time, but validation is rare by design.
        changes = {k: 0.0 for k in self._latest if k[0] == "phase_seconds" and k[1] != "validation"}
        for key, value in record.items():
            if key in _FROM_RECORD:
                changes[_FROM_RECORD[key]] = value
            elif key.startswith("timer/") and key.endswith("_s"):
                changes["phase_seconds", key.removeprefix("timer/").removesuffix("_s")] = value
            elif key == "train/skipped_update_count":
                changes["skipped_updates", ""] = self._latest["skipped_updates", ""] + value
        self._send(changes)

    def restarts(self, by_role: Mapping[str, int]) -> None:
        self._send({("restarts", role): count for role, count in by_role.items()})

    def saved(self, step: int) -> None:
        self._send({("checkpoint_step", ""): step})

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _send(self, changes: Mapping[tuple[str, str], float]) -> None:
        with self._lock:  # or the thread could put an old value over a new one
            self._latest = {**self._latest, **changes}
            for (name, label), value in self._latest.items():
                tag = GAUGES[name][1]
                tags = {"run": self._run} | ({tag: tag_value(label)} if tag else {})
                self._gauges[name].set(float(value), tags)


def _refresh(reference: "weakref.ref[Gauges]", closed: threading.Event) -> None:
    while not closed.wait(REFRESH_S) and (gauges := reference()):
        gauges._send({})
        del gauges


def tag_value(text: str) -> str:
    """Ray raises an error for anything but ASCII."""
    return quote(text, safe=string.punctuation + " ", errors="replace")
