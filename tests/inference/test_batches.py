"""Whole runs of `generate` in this process: the output files, reruns, failures and guardrails."""

import json
import shutil
from pathlib import PurePosixPath

import av
import numpy as np
import pytest
from PIL import Image

from cosmos_ray.cli.generate import exit_code
from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch import driver
from cosmos_ray.inference.batch.batching import batches_for
from cosmos_ray.inference.reasoner import Answer, Reasoner
from cosmos_ray.storage import files_in, locate
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as tiny
from tests.cosmos3 import footage, result_in, write_samples
from tests.s3_server import BUCKET, upload
from tests.support import SHARED_DATA, Transcriber

pytestmark = pytest.mark.runs

SMALL = {"prompt": "A cart", "width": 64, "height": 48, "num_steps": 2}
PICTURE = SMALL | {"num_frames": 1}
ASKING = {"model_mode": "reasoner", "prompt": "What?", "max_new_tokens": 6}


@pytest.fixture
def run(tmp_path, cosmos3):
    Image.fromarray(footage(1, 64, 48)[0]).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", footage(11, 64, 48), 15, 10)

    def words(samples, *flags, model=None):
        rows = [fields | {"name": name} for name, fields in samples.items()]
        file, model = write_samples(tmp_path / "samples.jsonl", *rows), model or cosmos3("nano")
        return "-i", file, "-o", tmp_path / "out", "--checkpoint-path", model, *flags

    def run(*arguments, progress=None, **options):
        return tiny.run(*words(*arguments, **options), progress=progress)

    run.words, run.out = words, tmp_path / "out"
    return run


def played(path):
    """Its width, height, rate and frames, and its sound's rate, channels and seconds."""
    with av.open(str(path)) as file:
        video, sound = file.streams.video[0], None
        assert (video.codec_context.name, video.format.name) == ("h264", "yuv420p")
        shape = (video.width, video.height, video.average_rate, len(list(file.decode(video))))
        for audio in file.streams.audio:
            file.seek(0)
            assert np.concatenate([f.to_ndarray() for f in file.decode(audio)], axis=1).std() > 0
            sound = (audio.rate, audio.channels, round(float(audio.duration * audio.time_base), 1))
    return shape, sound


def test_each_mode_writes_its_files(run):
    samples = {
        "picture": PICTURE,
        "video": SMALL | {"num_frames": 18, "fps": 10, "enable_sound": True},
        "wam": {"model_mode": "wam", "domain_name": "av", "vision_path": "a.mp4", "num_steps": 2},
        "transfer": SMALL
        | {"edge": {}, "vision_path": "a.mp4", "num_video_frames_per_chunk": 5}
        | {"show_input": True, "show_control_condition": True},
        "answer": ASKING | {"vision_path": "a.mp4"},
    }
    assert run(samples, "--max-num-seqs", "3") == dict.fromkeys(samples, "success")
    records = ["sample_args.json", "sample_outputs.json"]
    assert {name: files_in(run.out / name) for name in samples} == {
        "picture": [*records, "vision.jpg"],
        "video": [*records, "vision.mp4"],
        "wam": ["inputs/vision.mp4", *records, "vision.mp4"],
        "transfer": ["control_edge.mp4", "inputs/vision.mp4", *records, "vision.mp4"],
        "answer": ["inputs/vision.mp4", "reasoner_text.txt", *records],
    }
    assert Image.open(run.out / "picture/vision.jpg").size == (64, 48)
    assert played(run.out / "video/vision.mp4") == ((64, 48, 10, 21), (48000, 2, 2.1))
    assert played(run.out / "wam/vision.mp4") == ((64, 48, 24, 17), None)
    assert played(run.out / "transfer/vision.mp4") == ((3 * 64, 48, 15, 11), None)
    shown = read_frames(str(run.out / "transfer/vision.mp4"), "test").frames[:, :, :64]
    assert np.abs(shown - footage(11, 64, 48).astype(int)).mean() < 25  # unrelated: 85

    wam, answer = result_in(run.out / "wam"), result_in(run.out / "answer")
    assert wam["args"] == json.loads((run.out / "wam/sample_args.json").read_text())
    assert wam["outputs"][0]["files"] == [str(run.out / "wam/vision.mp4")]
    assert np.shape(wam["outputs"][0]["content"]["action"]) == (16, 9)
    assert (wam["made_by"]["backend"], wam["made_by"]["dtype"]) == ("fast", "float32")
    assert wam["action_space"]["channels"][:3] == ["x", "y", "z"]
    assert json.loads(wam["prompt"])["resolution"] == {"H": 256, "W": 320}
    text = (run.out / "answer/reasoner_text.txt").read_bytes().decode()
    assert text and answer["outputs"][0]["content"] == {"reasoner_text": text}


def test_a_rerun_redoes_only_what_changed_or_is_incomplete(run, tmp_path, cosmos3):
    samples = dict.fromkeys(["same", "field", "cut", "lost"], PICTURE)
    samples["media"] = SMALL | {"vision_path": "a.png", "num_frames": 5}
    run(samples)
    Image.fromarray(footage(1, 64, 48, seed=1)[0]).save(tmp_path / "a.png")
    (run.out / "cut/sample_outputs.json").write_text('{"status": "succ')
    (run.out / "lost/vision.jpg").unlink()
    samples |= {"field": SMALL | {"num_frames": 5}, "same": PICTURE | {"extra": {"note": 1}}}
    assert run(samples) == dict.fromkeys(samples, "success") | {"same": "kept"}
    assert not (run.out / "field/vision.jpg").exists()
    assert result_in(run.out / "same")["args"]["extra"] == {"note": 1}

    one, copy = {"same": PICTURE}, shutil.copytree(cosmos3("nano"), tmp_path / "copy")
    assert run(one, "--max-num-seqs", "4", model=copy) == {"same": "kept"}
    with (copy / "transformer/diffusion_pytorch_model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert run(one, model=copy) == {"same": "success"}
    assert run(one, "--sampler", "edm", model=copy) == {"same": "success"}


def test_a_result_outlives_its_input_and_is_never_one(run, tmp_path):
    samples = {"a": SMALL | {"vision_path": "a.png", "num_frames": 5}}
    run(samples)
    (tmp_path / "a.png").unlink()
    assert run(samples) == {"a": "kept"}
    assert run(samples, "--skip-invalid-samples") == {"a": "skip"}
    assert result_in(run.out / "a")["status"] == "success"
    with pytest.raises(UserError, match="which this run may replace"):
        run(samples | {"b": SMALL | {"vision_path": "out/a/vision.mp4"}})
    assert run({"a": samples["a"] | {"vision_path": "other.png"}}) == {"a": "error"}


def test_outputs_of_an_earlier_count_are_pointed_out(run):
    run({"a": PICTURE}, "-n", "3")
    run({"a": PICTURE}, "-n", "2", "--seed", "5", progress=(progress := Transcriber()))
    assert "warning: left from another num_outputs: a/2" in progress.lines


def test_an_interrupted_sample_never_looks_finished(run):
    class Interrupting(Transcriber):
        def doing(self, activity):
            if "saving" in activity:
                raise KeyboardInterrupt

    run({"a": PICTURE})
    with pytest.raises(KeyboardInterrupt):
        run({"a": PICTURE | {"seed": 1}}, progress=Interrupting())
    assert files_in(run.out) == ["a/sample_args.json"]
    assert run({"a": PICTURE}) == {"a": "success"}


def test_a_failed_sample_writes_its_error_and_the_rest_go_on(run, tmp_path):
    (tmp_path / "broken.png").write_text("no picture")
    (tmp_path / "wide.json").write_text(json.dumps([[0] * 40]))
    moving = {"model_mode": "forward_dynamics", "domain_name": "libero", "vision_path": "a.png"}
    samples = {
        "missing": SMALL | {"vision_path": "gone.png"},
        "broken": SMALL | {"vision_path": "broken.png"},
        "wide": moving | {"action_path": "wide.json"},  # it fails inside the batch
        "good": PICTURE,
    }
    plan = tiny.plan_of(*run.words(samples, "--max-num-seqs", "4"))
    outcomes = driver.run(plan, Transcriber(), tiny.in_process)
    assert (exit_code(outcomes, keep_going=False), exit_code(outcomes, keep_going=True)) == (2, 0)
    for name, words in {"missing": "no file", "broken": "decode", "wide": "at most 32"}.items():
        result = result_in(run.out / name)
        assert (result["status"], result["outputs"]) == ("error", [])
        assert words in result["message"] and "Traceback" in result["stack_trace"]
    assert run(samples) == dict.fromkeys(samples, "error") | {"good": "kept"}


def test_invalid_samples_stop_the_run_unless_they_may_be_skipped(run):
    samples = {"good": PICTURE, "bad": PICTURE | {"guidance": 99}}
    with pytest.raises(UserError, match="line 2: guidance"):
        run(samples)
    assert not run.out.exists()
    assert run(samples, "--skip-invalid-samples") == {"good": "success", "bad": "skip"}
    assert result_in(run.out / "bad")["status"] == "skip"


def test_guardrails_come_before_and_after_and_are_recorded(run, tmp_path):
    (tmp_path / "words.txt").write_text("red car\n")
    (tmp_path / "judge.py").write_text("def short(frames):\n    return len(frames) == 1, 'moves'")
    flags = ("--guardrail-blocklist", tmp_path / "words.txt")
    flags += ("--guardrail-classifier", f"{tmp_path}/judge.py:short")
    samples = {"fine": PICTURE, "rude": PICTURE | {"prompt": "A Red Car"}}
    samples |= {"long": SMALL | {"num_frames": 5}, "asks": ASKING | {"prompt": "Red car?"}}
    assert set(run(samples).values()) == {"success"}
    assert result_in(run.out / "fine")["guardrails"] == []
    assert run(samples, *flags) == dict.fromkeys(samples, "error") | {"fine": "success"}
    verdicts = {
        name: [
            (v["check"], v["stage"], v["passed"]) for v in result_in(run.out / name)["guardrails"]
        ]
        for name in samples
    }
    assert verdicts == {
        "fine": [("blocklist", "prompt", True), ("classifier", "output", True)],
        "long": [("blocklist", "prompt", True), ("classifier", "output", False)],
        **{name: [("blocklist", "prompt", False)] for name in ("rude", "asks")},
    }
    assert not list(run.out.glob("[lra]*/*.[jmt][px]*"))


def test_no_other_field_carries_text_past_the_guardrails(run, tmp_path):
    (tmp_path / "words.txt").write_text("red car\n")
    others = {
        "template": {"resolution_template": "A red car"},
        "system": {"system_prompt": "A red car"},
        "drawn": {"negative_prompt": "A red car", "guidance": 0},
        "shunned": {"negative_prompt": "A red car"},
    }
    samples = {name: PICTURE | fields for name, fields in others.items()}
    statuses = run(samples, "--guardrail-blocklist", tmp_path / "words.txt")
    assert statuses == dict.fromkeys(others, "error") | {"shunned": "success"}


def test_guardrails_are_on_unless_the_checkpoint_or_the_user_says_no(run, tmp_path, cosmos3):
    guarded = shutil.copytree(cosmos3("nano"), tmp_path / "guarded")
    (guarded / "model_index.json").write_text("{}")
    with pytest.raises(UserError, match=r"guardrail\].*--no-guardrails"):
        run({"a": PICTURE}, model=guarded)
    assert run({"a": PICTURE}, "--no-guardrails", model=guarded) == {"a": "success"}


def test_the_reasoner_upsamples_before_the_generator_runs(run, monkeypatch):
    asking = SMALL | {"prompt_upsampling": True, "prompt_upsampler_max_tokens": 4, "num_frames": 5}
    samples = {"plain": asking | {"vision_path": "a.png"}, "done": asking | {"prompt": {"a": 1}}}
    assert run(samples) == {"plain": "error", "done": "success"}
    assert "no complete JSON caption" in result_in(run.out / "plain")["message"]

    def in_json(reasoner, questions):  # random weights write none
        texts = [answer.text for answer in real(reasoner, questions)]
        return [Answer(f"```json\n{json.dumps({'context': f'<{t}>'})}\n```", False) for t in texts]

    real = Reasoner.answer
    monkeypatch.setattr(Reasoner, "answer", in_json)
    assert run(samples) == {"plain": "success", "done": "kept"}
    result = result_in(run.out / "plain")
    assert result["args"]["prompt"] == "A cart"
    assert list(json.loads(result["prompt"]))[:2] == ["context", "duration"]


def test_the_benchmark_times_each_iteration(run):
    run({"a": PICTURE})
    flags = ("--benchmark", "--warmup", "1", "--num-iterations", "2", "--profile")
    assert run({"a": PICTURE}, *flags) == {"a": "success"}
    report = json.loads((run.out / "benchmark.json").read_text())
    whole, sampling = report["all"]["generator.batch"], report["all"]["generator.sampling"]
    assert len(whole) == 2 and all(0 < s < w for s, w in zip(sampling, whole, strict=True))
    assert report["average"]["generator.batch"] == pytest.approx(sum(whole) / 2)
    assert json.loads((run.out / "a/profile.json").read_text())["traceEvents"]


def test_batches_keep_to_their_limits(run):
    samples = dict.fromkeys("abcde", PICTURE) | {"long": SMALL | {"num_frames": 41}}
    for flags, sizes in {
        (): [1] * 6,
        ("--max-num-seqs", "4"): [4, 2],
        ("--max-num-seqs", "4", "--max-model-len", "18"): [3, 2, 1],  # a picture has 2 x 3 tokens
    }.items():
        plan = tiny.plan_of(*run.words(samples, *flags))
        assert list(map(len, batches_for("generator", plan.jobs, plan.setup))) == sizes


@pytest.mark.slow
def test_the_model_the_samples_and_the_results_may_be_on_s3(run, s3, tmp_path, cosmos3):
    samples = {"a": SMALL | {"vision_path": "a.png", "num_frames": 5, "seed": 1}, "b": ASKING}
    run(samples)
    upload(cosmos3("nano"), f"{BUCKET}/model")
    for name in ("samples.jsonl", "a.png"):
        locate(f"{BUCKET}/in/{name}").upload(tmp_path / name)
    words = ("-i", f"{BUCKET}/in/*.jsonl", "-o", f"{BUCKET}/out")
    words += ("--checkpoint-path", f"{BUCKET}/model")
    assert tiny.run(*words) == dict.fromkeys(samples, "success")
    assert files_in(locate(f"{BUCKET}/out")) == files_in(run.out)
    (video,) = result_in(f"{BUCKET}/out/a")["outputs"][0]["files"]
    assert locate(video).read_bytes() == (run.out / "a/vision.mp4").read_bytes()
    assert tiny.run(*words) == dict.fromkeys(samples, "kept")


@pytest.mark.slow
def test_upstreams_examples_run_once_their_media_are_local(run, tmp_path, cosmos3):
    if not (folder := SHARED_DATA / "cosmos-samples").is_dir():
        pytest.skip("needs Cosmos-Framework's sample files")
    shutil.copy(tmp_path / "a.png", tmp_path / "a.jpg")
    (tmp_path / "a.json").write_text(json.dumps([[0.1] * 9] * 60))
    (local := tmp_path / "local").mkdir()
    for file in folder.glob("*.json*"):
        text = file.read_text()
        for url in {word for word in text.split('"') if word.startswith("https://")}:
            text = text.replace(url, f"../a{PurePosixPath(url).suffix}")
        (local / file.name).write_text(text)
    words = ("-i", local / "*", "-o", run.out, "--checkpoint-path", cosmos3("nano"))
    statuses = tiny.run(*words, "--resolution", "256", "--num-steps", "2")
    assert list(statuses.values()) == ["success"] * 27
    assert played(run.out / "t2vs/vision.mp4") == ((320, 192, 24, 189), (48000, 2, 7.9))
