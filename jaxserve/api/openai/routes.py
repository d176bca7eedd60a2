"""The routes of OpenAI's API, and vLLM's routes for the tokenizer."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from jaxserve.api.errors import json_response
from jaxserve.api.openai import adapters, chat, constraints
from jaxserve.api.openai.completions import CompletionReply
from jaxserve.api.openai.embeddings import EmbeddingBody, EmbeddingReply
from jaxserve.api.openai.reply import Json
from jaxserve.api.openai.schema import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from jaxserve.api.routing import add_post
from jaxserve.api.service import Service
from jaxserve.errors import InvalidRequestError
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tools import read_tools


def _is_slow(body: Any) -> bool:
    """Whether it may have a grammar to compile, tools to render, or an adapter to read."""
    if isinstance(body, adapters.LoadBody):
        return True
    if isinstance(body, ChatBody) and (body.reasoning_effort or body.thinking_token_budget is not None):
        return True
    has_tools = isinstance(body, ChatBody | TokenizeBody) and body.tools
    return bool(has_tools or (isinstance(body, GenerationBody) and constraints.asked_for(body)))


def _tokenize(service: Service, body: TokenizeBody) -> Response:
    admission = service.front.admission
    service.model_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    if body.prompt is not None and body.tools:
        raise InvalidRequestError("tools are rendered with messages, and this request has a prompt.", "tools")
    if body.prompt is None:
        prompt = chat.render(service, body, read_tools(body.tools))
    else:
        prompt = TextPrompt(source=body.prompt, add_special_tokens=body.add_special_tokens is not False)
    tokenizer = admission.tokenizer(prompt.param)
    tokens = prompt.encode(tokenizer)
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    context = service.front.info.max_model_len
    return json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names})


def _detokenize(service: Service, body: DetokenizeBody) -> Response:
    admission = service.front.admission
    service.model_name(body.model)
    return json_response({"prompt": admission.tokenizer("tokens").decode(admission.token_ids("tokens", body.tokens))})


def build_router(service: Service) -> APIRouter:
    router = APIRouter()
    post = partial(add_post, router, service, is_slow=_is_slow)
    post("/v1/chat/completions", "Answer a conversation", ChatBody, chat.ChatReply)
    post("/v1/completions", "Continue one or more prompts", CompletionBody, CompletionReply)
    post("/v1/embeddings", "Embed one or more texts", EmbeddingBody, EmbeddingReply)
    post("/tokenize", "Turn text or a conversation into token ids", TokenizeBody, _tokenize)
    post("/detokenize", "Turn token ids into text", DetokenizeBody, _detokenize)
    if service.allows_adapter_loading:
        post("/v1/load_lora_adapter", "Serve an adapter", adapters.LoadBody, adapters.load)
        post("/v1/unload_lora_adapter", "Stop serving an adapter", adapters.UnloadBody, adapters.unload)

    def card(name: str) -> Json:
        about = {"root": service.front.args.model, "max_model_len": service.front.info.max_model_len}
        if adapter := service.adapters.get(name):
            about |= {"root": adapter.folder, "parent": service.model_names[0]}
        return {"id": name, "object": "model", "created": service.started_at, "owned_by": "jaxserve", **about}

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response(
            {"object": "list", "data": list(map(card, [*service.model_names, *service.adapters.copy()]))}
        )

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return json_response(card(service.model_name(name)))

    if service.shows_tokenizer:

        @router.get("/tokenizer_info")
        async def describe_tokenizer() -> Response:
            tokens = service.front.admission.tokenizer("tokenizer_info").special_tokens
            return json_response({**tokens, "chat_template": service.dialect and service.dialect.source})

    return router
