import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cosmos_ray.cli.main import main
from cosmos_ray.protocols.batch import text_of
from cosmos_ray.tuning.prompts.settings import REFLECTION, TASK
from tests.support import write_rows


class Handler(BaseHTTPRequestHandler):
    """The server's `reflect` and `answer` give a text, (text, finish reason) or a status."""

    def do_GET(self):
        self.send(200, {"data": [{"id": "only"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body["token"], body["path"] = self.headers["Authorization"], self.path
        reflects = "## Feedback" in text_of(body["messages"][-1])
        (self.server.reflections if reflects else self.server.questions).append(body)
        said = (self.server.reflect if reflects else self.server.answer)(body["messages"])
        if isinstance(said, int):
            return self.send(said, {"error": f"no, {body['token']}"})
        text, reason = said if isinstance(said, tuple) else (said, "stop")
        choice = {"message": {"content": text}, "finish_reason": reason}
        self.send(200, {"choices": [choice], "usage": {"completion_tokens": len(text or "")}})

    def send(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def doubles(messages):
    """Right for the numbers below the last one in its system prompt."""
    limit, number = [0, *re.findall(r"\d+", " ".join(map(text_of, messages)))][-2:]
    return str(2 * int(number)) if int(number) < int(limit) else "Who knows?"


def raises_the_limit(messages):
    limit = ["0", *re.findall(r"below (\d+)", text_of(messages[0]))][-1]
    return f"<think>```no```</think>Try:\n```\nDouble below {int(limit) + 10}\n```"


@pytest.fixture
def server(monkeypatch):
    for purpose in (TASK, REFLECTION):
        monkeypatch.delenv(purpose.token_variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 32)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.questions, server.reflections = [], []
        server.answer, server.reflect = doubles, raises_the_limit
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.001], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tune(server, tmp_path, monkeypatch):
    """Runs the command on `rows/`. The second new prompt gets all of validation right."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    for split, numbers in {"train": (1, 11), "val": (2, 12), "test": (3, 13, 23, 33)}.items():
        rows = [{"prompt": f"Twice {n}?", "answer": 2 * n} for n in numbers]
        write_rows(tmp_path / "rows" / f"{split}.jsonl", rows)
    line = f"--train rows --validation rows --test rows -o out --endpoint-url {server.url}"
    words = ["tune-prompt", *line.split(), "--minibatch-size", "2", "--max-retries", "1"]
    return lambda flags="", *more: main([*words, *flags.split(), *more])
