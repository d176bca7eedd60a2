"""What calls may cost the front, checked by counts."""

import asyncio
import json
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.api.errors import ApiError
from jaxserve.api.http import writing
from jaxserve.api.intake import upload
from jaxserve.api.intake.budget import MIB, Budget, Claim
from jaxserve.api.intake.price import BYTES_PER_CALL
from jaxserve.config import ServerArgs
from jaxserve.engine.admission import admission
from tests.engines import TINY, random_prompts, wait_until
from tests.tiny_model import VOCAB_SIZE

TEXT = "/v1/completions"
SMALL = {"prompt": "hi", "max_tokens": 1}


def budget_of(*, keys=1, queue=12):
    args = ServerArgs(request_memory=0.25, max_queued_requests=queue)
    return Budget(args, max_num_seqs=4, max_model_len=512, num_tenants=keys)


def status_of(act):
    try:
        act()
    except ApiError as error:
        return error.status
    return 200


@given(st.lists(st.tuples(st.sampled_from("bc"), st.integers(0, 200 * MIB), st.integers(0, 16)), max_size=40))
def test_whatever_other_keys_hold_a_key_has_its_share_and_nothing_is_overdrawn(flood):
    budget = budget_of(keys=3)
    with ExitStack() as stack:
        for key, size, places in flood:
            claim = stack.enter_context(Claim(budget, key))
            status_of(lambda claim=claim, size=size: claim.hold_memory(size, "a test"))
            status_of(lambda claim=claim, places=places: claim.hold_places(places))
        claim = stack.enter_context(Claim(budget, "a"))
        claim.hold_memory(256 * MIB // 6, "a test")
        claim.hold_places(2)
        assert budget.memory.used <= 256 * MIB and budget.places.used <= 16
    assert (budget.memory.used, budget.places.used) == (0, 0)


def test_large_calls_leave_room_for_small_ones_and_only_what_could_fit_gets_a_429():
    budget = budget_of()

    def ask(size):
        return status_of(lambda: Claim(budget, "").hold_memory(size, "a test"))

    assert [ask(size * MIB) for size in (225, 200, 25, 24, 2, 1)] == [400, 200, 429, 200, 429, 200]


@pytest.mark.parametrize(
    ("body", "cause", "param"),
    [
        ({"prompt": [[50] * 400], "n": 1000, "echo": True, "logprobs": 20}, "which each choice repeats", "logprobs"),
        ({"prompt": [[50]] * 4, "n": 1024, "max_tokens": 500, "logprobs": 20}, "max_tokens allows", "logprobs"),
        ({"prompt": "hi", "extra": "LISTS"}, "MiB of memory", None),
    ],
    ids=["echo", "logprobs", "lists"],
)
def test_a_call_that_could_never_fit_is_refused_by_name_and_nothing_runs(server, http, body, cause, param):
    steps = server.metrics().by("jaxserve:steps_total", "bucket")
    content = json.dumps(body).replace('"LISTS"', f"[{'[],' * 10_000_000}[]]" if param is None else "")
    error = http.post(TEXT, content=content).json()["error"]
    assert (error["code"], error["param"], cause in error["message"]) == ("call_too_large", param, True)
    assert server.metrics().by("jaxserve:steps_total", "bucket") == steps
    wait_until(lambda: not server.metrics()["jaxserve:request_memory_bytes"])


def test_the_queue_counts_a_calls_sequences(app_client):
    http = app_client(max_queued_requests=4).http
    capacity = TINY["max_num_seqs"] + 4
    assert http.post(TEXT, json=SMALL | {"n": capacity}).status_code == 200
    refused = http.post(TEXT, json=SMALL | {"prompt": ["a", "b"], "n": capacity // 2 + 1})
    assert (refused.status_code, "--max-queued-requests" in refused.text) == (400, True)


def test_what_prompts_and_choices_share_is_checked_and_stored_once(app_client, tiny_llm, monkeypatch):
    made, submitted, open_at_once = [], [], []
    front = tiny_llm._front
    for name in "pack_bias", "StopStrings":
        make = getattr(admission, name)
        monkeypatch.setattr(admission, name, lambda given, make=make, name=name: made.append(name) or make(given))

    def submit(requests, mailbox, submit=front.submit):
        submit(requests, mailbox)
        submitted.extend(requests)
        open_at_once.append(len(front._open))

    monkeypatch.setattr(front, "submit", submit)
    body = {
        "prompt": random_prompts(*[2] * 60),
        "n": 2,
        "max_tokens": 1,
        "logit_bias": dict.fromkeys(range(VOCAB_SIZE), 1),
        "stop": [f"\U0001f600{number}{'a' * 1015}" for number in range(256)],
    }
    choices = app_client().http.post(TEXT, json=body).json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(120))
    assert made == ["pack_bias", "StopStrings"]
    assert len({id(request.sampling.logit_bias) for request in submitted}) == 1
    assert max(open_at_once) <= 2 * TINY["max_num_seqs"]


def test_a_huge_text_is_cut_as_if_it_had_all_been_tokenised(http):
    text = "".join(f"{number} " for number in range(3_000_000))
    options = {"truncate_prompt_tokens": 8, "return_token_ids": True, "max_tokens": 1}
    huge, short = (http.post(TEXT, json={"prompt": each, **options}).json() for each in (text, text[-999:]))
    assert huge["choices"][0]["prompt_token_ids"] == short["choices"][0]["prompt_token_ids"]
    assert http.post(TEXT, json={"prompt": text}).json()["error"]["code"] == "context_length_exceeded"
    assert "limit of 262,144 tokens" in http.post("/tokenize", json={"prompt": text}).text


def test_2048_inputs_to_embed_and_a_batch_to_score_pass(client):
    embedded = client.embeddings.create(model="tiny", input=[[50 + number % 200] for number in range(2048)])
    assert [item.index for item in embedded.data] == list(range(2048))
    assert embedded.data[0].embedding == pytest.approx(embedded.data[2000].embedding, abs=1e-5)
    scored = client.completions.create(
        model="tiny", prompt=random_prompts(*[60] * 32), echo=True, logprobs=10, max_tokens=1
    )
    assert [len(choice.logprobs.token_logprobs) for choice in scored.choices] == [61] * 32


@contextmanager
def raw(server, data):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(data)
        yield connection


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def test_an_unfinished_upload_pays_for_what_it_has_sent_and_no_more(server, http):
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(raw(server, head(30 * MIB) + b"{"))
        wait_until(lambda: server.metrics()["jaxserve:request_memory_bytes"] == 100 * (BYTES_PER_CALL + 1))
        assert http.post(TEXT, json=SMALL | {"user": "u" * 20 * MIB}).status_code == 200
    wait_until(lambda: not server.metrics()["jaxserve:request_memory_bytes"])


def receive_upload(budget, messages):
    async def receive():
        return (
            {"type": "http.request", "more_body": True, "body": messages.pop()} if messages else await asyncio.Future()
        )

    with Claim(budget, "") as claim, pytest.raises(ApiError) as refusal:
        asyncio.run(upload.receive_body({"headers": []}, receive, claim, writing.Pacer(), limit=32 * MIB))
    return refusal.value.status


def test_an_upload_that_stalls_gets_a_408_and_one_that_outgrows_the_room_a_429(monkeypatch):
    monkeypatch.setattr(upload, "GRACE_SECONDS", 0.01)
    budget = budget_of()
    assert receive_upload(budget, [b"{"]) == 408
    assert budget.places.peak == 0
    Claim(budget, "").hold_memory(223 * MIB, "a test")
    assert receive_upload(budget, [b" " * MIB]) == 429


def test_headers_have_a_limit_and_pipelined_requests_do_not_pile_up(server):
    with raw(server, b"GET /health HTTP/1.1\r\nX: " + b"x" * 70_000) as connection:
        assert b"over the limit of 64 KiB" in connection.makefile("rb").read()
    body = json.dumps(SMALL).encode()
    with raw(server, (head(len(body)) + body) * 20) as connection:
        replies = connection.makefile("rb").read()
    assert (replies.count(b"HTTP/1.1 200"), b"connection: close" in replies) == (1, True)


values = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('\0a"', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("\0a", max_size=2), inner, max_size=3),
)


@given(values)
def test_lists_that_are_made_as_they_are_written_give_the_same_json(value):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(item) for key, item in value.items()}
        return map(lazy, value) if isinstance(value, list) else value

    assert json.loads(b"".join(writing.json_pieces(lazy(value)))) == value


def test_a_long_reply_is_made_no_faster_than_it_is_sent():
    made, ahead = [], []

    async def send(message):
        ahead.append(len(made))
        made.clear()

    items = (made.append(number) or "x" * 1022 for number in range(500))
    asyncio.run(writing.Pacer().respond(writing.json_pieces({"items": items}), send))
    assert sum(ahead) == 500 and max(ahead) <= writing.SLICE_BYTES // 1024 + 1
