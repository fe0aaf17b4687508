import base64
import datetime
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

import cv2
import numpy as np
import pytest

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards import queue_service, service
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.scorer import Candidates
from tests.rewards.support import groups_of_one, scores_of, worker

TOKEN = "made/up-for-the-test"
ROW = Example("3+4=", {"day": datetime.date(2020, 1, 2), "gap": float("nan")}, "7", "row")
VIDEO = np.random.default_rng(0).integers(1, 256, (5, 4, 6, 3), np.uint8)


class Judge(BaseHTTPRequestHandler):
    """Gives the server's scripted replies, and after them scores by length."""

    def do_POST(self):
        items = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["items"]
        self.server.seen.append(SimpleNamespace(items=items, headers=self.headers))
        texts = [item.get("completion", item.get("frames")) for item in items]
        if "hang" in texts:
            self.server.finished.wait()
            return
        usual = (200, json.dumps({"scores": [len(text) or None for text in texts]}), {})
        self.answer(*(self.server.script.pop(0) if self.server.script else usual))

    def answer(self, status, body, headers):
        if status is not None:
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Queue(Judge):
    """Cosmos's protocol. It scores a sample by its first value, after the scripted replies."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        seen = SimpleNamespace(path=self.path, headers=self.headers)
        if self.path == "/score":
            line, array = body.split(b"\n", 1)
            seen.about, seen.array = json.loads(line), np.load(io.BytesIO(array))
            usual = {"uuid": str(len(self.server.seen)), "replica_id": "replica-7"}
        else:
            seen.form = dict(parse_qsl(body.decode()))
            value = int(self.server.seen[int(seen.form["uuid"])].array.flat[0])
            usual = {
                "scores": {"verdict": ["Good"], seen.form["type"]: [value], "half": [value / 2]}
            }
        self.server.seen.append(seen)
        scripted = self.server.script and self.server.script.pop(0)
        self.answer(*(scripted or (200, json.dumps(usual), {})))


queued = pytest.mark.parametrize("server", [Queue], indirect=True)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JUDGE_TOKEN", TOKEN + "\n")


@pytest.fixture
def server(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), getattr(request, "param", Judge)) as server:
        server.seen, server.script, server.finished = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/score"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    for module in (service, queue_service):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: 0)
        )
    return pauses


def term(url, **args):
    return RewardTerm(function="http", args={"url": url, "token_env": "JUDGE_TOKEN"} | args)


def scores(url, *texts, **args):
    reward = RewardFunction(term(url, **args))
    reward.load(RewardSettings())
    return reward(Candidates(ROW, texts, [[1]] * len(texts)))


def test_the_protocol(server):
    assert scores(server.url, "ab", "", "c", batch_size=2) == [2, None, 1]
    _, last = server.seen
    columns = {"day": "2020-01-02", "gap": None}
    assert last.items == [
        {"prompt": "3+4=", "completion": "c", "reference": "7", "columns": columns}
        | {"completion_ids": [1]}
    ]
    assert last.headers["Authorization"] == f"Bearer {TOKEN}"
    assert last.headers["Content-Type"] == "application/json"


def test_the_check_before_a_run_sends_nothing(server):
    reward = RewardFunction(term(server.url))
    reward.check(ROW)
    reward.check_columns_exist()
    assert server.seen == []


def test_passing_failures_are_tried_again(server, pauses):
    server.script = [
        (503, "", {"Retry-After": "soon"}),
        (None, "", {}),
        (429, "", {"Retry-After": "7"}),
        (200, "{", {"Content-Length": 99}),
    ]
    assert scores(server.url, "abc", retries=4) == [3]
    assert pauses == [0.5, 1, 7, 4]


def test_retries_are_bounded(pauses):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"127.0.0.1.*could not be reached.*args.retries=2"):
            scores(f"http://127.0.0.1:{deaf.getsockname()[1]}", "a", retries=2)
    assert pauses == [0.5, 1]


@pytest.mark.parametrize(
    ("status", "body", "headers", "message"),
    [
        (401, "x" * 190 + TOKEN, {}, r"answered 401 'x+\*\*\*'"),
        (403, TOKEN.replace("/", r"\/"), {}, r"answered 403 '\*\*\*'"),
        (307, "", {"Location": "/elsewhere"}, "Redirects are not followed"),
        (429, "", {"Retry-After": "60"}, "waiting 60 s.*reward.timeout_s=30"),
        (200, "<html>", {}, "sent '<html>'"),
        (200, '{"scores": ["1"]}', {}, "a number or null"),
        (200, '{"scores": [true]}', {}, "a number or null"),
        (200, '{"scores": [1, 2]}', {}, "2 scores for 1 items"),
        pytest.param(200, '{"scores": [1]}' + " " * 2**20, {}, "over 1048576 bytes", id="large"),
    ],
)
def test_other_failures_stop_at_once_and_hide_the_token(server, status, body, headers, message):
    server.script = [(status, body, headers)]
    with pytest.raises(UserError, match=f"{server.url} .*{message}") as caught:
        scores(server.url, "a")
    assert len(server.seen) == 1 and "made" not in str(caught.value)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"url": "127.0.0.1/score"}, "args.url"),
        ({"url": f"http://me:{TOKEN[:4]}@127.0.0.1"}, "Use args.token_env"),
        ({"token_env": TOKEN}, "args.token_env names is not set"),
        ({"token_env": "TWO_LINES"}, "more than visible ASCII"),
        ({"type": "hpsv3"}, "args.fetch_url: Field required"),
        ({"type": "a", "fetch_url": f"http://me:{TOKEN[:4]}@127.0.0.1"}, "Use args.token_env"),
        ({"retries": -1}, "args.retries"),
        ({"retrys": 1}, "Did you mean retries"),
    ],
)
def test_mistakes_in_the_args(server, monkeypatch, args, message):
    monkeypatch.setenv("TWO_LINES", f"{TOKEN}\n{TOKEN}")
    with pytest.raises(UserError, match=message) as caught:
        RewardFunction(term(**{"url": server.url} | args))
    assert "made" not in str(caught.value)


def test_groups_of_one_share_requests_and_no_child_imports_torch(server):
    with_a = RewardTerm(function="format", weight=10, args={"pattern": "a"})
    with worker(term(server.url, batch_size=3), with_a) as scorer:
        results = scorer.score(groups_of_one("p", ["a", "bb", "", "aaaa"]), 1, set())
        for process in scorer._processes:
            assert "libtorch" not in Path(f"/proc/{process._child.pid}/maps").read_text()
    assert [scored.reward for scored in results.values()] == [11, 2, 0, 14]
    assert [len(request.items) for request in server.seen] == [3, 1]


def test_a_hanging_item_costs_only_its_own_score_and_its_own_process(server):
    other = RewardTerm(function="format")
    with worker(term(server.url, batch_size=2), other, timeout_s=0.5) as scorer:
        children = [process._child for process in scorer._processes]
        results = scorer.score(groups_of_one("p", ["a", "hang", "bb", "ccc"]), 1, set())
        assert [child.poll() is None for child in children] == [True, False]
    assert [scored.timed_out for scored in results.values()] == [False, True, False, False]
    assert [results[n].reward for n in (0, 2, 3)] == [1, 2, 3]
    assert [len(request.items) for request in server.seen] == [2, 1, 1, 1, 1]


def test_frames_go_as_png_files_in_requests_of_a_limited_size(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_FRAME_BYTES", 500)  # a frame has about 190
    videos = [VIDEO[:1], VIDEO[1:2], VIDEO, VIDEO[:1]]
    assert scores_of(term(server.url), videos, "a cat") == [1, 1, 5, 1]
    assert [len(request.items) for request in server.seen] == [2, 1, 1]
    (item,) = server.seen[1].items
    files = [np.frombuffer(base64.b64decode(frame), np.uint8) for frame in item.pop("frames")]
    assert np.array_equal([cv2.imdecode(file, cv2.IMREAD_COLOR_RGB) for file in files], VIDEO)
    assert item == {"prompt": "a cat", "reference": None, "columns": {}, "fps": 8}


def queue_term(server, **args):
    return term(server.url, fetch_url=f"{server.url}/pull", type="hpsv3", **args)


@queued
def test_cosmos_s_protocol(server):
    found = scores_of(queue_term(server, batch_size=2), [VIDEO[1:2], VIDEO, VIDEO[2:3]], "a\ncat")
    assert found == [VIDEO[n, 0, 0, 0] for n in (1, 0, 2)]
    assert ["pull" in request.path for request in server.seen] == [0, 0, 1, 1, 0, 1]
    picture, video, pull = server.seen[:3]
    about = {"prompts": ["a\ncat"], "reward_fn": {"hpsv3": 1}}
    assert picture.about == about | {"media_type": "image"}
    assert video.about == about | {"media_type": "video", "video_infos": [{"video_fps": 8}]}
    assert picture.array.dtype == np.uint8 and np.array_equal(picture.array, VIDEO[1:2])
    assert np.array_equal(video.array, np.einsum("thwc->cthw", VIDEO)[None])
    assert picture.headers["Content-Type"] == "application/octet-stream"
    assert pull.form == {"uuid": "0", "type": "hpsv3"}
    assert pull.headers["Content-Type"] == "application/x-www-form-urlencoded"
    assert pull.headers["X-Lepton-Replica-Target"] == "replica-7"
    assert {request.headers["Authorization"] for request in server.seen} == {f"Bearer {TOKEN}"}
    with pytest.raises(UserError, match="scores pictures or videos"):
        RewardFunction(queue_term(server)).check(ROW)


@queued
def test_a_pending_score_is_polled_and_costs_no_retry(server, pauses):
    busy, pending = (503, "", {}), (202, '{"status": "pending"}', {})
    unknown = (400, '{"message": "Not found scores for 1"}', {})
    server.script = [busy, None, pending, unknown, busy, pending]
    found = scores_of(queue_term(server, retries=1, score_key="half"), [VIDEO])
    assert found == [VIDEO.flat[0] / 2] and pauses == [0.5, 0.05, 0.1, 0.5, 0.2]
    server.script = [None, (200, '{"scores": {"ocr_reward": [0.25]}}', {})]
    assert scores_of(queue_term(server), [VIDEO]) == [0.25]


@queued
@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([(200, "{}")], 'score sent .*must reply {"uuid"'),
        ([(200, r'{"uuid": "0", "replica_id": "a\nb"}')], "score sent "),
        (
            [None, (400, f"no such type for {TOKEN}")],
            r"pull answered 400 'no such type for \*\*\*'",
        ),
        ([None, (200, '{"error": "out of memory", "scores": null}')], "pull sent .*out of memory"),
        ([None, (200, '{"scores": {"vq": [1], "mq": [2]}}')], "'vq, mq'. Set args.score_key"),
        ([None, (200, '{"scores": {"hpsv3": [1, 2]}}')], r"\[NUMBER\]"),
        ([None, (200, '{"scores": {"hpsv3": [true]}}')], r"\[NUMBER\]"),
    ],
)
def test_a_queue_s_failures_stop_at_once(server, replies, message):
    server.script = [reply and (*reply, {}) for reply in replies]
    with pytest.raises(UserError, match=message):
        scores_of(queue_term(server), [VIDEO])
    assert len(server.seen) == len(replies)
