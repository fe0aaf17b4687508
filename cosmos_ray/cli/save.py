"""Have the runs that use this node save a checkpoint now, and wait for it. They carry on."""

import argparse
import contextlib
import os
import sys
import threading
import time

from cosmos_ray.progress import Console

CONNECT_TIMEOUT_S = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="of the cluster; default: RAY_ADDRESS, or this node's")


def run(arguments: argparse.Namespace) -> int:
    from cosmos_ray.cluster.session import ray_session
    from cosmos_ray.config.sections import ClusterSettings

    address = arguments.address or os.environ.get("RAY_ADDRESS") or "auto"
    giving_up = threading.Timer(CONNECT_TIMEOUT_S, _give_up, [address])
    giving_up.daemon = True
    giving_up.start()
    with Console() as console, ray_session(ClusterSettings(address=address), console):
        giving_up.cancel()
        import ray

        from cosmos_ray.controller.actor import NAME_PREFIX

        here, saving = ray.get_runtime_context().get_node_id(), []
        # A run that ends meanwhile has nothing more to save.
        ended = contextlib.suppress(ValueError, ray.exceptions.RayActorError)
        for named in ray.util.list_named_actors(all_namespaces=True):
            if named["name"].startswith(NAME_PREFIX):
                with ended:
                    actor = ray.get_actor(**named)
                    if hasattr(actor, "ask_to_save") and ray.get(actor.ask_to_save.remote(here)):
                        saving.append(actor)
        console.say(f"runs on this node: {len(saving)}" + ", saving after this step" * bool(saving))
        console.doing("waiting for the current step and its checkpoint")
        saved = 0
        for actor in saving:
            with ended:
                while ray.get(actor.is_saving.remote()):
                    time.sleep(0.25)
                saved += 1
        console.say(f"saved: {saved}")
    return 0


def _give_up(address: str) -> None:
    """Ray would keep trying, and the pod that waits for this command would stay."""
    print(f"error: no Ray cluster answers at {address}.", file=sys.stderr, flush=True)
    os._exit(1)
