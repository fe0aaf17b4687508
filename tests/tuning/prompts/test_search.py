import base64
import io
import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cosmos_ray.cli.main import main
from cosmos_ray.protocols.batch import text_of
from cosmos_ray.tuning.prompts.settings import DATA_KEYS, REFLECTION, TASK, PromptSettings
from cosmos_ray.video import write_video
from tests.serving.server import command
from tests.support import ROOT, records, write_rows


def report(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


def scores(name):
    return report()[name]["validation_score"], report()[name]["test_score"]


def asked(server):
    return [text_of(body["messages"][-1]) for body in server.questions]


def test_a_better_prompt_is_found_and_tested_last(tune, server, monkeypatch, capsys):
    monkeypatch.setenv(TASK.token_variable, "s3cret")
    assert tune() == 0
    assert Path("out/best_prompt.txt").read_text() == "Double below 20\n"
    assert (scores("baseline"), scores("best")) == ((0, 0), (1, 0.5))
    assert [each["validation_score"] for each in report()["candidates"]] == [0, 0.5, 1]
    change = {"mean": 0.5, "standard_error": 12**-0.5, "rows_better": 2, "rows_worse": 0}
    assert report()["test_difference"] == pytest.approx(change)
    assert records(Path("out/test_replies.jsonl"))[1]["best"] == {"reply": "26", "score": 1}
    assert ["3?" in text for text in asked(server)] == [False] * 12 + [True] * 8
    reflected = " ".join(text_of(body["messages"][0]) for body in server.reflections)
    assert "expected answer is: 22" in reflected and "2?" not in reflected
    assert {body["token"] for body in server.questions + server.reflections} == {"Bearer s3cret"}
    assert not any("s3cret" in file.read_text() for file in Path("out").rglob("*.json*"))
    assert "best          1.0000    0.5000" in capsys.readouterr().out


def test_a_prompt_that_does_not_help_is_never_validated(tune, server, capsys):
    server.reflect = lambda _: "Guess."
    assert tune("--max-calls 9") == 0 and len(report()["candidates"]) == 1
    assert "calls 7/9  best 0.0000  the new prompt was no better" in capsys.readouterr().out


def test_the_choice_stands_when_the_test_rows_disagree(tune, server):
    answer = server.answer
    server.answer = lambda turns: "6" if "3?" in text_of(turns[0]) else answer(turns)
    write_rows(Path("rows/test.jsonl"), [{"prompt": "Twice 43?", "answer": 6}])
    assert tune() == 0 and (scores("baseline"), scores("best")) == ((0, 1), (1, 0))
    assert report()["best"]["prompt"] == "Double below 20"


def test_a_failure_is_no_score_and_a_rerun_asks_only_the_rest(tune, server, capsys):
    answer, reflect = server.answer, server.reflect
    server.reflect = lambda _: 500
    assert tune() == 1 and "answered 500" in capsys.readouterr().err
    assert len(server.reflections) == 1
    server.reflect = reflect
    server.answer = lambda turns: 503 if "below 20" in text_of(turns[0]) else answer(turns)
    assert tune("--concurrency 1 --max-calls 15") == 0 and scores("best") == (0.5, 0.25)
    assert report()["calls"] == 9  # another round might have taken 7
    assert tune("--concurrency 1") == 1 and "train.jsonl, line" in capsys.readouterr().err
    server.answer, server.questions, server.reflections = answer, [], []
    assert tune() == 0 and scores("best") == (1, 0.5) and not server.reflections
    assert {text_of(body["messages"][0]) for body in server.questions} == {"Double below 20"}
    for file in Path("out/replies").iterdir():
        file.write_text('{"text": 1}')
    assert tune() == 2 and "is damaged" in capsys.readouterr().err


def test_a_refused_prompt_or_reflection_costs_only_its_round(tune, server, capsys):
    answer, proposals = server.answer, iter(["Too long, below 99", 400, "\ud83d Double below 20"])
    server.reflect = lambda _: next(proposals)

    def fussy(turns):
        if "Too long" in text_of(turns[0]) and "12?" in text_of(turns[-1]):
            return 400
        return (None, "content_filter") if "13?" in text_of(turns[-1]) else answer(turns)

    server.answer = fussy
    assert tune() == 0 and scores("best") == (1, 0.25)
    said = capsys.readouterr().out
    assert "refused the new prompt" in said and "refused the reflection" in said
    assert [each["prompt"] for each in report()["candidates"]] == ["", "? Double below 20"]


def test_requests_overlap_and_time_out(tune, server, capsys):
    arrived, ended = threading.Barrier(2, timeout=5), threading.Event()
    server.answer = lambda _: (arrived.wait(), ended.wait(5), "late")[-1]
    assert tune("--timeout-s 0.1") == 1 and "timed out" in capsys.readouterr().err
    assert len(server.questions) == 2 and not Path("out/report.json").exists()
    ended.set()


def test_another_endpoint_reflects_without_the_first_ones_token(tune, server, monkeypatch, capsys):
    monkeypatch.setenv(TASK.token_variable, "s3cret")
    server.reflect = lambda _: ("```Double below 99", "length")
    Path("mine.txt").write_text("Mend <curr_param>: <side_info>", "utf-16")
    flags = f"--reflection-endpoint-url {server.url}/v2 --reflection-model big --max-calls 9"
    flags += ' --reflection-template mine.txt --request-args {"temperature":null,"seed":null}'
    assert tune(f"{flags} --system-prompt Hi") == 0
    assert {"temperature", "seed"}.isdisjoint(server.questions[0])
    (body,) = server.reflections
    assert (body["path"], body["model"], body["token"]) == ("/v2/chat/completions", "big", None)
    assert body["messages"][0]["content"].startswith("Mend Hi: ") and "seed" in body
    assert report()["best"]["prompt"] == "Hi" and report()["cut_off_proposals"] == 1
    assert "Nothing beat the baseline" in capsys.readouterr().out


def test_rewards_are_summed_as_in_training(tune):
    Path("mine.py").write_text("def short(completion, by):\n    return -by * len(completion)\n")
    flags = "--max-calls 9 --reward last_number"
    assert tune(flags, "{function: 'mine.py:short', weight: 0.1, args: {by: 1e0}}") == 0
    assert scores("baseline") == (-1, -1) and scores("best") == pytest.approx((-0.05, -0.525))


def pictures(turn):
    urls = [part["image_url"]["url"] for part in turn["content"] if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def write_clips():
    """Each split has its own `0.mp4`, which grows brighter."""
    for shade, split in enumerate(("train", "validation", "test")):
        (folder := Path("clips", split)).mkdir(parents=True)
        frames = np.arange(shade, 200, 25, np.uint8).reshape(-1, 1, 1, 1)
        write_video(folder / "0.mp4", np.tile(frames, (1, 16, 32, 3)), 8, 10)
        row = {"system": "Look.", "prompt": "Brighter?", "video": "0.mp4", "answer": "yes"}
        write_rows(folder / "rows.jsonl", [row])
    return "--train clips --validation clips --test clips --minibatch-size 1"


def test_frames_and_pixels_are_chosen_on_validation(tune, server):
    def answer(turns):
        shown = pictures(turns[1])
        return "Yes." if len(shown) == 4 and shown[0].size == (16, 8) else "No."

    server.answer = answer
    assert tune(f"{write_clips()} --max-frames 2 4 --max-pixels 32 128") == 0
    best = report()["best"]
    assert (best["prompt"], best["max_frames"], best["max_pixels"]) == ("Look.", 4, 128)
    assert (scores("baseline"), scores("best")) == ((0, 0), (1, 1))
    shades = [each.getpixel((0, 0))[0] for each in pictures(server.questions[-1]["messages"][1])]
    assert shades == pytest.approx([2, 52, 127, 177], abs=4)


def test_a_video_is_sent_whole_and_images_reach_the_reflection(tune, server):
    server.answer, flags = lambda _: "No.", f"{write_clips()} --max-calls 5"
    assert tune(flags) == 0
    file = base64.b64encode(Path("clips/test/0.mp4").read_bytes()).decode()
    video, _ = server.questions[-1]["messages"][1]["content"]
    assert video["video_url"] == {"url": f"data:video/mp4;base64,{file}"}
    assert "[video, not shown here]" in server.reflections[0]["messages"][0]["content"]
    assert tune(f"{flags} --max-frames 3 --reflection-images") == 0
    assert len(pictures(server.reflections[1]["messages"][0])) == 3


@pytest.mark.parametrize(
    ("flags", "row", "cause"),
    [
        ("", {"prompt": "twice  11? "}, "x.jsonl, line 1 asks what"),
        ("-o rows", {}, "would read the results as --train"),
        ("", {"answer": None}, "x.jsonl, line 1: it needs a label"),
        ("", {"system": "Mine."}, "system prompt differs"),
        ("", {"image": "x.jsonl"}, "line 1: cannot decode the image"),
        ("--reward gsm8k", {"answer": "many"}, "--reward: gsm8k failed on"),
        ("--prompt-column q", {}, "set --prompt-column (--messages-column for"),
        ("--test none.csv", {}, "--test: there is no file"),
        ("--max-calls 8", {}, "may take 9 calls"),
        ("--max-frames 4", {}, "no row has a video"),
    ],
)
def test_a_mistake_costs_no_request(tune, server, capsys, flags, row, cause):
    write_rows(Path("x.jsonl"), [{"prompt": "New?", "answer": 1} | row])
    assert tune(f"--test x.jsonl {flags}") == 2 and cause in capsys.readouterr().err
    assert not server.questions and not Path("out").exists()


def test_a_dry_run_sends_nothing_and_the_extra_is_named(tune, server, capsys, monkeypatch):
    assert tune("--dry-run") == 0 and "test: 4 rows" in capsys.readouterr().out
    assert not server.questions and not Path("out").exists()
    monkeypatch.setitem(sys.modules, "gepa", None)
    assert tune() == 2 and "cosmos-ray[tune]" in capsys.readouterr().err


def test_every_flag_is_documented():
    page = (ROOT / "docs/prompts.md").read_text()
    keys = {*PromptSettings.model_fields, *DATA_KEYS} - {"data"}
    names = [f"--{key.replace('_', '-')}" for key in keys]
    names += [TASK.token_variable, REFLECTION.token_variable]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.slow
@pytest.mark.ray
def test_it_runs_against_served_models(tmp_path, vlm, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, model = ROOT / "recipes/data/sums", "HuggingFaceTB/SmolLM2-135M-Instruct"
    served = ["--checkpoint-path", model, vlm("qwen3_vl"), "--name", "words", "eyes", "--no-ui"]
    with command(tmp_path, *served) as client:
        line = f"tune-prompt --endpoint-url {client.url} --max-tokens 32 --reflection-model words"
        line += " --reflection-max-tokens 16"
        sums = f"--train {rows} --validation {rows} --test {rows} --reward last_number"
        assert (
            main(f"{line} {sums} --model words --max-samples 4 --max-calls 15 -o out".split()) == 0
        )
        clips = f"{line} {write_clips()} --model eyes --max-calls 6"
        assert main(f"{clips} -o whole".split()) == 0
        assert main(f"{clips} -o frames --max-frames 2 4".split()) == 0
        tested, found = records(Path("out/test_replies.jsonl")), report()
        body = {"model": "words", "messages": [{"role": "user", "content": tested[0]["question"]}]}
        own = client.ok("/v1/chat/completions", body | {"temperature": 0, "max_tokens": 32})
    assert tested[0]["baseline"]["reply"] == own["choices"][0]["message"]["content"]
    assert found["rounds"] and found["calls"] <= 15
    assert [each["max_frames"] for each in report("frames")["candidates"][:2]] == [2, 4]
    for name in ("baseline", "best"):
        right = [re.findall(r"\d+", row[name]["reply"])[-1:] == [row["label"]] for row in tested]
        assert found[name]["test_score"] == sum(right) / 4
