"""Published models' shapes without their weights, and one rank of many without the others."""

import diffusers
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from torch.testing._internal.distributed.fake_pg import FakeStore

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.parallel.world import Rendezvous
from cosmos_ray.workers.trainer import TrainerWorker

SUPER = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
SUPER |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
SUPER |= {"vocab_size": 151_936}


def generator(folder, **shape):
    others = {"action_gen": True, "action_dim": 64, "sound_gen": True, "sound_dim": 64}
    with init_empty_weights():
        model = diffusers.Cosmos3OmniTransformer(**SUPER | others | shape)
    model.save_config(folder / "transformer")
    return _found(GeneratorSettings(path=str(folder)), folder / "transformer")


def reasoner(folder):
    """Qwen3-VL-32B, which is Super's."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text, vision = SUPER | {"rope_parameters": rope}, {"out_hidden_size": SUPER["hidden_size"]}
    transformers.Qwen3VLConfig(text_config=text, vision_config=vision).save_pretrained(folder)
    return _found(ModelSettings(path=str(folder)), folder)


def language_model(folder, **shape):
    transformers.Qwen3Config(**shape).save_pretrained(folder)
    return _found(ModelSettings(path=str(folder)), folder)


def _found(settings, folder):
    """A trainer looks for a file of weights, but reads it only when it loads."""
    name = "diffusion_pytorch_model" if settings.part else "model"
    (folder / f"{name}.safetensors").touch()
    return settings


def lone_rank(spec, rank, device="cpu"):
    """Laid out over torch's fake process group, on the meta device. Use a new process for each."""
    size = spec.settings.workers
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    new_group = dist.new_group
    dist.new_group = lambda *args, backend=None, **kwargs: new_group(*args, **kwargs)  # no gloo
    dist.ProcessGroup.set_timeout = lambda *_: None  # it has none
    worker = TrainerWorker(Member(rank, size, size), spec, device, max_steps=100)
    worker.divide(Rendezvous())
    return worker
