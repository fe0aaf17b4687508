import json
import re
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from cosmos_ray.monitoring.gauges import GAUGES, Gauges
from tests.monitoring.prometheus import CONFIGS, dashboard, dashboard_queries, scraping
from tests.services import wait_for

GRPO_STEP = {
    "step": 3,
    "time": 1e9,
    "train/loss_avg": -0.5,
    "train/reward_mean": 0.25,
    "val/reward_mean": 0.75,
    "train/grad_norm": 2.0,
    "train/staleness_mean": 1.0,
    "train/skipped_update_count": 1.0,
    "perf/tokens_per_s": 900.0,
    "timer/weight_sync_s": 4.0,
    "timer/validation_s": 7.0,
    "callback/anything": 5.0,
}


@pytest.fixture
def sent(monkeypatch):
    """Stands in for Ray: the latest value of each series, by the name that Prometheus sees."""
    series = {}

    class Gauge:
        def __init__(self, name, description, tag_keys):
            self.name, self.keys = name, tag_keys

        def set(self, value, tags):
            assert set(tags) == set(self.keys)
            labels = ",".join(f"{key}={json.dumps(tags[key])}" for key in self.keys)
            series[f"ray_{self.name}{{{labels}}}"] = value

    monkeypatch.setitem(sys.modules, "ray.util.metrics", SimpleNamespace(Gauge=Gauge))
    return series


def feed(gauges):
    gauges.restarts({"trainer": 0, "rollout": 2})
    gauges.record(GRPO_STEP)
    gauges.saved(2)


def test_what_two_steps_send(sent):
    with closing(Gauges("a")) as gauges:
        feed(gauges)
        gauges.record({"step": 4, "train/skipped_update_count": 2, "val/loss_avg": 1.5})
    assert {name.removeprefix("ray_cosmos_ray_"): value for name, value in sent.items()} == {
        'step{run="a"}': 4,
        'loss{run="a",split="train"}': -0.5,
        'loss{run="a",split="val"}': 1.5,
        'reward{run="a",split="train"}': 0.25,
        'reward{run="a",split="val"}': 0.75,
        'grad_norm{run="a"}': 2,
        'tokens_per_second{run="a"}': 900,
        'phase_seconds{run="a",phase="weight_sync"}': 0,
        'phase_seconds{run="a",phase="validation"}': 7,
        'staleness{run="a"}': 1,
        'skipped_updates{run="a"}': 3,
        'restarts{run="a",role="trainer"}': 0,
        'restarts{run="a",role="rollout"}': 2,
        'checkpoint_step{run="a"}': 2,
    }


def test_a_long_step_leaves_no_gap(sent):
    with closing(Gauges("a")) as gauges:
        feed(gauges)
        before = dict(sent)
        sent.clear()  # as Ray does at each export
        wait_for(lambda: sent == before, "the same values again", seconds=30)


def test_the_thread_ends_with_its_gauges(sent):
    thread = Gauges("a")._thread
    thread.join(30)
    assert not thread.is_alive()


def test_rays_own_gauges_take_the_values_without_a_cluster():
    with closing(Gauges('é "\ud800')) as gauges:
        feed(gauges)


def test_dashboard_manual_and_gauges_agree(sent):
    with closing(Gauges("a")) as gauges:
        at_start = set(sent)
        feed(gauges)
    names = {f"ray_cosmos_ray_{name}" for name in GAUGES}
    assert {series.partition("{")[0] for series in sent} == names
    assert set(re.findall(r"ray_\w+", " ".join(dashboard_queries("a")))) == names
    for query in dashboard_queries("a"):
        tag, name = re.search(r'by \((\w+)\) \(ray_cosmos_ray_(\w+)\{run="a"\}', query).groups()
        assert tag == (GAUGES[name][1] or "run")
    _, run = dashboard()["templating"]["list"]
    assert re.search(r"ray_\w+", run["query"])[0] + '{run="a"}' in at_start
    manual = (CONFIGS.parents[1] / "docs" / "monitoring.md").read_text()
    assert [name for name in GAUGES if f"| `{name}` |" not in manual] == []


@contextmanager
def serving(text):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.runs
def test_prometheus_answers_every_query_of_the_dashboard(sent, tmp_path):
    run, discovery = 'a "b".é', tmp_path / "ray" / "discovery.json"
    with closing(Gauges(run)) as gauges:
        feed(gauges)
    page = "".join(f"{series} {value}\n" for series, value in sent.items())
    with serving(page) as address, scraping(tmp_path, discovery) as query:
        discovery.parent.mkdir()  # late, as when Ray starts after Prometheus
        discovery.write_text(json.dumps([{"labels": {"job": "ray"}, "targets": [address]}]))
        wait_for(lambda: query("ray_cosmos_ray_step"), "a scrape")
        assert [expr for expr in dashboard_queries(run) if not query(expr)] == []
        assert not any(map(query, dashboard_queries("another")))
        (rewards,) = [query(expr) for expr in dashboard_queries(run) if "reward" in expr]
    assert {r["metric"]["split"]: r["value"][1] for r in rewards} == {
        "train": "0.25",
        "val": "0.75",
    }
