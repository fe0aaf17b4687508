"""A tiny checkpoint as Cosmos-Framework would have saved it."""

import warnings

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

# From its loader of Diffusers' files, in the other direction to the product's table.
LAYER = {
    "self_attn.to_q": "self_attn.q_proj",
    "self_attn.to_k": "self_attn.k_proj",
    "self_attn.to_v": "self_attn.v_proj",
    "self_attn.to_out": "self_attn.o_proj",
    "self_attn.norm_q": "self_attn.q_norm",
    "self_attn.norm_k": "self_attn.k_norm",
    "self_attn.add_q_proj": "self_attn.q_proj_moe_gen",
    "self_attn.add_k_proj": "self_attn.k_proj_moe_gen",
    "self_attn.add_v_proj": "self_attn.v_proj_moe_gen",
    "self_attn.to_add_out": "self_attn.o_proj_moe_gen",
    "self_attn.norm_added_q": "self_attn.q_norm_moe_gen",
    "self_attn.norm_added_k": "self_attn.k_norm_moe_gen",
}
OUTER = {
    "embed_tokens": "language_model.model.embed_tokens",
    "norm": "language_model.model.norm",
    "lm_head": "language_model.lm_head",
    "proj_in": "vae2llm",
    "proj_out": "llm2vae",
    "time_embedder.linear_1": "time_embedder.mlp.0",
    "time_embedder.linear_2": "time_embedder.mlp.2",
    "action_proj_in": "action2llm",
    "action_proj_out": "llm2action",
    "action_modality_embed": "action_modality_embed",
    "audio_proj_in": "sound2llm",
    "audio_proj_out": "llm2sound",
    "audio_modality_embed": "sound_modality_embed",
}


def their_name(name):
    if name.startswith("layers."):
        _, depth, inner = name.removesuffix(".weight").split(".", 2)
        return f"language_model.model.layers.{depth}.{LAYER.get(inner, inner)}.weight"
    (start,) = [start for start in OUTER if name.startswith(start)]
    return OUTER[start] + name.removeprefix(start)


def weights_of(checkpoint):
    files = (checkpoint / "transformer").glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def network(checkpoint, prefix="net.", plus=0):
    return {prefix + their_name(name): t + plus for name, t in weights_of(checkpoint).items()}


def save_dcp(state, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=folder, no_dist=True, **options)
    return folder


def write_run(run, state):
    iteration = run / "checkpoints/iter_000000100"
    save_dcp(state, iteration / "model")
    for part in ("optim", "scheduler", "trainer"):
        save_dcp({"iteration": 100}, iteration / part)
    (run / "checkpoints/latest_checkpoint.txt").write_text("iter_000000100\n")
    return run


def save_from_three_ranks(checkpoint, folder):
    """DCP's own planner and writer, for one rank after another."""
    ranks = []
    for rank in range(3):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=3)
        try:
            mesh = init_device_mesh("cpu", (3,))
            state = {
                name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
                for name, tensor in network(checkpoint).items()
            }
            planner, writer = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder)
            planner.set_up_planner(state)
            writer.set_up_storage_writer(rank == 0)
            ranks.append((planner, writer, writer.prepare_local_plan(planner.create_local_plan())))
        finally:
            dist.destroy_process_group()
    planner, writer, _ = ranks[0]
    plans, metadata = planner.create_global_plan([plan for *_, plan in ranks])
    plans = zip(ranks, writer.prepare_global_plan(plans), strict=True)
    writer.finish(metadata, [w.write_data(plan, p).wait() for (p, w, _), plan in plans])
