import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from cosmos_ray.cli.main import main
from cosmos_ray.processes import environment
from tests import support, vision
from tests.policies import practise
from tests.services import free_ports
from tests.serving.server import SMALL_DROID, TOKEN, Client, libero, png

LIMITS = {"body_mib": 1, "pixels": 512 * 512, "frames": 33, "outputs": 4, "queue": 8, "items": 8}
LIMITS |= {"tokens": 48, "input_pixels": 512 * 512, "input_frames": 40}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        target = self.path.partition("?to=")[2] or ("/loop" if self.path == "/loop" else "")
        self.send_response(302 if target else 404 if "gone" in self.path else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(bytes(2**20 + 1) if "large" in self.path else png())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def sites():
    """Two web servers of the tests' own: one that servers may fetch from, and one not."""
    both = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for site in both:
        site.asked, site.host = [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
    yield SimpleNamespace(allowed=both[0], other=both[1])
    for site in both:
        site.shutdown()
        site.server_close()


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, cosmos3):
    """A LoRA run that taught the tiny reasoner two answers about two clips, and its adapter."""
    folder = tmp_path_factory.mktemp("tuned")
    clips = [vision.write_video(folder / f"{seed}.mp4", seed) for seed in (0, 1)]
    rows = [
        {"messages": [{"role": "user", "content": [clip, {"type": "text", "text": "Which?"}]}]}
        for clip in clips
    ]
    for row, answer in zip(rows, ("this", "other"), strict=True):
        row["messages"].append({"role": "assistant", "content": answer})
    recipe = support.write_recipe(folder, cosmos3("nano"), rows, "sft")
    lora = ["rl.adapters.rank=8", "rl.optimizer.lr=0.01", "rl.batch_per_replica=2"]
    support.train(recipe, *lora, "rl.max_steps=12", "model.media.fps=4")
    for form in ("adapter", "merged"):
        assert main(["export", str(folder / "run"), "-o", str(folder / form), f"--{form}"]) == 0
    return folder


@pytest.fixture(scope="session")
def practised(tmp_path_factory, pusher):
    return practise(pusher, tmp_path_factory.mktemp("practised") / "run")


@pytest.fixture(scope="package")
def server(cluster, tmp_path_factory, cosmos3, tuned, sites, practised):
    """One Serve instance with every kind of endpoint, behind two gateways."""
    from ray import serve

    from cosmos_ray.serving import launch
    from cosmos_ray.serving.catalog import describe_all
    from cosmos_ray.serving.settings import read_settings

    folder, nano = tmp_path_factory.mktemp("server"), {"checkpoint_path": str(cosmos3("nano"))}
    (folder / "allowed").mkdir()
    app = {"output_dir": str(folder / "outputs"), "gateways": 2, "limits": LIMITS, "device": "cpu"}
    app |= {"allowed_folders": str(folder / "allowed"), "allowed_hosts": sites.allowed.host}
    both = {"setup": {"checkpoint_path": str(tuned / "adapter")}, "endpoints": ["generate", "chat"]}
    models = {
        "nano": both,
        "libero": {"setup": nano, "policy": libero(folder)},
        "droid": {"setup": nano, "policy": SMALL_DROID},
        "pusher": {"setup": {"checkpoint_path": str(practised)}},
        "judge": {"reward": f"{support.REWARDS}:digit_share"},
    }
    settings = read_settings({"app": app, "models": models})
    client = Client(free_ports(1)[0], TOKEN)
    client.folder, address = folder, ("127.0.0.1", client.port)
    with environment({"COSMOS_RAY_TOKEN": TOKEN}):
        running = launch.serving(
            settings.app, describe_all(settings), address, support.Transcriber()
        )
        running.__enter__()
    yield client
    running.__exit__(None, None, None)
    serve.shutdown()
