"""Stand-ins for each family's checkpoint: a small template with the family's habits, and its markers as tokens."""

import re
from functools import cache

from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from jaxserve.text.dialect import Dialect
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools import ToolUse, read_tools

TURNS = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
KNOWS_TOOLS = "{{ tools | tojson if tools }}{{ messages | tojson }}"
HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
THINK = ["<think>", "</think>"]
GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"]
GLM = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"]
KIMI = [f"<|tool_{name}_{edge}|>" for name in ("calls_section", "call") for edge in ("begin", "end")]


def deepseek(text):
    """DeepSeek's own bars and spaces, which look too like these to be written here."""
    return re.sub(r"<\|.*?\|>", lambda token: token[0].replace("|", "\uff5c").replace("_", "\u2581"), text)


DEEPSEEK = [deepseek(f"<|tool_{name}|>") for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")]
# What the template mentions, and the markers in the vocabulary.
FAMILIES = {
    "plain": ("", []),
    "hermes": ("<tool_call> </think>", ["<tool_call>", "</tool_call>", *THINK]),
    "xml": ("<tool_call> <parameter= </think>", ["<tool_call>", "</tool_call>", *THINK]),
    "llama": ("", ["<|python_tag|>", "<|eom_id|>"]),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "mistral-args": ("[TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]),
    "phi": ("", ["<|tool_call|>", "<|/tool_call|>"]),
    "glm": ("<|observation|>", ["<|assistant|>", "<|observation|>"]),
    "harmony": ("<|channel|>", HARMONY),
    "gemma4": ("<|tool_call> <channel|>", GEMMA),
    "deepseek3": (f"{DEEPSEEK[0]} ```json </think>", [*DEEPSEEK, *THINK]),
    "deepseek3.1": (f"{DEEPSEEK[0]} </think>", [*DEEPSEEK, *THINK]),
    "kimi": ("", [*KIMI, "<|tool_call_argument_begin|>", *THINK]),
    "glm4.5": ("<tool_call> <arg_key> </think>", [*GLM, *THINK]),
    "glm4.7": ("<tool_call> </arg_key><arg_value> </think>", [*GLM, *THINK]),
    "minimax": ("<minimax:tool_call> </think>", ["<minimax:tool_call>", "</minimax:tool_call>", *THINK]),
    "granite": ("<|start_of_role|> <|tool_call|> <think></think> <response></response>", ["<|tool_call|>"]),
    "olmo3": ("<function_calls> <think>", ["<function_calls>", "</function_calls>"]),
    "nemotron": ("<TOOLCALL> </think>", ["[TOOL_CALLS]"]),
}


def function(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = read_tools(
    [
        function("get_time", {"town": {"type": "string"}}, ["town"]),
        function(
            "get",
            {
                "count": {"type": "integer", "minimum": 1, "maximum": 9},
                "loud": {"type": "boolean"},
                "unit": {"enum": ["1", "m"]},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                "spot": {"$ref": "#/$defs/spot"},
            },
            ["count"],
            **{"$defs": {"spot": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}},
        ),
        function("code", {"id": {"type": "string", "pattern": "^[a-c]{2}$"}, "next": {"$ref": "#"}}, ["id"]),
        {"type": "function", "function": {"name": "ping"}},
    ]
)
AUTO, REQUIRED = ToolUse(tools=TOOLS), ToolUse(tools=TOOLS, is_required=True)


@cache
def tokenizer_with(markers, *, special=True):
    """A token for each byte, then <eos>, then the markers."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    backend.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
    tokenizer = Tokenizer.__new__(Tokenizer)  # Loading one through transformers takes far longer than these tests.
    tokenizer.backend, tokenizer.special_tokens, tokenizer.fixed_text = backend, {}, tokenizer._fixed_text
    tokenizer._added, tokenizer._is_byte_level = set(backend.get_added_tokens_decoder()), True
    return tokenizer


@cache
def dialect(family, template=KNOWS_TOOLS):
    mentions, markers = FAMILIES[family]
    return Dialect(f"{{# {mentions} #}}{template}", tokenizer_with(tuple(markers)))


def parse(model, pieces, start, use=AUTO):
    """The reasoning, the content, each call's name and arguments, and whether the calls are whole."""
    parser, reasoning, content, calls = model.parser(start, use), "", "", []
    for place, piece in enumerate(pieces, 1):
        delta = parser.add(piece, is_last=place == len(pieces))
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        assert len({call.index for call in delta.calls}) == len(delta.calls)
        for call in delta.calls:
            if call.name is not None:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
    return reasoning, content, calls, parser.has_whole_calls
