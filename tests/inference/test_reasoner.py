"""The reasoner's answers, against stock Transformers and PEFT."""

import base64
import json
import multiprocessing
import shutil
import string
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    RepetitionPenaltyLogitsProcessor,
)
from transformers.video_utils import VideoMetadata

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.inference.reasoner import Answer, Question, Reasoner, _vllm_serves
from cosmos_ray.models.source import MEDIA_RECORD
from tests import support, vision

OMNI, LENGTH = "cosmos3_omni", 32
# Random bytes would not survive decoding, so answers are held to letters: one for each token.
LETTERS = vision.byte_tokenizer().convert_tokens_to_ids(list(string.ascii_letters))
OTHERS = [token for token in range(288) if token not in LETTERS]
ONLY_LETTERS = dict.fromkeys(OTHERS, -100.0)


def load(folder, dtype=torch.float32, device="cpu", **options):
    return Reasoner(ModelSource(path=str(folder)), dtype, torch.device(device), **options)


def ask(*media, text="Which way does the quick brown fox jump?", seed=0, fps=None, **sampling):
    messages = [{"role": "user", "content": [*media, {"type": "text", "text": text}]}]
    greedy = {"max_tokens": LENGTH, "temperature": 0, "logit_bias": ONLY_LETTERS}
    return Question(messages, Sampling(**greedy | sampling), seed, "samples.jsonl, line 3", fps)


def texts(reasoner, *questions):
    return [answer.text for answer in reasoner.answer(questions)]


class Stock:
    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder)
        self.processor = AutoProcessor.from_pretrained(folder)

    def inputs(self, question, frames=4, answer=""):
        text = self.processor.apply_chat_template(question.messages, add_generation_prompt=True)
        part, shown = question.messages[0]["content"][0], {}
        if part["type"] == "image":
            shown = {"images": [Image.open(part["path"])]}
        if part["type"] == "video":
            with av.open(part["path"]) as file:
                rate = float(file.streams.video[0].average_rate)
                clip = np.stack([f.to_ndarray(format="rgb24") for f in file.decode(video=0)])
            chosen = np.linspace(0, len(clip) - 1, frames).round().astype(int).tolist()
            metadata = VideoMetadata(len(clip), rate, frames_indices=chosen)
            shown = {"videos": [clip[chosen]], "video_metadata": [metadata]}
            shown |= {"do_sample_frames": False, "return_metadata": True}
        inputs = self.processor(
            text=[text + answer], return_tensors="pt", return_mm_token_type_ids=True, **shown
        )
        return {name: value for name, value in inputs.items() if name != "video_metadata"}

    def answer(self, question, frames=4, **options):
        inputs = self.inputs(question, frames)
        ids = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=LENGTH, suppress_tokens=OTHERS, **options
        )
        return self.processor.decode(ids[0, -LENGTH:])

    @torch.no_grad()
    def shortfall(self, question, answer):
        """By how much the worst of the answer's tokens missed the greedy choice, in logits."""
        inputs, sampling, gaps = self.inputs(question, answer=answer), question.sampling, []
        ids, logits = inputs["input_ids"], self.model(**inputs).logits
        repetition = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
        start = ids.shape[1] - len(answer)
        for at in range(start, ids.shape[1]):
            (scores,) = repetition(ids[:, :at], logits[:, at - 1].clone())
            scores[ids[0, start:at].unique()] -= sampling.presence_penalty
            gaps.append(float(scores[LETTERS].max() - scores[ids[0, at]]))
        return max(gaps)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    vision.write_image(path := tmp_path_factory.mktemp("image") / "a.png", 32, 16, 0)
    return {"type": "image", "path": str(path)}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    vision.write_video(path := tmp_path_factory.mktemp("video") / "a.mp4", 0)
    return {"type": "video", "path": str(path)}


@pytest.fixture(scope="module")
def reasoner(vlm):
    return load(vlm(OMNI))


@pytest.fixture(scope="module")
def stock(vlm):
    return Stock(vlm(OMNI))


@pytest.mark.parametrize("kind", [OMNI, "cosmos3_edge", "qwen3_vl"])
def test_greedy_answers_on_text_image_and_video_equal_stock(vlm, kind, image, video):
    questions, stock = [ask(), ask(text="Hi"), ask(image), ask(video)], Stock(vlm(kind))
    expected = [stock.answer(question) for question in questions]
    assert len(set(expected)) == 4
    assert load(vlm(kind)).answer(questions) == [Answer(text, True) for text in expected]


def test_an_image_may_come_in_base64(reasoner, stock, image):
    inline = {"type": "image", "data": base64.b64encode(Path(image["path"]).read_bytes()).decode()}
    assert texts(reasoner, ask(inline)) == [stock.answer(ask(image))]


@pytest.mark.parametrize("templated", [True, False])
def test_a_text_model_answers_with_or_without_a_chat_template(tiny_model, tmp_path, templated):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    if not templated:
        (folder / "chat_template.jinja").unlink()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("1+2=" + ":" * templated, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(prompt, do_sample=False, max_new_tokens=LENGTH)[0, prompt.shape[1] :]
    assert (expected := tokenizer.decode(ids, skip_special_tokens=True))
    assert texts(load(folder), ask(text="1+2=", logit_bias={})) == [expected]


def test_the_repetition_penalty_equals_stock(reasoner, stock, image):
    for media in ([], [image]):
        expected = stock.answer(ask(*media), repetition_penalty=1.8)
        assert expected != stock.answer(ask(*media))
        assert texts(reasoner, ask(*media, repetition_penalty=1.8)) == [expected]


def test_the_presence_penalty_lowers_each_written_token_once(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data.zero_()  # so the logits are the biases
    model.save_pretrained(folder)
    bias = {support.VOCAB.index(token): own for token, own in {"1": 3, "2": 2.5, "3": 2}.items()}
    question = ask(text="1+1=", max_tokens=6, logit_bias=bias, presence_penalty=1.5)
    # The prompt's 1 is spared. Then the logits fall in turn to 1.5, 1 and 0.5, and stay there.
    assert texts(load(folder), question) == ["123111"]


def test_a_lora_adapter_answers_as_in_peft(vlm, image, tmp_path):
    stock, questions = Stock(vlm(OMNI)), [ask(), ask(image)]
    before = [stock.answer(question) for question in questions]
    torch.manual_seed(0)
    layers = ["q_proj", "down_proj", "qkv"]  # the last is the vision tower's
    config = LoraConfig(r=4, lora_alpha=8, target_modules=layers, init_lora_weights=False)
    stock.model = get_peft_model(stock.model, config)
    stock.model.save_pretrained(tmp_path)
    expected = [stock.answer(question) for question in questions]
    assert not set(expected) & set(before)
    assert texts(load(vlm(OMNI), adapter=str(tmp_path)), *questions) == expected


@pytest.mark.parametrize("export", ["model", "adapter"])
def test_video_fps_overrides_the_rate_that_an_export_remembers(vlm, stock, video, tmp_path, export):
    folder = shutil.copytree(vlm(OMNI), tmp_path / "model")
    unchanged = get_peft_model(Stock(folder).model, LoraConfig(target_modules=["q_proj"]))
    unchanged.save_pretrained(tmp_path / "adapter")
    (tmp_path / export / MEDIA_RECORD).write_text(json.dumps({"fps": 6}))
    expected = [stock.answer(ask(video), frames) for frames in (12, 8)]  # it lasts two seconds
    assert len({*expected, stock.answer(ask(video))}) == 3
    reasoner = load(folder, adapter=str(tmp_path / "adapter"))
    assert texts(reasoner, ask(video), ask(video, fps=4)) == expected


def test_an_answer_depends_on_its_seed_and_sampling_not_on_its_batch(reasoner, image):
    questions = [
        ask(temperature=1, seed=1),
        ask(temperature=1, seed=-1),
        ask(temperature=1, seed=1, text="Hi", max_tokens=5),
        ask(temperature=1, seed=1, text="Why not?", max_tokens=20),
        ask(temperature=0.7, seed=1, top_k=3, presence_penalty=1.5),
        ask(temperature=0.7, seed=2, top_k=3, presence_penalty=1.5),
        ask(image, temperature=1, seed=1),
        ask(),
    ]
    alone = [texts(reasoner, question)[0] for question in questions]
    assert len(set(alone)) == len(questions)
    assert [len(text) for text in alone[1:4]] == [LENGTH, 5, 20]
    assert texts(reasoner, *questions) == alone
    assert texts(reasoner, *questions[::-1]) == alone[::-1]
    assert reasoner.answer([]) == []


def test_an_answer_that_ends_on_its_last_token_is_not_cut_off(reasoner):
    ending = {vision.SPECIAL.index("<|im_end|>"): 100.0}
    assert reasoner.answer([ask(max_tokens=1, logit_bias=ending)]) == [Answer("", False)]


def test_the_context_clips_answers_and_refuses_a_prompt_that_fills_it(vlm, stock):
    used = stock.inputs(ask(text="Hi"))["input_ids"].shape[1]
    reasoner = load(vlm(OMNI), max_model_len=used + 3)
    with pytest.raises(UserError, match=rf"line 3: its {used + 3} tokens .* --max-model-len"):
        reasoner.answer([ask(text="Hi"), ask(text="Hi!!!")])
    answers = reasoner.answer([ask(text=text, max_tokens=20000) for text in ("Hi", "Hi!!")])
    assert [(len(answer.text), answer.cut_off) for answer in answers] == [(3, True), (1, True)]


def test_the_default_context_is_the_models_own_up_to_a_cap(reasoner, tiny_model):
    with pytest.raises(UserError, match="context of 256"):
        load(tiny_model).answer([ask(text="1" * 300, logit_bias={})])
    with pytest.raises(UserError, match="context of 32768"):
        reasoner.answer([ask(text="1" * 33000)])


def test_mistakes_are_named_by_their_flag_or_origin(reasoner, tiny_model, image, tmp_path):
    with pytest.raises(UserError, match=r"^--checkpoint-path: there is no folder"):
        load(tmp_path / "missing")
    with pytest.raises(UserError, match=r"^--adapter-path: .* is not a PEFT adapter"):
        load(tiny_model, adapter=str(tmp_path))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"^--checkpoint-path: .* name it as --adapter-path"):
        load(tmp_path)
    with pytest.raises(UserError, match=r"^--max-model-len 257 exceeds the model's context of 256"):
        load(tiny_model, max_model_len=257)
    with pytest.raises(UserError, match=r"^--max-model-len 1 cannot hold"):
        load(tiny_model, max_model_len=1)
    with pytest.raises(UserError, match="line 3: it shows media, but the model reads only text"):
        load(tiny_model).answer([ask(image, logit_bias={})])
    with pytest.raises(UserError, match="line 3: its logit_bias names 288"):
        reasoner.answer([ask(logit_bias={288: 1})])
    with pytest.raises(UserError, match="line 3: cannot decode the video"):
        reasoner.answer([ask({"type": "video", "path": str(tmp_path / "missing.mp4")})])


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_missing_vllm_is_one_warning(stock, caplog):
    assert not _vllm_serves(stock.model.config)
    (warning,) = caplog.messages
    assert "vLLM is not installed" in warning


def answered_in_bf16(folder, device, questions):
    reasoner = load(folder, torch.bfloat16, device, max_model_len=512, sequences=8, memory_gib=4)
    # Two calls: the second finds the first one's prompts and pictures in the caches.
    answers = texts(reasoner, *questions[:4]) + texts(reasoner, *questions[4:])
    return type(reasoner.engine).__name__, answers


def test_bf16_answers_are_greedy_for_stock_transformers(vlm, stock, device, image, video):
    """Rounding may swap two tokens that nearly tie, so each only has to be close to the best."""
    penalties = [{}, {"repetition_penalty": 3.0}, {"presence_penalty": 2.0}]
    shown = [[], [image], [video]]
    questions = [ask(*media, max_tokens=24, **own) for own in penalties for media in shown]
    if device == "cpu":
        engine, answers = answered_in_bf16(vlm(OMNI), device, questions)
    else:  # vLLM patches torch and Transformers, and keeps its memory until its process ends
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            engine, answers = process.submit(
                answered_in_bf16, vlm(OMNI), device, questions
            ).result()
    assert engine == {"cpu": "TransformersEngine", "cuda": "VllmEngine"}[device]
    assert {len(answer) for answer in answers} == {24}
    gaps = list(map(stock.shortfall, questions, answers))
    # The bound tells a question from the same one without its penalty, or with other media.
    wrong = [stock.shortfall(questions[at % 3], answers[at]) for at in range(3, 9)]
    wrong += [stock.shortfall(questions[at - 1], answers[at]) for at in (1, 2)]
    print("gaps", gaps, "against other questions", wrong)
    assert max(gaps) < 0.25 < min(wrong)
