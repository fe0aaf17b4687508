"""The script itself runs, with stand-ins for Slurm, Ray and the driver."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.deployment import files
from tests.services import running, wait_for

SCRIPT = files.CONFIGS / "slurm.sbatch"
DIRECTIVES = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)", SCRIPT.read_text()))
NODES, GPUS = int(DIRECTIVES["nodes"]), int(DIRECTIVES["gpus-per-node"])
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": f"""
        if [[ $1 == show ]]; then seq -f node%g {NODES}; else echo "$@" $(cat saved) >requeued; fi
    """,
    "ray": """
        [[ $1 == start ]] || exit 0
        [[ $RAY_AUTH_MODE == token && -s $RAY_AUTH_TOKEN_PATH ]] || exit 1
        [[ $2 != --head || -f ~/ray_bootstrap_config.yaml ]] || exit 1
        echo $$ "${@:2}" >>nodes
        exec sleep 120
    """,
    "python": f"""
        [[ $1 == -m ]] || exec test "$(wc -l <nodes)" = {NODES}
        [[ $4 == unready ]] || trap 'sleep 0.3; echo saved >saved; exit 0' USR1 TERM
        cp "$RAY_AUTH_TOKEN_PATH" token
        sleep 0.2  # the script sets its traps meanwhile
        echo python "$@" >started && mv started driver
        until [[ -s status ]]; do sleep 0.05; done
        exit "$(<status)"
    """,
}


@contextmanager
def batch_job(folder, *arguments):
    """Yields once the driver runs. The script must leave no process or token behind."""
    (folder / "bin").mkdir()
    for name, body in STAND_INS.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {
        "PATH": f"{folder / 'bin'}:{os.defpath}",
        "HOME": str(folder),
        "SLURMD_NODENAME": "node1",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": f"node[1-{NODES}]",
        "SLURM_JOB_NUM_NODES": str(NODES),
        "SLURM_GPUS_ON_NODE": str(GPUS),
    }
    with running(["bash", SCRIPT, *arguments], folder / "log", cwd=folder, env=environment) as job:
        wait_for(lambda: (folder / "driver").exists() or job.poll() is not None, "the driver", 30)
        assert job.poll() is None, (folder / "log").read_text()
        yield job
    assert not any(psutil.pid_exists(int(words[0])) for words in nodes(folder))
    assert list((folder / ".cache").iterdir()) == []
    assert (folder / "token").read_text() not in (folder / "log").read_text()


def nodes(folder):
    return [line.split() for line in (folder / "nodes").read_text().splitlines()]


def test_the_script_parses_and_is_warned_in_time():
    subprocess.run(["bash", "-n", SCRIPT], check=True)
    target, seconds = DIRECTIVES["signal"].split("@")
    assert target == "B:USR1" and int(seconds) >= 660  # Slurm's clock is good to a minute
    assert "requeue" in DIRECTIVES


def test_it_starts_ray_on_every_node_and_a_run_that_fits(tmp_path, monkeypatch):
    with batch_job(tmp_path) as job:
        (tmp_path / "status").write_text("0")
        assert job.wait(30) == 0
    assert not (tmp_path / "requeued").exists()
    options = [files.start_options(words[1:]) for words in nodes(tmp_path)]
    assert [each["dashboard_host"] for each in options if each["head"]] == ["127.0.0.1"]
    assert [each["num_gpus"] for each in options] == [GPUS] * NODES
    entry_point = (tmp_path / "driver").read_text().split()
    assert files.gpus_needed(entry_point, monkeypatch) == NODES * GPUS


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_saves_and_only_the_time_limit_requeues(tmp_path, number):
    with batch_job(tmp_path) as job:
        job.send_signal(number)
        assert job.wait(30) == 0
    assert (tmp_path / "saved").exists()
    if number == signal.SIGUSR1:
        assert (tmp_path / "requeued").read_text() == "requeue 7 saved\n"
    else:
        assert not (tmp_path / "requeued").exists()


def test_the_time_limit_requeues_a_run_that_has_not_begun(tmp_path):
    with batch_job(tmp_path, "unready") as job:
        job.send_signal(signal.SIGUSR1)
        assert job.wait(30) == 0
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


def test_it_passes_on_its_arguments_and_a_failure(tmp_path):
    with batch_job(tmp_path, "mine.yaml", "rl.seed=1") as job:
        (tmp_path / "status").write_text("2")
        assert job.wait(30) == 2
    assert (tmp_path / "driver").read_text() == "python -m cosmos_ray train mine.yaml rl.seed=1\n"
    assert not (tmp_path / "requeued").exists()
