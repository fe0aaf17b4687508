"""What an API server lets through."""

import re
import shlex

import click
import pytest
import yaml

from cosmos_ray.cli.main import COMMANDS
from tests.deployment import files
from tests.deployment.files import cluster_of, gpus_of, groups_of


@pytest.fixture(params=files.MANIFESTS, ids=lambda path: path.stem)
def manifest(request):
    return files.read(request.param)


def pods_of(manifest):
    """Each group's `ray start` options, pod and only container."""
    for group in groups_of(manifest):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        words = [f"--{key}={value}" for key, value in group["rayStartParams"].items()]
        yield files.start_options(words), pod, container


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def gibibytes(quantity):
    return int(quantity.removesuffix("Gi"))


def test_start_parameters_are_options_of_ray_start(manifest):
    assert list(pods_of(manifest))
    cluster_of(manifest)["workerGroupSpecs"][0]["rayStartParams"]["num-gpu"] = "1"
    with pytest.raises(click.NoSuchOption):
        list(pods_of(manifest))


def test_every_mount_has_its_volume_and_the_object_store_fits(manifest):
    for options, pod, container in pods_of(manifest):
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        assert set(mounts.values()) == set(volumes)
        shared = volumes[mounts["/dev/shm"]]["emptyDir"]
        assert shared["medium"] == "Memory"
        memory = gibibytes(container["resources"]["limits"]["memory"])
        assert options["object_store_memory"] / 2**30 < gibibytes(shared["sizeLimit"]) < memory


def test_keys_come_only_from_the_secrets_that_the_manual_creates(manifest):
    created = set(re.findall(r"create secret generic (\S+)", files.MANUAL))
    token = cluster_of(manifest)["authOptions"]["secretName"]
    unused = "cosmos-ray-wandb" if manifest["kind"] == "RayService" else "cosmos-ray-serve"
    for _, _, container in pods_of(manifest):
        names = {source["secretRef"]["name"] for source in container["envFrom"]}
        assert names == created - {token, unused}
    assert token in created
    assert "env" not in keys_in(manifest)
    assert not re.search(r"_TOKEN|_KEY|SECRET|PASSWORD", yaml.safe_dump(manifest))


def test_ray_wants_a_token_and_no_port_is_published(manifest):
    cluster = cluster_of(manifest)
    assert cluster["authOptions"]["mode"] == "token"
    assert cluster["rayVersion"] == files.pinned("ray")
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    ways_out = {"hostPort", "hostNetwork", "enableIngress", "ingressOptions", "headService"}
    assert not (ways_out | {"serveService"}) & keys_in(manifest)


def test_every_pod_can_be_scraped(manifest):
    for _, _, container in pods_of(manifest):
        assert {"name": "metrics", "containerPort": 8080} in container["ports"]


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_every_pod_that_trains_saves_before_it_ends(name):
    for _, pod, container in pods_of(files.read(files.CONFIGS / "kuberay" / f"{name}.yaml")):
        assert container["lifecycle"]["preStop"]["exec"]["command"] == ["cosmos-ray", "save"]
        assert pod["terminationGracePeriodSeconds"] >= 600
    assert "save" in COMMANDS


def test_the_job_retries_and_fits_its_cluster(monkeypatch):
    job = files.read(files.CONFIGS / "kuberay" / "rayjob.yaml")
    assert job["spec"]["backoffLimit"] > 0
    assert yaml.safe_load(job["spec"]["runtimeEnvYAML"]) == files.STOP_ENVIRONMENT
    assert "job.output_dir=s3://" in job["spec"]["entrypoint"]  # a retry has none of the old disks
    assert (
        0 < files.gpus_needed(shlex.split(job["spec"]["entrypoint"]), monkeypatch) <= gpus_of(job)
    )


def test_the_manuals_job_fits_the_standing_cluster(monkeypatch):
    cluster = files.read(files.CONFIGS / "kuberay" / "raycluster.yaml")
    assert 0 < files.gpus_needed(files.submitted(files.MANUAL), monkeypatch) <= gpus_of(cluster)
