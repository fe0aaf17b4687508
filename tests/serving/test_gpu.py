"""Chat through vLLM, beside a generator on the same card."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import vision
from tests.inference.test_reasoner import ONLY_LETTERS, Stock, ask
from tests.services import wait_for
from tests.serving.server import PICTURE, command, data_url, replicas, retrain

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_streams_on_text_image_and_video_are_greedy_before_and_after_a_swap(
    cosmos3, tmp_path, device
):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "m")
    shown = {"image": tmp_path / "a.png", "video": tmp_path / "a.mp4"}
    vision.write_image(shown["image"], 32, 16, 0), vision.write_video(shown["video"], 0)
    questions = [ask(), *(ask({"type": kind, "path": str(file)}) for kind, file in shown.items())]
    words = ["--checkpoint-path", folder, "--device", device, "--dtype", "bfloat16", "--no-ui"]
    words += ["--max-model-len", 512, "--max-batch-size", 8, "--no-use-torch-compile"]
    with command(tmp_path, *words, "--watch", "--watch-interval-s", 0.5) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def stream(question, tokens=24):
            *media, text = question.messages[0]["content"]
            urls = [(f"{p['type']}_url", data_url(shown[p["type"]].read_bytes())) for p in media]
            parts = [{"type": kind, kind: {"url": url}} for kind, url in urls]
            options = {"temperature": 0, "max_tokens": tokens, "logit_bias": ONLY_LETTERS}
            messages = [{"role": "user", "content": [*parts, text]}]
            return chat.chat.completions.create(
                model="m", messages=messages, stream=True, **options
            )

        def answer(question):
            chunks = list(stream(question))
            return "".join(c.choices[0].delta.content for c in chunks), chunks[
                -1
            ].system_fingerprint

        def shortfalls(stock):
            """Rounding may swap two tokens that nearly tie."""
            with stream(questions[0], 400) as abandoned:
                next(abandoned)
            with ThreadPoolExecutor() as pool:
                answers = [text for text, _ in pool.map(answer, questions * 4)]
            assert {len(text) for text in answers} == {24}
            return max(map(stock.shortfall, questions * 4, answers))

        before = Stock(folder)
        assert shortfalls(before) < 0.25
        assert server.ok("/generate", PICTURE)["status"] == "success"
        maps = [m.path for m in replicas(server, "chat-m")[0].memory_maps()]
        assert any("/vllm/" in path for path in maps) == (device == "cuda")
        version = answer(questions[0])[1]
        retrain(folder)
        wait_for(lambda: answer(questions[0])[1] != version, "the swap", 60)
        gaps = shortfalls(Stock(folder)), shortfalls(before)
        print("gaps to the new weights and to the old", gaps)
        assert gaps[0] < 0.25 < gaps[1]
        assert server.ok("/generate", PICTURE)["status"] == "success"
