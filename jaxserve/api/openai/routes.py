"""The routes that describe what is served, and those that change it."""

from functools import partial

from fastapi import APIRouter, Response

from jaxserve.api.call import Json
from jaxserve.api.errors import json_response
from jaxserve.api.openai import adapters
from jaxserve.api.routing import add_operators_post
from jaxserve.api.service import Service


def build_router(service: Service) -> APIRouter:
    router, context = APIRouter(), service.context
    if context.args.enable_lora_loading:
        post = partial(add_operators_post, router, service)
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
        return json_response(card(context.model_name(name)))

    if context.args.enable_tokenizer_info_endpoint:

        @router.get("/tokenizer_info")
        async def describe_tokenizer() -> Response:
            tokens = service.front.admission.tokenizer("tokenizer_info").special_tokens
            return json_response({**tokens, "chat_template": context.dialect and context.dialect.source})

    return router
