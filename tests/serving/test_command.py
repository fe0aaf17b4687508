"""What `cosmos-ray serve` makes of a checkpoint and its flags, before Ray starts."""

import json
import socket

import pytest

from cosmos_ray.cli import serve
from cosmos_ray.cli.main import main, parse
from cosmos_ray.serving.app import autoscaling_of, posts_for
from cosmos_ray.serving.catalog import describe_all


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Only the small files, which are all that is read before a replica starts."""
    generator = {"transformer/config.json": {"action_gen": True}}
    generator |= {"config.json": {"a": 1}, "model_index.json": {"enable_safety_checker": False}}
    for name, files in {
        "world": generator,
        "Cosmos3-Nano-Policy-DROID": generator,
        "my run/export": {"config.json": {"a": 1}, "cosmos_ray.json": {}},
        "judge": {"config.json": {"architectures": ["BertForSequenceClassification"]}},
        "orphan": {"adapter_config.json": {}},
    }.items():
        for file, content in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(json.dumps(content))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COSMOS_RAY_TOKEN", raising=False)
    return ["world", "Cosmos3-Nano-Policy-DROID", "my run", "judge"]


def planned(*words):
    settings = serve.settings_from(parse(["serve", *words]))
    return settings.app, describe_all(settings)


def test_each_checkpoint_gets_its_endpoints_and_its_share_of_a_gpu(folders):
    app, models = planned("--checkpoint-path", *folders, "--reward", "exact_match", "--max_steps=7")
    posts = {(p.served.name, p.endpoint): p.gpus for p in posts_for(models, app, "cuda")}
    assert posts == {
        ("world", "generate"): 0.6,
        ("world", "chat"): 0.4,
        ("Cosmos3-Nano-Policy-DROID", "policy"): 1,
        ("my-run", "chat"): 1,
        ("judge", "reward"): 1,
        ("reward", "reward"): 0,
    }
    assert [autoscaling_of(models[0], each).min_replicas for each in ("generate", "chat")] == [1, 0]
    assert app.limits.steps == 7 and not any(m.checkpoint and m.setup.guarded for m in models)


def test_the_ranks_of_a_replica_cannot_land_on_one_gpu(folders):
    def shares(*flags):
        app, models = planned("--checkpoint-path", "world", "--world-size", "4", *flags)
        return {p.endpoint: (p.layout.ranks, p.gpus) for p in posts_for(models, app, "cuda")}

    assert shares() == {"generate": (4, 0.6), "chat": (1, 0.4)}
    assert shares("--gpus", "0.8") == {"generate": (4, 0.8), "chat": (1, 0.32)}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("world --host 0.0.0.0", "needs a token"),
        ("world --max-queue 0", "--max-queue: Input should be greater than 0"),
        ("world --gpus 2", "--gpus: Input should be less"),
        ("world --allowed-hosts http://a.invalid/", "--allowed-hosts:"),
        ("world --world-size 3 --cp-size 2", "--world-size 3 must be a multiple of 2"),
        ("world --world-size 2 --gpus 0.5", "need a GPU each"),
        ("world --policy droid --cp-size 2", "--cp-size 2 divides only the endpoint generate"),
        ("judge --cfgp-size 2", "divides a generator"),
        ("world --tensor-parallel-size 2 --device cpu", "needs vLLM"),
        ("world --name a/b", "--name:"),
        ("world world", "2 different names"),
        ("world --min-replicas 3 --max-replicas 2", "max_replicas"),
        ("world --min-replicas many", "min_replicas"),
        ("world --endpoints policy", "lacks a policy's conventions"),
        ("world --policy libero", "--action-stats-path"),
        ("world --policy droid --min-replicas 0", "cannot wait"),
        ("world --policy droid --domain-name driod_lerobot", "Did you mean droid_lerobot?"),
        ("world --guardrail-blocklist none.txt", "none.txt"),
        ("judge --policy droid", "no action layers"),
        ("orphan", "names no base model"),
        ("nothing", "there is no folder nothing"),
        ("world --reward exact", "Did you mean exact_match?"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(folders, capsys, words, cause):
    assert main(["serve", "--dry-run", "--checkpoint-path", *words.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.runs
def test_fp8_is_refused_for_a_policy_of_another_family(pusher, capsys):
    words = ["serve", "--checkpoint-path", str(pusher), "--dry-run"]
    assert main(words) == 0 and main([*words, "--quantization-method", "fp8"]) == 2
    assert "only for Cosmos3" in capsys.readouterr().err


def test_a_short_token_and_a_taken_port_are_named(folders, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", "--checkpoint-path", "world", "--port", port]) == 2
    assert "Choose another --port" in capsys.readouterr().err
    for token, code in {"short": 2, "x" * 16: 0}.items():
        monkeypatch.setenv("COSMOS_RAY_TOKEN", token)
        assert (
            main(["serve", "--checkpoint-path", "world", "--host", "0.0.0.0", "--dry-run"]) == code
        )
