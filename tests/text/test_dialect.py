import json
import typing

import pytest
from transformers import AutoTokenizer

from jaxserve import StartupError
from jaxserve.config import ServerArgs, alternatives
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.stops import StopStrings
from jaxserve.text.tokenizer import Tokenizer
from tests.text.dialects import AUTO, FAMILIES, TOOLS, TURNS, deepseek, dialect, tokenizer_with

PING = {"ping": TOOLS["ping"]}
QUESTION = {"role": "user", "content": "Time?"}
HISTORY = [
    QUESTION,
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm.",
        "tool_calls": [
            {"id": "call_a", "function": {"name": "get_time", "arguments": '{"town": "Oslo"}'}},
            {"id": "call_b", "function": {"name": "ping", "arguments": ""}},
        ],
    },
    {"role": "tool", "tool_call_id": "call_b", "content": "pong"},
    {"role": "tool", "tool_call_id": "call_a", "content": [{"type": "text", "text": "09:30"}]},
]


def render(model, messages, tools=None):
    return model.render(messages, tools or {}).text


def test_the_parsers_are_found_from_the_template_or_else_the_vocabulary():
    assert {family: " ".join(dialect(family).parser_names) for family in FAMILIES} == {
        "plain": "json none",
        "hermes": "hermes qwen3",
        "xml": "qwen3_xml qwen3",
        "llama": "llama3_json none",
        "mistral": "mistral none",
        "mistral-args": "mistral mistral",
        "phi": "phi4_mini_json none",
        "glm": "glm4 none",
        "harmony": "openai openai_gptoss",
        "gemma4": "gemma4 gemma4",
        "deepseek3": "deepseek_v3 qwen3",
        "deepseek3.1": "deepseek_v31 qwen3",
        "kimi": "kimi_k2 qwen3",
        "glm4.5": "glm45 qwen3",
        "glm4.7": "glm47 qwen3",
        "minimax": "minimax_m2 qwen3",
        "granite": "granite granite",
        "olmo3": "olmo3 qwen3",
        "nemotron": "nemotron_json qwen3",
    }


def test_every_name_that_the_flags_take_overrides_the_detection():
    for place, flag in enumerate(["tool_call_parser", "reasoning_parser"]):
        for name in typing.get_args(alternatives(ServerArgs.__annotations__[flag])[0]):
            names = (None, name) if place else (name, None)
            assert Dialect("<tool_call> </think>", tokenizer_with(()), *names).parser_names[place] == name
    with pytest.raises(StartupError, match="gpt-oss"):
        Dialect("", tokenizer_with(()), "hermes", "openai_gptoss")


def test_a_template_that_reads_tools_gets_them_as_they_were_sent():
    assert render(dialect("hermes"), [QUESTION], PING) == json.dumps([PING["ping"].description]) + json.dumps(
        [QUESTION]
    )


@pytest.mark.parametrize(
    ("family", "shown", "expected"),
    [("phi", "m.tools", '[{"name": "ping"}]'), ("glm", "m.tools[0].function.name if m.tools", "ping")],
)
def test_a_template_that_looks_for_tools_in_a_message_finds_them_there(family, shown, expected):
    model = dialect(family, TURNS.replace("{% endfor", "{{ " + shown + " }}{% endfor"))
    assert render(model, [QUESTION], PING) == f"(system){expected}(user)Time?"


def test_a_template_that_knows_no_tools_gets_them_and_the_history_as_text():
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY, {"role": "user", "content": "So?"}]
    system, turns = render(dialect("plain", TURNS), messages, PING).split("(user)", 1)
    assert system.startswith("(system)Be brief.\n\n") and '{"name": "ping"}' in system
    assert turns == (
        'Time?(assistant){"name": "get_time", "arguments": {"town": "Oslo"}}\n{"name": "ping", "arguments": {}}'
        "(user)The result of ping: pong\n\nThe result of get_time: 09:30\n\nSo?"
    )


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_message():
    model = dialect("plain", "{{ raise_exception('No') if messages[0].role == 'system' }}" + TURNS)
    prompt = render(model, [QUESTION], PING)
    assert prompt.startswith("(user)") and prompt.endswith("\n\nTime?") and "ping" in prompt


@pytest.mark.parametrize("family", ["llama", "harmony"])
def test_parallel_calls_are_spread_over_turns_for_a_template_that_takes_one_at_a_time(family):
    turns = json.loads(render(dialect(family), HISTORY))[1:]
    told = [turn["content"] or [call["id"] for call in turn["tool_calls"]] for turn in turns]
    assert told == [["call_a"], "09:30", ["call_b"], "pong"]
    assert turns[0]["thinking" if family == "harmony" else "reasoning_content"] == "Hm."


def test_mistral_gets_matching_ids_of_nine_letters():
    _, asked, *results = json.loads(render(dialect("mistral"), HISTORY))
    ids = [call["id"] for call in asked["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results[::-1]]
    assert len(set(ids)) == 2 and all(len(name) == 9 and name.isalnum() for name in ids)


def test_kimi_gets_ids_that_name_each_function_and_count_through_the_conversation():
    _, *turns = json.loads(render(dialect("kimi"), [*HISTORY, *HISTORY[1:]]))
    ids = [turn.get("tool_call_id") or [call["id"] for call in turn["tool_calls"]] for turn in turns]
    first, second = (["functions.get_time:0", "functions.ping:1"], ["functions.get_time:2", "functions.ping:3"])
    assert ids == [first, *first[::-1], second, *second[::-1]]


def test_granite_gets_its_calls_as_its_own_words_and_results_in_their_role():
    prompt = render(dialect("granite", TURNS), HISTORY)
    assert prompt.startswith('(user)Time?(assistant)<|tool_call|>[{"name": "get_time"')
    assert prompt.endswith("}](tool)pong(tool)09:30")


def test_a_token_in_bars_marks_a_turn_even_if_it_is_not_called_special():
    turn = deepseek("<|User|>")
    tokenizer = tokenizer_with((turn,), special=False)
    model = Dialect("{% for m in messages %}" + turn + "{{ m.content }}{% endfor %}", tokenizer)
    prompt = model.render([{"role": role, "content": turn} for role in ("system", "user", "assistant")], {})
    assert prompt.encode(tokenizer).count(*tokenizer.encode(turn)) == 3


def test_glm_gets_a_turn_for_each_call_and_results_as_observations():
    prompt = render(dialect("glm", TURNS.replace("){{", "){{ m.metadata }} {{")), HISTORY)
    assert prompt == (
        '(user) Time?(assistant)get_time {"town": "Oslo"}(assistant)ping {}(observation) pong(observation) 09:30'
    )


@pytest.mark.parametrize(
    ("prompt", "continued", "start"),
    [
        ("(user)<think>(assistant)", None, Start.BEFORE_REASONING),
        ("(assistant)<think>\n", None, Start.IN_REASONING),
        ("(assistant)<think>\n\n</think>\n\n", None, Start.IN_ANSWER),
        ("(assistant)<think>So", "<think>So", Start.IN_REASONING),
        ("(assistant)So", "So", Start.IN_ANSWER),
    ],
)
def test_the_prompts_end_tells_whether_the_model_is_reasoning(prompt, continued, start):
    assert dialect("hermes").start(prompt, continued) is start


def test_reasoning_effort_goes_to_whichever_setting_the_template_has():
    assert dialect("harmony", "{{ reasoning_effort }}").effort_variables("low") == {"reasoning_effort": "low"}
    assert dialect("hermes", "{{ enable_thinking }}").effort_variables("none") == {"enable_thinking": False}
    assert dialect("deepseek3.1", "{{ thinking }}").effort_variables("high") == {"thinking": True}
    assert dialect("granite", "{{ thinking }}").effort_budget("none") is None  # Its tags are not tokens.
    assert dialect("harmony", "{{ reasoning_effort }}").effort_budget("low") is None
    assert [dialect("hermes").effort_budget(effort) for effort in ("none", "low", "high")] == [0, 2048, None]


def test_a_template_that_needs_descriptions_gets_empty_ones():
    source = """{% for t in tools %}{{ t.function.name + t.function.description }}
{% for p in t.function.parameters.properties.values() %}{{ p.description + '!' }}{% endfor %}{% endfor %}"""
    assert render(dialect("hermes", source), [QUESTION], PING | {"get_time": TOOLS["get_time"]}) == "ping\nget_time\n!"


def test_a_template_named_tool_use_serves_the_chats_that_have_tools(tiny_model, tmp_path):
    saved = AutoTokenizer.from_pretrained(tiny_model)
    saved.chat_template = {"default": TURNS, "tool_use": "<tool_call>{{ tools[0].function.name }}" + TURNS}
    saved.save_pretrained(tmp_path)
    model = Dialect.of(Tokenizer(ModelFiles(str(tmp_path))), None)
    assert (render(model, [QUESTION]), render(model, [QUESTION], PING)) == ("(user)Time?", "<tool_call>ping(user)Time?")
    assert model.parser_names[0] == "hermes"


@pytest.mark.parametrize(
    ("family", "start", "thought"),
    [
        ("hermes", Start.BEFORE_REASONING, "\n<think>\nSTOP.\n</think>\n\n"),
        ("hermes", Start.BEFORE_REASONING, ""),
        ("hermes", Start.IN_REASONING, "STOP.</think>"),
        ("gemma4", Start.BEFORE_REASONING, "<|channel>thought\nSTOP.\n<channel|>"),
        ("harmony", Start.BEFORE_REASONING, "<|channel|>analysis<|message|>STOP<|end|><|channel|>final<|message|>"),
    ],
)
def test_a_stop_string_fires_in_the_answer_and_not_in_the_reasoning(family, start, thought):
    text = f"{thought}So. STOP now"
    for pieces in [text], list(text):
        stops = dialect(family).output_rules(start, None).stop_matcher(StopStrings(["STOP", "\n"]), include_stop=False)
        passed = ""
        for piece in pieces:
            passed += "" if stops.matched else stops.add(piece)
        assert (passed + stops.flush(), stops.matched) == (f"{thought}So. ", "STOP")


def test_reasoning_that_is_cut_off_passes_a_stop_matcher_whole():
    rules = dialect("hermes").output_rules(Start.IN_REASONING, None)
    stops = rules.stop_matcher(StopStrings(["a"]), include_stop=False)
    assert (stops.add("a </thi"), stops.flush(), stops.matched) == ("a ", "</thi", None)


def test_only_the_special_tokens_that_are_markers_reach_the_parser():
    tokenizer = tokenizer_with(tuple(FAMILIES["llama"][1]))
    tokens = tokenizer.encode("<|python_tag|>é<|eom_id|><") + tokenizer.encode("eos>")
    rules = dialect("llama").output_rules(Start.IN_ANSWER, AUTO)
    detokenizer = rules.detokenizer(tokenizer, [0], skip_special_tokens=True)
    assert "".join(map(detokenizer.add, tokens)) == "<|python_tag|>é<eos>"
    assert not dialect("llama").output_rules(Start.IN_ANSWER, None).marker_ids
    assert dialect("llama").stop_ids() == tokenizer.encode("<|eom_id|>")


def test_llm_chat_shows_the_model_its_tools(tiny_llm):
    [output] = tiny_llm.chat([QUESTION], tools=[PING["ping"].description], use_tqdm=False)
    assert '{"name": "ping"}' in output.prompt
