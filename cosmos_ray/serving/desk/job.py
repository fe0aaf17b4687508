"""One accepted request for samples, from its queue to its files."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from cosmos_ray.serving.desk.admission import Admitted
from cosmos_ray.serving.desk.shelf import Shelf
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.messages import Done, Made, Order, Refusal, Started, Step

ENDS = ("succeeded", "failed", "cancelled")


def failed(refusal: Refusal) -> dict[str, Any]:
    error = {"status": refusal.status, "message": refusal.message, "retryable": refusal.retryable}
    return {"status": "failed", "error": error}


class Job:
    def __init__(self, id: str, admitted: Admitted, files: dict[str, Any]) -> None:
        self.id, self._admitted, self._files = id, admitted, files
        self._shares = [0.0] * len(admitted.samples)
        self.ending = False  # from then on, nothing may interrupt the note of its end
        self.changed = asyncio.Event()  # set once, and then replaced
        self.status: dict[str, Any] = {
            "id": id,
            "model": admitted.model.name,
            "version": None,
            "status": "queued",
            "progress": 0.0,
            "step": None,
            "steps": None,
            "warnings": admitted.warnings,
            "result": None,
            "error": None,
        }

    def update(self, **changes: Any) -> None:
        self.status = self.status | changes
        self.changed.set()
        self.changed = asyncio.Event()

    async def run(self, links: Mapping[str, Link], shelf: Shelf) -> dict[str, Any]:
        """Cosmos-Framework's `sample_outputs.json`. Its clients refuse any other key."""
        samples, caption = self._admitted.samples, None
        if self._admitted.upsampled_here:
            caption = await self._ask(links["chat"], Order(samples[0], self._files), None)
        link, order = links[self._admitted.endpoint], Order(samples[0], self._files, caption)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._make(link, replace(order, sample=sample), n, shelf))
                    for n, sample in enumerate(samples)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        args = samples[0].model_dump(mode="json") | {"num_outputs": len(samples)}
        outputs = [task.result() for task in tasks]
        success = {"status": "success", "message": "", "stack_trace": ""}
        return {"args": args, **success, "outputs": outputs}

    async def _make(self, link: Link, order: Order, index: int, shelf: Shelf) -> dict[str, Any]:
        made: Made = await self._ask(link, order, index)
        names = []
        for name, data in made.files.items():
            path = PurePosixPath(name)
            own = f"{path.stem}_{index}{path.suffix}" if len(self._shares) > 1 else name
            names.append(await asyncio.to_thread(shelf.put, self.id, own, data))
        return {"content": made.content, "files": names}

    async def _ask(self, link: Link, order: Order, index: int | None) -> Any:
        async with aclosing(link.events(order)) as events:
            async for event in events:
                if isinstance(event, Started):
                    self.update(status="running", version=event.version)
                elif isinstance(event, Step) and index is not None:
                    self._shares[index] = event.done / event.steps
                    progress = round(sum(self._shares) / len(self._shares), 4)
                    self.update(progress=progress, step=event.done, steps=event.steps)
                elif isinstance(event, Done):
                    return event.value
