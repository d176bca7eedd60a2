import json
import re
import socket
import threading

import httpx
import pytest
import uvicorn
from playwright.sync_api import Error, expect, sync_playwright

from jaxserve.api.app import build_app
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs
from tests.engines import wait_until
from tests.programs import program_that_ci_has

KEY = "secret"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def url(tiny_llm):
    """The session's engine behind a key, under a name that is markup."""
    args = ServerArgs(api_key=[KEY], served_model_name=[f'{MARKUP}"}} 9\n'])
    app = build_app(Service(tiny_llm._front, args), args)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def tab(url):
    chromium = program_that_ci_has("chromium", "chromium-browser")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*_QUIET, _OFFLINE])
        yield browser.new_page(viewport={"width": 340, "height": 640})
        browser.close()


@pytest.fixture
def page(tab, url):
    tab.goto(url)
    enter_key(tab, KEY)
    expect(tab.get_by_role("status")).to_have_text("Serving")
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    assert tab.page_errors() == []
    assert all(request.url.startswith(url) for request in tab.requests())


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def say(page, text, **fields):
    """Adds fields on the way to the server, which can so be made to say anything. Returns the page's messages."""
    sent = []

    def add_fields(route):
        sent.extend(message["content"] for message in route.request.post_data_json["messages"])
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/chat/completions", add_fields, times=1)
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".note").last).not_to_have_text("…")
    return sent


def test_the_page_needs_no_key_and_allows_nothing_from_outside(url):
    response = httpx.get(url, trust_env=False)
    policy = response.headers["content-security-policy"]
    assert response.status_code == 200 and response.headers["content-type"] == "text/html; charset=utf-8"
    assert policy.startswith("default-src 'none';") and not re.search(r"unsafe-|https?:|\*", policy)
    assert "://" not in response.text


def test_a_wrong_key_is_asked_for_again(tab, url):
    tab.goto(url)
    enter_key(tab, "wrong")
    expect(tab.get_by_role("status")).to_have_text("Wrong key")
    expect(tab.get_by_label("API key")).to_be_visible()


def test_every_text_stays_text_and_fits_a_phone(page):
    reply = MARKUP + "w" * 60
    say(page, MARKUP, structured_outputs={"choice": [reply]})
    assert page.locator(".answer").text_content() == reply
    assert page.locator(".user").text_content() == MARKUP
    assert page.locator("option").text_content().startswith(MARKUP)
    say(page, "Hello", model=MARKUP)
    expect(page.locator(".error")).to_contain_text(f"The model '{MARKUP}' is not served")
    assert page.locator("img, #log script, #log b").count() == 0
    sideways = "[...document.querySelectorAll('html, #log, .text')].map(box => box.scrollWidth - box.clientWidth)"
    assert set(page.evaluate(sideways)) == {0}
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    with pytest.raises(Error, match="TrustedHTML"):  # The browser itself would refuse a later slip.
        page.evaluate("document.body.innerHTML = '<i>'")


def test_the_conversation_is_sent_again_but_for_what_failed_or_was_cleared(page):
    assert say(page, "one", structured_outputs={"choice": ["1"]}) == ["one"]
    say(page, "a" * 600)
    expect(page.locator(".error")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("a" * 600)
    assert page.locator(".user").last.evaluate("box => box.scrollHeight - box.clientHeight") == 0  # The log scrolls,
    expect(page.locator(".error")).to_be_in_viewport()  # and follows its end.
    assert say(page, "two", max_tokens=1, ignore_eos=True) == ["one", "1", "two"]
    expect(page.locator(".note").last).to_contain_text(re.compile("1 token in .* reached its limit"))
    page.get_by_role("button", name="Clear").click()
    assert say(page, "three", max_tokens=1) == ["three"]


def test_stop_ends_the_request_on_the_server(page, tiny_llm, monkeypatch):
    held, aborted = [], []
    monkeypatch.setattr(tiny_llm._front, "submit", lambda requests, _: held.extend(requests))  # No reply comes.
    monkeypatch.setattr(tiny_llm._front, "abort", aborted.append)
    page.get_by_label("Message").fill("Go on")
    page.get_by_role("button", name="Send").click()
    wait_until(lambda: held)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    assert wait_until(lambda: aborted)[0] is held[0]


def test_the_figures_follow_the_server(page):
    say(page, "Hello", max_tokens=40, ignore_eos=True)
    for figure in ("throughput", "first-token", "next-token"):
        expect(page.locator(f"#{figure} b")).to_have_text(re.compile("[1-9]"))
    expect(page.locator("#restarts b")).to_have_text("0")

    def in_trouble(route):
        text = route.fetch().text()
        text = re.sub(r'(?m)^(jaxserve:core_restarts_total.*cause="(crash|hang|killed)".*) 0.0$', r"\1 1.0", text)
        route.fulfill(body=re.sub(r"(?m)^(vllm:kv_cache_usage_perc.*) \S+$", r"\1 0.25", text))

    page.route("**/metrics", in_trouble)
    expect(page.locator("#restarts b")).to_have_text("3")
    expect(page.locator("#cache b")).to_have_text("25%")
    page.route("**/metrics", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Unreachable")


def test_a_model_that_cannot_chat_shows_its_routes_in_place_of_the_chat(page, tiny_llm, monkeypatch):
    monkeypatch.setattr(tiny_llm._front.admission.pooling, "tasks", ("classify",))
    expect(page.get_by_text("This model cannot chat. It serves /classify.")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()
