"""The real command, with its own embedded Ray, stopped in every way that users stop it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import cosmos_ray
from tests import support
from tests.services import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]


class Launch:
    """One `cosmos-ray train` whose reward waits, at the step `gate`, until it is let through."""

    def __init__(self, arguments, gates, gate, piped=False):
        self.gate, self.log = gates / str(gate), gates / f"{gate}.log"
        self.gate.touch()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "cosmos_ray", "train", *arguments],
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                start_new_session=True,
            )
        self.started = []

    def __enter__(self):
        return self

    def until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, "the moment", pause=0.002)
        assert self.process.poll() is None, self.log.read_text()

    def until_gate(self):
        self.until(self.gate.with_suffix(".reached").exists)
        self.note_processes()

    def note_processes(self):
        self.started = psutil.Process(self.process.pid).children(recursive=True)
        assert len(self.started) > 6

    def __exit__(self, *_):
        def alive(process):
            try:
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        self.process.kill()
        self.process.wait()
        wait_for(lambda: not any(map(alive, self.started)), "every process to end", seconds=30)
        self.gate.unlink(missing_ok=True)


@pytest.mark.timeout(900)
def test_pitfall_34_kills_and_a_signal_drop_no_prompt_in_flight(recipe, tmp_path):
    run, gates = tmp_path / "run", tmp_path / "gates"
    gates.mkdir()
    plain = support.train(recipe, "rl.max_steps=10", f"job.output_dir={tmp_path}/plain").output_dir
    reward = f"{{function: '{support.REWARDS}:gated', args: {{gates: '{gates}'}}}}"
    arguments = [recipe, f"rl.reward={reward}", "reward.timeout_s=300", "rl.max_steps=10"]
    arguments += ["rl.save_every=2", "rl.staleness=1", "rollout.placement=separate"]
    latest = run / "checkpoints" / "latest_checkpoint.txt"

    with Launch(arguments, gates, gate=6) as launch:  # SIGKILL, with a checkpoint behind it
        launch.until_gate()
    assert latest.read_text().strip() in ("iter_000002", "iter_000004")

    with Launch(arguments, gates, gate=8) as launch:  # it must not wait for step 8's rewards
        launch.until_gate()
        os.killpg(launch.process.pid, signal.SIGTERM)
        assert launch.process.wait(120) == 0, launch.log.read_text()
    assert "Stopped after step 7" in (said := launch.log.read_text()) and "Replacing" not in said

    support.train(*arguments)
    ours, theirs = (support.records(each / "samples.jsonl") for each in (run, plain))
    assert [(s["step"], s["prompt"]) for s in ours] == [(s["step"], s["prompt"]) for s in theirs]
    assert max(support.history(run, "train/staleness_max")) == 1


@pytest.mark.timeout(1200)
def test_kills_and_signals_lose_nothing_and_leave_no_process(cluster, recipe, tmp_path):
    run, gates = tmp_path / "run", tmp_path / "gates"
    gates.mkdir()
    reward = f"{{function: '{support.REWARDS}:gated', args: {{gates: '{gates}'}}}}"
    overrides = [f"rl.reward={reward}", "reward.timeout_s=300", "rl.max_steps=12"]
    overrides += [
        "rl.save_every=2",
        "rl.keep_model_last=1",
        "trainer.workers=2",
        "rollout.workers=1",
    ]
    arguments = [recipe, *overrides]
    unbroken = cosmos_ray.train(recipe, [*overrides, f"job.output_dir={tmp_path}/unbroken"])

    def latest():
        return int((run / "checkpoints" / "latest_checkpoint.txt").read_text()[5:])

    with Launch(arguments, gates, gate=6) as launch:  # SIGKILL in a step
        launch.until_gate()
    assert latest() in (2, 4)

    saving = run / "checkpoints" / "iter_000006"
    with Launch(arguments, gates, gate=6) as launch:  # SIGKILL in a save
        (gates / "6.reached").unlink()
        (gates / "7").touch()  # the save cannot be committed before step 7 ends
        launch.until_gate()
        launch.gate.unlink()
        launch.until(lambda: any(saving.glob("trainer/*.distcp")))
    (gates / "7").unlink()
    assert latest() == 4 and saving.is_dir() and not (saving / "manifest.json").exists()

    for step, number in ((9, signal.SIGINT), (11, signal.SIGTERM)):
        with Launch(arguments, gates, gate=step, piped=number == signal.SIGINT) as launch:
            launch.until_gate()
            if launch.process.stdout:
                launch.process.stdout.close()  # Ctrl-C ends a `| tee` as well
            os.killpg(launch.process.pid, number)  # as a terminal, Slurm or `timeout` does
            time.sleep(3)
            launch.gate.unlink()
            assert launch.process.wait(120) == 0, launch.log.read_text()
        assert latest() == step
    assert "Stopped after step 11" in launch.log.read_text()

    assert cosmos_ray.train(recipe, overrides).finished
    support.assert_same_weights(run, unbroken.output_dir)
    assert [step["step"] for step in support.records(run / "metrics.jsonl")] == list(range(1, 13))
    assert support.records(run / "samples.jsonl") == support.records(
        unbroken.output_dir / "samples.jsonl"
    )
