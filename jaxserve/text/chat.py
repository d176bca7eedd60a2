"""From a conversation to a prompt. Templates come with checkpoints, so they render in a sandbox."""

import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.text.content import PictureMarks, PicturePart, parts_of

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_CONTINUE_HERE = f"{secrets.randbits(100):031d}"
SIGN = "jaxserve_probe"
"""What `ChatTemplate.shows` looks for."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = _compile(source)
        self._variables = {**special_tokens, "tools": None, "documents": None}
        self._words = frozenset(re.findall(r"\w+", source))
        self._knows_developer = bool(re.search("""['"]developer['"]""", source))

    def reads(self, name: str) -> bool:
        return name in self._words

    def shows(self, conversation: list[dict[str, Any]], **variables: Any) -> bool:
        """Whether it takes this conversation, and puts the SIGN from it in the prompt."""
        return self._shows(self._with_parts(conversation), variables)

    def _shows(self, conversation: list[dict[str, Any]], variables: dict[str, Any]) -> bool:
        try:
            given = {"messages": conversation, "add_generation_prompt": True, **variables}
            return SIGN in self._template.render(self._variables | given)
        except Exception:
            return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for models that see show nothing of a content that is a plain string."""
        plain, listed = ([{"role": "user", "content": each}] for each in (SIGN, [{"type": "text", "text": SIGN}]))
        return not self._shows(plain, {}) and self._shows(listed, {})

    def _with_parts(self, conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self._needs_parts:
            return conversation
        return [
            m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m.get("content"), str) else m
            for m in conversation
        ]

    def fill(self, variables: Mapping[str, Any]) -> str:
        """For what is no chat, such as a reranker's query and document. The caller has checked the values."""
        try:
            return self._template.render({**self._variables, **variables})
        except Exception as error:
            raise InvalidRequestError(f"The chat template rejects this input: {error}") from error

    def render(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        arrange: Callable[[list[dict[str, Any]]], dict[str, Any]] | None = None,
        pictures: PictureMarks | None = None,
    ) -> str:
        """`arrange` turns the checked conversation into the variable `messages`, and any others that go with it."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError.expected("messages", "a list of at least one message", messages)
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt off.", "continue_final_message"
            )
        pictures = pictures or PictureMarks()
        conversation = [self._normalise(each, f"messages[{place}]", pictures) for place, each in enumerate(messages)]
        if continue_final_message:
            conversation[-1]["content"] += f"{_CONTINUE_HERE} "
        try:
            own: dict[str, Any] = arrange(conversation) if arrange else {"messages": conversation}
        except RecursionError:
            raise InvalidRequestError("The arguments of an earlier call are nested too deeply.", "messages") from None
        own["add_generation_prompt"] = add_generation_prompt
        if taken := [name for name in variables or () if name in own]:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")

        def fill(arranged: list[dict[str, Any]]) -> str:
            given = {**self._variables, **(variables or {}), **own, "messages": self._with_parts(arranged)}
            try:
                return self._template.render(given)
            except Exception as error:
                raise InvalidRequestError(f"The chat template rejects these messages: {error}", "messages") from error

        prompt = pictures.render(own["messages"], fill)
        return _cut_after_final_message(prompt) if continue_final_message else prompt

    def _normalise(self, message: Any, name: str, pictures: PictureMarks) -> dict[str, Any]:
        if not isinstance(message, Mapping):
            raise InvalidRequestError.expected(name, "an object with a role and content", message)
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise InvalidRequestError.expected(f"{name}.role", f"one of {', '.join(_ROLES[:5])}", role)
        plain = {key: value for key, value in message.items() if value is not None and value != []}
        plain["role"] = "system" if role == "developer" and not self._knows_developer else role
        may_be_empty = role in ("assistant", "tool", "function")
        plain["content"] = "" if content is None and may_be_empty else pictures.marked_text(content, f"{name}.content")
        if isinstance(reasoning := plain.get("reasoning") or plain.get("reasoning_content"), str):
            plain["reasoning"] = plain["reasoning_content"] = reasoning
        if calls := plain.get("tool_calls"):
            plain["tool_calls"] = _with_parsed_arguments(calls, f"{name}.tool_calls")
        else:
            plain.pop("tool_calls", None)
        return plain


@lru_cache(maxsize=8)  # The engine and the dialect each ask for the model's.
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from error


def read_template(value: str) -> str:
    """`value` is a template, or the path of a file that holds one."""
    if not os.path.isfile(value):
        if "{{" in value or "{%" in value:
            return value
        raise StartupError(f"chat_template is {brief(value)}, which is neither a file nor a Jinja template.")
    try:
        text = Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"The chat template {value} cannot be read as UTF-8 text: {error}") from error
    if "{{" not in text and "{%" not in text:
        raise StartupError(f"{value} holds no Jinja template.")
    # Blank lines around the template would end up in every prompt.
    return re.sub(r"\A\s*[\r\n]|(?<=[%}#]\})\s+\Z", "", text)


def text_of(content: Any, name: str) -> str:
    """For content that cannot hold a picture."""
    parts = parts_of(content, name)
    for part in parts:
        if isinstance(part, PicturePart):
            raise InvalidRequestError(f"{name} has a part of type {brief(part.kind)}, and takes only text.", name)
    return str(parts[0])


def _with_parsed_arguments(calls: Any, name: str) -> list[dict[str, Any]]:
    """On the wire a call's arguments are a JSON string. Templates expect the object."""
    try:
        parsed = [{**call, "function": dict(call["function"])} for call in calls]
        for function in (call["function"] for call in parsed):
            function["arguments"] = _as_object(function.get("arguments") or {})
            if not isinstance(function["name"], str):
                raise TypeError
    except (TypeError, KeyError, ValueError) as error:
        raise InvalidRequestError.expected(name, "a list of function calls with names", calls) from error
    return parsed


def _as_object(arguments: Any) -> Mapping[str, Any]:
    """A call that was cut off stays in a client's history for good, so it must not fail every later turn."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, Mapping) else {"invalid_arguments": arguments}


def _cut_after_final_message(prompt: str) -> str:
    before, found, after = prompt.rpartition(_CONTINUE_HERE)
    if not found:
        raise InvalidRequestError("The chat template leaves the final message's text out.", "continue_final_message")
    is_trimmed = not after.startswith(" ")
    before = before.replace(f"{_CONTINUE_HERE} ", "").replace(_CONTINUE_HERE, "")
    return before.rstrip() if is_trimmed else before


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its contents."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
