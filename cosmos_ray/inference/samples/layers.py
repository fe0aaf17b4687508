"""One source of a sample's fields (flags, its file, a defaults file), made ready to merge."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from cosmos_ray.config.controls import HINTS
from cosmos_ray.config.validate import explain_value
from cosmos_ray.data.json_files import parse_json
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference.inputs import is_url, located
from cosmos_ray.inference.samples.schema import MAX_PROMPT_CHARACTERS, BlurHint, Sample
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.text import read_text, suffix_of

Layer = dict[str, Any]
Find = Callable[[str, Place, str], str]  # as `located`, which a server restricts

GOLDEN_PATHS = ("golden_vision_path", "golden_action_path")
_TEXT_FILES = {"prompt_path": "prompt", "negative_prompt_file": "negative_prompt"}
_REFUSED = {
    "pickle_file": "unpickling a file runs any code that is in it",
    "tensors_file": "it holds a batch in Cosmos-Framework's inner format",
}


def layer_of(values: Mapping[str, Any], folder: Place, find: Find = located) -> Layer:
    """Without nulls, with paths that hold from anywhere, and with prompt files read."""
    layer = _tidy(values, folder, find)
    if layer.pop("native_prompt_upsampling", False) is True:  # in Cosmos-Framework's resolved files
        layer["prompt_upsampling"] = True
    for key in layer.keys() & _REFUSED:
        raise UserError(f"{key} is refused: {_REFUSED[key]}. Use prompt, vision_path and so on.")
    for key, target in _TEXT_FILES.items():
        if isinstance(layer.get(key), str) and layer.get(target) is None:
            layer[target] = _prompt_in(named_file(layer[key], key))
            if target == "prompt" and not layer[target]:
                raise UserError(f"{key}: {layer[key]} is empty. Write the prompt in it.")
    return layer


def merged(*layers: Layer) -> Layer:
    """Later ones win. Objects merge at any depth."""
    whole: Layer = {}
    for key, value in (item for layer in layers for item in layer.items()):
        both = isinstance(value, dict) and isinstance(whole.get(key), dict)
        whole[key] = merged(whole[key], value) if both and not key.endswith("prompt") else value
    return whole


def validated(values: Layer) -> Sample:
    try:
        return Sample.model_validate(values)
    except ValidationError as error:
        raise UserError(" ".join(map(_explained, error.errors()[:5]))) from None


def named_file(path: str, key: str) -> Place:
    if is_url(path):
        raise UserError(f"{key}: only media may be http(s) URLs. Download the file.")
    if not (file := locate(path, key)).is_file():
        raise UserError(f"{key}: there is no file {file}.")
    return file


def field_named(written: Any) -> str:
    return re.sub(r"[-\s]+", "_", str(written).strip().lower())


def _tidy(values: Mapping[str, Any], folder: Place, find: Find) -> Layer:
    layer: Layer = {}
    for written, value in values.items():
        key = field_named(written)
        is_path = key.endswith(("_path", "_file"))
        if (
            value is None
            or (value == "" and (is_path or key == "domain_name"))
            or (value is False and key in HINTS)
        ):
            continue
        if key in layer:
            raise UserError(f"{key} is given twice.")
        if key in HINTS and (value is True or isinstance(value, dict)):
            value = {} if value is True else _tidy(value, folder, find)
        elif is_path and isinstance(value, str) and key not in _REFUSED:
            value = find(value, folder, key)
        elif key == "extra" and isinstance(value, dict):  # `eval` may read these from anywhere
            paths = {k: v for k in GOLDEN_PATHS if isinstance(v := value.get(k), str) and v}
            value = value | {k: find(v, folder, f"extra.{k}") for k, v in paths.items()}
        layer[key] = value
    return layer


def _prompt_in(file: Place) -> str:
    text = read_text(file, 8 * MAX_PROMPT_CHARACTERS).strip()
    if suffix_of(file) != ".json":
        return text
    caption = parse_json(text, str(file))
    return caption if isinstance(caption, str) else json.dumps(caption)


def _explained(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return explain_value(key, problem)
    inside = {"edge.preset_edge_threshold", *(f"blur.{name}" for name in BlurHint.model_fields)}
    inside |= {f"{hint}.control_path" for hint in HINTS}
    hint = did_you_mean(key, [*Sample.model_fields, *inside]) or " Keep your own under extra."
    return f"{key}: no such field.{hint}"
