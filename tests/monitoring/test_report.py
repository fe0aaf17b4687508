import weakref
from html.parser import HTMLParser

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cosmos_ray.monitoring.report import render_report
from cosmos_ray.monitoring.samples import pick


class Page(HTMLParser):
    def __init__(self, records=(), samples=(), text="run", read_grid=None):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = render_report(text, text, text, iter(records), iter(samples), read_grid)
        self.feed(self.source.encode().decode())
        self.words = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def skeleton(self):
        return [(tag, {**held, "aria-label": None}) for tag, held in self.tags]


def sample(step, split, prompt, completion="c", reference="r", reward=1.0):
    return dict(locals())


def test_headlines_curves_and_phases():
    timers = {"timer/rollout_s": 3, "timer/trainer_s": 1}
    page = Page(
        [
            {"step": 0, "val/reward_mean": 0.25},
            {"step": 1, "train/reward_mean": 0.0, "timer/e2e_step_s": 4, "train/b": 7} | timers,
            {"step": 2, "train/reward_mean": 0.5, "timer/e2e_step_s": 5, "train/b": 7} | timers,
            {"step": 4, "val/reward_mean": 1.0, "timer/e2e_step_s": 60, "cluster/restarts": 2},
        ]
    )
    for words in (
        "Held-out reward 0.25 → 1 steps 0 and 4",
        "Steps 4 Time per step 5 s median; 69 s in all Restarts 2",
        "reward train 0.5 val 1",
        "rollout 3 s 6 s 75% trainer 1 s 2 s 25%",
        "Unchanged so far b train 7",
    ):
        assert words in page.words
    lines = [(held["class"], held["points"]) for tag, held in page.tags if tag == "polyline"]
    assert lines[:2] == [("train", "25,100 50,50"), ("val", "0,75 100,0")]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "No step has been recorded yet."),
        ([{"step": 0}], "Steps 0"),
        ([{"step": 1, "train/loss_avg": 2.5, "timer/data_s": 0}], "Training loss 2.5 step 1"),
        ([{"step": 1, "a": None, "b": "x", "c": float("nan"), "d": 10**400, "e": 1}], "far e 1 R"),
        ([{"step": s, "timer/a_s": 1.7e308, "val/loss_avg": 5e-324} for s in (1, 2)], "e-324"),
    ],
)
def test_odd_records(records, words):
    assert words in Page(records).words


def page_with(text):
    names = [text, f"train/{text}", f"timer/{text}_s"]
    records = [{"step": s, f"flat/{text}": 1} | dict.fromkeys(names, s) for s in (1, 2)]
    samples = [sample(s, split, text, text, text) for s in (1, 2) for split in ("train", "val")]
    return Page(records, samples, text)


HOSTILE = ["<script>", "</title>", "</style>", "</div>", "<!--", '" onload="', "'", "&lt;", "{{7}}"]


@given(st.lists(st.sampled_from([*HOSTILE, "\ud800", "\0"]) | st.text(max_size=4), max_size=9))
@example(HOSTILE)
def test_hostile_text_never_becomes_markup(pieces):
    text = "a" + "".join(pieces)
    page = page_with(text)
    assert page.skeleton() == page_with("a").skeleton()
    if text.isprintable():
        assert page.texts.count(text) == page_with("a").texts.count("a") > 10


def test_the_page_asks_for_nothing():
    page = page_with("a")
    (policy,) = [held["content"] for _, held in page.tags if "http-equiv" in held]
    assert policy.startswith("default-src 'none';")
    assert not any(word in page.source for word in ("<script", "src=", "href", "url(", "@import"))


def test_held_out_answers_are_matched_by_prompt_and_then_by_order():
    before = [sample(0, "val", prompt, f"old {i}") for i, prompt in enumerate("aab")]
    after = [sample(9, "val", prompt, f"new {i}") for i, prompt in enumerate("baac")]
    last = sample(9, "train", "z", reward=None)
    samples = [*before, sample(1, "train", "y"), sample(5, "val", "a"), last, *after]
    shown = pick(samples)
    assert [[each["completion"] for each in row] for row in shown.held_out] == [
        ["old 2", "new 0"],
        ["old 0", "new 1"],
        ["old 1", "new 2"],
        ["new 3"],
    ]
    assert shown.training == [[last]]
    assert pick(before).held_out == [[each] for each in before]
    assert "Step 9 no reward" in Page(samples=samples).words


def test_samples_are_streamed():
    class Watched(dict):
        pass

    alive = weakref.WeakValueDictionary()

    def samples():
        for i in range(10_000):
            alive[i] = each = Watched(sample(i // 1000, ("train", "val")[i % 2], str(i)))
            assert len(alive) < 800
            yield each

    assert "Prompt 9000" in Page(samples=samples()).words


def test_the_page_stays_small():
    long = "start" + "x" * 100_000 + "end"
    records = [{"step": s} | {f"m{i}": s * s % 97 for i in range(70)} for s in range(400)]
    page = Page(records, [sample(s, "val", long, long, long) for s in [0] * 9 + [1] * 9], long)
    assert len(page.source) < 700_000
    assert "10 more are only in metrics.jsonl" in page.words
    assert f"start{'x' * 995} [… 98,008 characters left out …] {'x' * 997}end" in page.texts
