"""The web page, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services import program
from tests.serving.server import TOKEN, png

pytestmark = pytest.mark.ray

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def page(server):
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"), args=[offline])
        page = browser.new_page(http_credentials={"username": "anyone", "password": TOKEN})
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(server.url)
        yield page
        assert [url for url in asked if not url.startswith((server.url, "data:", "blob:"))] == []


def choose(page, label, option):
    page.get_by_role("combobox", name=label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def generate(page, **fields):
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Generate").click()


def test_a_person_makes_an_image_a_video_actions_and_text(page):
    choose(page, "resolution", "256")
    generate(page, Prompt="A cup.", num_steps="101")
    expect(page.get_by_role("status").filter(has_text="--max-steps")).to_be_visible()
    generate(page, num_steps="2")
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 256)

    choose(page, "Mode", "image2video")
    expect(page.get_by_label("num_frames")).to_be_visible()
    file = {"name": "first <b>.png", "mimeType": "image/png", "buffer": png()}
    page.locator("input[type=file]").first.set_input_files(file)
    expect(page.locator("#preview img")).to_have_js_property("naturalWidth", 32)
    generate(page, num_frames="33", num_steps="100")
    expect(page.locator("#progress")).to_contain_text(" of 100")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#progress")).to_contain_text("Cancelled")
    generate(page, num_frames="5", num_steps="2")
    expect(page.locator("#media video")).to_have_js_property("videoWidth", 320)

    choose(page, "Mode", "wam")
    choose(page, "domain_name", "av")
    generate(page, action_chunk_size="4")
    expect(page.locator("#actions")).to_contain_text(re.compile(r"\d\.\d{3}"))

    choose(page, "Mode", "reasoner")
    generate(page, max_new_tokens="6")
    expect(page.get_by_label("Answer")).not_to_have_value("")


def test_gradio_fetches_no_url_and_reads_no_file(server, sites):
    url = f"http://{sites.other.host}/a.png"
    for route in (f"file={url}", f"proxy={url}", f"file={server.folder}/stats.json"):
        assert server.get(f"/ui/gradio_api/{route}", allow_redirects=False).status_code == 404
    file = {"path": url, "meta": {"_type": "gradio.FileData"}}
    join = {"fn_index": 2, "session_hash": "a", "data": ["image2image", file]}
    assert server.post("/ui/gradio_api/queue/join", json=join).status_code == 404
    assert sites.other.asked == []
