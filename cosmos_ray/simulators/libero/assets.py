"""LIBERO's meshes and textures, which its package leaves out."""

import os
from pathlib import Path

from cosmos_ray import hub
from cosmos_ray.errors import UserError

VARIABLE = "COSMOS_RAY_LIBERO_ASSETS"
DATA_SET = "lerobot/libero-assets"
_KEY = "simulator.args.assets"
_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)


def find_assets(given: str | os.PathLike[str] | None) -> Path:
    key, named = (_KEY, given) if given else (VARIABLE, os.environ.get(VARIABLE))
    folder = Path(str(named)).expanduser().absolute() if named else _download()
    for place in (folder, folder / "assets"):
        if all((place / name).is_dir() for name in _FOLDERS):
            return place
    raise UserError(
        f"{key if named else _KEY}: {folder} does not hold LIBERO's assets "
        f"({', '.join(_FOLDERS)}). Name a copy of the Hub's data set {DATA_SET}."
    )


def _download() -> Path:
    remedy = f"Or copy that data set here, and name its folder in {_KEY} or {VARIABLE}."
    try:
        return hub.download(DATA_SET, _KEY, repo_type="dataset")
    except UserError as error:
        raise UserError(f"{error} {remedy}") from error
    except ImportError as error:
        raise UserError(f"{_KEY}: install huggingface-hub to get {DATA_SET}. {remedy}") from error
