"""The routes that describe what is served."""

from fastapi import APIRouter, Response

from jaxserve.api.call import Json
from jaxserve.api.errors import json_response
from jaxserve.api.post_routes import paths_for
from jaxserve.api.service import Service


def build_router(service: Service) -> APIRouter:
    router = APIRouter()
    context, pooling = service.context, service.front.admission.pooling

    def card(name: str) -> Json:
        about = {
            "root": service.front.args.model,
            "max_model_len": pooling.max_length or service.front.info.max_model_len,
            "routes": paths_for(*pooling.tasks),
            "max_pictures": service.front.args.picture_limit if context.admission.pictures else 0,
        }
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
