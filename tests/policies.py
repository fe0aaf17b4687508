"""Small policies, and ways to play them without Ray."""

from contextlib import contextmanager
from pathlib import Path

import torch

from cosmos_ray.cli import suite
from cosmos_ray.cli.main import parse
from cosmos_ray.cluster.group import LocalGroup
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.evaluation.suite.settings import EvalSettings, RecordSettings
from tests.support import ROOT, records, train

COUNTER = f"{ROOT}/tests/user_simulators.py:Counter"
FEW = "rl.max_steps=2 rl.episodes_per_iteration=8 simulator.lanes=4 rl.minibatch_size=32"
FEW += " rl.critic_warmup_iterations=0 rl.validation.starts=0-7 rl.validation.shown=0"


@contextmanager
def in_process(match, episodes):
    simulator = SimulatorSettings(**match.settings.simulator.model_dump() | {"workers": 1})
    yield (lambda _, worker_class: LocalGroup(worker_class)), "cpu", simulator


def play(command, output, *words, venue=in_process):
    """`eval --suite` or `record`. Returns the exit status."""
    arguments = parse([command, "-o", str(output), *map(str, words)])
    threads = torch.get_num_threads()
    try:
        return suite.run(arguments, venue, RecordSettings if command == "record" else EvalSettings)
    finally:
        torch.set_num_threads(threads)


def outcomes(output):
    entries = records(Path(output, "episodes.jsonl"))
    return [(each["task"], each["start"], each["success"], each["steps"]) for each in entries]


def clone(folder, *overrides):
    """The quick start's policy, made narrower."""
    (folder / "shape").mkdir(parents=True)
    (folder / "shape/config.json").write_text('{"width": 64, "layers": 2, "image_size": 16}')
    own = [f"job.output_dir={folder}/clone", f"model.path={folder}/shape", *overrides]
    return train("sft/policy_quickstart", *own).output_dir


def practise(start, run, *overrides, **more):
    own = [f"model.path={start}", f"job.output_dir={run}", *FEW.split(), *overrides]
    return train("ppo/policy_quickstart", *own, **more).output_dir
