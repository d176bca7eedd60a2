"""Pictures through each route, by the real clients, the real readers and a tiny model that sees."""

import asyncio
import base64
import json
import re
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import anthropic
import httpx
import matplotlib.cbook
import openai
import pytest
import transformers
from PIL import Image
from starlette.testclient import TestClient

from jaxserve import LLM
from jaxserve.api.app import build_app
from jaxserve.api.intake import readers
from jaxserve.api.service import Service
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import main
from jaxserve.config import ServerArgs
from tests.engines import TINY, flags, greedy, stats_of
from tests.pictures import blank_png, data_url, noise, part, saved, user, web
from tests.threaded_core import install
from tests.tiny_vision import save_tiny_vision

PNG, OTHER = saved(noise(40, 24)), saved(noise(40, 24, 1))
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
}
GREEDY = {"temperature": 0, "ignore_eos": True}
EXAMPLE = str(Path(__file__).parents[2] / "examples/describe_picture.py")
CHAT = "/v1/chat/completions"


class Rig:
    def __init__(self, folder, llm, service, http):
        self.folder, self.llm, self.service, self.http = folder, llm, service, http
        options = {"api_key": "none", "max_retries": 0, "http_client": http}
        self.openai = openai.OpenAI(base_url="http://testserver/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url="http://testserver", **options)

    def chat(self, *messages, **fields):
        return self.openai.chat.completions.create(
            model="tiny", messages=messages, max_tokens=8, logprobs=True, extra_body=GREEDY | fields
        )

    def expect(self, *messages):
        """The text and the prompt's length that Python gets."""
        [output] = self.llm.chat(messages, greedy(8), use_tqdm=False)
        return output.outputs[0].text, len(output.prompt_token_ids)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    save_tiny_vision("qwen3-vl", folder := tmp_path_factory.mktemp("sees"))
    args = ServerArgs(served_model_name=["tiny"])
    with pytest.MonkeyPatch.context() as patch:
        install(patch)
        with LLM(folder, **TINY, limit_mm_per_prompt={"image": 9}) as llm:
            service = Service(llm._front, args)
            with TestClient(build_app(service, args)) as http:
                yield Rig(str(folder), llm, service, http)
            service.close()
            assert service.budget.memory.used == 0 and stats_of(llm).compiles_while_serving == 0


def test_every_route_gives_pythons_answer_and_counts_the_picture(rig):
    message = user("What is ", part(PNG), "?")
    text, length = rig.expect(message)
    assert length == rig.expect(user("What is ?"))[1] + 5 * 3 + 2
    reply = rig.chat(message)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, length)
    assert rig.chat(user("What is ", part(OTHER), "?")).choices[0].logprobs != reply.choices[0].logprobs
    assert rig.http.post("/tokenize", json={"messages": [message]}).json()["count"] == length

    content = [{"type": "input_text", "text": "What is "}, {"type": "input_image", "image_url": data_url(PNG)}, "?"]
    response = rig.openai.responses.create(
        model="tiny", input=[{"role": "user", "content": content}], max_output_tokens=8, extra_body=GREEDY
    )
    assert (response.output_text, response.usage.input_tokens) == (text, length)

    messages = [user("What is ", BLOCK, "?")]
    answer = rig.anthropic.messages.create(model="tiny", messages=messages, max_tokens=8, extra_body=GREEDY)
    assert (answer.content[0].text, answer.usage.input_tokens + answer.usage.cache_read_input_tokens) == (text, length)
    assert rig.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens == length
    assert rig.http.get("/v1/models").json()["data"][0]["max_pictures"] == 9


def test_a_screenshot_in_a_tools_result_is_seen_in_every_format(rig):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [user("Look."), {"role": "assistant", "tool_calls": [call]}]
    text, length = rig.expect(*history, user("Here:", part(PNG)) | {"role": "tool", "tool_call_id": "a"})
    output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": data_url(PNG)}]
    items = [
        history[0],
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    response = rig.openai.responses.create(model="tiny", input=items, max_output_tokens=8, extra_body=GREEDY)
    assert (response.output_text, response.usage.input_tokens) == (text, length)
    messages = [
        history[0],
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "a", "content": user("Here:", BLOCK)["content"]}),
    ]
    answer = rig.anthropic.messages.create(model="tiny", messages=messages, max_tokens=8, extra_body=GREEDY)
    assert (answer.content[0].text, answer.usage.input_tokens + answer.usage.cache_read_input_tokens) == (text, length)


def test_a_picture_sent_again_is_not_decoded_again_but_for_another_salt(rig, monkeypatch):
    decoded, exchange = [], rig.llm._front.admission.pictures.cache.exchange

    def note(pictures, snapshot):
        decoded.append([bool(picture.tiles) for picture in pictures])
        exchange(pictures, snapshot)

    monkeypatch.setattr(rig.llm._front.admission.pictures.cache, "exchange", note)
    first, second = (user(part(noise(33, 33, seed))) for seed in (7, 8))
    turns = [first, {"role": "assistant", "content": "Noise."}, second]
    rig.chat(first)
    again, salted = rig.chat(*turns), rig.chat(*turns, cache_salt="other")
    assert decoded == [[True], [False, True], [True, True]]
    assert again.choices[0].message == salted.choices[0].message


def test_pixels_that_come_from_the_reader_in_slices_are_the_same(rig, monkeypatch):
    monkeypatch.setattr(readers, "_SLICE_BYTES", 1000)
    message = user(part(noise(50, 50, 9)))
    assert rig.chat(message, cache_salt="sliced").choices[0].message.content == rig.expect(message)[0]


def test_settings_and_truncation_change_what_is_counted(rig):
    large = part(noise(64, 64))
    full = rig.chat(user(large)).usage.prompt_tokens
    assert rig.chat(user(large), mm_processor_kwargs={"max_pixels": 32 * 32}).usage.prompt_tokens == full - 64 + 16
    turns = [user(large), {"role": "assistant", "content": "Noise."}] * 8 + [user(large)]
    with pytest.raises(openai.BadRequestError, match="576 of them for its pictures"):
        rig.chat(*turns)
    response = rig.openai.responses.create(model="tiny", input=turns, truncation="auto", max_output_tokens=1)
    assert response.usage.input_tokens in [rig.expect(*turns[-count:])[1] for count in (7, 9)]


def test_a_bad_picture_gets_a_400_in_each_format_and_its_neighbours_their_answers(rig):
    text, _ = rig.expect(user(part(PNG)))
    bad = {"not a JPEG": [b"hello"], "20,000 by 20,000": [blank_png(20_000, 20_000)], "limit is 9": [PNG] * 10}
    bad["damaged"] = [PNG[:200]]

    def post(files):
        return rig.http.post(CHAT, json={"messages": [user(*map(part, files))], "max_tokens": 8} | GREEDY)

    with ThreadPoolExecutor(5) as threads:
        *refusals, good = threads.map(post, [*bad.values(), [PNG]])
    assert good.json()["choices"][0]["message"]["content"] == text
    for cause, refusal in zip(bad, refusals, strict=True):
        error = refusal.json()["error"]
        assert (refusal.status_code, error["param"]) == (400, "messages[0].content") and cause in error["message"]
    with pytest.raises(openai.BadRequestError, match=r"at input\[0\].content\[1\] cannot be used"):
        rig.openai.responses.create(model="tiny", input=[user("a", {"type": "input_image", "image_url": "data:,a"})])
    broken = BLOCK | {"source": BLOCK["source"] | {"data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match=r"at messages\[0\].content\[1\] cannot be used"):
        rig.anthropic.messages.create(model="tiny", messages=[user("a", broken)], max_tokens=1)


def test_a_bomb_within_the_limit_on_pixels_meets_the_readers_cap_on_memory(rig, monkeypatch):
    lane = readers._Lane(replace(rig.service.readers._picture_lane.limits, memory_bytes=32 << 20), 1)
    monkeypatch.setattr(rig.service.readers, "_picture_lane", lane)
    with pytest.raises(openai.BadRequestError, match="more memory than is allowed"):
        rig.chat(user(part(blank_png(8000, 8000))))
    assert rig.chat(user(part(PNG))).choices[0].message.content == rig.expect(user(part(PNG)))[0]


class Crashes(bytes):
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGSEGV,)


def test_a_crash_in_the_decoder_costs_its_own_request_alone(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rig.llm._front.admission.pictures.cache, "snapshot", lambda: {Crashes(): None})
        with pytest.raises(openai.BadRequestError, match="crashed the decoder"):
            rig.chat(user(part(PNG)))
    assert rig.chat(user(part(PNG))).choices[0].message.content == rig.expect(user(part(PNG)))[0]


def test_a_url_is_fetched_if_it_is_public_and_a_slow_one_holds_nobody_up(rig, monkeypatch):
    text, _ = rig.expect(user(part(PNG), part(OTHER)))
    with web(monkeypatch, {"a": PNG, "b": OTHER}) as site:
        public, private = (f"http://{name}.test:{site.server_port}" for name in ("public", "private"))

        async def leave_a_slow_one_and_meanwhile_ask_again():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(rig.http.app), base_url="http://test") as http:
                slow = asyncio.create_task(http.post(CHAT, json={"messages": [user(part(f"{public}/stalls"))]}))
                assert await asyncio.to_thread(site.is_stalling.wait, 60)
                body = {"messages": [user(part(f"{public}/a"), part(f"{public}/b"))], "max_tokens": 8}
                reply = await http.post(CHAT, json=body | GREEDY)
                assert not slow.done()
                slow.cancel()
                assert await asyncio.to_thread(site.was_left.wait, 20)
                return reply.json()["choices"][0]["message"]["content"]

        assert rig.http.portal.call(leave_a_slow_one_and_meanwhile_ask_again) == text
        with pytest.raises(anthropic.BadRequestError, match="no public address"):
            block = {"type": "image", "source": {"type": "url", "url": f"{private}/a"}}
            rig.anthropic.messages.create(model="tiny", messages=[user(block)], max_tokens=1)
        assert {address for address, _ in site.visits} == {"127.0.0.1"}


def test_a_call_pays_for_its_pixels_even_if_they_were_cached(rig, monkeypatch):
    cached, fresh = (user(*[part(noise(1, 1, seed).resize((64, 64)))] * 6) for seed in (1, 2))
    rig.chat(cached)
    monkeypatch.setattr(rig.service.budget.memory, "total", 100_000)
    for message in cached, fresh:
        with pytest.raises(openai.BadRequestError, match="most of it for its pictures"):
            rig.chat(message)


def test_in_a_python_batch_a_bad_picture_fails_alone_and_the_log_has_none_of_it(rig, caplog):
    prompt = "<|vision_start|><|image_pad|><|vision_end|>"
    prompts = [
        {"prompt": prompt, "multi_modal_data": {"image": each}} for each in (noise(40, 24), data_url(PNG[:99]), PNG)
    ]
    first, bad, last = rig.llm.generate(prompts, greedy(8), use_tqdm=False)
    assert first.outputs[0].token_ids == last.outputs[0].token_ids and "multi_modal_data[0]" in str(bad.error)
    assert "1 of 3 prompts failed" in caplog.text and data_url(PNG)[22:34] not in caplog.text


def test_the_example_prints_the_answer(rig, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(path)])
    monkeypatch.setattr(openai, "OpenAI", lambda **_: rig.openai)
    runpy.run_path(EXAMPLE)
    [output] = rig.llm.chat([user(part(PNG), "Describe this picture briefly.")], greedy(64, ignore_eos=False))
    assert capsys.readouterr().out == f"{output.outputs[0].text}\n"


@pytest.mark.exhaustive
def test_a_real_model_describes_a_phones_photograph_over_a_socket(optimised):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this picture briefly."
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    (exif := Image.Exif())[0x0112] = 6
    photograph = saved(portrait.resize((3024, 4032)).rotate(90, expand=True), "JPEG", exif=exif)
    processor = transformers.AutoProcessor.from_pretrained(name)
    text = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    expected = processor(text=text, images=[portrait.resize((3024, 4032))])["input_ids"][0]
    with ServerProcess(name, ["--no-standby-core"]) as server:
        counted = httpx.post(
            f"{server.url}/tokenize", json={"messages": [user(part(photograph), question)]}, timeout=60
        )
        assert counted.json()["tokens"] == list(expected)
        reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
            model=name, messages=[user(part(photograph, detail="low"), question)], max_tokens=48, temperature=0
        )
    assert re.search("uniform|flag", reply.choices[0].message.content)


def test_run_batch_reads_pictures_from_its_lines_and_from_the_allowed_folder(rig, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    urls = {"inline": data_url(PNG), "file": (tmp_path / "a.png").as_uri(), "bad": data_url(b"hello")}
    with (tmp_path / "in.jsonl").open("w") as file:
        for name, url in urls.items():
            body = {"messages": [user(part(url))], "max_tokens": 8} | GREEDY
            print(json.dumps({"custom_id": name, "method": "POST", "url": CHAT, "body": body}), file=file)
    files = ["-i", f"{tmp_path}/in.jsonl", "-o", f"{tmp_path}/out.jsonl", f"--allowed-local-media-path={tmp_path}"]
    main(["run-batch", *files, "--model", rig.folder, *flags(TINY)])
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    responses = {line["custom_id"]: line["response"] for line in lines}
    assert responses.pop("bad")["status_code"] == 400
    texts = [response["body"]["choices"][0]["message"]["content"] for response in responses.values()]
    assert texts == [rig.expect(user(part(PNG)))[0]] * 2
