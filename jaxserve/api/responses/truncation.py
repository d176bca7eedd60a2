"""`truncation: "auto"`: a conversation that is too long loses whole turns, the oldest first."""

from bisect import bisect_left

from msgspec.structs import replace

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.openai.chat import render_turn
from jaxserve.api.openai.schema import ChatBody
from jaxserve.engine.admission.truncation import longest_prompt
from jaxserve.text.turns import SYSTEM_ROLES


def without_old_turns(context: Context, chat: ChatBody) -> ChatBody:
    """If even the shortest form is too long, that is returned, and admission says so."""
    limit = longest_prompt(context.info.max_model_len, chat.max_completion_tokens)
    tokenizer, turns = context.admission.tokenizer("input"), _droppable_turns(chat.messages)

    def shortened(count: int) -> ChatBody:
        dropped = {place for turn in turns[:count] for place in turn}
        return replace(chat, messages=[message for place, message in enumerate(chat.messages) if place not in dropped])

    def fits(count: int) -> bool:
        prompt, _ = render_turn(context, shortened(count))
        token_ids, _ = prompt.encode_enough(tokenizer, limit)
        return len(token_ids) <= limit

    return chat if fits(0) else shortened(bisect_left(range(len(turns)), True, key=fits))


def _droppable_turns(messages: list[Json]) -> list[list[int]]:
    """The places of each earlier exchange, and then of each round of calls since the last question but the latest."""
    last_question = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=-1)
    turns: list[list[int]] = []
    for place, message in enumerate(messages):
        if message["role"] in SYSTEM_ROLES or place == last_question:
            continue
        if not turns or message["role"] == ("user" if place < last_question else "assistant"):
            turns.append([])
        turns[-1].append(place)
    return turns[:-1] if turns and turns[-1][-1] > last_question else turns
