"""`generate` as a Ray job on nodes that share only a network and S3. Namespaces need root."""

import os
import sys
from contextlib import ExitStack

import pytest
from PIL import Image

from tests import cosmos3 as tiny
from tests.cluster.network import HEAD, Network
from tests.cluster.nodes import Cluster
from tests.s3_server import BUCKET, S3Server
from tests.services import kill_tree

pytestmark = [pytest.mark.ray, pytest.mark.slow]

# Run by each replica, in place of a guardrail: the first node to ask about this prompt stalls.
HOLD = """
import os, time
from cosmos_ray.storage import locate

def check(text):
    mark = locate("{bucket}/held")
    if text == "hold" and not mark.is_file():
        mark.write_text("")
        print("holding on", os.popen("ip -4 -o address show net").read().split()[3], flush=True)
        time.sleep(600)
    return True
"""


@pytest.mark.timeout(1500)
def test_a_job_spans_two_nodes_outlives_one_and_is_not_done_twice(cosmos3, tmp_path):
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    (project := tmp_path / "project").mkdir()
    (project / "hold.py").write_text(HOLD.format(bucket=BUCKET))
    (given := tmp_path / "given").mkdir()
    Image.fromarray(tiny.footage(1, 48, 32)[0]).save(given / "a.png")
    video = {"vision_path": "a.png", "width": 48, "height": 32, "num_frames": 5, "num_steps": 2}
    names = ["hold", *"abcde"]
    samples = [video | {"name": name, "prompt": name, "seed": 1} for name in names]
    file = tiny.write_samples(given / "samples.jsonl", *samples)
    with Network() as network, ExitStack() as stack:
        _, on_head = network.add_host()
        s3 = stack.enter_context(S3Server(tmp_path, HEAD, on_head).start())
        variables = s3.variables | {"NO_PROXY": "*"}
        s3.run(
            f"make_bucket(); upload(Path('{cosmos3('nano')}'), '{BUCKET}/model'); "
            f"upload(Path('{given}'), '{BUCKET}/in')"
        )
        cluster = stack.enter_context(Cluster(variables, sys.executable, HEAD, on_head))
        cluster.start_head(cpus=0, private=True)
        hosts = dict(network.add_host() for _ in range(2))
        nodes = {host: cluster.start_worker(f"w{host}", host, hosts[host], 1) for host in hosts}

        def submit(output):
            words = ["-i", f"{BUCKET}/in/*.jsonl", "-o", output, "--checkpoint-path"]
            words += [f"{BUCKET}/model", "--guardrail-classifier", "hold.py:check"]
            return cluster.submit(project, *words, verb="generate")

        with submit(cluster.root / "on-the-head-only") as job:
            assert "does not see" in job.ends("failed")
        with submit(f"{BUCKET}/out") as job:
            job.until("holding on")
            job.until("[2/6]")
            (lost,) = (host for host in hosts if f"holding on {host}/" in job.log)
            network.unplug(lost)
            kill_tree(nodes[lost])
            log = job.ends("succeeded")
        assert "2 replicas on cpu" in log and "a replica died" in log and "6 made" in log
        with submit(f"{BUCKET}/out") as job:
            assert "6 already finished" in job.ends("succeeded")
        s3.run(f"download('{BUCKET}/out', Path('{tmp_path}/out'))")

    tiny.run("-i", file, "-o", tmp_path / "here", "--checkpoint-path", cosmos3("nano"))
    for name in names:
        there, here = (tmp_path / each / name / "vision.mp4" for each in ("out", "here"))
        assert there.read_bytes() == here.read_bytes()
