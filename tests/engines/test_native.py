"""The native engine against the stock model, its pages, and its kernel against plain attention."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from cosmos_ray.config.sampling import RolloutSettings, Sampling
from cosmos_ray.engines.base import Request
from cosmos_ray.engines.choice import engine_for
from cosmos_ray.engines.drawing import STRETCH, draw
from cosmos_ray.engines.native.cache import Cache, require_sound_kernel
from cosmos_ray.engines.native.engine import NativeEngine
from cosmos_ray.engines.native.pages import BURST, PAGE, SPARE_PAGE, Pages, Run, most_pages
from cosmos_ray.engines.transformers import TransformersEngine
from cosmos_ray.errors import UserError
from tests import support
from tests.support import EOS

SHAPES = [(2, 1, 9), (6, 2, 2), (16, 16, 33)]  # heads, heads of keys, and rows of one prompt
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "mistral": {"sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {"num_attention_heads": 6, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    "qwen3": {},
}


def loaded(engine, stock):
    engine.begin_sync()
    engine.load(stock.named_parameters())
    engine.end_sync()
    return engine


def native(folder, device="cpu", dtype=torch.float32, compiled=False, **settings):
    stock = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False).to(device)
    for name, parameter in stock.named_parameters():
        if "bias" in name or "norm" in name:  # they start as constants, which would hide a swap
            parameter += torch.linspace(-0.2, 0.2, len(parameter), device=device)
    settings = RolloutSettings(
        max_tokens=8, max_model_len=256, gpu_memory_utilization=0.05, **settings
    )
    engine = NativeEngine(folder, dtype, torch.device(device), settings, 16, compiled)
    return loaded(engine, stock), stock


def requests(lengths, members=2, **sampling):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 26, length).tolist() for length in lengths]
    asked = [ids for ids in prompts for _ in range(members)]
    return [Request(ids, Sampling(**sampling), seed) for seed, ids in enumerate(asked)]


def gaps(stock, asked, completions, temperature=1.0):
    every = []
    for request, done in zip(asked, completions, strict=True):
        fields = {"prompt_ids": request.prompt_ids, "token_ids": done.token_ids}
        every.append(support.stock_logprobs(stock, fields, temperature).numpy() - done.logprobs)
    return np.abs(np.concatenate(every))


@pytest.mark.parametrize("kind", KINDS)
def test_it_scores_as_the_stock_model_and_draws_as_the_other_engine(kind, device, tmp_path):
    folder = support.write_model(tmp_path, kind, **KINDS[kind])
    engine, stock = native(folder, device)
    asked = requests([1, PAGE + 1, PAGE + 9], max_tokens=11, temperature=0.8)
    completions = engine.generate(asked, {EOS})
    assert gaps(stock, asked, completions, 0.8).max() < 1e-4
    other = loaded(TransformersEngine(folder, torch.float32, torch.device(device)), stock)
    assert [c.token_ids for c in completions] == [c.token_ids for c in other.generate(asked, {EOS})]


@pytest.mark.parametrize("narrow", [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.6}], ids=str)
def test_validations_ways_of_drawing_agree_with_the_other_engine(tiny_model, device, narrow):
    engine, stock = native(tiny_model, device)
    other = loaded(TransformersEngine(tiny_model, torch.float32, torch.device(device)), stock)
    asked = requests([4], max_tokens=10, logit_bias={5: 1.0}, **narrow)
    for ours, theirs in zip(*(e.generate(asked, set()) for e in (engine, other)), strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


def test_the_cache_only_grows_while_awake(tiny_model):
    engine, sizes = native(tiny_model)[0], []
    for members in (2, 1, 3):
        engine.generate(requests([4], members, max_tokens=1), set())
        sizes.append(engine._cache._memory.numel())
    engine.sleep()
    assert engine._cache._memory.numel() < sizes[0] == sizes[1] < sizes[2]


def test_a_kernel_that_is_wrong_on_this_card_is_refused(monkeypatch):
    require_sound_kernel(4, 2, 16, torch.zeros(1))
    monkeypatch.setattr(Cache, "attend", lambda self, layer, query, *_: query)
    with pytest.raises(UserError, match=r"wrong numbers on this card\. Set rollout\.engine"):
        require_sound_kernel(4, 2, 16, torch.zeros(1))


def test_rows_that_lose_their_pages_write_the_same(tiny_model, device):
    engine, stock = native(tiny_model, device)
    asked = requests([3, 5], max_tokens=2 * PAGE + 4)
    roomy, prompts_read = engine.generate(asked, set()), []
    read, engine._most_pages = engine._read, 10
    engine._read = lambda prefixes: (prompts_read.extend(prefixes), read(prefixes))
    tight = engine.generate(asked, set())
    assert max(len(prefix.ids) for prefix in prompts_read) > PAGE
    assert [done.token_ids for done in tight] == [done.token_ids for done in roomy]
    assert gaps(stock, asked, tight).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "limit"), [("none", 0.03), ("fp8", 0.2)])
def test_compiled_graphs_in_bf16_follow_the_stock_model(quantization, limit, tmp_path):
    folder = support.write_model(tmp_path, "qwen3", intermediate_size=128, vocab_size=3000)
    engine, stock = native(folder, "cuda", torch.bfloat16, True, quantization=quantization)
    asked = requests([1, 70, 150], members=20, max_tokens=100)
    with torch.compiler.set_stance("fail_on_recompile"):
        completions = engine.generate(asked, set(range(0, 3000, 30)))
    assert gaps(stock, asked, completions).mean() < limit


def test_fp8_is_near_the_stock_model_and_follows_a_sync(tmp_path):
    folder = support.write_model(tmp_path, **KINDS["llama"], intermediate_size=128)
    engine, stock = native(folder, quantization="fp8")
    asked = requests([9], max_tokens=8)
    assert 1e-3 < gaps(stock, asked, old := engine.generate(asked, set())).mean() < 0.2
    for layer in stock.model.layers:
        layer.self_attn.v_proj.weight *= -3
    assert gaps(stock, asked, old).mean() > 0.4
    assert gaps(stock, asked, loaded(engine, stock).generate(asked, set())).mean() < 0.2


def test_penalties_are_refused(tiny_model):
    with pytest.raises(UserError, match="no penalties"):
        native(tiny_model)[0].generate(requests([2], presence_penalty=1), set())


@given(
    st.lists(st.tuples(st.integers(1, 150), st.integers(1, 4), st.integers(1, 150)), max_size=5),
    st.integers(1, 20),
    st.integers(1, 9),
)
def test_no_page_has_two_owners_and_every_row_ends(groups, spare, max_rows):
    runs = [
        Run(Request([at] * length, Sampling(max_tokens=limit), 0))
        for at, (length, members, limit) in enumerate(groups)
        for _ in range(members)
    ]
    pages = Pages(runs, most_pages(300) + spare, max_rows)
    while pages:
        pages.make_room()
        owners = [*pages.running, *{run.prefix for run in pages.running}]
        held = [SPARE_PAGE, *(page for owner in owners for page in owner.pages)]
        assert len(held) == len(set(held)) and 0 < len(pages.running) <= max_rows
        assert all(run.own_cached + BURST <= PAGE * len(run.pages) for run in pages.running)
        pages.keep([run.take([1] * BURST, [0] * BURST, set()) for run in pages.running])
    assert all(len(run.written.token_ids) == run.request.sampling.max_tokens for run in runs)


@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = "from tests.engines.test_native import *\nfor shape in SHAPES: compare('cpu', *shape)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # read when Triton is imported
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=support.ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_on_a_card(shape):
    compare("cuda", *shape)


def compare(device, heads, key_heads, members):
    """The kernel with plain attention, over a shared prefix, none, and rows at pages' ends."""
    torch.manual_seed(0)
    runs = list(map(Run, requests([2 * PAGE + 5], members, max_tokens=1) + requests([1], 1)))
    Pages(runs, 90, 40).make_room()
    for at, cached in ((0, PAGE - 1), (1, PAGE), (-1, 2 * PAGE + 3)):
        runs[at].written.token_ids.extend([1] * cached)
        runs[at].pages += [1 + at % 3, 4 + at % 3]
    cache = Cache(2, key_heads, 16, torch.zeros(1, device=device), len(runs), 256)
    cache.allocate(90)
    cache.seat(runs, len(runs))
    before = cache._memory.normal_().clone()
    states = [torch.randn(len(runs), n, 16, device=device) for n in (heads, key_heads, key_heads)]
    expected, written = cache.attend_plainly(1, *states), cache._memory.clone()
    cache._memory.copy_(before)
    torch.testing.assert_close(cache.attend_by_kernel(1, *states), expected)
    assert torch.equal(cache._memory, written)


def test_a_draw_is_the_inverse_of_the_whole_distribution():
    torch.manual_seed(0)
    logits, uniform = 3 * torch.randn(200, 2 * STRETCH + 7), torch.rand(200, dtype=torch.float64)
    logits[:, : STRETCH + 3 : 2] = logits[::2, STRETCH : 2 * STRETCH] = -torch.inf
    uniform[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = draw(logits, uniform, Sampling())
    ends = logits.double().softmax(-1).cumsum(-1)
    expected = torch.searchsorted(ends / ends[:, -1:], uniform[:, None], right=True)
    assert torch.equal(tokens, expected[:, 0])
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).gather(1, expected)[:, 0])


def test_small_dense_models_get_it_by_default_on_a_gpu(tiny_model, vlm, tmp_path):
    def choice(folder, device="cuda", **settings):
        return engine_for(RolloutSettings(**settings), device, folder)

    assert (choice(tiny_model), choice(tiny_model, "cpu")) == ("native", "transformers")
    for settings in ({"engine": "vllm"}, {"engine_args": {"a": 1}}, {"tensor_parallel_size": 2}):
        assert choice(tiny_model, **settings) == "vllm"
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')  # 12 billion parameters
    assert (choice(tmp_path), choice(tmp_path, engine="native")) == ("vllm", "native")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    for folder, why in ((tmp_path, "sliding window"), (vlm("qwen3_vl"), "not qwen3_vl")):
        assert choice(folder) == "vllm"
        with pytest.raises(UserError, match=why):
            choice(folder, engine="native")
