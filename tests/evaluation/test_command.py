import functools
import json
import math
import shutil
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from cosmos_ray.cli import eval as command
from cosmos_ray.cli.main import main, parse
from cosmos_ray.storage import files_in, locate
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as tiny
from tests.s3_server import BUCKET

STILL = [0, 0, 0, 1, 0, 0, 0, 1, 0]


def read(file):
    return json.loads(file.read_bytes(), parse_constant=pytest.fail)


def record(folder, mode, content=None, status="success", notes=None, **args):
    """What `generate` leaves of a sample."""
    folder.mkdir(parents=True, exist_ok=True)
    result = {"args": {"model_mode": mode} | args, "status": status, **(notes or {})}
    result["outputs"] = [{"content": content or {}}] * (status == "success")
    (folder / "sample_outputs.json").write_text(json.dumps(result, default=str))
    return folder


def video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, frames, 10, 10)
    return path


def grey(frames, width, height, level=100):
    return np.full((frames, height, width, 3), level, np.uint8)


def scored(out, *flags, code=0):
    assert main(["eval", "-o", str(out), *flags]) == code
    return read(out / "metrics_aggregate.json")


def test_every_sample_that_did_not_answer_is_wrong_and_is_shown(tmp_path, capsys):
    for name, (reply, label) in enumerate([("1", 1), ("3", 2), ("2", 3), ("4", 4), ("Hm", 5)]):
        record(
            tmp_path / f"a/{name}", "reasoner", {"reasoner_text": reply}, extra={"answer": label}
        )
    labelled, blocked = {"extra": {"answer": 1}}, {"guardrails": [{"passed": False}]}
    record(tmp_path / "failed", "reasoner", status="error", **labelled)
    record(tmp_path / "blocked", "reasoner", status="error", notes=blocked, **labelled)
    record(tmp_path / "skipped", "Reasoner", status="skip", **labelled)
    record(tmp_path / "free", "reasoner", {"reasoner_text": "1"})
    (cut := tmp_path / "cut").mkdir()
    (cut / "sample_args.json").write_text(json.dumps({"model_mode": "reasoner"} | labelled))
    assert scored(tmp_path) == {
        "reasoner": {
            "accuracy": {"mean": 2 / 9, "count": 9},
            "answered": {"mean": 4 / 9, "count": 9},
            "pearson_correlation": {"mean": pytest.approx(4 / 5), "count": 4},
            "scored": {"mean": 0.5, "count": 10},
        }
    }
    assert (
        "reasoner: 5 of 10 scored, 1 blocked, 1 failed, 1 no reference, 1 skipped, 1 unfinished"
    ) in capsys.readouterr().out
    assert read(tmp_path / "a/1/metrics.json") == {"mode": "reasoner", "name": "a/1"} | {
        "accuracy": 0,
        "answered": 1,
        "label": "2",
        "prediction": "3",
    }


def test_actions_bars_and_bad_references(tmp_path, capsys):
    out, space = tmp_path / "out", ["x", "y", "z", "r11", "r21", "r31", "r12", "r22", "r32"]
    for name, rows in {"long": [STILL] * 3, "short": [STILL], "narrow": [[0, 0]] * 2}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    server = HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    moves = {"action": [STILL, [3, 0, 0, 0, 1, 0, -1, 0, 0]]}  # squares add to 13; a right angle
    url = f"http://127.0.0.1:{server.server_port}/long.json"
    for name, extra in {
        "passes": {"golden_mse_max": "1e0"},
        "misses": {"golden_mse_max": 0.7, "golden_action_path": url},
        "wordy": {"golden_mse_max": "low"},
        **{n: {"golden_action_path": tmp_path / f"{n}.json"} for n in ("short", "narrow", "gone")},
    }.items():
        args = {"extra": extra, "action_path": tmp_path / "long.json"}
        notes = {"action_space": {"channels": space}}
        record(out / name, "inverse_dynamics", moves, notes=notes, **args)
    record(out / "failed", "inverse_dynamics", status="error", extra={"golden_mse_max": 9})
    with server:
        means = scored(out, code=2)["inverse_dynamics"]
        assert scored(out, "--keep-going")["inverse_dynamics"] == means
        server.shutdown()
    assert means == {
        "action_mse": {"mean": pytest.approx(13 / 18), "count": 3},
        "action_mae": {"mean": pytest.approx(7 / 18), "count": 3},
        "rotation_error_deg": {"mean": pytest.approx(45), "count": 3},
        "action_mse_passed": {"mean": 1 / 4, "count": 4},
        "scored": {"mean": 2 / 7, "count": 7},
    }
    shown = capsys.readouterr().out
    assert "1  of 4; FAIL: failed, misses, wordy" in shown
    for name, message in {
        "short": "it has 1 rows of 9 numbers, but the result has 2 of 9",
        "narrow": "it has 2 rows of 2 numbers",
        "gone": "extra.golden_action_path: there is no file",
        "wordy": "extra.golden_mse_max: 'low' is not a number",
    }.items():
        assert message in read(out / name / "metrics.json")["message"]
        assert message in shown


def test_references_are_fitted_as_generation_fits_its_inputs(tmp_path):
    out = tmp_path / "out"
    # 480 x 272 shrinks to 320 x 181, of which 176 rows are kept: the white strip is cut off.
    (tall := grey(5, 480, 272))[:, 268:] = 255
    (wide := grey(7, 128, 32, 255))[:, :, 32:96] = 100  # only its middle is seen
    (halves := grey(1, 60, 32))[:, :, 48:] = 200
    Image.fromarray(halves[0]).save(tmp_path / "halves.png")
    golden = {"extra": {"golden_vision_path": video(tmp_path / "wide.mp4", wide)}}
    acts = {"vision_path": "gone.mp4", "num_frames": 5}
    for name, given in {"acts": tall, "short": tall[:3], "first": tall[:1]}.items():
        video(record(out / name, "wam", **acts) / "vision.mp4", grey(5, 320, 176, 110))
        video(out / name / "inputs/vision.mp4", given)
    video(record(out / "small", "wam", **acts, **golden) / "vision.mp4", grey(5, 320, 176))
    video(record(out / "cover", "text2video", **golden) / "vision.mp4", grey(9, 32, 32, 110))
    shown = {"edge": {}, "show_input": True, "show_control_condition": True}
    beside = np.concatenate([grey(5, 64, 32, 0), grey(5, 32, 32, 110)], axis=2)
    video(record(out / "beside", "video2video", **shown, **golden) / "vision.mp4", beside)
    edit = record(
        out / "edit", "image2image", extra={"golden_vision_path": tmp_path / "halves.png"}
    )
    squeezed = Image.fromarray(halves[0]).resize((32, 32), Image.Resampling.LANCZOS)
    squeezed.save(edit / "vision.jpg", "PNG")  # without loss
    scored(out, code=2)
    got = {folder.name: read(folder / "metrics.json") for folder in out.glob("*/")}
    for name, frames in {"acts": 5, "cover": 7, "beside": 5}.items():
        # Ten levels apart, give or take the one that a video's colours are rounded by.
        assert 255 / 10 ** (got[name]["psnr"] / 20) == pytest.approx(10, abs=1.01), name
        assert got[name]["frames"] == frames
    assert got["edit"]["psnr"] == 100
    assert got["first"]["status"] == "no_reference"
    assert got["short"]["message"] == "vision_path: it ends after 3 of 5 frames."
    assert "it comes to 128 x 32, not 320 x 176" in got["small"]["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no folder in"),
        ("-i a.json", "Add --checkpoint-path"),
        ("--checkpoint-path m", "--checkpoint-path has no effect"),
        ("--num-steps 3", "--num-steps has no effect"),
        ("--labelled gone.jsonl --checkpoint-path m", "--labelled: there is no file"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, capsys, words, message):
    assert main(["eval", "-o", str(tmp_path), *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_scoring_answers_imports_neither_torch_nor_ray(tmp_path):
    record(tmp_path / "a", "reasoner", {"reasoner_text": "B"}, extra={"answer": "B"})
    code = "import sys; from cosmos_ray.cli.main import main; main(sys.argv[1:]); "
    code += "sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code, "eval", "-o", tmp_path], check=True)
    assert read(tmp_path / "a/metrics.json")["accuracy"] == 1


@pytest.mark.slow  # the server takes 15 s to accept its first files
def test_a_folder_on_s3(tmp_path, s3):
    record(tmp_path / "a", "wam", vision_path="gone.mp4", num_frames=5)
    shutil.copy(video(tmp_path / "a/inputs/vision.mp4", grey(5, 32, 32)), tmp_path / "a")
    for name in files_in(tmp_path):
        (locate(BUCKET) / "out" / name).upload(tmp_path / name)
    assert scored(locate(BUCKET) / "out")["wam"]["psnr"] == {"mean": 100, "count": 1}


@pytest.mark.runs
def test_it_generates_what_is_missing_and_scores_it_from_anywhere(
    tmp_path, cosmos3, monkeypatch, capsys
):
    (data := tmp_path / "data").mkdir()
    clip, out = video(data / "clip.mp4", tiny.footage(6, 48, 32)), tmp_path / "out"
    (data / "moves.json").write_text(json.dumps([STILL] * 4))
    extra = {"golden_action_path": "moves.json", "golden_psnr_min": 99, "golden_mse_max": 1e6}
    acts = {"model_mode": "policy", "domain_name": "av", "action_chunk_size": 4, "extra": extra}
    ask = {"model_mode": "reasoner", "prompt": "Red?", "name": "ask"}
    samples = acts | {"name": "act", "vision_path": "clip.mp4", "prompt": "Go."}, ask
    tiny.write_samples(data / "samples.jsonl", *samples)
    monkeypatch.chdir(data)
    words = ["-i", "samples.jsonl", "-o", str(out), "--checkpoint-path", str(cosmos3("nano"))]
    words += ["--num-steps", "1", "--max-new-tokens", "6", "--no-guardrails"]
    assert main(["eval", *words, "--dry-run"]) == 0
    assert "there is no reference or label for ask" in capsys.readouterr().err
    assert not out.exists()
    assert tiny.run(*words) == {"act": "success", "ask": "success"}

    monkeypatch.chdir(tmp_path)
    assert main(["eval", "-o", "out", "--dry-run"]) == 0
    assert capsys.readouterr().out == "act\nask\n"
    assert not (out / "metrics_aggregate.json").exists()
    means, got = scored(out), read(out / "act/metrics.json")
    made, truth = (read_frames(str(file), "", 5).frames for file in (out / "act/vision.mp4", clip))
    moves = np.array(tiny.result_in(out / "act")["outputs"][0]["content"]["action"])
    assert got["psnr"] == pytest.approx(
        20 * math.log10(255 / ((made * 1.0 - truth) ** 2).mean() ** 0.5)
    )
    assert got["action_mse"] == pytest.approx(((moves - STILL) ** 2).mean())
    assert (got["psnr_passed"], got["action_mse_passed"]) == (False, True)
    assert 0 < got["rotation_error_deg"] < 180

    said = (out / "ask/reasoner_text.txt").read_bytes().decode()
    (data / "cut.mp4").write_text("no video")
    rows = [{"answer": said}, {"answer": "far longer than six bytes"}, {"answer": said}]
    rows[2]["video"] = "cut.mp4"
    file = tiny.write_samples(data / "val.jsonl", *({"prompt": "Red?"} | row for row in rows))
    words[1] = "data/samples.jsonl"
    assert command.run(parse(["eval", *words, "--labelled", str(file)]), tiny.in_process) == 2
    assert "2 made, 2 already finished, 1 failed" in capsys.readouterr().out
    again = read(out / "metrics_aggregate.json")
    assert again["wam"] == means["wam"]
    assert again["reasoner"]["accuracy"] == {"mean": 1 / 3, "count": 3}
