"""`cosmos-ray serve` itself, under load and with faults."""

import io
import json
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image

from cosmos_ray.storage import files_in, locate
from cosmos_ray.storage.copies import move_in
from tests.s3_server import BUCKET
from tests.services import wait_for
from tests.serving.server import (
    LONG,
    PICTURE,
    SMALL_DROID,
    WEIGHTS,
    Client,
    command,
    data_url,
    droid_observation,
    png,
    replicas,
    retrain,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]

ONLY_PICTURES = ["--name", "m", "--endpoints", "generate", "--no-ui"]


def test_replicas_go_from_0_to_2_and_back(cosmos3, tmp_path):
    scaling = ["--min-replicas", 0, "--max-replicas", 2, "--upscale-delay-s", 1]
    words = ["--checkpoint-path", cosmos3("nano"), *ONLY_PICTURES, "--downscale-delay-s", 3]
    with command(tmp_path, *words, *scaling) as server:
        counts, stop = [], threading.Event()

        def reach(count):
            wait_for(lambda: len(replicas(server, "generate-m")) == count, f"{count} replicas")
            counts.append((count, round(time.monotonic() - began)))

        def keep_asking():
            client, answered = Client(server.port), 0
            while not stop.is_set():
                answered += bool(client.ok("/generate", PICTURE | {"num_steps": 30}))
            return answered

        began = time.monotonic()
        reach(0)
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(keep_asking) for _ in range(8)]
            try:
                reach(2)
                wait_for(
                    lambda: len(replicas_that_answered(server)) >= 2, "both to answer", pause=2
                )
            finally:
                stop.set()
        answered = [client.result() for client in clients]
        reach(0)
        print("replicas at seconds", counts, "answers", sum(answered))
        assert min(answered) > 0
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and not psutil.wait_procs(family, 10)[1]


def replicas_that_answered(server):
    lines = server.get("/metrics").text.splitlines()
    return [line for line in lines if line.startswith("ray_cosmos_ray_serve_requests_total")]


def test_1000_requests_outlive_a_killed_replica_a_swap_and_a_killed_desk(cosmos3, tmp_path):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "model")
    words = ["--checkpoint-path", folder, *ONLY_PICTURES, "--min-replicas", 2, "--gateways", 2]
    with command(tmp_path, *words, "--watch", "--watch-interval-s", 0.5) as server:
        accepted, versions = [], Counter()

        def ask(number):
            client = Client(server.port)
            if fault := faults.get(number):
                fault()
            reply = client.post("/jobs" if number % 2 else "/generate", json=PICTURE)
            if reply.status_code == 202:
                accepted.append(reply.json()["id"])
                job = wait_for(lambda: ended(client, reply.json()["id"]), "the job", pause=0.2)
                if job["error"]:
                    return "retryable job" if job["error"]["retryable"] else job["error"]["message"]
                result, version = job["result"], job["version"]
            elif reply.ok:
                result, version = reply.json(), reply.headers["X-Model-Version"]
            else:
                return "retryable" if reply.status_code in (429, 503) else reply.text
            versions[version] += 1
            return result["status"]

        faults = {
            150: lambda: replicas(server, "generate-m")[0].kill(),
            400: lambda: retrain(folder),
            800: lambda: replicas(server, "desk")[0].kill(),
        }
        with ThreadPoolExecutor(16) as pool:
            outcomes = list(pool.map(ask, range(1000)))
        print(Counter(outcomes), versions)
        assert set(outcomes[:750]) == {"success"}  # a replica's death and a swap cost no request
        assert (
            set(outcomes) <= {"success", "retryable", "retryable job"} and outcomes[-1] == "success"
        )
        stored = [file.parent.name for file in tmp_path.glob("outputs/serve/*/job.json")]
        assert set(accepted) <= set(stored) and all(ended(server, job) for job in stored)
        assert len(versions) == 2
        wait_for(lambda: len(replicas(server, "generate-m")) == 2, "a new replica")


def ended(client, job):
    reply = client.get(f"/jobs/{job}")
    assert reply.status_code in (200, 503), reply.text
    return reply.ok and reply.json()["status"] not in ("queued", "running") and reply.json()


def test_a_stuck_replica_is_replaced_and_its_request_fails_in_the_end(tmp_path):
    (tmp_path / "judge.py").write_text(
        "import time\ndef slow(completion):\n    time.sleep(int(completion))\n    return 1"
    )
    with command(tmp_path, "--reward", "judge.py:slow", "--stuck-timeout-s", 3) as server:
        assert server.post("/reward", json={"items": [{"completion": "20"}]}).status_code == 503
        assert server.ok("/reward", {"items": [{"completion": "0"}]}) == {"scores": [1]}


def test_a_robot_keeps_its_version_through_a_swap_and_a_replicas_death(cosmos3, tmp_path):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "m")
    (folder / "cosmos_ray_policy.json").write_text(json.dumps(SMALL_DROID))
    words = ["--checkpoint-path", folder, "--min-replicas", 2, "--deterministic-seed"]
    with command(tmp_path, *words, "--watch", "--watch-interval-s", 0.5) as server:
        robots = [WebsocketClientPolicy(port=server.port, host="127.0.0.1") for _ in range(4)]
        first = robots[0].infer(droid_observation())["action"]

        def unchanged(robot):
            return np.allclose(robot.infer(droid_observation())["action"], first, atol=1e-4)

        replicas(server, "policy-m")[0].kill()
        assert all(map(unchanged, robots * 3))
        wait_for(lambda: len(replicas(server, "policy-m")) == 2, "a new replica")
        retrain(folder)
        wait_for(lambda: not unchanged(WebsocketClientPolicy("127.0.0.1", server.port)), "the swap")
        assert all(map(unchanged, robots * 3))

        def newest():
            reply = server.get("/info")
            return reply.json()["details"]["m"].get("version") if reply.ok else None

        # The connections of a gateway that dies hold the old version no longer.
        wait_for(lambda: len({newest() for _ in range(20)}) == 1, "both replicas' swaps")
        second = newest()
        replicas(server, "gateway")[0].kill()
        retrain(folder)
        wait_for(lambda: all(newest() not in (None, second) for _ in range(20)), "another swap")


def test_a_model_and_the_outputs_may_be_on_s3(cosmos3, s3, tmp_path):
    local, remote = shutil.copytree(cosmos3("nano"), tmp_path / "m"), locate(BUCKET) / "run/export"
    for name in files_in(local):
        move_in(local / name, remote / name)
    (locate(BUCKET) / "in/a.png").write_bytes(png())
    words = ["--checkpoint-path", remote.parent, "--output-dir", f"{BUCKET}/out", *ONLY_PICTURES]
    words += ["--allowed-folders", f"{BUCKET}/in", "--watch", "--watch-interval-s", 0.5]
    with command(tmp_path, *words) as server:
        made = []
        for source in (server.upload("a.png", png()), f"{BUCKET}/in/a.png"):
            edit = PICTURE | {"model_mode": "image2image", "vision_path": source}
            made.append(server.output(server.ok("/generate", edit)))
        assert made[0] == made[1] and made[0][:2] == b"\xff\xd8"
        retrain(local)
        move_in(local / WEIGHTS, remote / WEIGHTS)
        wait_for(lambda: server.output(server.ok("/generate", edit)) != made[0], "the swap")
        job = server.ok("/jobs", LONG)
        assert server.delete(f"/jobs/{job['id']}").json()["status"] == "cancelled"


def test_a_real_model_from_the_hub_answers_about_a_picture(tmp_path):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    picture = {"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}
    turn = {"role": "user", "content": [picture, {"type": "text", "text": "What colour is this?"}]}
    with command(
        tmp_path, "--checkpoint-path", name := "HuggingFaceTB/SmolVLM-256M-Instruct"
    ) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        chunks = client.chat.completions.create(
            model=name, messages=[turn], temperature=0, stream=True
        )
        assert "red" in "".join(chunk.choices[0].delta.content for chunk in chunks).lower()


def test_a_model_that_cannot_load_ends_the_command_with_its_cause(tiny_model, tmp_path):
    (shutil.copytree(tiny_model, tmp_path / "m") / "model.safetensors").write_text("half")
    with (
        pytest.raises(AssertionError, match=r"error: .*damaged"),
        command(tmp_path, "--checkpoint-path", "m", "--no-ui"),
    ):
        pass
