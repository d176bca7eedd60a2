"""Renders an input by a chat template, for the decoders that were trained to embed or to rank within one.

As in sentence-transformers and vLLM, a text is a `user` message, a pair is a `query` and a `document`, and a prompt is
a `system` message before them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from jaxserve.errors import InvalidRequestError
from jaxserve.text.chat import SIGN, ChatTemplate
from jaxserve.text.control_tokens import ControlTokens
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tokenizer import Tokenizer

QWEN3_OPENING = "<|im_start|>system\nJudge whether the Document meets the requirements"
QWEN3_RERANKER = (
    QWEN3_OPENING
    + ' based on the Query and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
"""The prompt that Qwen3-Reranker was trained on. Its first release gives this only in its model card."""

_ROLES = {1: ("user",), 2: ("query", "document")}


class InputTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, Any], has_parts: bool) -> None:
        """`has_parts` says that content must be a list of parts. Otherwise it is text, if the template shows that."""
        self.source, self._tokenizer, self._variables = source, tokenizer, {"add_generation_prompt": False, **variables}
        self._copy = partial(InputTemplate, source, tokenizer, variables, has_parts)
        self._template = ChatTemplate(source, tokenizer.special_tokens)
        self._control = ControlTokens(tokenizer, source, ())
        self._has_parts: dict[int, bool] = {}
        """By the number of texts in an input, for those that it can render."""
        for count in _ROLES:
            for as_parts in (True,) if has_parts else (False, True):
                if self._shows_each_of(count, as_parts):
                    self._has_parts.setdefault(count, as_parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._copy, ()

    def warm_up(self) -> None:
        """Build now what the first input that spells a control token would."""
        self._control.encode(self._control.all.hide("".join(self._control.special)), add_special_tokens=False)

    def takes(self, num_texts: int) -> bool:
        return num_texts in self._has_parts

    def render(self, texts: Sequence[str], prompt: str, variables: Mapping[str, Any], is_framed: bool) -> TextPrompt:
        """Only the template can write the tokens that mark a turn, so a document cannot answer for the model."""
        if "messages" in variables:
            raise InvalidRequestError("chat_template_kwargs cannot set messages.", "chat_template_kwargs")
        messages = _messages(texts, prompt, self._has_parts[len(texts)])
        given = {**({"instruction": prompt} if prompt else {}), **variables, "messages": messages}
        source = self._template.fill(self._variables | self._control.all.hide(given))
        return TextPrompt(source=source, add_special_tokens=is_framed, control_tokens=self._control)

    def ending(self, num_texts: int, prompt: str, variables: Mapping[str, Any], is_framed: bool) -> list[int]:
        """The tokens that follow any input. The model answers at the last of them, so they outlast a cut."""
        one, other = (
            self.render([filler] * num_texts, prompt, variables, is_framed).encode(self._tokenizer)
            for filler in ("0", "1 2 3 4")
        )
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
        return [token for token, _ in shared][::-1]

    def _shows_each_of(self, count: int, as_parts: bool) -> bool:
        signs = [f"{SIGN}{place}" for place in range(count)]
        try:
            rendered = self._template.fill(self._variables | {"messages": _messages(signs, "", as_parts)})
        except InvalidRequestError:
            return False
        return all(sign in rendered for sign in signs)


def _messages(texts: Sequence[str], prompt: str, as_parts: bool) -> list[dict[str, Any]]:
    turns = [("system", prompt)] if prompt else []
    turns += zip(_ROLES[len(texts)], texts, strict=True)
    return [{"role": role, "content": [{"type": "text", "text": text}] if as_parts else text} for role, text in turns]
