"""The manifests against a real kube-apiserver that has KubeRay's definitions. No pod runs."""

import gzip
import json
import secrets
import subprocess

import pytest
import yaml

from tests.deployment.files import MANIFESTS, groups_of, read
from tests.services import free_ports, listens, program, running, wait_for
from tests.support import SHARED_DATA

DEFINITIONS = SHARED_DATA / "kuberay"
pytestmark = [
    pytest.mark.runs,
    pytest.mark.skipif(not DEFINITIONS.is_dir(), reason="needs KubeRay's resource definitions"),
]
each_manifest = pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    etcd_port, peer_port, port = free_ports(3)
    store, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    etcd = [
        program("etcd"),
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--cert-dir=certs",
        "--token-auth-file=tokens.csv",
        "--service-account-key-file=sa.key",
        "--service-account-signing-key-file=sa.key",
        "--service-account-issuer=test",
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
    ]
    client = [
        program("kubectl"),
        "--kubeconfig=/dev/null",  # never the user's own cluster
        "--cache-dir=cache",
        f"--server=https://127.0.0.1:{port}",
        "--certificate-authority=certs/apiserver.crt",
        f"--token={token}",
    ]
    (folder / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "sa.key", "2048"], check=True)

    def call(*words, text=""):
        options = {"cwd": folder, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([*client, *words], input=text, **options)

    def ready():
        assert server.poll() is None, (folder / "server.log").read_text()[-2000:]
        return listens(port) and call("get", "--raw=/readyz").returncode == 0

    with (
        running(etcd, folder / "etcd.log", cwd=folder),
        running(api_server, folder / "server.log", cwd=folder) as server,
    ):
        wait_for(ready, "kube-apiserver", pause=0.5)
        for name in ("rayclusters", "rayjobs", "rayservices"):
            text = gzip.decompress((DEFINITIONS / f"{name}.yaml.gz").read_bytes()).decode()
            applied = call("apply", "--server-side", "--filename=-", text=text)
            assert applied.returncode == 0, applied.stderr
        served = ("get", "rayclusters,rayjobs,rayservices")
        wait_for(lambda: call(*served).returncode == 0, "the definitions", 90, pause=0.5)
        yield call


def create(kubectl, text):
    return kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", text=text)


@each_manifest
def test_a_manifest_is_accepted(kubectl, path):
    result = create(kubectl, path.read_text())
    assert (result.returncode, result.stderr) == (0, "")


@each_manifest
def test_a_misspelt_field_is_refused(kubectl, path):
    result = create(kubectl, path.read_text().replace("mountPath:", "mountPth:", 1))
    assert result.returncode != 0
    assert "unknown field" in result.stderr and "mountPth" in result.stderr


@each_manifest
def test_its_templates_are_valid_pods(kubectl, path):
    """The definitions check a template's shape only; a Pod's rules apply when KubeRay makes one."""
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{n}"}} | group["template"]
        for n, group in enumerate(groups_of(read(path)))
    ]
    result = create(kubectl, yaml.safe_dump_all(pods))
    assert (result.returncode, result.stderr) == (0, "")
    pods[0]["spec"]["volumes"].pop()
    assert "volumeMounts[1].name: Not found" in create(kubectl, json.dumps(pods[0])).stderr
