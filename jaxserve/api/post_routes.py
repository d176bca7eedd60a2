"""The routes whose bodies are read in a reader process. One line here adds a route."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxserve.api.anthropic.reply import MessagesReply, count_tokens
from jaxserve.api.anthropic.request import MessagesBody
from jaxserve.api.call import Json, Reply
from jaxserve.api.context import Context
from jaxserve.api.openai.chat import ChatReply
from jaxserve.api.openai.completions import CompletionReply
from jaxserve.api.openai.embeddings import EmbeddingBody, EmbeddingReply
from jaxserve.api.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from jaxserve.api.openai.tokenizing import detokenize, tokenize
from jaxserve.api.responses.reply import ResponsesReply
from jaxserve.api.responses.request import ResponsesBody


class PostRoute(NamedTuple):
    summary: str
    body: Any
    read: Callable[[Context, Any], Reply | Json]
    """Gives the answer itself, if that needs no model."""


POST_ROUTES = {
    "/v1/chat/completions": PostRoute("Answer a conversation", ChatBody, ChatReply),
    "/v1/completions": PostRoute("Continue one or more prompts", CompletionBody, CompletionReply),
    "/v1/embeddings": PostRoute("Embed one or more texts", EmbeddingBody, EmbeddingReply),
    "/tokenize": PostRoute("Turn text or a conversation into token ids", TokenizeBody, tokenize),
    "/detokenize": PostRoute("Turn token ids into text", DetokenizeBody, detokenize),
    "/v1/responses": PostRoute("Answer in the format of OpenAI's Responses API", ResponsesBody, ResponsesReply),
    "/v1/messages": PostRoute("Answer in the format of Anthropic's Messages API", MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": PostRoute("Count a conversation's tokens", MessagesBody, count_tokens),
}
