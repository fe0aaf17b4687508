"""Where Cosmos-Framework keeps a checkpoint's weights."""

from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, locate, names_in

LATEST = "latest_checkpoint.txt"


def is_their_run(run: Place) -> bool:
    """A run of ours has the same pointer and iterations, but names their folders after roles."""
    folder = run / "checkpoints"
    return any((folder / name / "model").is_dir() for name in names_in(folder))


def dcp_folder(path: str, key: str) -> Place | None:
    """Of a run's newest iteration, of one iteration, or of a converted model."""
    place = locate(path, key)
    for folder in (place, place / "checkpoints"):
        if (folder / LATEST).is_file():
            with (folder / LATEST).open("rb") as file:
                name = file.read(256).decode("utf-8-sig", "replace").strip()
            listed = name in names_in(folder)
            if listed and (folder / name / "manifest.json").is_file():
                return None  # a run of ours
            if not (listed and (folder / name / "model/.metadata").is_file()):
                raise UserError(
                    f"{key}: {folder / LATEST} names {name!r}, which has no model/.metadata. "
                    "Name the folder of a whole iteration."
                )
            return folder / name / "model"
    return next((f for f in (place, place / "model") if (f / ".metadata").is_file()), None)
