"""The `http` reward in Cosmos's protocol: enqueue a sample, then poll for its score."""

import io
import json
import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictFloat, TypeAdapter, ValidationError

from cosmos_ray.config.base import Text
from cosmos_ray.rewards.scorer import Candidates, Score
from cosmos_ray.rewards.service import RewardService, ServiceArgs, Url

FIRST_POLL_S, LONGEST_POLL_S = 0.05, 1.0
_ONE_SCORE = TypeAdapter(tuple[StrictFloat])


class QueueArgs(ServiceArgs):
    fetch_url: Url
    type: Text
    score_key: Text | None = None


class _Receipt(BaseModel):
    uuid: str
    replica_id: Annotated[str, Field(pattern="^[!-~]*$")] | None = None


class _Result(BaseModel):
    scores: dict[str, Any]


class QueueService(RewardService):
    reads = "pictures"
    _args_type = QueueArgs
    _args: QueueArgs

    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        deadline, scores = time.monotonic() + self._timeout_s, list[Score]()
        samples = [(group, video) for group in groups for video in group.videos]
        for at in range(0, len(samples), self.batch_size):
            queued = [self._enqueue(*each, deadline) for each in samples[at : at + self.batch_size]]
            scores += [self._fetch(receipt, deadline) for receipt in queued]
        return scores

    def _enqueue(self, group: Candidates, video: np.ndarray, deadline: float) -> _Receipt:
        """One sample in each request, which is all that some of these services take."""
        about = {"prompts": [group.example.question], "reward_fn": {self._args.type: 1.0}}
        kind: dict[str, Any] = {"media_type": "image"}
        if len(video) > 1:
            kind = {"media_type": "video", "video_infos": [{"video_fps": group.fps}]}
            video = video.transpose(3, 0, 1, 2)[None]
        np.save(array := io.BytesIO(), np.ascontiguousarray(video), allow_pickle=False)
        body, url = json.dumps(about | kind).encode() + b"\n" + array.getvalue(), self._args.url
        reply = self._send(url, body, {"Content-Type": "application/octet-stream"}, deadline)
        return self._parse(url, reply, _Receipt, 'It must reply {"uuid": "..."}.')

    def _fetch(self, receipt: _Receipt, deadline: float) -> float:
        url, form = self._args.fetch_url, {"uuid": receipt.uuid, "type": self._args.type}
        # Behind a load balancer, only the replica that took the sample knows its score.
        headers = {"X-Lepton-Replica-Target": receipt.replica_id} if receipt.replica_id else {}
        pause_s = FIRST_POLL_S
        while (reply := self._send(url, form, headers, deadline)).status == 202 or (
            reply.status == 400 and b"Not found scores" in reply.body  # Cosmos-RL's way to say so
        ):
            time.sleep(pause_s)  # reward.timeout_s ends this process
            pause_s = min(2 * pause_s, LONGEST_POLL_S)
        expected = 'It must reply {"scores": {"NAME": [NUMBER]}}.'
        scores = self._parse(url, reply, _Result, expected).scores
        key = self._args.score_key or (next(iter(scores)) if len(scores) == 1 else self._args.type)
        if key not in scores:
            names = self._excerpt(", ".join(scores).encode())
            raise self._error(url, f"sent the scores {names}. Set args.score_key to one of them.")
        try:
            return _ONE_SCORE.validate_python(scores[key])[0]
        except ValidationError:
            raise self._error(url, f"sent {self._excerpt(reply.body)}. {expected}") from None
