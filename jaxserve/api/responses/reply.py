"""A chat's reply as a response, with an output item for each block."""

import itertools
import json
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.errors import ApiError
from jaxserve.api.responses.request import NAMES, ResponsesBody, to_chat
from jaxserve.api.responses.tools import TOOL_SEARCH, Toolbox
from jaxserve.api.responses.truncation import without_old_turns
from jaxserve.api.translation import Block, BlockReply, renaming, seal
from jaxserve.text.tokenizer import well_formed

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlockReply):
    def __init__(self, context: Context, body: ResponsesBody) -> None:
        self._toolbox = Toolbox(body.tools)
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        chat = to_chat(body, self._toolbox)
        self._toolbox.functions = []
        if self._toolbox.lacks_web_search:
            context.notify("This server cannot search the web, so the model is not offered that tool.")
        with renaming(NAMES):
            super().__init__(context, without_old_turns(context, chat) if body.truncation == "auto" else chat)
        self._num_events = 0
        self._items: list[Json] = []
        self._first_token_of_text = 0
        self._first_token_unsent = 0
        """Logprobs go with the next text, whatever their tokens were part of."""
        params = self.call.settings.params
        self._envelope = {
            "id": f"resp_{context.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "instructions": _echo(body.instructions),
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": _echo(body.tools),
            "tool_choice": _echo(body.tool_choice or "auto"),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": _echo({"format": body.text.format or {"type": "text"}}),
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "truncation": body.truncation,
            "metadata": _echo(body.metadata),
            "store": False,
            "previous_response_id": None,
            "error": None,
        }

    def first_events(self) -> list[Json]:
        return [self._event(name, response=self._summary()) for name in ("created", "in_progress")]

    def last_events(self) -> list[Json]:
        return [self._event(self._status, response=self._summary())]

    def failure_events(self, error: ApiError) -> list[Json]:
        about = error.body["error"]
        failed = {"status": "failed", "error": {"code": "server_error", "message": about["message"]}}
        # OpenAI's SDKs raise only for an event that has an `error` object.
        return [
            self._event("failed", response=self._summary() | failed),
            about | {"type": "error", "error": about, "sequence_number": self._next_number()},
        ]

    @property
    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self._finish_reason, "completed")

    def _summary(self) -> Json:
        return self._envelope | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._items),
            "usage": self._usage() if self._finish_reason else None,
        }

    def _usage(self) -> Json:
        request = self._request
        prompt, output = len(request.prompt_token_ids), request.progress
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": request.num_cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": min(self._num_reasoning_tokens(), output)},
            "total_tokens": prompt + output,
        }

    def _opened(self, block: Block) -> list[Json]:
        events = [self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress", []))]
        if block.kind != "call":
            events.append(self._event_in(block, "content_part.added", part=_part(block, [])))
        return events

    def _grew(self, block: Block, text: str) -> list[Json]:
        if self._kind_of_call(block) not in (None, "function"):  # Its arguments are not what the client gets.
            return []
        fields: Json = {"delta": text}
        if block.kind == "text":
            fields["logprobs"] = self._logprobs(self._first_token_unsent, self._num_tokens)
            self._first_token_unsent = self._num_tokens
        return [self._event_in(block, f"{_EVENTS[block.kind]}.delta", **fields)]

    def _closed(self, block: Block) -> list[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            parts, events = [], self._call_closed(block)
        else:
            fields: Json = {"text": block.text}
            if block.kind == "text":
                end = self._num_tokens if self._finish_reason else self._first_token_unsent
                fields["logprobs"] = self._logprobs(self._first_token_of_text, end)
                self._first_token_of_text = end
            parts = [_part(block, fields.get("logprobs", []))]
            events = [self._event_in(block, done, **fields), self._event_in(block, "content_part.done", part=parts[0])]
        self._items.append(self._item(block, "incomplete" if self._status == "incomplete" else "completed", parts))
        return [*events, self._event("output_item.done", output_index=block.index, item=self._items[-1])]

    def _kind_of_call(self, block: Block) -> str | None:
        return None if block.name is None else self._toolbox.declared(block.name).kind

    def _call_closed(self, block: Block) -> list[Json]:
        call = self._call(block)
        if "input" in call:
            delta = self._event_in(block, "custom_tool_call_input.delta", delta=call["input"])
            return [delta, self._event_in(block, "custom_tool_call_input.done", input=call["input"])]
        if call["type"] == "function_call":
            return [self._event_in(block, "function_call_arguments.done", name=call["name"], arguments=block.text)]
        return []

    def _call(self, block: Block) -> Json:
        kind, name, namespace = self._toolbox.declared(block.name or "")
        call: Json = {"call_id": f"call_{block.id[:24]}"}
        if kind == TOOL_SEARCH:
            return {"type": "tool_search_call", **call, "execution": "client", "arguments": _whole_arguments(block)}
        call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", **call, "input": _whole_arguments(block).get("input", block.text)}
        return {"type": "function_call", **call, "arguments": block.text}

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        item = {"id": _id(block), "status": status}
        if block.kind == "call":
            return self._call(block) | item
        if block.kind == "reasoning":
            sealed = {"encrypted_content": seal(block.text)} if self._seals_reasoning and parts else {}
            return {"type": "reasoning", **item, "summary": [], "content": parts, **sealed}
        return {"type": "message", **item, "role": "assistant", "content": parts}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": self._next_number(), **fields}

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1

    def _logprobs(self, start: int, end: int) -> Iterable[Json]:
        if self.call.settings.params.logprobs is None:
            return []
        return _Repeatable(partial(self._chat.logprob_entries, 0, range(start, end)))

    @property
    def _num_tokens(self) -> int:
        return self._request.choices[0].taken.tokens

    def _num_reasoning_tokens(self) -> int:
        """Those that spell any of it."""
        pieces = self._request.choices[0].pieces
        text, ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        count = end = 0
        for block in self._blocks:
            start = text.find(block.text, end) if block.kind == "reasoning" and block.text else -1
            if start >= 0:
                end = start + len(block.text)
                count += bisect_left(ends, end) - bisect_right(ends, start) + 1
        return count

    def _event_in(self, block: Block, name: str, /, **fields: Any) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=_id(block), output_index=block.index, **part, **fields)


class _Repeatable:
    """A list that several events hold, and that is made anew for each."""

    def __init__(self, items: Callable[[], Iterator[Json]]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Json]:
        return self._items()


def _echo(value: Any) -> msgspec.Raw:
    """What the reply only gives back is kept as the JSON that it will be."""
    return msgspec.Raw(msgspec.json.encode(value))


def _id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, logprobs: Iterable[Json]) -> Json:
    extras = {"annotations": [], "logprobs": logprobs} if block.kind == "text" else {}
    return {"type": _EVENTS[block.kind], "text": block.text, **extras}


def _whole_arguments(block: Block) -> Json:
    """Empty for a call that was cut off."""
    try:
        return json.loads(well_formed(json.dumps(json.loads(block.text), ensure_ascii=False)))
    except (ValueError, RecursionError):
        return {}
