"""The real Prometheus with the shipped config, and the shipped dashboard's queries."""

import json
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml

from cosmos_ray.monitoring.gauges import tag_value
from tests.services import free_ports, program, running, wait_for

CONFIGS = Path(__file__).resolve().parents[2] / "cluster_configs" / "monitoring"


def dashboard():
    return json.loads((CONFIGS / "grafana_dashboard.json").read_text())


def dashboard_queries(run):
    """Each panel's PromQL, as Grafana would send it for this run."""
    quoted = json.dumps(tag_value(run))[1:-1]
    targets = [target for panel in dashboard()["panels"] for target in panel["targets"]]
    return list(dict.fromkeys(target["expr"].replace("$run", quoted) for target in targets))


@contextmanager
def scraping(folder, discovery_file, token="unasked"):
    """Yields `query(expr)`, which gives [{"metric": labels, "value": [time, text]}, ...].

    The discovery file need not exist yet. A query that does not parse fails the test.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = yaml.safe_load((CONFIGS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    (job,) = config["scrape_configs"]  # another might contact something else
    (token_file := folder / "token").write_text(token)
    assert job["authorization"].keys() == {"credentials_file"}
    job["authorization"]["credentials_file"] = str(token_file)
    (discovery,) = job["file_sd_configs"]
    discovery["files"] = [str(Path(discovery_file).absolute())]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address, log = f"127.0.0.1:{free_ports(1)[0]}", folder / "prometheus.log"
    command = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'prometheus_data'}",
        f"--web.listen-address={address}",
    ]
    with running(command, log) as process, requests.Session() as session:
        session.trust_env = False  # no proxy

        def ready():
            assert process.poll() is None, log.read_text()
            try:
                return session.get(f"http://{address}/-/ready", timeout=30).ok
            except requests.ConnectionError:
                return False

        def query(expr):
            reply = session.get(
                f"http://{address}/api/v1/query", params={"query": expr}, timeout=30
            )
            assert reply.ok, f"{expr}: {reply.text}"
            return reply.json()["data"]["result"]

        wait_for(ready, "Prometheus")
        yield query
