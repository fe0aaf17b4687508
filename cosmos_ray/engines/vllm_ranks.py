"""One vLLM engine over the ranks of a `World`.

Each rank runs the whole engine, scheduler and sampler too, on its share of the weights. They
exchange only activations and logits, so they stay in step only by getting the very same calls.
"""

import os
from typing import Any

import torch.distributed as dist

from cosmos_ray.parallel.world import World


def join_ranks(world: World) -> dict[str, Any]:
    """Hand vLLM the joined `world`, so that it opens no rendezvous. Returns `LLM`'s arguments."""
    os.environ["RANK"] = str(world.rank)
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # vLLM takes it for the card's index
    # vLLM's own two all-reduce kernels find peers by index, and an actor sees only its own card.
    os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": world.size,
        "disable_custom_all_reduce": True,
    }
    if "nccl" not in dist.get_backend():
        from vllm.distributed import init_distributed_environment

        # vLLM would ask for NCCL. But its later groups take the backend of this first one.
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        init_distributed_environment(world.size, world.rank, backend="gloo")
        arguments["enforce_eager"] = True  # a CUDA graph cannot hold gloo's trips to the host
    return arguments
