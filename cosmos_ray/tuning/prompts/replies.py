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
    def __init__(self, endpoint: Endpoint, folder: Place, seed: int | None) -> None:
        self.endpoint, self._folder = endpoint, folder / REPLIES
        self._seed = None if endpoint.sampling.get("temperature") == 0 else seed
        # Taken now, since the endpoint later drops the fields that are refused.
        asked = [endpoint.url, endpoint.model, endpoint.sampling, self._seed]
        self._asked = json.dumps(asked, sort_keys=True)
        self.sent: list[str] = []  # the keys that this command had to ask for
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, identity: Any, messages: Callable[[], Messages]) -> Completion:
        """`identity` stands for the messages, whose media a saved reply need not decode."""
        request = json.dumps(identity)
        key = xxhash.xxh3_128_hexdigest((self._asked + request).encode())
        if (file := self._folder / f"{key}.json").is_file():
            try:
                return _SAVED.validate_python(json.loads(file.read_bytes()))
            except ValueError:
                raise UserError(f"{file} is damaged. Remove it.") from None
        seeded = {} if self._seed is None else {"seed": seed_for(self._seed, request) % 2**31}
        completion = self.endpoint.complete(messages(), **seeded)
        write_atomically(file, json.dumps(completion._asdict()) + "\n")
        self.sent.append(key)
        return completion
