"""A whole run under seeded, random kills, against the same run left alone."""

import contextlib
import json
import random
import re
import sys
import time
from collections import Counter

import psutil
import pytest

from cosmos_ray.storage import locate
from tests import support
from tests.s3_server import BUCKET, upload
from tests.services import running, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]
STEPS, PROMPTS = 90, 8
KILLS = {"Controller": 3, "Trainer": 2, "Critic": 2, "Reference": 3, "Rollout": 5, "Reward": 5}


class Saboteur:
    def __init__(self, driver, log, rng):
        self._driver, self._log, self._rng = psutil.Process(driver.pid), log, rng

    def steps(self):
        text = self._log.read_text()
        assert self._driver.status() != psutil.STATUS_ZOMBIE, text
        return [int(step) for step in re.findall(r"^step +(\d+)/", text, re.MULTILINE)]

    def await_progress(self):
        """Then a random moment of the following steps."""
        furthest = max(self.steps(), default=0)
        wait_for(lambda: max(self.steps(), default=0) > furthest, "a new step", 600)
        time.sleep(self._rng.uniform(0, 1))

    def kill(self, role):
        """Waits until the run has noticed."""
        noticed = self._log.read_text().count("warning: ")
        self._rng.choice(wait_for(lambda: self._actors(role), f"a {role}")).kill()
        wait_for(lambda: self._log.read_text().count("warning: ") > noticed, "a warning")

    def _actors(self, role):
        found = []
        for process in self._driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(process.cmdline()).startswith(f"ray::{role}"):
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)


@pytest.mark.timeout(3000)
def test_random_kills_and_an_outage_change_nothing(s3, tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, STEPS * PROMPTS, "ppo")
    command = [sys.executable, "-m", "cosmos_ray", "train", recipe, f"rl.max_steps={STEPS}"]
    command += [f"model.path={upload(tiny_model, f'{BUCKET}/model')}", "trainer.workers=2"]
    command += ["rl.reference_kl_coef=0.05", "rl.save_every=3", f"rl.log_samples={PROMPTS}"]
    command += ["rl.optimizer.lr=3e-4", "rl.ppo_epochs=1"]
    calm, shaken = (locate(f"{BUCKET}/{name}") for name in ("calm", "shaken"))

    rng, log = random.Random(4), tmp_path / "shaken.log"
    faults = [*Counter(KILLS).elements(), "S3"]
    rng.shuffle(faults)
    with running([*command, f"job.output_dir={shaken}"], log) as driver:
        saboteur = Saboteur(driver, log, rng)
        saboteur.kill("MapWorker")  # the data loader, before it has made every step's rows
        assert "A data loader died" in log.read_text()
        for fault in faults:
            saboteur.await_progress()
            if fault == "S3":
                s3.cut()
                wait_for(lambda: "S3 does not answer" in log.read_text(), "the outage to show")
                s3.start()
            else:
                saboteur.kill(fault)
        assert driver.wait(900) == 0, log.read_text()
    with running([*command, f"job.output_dir={calm}"], tmp_path / "calm.log") as driver:
        assert driver.wait(900) == 0

    assert "Unhandled error" not in log.read_text()
    support.assert_same_weights(shaken, calm)
    assert support.recorded(shaken) == support.recorded(calm)
    asked = Counter(sample["prompt"] for sample in support.records(shaken / "samples.jsonl"))
    assert asked == Counter(row["prompt"] for row in support.sums(STEPS * PROMPTS))
    final = json.loads((shaken / f"checkpoints/iter_{STEPS:06d}/manifest.json").read_bytes())
    assert final["rows_seen"] == STEPS * PROMPTS
    assert support.history(shaken, "cluster/restarts")[-1] >= 20
