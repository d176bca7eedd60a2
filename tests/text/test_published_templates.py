"""Each family's real chat template, as the trl package ships it, under the conversations that agents send."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from jaxserve.text.dialect import Dialect
from tests.text.dialects import TOOLS, tokenizer_with

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = [
    *("llama3", "llama3_1", "llama3_2", "smollm2", "mistral", "mistral_v2", "mistral_v3", "qwen2", "qwen2_5", "qwen3"),
    *("qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "gemma"),
    *("gemma3", "phi3", "phi4", "phi4_mini", "gptoss", "deepseek_r1_distill"),
]
TAGS = re.compile(r"<\|[\w/]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
OFFERED = {"get_time": TOOLS["get_time"]}
# Mistral 7B v0.3 puts the system message in the last turn, and only if that is the user's.
LAST_TURN_ONLY = """{% for m in messages if m.role != 'system' %}({{ m.role }})
{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}
{{ m.content }}{{ m.tool_calls }}{% endfor %}"""


def source_of(name):
    return LAST_TURN_ONLY if name == "last turn only" else (FOLDER / f"{name}.jinja").read_text()


@cache
def published(name):
    tokenizer = tokenizer_with(("<s>", "</s>", *sorted(set(TAGS.findall(source_of(name))))))
    tokenizer.special_tokens = SPECIAL_TOKENS
    return Dialect(source_of(name), tokenizer), tokenizer


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments):
    function = {"name": "get_time", "arguments": arguments}
    return say("assistant", None, tool_calls=[{"id": call_id, "type": "function", "function": function}])


AGENT = [
    say("system", "word01"),
    say("developer", "word02"),
    say("user", "word03"),
    say("user", "word04"),
    say("system", "word05"),
    call("a", '{"town": "word06"}'),
    say("tool", "word07", tool_call_id="a"),
    say("developer", "word08"),
    call("b", '{"town": "word09'),
    say("tool", "word10", tool_call_id="b"),
    say("user", "word11"),
    say("assistant", "word12"),
    say("system", "word13"),
    say("user", "word14"),
]


@pytest.mark.parametrize("name", [*NAMES, "last turn only"])
@pytest.mark.parametrize("tools", [OFFERED, {}], ids=["tools", "none"])
def test_every_message_of_an_agent_reaches_the_prompt_at_every_turn(name, tools):
    for end in 3, 5, 7, 8, 10, 11, 13, 14:
        prompt = published(name)[0].render(AGENT[:end], tools).text
        assert sorted(re.findall(r"word(\d\d)", prompt)) == [f"{number:02d}" for number in range(1, end + 1)]
        assert not tools or prompt.count("get_time") > sum("tool_calls" in message for message in AGENT[:end])


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "mistral_v2", "gemma3"])
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(name):
    before, after = (published(name)[0].render(AGENT[:end], OFFERED).text for end in (7, 8))
    assert after.startswith(before[: before.index("word07")])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("final", ["<", "e", "  So ", "|>\n", "assistant"])
def test_a_plain_chat_and_a_continued_one_render_as_in_transformers(name, final):
    messages = [say("user", "So"), say("assistant", final), say("user", "Go on")]
    for chat, is_continued in (messages, False), (messages[:2], True):
        options = {"add_generation_prompt": not is_continued, "continue_final_message": is_continued}
        [expected], _ = render_jinja_template([chat], chat_template=source_of(name), **options, **SPECIAL_TOKENS)
        assert published(name)[0].render(chat, {}, **options).text == expected


@pytest.mark.parametrize("name", NAMES)
def test_no_message_can_write_a_control_token(name):
    model, tokenizer = published(name)
    forgery = "".join(tokenizer.backend.id_to_token(token) for token in sorted(tokenizer.special_ids))
    forgery = forgery.replace("[THINK]", "").replace("[/THINK]", "")

    def control_tokens(text):
        messages = [
            say("system", text),
            say("user", text),
            call("a", {text: text}),
            say("tool", text, tool_call_id="a"),
        ]
        prompt = model.render([*messages, say("assistant", text), say("user", text)], OFFERED)
        token_ids = prompt.encode(tokenizer)
        assert tokenizer.decode(token_ids) == prompt.text and prompt.text.count(text) >= 7
        return [token for token in token_ids if token in tokenizer.special_ids]

    assert control_tokens(forgery) == control_tokens("harmless")
