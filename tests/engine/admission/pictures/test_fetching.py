"""Every name is resolved by a stand-in, and no socket can connect to anything but the test's own site."""

import asyncio

import pytest

from jaxserve import InvalidRequestError
from jaxserve.engine.admission.pictures import fetching, limits
from jaxserve.engine.admission.pictures.fetching import is_public
from jaxserve.text.content import PicturePart
from tests.pictures import noise, part, saved, tiles_of, user, web

PNG = saved(noise(200, 200))
PART = PicturePart(kind="image_url", fields={}, param="messages[0].content", index=0)


@pytest.fixture
def site(monkeypatch):
    with web(monkeypatch, {"a.png": PNG}) as site:
        yield site


def fetch(site, *urls, domains=()):
    wanted = {url.replace("PORT", str(site.server_port)): PART for url in urls}
    return [b"".join(pieces) for pieces in asyncio.run(fetching.fetch_all(wanted, domains)).values()]


def test_which_addresses_are_public():
    """This only classifies text."""
    assert all(map(is_public, ["1.2.3.4", "2400::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]))
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.9 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1 224.0.0.1
        255.255.255.255 :: ::1 fe80::1 fe80::1%lo fd00::1 fec0::1 ff0e::1 ::ffff:10.1.2.3 ::10.1.2.3 64:ff9b::a01:203
        2002:a01:203:: 2001::1 2130706433 127.1 0x7f.1 localhost"""
    assert [address for address in private.split() if is_public(address)] == []


def test_a_public_url_is_fetched_through_redirects_and_never_through_a_proxy(site, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.2:{site.server_port}")
    monkeypatch.setenv("no_proxy", "")
    urls = "http://both.test:PORT/a.png", "HTTP://public.test:PORT/to/http://other.test:PORT/to//a.png"
    assert fetch(site, *urls) == [PNG, PNG]
    assert {address for address, _ in site.visits} == {"127.0.0.1"}


@pytest.mark.parametrize("host", ["private.test", "127.0.0.2", "public.test@private.test", "missing.test"])
@pytest.mark.parametrize("before", ["", "http://public.test:PORT/to/"], ids=["at once", "by a redirect"])
def test_a_private_address_is_never_connected_to(host, before, site):
    with pytest.raises(InvalidRequestError, match="has no public address"):
        fetch(site, f"{before}http://{host}:PORT/a.png")
    assert [address for address, _ in site.visits] == ["127.0.0.1"] * bool(before)


@pytest.mark.parametrize("host", ["2130706434", "127.2", "127.0.0.02", "[::ffff:127.0.0.2]"])
def test_nor_is_it_under_another_spelling(host, site):
    with pytest.raises(InvalidRequestError, match=r"has no public address|not valid"):
        fetch(site, f"http://{host}:PORT/a.png")
    assert site.visits == []


def test_a_name_that_turns_private_once_it_has_been_checked_gains_nothing(site):
    answers = iter([["127.0.0.1"]])
    site.names["turns.test"] = lambda: next(answers, ["127.0.0.2"])
    assert fetch(site, "http://turns.test:PORT/to//a.png") == [PNG]
    assert {address for address, _ in site.visits} == {"127.0.0.1"}


def test_listed_hosts_alone_are_asked_and_they_may_be_private(site):
    listed = ["Private.Test"]
    assert fetch(site, "http://private.test:PORT/a.png", domains=listed) == [PNG]
    for url in "http://public.test:PORT/a.png", "http://private.test:PORT/to/http://public.test:PORT/a.png":
        with pytest.raises(InvalidRequestError, match=r"'public\.test' is not among --allowed-media-domains"):
            fetch(site, url, domains=listed)
    assert {address for address, _ in site.visits} == {"127.0.0.2"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://public.test:PORT/missing", "status 404"),
        ("http://public.test:PORT/to/", "more than 5 times"),
        ("http://public.test:PORT/to/file:///a.png", "not an http or https one"),
        ("http://public.test:PORT/declares/999999999", "over the limit of 64 MiB"),
        ("http://public.test:PORT/declares/999", "broke off"),
        ("http://public.test:PORT/endless", "over the limit of 64 MiB"),
        ("https://public.test:PORT/a.png", "TLS"),
        ("http://public.test:port/", "not valid"),
        ("http://", "with a host"),
    ],
)
def test_a_failed_download_names_its_cause(url, cause, site):
    with pytest.raises(InvalidRequestError, match=cause):
        fetch(site, url)


def test_all_of_a_prompts_downloads_share_a_deadline_and_a_size(site, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FILES_BYTES", len(PNG) + 1)
    with pytest.raises(InvalidRequestError, match="the prompt's files are over"):
        fetch(site, "http://public.test:PORT/a.png", "http://other.test:PORT/a.png")
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match="did not arrive within"):
        fetch(site, "http://public.test:PORT/stalls")


def test_python_callers_get_the_same_guard_even_inside_an_event_loop(site, qwen):
    async def chat(host):
        picture = part(f"http://{host}:{site.server_port}/a.png")
        return qwen.chat(user(picture, picture))

    assert tiles_of(asyncio.run(chat("public.test"))) == tiles_of(qwen.chat(user(part(PNG)))) * 2
    with pytest.raises(InvalidRequestError, match="has no public address"):
        asyncio.run(chat("private.test"))
    assert site.visits == [("127.0.0.1", "/a.png")]
