"""The parts of a server that need neither Ray nor a model's weights."""

import asyncio
import hashlib
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from ray.exceptions import TaskCancelledError
from starlette.testclient import TestClient

from cosmos_ray.errors import UserError
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.protocols.frames import unpacked
from cosmos_ray.serving.desk.shelf import Shelf, new_id
from cosmos_ray.serving.desk.sources import Sources
from cosmos_ray.serving.gate import Gate
from cosmos_ray.serving.gateway import api_for
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.models.draft import Draft
from cosmos_ray.serving.routes.reach import Backends
from cosmos_ray.serving.settings import AppSettings
from tests import vision
from tests.serving.server import TOKEN, droid_observation, png


class EchoingDesk:
    async def ask(self, method, body):
        return {"id": 1 / len(body), "body": body}


def gateway(address="127.0.0.1", token=None):
    digest = token and hashlib.sha256(token.encode()).hexdigest()
    api = api_for(Backends(AppSettings(), [], {}, EchoingDesk()), digest)
    return TestClient(api, f"http://{address}:8000")


def test_without_a_token_only_loopback_and_its_own_pages_are_answered():
    assert gateway().get("/models", headers={"Origin": "http://127.0.0.1:8000"}).json() == []
    assert gateway("192.0.2.1").get("/models", headers={"Host": "localhost"}).status_code == 403
    for header in ({"Host": "a.invalid"}, {"Origin": "http://a.invalid"}, {"Origin": "null"}):
        assert gateway().get("/models", headers=header).status_code == 403


def test_the_token_comes_as_each_client_sends_it():
    client, foreign = gateway("192.0.2.1", TOKEN), {"Origin": "http://a.invalid"}
    for value in (f"Bearer {TOKEN}", f"bearer  {TOKEN}", f"Api-Key {TOKEN}"):
        assert client.get("/models", headers={"Authorization": value} | foreign).is_success
    assert client.get("/models", auth=("me", TOKEN)).is_success
    assert client.get("/models", auth=("me", TOKEN), headers=foreign).status_code == 403
    for value in ("", TOKEN, f"Bearer {TOKEN}x", "Basic !", "Basic A"):
        assert client.get("/models", headers={"Authorization": value}).status_code == 401


def test_a_client_that_leaves_is_not_logged_as_a_failure(caplog):
    async def gone(*_):
        raise TaskCancelledError

    scope = {"type": "http", "path": "/healthz", "headers": []}
    asyncio.run(Gate(None, None, AppSettings().limits)(scope, gone, None))
    assert caplog.records == []


def test_a_body_is_read_as_people_save_it_and_no_failure_shows_a_trace():
    saved = '\ufeff{\r\n "prompt": "é"\r\n}\r\n'.encode()
    assert gateway().post("/jobs", content=saved).json()["body"] == {"prompt": "é"}
    for body in (
        "",
        "[",
        "[1]",
        '{"a": NaN}',
        '{"a": "\\ud800"}',
        "[" * 9999,
        '{"a":' * 40 + "1" + "}" * 40,
    ):
        assert gateway().post("/jobs", content=body).status_code == 422
    crash = gateway().post("/jobs", json={})
    assert (crash.status_code, crash.json()) == (
        500,
        {"detail": "The server failed. Its log says why."},
    )


@pytest.fixture
def reading(tmp_path, sites):
    hosts = [sites.allowed.host, "*.Example.invalid", "plain.invalid"]
    settings = AppSettings(
        output_dir=str(tmp_path),
        allowed_folders=[str(tmp_path / "in"), "s3://bucket/in"],
        allowed_hosts=hosts,
        limits={"body_mib": 1},
    )
    sources = Sources(settings, shelf := Shelf(settings))
    return sources, shelf, lambda text: sources.find(text, tmp_path, "vision_path")


def test_no_spelling_leads_out_of_what_is_allowed(reading, tmp_path):
    (_, shelf, find), inside = reading, tmp_path / "in"
    inside.mkdir()
    (inside / "link").symlink_to(tmp_path)
    upload = shelf.upload("a.png", b"")
    allowed = [upload, "in/a.png", "s3://bucket/in/a", "https://a.b.EXAMPLE.invalid/a"]
    assert all(map(find, [*allowed, "http://plain.invalid:80/a"]))
    for text in [
        *("a.png", "in/../a.png", "in2/a.png", "in/link/a.png", "in\\..\\a.png", "~/a.png"),
        *(
            f"{upload}/../../a",
            "s3://bucket/in/../a",
            "s3://bucket/in2/a",
            "http://plain.invalid:81",
        ),
        *(
            "http://badexample.invalid",
            "http://plain.invalid.a.invalid",
            "http://a.invalid#.example.invalid",
        ),
    ]:
        with pytest.raises(Refusal, match="may not"):
            find(text)
    for text in ("file:///a", "http://plain.invalid@a.invalid", "a\0", "a" * 5000, "data:,a"):
        with pytest.raises(UserError):
            find(text)


def test_a_download_is_bounded(reading, sites):
    def read(path):
        return asyncio.run(reading[0].read(f"http://{sites.allowed.host}{path}", "vision_path"))

    assert read("/a?to=/b") == png()
    for path, cause in {"/large": "1 MiB", "/loop": "redirects", "/gone": "404"}.items():
        with pytest.raises((Refusal, UserError), match=cause):
            read(path)
    with pytest.raises(Refusal, match="may not fetch"):
        read(f"/a?to=ftp://{sites.allowed.host}/a")


def test_old_outputs_go_and_then_the_oldest_but_nothing_else(tmp_path):
    settings = AppSettings(output_dir=str(tmp_path), keep_hours=1, keep_gib=25 / 2**30)
    (tmp_path / "generate_mine").mkdir()
    old, busy = (f"generate_20200101_00000{n}_{'0' * 16}" for n in (1, 2))
    for name in (old, busy):
        Shelf(settings).put(name, "vision.jpg", bytes(5))
    shelf, new = Shelf(settings), [new_id("generate") for _ in range(3)]

    def left(**options):
        shelf.sweep({busy}, **options)
        return {path.name for path in tmp_path.iterdir()} - {"generate_mine", busy}

    assert left() == set()
    for name in new:
        shelf.put(name, "vision.jpg", bytes(10))
    assert left() == set(new[1:])
    assert left(now=time.time() + 3602) == set() and len(list(tmp_path.iterdir())) == 2


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vision.byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    (folder / "config.json").write_text("{}")
    return Tokenizer(folder)


LETTERS = st.text("ab é語🙂", min_size=1, max_size=12)


@given(LETTERS, st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_a_stream_shows_whole_letters_and_nothing_of_a_stop(tokenizer, text, stops):
    tokens = tokenizer.library.encode(text, add_special_tokens=False)
    draft, shown = Draft(tokenizer, len(tokens), stops, live=True), ""
    for token in tokens:
        shown += "" if draft.ended else draft.add([token])
    written = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stops)), text)
    expected = written[: min([len(written), *(written.find(s) for s in stops if s in written)])]
    assert draft.ended and draft.text == expected and expected.startswith(shown)
    assert draft.cut_off == (expected == text)
    assert stops or shown == text[:-1]


@given(st.integers(0, 400), st.binary(max_size=4))
def test_a_damaged_frame_is_read_or_refused(at, damage):
    small = {
        key: value[:1, :1] if "image" in key else value
        for key, value in droid_observation().items()
    }
    frame = msgpack_numpy.packb(small)
    assert unpacked(frame)["observation/gripper_position"] == 0.25
    try:
        assert isinstance(unpacked(frame[:at] + damage + frame[at + len(damage) :]), dict)
    except UserError as error:
        assert "msgpack" in str(error)
