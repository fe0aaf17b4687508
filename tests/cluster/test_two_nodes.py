"""An installed wheel on nodes that share only a network and S3. Namespaces need root."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import ExitStack

import pytest

from tests import support
from tests.cluster.network import HEAD, Network
from tests.cluster.nodes import Cluster
from tests.s3_server import BUCKET, S3Server
from tests.services import kill_tree

pytestmark = [pytest.mark.ray, pytest.mark.slow]
# A node has room for one rank only.
SPREAD = ["trainer.workers=2", "trainer.cpus=1.2", "reward.workers=2", "reward.cpus=0.5"]
REWARD = """
import digits, weighing  # a sibling, and a dependency of the runtime environment

def score(completion):
    return digits.count(completion) / weighing.DIVISOR
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A Python with the built wheel, which borrows this one's libraries but not the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "-o", folder, support.ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*uv, "pip", "install", "--python", python, "--no-deps", wheel], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.fixture
def project(tmp_path, tiny_model):
    folder = tmp_path / "project"
    (folder / "task").mkdir(parents=True)
    (folder / "task" / "reward.py").write_text(REWARD)
    (folder / "task" / "digits.py").write_text("def count(t): return sum(map(str.isdigit, t))")
    support.write_recipe(folder, tiny_model)
    recipe = json.loads((folder / "tiny.yaml").read_text())
    recipe |= {"model": {"path": f"{BUCKET}/model"}, "data": {"path": "rows.jsonl"}}
    recipe["rl"] |= {"reward": "task/reward.py:score", "max_steps": 40, "save_every": 4}
    (folder / "tiny.yaml").write_text(json.dumps(recipe))
    with zipfile.ZipFile(tmp_path / "weighing-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("weighing.py", "DIVISOR = 6")
        wheel.writestr(
            "weighing-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: weighing\nVersion: 1\n"
        )
        wheel.writestr("weighing-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("weighing-1.dist-info/RECORD", "")
    return folder


@pytest.mark.timeout(2400)
def test_a_run_spans_two_nodes_and_outlives_one_and_then_both(
    installed, project, tiny_model, tmp_path
):
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    dependency = {"py_modules": [str(tmp_path / "weighing-1-py3-none-any.whl")]}
    with Network() as network, ExitStack() as stack:
        _, on_head = network.add_host()
        s3 = stack.enter_context(S3Server(tmp_path, HEAD, on_head).start())
        variables = s3.variables | {"NO_PROXY": "*"}

        def new_cluster():
            cluster = stack.enter_context(Cluster(variables, installed, HEAD, on_head))
            cluster.start_head(cpus=2, private=True)
            return cluster

        def add_worker(cluster):
            address, inside = network.add_host()
            return address, cluster.start_worker(f"worker{address}", address, inside, cpus=2)

        def submit(cluster, folder):
            overrides = [*SPREAD, f"job.output_dir={folder}"]
            return cluster.submit(project, "tiny.yaml", *overrides, **dependency)

        s3.run(f"make_bucket(); upload(Path('{tiny_model}'), '{BUCKET}/model')")
        cluster = new_cluster()
        with submit(cluster, cluster.root / "on-the-head-only") as job:
            job.until("for an autoscaler or new nodes. The cluster is short of")
            address, worker = add_worker(cluster)
            assert f"the node {address} does not see the run's folder" in job.ends("failed")
            assert "trainer: training" not in job.log
        with submit(cluster, f"{BUCKET}/calm") as job:
            job.ends("succeeded")

        with submit(cluster, f"{BUCKET}/shaken") as job:
            job.until("iter_000004")
            network.unplug(address)
            kill_tree(worker)
            job.until("for an autoscaler or new nodes")
            add_worker(cluster)
            job.until("step   20/40")
            assert f"restarting from {BUCKET}/shaken/checkpoints/iter_" in job.log
            cluster.close()

        cluster = new_cluster()
        add_worker(cluster)
        with submit(cluster, f"{BUCKET}/shaken") as job:
            log = job.ends("succeeded")
        assert "is locked. Waiting" in log and f"resuming from {BUCKET}/shaken" in log
        s3.run(f"download('{BUCKET}', Path('{tmp_path}/bucket'))")

    calm, shaken = tmp_path / "bucket" / "calm", tmp_path / "bucket" / "shaken"
    support.assert_same_weights(shaken, calm)
    assert support.recorded(shaken) == support.recorded(calm)
    assert list(shaken.glob("checkpoints/iter_000040/trainer/__1_0.distcp"))


@pytest.mark.timeout(900)
def test_weights_are_broadcast_to_an_engine_on_another_node(
    installed, project, tiny_model, tmp_path
):
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    overrides = ["trainer.cpus=1.2", "rollout.cpus=1.2", "rollout.placement=separate"]
    overrides += ["rl.staleness=1", "rl.max_steps=4", f"model.path={tiny_model}"]
    overrides += [f"job.output_dir={tmp_path}/run"]
    dependency = {"py_modules": [str(tmp_path / "weighing-1-py3-none-any.whl")]}
    with Network() as network:
        _, on_head = network.add_host()
        with Cluster({"NO_PROXY": "*"}, installed, HEAD, on_head) as cluster:
            cluster.start_head(cpus=2)
            cluster.start_worker("worker", *network.add_host(), cpus=2)
            with cluster.submit(project, "tiny.yaml", *overrides, **dependency) as job:
                assert "warning" not in job.ends("succeeded")
    assert support.history(tmp_path / "run", "train/staleness_max") == [0, 1, 1, 1]
