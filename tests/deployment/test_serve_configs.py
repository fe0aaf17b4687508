"""The Serve configs: read as Ray and we read them, and deployed by the real `serve deploy`."""

import io
import json
import os
import secrets
import shlex
import subprocess
import warnings

import pytest
import yaml
from PIL import Image

from cosmos_ray.serving.settings import read_settings
from tests.cluster.network import HEAD, Network
from tests.cluster.nodes import Cluster
from tests.deployment import files
from tests.services import program, wait_for
from tests.support import ROOT

with warnings.catch_warnings(action="ignore"):  # Ray Serve's, about Pydantic
    from ray.serve.config import AutoscalingConfig
    from ray.serve.schema import ServeDeploySchema

TOKEN_VARIABLE = "COSMOS_RAY_TOKEN"
SERVICE = files.read(files.CONFIGS / "kuberay" / "rayservice.yaml")
TEXTS = {path.stem: path.read_text() for path in sorted(ROOT.glob("deployments/*.yaml"))}
TEXTS["rayservice"] = SERVICE["spec"]["serveConfigV2"]
QUICK = {"prompt": "a", "model_mode": "text2image", "width": 32, "height": 32, "num_steps": 2}
each_config = pytest.mark.parametrize("name", TEXTS)


def schema_of(name):
    return ServeDeploySchema.model_validate(yaml.safe_load(TEXTS[name]))


def settings_of(name):
    (application,) = schema_of(name).applications
    return read_settings(application.args)


@each_config
def test_serve_knows_every_key(name):
    """Its schema drops an unknown key in silence."""
    schema = schema_of(name)
    assert schema.model_dump(mode="json", exclude_unset=True) == yaml.safe_load(TEXTS[name])
    assert [each.import_path for each in schema.applications] == ["cosmos_ray.serving.app:build"]


@each_config
def test_its_arguments_are_our_settings(name):
    for entry in settings_of(name).models.values():
        assert entry.setup or entry.reward
        assert entry.autoscaling_config.keys() <= AutoscalingConfig.model_fields.keys()
        AutoscalingConfig(**entry.autoscaling_config)


@each_config
def test_only_a_config_that_has_the_tokens_secret_leaves_loopback(name):
    assert name in files.MANUAL
    if name != "rayservice":
        assert schema_of(name).http_options.host == "127.0.0.1"
        return
    lines = [line for line in files.MANUAL.splitlines() if "create secret" in line]
    (words,) = [shlex.split(line) for line in lines if f"={TOKEN_VARIABLE}=" in line]
    for group in files.groups_of(SERVICE):  # any of them may build the application
        (container,) = group["template"]["spec"]["containers"]
        assert {"secretRef": {"name": words[4]}} in container["envFrom"]


def test_the_service_reaches_its_proxies_and_fits_its_cluster():
    schema, settings = schema_of("rayservice"), settings_of("rayservice")
    assert (schema.proxy_location, schema.http_options.host) == ("EveryNode", "0.0.0.0")
    for group in files.groups_of(SERVICE):
        (container,) = group["template"]["spec"]["containers"]
        assert {"name": "serve", "containerPort": schema.http_options.port} in container["ports"]
    assert settings.app.device == "cuda" and settings.app.output_dir.startswith("s3://")
    models = settings.models.values()
    most = sum(entry.gpus * entry.autoscaling_config["max_replicas"] for entry in models)
    assert 0 < most <= files.gpus_of(SERVICE)
    assert f"service/{SERVICE['metadata']['name']}-serve-svc" in files.MANUAL


class Server:
    """Serve on a cluster, as a user on the head's machine sees it."""

    def __init__(self, cluster):
        self._cluster, self.token = cluster, cluster.variables[TOKEN_VARIABLE]

    def deploy(self, name, checkpoint=None):
        config, cluster = yaml.safe_load(TEXTS[name]), self._cluster
        args = config["applications"][0]["args"]
        args["app"] |= {"output_dir": str(cluster.root / "outputs"), "device": "cpu"}
        for entry in args["models"].values():
            if "setup" in entry:
                entry["setup"]["checkpoint_path"] = str(checkpoint)
        (cluster.root / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        serve = ["-c", "from ray.serve.scripts import cli; cli()"]
        done = cluster.run(*serve, "deploy", f"--address={cluster.url}", "config.yaml")
        assert done.returncode == 0, done.stdout + done.stderr

        def runs():
            application = self.details()["applications"]["cosmos-ray"]
            assert application["status"] != "DEPLOY_FAILED", application["message"]
            listed = self.ask("/models")[1]  # not those of the config before
            return application["status"] == "RUNNING" and listed == compact(list(args["models"]))

        wait_for(runs, name, 400, pause=2)

    def details(self):
        status, body = self.curl(
            f"{self._cluster.url}/api/serve/applications/", self._cluster.token
        )
        assert status == 200, body
        return json.loads(body)

    def nodes_of(self, deployment):
        deployments = self.details()["applications"]["cosmos-ray"]["deployments"]
        return {replica["node_ip"] for replica in deployments[deployment]["replicas"]}

    def ask(self, path, *options, host="127.0.0.1", token=True):
        return self.curl(f"http://{host}:8000{path}", token and self.token, *options)

    def answer(self, path, *options):
        status, body = self.ask(path, *options)
        assert status in (200, 201), body
        return json.loads(body)

    def curl(self, url, token, *options):
        command = [*self._cluster.inside, program("curl"), "--silent", "--noproxy", "*", url]
        command += ["--header", f"Authorization: Bearer {token}"] if token else []
        command += ["--max-time", "400", "--write-out", "%{http_code}", *options]
        output = subprocess.run(command, capture_output=True).stdout
        return int(output[-3:]), output[:-3]


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", ["generate", "rayservice"])
def test_serve_deploy_on_two_nodes_that_share_no_outputs(name, cosmos3, tmp_path):
    """The head has no CPUs, so every model runs on the worker."""
    if os.geteuid():
        pytest.skip("needs root, for network namespaces")
    variables = {TOKEN_VARIABLE: secrets.token_hex(32), "NO_PROXY": "*", "HF_HUB_OFFLINE": "1"}
    with Network() as network:
        (_, on_head), (worker, on_worker) = network.add_host(), network.add_host()
        with Cluster(variables, host=HEAD, inside=on_head) as cluster:
            cluster.start_head(cpus=0, private=True)
            cluster.start_worker("worker", worker, on_worker, cpus=2)
            server = Server(cluster)
            if name == "generate":
                check_rewards(server, worker)
            server.deploy(name, cosmos3("nano"))
            check_generation(server, worker, tmp_path)

            assert list(cluster.root.glob("head/outputs/generate_*"))
            assert not (cluster.root / "worker" / "outputs").exists()
            assert server.token not in json.dumps(server.details())
            if name == "generate":
                assert server.ask("/healthz", host=HEAD)[0] == 0  # nothing listens there
                return
            assert server.nodes_of("gateway") == {HEAD}
            assert server.ask("/-/healthz", host=worker, token=False) == (200, b"success")
            for host in (HEAD, worker):
                assert server.ask("/models", host=host)[0] == 200
                assert server.ask("/models", host=host, token=False)[0] == 401


def check_rewards(server, worker):
    server.deploy("reward")
    items = [{"completion": rf"\boxed{{{text}}}", "reference": "0.5"} for text in ("1/2", "2")]
    request = ("/rewards/math", "--data", json.dumps({"items": items}))
    assert server.answer(*request) == {"scores": [1, 0]}
    assert server.ask(*request, token=False)[0] == 401
    assert server.nodes_of("reward-math") == {worker}


def check_generation(server, worker, folder):
    assert server.ask("/healthz", token=False)[0] == 200
    assert server.ask("/generate", "--data", json.dumps(QUICK), token=False)[0] == 401
    assert server.nodes_of("generate-Cosmos3-Edge") == set()

    Image.new("RGB", (32, 32), "red").save(folder / "red.png")
    upload = server.answer("/uploads", "--form", f"file=@{folder / 'red.png'}")
    for more in ({}, {"model_mode": "image2image", "vision_path": upload["path"]}):
        sample = QUICK | {"model": "Cosmos3-Edge"} | more
        result = server.answer("/generate", "--data", json.dumps(sample))
        (file,) = result["outputs"][0]["files"]
        status, picture = server.ask(f"/outputs/{file}")
        assert status == 200 and Image.open(io.BytesIO(picture)).size == (32, 32)
        assert server.ask(f"/outputs/{file}", token=False)[0] == 401
    assert server.nodes_of("generate-Cosmos3-Edge") == {worker}
    assert server.nodes_of("generate-Cosmos3-Nano") == set()
    assert server.ask("/ui/")[0] == 200
