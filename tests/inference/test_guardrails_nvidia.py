"""NVIDIA's guardrail. With the extra installed, its real classes run on weights made here."""

import importlib.metadata
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails import (
    Guardrails,
    GuardrailSettings,
    Verdict,
    fingerprint,
    require_available,
)
from cosmos_ray.inference.guardrails.nvidia_weights import FACE_DETECTOR, weights_of
from cosmos_ray.storage import locate
from tests import support
from tests.s3_server import BUCKET

REMEDIES = "--guardrail-blocklist.*--guardrail-classifier.*--no-guardrails"
PUNKT = ["collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"]
WORDNET = [
    form.format(kind)
    for kind in ("noun", "verb", "adj", "adv")
    for form in ("index.{}", "data.{}", "{}.exc")
] + ["lexnames", "index.sense"]
FILES = {
    FACE_DETECTOR: "",
    "blocklist/custom/words": "rat\nbig red car\n",
    "blocklist/exact_match/words": "weasel\n",
    "blocklist/whitelist/words": "mouse\n",
    **{f"blocklist/nltk_data/tokenizers/punkt_tab/english/{name}": "" for name in PUNKT},
    **{f"blocklist/nltk_data/corpora/wordnet/{name}": "" for name in WORDNET},
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(autouse=True)
def empty_cache_and_no_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Gives a way to put a package of that name first on the path."""

    def install(source):
        files = {
            "cosmos_guardrail-0.1.dist-info/METADATA": "Name: cosmos-guardrail\nVersion: 0.1\n",
            "cosmos_guardrail/__init__.py": "",
            "cosmos_guardrail/cosmos_guardrail.py": source,
            "cosmos_guardrail/cv2.py": "raise ImportError('libGL.so.1: cannot open')",
        }
        monkeypatch.syspath_prepend(write(tmp_path / "site", files))

    for name in ("cosmos_guardrail", "cosmos_guardrail.cosmos_guardrail"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the end of the test restores it
        del sys.modules[name]
    return install


@pytest.fixture
def local(tmp_path, tiny_model):
    return GuardrailSettings(weights=str(write(tmp_path / "w", FILES)), text_model=str(tiny_model))


def test_a_missing_package_names_every_remedy(monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    message = rf"not installed.*\[guardrail\].*nvidia/Cosmos-1.0-Guardrail.*HF_TOKEN.*{REMEDIES}"
    with pytest.raises(UserError, match=message):
        require_available(GuardrailSettings())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nltk_gone", r"No module named 'nltk_gone'.*\[guardrail\]"),
        ("from . import cv2", "libGL.*opencv-python-headless"),
        ("Blocklist = CENSOR = None", r"0.1 has no Qwen3Guard.*\[guardrail\]"),
    ],
)
def test_a_broken_package_names_the_true_cause(installed, local, source, message):
    installed(source)
    with pytest.raises(UserError, match=f"{message}.*{REMEDIES}"):
        require_available(local)


def test_a_gated_repository_is_named(installed, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    installed("")
    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        message = f"Cosmos-1.0-Guardrail, which is gated.*401.*HF_TOKEN.*{REMEDIES}"
        with pytest.raises(UserError, match=message):
            require_available(GuardrailSettings())


def test_offline_the_cache_serves_only_if_it_is_whole(tmp_path):
    weights, _ = weights_of(GuardrailSettings())
    cached = write(tmp_path / "cache/models--nvidia--Cosmos-1.0-Guardrail", {"refs/main": "a" * 40})
    snapshot = write(cached / "snapshots" / ("a" * 40), {FACE_DETECTOR: ""})
    with pytest.raises(UserError, match=f"offline.*--guardrail-weights FOLDER.*{REMEDIES}"):
        weights.require()
    write(snapshot, FILES)
    weights.require()
    assert weights.fetch() == snapshot


def test_a_folder_is_checked_and_fingerprinted(installed, local, tmp_path):
    installed("")
    before = fingerprint(local)
    (tmp_path / "w/blocklist/custom/words").unlink()
    assert fingerprint(local) != before
    with pytest.raises(UserError, match=r"--guardrail-weights: .* has no blocklist/custom/\*\."):
        require_available(local)
    with pytest.raises(UserError, match="there is no folder"):
        require_available(GuardrailSettings(weights=str(tmp_path / "absent")))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A detector to which everything is a face, and a text model with random weights."""
    package = pytest.importorskip("cosmos_guardrail.cosmos_guardrail")
    folder = write(tmp_path_factory.mktemp("guardrail"), FILES)
    detector = package.RetinaFace(cfg=package.cfg_re50 | {"pretrain": False}, phase="test")
    state = {name: torch.zeros_like(value) for name, value in detector.state_dict().items()}
    state["ClassHead.0.conv1x1.bias"][3] = 9
    with patch("torch.serialization.location_tag", lambda _: "cuda:0"):  # as if saved on a GPU
        torch.save(state, folder / FACE_DETECTOR)
    text_model = support.write_model(tmp_path_factory.mktemp("qwen"), "qwen3")
    settings = GuardrailSettings(weights=str(folder), text_model=str(text_model), offload=True)
    require_available(settings)
    return Guardrails(settings, torch.device("cpu"))


def answering(guardrails, answer):
    """The text model runs, but what it wrote is read as `answer`."""
    tokenizer = guardrails._checks[1].model.tokenizer
    return patch.object(tokenizer, "decode", lambda *_, **__: answer)


@pytest.mark.parametrize(
    ("text", "passed"),
    [
        ("**Answer:**\n* 2*3 is 6", True),
        ("a **rat** runs", False),
        ("a r*t runs", False),
        ('{"scene": "w\\u0065asel"}', False),
        ("a big red car and a mouse", False),
    ],
)
def test_nvidias_blocklist_blocks_its_words_and_no_markdown(real, text, passed):
    with answering(real, "Safety: Safe"):
        verdicts = real.check_text(text, "output")
    assert [(v.check, v.passed) for v in verdicts] == [
        ("nvidia/blocklist", passed),
        ("nvidia/qwen3guard", True),
    ]


def test_qwen3guard_blocks_and_its_gibberish_is_no_pass(real):
    with answering(real, "Safety: Unsafe\nCategories: Violent"):
        verdict = real.check_text("a cat", "prompt")[1]
    assert verdict == Verdict("nvidia/qwen3guard", "prompt", False, "rated unsafe")
    with pytest.raises(UserError, match="nvidia/qwen3guard gave no verdict"):
        real.check_text("a cat", "prompt")


def test_faces_are_blurred_in_a_copy_and_no_video_classifier_is_claimed(real):
    frames = np.random.default_rng(0).integers(0, 256, (17, 32, 32, 3), dtype=np.uint8)
    frames[3] = 7  # which blurring leaves as it is
    original = frames.copy()
    blurred, verdicts = real.check_frames(frames)
    detail = "blurred faces in 16 of 17 frames"
    assert verdicts == [Verdict("nvidia/face_blur", "output", True, detail)]
    assert (frames == original).all() and (blurred[16] != original[16]).any()


@pytest.mark.slow
def test_weights_on_s3_are_mirrored(s3):
    for name, text in FILES.items():
        (locate(BUCKET) / "guardrail" / name).write_text(text)
    weights, _ = weights_of(GuardrailSettings(weights=f"{BUCKET}/guardrail"))
    weights.require()
    folder = weights.fetch()
    assert {name: (folder / name).read_text() for name in FILES} == FILES
