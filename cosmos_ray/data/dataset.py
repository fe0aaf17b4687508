"""A run's training and validation rows: read once, checked, and kept apart."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sections import ValidationSettings
from cosmos_ray.data import holdout
from cosmos_ray.data.columns import WINDOWS, Row
from cosmos_ray.data.files import training_files
from cosmos_ray.data.order import MixedOrder, Order
from cosmos_ray.data.rows import RowSet
from cosmos_ray.data.spool import Source, Spool
from cosmos_ray.data.validation import set_apart
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Example

# What a generator is trained on depends on these as much as on the rows.
_SHAPING = (
    *("resolution", "aspect_ratio", "width", "height", "num_frames", "fps", "sound"),
    *("system_prompt", "max_caption_tokens", "max_duration_s", "min_window_frames"),
)
_ACTS_ON = {"max_duration_s": WINDOWS, "min_window_frames": WINDOWS, "tar_path": "win_offset"}


@dataclass(frozen=True)
class Dataset:
    training: RowSet
    validation: RowSet | None
    validation_fingerprint: str
    identity: dict[str, Any]  # what fixes the training rows, by key
    shuffle: bool
    sizes: tuple[int, ...]  # of each source's run of training rows
    weights: tuple[float, ...]

    def order(self, seed: int) -> Order:
        if len(self.sizes) == 1:
            return Order(len(self.training), seed, self.shuffle)
        return MixedOrder(len(self.training), seed, self.shuffle, self.sizes, self.weights)

    def move_to(self, spool: Path) -> "Dataset":
        shutil.move(self.training.path.parent, spool)
        path = spool / self.training.path.name
        validation = self.validation and replace(self.validation, path=path)
        return replace(self, training=replace(self.training, path=path), validation=validation)


def load_dataset(
    settings: DataSettings,
    validation: ValidationSettings,
    fits: Callable[[Example], bool],
    spool: Path,
    progress: Progress,
) -> Dataset:
    """`fits` raises for a bad example, and is false for an overlong one that may be left out."""
    spool.mkdir(exist_ok=True)
    store = Spool(spool / "rows.jsonl", fits, progress)
    sources = _read_sources(settings, store)
    _require_effect(settings, sources)
    weights = tuple(entry.weight for entry in settings.mixture) or (1.0,)
    apart = set_apart(settings, validation, sources, weights, store)
    clips = getattr(settings, "clips", 0)
    without = holdout.without_clips if clips == 2 and len(apart.held_out) else holdout.without
    kept = [store.select(without(source.rows, apart.held_out)) for source in sources]
    for source, rows, weight in zip(sources, kept, weights, strict=True):
        if not rows:
            raise UserError(
                f"{source.key}: all its rows are held out. Set rl.validation.data.path."
            )
        if settings.mixture:
            share = weight / sum(weights)
            progress.say(
                f"{source.key}: {share:.1%} from {len(rows)} rows of {source.settings.path}"
            )
    training = store.select(*(rows.entries() for rows in kept)) if len(kept) > 1 else kept[0]
    if seen := holdout.count_seen(apart.separate, training):
        what = ("prompts", "clips", "pairs")[clips]
        progress.say(f"warning: {seen} validation {what} are in the training data too")
    checks = store.select(*(rows.entries() for rows in apart.separate), iter([apart.held_out]))
    fingerprint = "-".join([*apart.fingerprints, str(len(checks))])
    identity, sizes = _identity(settings, sources, weights, len(training)), tuple(map(len, kept))
    return Dataset(
        training, checks or None, fingerprint, identity, settings.shuffle, sizes, weights
    )


def _read_sources(settings: DataSettings, store: Spool) -> list[Source]:
    store.progress.doing("finding the data")
    if settings.mixture and settings.path:
        store.progress.say(f"data.mixture takes the place of data.path={settings.path}")
    each = list(zip(settings.sources(), settings.source_keys(), strict=True))
    # All of them, before the slow part.
    files = [training_files(source, key, store.progress.say) for source, key in each]
    return [store.read(own, source, key) for own, (source, key) in zip(files, each, strict=True)]


def _require_effect(settings: DataSettings, sources: list[Source]) -> None:
    for key, column in _ACTS_ON.items():
        chunks = (s.rows.read(chunk["offset"]) for s in sources for chunk in s.rows.entries())
        found = (Row(example.columns).has(column) for chunk in chunks for example in chunk)
        if getattr(settings, key, None) and not any(found):
            raise UserError(f"data.{key} has no effect: no row has `{column}`. Set it to null.")


def _identity(
    settings: DataSettings, sources: list[Source], weights: tuple[float, ...], kept: int
) -> dict[str, Any]:
    """The fingerprints notice any change to the rows; the other keys name its likely cause."""
    shares = [
        f"{s.fingerprint} at {w / sum(weights):.12g}" for s, w in zip(sources, weights, strict=True)
    ]
    identity = {
        "data.path": None if settings.mixture else sources[0].fingerprint,
        "data.mixture": ", ".join(shares) if settings.mixture else None,
        "data.overlong": f"leaving out {sum(source.skipped for source in sources)} rows",
        "rl.validation": f"holding out {sum(len(s.rows) for s in sources) - kept} training rows",
    }
    named = [key for key in type(settings).model_fields if key.endswith(("_column", "supervise"))]
    named += ["shuffle", *_SHAPING * isinstance(settings, SceneData)]
    values = settings.model_dump(mode="json", include={*named})
    if getattr(settings, "clips", 0) == 1:  # None is what a checkpoint without the key has
        values["controls"] = settings.model_dump(mode="json")["controls"] or None
    return identity | {f"data.{key}": value for key, value in values.items()}
