"""A real server's client, tiny policies, and benches without Ray."""

import base64
import io
import json
import queue
import sys
import time
from contextlib import closing, contextmanager

import numpy as np
import psutil
import requests
from PIL import Image
from safetensors.torch import load_file, save_file

from cosmos_ray.serving.bench import Bench, Post
from cosmos_ray.serving.catalog import describe
from cosmos_ray.serving.messages import Done, Refusal
from cosmos_ray.serving.models.base import Ticket
from cosmos_ray.serving.settings import ModelEntry
from tests.cosmos3 import footage
from tests.services import free_ports, running, wait_for

TOKEN = "a-token-for-the-tests"
PICTURE = {"prompt": "A cup.", "model_mode": "text2image", "width": 32, "height": 32}
PICTURE |= {"num_steps": 2, "seed": 1}
LONG = PICTURE | {"width": 512, "height": 512, "num_steps": 100}
SMALL_DROID = {"preset": "droid", "resolution": "256", "image_height": 54, "image_width": 64}
SMALL_DROID |= {"num_steps": 2}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LOW, HIGH = np.linspace(-2, -1, 10), np.linspace(1, 4, 10)


class Client(requests.Session):
    def __init__(self, port, token=None):
        super().__init__()
        self.port, self.url, self.trust_env = port, f"http://127.0.0.1:{port}", False
        self.headers.update({"Authorization": f"Bearer {token}"} if token else {})

    def request(self, method, url, **options):
        return super().request(method, self.url + url, **{"timeout": 240} | options)

    def ok(self, path, body=None):
        reply = self.get(path) if body is None else self.post(path, json=body)
        assert reply.ok, reply.text
        return reply.json()

    def upload(self, name, data):
        return self.post("/uploads", files={"file": (name, data)}).json()["path"]

    def output(self, result, index=0):
        return self.get(f"/outputs/{result['outputs'][index]['files'][0]}").content

    def follow(self, job):
        with self.get(f"/jobs/{job['id']}/events", stream=True) as reply:
            for line in filter(None, reply.iter_lines(None)):
                yield json.loads(line.removeprefix(b"data: "))


@contextmanager
def command(folder, *words):
    """`cosmos-ray serve` as a user runs it. Yields a client that knows the process."""
    client, log = Client(free_ports(1)[0]), folder / "serve.log"
    log.write_text("")
    words = [sys.executable, "-m", "cosmos_ray", "serve", "--port", client.port, *words]
    with running(words, log, cwd=folder) as process:
        wait_for(
            lambda: "ready" in log.read_text().splitlines() or process.poll() is not None,
            "the server",
        )
        assert process.poll() is None, log.read_text()
        client.process, client.log = process, log
        yield client


def replicas(client, deployment):
    found = []
    for child in psutil.Process(client.process.pid).children(recursive=True):
        try:
            found += [child] * (f"cosmos-ray:{deployment}" in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def png(width=32, height=32, seed=0):
    Image.fromarray(footage(1, width, height, seed)[0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def libero(folder):
    """The conventions of a small LIBERO policy, with statistics as Cosmos-Framework saves them."""
    stats = {"global_raw": {"q01": LOW.tolist(), "q99": HIGH.tolist()}, "global": {}}
    (folder / "stats.json").write_text(json.dumps(stats))
    small = {"preset": "libero", "image_height": 32, "num_steps": 2}
    return small | {"action_stats_path": str(folder / "stats.json")}


def droid_observation(seed=0):
    cameras = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
    seen = {f"observation/{c}": footage(1, 64, 36, seed + n)[0] for n, c in enumerate(cameras)}
    state = {"observation/joint_position": np.linspace(-1, 1, 7, dtype=np.float32)}
    return seen | state | {"observation/gripper_position": np.float32(0.25), "prompt": "Pick."}


def retrain(folder, factor=1.5):
    tensors = load_file(folder / WEIGHTS)
    save_file({name: factor * tensor for name, tensor in tensors.items()}, folder / "draft")
    (folder / "draft").replace(folder / WEIGHTS)


def served(path, setup=(), **entry):
    return describe("m", ModelEntry(setup={"checkpoint_path": str(path), **dict(setup)}, **entry))


def bench(model, endpoint):
    return closing(Bench(Post(model, endpoint, sharing=2)))


class Asked:
    """A request on a bench, and what is heard of it."""

    def __init__(self, bench, request):
        self.events, self._heard = [], queue.Queue()
        self.ticket = Ticket(request, time.time(), self._heard.put)
        bench.put(self.ticket)

    def until(self, kind):
        while not isinstance(event := self._heard.get(timeout=120), kind | Refusal):
            self.events.append(event)
        return event

    def value(self):
        if isinstance(end := self.until(Done), Refusal):
            raise end
        self.version = end.version
        return end.value
