"""Read a recipe's file, and have Hydra read the files that it extends in the same way."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from cosmos_ray.config.extent import check_extent
from cosmos_ray.config.yaml_text import documents_in
from cosmos_ray.errors import UserError
from cosmos_ray.storage.text import read_text

MAX_RECIPE_CHARACTERS = 2**20
MAX_RECIPE_VALUES = 10_000
MAX_RECIPE_DEPTH = 16
SUFFIXES = (".yaml", ".yml")
_PACKAGE = re.compile(r"(?:\s*#\s*@.*\n)*?\s*#\s*@package +(\S+)")  # in Hydra's header


def read_toml(path: Path) -> dict[str, Any]:
    return _tree(path, read_text(path, MAX_RECIPE_CHARACTERS), tomllib.loads)


def read_yaml(path: Path) -> DictConfig:
    return OmegaConf.create(_tree(path, read_text(path, MAX_RECIPE_CHARACTERS), _sections))


def search_path(*folders: Path) -> list[str]:
    Plugins.instance().register(_Folder)
    return [f"{_Folder.scheme()}://{folder}" for folder in folders]


def _tree(path: Path, text: str, parse: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    try:
        check_extent(tree := parse(text), MAX_RECIPE_VALUES, MAX_RECIPE_DEPTH)
    except RecursionError:
        raise UserError(f"{path}: nested deeper than {MAX_RECIPE_DEPTH} levels.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return tree


def _sections(text: str) -> dict[str, Any]:
    tree, *others = documents_in(text) or [{}]
    if others or not isinstance(tree, dict):
        raise ValueError("a recipe is a YAML mapping of sections, such as `model:` and `data:`")
    return tree


class _Folder(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "recipes"

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._files(config_path)[0]
        text = read_text(file, MAX_RECIPE_CHARACTERS)
        header = {"package": found[1] if (found := _PACKAGE.match(text)) else None}
        config = OmegaConf.create(_tree(file, text, _sections))
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def _files(self, name: str) -> list[Path]:
        names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
        return [file for each in names if (file := Path(self.path, each)).is_file()]

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = sorted(Path(self.path, config_path).iterdir())
        groups = [each.name for each in entries if each.is_dir()]
        options = [each.stem for each in entries if each.suffix in SUFFIXES]
        by_kind = {ObjectType.GROUP: groups, ObjectType.CONFIG: options, None: groups + options}
        return by_kind[results_filter]
