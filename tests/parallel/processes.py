"""Ranks that meet over gloo, forked from one process so that the libraries load only once."""

import faulthandler
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import torch
from ray import cloudpickle

from cosmos_ray.cluster.group import Member
from cosmos_ray.parallel.world import Rendezvous

# A fork of a process that has looked for a card cannot use it.
_FORKS = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_FORKS.set_forkserver_preload(["tests.parallel.cases"])


class Processes:
    def __init__(self, size, folder):
        self.size, self._folder, self._ranks, self._starts = size, folder, [], 0

    def run(self, function, *args, timeout=200):
        """Each rank's `function(member, rendezvous, *args)`. After a failure, new ranks start."""
        if not self._ranks:
            self._start()
        waiting, results = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}, {}
        deadline = time.monotonic() + timeout
        try:
            for pipe in waiting:
                pipe.send_bytes(cloudpickle.dumps((function, args)))
            while waiting:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {sorted(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                failure, results[rank] = cloudpickle.loads(ready[0].recv_bytes())
                assert not failure, f"rank {rank}: {failure}"
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []

    def _start(self):
        self._starts += 1
        meeting = Rendezvous(file=str(self._folder / f"ranks-{self.size}-{self._starts}"))
        for rank in range(self.size):
            ours, theirs = _FORKS.Pipe()
            member = Member(rank, self.size, self.size)
            process = _FORKS.Process(target=_serve, args=(theirs, member, meeting), daemon=True)
            process.start()
            self._ranks.append((process, ours))


def _serve(pipe, member, meeting):
    os.environ["COSMOS_RAY_GPU_BACKEND"] = "gloo"
    torch.set_num_threads(1)
    faulthandler.enable()
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        try:
            answer = None, function(member, meeting, *args)
        except BaseException:  # noqa: BLE001
            answer = traceback.format_exc(-8), None
        pipe.send_bytes(cloudpickle.dumps(answer))
