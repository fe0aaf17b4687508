"""The folder of a run with stages: each stage is a run of its own inside it."""

from cosmos_ray.storage import Place

STAGES, LAST_STAGE = "stages", "last_stage.txt"


def has_stages(folder: Place) -> bool:
    return (folder / LAST_STAGE).is_file()


def last_stage(folder: Place) -> Place:
    """A run with stages stands for its last one. Any other folder stands for itself."""
    if not has_stages(folder):
        return folder
    return folder / STAGES / (folder / LAST_STAGE).read_bytes().decode(errors="replace").strip()


def whole_run(folder: Place) -> Place:
    """The run that `folder` is a stage of, or else `folder`."""
    top = folder.parent.parent
    return top if folder.parent.name == STAGES and has_stages(top) else folder
