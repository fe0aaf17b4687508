"""Find the caption in what a model wrote."""

import json
import re
from typing import Any

from cosmos_ray.errors import RunError
from cosmos_ray.models.cosmos3.captions import DECODER, as_caption

_THOUGHT_END = re.compile(r"</think(?:ing)?>")
_LANDMARK = re.compile(r"</?think(?:ing)?>|\{(?![\w ]*\})")  # {words} are prose
_CLOSED_EARLY = re.compile(r'\s*,\s*"')


def is_upsampled(prompt: str) -> bool:
    return as_caption(prompt) is not None


def cleaned(reply: str) -> str:
    """Serialized as the training captions were: on one line, and in ASCII."""
    return json.dumps(caption_in(reply))


def caption_in(reply: str) -> dict[str, Any]:
    caption = max(_objects_after_thinking(reply), key=lambda found: len(str(found)), default={})
    caption.pop("scene_imagination", None)  # the model's notes to itself
    if not any(caption.values()):
        raise RunError(
            f"The upsampler's reply holds no complete JSON caption. It begins {reply[:200]!r}. "
            "Allow it more tokens, or try another seed or model."
        )
    return caption


def negative_prompt_in(reply: str) -> str:
    answer = _THOUGHT_END.split(reply)[-1]
    found = re.search(r"<negative_prompt>([^<]*)</negative_prompt>", answer)
    return found[1].strip() if found else ""


def _objects_after_thinking(reply: str) -> list[dict[str, Any]]:
    """None if one is broken, since its inner objects would pass for the caption."""
    objects, position = [], 0
    while mark := _LANDMARK.search(reply, position):
        if mark[0] == "{":
            try:
                found, position = DECODER.raw_decode(reply, mark.start())
                if not _CLOSED_EARLY.match(reply, position):
                    objects.append(found)
                    continue
            except (ValueError, RecursionError):
                pass
        # All so far was thought, if that ends somewhere: a chat template may have opened it.
        if not (end := _THOUGHT_END.search(reply, mark.start())):
            return []
        objects, position = [], end.end()
    return objects
