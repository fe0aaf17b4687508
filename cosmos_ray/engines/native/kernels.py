"""Attention of one new token a row, which reads a group's prompt once for all of its rows.

A row's keys are cut into parts: some of its prefix, and as many of its own tokens. One program
attends to one part, for every row that shares it, and a second kernel weighs the parts together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cosmos_ray.engines.native.pages import PAGE

_MAX_SPLITS, _PROGRAMS = 8, 1024  # few rows split their keys further, to fill the card


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, where: tuple[Tensor, ...], alignment: int
) -> Tensor:
    """`where` is the cache's anchor, the layer's offset, and the rows' pages, lengths and ranks."""
    (rows, heads, width), key_heads = query.shape, key.shape[1]
    parts = 2 * max(min(_PROGRAMS // (rows * key_heads), _MAX_SPLITS), 1)
    partial = query.new_empty(rows, heads, parts, width, dtype=torch.float32)
    masses = query.new_empty(rows, heads, parts, dtype=torch.float32)
    _attend_to_part[key_heads, rows, parts](
        query.contiguous(), key, value, key.stride(0), value.stride(0),
        *where, where[2].shape[2], partial, masses, width**-0.5,
        PER_KEY=heads // key_heads, WIDTH=width, TILE=16 if heads <= 2 * key_heads else 32,
        PAGE=PAGE, ALIGNMENT=alignment, num_stages=2,
    )  # fmt: skip
    attended = query.new_empty(query.shape)
    _weigh_parts[(rows * heads,)](
        partial, masses, attended, parts, WIDTH=width, MOST=2 * _MAX_SPLITS, num_warps=1
    )
    return attended


@triton.jit
def _attend_to_part(  # type: ignore[no-untyped-def]
    query, key, value, key_stride, value_stride,
    anchor, offset, table, lengths, ranks, most_pages, partial, masses, scale,
    PER_KEY: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    PAGE: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    head, row, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, parts = tl.num_programs(0), tl.num_programs(2)
    own = part % 2
    rank = tl.load(ranks + 2 * row) * (1 - own)
    if rank % (TILE // PER_KEY) != 0:  # a row before it computes this part
        return
    sharing = tl.where(own == 1, 1, tl.load(ranks + 2 * row + 1) - rank)
    length = tl.load(lengths + 2 * row + own) + own
    pages = tl.cdiv(length, PAGE)
    each = tl.cdiv(pages, parts // 2)
    first = part // 2 * each
    last = tl.minimum(first + each, pages)
    table += (2 * row + own) * most_pages
    cache = anchor + tl.load(offset) * ALIGNMENT + head * (2 * PAGE * WIDTH)
    page_size = key_heads.to(tl.int64) * (2 * PAGE * WIDTH)
    columns, places, lines = tl.arange(0, WIDTH), tl.arange(0, PAGE), tl.arange(0, TILE)

    if (own == 1) & (first < pages) & (last == pages):
        slot = cache + tl.load(table + pages - 1) * page_size + (length - 1) % PAGE * WIDTH
        new = head * WIDTH + columns
        tl.store(slot + columns, tl.load(key + row * key_stride + new))
        tl.store(slot + PAGE * WIDTH + columns, tl.load(value + row * value_stride + new))
    tl.debug_barrier()

    asking = lines < tl.minimum(sharing, TILE // PER_KEY) * PER_KEY
    heads = ((row + lines // PER_KEY) * key_heads + head) * PER_KEY + lines % PER_KEY
    queries = tl.load(query + heads[:, None] * WIDTH + columns, asking[:, None], 0.0)
    largest = tl.full((TILE,), -float("inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for at in range(first, last):
        seen = at * PAGE + places < length
        keys_at = cache + tl.load(table + at) * page_size + places[:, None] * WIDTH + columns
        keys = tl.load(keys_at, seen[:, None], 0.0)
        values = tl.load(keys_at + PAGE * WIDTH, seen[:, None], 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        shares, kept = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
        added = tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        total, mass = total * kept[:, None] + added, mass * kept + tl.sum(shares, 1)
        largest = larger
    mass = tl.maximum(mass, 1.0)  # only an empty part has less
    results = heads * parts + part
    tl.store(partial + results[:, None] * WIDTH + columns, total / mass[:, None], asking[:, None])
    tl.store(masses + results, largest + tl.log(mass), asking)


@triton.jit(do_not_specialize=["parts"])
def _weigh_parts(  # type: ignore[no-untyped-def]
    partial, masses, attended, parts, WIDTH: tl.constexpr, MOST: tl.constexpr
):
    head, columns, each = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, MOST)
    results = head * parts + each
    mass = tl.load(masses + results, each < parts, -float("inf"))
    shares = tl.exp(mass - tl.max(mass, 0))
    own = tl.load(partial + results[:, None] * WIDTH + columns, (each < parts)[:, None], 0.0)
    whole = tl.sum(own * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(attended + head * WIDTH + columns, whole.to(attended.dtype.element_ty))
