import base64
import io
import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosmos_ray.cli.main import main
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.endpoint import MAX_REPLY_BYTES
from cosmos_ray.inference.upsampling import (
    Draft,
    UpsamplerSettings,
    ask_endpoint,
    cleaned,
    is_upsampled,
    request_for,
)
from cosmos_ray.inference.upsampling.settings import UPSAMPLER
from cosmos_ray.media import read_image
from cosmos_ray.protocols.batch import text_of
from tests import cosmos3 as tiny
from tests.services import free_ports

DRAFT = Draft("a $5 kite {fps}", "text2video", 832, 480, "16,9", 24, 189)
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
CAPTION = '{"context": "a kite"}'


def completion(text, finish="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    """Gives the server's `script` of (status, body, headers), and then captions."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.last = self.path, self.headers["Authorization"]
        self.answer(*(server.script.pop(0) if server.script else completion(CAPTION)))

    def answer(self, status, body, headers=()):
        with suppress(ConnectionError):
            pieces = body() if callable(body) else [json.dumps(body).encode()]
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("API_TOKEN", "ENDPOINT_URL", "MODEL", "PROMPT_TEMPLATE", "JSON_TEMPLATE"):
        monkeypatch.delenv(f"PROMPT_UPSAMPLER_{name}", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.bodies, server.models = [], [], ["only"]
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.settings = UpsamplerSettings(endpoint_url=server.url)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def upsample(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    line = f"upsample --input in.txt --output out --mode text2video --endpoint-url {server.url}"
    return lambda flags="": main(f"{line} --retry-base-delay-s 0 {flags}".split())


def written(tmp_path):
    return [json.loads(file.read_text()) for file in sorted((tmp_path / "out").iterdir())]


WORDS = st.lists(st.text() | st.sampled_from(["```", "<think>", "</think>", "{", '"}'])).map(
    "".join
)
VALUES = st.recursive(
    WORDS | st.integers(), lambda v: st.lists(v) | st.dictionaries(WORDS, v), max_leaves=4
)
CAPTIONS = st.dictionaries(WORDS, VALUES, max_size=3).map(lambda d: d | {"context": "x"})
THOUGHTS = ["", '<think>{"a": "draft"} or {"b"</think>', 'so {"a": 1}? {"no</think>\n']
WRAPPERS = ["%s", "```json\n%s\n```", "For {you}:\n```\n%s```\nDone.", "<final_prompt>%s</final>"]


@given(CAPTIONS, st.sampled_from(THOUGHTS), st.sampled_from(WRAPPERS), st.sampled_from([None, 2]))
def test_the_caption_survives_any_wrapping(caption, thought, wrapper, indent):
    text = json.dumps({"scene_imagination": "hm"} | caption, indent=indent, ensure_ascii=False)
    result = cleaned(thought + wrapper % text)
    assert result == json.dumps(caption) == cleaned(result)
    assert is_upsampled(result)


@given(st.data(), st.lists(st.text("ab{} "), min_size=1))
def test_no_part_of_a_cut_reply_passes_for_the_caption(data, words):
    text = json.dumps({"subjects": [{"pose": word} for word in words], "lighting": {"a": "b"}})
    with pytest.raises(RunError, match="no complete JSON caption"):
        cleaned(text[: data.draw(st.integers(0, len(text) - 1))])


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot help.",
        '<think>{"context": "a draft"}',
        '{"scene_imagination": "only", "context": ""}',
        '{lighting: {"shadows": "long"}}',
        '{"subjects": [1]}, "context": "x"}',
        pytest.param('{"a":' * 100_000, id="deep"),
    ],
)
def test_an_unusable_reply_is_quoted(reply):
    with pytest.raises(RunError) as raised:
        cleaned(reply)
    assert reply[:20] in str(raised.value)


def test_only_a_whole_json_object_counts_as_upsampled():
    assert all(map(is_upsampled, [CAPTION, f" ```json\r\n{CAPTION}\r\n```\n"]))
    assert not any(map(is_upsampled, ["a kite", "[1]", f"a sign: {CAPTION}", "{kite}", ""]))


def test_the_request_fits_its_kind():
    def ask(**changes):
        return request_for(replace(DRAFT, **changes), UpsamplerSettings())[0]

    video, image = text_of(ask()), text_of(ask(kind="text2image"))
    assert all(w in video for w in (DRAFT.prompt, "0:07", '"7s"', '"W": 832', "temporal_caption"))
    assert "quadrant_scan" in image and "duration" not in image and "attached" not in video
    turn = ask(kind="image2video", image=Image.new("RGBA", (2560, 100), "white"))
    assert read_image(turn["content"][0], "").size == (1280, 50) and "attached" in text_of(turn)


def test_a_template_replaces_the_instruction(tmp_path):
    path = tmp_path / "mine.txt"
    settings = UpsamplerSettings(template=str(path))
    path.write_text('$nl_description,\r\n{"W": {resolution_w}} for $$x or $2\r\n', "utf-16")
    assert text_of(request_for(DRAFT, settings)[0]) == 'a $5 kite {fps},\n{"W": 832} for $x or $2'
    for text, cause in [("$nl_descripton", "Did you mean nl_description"), ("hi", "belongs")]:
        path.write_text(text)
        with pytest.raises(UserError, match=cause):
            request_for(DRAFT, settings)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", "/v1"),
        ("/v1/", "/v1"),
        ("/v1beta/openai", "/v1beta/openai"),
        ("/chat/completions", ""),
    ],
)
def test_the_endpoint_gets_the_token_model_and_sampling(server, monkeypatch, path, expected):
    monkeypatch.setenv(UPSAMPLER.token_variable, "kite\n")
    settings = UpsamplerSettings(endpoint_url=server.url + path)
    assert ask_endpoint(MESSAGES, settings, {"top_k": 2, "seed": None}) == CAPTION
    assert server.last == (f"{expected}/chat/completions", "Bearer kite")
    turns = [{"role": "user", "content": "hi"}]
    assert server.bodies == [{"model": "only", "messages": turns, "top_k": 2}]


def test_fields_that_are_refused_are_left_out_from_then_on(server, caplog):
    server.script = [(400, "use max_completion_tokens")]
    endpoint = server.settings.endpoint({"top_k": 2, "max_tokens": 9, "seed": 1})
    assert endpoint.ask(MESSAGES) == endpoint.ask(MESSAGES) == CAPTION
    assert set(server.bodies[1]) == {"model", "messages", "max_completion_tokens", "seed"}
    assert server.bodies[2:] == [server.bodies[1]] and "top_k, max_tokens" in caplog.text


def test_a_busy_endpoint_is_waited_for(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.script = [(503, ""), (429, "", [("Retry-After", "7")]), (500, "")]
    assert ask_endpoint(MESSAGES, server.settings, {}) == CAPTION
    assert [pause for pause in pauses if pause] == [1, 7, 4]


def stall():
    time.sleep(0.6)
    return []


def trickle():
    for _ in range(100):
        time.sleep(0.02)
        yield b" " * 1024


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        ((401, "bad key s3cr/et"), UserError, r"401 .*bad key \*\*\*"),
        ((307, "", [("Location", "/elsewhere")]), UserError, "307"),
        ((500, "s3cr/et"), RunError, "500.*attempt 1"),
        ((200, "<html>"), RunError, "no completion.*html"),
        (completion(None), RunError, "no completion"),
        (completion(CAPTION, "length"), RunError, "max tokens"),
        ((200, lambda: [b" " * 2 * MAX_REPLY_BYTES]), RunError, "sent over"),
        ((200, stall), RunError, "timed out"),
        ((200, trickle), RunError, "timed out"),
    ],
)
def test_a_failure_names_its_cause_but_not_the_token(server, answer, kind, cause):
    server.script = [answer]
    timeout_s = 0.3 if cause == "timed out" else 30
    with pytest.raises(kind, match=cause) as raised:
        server.settings.endpoint({}, token="s3cr/et", timeout_s=timeout_s, attempts=1).ask(MESSAGES)
    assert "s3cr" not in str(raised.value)


def test_the_model_is_not_guessed(server):
    server.models = ["big", "small"]
    with pytest.raises(UserError, match=r"big.*small"):
        ask_endpoint(MESSAGES, server.settings, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_becomes_a_sample_file(upsample, server, tmp_path, encoding):
    (tmp_path / "in.txt").write_text(f"\r\n a café \r\n\r\n{CAPTION}", encoding)
    server.script = [completion("Sorry."), completion('```json\n{"context": "é", "fps": 1}```')]
    assert upsample("--aspect-ratio 9,16 --duration 3s --top-k none") == 0
    caption = (
        '{"context": "\\u00e9", "fps": 24, "resolution": {"H": 832, "W": 480}, '
        '"aspect_ratio": "9,16", "duration": "3s"}'
    )
    assert written(tmp_path) == [{"prompt": caption}, {"prompt": CAPTION}]
    first, second = server.bodies
    assert first == second and "\na café\n" in text_of(first["messages"][0])
    assert "top_k" not in first


def test_images_go_with_their_prompts(upsample, server, tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "a b.png")
    (tmp_path / "images.txt").write_text(f'"a b.png"\n\n{server.url}/b.png\n')
    reply = f"<final_prompt>{CAPTION}</final_prompt><negative_prompt> blur\n</negative_prompt>"
    server.script = [completion(reply)]
    assert upsample("--mode posttrain_image2video --image-list images.txt") == 0
    assert [sample.get("negative_prompt") for sample in written(tmp_path)] == ["blur", None]
    sent, linked = (b["messages"][0]["content"][0]["image_url"]["url"] for b in server.bodies)
    data = base64.b64decode(sent.removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(data)).size == (30, 20) and linked == f"{server.url}/b.png"
    assert "<negative_prompt>" in text_of(server.bodies[0]["messages"][0])


def test_what_is_written_outlasts_a_failure_and_a_second_run(upsample, server, tmp_path, capsys):
    server.script = [completion('{"context": "first"}'), completion("No.")]
    assert upsample("--max-retries 1") == 1 and "in.txt, line 2" in capsys.readouterr().err
    assert upsample() == 2 and "--resume" in capsys.readouterr().err
    assert upsample("--resume") == 0 and len(server.bodies) == 3
    assert [json.loads(s["prompt"])["context"] for s in written(tmp_path)] == ["first", "a kite"]


def test_an_endpoint_that_is_down_is_named(upsample, capsys):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert upsample(f"--endpoint-url {url}") == 1 and f"{url}/v1 failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "content", "cause"),
    [
        ("--endpoint-url=", b"", "Name the endpoint"),
        ("--endpoint-url URL?key=s3cret", b"", UPSAMPLER.token_variable),
        ("--endpoint-url ftp://me:s3cret@127.0.0.1", b"", "scheme"),
        ("--api-token s3creté", b"", "ASCII"),
        ("--input absent", b"", "no file"),
        ("--input x", b" \n", "empty"),
        ("--input x", b"ok\ncaf\xe9", "line 2: not utf-8 text. Save the file as UTF-8.\n"),
        ("--input x", "ok".encode("utf-16-le"), "not plain text"),
        ("--input x", b'{"prompt": "A cat.", "seed": 1}', "holds rows or samples"),
        ("--input x", b'[\n"A cat."\n]', "holds rows or samples"),
        ("--input x", rb"{\rtf1\ansi A cat.}", "it is rich text"),
        ("--output x", b"", "is a file"),
        ("--mode image2video", b"", "needs --image-url"),
        ("--image-url x", b"", "takes no"),
        ("--mode image2video --image-url x", b"text", "cannot decode"),
        ("--mode image2video --image-list x", b"x", "1 images for 2 prompts"),
        ("--mode image2video --image-list x", b"x\ny", "line 2: there is no image"),
    ],
)
def test_bad_input_costs_no_request(upsample, server, tmp_path, capsys, flags, content, cause):
    (tmp_path / "x").write_bytes(content)
    assert upsample(flags.replace("URL", server.url)) == 2 and not server.bodies
    message = capsys.readouterr().err
    assert cause in message and "s3cret" not in message


def test_upsampling_imports_no_heavy_library():
    code = "import sys, cosmos_ray.inference.upsampling.prompt_file; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "transformers"} & set(loaded)


@pytest.mark.runs
def test_generate_is_conditioned_on_the_endpoints_caption(server, cosmos3, tmp_path):
    size = {"width": 32, "height": 32, "num_frames": 1, "num_steps": 2, "seed": 1}
    asking = size | {"name": "asking", "prompt": "fly it", "prompt_upsampling": True}
    file = tiny.write_samples(
        tmp_path / "s.jsonl", asking, size | {"name": "given", "prompt": CAPTION}
    )
    words = ("-i", file, "-o", tmp_path, "--checkpoint-path", cosmos3("nano"))
    assert set(tiny.run(*words, "--upsampler-endpoint-url", server.url).values()) == {"success"}
    (body,) = server.bodies
    assert "fly it" in body["messages"][0]["content"] and body["seed"] == 3407
    assert json.loads(tiny.result_in(tmp_path / "asking")["prompt"])["context"] == "a kite"
    made, given = ((tmp_path / name / "vision.jpg").read_bytes() for name in ("asking", "given"))
    assert made == given
