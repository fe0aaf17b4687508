"""A sample's output folder. It is finished only once sample_outputs.json, written last, says so."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cosmos_ray.inference import inputs
from cosmos_ray.inference.guardrails import Verdict
from cosmos_ray.inference.jobs import Failure, Job, Outcome
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.storage import Place, locate, names_in, write_atomically
from cosmos_ray.storage.copies import move_in

ARGUMENTS, RESULT = "sample_args.json", "sample_outputs.json"
MADE = re.compile(
    r"(vision|control_[a-z]+)\.(jpg|mp4)|reasoner_text\.txt|latents\.safetensors|metrics\.json"
)
_UNREADABLE = (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError)


def is_finished(job: Job) -> bool:
    """If so, its records are brought up to date with what has no effect on it, such as `extra`."""
    folder = locate(job.sample.output_dir)
    try:
        result = json.loads((folder / RESULT).read_bytes())
        files = {Path(name).name for output in result["outputs"] for name in output["files"]}
        read, before = Sample.model_validate(result["args"]).inputs, result["fingerprint"]
        # A file that has only gone, perhaps with its disk, is no reason to lose the result.
        gone = [role for role, path in read.items() if path == job.sample.inputs.get(role)]
        gone = [role for role in gone if job.fingerprint[role] == inputs.MISSING]
        now = job.fingerprint | {role: before[role] for role in gone}
        same = (result["status"], before) == ("success", now)
    except _UNREADABLE:
        return False
    if not (same and files <= set(names_in(folder))):
        return False
    if result.get("args") != (args := job.sample.model_dump(mode="json")):
        for output in result["outputs"]:
            output["files"] = [str(folder / Path(name).name) for name in output["files"]]
        _write_json(folder / ARGUMENTS, args)
        _write_json(folder / RESULT, result | {"args": args})
    return True


def name_of_copy(role: str, source: str) -> str:
    return f"inputs/{role}{inputs.suffix_of(source)[:8]}"


def holds_a_result(folder: Place) -> bool:
    try:
        return bool(json.loads((folder / RESULT).read_bytes())["outputs"])
    except _UNREADABLE:
        return False


def write_result(
    folder: Place, args: Any, status: str, failure: Failure | None, **more: Any
) -> None:
    why = {"message": failure.message, "stack_trace": failure.stack_trace} if failure else {}
    result = {"args": args, "status": status, "message": "", "stack_trace": "", "outputs": []}
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / RESULT, result | why | more)


def _write_json(file: Place, value: Any) -> None:
    write_atomically(file, json.dumps(value, indent=2, default=str) + "\n")


class Record:
    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, locate(job.sample.output_dir)
        self.verdicts: list[Verdict] = []
        self.notes: dict[str, Any] = {}  # go into the result
        self._args = job.sample.model_dump(mode="json")
        self._cleanup = ExitStack()
        self._files: list[str] = []

    def begin(self) -> dict[str, str]:
        """Clears an earlier result, and returns local copies of the inputs by role."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / RESULT).unlink(missing_ok=True)
        self._clear()
        _write_json(self.folder / ARGUMENTS, self._args)
        local, copies = self._local, {}
        for role, source in self.job.sample.inputs.items():
            name = name_of_copy(role, source)
            copies[role] = str(inputs.fetch(source, local / name, self.job.sample.key_of(role)))
            if local != self.folder:
                move_in(local / name, self.folder / name)
        return copies

    @contextmanager
    def writing(self, name: str, listed: bool = True) -> Iterator[Path]:
        """A local path to write, which takes that name once it is whole."""
        try:
            yield (draft := self._local / f".draft-{name}")
            move_in(draft, self.folder / name)
        finally:
            draft.unlink(missing_ok=True)
        self._files += [str(self.folder / name)] * listed

    def succeed(self, content: dict[str, Any]) -> Outcome:
        self._write("success", None, outputs=[{"content": content, "files": self._files}])
        return Outcome(self.job.label, "success")

    def fail(self, failure: Failure) -> Outcome:
        try:
            self._clear()
            self._write("error", failure)
        except OSError as error:
            failure = Failure(f"{failure.message} Nor can {RESULT} be written: {error}", "", False)
        return Outcome(self.job.label, "error", failure)

    def close(self) -> None:
        self._cleanup.close()

    @cached_property
    def _local(self) -> Path:
        if isinstance(self.folder, Path):
            return self.folder
        return Path(self._cleanup.enter_context(TemporaryDirectory(prefix="cosmos-ray-")))

    def _write(self, status: str, failure: Failure | None, **more: Any) -> None:
        more |= {
            "guardrails": list(map(asdict, self.verdicts)),
            "fingerprint": self.job.fingerprint,
        }
        write_result(self.folder, self._args, status, failure, **self.notes, **more)

    def _clear(self) -> None:
        for name in filter(MADE.fullmatch, names_in(self.folder)):
            (self.folder / name).unlink(missing_ok=True)
