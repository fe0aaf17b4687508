import json
import subprocess
import sys
import textwrap
import unicodedata

import numpy as np
import pytest
import torch

from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails import (
    Guardrails,
    GuardrailSettings,
    Verdict,
    fingerprint,
    require_available,
)
from cosmos_ray.inference.guardrails.blocklist import MAX_CHARACTERS
from cosmos_ray.storage import locate
from tests.s3_server import BUCKET
from tests.support import ROOT

CPU = torch.device("cpu")
LIST = (
    "# ours\n\nrat\n  Red Car  # a phrase\ncafé\nStraße\nC++\n"
    "爆弾\nแมว\nकम\n\u0131ş\u0131k\n🔫\ndon't go\n"
)
FRAMES = np.random.default_rng(0).integers(1, 256, (3, 8, 8, 3), dtype=np.uint8)


def with_list(folder, data):
    (folder / "list.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return GuardrailSettings(blocklist=str(folder / "list.txt"))


def with_classifier(folder, source, name="judge", **settings):
    (folder / "mine.py").write_text(textwrap.dedent(source))
    return GuardrailSettings(classifier=f"{folder}/mine.py:{name}", **settings)


def passes(settings, text):
    (verdict,) = Guardrails(settings, CPU).check_text(text, "prompt")
    return verdict.passed


@pytest.mark.parametrize("default", [False, True])
def test_the_checkpoint_decides_unless_the_user_does(default):
    assert GuardrailSettings().is_on(default) is default
    assert GuardrailSettings(offload=True).is_on(default) is default
    assert GuardrailSettings(enabled=not default).is_on(default) is not default


@pytest.mark.parametrize(
    ("named", "flag", "uses_nvidia"),
    [
        ({"blocklist": ["a.txt"]}, "--guardrail-blocklist", False),
        ({"classifier": "a.py:b"}, "--guardrail-classifier", False),
        ({"blocklist": ["a.txt"], "nvidia": True}, "--guardrail-nvidia", True),
        ({"blocklist": ["a.txt"], "text_model": "qwen"}, "--guardrail-text-model", True),
    ],
)
def test_naming_a_check_turns_it_on(named, flag, uses_nvidia):
    assert GuardrailSettings(**named).is_on(False)
    assert GuardrailSettings(**named).uses_nvidia is uses_nvidia
    with pytest.raises(UserError, match=f"--no-guardrails.*{flag}"):
        GuardrailSettings(enabled=False, **named).is_on(True)


def test_the_settings_import_nothing_heavy():
    code = "import sys, cosmos_ray.inference.guardrails.settings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "ray", "transformers"} & set(modules)


@pytest.mark.parametrize(
    "text",
    [
        "A RAT.",
        "the rat's tail",
        "a **red**\n  car",
        "red-car",
        "r\u200bat",
        "\uff52\uff41\uff54",
        "cafe\u0301",
        "STRASSE",
        "written in c++",
        "これは爆弾です",
        "これはratです",
        "ฉันรักแมวมาก",
        "बहुत कम है",
        "IŞIK",
        "a🔫",
        "don\u2019t go",
        json.dumps({"scene": [{"what": "un café"}]}),
        json.dumps({"scene": "one\nrat"}),
        json.dumps({"scene": "🔫"}),
        json.dumps({"rat": 1}),
        json.dumps({"prompt": json.dumps({"what": "爆弾"})}),
        'A 5" nail.\n```json\n{"cut off": "\\ud83d \\u0072at',
    ],
)
def test_a_listed_word_is_found(tmp_path, text):
    assert not passes(with_list(tmp_path, LIST), text)


@pytest.mark.parametrize(
    "text",
    [
        "a pirate rates it",
        "**Bold**\n* 2*3",
        "It is red. Car two",
        "vitamin C",
        "कमी",
        "ours",
        "弾",
    ],
)
def test_other_text_passes(tmp_path, text):
    assert passes(with_list(tmp_path, LIST), text)


@pytest.mark.parametrize(
    "data",
    [
        LIST.encode("utf-8-sig"),
        LIST.replace("\n", "\r\n").encode("utf-16"),
        LIST.replace("\n", "\r"),
        LIST.replace("\n", ";;\n"),
        LIST.replace("rat", '"rat",').replace("café", "\ufeff- café"),
        unicodedata.normalize("NFD", LIST).upper(),
        LIST.replace("rat", "\u2022 rat").replace("café", "2.\tcafé"),
    ],
    ids=["bom", "utf-16", "cr", "empty cells", "marks", "decomposed capitals", "bullets"],
)
def test_a_list_is_the_same_however_it_was_saved(tmp_path, data):
    assert fingerprint(with_list(tmp_path, data)) == fingerprint(with_list(tmp_path, LIST))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("rat\ncafé".encode("cp1252"), "line 2: not utf-8"),
        ("rat".encode("utf-16-le"), "not plain text"),
        ("# only this\n\n", "lists nothing"),
        ("rat\ncat, dog", "line 2: 'cat, dog' looks like several"),
        ("rat*", "wildcard"),
        ("caf\ufffd", "lost a character"),
        ('[\n"rat"\n]', "line 1.*only punctuation"),
        (b"a" * (MAX_CHARACTERS + 1), "over 4194304 characters"),
        ('["rat"]', "looks like JSON"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(10),
)
def test_a_list_that_would_be_misread_is_refused(tmp_path, data, message):
    with pytest.raises(UserError, match=f"--guardrail-blocklist: .*list.txt.*{message}"):
        require_available(with_list(tmp_path, data))


def test_a_list_that_is_no_file_is_refused(tmp_path):
    for name in (tmp_path, tmp_path / "absent.txt"):
        with pytest.raises(UserError, match=f"cannot read {name}"):
            require_available(GuardrailSettings(blocklist=str(name)))


@pytest.mark.slow
def test_lists_add_up_and_may_be_on_s3(tmp_path, s3):
    (locate(BUCKET) / "more.txt").write_text("dog")
    files = (*with_list(tmp_path, "rat").blocklist, f"{BUCKET}/more.txt")
    settings = GuardrailSettings(blocklist=files)
    assert [passes(settings, text) for text in ("rat", "dog", "cat")] == [False, False, True]
    with pytest.raises(UserError, match="cannot read s3://"):
        require_available(GuardrailSettings(blocklist=f"{BUCKET}/absent.txt"))


def test_only_the_checks_that_ran_are_listed(tmp_path):
    guardrails = Guardrails(with_list(tmp_path, LIST), CPU)
    assert guardrails.check_text("a red car", "output") == [
        Verdict("blocklist", "output", False, 'contains "Red Car"')
    ]
    assert guardrails.check_text(" ", "prompt") == []
    assert guardrails.check_frames(FRAMES)[1] == []


def test_a_function_checks_what_its_argument_names(tmp_path):
    source = """
        def words(text, limit=9): return len(text) < limit, text
        def judge(frames):
            frames[:] = 0
            return frames.max() > 0
    """
    of_text = Guardrails(with_classifier(tmp_path, source, "words"), CPU)
    assert of_text.check_text('["\\u00e9"]', "prompt") == [
        Verdict("classifier", "prompt", True, '["é"]')
    ]
    assert of_text.check_frames(FRAMES)[1] == []
    of_frames = Guardrails(with_classifier(tmp_path, source), CPU)
    frames, verdicts = of_frames.check_frames(FRAMES)
    assert json.dumps(vars(verdicts[0])) == json.dumps(vars(Verdict("classifier", "output", False)))
    assert frames.all() and of_frames.check_text("a", "prompt") == []


@pytest.mark.parametrize(("offload", "moves"), [(False, "meta"), (True, "cpu meta cpu meta")])
def test_a_model_is_on_the_device_while_it_checks(tmp_path, offload, moves):
    source = """
        import torch
        class judge:
            def __init__(self): self.moves = []
            def to(self, device): self.moves.append(str(device))
            def check_text(self, text): return torch.tensor(0.2) < 0.5, " ".join(self.moves)
    """
    settings = with_classifier(tmp_path, source, offload=offload)
    guardrails = Guardrails(settings, torch.device("meta"))
    guardrails.check_text("a", "prompt")
    assert guardrails.check_text("b", "prompt") == [Verdict("classifier", "prompt", True, moves)]


@pytest.mark.parametrize("answer", ["None", "0.9", "1", "'unsafe'", "[False]", "(True, 3)"])
def test_nonsense_is_no_pass(tmp_path, answer):
    with pytest.raises(UserError, match=r"returned .* Return True"):
        passes(with_classifier(tmp_path, f"def judge(text): return {answer}"), "a")


def test_a_crash_is_no_pass(tmp_path):
    with pytest.raises(UserError, match=r"no verdict on the prompt: ZeroDiv.*mine.py, line 1"):
        passes(with_classifier(tmp_path, "def judge(text): return 1 / 0"), "a")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def judges(text): return True", "Did you mean judges"),
        ("def judge(prompt): return True", "named text or frames"),
        ("class judge:\n def check(self, text): return True", "check_text"),
        ("import not_installed", "No module named"),
    ],
)
def test_a_wrong_classifier_is_refused_early(tmp_path, source, message):
    with pytest.raises(UserError, match=f"--guardrail-classifier: .*{message}"):
        require_available(with_classifier(tmp_path, source))


def test_a_class_is_built_only_where_it_runs(tmp_path):
    source = "class judge:\n def __init__(self): 1 / 0\n def check_text(self, text): return True"
    settings = with_classifier(tmp_path, source)
    require_available(settings)
    with pytest.raises(UserError, match=r"building .* failed: ZeroDivisionError"):
        Guardrails(settings, CPU)


def test_the_fingerprint_follows_the_contents(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    prints = [fingerprint(with_list(tmp_path, words)) for words in ("rat", "cat")]
    for answer in (True, False):
        source = f"def judge(text): return {answer}"
        prints.append(fingerprint(with_classifier(tmp_path, source)))
        (tmp_path / "guardrail_module.py").write_text(source + "  # by name")
        prints.append(fingerprint(GuardrailSettings(classifier="guardrail_module:judge")))
    assert len(set(prints)) == 6
    (tmp_path / "moved").mkdir()
    assert fingerprint(with_classifier(tmp_path / "moved", source, offload=True)) == prints[4]


def test_the_manuals_classifier_works(tmp_path):
    manual = (ROOT / "docs" / "guardrails.md").read_text()
    source = manual.split("```python\n")[1].split("```")[0]
    guardrails = Guardrails(with_classifier(tmp_path, source, "HouseRules"), CPU)
    assert not guardrails.check_text("mail ann@example.com", "prompt")[0].passed
    assert [guardrails.check_frames(f)[1][0].passed for f in (FRAMES, FRAMES * 0)] == [True, False]
