"""The page at the server's root, in a real browser."""

import base64
import contextlib
import io
import json
import os
import re
import signal
import socket
import threading

import httpx
import numpy as np
import pytest
import uvicorn
from msgspec.structs import replace
from PIL import Image
from playwright.sync_api import Error, expect, sync_playwright

from jaxserve.api.app import build_app
from jaxserve.api.service import Service
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.bench.server_process import ServerProcess
from jaxserve.config import ServerArgs
from jaxserve.protocol.messages import Adapter
from tests.engines import TINY, flags, read_here, wait_until
from tests.programs import program_that_ci_has
from tests.tiny_vision import save_tiny_vision

KEY = "secret"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_OFFLINE = "--host-resolver-rules=MAP page.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_HAND_OVER_FILE = """([kind, name, type, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  return document.activeElement.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@contextlib.contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def service(tiny_llm):
    """The session's engine, under a name that is markup."""
    with pytest.MonkeyPatch.context() as patch:
        read_here(patch)
        yield Service(tiny_llm._front, ServerArgs(served_model_name=[f'{MARKUP}"}} 9\n']))


@pytest.fixture(scope="module")
def url(service):
    with serving(build_app(service, service.context.args)) as url:
        yield url


@pytest.fixture(scope="module")
def browser_tab():
    chromium = program_that_ci_has("chromium", "chromium-browser")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*_QUIET, _OFFLINE])
        yield browser.new_page()
        browser.close()


@pytest.fixture
def tab(browser_tab):
    browser_tab.set_viewport_size({"width": 340, "height": 640})
    yield browser_tab
    browser_tab.unroute_all(behavior="ignoreErrors")
    assert browser_tab.page_errors() == []
    assert all(re.match(r"http://(127.0.0.1|page.example):|data:", request.url) for request in browser_tab.requests())
    browser_tab.evaluate("document.getElementById('clear').click(); chosenName = ''")


@pytest.fixture
def page(tab, url):
    visit(tab, url)
    return tab


@pytest.fixture
def held(tiny_llm, monkeypatch):
    """The requests that reach the engine. No reply comes."""
    requests = []
    monkeypatch.setattr(tiny_llm._front, "submit", lambda more, _: requests.extend(more))
    monkeypatch.setattr(tiny_llm._front, "abort", requests.remove)
    return requests


def visit(tab, url):
    tab.goto(url)
    expect(tab.get_by_role("status")).to_have_text("Serving")


def box(page):
    return page.get_by_label("Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text, **fields):
    """Adds fields on the way to the server, which can so be made to say anything. Returns the page's messages."""
    sent = []

    def add_fields(route):
        sent.extend(message["content"] for message in route.request.post_data_json["messages"])
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/chat/completions", add_fields, times=1)
    box(page).fill(text)
    box(page).press("Enter")
    expect(button(page, "Send")).to_be_visible()
    return sent


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def hand_over(page, kind, data, name="picture.png", media_type="image/png"):
    """Returns whether the browser would go on to do as it likes with the file."""
    return page.evaluate(_HAND_OVER_FILE, [kind, name, media_type, base64.b64encode(data).decode()])


def png(width, height):
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def test_the_page_needs_no_key_and_allows_nothing_from_outside(app_client):
    response = app_client(api_key=[KEY]).http.get("/")
    policy = response.headers["content-security-policy"]
    assert response.status_code == 200 and response.headers["content-type"] == "text/html; charset=utf-8"
    assert policy.startswith("default-src 'none';") and not re.search(r"unsafe-|https?:|\*", policy)
    assert "://" not in response.text


def test_a_page_that_points_its_name_at_the_server_cannot_pass_for_a_program(tab, url):
    tab.goto(url.replace("127.0.0.1", "page.example"))
    expect(tab.get_by_role("status")).to_have_text("Refused")
    expect(tab.locator("#news")).to_contain_text("--allowed-origins")
    disguise = {"X-Forwarded-For": "192.0.2.1", "User-Agent": "curl/8", "Sec-Fetch-Mode": "cors"}
    for language in "", "*":
        options = {"headers": disguise | {"Accept-Language": language}, "referrerPolicy": "no-referrer"}
        assert tab.evaluate("options => fetch('metrics', options).then(reply => reply.status)", options) == 403
    assert httpx.get(f"{url}metrics", headers={"Host": "page.example", "X-Forwarded-For": "192.0.2.1"}).is_success


def test_the_key_form_keeps_the_focus_until_a_key_is_accepted_and_the_key_is_not_stored(tab, app_client):
    with serving(app_client(api_key=[KEY]).http.app) as url:
        tab.goto(url)
        expect(tab.get_by_label("API key")).to_be_focused()
        expect(box(tab)).to_be_disabled()
        tab.keyboard.type("wrong\n")
        expect(tab.locator("#unlock").get_by_role("alert")).to_have_text("Wrong key.")
        expect(tab.get_by_label("API key")).to_be_focused()
        expect(box(tab)).to_be_disabled()
        tab.keyboard.type(f"{KEY}\n")
        expect(box(tab)).to_be_focused()
        expect(box(tab)).to_be_empty()
        expect(tab.get_by_label("API key")).to_be_hidden()
        say(tab, "Hello", **saying("Hi"))
        tab.reload()
        expect(tab.get_by_role("status")).to_have_text("Locked")
        expect(tab.locator(".answer")).to_have_text("Hi")
        assert KEY not in tab.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")


def test_every_text_stays_text_and_fits_a_phone(page):
    reply = MARKUP + "w" * 60
    say(page, MARKUP, **saying(reply))
    assert page.locator(".answer").text_content() == reply
    assert page.locator(".question").text_content() == MARKUP
    assert page.locator("option").text_content().startswith(MARKUP)
    say(page, "Hello", model=MARKUP)
    expect(page.locator("#problem")).to_contain_text(f"The model '{MARKUP}' is not served")
    assert page.locator("img, main script, main b").count() == 0
    sideways = "[...document.querySelectorAll('html, #log, .text')].map(box => box.scrollWidth - box.clientWidth)"
    assert set(page.evaluate(sideways)) == {0}
    for width, height in (340, 640), (667, 320), (320, 240):
        page.set_viewport_size({"width": width, "height": height})
        for part in box(page), button(page, "Send"), button(page, "Clear"), page.locator(".note"):
            expect(part).to_be_in_viewport(ratio=0.99)
    with pytest.raises(Error, match="TrustedHTML"):  # The browser itself would refuse a later slip.
        page.evaluate("document.body.innerHTML = '<i>'")


def test_a_refused_message_goes_back_to_the_box_and_clear_empties_everything(page):
    assert say(page, "one", **saying("1")) == ["one"]
    say(page, "a" * 600)
    expect(page.locator("#problem")).to_have_text("This message is too long for the model's context of 512 tokens.")
    expect(box(page)).to_have_value("a" * 600)
    expect(page.locator(".question")).to_have_text(["one"])
    assert say(page, "two", max_tokens=1, ignore_eos=True) == ["one", "1", "two"]
    expect(page.locator(".note").last).to_contain_text(re.compile("1 token in .* reached its limit"))
    say(page, "a" * 600)
    button(page, "Clear").click()
    expect(box(page)).to_be_empty()
    expect(page.locator("#problem")).to_be_hidden()
    assert say(page, "three", max_tokens=1) == ["three"]


def test_a_chat_that_fills_the_context_loses_its_oldest_turns_and_says_so(page):
    questions = [digit * 200 for digit in "123"]
    for question in questions:
        say(page, question, **saying("ok"))
    assert say(page, "Hi", **saying("ok")) == [questions[2], "ok", "Hi"]
    expect(page.locator(".note").last).to_contain_text("the 2 oldest turns were left out")
    expect(page.locator(".note").last).to_be_in_viewport()  # The log follows its end.
    expect(page.locator(".note").first).not_to_contain_text("left out")


def test_a_double_click_only_sends_and_stop_ends_the_request_and_gives_the_question_back(page, held):
    box(page).fill("Go on")
    button(page, "Send").dblclick()
    wait_until(lambda: held)
    expect(page.locator(".question")).to_have_text("Go on")
    expect(box(page)).to_be_focused()
    box(page).fill("More")
    button(page, "Stop").click()
    wait_until(lambda: not held)
    expect(box(page)).to_have_value("Go on\n\nMore")
    expect(page.locator(".question")).to_have_count(0)
    expect(box(page)).to_be_focused()


def test_the_button_keeps_the_focus_as_a_reply_begins_and_ends(page, held):
    box(page).fill("Go on")
    box(page).press("Enter")
    page.keyboard.press("Tab")
    expect(button(page, "Stop")).to_be_focused()
    page.evaluate("replying.abort()")
    expect(button(page, "Send")).to_be_focused()


def test_a_reload_keeps_the_chat_and_a_question_that_had_no_answer_yet(page, request):
    say(page, "one", **saying("1"))
    box(page).fill("a draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text("1")
    expect(box(page)).to_have_value("a draft")
    assert say(page, "two", **saying("2")) == ["one", "1", "two"]

    held = request.getfixturevalue("held")
    box(page).fill("three")
    box(page).press("Enter")
    wait_until(lambda: page.wait_for_timeout(10) or held)
    page.reload()
    expect(box(page)).to_have_value("three")
    expect(page.locator(".question")).to_have_text(["one", "two"])
    button(page, "Clear").click()
    page.reload()
    expect(page.locator("#empty")).to_be_visible()


def test_reasoning_is_folded_away_and_is_not_sent_again(tab, scripted):
    with serving(scripted("{# </think> #}", "<think>Hm <b></think>So").http.app) as url:
        visit(tab, url)
        say(tab, "one")
        expect(tab.locator(".answer")).to_have_text("So")
        expect(tab.locator(".thought")).to_be_hidden()
        tab.get_by_text("Reasoning").click()
        expect(tab.get_by_text("Hm <b>")).to_be_visible()
        assert say(tab, "two") == ["one", "So", "two"]
        tab.reload()
        expect(tab.locator(".thought")).to_have_text(["Hm <b>"] * 2)


def test_an_adapter_that_is_loaded_can_be_chosen_and_one_that_is_unloaded_is_announced(page, service, monkeypatch):
    used, submit = [], service.front.submit

    def note_adapter(requests, mailbox):
        """This engine has no room for adapters, so its own weights answer."""
        used.append(requests[0].sampling.adapter)
        requests[0].sampling = replace(requests[0].sampling, adapter=None)
        submit(requests, mailbox)

    monkeypatch.setattr(service.front, "submit", note_adapter)
    monkeypatch.setattr("jaxserve.api.context.is_unchanged", lambda *_: True)
    service.adapters["sql"] = adapter = Adapter(name="sql", folder="sql", stamp=b"1")
    try:
        page.get_by_label("Model").select_option("sql")
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("sql")
        say(page, "one", max_tokens=1)
        expect(page.locator(".note")).to_contain_text("from sql")
    finally:
        del service.adapters["sql"]
    expect(page.locator("#problem")).to_contain_text("sql is no longer served")
    say(page, "two", max_tokens=1)
    assert used == [adapter, None]


def test_a_text_model_says_that_it_takes_no_picture(page):
    assert not hand_over(page, "drop", png(4, 4))
    expect(page.locator("#problem")).to_contain_text("reads only text")
    expect(button(page, "Add a picture")).to_be_hidden()


def test_pictures_are_pasted_dropped_or_picked_and_a_large_one_is_shrunk(tab, url):
    cards = httpx.get(f"{url}v1/models").json()
    cards["data"][0]["max_pictures"] = 3
    tab.route("**/v1/models", lambda route: route.fulfill(json=cards))
    visit(tab, url)
    small = png(5, 3)
    hand_over(tab, "paste", b"Not one.", "notes.txt", "text/plain")
    expect(tab.locator("#problem")).to_have_text("notes.txt is not a picture that this browser can read.")
    hand_over(tab, "paste", small)
    hand_over(tab, "drop", png(4096, 100))
    with tab.expect_file_chooser() as chooser:
        button(tab, "Add a picture").click()
    chooser.value.set_files([{"name": f"{name}.png", "mimeType": "image/png", "buffer": small} for name in "ab"])
    expect(tab.locator("#problem")).to_have_text("This model takes at most 3 pictures.")
    button(tab, "Remove picture 3").click()
    tab.reload()

    [[first, second, text]] = say(tab, "What is this?", messages=[{"role": "user", "content": "a"}], max_tokens=1)
    assert first == {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(small).decode()}"},
    }
    shrunk = Image.open(
        io.BytesIO(base64.b64decode(second["image_url"]["url"].removeprefix("data:image/jpeg;base64,")))
    )
    assert (shrunk.size, text) == ((2048, 50), {"type": "text", "text": "What is this?"})
    expect(tab.locator("#tray")).to_be_hidden()
    expect(tab.locator(".user img")).to_have_count(2)

    tab.evaluate("turns[0].pictures[0] += 'A'.repeat(6e6)")  # More than a tab may store.
    tab.reload()
    expect(tab.locator(".question")).to_have_text("What is this?")
    expect(tab.locator(".note")).to_contain_text("too large to keep")


@pytest.mark.exhaustive
def test_a_model_that_sees_answers_a_pasted_picture_and_encodes_it_once_for_two_turns(tab, tmp_path):
    save_tiny_vision("qwen3-vl", tmp_path)
    with ServerProcess(str(tmp_path), flags(TINY)) as server:
        visit(tab, server.url)
        hand_over(tab, "paste", png(40, 30))
        expect(tab.locator("#tray img")).to_be_visible()
        for question in "", "And now?":
            sent = say(tab, question, **saying("noise"))
        assert [part["type"] for part in sent[0]] == ["image_url"] and sent[1:] == ["noise", "And now?"]
        expect(tab.locator(".answer")).to_have_text(["noise"] * 2)
        metrics = server.metrics()
    assert (metrics["vllm:mm_cache_queries_total"], metrics["vllm:mm_cache_hits_total"]) == (2, 1)


def test_the_figures_follow_the_server(page):
    say(page, "Hello", max_tokens=40, ignore_eos=True)
    for figure in ("throughput", "first-token", "next-token"):
        expect(page.locator(f"#{figure} b")).to_have_text(re.compile("[1-9]"))
    expect(page.locator("#restarts b")).to_have_text("0")

    def in_trouble(route):
        text = route.fetch().text() + 'jaxserve:replica_up{replica="1"} 0.0\n'
        route.fulfill(body=re.sub(r"(?m)^(vllm:kv_cache_usage_perc.*) \S+$", r"\1 0.25", text))

    page.route("**/metrics", in_trouble)
    expect(page.locator("#cache b")).to_have_text("25%")
    expect(page.get_by_role("status")).to_have_text("1 of 2 serving")
    page.route("**/metrics", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Unreachable")


def test_a_dead_core_shows_as_recovering_and_then_the_reply_carries_on(tab, tiny_model, tmp_path):
    faults = FaultFolder(tmp_path)
    with ServerProcess(tiny_model, flags(TINY | {"step_timeout": 600}), faults.environment) as server:
        visit(tab, server.url)
        faults.add(Fault("hang_at_start"))
        faults.add(Fault("kill", after_tokens=3))
        body = saying("a reply of several tokens")
        tab.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | body))
        box(tab).fill("Hello")
        box(tab).press("Enter")
        expect(tab.get_by_role("status")).to_have_text("Recovering")
        expect(tab.locator("#news")).to_contain_text("is being replaced")
        expect(button(tab, "Stop")).to_be_visible()
        wait_until(lambda: not faults.read())
        os.kill(server.core_pid, signal.SIGKILL)
        expect(tab.locator("#news")).to_have_text(re.compile(r"was back in [\d.]+ m?s\. No request was lost\."))
        expect(tab.get_by_role("status")).to_have_text("Serving")
        expect(tab.locator("#restarts b")).to_have_text("1")
        expect(tab.locator(".answer")).to_have_text("a reply of several tokens")


def test_a_model_that_cannot_chat_shows_its_routes_in_place_of_the_chat(tab, url, tiny_llm, monkeypatch):
    monkeypatch.setattr(tiny_llm._front.admission.pooling, "tasks", ("classify",))
    visit(tab, url)
    expect(tab.get_by_text("This model cannot chat. It serves /classify.")).to_be_visible()
    expect(box(tab)).to_be_hidden()
