"""A replica's work without Ray: batches, cancelling, and new versions."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from cosmos_ray.cli.main import main
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.protocols.batch import Example
from cosmos_ray.serving.messages import (
    Act,
    Conversation,
    Held,
    Hold,
    Order,
    Refusal,
    Score,
    Started,
    Step,
    Words,
)
from tests import support, vision
from tests.inference.test_reasoner import Stock, ask
from tests.services import wait_for
from tests.serving.server import (
    PICTURE,
    SMALL_DROID,
    Asked,
    bench,
    droid_observation,
    retrain,
    served,
)

pytestmark = pytest.mark.runs

WATCHED = {"watch": True, "watch_interval_s": 0.05}
GREEDY = Sampling(max_tokens=8, temperature=0)


def order(**fields):
    return Order(Sample(**PICTURE | {"num_frames": 1, "resolution": "256"} | fields), {})


def picture(bench, **fields):
    return Asked(bench, order(**fields)).value().files["vision.jpg"]


def swapped(bench, change):
    before = bench.model.served.version
    change()
    wait_for(lambda: bench.model.served.version != before, "the new version", 60)


def test_alike_samples_share_a_batch_and_one_that_nobody_awaits_stops(cosmos3):
    model = served(cosmos3("nano"), {"max_model_len": 600}, user_config={"max_batch_size": 3})
    with bench(model, "generate") as replica:
        endless = Asked(replica, order(num_steps=1000))
        endless.until(Step)
        kinds = [{}, {"num_steps": 3}, {"width": 576, "height": 576}, {}, {}, {}]
        waiting = [Asked(replica, order(**fields)) for fields in kinds]
        replica.drop(endless.ticket)
        assert [asked.until(Started).batch for asked in waiting] == [3, 1, 1, 3, 3, 1]
        assert all(asked.value().files["vision.jpg"] for asked in waiting)
        assert endless._heard.qsize() < 500


def test_a_guardrail_blocks_its_own_sample_or_chat_alone(cosmos3, tmp_path):
    (tmp_path / "words.txt").write_text("knife")
    model = served(cosmos3("nano"), {"guardrails": {"blocklist": str(tmp_path / "words.txt")}})
    with bench(model, "generate") as replica:
        bad, good = Asked(replica, order(prompt="A knife.")), Asked(replica, order())
        assert good.value().files
        with pytest.raises(Refusal, match="blocklist blocked the prompt"):
            bad.value()
    with bench(model, "chat") as replica:
        with pytest.raises(Refusal, match="blocked"):
            Asked(replica, Conversation(ask(text="A knife").messages, GREEDY, 0)).value()
        stream = Asked(replica, Conversation(ask().messages, ask().sampling, 0, streamed=True))
        assert stream.value().text and not any(isinstance(e, Words) for e in stream.events)


def test_a_generator_takes_new_weights_and_keeps_its_own_if_they_are_broken(
    cosmos3, tmp_path, caplog
):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "model")
    with bench(served(folder, **WATCHED), "generate") as replica:
        first = picture(replica)
        swapped(replica, lambda: retrain(folder))
        with bench(served(folder), "generate") as fresh:
            assert picture(replica) == (second := picture(fresh)) != first
        retrain(folder, float("nan"))
        wait_for(lambda: "NaN" in caplog.text, "the warning", 60)
        (folder / "vae/diffusion_pytorch_model.safetensors").write_text("half a file, in place")
        wait_for(lambda: "cannot load" in caplog.text, "the warning", 60)
        assert picture(replica) == second


def test_chats_with_and_without_media_run_side_by_side_as_each_would_alone(vlm, tmp_path):
    vision.write_image(tmp_path / "a.png", 32, 16, 0), vision.write_video(tmp_path / "a.mp4", 0)
    shown = [
        {"type": k, "path": str(tmp_path / n)} for k, n in [("image", "a.png"), ("video", "a.mp4")]
    ]
    questions, stock = [ask(shown[0]), ask(), ask(shown[1]), ask(text="Hi")], Stock(vlm("qwen3_vl"))
    with bench(served(vlm("qwen3_vl")), "chat") as replica:
        asked = [Asked(replica, Conversation(q.messages, q.sampling, 0)) for q in questions]
        assert [each.value().text for each in asked] == list(map(stock.answer, questions))
        assert asked[-1].events[0].batch > 1
        icy = ask(temperature=1e-44, top_k=2**70)
        assert Asked(
            replica, Conversation(icy.messages, icy.sampling, 0)
        ).value().text == stock.answer(icy)


def test_a_runs_new_export_is_swapped_in_only_once_it_is_whole(tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, algorithm="sft")
    run = support.train(recipe, "rl.max_steps=1").output_dir
    question = Conversation([{"role": "user", "content": "1+2="}], GREEDY, 0)
    with bench(served(run, **WATCHED), "chat") as replica:
        before = Asked(replica, question).value()
        record = (run / "export/cosmos_ray.json").rename(tmp_path / "record")
        assert replica.model.served.version_now() is None
        record.rename(run / "export/cosmos_ray.json")
        swapped(replica, lambda: support.train(recipe, "rl.max_steps=12"))
        assert main(["export", str(run), "-o", str(tmp_path / "copy")]) == 0
        after = Asked(replica, question).value()
    (link := tmp_path / "current").symlink_to(tiny_model)
    (tmp_path / "next").symlink_to(tmp_path / "copy")
    with bench(served(link, **WATCHED), "chat") as replica:
        swapped(replica, lambda: (tmp_path / "next").replace(link))
        assert Asked(replica, question).value() == after != before


def test_a_connection_keeps_its_policy_while_new_ones_get_the_next(cosmos3, tmp_path):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "model")
    (folder / "cosmos_ray_policy.json").write_text(json.dumps(SMALL_DROID))

    def act(hold, **changes):
        return Asked(replica, Act((droid_observation() | changes,), 0, hold)).value()[0].actions

    with bench(served(folder, **WATCHED), "policy") as replica:
        old = (holding := Asked(replica, Hold("robot"))).until(Held).version
        first = act("robot")
        moved = act("robot", **{"observation/joint_position": np.ones(7)})
        assert not np.allclose(first, moved, atol=1e-3)
        swapped(replica, lambda: retrain(folder))
        assert np.array_equal(act("robot"), first) and not np.allclose(act(None), first, atol=0.01)
        replica.drop(holding.ticket)
        act(None)
        assert Asked(replica, Hold("again", old)).until(Held).retryable


def test_a_classifier_is_served_as_a_reward(tiny_model, tmp_path):
    config = AutoConfig.from_pretrained(tiny_model, num_labels=1)
    (stock := AutoModelForSequenceClassification.from_config(config)).save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(tiny_model)).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    model = served(tmp_path)
    assert model.endpoints == ("reward",)
    example = Example("3+4=", {}, None, "row")
    with bench(model, "reward") as replica, torch.no_grad():
        scores = Asked(replica, Score(((example, "7", []), (example, "12", [])), 0, 0)).value()
        replica.model._worker.close()
        inputs = [tokenizer(text, return_tensors="pt") for text in ("3+4=7", "3+4=12")]
        assert scores == pytest.approx([stock(**each).logits.item() for each in inputs], abs=1e-5)
