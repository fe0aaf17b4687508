"""Keeps report.html current and, for a run on S3, the copies of its records there."""

import contextlib
import threading
import time
from typing import Self

from cosmos_ray.controller.journal import METRICS, SAMPLES, read_records
from cosmos_ray.controller.model_check import RESOLVED
from cosmos_ray.controller.plan import Plan
from cosmos_ray.errors import UserError
from cosmos_ray.monitoring.report import render_report
from cosmos_ray.storage import Place, files_in, write_atomically
from cosmos_ray.storage.s3 import S3Path

REPORT = "report.html"
LEAST_PAUSE_S = 30.0
PAUSE_PER_SECOND_SPENT = 50  # as the records grow, this keeps to 2% of the time


def final_status(plan: Plan, ending: str, step: int) -> str:
    return f"{ending} at step {step} of {plan.recipe.rl.max_steps}"


def write_report(plan: Plan, folder: Place, status: str) -> None:
    """From the records in `folder`, and beside them."""
    records, samples = (read_records(folder / name) for name in (METRICS, SAMPLES))
    recipe = (plan.folder / RESOLVED).read_bytes().decode()

    def read_grid(name: str) -> bytes:
        """On S3, those from before a resume are not on the driver's node."""
        return ((folder if (folder / name).is_file() else plan.folder) / name).read_bytes()

    page = render_report(plan.recipe.job.name, status, recipe, records, samples, read_grid)
    write_atomically(folder / REPORT, page)


class Showcase:
    def __init__(self, plan: Plan) -> None:
        self.status, self._plan = "Running", plan
        self._sent: dict[str, tuple[int, int]] = {}
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._background = threading.Thread(target=self._keep_current, daemon=True)

    def __enter__(self) -> Self:
        self._background.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        self._background.join()
        with contextlib.suppress(*((OSError, UserError) if failure else ())):
            self._refresh()

    def upload(self) -> None:
        """What has changed on the driver's node."""
        folder, desk = self._plan.folder, self._plan.desk
        with self._sending:
            for name in files_in(desk) if isinstance(folder, S3Path) else ():
                if not name.startswith(".") and not (desk / name).is_symlink():
                    status = (desk / name).stat()
                    if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                        (folder / name).upload(desk / name)  # type: ignore[union-attr]
                        self._sent[name] = version

    def _keep_current(self) -> None:
        spent = 0.0
        while not self._closed.wait(max(LEAST_PAUSE_S, spent * PAUSE_PER_SECOND_SPENT)):
            began = time.thread_time()
            with contextlib.suppress(OSError, UserError):  # the next save meets it too, and says so
                self._refresh()
            spent = time.thread_time() - began

    def _refresh(self) -> None:
        plan = self._plan
        if plan.lease and plan.lease.is_held():
            write_report(plan, plan.desk, self.status)
            self.upload()
