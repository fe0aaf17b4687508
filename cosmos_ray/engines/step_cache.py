"""SeaCache (arXiv 2602.18993): skip the blocks while a sample's filtered latents barely change."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_SKIPS_RUNNING = 2
_SPECTRUM_SLOPE = 3.0  # natural video's power falls with this power of the frequency


@dataclass(frozen=True)
class Caching:
    threshold: float  # the summed relative change that ends a run of skips
    order: int  # 0 repeats the blocks' last share of the velocity, 1 extrapolates it


class StepCache:
    """For one sample, so that its batch has no say in what it skips."""

    def __init__(self, settings: Caching, steps: int) -> None:
        self._settings, self._last_step = settings, steps - 1
        self._shares: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)
        self._previous: Tensor | None = None
        self._change, self._skips = 0.0, 0

    def skips(self, step: int, sigma: float, video: Tensor, branches: Sequence[Hashable]) -> bool:
        previous, self._previous = self._previous, (signal := _likely_signal(video, sigma))
        known = previous is not None and all(self._shares[branch] for branch in branches)
        if previous is not None and known and step < self._last_step:
            self._change += float((signal - previous).abs().mean() / previous.abs().mean())
            if self._change < self._settings.threshold and self._skips < MAX_SKIPS_RUNNING:
                self._skips += 1
                return True
        self._change, self._skips = 0.0, 0
        return False

    def keep(self, branch: Hashable, step: int, share: Tensor) -> None:
        self._shares[branch] = [*self._shares[branch], (step, share)][-self._settings.order - 1 :]

    def estimate(self, branch: Hashable, step: int) -> Tensor:
        (before, older), (last, newest) = self._shares[branch][0], self._shares[branch][-1]
        return newest + (newest - older) * ((step - last) / max(last - before, 1))


def _likely_signal(video: Tensor, sigma: float) -> Tensor:
    """A Wiener filter along time, height and width, with a mean gain of one."""
    sigma = min(max(sigma, 1e-6), 1 - 1e-6)
    gains = []
    for axis, size in enumerate(video.shape[1:]):
        power = 1 / (torch.fft.fftfreq(size, device=video.device).abs() ** _SPECTRUM_SLOPE + 1e-16)
        gain = (1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2)
        gains.append((gain / gain.mean()).view(-1, *[1] * (2 - axis)))
    spectrum = torch.fft.fftn(video, dim=(1, 2, 3))
    return torch.fft.ifftn(spectrum * math.prod(gains), dim=(1, 2, 3)).real
