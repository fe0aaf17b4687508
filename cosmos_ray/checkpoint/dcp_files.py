"""DCP's files on any storage, each with a checksum of the bytes that were meant to be written."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash
from torch.distributed.checkpoint.filesystem import FileSystem

from cosmos_ray.storage import locate


class _Summing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self.digest, self._file, self._size = xxhash.xxh3_128(), file, 0
        self.failure: OSError | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        try:
            written = self._file.write(data)
        except OSError as error:
            self.failure = error
            raise
        self.digest.update(data)
        self._size += written
        return written


class Files(FileSystem):
    """Its paths are text, since DCP pickles one into the metadata."""

    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}  # by name

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        place = locate(path)
        with place.open(mode) as file:
            if "r" in mode:
                yield file
                return
            summing = _Summing(file)
            try:
                yield summing
            finally:
                if summing.failure:  # torch would report only an unexpected position
                    raise summing.failure
            if isinstance(place, Path):
                file.flush()
                os.fsync(file.fileno())
        self.checksums[place.name] = summing.digest.hexdigest()

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def rename(self, path: Any, new_path: Any) -> None:
        source, target = locate(path), locate(new_path)
        source.replace(target)  # type: ignore[arg-type]
        self.checksums[target.name] = self.checksums.pop(source.name)

    def mkdir(self, path: Any) -> None:
        locate(path).mkdir(parents=True, exist_ok=True)

    def exists(self, path: Any) -> bool:
        return locate(path).exists()

    def rm_file(self, path: Any) -> None:
        locate(path).unlink()
