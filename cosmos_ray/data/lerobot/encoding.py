"""An episode's arrays as LeRobot v3 describes and stores them."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow

from cosmos_ray.errors import UserError

COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_CRF, _KEY_FRAME_EVERY = 14, 4  # training seeks to single frames
_BT601, _LIMITED_RANGE = 6, 1  # in FFmpeg's numbering; a reader that ignores tags assumes these
_FLAGS = av.video.reformatter.Interpolation


def checked(frames: Mapping[str, np.ndarray], origin: str) -> dict[str, np.ndarray]:
    """In the types that are stored."""
    arrays = {name: _stored(name, np.asarray(values), origin) for name, values in frames.items()}
    if len({len(values) for values in arrays.values()}) != 1:
        lengths = {name: len(values) for name, values in arrays.items()}
        raise UserError(f"{origin}: its features must have one length, not {lengths}.")
    return arrays


def _stored(name: str, values: np.ndarray, origin: str) -> np.ndarray:
    if name in (*COUNTERS, "task") or not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"{origin}: a feature cannot be called {name!r:.80}. Rename it.")
    if values.size and values.dtype == np.uint8 and values.shape[3:] == (3,):
        return values
    if not values.size or values.ndim not in (1, 2) or values.dtype.kind not in "biuf":
        raise UserError(
            f"{origin}: {name} is {values.dtype} {list(values.shape)}. Give bytes [T, H, W, 3], or "
            "numbers [T, D] or [T], and at least one."
        )
    if not (sound := abs(values.astype(np.float64)) < 1e30).all():
        raise UserError(f"{origin}: {name} is not finite in its row {np.argwhere(~sound)[0, 0]}.")
    return values if values.ndim == 1 and values.dtype == bool else values.astype(np.float32)


def feature(dtype: str, shape: Sequence[int], fps: int) -> dict[str, Any]:
    """Its entry in `meta/info.json`."""
    if len(shape) != 3:
        return {"dtype": dtype, "shape": list(shape) or [1], "names": None}
    height, width, channels = shape
    film = {"height": height, "width": width, "codec": "h264", "pix_fmt": _format(height, width)}
    film |= {"fps": fps, "channels": channels, "g": _KEY_FRAME_EVERY, "crf": _CRF}
    info = {f"video.{key}": value for key, value in film.items()}
    return {
        "dtype": "video",
        "shape": list(shape),
        "names": ["height", "width", "channel"],
        "info": info | {"has_audio": False, "is_depth_map": False},
    }


def column(values: np.ndarray) -> Any:
    """LeRobot takes a row of one number for a scalar."""
    flat, width = pyarrow.array(values.ravel()), values[0].size
    return flat if width == 1 else pyarrow.FixedSizeListArray.from_arrays(flat, width)


def task_table(tasks: Sequence[str]) -> Any:
    """With the note by which pandas makes the words its index, as LeRobot needs them."""
    fields = pyarrow.schema({"task_index": pyarrow.int64(), "task": pyarrow.large_string()})
    kinds = ("task_index", "int64", "int64"), ("task", "unicode", "object")
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in kinds
    ]
    note = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
    return pyarrow.table([range(len(tasks)), tasks], fields.with_metadata({"pandas": note}))


def write_film(file: Path, frames: np.ndarray, fps: int) -> None:
    # With one thread, the result does not depend on the number of cores.
    options = {"crf": str(_CRF), "g": str(_KEY_FRAME_EVERY), "bf": "0", "threads": "1"}
    with av.open(str(file), "w", format="mp4", options={"movflags": "+faststart"}) as out:
        stream = out.add_stream("libx264", fps, options=options | {"preset": "veryfast"})
        codec, convert = stream.codec_context, av.video.reformatter.VideoReformatter().reformat
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = _format(*frames.shape[1:3])
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        for index, pixels in enumerate(frames):
            frame = convert(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format=codec.pix_fmt,
                dst_colorspace="ITU601",
                dst_color_range="MPEG",
                interpolation=_FLAGS.BILINEAR | _FLAGS.ACCURATE_RND,
            )
            frame.pts = index
            out.mux(stream.encode(frame))
        out.mux(stream.encode())


def _format(height: int, width: int) -> str:
    """Colour at half the resolution needs even sides."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"
