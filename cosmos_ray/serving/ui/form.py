"""From the page's fields to a request, and from a job's status to what the page shows."""

import base64
import html
import json
import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.inference.samples.schema import ACTION_MODES, IMAGE_MODES, VIDEO_MODES
from cosmos_ray.serving.catalog import Served

FILES = ("vision_path", "sound_path", "action_path")
_PREVIEW_BYTES = 8 * 2**20


def modes_of(model: Served) -> list[str]:
    config, modes = model.setup.card.transformer, list[str]()
    if "generate" in model.endpoints:
        modes += [*IMAGE_MODES, *VIDEO_MODES[: None if config["sound_gen"] else -1]]
        modes += ACTION_MODES if config["action_gen"] else ()
    return modes + ["reasoner"] * ("chat" in model.endpoints)


def fields_of(mode: str) -> set[str]:
    """Those that have an effect in it."""
    fields = {"prompt", "seed", *["vision_path"] * (not mode.startswith("text"))}
    if mode == "reasoner":
        return fields | {"max_new_tokens"}
    fields |= {"num_steps", "guidance"}
    if mode in ACTION_MODES:
        given = "action_path" if mode == "forward_dynamics" else "raw_action_dim"
        return fields | {"domain_name", "action_chunk_size", given}
    fields |= {"resolution", "aspect_ratio", *["num_frames"] * (mode in VIDEO_MODES)}
    return fields | {*["sound_path"] * mode.startswith("audio")}


def request_of(model: str, mode: str, values: Mapping[str, Any], more: str) -> dict[str, Any]:
    try:
        others = json.loads(more.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise UserError(f"More fields: this is not JSON: {error}") from None
    if not isinstance(others, dict):
        raise UserError('More fields: write an object, such as {"fps": 24}.')
    filled = {key: values[key] for key in fields_of(mode) if values.get(key) not in (None, "")}
    return filled | others | {"model": model, "model_mode": mode}


def preview_of(upload: str | None) -> str:
    """The browser decodes it, so a bad file costs the server nothing."""
    if not upload or Path(upload).stat().st_size > _PREVIEW_BYTES:
        return ""
    kind = mimetypes.guess_type(Path(upload).name)[0] or ""
    tags = {"image": '<img {} alt="Your upload">', "video": "<video {} controls muted></video>"}
    if not (tag := tags.get(kind.split("/")[0])):
        return ""
    source = f"data:{kind};base64,{base64.b64encode(Path(upload).read_bytes()).decode()}"
    return tag.format(f'src="{source}" style="max-height: 220px"')


def progress_of(job: Mapping[str, Any]) -> str:
    words = {"queued": "Waiting for a replica", "running": "Starting", "cancelled": "Cancelled"}
    words |= {"succeeded": "Done"}
    text = job["error"]["message"] if job["error"] else words[job["status"]]
    if job["status"] == "running" and job["steps"]:
        text = f"Step {job['step']} of {job['steps']}"
    notes = "".join(f"<br><small>{html.escape(each)}</small>" for each in job.get("warnings", ()))
    value = f' value="{done}"' if (done := job.get("progress")) else ""
    shown = job["status"] in ("queued", "running")
    bar = f'<progress{value} style="width: 100%"></progress>' * shown
    return f'{bar}<p role="status">{html.escape(text)}{notes}</p>'


def media_of(result: Mapping[str, Any]) -> str:
    tags = {
        "jpg": '<img src="{}" alt="The generated image" style="width: 100%">',
        "mp4": '<video src="{}" controls autoplay loop muted style="width: 100%"></video>',
    }
    files = [file for output in result["outputs"] for file in output["files"]]
    return "".join(
        tags.get(file.rpartition(".")[2], "").format(html.escape(f"../outputs/{file}"))
        for file in files
    )
