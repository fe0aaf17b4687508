"""Chunk-causal attention: in one pass for training, and over a cache for sampling."""

from dataclasses import replace
from itertools import pairwise

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos3
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.config.regime import Chunking
from cosmos_ray.engines.chunked import sampled
from cosmos_ray.engines.flow import FlowJob, Guide, complete, sample
from cosmos_ray.models import flow_schedule
from cosmos_ray.models.cosmos3.fast import FastFlow
from cosmos_ray.models.cosmos3.forcing import Forced
from cosmos_ray.models.cosmos3.packed import PackedFlow
from cosmos_ray.protocols.flow import FlowQuery, FlowRow, Link, Track
from tests.cosmos3 import SHAPE, SIGMAS

CHUNKING = Chunking(size=2, history=2, clip_frames=25)
TEXT = (5, 6, 7)


@pytest.fixture(scope="module")
def library():
    torch.manual_seed(0)
    made = diffusers.Cosmos3OmniTransformer(**SHAPE, unified_3d_mrope_temporal_modality_margin=3)
    for parameter in (p for p in made.parameters() if p.dim() == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return made


def video(frames, seed, device="cpu"):
    return torch.randn(4, frames, 2, 4, generator=torch.Generator().manual_seed(seed)).to(device)


def row_of(clean, control=None, text=TEXT):
    frames = clean.shape[1]
    context = () if control is None else (Track("vision", control, (False,) * frames, 10.0),)
    return FlowRow(text, (Track("vision", clean, (True,) * frames, 10.0),), context)


def forced(library, row, x, t=0.7, **options):
    query = FlowQuery([row], x.flatten(), x.new_full((row.frames,), t), **options)
    cut = Forced(query, CHUNKING)
    return cut.joined(PackedFlow(library)(cut.query)).view(x.shape)


@given(st.integers(1, 40), st.integers(1, 6))
def test_chunks_cover_each_frame_once_and_the_first_stands_alone(frames, size):
    spans = Chunking(size=size, history=1, clip_frames=1).spans(frames)
    assert [at for span in spans for at in range(frames)[span]] == list(range(frames))
    assert spans[0] == slice(0, 1) and all(s.stop - s.start == size for s in spans[1:-1])


def test_teacher_forcing_is_stock_diffusers_under_a_mask(library, monkeypatch):
    clean, x, frames, area = video(6, 0), video(6, 1), 6, 2  # the last chunk has one frame
    chunk = torch.tensor([0, 1, 1, 2, 2, 3]).repeat_interleave(area)
    age = chunk[:, None] - chunk
    past, own = (age > 0) & (age <= 2), age == 0
    among = torch.cat([torch.cat([past | own, own & False], 1), torch.cat([past, own], 1)])
    mask = F.pad(among, (len(TEXT), 0), value=True)

    def attention(*states, is_causal, **_):
        states = [each.transpose(1, 2) for each in states]
        shown = {"is_causal": True} if is_causal else {"attn_mask": mask}
        return F.scaled_dot_product_attention(*states, **shown, enable_gqa=True).transpose(1, 2)

    monkeypatch.setattr(transformer_cosmos3, "dispatch_attention_fn", attention)
    times = (len(TEXT) + 3 + torch.arange(frames) * 24 / 10).repeat_interleave(area)
    places = torch.stack([times, 0 * times, torch.arange(area).repeat(frames)])
    tokens = torch.arange(2 * frames * area) + len(TEXT)
    expected = library(
        input_ids=torch.tensor(TEXT),
        text_indexes=torch.arange(len(TEXT)),
        und_len=len(TEXT),
        sequence_length=len(TEXT) + len(tokens),
        position_ids=torch.cat([torch.arange(len(TEXT)).expand(3, -1), places, places], dim=1),
        vision_tokens=[clean[None], x[None]],
        vision_token_shapes=[(frames, 1, area)] * 2,
        vision_sequence_indexes=tokens,
        vision_mse_loss_indexes=tokens[frames * area :],
        vision_noisy_frame_indexes=[torch.arange(0), torch.arange(frames)],
        vision_timesteps=torch.full((frames * area,), 700.0),
    ).sample[1][0]
    torch.testing.assert_close(forced(library, row_of(clean), x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("changed", ["clean", "x", "control"])
def test_a_change_reaches_no_earlier_chunk(library, changed):
    def velocity(clean, x, control):
        return forced(library, row_of(clean, control), x)

    videos = {"clean": video(7, 0), "x": video(7, 1), "control": video(7, 2)}
    before = velocity(**videos)
    videos[changed][:, 3:5] += 1
    moved = (velocity(**videos) != before).any(dim=(0, 2, 3)).tolist()
    own, next_chunk = changed != "clean", changed != "x"
    assert moved == [False] * 3 + [own] * 2 + [next_chunk] * 2


def test_a_text_that_moves_along_with_its_chunk_changes_nothing(library):
    row, x, t = row_of(video(2, 0)), video(2, 1).flatten(), torch.full((2,), 0.5)
    first, later, further = (
        PackedFlow(library)(FlowQuery([replace(row, link=link)], x, t))
        for link in (Link(), Link(start=9, lag=9), Link(start=9))
    )
    torch.testing.assert_close(later, first, atol=2e-5, rtol=0)
    assert (further - first).abs().max() > 1e-2
    assert [CHUNKING.lag(span.start) for span in CHUNKING.spans(11)] == [0, 0, 0, 0, 2, 4]


def test_a_frozen_past_takes_no_gradient(library):
    for frozen in (False, True):
        clean = video(3, 0).requires_grad_()
        velocity = forced(library, row_of(clean), video(3, 1), frozen_past=frozen)
        assert torch.autograd.grad(velocity.sum(), clean)[0].any() != frozen


@torch.no_grad()
def uncached(library, row, guidance, seed):
    """Every step computes all the chunks so far again."""
    noise, made = torch.Generator().manual_seed(seed), torch.zeros_like(row.tracks[0].clean)
    control = row.context[0].clean

    def draw(like):
        return torch.randn(like.shape, generator=noise).to(like.device)

    for span in CHUNKING.spans(row.frames):
        so_far, x = slice(span.stop), made.clone()
        x[:, span] = draw(x[:, span])
        for t, after in pairwise([*SIGMAS, 0]):
            plain, unprompted = (
                forced(library, row_of(made[:, so_far], control[:, so_far], text), x[:, so_far], t)
                for text in (TEXT, (9,))
            )
            guess = x[:, span] - t * unprompted.lerp(plain, guidance)[:, span]
            x[:, span] = (1 - after) * guess + after * draw(guess)
        made[:, span] = x[:, span]
    return made


def test_cached_generation_equals_uncached_and_its_cache_stays_bounded(library, device):
    flow, kept = FastFlow(library, torch.device(device), False, True, "none"), []
    library.to(device)
    cases = [(row_of(video(n, 0, device), video(n, 1, device)), g) for n, g in ((10, 1), (4, 2))]

    def task(row, guidance, seed):
        guides = (Guide(replace(row, text=(9,)), guidance),)
        noise = torch.Generator().manual_seed(seed)
        return sampled(FlowJob(row, flow_schedule.distilled({}, SIGMAS), noise, guides), CHUNKING)

    def sample_all(jobs):
        flow.read_only([row for job in jobs for row in job.rows])
        kept.append(sum(isinstance(name, int) for name in flow._known))
        return sample(flow, jobs)

    made = complete([task(*case, seed) for seed, case in enumerate(cases)], sample_all)
    for seed, (case, ((latents,), _)) in enumerate(zip(cases, made, strict=True)):
        torch.testing.assert_close(latents, uncached(library, *case, seed), atol=1e-4, rtol=0)
    assert kept == [0, 3, 6, 2, 2, 2]
    library.cpu()
