"""The routes that change what is served. They read the server's disk, so the operator has to enable them."""

from msgspec import Struct

from jaxserve.api.call import Json
from jaxserve.api.errors import ApiError
from jaxserve.api.service import Service
from jaxserve.errors import brief


class LoadBody(Struct, kw_only=True):
    lora_name: str
    lora_path: str


class UnloadBody(Struct, kw_only=True):
    lora_name: str


class ReloadBody(Struct, kw_only=True):
    path: str


def load_adapter(service: Service, body: LoadBody) -> Json:
    service.add_adapter(body.lora_name, body.lora_path)
    return {"loaded": body.lora_name}


def unload_adapter(service: Service, body: UnloadBody) -> Json:
    """Requests that already have the adapter finish with it."""
    if service.adapters.pop(body.lora_name, None) is None:
        raise ApiError(404, f"No adapter is called {brief(body.lora_name)}.", param="lora_name", code="model_not_found")
    return {"unloaded": body.lora_name}


def reload_weights(service: Service, body: ReloadBody) -> Json:
    service.front.reload(body.path)
    return {"reloaded": body.path}
