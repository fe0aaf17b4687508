"""Which rows a run validates on: named files, a split, or some of the training rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sections import ValidationSettings
from cosmos_ray.data import holdout
from cosmos_ray.data.files import validation_files
from cosmos_ray.data.rows import ENTRY, RowSet
from cosmos_ray.data.spool import Source, Spool
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place

MAX_HELD_OUT = 256


@dataclass(frozen=True)
class Apart:
    separate: Sequence[RowSet] = ()  # from files of their own
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, ENTRY))
    fingerprints: Sequence[str] = ()


def set_apart(
    settings: DataSettings,
    validation: ValidationSettings,
    sources: list[Source],
    weights: tuple[float, ...],
    store: Spool,
) -> Apart:
    def read(files: list[Place], reading: DataSettings) -> Source:
        trained = {path.resolve() for source in sources for path in source.files}
        folders = tuple(f"{path}/" for path in trained)  # of captioned media, if any
        named = {path.resolve() for path in files}
        if same := {path for path in named if path in trained or str(path).startswith(folders)}:
            raise UserError(
                f"rl.validation.data: {min(map(str, same))} is training data. Name other rows."
            )
        return store.read(files, reading, "rl.validation.data")

    if not validation.enabled:
        return Apart()
    if validation.data.path:
        named = read(validation_files(validation.data, settings), settings)
        return Apart([named.rows.first(validation.max_samples)], fingerprints=[named.fingerprint])
    separate, chosen, fingerprints = [], [np.empty(0, ENTRY)], []
    quotas = _quotas(validation.max_samples or MAX_HELD_OUT, weights)
    for source, quota in zip(sources, quotas, strict=True):
        if files := validation_files(validation.data, source.settings):
            source = read(files, source.settings)
            separate.append(
                source.rows.first(quota if settings.mixture else validation.max_samples)
            )
        else:
            chosen.append(holdout.choose(source.rows, quota))
            store.progress.say(
                f"{source.key}.path has no validation split: holding out {len(chosen[-1])} of its "
                + ("episodes" if getattr(settings, "robot", None) else "rows")
            )
        fingerprints.append(
            f"{source.fingerprint}:{quota}" if settings.mixture else source.fingerprint
        )
    held_out = np.sort(holdout.distinct(np.concatenate(chosen)), order="offset")
    if not any(separate) and not len(held_out):
        raise UserError("data.path: too few prompts to hold any out. Set rl.validation.data.path.")
    return Apart(separate, held_out, fingerprints)


def _quotas(total: int, weights: tuple[float, ...]) -> list[int]:
    edges = [0, *(round(total * edge / sum(weights)) for edge in itertools.accumulate(weights))]
    return [end - start for start, end in itertools.pairwise(edges)]
