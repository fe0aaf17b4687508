"""Load what a setting names: `path/to/file.py:name`, `package.module:name` or `package.name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.storage.workdir import on_this_node

_USER = "_user_file"
_folders: list[str] = []


def anchor(reference: str) -> str:
    """The same reference, valid from any working directory."""
    source, _, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{on_this_node(str(Path(source).expanduser().resolve()))}:{name}"


def load_object(reference: str, key: str) -> Any:
    """Import the object that the setting `key` refers to."""
    source, _, name = anchor(reference).rpartition(":" if ":" in reference else ".")
    if not source or reference.endswith(".py"):
        raise UserError(f"{key}: write {reference} as FILE.py:NAME or MODULE:NAME.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UserError(f"{key}: there is no file {source}.")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise UserError(f"{key}: importing {source} failed: {describe_failure(error)}") from error
    if not hasattr(module, name):
        raise UserError(f"{key}: {source} defines no {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def loaded_files() -> list[ModuleType]:
    """The modules that were loaded from files, which no other process can import by name."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(_USER)]


def user_folders() -> list[str]:
    """Where those files' sibling modules are."""
    return list(_folders)


def search_in(folders: Iterable[str]) -> None:
    for folder in map(on_this_node, folders):
        if folder not in _folders:
            _folders.append(folder)
            sys.path.append(folder)


def describe_failure(error: BaseException) -> str:
    """One line for an error in a user's code, with the place that raised it."""
    text = f"{type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "importlib" not in frame.filename
        and not Path(frame.filename).is_relative_to(Path(__file__).parent)
    ]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return f"{text} ({own[-1].filename}, line {own[-1].lineno})" if own else text


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Around a user's code. Its own `UserError` passes as it is."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {describe_failure(error)}") from error


_LIBRARIES = (sys.prefix + "/lib", sys.base_prefix + "/lib")


def _import_file(path: Path) -> ModuleType:
    # Named by its whole path, so that a user's `math.py` or two `reward.py` shadow nothing.
    name = _USER + "".join(c if c.isalnum() else "_" for c in str(path.with_suffix("")))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        search_in([str(path.parent)])
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
