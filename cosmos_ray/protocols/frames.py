"""OpenPI's frames: msgpack, with arrays."""

from typing import Any

import msgpack
import numpy as np

from cosmos_ray.errors import UserError


def packed(value: Any) -> bytes:
    def as_map(array: np.ndarray) -> dict[bytes, Any]:
        about = {b"__ndarray__": True, b"dtype": array.dtype.str, b"shape": array.shape}
        return about | {b"data": array.tobytes()}

    return msgpack.packb(value, default=as_map)


def unpacked(data: bytes) -> dict[str, Any]:
    try:
        sent = msgpack.unpackb(data, object_hook=_as_array)
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError):
        sent = None
    if not isinstance(sent, dict):
        raise UserError("Send a binary frame with a msgpack map, and arrays as OpenPI packs them.")
    return sent


def _as_array(found: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in found:
        return found[b"data"]
    if b"__ndarray__" not in found:
        return found
    if (dtype := np.dtype(found[b"dtype"])).kind not in "biufSU":
        raise TypeError(dtype)
    return np.frombuffer(found[b"data"], dtype).reshape(found[b"shape"])
