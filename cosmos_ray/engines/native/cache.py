"""The keys and values of the rows being written, and attention over them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.engines.base import Request
from cosmos_ray.engines.native.pages import PAGE, SPARE_PAGE, Pages, Prefix, Run, most_pages
from cosmos_ray.errors import UserError

ALIGNMENT = 16  # values; the kernel finds the cache at a multiple of it from the anchor


class Cache:
    """Its memory comes and goes, while the small tensors that CUDA graphs read stay in place."""

    def __init__(
        self, layers: int, key_heads: int, width: int, like: Tensor, rows: int, length: int
    ) -> None:
        self._layers, self._page = layers, (key_heads, 2, PAGE, width)
        self.page_bytes = layers * int(np.prod(self._page)) * like.itemsize
        self._anchor = self._memory = like.new_empty(ALIGNMENT)
        self._offsets = like.new_zeros(layers, 2, dtype=torch.int64)  # from the anchor
        # By row, for its prefix and then for its own tokens.
        self.table = like.new_zeros(rows, 2, most_pages(length), dtype=torch.int32)
        self.lengths = like.new_zeros(rows, 2, dtype=torch.int32)
        self.ranks = like.new_zeros(rows, 2, dtype=torch.int32)  # in its group, of so many

    def allocate(self, pages: int) -> None:
        """At least so many. They stay until `free`."""
        if self._memory is not self._anchor:
            if pages <= self._memory.shape[1]:
                return
            self.free()
            torch.cuda.empty_cache()  # or the allocator would keep the smaller block too
        self._memory = self._anchor.new_empty(self._layers, pages, *self._page)
        unit, start = ALIGNMENT * self._anchor.itemsize, self._anchor.data_ptr()
        offsets = [(layer.data_ptr() - start) // unit for layer in self._memory]
        self._offsets.copy_(torch.tensor(offsets)[:, None])

    def free(self) -> None:
        self._memory = self._anchor

    def seat(self, runs: Sequence[Run], rows: int) -> None:
        table = np.full((rows, *self.table.shape[1:]), SPARE_PAGE, np.int32)
        lengths, ranks, first = [(0, 0)] * rows, [(0, 1)] * rows, 0
        for row, run in enumerate(runs):
            prefix = run.prefix
            first = first if runs[first].prefix is prefix else row
            table[row, 0, : len(prefix.pages)] = prefix.pages
            table[row, 1, : len(run.pages)] = run.pages
            lengths[row], ranks[row] = (len(prefix.ids), run.own_cached), (row - first, prefix.rows)
        for tensor, values in ((self.table, table), (self.lengths, lengths), (self.ranks, ranks)):
            tensor[:rows].copy_(torch.from_numpy(np.asarray(values, np.int32)))

    def slots_of(self, prefixes: Sequence[Prefix]) -> Tensor:
        """The page and the place in it of each of their tokens."""
        pages = [np.repeat(each.pages, PAGE)[: len(each.ids)] for each in prefixes]
        places = [np.arange(len(each.ids)) % PAGE for each in prefixes]
        slots = np.stack([np.concatenate(pages), np.concatenate(places)])
        return torch.from_numpy(slots).to(self._anchor.device)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self._memory[layer][slots[0], :, :, slots[1]] = torch.stack([key, value], dim=2)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Stores each row's new key and value too. All are [rows, heads, width]."""
        if query.is_cuda:
            return self.attend_by_kernel(layer, query, key, value)
        return self.attend_plainly(layer, query, key, value)

    def attend_by_kernel(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from cosmos_ray.engines.native.kernels import paged_attention  # Triton is only on Linux

        where = self._anchor, self._offsets[layer], self.table, self.lengths, self.ranks
        return paged_attention(query, key, value, where, ALIGNMENT)

    def attend_plainly(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs, memory = [], self._memory[layer]
        for row, (shared, own) in enumerate(self.lengths[: len(query)].tolist()):
            page = self.table[row, 1, own // PAGE]
            memory[page, :, :, own % PAGE] = torch.stack([key[row], value[row]], dim=1)
            parts = [
                memory[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :count]
                for pages, count in zip(self.table[row], (shared, own + 1), strict=True)
            ]
            keys, values = torch.cat(parts, dim=2)
            one = F.scaled_dot_product_attention(query[row, :, None], keys, values, enable_gqa=True)
            outputs.append(one[:, 0])
        return torch.stack(outputs)


def require_sound_kernel(heads: int, key_heads: int, width: int, like: Tensor) -> None:
    """On this card and at this shape, for two rows that share a prompt of over a page."""
    runs = [Run(Request([0] * (PAGE + 9), Sampling(max_tokens=1), 0)) for _ in range(2)]
    Pages(runs, count := 8, len(runs)).make_room()
    cache = Cache(1, key_heads, width, like, len(runs), 2 * PAGE)
    cache.allocate(count)
    cache.seat(runs, len(runs))
    seeded = torch.Generator(like.device).manual_seed(0)
    cache._memory.normal_(generator=seeded)
    shapes = [(len(runs), each, width) for each in (heads, key_heads, key_heads)]
    query, key, value = (like.new_empty(shape).normal_(generator=seeded) for shape in shapes)
    remedy = "Set rollout.engine=vllm or transformers."
    try:
        found = cache.attend(0, query, key, value).float()
    except Exception as error:  # Triton has many kinds, and so has a missing C compiler
        raise UserError(
            f"The native engine's kernel fails here: {error!s:.300}. {remedy}"
        ) from error
    expected = cache.attend_plainly(0, query, key, value).float()
    if not (found - expected).norm() < 0.03 * expected.norm():
        raise UserError(f"The native engine's kernel gives wrong numbers on this card. {remedy}")
