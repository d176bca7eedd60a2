"""The guide says that it lists every difference. So each of vLLM's names works here, or the guide has it."""

import re
import tomllib
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import jaxserve
from jaxserve import vllm_keywords
from jaxserve.api.app import build_app
from jaxserve.api.openai.schema import ChatBody, CompletionBody
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs
from jaxserve.config.vllm import RULES
from jaxserve.vllm_names.paths import PATHS

THEIRS = {
    owner: set(names.split())
    for owner, names in tomllib.loads(Path(__file__).with_name("names.toml").read_text()).items()
}
GUIDE = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text()
ROWS = {"package": "jaxserve"}


def said_to_be_missing(owner):
    """In the rows whose first cell has this word. A name there may have a `*` in it."""
    rows = [line.split("|") for line in GUIDE.partition("## What is missing")[2].splitlines() if line.startswith("|")]
    cells = [row[2] for row in rows if re.search(rf"\b{ROWS.get(owner, owner)}\b", row[1], re.IGNORECASE)]
    return re.findall(r"`([^`]+)`", "".join(cells))


def assert_listed_exactly(owner, ours):
    patterns = said_to_be_missing(owner)
    listed = {name for name in THEIRS[owner] if any(fnmatchcase(name, pattern) for pattern in patterns)}
    assert listed == THEIRS[owner] - set(ours)


@pytest.mark.parametrize("owner", [name for name in THEIRS if hasattr(jaxserve, name)])
def test_the_guide_lists_what_a_class_lacks(owner):
    ours = getattr(jaxserve, owner)
    assert_listed_exactly(owner, [*dir(ours), *getattr(ours, "__dataclass_fields__", ())])


def test_the_guide_lists_what_the_package_lacks_and_the_paths_that_it_has():
    assert_listed_exactly("package", jaxserve.__all__)
    assert [path for path in PATHS if f"`.{path}`" not in GUIDE] == []


def test_the_guide_lists_the_fields_that_a_request_lacks():
    bodies = {"CompletionRequest": CompletionBody, "ChatCompletionRequest": ChatBody}
    lacking = {name for owner, body in bodies.items() for name in THEIRS[owner] - set(body.__struct_fields__)}
    assert set(said_to_be_missing("fields")) == lacking


def test_the_guide_lists_the_routes_that_the_server_lacks(tiny_llm):
    args = ServerArgs(enable_lora_loading=True, enable_tokenizer_info_endpoint=True)
    service = Service(tiny_llm._front, args)
    with TestClient(build_app(service, args)) as http:
        assert_listed_exactly("routes", [route for route in THEIRS["routes"] if http.put(route).status_code != 404])


def test_every_flag_and_sampling_keyword_is_taken_or_has_its_reason():
    declared = {field.name for kind in (jaxserve.EngineArgs, ServerArgs) for field in fields(kind)}
    assert THEIRS["flags"] - declared - set(RULES) == set()
    own = {field.name for field in fields(jaxserve.SamplingParams)}
    assert THEIRS["SamplingParams"] - own - set(vllm_keywords.SAMPLING) == set()
