"""Recipes and data on which a tiny Cosmos3 generator trains in a moment."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from cosmos_ray.algorithms.flow_sft import FlowMatching, LossWeights
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.generator import GeneratorSettings, NoiseSettings
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.video import write_video
from tests.cosmos3 import footage
from tests.support import ROOT, local_trainer, write_rows

SHAPES = ROOT / "recipes/data/shapes.py"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
MODES = {"wam": 1, "forward_dynamics": 1, "inverse_dynamics": 1}
MATCHING = FlowMatching(Noising(NoiseSettings(), 1, 0.3, (1, 1, 1), MODES), LossWeights(vision=3))


def write_media(folder, count):
    """Pictures and videos in turn."""
    files = [folder / f"{at}.{'mp4' if at % 2 else 'png'}" for at in range(count)]
    for at, file in enumerate(files):
        if at % 2:
            write_video(file, footage(5 + 4 * (at % 3), 64, 32, at), 12, 10)
        else:
            Image.fromarray(footage(1, 64, 32, at)[0]).save(file)
    return files


def write_world_recipe(folder, checkpoint, algorithm="flow_sft", rows=6):
    files = write_media(folder, rows + 2)
    prompts = [{"prompt": "blocks " + "ab" * at} for at in range(rows)]
    extra = {
        "flow_sft": lambda at: {"video" if at % 2 else "image": files[at].name},
        "flow_dpo": lambda at: {"winner_video": files[at].name, "loser_video": files[at + 2].name},
    }.get(algorithm, lambda at: {})
    path = write_rows(folder / "rows.jsonl", [row | extra(at) for at, row in enumerate(prompts)])
    recipe = {
        "algorithm": algorithm,
        "job": {"output_dir": str(folder / "run")},
        "cluster": {"device": "cpu"},
        "model": {"path": str(checkpoint)},
        "data": {"path": str(path), "width": 64, "height": 32, "system_prompt": ""},
        "trainer": {"threads": 1},
        "rl": {"max_steps": 2, "batch_per_replica": 3, "optimizer": {"lr": 0.003}},
    }
    if algorithm in ("nft", "flow_grpo"):
        recipe["rollout"] = {"num_steps": 2, "threads": 1}
        recipe["rl"] |= {"reward": "sharpness", "group_size": 3}
    (folder / "world.yaml").write_text(json.dumps(recipe))
    return str(folder / "world.yaml")


def exported_weights(run):
    return load_file(f"{run}/export/{WEIGHTS}")


def generator_trainer(checkpoint, device="cpu", spec=None, **settings):
    spec = {"model": GeneratorSettings(path=str(checkpoint))} | (spec or {})
    return local_trainer(checkpoint, device, spec=spec, **settings)


def latent_batch(kinds):
    """Rows of all sizes. Each has a picture or a video, and perhaps "sound" or "action"."""
    rng, rows, payload = np.random.default_rng(0), [], {}

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    for key, kind in enumerate(kinds):
        frames = {"picture": 1, "long": 4}.get(kind, 3)
        latents = normal(4, frames, 2 + key % 3, 3 + key % 2)  # odd sides are padded
        recordings = [Recording("vision", latents, 12.0, given=int(kind == "action"))]
        if kind == "sound":
            recordings.append(Recording("sound", normal(4, 7), 25.0))
        if kind == "action":
            moves = np.pad(normal(9, 8), [(0, 23), (0, 0)])
            recordings.append(Recording("action", moves, 12.0, domain=key % 2 + 1, width=9))
        text = tuple(range(5, 8 + key % 4))  # some rows share it
        rows.append(Row(key, key, shared=len(text), cost=4 * frames))
        payload[key] = {"text": text, "no_text": (9, 3), "shift": 3, "recordings": recordings}
    return Batch(tuple(rows), (Inline(payload),))


def stock_velocities(pipeline, row, latents, t):
    """One row through Diffusers' own packing and forward pass: each track's, by channel."""
    given = pipeline._prepare_text_segment(list(row.text), t.device)
    places, start = [given.pop("text_mrope_ids")], given.pop("vision_start_temporal_offset")
    for track, x in zip(row.tracks, latents, strict=True):
        kind, where = track.kind, (start, track.fps, sum(p.shape[1] for p in places), t.device)
        clean = [at for at, noisy in enumerate(track.noisy) if not noisy]
        if kind == "vision":
            segment = pipeline._prepare_vision_segment(x := x[None], False, *where, clean)
        elif kind == "sound":
            segment = pipeline._prepare_sound_segment(x, *where)
        else:
            segment = pipeline._prepare_action_segment(x := x.T, clean, *where)
            given["action_domain_ids"] = [torch.tensor(track.domain)]
        places.append(segment.pop(f"{kind}_mrope_ids"))
        given |= {k: v for k, v in segment.items() if k.endswith(("_shapes", "_indexes"))}
        given[f"{kind}_tokens"] = [x]
        given[f"{kind}_timesteps"] = (1000 * t).expand(len(given[f"{kind}_mse_loss_indexes"]))
    places = torch.cat(places, dim=1)
    made = pipeline.transformer(**given, position_ids=places, sequence_length=places.shape[1])
    return [made.sample[0][0], *(made.sound or ()), *(each.T for each in made.action or ())]
