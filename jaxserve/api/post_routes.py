"""The routes whose bodies are read in a reader process. One line here adds a route."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxserve.api.anthropic.reply import MessagesReply, count_tokens
from jaxserve.api.anthropic.request import MessagesBody
from jaxserve.api.call import Json, Reply
from jaxserve.api.context import Context
from jaxserve.api.openai.chat import ChatReply
from jaxserve.api.openai.completions import CompletionReply
from jaxserve.api.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from jaxserve.api.openai.tokenizing import detokenize, tokenize
from jaxserve.api.pooling.classify import ClassifyBody, ClassifyReply
from jaxserve.api.pooling.embeddings import EmbeddingBody, EmbeddingReply
from jaxserve.api.pooling.scoring import RerankBody, RerankReply, ScoreBody, ScoreReply
from jaxserve.api.responses.reply import ResponsesReply
from jaxserve.api.responses.request import ResponsesBody
from jaxserve.engine.admission.tasks import Task


class PostRoute(NamedTuple):
    summary: str
    body: Any
    read: Callable[[Context, Any], Reply | Json]
    """Gives the answer itself, if that needs no model."""
    task: Task | None = "generate"
    """What the model must be able to do."""


_RERANK = PostRoute("Rank documents for a query", RerankBody, RerankReply, "score")
_SCORE = PostRoute("Score pairs of texts", ScoreBody, ScoreReply, "score")
POST_ROUTES = {
    "/v1/chat/completions": PostRoute("Answer a conversation", ChatBody, ChatReply),
    "/v1/completions": PostRoute("Continue one or more prompts", CompletionBody, CompletionReply),
    "/v1/embeddings": PostRoute("Embed one or more texts", EmbeddingBody, EmbeddingReply, "embed"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _RERANK),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    "/classify": PostRoute("Classify one or more texts", ClassifyBody, ClassifyReply, "classify"),
    "/tokenize": PostRoute("Turn text or a conversation into token ids", TokenizeBody, tokenize, None),
    "/detokenize": PostRoute("Turn token ids into text", DetokenizeBody, detokenize, None),
    "/v1/responses": PostRoute("Answer in the format of OpenAI's Responses API", ResponsesBody, ResponsesReply),
    "/v1/messages": PostRoute("Answer in the format of Anthropic's Messages API", MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": PostRoute("Count a conversation's tokens", MessagesBody, count_tokens),
}


def paths_for(*tasks: Task) -> list[str]:
    return [path for path, route in POST_ROUTES.items() if route.task in tasks]
