"""OpenAI's and OpenPI's own clients, and training's, against a real Serve instance."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from peft import PeftModel
from websockets.exceptions import InvalidStatus

from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.network import load_policy
from cosmos_ray.models.robots.transforms import commands_of, observation_of
from tests import cosmos3 as tiny
from tests import support
from tests.inference.test_reasoner import LENGTH, ONLY_LETTERS, Stock, ask
from tests.policies import outcomes, play
from tests.serving.server import HIGH, LOW, PICTURE, TOKEN, data_url, droid_observation, png, served

pytestmark = pytest.mark.ray

GREEDY = {"model": "nano", "temperature": 0, "max_tokens": LENGTH, "logit_bias": ONLY_LETTERS}


@pytest.fixture
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


def turn(text, **media):
    parts = [{"type": kind, kind: {"url": url}} for kind, url in media.items()]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def test_a_lora_tuned_reasoner_answers_about_videos_as_the_trained_model(chat, tuned, cosmos3):
    base, trained, merged = Stock(cosmos3("nano")), Stock(cosmos3("nano")), Stock(tuned / "merged")
    trained.model = PeftModel.from_pretrained(trained.model, tuned / "adapter")
    clips = [tuned / f"{seed}.mp4" for seed in (0, 1)]
    questions = [ask({"type": "video", "path": str(clip)}, text="Which?") for clip in clips]
    expected = [trained.answer(question, frames=8) for question in questions]  # at the run's rate
    assert expected == [merged.answer(question, frames=8) for question in questions]
    assert len({*expected, base.answer(questions[0], frames=8)}) == 3

    def answer(clip):
        messages = turn("Which?", video_url=data_url(clip.read_bytes(), "video/mp4"))
        return chat.chat.completions.create(messages=messages, **GREEDY).choices[0].message.content

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(answer, clips * 2)) == expected * 2


def test_a_stream_says_what_a_whole_reply_does_about_a_picture_from_anywhere(chat, server, sites):
    assert [model.id for model in chat.models.list()] == ["nano"]
    whole = chat.chat.completions.create(messages=turn("?", image_url=data_url(png())), **GREEDY)
    text = whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", LENGTH)
    for url in (server.upload("a.png", png()), f"http://{sites.allowed.host}/a.png"):
        options = {"stream": True, "stream_options": {"include_usage": True}, **GREEDY}
        *chunks, last = chat.chat.completions.create(messages=turn("?", image_url=url), **options)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        assert len(chunks) > 2 and last.usage == whole.usage
    stop = text[10:13]
    cut = chat.chat.completions.create(messages=turn("?", image_url=url), stop=stop, **GREEDY)
    assert cut.choices[0].message.content == text.partition(stop)[0]
    assert cut.choices[0].finish_reason == "stop"


def test_the_client_gets_errors_of_its_own_kinds(chat, server, sites):
    for error, cause, changes in [
        (openai.NotFoundError, "Choose from nano", {"model": "gpt"}),
        (openai.UnprocessableEntityError, "n is not supported", {"n": 2}),
        (openai.UnprocessableEntityError, "no token", {"logit_bias": {999: 1}, "stream": True}),
        (openai.PermissionDeniedError, "may not read", {"image_url": f"file://{server.folder}/a"}),
        (
            openai.PermissionDeniedError,
            "may not fetch",
            {"image_url": f"http://{sites.other.host}"},
        ),
    ]:
        media = {"image_url": changes.pop("image_url")} if "image_url" in changes else {}
        with pytest.raises(error, match=cause):
            chat.chat.completions.create(messages=turn("?", **media), **GREEDY | changes)
    assert sites.other.asked == []


def test_the_mode_reasoner_answers_as_generate_does(server, tuned, cosmos3, tmp_path):
    sample = {"name": "a", "model_mode": "reasoner", "prompt": "Which?", "max_new_tokens": 12}
    file = tiny.write_samples(tmp_path / "a.json", sample | {"vision_path": tuned / "0.mp4"})
    model = ["--checkpoint-path", cosmos3("nano"), "--adapter-path", tuned / "adapter"]
    tiny.run("-i", file, "-o", tmp_path, *model)
    clip = server.upload("a.mp4", (tuned / "0.mp4").read_bytes())
    result = server.ok("/generate", sample | {"vision_path": clip})
    assert (
        result["outputs"][0]["content"] == tiny.result_in(tmp_path / "a")["outputs"][0]["content"]
    )
    assert server.output(result) == (tmp_path / "a" / "reasoner_text.txt").read_bytes()


def test_upsampling_asks_the_models_own_reasoner(server):
    upsampling = {"prompt_upsampling": True, "prompt_upsampler_max_tokens": 4}
    reply = server.post("/generate", json=PICTURE | upsampling)
    assert reply.status_code == 422 and "no complete JSON caption" in reply.text


def test_openpis_client_drives_droid(server):
    robots = [WebsocketClientPolicy(f"ws://127.0.0.1:{server.port}/policies/droid", None, TOKEN)]
    robots.append(WebsocketClientPolicy(robots[0]._uri, None, TOKEN))
    about = robots[0].get_server_metadata()
    assert about["gripper"] == server.ok("/info")["details"]["droid"]["policy"]["gripper"]
    first, second, other = (robots[n].infer(droid_observation()) for n in (0, 0, 1))
    assert (first["action"].shape, first["action"].dtype) == ((32, 8), np.float32)
    assert np.array_equal(first["action"], other["actions"])  # each connection has the same seeds
    assert not np.allclose(first["action"], second["action"], atol=0.01)
    assert second["server_timing"]["prev_total_ms"] > first["server_timing"]["infer_ms"] > 0
    with pytest.raises(RuntimeError, match=r"(?s)^(?!.*Traceback).*lacks observation/joint"):
        robots[0].infer({k: v for k, v in droid_observation().items() if "joint" not in k})
    with pytest.raises(InvalidStatus, match="403"):
        WebsocketClientPolicy("127.0.0.1", server.port, "another-token")


def test_a_ppo_export_gives_openpis_client_the_actions_that_it_gives_in_process(server, practised):
    rules = served(practised).conventions
    family = load_policy(practised / "export", rules, torch.device("cpu"), torch.float32)
    robot = WebsocketClientPolicy(f"ws://127.0.0.1:{server.port}/policies/pusher", None, TOKEN)
    for seed, state in enumerate(np.random.default_rng(0).uniform(-0.5, 0.5, (3, 4))):
        sent = {"prompt": "push the puck onto the goal", "observation/state": state, "seed": seed}
        (decision,) = ActionSampler(family).act([observation_of(sent, rules, seed)])
        expected = commands_of(decision.actions, sent, rules)
        np.testing.assert_allclose(robot.infer(sent)["actions"], expected, atol=1e-6)
    with pytest.raises(RuntimeError, match="seed: send a whole number"):
        robot.infer(sent | {"seed": -1})


def test_eval_by_address_has_the_outcomes_of_eval_by_checkpoint(
    server, practised, tmp_path, monkeypatch
):
    words = ["--suite=push", "--starts=0-11", "--lanes=3"]
    by_address = [*words, "--policy-address", f"{server.url}/policies/pusher"]
    with pytest.raises(UserError, match="COSMOS_RAY_TOKEN"):
        play("eval", tmp_path / "served", *by_address)
    monkeypatch.setenv("COSMOS_RAY_TOKEN", TOKEN)
    play("eval", tmp_path / "served", *by_address)
    play("eval", tmp_path / "loaded", *words, "--checkpoint-path", practised)
    assert outcomes(tmp_path / "served") == outcomes(tmp_path / "loaded")
    assert {success for _, _, success, _ in outcomes(tmp_path / "served")} == {True, False}


def test_libero_by_http_and_by_websocket_is_generates_wam_denormalised(server, cosmos3, tmp_path):
    (tmp_path / "both.png").write_bytes(png(64, 32))
    sample = {"name": "a", "model_mode": "wam", "vision_path": "both.png", "prompt": "Open it."}
    sample |= {"domain_name": "libero", "raw_action_dim": 10, "view_point": "concat_view"}
    sample |= {"fps": 20, "num_steps": 2, "shift": 5, "seed": 0}
    file = tiny.write_samples(tmp_path / "a.json", sample)
    tiny.run("-i", file, "-o", tmp_path, "--checkpoint-path", cosmos3("nano"))
    raw = np.array(tiny.result_in(tmp_path / "a")["outputs"][0]["content"]["action"])
    expected = (raw + 1) / 2 * (HIGH - LOW) + LOW

    item = {"image": base64.b64encode(png(64, 32)).decode(), "prompt": "Open it."}
    item |= {"domain_name": "libero", "image_size": 32}
    reply = server.ok("/predict", item)
    np.testing.assert_allclose(reply["action"], expected, atol=1e-3)
    assert len(reply["video"]) == 17 and base64.b64decode(reply["video"][0])[1:4] == b"PNG"
    batch = server.ok("/predict_batch", {"items": [item | {"prompt": "Shut it."}, item]})["actions"]
    np.testing.assert_allclose(batch[1], expected, atol=1e-3)
    assert not np.allclose(batch[0], expected, atol=1e-3)

    left, right = np.hsplit(tiny.footage(1, 64, 32)[0], 2)
    seen = {"observation/image": left, "observation/wrist_image": right, "prompt": "Open it."}
    robot = WebsocketClientPolicy("127.0.0.1", server.port, TOKEN)
    actions = robot.infer(seen | {"observation/state": np.zeros(8)})["actions"]
    assert actions.shape == (16, 7)
    np.testing.assert_allclose(actions[:, :3], expected[:, :3], atol=1e-3)
    np.testing.assert_allclose(actions[:, 6], 1 - 2 * expected[:, 9], atol=1e-3)


def test_liberos_routes_fail_and_inform_as_upstreams(server):
    failed = server.ok("/", {"image": "AAAA", "prompt": "Open it."})
    assert failed.keys() == {"action", "error", "request_id"} and failed["action"] == []
    assert server.ok("/predict_batch", {"items": 3}).keys() == {"actions", "error"}
    as_json = {"Content-Type": "application/json"}
    assert server.post("/predict", data="{", headers=as_json).status_code == 400
    assert server.post("/predict", data="{}").json().keys() == {"error"}
    assert server.post("/predict_batch", json={"items": [{}] * 9}).status_code == 422
    assert server.ok("/") == {"status": "ok"}
    info = server.ok("/info")
    assert (info["raw_action_dim"], info["action_chunk_size"], info["fps"]) == (10, 16, 20)


def test_training_with_the_served_reward_is_training_with_the_function(
    server, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("JUDGE_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    args = f"{{url: '{server.url}/rewards/judge', token_env: JUDGE_TOKEN, batch_size: 8}}"
    rewards = []
    for name, change in {
        "here": [],
        "served": [f"rl.reward=[{{function: http, args: {args}}}]"],
    }.items():
        (tmp_path / name).mkdir()
        threads = torch.get_num_threads()
        run = support.train(support.write_recipe(tmp_path / name, tiny_model), *change)
        torch.set_num_threads(threads)
        rewards.append(support.history(run.output_dir, "train/reward_mean"))
    assert rewards[0] == rewards[1] and len(set(rewards[0])) > 1
