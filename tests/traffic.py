"""What passes through this process, on Linux. `Meter`, a callback, runs in the Controller."""

import os
import socket
import stat
import struct
import time
from contextlib import suppress

import ray

_BYTE_COUNTS = struct.Struct("120xQQ")  # of `struct tcp_info`: bytes acknowledged, and received


class Traffic:
    """Bytes by two ways. Ray's small values take both, and its large ones only the first.

    `values` are all that Ray packs or unpacks here: arguments, results, `put` and `get`.
    `wire` is all on TCP sockets, which includes what Ray only relays, and its own bookkeeping.
    """

    def __enter__(self):
        self.values, self._sockets = 0, {}
        self._before = self._on_sockets()
        context = self._context = ray._private.worker.global_worker.get_serialization_context()
        pack, unpack = context.serialize, context.deserialize_objects

        def packed(value):
            result = pack(value)
            self.values += result.total_bytes
            return result

        def unpacked(objects, *args):
            self.values += sum(len(data) for data, *_ in objects if data is not None)
            return unpack(objects, *args)

        context.serialize, context.deserialize_objects = packed, unpacked
        return self

    def __exit__(self, *_):
        del self._context.serialize, self._context.deserialize_objects

    @property
    def wire(self):
        return self._on_sockets() - self._before

    def _on_sockets(self):
        for number in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # closed meanwhile, or not TCP
                if stat.S_ISSOCK((status := os.fstat(number)).st_mode):
                    with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
                        info = copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
                    self._sockets[status.st_ino] = sum(_BYTE_COUNTS.unpack(info))
        return sum(self._sockets.values())


class Meter:
    """Logs, from the second step on, what the Controller spent since the end of the last."""

    _traffic = None

    def on_step(self, event):
        cpu_s, seconds = time.process_time(), time.monotonic()
        if self._traffic is None:
            self._traffic = Traffic().__enter__()
        else:
            now = cpu_s, seconds, *self._bytes()
            for name, new, old in zip(
                ("cpu_s", "step_s", "values", "wire"), now, self._last, strict=True
            ):
                event.metrics[f"controller/{name}"] = new - old
        counted = self._bytes()  # before the clocks, since counting takes time
        self._last = time.process_time(), time.monotonic(), *counted

    def _bytes(self):
        return self._traffic.values, self._traffic.wire


METERED = "rl.callbacks=[tests.traffic:Meter]"
