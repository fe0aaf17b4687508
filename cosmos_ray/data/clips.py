"""A generator's row: a caption, alone or with its picture or video, or with two of them."""

import json
import math
from collections import Counter
from typing import Any

from cosmos_ray.config.clips import ClipData, ClipPairData, SceneData
from cosmos_ray.data.columns import WINDOWS, BadRow, Row, caption_columns, parse_cell, plain
from cosmos_ray.data.controls import control_columns
from cosmos_ray.data.references import locate, media_kind
from cosmos_ray.data.turns import as_list, as_text

Part = dict[str, Any]

_OTHER_NAMES = {
    "video_column": ("videos", "vision_path", "video_path"),
    "image_column": ("images", "image_path", "file_name"),
    "chosen_column": ("winner_image", "winner", "chosen"),
    "rejected_column": ("loser_image", "loser", "rejected"),
}
_AS_TEXT = {"caption_json": dict, "captions": list}  # what these hold, even in a CSV cell
_IN_TAR = {"chosen_column": "win", "rejected_column": "lose"}


def media_columns(settings: SceneData, *keys: str) -> list[str]:
    """The spellings for these settings, or for all. A column that one names hides the others."""
    present = [key for key in keys or _OTHER_NAMES if key in type(settings).model_fields]
    on = [key for key in present if getattr(settings, key)]
    named = [getattr(settings, key) for key in on if not settings.is_default(key)]
    usual = [name for key in on for name in (getattr(settings, key), *_OTHER_NAMES[key])]
    return named if len(named) == 1 and keys else named + usual


class ClipRows:
    """For the rows of one file. `dropped` counts what the settings leave out, by its reason."""

    def __init__(self, settings: SceneData, root: str, tar: str, dropped: Counter[str]) -> None:
        self._settings, self._root, self._tar, self._dropped = settings, root, tar, dropped
        self._captions = caption_columns(settings)
        one: list[tuple[str, ...]] = [("video_column", "image_column")]
        pair: list[tuple[str, ...]] = [(key,) for key in _IN_TAR]
        each = [[], one, pair][settings.clips]
        self._columns = {keys: media_columns(settings, *keys) for keys in each}
        self._controls = control_columns(settings)

    def read(self, row: Row) -> tuple[str, list[Part]] | None:
        """The first caption and the clips, each with its `identity`; None if it is left out."""
        if not (windows := self._windows(row)):
            return None
        clips = [self._clip(row, keys) for keys in self._columns]
        if len(clips) == 2 and clips[0]["identity"] == clips[1]["identity"]:
            raise BadRow(
                "the winner and the loser are the same. Remove the row, or drop such rows with "
                "data.transform."
            )
        if clips and (len(windows) > 1 or "start" in windows[0]):
            clips[0]["windows"] = windows
        if self._controls:
            clips[0]["controls"] = {name: self._control(row, name) for name in self._controls}
        return windows[0]["caption"], clips

    def _windows(self, row: Row) -> list[Part]:
        settings = self._settings
        if (listed := row.get(WINDOWS)) is None or isinstance(settings, ClipPairData):
            return [{"caption": caption} for caption in self._captions_in(row)]
        listed = [] if (listed := parse_cell(listed)) == {} else as_list(listed)
        if not all(isinstance(window, dict) for window in listed):
            raise BadRow(f"`{WINDOWS}` must be a list of objects, not {listed!r:.80}.")
        windows = [each for window in listed for each in self._window(Row(window))]
        if not windows:
            self._dropped["clips without windows"] += 1
        if not windows or not isinstance(settings, ClipData):
            return windows
        if (limit := settings.max_duration_s) and _number(row, "duration", 0) > limit:
            self._dropped[f"clips over data.max_duration_s={limit:g}"] += 1
            return []
        least = settings.min_window_frames or 1
        kept = [window for window in windows if window["end"] - window["start"] + 1 >= least]
        if len(kept) < len(windows):
            reason = f"windows under data.min_window_frames={least}"
            self._dropped[reason] += len(windows) - len(kept)
            self._dropped["clips with only such windows"] += not kept
        return kept

    def _window(self, window: Row) -> list[Part]:
        start = _whole(window, "start_frame", 0)
        frames = {"start": start, "end": _whole(window, "end_frame", start), "step": 1}
        if window.get("temporal_interval") is not None:
            frames["step"] = _whole(window, "temporal_interval", 1)
        return [frames | {"caption": caption} for caption in self._captions_in(window)]

    def _captions_in(self, row: Row) -> list[str]:
        """A list holds several to choose from."""
        for name in self._captions:
            value = row.get(name)
            if name in _AS_TEXT and isinstance(parsed := parse_cell(value), _AS_TEXT[name]):
                value = parsed
            if value is not None and value not in ({}, []):
                return [_caption(each) for each in as_list(plain(value))]
        blank = next(filter(row.has, self._captions), self._settings.prompt_column)
        raise row.lacks(blank, "data.prompt_column")

    def _clip(self, row: Row, keys: tuple[str, ...]) -> Part:
        columns, side = self._columns[keys], _IN_TAR.get(keys[0])
        name = next((name for name in columns if row.get(name) not in (None, [])), "")
        if side and row.get(f"{side}_offset") is not None:
            where = {what: _whole(row, f"{side}_{what}", 0) for what in ("offset", "length")}
            sources: list[Any] = [{"path": row.get("tar_path") or self._tar} | where]
        elif name:
            sources = as_list(parse_cell(row.get(name)))
        else:
            raise row.lacks(next(iter(columns), "video"), " or ".join(f"data.{k}" for k in keys))
        if len(sources) != 1:
            raise BadRow(f"`{name}` must be one picture or video, not {len(sources)}.")
        # The kind only words messages: the file's content decides how it is read.
        written = sources[0].get("path") if isinstance(sources[0], dict) else sources[0]
        kind = None if isinstance(written, bytes) else media_kind(str(written).strip())
        kind = kind or ("image" if "image" in name else "video")
        fields, identity = locate(sources[0], kind, self._root)
        return {"type": kind, "identity": identity} | fields

    def _control(self, row: Row, name: str) -> Part:
        columns, kind = self._controls[name], f"{name} control"
        source = parse_cell(row.get(*columns))
        if isinstance(source, list) and len(source) < 2:
            source = next(iter(source), None)
        if isinstance(source, dict) and "control_path" in source:  # as a sample has it
            source = source["control_path"]
        if source is None:
            remedy = f"its column in data.controls. Beside a clip, name the file CLIP.{name}.mp4"
            raise row.lacks(next(filter(row.has, columns), columns[0]), remedy)
        fields, identity = locate(source, kind, self._root)
        return {"type": kind, "identity": identity} | fields


def _caption(value: Any) -> str:
    if isinstance(value, dict) and not value.keys() & {"role", "from"}:
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(text := as_text(value), str) or not text.strip():
        raise BadRow(f"a caption must be text or a JSON object, not {value!r:.80}.")
    return text.strip()


def _number(row: Row, name: str, least: int) -> float:
    """A CSV file has it as text."""
    try:
        if isinstance(value := row.get(name), bool) or not least <= float(value) < math.inf:
            raise ValueError
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"`{name}` must be a number of at least {least}, not {value!r:.80}.") from None


def _whole(row: Row, name: str, least: int) -> int:
    if not (number := _number(row, name, least)).is_integer():
        raise BadRow(f"`{name}` must be a whole number, not {number}.")
    return int(number)
