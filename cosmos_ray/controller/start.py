"""A starting model that has to be made first. It is kept in the run's folder, for every node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.model_check import RESOLVED, SKETCH, check_codecs, exported
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import source_of
from cosmos_ray.models.cosmos3.published import refuse_by_layout
from cosmos_ray.models.source import read_json
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, locate, remove_tree, write_atomically
from cosmos_ray.storage.copies import drafted

_DONE = ".complete"
Write = Callable[[Path], None]


@contextmanager
def with_start(
    recipe: Recipe, scratch: Path, progress: Progress, weights: bool
) -> Iterator[Recipe]:
    """Without `weights`, only its small files are made, in `scratch`."""
    model = recipe.model
    if not isinstance(model, GeneratorSettings) or not (
        maker := _maker(recipe, model, progress, weights)
    ):
        yield recipe
        return
    from cosmos_ray.checkpoint.origin import START_PREFIX  # it imports torch

    (digest, write), run = maker, locate(recipe.job.output_dir)
    target = run / f"{START_PREFIX}{digest[:12]}"
    new = not (target / _DONE).is_file()
    try:
        if new:
            progress.doing(f"making the starting model from {model.path}")
            target = target if weights else scratch / target.name
            _make(target, write, _DONE if weights else SKETCH)
        made = GeneratorSettings(path=str(target), family=model.family, reinit=model.reinit)
        yield recipe.model_copy(update={"model": made})
    except UserError:
        if new and weights:
            _remove_unused(target)
        raise


def _maker(
    recipe: Recipe, model: GeneratorSettings, progress: Progress, weights: bool
) -> tuple[str, Write] | None:
    """A digest of what is to be made, and how to write it."""
    from cosmos_ray.checkpoint import upstream

    model = model.model_copy(update={"path": exported(model.path, "model.path")})
    if not model.from_scratch and upstream.is_upstream(model.path):
        if (config := locate(model.path) / "config.json").is_file():
            refuse_by_layout(model.path, "model.path", {}, {}, read_json(config))
        digest = upstream.digest(model)
        if model.base:  # here the message can name it
            base = model.model_copy(update={"path": source_of(model.base, model.revision).path})
            check_codecs(recipe, base, fetch=False, key="model.base")
        return digest, partial(upstream.convert, model, progress=progress, weights=weights)
    for key in ("base", "use_ema_weights"):
        if not model.is_default(key):
            plain = f": {model.path} needs no converting"
            why = " with model.from_scratch" if model.from_scratch else plain
            raise UserError(f"model.{key} has no effect{why}.")
    if not model.from_scratch:
        return None
    from cosmos_ray.models.cosmos3 import scratch

    digest = scratch.digest(model, seed := recipe.rl.seed)
    check_codecs(recipe, model, weights)
    return digest, partial(scratch.write_random, model, seed=seed, weights=weights)


def _remove_unused(start: Place) -> None:
    """Unless a run has begun from it, and so has named it in its recipe."""
    with suppress(OSError, UserError):  # the refusal matters more
        recorded = start.parent / RESOLVED
        if not (recorded.is_file() and start.name.encode() in recorded.read_bytes()):
            (start / _DONE).unlink(missing_ok=True)  # first, so that no part passes for the whole
            remove_tree(start)


def _make(target: Place, write: Write, mark: str) -> None:
    try:
        with drafted(target) as draft:
            write(draft)
        write_atomically(target / mark, "")
    except OSError as error:
        raise UserError(f"job.output_dir: cannot write {target}: {error}") from None
