"""Batches through Ray Data, over a pool of replicas."""

import logging
import math
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

import ray
import ray.data

from cosmos_ray.cluster.actors import cause_of_death
from cosmos_ray.cluster.placement import can_grow, choose_device, live_nodes
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.batch.board import Board, News
from cosmos_ray.inference.batch.jobs import Job, Outcome, Shift
from cosmos_ray.inference.batch.replica import Replica
from cosmos_ray.progress import Progress
from cosmos_ray.storage import locate, write_atomically
from cosmos_ray.storage.s3_client import PATIENCE

POLL_S = 0.25
STRANDED_S = 20.0  # with samples left and no replica at work, their replica has lost its node


def run_on_pool(
    shift: Shift, batches: Sequence[list[Job]], progress: Progress
) -> Iterator[Outcome]:
    """Each job's outcome, as it comes."""
    settings, left = shift.setup.settings, {job.label for batch in batches for job in batch}
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with ExitStack() as stack:
        name = f"board-{uuid.uuid4().hex}"
        board = ray.remote(Board).options(name=name, num_cpus=0, label_selector=here).remote()
        stack.callback(ray.kill, board)
        probe = locate(settings.output_dir) / f".probe-{uuid.uuid4().hex}"
        write_atomically(probe, "")
        stack.callback(probe.unlink, missing_ok=True)
        for _ in range(settings.cluster.max_restarts + 1):
            waiting = [[job for job in batch if job.label in left] for batch in batches]
            with closing(_Pool(shift, name, progress)) as pool:
                pool.start(list(filter(None, waiting)), str(probe))
                for outcome in pool.outcomes():
                    if outcome.label in left:
                        left.remove(outcome.label)
                        yield outcome
                    if not left:
                        return
            progress.say(f"warning: the pool starts again for {len(left)} samples: {pool.trouble}")
    raise RunError(f"The pool failed more than --max-restarts times: {pool.trouble}")


class _Pool:
    def __init__(self, shift: Shift, board: str, progress: Progress) -> None:
        self._shift, self._name, self._progress = shift, board, progress
        self._board = ray.get_actor(board)
        self._cluster = shift.setup.settings.cluster
        self._feeder = threading.Thread(target=self._feed, daemon=True)
        self.trouble = "a replica has lost its node."

    def start(self, batches: list[list[Job]], probe: str) -> None:
        device = choose_device(self._cluster, self._progress, "--device cuda")
        self._resource = "GPU" if device == "cuda" else "CPU"
        offers = [int(node["Resources"].get(self._resource, 0)) for node in live_nodes().values()]
        nodes = sum(map(bool, offers))
        if not nodes and not can_grow():
            raise UserError(f"--device {device}: this machine has no {self._resource} for Ray.")
        usual = sum(offers) if device == "cuda" else nodes
        size = min(self._shift.setup.settings.dp_replicate_size or max(usual, 1), len(batches))
        self._progress.say(f"{self._shift.tower}: {size} replica{'s' * (size > 1)} on {device}")
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        items = [{"jobs": pickle.dumps(batch)} for batch in batches]
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars = False
        sharing = math.ceil(size / max(nodes, 1))
        variables = {PATIENCE: str(self._cluster.storage_timeout_s), "TQDM_DISABLE": "1"}
        self._dataset = dataset.map(
            Replica,
            fn_constructor_args=(self._shift, device, sharing, self._name, probe),
            compute=ray.data.ActorPoolStrategy(
                min_size=1, initial_size=size, max_size=size, max_tasks_in_flight_per_actor=1
            ),
            runtime_env={"env_vars": variables},
            **{f"num_{self._resource.lower()}s": 1},
        )
        self._feeder.start()

    def outcomes(self) -> Iterator[Outcome]:
        """Until Ray Data ends, or waits for a replica that has nowhere to restart."""
        busy_at, shown = time.monotonic(), ""
        while True:
            feeding, news = self._feeder.is_alive(), ray.get(self._board.take.remote())
            for event in news.events:
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Outcome):
                    yield event
                else:
                    self._progress.say(event)
            if activity := self._activity(news):
                busy_at = time.monotonic()
            if (activity := activity or f"waiting for a free {self._resource}") != shown:
                self._progress.doing(shown := activity)
            idle_s, limit = time.monotonic() - busy_at, self._cluster.placement_timeout_s
            if not feeding or (news.nodes and idle_s > STRANDED_S):
                return
            if not news.nodes and idle_s > limit:
                raise UserError(
                    f"No {self._resource} came free in --placement-timeout-s {limit:g}."
                )
            time.sleep(POLL_S)

    def close(self) -> None:
        for replica in ray.get(self._board.dismiss.remote()):
            ray.kill(replica)
        if self._feeder.is_alive():
            self._feeder.join(5)

    def _activity(self, news: News) -> str:
        alive = live_nodes() if news.activities else {}
        texts = [text for who, text in news.activities.items() if news.nodes.get(who) in alive]
        return "; ".join(texts[-3:])

    def _feed(self) -> None:
        try:
            for _ in self._dataset.iter_batches(batch_size=None):
                pass
        except Exception as error:  # noqa: BLE001
            self.trouble = cause_of_death(error)
