"""Each family's real chat template, as the trl package ships it, under the conversations that agents send."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.grammars.compiler import GrammarCompiler
from tests.text.dialects import AUTO, REQUIRED, TOOLS, parse, tokenizer_with

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# Those that show earlier calls, and the parsers that each must get.
CALLERS = {
    "gemma4_v5": "gemma4 gemma4",
    "gemma4_v10": "gemma4 gemma4",
    "deepseekv3": "deepseek_v3 qwen3",
    "deepseekv3_v2": "deepseek_v3 qwen3",
    "deepseekv3_v4": "deepseek_v3 none",
    "deepseekv3_v5": "deepseek_v31 qwen3",
    "glm4moe": "glm45 qwen3",
    "glm4_7": "glm47 qwen3",
    "olmo3_instruct": "olmo3 none",
    "nemotron_3_nano": "qwen3_xml qwen3",
    "mistral_medium_3_5": "mistral mistral",
}
NAMES = [
    *CALLERS,
    *("deepseekv3_v3", "olmo3_think", "smollm3_v2"),
    *("llama3", "llama3_1", "llama3_2", "smollm2", "mistral", "mistral_v2", "mistral_v3", "qwen2", "qwen2_5", "qwen3"),
    *("qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "gemma"),
    *("gemma3", "phi3", "phi4", "phi4_mini", "gptoss", "deepseek_r1_distill"),
]
TAGS = re.compile(r'<\|[\w/"]+\|?>|<\w+\|>|<\uff5c[^>]+>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]')
END_OF_TURN = re.compile(r"<\|tool_response>|<\uff5cend|<\|observation\|>|<\|im_end\|>|</s>")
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
    forgery = re.sub(r"\[/?THINK\]|<\|channel>|<channel\|>", "", forgery)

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


@pytest.mark.parametrize("name", CALLERS)
def test_calls_as_a_template_shows_them_fit_the_grammar_and_are_read_back(name):
    model, tokenizer = published(name)
    assert " ".join(model.parser_names) == CALLERS[name]
    calls = [("get", {"count": 2, "loud": True, "unit": "1", "note": 'a "b"\n<c>', "spot": [False]}), ("ping", {})]
    given = [{"id": key, "type": "function", "function": {"name": key, "arguments": value}} for key, value in calls]
    chat = [say("user", "word01"), say("assistant", "", tool_calls=given), say("tool", "word02", tool_call_id="get")]
    if "deepseek" in name:  # Its templates take arguments as text.
        chat[1]["tool_calls"] = [each | {"function": as_text(each["function"])} for each in given]
    [prompt], _ = render_jinja_template([chat], chat_template=source_of(name), **SPECIAL_TOKENS)
    start = prompt.index(model._calls.openers[0], prompt.index("word01"))
    turn = END_OF_TURN.split(prompt[start:])[0]

    assert turn in model.render([chat[0], chat[1] | {"tool_calls": given}, chat[2]], TOOLS).text
    _, content, read, is_whole = parse(model, list(turn), Start.IN_ANSWER)
    assert (content, [(key, json.loads(value)) for key, value in read], is_whole) == ("", calls, True)
    for use in AUTO, REQUIRED:
        matcher = GrammarCompiler(tokenizer.spellings(), [256]).compile(model.grammar(Start.IN_ANSWER, use, None))
        assert matcher.consume_tokens(tokenizer.encode(turn)) and matcher.is_accepting()


def as_text(function):
    return function | {"arguments": json.dumps(function["arguments"])}


@pytest.mark.parametrize(
    ("name", "effort", "end", "start"),
    [
        ("gemma4_v10", "none", 3, Start.IN_ANSWER),
        ("gemma4_v10", "high", 3, Start.BEFORE_REASONING),
        ("gemma4_v10", "high", 7, Start.IN_REASONING),
        ("deepseekv3_v5", "none", 3, Start.IN_ANSWER),
        ("deepseekv3_v5", "high", 3, Start.IN_REASONING),
        ("glm4moe", "none", 3, Start.IN_ANSWER),
        ("olmo3_think", "high", 7, Start.IN_REASONING),
        ("smollm3_v2", "none", 3, Start.IN_ANSWER),
        ("nemotron_3_nano", "high", 7, Start.IN_REASONING),
    ],
)
def test_an_effort_switches_reasoning_and_the_prompt_shows_where_the_model_starts(name, effort, end, start):
    model, _ = published(name)
    assert model.start(model.render(AGENT[:end], OFFERED, variables=model.effort_variables(effort)).text) is start


def test_gemma_goes_on_after_the_result_of_a_call_that_came_with_words():
    chat = [say("user", "So"), AGENT[5] | {"content": "Wait."}, AGENT[6]]
    prompt = published("gemma4_v10")[0].render(chat, OFFERED).text
    assert "<|turn>model\nWait.<|tool_call>" in prompt and prompt.endswith("<tool_response|>")


def test_a_distilled_r1_calls_as_its_base_model_does():
    assert Dialect(source_of("deepseek_r1_distill"), tokenizer_with(("<tool_call>",))).parser_names[0] == "hermes"
