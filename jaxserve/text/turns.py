"""Reshapes a conversation that a chat template would refuse, or would show only in part.

Agents send system messages anywhere, and a user's words straight after a tool's result. What a template cannot show
in its place is joined to a neighbouring message, so earlier turns keep their tokens, and their cached pages.
"""

from functools import cached_property
from itertools import takewhile
from typing import Any

from jaxserve.text.chat import SIGN, ChatTemplate
from jaxserve.text.formats.base import CallFormat, Conversation

SYSTEM_ROLES = "system", "developer"
_RESULT_ROLES = "tool", "observation", "environment"
QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_SYSTEM = {"role": "system", "content": "Be brief."}


class Turns:
    """What a template can do is found by trying it."""

    def __init__(self, template: ChatTemplate, calls: CallFormat) -> None:
        self._template, self._calls = template, calls

    def fit(self, conversation: Conversation) -> Conversation:
        if not self._can_be_tried:
            return conversation
        opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, conversation))
        rest = conversation[len(opening) :]
        if any(message["role"] not in self._roles_shown_anywhere for message in opening[1:]):
            opening = [_joined(opening[0], *opening)]
        rest = self._taking_turns(self._without_late_instructions(rest))
        if not opening or self._always_shows_system:
            return opening + rest
        if self._shows_system and rest and rest[-1]["role"] == "user":
            return opening + rest
        # A template that shows it only at the end of a conversation does so in the last user's message.
        users = [place for place, message in enumerate(rest) if message["role"] == "user"]
        if not users:
            return [_joined(QUESTION, *opening), *rest]
        place = users[-1] if self._shows_system else users[0]
        return [*rest[:place], _joined(rest[place], *opening, rest[place]), *rest[place + 1 :]]

    def _without_late_instructions(self, conversation: Conversation) -> Conversation:
        fitted: Conversation = []
        waiting: Conversation = []
        for message in conversation:
            if message["role"] in SYSTEM_ROLES and message["role"] not in self._roles_shown_anywhere:
                if not waiting and fitted and _is_to_the_model(fitted[-1]):
                    fitted[-1] = _joined(fitted[-1], fitted[-1], message)
                else:
                    waiting.append(message)
            elif waiting and _is_to_the_model(message):
                fitted.append(_joined(message, *waiting, message))
                waiting = []
            else:
                fitted += [_joined(QUESTION, *waiting), message] if waiting else [message]
                waiting = []
        return [*fitted, _joined(QUESTION, *waiting)] if waiting else fitted

    def _taking_turns(self, conversation: Conversation) -> Conversation:
        fitted = conversation[:1]
        for message in conversation[1:]:
            last, role = fitted[-1], message["role"]
            if role == "user" and last["role"] in _RESULT_ROLES and not self._shows_user_after_result:
                fitted[-1] = _joined(last, last, message)
            elif role == last["role"] and role in ("user", "assistant") and not self._shows_repeats:
                is_plain = "tool_calls" not in last
                fitted[-1:] = [_joined(message, last, message)] if is_plain else [last, message]
            else:
                fitted.append(message)
        return fitted

    @cached_property
    def _can_be_tried(self) -> bool:
        """A template of the operator's own may fail without variables that only a request has."""
        return self._template.shows([QUESTION | {"content": SIGN}])

    @cached_property
    def _roles_shown_anywhere(self) -> list[str]:
        shown = []
        for role in SYSTEM_ROLES:
            late = {"role": role, "content": SIGN}
            trials = [_SYSTEM, late, QUESTION], [QUESTION, late], [QUESTION, _ANSWER, late, QUESTION]
            keeps_the_first = [_SYSTEM | {"content": SIGN}, QUESTION, late | {"content": "Be kind."}]
            if all(map(self._template.shows, (*trials, keeps_the_first))):
                shown.append(role)
        return shown

    @cached_property
    def _shows_system(self) -> bool:
        return self._template.shows([_SYSTEM | {"content": SIGN}, QUESTION])

    @cached_property
    def _always_shows_system(self) -> bool:
        return self._shows_system and self._template.shows([_SYSTEM | {"content": SIGN}, QUESTION, _ANSWER])

    @cached_property
    def _shows_repeats(self) -> bool:
        return self._template.shows([QUESTION, QUESTION | {"content": SIGN}])

    @cached_property
    def _shows_user_after_result(self) -> bool:
        return self._template.shows([*self._calls.adapt(round_of_calls("f")), QUESTION | {"content": SIGN}])


def round_of_calls(name: str) -> Conversation:
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [QUESTION, asked, {"role": "tool", "tool_call_id": "a", "content": "1"}]


def _is_to_the_model(message: dict[str, Any]) -> bool:
    return message["role"] in ("user", *_RESULT_ROLES)


def _joined(base: dict[str, Any], *messages: dict[str, Any]) -> dict[str, Any]:
    """`base`, with the text of these messages in place of its own."""
    return base | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}
