"""What has gone wrong for users of other Cosmos software, across the modes of `generate`."""

import json
import shutil
import socket

import pytest
from PIL import Image

from cosmos_ray.inference.batch.generating import Generating
from cosmos_ray.inference.reasoner import Reasoner
from cosmos_ray.video import write_video
from tests import cosmos3 as tiny
from tests.support import Transcriber

pytestmark = pytest.mark.runs

SMALL = {"prompt": "A cart", "width": 32, "height": 32, "num_steps": 1, "num_frames": 5}
ACTING = {"prompt": "Go", "domain_name": "av", "action_chunk_size": 4, "num_steps": 1}
ACTING |= {"vision_path": "a.mp4"}
MODES = {
    "text2image": SMALL | {"num_frames": 1},
    "image2image": SMALL | {"num_frames": 1, "vision_path": "a.png"},
    "text2video": SMALL | {"enable_sound": True},
    "image2video": SMALL | {"vision_path": "a.png"},
    "video2video": SMALL | {"vision_path": "a.mp4", "num_frames": 9},
    "forward_dynamics": ACTING | {"action_path": "a.json"},
    "inverse_dynamics": ACTING,
    "wam": ACTING,
    "reasoner": {"prompt": "What?", "max_new_tokens": 4},
}
SAMPLES = [fields | {"name": mode, "model_mode": mode} for mode, fields in MODES.items()]
SAMPLES += [SMALL | {"name": "transfer", "edge": {}, "vision_path": "a.mp4"}]
SAMPLES[-1]["num_video_frames_per_chunk"] = 5


@pytest.fixture
def words(tmp_path, cosmos3):
    Image.fromarray(tiny.footage(1, 32, 32)[0]).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", tiny.footage(5, 32, 32), 10, 10)
    (tmp_path / "a.json").write_text(json.dumps([[0] * 9]))

    def words(*samples, model=None):
        file = tiny.write_samples(tmp_path / "samples.jsonl", *samples)
        return "-i", file, "-o", tmp_path / "out", "--checkpoint-path", model or cosmos3("nano")

    return words


def test_each_mode_passes_its_guardrails_and_asks_nothing_of_a_network(
    words, tmp_path, monkeypatch
):
    tried = []

    def refuse(*address):
        tried.append(address)
        raise OSError("there is no network")

    (tmp_path / "words.txt").write_text("red car")
    flags = (*words(*SAMPLES), "--guardrail-blocklist", tmp_path / "words.txt")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    assert tiny.run(*flags) == dict.fromkeys([*MODES, "transfer"], "success") and not tried
    results = {each["name"]: tiny.result_in(tmp_path / "out" / each["name"]) for each in SAMPLES}
    for result in results.values():
        first = result["guardrails"][0]
        assert (first["check"], first["stage"], first["passed"]) == ("blocklist", "prompt", True)
    assert results["wam"]["action_space"]["normalized"] is False


@pytest.mark.parametrize(("mode", "other"), [("reasoner", Generating), ("text2image", Reasoner)])
def test_a_mode_loads_only_its_own_tower(words, monkeypatch, mode, other):
    monkeypatch.setattr(other, "__init__", lambda *_, **__: pytest.fail(f"{other} was built"))
    assert tiny.run(*words(MODES[mode] | {"name": "a", "model_mode": mode})) == {"a": "success"}


def test_an_untrained_domain_and_a_map_after_given_frames_are_warned_of(words, tmp_path, cosmos3):
    model = shutil.copytree(cosmos3("nano"), tmp_path / "model")
    trained = {"umi": {"domain_id": 6, "raw_action_dim": 10}}
    (model / "cosmos_ray_embodiments.json").write_text(json.dumps(trained))

    def said(sample):
        tiny.plan_of(*words(sample, model=model), dry=True, progress=(progress := Transcriber()))
        return progress.text

    acting = ACTING | {"model_mode": "wam"}
    assert "trained on umi, not on this domain" in said(acting)
    assert "not on this domain" not in said(acting | {"domain_name": "umi"})
    mapped = {"wsm": {"control_path": "a.mp4"}, "vision_path": "a.mp4"}
    assert "without given first frames" in said(mapped | {"num_first_chunk_conditional_frames": 1})
    assert "without given first frames" not in said(mapped)
