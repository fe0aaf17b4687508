"""The embedded Ray's own process: starts a node, reports its address, and ends with its parent."""

import contextlib
import os
import shutil
import sys

import psutil
import ray


def main(dashboard: bool, home: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        context = ray.init(
            address="local",
            include_dashboard=dashboard,
            dashboard_host="127.0.0.1",
            log_to_driver=False,
            logging_level="ERROR",
        )
        print(context.address_info["gcs_address"], context.dashboard_url or "", file=replies)
        replies.close()
        sys.stdin.read()  # returns when the parent closes the pipe, or dies
    finally:
        _kill_descendants()
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # Ray's exit hooks would wait for the processes just killed


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=0.5)


if __name__ == "__main__":
    main(sys.argv[1] == "True", sys.argv[2])
