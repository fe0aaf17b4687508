"""An endpoint's replies, a JSON file each, so that a rerun asks only what is new.

GEPA's own saved state is a pickle. A rerun instead repeats the seeded search over these files.
"""

import json
from collections.abc import Callable
from typing import Any

import xxhash
from pydantic import TypeAdapter

from cosmos_ray.errors import UserError
from cosmos_ray.inference.endpoint import Completion, Endpoint
from cosmos_ray.protocols.batch import Messages
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import Place, write_atomically

REPLIES = "replies"
_SAVED = TypeAdapter(Completion)


class Replies:
    def __init__(self, endpoint: Endpoint, folder: Place, seed: int) -> None:
        self.endpoint, self._folder = endpoint, folder / REPLIES
        self._samples = endpoint.sampling.get("temperature") != 0
        self._seed = seed if self._samples else None
        # Taken now, since the endpoint later drops the fields that are refused.
        self._asked = [endpoint.url, endpoint.model, dict(endpoint.sampling), self._seed]
        self.sent: list[str] = []  # the keys that this command had to ask for
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, identity: Any, messages: Callable[[], Messages]) -> Completion:
        """`identity` stands for the messages, whose media a saved reply need not decode."""
        key = xxhash.xxh3_128_hexdigest(
            json.dumps([self._asked, identity], sort_keys=True).encode()
        )
        if (file := self._folder / f"{key}.json").is_file():
            try:
                return _SAVED.validate_python(json.loads(file.read_bytes()))
            except ValueError:
                raise UserError(f"{file} is damaged. Remove it.") from None
        seeded = (
            {"seed": seed_for(self._seed, json.dumps(identity)) % 2**31} if self._samples else {}
        )
        completion = self.endpoint.complete(messages(), **seeded)
        write_atomically(file, json.dumps(completion._asdict()) + "\n")
        self.sent.append(key)
        return completion
