"""Teacher forcing: all of a clip's chunks in one pass, each seeing the clean ones before it."""

import torch
from torch import Tensor

from cosmos_ray.config.regime import Chunking
from cosmos_ray.protocols.chunks import Chain
from cosmos_ray.protocols.flow import FlowQuery, flat


class Forced:
    """`query` asks about the chunks of `whole`'s rows, and then has their clean copies."""

    def __init__(self, whole: FlowQuery, chunking: Chunking) -> None:
        sizes = [row.tracks[0].clean.numel() for row in whole.rows]
        asked, states, finished, self._counts = [], [], [], []
        for row, state in zip(whole.rows, whole.x.split(sizes), strict=True):
            chain, (x,) = Chain(row, chunking), row.split(state)
            for span in chain.spans:
                asked.append(chunk := chain.chunk(span))
                states.append(x[:, span])
                if span is not chain.spans[-1]:
                    finished.append(chain.finish(chunk, chunk.tracks[0].clean))
            self._counts.append(len(chain.spans))
        self._shapes = [state.shape for state in states]
        states += [row.tracks[0].clean for row in finished]
        t = torch.cat([whole.t, whole.t.new_zeros(sum(row.frames for row in finished))])
        self.query = FlowQuery([*asked, *finished], flat(states), t, frozen_past=whole.frozen_past)

    def joined(self, velocity: Tensor) -> Tensor:
        """The answer to `query`, as a state of the whole rows."""
        sizes = [shape.numel() for shape in self._shapes]
        pieces = velocity[: sum(sizes)].split(sizes)
        chunks = iter(
            [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        )
        return flat([torch.cat([next(chunks) for _ in range(n)], dim=1) for n in self._counts])
