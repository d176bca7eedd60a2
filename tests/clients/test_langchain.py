"""LangChain's ChatOpenAI against a live server, over both of the routes that it can use."""

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.api.samples import Paint, X


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def connect(server, request):
    options = {"model": "tiny", "base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0, "temperature": 0}
    return lambda **own: ChatOpenAI(**options, use_responses_api=request.param, **{"max_tokens": 200} | own)


def test_a_stream_adds_up_to_the_whole_reply(connect):
    model = connect(max_tokens=6, stream_usage=True)
    whole, (first, *rest) = model.invoke("hi"), model.stream("hi")
    streamed = sum(rest, first)
    assert streamed.text == whole.text != ""
    assert streamed.usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"] == 6


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_gives_an_object(connect, method):
    assert isinstance(connect().with_structured_output(Paint, method=method).invoke("hi"), Paint)


def test_a_streamed_call_is_parsed_and_its_result_goes_back(connect):
    first, *rest = connect().bind_tools([{"name": "f", "parameters": X}], tool_choice="f").stream("hi")
    asked = sum(rest, first)
    [call] = asked.tool_calls
    assert call["args"]["x"] in (1, "é")
    model = connect(max_tokens=1)
    sizes = [
        model.invoke([HumanMessage("hi"), asked, ToolMessage(result, tool_call_id=call["id"])]).usage_metadata
        for result in ("1", "123")
    ]
    assert sizes[1]["input_tokens"] == sizes[0]["input_tokens"] + 2


def test_a_prompt_that_is_too_long_raises_langchains_own_error(connect):
    with pytest.raises(ContextOverflowError):
        connect().invoke("x " * 999)
