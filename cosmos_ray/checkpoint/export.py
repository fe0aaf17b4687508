"""From a checkpoint to safetensors in the model's own layout, one file in memory at a time."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from cosmos_ray.checkpoint.store import EXPORT_RECORD, Checkpoint
from cosmos_ray.checkpoint.tensors import TensorReader, load_tensors
from cosmos_ray.storage import write_atomically

MAX_FILE_BYTES = 2 * 2**30
_PREFIX = "model."


def export(checkpoint: Checkpoint, target: Path, precision: str | None = None) -> None:
    """Fill `target` once all is written. Of what it held, only an earlier export's files go."""
    precision = precision or checkpoint.manifest.precision
    source, draft = checkpoint.folder / "trainer", target / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(source / "assets", draft)
    try:
        config = json.loads((draft / "config.json").read_bytes())
        (draft / "config.json").write_text(json.dumps(config | {"dtype": precision}, indent=2))
        _write_weights(source, draft, getattr(torch, precision))
        # The record comes last, so an export without one is known to be incomplete.
        for old in (target / EXPORT_RECORD, *target.glob("model*.safetensors*")):
            old.unlink(missing_ok=True)
        for file in [path for path in draft.rglob("*") if path.is_file()]:
            placed = target / file.relative_to(draft)
            placed.parent.mkdir(parents=True, exist_ok=True)
            file.replace(placed)
        write_atomically(target / EXPORT_RECORD, json.dumps({"step": checkpoint.manifest.step}))
    finally:
        shutil.rmtree(draft)


def _write_weights(source: Path, folder: Path, dtype: torch.dtype) -> None:
    stored: dict[str, Any] = TensorReader(source).read_metadata().state_dict_metadata
    files: list[dict[str, torch.Tensor]] = []
    room = 0
    for key in sorted(key for key in stored if key.startswith(_PREFIX)):
        kind = stored[key].properties.dtype
        plan = torch.empty(
            stored[key].size, dtype=dtype if kind.is_floating_point else kind, device="meta"
        )
        if plan.nbytes > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][key] = plan
        room -= plan.nbytes

    file_of: dict[str, str] = {}
    for number, planned in enumerate(files, 1):
        name = f"model-{number:05d}-of-{len(files):05d}" if len(files) > 1 else "model"
        tensors = {key: torch.empty_like(plan, device="cpu") for key, plan in planned.items()}
        load_tensors(tensors, source)
        tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}
        save_file(tensors, folder / f"{name}.safetensors", metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / f"{name}.safetensors")  # not owner-only
        file_of |= dict.fromkeys(tensors, f"{name}.safetensors")
    if len(files) > 1:
        total = sum(plan.nbytes for planned in files for plan in planned.values())
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
