"""Rewrites of a conversation that several formats' templates need."""

from collections.abc import Callable

from jaxserve.text.formats.base import Call, Conversation


def calls_of(message: dict) -> list[Call]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def calls_as_text(conversation: Conversation, write: Callable[[list[Call]], str]) -> Conversation:
    """Make calls a part of what the assistant said."""
    told = [dict(message) for message in conversation]
    for message in told:
        if calls := calls_of(message):
            message["content"] += write(calls)
            del message["tool_calls"]
    return told


def one_call_a_turn(conversation: Conversation) -> Conversation:
    """Spread parallel calls over several turns, each followed by its result."""
    spread: Conversation = []
    place = 0
    while place < len(conversation):
        message, place = conversation[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            spread.append(message)
            continue
        results = []
        while place < len(conversation) and conversation[place]["role"] == "tool":
            results.append(conversation[place])
            place += 1
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            spread.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            spread += results[index : index + 1]
        spread += results[len(calls) :]
    return spread
