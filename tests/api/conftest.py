import json
import re

import httpx
import openai
import pytest
from starlette.testclient import TestClient

from jaxserve.api.app import build_app
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs
from tests.engines import read_here

TURNS = "{{ tools[0].function.name if tools }}{{ messages[-1].content }}"


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=300) as client:
        yield client


@pytest.fixture
def app_client(tiny_llm, monkeypatch):
    """Makes a client of the app in this process, with other flags or another template."""
    read_here(monkeypatch)

    def connect(template=None, **flags):
        monkeypatch.setattr(tiny_llm._front.args, "chat_template", template)
        args = ServerArgs(served_model_name=["tiny"], **flags)
        http = TestClient(build_app(Service(tiny_llm._front, args), args))
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", max_retries=0, http_client=http)
        client.http = http
        return client

    return connect


@pytest.fixture
def scripted(tiny_llm, app_client, monkeypatch):
    """The same, but the model says just what it is told."""
    admission = tiny_llm._front.admission
    settings, prompt = admission.settings, admission.prompt

    def connect(template, script, **flags):
        spelt = (
            "<[1]>" if part == "<|start|>" else json.dumps(part) for part in re.split(r"(<\|start\|>)", script) if part
        )
        grammar = f"start: {' '.join(spelt)}"

        def note_prompt(given, *args, **options):
            client.prompts.append(given.text)
            return prompt(given, *args, **options)

        monkeypatch.setattr(admission, "settings", lambda *args, **more: settings(*args, **more | {"lark": grammar}))
        monkeypatch.setattr(admission, "prompt", note_prompt)
        client = app_client(TURNS + template, **flags)
        client.prompts = []
        return client

    return connect
