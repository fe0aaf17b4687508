"""The real command on a tiny model, with Ray."""

import csv
import json
import os
import signal
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

from cosmos_ray.cli.main import main
from cosmos_ray.storage import files_in, locate, names_in
from tests import support
from tests.s3_server import BUCKET
from tests.services import running, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]
LR, STEPS = "rl.optimizer.lr", 270


@pytest.fixture
def words(tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, rows=200, algorithm="sft")
    often = ["rl.validation.enabled=true", "rl.validation.every_steps=30", "rl.save_every=30"]
    return ["tune", recipe, f"{LR}=1e-5", f"rl.max_steps={STEPS}", *often]


def trials_in(folder):
    path = folder / "search.json"
    return json.loads(path.read_bytes())["trials"] if path.is_file() else []


def table_in(folder):
    return list(csv.DictReader((folder / "trials.csv").read_bytes().decode().splitlines(True)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def command_until(words, log, condition, **options):
    with running([sys.executable, "-m", "cosmos_ray", *words], log, **options) as process:
        wait_for(lambda: condition() or process.poll() is not None, "the moment", 400, 0.02)
        assert process.poll() is None, log.read_text()
        started = psutil.Process(process.pid).children(recursive=True)
        yield process
    wait_for(lambda: not any(map(is_alive, started)), "every process to end", seconds=30)


@pytest.mark.timeout(900)
def test_a_search_beats_a_poor_default_stops_weak_trials_and_survives_a_kill(words, tmp_path):
    words += [f"{LR}=tag(log,interval(1e-6,1))", "--trials", "6"]
    folder, log = tmp_path / "run/tune", tmp_path / "log"

    def midway():
        trials = trials_in(folder)
        going = [f"trial_{t['number']:03d}" for t in trials[2:] if t["state"] == "unfinished"]
        return any((folder / name / "checkpoints/latest_checkpoint.txt").exists() for name in going)

    with command_until(words, log, midway) as process:
        process.kill()
        process.wait()
    print(log.read_text())
    before = trials_in(folder)
    ended = [trial for trial in before if trial["state"] != "unfinished"]
    records = [folder / f"trial_{trial['number']:03d}/metrics.jsonl" for trial in ended]
    written = [path.stat().st_mtime_ns for path in records]

    with command_until(words, log, lambda: "trials at once: 2" in log.read_text()) as process:
        assert process.wait(600) == 0, log.read_text()
    print(log.read_text())
    after, rows = trials_in(folder), table_in(folder)
    assert "resuming from" in log.read_text() and len(after) == 6
    assert [trial["values"] for trial in after[: len(before)]] == [t["values"] for t in before]
    assert ended and [path.stat().st_mtime_ns for path in records] == written

    best, baseline = rows[0], next(row for row in rows if row["trial"] == "0")
    assert baseline["state"] == "finished"
    assert float(best["val/loss_avg"]) < 0.6 * float(baseline["val/loss_avg"])
    steps = {
        row["trial"]: support.history(folder / f"trial_00{row['trial']}", "step") for row in rows
    }
    print({number: taken[-1] for number, taken in steps.items()})
    assert all(taken == list(range(1, len(taken) + 1)) for taken in steps.values())
    assert sum(row["state"] == "stopped" and len(steps[row["trial"]]) < STEPS for row in rows) >= 2
    assert [path.parent.name for path in folder.glob("*/export")] == [f"trial_00{best['trial']}"]
    again = support.train(str(folder / "best.yaml"))
    assert again.metrics["val/loss_avg"] == float(best["val/loss_avg"])
    support.assert_same_weights(again.output_dir, folder / f"trial_00{best['trial']}")


def test_a_signal_saves_the_trials_under_way(words, tmp_path):
    words += [f"{LR}=1e-3,1e-2", "rl.max_steps=100000", "rl.save_every=0", "rl.keep_best=false"]
    folder, log = tmp_path / "run/tune", tmp_path / "log"

    def both_train():
        return sum(bool(trial["scores"]) for trial in trials_in(folder)) == 2

    with command_until(words, log, both_train) as process:
        process.send_signal(signal.SIGUSR1)  # the one that Tune would take for itself
        assert process.wait(60) == 0, log.read_text()
    print(log.read_text())
    assert "The same command continues the search" in log.read_text()
    assert [trial["state"] for trial in trials_in(folder)] == ["unfinished"] * 2
    for run in folder.glob("trial_*"):
        saved = (run / "checkpoints/latest_checkpoint.txt").read_text()
        assert int(saved[5:]) == support.history(run, "step")[-1]


def test_trials_that_compete_fail_or_lose_their_driver_leave_nothing(
    cluster, words, tmp_path, capsys
):
    import ray

    cpus, folder = ray.cluster_resources()["CPU"], tmp_path / "run/tune"
    (tmp_path / "own.py").write_text("class Bad:\n    def on_step(self, event):\n        1 / 0\n")
    wide = f"{{cpus: {cpus * 0.9}}}"  # it has to wait for the baseline, and the next one for it
    words += [f"trainer={wide},{{cpus: {cpus + 1}}}", f"rl.callbacks=null,'{tmp_path}/own.py:Bad'"]

    def kill_the_baselines_driver():
        wait_for((folder / "trial_000/checkpoints/latest_checkpoint.txt").exists, "a save", 200)
        (lock,) = (folder / "trial_000/.lock").glob("[0-9]*")
        os.kill(json.loads(lock.read_text())["pid"], signal.SIGKILL)

    ray.get((everything := ray.util.placement_group([{"CPU": cpus}])).ready(), timeout=60)
    words += [f"trainer.cpus={cpus * 0.3}", "--no-early-stop"]
    assert main([*words, "cluster.placement_timeout_s=2"]) == 2
    assert "The cluster is busy. The same command continues" in capsys.readouterr().err
    ray.util.remove_placement_group(everything)

    threading.Thread(target=kill_the_baselines_driver, daemon=True).start()
    assert main(words) == 0
    print(said := capsys.readouterr().out)
    assert "its driver died" in said and "no more than these 5 trials" in said
    causes = [row["cause"] for row in table_in(folder)]
    assert causes[:2] == ["", ""] and sum("short of 1.1 CPU" in cause for cause in causes) == 2
    assert sum("ZeroDivisionError" in cause for cause in causes) == 1
    wait_for(lambda: ray.available_resources().get("CPU") == cpus, "the CPUs to be free", 20)
    wait_for(lambda: not ray.util.list_named_actors(), "the actors to end", 20)


def test_trials_of_different_sizes_take_turns_on_the_gpus(words, tmp_path):
    """Ray counts two cards that no trainer can use, so each fails once it has been placed."""
    variables = os.environ | {
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
        "CUDA_VISIBLE_DEVICES": "98,99",
    }
    words += ["cluster.device=cuda", "trainer.workers=1,2,4"]
    folder, log = tmp_path / "run/tune", tmp_path / "log"
    with command_until(words, log, lambda: trials_in(folder), env=variables) as process:
        assert process.wait(300) == 1, log.read_text()
    print(said := log.read_text())
    assert "trials at once: 2" in said and "No trial finished" in said
    causes = {row["trainer.workers"]: row["cause"] for row in table_in(folder)}
    assert all("torch cannot use it" in causes[workers] for workers in "12")
    assert "short of 2 GPU" in causes["4"]


def test_a_search_on_s3_notices_a_trial_that_diverges(s3, words, tmp_path):
    words += [f"job.output_dir={BUCKET}/search", "rl.max_steps=6", "rl.validation.every_steps=2"]
    words += [f"{LR}=1e-5,1e39"]
    folder, log = locate(f"{BUCKET}/search/tune"), tmp_path / "log"
    with command_until(words, log, lambda: trials_in(folder)) as process:
        assert process.wait(300) == 0, log.read_text()
    print(log.read_text())
    assert [row["state"] for row in table_in(folder)] == ["finished", "diverged"]
    assert "export" in names_in(folder / "trial_000") and (folder / "best.yaml").is_file()
    left = files_in(folder / "trial_001")
    assert "metrics.jsonl" in left and not any(name.startswith("checkpoints") for name in left)
