"""Sharded tensors to and from DCP. Only tensors are stored, and reading them runs no code."""

import pickle
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from cosmos_ray.checkpoint.dcp_files import Files
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.parallel.world import World
from cosmos_ray.storage import Place

PendingSave = Future[dict[str, str]]

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {n for n, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "pathlib": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class _Ignored:
    """Stands in for an object of any other class, and keeps nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = __init__


class _ForeignUnpickler(_MetadataUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = name in _METADATA_CLASSES.get(module, ())
        return super().find_class(module, name) if allowed else _Ignored


class TensorReader(dcp.FileSystemReader):
    """Of a `foreign` checkpoint, it passes over whatever is no tensor."""

    def __init__(self, folder: Place, foreign: bool = False) -> None:
        super().__init__(".")
        self.fs, self.path, self._folder, self._foreign = Files(), str(folder), folder, foreign

    def load(self, state: dict[str, Tensor], world: World | None = None) -> None:
        """Fill `state` in place: each rank its shards, or with no `world` this process alone."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(
                    state,
                    storage_reader=self,
                    process_group=world.storage_group if world else None,
                    no_dist=world is None,
                )
        except CheckpointException as error:
            raise UserError(f"Cannot load {self._folder}: {_first_cause(error)}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    @cached_property
    def _metadata(self) -> Metadata:
        """DCP asks for it in each load, and it lists every rank's part of every tensor."""
        path = self._folder / ".metadata"
        try:
            with path.open("rb") as file:
                metadata = (_ForeignUnpickler if self._foreign else _MetadataUnpickler)(file).load()
            entries = metadata.state_dict_metadata.items()
        except OSError:
            raise
        except Exception as error:  # noqa: BLE001  # a damaged pickle can raise anything
            raise UserError(f"{path} is not the metadata of plain tensors: {error}.") from None
        tensors = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}
        if self._foreign:
            return Metadata({**tensors}, storage_data=metadata.storage_data)
        if len(tensors) < len(entries):
            raise UserError(f"{path} is not the metadata of plain tensors.")
        return metadata


def save_tensors(state: dict[str, Tensor], folder: Place, world: World) -> PendingSave:
    """Returns once the state is copied. The future gives the checksums of this rank's files."""
    files, writer = Files(), dcp.FileSystemWriter(".", sync_files=False)
    writer.fs, writer.path = files, str(folder)
    writing: Any = dcp.async_save(state, storage_writer=writer, process_group=world.storage_group)

    def finish() -> dict[str, str]:
        try:
            writing.result()
        except CheckpointException as error:  # a BaseException, which would end the actor
            raise RunError(f"Writing {folder} failed: {_first_cause(error)}") from None
        return files.checksums

    background = ThreadPoolExecutor(max_workers=1)
    pending = background.submit(finish)
    background.shutdown(wait=False)
    return pending


def load_tensors(
    state: dict[str, Tensor], folder: Place, world: World | None = None, foreign: bool = False
) -> None:
    TensorReader(folder, foreign).load(state, world)


def _first_cause(error: CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]
