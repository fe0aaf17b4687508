"""A video as a chain of rows, each of which sees the finished ones just before it."""

from dataclasses import replace
from itertools import count

from torch import Tensor

from cosmos_ray.config.regime import Chunking
from cosmos_ray.protocols.flow import FlowRow, Link, Track

_NAMES = count()


class Chain:
    """`whole` has one track, of vision. Each chunk has the same frames of its controls."""

    def __init__(self, whole: FlowRow, chunking: Chunking) -> None:
        self._whole, self._chunking = whole, chunking
        self._past: tuple[int, ...] = ()
        self.spans = chunking.spans(whole.frames)

    def chunk(self, span: slice) -> FlowRow:
        """The one after those that are finished."""
        whole = self._whole
        tracks, context = (
            tuple(_frames_of(track, span) for track in own) for own in (whole.tracks, whole.context)
        )
        link = Link(span.start, self._chunking.lag(span.start), self._past)
        return FlowRow(whole.text, tracks, context, link=link)

    def finish(self, chunk: FlowRow, latents: Tensor) -> FlowRow:
        """The chunk as those after it see it."""
        (track,), name = chunk.tracks, next(_NAMES)
        self._past = (*self._past, name)[-self._chunking.history :]
        clean = replace(track, clean=latents, noisy=(False,) * len(track.noisy))
        return replace(chunk, tracks=(clean,), link=chunk.link._replace(name=name))


def _frames_of(track: Track, span: slice) -> Track:
    return replace(track, clean=track.clean[:, span], noisy=track.noisy[span])
