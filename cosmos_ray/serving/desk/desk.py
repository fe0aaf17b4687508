"""The one actor that knows all jobs and holds all files, so that no other needs a shared disk."""

import asyncio
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.util.metrics import Counter

from cosmos_ray.errors import UserError
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.desk.admission import admit
from cosmos_ray.serving.desk.job import ENDS, Job, failed
from cosmos_ray.serving.desk.shelf import Shelf, new_id
from cosmos_ray.serving.desk.sources import Sources
from cosmos_ray.serving.limits import check_input
from cosmos_ray.serving.link import links_of
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.models.base import log
from cosmos_ray.serving.settings import AppSettings

SWEEP_S, HEARTBEAT_S, _QUIET_S = 10.0, 10.0, 0.1
_RESTARTED = Refusal(503, "The server restarted before this job finished. Submit it again.")


def _refusal_of(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError):
        return Refusal(422, str(error))
    log.error("The desk failed.", exc_info=error)
    if isinstance(error, OSError):
        return Refusal(503, "The server cannot use its output folder. Try again later.")
    return Refusal(500, "The server failed. Its log says why.")


def _answering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def answer(*arguments: Any) -> Any:
        try:
            return await method(*arguments)
        except Exception as error:  # noqa: BLE001
            return _refusal_of(error)

    return answer


def _stop(job: Job, task: "asyncio.Task[None]") -> None:
    if not job.ending:
        job.ending = True
        task.cancel()


class Desk:
    async def __init__(  # type: ignore[misc]
        self, settings: AppSettings, models: Sequence[Served], handles: Mapping[str, Any]
    ) -> None:
        self._settings, self._models = settings, models
        self._links = links_of(models, handles, settings)
        self._shelf = Shelf(settings)
        self._sources = Sources(settings, self._shelf)
        self._jobs: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._ends = Counter("cosmos_ray_serve_jobs", "Jobs that ended.", ("model", "status"))
        self._sweeping = asyncio.create_task(self._sweep())

    @_answering
    async def submit(self, body: Any) -> dict[str, Any]:
        return (await self._accept(body))[0].status

    @_answering
    async def generate(self, body: Any) -> dict[str, Any]:
        """Nobody else learns this job's id, so it is cancelled when its client leaves."""
        job, task = await self._accept(body)
        try:
            await asyncio.wait([task])
        finally:
            _stop(job, task)
        return job.status

    @_answering
    async def status(self, id: str) -> dict[str, Any]:
        if id in self._jobs:
            return self._jobs[id][0].status
        status = await asyncio.to_thread(self._shelf.noted, id)
        return status if status["status"] in ENDS else status | failed(_RESTARTED)

    @_answering
    async def cancel(self, id: str) -> Any:
        if id in self._jobs:
            job, task = self._jobs[id]
            _stop(job, task)
            await asyncio.wait([task])
        return await self.status(id)

    async def follow(self, id: str) -> AsyncIterator[Any]:
        """The status at each change, and now and then without one, up to the last."""
        while id in self._jobs and (job := self._jobs[id][0]).status["status"] not in ENDS:
            changed = job.changed
            yield job.status
            await asyncio.sleep(_QUIET_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), HEARTBEAT_S)
        yield await self.status(id)

    @_answering
    async def upload(self, filename: str, data: bytes) -> str:
        name = await asyncio.to_thread(self._shelf.upload, filename, data)
        await asyncio.to_thread(self._shelf.sweep, {*self._jobs, name.partition("/")[0]})
        return name

    @_answering
    async def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        return await asyncio.to_thread(self._shelf.read, name, start, length)

    @_answering
    async def fetch(self, text: str, key: str) -> bytes:
        return await self._sources.read(self._sources.find(text, self._shelf.root, key), key)

    async def _accept(self, body: Any) -> tuple[Job, "asyncio.Task[None]"]:
        id, limits = new_id("generate"), self._settings.limits
        admitted = await asyncio.to_thread(
            admit, body, self._shelf.root / id, self._models, limits, self._sources.find
        )
        links, sample, files = self._links[admitted.model.name], admitted.samples[0], {}
        with ExitStack() as stack:
            stack.enter_context(links[admitted.endpoint].place(len(admitted.samples)))
            for role, source in sample.inputs.items():
                data = await self._sources.read(source, sample.key_of(role))
                await asyncio.to_thread(check_input, sample, role, data, limits)
                files[role] = ray.put(data)  # which spills to disk, however long the queue
            job = Job(id, admitted, files)
            await asyncio.to_thread(self._shelf.note, id, job.status)
            # In its request's context, Serve would cancel the job's calls along with the request.
            work = self._run(job, links, stack.pop_all())
            task = asyncio.create_task(work, context=contextvars.Context())
        self._jobs[id] = job, task
        await asyncio.sleep(0)  # a task that is cancelled before it begins would note nothing
        return job, task

    async def _run(self, job: Job, links: Any, place: ExitStack) -> None:
        try:
            with place:
                result = await job.run(links, self._shelf)
            end = {"status": "succeeded", "progress": 1.0, "result": result}
        except asyncio.CancelledError:
            end = {"status": "cancelled"}
        except Exception as error:  # noqa: BLE001
            end = failed(_refusal_of(error))
        job.ending = True
        try:
            await asyncio.to_thread(self._shelf.note, job.id, job.status | end)
        except OSError as error:
            end = failed(_refusal_of(error))
        finally:
            job.update(**end)
            del self._jobs[job.id]
            self._ends.inc(tags={"model": job.status["model"], "status": str(end["status"])})

    async def _sweep(self) -> None:
        while True:
            try:
                await asyncio.to_thread(self._shelf.sweep, set(self._jobs))
            except OSError as error:
                log.warning(f"Old outputs could not be removed: {error}")
            await asyncio.sleep(SWEEP_S)
