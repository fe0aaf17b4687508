"""The real `ray job` command and a real head, on loopback."""

import json
import re

import psutil
import pytest
import requests

from cosmos_ray.checkpoint.store import find_checkpoint
from cosmos_ray.storage import files_in
from tests import support
from tests.cluster.nodes import Cluster
from tests.monitoring.prometheus import dashboard_queries, scraping
from tests.services import wait_for

pytestmark = pytest.mark.ray
SECRETS = {
    name: f"canary-{name}" for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY")
}


@pytest.fixture(scope="module")
def head():
    with Cluster(SECRETS) as cluster:
        cluster.start_head()
        yield cluster


def live_actors(head):
    reply = requests.get(
        f"{head.url}/api/v0/actors",
        headers={"Authorization": f"Bearer {head.token}"},
        timeout=60,
    )
    return [a for a in reply.json()["data"]["result"]["result"] if a["state"] == "ALIVE"]


@pytest.mark.timeout(1200)
def test_a_job_from_a_checkout_recovers_saves_stops_and_resumes(head, recipe, tmp_path):
    run, gates = tmp_path / "run", tmp_path / "gates"
    gates.mkdir()
    common = ["rl.max_steps=9", "rl.save_every=2", "rl.validation={enabled: true, every_steps: 2}"]
    common += ["job.name=watched", "job.wandb_mode=offline", "reward.timeout_s=600"]
    gated = [f"rl.reward={{function: 'tests/user_rewards.py:gated', args: {{gates: '{gates}'}}}}"]
    for step in (5, 7):
        (gates / str(step)).touch()

    discovery = head.root / "head" / "h" / "prom_metrics_service_discovery.json"
    with head.submit(support.ROOT, recipe, *common, *gated) as job:
        job.until((gates / "5.reached").exists)
        actors = {actor["class_name"]: actor for actor in live_actors(head)}
        for role in ("trainer", "rollout", "reward"):
            assert actors[role.title()]["name"].startswith(f"{role}-0-")

        second = head.run("-m", "cosmos_ray", "train", recipe, *common, *gated, cwd=support.ROOT)
        assert second.returncode == 2 and "another run is using" in second.stderr

        (gates / "5.reached").unlink()
        psutil.Process(actors["Controller"]["pid"]).kill()
        job.until((gates / "5.reached").exists)
        assert re.search(r"warning: the controller died(.|\n)*restarting from .*iter_", job.log)

        with scraping(tmp_path / "prometheus", discovery, head.token) as query:
            for expression in dashboard_queries("watched"):
                wait_for(lambda asked=expression: query(asked), expression, seconds=60)
            (loss,) = query('ray_cosmos_ray_loss{split="train"}')
            (restarts,) = query('ray_cosmos_ray_restarts{role="controller"}')
        assert float(loss["value"][1]) == pytest.approx(support.history(run, "train/loss_avg")[-1])
        assert float(restarts["value"][1]) == 1

        with head.background("-m", "cosmos_ray", "save", f"--address={head.address}") as saving:
            saving.until("saving")
            (gates / "5").unlink()
            assert saving.process.wait(120) == 0
        assert (
            find_checkpoint(run).manifest.step >= 5 and (run / "checkpoints/iter_000005").is_dir()
        )

        job.until((gates / "7.reached").exists)
        head.job("stop", "--no-wait", job.name)
        job.until("Saving after this step")
        (gates / "7").unlink()
        logs = job.ends("was stopped")
    assert "step    7/9" in logs and find_checkpoint(run).manifest.step == 7

    with head.submit(support.ROOT, recipe, *common, *gated) as job:
        logs += job.ends("succeeded")
    assert "changed since" not in logs
    unbroken = support.train(recipe, *common[:3], f"job.output_dir={tmp_path}/unbroken").output_dir
    support.assert_same_weights(run, unbroken)
    stored = b"".join((run / name).read_bytes() for name in files_in(run))
    assert "canary" not in logs and b"canary" not in stored and head.token.encode() not in stored


def test_a_job_that_would_write_into_its_working_directory_fails(head, recipe, tmp_path):
    with head.submit(tmp_path, "tiny.yaml", "job.output_dir=outputs/run") as job:
        assert "Set job.output_dir to an s3:// URL" in job.ends("failed")


@pytest.mark.slow
def test_two_jobs_share_a_cluster_and_an_error_in_one_is_reported_once(head, recipe, tmp_path):
    def submit(name, *overrides):
        return head.submit(
            tmp_path, "tiny.yaml", f"job.output_dir={tmp_path}/../{name}", *overrides
        )

    broken = f"rl.reward={support.REWARDS}:broken"
    with submit("a") as first, submit("b") as second, submit("c", broken) as third:
        first.ends("succeeded"), second.ends("succeeded")
        failure = third.ends("failed").partition(f"Job '{third.name}' failed")[0]
    assert failure.count("ZeroDivisionError") == 1 and "restarting" not in failure
    support.assert_same_weights(tmp_path.parent / "a", tmp_path.parent / "b")


@pytest.mark.slow
def test_a_job_that_a_signal_ends_early_has_failed(head, recipe, tmp_path):
    with head.submit(tmp_path, "tiny.yaml", "cluster.device=cuda") as job:
        job.until("for an autoscaler or new nodes. The cluster is short of 1 GPU")
        (lock,) = (tmp_path / "run" / ".lock").glob("[0-9]*")
        psutil.Process(json.loads(lock.read_text())["pid"]).terminate()
        assert "exit code 75" in job.ends("failed")
