"""The rows of a labelled file, in the formats that training reads, as reasoner samples."""

import re
from typing import Any

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.examples import read_checked
from cosmos_ray.data.manifest import MANIFEST
from cosmos_ray.errors import UserError
from cosmos_ray.inference.samples.files import Entry
from cosmos_ray.inference.samples.layers import named_file
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.protocols.batch import Example, as_turns, text_of
from cosmos_ray.storage import locate

KEY = "--labelled"


def labelled_entries(path: str, progress: Progress) -> list[Entry]:
    place = locate(path, KEY)
    file = named_file(str(place / MANIFEST if place.is_dir() else place), KEY)
    stem = (file.parent.name if file.name == MANIFEST else file.name.partition(".")[0]) or "row"
    try:
        examples = [each.example for each in read_checked(file, DataSettings(path=str(file)))]
    except UserError as error:  # some of whose remedies are a recipe's settings
        raise UserError(re.sub(r",? or set data\..*", ".", str(error))) from None
    if not examples:
        raise UserError(f"{KEY}: {file} holds no row.")
    entries = [
        Entry(_fields(each), each.origin, file.parent, f"{stem}_{row}")
        for row, each in enumerate(examples)
    ]
    if moved := [each.origin for each in examples if _shows_media_late(each)]:
        where = first_and_more(moved)
        progress.say(f"warning: {where}: the image or video is moved before the text.")
    return entries


def label_of(example: Example) -> Any:
    label = example.reference
    if isinstance(label, list) and label and isinstance(label[-1], dict) and "content" in label[-1]:
        return text_of(label[-1])  # a completion that is written as a chat
    return label


def _fields(example: Example) -> dict[str, Any]:
    turns = as_turns(example.prompt, "user")
    system = turns[:1] if turns[0]["role"] in ("system", "developer") else []
    parts = [part for t in turns if not isinstance(t["content"], str) for part in t["content"]]
    media = [part for part in parts if part["type"] != "text"]
    beyond = {
        "tools": example.tools,
        "earlier turns": [turn["role"] for turn in turns[len(system) :]] != ["user"],
        "several images or videos": len(media) > 1,
        "media that is not a file of its own": any(set(p) != {"type", "path"} for p in media),
    }
    if refused := [what for what, found in beyond.items() if found]:
        raise UserError(
            f"{example.origin}: a reasoner sample cannot hold {' or '.join(refused)}. It has one "
            "question, and may have a system prompt and one image or video file."
        )
    if (label := label_of(example)) is None:
        raise UserError(f"{example.origin}: it has no label. Add `answer` or an assistant's turn.")
    return {
        "model_mode": "reasoner",
        "system_prompt": text_of(system[0]) if system else None,
        "prompt": example.question,
        "vision_path": media[0]["path"] if media else None,
        "extra": {"answer": label},
    }


def _shows_media_late(example: Example) -> bool:
    content = as_turns(example.prompt, "user")[-1]["content"]
    return not isinstance(content, str) and content[0]["type"] == "text"
