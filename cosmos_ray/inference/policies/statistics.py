"""From a file of action statistics, as Cosmos-Framework saves it, to an offset and a scale."""

from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.inference.samples.files import entries_in
from cosmos_ray.inference.samples.layers import named_file

_STATISTICS = {  # by normalisation: the block of a statistics file, and the two lists in it
    "meanstd": ("global", "mean", "std"),
    "minmax": ("global", "min", "max"),
    "quantile": ("global", "q01", "q99"),
    "quantile_rot": ("global_raw", "q01", "q99"),
}


def document_in(path: str, flag: str) -> dict[str, Any]:
    try:
        first, *others = entries_in(named_file(path, flag))
    except UserError as error:
        raise UserError(str(error).replace("sample", "policy")) from None
    if others:
        raise UserError(f"{flag}: {path} holds more than one object.")
    return first.values


def method_in(conventions: dict[str, Any]) -> str:
    return str(conventions.get("action_normalization", "auto")).strip().lower()


def with_statistics(conventions: dict[str, Any]) -> dict[str, Any]:
    method, numbers = method_in(conventions), conventions.get("action_scale")
    if not isinstance(path := conventions.get("action_stats_path"), str):
        if method == "none" and numbers:
            raise UserError("policy.action_scale: action_normalization is none. Remove one.")
        if method in _STATISTICS and not numbers:
            raise UserError(
                f"This policy's actions are normalised ({method}), and it has no statistics for "
                "that. Give --action-stats-path, or --action-normalization none."
            )
        if method == "auto":
            method = "meanstd" if numbers else "none"
        return conventions | {"action_normalization": method}
    if method not in ("auto", *_STATISTICS):
        return conventions | {"action_normalization": method, "action_stats_path": None}
    document = document_in(path, "--action-stats-path")
    if method == "auto":
        usual = document.get("global", document)
        method = "meanstd" if isinstance(usual, dict) and "mean" in usual else "minmax"
    offset, scale = _offset_and_scale(document, method, path)
    found = {"action_offset": offset, "action_scale": scale, "action_normalization": method}
    return {"raw_action_dim": len(scale)} | conventions | found


def _offset_and_scale(document: dict[str, Any], method: str, path: str) -> tuple[Any, Any]:
    block, *names = _STATISTICS[method]
    try:
        lists = [list(map(float, document.get(block, document)[name])) for name in names]
        pairs = list(zip(*lists, strict=True))
        if method != "meanstd":
            pairs = [((low + high) / 2, (high - low) / 2) for low, high in pairs]
        offset, scale = zip(*pairs, strict=True)
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"--action-stats-path: {method} needs two lists of one length, {' and '.join(names)}, "
            f"under {block} in {path}."
        ) from None
    if min(scale) < 0:
        raise UserError(f"--action-stats-path: {' and '.join(names)} give a negative scale.")
    return offset, scale
