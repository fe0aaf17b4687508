import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cosmos_ray.errors import Fault
from cosmos_ray.parallel.world import Rendezvous, World


@pytest.mark.parametrize("address", [None, "127.0.0.1"], ids=["one node", "several nodes"])
@pytest.mark.runs
def test_pitfall_29_groups_that_start_at_once_never_meet_each_other(address):
    def start(group):
        worlds = [World(rank, 2, torch.device("cpu")) for rank in range(2)]
        rendezvous = worlds[0].host(address)

        def total(world):
            backend = dist.ProcessGroupGloo(
                world.meet(rendezvous), world.rank, 2, timedelta(seconds=60)
            )
            value = torch.tensor([group + world.rank])
            backend.allreduce([value]).wait()
            return value.item()

        with ThreadPoolExecutor(2) as ranks:
            return list(ranks.map(total, worlds))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(6) as groups:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        assert list(groups.map(start, range(24))) == [[2 * g + 1] * 2 for g in range(24)]


def test_a_first_rank_that_cannot_be_reached_is_named_at_once():
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        host, port = closed.getsockname()
        with pytest.raises(Fault, match=f"cannot reach its group's first rank at {host}:{port}"):
            World(1, 2, torch.device("cpu")).meet(Rendezvous(host=host, port=port))
