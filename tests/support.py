"""Tiny models, recipes and batches that the tests share."""

import json
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from cosmos_ray.algorithms.policy_loss import LogprobProbe
from cosmos_ray.cluster.group import LocalGroup, Member
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.config.training import OptimizerSettings, TrainerSettings
from cosmos_ray.controller import driver, stages
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.plan import algorithm_of, load_recipe
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.controller.row_check import encoder_of
from cosmos_ray.controller.team import Team, layout_of
from cosmos_ray.data.examples import read_checked
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.storage import locate
from cosmos_ray.workers.trainer import TrainerWorker

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
REAL_MODEL = os.environ.get("COSMOS_RAY_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
REAL_VLM = os.environ.get("COSMOS_RAY_TEST_VLM", "HuggingFaceTB/SmolVLM-256M-Instruct")
REWARDS = ROOT / "tests" / "user_rewards.py"

# Padding is the end token, there is a second end token, and "ab" can be split in two ways.
VOCAB = ["<eos>", "<end>", "<unk>", *"0123456789+=: abcdefgh", "ab"]
VOCAB += [f"<spare{n}>" for n in range(32 - len(VOCAB))]
EOS, END = 0, 1


def write_model(folder, model_type="llama", seed=0, dtype=torch.float32, **shape):
    """A real architecture with tiny random weights, saved in the published layout."""
    torch.manual_seed(seed)
    sizes = {
        "vocab_size": len(VOCAB),
        "hidden_size": 64,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
        "bos_token_id": None,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | shape))
    # Defaults that a sampler must not pick up.
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=[EOS, END])
    model.to(dtype).save_pretrained(folder)
    ids = {token: index for index, token in enumerate(VOCAB)}
    core = Tokenizer(models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template="{% for m in messages %}{{ m.content }}:{% endfor %}",
    ).save_pretrained(folder)
    return Path(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(count):
    return [{"prompt": f"{n}+{n % 7}=", "answer": str(n + n % 7)} for n in range(count)]


def write_recipe(folder, model, rows=10, algorithm="grpo"):
    """A recipe that a tiny model runs in a moment. `rows` is a number of sums, or the rows."""
    if isinstance(rows, int):
        rows = sums(rows)
        if algorithm == "dpo":
            rows = [row | {"chosen": row["answer"], "rejected": "abc"} for row in rows]
    reward = {"reward": f"{REWARDS}:digit_share"}
    online = {"rollout": {"max_tokens": 6, "max_model_len": 128, "threads": 1}}
    settings, sections = {
        "sft": ({"batch_per_replica": 4}, {}),
        "dpo": ({"batch_per_replica": 4}, {}),
        "grpo": (reward | {"group_size": 4, "batch_per_replica": 8}, online),
        "ppo": (reward | {"prompts_per_iteration": 8, "ppo_epochs": 2}, online),
        "opd": ({"batch_per_replica": 8, "top_k": 8}, online | {"teacher": {"path": str(model)}}),
    }[algorithm]
    recipe = sections | {
        "algorithm": algorithm,
        "job": {"output_dir": str(folder / "run")},
        "cluster": {"device": "cpu"},
        "model": {"path": str(model)},
        "data": {"path": str(write_rows(folder / "rows.jsonl", rows))},
        "trainer": {"threads": 1},
        "rl": settings | {"max_steps": 3, "optimizer": {"lr": 0.003}},
    }
    (folder / "tiny.yaml").write_text(json.dumps(recipe))
    return str(folder / "tiny.yaml")


class Transcriber:
    """A `Progress` that keeps what is said, and can ask for a stop after a step's line."""

    def __init__(self, stop_after=None):
        self.lines, self.stop, self._stop_after = [], threading.Event(), stop_after

    def say(self, text):
        self.lines.append(text)
        if self._stop_after is not None and text.startswith(f"step {self._stop_after:4d}/"):
            self.stop.set()

    def doing(self, activity):
        pass

    @property
    def text(self):
        return "\n".join(self.lines)


def train(recipe, *overrides, progress=None):
    """The whole product, with its roles in this process."""
    progress = progress or Transcriber()
    launch = partial(driver.in_process, stop=progress.stop)
    return stages.run(stages.load(recipe, overrides), progress, launch, progress.stop)


@contextmanager
def started_team(recipe, *overrides, on_ray=False, layout=None):
    """A recipe's roles with their first weights published, and its algorithm."""
    loaded = load_recipe(recipe, overrides) if isinstance(recipe, str | Path) else recipe
    algorithm, device, progress = algorithm_of(loaded), loaded.cluster.device, Transcriber()
    with ExitStack() as stack:
        if on_ray:
            from cosmos_ray.cluster.placement import reserve

            layout = layout or layout_of(algorithm.roles(), device)
            reservation = stack.enter_context(reserve(layout, loaded.cluster))
            reservation.wait(progress, progress.stop)
            new_group = reservation.new_group
        else:

            def new_group(_, worker_class):
                return LocalGroup(worker_class)

        link = Link(progress, Restarts(loaded.cluster.max_restarts))
        team = stack.enter_context(Team(algorithm.roles(), loaded, None, link))
        team.start(new_group, device)
        team.publish(0)
        yield team, algorithm


def prompts(*texts):
    """As the tiny model's template writes them."""
    rows = tuple(Row(key, key) for key in range(len(texts)))
    payload = {
        key: {
            "example": Example(text, {"prompt": text}, None, "a test"),
            "prompt_ids": np.array([VOCAB.index(character) for character in f"{text}:"]),
        }
        for key, text in enumerate(texts)
    }
    return Batch(rows, (Inline(payload),))


def encoded(recipe, *overrides):
    """All the rows of a recipe's data, as its algorithm gets them."""
    loaded = load_recipe(recipe, overrides)
    encoder = encoder_of(loaded, algorithm_of(loaded).roles())()
    examples = (checked.example for checked in read_checked(Path(loaded.data.path), loaded.data))
    return sum((encoder.encode(example, key) for key, example in enumerate(examples)), Batch())


def history(run, name):
    return [step[name] for step in records(f"{run}/metrics.jsonl") if name in step]


def own_logprobs(worker, batch):
    """Each row's, from a trainer in this process."""
    _, payload = worker.infer(batch, LogprobProbe("own"))
    return [torch.tensor(payload[row.id]["own"]) for row in batch.rows]


def sampler_gap(team, batch, **sampling):
    """The mean difference between the engines' log-probs and the trainer's."""
    scored, _ = team.trainer().infer(batch, LogprobProbe("own", Sampling(**sampling)))
    fields = scored.fetch(scored.rows).values()
    return np.abs(np.concatenate([f["own"] - f["sampler_logprobs"] for f in fields])).mean()


def records(path):
    return [json.loads(line) for line in locate(str(path)).read_bytes().splitlines()]


def recorded(run):
    """All that the run recorded, apart from the clock and the faults."""
    steps, timed = records(run / "metrics.jsonl"), ("time", "perf/", "cluster/")
    return records(run / "samples.jsonl"), [
        {name: value for name, value in step.items() if not name.startswith(timed)}
        for step in steps
    ]


def assert_same_weights(first, second):
    files = (locate(f"{run}/export/model.safetensors") for run in (first, second))
    ours, theirs = (load(file.read_bytes()) for file in files)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def local_trainer(model, device="cpu", lr=1e-3, spec=None, **settings):
    """`spec` has further fields of its TrainerSpec."""
    plain = TrainerSpec(
        ModelSettings(path=str(model)),
        TrainerSettings(threads=1, **settings),
        OptimizerSettings(lr=lr, grad_clip_norm=0),
    )
    worker = TrainerWorker(Member(), replace(plain, **spec or {}), device, max_steps=1000)
    worker.load(worker.host_rendezvous())
    return worker


def random_batch(lengths, seed=0, tied=()):
    """`lengths` has each group's completion lengths. Groups in `tied` have no advantage."""
    rng, rows, payload = np.random.default_rng(seed), [], {}
    for group, members in enumerate(lengths):
        prompt = np.concatenate([[3, 4], rng.integers(3, 26, rng.integers(1, 9))])
        for length in members:
            advantage = 0.0 if group in tied else float(rng.normal())
            row = Row(len(rows), group, shared=len(prompt), cost=length, advantage=advantage)
            rows.append(row)
            payload[row.id] = {
                "prompt_ids": prompt,
                "token_ids": rng.integers(3, 6, length),  # few tokens, so openings coincide
                "sampler_logprobs": np.full(length, -3.0, np.float32),
            }
    return Batch(tuple(rows), (Inline(payload),))


def stock_logprobs(model, fields, temperature=1.0):
    """One row through the library's own forward pass."""
    ids = torch.tensor(np.concatenate([fields["prompt_ids"], fields["token_ids"]]))
    count = len(fields["token_ids"])
    logits = model(ids[None].to(model.device)).logits[0, -count - 1 : -1].float().cpu()
    return (logits / temperature).log_softmax(-1).gather(1, ids[-count:, None])[:, 0]


def stock_gradients(folder, batch):
    """Of the token-mean policy gradient, with no packing, sharing, skipping or sharding."""
    model, fields = AutoModelForCausalLM.from_pretrained(folder), batch.fetch(batch.rows)
    total = sum(-row.advantage * stock_logprobs(model, fields[row.id]).sum() for row in batch.rows)
    (total / sum(row.cost for row in batch.rows)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gradients_of(worker):
    from cosmos_ray.parallel.sharding import whole

    named = worker.model.library.named_parameters()
    return {name: whole(p.grad).cpu() for name, p in named if p.requires_grad}


def in_actors(role, function):
    """Run `function(worker)` in each of a role's actors at once."""
    import ray

    calls = [
        a.__ray_call__.remote(lambda shell: function(shell._worker)) for a in role.group._actors
    ]
    return ray.get(calls, timeout=120)
