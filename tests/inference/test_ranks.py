"""A replica of several actors against one rank. The leader is an actor, as in `generate`."""

import os
import shutil
import signal
import time
from contextlib import contextmanager

import diffusers
import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from peft import LoraConfig
from PIL import Image
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.inference.crew import SOLO
from cosmos_ray.inference.followers import crew_of
from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.layout import Layout
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.inference.reasoner import Reasoner
from cosmos_ray.inference.spread import SpreadFlow
from cosmos_ray.parallel.sharding import local
from cosmos_ray.parallel.world import claim_device
from cosmos_ray.video import write_video
from tests.cosmos3 import footage, plan_of, write_samples
from tests.inference.test_modes import BASE, MIXED
from tests.inference.test_reasoner import Stock, ask, texts
from tests.services import wait_for
from tests.serving.server import WEIGHTS, retrain

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

CPU = torch.device("cpu")
# Two, one and three branches; 6 tokens and 2, which four ranks must pad.
FEW = [{}, {"num_frames": 1, "guidance": 1}, MIXED[4] | {"control_guidance": 1.5}]


class Leader:
    def __init__(self, size, device):
        self.device = claim_device(device, 1, size)
        self.crew = crew_of(size, self.device)
        torch.backends.cudnn.allow_tf32 = False

    def run(self, function, *args):
        return function(self.crew, self.device, *args)


@contextmanager
def replica(size, device="cpu"):
    """Yields what calls `function(crew, device, *args)` in the leader."""
    gpus = 1 / size * (device == "cuda")
    group = placement_group([{"CPU": 0.1} | ({"GPU": gpus} if gpus else {})] * size)
    leader = (
        ray.remote(Leader)
        .options(
            num_cpus=0.1,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            runtime_env={"env_vars": {"COSMOS_RAY_GPU_BACKEND": "gloo"}},
        )
        .remote(size, device)
    )

    def run(function, *args):
        return ray.get(leader.run.remote(function, *args), timeout=240)

    try:
        yield run
    finally:
        remove_placement_group(group)


@pytest.fixture(scope="module")
def four():
    with replica(4) as run:
        yield run


@pytest.fixture
def plan(tmp_path, cosmos3):
    Image.fromarray(footage(1, 100, 70)[0]).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", footage(9, 48, 32), 10, 10)

    def plan(samples, *flags, model="nano"):
        file = write_samples(tmp_path / "samples.jsonl", *(BASE | each for each in samples))
        path = cosmos3(model) if isinstance(model, str) else model
        return plan_of("-i", file, "-o", "out", "--checkpoint-path", path, *flags)

    return plan


def opened(crew, device, setup, layout):
    if spread := layout and SpreadFlow(crew, layout):
        spread.read(setup)()
    return generator_in(open_studio(setup, device, bool(spread)), spread)


def made(crew, device, plan, layout=None, together=True):
    """Each sample's latents, actions and sound."""
    generator = opened(crew, device, plan.setup, layout)
    scenes = [read_scene(job.sample, job.sample.inputs) for job in plan.jobs]
    batches = [scenes] if together else [[scene] for scene in scenes]
    return [
        torch.as_tensor(values).cpu()
        for result in (result for batch in batches for result in generator.generate(batch))
        for values in (result.latents, result.action, result.sound and result.sound.wave)
        if values is not None
    ]


def assert_same(found, expected, tolerance=1e-4):
    assert all(each.std() > 1e-3 for each in expected)
    print(
        "largest difference", max((a - b).abs().max() for a, b in zip(found, expected, strict=True))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "layout", [Layout(4, 4, 1), Layout(4, 1, 1), Layout(4, 1, 4), Layout(4, 2, 2)], ids=repr
)
def test_each_layout_gives_the_one_rank_samples(four, plan, layout):
    few = plan(FEW, "--num-steps", "2")
    assert_same(four(made, few, layout, False), made(SOLO, CPU, few))


def test_all_modes_in_one_batch_give_the_one_rank_samples(four, plan):
    mixed = plan(MIXED)
    assert_same(four(made, mixed, Layout(4, 2, 4)), made(SOLO, CPU, mixed))


@pytest.mark.parametrize(  # the last two draw new noise at each step
    "model", ["edge", "distilled", pytest.param("causal", marks=pytest.mark.slow)]
)
def test_other_checkpoints_give_the_one_rank_sample(four, plan, model):
    one = plan([{"num_frames": 17} if model == "causal" else {}], model=model)
    assert_same(four(made, one, Layout(4, 2, 4)), made(SOLO, CPU, one))


def test_an_adapter_and_the_step_cache_give_the_one_rank_sample(four, plan, cosmos3, tmp_path):
    library = diffusers.Cosmos3OmniTransformer.from_pretrained(cosmos3("nano") / "transformer")
    targets = ["add_q_proj", "to_add_out", "to_k", "proj_in"]
    library.add_adapter(LoraConfig(r=3, target_modules=targets, init_lora_weights=False))
    library.save_lora_adapter(tmp_path / "adapter")
    sample = [{"num_steps": 12, "shift": 1}]
    flags = ["--adapter-path", tmp_path / "adapter", "--diffusion-cache"]
    found = four(made, plan(sample, *flags), Layout(4, 2, 4))
    assert_same(found, made(SOLO, CPU, plan(sample, *flags)))
    for fewer in (flags[:2], flags[2:]):
        assert (found[0] - made(SOLO, CPU, plan(sample, *fewer))[0]).abs().max() > 1e-3


def test_shards_round_to_bfloat16_as_diffusers_does(four, plan):
    one = plan([{"guidance": 1}], "--dtype", "bfloat16")
    assert_same(four(made, one, Layout(4, 1, 4)), four(made, one), tolerance=0)


def values_held(crew, device, plan, layout):
    """By each rank, of the layers: after sampling, and at most while a block computed."""
    generator, peaks = opened(crew, device, plan.setup, layout), crew.keep(list)

    def held(rank):
        return sum(local(p).numel() for block in rank._flow.blocks for p in block.parameters())

    def watch(rank, peaks):
        for block in rank._flow.blocks:
            block.mlp.register_forward_hook(lambda *_: peaks.append(held(rank)))

    def gather(rank, peaks):
        dist.all_gather_object(counts := [None] * dist.get_world_size(), (held(rank), max(peaks)))
        return counts

    crew.call(watch, generator._flow._flow, peaks)
    generator.generate([read_scene(plan.jobs[0].sample, {})])
    return crew.call(gather, generator._flow._flow, peaks)


def test_a_rank_holds_its_shards_and_one_whole_block(four, plan, cosmos3):
    stock = diffusers.Cosmos3OmniTransformer.from_pretrained(cosmos3("nano") / "transformer")
    whole = sum(parameter.numel() for parameter in stock.layers.parameters())  # in four blocks
    expected = whole / 4, whole / 4 + whole / 4 * 3 / 4
    assert four(values_held, plan([{}]), Layout(4, 2, 4)) == [expected] * 4


def answered(crew, device, folders, dtype):
    """From each folder's weights in turn: in a batch, and streamed beside a dropped request."""
    first, second = (ModelSource(path=str(folder)) for folder in folders)
    limits = {"max_model_len": 256, "sequences": 8, "memory_gib": 4}
    reasoner, question = Reasoner(first, dtype, device, crew=crew, **limits), ask()

    def answers():
        engine, request, streamed = reasoner.engine, reasoner.request(question), []
        for key in ("kept", "dropped"):
            engine.add(key, request, set())
        streamed += engine.step().get("kept", [])
        engine.abort("dropped")
        while len(streamed) < question.sampling.max_tokens:
            streamed += engine.step().get("kept", [])
        engine.abort("kept")
        return [*texts(reasoner, question), *reasoner.encoder.tokenizer.decode([streamed])]

    before = answers()
    reasoner.read(second, None)()
    return before, answers()


def assert_answers_are_greedy(run, checkpoint, folder, dtype, tolerance):
    retrain(shutil.copytree(checkpoint, folder), -1)
    old, new = Stock(checkpoint), Stock(folder)
    before, after = run(answered, (checkpoint, folder), dtype)
    for answers, own, other in ((before, old, new), (after, new, old)):
        for answer in answers:
            assert own.shortfall(ask(), answer) < tolerance < other.shortfall(ask(), answer)


def test_a_reasoner_repeats_its_calls_on_each_rank(four, cosmos3, tmp_path):
    """Here each rank has the whole model in Transformers, where vLLM would split it."""
    assert_answers_are_greedy(four, cosmos3("nano"), tmp_path / "new", torch.float32, 1e-4)


def test_weights_that_cannot_be_read_leave_the_ranks_in_step(four, plan, cosmos3, tmp_path):
    broken = shutil.copytree(cosmos3("nano"), tmp_path / "broken")
    shutil.copy(cosmos3("distilled") / WEIGHTS, broken / WEIGHTS)
    with pytest.raises(UserError, match="lack audio_"):
        four(made, plan([{}], model=broken), Layout(4, 2, 4))
    assert len(set(four(process_ids))) == 4


def process_ids(crew, _):
    def gather():
        dist.all_gather_object(ids := [None] * dist.get_world_size(), os.getpid())
        return ids

    return crew.call(gather)


def sabotage(crew, _, rank, kills):
    def all_reduce():
        if dist.get_rank() == rank and kills:
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == rank:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        dist.all_reduce(torch.ones(1))

    crew.call(all_reduce)


def test_an_error_in_a_collective_is_named_and_the_followers_die_with_their_leader(four):
    """The last of those that share `four`."""
    ids, began = four(process_ids), time.monotonic()
    with pytest.raises(RunError, match="Rank 2 of the replica: The GPU ran out of memory") as error:
        four(sabotage, 2, False)
    assert not isinstance(error.value, Fault) and time.monotonic() < began + 20
    with pytest.raises(Fault, match="out of step"):
        four(process_ids)
    os.kill(ids[0], signal.SIGKILL)  # the other ranks are still in that collective
    wait_for(lambda: not any(map(psutil.pid_exists, ids[1:])), "the followers' end", 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "kills", "kind", "words"),
    [(1, True, Fault, "rank 1 of the replica died"), (0, False, Exception, "out of memory")],
)
def test_no_rank_is_waited_for_in_vain(rank, kills, kind, words):
    with replica(2) as two, pytest.raises(kind, match=words):
        two(sabotage, rank, kills)


@pytest.fixture(scope="module")
def two_on_a_card():
    with replica(2, "cuda") as run:
        yield run


@pytest.mark.gpu
def test_two_ranks_on_a_card_give_the_one_rank_samples(two_on_a_card, plan):
    few = plan(FEW, "--dtype", "float32", "--no-use-torch-compile")
    expected = made(SOLO, CPU, few)
    for layout in (Layout(2, 1, 1), Layout(2, 2, 1), Layout(2, 1, 2)):  # the first has graphs
        assert_same(two_on_a_card(made, few, layout, False), expected)
    compiled = plan(FEW[:1], "--dtype", "float32")
    assert_same(two_on_a_card(made, compiled, Layout(2, 2, 2)), expected[:1])


@pytest.mark.gpu
def test_vllm_on_two_ranks_of_a_card_is_greedy(two_on_a_card, cosmos3, tmp_path):
    new = tmp_path / "new"
    assert_answers_are_greedy(two_on_a_card, cosmos3("nano"), new, torch.bfloat16, 0.25)
