"""A chat's reply as one of Anthropic's messages, and the count of a conversation's tokens."""

import contextlib

import msgspec

from jaxserve.api.anthropic.request import NAMES, MessagesBody, to_chat
from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.errors import ApiError
from jaxserve.api.openai import chat
from jaxserve.api.translation import Block, BlockReply, renaming, seal
from jaxserve.outputs import CompletionOutput

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(context: Context, body: MessagesBody) -> Json:
    context.model_name(body.model)
    translated = to_chat(body)
    with renaming(NAMES):
        prompt, _ = chat.render_turn(context, translated)
        return {"input_tokens": len(context.tokens_to_count(prompt))}


class MessagesReply(BlockReply):
    def __init__(self, context: Context, body: MessagesBody) -> None:
        translated = to_chat(body)
        with renaming(NAMES):
            super().__init__(context, translated)
        self._id, self._has_started = f"msg_{context.request_id}", False
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def first_events(self) -> list[Json]:
        return []  # message_start waits for the first token, when the cached share of the prompt is known.

    def events(self, place: int, news: CompletionOutput) -> list[Json]:
        start = [] if self._has_started else [{"type": "message_start", "message": self._summary()}]
        self._has_started = True
        return start + super().events(place, news)

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body]

    def _summary(self) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return message | {"content": list(map(self._content, self._blocks)), **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        stop, limit = self._request.choices[0].stop_reason, self._request.params.max_tokens
        if self._finish_reason is None:
            reason = None
        elif self._finish_reason == "length":
            reason = "max_tokens" if self._request.progress == limit else "model_context_window_exceeded"
        elif self._finish_reason == "tool_calls" and any(self._content(b)["type"] == "tool_use" for b in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        cached = self._request.num_cached_tokens or 0
        return {
            "input_tokens": len(self._request.prompt_token_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._request.progress if self._finish_reason else 0,
        }

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _grew(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._omits_thinking:
            return []
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":  # Clients drop thinking that has no signature. Ours is never checked.
            text, signature = ("", seal(block.text)) if self._omits_thinking else (block.text, block.id)
            return {"type": "thinking", "thinking": text, "signature": signature if block.text else ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        with contextlib.suppress(ValueError, RecursionError):
            given = msgspec.json.decode(block.text or "{}", type=dict)
            return {"type": "tool_use", "id": f"toolu_{block.id[:24]}", "name": block.name, "input": given}
        return {"type": "text", "text": f"{block.name}({block.text}"}  # A tool_use block can hold only an object.
