"""Write a safetensors file as its tensors come. The library's own writer needs them all at once."""

import json
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

Named = Iterator[tuple[str, Tensor]]

_WORD = 8  # bytes of the header's length, and of the widest value
_ENTRY_BYTES = 256  # in the header, for a tensor's type, shape and place


def write_weights(path: Path, keys: Collection[str], tensors: Iterable[tuple[str, Tensor]]) -> int:
    """`keys` are the names to come, in any order. Returns the bytes of all tensors."""
    # The header is first in the file and known last. The format lets spaces fill its spare room.
    room = len(json.dumps(list(keys))) + _ENTRY_BYTES * (len(keys) + 1)
    room += -room % _WORD
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.seek(_WORD + room)
        for key, tensor in _aligned(tensors):
            place = [size, size := size + tensor.nbytes]
            header[key] = {
                "dtype": _code(tensor.dtype),
                "shape": tensor.shape,
                "data_offsets": place,
            }
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= room
        file.seek(0)
        file.write(room.to_bytes(_WORD, "little") + text.ljust(room))
    return size


def _aligned(tensors: Iterable[tuple[str, Tensor]]) -> Named:
    """Readers map values in place, and the format has no gaps. So the few odd sizes go last."""
    odd = []
    for key, tensor in tensors:
        if tensor.nbytes % _WORD:
            odd.append((key, tensor.clone()))  # a view would keep all that it is a part of
        else:
            yield key, tensor
    yield from sorted(odd, key=lambda pair: -pair[1].itemsize)


@cache
def _code(dtype: torch.dtype) -> str:
    """What the format calls a type, as its library says."""
    ((_, entry),) = safetensors.deserialize(
        safetensors.torch.save({"": torch.empty(1, dtype=dtype)})
    )
    return str(entry["dtype"])
