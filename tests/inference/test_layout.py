"""How flags and GPUs become a replica's ranks, and what each rank then takes of its card."""

import diffusers
import pytest
import torch

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.inference.layout import Layout, filling, generator_layout, gpus_for_each
from cosmos_ray.inference.memory import GIB, Load, estimate, fitted
from cosmos_ray.inference.settings import GenerateSettings, ModelOptions
from cosmos_ray.inference.spread import deal
from cosmos_ray.models.cosmos3.card import guess_card

NANO, EDGE, SUPER, DISTILLED = (
    guess_card(ModelSource(path=name))
    for name in ("Nano", "Edge", "Super", "Super-Text2Image-4Step")
)
VIDEO_720 = Load(2 * 48 * 920, 4500, 1280 * 720, 189, rows=2)
THROUGHPUT = {"parallelism_preset": "throughput"}


@pytest.mark.parametrize(
    ("card", "flags", "gpus", "expected"),  # ranks, cp, shards
    [
        (NANO, {}, 1, (1, 1, 1)),
        (NANO, {}, 2, (2, 1, 0)),
        (NANO, {}, 3, (2, 1, 0)),
        (NANO, {}, 8, (8, 4, 0)),
        (NANO, {}, 7, (4, 2, 0)),
        (EDGE, {}, 64, (32, 16, 0)),
        (SUPER, {}, 512, (64, 32, 0)),
        (DISTILLED, {}, 8, (8, 8, 0)),
        (NANO, THROUGHPUT, 8, (1, 1, 1)),
        (NANO, THROUGHPUT | {"dp_shard_size": 4}, 8, (4, 1, 4)),
        (NANO, {"backend": "diffusers"}, 8, (1, 1, 1)),
        (NANO, {"enable_cpu_offload": True}, 2, (2, 1, 1)),
        (NANO, {"cp_size": 2}, 1, (2, 2, 0)),
        (NANO, {"cp_size": 2}, 8, (4, 2, 0)),
        (NANO, {"cfgp_size": 1}, 8, (8, 8, 0)),
        (NANO, {"dp_shard_size": 4}, 1, (4, 2, 4)),
        (NANO, {"dp_shard_size": 2}, 8, (8, 4, 2)),
        (NANO, {"dp_shard_size": 3}, 4, (3, 1, 3)),
        (NANO, {"dp_shard_size": 6}, 8, (6, 1, 6)),
    ],
)
def test_the_preset_fills_what_the_sizes_leave_open(card, flags, gpus, expected):
    assert generator_layout(ModelOptions(**flags), card, gpus) == Layout(*expected)


def test_a_served_replica_has_just_its_world_size():
    assert filling(ModelOptions(), NANO, 8) == Layout(8, 4, 0)
    assert filling(ModelOptions(), NANO, 6) == Layout(6, 2, 0)
    assert filling(ModelOptions(**THROUGHPUT), NANO, 4) == Layout(4, 1, 0)


def test_without_a_preset_only_spare_gpus_of_one_node_join_a_replica():
    def gpus(batches, idle=16, **flags):
        settings = GenerateSettings(checkpoint_path="-", output_dir="-", **flags)
        return gpus_for_each(settings, batches, [8, 8], idle)

    assert [gpus(batches) for batches in (1, 4, 9, 100)] == [8, 4, 1, 1]
    assert gpus(1, idle=2) == 2 and gpus(1, idle=0) == gpus(1, enable_cpu_offload=True) == 1
    assert gpus(100, parallelism_preset="latency") == 16
    assert gpus(100, parallelism_preset="latency", dp_replicate_size=4) == 4


def test_weights_are_sharded_only_if_they_do_not_fit():
    shards = [
        fitted(card, ModelOptions(), [VIDEO_720], 80 * GIB, Layout(8, 4, 0)).shards
        for card in (NANO, SUPER)
    ]
    assert shards == [1, 8]


def test_a_shard_is_its_part_of_the_stock_layers_and_three_gathered_blocks():
    with torch.device("meta"):
        stock = diffusers.Cosmos3OmniTransformer(**SUPER.transformer | {"sound_gen": False})
    layers = 2 * sum(parameter.numel() for parameter in stock.layers.parameters())
    whole, eighth = (
        estimate(SUPER, ModelOptions(), VIDEO_720, Layout(8, 4, shards))[0] for shards in (1, 8)
    )
    assert whole - eighth == pytest.approx(layers * (7 / 8 - 3 / 128), rel=0.001)


def test_rows_are_dealt_by_their_lengths():
    assert deal([10, 10], 2) == [[0], [1]] and deal([5], 2) == [[0], []]
    assert deal([4, 9, 4, 2], 2) == [[1], [0, 2, 3]]
