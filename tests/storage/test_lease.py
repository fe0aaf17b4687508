import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.storage import lease as leases
from cosmos_ray.storage.lease import lease
from tests.services import wait_for


@pytest.fixture
def far_apart(monkeypatch):
    """As on different machines, where only renewals show that a holder lives."""
    monkeypatch.setattr(leases, "_machine", lambda: "")
    monkeypatch.setattr(leases, "RENEW_S", 0.05)
    monkeypatch.setattr(leases, "EXPIRY_S", 1.0)


def leave_stale(folder, number=1):
    (folder / ".lock").mkdir(exist_ok=True)
    (folder / ".lock" / str(number)).write_text(json.dumps({"token": "gone"}))


def test_a_killed_holder_on_this_machine_is_not_waited_for(tmp_path):
    script = (
        "import os, sys, pathlib; from cosmos_ray.storage.lease import lease\n"
        "with lease(pathlib.Path(sys.argv[1]), print): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / ".lock" / "1").exists()
    with lease(tmp_path, pytest.fail) as held:
        held.require()
    assert not list((tmp_path / ".lock").iterdir())


def test_a_holder_that_renews_keeps_the_folder(tmp_path, far_apart, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_S", 60)
    with lease(tmp_path, print) as held:
        with pytest.raises(UserError, match=r"another run is using .*process \d+ on"):
            lease(tmp_path, print).__enter__()
        held.require()


def test_of_many_that_find_a_stale_lock_one_takes_it(tmp_path, far_apart):
    leave_stale(tmp_path)
    refused = threading.Semaphore(0)

    def contend(_):
        try:
            with lease(tmp_path, print):
                return all(refused.acquire(timeout=20) for _ in range(5))
        except UserError:
            refused.release()

    with ThreadPoolExecutor(6) as pool:
        assert [won for won in pool.map(contend, range(6)) if won is not None] == [True]


def test_a_holder_that_was_taken_for_dead_writes_no_more(tmp_path, far_apart):
    with lease(tmp_path, print) as held:
        leave_stale(tmp_path, 2)
        with pytest.raises(RunError, match="lost its lock"):
            held.require()
        wait_for(lambda: held.lost, "the renewal to notice")
    assert (tmp_path / ".lock" / "2").exists()
