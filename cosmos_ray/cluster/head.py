"""The embedded Ray's own process: starts a node, reports its address, and ends with its parent."""

import os
import shutil
import sys
from contextlib import suppress

import ray

from cosmos_ray.cluster.session import EMBEDDED_LABEL
from cosmos_ray.processes import kill_descendants


def main(dashboard: bool, home: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        context = ray.init(
            address="local",
            include_dashboard=dashboard,
            dashboard_host="127.0.0.1",
            labels={EMBEDDED_LABEL: "true"},
            log_to_driver=False,
            logging_level="ERROR",
        )
        with suppress(BrokenPipeError), replies:  # the parent may have died meanwhile
            print(context.address_info["gcs_address"], context.dashboard_url or "", file=replies)
        sys.stdin.read()  # returns when the parent closes the pipe, or dies
    finally:
        kill_descendants(os.getpid())
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)  # Ray's exit hooks would wait for the processes just killed


if __name__ == "__main__":
    main(sys.argv[1] == "True", sys.argv[2])
