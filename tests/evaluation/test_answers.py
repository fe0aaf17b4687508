import json
import re
from decimal import Decimal

import pytest
from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.answers import mark
from cosmos_ray.evaluation.labelled import labelled_entries
from tests.cosmos3 import write_samples
from tests.support import Transcriber


@pytest.mark.parametrize(
    ("reply", "label", "read", "right"),
    [
        ("<think>A or C?</think>\nB", "B", "B", True),
        ("<think>It is B", "B", None, False),
        ("Not A. <answer>(b)</answer>", "<think>So.</think><answer>B</answer>", "B", True),
        ("A ball falls, so I pick C.", "(C) it falls", "C", True),
        ("A is wrong. **Answer:** D", "d", "D", True),
        ("B) is better than A", "A", "B", False),
        ("A or B", "A", None, False),
        (r"A? \boxed{\text{B}}", "B", "B", True),
        ("Yes, there is no gap.", True, "yes", True),
        ("I would say no", "Yes.", "no", False),
        ("Nobody knows", "no", None, False),
        ("Score: 4/5, for 2 flaws", "4", Decimal(4), True),
        ("2 + 3, so the answer is 5.0", 5, Decimal(5), True),
        ("R2D2 costs -$1,200.50", "Less.\n#### -1200.5", Decimal("-1200.5"), True),
        ("1e-5", 0.00001, Decimal("0.00001"), True),
        ("0", 0, Decimal(0), True),
        ("14", 4, Decimal(14), False),
        (" The  Red cube.", "the red cube", "the red cube", True),
        ("not the red cube", "the red cube", "not the red cube", False),
        ("Sofa", ["couch", "sofa"], "sofa", True),
        ("", "cat", None, False),
    ],
)
def test_a_reply_is_read_in_its_labels_form(reply, label, read, right):
    marked = mark(reply, label)
    assert (marked.prediction, marked.prediction == marked.label) == (read, right)


@pytest.mark.parametrize("label", ["", " ", [], {"text": "A"}, [None]])
def test_what_is_no_label(label):
    with pytest.raises(UserError, match=r"extra\.answer: .* is no label"):
        mark("A", label)


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_labelled_rows_become_reasoner_samples(tmp_path):
    Image.new("RGB", (16, 16)).save(picture := tmp_path / "a.png")
    shared = [{"from": "human", "value": "Red?\n<image>"}, {"from": "gpt", "value": "No"}]
    file = write_samples(
        tmp_path / "val.jsonl",
        {"prompt": "Red?", "image": "a.png", "answer": 0},
        {"messages": chat(("system", "Be brief."), ("user", "Red?"), ("assistant", "B"))},
        {"conversations": shared, "image": "a.png"},
        {"prompt": chat(("user", "Red?")), "completion": chat(("assistant", "C"))},
    )
    entries = labelled_entries(str(file), progress := Transcriber())
    assert {(e.values["model_mode"], e.values["prompt"]) for e in entries} == {("reasoner", "Red?")}
    assert [
        (e.name, e.values["system_prompt"], e.values["vision_path"], e.values["extra"]["answer"])
        for e in entries
    ] == [
        ("val_0", None, str(picture), 0),
        ("val_1", "Be brief.", None, "B"),
        ("val_2", None, str(picture), "No"),
        ("val_3", None, None, "C"),
    ]
    assert progress.lines == [
        f"warning: {file}, line 3: the image or video is moved before the text."
    ]


def test_cosmos_frameworks_set_is_named_by_its_folder(tmp_path):
    (folder := tmp_path / "videophy2_val").mkdir()
    (folder / "1.mp4").write_text("not decoded here")
    question = [{"type": "video", "video": "video_0"}, {"type": "text", "text": "Score it."}]
    turns = chat(("user", question), ("assistant", [{"type": "text", "text": "3"}]))
    (folder / "1.json").write_text(json.dumps({"conversations": turns}))
    (folder / "meta.json").write_text(json.dumps([{"media": "1.mp4", "conversation": "1.json"}]))
    (entry,) = labelled_entries(str(folder), Transcriber())
    assert (entry.name, entry.values["extra"]) == ("videophy2_val_0", {"answer": "3"})
    assert entry.values["vision_path"] == str(folder / "1.mp4")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat(*[("user", "Hi"), ("assistant", "A")] * 2)}, "hold earlier turns."),
        ({"prompt": "Hi", "answer": 1, "images": ["rows.jsonl"] * 2}, "several images or videos"),
        ({"prompt": "Hi", "answer": 1, "image": "data:image/png;base64,AAAA"}, "a file of its own"),
        ({"prompt": "Hi", "answer": 1, "tools": [{"name": "add"}]}, "cannot hold tools."),
        ({"prompt": "Hi"}, "it has no label"),
        ({"question": "Hi", "answer": 1}, "the row has question, answer. Fill it in."),
    ],
)
def test_what_a_reasoner_sample_cannot_hold_is_refused(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 1: .*{re.escape(message)}"):
        labelled_entries(str(write_samples(tmp_path / "rows.jsonl", row)), Transcriber())
