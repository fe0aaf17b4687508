"""Samples, jobs and files, from a real Serve instance."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as tiny
from tests.services import wait_for
from tests.serving.server import LONG, PICTURE, Client, png

pytestmark = pytest.mark.ray

OURS = "ray_cosmos_ray_serve_"
NULLS = dict.fromkeys([*Sample.model_fields, "tensors_file", "pickle_file"])


def test_upstreams_client_with_all_its_nulls_gets_what_generate_makes(server, cosmos3, tmp_path):
    (tmp_path / "first.png").write_bytes(png())
    clip = {
        "name": "clip",
        "model_mode": "image2video",
        "num_frames": 5,
        "vision_path": "first.png",
    }
    moves = {"name": "moves", "model_mode": "wam", "domain_name": "av", "action_chunk_size": 4}
    samples = [PICTURE | {"name": "cup"}, PICTURE | clip, PICTURE | clip | moves]
    file = tiny.write_samples(tmp_path / "samples.jsonl", *samples)
    tiny.run("-i", file, "-o", tmp_path, "--checkpoint-path", cosmos3("nano"))
    golden = {"extra": {"golden_vision_path": "https://nowhere.invalid/a.mp4"}}
    for sample in samples:
        sent = {"vision_path": server.upload("first.PNG", png())} if "vision_path" in sample else {}
        result = server.ok("/generate", NULLS | sample | sent | golden)
        assert list(result) == ["args", "status", "message", "stack_trace", "outputs"]
        assert (result["status"], result["args"]["name"]) == ("success", sample["name"])
        (made,), (served,) = tiny.result_in(tmp_path / sample["name"])["outputs"], result["outputs"]
        assert re.fullmatch(r"generate_\d{8}_\d{6}_[0-9a-f]+/vision\.(jpg|mp4)", served["files"][0])
        np.testing.assert_allclose(
            *(o["content"].get("action", 0) for o in (made, served)), atol=1e-4
        )
        (file := tmp_path / "served").write_bytes(server.output(result))
        ours, theirs = (read_frames(str(each), "").frames for each in (file, made["files"][0]))
        assert np.abs(ours.astype(int) - theirs).mean() < 0.1  # threads may round otherwise


def test_the_models_and_an_unknown_one(server):
    assert (
        server.ok("/models")
        == server.ok("/info")["models"]
        == ["nano", "libero", "droid", "pusher", "judge"]
    )
    assert server.ok("/info")["environment"].keys() == {"cosmos3_version", "commit_sha"}
    reply = server.post("/generate", json=PICTURE | {"model": "judge"})
    assert reply.status_code == 404 and "Choose from nano" in reply.json()["detail"]


def test_several_outputs_have_following_seeds_and_an_output_can_be_an_input(server):
    two = server.ok("/generate", PICTURE | {"num_outputs": 2, "model": "NANO"})
    second = server.ok("/generate", PICTURE | {"seed": 2})
    first, other, alone = (
        np.asarray(Image.open(io.BytesIO(server.output(*each))), int)
        for each in [(two, 0), (two, 1), (second, 0)]
    )
    assert np.abs(other - alone).mean() < 0.1 < 2 < np.abs(first - alone).mean()
    edit = {"model_mode": "image2image", "vision_path": second["outputs"][0]["files"][0]}
    assert server.ok("/generate", PICTURE | edit)["status"] == "success"


def test_a_job_shows_its_progress_and_is_cancelled_and_a_full_queue_answers_429(server):
    jobs = [server.ok("/jobs", LONG | {"num_outputs": 4}) for _ in range(2)]
    assert jobs[0]["status"] in ("queued", "running")
    full = server.post("/generate", json=PICTURE)
    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    status = next(each for each in server.follow(jobs[0]) if each["step"])
    assert (status["status"], status["steps"]) == ("running", 100) and 0 < status["progress"] < 1
    for job in jobs:
        with ThreadPoolExecutor() as pool:
            replies = pool.map(server.delete, [f"/jobs/{job['id']}"] * 3)
        assert [reply.json()["status"] for reply in replies] == ["cancelled"] * 3
    *_, end = server.follow(server.ok("/jobs", PICTURE))
    assert (end["status"], end["progress"]) == ("succeeded", 1)
    for _ in range(6):  # whichever gateway answers
        assert server.ok(f"/jobs/{end['id']}") == server.delete(f"/jobs/{end['id']}").json() == end
        assert server.ok(f"/jobs/{jobs[0]['id']}")["status"] == "cancelled"


def test_a_client_that_leaves_frees_its_places(server):
    def statuses():
        notes = set(server.folder.glob("outputs/*/job.json")) - earlier
        return sorted(json.loads(note.read_text())["status"] for note in notes)

    earlier = set(server.folder.glob("outputs/*/job.json"))
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(server.post, "/generate", json=LONG | {"num_outputs": 4}, timeout=1)
    wait_for(lambda: server.post("/generate", json=PICTURE).ok, "a place")
    wait_for(lambda: statuses() == ["cancelled", "cancelled", "succeeded"], "both to end", 30)


def test_a_job_that_an_earlier_server_left_unfinished_is_a_retryable_failure(server):
    (folder := server.folder / "outputs" / f"generate_20260101_000000_{'0' * 16}").mkdir()
    (folder / "job.json").write_text(json.dumps({"id": folder.name, "status": "running"}))
    assert server.ok(f"/jobs/{folder.name}")["error"]["retryable"]


def test_outputs_come_in_ranges_and_never_as_a_page(server):
    path = f"/outputs/{server.upload('../../a.html', b'0123456789')}"
    assert server.get(path).headers["Content-Type"] == "application/octet-stream"
    for asked, part in {"2-4": b"234", "8-": b"89", "-3": b"789", "0-99": b"0123456789"}.items():
        reply = server.get(path, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.content) == (206, part)
    assert server.get(path, headers={"Range": "bytes=10-"}).status_code == 416
    for name in ("..%2Fstats.json", f"{path[9:]}%00", f"{path[9:]}%2F..%2F..%2F..%2Fstats.json"):
        assert server.get(f"/outputs/{name}").status_code == 404


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"width": 1024, "height": 512}, "--max-pixels"),
        ({"model_mode": "text2video", "num_frames": 37}, "--max-frames"),
        ({"num_steps": 101}, "--max-steps"),
        ({"num_outputs": 5}, "--max-outputs"),
        ({"model_mode": "reasoner", "max_new_tokens": 49}, "--max-tokens"),
        ({"prompt": "a" * 60_001}, "--max-prompt-characters"),
        ({"Model": "nano", "Model_Mode": "reasoner", "model_mode": None}, "under those keys"),
        ({"num_step": 3}, "Did you mean num_steps?"),
        ({"pickle_file": "a.pkl"}, "refused"),
        ({"model_mode": "image2image", "vision_path": b"no picture"}, "cannot decode"),
        ({"model_mode": "image2image", "vision_path": png(520, 512)}, "--max-input-pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_excessive_request_is_refused_before_it_is_a_job(server, fields, cause):
    fields = {k: server.upload("a.png", v) if type(v) is bytes else v for k, v in fields.items()}
    reply = server.post("/jobs", json=PICTURE | fields)
    assert reply.status_code == 422 and cause in reply.json()["detail"]


def test_a_long_video_and_a_large_body_are_refused(server, tmp_path):
    write_video(tmp_path / "a.mp4", tiny.footage(41, 32, 32), 24, 5)
    sent = {"vision_path": server.upload("a.mp4", (tmp_path / "a.mp4").read_bytes())}
    reply = server.post("/jobs", json=PICTURE | sent | {"model_mode": "image2image"})
    assert reply.status_code == 422 and "41 is over" in reply.text
    assert server.post("/uploads", files={"file": bytes(2**20)}).status_code == 413
    assert server.post("/jobs", data=(bytes(2**16) for _ in range(17))).status_code == 413


def test_a_failure_in_the_replica_names_its_cause_and_no_path(server):
    sent = {
        "vision_path": server.upload("a.png", png()),
        "action_path": server.upload("a.json", b"["),
    }
    fields = {"model_mode": "forward_dynamics", "domain_name": "av", "action_chunk_size": 4}
    reply = server.post("/generate", json=PICTURE | sent | fields)
    assert reply.status_code == 422 and "action_path: action.json" in reply.text
    assert "Traceback" not in reply.text


def test_files_and_urls_are_read_only_where_the_operator_allows(server, sites):
    (server.folder / "allowed" / "a.png").write_bytes(png())
    good, other = f"http://{sites.allowed.host}", f"http://{sites.other.host}"
    for source, status in {
        f"{server.folder}/allowed/a.png": 200,
        f"{server.folder}/stats.json": 403,
        f"{good}/a.png?to=/b.png": 200,
        f"{other}/a.png": 403,
        f"{good}/a.png?to={other}/a.png": 403,
    }.items():
        edit = {"model_mode": "image2image", "vision_path": source}
        assert server.post("/generate", json=PICTURE | edit).status_code == status, source
    for key in ("prompt_path", "negative_prompt_file", "defaults_file"):
        assert server.post("/jobs", json={key: f"{server.folder}/stats.json"}).status_code == 403
    defaults = server.upload("d.json", json.dumps({"prompt_path": "../../stats.json"}).encode())
    assert server.post("/jobs", json={"defaults_file": defaults}).status_code == 403
    assert sites.other.asked == []


def test_the_token_covers_all_but_the_health_check(server):
    stranger, output = Client(server.port, "another-token"), server.upload("a.txt", b"a")
    for path in ("/models", "/info", "/ui/", "/metrics", "/openapi.json", f"/outputs/{output}"):
        assert (stranger.get(path).status_code, server.get(path).status_code) == (401, 200)
    assert stranger.post("/generate", json=PICTURE).status_code == 401
    assert stranger.get("/healthz").ok


def test_prometheus_gets_our_metrics_and_serves(server):
    server.ok("/generate", PICTURE)

    def counted():
        families = text_string_to_metric_families(server.get("/metrics").text)
        names = {s.name for family in families for s in family.samples if s.value > 0}
        ours = ("requests_total", "jobs_total", "batch_size_count", "work_seconds_sum")
        return names >= {"ray_serve_num_http_requests_total", *(OURS + name for name in ours)}

    wait_for(counted, "the metrics", 60, pause=1)
