"""Where a row's control files are: in its columns, or beside its clip as in clip.depth.mp4."""

from collections.abc import Iterator
from typing import Any

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.controls import HINTS
from cosmos_ray.data.references import MEDIA_SUFFIXES
from cosmos_ray.storage import Place


def control_columns(settings: SceneData) -> dict[str, list[str]]:
    """The spellings for each control that is read from files."""
    read = [each for each in getattr(settings, "controls", ()) if not each.is_derived]
    alone = ["control_path"] * (len(read) == 1)  # Cosmos-Framework's rows have only one
    return {
        each.name: [each.column]
        if each.column
        else [each.name, f"{each.name}_path", f"{each.name}_video", *alone]
        for each in read
    }


def control_in(file_name: str) -> str | None:
    """The control that a file is named after."""
    words = file_name.lower().split(".")
    return words[-2] if len(words) > 2 and words[-2] in HINTS else None


def controls_beside(clip: Place, settings: SceneData) -> Iterator[tuple[str, Any]]:
    """Columns and their files, found without listing a folder that may be huge."""
    stem, _, own = clip.name.rpartition(".")
    for name, columns in control_columns(settings).items():
        files = (clip.parent / f"{stem}.{name}.{end}" for end in (own, *MEDIA_SUFFIXES))
        if found := next((file for file in files if file.is_file()), None):
            yield columns[0], str(found)
