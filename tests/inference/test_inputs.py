import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cosmos_ray.errors import UserError
from cosmos_ray.inference import inputs
from cosmos_ray.inference.inputs import fetch, identity, is_url, located, read_actions, suffix_of
from cosmos_ray.storage import locate, text
from tests.s3_server import BUCKET


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """Gives the next of the server's replies, and the last one from then on."""
        replies, seen = self.server.replies, self.server.seen
        status, headers, *pieces = replies[min(len(seen), len(replies) - 1)]
        seen.append(self.path)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece) if isinstance(piece, bytes) else time.sleep(piece)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(inputs, "FIRST_PAUSE_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/a.mp4?key=secret"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def refusal(function, *arguments):
    with pytest.raises(UserError, match=r"^here: ") as caught:
        function(*arguments, "here")
    assert "secret" not in str(caught.value)
    return str(caught.value)


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, cosmos_ray.video, cosmos_ray.inference.inputs;"
        "import cosmos_ray.models.cosmos3.controls;"
        "print({'torch', 'ray', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("written", "local", "on_s3"),
    [
        ("a b#1.png", "/samples/set/a b#1.png", "s3://bucket/set/a b#1.png"),
        ("../media/./a.png", "/samples/media/a.png", "s3://bucket/media/a.png"),
        ("..\\media\\a.png", "/samples/media/a.png", "s3://bucket/media/a.png"),
        ("~/a.png", "/home/me/a.png", "/home/me/a.png"),
        ("~\\a.png", "/home/me/a.png", "/home/me/a.png"),
        ("/media/a.png", "/media/a.png", "/media/a.png"),
        ("s3://other/a.png", "s3://other/a.png", "s3://other/a.png"),
        (" HTTPS://h.test/a?b=c@d\n", "HTTPS://h.test/a?b=c@d", "HTTPS://h.test/a?b=c@d"),
    ],
)
def test_a_path_starts_at_the_sample_files_folder(monkeypatch, written, local, on_s3):
    monkeypatch.setenv("HOME", "/home/me")
    assert located(written, Path("/samples/set"), "here") == local
    assert located(written, locate("s3://bucket/set"), "here") == on_s3


def test_a_backslash_stays_in_a_name_that_has_one(tmp_path):
    (tmp_path / "a\\b.png").touch()
    assert located("a\\b.png", tmp_path, "here") == f"{tmp_path}/a\\b.png"


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("ftp://me:secret@h.test/a", "cannot read ftp://"),
        ("https://me:secret@h.test/a", "password"),
        ("https://me:secret/x@h.test/a", "host or port"),
        ("https:///a", "host or port"),
        ("s3://me:secret@bucket/a", "keys in a URL"),
        ("C:\\media\\a.png", "Windows drive"),
        (" ", "not a path"),
        ("a\0", "not a path"),
    ],
)
def test_what_is_no_usable_path_is_refused(tmp_path, written, cause):
    assert cause in refusal(located, written, tmp_path)


@pytest.mark.parametrize(
    ("source", "url", "suffix"),
    [
        ("HTTPS://h.test/a.MP4?as=b.png#c.jpg", True, ".mp4"),
        ("http://h.test", True, ""),
        ("s3://bucket/take#2?.PNG", False, ".png"),
        ("/v1.2/http", False, ""),
    ],
)
def test_only_a_url_has_a_query(source, url, suffix):
    assert (is_url(source), suffix_of(source)) == (url, suffix)


def test_a_local_file_is_copied(tmp_path):
    (source := tmp_path / "a").write_text("content")
    target, inode = tmp_path / "new/inputs/b", source.stat().st_ino
    assert fetch(str(source), target, "here") == target and target.read_text() == "content"
    assert os.listdir(target.parent) == ["b"]
    assert fetch(str(source), source, "here").stat().st_ino == inode
    assert "there is no file" in refusal(fetch, str(tmp_path / "absent"), target)
    assert "cannot copy" in refusal(fetch, str(source), source / "b")


def test_a_download_follows_redirects_and_outlasts_passing_failures(server, tmp_path):
    server.replies = [
        (503, {}),
        (200, {"Content-Length": 99}, b"cut short, but longer than the file"),
        (302, {"Location": "/moved"}),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(b"content")),
    ]
    assert fetch(server.url, tmp_path / "a", "here").read_bytes() == b"content"
    assert server.seen == ["/a.mp4?key=secret"] * 3 + ["/moved"]


def test_a_download_waits_as_asked_but_not_for_ever(server, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "LONGEST_PAUSE_S", 0.1)
    server.replies, start = [(429, {"Retry-After": 30}), (200, {}, b"a")], time.monotonic()
    fetch(server.url, tmp_path / "a", "here")
    assert 0.1 <= time.monotonic() - start < 20


@pytest.mark.parametrize(
    ("reply", "limits", "cause", "requests"),
    [
        ((404, {}), {}, "answered 404", 1),
        ((503, {}), {}, "answered 503", 4),
        ((200, {"Content-Length": 9}, b"half"), {}, "4 bytes read", 4),
        ((302, {"Location": "/a?key=secret"}), {}, "30 redirects", 31),
        ((302, {"Location": "file:///a?key=secret"}), {}, "file:///a", 1),
        ((200, {"Content-Length": 2**32 + 1}, b"a"), {}, "over 4294967296 bytes", 1),
        ((200, {}, b"a" * 100), {"MAX_DOWNLOAD_BYTES": 99}, "over 99 bytes", 1),
        ((200, {}, *[b"a", 0.02] * 3000), {"DEADLINE_S": 0.1}, "over 0.1 s", 1),
        ((200, {}, b"a", 2), {"READ_TIMEOUT_S": 0.2, "ATTEMPTS": 1}, "timed out", 1),
    ],
)
def test_a_failed_download_names_its_cause_and_leaves_the_target(
    server, tmp_path, monkeypatch, reply, limits, cause, requests
):
    for name, value in limits.items():
        monkeypatch.setattr(inputs, name, value)
    (target := tmp_path / "a").write_text("old")
    server.replies, start = [reply], time.monotonic()
    message = refusal(fetch, server.url, target)
    assert cause in message and "/a.mp4: " in message and time.monotonic() - start < 30
    assert (len(server.seen), os.listdir(tmp_path), target.read_text()) == (requests, ["a"], "old")


def test_a_refused_connection_is_told_briefly(server, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/a?key=secret"
        assert "/a: Connection refused. Check" in refusal(fetch, url, tmp_path / "a")


def test_identity_follows_content_alone(tmp_path, server):
    for name, content in [("a", "same"), ("b", "same"), ("c", "else")]:
        (tmp_path / name).write_text(content)
        os.utime(tmp_path / name, (0, name == "b"))
    a, b, c, *none = (identity(str(tmp_path / name)) for name in ["a", "b", "c", "d", "a/b", "."])
    assert a == b != c and none == ["missing"] * 3
    assert (identity(server.url), server.seen) == (server.url, [])


@pytest.mark.slow  # a new server takes 15 s over its first file
def test_files_on_s3(tmp_path, s3):
    source, identities = f"{BUCKET}/set/a.json", []
    assert identity(source) == "missing"
    assert "there is no file" in refusal(fetch, source, tmp_path / "a")
    for content in ("[[1]]", "[[2]]", "[[1]]"):
        locate(source).write_text(content)
        identities.append(identity(source))
    assert identities[0] == identities[2] != identities[1]
    assert fetch(source, tmp_path / "a", "here").read_text() == "[[1]]"
    assert read_actions(source, "here").tolist() == [[1]]


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements={"allow_nan": False}),
    st.sampled_from([None, "action", "actions"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_actions_read_back_exactly(tmp_path_factory, actions, key, encoding):
    actions, path = np.nan_to_num(actions), tmp_path_factory.getbasetemp() / "actions.json"
    document = {"fps": 10, key: actions.tolist()} if key else actions.tolist()
    path.write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    np.testing.assert_array_equal(read_actions(str(path), "here"), actions, strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[[1, 2], [3]]", "row 2: its length is 1, but that of row 1 is 2"),
        (b"[[]]", "row 1: [] is not a list of numbers"),
        (b"[1, 2]", "row 1: 1 is not a list of numbers"),
        (b"[[[1]]]", "row 1: [1] is not a finite number"),
        (b'[[1], ["2"]]', 'row 2: "2" is not a finite number'),
        (b"[[1], [true]]", "row 2: true is not"),
        (b"[[1], [NaN]]", "row 2: NaN is not"),
        (b"[[1], [-1e39]]", "row 2: -1e+39 is not"),
        (b"[[1" + b"0" * 400 + b"]]", "row 1: 1000"),
        (b"[]", "one or more rows"),
        (b'{"poses": [[1]]}', '"action" or "actions"'),
        (b'{"action": [[1]], "actions": [[2]]}', "either"),
        (b"[[1],\n[2}", "line 2: not valid JSON"),
        (b'{"caf\xe9": 1}', "Save the file as UTF-8."),
        (b"[" + b"[1]," * 300 + b"[1]]", "over 999 characters. Split the file."),
        (None, "No such file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_actions_are_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 999)
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    message = refusal(read_actions, str(tmp_path / "a.json"))
    assert cause in message and "a.json" in message and "data.encoding" not in message
