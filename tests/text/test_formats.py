import json
import random
import re
from collections import Counter
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve import InvalidRequestError, StructuredOutputsParams
from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.grammars.compiler import GrammarCompiler
from jaxserve.text.grammars.constraints import to_lark
from jaxserve.text.tools import MAX_TOOLS, ToolUse, read_tools
from tests.text.dialects import AUTO, FAMILIES, REQUIRED, TOOLS, deepseek, dialect, function, parse, tokenizer_with

BEFORE, INSIDE, AFTER = Start
EOS = 256
KEYWORDS = "type", "enum", "const", "$ref", "anyOf", "properties", "required", "items", "minItems", "a"
OSLO, PING = ("get_time", '{"town": "Oslo"}'), ("ping", "{}")
TRICKY = r'{"town": "a \"}\" </tool_call> \\"}'
CALL = '{"name": "get_time", "arguments": {"town": "Oslo"}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
XML_CALL = "<tool_call>\n<function=get_time>\n<parameter=town>\nOslo\n</parameter>\n</function>\n</tool_call>"
OPEN_PARAMETERS = "<tool_call>\n<function=get>\n<parameter=note>\na\n\n<parameter=count>\n2\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{"town": "Oslo"}'
GEMMA_CALL = '<|tool_call>call:get_time{town:<|"|>Oslo<|"|>}<tool_call|>'
GEMMA_NESTED = '<|tool_call>call:new{a b:[-1.5e3,{c:null}],d:<|"|>"}:\\<b>\n<|"|>,"e": true}<tool_call|>'
NESTED = "new", r'{"a b": [-1.5e3, {"c": null}], "d": "\"}:\\<b>\n", "e": true}'
FENCED_CALL = f"<|tool_call_begin|>function<|tool_sep|>get_time\n```json\n{OSLO[1]}\n```<|tool_call_end|>"
DEEPSEEK_CALLS = deepseek(f"<|tool_calls_begin|>{FENCED_CALL}\n{FENCED_CALL}<|tool_calls_end|>")
DEEPSEEK_31_CALL = deepseek(
    f"<|tool_calls_begin|><|tool_call_begin|>get_time<|tool_sep|>{OSLO[1]}<|tool_call_end|><|tool_calls_end|>"
)
KIMI_CALL = f"<|tool_call_begin|>functions.get_time:12<|tool_call_argument_begin|>{OSLO[1]}<|tool_call_end|>"
KIMI_CALLS = f"<|tool_calls_section_begin|>{KIMI_CALL}{KIMI_CALL}<|tool_calls_section_end|>"
GLM_CALL = "<tool_call>get_time\n<arg_key>town</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
INVOKE = '<invoke name="get_time">\n<parameter name="town">Oslo</parameter>\n</invoke>\n'
MINIMAX_CALLS = f"<minimax:tool_call>\n{INVOKE}{INVOKE}</minimax:tool_call>"

# A family, what its model writes, and the reasoning, content and calls in that.
EXAMPLES = [
    ("plain", f'{CALL}\n{{"name": "ping", "arguments": {{}}}}', "", "", [OSLO, PING]),
    ("plain", f"Like so:\n```json\n[{CALL}]\n```\n", "", "Like so:", [OSLO]),
    ("hermes", f"<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{CALL}\n</tool_call>", "Hm.", "Wait.", [OSLO]),
    ("hermes", f'<tool_call>{CALL}</tool_call>\n<tool_call>{{"name": "ping"}}</tool_call>', "", "", [OSLO, PING]),
    ("hermes", '<tool_call>{"arguments": {"town":"Oslo"}, "name": "get_time"}</tool_call>', "", "", [OSLO]),
    ("hermes", r'<tool_call>{"name": "get_time", "arguments": "{\"town\": \"Oslo\"}"}', "", "", [OSLO]),
    ("hermes", f'<tool_call>{{"name": "new", "arguments": {TRICKY}}}</tool_call>Bye', "", "Bye", [("new", TRICKY)]),
    ("hermes", "<think>\n\n</think>\n\n a <think> b</think> ", "", " a <think> b</think> ", []),
    ("hermes", "<think>A <tool_call> may\n", "A <tool_call> may\n", "", []),
    ("hermes", f"<think>Hm.\n<tool_call>\n{CALL}\n</tool_call>", "Hm.", "", [OSLO]),
    ("hermes", f"<think>Hm <tool_call>{CALL}\n</think>Wait.", f"Hm <tool_call>{CALL}", "Wait.", []),
    ("xml", f"<think>Hm <tool_call> tags.\n\n{XML_CALL}\n{XML_CALL}", "Hm <tool_call> tags.", "", [OSLO, OSLO]),
    ("xml", XML_CALL.replace("</parameter>\n", ""), "", "", [OSLO]),
    ("xml", OPEN_PARAMETERS, "", "", [("get", '{"note": "a\\n", "count": 2}')]),
    ("mistral-args", "[THINK]Hm.[TOOL_CALLS]ping[ARGS]{}", "Hm.", "", [PING]),
    ("xml", f"Wait.\n\n{XML_CALL}\n<function=ping>\n</function>", "", "Wait.", [OSLO, PING]),
    ("xml", XML_CALL.replace("Oslo", '\n 1\n"2"\n'), "", "", [("get_time", r'{"town": "\n 1\n\"2\"\n"}')]),
    ("llama", LLAMA_CALL, "", "", [OSLO]),
    ("llama", f'<|python_tag|>{{"type": "function", {LLAMA_CALL[1:]}; {LLAMA_CALL}', "", "", [OSLO, OSLO]),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {CALL}]', "", "", [OSLO, OSLO]),
    ("mistral-args", f"[THINK]Hm.[/THINK][TOOL_CALLS]get_time[ARGS]{OSLO[1]}", "Hm.", "", [OSLO]),
    ("mistral-args", "So.[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]ping[ARGS]{}", "", "So.", [PING, PING]),
    ("phi", f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>", "", "", [OSLO, OSLO]),
    ("phi", f"functools[{CALL}]", "", "", [OSLO]),
    ("phi", f"[{CALL}]", "", "", [OSLO]),
    ("glm", f"get_time\n{OSLO[1]}<|assistant|>ping \n{{}}", "", "", [OSLO, PING]),
    ("glm", f"\nWait.<|assistant|>get_time\n{OSLO[1]}", "", "\nWait.", [OSLO]),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Noon.<|return|>", "Hm.", "Noon.", []),
    ("harmony", f"{ANALYSIS}{HARMONY_CALL}<|call|>", "Hm.", "", [OSLO]),
    ("harmony", f"{ANALYSIS} to=functions.ping<|channel|>commentary json<|message|>{{}}", "Hm.", "", [PING]),
    ("harmony", f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{HARMONY_CALL}", "", "So.", [OSLO]),
    ("gemma4", f"<|channel>thought\nHm.\n<channel|>Wait.{GEMMA_CALL}{GEMMA_CALL}", "Hm.", "Wait.", [OSLO, OSLO]),
    ("gemma4", f"<|channel>thought\nHm.{GEMMA_NESTED}<|tool_call>call:ping{{}}", "Hm.", "", [NESTED, PING]),
    ("deepseek3", f"<think>\nHm.\n</think>\nWait.{DEEPSEEK_CALLS}", "Hm.", "Wait.", [OSLO, OSLO]),
    ("deepseek3.1", DEEPSEEK_31_CALL, "", "", [OSLO]),
    ("kimi", f"Wait.{KIMI_CALLS}", "", "Wait.", [OSLO, OSLO]),
    ("kimi", f"<think>Hm.{KIMI_CALLS}", "Hm.", "", [OSLO, OSLO]),
    ("glm4.5", f"\n<think>Hm.</think>\nWait.\n{GLM_CALL}\n<tool_call>ping\n</tool_call>", "Hm.", "Wait.", [OSLO, PING]),
    ("glm4.5", GLM_CALL.replace("Oslo", "\n1 <b>\n"), "", "", [("get_time", r'{"town": "\n1 <b>\n"}')]),
    ("glm4.7", GLM_CALL.replace("\n", "") + "<tool_call>ping</tool_call>", "", "", [OSLO, PING]),
    ("minimax", f"<think>\nHm.\n</think>\n\nWait.\n{MINIMAX_CALLS}", "Hm.", "Wait.", [OSLO, OSLO]),
    ("granite", f"<|tool_call|>[{CALL}, {CALL}]", "", "", [OSLO, OSLO]),
    ("granite", "<think>Hm.</think><response>Wait.</response>", "Hm.", "Wait.", []),
    ("olmo3", '<function_calls>get_time(town="Oslo")\nping()</function_calls>', "", "", [OSLO, PING]),
    ("olmo3", "<function_calls>a.b(x=True, y=[None])", "", "", [("a.b", '{"x": true, "y": [null]}')]),
    ("olmo3", f"<think>Hm.</think>\n\n<function_calls>get_time(**{OSLO[1]})</function_calls>", "Hm.", "", [OSLO]),
    ("nemotron", f"<think>\nHm.\n</think>\n\n<TOOLCALL>[{CALL}, {CALL}]</TOOLCALL>\n", "Hm.", "", [OSLO, OSLO]),
]
NOT_CALLS = [
    ("plain", ' {"name": "Ada", "arguments": {}} '),
    ("plain", 'See:\n```json\n{"name": "ping"}\n```'),
    ("hermes", "Use \n<tool_call> tags, <tool_call>{name: 1}</tool_call> or <tool_"),
    ("xml", "<tool_call>\n<function=two words>"),
    ("llama", '<|python_tag|>search.call(query="x")'),
    ("mistral", "[TOOL_CALLS] [1] [TOOL_CALLS]ping me"),
    ("phi", "import functools\nfunctools[0]"),
    ("glm", "ping\nis a command"),
    ("harmony", "No header"),
    ("gemma4", "call:ping{} <|tool_call>call:ping me<tool_call|>"),
    ("deepseek3", deepseek("<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>ping\n```sh")),
    ("kimi", "<|tool_calls_section_begin|><|tool_call_begin|>functions.ping:0<|tool_call_end|>"),
    ("glm4.5", "Use <tool_call>ping like so"),
    ("minimax", '<invoke name="ping"></invoke> <minimax:tool_call> tags'),
    ("olmo3", "ping() in <function_calls> tags (so)"),
]


@pytest.mark.parametrize(("family", "text", "reasoning", "content", "calls"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_familys_text_parses_whole_and_letter_by_letter(family, text, reasoning, content, calls):
    for pieces in [text], list(text):
        assert parse(dialect(family), pieces, BEFORE) == (reasoning, content, calls, bool(calls))


@pytest.mark.parametrize(("family", "text"), NOT_CALLS, ids=range(len(NOT_CALLS)))
def test_what_only_looks_like_a_call_stays_content(family, text):
    assert parse(dialect(family), list(text), BEFORE) == ("", text, [], False)


@st.composite
def garbled(draw):
    """An example with parts dropped, moved and repeated."""
    family = draw(st.sampled_from(list(FAMILIES)))
    texts = [text for name, text, *_ in EXAMPLES + NOT_CALLS if name == family]
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(0, 3))):
        other, spans = draw(st.sampled_from(texts)), st.integers(0, 120)
        place, start = draw(spans), draw(spans)
        text = text[:place] + other[start : start + draw(spans) // 3] + text[place + draw(spans) // 8 :]
    return family, text


@settings(max_examples=400)
@given(garbled(), st.sampled_from(Start), st.sampled_from([AUTO, AUTO, None]), st.lists(st.integers(0, 200)))
def test_however_the_text_is_cut_it_parses_to_the_same_result(example, start, use, cuts):
    (family, text), edges = example, [0, *sorted(cuts), None]
    whole = parse(dialect(family), [text], start, use)
    assert parse(dialect(family), [text[a:b] for a, b in pairwise(edges)], start, use) == whole
    assert parse(dialect(family), [*text, ""], start, use) == whole


def test_a_turn_that_is_cut_off_anywhere_keeps_every_word():
    for family, text, *_ in EXAMPLES:
        for end in range(len(text)):
            reasoning, content, calls, _ = parse(dialect(family), [text[:end]], BEFORE)
            words = re.compile('Hm|Wait|Osl|get_t|ping|town(?=[">])')
            assert Counter(words.findall(text[:end])) <= Counter(words.findall(f"{reasoning} {content} {calls}"))


def test_a_call_that_never_closes_keeps_its_arguments_and_is_not_whole():
    text = '<tool_call>{"name": "ping", "arguments": {"a": [1}\n</tool_call>Bye'
    assert parse(dialect("hermes"), [text], AFTER) == ("", "Bye", [("ping", '{"a": [1}\n')], False)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_before_their_call_ends(family):
    model = dialect(family)
    text = model._calls.write([("get_time", {"town": "Oslo"})])
    [call] = model.parser(BEFORE, AUTO).add(text[: text.index("Oslo") + 2], is_last=False).calls
    assert (call.name, call.arguments) == ("get_time", '{"town": "Os')


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("count", "3", 3), ("count", "three", "three"), ("count", "NaN", "NaN"), ("loud", "True", True)],
        *[("unit", "1", "1"), ("note", "null", None), ("note", "12", "12"), ("note", '"a"', '"a"')],
        *[("spot", "[true]", [True]), ("unknown", '{"a": 1}', {"a": 1})],
        *[("spot", "['a', True]", ["a", True]), ("unknown", "{'a': None}", {"a": None}), ("spot", "[a]", "[a]")],
        *[("note", "['a']", "['a']"), ("spot", "{1, 2}", "{1, 2}"), ("spot", "[1e999,]", "[1e999,]")],
    ],
)
def test_an_xml_parameter_takes_its_type_from_the_schema(key, text, value):
    text = f"<tool_call>\n<function=get>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = parse(dialect("xml"), [text], AFTER)[2]
    assert arguments == json.dumps({key: value})


def allowed_by(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()


class Enforced:
    """A family's grammar over a vocabulary in which its markers are special tokens, plain ones, or no tokens."""

    def __init__(self, family, start, use, constraint=None, markers="special"):
        names = tuple(FAMILIES[family][1]) if markers != "text" else ()
        self.tokenizer = tokenizer_with(names, special=markers == "special")
        self.model = Dialect(FAMILIES[family][0], self.tokenizer, *dialect(family).parser_names)
        lark = self.model.grammar(start, use, constraint and to_lark(StructuredOutputsParams(**constraint)))
        self._start, self._use = start, use
        self._matcher = GrammarCompiler(self.tokenizer.spellings(), [EOS]).compile(lark)

    def accepts(self, text):
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def random_turn(self, rng):
        """Parses a random text of the grammar, as the detokeniser gives it. Free text is kept short."""
        matcher, text = self._matcher.deep_copy(), ""
        rules = self.model.output_rules(self._start, self._use)
        detokenizer = rules.detokenizer(self.tokenizer, [0], skip_special_tokens=True)
        while True:
            allowed = allowed_by(matcher)
            assert allowed and not matcher.is_error(), text
            if len(allowed) > 90 and rng.random() < 0.3:
                for ending in (
                    "</think>",
                    "[/THINK]",
                    "<|end|>",
                    "<channel|>",
                    "</arg_value>",
                    '<|"|>',
                    '"',
                    "</parameter>",
                ):
                    trial, tokens = matcher.deep_copy(), self.tokenizer.encode(ending)
                    if trial.consume_tokens(tokens) and allowed_by(trial) != allowed:
                        break
            else:
                tokens = [rng.choice([token for token in allowed if token >= EOS or token < 94] or allowed)]
            if tokens == [EOS]:
                return parse(self.model, [text], self._start, self._use)
            assert matcher.consume_tokens(tokens), text
            text += "".join(map(detokenizer.add, tokens))


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_required_calls_grammar_allows_parses_to_valid_calls(family, markers):
    enforced, rng = Enforced(family, BEFORE, REQUIRED, markers=markers), random.Random(0)
    for _ in range(6):
        _, content, calls, is_whole = enforced.random_turn(rng)
        assert (content, is_whole) == ("", True)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), TOOLS[name].parameters)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_is_enforced_in_the_models_own_format(family):
    write, several = dialect(family)._calls.write, Enforced(family, BEFORE, REQUIRED)
    one = Enforced(family, BEFORE, ToolUse(tools={"get": TOOLS["get"]}, is_required=True, is_parallel=False))
    good = ("get", {"count": 2, "unit": "m", "note": "a\nb", "spot": [True]})
    assert one.accepts(write([good])) and not one.accepts(write([good, good]))
    assert several.accepts(write([good, ("ping", {})])) == (family != "harmony")
    for text in "Noon.", "", write([("ping", {})]), write([("get", {"count": 10})]), write([("get", {})]):
        assert not one.accepts(text)


def test_xml_calls_may_spell_a_boolean_as_python_does():
    text = dialect("xml")._calls.write([("get", {"count": 1, "loud": False})])
    assert Enforced("xml", AFTER, REQUIRED).accepts(text.replace("false", "False"))


@pytest.mark.parametrize("family", ["hermes", "xml", "gemma4", "glm4.5", "olmo3"])
@settings(max_examples=60)
@given(
    st.recursive(
        st.sampled_from(
            [None, True, False, 1, "", "#", "string", "integer", "array", "object", "#/properties/a", 'a\n>"\\']
        ),
        lambda part: st.lists(part, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), part),
        max_leaves=6,
    )
)
def test_a_tool_with_any_schema_at_all_has_its_calls_read_and_a_grammar_written(family, schema):
    use = ToolUse(tools=read_tools([function("f", {"a": schema})]), is_required=True)
    assert dialect(family).grammar(AFTER, use, None).startswith("start:")
    [(_, arguments)] = parse(dialect(family), [dialect(family)._calls.write([("f", {"a": 1})])], AFTER, use)[2]
    assert json.loads(arguments)["a"] in (1, "1")


def test_a_tool_whose_grammar_would_grow_without_bound_is_refused():
    tools = read_tools(
        [function("f", {f"p{place}": {"$ref": "#"} for place in range(60)} | {"a": {"const": "a" * 30_000}})]
    )
    with pytest.raises(InvalidRequestError, match="fewer or smaller"):
        dialect("xml").grammar(AFTER, ToolUse(tools=tools, is_required=True), None)


def answered(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "harmony" else text


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_schema_the_model_may_still_choose_to_call(family):
    write = dialect(family)._calls.write
    good, bad = write([("get_time", {"town": "Oslo"})]), write([("get_time", {})])
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
    either = Enforced(family, BEFORE, AUTO, {"json": schema})
    assert either.accepts(good) and either.accepts(answered(family, '{"name": "Ada"}'))
    assert not either.accepts(answered(family, "Noon.")) and not either.accepts(bad)


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_under_auto_text_is_free_and_a_call_once_opened_is_valid(family, markers):
    enforced, write = Enforced(family, BEFORE, AUTO, markers=markers), dialect(family)._calls.write
    for text in "Noon.", "get_time is {it}.", '{"name": "Ada"}', "[1, 2]", 'See:\n```json\n{"a": 1}\n```', "a < b", "":
        assert enforced.accepts(answered(family, text)), text
    good = ("get_time", {"town": "Oslo"})
    assert enforced.accepts(write([good]))
    assert enforced.accepts(write([good, ("ping", {})])) == (family != "harmony")
    for bad in ("get_time", {}), ("get_time", {"town": "Oslo", "more": 1}), ("get", {"count": 10}):
        assert not enforced.accepts(write([bad])) and not enforced.accepts(write([good, bad]))
    one = Enforced(family, BEFORE, ToolUse(tools=TOOLS, is_parallel=False), markers=markers)
    assert one.accepts(write([good])) and not one.accepts(write([good, good]))
    assert not one.accepts(write([good]) + " More.")


@settings(max_examples=300)
@given(garbled())
def test_whatever_the_grammar_for_auto_allows_has_only_valid_calls(example):
    family, text = example
    if under_auto(family).accepts(text):
        _, _, calls, is_whole = parse(dialect(family), [text], BEFORE)
        assert is_whole == bool(calls)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), TOOLS[name].parameters)


@cache
def under_auto(family):
    return Enforced(family, BEFORE, AUTO)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("plain", f"Like so:\n```json\n[{CALL}]\n```"),
        ("llama", f'<|python_tag|>{{"type": "function", {LLAMA_CALL[1:]}; {LLAMA_CALL}'),
        ("plain", f'{{"name": "get_times"}} or so:\n```json\n{CALL}\n```'),
        ("phi", f"functools[{CALL}]"),
        ("hermes", f"<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{CALL}\n</tool_call>\nDone."),
        ("hermes", f"<think>In <tool_call></tool_call> tags.\n<tool_call>\n{CALL}\n</tool_call>"),
        ("hermes", f"<think><tool_call>\n{CALL}\n</tool_call>\nOr not.</think>Noon."),
        ("xml", f"Wait.\n\n{XML_CALL.removeprefix('<tool_call>')}"),
        ("xml", f"<think>A <tool_call>\nthen.\n{XML_CALL}"),
        ("xml", XML_CALL.replace("</parameter>\n", "")),
        ("xml", XML_CALL.replace("<parameter=town>", "<parameter=town>\n</function>")),
        ("mistral-args", f"[THINK]Hm.[TOOL_CALLS]get_time[ARGS]{OSLO[1]}"),
        ("glm", f"Wait.<|assistant|>get_time\n{OSLO[1]}"),
        ("glm4.5", f"\n<think>Hm.</think>\nWait.\n{GLM_CALL}\n{GLM_CALL}"),
        ("gemma4", f"<|channel>thought\nHm.\n<channel|>{GEMMA_CALL}"),
        ("gemma4", f"<|channel>thought\nHm.{GEMMA_CALL}"),
        ("deepseek3", f"Wait.{DEEPSEEK_CALLS}"),
        ("kimi", f"<think>Hm.{KIMI_CALLS}"),
        ("minimax", f"<think>In <minimax:tool_call> tags.\n</think>\n\n{MINIMAX_CALLS}"),
        ("granite", f"[{CALL}]"),
        ("harmony", f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{HARMONY_CALL}"),
    ],
    ids=range(21),
)
def test_under_auto_a_call_is_held_to_its_schema_wherever_a_model_makes_it(family, text):
    enforced = Enforced(family, BEFORE, AUTO)
    assert enforced.accepts(text) and not enforced.accepts(text.replace("town", "city"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_most_tools_that_a_request_may_have_make_a_grammar(family):
    offered = [function(f"mcp__server__tool{n}", {f"key{n}": {"type": "string"}}) for n in range(MAX_TOOLS)]
    enforced = Enforced(family, BEFORE, ToolUse(tools=read_tools(offered)))
    assert enforced.accepts(dialect(family)._calls.write([("mcp__server__tool77", {"key77": "a"})]))


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"minLength": 1, "maxLength": 4}, ["a", "a\nb\n", "<b>"], ["", "abcde"]),
        ({"pattern": r"^wf_[a-z/]{2,}$"}, ["wf_a/b"], ["wf_a", "xwf_ab", "wf_ab\n"]),
        ({"maxLength": 2}, ["", "ab"], ["abc"]),
        ({"pattern": r"\d"}, ["a1\nb"], ["ab"]),
        ({"format": "uri", "maxLength": 10**6}, ["a"], []),
    ],
)
@pytest.mark.parametrize("family", ["xml", "glm4.5", "minimax", "gemma4"])
def test_a_string_with_bounds_stays_in_the_models_own_notation(family, bounds, good, bad):
    use = ToolUse(tools=read_tools([function("f", {"s": {"type": "string"} | bounds}, ["s"])]))
    enforced, write = Enforced(family, AFTER, use), dialect(family)._calls.write
    assert [text for text in good + bad if enforced.accepts(write([("f", {"s": text})]))] == good


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer"}}, "required": ["n"]}
# A parameter's schema, values that it takes, and values that it does not.
PARAMETERS = [
    ({"type": ["integer", "null"], "minimum": 2}, [2, None], [1, True]),
    ({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3}, [["a", "b"]], [[], [1], [""] * 4]),
    ({"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2}, [["a"] * 5], [["a"], ["a", "c"]]),
    ({"type": "object", "additionalProperties": {"type": "number"}}, [{}, {"a": 1, "b": -0.5}], [{"a": "1"}]),
    ({"type": "object"}, [{"a": {"b": [1, "c", None, []]}}], [[]]),
    ({"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/node"}}, {"type": "null"}]}, [[{"n": 1}], None], [[{}]]),
    ({}, ["a", 1, [{"b": "c"}]], []),
]


@pytest.mark.parametrize("family", ["gemma4", "glm4.5", "minimax", "olmo3"])
def test_nested_arguments_in_any_order_are_held_to_their_schemas(family):
    properties = {f"p{place}": schema for place, (schema, _, _) in enumerate(PARAMETERS)}
    tool = function("f", properties | {"z": {"const": 0}}, ["z"], **{"$defs": {"node": NODE}})
    use = ToolUse(tools=read_tools([tool, function("any", {}, additionalProperties=True)]), is_required=True)
    enforced, write = Enforced(family, AFTER, use), dialect(family)._calls.write
    for key, (_, good, bad) in zip(properties, PARAMETERS, strict=True):
        for value in good:
            for call in ("f", {key: value, "z": 0}), ("f", {"z": 0, key: value}), ("any", {key: value}):
                assert enforced.accepts(write([call])), call
                [(name, arguments)] = parse(enforced.model, [write([call])], AFTER, use)[2]
                assert (name, json.loads(arguments)) == call
            assert not enforced.accepts(write([("f", {key: value})]))
        assert not [value for value in bad if enforced.accepts(write([("f", {key: value, "z": 0})]))]
    assert not enforced.accepts(write([("f", {"z": 0, "y": 0})]).replace("y", "z"))


@pytest.mark.parametrize("family", ["xml", "gemma4", "glm4.5", "minimax", "olmo3"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "string"}, "b": {"not": {}}}, "required": ["a"]},
        {"properties": {'a"<:': {"type": "boolean"}}, "required": ['a"<:']},
        {"anyOf": [function("f", {key: {"const": "x"}}, [key])["function"]["parameters"] for key in "ab"]},
    ],
    ids=["a key that never occurs", "an odd key", "a union"],
)
def test_what_a_notation_cannot_be_held_to_is_enforced_as_json(family, parameters):
    parameters = parameters | {"additionalProperties": False} if "properties" in parameters else parameters
    use = ToolUse(tools=read_tools([{"function": {"name": "f", "parameters": parameters}}]), is_required=True)
    _, content, calls, is_whole = Enforced(family, AFTER, use).random_turn(random.Random(0))
    assert (content, is_whole) == ("", True)
    for _, arguments in calls:
        jsonschema.validate(json.loads(arguments), parameters)


@pytest.mark.parametrize(
    ("family", "text"),
    [("xml", f"{XML_CALL}\n"), ("glm4.5", f"\n{GLM_CALL}"), ("glm4.5", f"\n<think>Hm.</think>\n{GLM_CALL}")],
    ids=range(3),
)
def test_the_newlines_that_templates_put_around_required_calls_are_allowed(family, text):
    assert Enforced(family, BEFORE, REQUIRED).accepts(text)


@pytest.mark.parametrize(
    ("parser", "text", "reasoning", "content"),
    [
        ("minimax_m2_append_think", "<think>\nHm.\n</think>\n\nNoon.", "", "<think>\nHm.\n</think>\n\nNoon."),
        ("granite", "Here is my thought process:\nHm.\n\nHere is my response:\nNoon.", "Hm.", "Noon."),
    ],
)
def test_reasoning_may_stay_in_the_content_or_be_marked_by_phrases(parser, text, reasoning, content):
    model = Dialect("", tokenizer_with(()), None, parser)
    assert parse(model, list(text), BEFORE)[:2] == (reasoning, content)


def test_xml_parameters_come_in_any_order_but_once_each():
    enforced = Enforced("xml", AFTER, AUTO)
    assert enforced.accepts(OPEN_PARAMETERS)
    assert not enforced.accepts(OPEN_PARAMETERS.replace("note>\na", "count>\n1"))
    assert not enforced.accepts(OPEN_PARAMETERS.replace("<parameter=count>\n2\n", ""))


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize(
    ("family", "start", "thought"),
    [
        ("hermes", BEFORE, "<think>\nHm, no.\n</think>\n\n"),
        ("hermes", INSIDE, "Hm, no.</think>"),
        ("hermes", AFTER, ""),
        ("mistral-args", BEFORE, "[THINK]Hm, no.[/THINK]"),
        ("gemma4", BEFORE, "<|channel>thought\nHm, no.\n<channel|>"),
        ("harmony", BEFORE, f"{ANALYSIS}<|channel|>final<|message|>"),
    ],
)
def test_a_constraint_binds_only_after_the_reasoning(family, start, thought, markers):
    enforced = Enforced(family, start, None, {"grammar": 'start: rule0 "s"  // }\nrule0: "ye"\n%ignore "_"'}, markers)
    assert enforced.accepts(f"{thought}yes") and enforced.accepts(f"{thought}ye_s")
    assert not enforced.accepts(f"{thought}no") and not enforced.accepts(thought)
    assert parse(enforced.model, [f"{thought}yes"], start, None)[1] == "yes"
